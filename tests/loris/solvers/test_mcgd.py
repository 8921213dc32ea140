"""Mixed coordinate gradient descent against the Newton solver."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning

import rankframe as rf
from tests.loris.solvers.low_rank import simulate_low_rank


def simulate_table(family):
    rng = np.random.default_rng(0)
    signal = simulate_low_rank(rng, (40, 12), rank=2)
    tables = {
        "gaussian": signal + rng.normal(size=signal.shape),
        "bernoulli": rng.random(signal.shape) < expit(2 * signal),
        "poisson": rng.poisson(np.exp(0.5 + 0.4 * signal)),
    }
    return np.where(rng.random(signal.shape) < 0.2, np.nan, tables[family])


@pytest.mark.parametrize(
    ("family", "penalty"), [("gaussian", 7.0), ("bernoulli", 2.5), ("poisson", 7.0)]
)
def test_mcgd_converges_to_newton_optimum_at_rate_one_over_t(family, penalty):
    table = simulate_table(family)
    groups = np.arange(len(table)) % 2
    settings = {
        "interaction_penalty": penalty,
        "effect_penalty": 2.0,
        "row_effects": None,
        "column_effects": "free",
        "standardize": False,
    }
    newton_model = rf.Loris(family, tol=1e-8, **settings).fit(table, row_groups=groups)
    mcgd_model = rf.Loris(family, solver="mcgd", max_iter=401, tol=1e-7, **settings)
    with pytest.warns(ConvergenceWarning, match="gap of"):
        mcgd_model.fit(table, row_groups=groups)
    suboptimality = mcgd_model.objective_history_ / newton_model.objective_ - 1
    assert newton_model.interaction_.rank >= 2
    assert suboptimality[0] > 0.02
    assert np.all(np.diff(suboptimality) < 1e-9)
    # At the rate 1/t, the reciprocal increases linearly. At a slower rate its increments shrink.
    increments = np.diff(1 / suboptimality[[100, 200, 300, 400]])
    assert increments.min() > 0.75 * increments[0] > 0
    final_suboptimality = mcgd_model.objective_ / newton_model.objective_ - 1
    assert -1e-8 < final_suboptimality < min(5e-3, mcgd_model.gap_)


@pytest.mark.parametrize("max_iter", [1, 3])
def test_mcgd_iteration_count_does_not_exceed_max_iter(max_iter):
    model = rf.Loris("gaussian", interaction_penalty=3.0, solver="mcgd", max_iter=max_iter)
    with pytest.warns(ConvergenceWarning, match="gap of"):
        model.fit(simulate_table("gaussian"))
    assert model.n_iter_ == len(model.objective_history_) == max_iter
    # The last iteration takes its step too.
    assert model.objective_ < model.objective_history_[-1]
