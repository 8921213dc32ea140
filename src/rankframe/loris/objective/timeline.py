"""The times of a table's columns, and the prior covariances that they imply."""

from dataclasses import dataclass

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe.loris.objective.penalties import Kernel

MONTHS_PER_YEAR = 12


@dataclass(frozen=True)
class TimelineHyperparameters:
    month_correlation_floor: float = 0.3
    """The part of the correlation between two months that does not decay with their distance.
    Chosen empirically."""
    month_length_scale: float = 3
    """The distance in months over which the remainder decays by a factor e. Chosen empirically."""
    diffuse_variance: float = 1e5
    """The prior variance of the intercept, trend and month effects of smooth column effects,
    relative to that of a yearly step. It is large enough to leave them effectively unpenalised."""


HYPERPARAMETERS = TimelineHyperparameters()


@dataclass(frozen=True)
class Timeline:
    """Each column's year and, for monthly counts, its month.

    All matrices have shape `(n_columns, n_columns)`.
    """

    years: Array
    months: Array | None = None

    @property
    def random_walk_covariance(self) -> Array:
        """The covariance of a random walk that starts at 0 and has yearly steps of variance 1."""
        elapsed_years = self.years - self.years.min()
        return np.minimum.outer(elapsed_years, elapsed_years)

    @property
    def year_effect_covariance(self) -> Array:
        """The covariance of independent year effects of variance 1, common to a year's months."""
        return np.equal.outer(self.years, self.years).astype(float)

    @property
    def month_effect_covariance(self) -> Array:
        """The covariance of independent month effects of variance 1, common to all years."""
        assert self.months is not None
        return np.equal.outer(self.months, self.months).astype(float)

    @staticmethod
    def compute_autocorrelation(years_apart: Array, time_scale: float) -> Array:
        """Return the correlation of two different columns, which decays exponentially with time.

        A fraction 1 / (time_scale + 1) of each column's variance is independent noise (a nugget).
        """
        return time_scale / (time_scale + 1) * np.exp(-years_apart / time_scale)

    def build_correlation_matrix(self, time_scale: float) -> Array:
        """Build the product of the autocorrelation over years and a cyclic one over months."""
        years_apart = np.abs(np.subtract.outer(self.years, self.years))
        correlations = self.compute_autocorrelation(years_apart, time_scale)
        if self.months is not None:
            months_apart = np.abs(np.subtract.outer(self.months, self.months))
            cyclic_distances = np.minimum(months_apart, MONTHS_PER_YEAR - months_apart)
            decay = np.exp(-cyclic_distances / HYPERPARAMETERS.month_length_scale)
            floor = HYPERPARAMETERS.month_correlation_floor
            correlations *= floor + (1 - floor) * decay
        np.fill_diagonal(correlations, 1)
        return correlations

    def build_kernel(self, time_scale: float, *, should_centre: bool) -> Kernel:
        """Build the kernel K of the nuclear norm from the correlation matrix.

        With `should_centre`, K becomes C K C + 11' / n_columns for the centring matrix C, so that a
        row's mean is penalised as it is without a kernel. Otherwise, the constant direction would
        have the smallest penalty, and the interaction would absorb the row means that belong to
        the row effects and covariates.
        """
        matrix = self.build_correlation_matrix(time_scale)
        if should_centre:
            means = matrix.mean(axis=0)
            matrix += means.mean() + 1 / len(matrix) - means - means[:, None]
        return Kernel(matrix)

    def build_precision(self) -> Array:
        """Build the precision matrix Q of smooth column effects."""
        covariance = self.build_covariance(
            step_variance=1.0, noise_variance=1.0, trend_variance=HYPERPARAMETERS.diffuse_variance
        )
        return np.linalg.inv(covariance)

    def build_covariance(
        self, step_variance: float, noise_variance: float, trend_variance: float
    ) -> Array:
        """Build the covariance of a random walk plus noise, around a linear and seasonal trend.

        Args:
            step_variance: The variance of the walk's yearly step.
            noise_variance: That of each year's independent effect and, with months, each column's.
            trend_variance: That of the intercept, of the linear change over the whole period, and
                of each month effect.
        """
        elapsed_years = self.years - self.years.min()
        scaled_years = (elapsed_years - elapsed_years.mean()) / max(elapsed_years.max(), 1)
        covariance = (
            step_variance * self.random_walk_covariance
            + noise_variance * self.year_effect_covariance
        )
        trend_covariance = 1 + np.outer(scaled_years, scaled_years)
        if self.months is not None:
            trend_covariance += self.month_effect_covariance
            covariance += noise_variance * np.eye(len(covariance))
        return covariance + trend_variance * trend_covariance
