"""Rubin's rules against a worked example and statsmodels."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.imputation.mice import MICE

import rankframe as rf
from tests.loris.samples import simulate_measurements

FITS = [
    smf.ols("v0 ~ v1 + v2", simulate_measurements(30).sample(25, random_state=k)).fit()
    for k in range(5)
]


def test_worked_example():
    # W = 2, B = 1, T = 10/3, so the missing values add a fraction 0.4 of the variance.
    large, small = (rf.pool([1, 2, 3], [1, 2, 3], df=df).iloc[0] for df in (None, 9))
    assert (large["estimate"], large["se"] ** 2, large["df"]) == pytest.approx((2, 10 / 3, 12.5))
    observed = 10 / 12 * 9 * 0.6
    assert small["df"] == pytest.approx(12.5 * observed / (12.5 + observed))
    increase = 2 / 3
    assert large["missing_information"] == pytest.approx((increase + 2 / 15.5) / (increase + 1))
    distribution = stats.t(small["df"], 2, np.sqrt(10 / 3))
    assert (small["lower"], small["upper"]) == pytest.approx(distribution.interval(0.95))
    assert small["p_value"] == pytest.approx(2 * distribution.cdf(0))


def test_pooling_matches_statsmodels():
    oracle = MICE("v0 ~ v1 + v2", type(FITS[0].model), SimpleNamespace())
    oracle.results_list = FITS
    oracle.exog_names = FITS[0].model.exog_names
    oracle.endog_names = "v0"
    expected = oracle.combine()
    pooled = rf.pool(iter(FITS))
    assert list(pooled.index) == ["Intercept", "v1", "v2"]
    np.testing.assert_allclose(pooled["estimate"], expected.params)
    np.testing.assert_allclose(pooled["se"], expected.bse)
    assert (pooled["df"] < 22).all()


def test_every_form_gives_the_same_result():
    estimates = [fit.params for fit in FITS]
    expected = rf.pool(FITS)
    variances = [fit.bse[::-1] ** 2 for fit in FITS]
    for first, second in (
        (estimates, variances),
        (pd.DataFrame(estimates), pd.DataFrame(variances)),
        (estimates, [fit.cov_params() for fit in FITS]),
        (np.array(estimates), np.array(variances)[:, ::-1]),
    ):
        np.testing.assert_allclose(rf.pool(first, second, df=22), expected)


def test_identical_estimates_give_the_complete_data_analysis():
    pooled = rf.pool([0.1] * 3, [4] * 3, level=0.9).iloc[0]
    assert (pooled["lower"], pooled["upper"]) == pytest.approx(stats.norm(0.1, 2).interval(0.9))
    assert pooled["missing_information"] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((FITS[:1],), "at least 2"),
        (([1, 2],), "estimates and their variances"),
        (([1, 2], [1]), "2 estimates and 1 variances"),
        (([1, 2], [1, -1]), "negative"),
        (([1, np.nan], [1, 1]), "in table 2 is not finite"),
        (([FITS[0], smf.ols("v0 ~ v1", simulate_measurements()).fit()],), "table 2 .* 'v2'"),
    ],
)
def test_invalid_input_raises_input_error(arguments, message):
    with pytest.raises(rf.InputError, match=message):
        rf.pool(*arguments)


def test_cluster_robust_fits_have_as_many_degrees_of_freedom_as_clusters():
    table = simulate_measurements(300).assign(clinic=np.arange(300) % 6)
    fit = smf.ols("v0 ~ v1", table).fit(cov_type="cluster", cov_kwds={"groups": table["clinic"]})
    assert rf.pool([fit, fit])["df"].tolist() == pytest.approx(2 * [5 * 6 / 8])


def test_cox_fits_keep_their_names_and_give_hazard_ratios():
    table = simulate_measurements(100, noise=1).assign(time=lambda t: np.exp(t["v0"]))
    fit = smf.phreg("time ~ v1 + v2", table).fit()
    pooled = rf.pool([fit, fit], exponentiate=True, joint=["v1", "v2"])
    assert list(pooled.index) == ["v1", "v2", "v1, v2 (joint)"]
    np.testing.assert_allclose(pooled["ratio"][:2], np.exp(fit.params))
    np.testing.assert_allclose(np.log(pooled["ratio_upper"]), pooled["upper"])


def test_joint_test_reduces_to_t_test_and_f_test():
    pooled = rf.pool(FITS, joint="v1")
    single_term = pooled.loc["v1"]
    joint = pooled.loc["v1 (joint)"]
    assert joint["statistic"] == pytest.approx((single_term["estimate"] / single_term["se"]) ** 2)
    assert joint[["df", "p_value"]].tolist() == pytest.approx(
        single_term[["df", "p_value"]].tolist()
    )
    fit = smf.ols(
        "v0 ~ v1 + C(kind)", simulate_measurements(90).assign(kind=np.arange(90) % 4)
    ).fit()
    joint = rf.pool(3 * [fit], joint="kind").iloc[-1]
    expected = fit.wald_test_terms(scalar=True).table.loc["C(kind)"]
    assert (joint["statistic"], joint["n_terms"]) == pytest.approx((expected["statistic"], 3))
    with pytest.raises(rf.InputError, match="covariance matrix"):
        rf.pool([[1, 2], [2, 3]], [[1, 1], [1, 1]], joint=[0, 1])


def test_joint_test_has_nominal_type_one_error():
    rng = np.random.default_rng(0)
    # Missing values add half as much variance again, to the estimate and between the imputations.
    estimates = rng.normal(0, 1.5**0.5, (400, 1, 3)) + rng.normal(0, 0.5**0.5, (400, 8, 3))
    tests = [
        rf.pool(imputations, 8 * [np.eye(3)], joint=[0, 1, 2]).iloc[-1] for imputations in estimates
    ]
    assert 0.025 < np.mean([test["p_value"] < 0.05 for test in tests]) < 0.075


def test_joint_test_ignores_variables_with_a_common_prefix():
    table = simulate_measurements(90).assign(v=np.arange(90) % 3, v_group=np.arange(90) // 30)
    fit = smf.ols("v0 ~ C(v, levels=[2, 1, 0]) + C(v_group) + v1", table).fit()
    assert rf.pool([fit, fit], joint="v").iloc[-1]["n_terms"] == 2


def test_joint_accepts_an_iterator_and_rejects_an_empty_list():
    expected = rf.pool(FITS, joint=["v1", "v2"])
    pd.testing.assert_frame_equal(rf.pool(FITS, joint=iter(["v1", "v2"])), expected)
    with pytest.raises(rf.InputError, match="joint names no term"):
        rf.pool(FITS, joint=[])
