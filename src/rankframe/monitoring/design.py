"""Encoding of one species' records as the count model's sites and design."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe.count_model.design import (
    TREND_PROFILE,
    DesignEffect,
    SiteDesign,
    Sites,
    build_site_design,
)
from rankframe.count_model.hyperparameters import HYPERPARAMETERS
from rankframe.loris.objective.timeline import Timeline
from rankframe.monitoring.survey.records import SURVEY_TERMS, SpeciesCounts
from rankframe.preprocessing.covariates import (
    CELL_COVARIATE,
    COLUMN_COVARIATE,
    ROW_COVARIATE,
    Feature,
    FeatureCoding,
    fit_feature_coding,
)
from rankframe.preprocessing.profile import compute_profile
from rankframe.preprocessing.sentinels import count_sentinels, warn_about_sentinels

MIN_YEARS_FOR_TRENDS = 3


class EncodedRecords(NamedTuple):
    design: SiteDesign
    sites: Sites
    """Without the Mundlak terms."""
    effect_metadata: list[dict[str, Any]]
    """Each covariate effect's `kind`, `name` and `reference` category, and in `unit` the factor
    from its coefficient to the reported effect."""
    notes: list[str]


class _EncodedCovariates(NamedTuple):
    coding: FeatureCoding
    matrix: Array
    """Sites, columns or flattened cells x features."""

    def list_features(self) -> list[tuple[Feature, Array]]:
        """Pair each feature with its column of `matrix`."""
        return list(zip(self.coding.features, self.matrix.T, strict=True))


class _CovariateEffect(NamedTuple):
    design_effect: DesignEffect
    site_feature: Array
    """Its column of `Sites.features`."""
    metadata: dict[str, Any]


def _encode_covariates(
    kind: str, frame: pd.DataFrame | None, row_count: int, training_mask: Array | None = None
) -> _EncodedCovariates:
    """Fit a coding on the rows in `training_mask`, by default all, and encode every row."""
    if frame is None:
        return _EncodedCovariates(FeatureCoding(kind), np.zeros((row_count, 0)))
    training_frame = frame if training_mask is None else frame[training_mask]
    profile = compute_profile(training_frame)
    warn_about_sentinels(profile, partial(count_sentinels, training_frame))
    coding = fit_feature_coding(kind, profile, True)
    coding = coding.drop_duplicate_features(coding.compute_fingerprints(training_frame, 0))
    return _EncodedCovariates(coding, coding.encode_frame(frame, row_count))


def _build_visit_frame(records: SpeciesCounts) -> pd.DataFrame | None:
    """Return the visit covariates with one row per cell, in row-major order."""
    if not records.visit_covariates:
        return None
    columns = {name: table.ravel() for name, table in records.visit_covariates.items()}
    return pd.DataFrame(columns).infer_objects()


def _describe_effect(kind: str, feature: Feature) -> dict[str, Any]:
    return {
        "kind": kind,
        "name": feature.name,
        "reference": feature.reference,
        "scale_factor": 1 / feature.scale,
    }


def _list_effects(
    by_site: _EncodedCovariates,
    by_year: _EncodedCovariates,
    by_visit: _EncodedCovariates,
    years: Array,
) -> list[_CovariateEffect]:
    ones = np.ones(len(by_site.matrix))
    effects = []
    for feature, values in by_site.list_features():
        effect = DesignEffect(("site", feature.covariate))
        effects.append(_CovariateEffect(effect, values, _describe_effect("site", feature)))
    for feature, values in by_year.list_features():
        effect = DesignEffect(("year", feature.covariate), time_profile=values)
        effects.append(_CovariateEffect(effect, ones, _describe_effect("year", feature)))
    # Similar sites may share a trend, which then also applies to those that are rarely visited.
    has_few_covariates = len(by_site.coding.input_names) <= HYPERPARAMETERS.max_trend_covariates
    if has_few_covariates and len(set(years)) >= MIN_YEARS_FOR_TRENDS:
        for feature, values in by_site.list_features():
            effect = DesignEffect(("site trend", feature.covariate), time_profile=TREND_PROFILE)
            metadata = _describe_effect("site trend", feature)
            metadata["name"] += " x time"
            metadata["scale_factor"] /= years.std()
            effects.append(_CovariateEffect(effect, values, metadata))
    for index, feature in enumerate(by_visit.coding.features):
        effect = DesignEffect(("visit", feature.covariate), visit_feature_index=index)
        effects.append(_CovariateEffect(effect, ones, _describe_effect("visit", feature)))
    return effects


def encode_records(records: SpeciesCounts, regions: Array) -> EncodedRecords:
    """Encode the counts and the covariates. `regions` has each site's region index."""
    counts = records.counts.to_numpy()
    site_count, column_count = counts.shape
    observed_mask = ~np.isnan(counts)
    by_site = _encode_covariates(ROW_COVARIATE, records.site_covariates, site_count)
    by_year = _encode_covariates(COLUMN_COVARIATE, records.year_covariates, column_count)
    by_visit = _encode_covariates(
        CELL_COVARIATE, _build_visit_frame(records), counts.size, observed_mask.ravel()
    )

    months = None if records.months is None else records.months.astype(float)
    timeline = Timeline(records.years.astype(float), months)
    effects = _list_effects(by_site, by_year, by_visit, timeline.years)
    design_effects = [effect.design_effect for effect in effects]
    design = build_site_design(timeline, design_effects, regions.max() + 1)
    site_features = np.reshape([effect.site_feature for effect in effects], (-1, site_count)).T
    sites = Sites(
        counts=np.nan_to_num(counts),
        weights=observed_mask.astype(float),
        offset=records.imputed_offset,
        features=site_features,
        visit_features=by_visit.matrix.reshape(*counts.shape, len(by_visit.coding.features)),
        regions=regions,
    )
    notes = [
        str(note._replace(kind=SURVEY_TERMS[note.kind]))
        for covariates in (by_site, by_year, by_visit)
        for note in covariates.coding.notes
    ]
    return EncodedRecords(design, sites, [effect.metadata for effect in effects], notes)
