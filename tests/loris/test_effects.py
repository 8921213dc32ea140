"""Effects on each column, intervals of effects, and the significant components."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import rankframe as rf
from rankframe.plot.style import create_detached_axes
from tests.loris.samples import (
    mask_at_random,
    simulate_measurements,
    simulate_people,
    simulate_survey,
)


def simulate_patients(n=400):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"age": rng.normal(60, 10, n), "height": rng.normal(170, 9, n)})
    table = pd.DataFrame(
        {
            "pressure": 90 + 0.7 * rows["age"] + rng.normal(0, 10, n),
            "weight": 100 - 0.4 * rows["age"] + rng.normal(0, 10, n),
            "died": rng.logistic(size=n) < 0.1 * (rows["age"] - 65),
        }
    )
    return table, rows


@pytest.mark.parametrize("width", [2, 3])
def test_covariate_has_separate_effect_on_each_named_column(width):
    table, rows = simulate_patients()
    model = rf.Loris().fit(table.iloc[:, :width], row_covariates=rows)
    result = model.effect_intervals().query("name == 'age'")
    x = sm.add_constant(rows)
    fits = [sm.OLS(table[name], x).fit() for name in ("pressure", "weight")]
    fits = [*fits, sm.Logit(table["died"], x).fit(disp=0)][:width]
    assert result["column"].tolist() == list(table.columns[:width])
    np.testing.assert_allclose(result["effect"], [fit.params["age"] for fit in fits], rtol=0.06)
    np.testing.assert_allclose(result["se"], [fit.bse["age"] for fit in fits], rtol=0.2)
    effects = model.effects_.set_index("name")
    predicted = (
        effects.loc["pressure", "effect"] + rows @ effects.query("column == 'pressure'")["effect"]
    )
    assert predicted.mean() == pytest.approx(table["pressure"].mean(), rel=1e-3)


def test_effects_by_column_are_the_group_lasso_of_counts():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 5))
    y = rng.poisson(np.exp(x[:, :2] @ rng.normal(0, 0.5, (2, 4))))
    settings = {"interaction_penalty": np.inf, "row_effects": None, "column_effects": "free"}
    model = rf.Loris(
        "poisson",
        effect_penalty=70,
        covariate_effects="by_column",
        standardize=False,
        tol=1e-8,
        **settings,
    )
    result = model.fit(y, row_covariates=x).effects_.query("kind == 'row covariate by column'")
    slopes = cp.Variable((5, 4))
    level = cp.Variable((1, 4))
    link = x @ slopes + np.ones((60, 1)) @ level
    loss = cp.sum(cp.exp(link) - cp.multiply(y, link))
    cp.Problem(cp.Minimize(loss + 70 * cp.sum(cp.norm(slopes, axis=1)))).solve()
    result = result["effect"].to_numpy().reshape(5, 4)
    assert (model.converged_, result.any(axis=1).tolist()) == (
        True,
        [True, True, False, False, False],
    )
    np.testing.assert_allclose(result, slopes.value, atol=1e-3)
    new = model.transform(np.full((3, 4), np.nan), row_covariates=x[:3])
    np.testing.assert_allclose(new, np.exp(link.value[:3]), rtol=5e-3)


def test_categorical_effects_match_multinomial_logit():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"dose": rng.normal(size=600)})
    codes = (np.outer(x, [0, 0.8, -0.5]) + np.array([1, 0, 0]) + rng.gumbel(size=(600, 3))).argmax(
        axis=1
    )
    table = pd.DataFrame({"kind": np.array([*"abc"])[codes], "other": rng.normal(size=600)})
    result = rf.Loris().fit(table, row_covariates=x).effect_intervals()[:3]
    fit = sm.MNLogit(codes, sm.add_constant(x)).fit(disp=0)
    np.testing.assert_allclose(result["effect"], [np.nan, *fit.params.loc["dose"]], rtol=0.05)
    np.testing.assert_allclose(result["se"], [np.nan, *fit.bse.loc["dose"]], rtol=0.15)


def test_standard_errors_are_clustered_by_row_and_column():
    rng = np.random.default_rng(0)
    rows, columns = (
        pd.DataFrame({name: rng.normal(size=n)}) for name, n in (("r", 100), ("c", 40))
    )
    y = rng.normal(size=(100, 1)) + rng.normal(size=40) + 0.3 * rng.normal(size=(100, 40))
    result = rf.Loris().fit(y, row_covariates=rows, column_covariates=columns).effect_intervals()
    for (_, effect_row), means, x in zip(
        result.iterrows(), (y.mean(axis=1), y.mean(axis=0)), (rows, columns), strict=True
    ):
        fit = sm.OLS(means, sm.add_constant(x.to_numpy())).fit()
        assert effect_row["effect"] == pytest.approx(fit.params[1], abs=0.01)
        assert effect_row["se"] == pytest.approx(fit.bse[1], rel=0.2)


def test_product_standard_error_includes_random_slopes():
    rng = np.random.default_rng(0)
    snow = rng.normal(size=200)
    leaf = rng.normal(size=40)
    y = np.outer(snow, slopes := 0.3 * leaf + 0.5 * rng.normal(size=40)) + rng.normal(
        size=(200, 40)
    )
    fit_arguments = {
        "row_covariates": pd.DataFrame({"snow": snow}),
        "column_covariates": pd.DataFrame({"leaf": leaf}),
    }
    result = rf.Loris().fit(y, products=True, **fit_arguments).effect_intervals().iloc[-1]
    assert result["se"] == pytest.approx(
        sm.OLS(slopes, sm.add_constant(leaf)).fit().bse[1], rel=0.25
    )


def test_standard_errors_are_clustered_by_group():
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(80), 6)
    rows = pd.DataFrame({"school": rng.normal(size=80)[subjects]})
    y = pd.DataFrame(
        {
            "wage": rng.normal(size=80)[subjects] + 0.3 * rng.normal(size=480),
            "hours": rng.normal(size=480),
        }
    )
    result = rf.Loris().fit(y, row_covariates=rows, row_groups=subjects).effect_intervals()
    fit = sm.OLS(y["wage"], sm.add_constant(rows)).fit(
        cov_type="cluster", cov_kwds={"groups": subjects}
    )
    assert result["se"][0] == pytest.approx(fit.bse["school"], rel=0.1)
    assert result.query("kind == 'group'")["se"].isna().all()


def test_intervals_are_reported_except_for_absorbed_effects():
    counts, sites, years = simulate_survey()
    model = rf.Loris(row_effects="free").fit(counts, row_covariates=sites, column_covariates=years)
    result = model.effect_intervals().set_index("name")
    assert result["se"].notna().tolist() == [False, False, False, True]
    assert result.loc["rain", "lower"] < 0.002 < result.loc["rain", "upper"]
    assert "unshrunk" in rf.report.html(model)
    assert rf.Loris().fit(simulate_measurements()).effect_intervals().empty


def test_biplot_colours_groups_and_labels_noise_components():
    model = rf.Loris().fit(mask_at_random(simulate_people()))
    labels = rf.plot.biplot(
        model, create_detached_axes(), groups="sex"
    ).get_legend_handles_labels()[1]
    assert {label.strip() for label in labels} == {"columns", "F", "M", "other rows"}
    model = rf.Loris(interaction_penalty=8).fit(
        mask_at_random(simulate_measurements(300, 30, noise=1))
    )
    assert (model.rank_ > 6, model.clear_rank()) == (True, 2)
    assert (
        "within the noise"
        in rf.plot.biplot(model, create_detached_axes(), components=(2, 3)).get_ylabel()
    )


def test_new_sites_are_predicted_from_covariates_without_bias():
    rng = np.random.default_rng(0)
    sites = pd.DataFrame(rng.normal(size=(160, 3))).add_prefix("x")
    means = np.exp(np.outer(sites["x0"], rng.normal(0, 0.8, 30)) + rng.normal(-1, 1, 30))
    counts = pd.DataFrame(rng.poisson(means)).astype(float)
    model = rf.Loris(covariate_effects="by_column").fit(counts[:80], row_covariates=sites[:80])
    result = model.transform(counts * np.nan, row_covariates=sites).to_numpy()
    assert result[:80].sum() == pytest.approx(counts[:80].to_numpy().sum(), rel=0.01)
    assert np.corrcoef(np.log(result[80:]).ravel(), np.log(means[80:]).ravel())[0, 1] > 0.9
