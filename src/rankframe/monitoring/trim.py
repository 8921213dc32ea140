"""TRIM's models 2 and 3 by generalised estimating equations, with AR(1) serial correlation."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._utils.messages import Option
from rankframe.errors import InputError
from rankframe.monitoring.site_year_fit import PearsonStatistics, SiteYearFit
from rankframe.monitoring.survey.records import SpeciesCounts

MAX_ITERATIONS = 200
# The largest change of the correlation, or relative change of a mean, at convergence.
TOLERANCE = 1e-7
# Residuals far from the solution would give a correlation near 1, so it is first estimated once
# the change is below this.
CORRELATION_START_TOLERANCE = 0.1
# Keeps the working covariance invertible.
MAX_CORRELATION = 0.99


class TrimSettings(NamedTuple):
    serial_correlation: bool = False
    changepoints: int | Sequence[int] | None = None

    @property
    def needs_scoring(self) -> bool:
        """Whether Fisher scoring is needed. Otherwise proportional fitting gives the solution."""
        return self.serial_correlation or self.changepoints is not None


def _validate_changepoints(changepoints: int | Sequence[int], records: SpeciesCounts) -> Array:
    """Return the sorted change points, if every segment between them has a detection."""
    knots = np.unique(changepoints)
    years = records.years
    if not len(knots) or not np.isin(knots, years[years < years[-1]]).all():
        raise InputError(
            Option("changepoints", changepoints),
            f" must be years from {years[0]} to {years[-1] - 1}.",
        )
    detection_years = years[(records.counts.to_numpy() > 0).any(axis=0)]
    for start, end in pairwise([*knots, years[-1]]):
        if not ((detection_years > start) & (detection_years <= end)).any():
            raise InputError(
                f"None was counted from {start + 1} to {end}, so that stretch has no slope. "
                f"Leave {start} out of ",
                Option("changepoints"),
                ".",
            )
    return knots


def _initialize_fits(
    records: SpeciesCounts, rows_by_region: list[Array], settings: TrimSettings
) -> list[SiteYearFit]:
    counts = records.counts.to_numpy()
    offset = records.imputed_offset
    years = records.years
    if settings.needs_scoring and len(set(years)) < len(years):
        raise InputError(
            "Serial correlation and change points are for one count a year. Combine the months."
        )
    if settings.changepoints is None:
        return [
            SiteYearFit.from_counts(counts[rows], years, records.months, offset[rows])
            for rows in rows_by_region
        ]
    knots = _validate_changepoints(settings.changepoints, records)
    return [
        SiteYearFit.from_changepoints(counts[rows], years, offset[rows], knots)
        for rows in rows_by_region
    ]


def _estimate_dispersion_and_correlation(fits: list[SiteYearFit]) -> tuple[float, float]:
    """Return moment estimates from the Pearson residuals of all regions."""
    sums = PearsonStatistics(*np.sum([fit.compute_pearson_statistics() for fit in fits], axis=0))
    dispersion = float(sums.chi_square / sums.df) if sums.df > 0 else 1.0
    correlation = divide_or_default(sums.lag_product_sum, sums.lag_pair_count * dispersion)
    return dispersion, float(np.clip(correlation, -MAX_CORRELATION, MAX_CORRELATION))


def fit_trim_by_region(
    records: SpeciesCounts, rows_by_region: list[Array], settings: TrimSettings
) -> tuple[list[SiteYearFit], float]:
    """Fit separate time effects for each region, with one dispersion and one correlation.

    Returns:
        Each region's fit, and the dispersion.
    """
    fits = _initialize_fits(records, rows_by_region, settings)
    change = np.inf if settings.needs_scoring else 0.0
    correlation = 0.0
    for _ in range(MAX_ITERATIONS):
        dispersion, residual_correlation = _estimate_dispersion_and_correlation(fits)
        should_update_correlation = change < CORRELATION_START_TOLERANCE or correlation != 0
        if settings.serial_correlation and should_update_correlation:
            change = max(change, abs(residual_correlation - correlation))
            correlation = residual_correlation
        if change < TOLERANCE:
            return fits, dispersion
        steps = [replace(fit, correlation=correlation).take_scoring_step() for fit in fits]
        fits = [fit for fit, _ in steps]
        change = max(region_change for _, region_change in steps)
    raise InputError(
        f"The TRIM fit did not converge in {MAX_ITERATIONS} iterations (change={change:.1g}, "
        f"tolerance={TOLERANCE:g}). Leave out the serial correlation, or some change points."
    )
