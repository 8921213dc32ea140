"""Yearly totals from the latent-class state-space model of counts."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import LocalBlocks, add_sums
from rankframe._utils.memory import require_memory
from rankframe._utils.threads import map_in_threads
from rankframe.count_model.design import SiteDesign, Sites
from rankframe.count_model.intervals import compute_effect_intervals
from rankframe.count_model.model import CountModel
from rankframe.count_model.predictive import ChunkedPredictive, PosteriorPredictive
from rankframe.count_model.residuals import ResidualSums
from rankframe.count_model.totals import YearSums, compute_total_covariances, compute_year_sums
from rankframe.count_model.training import MAX_ITERATIONS, fit_count_model
from rankframe.errors import DataWarning
from rankframe.monitoring.design import encode_records
from rankframe.monitoring.estimates import (
    DRAWS_PER_GLOBAL_SAMPLE,
    ImputationSampler,
    ModelEstimates,
)
from rankframe.monitoring.survey.records import SpeciesCounts
from rankframe.monitoring.validation import INTERVAL_DRAW_COUNT, HoldOut, Validation, validate_model

# Peak memory per derivative of a region's total with respect to an effect, including temporaries.
BYTES_PER_DERIVATIVE = 100


def _read_sites(chunk: Sites) -> Sites:
    """The reader for `fit_count_model`. Here the chunks are already encoded."""
    return chunk


def fit_sites(design: SiteDesign, sites: Sites) -> tuple[CountModel, ResidualSums]:
    # `LocalBlocks` is typed for LORIS blocks, but only passes its items to the reader.
    chunks: Any = [sites[rows] for rows in sites.split_into_chunks()]
    return fit_count_model(LocalBlocks(chunks), _read_sites, design)


@dataclass(frozen=True)
class _StateSpaceSampler:
    """Encodes the sites again on first use, so that the results of many species stay small."""

    records: SpeciesCounts
    region_codes: Array
    model: CountModel

    @cached_property
    def _predictive(self) -> ChunkedPredictive:
        # The fit has already issued these warnings.
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            encoded = encode_records(self.records, self.region_codes)
        return ChunkedPredictive(encoded.design.add_mundlak_terms(encoded.sites), self.model)

    def draw_table(self, rng: np.random.Generator) -> Array:
        return self._predictive.draw_completed_table(self.model.effects_posterior.draw(rng), rng)


class StateSpaceEstimates(ModelEstimates):
    """The constructor only encodes the records, so that validation can run alongside `fit`."""

    def __init__(self, records: SpeciesCounts, region_codes: Array) -> None:
        super().__init__(records, region_codes)
        encoded = encode_records(records, region_codes)
        self.design = encoded.design
        self.sites = encoded.sites
        self.notes = encoded.notes
        self._effect_metadata = encoded.effect_metadata
        n_regions = self.design.n_regions
        n_totals = self.aggregation_matrix.shape[1]
        n_effects = len(self._effect_metadata)
        require_memory(
            BYTES_PER_DERIVATIVE * n_regions * n_totals * (self.design.n_columns + n_effects),
            f"A fit of {n_effects:,} effects in {n_regions:,} regions",
            "Merge some regions, or some categories of the covariates.",
        )

    def fit(self) -> None:
        self._training_sites = self.design.add_mundlak_terms(self.sites)
        self.model, residual_sums = fit_sites(self.design, self._training_sites)
        self._compute_moments()
        if not self.model.has_converged:
            self.notes.append(f"The year effects did not converge in {MAX_ITERATIONS} iterations.")
        if self._effect_metadata:
            metadata = pd.DataFrame(self._effect_metadata)
            scale_factors = metadata.pop("scale_factor").to_numpy()
            intervals = compute_effect_intervals(self.model, residual_sums, scale_factors)
            self.effects = metadata.join(intervals)

    def _compute_moments(self) -> None:
        """Set the means and covariances from the posterior predictive distribution."""
        sites = self._training_sites
        self.means = np.empty(self.counts.shape)
        cell_variances = np.empty(self.counts.shape)

        def predict_chunk(rows: Array) -> YearSums:
            predictive = PosteriorPredictive(sites[rows], self.model)
            self.means[rows] = predictive.means
            cell_variances[rows] = np.maximum(
                predictive.variances - predictive.process_variances, 0
            )
            return compute_year_sums(predictive, self.site_weights[rows], self.aggregation_matrix)

        year_sums = add_sums(map_in_threads(predict_chunk, sites.split_into_chunks()))
        process_covariance, cross_covariance = compute_total_covariances(self.model, year_sums)
        self.set_covariances(process_covariance, cross_covariance, cell_variances)

    def get_sampler(self) -> ImputationSampler:
        return _StateSpaceSampler(self.records, self.region_codes, self.model)

    def draw_subset(
        self, rows: Array, columns: Array, rng: np.random.Generator, count: int
    ) -> Array:
        predictive = PosteriorPredictive(self._training_sites[rows], self.model)
        is_requested = np.isnan(self.counts[rows]) & columns
        draws = np.zeros((len(rows), columns.sum(), count))
        n_batches = -(-count // DRAWS_PER_GLOBAL_SAMPLE)
        for batch in np.array_split(draws, n_batches, axis=2):
            global_effects = self.model.effects_posterior.draw(rng)
            batch[is_requested[:, columns]] = predictive.draw(
                rng, global_effects, batch.shape[2], is_requested
            )
        return draws


def validate_state_space(estimates: StateSpaceEstimates, seed: int) -> Validation | None:
    """Refit without some counts, and score the predictions. `estimates` need not be fitted."""

    def predict_held_out(hold_out: HoldOut, rng: np.random.Generator) -> tuple[Array, Array]:
        design = estimates.design
        sites = estimates.sites[hold_out.is_sampled]
        is_training = ~hold_out.is_held_out
        training_sites = design.add_mundlak_terms(
            replace(sites, counts=sites.counts * is_training, weights=sites.weights * is_training)
        )
        model, _ = fit_sites(design, training_sites)
        means = []
        draws = []
        for rows in training_sites.split_into_slices():
            is_held_out = hold_out.is_held_out[rows]
            predictive = PosteriorPredictive(training_sites[rows], model, is_joint=False)
            draws.append(
                predictive.draw(rng, draw_count=INTERVAL_DRAW_COUNT, cell_mask=is_held_out)
            )
            means.append(predictive.means[is_held_out])
        return np.concatenate(means), np.concatenate(draws)

    return validate_model(estimates.records, "state-space", predict_held_out, seed)
