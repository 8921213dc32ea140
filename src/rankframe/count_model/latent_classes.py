"""The latent classes of sites, which differ in noise, process variance and occupancy.

The kernels hold one class in each lane of a single-precision SIMD vector, so the number of classes
must equal `FLOAT32_WIDTH`. The upper-case arrays have one entry per class.
"""

from itertools import product

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.simd import FLOAT32_WIDTH
from rankframe.count_model.hyperparameters import HYPERPARAMETERS, CountModelHyperparameters


def build_class_table(hyperparameters: CountModelHyperparameters) -> Array:
    """Return classes x the fields of `ObservationSetting` and then of `ProcessSetting`."""
    settings = [
        *product(hyperparameters.resident_observations, hyperparameters.resident_processes),
        *product(hyperparameters.intermittent_observations, hyperparameters.intermittent_processes),
    ]
    if len(settings) != FLOAT32_WIDTH:
        raise ValueError(
            f"The number of latent classes must equal the SIMD width, FLOAT32_WIDTH={FLOAT32_WIDTH}"
            f"; got {len(settings)}. Change the observation or process settings of "
            "CountModelHyperparameters."
        )
    return np.array([(*observation, *process) for observation, process in settings])


NEGATIVE_BINOMIAL_SIZE, OCCUPANCY, OCCUPANCY_TIME_SCALE, PROCESS_STD, PROCESS_TIME_SCALE = (
    build_class_table(HYPERPARAMETERS).T
)
N_CLASSES = len(NEGATIVE_BINOMIAL_SIZE)
CAN_BE_UNDERDISPERSED = HYPERPARAMETERS.underdispersion_size_threshold < NEGATIVE_BINOMIAL_SIZE


def _build_class_kernel() -> Array:
    """Return the prior covariance between classes, with which few sites suffice to weight them."""
    # This is 1 plus the squared coefficient of variation of a zero-inflated gamma variable.
    relative_second_moment = (1 + 1 / NEGATIVE_BINOMIAL_SIZE) / OCCUPANCY
    log_noise = np.log(relative_second_moment - (1 - HYPERPARAMETERS.kernel_noise_floor))
    intermittency = (
        np.log1p(OCCUPANCY_TIME_SCALE) / HYPERPARAMETERS.kernel_occupancy_length_scale
        + HYPERPARAMETERS.kernel_occupancy_offset
    )
    coordinates = np.column_stack(
        [
            log_noise / HYPERPARAMETERS.kernel_noise_length_scale,
            np.log(PROCESS_STD + HYPERPARAMETERS.kernel_process_floor),
            np.where(OCCUPANCY < 1, intermittency, 0),
        ]
    )
    squared_distances = ((coordinates[:, None] - coordinates) ** 2).sum(axis=2)
    return np.exp(-squared_distances / 2) + HYPERPARAMETERS.kernel_nugget * np.eye(N_CLASSES)


PRIOR_PRECISION = np.linalg.inv(_build_class_kernel())


def compute_class_probabilities(logits: Array) -> Array:
    """Return the softmax along the last axis."""
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def update_logits(logits: Array, probability_products: Array) -> Array:
    """Take a damped Newton step on the mixture's penalised marginal likelihood.

    Args:
        logits: The log prior probability of each class, up to a constant.
        probability_products: The sum over sites of p p', for the posterior class probabilities p.
    """
    prior = compute_class_probabilities(logits)
    class_sizes = probability_products.sum(axis=0)
    site_count = class_sizes.sum()
    complete_information = site_count * (np.diag(prior) - np.outer(prior, prior))
    observed_information = complete_information - np.diag(class_sizes) + probability_products
    # The likelihood of a mixture need not be concave.
    eigenvalues, eigenvectors = np.linalg.eigh(observed_information)
    information = (eigenvectors * np.abs(eigenvalues)) @ eigenvectors.T
    information += complete_information / HYPERPARAMETERS.logit_damping_divisor
    penalty = PRIOR_PRECISION / HYPERPARAMETERS.logit_prior_variance
    score = class_sizes - site_count * prior - penalty @ logits
    step = np.linalg.solve(information + penalty, score)
    return logits + step / max(np.abs(step).max() / HYPERPARAMETERS.max_logit_step, 1)


def update_intercepts(intercepts: Array, score: Array, information: Array) -> Array:
    """Take a Newton step for the classes' prior intercepts, whose information is diagonal."""
    step = np.linalg.solve(
        np.diag(information) + PRIOR_PRECISION, score - PRIOR_PRECISION @ intercepts
    )
    return intercepts + step
