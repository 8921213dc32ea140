"""Conversion of a sample into a centred and scaled least-squares problem."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from rankframe.regression.solvers.design import DesignMatrix, SparseDesignMatrix, compute_row_norms
from rankframe.regression.solvers.problem import Estimate, LeastSquaresProblem, MissingnessMask
from rankframe.regression.solvers.qr_reduction import (
    ReducedRows,
    center_columns,
    is_constant,
    reduce_rows,
)
from rankframe.regression.solvers.sample import Sample

# A tall sparse X stays sparse if its QR reduction would take more multiplications than this.
MAX_SPARSE_REDUCTION_MULTIPLICATIONS = 1e11


@dataclass(frozen=True, eq=False)
class PreparedData:
    """A problem, and the means and scales that convert its solutions to the units of the data."""

    problem: LeastSquaresProblem
    x_mean: np.ndarray
    x_scale: np.ndarray
    y_mean: np.ndarray
    total_weight: float

    @property
    def x_std(self) -> np.ndarray:
        """The standard deviation of each predictor, whether or not it was standardised."""
        return self.x_scale * self.problem.design.column_norms / np.sqrt(self.total_weight)

    def unscale_estimate(self, estimate: Estimate) -> tuple[Estimate, np.ndarray]:
        """Return the coefficients in the original units, and their intercepts."""
        coef = estimate.coef / self.x_scale[estimate.support, None]
        intercept = self.y_mean - self.x_mean[estimate.support] @ coef
        if self.problem.missingness is not None:
            fitted = self.problem.design.multiply(estimate.coef, estimate.support)
            intercept -= self.problem.missingness.compute_means(fitted)
        return Estimate(estimate.support, coef), intercept


def prepare_data(sample: Sample, *, fit_intercept: bool, standardize: bool) -> PreparedData:
    """Centre and scale the columns as requested, and reduce a tall, complete sample to p rows."""
    n_rows, n_predictors = sample.x.shape
    total_weight = float(sample.sqrt_weights @ sample.sqrt_weights)
    intercept_column = sample.sqrt_weights if fit_intercept else np.zeros(n_rows)
    x_mean = intercept_column @ sample.x / total_weight
    y, y_mean, missingness = _center_responses(sample.y, intercept_column, total_weight)

    n_observations = sample.size.n_observations
    if missingness is not None:
        observed_fractions = sample.sqrt_weights**2 @ missingness.observed_mask / total_weight
        n_observations *= float(observed_fractions.mean())
    dof = n_observations - fit_intercept - sample.size.absorbed_dof

    compute_scaling = partial(
        _compute_scaling, means=x_mean, total_weight=total_weight, standardize=standardize
    )
    is_sparse = sparse.issparse(sample.x)
    is_too_costly = is_sparse and n_rows * n_predictors**2 > MAX_SPARSE_REDUCTION_MULTIPLICATIONS
    loss_offset = 0.0
    if missingness is None and n_rows > n_predictors and not is_too_costly:
        reduced = reduce_rows(sample.x, y, intercept_column, x_mean, total_weight)
        x_scale, multipliers = compute_scaling(compute_row_norms(reduced.r_factor.T))
        design = _build_reduced_design(reduced, multipliers)
        y = reduced.projected_y
        loss_offset = reduced.rss
    elif is_sparse:
        matrix = sparse.csc_array(sample.x, copy=True)
        matrix.sum_duplicates()
        x_scale, multipliers = compute_scaling(
            _compute_sparse_norms(matrix, intercept_column, x_mean)
        )
        matrix.data *= np.repeat(multipliers, np.diff(matrix.indptr))
        design = SparseDesignMatrix(matrix, intercept_column, x_mean * multipliers)
    else:
        columns = np.ascontiguousarray(center_columns(sample.x, intercept_column, x_mean).T)
        x_scale, multipliers = compute_scaling(compute_row_norms(columns))
        columns *= multipliers[:, None]
        design = DesignMatrix(columns)
    problem = LeastSquaresProblem(design, y, dof, loss_offset, missingness)
    return PreparedData(problem, x_mean, x_scale, y_mean, total_weight)


def _center_responses(
    y: np.ndarray, intercept_column: np.ndarray, total_weight: float
) -> tuple[np.ndarray, np.ndarray, MissingnessMask | None]:
    """Return the centred Y, its means and its mask. Missing and constant responses become zero."""
    missingness = None
    means = intercept_column @ y / total_weight
    if np.isnan(means).any():
        missingness = MissingnessMask(~np.isnan(y), intercept_column)
        means = missingness.compute_means(y)
    centred = y - np.outer(intercept_column, means)
    if missingness is not None:
        centred[~missingness.observed_mask] = 0
    centred[:, is_constant(compute_row_norms(centred.T), means, total_weight)] = 0
    return centred, means, missingness


def _compute_scaling(
    centred_norms: np.ndarray, means: np.ndarray, total_weight: float, standardize: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each predictor's scale, and its multiplier: the reciprocal, or 0 for a constant."""
    constant_mask = is_constant(centred_norms, means, total_weight)
    if standardize:
        scales = np.where(constant_mask, 1.0, centred_norms / np.sqrt(total_weight))
    else:
        scales = np.ones(len(means))
    return scales, np.where(constant_mask, 0.0, 1 / scales)


def _build_reduced_design(reduced: ReducedRows, multipliers: np.ndarray) -> DesignMatrix:
    """Scale the columns of the triangular factor. Overwrites `reduced.gram`."""
    columns = reduced.r_factor.T * multipliers[:, None]
    gram = reduced.gram
    if gram is None:
        return DesignMatrix(columns, columns @ columns.T)
    gram *= np.outer(multipliers, multipliers)
    return DesignMatrix(columns, gram, is_triangular=bool(multipliers.all()))


def _compute_sparse_norms(
    matrix: sparse.csc_array, intercept_column: np.ndarray, means: np.ndarray
) -> np.ndarray:
    """Return the norms of the centred columns. Summing squared deviations makes a constant's 0."""
    n_rows, n_predictors = matrix.shape
    stored_counts = np.diff(matrix.indptr)
    column_indices = np.repeat(np.arange(n_predictors), stored_counts)
    sqrt_weights = intercept_column[matrix.indices]
    squared_deviations = (matrix.data - sqrt_weights * means[column_indices]) ** 2
    stored_squares = np.bincount(column_indices, squared_deviations, n_predictors)
    stored_weights = np.bincount(column_indices, sqrt_weights**2, n_predictors)
    total_weight = intercept_column @ intercept_column
    zero_entry_weights = np.where(stored_counts == n_rows, 0, total_weight - stored_weights)
    return np.sqrt(stored_squares + np.maximum(zero_entry_weights, 0) * means**2)
