"""Vectorised exp and log, and fused kernels for a family's loss and derivatives.

Each `compute_*_terms` kernel takes flat arrays, overwrites `x` with the weighted loss, and makes
one pass over the cells where NumPy would make several.
"""

import math
from collections.abc import Callable

import numpy as np

from rankframe._linalg.arrays import Array, as_read_only
from rankframe._utils.compilation import compile_inline, compile_kernel

# Link values are clipped at this, far above any real fit. Otherwise, a cell of weight 0 could give
# 0 * infinity.
MAX_LINK = 60.0
# Its exponential is still a normal float64.
MIN_EXP_ARGUMENT = -700.0

_LOG_2 = math.log(2)
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023
# The bit pattern of float64 sqrt(1/2).
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
# Taylor coefficients of exp(r), and of 2 atanh(t) / t in powers of t^2, highest degree first.
_EXP_COEFFICIENTS = tuple(1 / math.factorial(degree) for degree in range(12, -1, -1))
_LOG_COEFFICIENTS = tuple(2 / degree for degree in range(19, 0, -2))


@compile_inline
def _exp(value: float) -> float:
    """Range reduction to exp(k log 2 + r) = 2^k exp(r), then a Taylor series, to 15 digits.

    Without AVX-512, NumPy's `exp` and `log` are not vectorised; its `exp` takes four times as long.
    """
    clipped = max(min(value, MAX_LINK), MIN_EXP_ARGUMENT)
    exponent = np.floor(clipped / _LOG_2 + 0.5)
    remainder = clipped - exponent * _LOG_2
    polynomial = 0.0
    for coefficient in _EXP_COEFFICIENTS:
        polynomial = polynomial * remainder + coefficient
    # AVX2 has vector conversions between float64 and int32, but not int64.
    biased_exponent = np.int64(np.int32(exponent)) + _EXPONENT_BIAS
    return polynomial * np.int64(biased_exponent << _MANTISSA_BITS).view(np.float64)


@compile_inline
def _log(value: float) -> float:
    """Range reduction to 2^k m, then log(m) = 2 atanh(t) at t = (m - 1) / (m + 1).

    `value` must be positive and finite.
    """
    bits = np.float64(value).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = np.int64(bits - (exponent << _MANTISSA_BITS)).view(np.float64)
    t = (mantissa - 1) / (mantissa + 1)
    polynomial = 0.0
    for coefficient in _LOG_COEFFICIENTS:
        polynomial = polynomial * (t * t) + coefficient
    return np.int32(exponent) * _LOG_2 + polynomial * t


@compile_kernel
def _apply_exp(values: Array, out: Array) -> None:
    for cell in range(len(values)):
        out[cell] = _exp(values[cell])


@compile_kernel
def _apply_log(values: Array, out: Array) -> None:
    for cell in range(len(values)):
        out[cell] = _log(values[cell])


def compute_exp(values: Array) -> Array:
    """Return the exponential of `values` clipped to [MIN_EXP_ARGUMENT, MAX_LINK]."""
    result = np.empty(values.shape)
    _apply_exp(values.ravel(), result.ravel())
    return result


def compute_log(values: Array) -> Array:
    """Return the logarithm of positive, finite `values`."""
    result = np.empty(values.shape)
    _apply_log(values.ravel(), result.ravel())
    return result


@compile_kernel
def compute_gaussian_terms(y: Array, weights: Array, x: Array, gradient: Array) -> None:
    """The loss is weights * (x - y)^2 / 2. Its curvature is `weights`."""
    for cell in range(len(x)):
        residual = x[cell] - y[cell]
        weighted_residual = weights[cell] * residual
        gradient[cell] = weighted_residual
        x[cell] = weighted_residual * residual / 2


@compile_kernel
def compute_poisson_terms(
    y: Array, weights: Array, x: Array, gradient: Array, curvature: Array
) -> None:
    """The loss is weights * (exp(x) - y * x)."""
    for cell in range(len(x)):
        link = min(x[cell], MAX_LINK)
        weighted_count = weights[cell] * y[cell]
        weighted_mean = weights[cell] * _exp(link)
        curvature[cell] = weighted_mean
        x[cell] = weighted_mean - weighted_count * link
        gradient[cell] = weighted_mean - weighted_count


@compile_kernel
def compute_logistic_terms(
    successes: Array, trials: Array, x: Array, gradient: Array, curvature: Array
) -> None:
    """The loss is trials * log(1 + exp(x)) - successes * x."""
    for cell in range(len(x)):
        link = min(x[cell], MAX_LINK)
        odds = _exp(link)
        failure_probability = 1 / (1 + odds)
        expected_successes = trials[cell] * odds * failure_probability
        x[cell] = trials[cell] * _log(1 + odds) - successes[cell] * link
        gradient[cell] = expected_successes - successes[cell]
        curvature[cell] = expected_successes * failure_probability


def run_terms_kernel(
    kernel: Callable[..., None], x: Array, *inputs: Array | float, derivative_count: int
) -> list[Array]:
    """Run a `compute_*_terms` kernel on `inputs`, which are broadcast to the shape of `x`.

    Returns:
        The loss, which reuses the memory of `x` if that is contiguous, and then the derivatives.
    """
    flat_inputs = []
    for values in inputs:
        if np.shape(values) != x.shape:
            values = np.broadcast_to(values, x.shape)
        flat_inputs.append(as_read_only(values).ravel())
    derivatives = [np.empty(x.shape) for _ in range(derivative_count)]
    outputs = [np.ascontiguousarray(x), *derivatives]
    kernel(*flat_inputs, *(output.ravel() for output in outputs))
    return outputs
