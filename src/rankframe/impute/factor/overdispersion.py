"""The quasi-likelihood that gives Poisson columns the variance mean + k mean^2."""

from typing import NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array


class ScaledDerivatives(NamedTuple):
    gradient: Array
    curvature: Array
    expected_counts: Array
    """The Poisson means. They are meaningless in columns of other families."""


def compute_variance_inflation(overdispersion: Array, expected_counts: Array) -> Array:
    """Return the variance of a count over its Poisson variance, for the overdispersion k."""
    return 1 + overdispersion * expected_counts


def scale_for_overdispersion(
    gradient: Array, curvature: Array, weights: Array, overdispersion: Array
) -> ScaledDerivatives:
    """Divide a weighted loss's derivatives by the variance inflation, which is 1 where k is 0."""
    expected_counts = curvature / np.maximum(weights, 1e-300)
    scale = 1 / compute_variance_inflation(overdispersion, expected_counts)
    return ScaledDerivatives(gradient * scale, curvature * scale, expected_counts)
