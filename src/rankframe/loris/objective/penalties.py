"""The penalties of the LORIS objective."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default

# Added to curvatures to keep Newton steps finite. An all-zero site would send an unpenalised effect
# to minus infinity.
DAMPING = 1e-10


@dataclass(frozen=True)
class ElasticNet:
    """The penalty ridge * e'Qe / 2 + l1 * |e|_1 on row or column effects e."""

    ridge: float = 0.0
    l1: float = 0.0
    precision: Array | None = None
    """Q, or None for the identity."""

    @property
    def is_unpenalized(self) -> bool:
        return self.ridge == 0 and self.l1 == 0

    def compute_ridge_gradient(self, effects: Array) -> Array:
        if self.precision is None:
            return self.ridge * effects
        return self.ridge * (self.precision @ effects)

    def compute_values(self, effects: Array) -> Array:
        """Return each effect's contribution to the penalty."""
        return effects * self.compute_ridge_gradient(effects) / 2 + self.l1 * np.abs(effects)

    def linearize(self, effects: Array, loss_gradient: Array) -> tuple[Array, Array]:
        """Return the objective's minimum-norm subgradient, and the penalty's diagonal curvature.

        An inactive effect, which the l1 term keeps at 0, has gradient 0 and infinite curvature.
        """
        gradient = loss_gradient + self.compute_ridge_gradient(effects)
        penalty_curvature = np.full(len(effects), self.ridge)
        if self.precision is not None:
            penalty_curvature *= np.diag(self.precision)
        if self.l1:
            is_inactive = (effects == 0) & (np.abs(gradient) <= self.l1)
            gradient += self.l1 * _choose_orthant(effects, gradient)
            gradient[is_inactive] = 0
            penalty_curvature[is_inactive] = np.inf
        return gradient, penalty_curvature + DAMPING

    def compute_orthant_step(
        self, effects: Array, gradient: Array, solve: Callable[[Array], Array]
    ) -> Array:
        """Compute Newton steps in which no effect under an l1 penalty changes its sign.

        Where an effect would cross 0, the step minimises the quadratic model subject to that
        effect being 0, so the other parameters of the row adapt to the constraint.

        Args:
            effects: The current effects, shape `(n,)`.
            gradient: Shape `(n, k)`. The last of each row's parameters is its effect.
            solve: Multiplies each row of an array of that shape by its inverse Hessian.
        """
        step = solve(-gradient)
        if not self.l1:
            return step
        new_effects = effects + step[:, -1]
        crosses_zero = _choose_orthant(effects, gradient[:, -1]) * new_effects < 0
        if crosses_zero.any():
            constraint_normals = np.zeros(step.shape)
            constraint_normals[crosses_zero, -1] = 1
            directions = solve(constraint_normals)
            multipliers = divide_or_default(new_effects, directions[:, -1])
            step -= directions * multipliers[:, None]
            step[crosses_zero, -1] = -effects[crosses_zero]
        return step

    def apply_step(self, effects: Array, step: Array) -> Array:
        """Return `effects + step`. Under an l1 penalty, a sign change is clipped to 0."""
        new_effects = effects + step
        if not self.l1:
            return new_effects
        return np.where(new_effects * effects < 0, 0, new_effects)


def _choose_orthant(effects: Array, gradient: Array) -> Array:
    """Return the sign of each effect or, for an effect of 0, that of its descent direction."""
    return np.sign(np.where(effects == 0, -gradient, effects))


@dataclass(frozen=True)
class Kernel:
    """A covariance K of the columns, which turns the nuclear norm into |L K^(-1/2)|_*."""

    matrix: Array | None = None
    """K, or None for the identity."""

    @cached_property
    def _powers(self) -> dict[float, Array]:
        assert self.matrix is not None
        eigenvalues, eigenvectors = np.linalg.eigh(self.matrix)
        return {
            exponent: (eigenvectors * eigenvalues**exponent) @ eigenvectors.T
            for exponent in (0.5, -0.5, -1)
        }

    def apply_power(self, exponent: float, operand: Array) -> Array:
        """Return K^exponent @ operand, for an exponent of 1/2, -1/2 or -1."""
        return operand if self.matrix is None else self._powers[exponent] @ operand

    def get_inverse_diagonal(self, n_columns: int) -> Array:
        """Return the diagonal of the inverse of K."""
        return np.ones(n_columns) if self.matrix is None else np.diag(self._powers[-1])


@dataclass(frozen=True)
class Penalty:
    """All penalties of the objective, which also determine the terms that the model has."""

    interaction: float
    """The weight of the nuclear norm. Infinity means no interaction."""
    alpha: Array | float = 0.0
    """The lasso or group lasso weight of each covariate, group and dictionary effect."""
    rows: ElasticNet | None = None
    """The penalty on the row effects. None means no row effects."""
    columns: ElasticNet | None = None
    """The penalty on the column effects. None means no column effects."""
    has_intercept: bool = True
    kernel: Kernel = Kernel()


def compute_group_norms(values: Array, groups: Array) -> Array:
    """Return the Euclidean norm of each group of `values`. The ids in `groups` must be sorted."""
    group_starts = np.flatnonzero(np.diff(groups, prepend=-1))
    if len(group_starts) == len(groups):
        return np.abs(values)
    # Penalty weights that fix an effect at 0 may be too large to square.
    return np.hypot.reduceat(np.abs(values), group_starts)
