"""Hyperparameters of model selection. A value without a stated source was chosen empirically."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelSelectionHyperparameters:
    # Folds

    fold_count: int = 5
    """Each fold holds out 1 / `fold_count` of the cells. Five is the conventional choice."""
    target_held_out_cells: int = 40_000
    """The search uses only as many folds as it takes to hold out this many cells."""
    warm_start_target_held_out_cells: int = 2_000
    """The same if the convex fit only initialises the factor model, so the penalty matters less."""
    subsample_cells: int = 1_500_000
    """A tall table is tuned on a sample of its blocks with about this many cells."""
    warm_start_subsample_cells: int = 150_000
    """The same if the convex fit only initialises the factor model."""
    min_subsample_rows_per_column: int = 200
    """The subsample keeps at least this many rows for each column."""
    max_subsample_fraction: float = 0.5
    """If the subsample would be at least this fraction of the table, the whole table is used."""
    gap_row_fraction: float = 0.5
    """In a time series, this fraction of the rows holds out consecutive years, not random cells."""

    # Path of the interaction penalty

    max_path_steps: int = 30
    """The maximum number of penalties on the path."""
    min_penalty_ratio: float = 0.5
    """The smallest ratio of a penalty on the path to the previous one."""
    max_penalty_ratio: float = 0.95
    """The largest such ratio."""
    min_step_improvement: float = 3e-4
    """The relative decrease of the held-out deviance that a lower penalty must achieve."""
    component_cost: float = 2e-4
    """The further relative decrease that it must achieve for each component that it adds."""
    wide_component_cost: float = 6e-4
    """The same above `max_narrow_columns`, where a component takes longer to fit."""
    max_narrow_columns: int = 100
    """The number of columns up to which `component_cost` applies."""
    n_iter_no_change: int = 2
    """The path ends after this many steps without improvement, or after one that is significantly
    worse or expensive."""
    max_extra_components: int = 7
    """A step is expensive if its rank exceeds that of the best trial by more than this."""
    max_inexpensive_rank: int = 36
    """A step is also expensive if its rank exceeds this."""
    min_penalty_to_noise_ratio: float = 1e-3
    """The path ends below this multiple of the root mean held-out deviance. So far below the noise,
    a penalty only fits the training cells exactly."""
    min_deviance_ratio: float = 1e-6
    """The path ends once the held-out deviance is this fraction of that without interaction."""

    # Comparison of two trials

    difference_se_scale: float = 0.4
    """The standard error of the relative difference of two trials' deviances, times the square
    root of the number of held-out cells."""
    min_relative_margin: float = 5e-4
    """The lower limit of that standard error."""

    # Time scale

    default_time_scale: float = 10.0
    """The time scale of the kernel during the path, in years."""
    shorter_time_scales: tuple[float, ...] = (0.0, 3.0)
    """The alternatives that are always tried. 0 means no kernel."""
    longer_time_scales: tuple[float, ...] = (30.0, 90.0)
    """The alternatives that are each tried only if the next shorter time scale is the best."""
    reference_lag: float = 5.0
    """Time scales are compared at the same prior variance of the change over this many years."""

    # Line search for a single penalty

    max_line_search_steps: int = 8
    """The maximum number of steps in one direction."""
    l1_step_ratio: float = 2.0
    """The factor by which a step changes an l1 or nuclear norm penalty."""
    ridge_step_ratio: float = 4.0
    """The same for a ridge. It is the square of `l1_step_ratio`, because a ridge is an inverse
    variance and an l1 penalty an inverse scale."""

    # Pilot fit and noise level

    pilot_iterations: int = 3
    """The number of alternations between the effects and the empirical Bayes penalties."""
    column_dispersion_prior_df: float = 2
    """A column's dispersion is shrunk towards the pooled one with this many degrees of freedom."""

    # Quantile universal threshold

    threshold_quantile: float = 0.95
    """The quantile of the null distribution that is the threshold: a test at the 5% level."""
    bootstrap_sample_count: int = 199
    """The size of the parametric bootstrap. The smallest p-value is 1 / (count + 1)."""
    large_table_bootstrap_sample_count: int = 99
    """The same for a table with at least `large_table_cells` observed cells."""
    large_table_cells: int = 200_000
    """The number of cells from which the smaller bootstrap is used."""

    # Row dispersion model

    site_ridge: float = 0.1
    """The ridge on the site effects of the site + year model."""
    year_ridge: float = 0.5
    """The ridge on its year effects, if the columns have no times."""
    smooth_year_ridge: float = 10.0
    """The multiple of the random walk's precision that penalises them otherwise."""
    row_dispersion_power: float = 0.4
    """A site's prior dispersion is proportional to (1 + its mean count) to this power."""
    row_dispersion_prior_df: float = 4
    """That prior has the weight of this many of the site's visits."""
    min_row_dispersion: float = 0.5
    """The lower limit of a site's dispersion, and so the reciprocal of the largest row weight."""
    log_dispersion_offset: float = 0.2
    """This is added to each site's dispersion, which may be 0, before the geometric mean."""
    geometric_mean_correction: float = 1.3
    """The geometric mean of the dispersions is robust to an outlying site, but lies below the
    arithmetic mean, so it is multiplied by this."""

    # Negative binomial size

    residual_variance_power: float = 1.25
    """With an interaction, a residual's variance is (1 - leverage) to this power times that of the
    noise. The power is 1 for a projection and about 2 for a strong ridge, and components lie
    between. A lower power lets the size and the rank diverge together."""
    min_size_df_fraction: float = 0.1
    """The column parameters leave at least this fraction of the residual degrees of freedom."""
    min_informative_mean: float = 1e-3
    """Cells with a smaller fitted mean are excluded from Pearson's statistic."""
    max_size_iterations: int = 8
    """The maximum number of alternations between the size and the fit."""
    max_size_retunings: int = 2
    """The penalties are tuned again in this many of those alternations."""
    log_size_tol: float = 0.02
    """The change of the log size at which the alternation stops, at fixed penalties."""
    tuned_log_size_tol: float = 0.2
    """The same if the penalties are tuned."""


HYPERPARAMETERS = ModelSelectionHyperparameters()
