"""Masks and scores for what users publish: yearly totals, slopes and pooled coefficients.

`yardstick.py` scores single cells under random masks. This module scores estimands under the
structured missingness of real studies. It never imports rankframe: a method is a callable, so
any peer can be measured in the same way.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd
import yardstick
from scipy import stats

COUNT_PATTERNS = ("dropout", "late_entry", "sparse_peak_year", "single_visit")
FRAME_SCENARIOS = ("outcome_mar", "predictor_mar", "wide", "small")
SEEDS = (200, 201, 202, 203)

type CountImputer = Callable[[pd.DataFrame], tuple[np.ndarray, np.ndarray]]
"""Sites x years with NaN -> the imputed table, and a stack of at least 200 multiple imputations."""
type MultipleImputer = Callable[[pd.DataFrame], Sequence[pd.DataFrame]]
"""A frame with NaN -> at least 10 completed frames."""


def make_count_mask(counts: np.ndarray, pattern: str, seed: int) -> np.ndarray:
    """Return the observed cells to hold out. Every site and every year keeps an observed cell.

    dropout, late_entry: 35% of the sites lose all years after, or before, a year of their own.
    sparse_peak_year: the two years with the highest site + year effect lose 70% of their visits.
    single_visit: 20% of the sites keep one visit.
    """
    rng = np.random.RandomState(seed)
    observed = ~np.isnan(counts)
    site_count, year_count = counts.shape
    year_index = np.arange(year_count)
    cutoff = rng.randint(year_count // 4, 3 * year_count // 4 + 1, (site_count, 1))
    site_key = rng.random_sample((site_count, 1))
    cell_key = rng.random_sample(counts.shape)
    if pattern == "dropout":
        mask = (site_key < 0.35) & (year_index >= cutoff)
    elif pattern == "late_entry":
        mask = (site_key < 0.35) & (year_index < cutoff)
    elif pattern == "sparse_peak_year":
        year_effects = yardstick.site_year_means(counts).sum(axis=0)
        peak_years = np.argsort(-year_effects * (observed.sum(axis=0) >= 10))[:2]
        mask = np.isin(year_index, peak_years) & (cell_key < 0.7)
    elif pattern == "single_visit":
        kept_year = np.argmax(cell_key * observed, axis=1)
        mask = (site_key < 0.2) & (year_index != kept_year[:, None])
    else:
        raise ValueError(f"pattern must be one of {COUNT_PATTERNS}; got {pattern!r}.")
    mask = mask & observed
    mask[~(observed & ~mask).any(axis=1)] = False
    mask[:, ~(observed & ~mask).any(axis=0)] = False
    return mask


def compute_total_error(counts: np.ndarray, mask: np.ndarray, imputed: np.ndarray) -> float:
    """Return the mean squared log ratio of completed to true yearly totals, in the masked years."""
    expected = np.nansum(counts, axis=0)
    actual = np.nansum(np.where(mask, imputed, counts), axis=0)
    return float(np.mean((np.log1p(actual) - np.log1p(expected))[mask.any(axis=0)] ** 2))


def score_count_imputer(
    impute: CountImputer, tables: dict[str, pd.DataFrame], seeds: Iterable[int] = SEEDS
) -> pd.DataFrame:
    """Return one row for each table and pattern.

    `error_ratio` is the root mean squared error of the log yearly totals over that of TRIM's
    site + year model. `coverage` is that of the 95% intervals of the held-out yearly sums.
    """
    records = []
    for name, table in tables.items():
        counts = table.to_numpy(float)
        for pattern in COUNT_PATTERNS:
            for seed in seeds:
                mask = make_count_mask(counts, pattern, seed)
                imputed, samples = impute(table.mask(mask))
                baseline = yardstick.site_year_means(np.where(mask, np.nan, counts))
                error = compute_total_error(counts, mask, imputed)
                baseline_error = compute_total_error(counts, mask, baseline)
                coverage = yardstick.coverage(counts, mask, samples)[1]
                records.append((name, pattern, error, baseline_error, coverage))
    columns = ["table", "pattern", "error", "baseline_error", "coverage"]
    means = pd.DataFrame(records, columns=columns).groupby(["table", "pattern"]).mean()
    means["error_ratio"] = np.sqrt(means["error"] / means["baseline_error"])
    return means[["error_ratio", "coverage"]]


def fit_ols(table: pd.DataFrame, outcome: str, predictors: list[str]) -> tuple[float, float]:
    """Return the first predictor's coefficient and its HC3 variance."""
    design = np.column_stack([table[predictors].to_numpy(float), np.ones(len(table))])
    response = table[outcome].to_numpy(float)
    inverse = np.linalg.pinv(design)
    leverage = np.minimum(np.einsum("ij,ji->i", design, inverse), 0.99)
    residuals = (response - design @ (inverse @ response)) / (1 - leverage)
    return float(inverse[0] @ response), float(inverse[0] ** 2 @ residuals**2)


def make_analysis(
    table: pd.DataFrame, scenario: str, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame, str, list[str]]:
    """Return a complete frame, its masked copy, and a regression whose first slope has |t| >= 3.

    The frame has 600 rows at most, or 120 for "small". About 40% of one column is missing at
    random: of the first predictor for "predictor_mar", otherwise of the outcome. "wide" adds
    shuffled copies of the frame's columns, up to 150 columns.
    """
    rng = np.random.RandomState(seed)
    complete = table.dropna()
    row_count = min(len(complete), 120 if scenario == "small" else 600)
    complete = complete.sample(row_count, random_state=rng).reset_index(drop=True)
    complete = complete.loc[:, complete.nunique() > 1]
    numeric = complete.select_dtypes("number")
    candidates = list(numeric.columns[numeric.nunique() > 10])
    for _ in range(1000):
        outcome, *predictors = map(str, rng.choice(candidates, 3, replace=False))
        estimate, variance = fit_ols(complete, outcome, predictors)
        if abs(estimate) >= 3 * np.sqrt(variance):
            break
    else:
        raise ValueError(f"No regression with |t| >= 3 among the columns {candidates}.")
    if scenario == "wide":
        copies = [complete]
        while sum(copy.shape[1] for copy in copies) < 150:
            shuffled = complete.sample(frac=1, random_state=rng).reset_index(drop=True)
            copies.append(shuffled.add_suffix(f"_copy{len(copies)}"))
        complete = pd.concat(copies, axis=1).iloc[:, :150]
    masked_column, driver = outcome, predictors[1]
    if scenario == "predictor_mar":
        masked_column, driver = predictors[0], outcome
    probability = 0.1 + 0.6 * complete[driver].rank(pct=True)
    masked_values = complete[masked_column].mask(rng.random_sample(row_count) < probability)
    return complete, complete.assign(**{masked_column: masked_values}), outcome, predictors


def score_multiple_imputer(
    impute: MultipleImputer, tables: dict[str, pd.DataFrame], seeds: Iterable[int] = range(200, 208)
) -> pd.DataFrame:
    """Return one row for each table, scenario and seed.

    `retention` is the pooled slope over the complete frame's. `z` is their difference over the
    standard error that the between-imputation variance gives it. `covered` says whether |z| is
    under Student's 97.5% quantile, which a proper imputation achieves in 95% of the runs.
    """
    records = []
    for name, table in tables.items():
        for scenario in FRAME_SCENARIOS:
            for seed in seeds:
                complete, masked, outcome, predictors = make_analysis(table, scenario, seed)
                expected = fit_ols(complete, outcome, predictors)[0]
                estimates = [fit_ols(frame, outcome, predictors)[0] for frame in impute(masked)]
                imputation_count = len(estimates)
                error = np.std(estimates, ddof=1) * np.sqrt(1 + 1 / imputation_count)
                z = (np.mean(estimates) - expected) / max(error, 1e-6 * abs(expected))
                covered = abs(z) < stats.t.ppf(0.975, imputation_count - 1)
                records.append((name, scenario, seed, np.mean(estimates) / expected, z, covered))
    return pd.DataFrame(records, columns=["table", "scenario", "seed", "retention", "z", "covered"])
