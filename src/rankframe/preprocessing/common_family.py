"""Detection of homogeneous tables, whose columns all measure one quantity and have one family."""

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe.preprocessing.hyperparameters import HYPERPARAMETERS
from rankframe.preprocessing.profile import TableProfile


def infer_common_family(profile: TableProfile, is_cells: bool, has_years: bool) -> str | None:
    """Return the name of the family of all columns, or None to infer each column's separately.

    `Cells` and tables whose columns are years are homogeneous, so they always get a family.
    """
    pooled = profile.pool_columns()
    minimum = pooled["min"].item()
    maximum = pooled["max"].item()
    is_homogeneous = is_cells or has_years
    if pooled.is_binary[0] and (minimum, maximum) == (0, 1):
        return "bernoulli"
    if not _has_count_support(pooled):
        if not is_homogeneous:
            return None
        is_skewed = pooled.skewness[0] > HYPERPARAMETERS.min_tweedie_skewness
        return "tweedie" if minimum >= 0 and is_skewed else "gaussian"
    if minimum >= 0 and _is_concentrated_or_symmetric(pooled):
        return "gaussian" if is_homogeneous else None
    if has_years:
        return "poisson"
    if _has_ceiling(pooled):
        return "gaussian" if is_cells else None
    if is_cells:
        is_overdispersed = pooled.variance[0] > pooled.mean[0]
        return "poisson" if minimum <= 0 or is_overdispersed else "gaussian"
    if minimum <= HYPERPARAMETERS.max_smallest_unlabelled_count and _has_count_columns(profile):
        return "poisson"
    return None


def _has_count_support(pooled: TableProfile) -> bool:
    """Whether the values are non-negative integers, apart from a few invalid ones.

    An isolated -1, 2.5 or infinity must be reported as an invalid count, and must not silently
    make the table Gaussian.
    """
    n_cells = pooled["count"].item()
    minimum = pooled["min"].item()
    maximum = pooled["max"].item()
    n_negative = pooled["n_negative"].item()

    max_typos = HYPERPARAMETERS.max_typo_fraction * n_cells
    if n_cells >= HYPERPARAMETERS.min_cells_per_typo:
        max_typos = max(max_typos, 1)
    are_integers = pooled["n_fractional"].item() <= max_typos
    is_negative_sentinel = (
        n_negative == pooled["n_at_min"].item()
        and maximum >= HYPERPARAMETERS.min_max_count_with_sentinel
        and (minimum == -1 or minimum <= HYPERPARAMETERS.max_negative_sentinel)
    )
    is_in_range = minimum < HYPERPARAMETERS.max_smallest_count and (
        maximum <= HYPERPARAMETERS.max_count or maximum == np.inf
    )
    return are_integers and (n_negative == 0 or is_negative_sentinel) and is_in_range


def _is_concentrated_or_symmetric(pooled: TableProfile) -> bool:
    """Counts differ between sites by factors, and are right-skewed. Ages and scores are not."""
    variance = pooled.variance[0]
    is_concentrated = variance < (HYPERPARAMETERS.min_count_variation * pooled.mean[0]) ** 2
    is_symmetric = (
        pooled["count"][0] >= HYPERPARAMETERS.min_cells_for_skewness
        and pooled.skewness[0] < HYPERPARAMETERS.min_count_skewness
    )
    return bool(variance != 0 and (is_concentrated or is_symmetric))


def _has_ceiling(pooled: TableProfile) -> bool:
    """Ratings and marks have a point mass at the top of their scale, where counts have a tail."""
    tail_start = pooled.mean[0] + HYPERPARAMETERS.max_rating_z_score * np.sqrt(pooled.variance[0])
    has_ties = pooled["n_at_max"][0] >= HYPERPARAMETERS.min_ties_at_rating_max
    return bool(has_ties and pooled["max"][0] < tail_start)


def _has_count_columns(profile: TableProfile) -> bool:
    """Whether integer columns resemble counts of one quantity, rather than survey responses."""
    is_varying = (profile["count"] > 0) & (profile["max"] > profile["min"])
    n_columns = np.count_nonzero(is_varying)
    if n_columns == 0:
        return False
    # A few named columns are as likely to be different variables, such as age and children.
    if n_columns < HYPERPARAMETERS.min_named_count_columns and all(
        isinstance(name, str) for name in profile.columns
    ):
        return False
    minima = profile["min"][is_varying]
    maxima = profile["max"][is_varying]
    means = np.maximum(profile.mean[is_varying], 0)

    # In a table of sites by species, the means of common and rare species differ a hundredfold.
    fractions_at_min = profile["n_at_min"][is_varying] / profile["count"][is_varying]
    is_abundance_table = (
        np.median(fractions_at_min) > HYPERPARAMETERS.min_zero_fraction
        and np.median(minima) == 0
        and n_columns >= HYPERPARAMETERS.min_abundance_columns
    )
    high_minimum = np.quantile(minima, 1 - HYPERPARAMETERS.outlier_quantile, method="higher")
    low_maximum = np.quantile(maxima, HYPERPARAMETERS.outlier_quantile, method="lower")
    do_ranges_overlap = high_minimum <= low_maximum
    # Ratings vary less than counts with the same mean.
    dispersion_indices = profile.variance[is_varying] / np.maximum(means, 1e-9)
    return bool(
        (is_abundance_table or _has_similar_column_means(profile, is_varying, means))
        and do_ranges_overlap
        and np.median(dispersion_indices) > HYPERPARAMETERS.min_dispersion_index
        and np.median(profile.skewness[is_varying]) > HYPERPARAMETERS.min_count_skewness
    )


def _has_similar_column_means(profile: TableProfile, is_varying: Array, means: Array) -> bool:
    """Compare the `means` of the varying columns, few of which may be binary.

    A unique maximum is excluded from its column's mean, so that one very large site that is
    observed in only some columns does not make them dissimilar.
    """
    max_weights = (profile["n_at_max"] == 1)[is_varying] / profile["count"][is_varying]
    trimmed_means = (means - max_weights * profile["max"][is_varying]) / (1 - max_weights)
    quantiles = [HYPERPARAMETERS.outlier_quantile, 1 - HYPERPARAMETERS.outlier_quantile]
    low_mean, high_mean = np.quantile(np.maximum(trimmed_means, 0) + 1, quantiles, method="nearest")
    return bool(
        high_mean < HYPERPARAMETERS.max_column_mean_ratio * low_mean
        and profile.is_binary[is_varying].mean() <= HYPERPARAMETERS.max_binary_column_fraction
    )
