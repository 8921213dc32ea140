"""The loss of one block, and the products of its derivatives with thin matrices."""

from functools import cached_property

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block
from rankframe._linalg.dense_kernels import compute_least_squares_products
from rankframe._linalg.storage import DenseLayout
from rankframe.loris.objective.design import build_factored_link, evaluate_factored_link
from rankframe.loris.objective.families import Terms
from rankframe.loris.solvers.problem import ColumnParameters

# While X is a sum of at most this many outer products, recomputing it is faster than storing it.
MAX_STREAMED_RANK = 16


class BlockLoss:
    """The loss at fixed column parameters. Call `set_row_parameters` before using it."""

    def __init__(self, block: Block, parameters: ColumnParameters) -> None:
        self.block = block
        self.layout = block.layout
        self.column_parameters = parameters

    def set_row_parameters(self, row_parameters: Array) -> None:
        """Set [U, a], shape `(n_rows, rank + 1)`, and invalidate the cached loss."""
        parameters = self.column_parameters
        scores = row_parameters[:, :-1]
        row_effects = row_parameters[:, -1]
        self.row_parameters = row_parameters
        self._link = build_factored_link(
            self.block, parameters.basis, row_effects, scores, parameters.loadings
        )
        self._terms: Terms | None = None
        self._row_losses: Array | None = None

    @cached_property
    def weights(self) -> Array:
        """The cell weights times the column weights."""
        likelihood = self.column_parameters.likelihood
        return likelihood.apply_column_weights(self.layout, self.block.weights)

    @property
    def terms(self) -> Terms:
        """The cell arrays of the loss, its gradient and its curvature, computed on first use."""
        if self._terms is None:
            link_values = evaluate_factored_link(self.layout, self._link)
            self._terms = self.column_parameters.likelihood.compute_terms(
                self.layout, self.block.values, link_values, self.weights
            )
        return self._terms

    @property
    def row_losses(self) -> Array:
        if self._row_losses is None:
            self._row_losses = self.layout.sum_by_row(self.terms.loss)
        return self._row_losses

    def multiply_derivatives(
        self, gradient_operand: Array, curvature_operand: Array, *, by_rows: bool
    ) -> tuple[Array, Array]:
        """Return gradient @ `gradient_operand` and curvature @ `curvature_operand`.

        With `by_rows`, the operands have one row for each column of the block, and the products
        one for each row. Otherwise the derivatives are transposed. Dense least squares uses a
        fused kernel that stores no cell array.
        """
        likelihood = self.column_parameters.likelihood
        can_stream = (
            self._terms is None
            and self._link.left.shape[1] <= MAX_STREAMED_RANK
            and likelihood.is_quadratic
            and isinstance(self.layout, DenseLayout)
        )
        if not can_stream:
            multiply = self.layout.multiply if by_rows else self.layout.multiply_transposed
            return (
                multiply(self.terms.gradient, gradient_operand),
                multiply(self.terms.curvature, curvature_operand),
            )
        self._row_losses, gradient_product, curvature_product = compute_least_squares_products(
            self._link,
            self.block.values,
            self.block.weights,
            likelihood.column_weights,
            (gradient_operand, curvature_operand),
            by_rows,
        )
        return gradient_product, curvature_product
