"""The Gaussian variational posterior of each site's latent value, in each latent class."""

import copy
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import betaln

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.simd import FLOAT32_WIDTH
from rankframe.count_model import latent_classes as classes
from rankframe.count_model.design import Sites
from rankframe.count_model.hyperparameters import HYPERPARAMETERS
from rankframe.count_model.kalman import (
    MEAN,
    PRECISION,
    SCORE,
    SHIFT,
    VARIANCE,
    run_kalman_smoother,
    to_float32,
)
from rankframe.count_model.model import CountModel
from rankframe.count_model.variational_step import (
    OCCUPANCY_PROBABILITY,
    CellCounts,
    update_gaussian_factors,
)

# In its negative binomial form, the intercept's log-F prior has its left tail's slope as a count.
INTERCEPT_PSEUDO_COUNT = HYPERPARAMETERS.intercept_tail_slopes[0]


class LinearResponses(NamedTuple):
    """Cells x columns: the response of the latent value f to a perturbation of each column."""

    means: Array
    """For an observed column, the derivative of f's mean in the log count. For a missing one, the
    response to a unit shift of its factor, which is the posterior covariance."""
    scores: Array
    """The response of the scores. Between observed columns, it is the site's information."""


class SitePosterior:
    """The posterior of some sites, at their observed cells or, with `include_missing`, at all.

    A cell array lists each site's intercept cell and then its columns. The posterior moments are
    cells x latent classes.
    """

    model: CountModel
    linear_predictor: Array
    """Sites x columns: the offset plus the global effects."""
    precision: Array
    """That of the Gaussian factors from which `update` last computed the moments."""
    class_probabilities: Array
    """Sites x classes, as of the last `update`."""

    def __init__(self, sites: Sites, model: CountModel, *, include_missing: bool = False) -> None:
        self.sites = sites
        is_included = (sites.weights > 0) | include_missing
        self._cell_mask = np.column_stack([np.ones(len(sites), bool), is_included])
        row_indices, column_indices = np.nonzero(self._cell_mask)
        # The kernels need contiguous indices.
        self.row_indices = row_indices.copy()
        self.column_indices = column_indices.copy()
        self.site_starts = np.r_[0, np.cumsum(self._cell_mask.sum(axis=1))]
        self.intercept_indices = self.site_starts[:-1]
        self._counts = self._build_cell_counts()
        self.gaussian_factors = np.zeros((2, len(row_indices), FLOAT32_WIDTH), np.float32)
        self._smoothed = np.empty((4, len(row_indices), FLOAT32_WIDTH), np.float32)
        self.set_model(model)
        if not include_missing:
            self._initialize_factors()

    @property
    def mean(self) -> Array:
        return self._smoothed[MEAN]

    @property
    def variance(self) -> Array:
        return self._smoothed[VARIANCE]

    @property
    def score(self) -> Array:
        """The gradient of the site's marginal log likelihood in the linear predictor."""
        return self._smoothed[SCORE]

    @property
    def occupancy_probability(self) -> Array:
        return self._smoothed[OCCUPANCY_PROBABILITY]

    @property
    def information(self) -> Array:
        """Each count's information on its log mean, beyond that of the site's other counts."""
        return self.precision * (1 - self.precision * self.variance)

    def to_cells(self, table: Array, intercept_value: float = 0) -> Array:
        """Convert sites x columns to a cell array."""
        return np.column_stack([np.full(len(table), intercept_value), table])[self._cell_mask]

    def to_table(self, cells: Array) -> Array:
        """Convert a cell array to sites x columns, with 0 for the cells that it does not list."""
        table = np.zeros((*self._cell_mask.shape, *cells.shape[1:]), cells.dtype)
        table[self._cell_mask] = cells
        return table[:, 1:]

    def _build_cell_counts(self) -> CellCounts:
        values = self.to_cells(self.sites.counts, INTERCEPT_PSEUDO_COUNT)
        # The beta function is expensive, so it is evaluated on distinct counts and sizes only.
        distinct_counts, normalizer_indices = np.unique(values, return_inverse=True)
        distinct_counts = distinct_counts[:, None]
        sizes, size_indices = np.unique(classes.NEGATIVE_BINOMIAL_SIZE, return_inverse=True)
        count_normalizers = -betaln(distinct_counts + 1, sizes) - np.log(distinct_counts + sizes)
        prior_normalizers = np.full(FLOAT32_WIDTH, -betaln(*HYPERPARAMETERS.intercept_tail_slopes))
        log_normalizers = np.vstack([count_normalizers[:, size_indices], prior_normalizers])
        normalizer_indices[self.intercept_indices] = len(count_normalizers)
        log_range = np.log(HYPERPARAMETERS.max_outlier_count)
        outlier_densities = HYPERPARAMETERS.outlier_probability / log_range / np.maximum(values, 1)
        return CellCounts(
            values=to_float32(values),
            weights=to_float32(self.to_cells(self.sites.weights, 1)),
            linear_predictor=np.zeros(len(values), np.float32),
            outlier_log_probabilities=to_float32(np.log(outlier_densities)),
            normalizer_indices=normalizer_indices,
            log_normalizers=to_float32(log_normalizers),
        )

    def set_model(self, model: CountModel) -> None:
        """Replace the model. The Gaussian factors stay the same functions of the log means."""
        self.model = model
        effects = model.design.compute_linear_predictor(self.sites, model.global_effects)
        self.linear_predictor = self.sites.offset + effects
        cell_predictor = to_float32(self.to_cells(self.linear_predictor))
        change = cell_predictor - self._counts.linear_predictor
        self.gaussian_factors[SHIFT] -= self.gaussian_factors[PRECISION] * change[:, None]
        self._counts = self._counts._replace(linear_predictor=cell_predictor)
        self._counts.weights[self.intercept_indices] = model.prior_concentration

    def with_added_offset(self, offset: Array) -> SitePosterior:
        """Return a copy in which `offset` is added to the sites' offset."""
        shifted = copy.copy(self)
        shifted.sites = replace(self.sites, offset=self.sites.offset + offset)
        shifted.gaussian_factors = self.gaussian_factors.copy()
        shifted._smoothed = self._smoothed.copy()
        shifted.set_model(self.model)
        return shifted

    def _estimate_site_ratios(self) -> Array:
        """Return sites x classes of the mean ratio of a count to exp(linear predictor).

        It is the geometric mean of the positive counts in classes with little noise or with
        unoccupied years, and tends to the arithmetic mean as the noise grows.
        """
        counts = self.sites.counts
        expected = np.exp(self.linear_predictor) * (self.sites.weights > 0)
        total_counts = counts.sum(axis=1) + INTERCEPT_PSEUDO_COUNT
        log_arithmetic = np.log(divide_or_default(total_counts, expected.sum(axis=1), 1))
        log_ratios = np.log(np.maximum(counts, 1)) - self.linear_predictor
        is_positive = counts > 0
        log_geometric = divide_or_default(
            (log_ratios * is_positive).sum(axis=1), is_positive.sum(axis=1), log_arithmetic
        )
        weights = np.where(classes.OCCUPANCY < 1, 0, 1 / (1 + classes.NEGATIVE_BINOMIAL_SIZE))
        return np.exp(log_geometric[:, None] + np.outer(log_arithmetic - log_geometric, weights))

    def _initialize_factors(self) -> None:
        """Centre each factor halfway between its count and the site's mean count."""
        site_ratios = to_float32(self._estimate_site_ratios())
        sizes = to_float32(classes.NEGATIVE_BINOMIAL_SIZE)
        scales = np.exp(self._counts.linear_predictor)[:, None]
        ratios = (site_ratios[self.row_indices] + self._counts.values[:, None] / scales) / 2
        fisher_information = 1 / (1 / (ratios * scales) + 1 / sizes)
        precision = np.minimum(fisher_information, HYPERPARAMETERS.max_initial_precision)
        factors = self.gaussian_factors
        factors[PRECISION] = precision * self._counts.weights[:, None]
        factors[PRECISION, self.intercept_indices] = HYPERPARAMETERS.initial_intercept_precision
        factors[SHIFT] = factors[PRECISION] * np.log(ratios)
        factors[SHIFT, self.intercept_indices] = 0

    def update(
        self, iteration_count: int = 1, step_size: float = HYPERPARAMETERS.posterior_step_size
    ) -> None:
        """Alternate the Kalman smoother and the natural gradient step of the Gaussian factors.

        The moments, `precision` and `class_probabilities` are then those before the last step.
        """
        process = self.model.process
        for iteration in range(iteration_count):
            if iteration == iteration_count - 1:
                self.precision = self.gaussian_factors[PRECISION].copy()
            divergences = run_kalman_smoother(
                self.site_starts,
                self.column_indices,
                process,
                self.gaussian_factors,
                self._smoothed,
            )
            log_likelihoods = update_gaussian_factors(
                self.site_starts,
                self.column_indices,
                process.times,
                self._counts,
                self.model.observation_model,
                step_size,
                self.gaussian_factors,
                self._smoothed,
            )
        lower_bounds = log_likelihoods - divergences
        self.class_probabilities = classes.compute_class_probabilities(
            self.model.class_logits + HYPERPARAMETERS.tempering_exponent * lower_bounds
        )

    def average_over_classes(self, cells: Array) -> Array:
        """Average cells x classes with each site's class probabilities."""
        probabilities = self.class_probabilities.astype(np.float32)[self.row_indices]
        return np.einsum("ij,ij->i", cells, probabilities)

    def _broadcast_geometric_mean(self, parameters: Array) -> Array:
        """Average 1 x states x classes for each site, and return sites x states x equal lanes."""
        means = np.exp(self.class_probabilities @ np.log(parameters[0].T))
        return to_float32(means[:, :, None].repeat(FLOAT32_WIDTH, axis=2))

    def compute_linear_responses(self) -> LinearResponses:
        """Compute the responses in each site's average class.

        Here the lanes of the Kalman smoother hold one perturbed column each, not one class.
        """
        process = self.model.process
        process = process._replace(
            variances=self._broadcast_geometric_mean(process.variances),
            decay_rates=self._broadcast_geometric_mean(process.decay_rates),
        )
        precision = self.average_over_classes(self.precision)
        perturbations = np.where(self._counts.weights > 0, precision, 1)
        factors = np.empty_like(self.gaussian_factors)
        factors[PRECISION] = precision[:, None]
        column_count = self.model.design.n_columns
        batch_count = math.ceil(column_count / FLOAT32_WIDTH)
        # The intercept cells are in batch -1, so they are never perturbed.
        batch_indices, lanes = np.divmod(self.column_indices - 1, FLOAT32_WIDTH)
        outputs = np.empty((batch_count, 3, *factors.shape[1:]), np.float32)
        for batch_index, out in enumerate(outputs):
            cells = np.flatnonzero(batch_indices == batch_index)
            factors[SHIFT] = 0
            factors[SHIFT, cells, lanes[cells]] = perturbations[cells]
            run_kalman_smoother(self.site_starts, self.column_indices, process, factors, out)

        def join_batches(batches: Array) -> Array:
            joined = batches[0] if batch_count == 1 else np.hstack(list(batches))
            return joined[:, :column_count]

        return LinearResponses(join_batches(outputs[:, MEAN]), join_batches(outputs[:, SCORE]))


def fit_posterior(sites: Sites, model: CountModel) -> SitePosterior:
    """Return the posterior of all cells. A site's depends only on its data and on the model."""
    observed = SitePosterior(sites, model)
    observed.update(HYPERPARAMETERS.posterior_iterations - 1)
    posterior = SitePosterior(sites, model, include_missing=True)
    factors = posterior.gaussian_factors
    factors[:, posterior.to_cells(sites.weights, 1) > 0] = observed.gaussian_factors
    # The intercept of an unvisited site has the variance of the visited sites' intercepts.
    is_unvisited = ~sites.weights.any(axis=1)
    unvisited_intercepts = posterior.intercept_indices[is_unvisited]
    factors[PRECISION, unvisited_intercepts] = 1 / model.intercept_moments.log_variance
    factors[SHIFT, unvisited_intercepts] = 0
    posterior.update(step_size=0)
    prior_probabilities = classes.compute_class_probabilities(model.class_logits)
    posterior.class_probabilities[is_unvisited] = prior_probabilities
    return posterior
