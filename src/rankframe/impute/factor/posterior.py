"""The factor model's column parameters, and the Gaussian posterior of some rows under them.

A row's parameters are [u, a, 1] and a column's are [v, 1, b], so each has rank + 2 entries. Their
covariances are packed lower triangles.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.blocks import Block
from rankframe._linalg.linear_systems import (
    BatchedCholesky,
    get_packed_indices,
    get_packed_multiplicities,
    pack_outer_products,
)
from rankframe.impute.factor.hyperparameters import HYPERPARAMETERS
from rankframe.impute.factor.overdispersion import scale_for_overdispersion
from rankframe.loris.objective.design import BasisCoefficients, compute_link_values
from rankframe.loris.objective.likelihood import Likelihood
from rankframe.loris.solvers.rows import TRUST_REGION_RADIUS

# Along a row's or a column's parameters: the latent factors, then the two effects' positions.
FACTORS = slice(-2)
ROW_EFFECT = -2
COLUMN_EFFECT = -1


@dataclass(frozen=True)
class FactorParameters:
    """It contains no per-row data, so it can be serialised and sent to Dask workers."""

    likelihood: Likelihood
    basis: BasisCoefficients
    """The intercept and the covariate effects, which stay at their convex estimates."""
    column_means: Array
    """The posterior mean of each column's [v, 1, b]."""
    column_covariances: Array
    """Their packed posterior covariances."""
    row_effect_precision: float
    """The prior precision of a, or infinity without row effects. The scores are standard normal."""
    dispersion: Array
    """Each column's variance over that of its family."""
    overdispersion: Array
    """For Poisson columns, the k in the variance mean + k mean^2. It is 0 for the others."""

    @property
    def rank(self) -> int:
        return self.column_means.shape[1] - 2

    @property
    def loadings(self) -> Array:
        """Columns x rank: the posterior means of v."""
        return self.column_means[:, FACTORS]

    @cached_property
    def second_moments(self) -> Array:
        """Of each column's parameters, packed."""
        return pack_outer_products(self.column_means) + self.column_covariances

    def unpack(self, packed: Array) -> Array:
        """Convert packed triangles, along the last axis, to symmetric matrices of size rank + 2."""
        return packed[..., get_packed_indices(self.rank + 2)]

    def solve_rows(self, hessians: Array, right_hand_sides: Array) -> tuple[Array, BatchedCholesky]:
        """Return the rows' posterior means, and the Cholesky factors of their precisions.

        Args:
            hessians: For each row, its cells' sum of curvature times `second_moments`.
            right_hand_sides: Likewise, of weighted response times `column_means`.
        """
        prior_precisions = np.r_[np.ones(self.rank), self.row_effect_precision, np.inf]
        cholesky = BatchedCholesky(
            hessians, np.broadcast_to(prior_precisions, right_hand_sides.shape)
        )
        # The last parameter is the constant 1, so its terms move to the right-hand side.
        constant_terms = hessians[:, get_packed_indices(self.rank + 2)[COLUMN_EFFECT]]
        means = cholesky.solve(right_hand_sides - constant_terms)
        means[:, COLUMN_EFFECT] = 1
        return means, cholesky

    def compute_offset(self, block: Block) -> Array:
        """Return the cell array of the part of X that stays as in the convex fit."""
        row_zeros = np.zeros(block.layout.n_rows)
        column_zeros = np.zeros(len(self.column_means))
        return compute_link_values(
            block, self.basis, row_zeros, row_zeros[:, None], column_zeros[:, None]
        )


def _compute_relative_weights(block: Block) -> Array:
    """Divide each cell's weight by its row's mean: a sampling weight adds no precision to a row."""
    weights = block.user_weights
    if weights.dtype == bool:
        return weights
    return weights * block.layout.broadcast_rows(divide_or_default(1.0, block.row_weights))


def apply_curvature_floor(
    gradient: Array, curvature: Array, is_nonquadratic: Array | bool
) -> Array:
    """Raise the curvature so that no non-quadratic cell's Newton step leaves the trust region."""
    return np.maximum(curvature, np.abs(gradient) * (is_nonquadratic / TRUST_REGION_RADIUS))


class FactorPosterior:
    """The posterior of one block's rows, by Newton's method from `means`, or else from 0.

    With `means`, no step is taken until `take_newton_step` is called.
    """

    means: Array
    """Rows x [u, a, 1]."""
    precision_cholesky: BatchedCholesky
    """From the last Newton step."""
    gradient: Array
    """The cell array of the loss's first derivative in X, at `means`."""
    curvature: Array
    """That of its second derivative."""
    expected_counts: Array
    """This and `squared_pearson_residuals` are cell arrays that exist only with Poisson columns."""
    squared_pearson_residuals: Array

    def __init__(self, block: Block, model: FactorParameters, means: Array | None = None) -> None:
        self.block = block
        self.layout = block.layout
        self.model = model
        relative_weights = _compute_relative_weights(block)
        weights = model.likelihood.apply_column_weights(self.layout, relative_weights)
        self._weights = weights / self.layout.broadcast_columns(model.dispersion)
        if means is not None:
            self._linearize_at(means)
            return
        prior_means = np.zeros((self.layout.n_rows, model.rank + 2))
        prior_means[:, COLUMN_EFFECT] = 1
        self._linearize_at(prior_means)
        max_steps = 1 if model.likelihood.is_quadratic else HYPERPARAMETERS.max_newton_steps
        for _ in range(max_steps):
            if self.take_newton_step() < HYPERPARAMETERS.newton_tolerance:
                break

    def predict_link_scale(
        self, row_parameters: Array | None = None, column_parameters: Array | None = None
    ) -> Array:
        """Return the cell array of X. The parameters default to their posterior means."""
        if row_parameters is None:
            row_parameters = self.means
        if column_parameters is None:
            column_parameters = self.model.column_means
        row_effects = np.zeros(len(row_parameters))
        return compute_link_values(
            self.block, self.model.basis, row_effects, row_parameters, column_parameters
        )

    def _compute_derivatives(self, link: Array) -> tuple[Array, Array]:
        """Return the cell arrays of the gradient and the curvature. `link` is overwritten."""
        _, gradient, curvature = self.model.likelihood.compute_terms(
            self.layout, self.block.values, link, self._weights
        )
        if self.model.overdispersion.any():
            overdispersion = self.layout.broadcast_columns(self.model.overdispersion)
            gradient, curvature, self.expected_counts = scale_for_overdispersion(
                gradient, curvature, self._weights, overdispersion
            )
            self.squared_pearson_residuals = gradient**2 / np.maximum(curvature, 1e-300)
        return gradient, curvature

    def _set_means(self, means: Array) -> None:
        """Store the means, and invalidate the cached moments."""
        self.means = means
        for name in ("covariances", "second_moments", "variances"):
            vars(self).pop(name, None)

    def _linearize_at(self, means: Array) -> None:
        self._set_means(means)
        likelihood = self.model.likelihood
        gradient, curvature = self._compute_derivatives(self.predict_link_scale())
        if not likelihood.is_quadratic:
            is_nonquadratic = self.layout.broadcast_columns(likelihood.is_nonquadratic_column)
            curvature = apply_curvature_floor(gradient, curvature, is_nonquadratic)
        self.gradient = gradient
        self.curvature = curvature

    def _solve_newton_system(self) -> tuple[Array, BatchedCholesky]:
        hessians = self.layout.multiply(self.curvature, self.model.second_moments)
        weighted_response = self.compute_weighted_response()
        right_hand_sides = self.layout.multiply(weighted_response, self.model.column_means)
        return self.model.solve_rows(hessians, right_hand_sides)

    def take_newton_step(self) -> float:
        """Update the means and the precisions, and return the largest change of a mean."""
        previous_means = self.means
        means, self.precision_cholesky = self._solve_newton_system()
        self._linearize_at(means)
        return float(np.abs(means - previous_means).max(initial=0))

    def average_derivatives(self) -> None:
        """Refit with the derivatives averaged over X's posterior, by two-point quadrature.

        With derivatives at the mean, as in penalised quasi-likelihood, effects on small counts are
        biased towards 0.
        """
        deviations = np.sqrt(np.maximum(self.variances, 0))
        for _ in range(HYPERPARAMETERS.quadrature_iterations):
            derivatives = [
                self._compute_derivatives(self.predict_link_scale() + shift)
                for shift in (-deviations, deviations)
            ]
            self.gradient, self.curvature = np.mean(derivatives, axis=0)
            means, self.precision_cholesky = self._solve_newton_system()
            link_change = self.layout.multiply_factors(means - self.means, self.model.column_means)
            self._set_means(means)
        self.gradient += self.curvature * link_change

    def compute_weighted_response(self) -> Array:
        """Return the curvature times the working response of IRLS, without the offset."""
        factor_part = self.layout.multiply_factors(self.means, self.model.column_means)
        return self.curvature * factor_part - self.gradient

    def iter_information_roots(self) -> Iterator[Array]:
        """Yield cell arrays whose row-wise outer products sum to the information lost to u, a."""
        for basis_vector in np.eye(self.model.rank + 2)[:COLUMN_EFFECT]:
            basis_vectors = np.tile(basis_vector, (self.layout.n_rows, 1))
            root = self.precision_cholesky.solve(basis_vectors, forward=False)
            yield self.curvature * self.layout.multiply_factors(root, self.model.column_means)

    @cached_property
    def covariances(self) -> Array:
        """Of each row's parameters, packed."""
        return self.precision_cholesky.compute_inverse()

    @cached_property
    def second_moments(self) -> Array:
        return pack_outer_products(self.means) + self.covariances

    @cached_property
    def variances(self) -> Array:
        """The cell array of X's posterior variance, to first order in its row and its column."""
        model = self.model
        multiplicities = get_packed_multiplicities(model.rank + 2)
        column_products = model.second_moments - model.column_covariances
        row_terms = [self.covariances, pack_outer_products(self.means)]
        column_terms = [column_products * multiplicities, model.column_covariances * multiplicities]
        return self.layout.multiply_factors(np.hstack(row_terms), np.hstack(column_terms))
