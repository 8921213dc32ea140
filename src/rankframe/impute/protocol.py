"""The interface of the four imputation models.

A model is trained from a convex fit. It provides a `Predictor` of missing values, for single
imputation, and a `Sampler` from their predictive distribution, for multiple imputation. Both work
on one block of rows at a time, so they serve training rows, new rows and Dask partitions alike.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block
from rankframe._linalg.storage import Layout
from rankframe.loris.model_selection.convex_fit import ConvexFit
from rankframe.loris.objective.likelihood import Likelihood
from rankframe.loris.solvers.problem import ColumnParameters
from rankframe.preprocessing.encoder import Encoder

type ImputationModelName = Literal["chained", "factor", "state-space", "convex"]
type BlockSampler = Callable[[Any, np.random.Generator], Array]
"""From one draw of the global parameters to a cell array of sampled values, on the model's scale.

Only the values of missing cells are used.
"""


class VariablePrediction(NamedTuple):
    """Predictions for the missing values of one variable."""

    columns: slice
    """The variable's columns of X."""
    row_indices: Array
    values: Array
    """For each of those rows, the mean or the probability of each category."""


class Prediction(NamedTuple):
    """The predictions for one block."""

    link: Array
    """The cell array of X."""
    overrides: Sequence[VariablePrediction] = ()
    """Predictions that replace those of `link`. Later entries take precedence."""

    def compute_means(self, layout: Layout, likelihood: Likelihood) -> Array:
        """Return the cell array of means. An ordinal variable has its expected category index."""
        means = np.array(likelihood.mean(layout, self.link))
        return self._apply_overrides(
            means, lambda probabilities: probabilities @ np.arange(probabilities.shape[1])
        )

    def compute_point_estimates(self, layout: Layout, likelihood: Likelihood) -> Array:
        """Return the cell array of means, with the most probable category of ordinal variables."""
        values = np.array(
            likelihood.apply(layout, lambda family, link: family.predict_values(link), self.link)
        )
        return self._apply_overrides(values, lambda probabilities: probabilities.argmax(axis=1))

    def _apply_overrides(self, cells: Array, reduce_ordinal: Callable[[Array], Array]) -> Array:
        for columns, row_indices, values in self.overrides:
            is_ordinal = values.shape[1] > columns.stop - columns.start
            cells[columns, row_indices] = reduce_ordinal(values) if is_ordinal else values.T
        return cells


class Predictor(Protocol):
    """Predicts missing values. It contains no per-row data, so it can be serialised and shared."""

    def predict(
        self, block: Block, row_parameters: Array | None, column_parameters: ColumnParameters, /
    ) -> Prediction:
        """Predict one block.

        Args:
            block: The rows, with their observed values.
            row_parameters: Their parameters [U, a] in the convex fit, or None for new rows.
            column_parameters: The column parameters of the convex fit.
        """


class Sampler(NamedTuple):
    """Draws multiple imputations in two steps: global parameters first, then each block's cells."""

    draw_parameters: Callable[[np.random.Generator], Any]
    """Draws what all rows of one imputation share. It runs in the caller's process."""
    prepare_block: Callable[[Block], BlockSampler]
    """Precomputes what all imputations of a block share. It is sent to Dask workers."""


class ImputationModel(Protocol):
    name: ClassVar[ImputationModelName]

    @classmethod
    def fit(cls, convex_fit: ConvexFit, encoder: Encoder) -> Self:
        """Train the model on the table of `convex_fit`, starting from its optimum."""

    def fit_predictor(self, *, for_new_rows: bool) -> Predictor:
        """Return the predictor, after training any part that it lacks.

        New rows may have missing values in columns that were complete in training.
        """

    def fit_sampler(self, seed: int) -> Sampler:
        """Return the sampler, after estimating what only sampling needs."""
