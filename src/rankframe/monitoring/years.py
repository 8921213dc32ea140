"""Masks, indicator matrices and contrasts over a sequence of years."""

import numpy as np

from rankframe._linalg.arrays import Array


def build_indicator_matrix(labels: Array) -> Array:
    """One-hot encode years or months, as floats of shape `(n_labels, n_levels)`. Levels ascend."""
    return np.equal.outer(labels, np.unique(labels)).astype(float)


def mask_first_to_last(mask: Array) -> Array:
    """Return a mask that is true from the first true entry of `mask` to its last."""
    return np.maximum.accumulate(mask) & np.maximum.accumulate(mask[::-1])[::-1]


def build_base_contrast(weighted_values: Array) -> Array:
    """Return the Jacobian of the log index with respect to the log values, `(n_years, n_years)`.

    Args:
        weighted_values: Each year's value times its base weight, up to a common factor. The index
            is a value divided by their sum.
    """
    return np.eye(len(weighted_values)) - weighted_values / weighted_values.sum()
