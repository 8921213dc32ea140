"""The factor model's predictions for some rows, as if one variable had not been observed."""

import copy
from typing import NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.linear_systems import get_packed_indices
from rankframe._linalg.storage import DenseLayout
from rankframe.impute.chained.folds import N_FOLDS, iter_fold_masks
from rankframe.impute.chained.hyperparameters import HYPERPARAMETERS
from rankframe.impute.chained.kalman_update import apply_kalman_updates
from rankframe.impute.chained.row_data import RowData
from rankframe.impute.chained.target import Target
from rankframe.impute.factor.overdispersion import scale_for_overdispersion
from rankframe.impute.factor.posterior import FactorParameters, apply_curvature_floor

# A Kalman downdate removes a cell as if its loadings were known. With this many cells per component
# they nearly are, and the downdate costs rank^2 where solving again costs rank^3.
MIN_DOWNDATE_CELLS_PER_COMPONENT = 50


class LeaveOneOutPrediction(NamedTuple):
    link: Array
    """Rows x all columns of X."""
    variance: Array
    """By row, the variance of the variable's first column of X, given the row's other cells."""


class _CellTerms(NamedTuple):
    """The quadratic log likelihood of one variable's cells, as its columns x rows."""

    curvature: Array
    weighted_response: Array

    def negate(self) -> _CellTerms:
        return _CellTerms(-self.curvature, -self.weighted_response)


class _RowPosteriors(NamedTuple):
    means: Array
    covariances: Array
    """Packed."""

    def apply_terms(self, row_indices: Array, loadings: Array, terms: _CellTerms) -> Array:
        """Update the rows in place. Return the prior variances of the first column's X."""
        variances = np.empty(len(row_indices))
        apply_kalman_updates(
            self.means,
            self.covariances,
            row_indices,
            np.ascontiguousarray(loadings),
            np.ascontiguousarray(terms.curvature),
            np.ascontiguousarray(terms.weighted_response),
            variances,
        )
        return variances

    def compute_link_variances(self, row_indices: Array, column_parameters: Array) -> Array:
        """Return the variance of one column's X in each row, by an update with no information."""
        zeros = np.zeros((1, len(row_indices)))
        return self.apply_terms(row_indices, column_parameters[None], _CellTerms(zeros, zeros))


class IncrementalPosterior:
    """The rows' factor posteriors, from which cells are removed and to which samples are added.

    Attributes:
        rows: The original data.
        values: Rows x columns, including the added samples.
        observed_mask: Likewise.
    """

    def __init__(self, rows: RowData, model: FactorParameters) -> None:
        self.rows = rows
        self.model = model
        self.values = rows.values
        self.observed_mask = rows.observed_mask
        means, cholesky = model.solve_rows(
            rows.curvature @ model.second_moments, rows.weighted_response @ model.column_means
        )
        self._posteriors = _RowPosteriors(means, cholesky.compute_inverse())
        self._added_cells: dict[int, tuple[Array, _CellTerms]] = {}

    def copy(self) -> IncrementalPosterior:
        """Return a copy to which observations can be added without changing `rows`."""
        duplicate = copy.copy(self)
        duplicate.values = self.values.copy()
        duplicate.observed_mask = self.observed_mask.copy()
        duplicate._posteriors = _RowPosteriors(*(array.copy() for array in self._posteriors))
        duplicate._added_cells = self._added_cells.copy()
        return duplicate

    def predict_leave_one_out(self, target: Target, row_indices: Array) -> LeaveOneOutPrediction:
        if self.rows.observed_mask[row_indices, target.columns].any():
            return self._predict_observed_cells(target, row_indices)
        column_means = self.model.column_means
        link = self.rows.offset[row_indices] + self._posteriors.means[row_indices] @ column_means.T
        variances = self._posteriors.compute_link_variances(
            row_indices, column_means[target.first_column]
        )
        return LeaveOneOutPrediction(link, variances)

    def _predict_observed_cells(self, target: Target, row_indices: Array) -> LeaveOneOutPrediction:
        model = self.model
        columns = target.columns
        rows = self.rows[row_indices]
        terms = _CellTerms(
            rows.curvature[:, columns].T.copy(), rows.weighted_response[:, columns].T.copy()
        )
        downdated = _RowPosteriors(*(array[row_indices] for array in self._posteriors))
        all_rows = np.arange(len(row_indices))
        downdated.apply_terms(all_rows, model.column_means[columns], terms.negate())
        first_column_means = model.column_means[target.first_column]
        is_quadratic = model.likelihood.is_quadratic
        if is_quadratic and len(row_indices) > MIN_DOWNDATE_CELLS_PER_COMPONENT * model.rank:
            means = downdated.means
            link = (rows.offset + means @ model.column_means.T).T
            variances = downdated.compute_link_variances(all_rows, first_column_means)
        else:
            # The other cells were linearised at a point that depends on the removed cell, so they
            # leak its value unless they are linearised again.
            posterior = rows.build_leave_one_out_posterior(columns, model, downdated.means)
            for _ in range(1 if is_quadratic else HYPERPARAMETERS.relinearization_count):
                posterior.take_newton_step()
            means = posterior.means
            link = posterior.predict_link_scale()
            loadings = np.broadcast_to(first_column_means, means.shape)
            whitened_loadings = posterior.precision_cholesky.solve(loadings, backward=False)
            variances = (whitened_loadings**2).sum(axis=1)
        factor_part = link[columns] - rows.offset[:, columns].T
        scores = terms.weighted_response - terms.curvature * factor_part
        self._remove_loading_influence(link, columns, scores, means)
        return LeaveOneOutPrediction(link.T, variances)

    def _remove_loading_influence(
        self, link: Array, columns: slice, scores: Array, row_means: Array
    ) -> None:
        """Subtract from `link` the cells' influence on their column's loadings, fold by fold.

        Doing so cell by cell would leak each value into its prediction.
        """
        packed_indices = get_packed_indices(self.model.rank + 2)
        covariances = self.model.column_covariances[columns][:, packed_indices]
        covariances = covariances * N_FOLDS / (N_FOLDS - 1)
        for fold_mask in iter_fold_masks(len(row_means)):
            fold_means = row_means[fold_mask]
            loading_changes = covariances @ (scores[:, fold_mask] @ fold_means)[..., None]
            link[columns, fold_mask] -= loading_changes[..., 0] @ fold_means.T

    def add_observations(
        self, target: Target, row_indices: Array, values: Array, link: Array
    ) -> None:
        """Condition on sampled `values`, linearised at the `link` from which they were drawn."""
        model = self.model
        columns = target.columns
        target_link = link[:, columns].T
        column_count = len(model.column_means)
        column_weights = model.likelihood.apply_column_weights(
            DenseLayout(1, column_count), np.ones((column_count, 1))
        )
        # Where columns are exact sums of others, a sample that violates the sum must not distort
        # the row's posterior.
        signal_variances = (model.loadings[columns] ** 2).sum(axis=1)
        min_dispersion = HYPERPARAMETERS.min_noise_fraction * signal_variances
        dispersion = np.maximum(model.dispersion[columns], min_dispersion)
        weights = np.full_like(target_link, column_weights[columns] / dispersion[:, None])

        _, gradient, curvature = target.family.terms(values.T, target_link.copy(), weights)
        gradient, curvature, _ = scale_for_overdispersion(
            gradient, curvature, weights, model.overdispersion[columns, None]
        )
        curvature = apply_curvature_floor(gradient, curvature, not target.family.is_quadratic)
        factor_part = target_link - self.rows.offset[row_indices, columns].T
        terms = _CellTerms(curvature, curvature * factor_part - gradient)
        self._posteriors.apply_terms(row_indices, model.column_means[columns], terms)
        self.values[row_indices, columns] = values
        self.observed_mask[row_indices, columns] = True
        self._added_cells[target.first_column] = row_indices, terms

    def remove_observations(self, target: Target, row_indices: Array) -> None:
        """Undo the last `add_observations` of `target`, if any, for a subset of its rows."""
        if target.first_column not in self._added_cells:
            return
        added_indices, added_terms = self._added_cells.pop(target.first_column)
        positions = np.searchsorted(added_indices, row_indices)
        terms = _CellTerms(*(-array[:, positions] for array in added_terms))
        self._posteriors.apply_terms(row_indices, self.model.column_means[target.columns], terms)
        self.observed_mask[row_indices, target.columns] = False
