"""The Poisson site + year model: its fit, covariance and draws, as in TRIM."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import shortest_path

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe.loris.objective.families import draw_poisson
from rankframe.monitoring.years import build_indicator_matrix

MAX_PROPORTIONAL_FITTING_ITERATIONS = 5000
# The largest relative change of a column's multiplier at convergence.
PROPORTIONAL_FITTING_TOLERANCE = 1e-10
# A scoring step moves a log mean by at most 1, and the logs of two counts differ by less than 42.
MAX_SCORING_ITERATIONS = 100
SCORING_TOLERANCE = 1e-8
# An eigenvalue below this fraction of the total information belongs to an unidentified contrast.
RANK_TOLERANCE = 1e-10
# Keeps the draws of a weakly identified effect finite.
MAX_LOG_EFFECT = 20


class PearsonStatistics(NamedTuple):
    """Sums from which the dispersion and the serial correlation are estimated."""

    chi_square: float
    df: float
    lag_product_sum: float
    """The sum of the products of a site's Pearson residuals in consecutive columns."""
    lag_pair_count: float


class _SiteInformation(NamedTuple):
    """The site effects' part of the Fisher information, which is diagonal and so is eliminated."""

    diagonal: Array
    """Shape `(n_sites,)`."""
    mean_design: Array
    """Each site's information-weighted mean of the design, shape `(n_sites, n_effects)`. A site
    effect moves by minus its product with a change in the time effects."""


@dataclass(frozen=True)
class SiteYearFit:
    """`log mean = offset + site effect + design @ time effects`.

    Tables have shape `(n_sites, n_columns)`.
    """

    counts: Array
    means: Array
    design: Array
    """Indicators of the years and months, or a piecewise linear basis with knots at the change
    points, shape `(n_columns, n_effects)`."""
    unidentified_mask: Array
    """The cells whose maximum likelihood means are undetermined or infinite."""
    correlation: float = 0.0
    """The AR(1) correlation of a site's counts in consecutive years."""

    @classmethod
    def from_counts(cls, counts: Array, years: Array, months: Array | None, offset: Array) -> Self:
        """Fit an effect for each year and month by Poisson maximum likelihood."""
        factors = [years] if months is None else [years, months]
        indicator_matrices = [build_indicator_matrix(factor) for factor in factors]
        exposure = np.exp(offset)
        unidentified_mask = np.zeros(counts.shape, bool)
        for indicators in indicator_matrices:
            is_bounded, is_zero = _find_boundary_cells(counts, indicators)
            exposure = exposure * (is_bounded & ~is_zero)
            unidentified_mask |= ~is_bounded
        means, has_converged = _fit_proportionally(counts, exposure, factors)
        fit = cls(counts, means, np.hstack(indicator_matrices), unidentified_mask)
        if has_converged:
            return fit
        # Proportional fitting is slow if only small counts link some years to the others.
        for _ in range(MAX_SCORING_ITERATIONS):
            fit, change = fit.take_scoring_step()
            if change < SCORING_TOLERANCE:
                break
        return fit

    @classmethod
    def from_changepoints(
        cls, counts: Array, years: Array, offset: Array, changepoints: Array
    ) -> Self:
        """Initialise a piecewise linear trend with zero slopes, for `take_scoring_step`."""
        segment_lengths = np.diff(np.r_[changepoints, years[-1]])
        design = np.clip(years[:, None] - changepoints, 0, segment_lengths).astype(float)
        exposure = np.exp(offset)
        site_rates = divide_or_default(
            np.nansum(counts, axis=1), (exposure * ~np.isnan(counts)).sum(axis=1)
        )
        return cls(counts, site_rates[:, None] * exposure, design, np.zeros(counts.shape, bool))

    @property
    def predictions(self) -> Array:
        """The means, with NaN where they are unidentified."""
        return np.where(self.unidentified_mask, np.nan, self.means)

    @cached_property
    def _observed_means(self) -> Array:
        """The means, with 0 at missing observations."""
        return self.means * ~np.isnan(self.counts)

    @cached_property
    def _precision(self) -> sparse.coo_array:
        """The working precision of the flattened log counts, under AR(1) errors within sites."""
        cell_indices = np.flatnonzero(self._observed_means)
        n_cells = len(cell_indices)
        site_indices = cell_indices // self.counts.shape[1]
        repeat_visits = np.flatnonzero(np.diff(site_indices) == 0) + 1
        lags = cell_indices[repeat_visits] - cell_indices[repeat_visits - 1]
        # Each visit's correlation with the previous visit to its site, or 0 for the first.
        correlations = np.zeros(n_cells)
        correlations[repeat_visits] = self.correlation**lags

        innovations = sparse.eye_array(n_cells)
        if n_cells > 1:
            innovations = innovations - sparse.diags_array(
                correlations[1:], offsets=-1, shape=(n_cells, n_cells)
            )
        sqrt_weights = sparse.csr_array(
            (np.sqrt(self._observed_means.flat[cell_indices]), (np.arange(n_cells), cell_indices)),
            (n_cells, self.counts.size),
        )
        innovation_scales = sparse.diags_array(1 / np.sqrt(1 - correlations**2))
        whitening = innovation_scales @ innovations @ sqrt_weights
        return (whitening.T @ whitening).tocoo()

    def _apply_precision(self, table: Array) -> Array:
        if not self.correlation:
            return self._observed_means * table
        return (self._precision @ table.ravel()).reshape(table.shape)

    @cached_property
    def _site_information(self) -> _SiteInformation:
        cell_weights = self._apply_precision(np.ones(self.counts.shape))
        diagonal = cell_weights.sum(axis=1)
        mean_design = divide_or_default(cell_weights @ self.design, diagonal[:, None])
        return _SiteInformation(diagonal, mean_design)

    @cached_property
    def _covariance_root(self) -> Array:
        """A root of the time effects' covariance at dispersion 1, shape `(n_effects, rank)`.

        The covariance is the pseudoinverse of the Schur complement of the site effects.
        """
        site_information, mean_design = self._site_information
        n_columns = len(self.design)
        if self.correlation:
            precision = self._precision
            column_information = sparse.coo_array(
                (precision.data, (precision.row % n_columns, precision.col % n_columns)),
                (n_columns, n_columns),
            ).toarray()
        else:
            column_information = np.diag(self._observed_means.sum(axis=0))
        schur_complement = (
            self.design.T @ column_information @ self.design
            - (mean_design.T * site_information) @ mean_design
        )
        eigenvalues, eigenvectors = np.linalg.eigh(schur_complement)
        is_identified = eigenvalues > RANK_TOLERANCE * site_information.sum()
        return eigenvectors[:, is_identified] / np.sqrt(eigenvalues[is_identified])

    def compute_pearson_statistics(self) -> PearsonStatistics:
        """Cells with a mean of 0, such as those of all-zero sites, are excluded."""
        means = self._observed_means
        is_included = means > 0
        residuals = divide_or_default(np.nan_to_num(self.counts) - means, np.sqrt(means))
        parameter_count = is_included.any(axis=1).sum() + self._covariance_root.shape[1]
        return PearsonStatistics(
            chi_square=(residuals**2).sum(),
            df=is_included.sum() - parameter_count,
            lag_product_sum=(residuals[:, 1:] * residuals[:, :-1]).sum(),
            lag_pair_count=int((is_included[:, 1:] & is_included[:, :-1]).sum()),
        )

    def take_scoring_step(self) -> tuple[Self, float]:
        """Return the fit after a Fisher scoring step, and the largest relative change of a mean."""
        site_information, mean_design = self._site_information
        root = self._covariance_root
        means = self._observed_means
        working_residuals = divide_or_default(np.nan_to_num(self.counts) - means, means)
        scores = self._apply_precision(working_residuals)
        site_scores = scores.sum(axis=1)
        time_scores = scores.sum(axis=0) @ self.design - site_scores @ mean_design
        time_step = root @ root.T @ time_scores
        site_step = divide_or_default(site_scores, site_information) - mean_design @ time_step
        log_step = site_step[:, None] + self.design @ time_step
        # A full step can overshoot far from the solution, so no log mean moves by more than 1.
        log_step /= max(np.abs(log_step).max(), 1)
        change = np.abs(log_step * means / (1 + means)).max()
        return replace(self, means=self.means * np.exp(log_step)), float(change)

    def _compute_model_covariance(self, weighted_means: Array, aggregation_matrix: Array) -> Array:
        """Return the covariance of the totals of `weighted_means`, by the delta method."""
        site_information, mean_design = self._site_information
        site_jacobian = weighted_means @ aggregation_matrix
        column_jacobian = aggregation_matrix.T * weighted_means.sum(axis=0)
        time_jacobian = column_jacobian @ self.design - site_jacobian.T @ mean_design
        time_root = time_jacobian @ self._covariance_root
        site_part = (site_jacobian.T * divide_or_default(1, site_information)) @ site_jacobian
        return site_part + time_root @ time_root.T

    def compute_totals_covariance(self, site_weights: Array, aggregation_matrix: Array) -> Array:
        """Return the covariance of the imputed totals at dispersion 1, `(n_totals, n_totals)`.

        It is that of all fitted means, with the part of the observed cells replaced by the
        covariance of their counts.
        """
        weights = site_weights[:, None]
        all_cells_part = self._compute_model_covariance(self.means * weights, aggregation_matrix)
        observed_cells_part = self._compute_model_covariance(
            self._observed_means * weights, aggregation_matrix
        )
        count_stds = np.sqrt(self._observed_means) * weights
        column_indices = np.arange(len(aggregation_matrix))
        lags = np.abs(column_indices[:, None] - column_indices)
        column_covariance = count_stds.T @ count_stds * self.correlation**lags
        counts_part = aggregation_matrix.T @ column_covariance @ aggregation_matrix
        return all_cells_part - observed_cells_part + counts_part

    def draw_subset(
        self, dispersion: float, rng: np.random.Generator, rows: Array, columns: Array, count: int
    ) -> Array:
        """Draw counts of shape `(len(rows), columns.sum(), count)`.

        The time effects are normal, the site multipliers gamma, and the counts negative binomial
        with variance `dispersion * mean`.
        """
        site_information, mean_design = self._site_information
        root = self._covariance_root
        # The gamma-Poisson mixture divides by `dispersion - 1`.
        dispersion = max(dispersion, 1 + 1e-9)
        time_effects = np.sqrt(dispersion) * root @ rng.standard_normal((root.shape[1], count))
        shapes = site_information[rows, None] / dispersion
        site_multipliers = divide_or_default(rng.gamma(shapes, size=(len(rows), count)), shapes)
        site_multipliers *= np.exp(np.minimum(-mean_design[rows] @ time_effects, MAX_LOG_EFFECT))
        column_multipliers = np.exp(np.minimum(self.design[columns] @ time_effects, MAX_LOG_EFFECT))
        means = self.means[rows][:, columns, None] * site_multipliers[:, None] * column_multipliers
        return draw_poisson(rng.gamma(means / (dispersion - 1)) * (dispersion - 1), rng)


def _fit_proportionally(counts: Array, exposure: Array, factors: list[Array]) -> tuple[Array, bool]:
    """Run iterative proportional fitting to the margins of the sites and `factors`.

    Returns:
        The means, and whether they converged.
    """
    observed_exposure = exposure * ~np.isnan(counts)
    observed_counts = np.nan_to_num(counts)
    site_totals = observed_counts.sum(axis=1)
    column_totals = observed_counts.sum(axis=0)
    factor_codes = [np.unique_inverse(factor).inverse_indices for factor in factors]
    factor_totals = [np.bincount(codes, column_totals) for codes in factor_codes]

    column_multipliers = np.ones(counts.shape[1])
    for _ in range(MAX_PROPORTIONAL_FITTING_ITERATIONS):
        previous_multipliers = column_multipliers
        site_multipliers = divide_or_default(site_totals, observed_exposure @ column_multipliers)
        column_exposure = site_multipliers @ observed_exposure
        for codes, observed_totals in zip(factor_codes, factor_totals, strict=True):
            fitted_totals = np.bincount(codes, column_exposure * column_multipliers)
            ratios = divide_or_default(observed_totals, fitted_totals)
            column_multipliers = column_multipliers * ratios[codes]
        has_converged = np.allclose(
            column_multipliers, previous_multipliers, rtol=PROPORTIONAL_FITTING_TOLERANCE, atol=0
        )
        if has_converged:
            break
    site_multipliers = divide_or_default(site_totals, observed_exposure @ column_multipliers)
    return np.outer(site_multipliers, column_multipliers) * exposure, has_converged


def _find_boundary_cells(counts: Array, level_indicators: Array) -> tuple[Array, Array]:
    """Find where the maximum likelihood means under one factor, such as the year, are degenerate.

    A level bounds another from above if some site has a positive count in the first and a visit in
    the second. The relation is transitive.

    Args:
        counts: Shape `(n_sites, n_columns)`.
        level_indicators: Shape `(n_columns, n_levels)`.

    Returns:
        Masks of the cells whose mean has an upper bound, and of those whose mean is 0.
    """
    is_visited = ~np.isnan(counts) @ level_indicators > 0
    is_detected = np.nan_to_num(counts) @ level_indicators > 0
    adjacency = is_detected.T @ is_visited.astype(float) > 0
    is_reachable = np.isfinite(shortest_path(adjacency, unweighted=True))
    reference_levels = is_detected.argmax(axis=1)
    has_zero_margin = ~is_detected.any(axis=1)[:, None] | ~is_detected.any(axis=0)
    is_bounded = (is_reachable[reference_levels] | has_zero_margin) & is_visited.any(axis=0)
    is_zero = has_zero_margin | ~is_reachable.T[reference_levels]
    column_levels = level_indicators.argmax(axis=1)
    return is_bounded[:, column_levels], is_zero[:, column_levels]
