"""The duality gap, which bounds the distance of the objective from its optimum.

Once the effects are optimal for the current interaction L, the gradient G satisfies their dual
constraints: it is orthogonal to the features of the unpenalised effects, and its inner products
with those of the l1-penalised effects are bounded. Its dual value is then

    D = loss + penalties of the effects - <G, L>.

Scaling G by s = min(1, interaction_penalty / |G|_op) satisfies the remaining constraint. The dual
is concave and non-negative at 0, so the optimum is at least s D. This bound needs no convex
conjugate, so it holds for every family.
"""

import numpy as np

from rankframe.loris.solvers.alternating_descent import optimize_effects
from rankframe.loris.solvers.gradient_spectrum import compute_gradient_spectrum
from rankframe.loris.solvers.state import SolverState

# The effects are optimised until a Newton step would decrease the relative objective by this
# fraction of `tol`, or of MAX_CERTIFICATION_TOL if that is smaller.
EFFECT_TOLERANCE_FRACTION = 1e-6
MAX_CERTIFICATION_TOL = 1e-4
# That remaining decrease is multiplied by this factor, because the effects may be collinear with
# the other parameters.
EFFECT_GAP_SAFETY_FACTOR = 100


def compute_duality_gap(state: SolverState, operator_norm: float) -> float:
    """Return the relative gap for |G|_op = `operator_norm`, assuming optimal effects."""
    scale = min(1.0, state.penalty.interaction / operator_norm) if operator_norm > 0 else 1.0
    dual_objective = scale * (state.base_objective - state.gradient_inner_product)
    if state.problem.likelihood.is_quadratic:
        # The dual of a quadratic loss is a parabola, so its height above the chord is known.
        dual_objective += scale * (1 - scale) * state.sums.loss
    return max(state.objective - dual_objective, 0.0) / state.objective_scale


def certify_optimality(
    state: SolverState, tol: float, operator_norm: float | None = None
) -> tuple[SolverState, float]:
    """Optimise the effects, and return the resulting state with its relative duality gap.

    `operator_norm` is |G|_op at `state`, if it is already known.
    """
    effect_gap = 0.0
    if _has_effects(state):
        effect_tol = EFFECT_TOLERANCE_FRACTION * min(tol, MAX_CERTIFICATION_TOL)
        state, remaining_decrease = optimize_effects(
            state.problem, state.penalty, state.iterate, effect_tol
        )
        effect_gap = EFFECT_GAP_SAFETY_FACTOR * remaining_decrease
        operator_norm = None
    if np.isinf(state.penalty.interaction):
        operator_norm = 0.0
    elif operator_norm is None:
        operator_norm = compute_gradient_spectrum(state, 1, tol / 4).operator_norm
    interaction_gap = compute_duality_gap(state, operator_norm)
    # The effects' remaining gradient adds its inner product with their distance from the optimum.
    # By Cauchy-Schwarz, gap <= interaction_gap + 2 sqrt(effect_gap * gap), which is solved for gap.
    gap = (np.sqrt(effect_gap) + np.sqrt(effect_gap + interaction_gap)) ** 2
    return state, float(min(gap, 1.0))


def _has_effects(state: SolverState) -> bool:
    penalty = state.penalty
    return (
        penalty.has_intercept
        or penalty.rows is not None
        or penalty.columns is not None
        or state.problem.design.n_alpha > 0
    )
