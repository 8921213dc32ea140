"""The families of a table's columns, applied together to a cell array."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.storage import Layout
from rankframe.loris.objective.families import Family, Terms


@dataclass(frozen=True)
class Likelihood:
    """The loss of a table with mixed column types. `y`, `x` and `weights` are cell arrays."""

    family_slices: tuple[tuple[Family, slice], ...]
    """Consecutive ranges of columns that cover the table, each with its family."""
    column_weights: Array | None = None
    """A factor for each column's loss, or None for 1."""

    @property
    def n_columns(self) -> int:
        _, last_columns = self.family_slices[-1]
        return last_columns.stop

    @cached_property
    def is_nonquadratic_column(self) -> Array:
        """For each column, whether its curvature depends on the linear predictor."""
        return self.get_column_mask(lambda family: not family.is_quadratic)

    @cached_property
    def is_quadratic(self) -> bool:
        return not self.is_nonquadratic_column.any()

    @cached_property
    def _common_family(self) -> Family | None:
        """The family of the only range, or None if there are several."""
        if len(self.family_slices) != 1:
            return None
        family, _ = self.family_slices[0]
        return family

    @property
    def is_count_table(self) -> bool:
        """Whether all columns have the same count family."""
        return self._common_family is not None and self._common_family.is_count

    def get_column_mask(self, predicate: Callable[[Family], bool]) -> Array:
        """Return, for each column, whether its family satisfies `predicate`."""
        widths = [columns.stop - columns.start for _, columns in self.family_slices]
        return np.repeat([predicate(family) for family, _ in self.family_slices], widths)

    def get_variable_ids(self) -> Array:
        """Return an id for each column. The one-hot columns of one variable have the same id."""
        variable_ids = np.arange(self.n_columns)
        for family, columns in self.family_slices:
            if family.is_one_hot:
                variable_ids[columns] = columns.start
        return variable_ids

    def apply_column_weights(self, layout: Layout, weights: Array) -> Array:
        """Return the cell weights times the column weights, as floats."""
        if self.column_weights is None:
            return weights.astype(float, copy=False)
        return weights * layout.broadcast_columns(self.column_weights)

    def compute_terms(self, layout: Layout, y: Array, x: Array, weights: Array) -> Terms:
        """Compute each cell's weighted loss and its derivatives. `x` may be overwritten."""
        if self._common_family is not None:
            return self._common_family.terms(y, x, weights)
        terms = Terms(loss=x, gradient=np.empty_like(x), curvature=np.empty_like(x))
        for family, columns in self.family_slices:
            cells = layout.get_column_indexer(columns)
            loss, gradient, curvature = family.terms(y[cells], x[cells], weights[cells])
            terms.loss[cells] = loss
            terms.gradient[cells] = gradient
            terms.curvature[cells] = curvature
        return terms

    def apply(self, layout: Layout, function: Callable[..., Array], *arrays: Array) -> Array:
        """Return the cell array of `function(family, *arrays)`, called on each family's cells."""
        if self._common_family is not None:
            return function(self._common_family, *arrays)
        result = np.empty(layout.shape)
        for family, columns in self.family_slices:
            cells = layout.get_column_indexer(columns)
            result[cells] = function(family, *(array[cells] for array in arrays))
        return result

    def mean(self, layout: Layout, x: Array) -> Array:
        return self.apply(layout, lambda family, x: family.mean(x), x)

    def compute_constant(self, layout: Layout, y: Array) -> Array:
        return self.apply(layout, lambda family, y: family.constant(y), y)

    def compute_half_deviances(
        self, layout: Layout, y: Array, loss: Array, weights: Array
    ) -> Array:
        """Return half the deviance of each column, from the weighted `loss` of its cells."""
        return layout.sum_by_column(loss + weights * self.compute_constant(layout, y))

    def draw(self, layout: Layout, x: Array, dispersion: Array, rng: np.random.Generator) -> Array:
        """Sample each cell from its family. `dispersion` has one entry per column."""

        def draw_family(family: Family, x: Array, dispersion: Array) -> Array:
            return family.draw(x, dispersion, rng)

        cell_dispersion = np.broadcast_to(layout.broadcast_columns(dispersion), layout.shape)
        return self.apply(layout, draw_family, x, cell_dispersion)
