"""The site + year model against the output of rtrim 2.3.1, on simulated surveys."""

import numpy as np
import pandas as pd
import pytest

import rankframe as rf

# By months: trim(count ~ site + year, model=3, overdisp=TRUE), and count ~ site + (year + month).
RTRIM_OUTPUTS = {
    (1,): {
        "total": [577, 316, 371, 391, 513, 266],
        "se": [77, 49, 57, 58, 70, 48],
        "index": [1, 0.548348, 0.644014, 0.67758, 0.889007, 0.462036],
        "index_se": [0, 0.117019, 0.125467, 0.127796, 0.152043, 0.102644],
        "slope": -0.0674333456,
        "slope_se": 0.0362826002,
        "category": "uncertain",
    },
    (1, 2, 3): {
        "total": [2895, 3126, 2181, 1995, 2479, 1933],
        "se": [203, 199, 152, 167, 163, 155],
        "index": [1, 1.07988, 0.753345, 0.689085, 0.856328, 0.667642],
        "index_se": [0, 0.101361, 0.075051, 0.075377, 0.08227, 0.070817],
        "slope": -0.0801437688,
        "slope_se": 0.0173607379,
        "category": "moderate decrease",
    },
}


def simulate_records(months):
    # NumPy guarantees the stream of `RandomState`, on which rtrim's outputs depend.
    rng = np.random.RandomState(7)
    records = pd.MultiIndex.from_product(
        [range(1, 31), range(2001, 2007), months], names=["site", "year", "month"]
    ).to_frame(index=False)
    site_means = rng.lognormal(2.5, 1, 31)[records["site"]]
    means = site_means * 0.93 ** (records["year"] - 2001) * records["month"]
    records["count"] = rng.poisson(means * rng.gamma(4, 0.25, len(records)))
    return records[rng.random_sample(len(records)) < 0.65]


@pytest.mark.parametrize("months", RTRIM_OUTPUTS)
def test_site_year_model_matches_rtrim(months):
    result = rf.trends(simulate_records(months), model="trim")
    expected = RTRIM_OUTPUTS[months]
    # rtrim rounds totals and their standard errors to integers.
    np.testing.assert_allclose(result.totals["total"], expected["total"], atol=0.501)
    np.testing.assert_allclose(result.totals["se"], expected["se"], atol=0.501)
    np.testing.assert_allclose(result.index["index"], expected["index"], atol=2e-6)
    np.testing.assert_allclose(result.index["se"], expected["index_se"], atol=2e-6)
    assert result.slope.log_slope == pytest.approx(expected["slope"], rel=1e-5)
    assert result.slope.se == pytest.approx(expected["slope_se"], rel=1e-5)
    assert result.slope.category == expected["category"]


@pytest.mark.parametrize(
    ("options", "expected_totals", "expected_errors"),
    [
        (["--serial-correlation"], [572, 319, 375, 388, 513, 261], [78, 51, 60, 59, 72, 48]),
        (
            ["--serial-correlation", "--regions=region"],
            [561, 317, 386, 387, 521, 251],
            [79, 53, 69, 63, 84, 47],
        ),
        (
            ["--changepoint=2002", "--changepoint=2004"],
            [485, 377, 392, 380, 429, 300],
            [48, 48, 41, 54, 43, 52],
        ),
    ],
)
def test_serial_correlation_regions_and_changepoints_match_rtrim(
    command, options, expected_totals, expected_errors
):
    records = simulate_records((1,))
    command("trends", records.assign(region=records["site"] % 2), "--model=trim", *options)
    totals = pd.read_csv("out/totals.csv")
    # Besides rounding, rtrim stops early here: at a correlation of -0.2319 instead of -0.2322.
    np.testing.assert_allclose(totals["total"], expected_totals, rtol=0.002, atol=0.5)
    np.testing.assert_allclose(totals["se"], expected_errors, rtol=0.002, atol=0.5)


def test_invalid_trim_settings_are_rejected():
    records = simulate_records((1,))
    with pytest.raises(rf.InputError, match="settings of model='trim'"):
        rf.trends(records, serial_correlation=True)
    with pytest.raises(rf.InputError, match="years from 2001 to 2005"):
        rf.trends(records, model="trim", changepoints=[2006])
    with pytest.raises(rf.InputError, match="Leave 2002 out"):
        rf.trends(records[records["year"] != 2003], model="trim", changepoints=[2001, 2002, 2003])


def build_weakly_linked_counts(large_count):
    """Only one small site, whose count quadruples, links 2000 and 2001 to 2002 and 2003."""
    rows = [
        [large_count, large_count, np.nan, np.nan],
        [np.nan, np.nan, large_count, large_count],
        [np.nan, 1, 4, np.nan],
    ]
    return pd.DataFrame(rows, columns=range(2000, 2004))


# Proportional fitting converges on the first table, and needs Fisher scoring on the others.
@pytest.mark.parametrize("large_count", [10, 10_000, 1_000_000])
def test_weakly_linked_years_get_the_maximum_likelihood_index(large_count):
    result = rf.trends(build_weakly_linked_counts(large_count), model="trim")
    np.testing.assert_allclose(result.index["index"], [1, 1, 4, 4], rtol=1e-3)
