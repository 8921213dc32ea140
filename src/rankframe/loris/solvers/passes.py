"""The tasks that a solver maps over the blocks, and the sums that they return."""

from typing import NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.blocks import Block
from rankframe._linalg.linear_systems import pack_outer_products
from rankframe.loris.objective.design import Design, EffectSums, compute_effect_derivatives
from rankframe.loris.solvers.problem import ColumnParameters
from rankframe.loris.solvers.rows import RowSolver, append_ones_column, resolve_row_parameters

# The limit on the Newton steps of the rows in one pass.
MAX_ROW_STEPS = 8


class PassConfig(NamedTuple):
    """The options of `run_row_pass`."""

    row_tolerance: float = 0.0
    """The suboptimality per row at which the rows' Newton steps stop."""
    cg_steps: int = 0
    """The conjugate gradient steps for each row or column, or 0 to factorise its Hessian."""
    has_column_effects: bool = False
    design: Design | None = None
    """If set, the interaction stays fixed and the pass returns the effects' derivatives."""
    should_compute_gram: bool = False
    """Whether the pass also returns G'G."""


class GradientSums(NamedTuple):
    """Sums from which the spectrum of the gradient G is computed."""

    gram: Array
    """G'G, or its product with the probe vectors."""
    curvature: Array
    """Each column's curvature, with every row weighted by the squared norm of its gradient.
    Empty unless requested."""
    squared_norm: float
    """The sum of those row weights."""


class PassSums(NamedTuple):
    loss: float
    row_penalty: float
    row_moments: Array
    """The Gram matrix of [U, a, 1]."""
    gradient: Array
    """The loss's gradient in each column's loadings and, with `has_column_effects`, its effect."""
    curvature: Array
    """The matching Hessians: packed, or only their diagonals if `cg_steps` > 0. Empty for a pass
    with a `design`."""
    effect_sums: EffectSums | None = None
    """Set by a pass with a `design`."""
    gradient_sums: GradientSums | None = None
    """Set by a pass with `should_compute_gram`."""


def run_row_pass(
    block: Block, row_parameters: Array | None, parameters: ColumnParameters, config: PassConfig
) -> tuple[Array, PassSums]:
    """Update the block's row parameters, then sum the derivatives for the next column step."""
    effects_only = config.design is not None
    solver = RowSolver(block, row_parameters, parameters)
    solver.run_newton_steps(
        cg_steps=0 if effects_only else config.cg_steps,
        row_tolerance=config.row_tolerance,
        max_steps=MAX_ROW_STEPS,
        effects_only=effects_only,
    )
    row_parameters = solver.row_parameters
    # These two come first because they store the loss's terms, which `multiply_derivatives` reuses.
    effect_sums = None if config.design is None else _sum_effect_derivatives(solver, config.design)
    gradient_sums = _sum_gradient_gram(solver) if config.should_compute_gram else None

    variable_count = parameters.rank + 1 if config.has_column_effects else parameters.rank
    regressors = append_ones_column(row_parameters[:, :-1])[:, :variable_count]
    if effects_only:
        products = regressors[:, :0]
    elif config.cg_steps:
        products = regressors * regressors
    else:
        products = pack_outer_products(regressors, should_pad=True)
    gradient, curvature = solver.multiply_derivatives(regressors, products, by_rows=False)

    row_penalty = 0.0
    if parameters.row_penalty is not None:
        row_penalty = parameters.row_penalty.compute_values(row_parameters[:, -1]).sum()
    augmented = append_ones_column(row_parameters)
    return row_parameters, PassSums(
        loss=solver.row_losses.sum(),
        row_penalty=row_penalty,
        row_moments=augmented.T @ augmented,
        gradient=gradient,
        curvature=curvature,
        effect_sums=effect_sums,
        gradient_sums=gradient_sums,
    )


def _sum_effect_derivatives(solver: RowSolver, design: Design) -> EffectSums:
    """Sum the effects' gradient and Hessian, with the row effects eliminated."""
    layout = solver.layout
    _, gradient, curvature = solver.terms
    row_penalty = solver.column_parameters.row_penalty
    if row_penalty is None:
        row_ridges = np.full(layout.n_rows, np.inf)
        row_decrease = 0.0
    else:
        derivatives = solver.linearize(solver.get_variable_slice(effects_only=True))
        row_gradient, information, row_ridges = (array[:, 0] for array in derivatives)
        # An l1 term has no curvature, but a row effect can absorb other effects only until it is 0.
        row_effects = solver.row_parameters[:, -1]
        row_ridges = row_ridges + divide_or_default(row_penalty.l1, 2 * np.abs(row_effects))
        row_step = -row_gradient / (information + row_ridges)
        gradient = gradient + curvature * layout.broadcast_rows(row_step)
        row_decrease = -row_step @ row_gradient / 2
    sums = compute_effect_derivatives(solver.block, design, gradient, curvature, row_ridges)
    return sums._replace(row_gain=row_decrease)


def _sum_gradient_gram(solver: RowSolver) -> GradientSums:
    layout = solver.layout
    _, gradient, curvature = solver.terms
    gram = layout.compute_gram(gradient)
    squared_norms = layout.sum_by_row(gradient * gradient)
    weighted_curvature = layout.multiply_transposed(curvature, squared_norms[:, None])
    return GradientSums(gram, weighted_curvature.ravel(), squared_norms.sum())


def compute_gradient_gram(
    block: Block, row_parameters: Array | None, parameters: ColumnParameters
) -> tuple[None, GradientSums]:
    """Compute G'G, shape `(n_columns, n_columns)`."""
    return None, _sum_gradient_gram(RowSolver(block, row_parameters, parameters))


def multiply_gradient_gram(
    block: Block,
    row_parameters: Array | None,
    parameters: ColumnParameters,
    probes: Array,
    should_sum_curvature: bool,
) -> tuple[None, GradientSums]:
    """Compute G'G @ `probes`, shape `(n_columns, n_probes)`, without forming G'G."""
    solver = RowSolver(block, row_parameters, parameters)
    images, _ = solver.multiply_derivatives(probes, probes[:, :0], by_rows=True)
    squared_norms = np.vecdot(images, images)
    row_weights = squared_norms[:, None] if should_sum_curvature else images[:, :0]
    product, weighted_curvature = solver.multiply_derivatives(images, row_weights, by_rows=False)
    return None, GradientSums(product, weighted_curvature.ravel(), squared_norms.sum())


def multiply_column_hessians(
    block: Block, row_parameters: Array | None, parameters: ColumnParameters, directions: Array
) -> tuple[None, Array]:
    """Multiply each column's Hessian of the loss by its row of `directions`."""
    layout = block.layout
    if parameters.likelihood.is_quadratic:
        curvature = parameters.likelihood.apply_column_weights(layout, block.weights)
        row_parameters = resolve_row_parameters(block, row_parameters, parameters)
    else:
        solver = RowSolver(block, row_parameters, parameters)
        curvature = solver.terms.curvature
        row_parameters = solver.row_parameters
    regressors = append_ones_column(row_parameters[:, :-1])[:, : directions.shape[1]]
    return None, layout.multiply_transposed(
        curvature * layout.multiply_factors(regressors, directions), regressors
    )
