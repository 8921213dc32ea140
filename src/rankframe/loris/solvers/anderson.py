"""Anderson acceleration of the column parameters. The next pass updates the rows to match."""

from dataclasses import replace

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe.loris.solvers.problem import Iterate
from rankframe.loris.solvers.state import Step

# The number of earlier steps that are combined with the current one.
MAX_HISTORY_LENGTH = 8
# The relative ridge of the least-squares problem, whose residuals become collinear at convergence.
RELATIVE_RIDGE = 1e-8


class AndersonAccelerator:
    """Combines recent steps so that the combination of their residuals has minimal norm.

    A history stacks the steps' end points and their residuals (end minus start), so its shape is
    `(2, step_count, ...)`.
    """

    def __init__(self, l1_weights: Array, groups: Array) -> None:
        self._has_l1_penalty = l1_weights > 0
        self._groups = groups
        self.reset()

    def reset(self) -> None:
        self._effect_history: Array | None = None
        self._loading_history: Array | None = None

    def extrapolate(self, start: Iterate, step: Step, rotation: Array) -> Iterate | None:
        """Record `step` and return the extrapolated iterate, or None if it is the only step.

        `rotation` maps the loadings of `start` and of the history to the basis of `step`.
        """
        end = step.iterate
        effect_history, loading_history = self._record_step(start, end, rotation)
        effect_ends, effect_residuals = effect_history
        factor_ends, loading_residuals = loading_history
        step_count = len(effect_ends)
        if step_count == 1:
            return None
        scaled_effects = effect_residuals * np.sqrt(step.effect_curvature)
        scaled_loadings = loading_residuals * np.sqrt(step.loading_curvature @ rotation**2)
        weights = _solve_mixing_weights(
            np.concatenate([scaled_effects, scaled_loadings.reshape(step_count, -1)], axis=1)
        )
        effects = weights @ effect_ends
        # Extrapolation must not undo the exact zeros of an l1 penalty, nor cross them.
        is_group_zeroed = np.bincount(self._groups, effects * end.effects) <= 0
        effects[self._has_l1_penalty & is_group_zeroed[self._groups]] = 0
        return replace(end, effects=effects, loadings=np.tensordot(weights, factor_ends, 1))

    def _record_step(self, start: Iterate, end: Iterate, rotation: Array) -> tuple[Array, Array]:
        """Append a step, and return the histories of the effects and of the loadings."""
        effect_history = np.array([[end.effects], [end.effects - start.effects]])
        loading_history = np.array([[end.loadings], [end.loadings - start.loadings @ rotation]])
        if self._effect_history is not None and self._loading_history is not None:
            earlier_effects = self._effect_history[:, -MAX_HISTORY_LENGTH:]
            earlier_loadings = self._loading_history[:, -MAX_HISTORY_LENGTH:] @ rotation
            effect_history = np.concatenate([earlier_effects, effect_history], axis=1)
            loading_history = np.concatenate([earlier_loadings, loading_history], axis=1)
        self._effect_history = effect_history
        self._loading_history = loading_history
        return effect_history, loading_history


def _solve_mixing_weights(residuals: Array) -> Array:
    """Return the weights that sum to 1 and minimise |weights @ residuals|."""
    differences = residuals[-1] - residuals[:-1]
    gram = differences @ differences.T
    gram += np.diag(RELATIVE_RIDGE * np.diag(gram) + 1e-300)
    earlier_weights = np.linalg.solve(gram, differences @ residuals[-1])
    return np.r_[earlier_weights, 1 - earlier_weights.sum()]
