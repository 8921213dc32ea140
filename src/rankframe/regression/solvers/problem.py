"""The squared loss |Y - XA|^2 over the observed entries of Y, with the intercept profiled out."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rankframe.regression.solvers.design import DesignMatrix, sum_products

# A loss below this fraction of the null loss is computed from the residuals, because subtracting
# the explained sum of squares would cancel too many digits.
MIN_RELATIVE_LOSS_FROM_GRAM = 1e-4


@dataclass(frozen=True)
class Estimate:
    """A row-sparse coefficient matrix A."""

    support: np.ndarray
    """The indices of the rows that may be non-zero, in increasing order."""
    coef: np.ndarray
    """Those rows, shape (len(support), T)."""

    def expand_coef(self, indices: np.ndarray) -> np.ndarray:
        """Return the rows `indices` of A. They are in increasing order and include `support`."""
        coef = np.zeros((len(indices), self.coef.shape[1]))
        coef[np.searchsorted(indices, self.support)] = self.coef
        return coef

    def drop_zero_rows(self) -> Estimate:
        is_nonzero = self.coef.any(axis=1)
        if is_nonzero.all():
            return self
        return Estimate(self.support[is_nonzero], self.coef[is_nonzero])

    def extrapolate_from(self, previous: Estimate, weight: float) -> Estimate:
        """Return `self + weight * (self - previous)`."""
        support = merge_indices(self.support, previous.support)
        coef = self.expand_coef(support)
        coef *= 1 + weight
        coef[np.searchsorted(support, previous.support)] -= weight * previous.coef
        return Estimate(support, coef)


def merge_indices(*index_arrays: np.ndarray) -> np.ndarray:
    """Return the union of `index_arrays`, in increasing order."""
    return np.flatnonzero(np.bincount(np.concatenate(index_arrays)))


@dataclass(frozen=True)
class MissingnessMask:
    observed_mask: np.ndarray
    """Which entries of Y are observed, shape (m, T)."""
    intercept_column: np.ndarray
    """The square roots of the row weights, or zeros for a model without intercept."""

    @cached_property
    def _observed_weights(self) -> np.ndarray:
        return np.maximum(self.intercept_column**2 @ self.observed_mask, np.finfo(float).tiny)

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        """Return the weighted mean of each column over the rows where its response is observed."""
        sums = self.intercept_column @ np.where(self.observed_mask, values, 0)
        return sums / self._observed_weights

    def project(self, values: np.ndarray) -> np.ndarray:
        """Centre each column over its observed rows and zero the rest: an orthogonal projection."""
        centred = values - np.outer(self.intercept_column, self.compute_means(values))
        return np.where(self.observed_mask, centred, 0)


@dataclass(frozen=True)
class LeastSquaresProblem:
    """The loss |y - XA|^2 + loss_offset."""

    design: DesignMatrix
    y: np.ndarray
    dof: float
    """The degrees of freedom of each response: m, minus the intercept and the confounders. With
    missing values it is the average over the responses."""
    loss_offset: float = 0.0
    """After a QR reduction of m rows to p, the sum of squares outside the range of X."""
    missingness: MissingnessMask | None = None

    @property
    def n_predictors(self) -> int:
        return self.design.n_predictors

    @property
    def n_responses(self) -> int:
        return self.y.shape[1]

    @cached_property
    def xty(self) -> np.ndarray:
        """X'Y, shape (p, T)."""
        return self.design.multiply_transposed(self.y)

    @cached_property
    def null_loss(self) -> float:
        """The loss at A = 0."""
        return sum_products(self.y, self.y) + self.loss_offset

    def build_zero_estimate(self) -> Estimate:
        return Estimate(np.empty(0, dtype=np.intp), np.empty((0, self.n_responses)))

    def compute_residuals(self, estimate: Estimate) -> np.ndarray:
        residuals = self.y - self.design.multiply(estimate.coef, estimate.support)
        return residuals if self.missingness is None else self.missingness.project(residuals)

    def compute_loss(self, estimate: Estimate) -> float:
        residuals = self.compute_residuals(estimate)
        return sum_products(residuals, residuals) + self.loss_offset

    def evaluate_residuals(self, residuals: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss and the correlations X' `residuals`."""
        loss = sum_products(residuals, residuals) + self.loss_offset
        return loss, self.design.multiply_transposed(residuals)

    def compute_loss_and_correlations(self, estimate: Estimate) -> tuple[float, np.ndarray]:
        support = estimate.support
        if not len(support):
            return self.null_loss, self.xty
        gram_rows = None
        if self.missingness is None:
            gram_rows = self.design.get_gram_rows(support, self.n_responses)
        if gram_rows is not None:
            correlations = gram_rows.T @ -estimate.coef
            correlations += self.xty
            explained = sum_products(estimate.coef, self.xty[support] + correlations[support])
            if explained < (1 - MIN_RELATIVE_LOSS_FROM_GRAM) * self.null_loss:
                return self.null_loss - explained, correlations
        return self.evaluate_residuals(self.compute_residuals(estimate))

    def select_predictors(self, indices: np.ndarray) -> LeastSquaresProblem:
        """Return the subproblem in the predictors `indices`, which inherits the cached products."""
        subproblem = replace(self, design=self.design.select_predictors(indices))
        vars(subproblem).update(xty=self.xty[indices], null_loss=self.null_loss)
        return subproblem

    def impute_responses(
        self, estimate: Estimate, residual_scale: float = 1.0
    ) -> LeastSquaresProblem:
        """Return the complete problem in which `estimate` imputes the missing responses.

        Its loss majorises this one and equals it at `estimate`, so any solver for complete data
        also decreases the loss on the observed entries. `residual_scale` multiplies the residuals.
        """
        if self.missingness is None:
            return self
        fitted = self.design.multiply(estimate.coef, estimate.support)
        imputed = fitted + residual_scale * self.missingness.project(self.y - fitted)
        if self.design.is_sparse or self.design.n_rows <= self.n_predictors:
            return LeastSquaresProblem(self.design, imputed, self.dof)
        basis, reduced_design = self.design.qr
        reduced_y = basis.T @ imputed
        loss_offset = max(sum_products(imputed, imputed) - sum_products(reduced_y, reduced_y), 0.0)
        return LeastSquaresProblem(reduced_design, reduced_y, self.dof, loss_offset)
