"""The result of the solvers that factor A = U V into a row-sparse U and a V of few rows."""

from dataclasses import dataclass

import numpy as np

from rankframe.regression.hyperparameters import HYPERPARAMETERS
from rankframe.regression.solvers.problem import Estimate, LeastSquaresProblem


@dataclass(frozen=True)
class FactoredFit:
    estimate: Estimate
    response_basis: np.ndarray
    """An orthonormal basis of the row space of A, shape (T, rank)."""
    loss: float
    n_iter: int = 0
    has_converged: bool = True

    @property
    def rank(self) -> int:
        return self.response_basis.shape[1]

    @property
    def support_size(self) -> int:
        return len(self.estimate.support)


def build_null_fit(problem: LeastSquaresProblem) -> FactoredFit:
    response_basis = np.empty((problem.n_responses, 0))
    return FactoredFit(problem.build_zero_estimate(), response_basis, problem.null_loss)


def estimate_residual_noise(problem: LeastSquaresProblem, fit: FactoredFit) -> float | None:
    """Estimate sigma from the residuals, or return None if too few degrees of freedom remain."""
    total_dof = problem.dof * problem.n_responses
    parameter_count = fit.rank * (problem.n_responses + fit.support_size - fit.rank)
    residual_dof = total_dof - parameter_count
    if residual_dof < max(1, HYPERPARAMETERS.min_residual_dof_fraction * total_dof):
        return None
    return float(np.sqrt(max(fit.loss / residual_dof, 1e-12 * problem.null_loss)))
