"""Weighted rows of X and Y."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from rankframe.regression.solvers.problem import Estimate

type Matrix = np.ndarray | sparse.csr_array

# A sparse X with fewer entries than this, zeros included, is faster as a dense array.
MIN_SPARSE_SIZE = 2_000_000


@dataclass(frozen=True)
class SampleSize:
    """The size of the original data, which a QR reduction of the rows does not change."""

    n_rows: int
    total_weight: float
    has_integer_weights: bool
    has_unit_weight: bool
    """Whether some weight is 1."""
    absorbed_dof: int = 0
    """The degrees of freedom of the confounders that were regressed out."""

    @property
    def n_observations(self) -> float:
        """The sum of frequency weights, or the number of rows under precision weights.

        Integer weights that include 1 are frequencies. Others, such as survey weights, have an
        arbitrary scale.
        """
        if self.has_integer_weights and self.has_unit_weight:
            return self.total_weight
        return self.n_rows


@dataclass(frozen=True)
class Sample:
    """The intercept column, X and Y, with each row multiplied by the square root of its weight.

    Least squares depends only on the inner products of the columns, so any orthogonal
    transformation of the rows is equivalent. `y` is NaN where a response is missing.
    """

    sqrt_weights: np.ndarray
    x: Matrix
    y: np.ndarray
    size: SampleSize

    @classmethod
    def from_arrays(cls, x: Matrix, y: np.ndarray, weights: np.ndarray | None = None) -> Sample:
        """Apply `weights` to unweighted rows, and drop the rows of weight zero."""
        if not isinstance(x, np.ndarray):
            is_small = x.shape[0] * x.shape[1] < MIN_SPARSE_SIZE
            x = x.toarray() if is_small else sparse.csr_array(x)
        if weights is None:
            size = SampleSize(len(y), len(y), has_integer_weights=True, has_unit_weight=True)
            return cls(np.ones(len(y)), x, y, size)
        rows = np.flatnonzero(weights)
        sqrt_weights = np.sqrt(weights[rows])
        if sparse.issparse(x):
            weighted_x = sparse.diags_array(sqrt_weights) @ x[rows]
        else:
            weighted_x = sqrt_weights[:, None] * x[rows]
        size = SampleSize(
            len(rows),
            float(weights.sum()),
            has_integer_weights=bool((weights % 1 == 0).all()),
            has_unit_weight=bool((weights == 1).any()),
        )
        return cls(sqrt_weights, weighted_x, sqrt_weights[:, None] * y[rows], size)

    def with_weight_type_of(self, full_sample: Sample) -> Sample:
        """Return this subset with frequency or precision weights, as `full_sample` has.

        A subset may lack the weights of 1, or the fractional weights, that decide the type.
        """
        size = replace(
            self.size,
            has_integer_weights=full_sample.size.has_integer_weights,
            has_unit_weight=full_sample.size.has_unit_weight,
        )
        return replace(self, size=size)

    def compute_residuals(self, estimate: Estimate, intercept: np.ndarray) -> np.ndarray:
        n_predictors = self.x.shape[1]
        # Copying the columns of the support is faster only if they are few.
        if len(estimate.support) > n_predictors // 8:
            fitted = self.x @ estimate.expand_coef(np.arange(n_predictors))
        else:
            fitted = self.x[:, estimate.support] @ estimate.coef
        return self.y - np.outer(self.sqrt_weights, intercept) - fitted


def merge_samples(samples: Sequence[Sample]) -> Sample:
    """Merge dense, complete samples into at most 1 + p + T rows, by QR, which loses no accuracy."""
    stacked = np.vstack(
        [np.column_stack([sample.sqrt_weights, sample.x, sample.y]) for sample in samples]
    )
    if len(stacked) > stacked.shape[1]:
        stacked = np.asarray(np.linalg.qr(stacked, mode="r"))
    size = SampleSize(
        sum(sample.size.n_rows for sample in samples),
        sum(sample.size.total_weight for sample in samples),
        has_integer_weights=all(sample.size.has_integer_weights for sample in samples),
        has_unit_weight=any(sample.size.has_unit_weight for sample in samples),
    )
    y_start = 1 + samples[0].x.shape[1]
    return Sample(stacked[:, 0], stacked[:, 1:y_start], stacked[:, y_start:], size)
