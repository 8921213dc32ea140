"""The terms of the linear predictor. A term declares its effects and computes their features."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from rankframe._linalg.arrays import Array
from rankframe._utils.messages import format_labels
from rankframe.errors import InputError
from rankframe.preprocessing.cell_values import find_sorted_positions
from rankframe.preprocessing.covariates import (
    CELL_COVARIATE,
    COLUMN_COVARIATE,
    ROW_COVARIATE,
    FeatureCoding,
)
from rankframe.preprocessing.dataset import Partition
from rankframe.preprocessing.schema import Schema

type Side = Literal["row", "level", "cell"]

# The indicators of up to this many groups are stored as a dense matrix.
MAX_DENSE_GROUPS = 60


class CellIndices(NamedTuple):
    """The cells of one block. The three arrays have the same shape, of one or two dimensions.

    Attributes:
        rows: The row of each cell in `partition.table`.
        columns: The column of each cell in `partition.table`.
        model_columns: The model column of each cell.
        row_slice: The rows of `partition.table` that the block covers.
    """

    rows: Array
    columns: Array
    model_columns: Array
    row_slice: slice


class Effect(NamedTuple):
    """One coefficient alpha_k of a `Term`, and one row of `Loris.effects_`.

    Attributes:
        name: The `name` in `effects_`.
        feature: The index of the term's feature that the coefficient multiplies. A "level" term
            may use None for the constant 1.
        scale_factor: The factor from the coefficient to the `effect` in `effects_`. It undoes the
            standardisation of the model columns, and any scaling of the feature.
        columns: For a "level" term, the indices of the model columns to which the effect applies.
            Other terms must keep the default.
        loadings: One multiplier of the feature for each of `columns`.
        column: The `column` in `effects_`: the label of the column to which the effect applies.
        reference: The `reference` in `effects_`: the reference category of a contrast.
        centre: The constant that was subtracted from the scaled feature. The reported intercept
            is corrected by the coefficient times this.
        source: The name of the covariate or grouping variable from which the effect derives.
        shifted_column: If the feature is an indicator that shifts a single model column, the
            index of that column, and otherwise -1.
        is_grouped_with_previous: Whether the effect is in the same group lasso group as the
            previous effect, so that both are selected or dropped together.
    """

    name: str
    feature: int | None
    scale_factor: float = 1.0
    columns: Sequence[int] | Array = (0,)
    loadings: Sequence[float] | Array = (1.0,)
    column: Hashable = None
    reference: Hashable = None
    centre: float = 0.0
    source: str = ""
    shifted_column: int = -1
    is_grouped_with_previous: bool = False


class Term(ABC):
    """Base class for a custom set of main effects of `Loris`.

    Subclass it, set `kind`, `side` and `n_features`, implement `effects` and `features`, and pass
    an instance in `Loris.fit(X, terms=[...])`. Its coefficients are under the l1 penalty
    `effect_penalty`. They are listed in `effects_`, and are applied to new rows by `transform`.

    A term computes a matrix `F` of features. Each of its effects has a coefficient `alpha` and a
    feature index `f`, and adds to the link-scale matrix `X` according to the term's `side`:

    ```text
    "row"      X[i, j]          += alpha * F[i, f]                  for every column j
    "level"    X[i, columns[m]] += alpha * F[i, f] * loadings[m]    for every m
    "cell"     X[i, j]          += alpha * F[cell (i, j), f]
    ```

    The columns of `X` are the *model columns*. They exclude passthrough columns, are ordered by
    family, and include one column per category of a categorical variable.

    A term must not store per-row data, since it is also applied to new rows and to each partition
    of a Dask table. It must be picklable, and `features` may be called from several threads.

    Attributes:
        kind: The `kind` of the term's effects in `effects_`. Use a name that no built-in term has.
        side: "row" for row features with one coefficient for all columns, "level" for row features
            whose coefficients apply to selected columns, or "cell" for cell features.
        is_exclusive: For a "level" term, whether each row has at most one non-zero feature, as
            with group indicators. The solver then omits the products of different features.
        Effect: The record type that `effects` yields.

    Examples:
        One slope on the table's column "dose" for each modelled column:

        ```python
        import rankframe as rf


        class SlopeByColumn(rf.Term):
            kind = "slope"
            side = "level"
            n_features = 1

            def effects(self, schema):
                _, factors = schema.link_units
                for index, label in enumerate(schema.labels):
                    yield self.Effect("dose", 0, factors[index], columns=[index], column=label)

            def features(self, partition, cells):
                return partition.table[["dose"]].to_numpy()


        model = rf.Loris({"dose": "passthrough"}).fit(table, terms=[SlopeByColumn()])
        ```
    """

    kind: str
    side: Side
    is_exclusive = False

    @property
    @abstractmethod
    def n_features(self) -> int:
        """The number of columns of the feature matrix. A class attribute may implement it."""

    @abstractmethod
    def effects(self, schema: Schema) -> Iterable[Effect]:
        """Declare the term's coefficients.

        Args:
            schema: The model columns. `schema.labels` has their labels, and
                `schema.table_positions` their positions in the table. The second array of
                `schema.link_units` is the `scale_factor` of an effect on a single column, and
                `schema.effect_scale` is that of an effect on all columns.

        Returns:
            One `Term.Effect` per coefficient, in the order in which they are reported.
        """

    @abstractmethod
    def features(self, partition: Partition, cells: Any) -> Array | sparse.sparray:
        """Compute the feature matrix, which is used as it is: it must be finite, and is not scaled.

        Args:
            partition: Consecutive rows of the training table or of new rows. `partition.table` is
                a pandas frame that includes the passthrough columns, or `Cells`.
                `partition.row_covariates` and `partition.groups` are frames in the same row order,
                or None.
            cells: None for a "row" or "level" term. For a "cell" term, the `CellIndices` of the
                requested cells, which may include missing ones: `cells.rows` and `cells.columns`
                are their positions in `partition.table`, and `cells.model_columns` their model
                columns.

        Returns:
            For a "row" or "level" term, a dense array of shape `(len(partition.table),
                n_features)`. For a "cell" term, a dense or sparse array of shape
                `(cells.rows.size, n_features)`, in the order of `cells.rows.ravel()`.
        """

    # Defined last, so that `Effect` in the annotations above refers to the class.
    Effect = Effect


@dataclass(frozen=True)
class CovariateTerm(Term):
    """One effect per feature of a `FeatureCoding`."""

    coding: FeatureCoding

    @property
    def n_features(self) -> int:
        return len(self.coding.features)

    def effects(self, schema: Schema) -> Iterable[Effect]:
        for index, feature in enumerate(self.coding.features):
            yield Effect(
                feature.name,
                index,
                scale_factor=schema.effect_scale / feature.scale,
                reference=feature.reference,
                centre=feature.centre / feature.scale,
                source=str(feature.covariate),
            )


class RowCovariateTerm(CovariateTerm):
    kind = ROW_COVARIATE
    side: Side = "row"

    def features(self, partition: Partition, cells: None = None) -> Array:
        return self.coding.encode_frame(partition.row_covariates, len(partition.table))


class ColumnSpecificSlopeTerm(RowCovariateTerm):
    """One effect per row feature and model column, with one group lasso group per covariate."""

    kind = "row covariate by column"
    side = "level"

    def effects(self, schema: Schema) -> Iterable[Effect]:
        labels = list(schema.labels)
        _, link_factors = schema.link_units
        previous_source = None
        for effect, column in product(super().effects(schema), schema.table_order):
            yield effect._replace(
                scale_factor=effect.scale_factor / schema.effect_scale * link_factors[column],
                columns=[column],
                column=labels[column],
                is_grouped_with_previous=effect.source == previous_source,
            )
            previous_source = effect.source


class CellCovariateTerm(CovariateTerm):
    kind = CELL_COVARIATE
    side = "cell"

    def features(self, partition: Partition, cells: CellIndices) -> Array:
        frame = None
        if partition.cell_covariates:
            frame = partition.get_cell_covariates(cells.rows, cells.columns)
        return self.coding.encode_frame(frame, cells.rows.size)


@dataclass(frozen=True)
class ColumnCovariateTerm(CovariateTerm):
    """Column covariates are loadings of the constant feature, so the term has no row features."""

    feature_matrix: Array
    """The encoded covariates, shape `(n_model_columns, len(coding.features))`."""

    kind = COLUMN_COVARIATE
    side = "level"

    @property
    def n_features(self) -> int:
        return 0

    def effects(self, schema: Schema) -> Iterable[Effect]:
        all_columns = np.arange(len(self.feature_matrix))
        for effect, loadings in zip(super().effects(schema), self.feature_matrix.T, strict=True):
            yield effect._replace(feature=None, columns=all_columns, loadings=loadings)

    def features(self, partition: Partition, cells: None) -> Array:
        return np.zeros((len(partition.table), 0))


@dataclass(frozen=True)
class ProductTerm(RowCovariateTerm):
    """Products of a row and a column feature. `coding` has only the row features that occur."""

    column_term: ColumnCovariateTerm
    pairs: tuple[tuple[int, int], ...]
    """For each product, the indices of its features in `coding` and in `column_term.coding`."""

    kind = "product"
    side = "level"

    def effects(self, schema: Schema) -> Iterable[Effect]:
        row_effects = list(super().effects(schema))
        column_effects = list(self.column_term.effects(schema))
        for row_index, column_index in self.pairs:
            row = row_effects[row_index]
            column = column_effects[column_index]
            yield Effect(
                f"{row.name} x {column.name}",
                row.feature,
                scale_factor=row.scale_factor * column.scale_factor / schema.effect_scale,
                columns=column.columns,
                loadings=column.loadings,
                source=f"{row.source} x {column.source}",
            )


@dataclass(frozen=True)
class GroupTerm(Term):
    """One effect per group of rows and model column."""

    name: Hashable
    categories: tuple[Any, ...]
    """The group labels of the training data."""
    width: int
    """The number of model columns."""
    is_covariate: bool = False
    """Whether the labels are read from the row covariates, rather than from the row groups."""

    kind = "group"
    is_exclusive = True

    @property
    def side(self) -> Side:  # type: ignore[override]
        """Row features are dense, so many groups use one sparse cell feature per effect instead."""
        return "level" if len(self.categories) <= MAX_DENSE_GROUPS else "cell"

    @property
    def n_features(self) -> int:
        n_groups = len(self.categories)
        return n_groups if self.side == "level" else n_groups * self.width

    def effects(self, schema: Schema) -> Iterable[Effect]:
        labels = list(schema.labels)
        _, link_factors = schema.link_units
        is_dense = self.side == "level"
        for (code, category), column in product(enumerate(self.categories), schema.table_order):
            yield Effect(
                f"{self.name}={category}",
                feature=code if is_dense else code * self.width + column,
                scale_factor=link_factors[column],
                columns=[column] if is_dense else [0],
                column=labels[column],
                source=str(self.name),
                shifted_column=column,
            )

    def get_group_codes(self, partition: Partition, row_slice: slice = slice(None)) -> Array:
        """Return each row's index in `categories`, or -1 for a missing or new group."""
        frame = partition.row_covariates if self.is_covariate else partition.groups
        if frame is None or self.name not in frame.columns:
            argument = "row_covariates" if self.is_covariate else "row_groups"
            raise InputError(
                f"The model was fitted with the row groups {self.name!r}. Pass {argument} too."
            )
        label_indices, labels = pd.factorize(frame[self.name].iloc[row_slice])
        label_codes = self._category_index.get_indexer(labels.astype(object))
        return np.r_[label_codes, -1][label_indices]

    @cached_property
    def _category_index(self) -> pd.Index:
        index = pd.Index(self.categories, dtype=object)
        # The first lookup builds the hash table, which is not thread-safe.
        index.get_indexer(index[:1])
        return index

    def features(self, partition: Partition, cells: CellIndices | None) -> Array | sparse.csr_array:
        if cells is None:
            return np.equal.outer(self.get_group_codes(partition), np.arange(len(self.categories)))
        row_codes = self.get_group_codes(partition, cells.row_slice)
        codes = row_codes[cells.rows - cells.row_slice.start].ravel()
        grouped_cells = np.flatnonzero(codes >= 0)
        features = codes[grouped_cells] * self.width + cells.model_columns.ravel()[grouped_cells]
        return sparse.csr_array(
            (np.ones(len(grouped_cells)), (grouped_cells, features)), (len(codes), self.n_features)
        )


@dataclass(frozen=True)
class DictionaryTerm(Term):
    """One effect per matrix of the `dictionary` argument of `Loris.fit`."""

    names: tuple[str, ...]

    kind = "dictionary"
    side = "cell"

    @property
    def n_features(self) -> int:
        return len(self.names)

    def effects(self, schema: Schema) -> Iterable[Effect]:
        return (Effect(name, index, schema.effect_scale) for index, name in enumerate(self.names))

    def features(self, partition: Partition, cells: CellIndices) -> sparse.csr_array:
        dictionary = partition.dictionary
        if dictionary is None or dictionary.names != self.names:
            raise InputError(
                f"The model was fitted with the dictionary {format_labels(self.names)}. "
                "Pass it too, in that order."
            )
        flat_indices = (cells.rows * partition.table.shape[1] + cells.columns).ravel()
        # Position -1 selects the matrix's last row, which is zero.
        return dictionary.matrix[find_sorted_positions(dictionary.flat_indices, flat_indices)]
