"""The hyperparameters of the chained model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ChainedHyperparameters:
    # Which variables have a model.
    min_observed_rows: int = 20
    """A variable with fewer observed values is left to the factor model. Chosen empirically."""
    exact_fit_r_squared: float = 0.999
    """So is one that the factor model already predicts with a larger R^2. Chosen empirically."""
    min_predictable_r_squared: float = 0.2
    """A variable with a larger held-out R^2 is imputed a second time, and its imputations serve as
    predictors. Chosen empirically."""
    fold_count: int = 5
    """The number of folds for the base estimators' out-of-fold predictions. Chosen empirically."""

    # Features.
    skewness_threshold: float = 1.0
    """A numeric column with a larger skewness also enters as its logarithm. Chosen empirically."""
    log_shift_divisor: float = 5.0
    """The shift inside that logarithm is at most (mean - minimum) over this. Chosen empirically."""
    min_point_mass_fraction: float = 0.1
    """A value is a point mass if this fraction of the rows have it. Chosen empirically."""
    min_point_mass_count: int = 3
    """A point mass also needs this many rows. Chosen empirically."""
    min_indicator_z_score: float = 5.0
    """Another variable's missingness indicator is a predictor only if its correlation with the
    target exceeds this many standard errors. Chosen empirically."""
    density_bonus: float = 0.1
    """Predictors are ranked by correlation plus this times their mean absolute deviation over
    their standard deviation, so that numeric ones precede rare indicators. Chosen empirically."""

    # The factor model's leave-one-out predictions.
    relinearization_count: int = 2
    """The Newton steps of a non-Gaussian row after a cell is removed. Chosen empirically."""
    min_noise_fraction: float = 0.01
    """A sampled value is added with a noise variance of at least this fraction of its column's
    signal variance. Chosen empirically."""

    # The ridge regression and the trees.
    ridge_penalties: tuple[float, ...] = (1e-6, 1e-4, 1e-3, 0.01, 0.1, 0.3, 1, 10)
    """The candidate penalties per row, for standardised predictors. Chosen empirically."""
    min_samples_leaf: int = 2
    """With at least two rows in a leaf, a fitted model stores no single row's value."""
    feature_fraction: float = 0.4
    """The fraction of the features that each split considers. Chosen empirically."""
    min_trees: int = 30
    """The size of a full forest on many rows. Chosen empirically."""
    max_trees: int = 60
    """Its size on few rows, where trees are cheap and noisy. Chosen empirically."""
    min_forest_gain: float = 0.015
    """A forest stops at one tree per fold if it clearly explains less than this fraction of the
    other estimators' squared error. Chosen empirically."""
    quantization_fraction: float = 0.2
    """The trees receive the other estimators' predictions rounded to this fraction of the residual
    standard deviation, so that they cannot identify a row's fold from them. Chosen empirically."""

    # Stacking.
    ensemble_weight_prior_std: float = 0.2
    """The prior standard deviation of the ensemble weights, around equal weights. Chosen
    empirically."""
    max_noise_correction: float = 0.9
    """The correction for out-of-bag noise removes at most this fraction of the forest's unique sum
    of squares. Below 1, the Gram matrix stays positive semidefinite."""
    extrapolation_exponent: int = 4
    """The weight of extrapolation is the regression's R^2 over the ensemble's, to this power.
    Chosen empirically."""
    max_calibration_slope_deviation: float = 0.1
    """A few large values determine the slope of the log-scale calibration, so it may differ from 1
    by only this much. Chosen empirically."""
    calibration_iterations: int = 8
    """The Newton steps of that calibration. Chosen empirically."""

    # Predictive mean matching.
    candidate_count: int = 8
    """The number of candidate donors of a missing value. Chosen empirically."""
    min_pool_size: int = 4
    """Each candidate is drawn from a tree node with at least this many rows. Chosen empirically."""
    matching_caliper: float = 0.25
    """Two means match if they differ by less than this fraction of the residual standard
    deviation. Chosen empirically."""
    variance_deviance_tolerance: float = 4.0
    """The residual variance function is the flattest whose deviance is within this of the best.
    That is about the 95% quantile of a chi-squared variable with one degree of freedom."""


HYPERPARAMETERS = ChainedHyperparameters()
