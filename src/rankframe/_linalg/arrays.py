"""The array type, small elementwise helpers, and counter-based random numbers."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[Any]

# These keep `log_transform` and its inverse finite.
MIN_LOG_ARGUMENT = 1e-12
MAX_EXP_ARGUMENT = 300


def hash_integers(keys: Array) -> Array:
    """Scramble integers into uint64 values with the finaliser of SplitMix64."""
    state = keys.astype(np.uint64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(multiplier)
    state ^= state >> np.uint64(31)
    return state


def hash_to_uniform(keys: Array, seed: int) -> Array:
    """Return a number in [0, 1) for each integer key: the same on any block, thread or machine."""
    increment = np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    hashes = hash_integers(keys.astype(np.uint64) + increment)
    # The significand of a float64 holds the top 53 bits.
    return (hashes >> np.uint64(11)) / 2.0**53


def divide_or_default(numerator: Any, denominator: Any, default: Any = 0.0) -> Array:
    """Return the quotient where `denominator` is positive, and `default` elsewhere."""
    is_positive = np.greater(denominator, 0)
    if is_positive.all() and np.isscalar(default):
        return np.asarray(np.divide(numerator, denominator))
    return np.where(is_positive, numerator / np.where(is_positive, denominator, 1.0), default)


def log_transform(values: Array, origins: Array | float) -> Array:
    """Return log(values - origins), or `values` unchanged where the origin is NaN."""
    logs = np.log(np.maximum(values - origins, MIN_LOG_ARGUMENT))
    return np.where(np.isnan(origins), values, logs)


def invert_log_transform(values: Array, origins: Array | float) -> Array:
    """Return origins + exp(values), or `values` unchanged where the origin is NaN."""
    restored = origins + np.exp(np.minimum(values, MAX_EXP_ARGUMENT))
    return np.where(np.isnan(origins), values, restored)


def as_read_only(values: ArrayLike) -> Array:
    """Return a read-only, C-contiguous float array, so that a kernel compiles for one signature."""
    view = np.ascontiguousarray(values, float).view()
    view.flags.writeable = False
    return view
