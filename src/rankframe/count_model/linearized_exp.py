"""The exponential function, continued by its tangent beyond `LINEARIZATION_THRESHOLD`."""

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.simd import as_vectors, broadcast_scalar, exp, maximum, minimum
from rankframe._utils.compilation import compile_kernel
from rankframe.count_model.hyperparameters import HYPERPARAMETERS

LINEARIZATION_THRESHOLD = HYPERPARAMETERS.linearization_threshold
# The eight-point Gauss-Hermite rule for a standard normal variable.
_NODES, _UNNORMALIZED_WEIGHTS = map(tuple, np.polynomial.hermite_e.hermegauss(8))
_WEIGHTS = tuple(weight / sum(_UNNORMALIZED_WEIGHTS) for weight in _UNNORMALIZED_WEIGHTS)


def compute_linearized_exp(values: Array) -> Array:
    excess = np.maximum(values - LINEARIZATION_THRESHOLD, 0)
    return np.exp(np.minimum(values, LINEARIZATION_THRESHOLD)) * (1 + excess)


@compile_kernel
def compute_linearized_exp_moments(standard_deviations: Array, out: Array) -> None:
    """Compute the first two moments of `compute_linearized_exp` of centred normal variables.

    `standard_deviations` is cells x lanes, and `out` is 2 x cells x lanes.
    """
    deviations = as_vectors(standard_deviations)
    first_moments = as_vectors(out[0])
    second_moments = as_vectors(out[1])
    for cell in range(len(deviations)):
        first_moment = second_moment = broadcast_scalar(0)
        for node in range(len(_NODES)):
            argument = deviations[cell] * _NODES[node]
            value = exp(minimum(argument, LINEARIZATION_THRESHOLD))
            value *= 1 + maximum(argument - LINEARIZATION_THRESHOLD, 0)
            first_moment += _WEIGHTS[node] * value
            second_moment += _WEIGHTS[node] * value * value
        first_moments[cell] = first_moment
        second_moments[cell] = second_moment
