"""Least squares and reduced-rank regression. One SVD of the projection PY gives every rank."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from rankframe import random_matrix
from rankframe.regression.hyperparameters import HYPERPARAMETERS
from rankframe.regression.solvers.design import Svd, compute_compact_svd, sum_products
from rankframe.regression.solvers.problem import Estimate, LeastSquaresProblem


class NestedFactors(NamedTuple):
    """Factors whose first r columns give the fit of rank r, as `left @ right.T`."""

    left: np.ndarray
    right: np.ndarray

    def truncate_to_rank(self, rank: int) -> Estimate:
        coef = self.left[:, :rank] @ self.right[:, :rank].T
        return Estimate(np.arange(len(coef)), coef).drop_zero_rows()


class Projection:
    """Y projected on the range of X, in an orthonormal basis of that range.

    `x_scale` holds the divisors of the problem's predictors. If the least-squares solution is not
    unique, `ols_coef` has the minimum norm in the units before that division.
    """

    def __init__(self, problem: LeastSquaresProblem, x_scale: np.ndarray | None = None) -> None:
        self.problem = problem
        self.x_scale = x_scale
        self.projected_y = problem.y
        self.rss = problem.loss_offset
        if not problem.design.is_triangular:
            basis = problem.design.svd.left
            self.projected_y = basis.T @ problem.y
            residuals = problem.y - basis @ self.projected_y
            self.rss += sum_products(residuals, residuals)
        self.x_rank = len(self.projected_y)
        self.residual_dof = max(problem.dof - self.x_rank, 0) * problem.n_responses
        may_interpolate = (
            self.x_rank < problem.n_predictors
            and problem.dof < HYPERPARAMETERS.max_duplication_ratio * self.x_rank
        )
        if may_interpolate and self.rss < 1e-20 * problem.null_loss:
            # The surplus rows are duplicates, as in a bootstrap sample, and do not show the noise.
            self.residual_dof = 0

    @cached_property
    def svd(self) -> Svd:
        return compute_compact_svd(self.projected_y)

    @cached_property
    def singular_values(self) -> np.ndarray:
        """All min(rank X, T) singular values of PY, including zeros."""
        nonzero_values = self.svd.values
        return np.pad(nonzero_values, (0, min(self.projected_y.shape) - len(nonzero_values)))

    @cached_property
    def ols_coef(self) -> np.ndarray:
        design = self.problem.design
        if design.is_triangular:
            return linalg.solve_triangular(design.columns.T, self.projected_y, check_finite=False)
        rotated_coef = self.projected_y / design.svd.values[:, None]
        if self.x_scale is None or self.x_rank in (0, design.n_predictors):
            return design.svd.right @ rotated_coef
        # Row sorting and column pivoting keep QR accurate however much the scales differ.
        scales = np.where(design.column_norms > 0, self.x_scale, 0)
        order = np.argsort(-scales, kind="stable")
        constraints = (design.svd.right * scales[:, None])[order]
        basis, factor, pivots = linalg.qr(constraints, mode="economic", pivoting=True)
        coef = np.empty((design.n_predictors, self.problem.n_responses))
        coef[order] = basis @ linalg.solve_triangular(factor, rotated_coef[pivots], trans="T")
        return coef * scales[:, None]

    def compute_factors(self, ridge: float = 0.0) -> NestedFactors:
        """Solve the reduced-rank ridge regression for all ranks."""
        if not ridge:
            return NestedFactors(self.ols_coef @ self.svd.right, self.svd.right)
        x_svd = self.problem.design.svd
        augmented_values = np.sqrt(x_svd.values**2 + ridge)[:, None]
        shrunk_y = x_svd.values[:, None] / augmented_values * (x_svd.left.T @ self.problem.y)
        right = compute_compact_svd(shrunk_y).right
        return NestedFactors(x_svd.right @ (shrunk_y / augmented_values @ right), right)

    def estimate_noise_level(self) -> float:
        """Estimate sigma from the residuals, and if they are few, the small singular values too."""
        if self.residual_dof >= HYPERPARAMETERS.min_residual_dof:
            return float(np.sqrt(self.rss / self.residual_dof))
        return random_matrix.noise_level(
            self.singular_values,
            (self.x_rank, self.problem.n_responses),
            residual=self.rss,
            residual_dof=self.residual_dof,
        )

    def compute_rank_penalty(self, noise_level: float | None, constant: float | None) -> float:
        """Return the penalty of Theorem 8.5. The default allows for the uncertainty of sigma."""
        sigma = self.estimate_noise_level() if noise_level is None else noise_level
        penalty = random_matrix.rank_penalty(
            max(self.x_rank, 1), self.problem.n_responses, sigma, constant
        )
        is_default = noise_level is None and constant is None
        if is_default and self.residual_dof >= HYPERPARAMETERS.min_residual_dof:
            quantile = special.chdtri(self.residual_dof, HYPERPARAMETERS.noise_confidence_level)
            penalty *= self.residual_dof / quantile
        return max(float(penalty), 1e-22 * self.problem.null_loss)


def factorize_estimate(
    problem: LeastSquaresProblem, estimate: Estimate
) -> tuple[np.ndarray, np.ndarray]:
    """Return the singular values of XA, and its right singular vectors, shape (T, rank).

    The largest entry of each vector is positive.
    """
    scaled_coef = problem.design.column_norms[estimate.support, None] * estimate.coef
    _, coef_singular_values, row_space = np.linalg.svd(scaled_coef, full_matrices=False)
    basis = row_space[coef_singular_values > 1e-11 * coef_singular_values[:1]].T
    scores = problem.design.multiply(estimate.coef @ basis, estimate.support)
    eigenvalues, rotation = np.linalg.eigh(scores.T @ scores)
    right = basis @ rotation[:, ::-1]
    signs = np.sign(right[np.abs(right).argmax(axis=0), np.arange(right.shape[1])])
    return np.sqrt(np.maximum(eigenvalues[::-1], 0)), right * signs
