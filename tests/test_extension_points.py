"""A family, a term and a predictor from outside the package, as docs/architecture.md describes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import rankframe as rf
from rankframe.impute.protocol import Prediction
from rankframe.loris.objective.families import FAMILIES
from rankframe.loris.solvers.rows import predict_link_scale

GLM = {"interaction_penalty": np.inf, "effect_penalty": 0, "row_effects": None, "tol": 1e-10}
RNG = np.random.default_rng(0)
X = pd.DataFrame({"dose": RNG.normal(size=400)})


@pytest.fixture
def exponential():
    @dataclass(frozen=True)
    class Exponential(rf.Family):
        name = "exponential"
        domain = rf.Family.Domain(1e-300, noun="a waiting time")

        def terms(self, y, x, weights):
            curvature = weights * y * np.exp(-x)
            return self.Terms(curvature + weights * x, weights - curvature, curvature)

        def constant(self, y):
            return -1 - np.log(np.where(y > 0, y, 1))

        def draw(self, x, dispersion, rng):
            return rng.exponential(np.exp(x))

    yield
    del FAMILIES["exponential"]


@pytest.mark.usefixtures("exponential")
def test_custom_family_is_fitted_tuned_sampled_and_validated():
    times = RNG.exponential(np.exp(0.7 * X.to_numpy() + [0, 0, 0]))
    model = rf.Loris("exponential", column_effects=None, **GLM).fit(times, row_covariates=X)
    design = sm.add_constant(np.repeat(X["dose"], 3))
    family = sm.families.Gamma(sm.families.links.Log())
    expected = sm.GLM(times.ravel(), design, family).fit().params["dose"]
    assert model.effects_["effect"][0] == pytest.approx(expected, rel=1e-4)

    table = pd.DataFrame({"wait": times[:, 0], "again": times[:, 1]}).join(X)
    table.loc[::4, "wait"] = np.nan
    model = rf.Loris({"wait": "exponential"}).fit(table)
    assert model.columns_["family"]["wait"] == "exponential"
    assert np.corrcoef(np.log(model.impute()["wait"][::4]), X["dose"][::4])[0, 1] > 0.7
    assert (model.sample(1)[0]["wait"] > 0).all()
    with pytest.raises(rf.InputError, match="-1 is not a waiting time"):
        model.transform(table.assign(wait=-1))


class SlopeByColumn(rf.Term):
    """An effect of one row covariate on each column."""

    kind = "slope"
    side = "level"
    n_features = 1

    def effects(self, schema):
        for j, label in enumerate(schema.labels):
            yield self.Effect("dose", 0, schema.link_units[1][j], [j], column=label)

    def features(self, partition, cells):
        return partition.table[["dose"]].to_numpy()


def test_custom_term_is_fitted_reported_and_used_for_new_rows():
    table = X.join(pd.DataFrame(X.to_numpy() * [2, -300, 0] + RNG.normal(size=(400, 3))))
    model = rf.Loris({"dose": "passthrough"}, **GLM).fit(table, terms=[SlopeByColumn()])
    slopes, intercepts = np.polyfit(X["dose"], table[[0, 1, 2]], 1)
    np.testing.assert_allclose(model.effects_.query("kind == 'slope'")["effect"], slopes, rtol=1e-4)
    new = pd.DataFrame([[5.0, *[np.nan] * 3]], columns=table.columns)
    np.testing.assert_allclose(
        model.strip().transform(new).iloc[0, 1:], intercepts + 5 * slopes, rtol=1e-4
    )
    assert "Heat map" in rf.report.html(model)


class Doubled:
    def __init__(self, fit):
        self.shift = np.log(2)

    def predict(self, block, rows, model):
        return Prediction(predict_link_scale(block, rows, model) + self.shift)


def test_custom_predictor_changes_only_the_imputed_values():
    counts = rf.datasets.waterbirds(30, 8).counts
    model = rf.Loris(refine=Doubled).fit(counts)
    np.testing.assert_allclose(model.impute(), counts.fillna(2 * model.fitted()))
