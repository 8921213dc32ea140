"""The variational updates of the factor model's column parameters, from sums over the rows."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.linear_systems import (
    BatchedCholesky,
    get_packed_indices,
    solve_conjugate_gradient,
)
from rankframe.impute.factor.hyperparameters import HYPERPARAMETERS
from rankframe.impute.factor.overdispersion import compute_variance_inflation
from rankframe.impute.factor.posterior import (
    COLUMN_EFFECT,
    FACTORS,
    ROW_EFFECT,
    FactorParameters,
    FactorPosterior,
)
from rankframe.loris.objective.penalties import Penalty


class OverdispersionSums(NamedTuple):
    """By column, the estimating equation of the overdispersion."""

    score: Array
    information: Array


class ColumnSums(NamedTuple):
    """Sums over rows. All but `row_second_moments` are by column."""

    hessians: Array
    """The packed matrices of the columns' normal equations."""
    right_hand_sides: Array
    row_second_moments: Array
    """The packed second moments of [u, a, 1], over the non-empty rows."""
    squared_residuals: Array
    """Pearson's statistic, at the current dispersion."""
    residual_df: Array
    overdispersion_sums: OverdispersionSums | None
    """None without Poisson columns."""

    @classmethod
    def from_posterior(cls, posterior: FactorPosterior) -> Self:
        layout = posterior.layout
        curvature = posterior.curvature
        squared_residuals = posterior.gradient**2 / np.maximum(curvature, 1e-300)
        observed_mask = curvature > 0
        leverage = curvature * posterior.variances
        cell_df = np.maximum(observed_mask - leverage, HYPERPARAMETERS.min_cell_df * observed_mask)
        overdispersion_sums = None
        if posterior.model.overdispersion.any():
            overdispersion = layout.broadcast_columns(posterior.model.overdispersion)
            inflation = compute_variance_inflation(overdispersion, posterior.expected_counts)
            log_variance_slopes = posterior.expected_counts / inflation
            excess_squares = posterior.squared_pearson_residuals - cell_df
            overdispersion_sums = OverdispersionSums(
                layout.sum_by_column(log_variance_slopes * excess_squares),
                layout.sum_by_column(log_variance_slopes**2 * cell_df),
            )
        weighted_response = posterior.compute_weighted_response()
        return cls(
            hessians=layout.multiply_transposed(curvature, posterior.second_moments),
            right_hand_sides=layout.multiply_transposed(weighted_response, posterior.means),
            row_second_moments=~posterior.block.is_empty_row @ posterior.second_moments,
            squared_residuals=layout.sum_by_column(squared_residuals),
            residual_df=layout.sum_by_column(cell_df),
            overdispersion_sums=overdispersion_sums,
        )


class _ColumnPrior:
    """The inverse correlation of each parameter across the columns. Without times it is I."""

    def __init__(self, penalty: Penalty, shape: tuple[int, ...]) -> None:
        self._kernel = penalty.kernel
        self._effect_precision = None if penalty.columns is None else penalty.columns.precision
        self.diagonal = np.ones(shape)
        self.diagonal[:, FACTORS] = self._kernel.get_inverse_diagonal(shape[0])[:, None]
        if self._effect_precision is not None:
            self.diagonal[:, COLUMN_EFFECT] = np.diag(self._effect_precision)
        self.couples_columns = bool((self.diagonal != 1).any())

    def multiply(self, parameters: Array) -> Array:
        """Multiply columns x parameters by the inverse correlations."""
        effects = parameters[:, COLUMN_EFFECT]
        if self._effect_precision is not None:
            effects = self._effect_precision @ effects
        loadings = self._kernel.apply_power(-1, parameters[:, FACTORS])
        return np.c_[loadings, parameters[:, ROW_EFFECT], effects]


def _solve_coupled_columns(
    hessians: Array,
    prior: _ColumnPrior,
    precisions: Array,
    preconditioner: BatchedCholesky,
    right_hand_sides: Array,
) -> Array:
    """Solve all columns' normal equations together, by preconditioned conjugate gradients."""

    def multiply(parameters: Array) -> Array:
        likelihood_part = (hessians @ parameters[:, :, None])[..., 0]
        return prior.multiply(parameters) * precisions + likelihood_part

    max_steps = HYPERPARAMETERS.max_conjugate_gradient_steps
    return solve_conjugate_gradient(
        multiply, preconditioner.solve, right_hand_sides, max_steps, is_batched=False
    )


def update_column_posteriors(
    model: FactorParameters, penalty: Penalty, sums: ColumnSums
) -> FactorParameters:
    """Alternate the columns' Gaussian posteriors with MacKay's update of their prior precisions.

    Each component has a separate precision: this is automatic relevance determination. The
    alternation needs no further pass over the rows.
    """
    column_count, parameter_count = model.column_means.shape
    packed_indices = get_packed_indices(parameter_count)
    diagonal_indices = np.diag(packed_indices)
    prior = _ColumnPrior(penalty, model.column_means.shape)
    has_random_effects = penalty.columns is not None and not penalty.columns.is_unpenalized
    prior_means = np.zeros((column_count, parameter_count))
    prior_means[:, ROW_EFFECT] = 1
    if not has_random_effects:
        prior_means[:, COLUMN_EFFECT] = model.column_means[:, COLUMN_EFFECT]
    effect_hessians = sums.hessians[:, packed_indices[:, ROW_EFFECT:]]
    prior_mean_terms = (effect_hessians @ prior_means[:, ROW_EFFECT:, None])[..., 0]
    right_hand_sides = sums.right_hand_sides - prior_mean_terms

    deviations = model.column_means - prior_means
    variances = model.column_covariances[:, diagonal_indices]
    second_moments = deviations * prior.multiply(deviations) + prior.diagonal * variances
    precisions = column_count / (second_moments.sum(axis=0) + 1e-99)
    for _ in range(HYPERPARAMETERS.precision_iterations):
        # An infinite precision fixes a parameter at its prior mean.
        precisions[ROW_EFFECT] = np.inf
        if penalty.columns is None:
            precisions[COLUMN_EFFECT] = np.inf
        elif not has_random_effects:
            precisions[COLUMN_EFFECT] = HYPERPARAMETERS.unpenalized_effect_precision
        finite_precisions = np.nan_to_num(precisions, posinf=0)
        cholesky = BatchedCholesky(sums.hessians, prior.diagonal * precisions)
        covariances = cholesky.compute_inverse()
        if prior.couples_columns:
            deviations = _solve_coupled_columns(
                model.unpack(sums.hessians), prior, finite_precisions, cholesky, right_hand_sides
            )
        else:
            deviations = cholesky.solve(right_hand_sides)
        variance_sums = (prior.diagonal * covariances[:, diagonal_indices]).sum(axis=0)
        effective_df = column_count - finite_precisions * variance_sums
        sums_of_squares = (deviations * prior.multiply(deviations)).sum(axis=0)
        estimates = np.maximum(effective_df, 1e-9) / (sums_of_squares + 1e-99)
        precisions = np.minimum(estimates, HYPERPARAMETERS.max_precision_ratio * precisions)
    return replace(model, column_means=prior_means + deviations, column_covariances=covariances)


def estimate_dispersion(dispersion: Array, has_dispersion: Array, sums: ColumnSums) -> Array:
    """Shrink each column's Pearson estimate towards the pooled one, on the log scale.

    The results are meaningful only where `has_dispersion`.
    """
    squares = sums.squared_residuals * dispersion
    df = sums.residual_df
    pooled = divide_or_default(squares[has_dispersion].sum(), df[has_dispersion].sum(), 1.0)
    # A fraction of a cell at the pooled value keeps a column with few cells from appearing exact.
    estimates = (squares + pooled / (1 + df)) / (df + 1 / (1 + df))
    prior_count = HYPERPARAMETERS.dispersion_prior_count
    prior_weights = prior_count / (prior_count + df)
    return estimates * divide_or_default(pooled, estimates, 1.0) ** prior_weights


def estimate_overdispersion(overdispersion: Array, is_poisson: Array, sums: ColumnSums) -> Array:
    """Take a bounded Fisher scoring step, shrunk towards the Poisson columns' pooled value."""
    assert sums.overdispersion_sums is not None
    score = sums.overdispersion_sums.score * is_poisson
    information = sums.overdispersion_sums.information * is_poisson
    right_hand_sides = overdispersion * information + score
    information_per_cell = divide_or_default(information.sum(), sums.residual_df @ is_poisson)
    prior_information = HYPERPARAMETERS.overdispersion_prior_count * information_per_cell
    pooled = divide_or_default(right_hand_sides.sum(), information.sum())
    estimates = divide_or_default(
        right_hand_sides + prior_information * pooled, information + prior_information
    )
    max_ratio = HYPERPARAMETERS.max_overdispersion_ratio
    estimates = np.clip(estimates, overdispersion / max_ratio, max_ratio * overdispersion)
    return np.where(is_poisson, estimates.clip(*HYPERPARAMETERS.overdispersion_bounds), 0)


def _extend_rotation(factor_rotation: Array) -> Array:
    """Append the identity for the two parameters that follow the latent factors."""
    old_rank, new_rank = factor_rotation.shape
    rotation = np.zeros((old_rank + 2, new_rank + 2))
    rotation[FACTORS, FACTORS] = factor_rotation
    rotation[ROW_EFFECT:, ROW_EFFECT:] = np.eye(2)
    return rotation


def standardize_components(
    model: FactorParameters, penalty: Penalty, row_moment_sums: Array
) -> tuple[FactorParameters, Array]:
    """Rotate the components to standard scores and uncorrelated loadings, and prune weak ones.

    This parameter expansion leaves X unchanged, and sweeps alone would need hundreds of steps.

    Args:
        model: The current parameters.
        penalty: Supplies the columns' kernel, and whether there are row effects.
        row_moment_sums: The unpacked second moments of [u, a, 1], summed over the rows.

    Returns:
        The new parameters, and the matrix that maps the rows' parameters to the new basis.
    """
    row_count = row_moment_sums[COLUMN_EFFECT, COLUMN_EFFECT]
    moments = row_moment_sums / max(row_count, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(moments[FACTORS, FACTORS])
    is_nonzero = eigenvalues > 1e-12 * eigenvalues.max(initial=0)
    score_root = eigenvectors[:, is_nonzero] * np.sqrt(eigenvalues[is_nonzero])

    loadings = model.loadings
    kernel = penalty.kernel
    mean_products = score_root.T @ loadings.T @ kernel.apply_power(-1, loadings) @ score_root
    packed_covariance = kernel.get_inverse_diagonal(len(loadings)) @ model.column_covariances
    covariance = packed_covariance[get_packed_indices(model.rank + 2)[FACTORS, FACTORS]]
    second_moments, directions = np.linalg.eigh(
        mean_products + score_root.T @ covariance @ score_root
    )
    squared_means = np.einsum("ak,ab,bk->k", directions, mean_products, directions)
    is_retained = squared_means > HYPERPARAMETERS.pruning_threshold * second_moments
    directions = directions[:, is_retained][:, ::-1]

    column_rotation = _extend_rotation(score_root @ directions)
    row_rotation = _extend_rotation(score_root / eigenvalues[is_nonzero] @ directions)
    covariances = column_rotation.T @ model.unpack(model.column_covariances) @ column_rotation
    row_effect_precision = np.inf
    if penalty.rows is not None:
        row_effect_precision = 1 / max(moments[ROW_EFFECT, ROW_EFFECT], 1e-12)
    model = replace(
        model,
        column_means=model.column_means @ column_rotation,
        column_covariances=covariances[:, *np.tril_indices(column_rotation.shape[1])],
        row_effect_precision=row_effect_precision,
    )
    return model, row_rotation
