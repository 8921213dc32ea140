"""Small seeded tables with a low-rank interaction, and a way to partition them."""

from itertools import pairwise

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd

FIXED_SETTINGS = {"effect_penalty": 3.0, "row_penalty": 2.0, "column_penalty": 1.0, "tol": 1e-6}


def simulate_low_rank_matrix(rng, row_count, column_count, rank=2):
    return rng.normal(size=(row_count, rank)) @ rng.normal(size=(rank, column_count))


def simulate_measurements(row_count=300, column_count=10):
    rng = np.random.default_rng(0)
    signal = simulate_low_rank_matrix(rng, row_count, column_count)
    values = signal + 0.5 * rng.normal(size=signal.shape)
    values[rng.random(values.shape) < 0.2] = np.nan
    return pd.DataFrame(values).add_prefix("v")


def simulate_mixed_table(row_count=300):
    """The category "blue" occurs only in the last third of the rows."""
    rng = np.random.default_rng(1)
    signal = simulate_low_rank_matrix(rng, row_count, 7)
    measurements = signal[:, :4] + 0.5 * rng.normal(size=(row_count, 4))
    table = pd.DataFrame(measurements, columns=list("abcd"))
    table["visits"] = pd.array(rng.poisson(np.exp(1 + 0.3 * signal[:, 4])), dtype="Int64")
    table["is_owner"] = pd.array(signal[:, 5] + rng.logistic(size=row_count) > 0, dtype="boolean")
    colour = np.where(signal[:, 6] > 0, "red", "green")
    is_in_last_third = np.arange(row_count) >= 2 * row_count // 3
    colour[is_in_last_third & (signal[:, 0] > 0)] = "blue"
    table["colour"] = pd.Categorical(colour)
    return table.mask(rng.random(table.shape) < 0.15)


def simulate_counts(site_count=120):
    """Return counts by site and year, and the site covariates. The effect of area is 0.6."""
    rng = np.random.default_rng(2)
    site_labels = pd.Index([f"site {number:03}" for number in range(site_count)], name="site")
    years = pd.Index(range(2001, 2011), name="year")
    sites = pd.DataFrame(
        {"area": rng.normal(size=site_count), "habitat": rng.choice(["lake", "marsh"], site_count)},
        site_labels,
    )
    interaction = 0.3 * simulate_low_rank_matrix(rng, site_count, len(years))
    log_means = 2 + 0.6 * sites[["area"]].to_numpy() + interaction
    table = pd.DataFrame(rng.poisson(np.exp(log_means)), site_labels, years)
    return table.mask(rng.random(table.shape) < 0.25), sites


def to_long_format(counts):
    return counts.stack().dropna().rename("count").reset_index()


def partition_frame(frame, *boundaries):
    """Split at these row positions. As in Parquet, a partition has only the categories it uses."""
    partitions = []
    for start, stop in pairwise((0, *boundaries, len(frame))):
        partition = frame.iloc[start:stop].copy()
        for name in partition.select_dtypes("category"):
            partition[name] = partition[name].cat.remove_unused_categories()
        partitions.append(dask.delayed(partition))
    return dd.from_delayed(partitions, frame.iloc[:0], verify_meta=False).clear_divisions()
