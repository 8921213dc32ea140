"""Hold-out validation of a model's imputations, against two baselines."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import kl_div

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe.monitoring.hyperparameters import HYPERPARAMETERS
from rankframe.monitoring.site_year_fit import SiteYearFit
from rankframe.monitoring.survey.records import SpeciesCounts

# The minimum and maximum of 39 draws bound a 95% prediction interval.
INTERVAL_DRAW_COUNT = 39


class Validation(NamedTuple):
    errors: pd.DataFrame
    """`deviance` and `mean_absolute_error` of the model, the site + year model and site means."""
    coverage: float
    """The fraction of held-out counts inside their 95% prediction intervals."""


class HoldOut(NamedTuple):
    """A sample of sites, and those of their counts that are held out."""

    is_sampled: Array
    """Shape `(n_sites,)`."""
    is_held_out: Array
    """Shape `(n_sampled_sites, n_columns)`."""


type HeldOutPredictor = Callable[[HoldOut, np.random.Generator], tuple[Array, Array]]
"""Fits a model without the held-out counts. Returns their means, shape `(n_held_out,)`, and their
draws, shape `(n_held_out, INTERVAL_DRAW_COUNT)`."""


def _draw_hold_out(records: SpeciesCounts, rng: np.random.Generator) -> HoldOut:
    """Hold out scattered visits at some sites, and a run of consecutive years at the others."""
    is_observed = records.counts.notna().to_numpy()
    visit_count = np.count_nonzero(is_observed)
    is_sampled = rng.random(len(is_observed)) * visit_count < HYPERPARAMETERS.max_validation_visits
    is_observed = is_observed[is_sampled]
    n_sites = len(is_observed)

    years, year_indices = np.unique(records.years, return_inverse=True)
    run_length = max(round(HYPERPARAMETERS.held_out_fraction * len(years)), 1)
    run_starts = rng.integers(1 - run_length, len(years), (n_sites, 1))
    is_in_run = (year_indices >= run_starts) & (year_indices < run_starts + run_length)
    is_scattered_site = rng.random((n_sites, 1)) < HYPERPARAMETERS.scattered_site_fraction
    is_scattered_cell = rng.random(is_observed.shape) < HYPERPARAMETERS.held_out_fraction
    is_held_out = is_observed & np.where(is_scattered_site, is_scattered_cell, is_in_run)

    # Every site and every column keeps a training count.
    is_training = is_observed & ~is_held_out
    is_held_out &= is_training.any(axis=1, keepdims=True) & is_training.any(axis=0)
    return HoldOut(is_sampled, is_held_out)


def _predict_baselines(
    records: SpeciesCounts, hold_out: HoldOut, training_counts: Array
) -> tuple[Array, Array]:
    """Predict the held-out counts by the site + year model, and by their sites' means."""
    site_means = divide_or_default(
        np.nansum(training_counts, axis=1), np.isfinite(training_counts).sum(axis=1)
    )
    held_out_rows, _ = np.nonzero(hold_out.is_held_out)
    site_means = site_means[held_out_rows]
    offset = records.imputed_offset[hold_out.is_sampled]
    fit = SiteYearFit.from_counts(training_counts, records.years, records.months, offset)
    site_year_means = fit.predictions[hold_out.is_held_out]
    return np.where(np.isnan(site_year_means), site_means, site_year_means), site_means


def validate_model(
    records: SpeciesCounts, method: str, predict: HeldOutPredictor, seed: int
) -> Validation | None:
    """Score a model and the baselines on held-out counts. Return None if there are too few."""
    rng = np.random.default_rng(seed)
    hold_out = _draw_hold_out(records, rng)
    counts = records.counts.to_numpy()[hold_out.is_sampled]
    training_counts = np.where(hold_out.is_held_out, np.nan, counts)
    if not hold_out.is_held_out.any() or not np.nansum(training_counts):
        return None

    targets = counts[hold_out.is_held_out]
    means, draws = predict(hold_out, rng)
    has_draw_below = (draws <= targets[:, None]).any(axis=1)
    has_draw_above = (draws >= targets[:, None]).any(axis=1)
    coverage = float((has_draw_below & has_draw_above).mean())

    predictions = np.array([means, *_predict_baselines(records, hold_out, training_counts)])
    positive_predictions = np.maximum(predictions, HYPERPARAMETERS.min_predicted_mean)
    errors = {
        "deviance": 2 * kl_div(targets, positive_predictions).mean(axis=1),
        "mean_absolute_error": np.abs(targets - predictions).mean(axis=1),
    }
    methods = pd.Index([method, "site + year", "site mean"], name="method")
    return Validation(pd.DataFrame(errors, methods), coverage)
