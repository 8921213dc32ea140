"""Numeric encoding of the predictors of `compare_regressions`."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from rankframe._utils.labels import (
    find_column,
    index_by_label_column,
    is_default_index,
    require_column,
)
from rankframe._utils.messages import Option
from rankframe.errors import InputError
from rankframe.preprocessing.cells import format_cell_location
from rankframe.preprocessing.covariates import Feature, FeatureCoding
from rankframe.preprocessing.dataset import match_columns
from rankframe.preprocessing.profile import compute_profile, sort_categories
from rankframe.preprocessing.sentinels import count_sentinels, warn_about_sentinels
from rankframe.regression.alignment import to_frame

MAX_PREDICTOR_CATEGORIES = 200


@dataclass(frozen=True)
class PredictorEncoder:
    """One-hot encoding of categorical columns, with a single indicator for a binary one."""

    coding: FeatureCoding
    index_names: list[Hashable]
    """The names of the index levels of the training rows."""

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Self:
        profile = compute_profile(frame)
        max_categories = min(MAX_PREDICTOR_CATEGORIES, len(frame) / 2)
        build_feature = partial(Feature, mean=0.0, centre=0.0, scale=1.0)
        features = []
        categories_by_column = {}
        for column_index, name in enumerate(frame.columns):
            dtype = profile.dtypes[column_index]
            if column_index not in profile.category_counts or dtype.kind == "b":
                features.append(build_feature(name))
                continue
            counts = profile.category_counts[column_index]
            if counts is None or len(counts) > max_categories:
                raise InputError(
                    f"X, column {name!r} has {frame[name].nunique():,} distinct values, too many "
                    "for a categorical predictor. If it labels the rows, name it with ",
                    Option("labels", name, python_equivalent="set_index"),
                    ". Otherwise leave it out.",
                )
            categories_by_column[name] = counts.index
            categories = sort_categories(counts, dtype)
            # The two indicators of a binary column are collinear, and would split its selection
            # frequency between them.
            reference = categories.pop(0) if len(categories) == 2 else None
            features += [
                build_feature(name, category=category, reference=reference)
                for category in categories
            ]
        warn_about_sentinels(profile, partial(count_sentinels, frame))
        coding = FeatureCoding(
            "predictor",
            tuple(features),
            categories=categories_by_column,
            input_names=tuple(frame.columns),
        )
        return cls(coding, list(frame.index.names))

    @property
    def labels_with_references(self) -> list[Hashable]:
        """The feature labels, with the reference category of each binary column before it."""
        labels: list[Hashable] = []
        for feature in self.coding.features:
            if feature.reference is not None:
                labels.append(replace(feature, category=feature.reference).name)
            labels.append(_get_label(feature))
        return labels

    def get_feature_labels(self, column_names: Any) -> list[Hashable]:
        """Return the labels of the features that encode one column, several, or None."""
        if column_names is None:
            return []
        if np.isscalar(column_names):
            column_names = [column_names]
        header = pd.DataFrame(columns=list(self.coding.input_names))
        columns = {
            name if name in header else require_column(header, name) for name in column_names
        }
        return [
            _get_label(feature) for feature in self.coding.features if feature.covariate in columns
        ]

    def encode_predictors(self, X: Any) -> pd.DataFrame:
        """Encode `X`. Its columns are matched by label, or by position if either side has none."""
        frame = to_frame(X)
        input_names = pd.Index(self.coding.input_names)
        index_columns = [find_column(frame, name) for name in self.index_names]
        if index_columns and None not in index_columns:
            frame = frame.set_index(index_columns)
        elif frame.columns[0] not in input_names:
            frame = index_by_label_column(frame)
        if is_default_index(frame.columns) or is_default_index(input_names):
            frame, _ = match_columns(frame, input_names, "the model")
            frame = frame.set_axis(input_names, axis=1)
        absent_names = input_names.difference(frame.columns, sort=False)
        if len(absent_names):
            name = absent_names.tolist()[0]
            raise InputError(f"X has no column {name!r}. The model needs every predictor.")
        frame = frame[input_names]
        missing_entries = np.argwhere(frame.isna().to_numpy())
        if len(missing_entries):
            location = format_cell_location(frame.index, input_names, *missing_entries[0])
            raise InputError(f"X: {location} is missing. Remove the row, or impute it first.")
        labels = [_get_label(feature) for feature in self.coding.features]
        return pd.DataFrame(self.coding.encode_frame(frame, len(frame)), frame.index, labels)


def _get_label(feature: Feature) -> Hashable:
    """Unlike `feature.name`, this does not convert the label of a numeric column to text."""
    return feature.covariate if feature.category is None else feature.name
