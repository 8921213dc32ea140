"""Predictors from a row's subject, in longitudinal or multilevel data.

They are the subject's mean, shrunk as a random intercept, and its values at neighbouring times.
Both are on the scale of `log_transform`, which is the identity where a log origin is NaN.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from rankframe._linalg.arrays import Array, divide_or_default, invert_log_transform, log_transform
from rankframe._linalg.blocks import Block, Blocks
from rankframe._linalg.storage import DenseLayout
from rankframe.impute.chained.leave_one_out import IncrementalPosterior
from rankframe.impute.chained.target import Target

# The possible sources of a column's initial imputations.
SOURCE_ROW = 0
SOURCE_SUBJECT_MEAN = 1
SOURCE_NEIGHBOURS = 2
# The sources are compared on at most this many observed cells of each variable.
MAX_VALIDATION_ROWS = 2000
# The time gap of a cell whose subject has no other observation of the column.
NO_NEIGHBOUR = -1


class _SubjectSums(NamedTuple):
    codes: Array
    """The subjects that occur in one block."""
    moments: Array
    """3 x those subjects x columns: the number of observed cells, their sum and sum of squares."""


def _sum_by_subject(block: Block, _: None, log_origins: Array) -> tuple[None, list[_SubjectSums]]:
    assert block.subjects is not None
    row_indices = np.flatnonzero(block.subjects.codes >= 0)
    codes, subject_indices = np.unique(block.subjects.codes[row_indices], return_inverse=True)
    indicators = sparse.csr_array(
        (np.ones(len(row_indices)), (subject_indices, row_indices)),
        (len(codes), block.layout.n_rows),
    )
    observed_mask = (block.weights > 0).T
    values = log_transform(block.values.T, log_origins) * observed_mask
    powers = [observed_mask.astype(float), values, values**2]
    return None, [_SubjectSums(codes, np.array([indicators @ power for power in powers]))]


@dataclass(frozen=True)
class SubjectMeans:
    """A one-way random effects model of each column, fitted by the method of moments."""

    log_origins: Array
    counts: Array
    """Subjects x columns of observed cells. An extra last row of zeros serves the code -1."""
    sums: Array
    """Likewise, of the deviations from `grand_mean`."""
    grand_mean: Array
    prior_counts: Array
    """By column, the variance within subjects over that between them."""

    @classmethod
    def from_blocks(cls, blocks: Blocks, log_origins: Array, subject_count: int) -> Self:
        totals = np.zeros((3, subject_count + 1, len(log_origins)))
        _, block_sums = blocks.map(_sum_by_subject, None, log_origins)
        for codes, moments in block_sums:
            totals[:, codes] += moments
        counts, sums, squares = totals
        is_observed = counts > 0
        observed_subjects = is_observed.sum(axis=0)
        means = divide_or_default(sums, counts)
        grand_mean = divide_or_default(means.sum(axis=0), observed_subjects)
        within_df = counts.sum(axis=0) - observed_subjects
        within_squares = (squares - sums * means).sum(axis=0)
        within_variance = divide_or_default(within_squares, within_df, 1.0).clip(0)
        sampling_variances = divide_or_default(within_variance, counts)
        between_squares = (means - grand_mean) ** 2 * is_observed - sampling_variances
        between_variance = divide_or_default(between_squares.sum(axis=0), observed_subjects)
        prior_counts = divide_or_default(within_variance, between_variance, 1e6) + 1e-9
        return cls(log_origins, counts, sums - counts * grand_mean, grand_mean, prior_counts)

    def compute_shrunken_means(
        self, codes: Array, columns: slice, excluded_values: Array | None
    ) -> tuple[Array, Array]:
        """Return rows x columns of the subjects' means, and of their relative variances.

        `excluded_values` are the rows' observed values in `columns`, which are left out.
        """
        sums = self.sums[codes]
        counts = self.counts[codes]
        if excluded_values is not None:
            has_subject = (codes >= 0)[:, None]
            transformed = log_transform(excluded_values, self.log_origins[columns])
            sums[:, columns] -= (transformed - self.grand_mean[columns]) * has_subject
            counts[:, columns] -= has_subject
        sums *= counts > 0
        return self.grand_mean + sums / (counts + self.prior_counts), 1 / (1 + counts)


class SubjectFeatures(NamedTuple):
    """The subject's information on one variable, for some rows."""

    subject_means: Array
    """Rows x columns."""
    neighbour_values: Array
    """Rows x columns, interpolated between neighbouring times, or else the subject's mean."""
    variance_predictor: Array
    """The time to the variable's neighbouring observations, or else 1 / (1 + their number)."""
    predictors: list[Array]

    @classmethod
    def from_subject_means(
        cls,
        model: SubjectMeans,
        posterior: IncrementalPosterior,
        target: Target,
        row_indices: Array,
    ) -> Self:
        columns = target.columns
        values = posterior.values[row_indices]
        observed_mask = posterior.observed_mask[row_indices]
        excluded_values = values[:, columns] if observed_mask[:, columns].all() else None
        subject_means, relative_variances = model.compute_shrunken_means(
            posterior.rows.subject_codes[row_indices], columns, excluded_values
        )
        neighbour_features = posterior.rows.neighbour_features[row_indices]
        interpolated, trend_terms, time_gaps = neighbour_features.transpose(1, 0, 2)
        neighbour_values = np.where(np.isnan(interpolated), subject_means, interpolated)

        transformed = log_transform(values, model.log_origins)
        transformed = np.where(observed_mask, transformed, neighbour_values)
        neighbour_deviations = transformed - neighbour_values
        neighbour_deviations[:, columns] = 0
        mean_deviations = (transformed - subject_means) * observed_mask
        mean_deviations[:, columns] = 0
        target_gaps = np.nan_to_num(time_gaps[:, target.first_column], nan=NO_NEIGHBOUR)
        predictors = [
            neighbour_deviations,
            mean_deviations,
            neighbour_values[:, columns],
            subject_means[:, columns] - neighbour_values[:, columns],
            np.nan_to_num(trend_terms[:, columns]),
            target_gaps[:, None],
        ]
        variance_predictor = np.where(
            target_gaps < 0, relative_variances[:, target.first_column], target_gaps
        )
        return cls(subject_means, neighbour_values, variance_predictor, predictors)

    def select_initial_imputations(
        self, factor_means: Array, sources: Array, log_origins: Array
    ) -> Array:
        """Return rows x columns of each column's predictions from its source."""
        transformed = np.where(
            sources == SOURCE_SUBJECT_MEAN, self.subject_means, self.neighbour_values
        )
        subject_predictions = invert_log_transform(transformed, log_origins)
        return np.where(sources == SOURCE_ROW, factor_means, subject_predictions)


def select_imputation_sources(
    model: SubjectMeans, posterior: IncrementalPosterior, targets: list[Target]
) -> Array:
    """Return the source of each column that has the smallest leave-one-out squared error."""
    sources = np.full(len(model.log_origins), SOURCE_ROW)
    for target in targets:
        row_indices = np.flatnonzero(posterior.observed_mask[:, target.first_column])
        if not len(row_indices):
            continue
        row_indices = np.random.default_rng(0).permutation(row_indices)[:MAX_VALIDATION_ROWS]
        link = posterior.predict_leave_one_out(target, row_indices).link
        features = SubjectFeatures.from_subject_means(model, posterior, target, row_indices)
        # Errors are on the original scale, where a negative prediction has a finite error.
        predictions = {
            SOURCE_ROW: posterior.model.likelihood.mean(DenseLayout(*link.shape), link.T).T,
            SOURCE_SUBJECT_MEAN: invert_log_transform(features.subject_means, model.log_origins),
            SOURCE_NEIGHBOURS: invert_log_transform(features.neighbour_values, model.log_origins),
        }
        values = posterior.values[row_indices]
        errors = [
            ((predictions[source] - values)[:, target.columns] ** 2).sum()
            for source in range(len(predictions))
        ]
        sources[target.columns] = np.argmin(errors)
    return sources
