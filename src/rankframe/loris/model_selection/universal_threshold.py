"""The quantile universal threshold, and the corresponding test of no interaction."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block
from rankframe.loris.model_selection.hyperparameters import HYPERPARAMETERS
from rankframe.loris.model_selection.noise import estimate_column_dispersions
from rankframe.loris.model_selection.pilot import fit_effects
from rankframe.loris.solvers.gradient_spectrum import compute_gradient_spectrum
from rankframe.loris.solvers.problem import ColumnParameters
from rankframe.loris.solvers.rows import predict_link_scale, resolve_row_parameters
from rankframe.loris.solvers.state import SolverState

# The relative tolerance of each operator norm.
NORM_TOL = 0.01


@dataclass(frozen=True)
class InteractionTest:
    """A parametric bootstrap test of the null hypothesis that there is no interaction.

    Attributes:
        statistic: The operator norm of the loss's gradient at the fit without interaction. It is
            the smallest `interaction_penalty` that gives rank 0.
        threshold: The 95% quantile of that norm under the null hypothesis, known as the quantile
            universal threshold.
        p_value: The Monte Carlo p-value of `statistic`.
        draws: The number of tables simulated under the null hypothesis.
    """

    statistic: float
    threshold: float
    p_value: float
    draws: int

    def __str__(self) -> str:
        norms = f"norm {self.statistic:.4g}, threshold {self.threshold:.4g}"
        return f"no interaction: p = {self.p_value:.3g} ({norms})"


def run_interaction_test(
    null_state: SolverState, seed: int, on_sample: Callable[[], object]
) -> InteractionTest:
    """Simulate tables from `null_state`, the fit without interaction, and refit each."""
    problem = null_state.problem
    dispersions = estimate_column_dispersions(null_state)
    if problem.totals.cell_count < HYPERPARAMETERS.large_table_cells:
        sample_count = HYPERPARAMETERS.bootstrap_sample_count
    else:
        sample_count = HYPERPARAMETERS.large_table_bootstrap_sample_count
    null_norms = np.empty(sample_count)
    for sample_index in range(sample_count):
        blocks = problem.blocks.derive(
            _simulate_block,
            null_state.iterate.row_parameters,
            null_state.column_parameters,
            dispersions,
            [seed, sample_index],
        )
        refit = fit_effects(replace(problem, blocks=blocks), null_state.penalty, null_state.iterate)
        null_norms[sample_index] = _compute_gradient_norm(refit)
        on_sample()
    statistic = _compute_gradient_norm(null_state)
    exceedance_count = np.sum(null_norms >= statistic)
    return InteractionTest(
        statistic=statistic,
        threshold=float(np.quantile(null_norms, HYPERPARAMETERS.threshold_quantile)),
        p_value=float((1 + exceedance_count) / (1 + sample_count)),
        draws=sample_count,
    )


def _compute_gradient_norm(state: SolverState) -> float:
    return float(compute_gradient_spectrum(state, 1, NORM_TOL).singular_values[0])


def _simulate_block(
    block: Block,
    row_parameters: Array | None,
    parameters: ColumnParameters,
    dispersions: Array,
    seeds: list[int],
) -> Block:
    """Replace the observed values with a sample from the fitted model."""
    rng = np.random.default_rng([*seeds, block.first_row])
    row_parameters = resolve_row_parameters(block, row_parameters, parameters)
    link_values = predict_link_scale(block, row_parameters, parameters)
    values = parameters.likelihood.draw(block.layout, link_values, dispersions, rng)
    return replace(block, values=values * (block.weights > 0))
