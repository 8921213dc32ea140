"""An iterate with its objective and derivatives, and a step proposed from it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.linear_systems import compute_nuclear_norm
from rankframe.loris.objective.penalties import Penalty, compute_group_norms
from rankframe.loris.solvers.passes import PassConfig, PassSums, run_row_pass
from rankframe.loris.solvers.problem import (
    ColumnParameters,
    Iterate,
    Problem,
    Solution,
    build_column_parameters,
)


@dataclass(frozen=True)
class SolverState:
    """An iterate and the sums of one pass over the blocks at that iterate."""

    problem: Problem
    penalty: Penalty
    iterate: Iterate
    pass_config: PassConfig
    sums: PassSums

    @cached_property
    def column_parameters(self) -> ColumnParameters:
        return build_column_parameters(self.problem, self.penalty, self.iterate)

    @cached_property
    def whitened_loadings(self) -> Array:
        """W = K^(-1/2) V. The penalty is the nuclear norm of U W'."""
        return self.penalty.kernel.apply_power(-0.5, self.iterate.loadings)

    @cached_property
    def factor_grams(self) -> tuple[Array, Array]:
        """U'U and W'W, each of shape `(rank, rank)`."""
        rank = self.iterate.rank
        return self.sums.row_moments[
            :rank, :rank
        ], self.whitened_loadings.T @ self.whitened_loadings

    @cached_property
    def base_objective(self) -> float:
        """The objective without the interaction penalty."""
        design = self.problem.design
        effects = self.iterate.effects
        alpha_penalty = compute_group_norms(
            self.penalty.alpha * effects[design.alpha_slice], design.groups[design.alpha_slice]
        ).sum()
        objective = max(self.sums.loss + self.problem.totals.loss_constant, 0.0)
        objective += self.sums.row_penalty + alpha_penalty
        if self.penalty.columns is not None:
            objective += self.penalty.columns.compute_values(effects[design.columns]).sum()
        return float(objective)

    @cached_property
    def factored_objective(self) -> float:
        """The objective with the nuclear norm replaced by its upper bound (|U|^2 + |W|^2) / 2."""
        row_gram, column_gram = self.factor_grams
        squared_norm = float(np.trace(row_gram) + np.trace(column_gram))
        return self.base_objective + self.column_parameters.ridge * squared_norm / 2

    @cached_property
    def nuclear_norm(self) -> float:
        return compute_nuclear_norm(*self.factor_grams) if self.iterate.rank else 0.0

    @property
    def objective(self) -> float:
        return self.base_objective + self.column_parameters.ridge * self.nuclear_norm

    @property
    def objective_scale(self) -> float:
        return self.problem.compute_objective_scale(self.objective)

    @property
    def gradient_inner_product(self) -> float:
        """<G, L>, the inner product of the loss's gradient with the interaction."""
        return float(np.sum(self.sums.gradient[:, : self.iterate.rank] * self.iterate.loadings))

    def to_solution(self, gap: float, tol: float, objective_history: list[float]) -> Solution:
        return Solution(
            iterate=self.iterate,
            objective=self.objective,
            duality_gap=gap,
            converged=gap <= tol,
            row_moments=self.sums.row_moments,
            objective_history=objective_history,
        )


@dataclass(frozen=True)
class Step:
    """A proposed iterate. The diagonal curvatures are the metric of Anderson acceleration."""

    iterate: Iterate
    effect_curvature: Array
    """Shape `(design.size,)`."""
    loading_curvature: Array
    """Shape `(n_columns, rank)`."""
    predicted_decrease: float = 0.0
    """The decrease of the objective under the quadratic model. Only effect steps compute it."""


def evaluate_iterate(
    problem: Problem, penalty: Penalty, iterate: Iterate, config: PassConfig
) -> SolverState:
    """Run one pass, which updates the row parameters and sums the loss and its derivatives."""
    parameters = build_column_parameters(problem, penalty, iterate)
    row_parameters, sums = problem.blocks.map(
        run_row_pass, iterate.row_parameters, parameters, config
    )
    updated_iterate = replace(iterate, row_parameters=row_parameters, row_transform=None)
    return SolverState(problem, penalty, updated_iterate, config, sums)
