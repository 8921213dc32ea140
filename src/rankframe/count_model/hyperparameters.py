"""The hyperparameters of the count model."""

from dataclasses import dataclass
from typing import NamedTuple


class ObservationSetting(NamedTuple):
    """The distribution of a latent class's counts, given their means."""

    size: float
    """The negative binomial size."""
    occupancy: float = 1.0
    """The stationary probability that the site is occupied."""
    occupancy_time_scale: float = 1.0
    """The autocorrelation time of the occupancy, in years."""


class ProcessSetting(NamedTuple):
    """The long-term Ornstein-Uhlenbeck process of a latent class."""

    std: float
    time_scale: float
    """The autocorrelation time, in years."""


@dataclass(frozen=True)
class CountModelHyperparameters:
    """Variances and step lengths are on the scale of log counts."""

    # Latent classes. Their total number must equal the SIMD width: see `latent_classes`.
    resident_observations: tuple[ObservationSetting, ...] = (
        ObservationSetting(0.15),
        ObservationSetting(0.5),
        ObservationSetting(1.3),
        ObservationSetting(3.5),
        ObservationSetting(12),
        ObservationSetting(100),
    )
    """For sites that are always occupied. Chosen empirically."""
    resident_processes: tuple[ProcessSetting, ...] = (
        ProcessSetting(0.06, 10),
        ProcessSetting(0.3, 10),
        ProcessSetting(0.65, 15),
        ProcessSetting(1.4, 20),
    )
    """Each forms a class with each of `resident_observations`. Chosen empirically."""
    intermittent_observations: tuple[ObservationSetting, ...] = (
        ObservationSetting(0.4, 0.4, 0.3),
        ObservationSetting(2, 0.75, 0.3),
        ObservationSetting(1, 0.4, 5),
        ObservationSetting(5, 0.65, 6),
    )
    """For sites that are sometimes unoccupied. Chosen empirically."""
    intermittent_processes: tuple[ProcessSetting, ...] = (
        ProcessSetting(0.3, 10),
        ProcessSetting(0.9, 15),
    )
    """Each forms a class with each of `intermittent_observations`. Chosen empirically."""
    underdispersion_size_threshold: float = 10.0
    """In classes of a larger size, counts may have less than Poisson variance, as counts of
    territories do. Chosen empirically."""

    # The squared-exponential kernel between classes, on three coordinates.
    kernel_noise_floor: float = 0.02
    """Added to a class's squared coefficient of variation before taking its log, which is the first
    coordinate. Chosen empirically."""
    kernel_noise_length_scale: float = 1.8
    """The length scale of that coordinate. Chosen empirically."""
    kernel_process_floor: float = 0.1
    """Added to the process's standard deviation before taking its log, which is the second
    coordinate. Chosen empirically."""
    kernel_occupancy_length_scale: float = 2.0
    """The length scale of log(1 + occupancy time scale), the third. Chosen empirically."""
    kernel_occupancy_offset: float = 1 / 3
    """The further distance of intermittent classes from resident ones. Chosen empirically."""
    kernel_nugget: float = 0.02
    """The independent variance of each class. Chosen empirically."""
    logit_prior_variance: float = 4.0
    """The prior variance of a class's log probability. Chosen empirically."""

    # Priors of the global effects.
    unpenalized_variance: float = 1e3
    """A prior variance that is large enough to cause no shrinkage."""
    month_variance: float = 4.0
    """The prior variance of a month's effect. It lets a season span orders of magnitude."""
    year_variance: float = 0.01
    """The prior value of the variance of a random walk's step and of a year effect. Like the next
    two, it has the weight of one degree of freedom. Chosen empirically."""
    trend_variance: float = 0.05
    """The prior value of a trend's variance, per standard deviation of time. Chosen empirically."""
    effect_variance: float = 0.25
    """The prior value of every other variance component. Chosen empirically."""
    max_trend_covariates: int = 12
    """With more site covariates, `trends` gives them no trends and leaves those to the interaction.
    Chosen empirically."""

    # Priors of a site's latent value.
    intercept_tail_slopes: tuple[float, float] = (1 / 3, 2.0)
    """The absolute slopes of the random intercept's log-F log density in its left and right tails.
    Many sites are nearly empty, and the largest sites follow a power law. Chosen empirically."""
    prior_concentration_bounds: tuple[float, float] = (0.5, 3.0)
    """The range of the fitted factor that multiplies both slopes. Chosen empirically."""
    diffuse_variance: float = 100.0
    """The Gaussian variance of the intercept's state. It only has to be wide, because the log-F
    prior multiplies it."""
    trend_variance_fraction: float = 0.05
    """The variance of a site's trend per standard deviation of time, as a fraction of its process
    variance. Chosen empirically."""
    season_variance: float = 0.3
    """With months, the largest variance of a site's seasonal harmonics. Chosen empirically."""
    short_term_variance: float = 0.1
    """With months, the largest variance of a second, short-term process. Chosen empirically."""
    short_term_time_scale: float = 0.4
    """Its autocorrelation time in years, which is some months. Chosen empirically."""
    outlier_probability: float = 1e-6
    """The probability that a count is an outlier, which carries no information on its site. It is
    so small that only a count far beyond every class is taken for one."""
    max_outlier_count: float = 1e6
    """Outliers are log-uniform between 1 and this count. Chosen empirically."""
    tempering_exponent: float = 0.5
    """The power of a site's likelihood in its class probabilities. No class is exactly true, and
    under the full likelihood a long series would rule out the classes that allow for its rare
    extreme counts. Chosen empirically."""

    # The low-rank interaction.
    max_rank: int = 6
    """The largest rank of estimated loadings. Chosen empirically."""
    loading_penalty: float = 20.0
    """The ridge penalty of the loadings. Chosen empirically."""
    loading_time_scale: float = 6.0
    """The time scale of that penalty's kernel, in years. Chosen empirically."""
    loading_step_size: float = 1.2
    """The largest length of the loadings' scoring step. Chosen empirically."""
    noise_edge_margin: float = 0.8
    """The factor of the margin by which noise alone raises the largest eigenvalue of the scores'
    covariance. Chosen empirically."""
    min_component_eigenvalue: float = 1e-3
    """Components with a smaller whitened eigenvalue are dropped. Chosen empirically."""
    max_convex_components: int = 12
    """Without times, the loadings are this many of the convex fit's strongest components. Chosen
    empirically."""
    convex_variance_inflation: float = 2.0
    """The factor on their variance that offsets the penalty's shrinkage. Chosen empirically."""

    # The posterior predictive distribution and the intervals.
    linearization_threshold: float = 1.5
    """Where a log mean exceeds its posterior median by this much, exp continues as its tangent.
    Otherwise the mean would be dominated by counts far larger than any site ever has. Chosen
    empirically."""
    correlation_shrinkage: float = 0.998
    """The factor on the correlations of a site's missing observations. In single precision, their
    matrix is slightly short of positive definite without it."""
    dispersion_prior_information: float = 4.0
    """The prior information that the dispersion is 1, as for Poisson counts. Chosen empirically."""
    min_dispersion: float = 0.1
    """The lower limit of the dispersion. Chosen empirically."""
    min_intercept_variance: float = 0.01
    """The lower limit of the variance between the sites' intercepts. Chosen empirically."""
    min_information_fraction: float = 0.25
    """In an effect's sandwich variance, the marginal information is at least this fraction of the
    conditional information. Chosen empirically."""
    finite_difference_step: float = 0.05
    """The step of the central difference for the marginal information. Chosen empirically."""
    finite_difference_iterations: int = 4
    """The variational iterations on each side of that difference. Chosen empirically."""

    # Optimisation of the sites' posteriors.
    posterior_step_size: float = 0.8
    """The length of the natural gradient step. Chosen empirically."""
    posterior_iterations: int = 7
    """The iterations in which a posterior converges from its initial value. Chosen empirically."""
    initial_posterior_iterations: int = 3
    """The first iterations of a cached posterior, which takes one more in each later training
    iteration. Chosen empirically."""
    max_initial_precision: float = 3.0
    """The largest initial precision of a count's Gaussian factor. Chosen empirically."""
    initial_intercept_precision: float = 0.1
    """The initial precision of the intercept prior's Gaussian factor. Chosen empirically."""

    # Optimisation of the global parameters.
    min_iterations: int = 5
    """The fewest training iterations. Chosen empirically."""
    max_iterations: int = 25
    """The limit of the training iterations. Chosen empirically."""
    relative_tolerance: float = 0.2
    """Training has converged when no column effect changes by more than this fraction of its
    standard error plus `absolute_tolerance`. Chosen empirically."""
    absolute_tolerance: float = 0.01
    """About 1% of a mean count. Chosen empirically."""
    initial_pseudo_visits: float = 5.0
    """For its initial effect, each column has this many further visits at the mean of all columns.
    Chosen empirically."""
    max_effect_step: float = 1.5
    """The largest change of a global effect in one iteration. Chosen empirically."""
    max_logit_step: float = 2.0
    """The largest change of a class's logit in one iteration. Chosen empirically."""
    logit_damping_divisor: float = 10.0
    """The logits' Newton step is damped by their complete-data information divided by this number.
    Chosen empirically."""
    max_concentration_ratio: float = 2.0
    """The largest factor between the prior concentration and its target. Chosen empirically."""
    concentration_damping: float = 0.7
    """The power of that factor that one iteration applies. Chosen empirically."""


HYPERPARAMETERS = CountModelHyperparameters()
