"""Simulated data, for examples and for checking methods against a known truth."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array


@dataclass(frozen=True, repr=False)
class Survey:
    """A simulated waterbird survey. No real bird was counted.

    Attributes:
        counts: Sites x years, with NaN for a missing count.
        sites: Each site's habitat, area, latitude and region.
        years: Each year's winter temperature and rainfall anomalies.
        complete: What a visit to every site would have counted.
        log_slope: The slope of the log of the expected totals, without the random year effects.
    """

    counts: pd.DataFrame
    sites: pd.DataFrame
    years: pd.DataFrame
    complete: pd.DataFrame
    log_slope: float

    def __repr__(self) -> str:
        n_sites, n_years = self.counts.shape
        return f"<simulated survey of {n_sites:,} sites over {n_years} years>"


LAST_YEAR = 2024
REGIONS = ["east", "north", "west"]


def _simulate_visits(
    rng: np.random.Generator, shape: tuple[int, int], coverage: tuple[float, float]
) -> Array:
    """Return a mask of sites x years, in which visits are made and missed in runs."""
    n_sites, n_years = shape
    # Each year, a site keeps its uniform number with probability 1/2.
    uniforms = rng.random(shape)
    for year in range(1, n_years):
        is_kept = rng.random(n_sites) < 0.5
        uniforms[:, year] = np.where(is_kept, uniforms[:, year - 1], uniforms[:, year])
    return uniforms < np.linspace(*coverage, n_years)


def _format_site_label(index: int, n_sites: int) -> str:
    return f"site_{index + 1:0{len(str(n_sites))}}"


def waterbirds(
    n_sites: int = 200,
    n_years: int = 25,
    *,
    trends: tuple[float, float] = (-0.045, 0.01),
    coverage: tuple[float, float] = (0.4, 0.65),
    drift: float = 0.08,
    random_state: int = 0,
) -> Survey:
    """Simulate overdispersed winter counts, with visits missed in runs.

    Log counts rise by 0.6 for each unit of log area, and by 0.1 for each degree of winter
    temperature. Latitude, region and rainfall have no effect.

    Args:
        n_sites: The number of sites.
        n_years: The number of years, which end in 2024.
        trends: The yearly change in log counts at marshes and at lagoons.
        coverage: The fraction of sites visited in the first year and in the last.
        drift: The standard deviation of a yearly step of each site's random walk, on the log scale.
        random_state: The seed.

    Returns:
        The counts, their covariates and the truth behind them.
    """
    rng = np.random.default_rng(random_state)
    shape = (n_sites, n_years)
    years = pd.DataFrame(
        rng.standard_normal((n_years, 2)).round(2),
        pd.RangeIndex(LAST_YEAR + 1 - n_years, LAST_YEAR + 1, name="year"),
        ["temperature", "rainfall"],
    )
    sites = pd.DataFrame(
        {
            "habitat": rng.choice(["marsh", "lagoon"], n_sites, p=[0.6, 0.4]),
            "log_area": rng.normal(1, 1, n_sites).round(2),
            "latitude": rng.uniform(30, 37, n_sites).round(2),
            "region": rng.choice(REGIONS, n_sites),
        },
        pd.Index([_format_site_label(index, n_sites) for index in range(n_sites)], name="site"),
    )
    time = np.arange(n_years) - (n_years - 1) / 2
    intercepts = 3 + 0.6 * sites["log_area"].to_numpy() + rng.normal(0, 0.9, n_sites)
    walks = rng.normal(0, drift, shape).cumsum(axis=1)
    slopes = np.where(sites["habitat"] == "marsh", *trends)
    expected = np.exp(
        intercepts[:, None] + np.outer(slopes, time) + walks - walks.mean(axis=1)[:, None]
    )
    year_effects = 0.1 * years["temperature"].to_numpy() + rng.normal(0, 0.06, n_years)
    complete = rng.poisson(expected * np.exp(year_effects) * rng.gamma(5, 0.2, shape))

    is_visited = _simulate_visits(rng, shape, coverage)
    table = pd.DataFrame(complete, sites.index, years.index)
    log_slope = float(np.polyfit(time, np.log(expected.sum(axis=0)), 1)[0])
    return Survey(table.where(is_visited), sites, years, table, log_slope)


@dataclass(frozen=True, repr=False)
class Scheme:
    """A simulated scheme of several species. No real bird was counted.

    Attributes:
        counts: A row of site, region, year, species and count for each visit and species.
        species: Each species' group, and the threshold that makes a site important for it.
        expected: Years x species: the totals that the sites were expected to hold.
        trend: The same without the random year effects.
    """

    counts: pd.DataFrame
    species: pd.DataFrame
    expected: pd.DataFrame
    trend: pd.DataFrame

    def __repr__(self) -> str:
        return f"<simulated scheme of {len(self.species):,} species over {len(self.trend)} years>"


def scheme(
    n_species: int = 8,
    n_sites: int = 80,
    n_years: int = 20,
    *,
    luck: float = 0.08,
    drift: float = 0.05,
    size: float = 5.0,
    coverage: tuple[float, float] = (0.5, 0.75),
    random_state: int = 0,
) -> Scheme:
    """Simulate ducks that tend to rise and waders that tend to fall, each along its own curve.

    Args:
        n_species: The number of species.
        n_sites: The number of sites.
        n_years: The number of years, which end in 2024.
        luck: The standard deviation of a species' random year effects, on the log scale.
        drift: The standard deviation of a yearly step of each site's random walk, on the log scale.
        size: The counts' negative binomial size. A smaller one is noisier.
        coverage: The fraction of sites visited in the first year and in the last.
        random_state: The seed.

    Returns:
        The counts, the species' groups and the truth behind them.
    """
    rng = np.random.default_rng(random_state)
    shape = (n_species, n_sites, n_years)
    is_duck = np.arange(n_species) % 2 == 0
    groups = np.where(is_duck, "Ducks", "Waders")
    names = [f"{group[:-1]} {index // 2 + 1}" for index, group in enumerate(groups)]
    species_index = pd.Index(names, name="species")
    year_index = pd.Index(np.arange(LAST_YEAR + 1 - n_years, LAST_YEAR + 1), name="year")

    time = np.arange(n_years) - (n_years - 1) / 2
    slopes = np.where(is_duck, 0.01, -0.035) + rng.normal(0, 0.015, n_species)
    phases = rng.uniform(0, 1, (n_species, 1))
    periods = rng.uniform(15, 40, (n_species, 1))
    curves = np.outer(slopes, time) + 0.15 * np.sin(2 * np.pi * (time / periods + phases))
    intercepts = rng.uniform(0.5, 4, (n_species, 1, 1)) + rng.normal(0, 1.1, (*shape[:2], 1))
    walks = rng.normal(0, drift, shape).cumsum(axis=2)
    trend = np.exp(intercepts + curves[:, None] + walks - walks.mean(axis=2, keepdims=True))
    expected = trend * np.exp(rng.normal(0, luck, (n_species, 1, n_years)))
    counts = rng.poisson(expected * rng.gamma(size, 1 / size, shape))

    site_indices, year_indices = np.nonzero(_simulate_visits(rng, shape[1:], coverage))
    visits = pd.DataFrame(
        {
            "site": [_format_site_label(index, n_sites) for index in site_indices.tolist()],
            "region": rng.choice(REGIONS, n_sites)[site_indices],
            "year": year_index[year_indices],
        }
    )
    records = [
        visits.assign(species=name, count=species_counts[site_indices, year_indices])
        for name, species_counts in zip(names, counts, strict=True)
    ]
    expected_totals = pd.DataFrame(expected.sum(axis=1).T, year_index, species_index)
    trend_totals = pd.DataFrame(trend.sum(axis=1).T, year_index, species_index)
    thresholds = np.ceil(0.08 * trend_totals.mean())
    species = pd.DataFrame({"group": groups, "threshold": thresholds}, species_index)
    return Scheme(pd.concat(records, ignore_index=True), species, expected_totals, trend_totals)
