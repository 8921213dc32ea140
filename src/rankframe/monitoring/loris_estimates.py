"""Yearly totals from the convex Poisson estimator of Robin et al., with bootstrap errors."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.blocks import Block
from rankframe._utils.threads import map_in_threads
from rankframe.impute.convex.bootstrap import BootstrapReplicate, fit_bootstrap_replicate
from rankframe.impute.convex.dispersion import estimate_dispersion
from rankframe.impute.convex.hyperparameters import HYPERPARAMETERS
from rankframe.impute.convex.row_posterior import RowPosterior
from rankframe.loris.estimator import Loris
from rankframe.loris.objective.families import Poisson
from rankframe.monitoring.estimates import (
    DRAWS_PER_GLOBAL_SAMPLE,
    ImputationSampler,
    ModelEstimates,
)
from rankframe.monitoring.survey.records import SURVEY_TERMS, SpeciesCounts
from rankframe.monitoring.validation import INTERVAL_DRAW_COUNT, HoldOut, Validation, validate_model
from rankframe.preprocessing.covariates import CELL_COVARIATE, COLUMN_COVARIATE, ROW_COVARIATE

EFFECT_KINDS = {ROW_COVARIATE: "site", COLUMN_COVARIATE: "year", CELL_COVARIATE: "visit"}


def _build_region_trends(years: Array, regions: Array) -> dict[str, sparse.csr_array]:
    """Return for each region a matrix with the standardised time in the rows of its sites."""
    time = sparse.csr_array(divide_or_default(years - years.mean(), years.std())[None])
    return {
        f"trend of region {region}": sparse.csr_array((regions == region)[:, None]) @ time
        for region in np.unique(regions)
    }


def fit_loris(
    records: SpeciesCounts, seed: int, regions: Array | None = None, refine: str | None = None
) -> Loris:
    """Fit `Loris` to one species' counts, covariates and effort.

    Each region has sparse year effects, as a row group, and a linear trend.
    """
    year_covariates = records.year_covariates
    column_covariates = None
    if year_covariates is not None:
        column_covariates = dict(year_covariates.set_axis(records.counts.columns).items())
    row_groups = None
    region_trends = None
    if regions is not None and regions.any():
        row_groups = pd.Series(pd.Categorical(regions), name="(region)")
        region_trends = _build_region_trends(records.years, regions)
    return Loris("poisson", covariate_effects="common", refine=refine, random_state=seed).fit(
        records.counts.reset_index(drop=True),
        row_covariates=records.site_covariates,
        column_covariates=column_covariates,
        cell_covariates=records.visit_covariates,
        row_groups=row_groups,
        dictionary=region_trends,
        offset=None if records.offset is None else records.imputed_offset,
        times=records.years if records.months is None else None,
    )


class LorisBootstrap:
    """The convex fit of one species, and draws of its counts. Tables are sites x columns."""

    def __init__(self, records: SpeciesCounts, regions: Array, seed: int) -> None:
        self.records = records
        self.loris = fit_loris(records, seed, regions)
        self.dispersion = estimate_dispersion(self.loris.convex_fit_)
        partition = self.loris.dataset_.partition
        assert partition is not None
        self.blocks = [block for block, _ in self.loris.imputer_.encode_blocks(partition)]

    def compute_means(self) -> Array:
        return np.asarray(self.loris.fitted("fill"))

    def fit_replicate(self, rng: np.random.Generator) -> BootstrapReplicate:
        return fit_bootstrap_replicate(self.loris.convex_fit_, self.dispersion, rng)

    def _compute_posteriors(self, replicate: BootstrapReplicate) -> list[RowPosterior]:
        return map_in_threads(
            lambda block: RowPosterior(block, replicate.column_parameters, self.dispersion),
            self.blocks,
        )

    def draw_means(self, replicate: BootstrapReplicate, rng: np.random.Generator) -> Array:
        links = [posterior.draw_link(rng) for posterior in self._compute_posteriors(replicate)]
        return Poisson().mean(np.hstack(links)).T

    def draw_table(self, rng: np.random.Generator) -> Array:
        """Return the counts, with a draw for each missing one."""
        posteriors = self._compute_posteriors(self.fit_replicate(rng))
        values = np.hstack([posterior.draw_values(rng) for posterior in posteriors]).T
        counts = self.records.counts.to_numpy()
        return np.where(np.isnan(counts), values, counts)


class LorisEstimates(ModelEstimates):
    def __init__(self, records: SpeciesCounts, regions: Array, seed: int) -> None:
        super().__init__(records, regions)
        self.bootstrap = LorisBootstrap(records, regions, seed)
        self.means = self.bootstrap.compute_means()
        self.notes = [
            str(note._replace(kind=SURVEY_TERMS[note.kind]))
            for note in self.bootstrap.loris.imputer_.encoder.notes
        ]
        rng = np.random.default_rng(seed)
        self._replicates = [
            self.bootstrap.fit_replicate(rng) for _ in range(HYPERPARAMETERS.replicate_count)
        ]
        self._estimate_covariances(rng)
        self.effects = self._build_effects_table()

    def _estimate_covariances(self, rng: np.random.Generator) -> None:
        is_missing = np.isnan(self.counts)
        replicate_sums = []
        for replicate in self._replicates:
            means = self.bootstrap.draw_means(replicate, rng)
            replicate_sums.append(
                [
                    self.aggregate_cells(means * is_missing),
                    self.aggregate_cells(means * ~is_missing),
                ]
            )
        deviations = replicate_sums - np.mean(replicate_sums, axis=0)
        missing_deviations, observed_deviations = deviations.transpose(1, 2, 3, 0)
        scaled_deviations = missing_deviations.mT / (len(self._replicates) - 1)
        dispersion = self.bootstrap.dispersion
        dispersions = np.hstack(list(map(dispersion.compute_by_cell, self.bootstrap.blocks))).T
        self.set_covariances(
            missing_deviations @ scaled_deviations,
            observed_deviations @ scaled_deviations,
            np.maximum(dispersions + dispersion.overdispersion * self.means, 1) * self.means,
        )

    def _build_effects_table(self) -> pd.DataFrame | None:
        """Return the unpenalised effects, and the fraction of replicates that `selected` each."""
        loris = self.bootstrap.loris
        metadata = loris.imputer_.encoder.effect_metadata
        is_covariate = metadata["kind"].isin(EFFECT_KINDS)
        if not is_covariate.any():
            return None
        table = loris.effect_intervals().drop(columns="column")
        table["kind"] = table["kind"].map(EFFECT_KINDS)
        table["selected"] = np.mean(
            [replicate.alpha != 0 for replicate in self._replicates], axis=0
        )
        table["spread"] = 1 / metadata["scale_factor"].astype(float)
        return table[is_covariate].reset_index(drop=True)

    def get_sampler(self) -> ImputationSampler:
        return self.bootstrap

    def draw_subset(
        self, rows: Array, columns: Array, rng: np.random.Generator, count: int
    ) -> Array:
        is_requested = np.isin(np.arange(len(self.counts)), rows)
        block = Block.concatenate(
            [
                block.take(is_requested[block.first_row :][: block.layout.n_rows])
                for block in self.bootstrap.blocks
            ]
        )
        values = np.empty((len(rows), columns.sum(), count))
        for index in range(count):
            if index % DRAWS_PER_GLOBAL_SAMPLE == 0:
                replicate = self._replicates[rng.integers(len(self._replicates))]
                posterior = RowPosterior(
                    block, replicate.column_parameters, self.bootstrap.dispersion
                )
            values[:, :, index] = posterior.draw_values(rng)[columns].T
        return values


def _select_training_records(records: SpeciesCounts, hold_out: HoldOut) -> SpeciesCounts:
    is_sampled = hold_out.is_sampled
    site_covariates = records.site_covariates
    if site_covariates is not None:
        site_covariates = site_covariates[is_sampled].reset_index(drop=True)
    visit_covariates = records.visit_covariates
    if visit_covariates is not None:
        visit_covariates = {name: table[is_sampled] for name, table in visit_covariates.items()}
    return replace(
        records,
        counts=records.counts[is_sampled].mask(hold_out.is_held_out),
        site_covariates=site_covariates,
        visit_covariates=visit_covariates,
        offset=None if records.offset is None else records.imputed_offset[is_sampled],
    )


def validate_loris(records: SpeciesCounts, regions: Array, seed: int) -> Validation | None:
    def predict(hold_out: HoldOut, rng: np.random.Generator) -> tuple[Array, Array]:
        training_records = _select_training_records(records, hold_out)
        bootstrap = LorisBootstrap(training_records, regions[hold_out.is_sampled], seed)
        draws = [
            bootstrap.draw_table(rng)[hold_out.is_held_out] for _ in range(INTERVAL_DRAW_COUNT)
        ]
        return bootstrap.compute_means()[hold_out.is_held_out], np.transpose(draws)

    return validate_model(records, "loris", predict, seed)
