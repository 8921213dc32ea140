"""The data of some rows, with the factor model's quadratic approximation of their likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block, Subjects
from rankframe._linalg.storage import DenseLayout
from rankframe.impute.factor.posterior import FactorParameters, FactorPosterior
from rankframe.loris.objective.design import BasisCoefficients

# The index of the last covariate: the log of the row's weight, or NaN if it has none.
LOG_WEIGHT_COVARIATE = -1


def _build_covariates(block: Block) -> Array:
    covariates = [block.row_features[:, 1:]]
    # A subject's indicator, together with the mean of its other rows, would leak a row's value.
    if block.subjects is None:
        covariates.append(block.by_column_features[:, 1:])
    # Rows that represent more of the population may differ from the rest.
    weights = block.row_weights
    has_weight = (weights > 0) & (block.weights.dtype != bool)
    log_weights = np.log(np.where(has_weight, weights, np.nan))
    return np.hstack([*covariates, log_weights[:, None]])


@dataclass
class RowData:
    """The first axis of each array is the rows. The first six are rows x columns of X."""

    values: Array
    observed_mask: Array
    weights: Array
    offset: Array
    curvature: Array
    weighted_response: Array
    """The curvature times the working response."""
    covariates: Array
    subject_codes: Array
    """This and `neighbour_features` are as in `Subjects`. They are empty without subjects."""
    neighbour_features: Array

    @classmethod
    def from_posterior(cls, posterior: FactorPosterior) -> Self:
        block = posterior.block
        subjects = block.subjects
        if subjects is None:
            empty_shape = (block.layout.n_rows, 0)
            subjects = Subjects(np.zeros(empty_shape, int), np.zeros(empty_shape))
        return cls(
            values=block.values.T.copy(),
            observed_mask=(block.weights > 0).T.copy(),
            weights=block.weights.T.copy(),
            offset=posterior.model.compute_offset(block).T.copy(),
            curvature=posterior.curvature.T.copy(),
            weighted_response=posterior.compute_weighted_response().T.copy(),
            covariates=_build_covariates(block),
            subject_codes=subjects.codes,
            neighbour_features=subjects.neighbour_features,
        )

    @classmethod
    def concatenate(cls, parts: Sequence[RowData]) -> Self:
        names = [field.name for field in fields(cls)]
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))

    def __getitem__(self, row_indices: Array) -> RowData:
        return RowData(*(getattr(self, field.name)[row_indices] for field in fields(self)))

    def build_leave_one_out_posterior(
        self, columns: slice, model: FactorParameters, initial_means: Array
    ) -> FactorPosterior:
        """Return the factor posterior with `columns` masked, linearised at `initial_means`."""
        weights = self.weights.T.copy()
        weights[columns] = 0
        values = np.ascontiguousarray(self.values.T)
        offset = np.ascontiguousarray(self.offset.T)
        # The covariates' effects are already part of `offset`.
        no_features = np.zeros((len(initial_means), 0))
        no_effects = BasisCoefficients(np.zeros(0), np.zeros(0), np.zeros(0))
        layout = DenseLayout(*self.values.shape)
        block = Block(layout, 0, values, weights, offset, no_features, no_features)
        return FactorPosterior(block, replace(model, basis=no_effects), initial_means)
