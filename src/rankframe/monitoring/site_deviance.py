"""Each site's lack of fit to the common trend."""

import numpy as np
import pandas as pd
from scipy.special import kl_div

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe.monitoring.hyperparameters import HYPERPARAMETERS
from rankframe.monitoring.survey.records import SpeciesCounts
from rankframe.monitoring.years import build_indicator_matrix


def _compute_excess_slopes(
    site_means: Array, common_means: Array, is_observed: Array, years: Array
) -> Array:
    """Return each site's least-squares slope of `log(site_means / common_means)` on its visits."""
    mean_years = divide_or_default(is_observed @ years, is_observed.sum(axis=1))
    centred_years = (years - mean_years[:, None]) * is_observed
    pseudocount = HYPERPARAMETERS.log_ratio_pseudocount
    log_ratios = np.log((site_means + pseudocount) / (common_means + pseudocount))
    return divide_or_default(
        (centred_years * log_ratios).sum(axis=1), (centred_years**2).sum(axis=1), np.nan
    )


def compute_site_deviances(
    records: SpeciesCounts, site_means: Array, common_means: Array
) -> pd.DataFrame:
    """Tabulate each site's distance from the common trend, in decreasing order.

    The distance is the Poisson deviance between the yearly sums of the two sets of means, divided
    by `sqrt(1 + mean count)`. Large sites thus rank first, but not through their size alone.

    Args:
        records: The counts.
        site_means: Means that allow a trend per site, shape `(n_sites, n_columns)`.
        common_means: The means of the site + year model, of the same shape.
    """
    counts = records.counts.to_numpy()
    is_observed = ~np.isnan(counts)
    visit_counts = is_observed.sum(axis=1)
    site_totals = np.nansum(counts, axis=1)
    mean_counts = divide_or_default(site_totals, visit_counts, np.nan)
    # The site + year model reproduces each site's total. Match it, to compare only the trends.
    site_means = np.where(is_observed, site_means, 0)
    site_means *= divide_or_default(site_totals, site_means.sum(axis=1))[:, None]

    year_indicators = build_indicator_matrix(records.years)
    site_sums = site_means @ year_indicators + HYPERPARAMETERS.min_predicted_mean
    observed_means = common_means * is_observed
    common_sums = observed_means @ year_indicators + HYPERPARAMETERS.min_predicted_mean
    deviances = 2 * kl_div(site_sums, common_sums).sum(axis=1)
    scaled_deviances = np.maximum(deviances, 0) / np.sqrt(1 + np.nan_to_num(mean_counts))
    excess_slopes = _compute_excess_slopes(
        site_means, common_means, is_observed, records.years.astype(float)
    )
    columns = {
        "visits": visit_counts,
        "mean_count": mean_counts,
        "extra_yearly_change": np.expm1(excess_slopes),
        "departure": scaled_deviances,
    }
    # Deviances that differ only by rounding error are ordered by mean count.
    order = np.lexsort([-np.nan_to_num(mean_counts), -scaled_deviances.round(9)])
    return pd.DataFrame(columns, records.counts.index.rename("site")).iloc[order]
