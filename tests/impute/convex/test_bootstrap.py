"""Multiple imputation from the convex fit is centred on that fit, and calibrated."""

import numpy as np
import pandas as pd
import pytest

import rankframe as rf
from tests.loris.samples import mask_at_random, simulate_measurements

# A value that is exchangeable with 19 draws lies within their range with probability 0.9.
DRAW_COUNT = 19


def compute_coverage(truth, draws):
    return np.mean((draws.min(axis=0) <= truth) & (truth <= draws.max(axis=0)))


def test_count_draws_follow_the_convex_fit_even_where_it_is_shrunk():
    survey = rf.datasets.waterbirds(60, 10)
    is_missing = survey.counts.isna().to_numpy()
    # This penalty pulls all sites together, so the fit is far from the other models'.
    model = rf.Loris(refine=None, interaction_penalty=np.inf, row_penalty=3000.0)
    expected = model.fit(survey.counts).impute().to_numpy()
    state_space = rf.Loris().fit(survey.counts).impute().to_numpy()
    means = np.mean(model.sample(60), axis=0)

    def compute_distance(imputed):
        return np.median(np.abs(np.log(means[is_missing] / imputed[is_missing])))

    assert compute_distance(expected) < 0.15 < 0.4 < compute_distance(state_space)


def test_overdispersed_counts_and_their_yearly_sums_are_covered():
    cell_coverages = []
    sum_coverages = []
    for seed in range(4):
        survey = rf.datasets.waterbirds(80, 12, random_state=seed)
        truth = survey.complete.to_numpy()
        is_missing = survey.counts.isna().to_numpy()
        draws = np.array(rf.Loris(refine=None).fit(survey.counts).sample(DRAW_COUNT))
        cell_coverages.append(compute_coverage(truth[is_missing], draws[:, is_missing]))
        sum_coverages.append(compute_coverage(truth.sum(axis=0), draws.sum(axis=1)))
    assert np.mean(cell_coverages) == pytest.approx(0.9, abs=0.04)
    assert np.mean(sum_coverages) > 0.8


@pytest.mark.parametrize("shape", [(400, 8), (60, 60)])
def test_gaussian_cells_are_covered(shape):
    truth = simulate_measurements(*shape, noise=0.7)
    table = mask_at_random(truth, 0.3)
    is_missing = table.isna().to_numpy()
    model = rf.Loris(refine=None).fit(table)
    assert model.rank_ >= 2
    draws = np.array(model.sample(DRAW_COUNT))[:, is_missing]
    assert compute_coverage(truth.to_numpy()[is_missing], draws) == pytest.approx(0.9, abs=0.04)


def test_year_without_observations_has_the_uncertainty_of_its_effect():
    rng = np.random.default_rng(0)
    means = np.exp(rng.normal(3, 0.5, (100, 1)) + rng.normal(0, 0.3, 15))
    counts = pd.DataFrame(rng.poisson(means), columns=range(2001, 2016)).astype(float)
    counts[2008] = np.nan
    totals = [table[2008].sum() for table in rf.Loris(refine=None).fit(counts).sample(40)]
    assert 0.15 < np.std(np.log(totals)) < 0.8
