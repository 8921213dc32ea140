"""Encoding of covariates and predictors as standardised numeric features."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array, hash_to_uniform
from rankframe._utils.labels import is_identifier_name
from rankframe._utils.messages import format_labels
from rankframe.errors import InputError
from rankframe.preprocessing.conversion import ColumnDtype, to_float_matrix
from rankframe.preprocessing.passthrough import IDENTIFIER_REASON, check_numeric_strings
from rankframe.preprocessing.profile import MAX_CATEGORIES, TableProfile, sort_categories

ROW_COVARIATE = "row covariate"
COLUMN_COVARIATE = "column covariate"
CELL_COVARIATE = "cell covariate"
# Fingerprints are computed on about this many feature values at a time, to bound memory.
CHUNK_CELLS = 1_000_000


@dataclass(frozen=True)
class Feature:
    """`(value - centre) / scale`, where the value is a number or the indicator of a category."""

    covariate: Hashable
    mean: float
    """The value that replaces a missing one, before standardisation."""
    centre: float
    scale: float
    category: Any = None
    """The indicated category, or None for a numeric covariate."""
    reference: Any = None
    """The reference category, which has no indicator."""

    @property
    def name(self) -> str:
        return str(self.covariate) if self.category is None else f"{self.covariate}={self.category}"


class CovariateNote(NamedTuple):
    """A message for the user about one covariate."""

    kind: str
    name: Hashable
    description: str

    def __str__(self) -> str:
        return f"The {self.kind} {self.name!r} {self.description}."


@dataclass(frozen=True)
class FeatureCoding:
    """The fitted encoding of one kind of covariate. Missing values are imputed by the mean."""

    kind: str
    """The name of the kind in messages and results, such as `ROW_COVARIATE`."""
    features: tuple[Feature, ...] = ()
    notes: tuple[CovariateNote, ...] = ()
    categories: dict[Hashable, pd.Index] = field(default_factory=dict)
    """The categories of each categorical covariate in the training data."""
    input_names: tuple[Hashable, ...] = ()
    """The names of all covariates, including those that were dropped."""

    def encode_frame(self, frame: pd.DataFrame | None, n_rows: int) -> Array:
        """Return the features, shape `(n_rows, n_features)`. Without any, `frame` may be None."""
        raw_features = np.empty((len(self.features), n_rows))
        if not self.features:
            return raw_features.T
        feature_indices: dict[Hashable, list[int]] = {}
        for index, feature in enumerate(self.features):
            feature_indices.setdefault(feature.covariate, []).append(index)
        absent_names = [name for name in feature_indices if frame is None or name not in frame]
        if absent_names or frame is None:
            raise InputError(
                f"The model was fitted with the {self.kind}s {format_labels(absent_names)}. "
                "Pass them too."
            )
        if numeric_names := [name for name in feature_indices if name not in self.categories]:
            numeric_indices = [feature_indices[name][0] for name in numeric_names]
            raw_features[numeric_indices] = self._to_finite_matrix(frame[numeric_names]).T
        for name in feature_indices.keys() & self.categories.keys():
            categories = [self.features[index].category for index in feature_indices[name]]
            raw_features[feature_indices[name]] = self._encode_indicators(frame[name], categories)
        means, centres, scales = np.array(
            [(feature.mean, feature.centre, feature.scale) for feature in self.features]
        ).T
        return (np.where(np.isnan(raw_features.T), means, raw_features.T) - centres) / scales

    def _to_finite_matrix(self, frame: pd.DataFrame) -> Array:
        try:
            matrix = to_float_matrix(frame)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The {self.kind}s {format_labels(frame)} must be numbers: {error}."
            ) from None
        _reject_infinite_covariates(self.kind, frame.columns[np.isinf(matrix).any(axis=0)])
        return matrix

    def _encode_indicators(self, column: pd.Series, categories: list[Any]) -> Array:
        """Return shape `(len(categories), n_rows)`, with NaN for a missing or new category."""
        training_categories = self.categories[column.name]
        codes = training_categories.get_indexer(pd.Index(column, dtype=object))
        # LORIS imputes a new category by the mean. In a regression it is an error.
        if self.kind not in (ROW_COVARIATE, COLUMN_COVARIATE, CELL_COVARIATE):
            is_new = (codes < 0) & column.notna()
            if is_new.any():
                raise InputError(
                    f"The {self.kind} {column.name!r} has the category "
                    f"{format_labels(column[is_new].unique())}, which the model was not fitted on "
                    f"({format_labels(training_categories)})."
                )
        indicated_codes = training_categories.get_indexer(pd.Index(categories, dtype=object))
        return np.where(codes < 0, np.nan, indicated_codes[:, None] == codes)

    def compute_fingerprints(self, frame: pd.DataFrame | None, first_row: int) -> Array:
        """Project each centred feature on two pseudo-random vectors. Returns `(2, n_features)`.

        The vectors are hashes of the row numbers from `first_row`, so the fingerprints are
        additive over partitions. Features that are affine copies have proportional fingerprints.
        """
        if frame is None:
            return np.zeros((2, 0))
        centred_features = tuple(replace(feature, centre=feature.mean) for feature in self.features)
        centred_coding = replace(self, features=centred_features)
        fingerprints = np.zeros((2, len(self.features)))
        chunk_rows = CHUNK_CELLS // (len(self.features) + 1)
        for start in range(0, len(frame), chunk_rows):
            chunk = frame.iloc[start : start + chunk_rows]
            row_numbers = first_row + start + np.arange(len(chunk))
            projections = np.array([hash_to_uniform(row_numbers, seed) for seed in (0, 1)])
            fingerprints += projections @ centred_coding.encode_frame(chunk, len(chunk))
        return fingerprints

    def drop_duplicate_features(self, fingerprints: Array) -> Self:
        """Drop each feature that is an affine copy of an earlier one, and add a note."""
        features_by_direction: dict[str, Feature] = {}
        notes = list(self.notes)
        for feature, fingerprint in zip(self.features, fingerprints.T, strict=True):
            # The angle modulo pi does not depend on the feature's scale or sign.
            direction = f"{np.arctan2(*fingerprint) % np.pi:.9f}"
            original = features_by_direction.setdefault(direction, feature)
            if original is not feature:
                description = f"repeats {original.name!r} and is left out"
                notes.append(CovariateNote(self.kind, feature.name, description))
        return replace(self, features=tuple(features_by_direction.values()), notes=tuple(notes))


def fit_feature_coding(
    kind: str, profile: TableProfile | None, should_standardize: bool
) -> FeatureCoding:
    """Fit the encoding of the covariates that `profile` summarises.

    A numeric covariate is one feature. A categorical one has treatment contrasts, with its most
    frequent category as the reference. Uninformative covariates are dropped with a note.
    """
    if profile is None:
        return FeatureCoding(kind)
    is_infinite = np.isinf(profile["min"]) | np.isinf(profile["max"])
    _reject_infinite_covariates(kind, profile.columns[is_infinite])
    features = []
    notes = []
    categories = {}
    for position, name in enumerate(profile.columns):
        if reason := _find_drop_reason(profile, position):
            notes.append(CovariateNote(kind, name, f"{reason} and is left out"))
            continue
        n_missing = int(profile.n_rows - profile["count"][position])
        if n_missing and kind != CELL_COVARIATE:
            phrase = "value, which counts" if n_missing == 1 else "values, which count"
            notes.append(CovariateNote(kind, name, f"lacks {n_missing:,} {phrase} as its average"))
        counts = profile.category_counts.get(position)
        if counts is None:
            mean = profile.mean[position]
            scale = np.sqrt(profile.variance[position])
            features.append(Feature(name, mean, centre=mean, scale=scale))
        else:
            categories[name] = counts.index
            features += _build_indicator_features(name, counts, profile.dtypes[position])
    if not should_standardize:
        features = [replace(feature, centre=0.0, scale=1.0) for feature in features]
    return FeatureCoding(kind, tuple(features), tuple(notes), categories, tuple(profile.columns))


def _reject_infinite_covariates(kind: str, infinite_names: pd.Index) -> None:
    if len(infinite_names):
        raise InputError(
            f"The {kind} {format_labels(infinite_names)} has an infinite value. "
            "Replace it by a number or by NaN."
        )


def _find_drop_reason(profile: TableProfile, position: int) -> str | None:
    """Return why a covariate cannot be used, as a predicate, or None if it can."""
    name = profile.columns[position]
    n_observed = profile["count"][position]
    if n_observed == 0:
        return "is empty"
    if position not in profile.category_counts:
        if is_identifier_name(name) and not profile["n_fractional"][position]:
            return IDENTIFIER_REASON
        return None if profile.variance[position] else "is constant"
    counts = profile.category_counts[position]
    if counts is None:
        return f"holds dates, or over {MAX_CATEGORIES} labels, which can serve as row groups,"
    if not isinstance(profile.dtypes[position], pd.CategoricalDtype):
        check_numeric_strings(name, counts)
    if len(counts) == n_observed > 2:
        return "holds names or dates"
    return None if len(counts) > 1 else "is constant"


def _build_indicator_features(
    name: Hashable, counts: pd.Series, dtype: ColumnDtype
) -> list[Feature]:
    categories = sort_categories(counts, dtype)
    order = counts.index.get_indexer(pd.Index(categories, dtype=object))
    proportions = counts.to_numpy(float)[order]
    proportions /= proportions.sum()
    reference = False if dtype.kind == "b" else categories[proportions.argmax()]
    return [
        Feature(
            name,
            mean=proportion,
            centre=proportion,
            scale=np.sqrt(proportion * (1 - proportion)),
            category=category,
            reference=reference,
        )
        for category, proportion in zip(categories, proportions, strict=True)
        if category != reference
    ]
