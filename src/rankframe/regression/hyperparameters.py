"""The statistical constants of the regression estimators, in one record."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StoppingRule:
    """When cross-validation ends a path early."""

    n_iter_no_change: int
    """The number of settings without improvement."""
    min_relative_increase: float
    """How far the validation error must then exceed its minimum."""


@dataclass(frozen=True)
class RegressionHyperparameters:
    """Values were chosen empirically, except where a derivation or a reference is given."""

    # Response scaling

    max_response_std_ratio: float = 10
    """Responses whose standard deviations differ by more than this ratio are standardised, or the
    largest would dominate the loss."""
    max_noise_std_ratio: float = 3
    """They are not standardised if their noise levels are within this ratio, because it is then
    the signal that differs and not the unit."""

    # Noise level and theoretical penalties

    min_residual_dof: int = 100
    """From these degrees of freedom, the residuals alone estimate the noise level. Its relative
    standard error, 1 / sqrt(2 dof), is then 7%."""
    min_sparse_residual_dof: int = 25
    """With fewer, the sparse estimators take the noise level from cross-validation."""
    min_residual_dof_fraction: float = 0.25
    """A low-rank fit must leave this fraction of the degrees of freedom to estimate the noise."""
    min_singular_value_count: int = 4
    """Fewer singular values do not identify the noise level."""
    max_duplication_ratio: float = 5
    """A perfect fit with fewer rows than this multiple of the rank of a rank-deficient X is
    attributed to duplicated rows, and not to noiseless data."""
    noise_confidence_level: float = 0.8
    """The default rank penalty uses this upper confidence limit of the noise variance."""
    familywise_error_rate: float = 0.05
    """The probability that any irrelevant predictor exceeds the theoretical l0 penalty. It is the
    conventional significance level."""
    exhaustive_penalty_constant: float = 1.1
    """K in Theorem 8.7, which requires K > 1."""

    # Cross-validation

    min_error_decrease: float = 10.0
    """The decrease of the validation sum of squares, in noise variances, that a more complex model
    must achieve. Pure noise rarely does."""
    min_relative_improvement: float = 1e-4
    """A smaller relative decrease of the validation error counts towards `n_iter_no_change`."""
    plateau_length_factor: int = 4
    """A path continues this many times longer while the error stays flat, because a plateau may
    precede predictors that help only together."""
    default_stopping: StoppingRule = StoppingRule(3, 0.01)
    """The rule for every path that has none below."""
    penalties_per_decade: int = 10
    """The resolution of the grid of convex penalties."""
    penalty_count: int = 60
    """The length of that grid. Few searches reach its end."""
    group_penalty_fractions: tuple[float, ...] = (1.0, 0.85, 0.6, 0.3, 0.0)
    """The weights of the group penalty against the nuclear norm, when both are tuned."""
    min_mixture_improvement: float = 1e-3
    """The next of those weights is tried only after this relative decrease of the error."""
    mixture_stopping: StoppingRule = StoppingRule(2, 1e-4)
    """Each later weight starts near its best penalty, so its path can end sooner."""
    exhaustive_penalty_exponents: tuple[float, ...] = tuple(step / 2 for step in range(6, -11, -1))
    """The exhaustive search tries the theoretical penalty times 2 to these powers."""

    # Reduced-rank ridge

    max_ridge_ratio: float = 10
    """The largest ridge over the largest eigenvalue of X'X. It shrinks every direction tenfold."""
    min_ridge_ratio: float = 1e-3
    """The smallest ridge over the smallest eigenvalue of X'X. It shrinks by at most 0.1%."""
    ridges_per_decade: int = 3
    """The resolution of the grid of ridges."""
    max_ridge_count: int = 60
    """The maximum length of that grid."""
    min_ridge_error_increase: float = 0.01
    """The ridge search ends after two increases of the error, the first by this fraction."""
    min_ridge_dof_fraction: float = 0.01
    """A ridge is tried only if the fit uses this fraction of the degrees of freedom, which is
    about the largest relative gain that shrinkage can achieve."""

    # Hard and soft thresholding

    initial_rank: int = 3
    """The rank assumed in the l0 penalty before the first fit."""
    max_noise_iterations: int = 8
    """The limit on alternations between the pilot fit and its noise level."""
    noise_level_tol: float = 0.01
    """The relative change of the noise level at which they stop."""
    max_refit_dof_fraction: float = 0.5
    """For wide X, a refit has at most this many predictors per degree of freedom."""
    l0_decrease_ratio: float = 0.75
    """The ratio of successive l0 penalties below the theoretical one."""
    l0_decrease_count: int = 12
    """The number of those penalties, including the theoretical one."""
    l0_increase_ratio: float = 1.5
    """The ratio of successive l0 penalties above the theoretical one."""
    l0_increase_count: int = 24
    """The number of those penalties."""
    l0_decrease_stopping: StoppingRule = StoppingRule(1, 5e-4)
    """A small l0 penalty admits many predictors at once, so one worse setting ends the path."""
    l0_increase_stopping: StoppingRule = StoppingRule(2, 5e-4)
    """The rule for the increasing l0 penalties."""
    group_lasso_stopping: StoppingRule = StoppingRule(2, 0.01)
    """The rule for the pilot group lasso and for soft thresholding."""
    rank_n_iter_no_change: int = 2
    """`rank="cv"` stops after this many ranks without improvement."""

    # Stacking

    prior_ensemble_weights: tuple[float, ...] = (0.0, 0.7, 0.3)
    """The prior mean of the weights of hard thresholding, the group lasso and the reduced-rank
    ridge. Cross-validation alone estimates them noisily, and on real problems the group lasso is
    most often the best of the three."""
    prior_ensemble_weight_std: float = 0.08
    """The prior standard deviation of each weight."""
    stacked_ridge_stopping: StoppingRule = StoppingRule(2, 1e-3)
    """The rule for the ridge and the rank of the stacked reduced-rank ridge."""
    stacked_rank_count: int = 10
    """The number of ranks in its geometric grid."""
    reduced_rank_ridge_ratio: float = 0.5
    """Its ridge at a reduced rank, over the best at full rank: about one step of the grid."""
    ridge_imputation_iterations: int = 5
    """Its iterations of imputing and refitting, if responses are missing."""

    # Stability selection

    subsample_pair_count: int = 25
    """The number of complementary pairs of half-samples."""
    stability_threshold: float = 0.8
    """The selection frequency from which a predictor is shortlisted."""
    min_candidate_count: int = 50
    """Random predictors pad the candidates to this number. Among fewer, even irrelevant predictors
    would be selected often."""
    max_signal_count: int = 40
    """Each half-sample ranks at most this many predictors beyond the number that the error bound
    allows without any signal."""
    time_block_count: int = 20
    """Rows in time order are subsampled in this many contiguous blocks."""

    @property
    def error_bound_factor(self) -> float:
        """C in Shah and Samworth's (2013) bound C q^2 / p, for a threshold above 3/4."""
        pair_count = self.subsample_pair_count
        return 4 * (1 - self.stability_threshold + 1 / (2 * pair_count)) / (1 + 1 / pair_count)


HYPERPARAMETERS = RegressionHyperparameters()
