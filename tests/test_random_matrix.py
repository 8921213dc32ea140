import numpy as np
import pytest
from scipy import integrate, stats

import rankframe as rf
from rankframe import random_matrix as rm


@pytest.mark.parametrize("beta", [0.1, 0.5, 1.0])
def test_marchenko_pastur_matches_spectrum_of_large_matrix(beta):
    distribution = rm.marchenko_pastur(beta)
    noise = np.random.default_rng(0).standard_normal((600, int(600 * beta)))
    assert stats.kstest(np.linalg.svdvals(noise) ** 2 / 600, distribution.cdf).statistic < 0.06
    low, high = distribution.support()
    assert integrate.quad(distribution.pdf, low, 1.2)[0] == pytest.approx(
        distribution.cdf(1.2), abs=1e-6
    )
    np.testing.assert_allclose(
        distribution.cdf(distribution.ppf([0.01, 0.5, 0.99])), [0.01, 0.5, 0.99]
    )
    for power in range(5):
        moment = integrate.quad(lambda x, power=power: x**power * distribution.pdf(x), low, high)[0]
        assert distribution.moment(power) == pytest.approx(moment, rel=1e-5)


def test_bounds_hold_and_the_sharp_one_is_close():
    noise = np.random.default_rng(0).standard_normal((500, 60, 15))
    values = np.linalg.svdvals(noise)
    largest_values = values[:, 0]
    assert largest_values.mean() < rm.davidson_szarek_bound(60, 15) < 1.1 * largest_values.mean()
    assert (
        np.quantile(largest_values, 0.9)
        < rm.concentration_bound(60, 15, 0.9)
        < rm.net_bound(60, 15, 0.9)
    )
    assert np.quantile(
        np.abs(largest_values - largest_values.mean()), 0.9
    ) < rm.concentration_radius(0.9)
    assert np.quantile(np.abs(values**2 - 60).max(axis=1), 0.9) < rm.net_gram_bound(60, 15, 0.9)
    projected = 2 * np.linalg.svdvals(noise[:, :9])[:, 0].mean()
    assert projected < rm.projected_noise_bound(9, 15, 2) < 1.15 * projected
    assert (largest_values**2 > rm.rank_penalty(60, 15)).mean() < 0.02


@pytest.mark.parametrize("shape", [(40, 40), (200, 15), (15, 200)])
@pytest.mark.parametrize("rank", [0, 3, 10])
def test_noise_level_is_unbiased_by_low_rank_signal(shape, rank):
    rng = np.random.default_rng(0)
    signal = 20 * rng.standard_normal((shape[0], rank)) @ rng.standard_normal((rank, shape[1]))
    values = np.linalg.svdvals(signal + 2 * rng.standard_normal(shape))
    assert rm.noise_level(values, shape) == pytest.approx(2, rel=0.07)


def test_risk_bounds_match_worked_values():
    assert rm.fixed_rank_loss_bound(2, 3, bias=1) == 9 + 12 * 2 * 9
    assert rm.fixed_rank_risk_bound(2, 9, 16, 2, bias=1) == pytest.approx(9 + 36 * 2 * 49 * 4)
    assert rm.rank_selection_rate(2, 9, 16, 2, bias=1) == 1 + 2 * 25 * 4
    assert rm.row_sparse_rate(3, np.e**2, 16, 2) == pytest.approx(3 * 18 * 4)
    assert rm.sparse_low_rank_rate(2, 3, 3, 16, 2) == pytest.approx((38 + 3) * 4)
    assert rm.nuclear_norm_loss_bound(2, 3, 9, 16, 1, 2) == pytest.approx(5.828 * 72 * 49, 1e-3)
    assert rm.nuclear_norm_probability(9, 16, 1.2) == pytest.approx(1 - np.exp(-0.5))
    assert rm.net_bound(4, 25, 1 - np.exp(-4)) == pytest.approx(2 + 25 + 1)


def test_invalid_arguments_raise_input_error():
    with pytest.raises(rf.InputError, match="all 5 singular values"):
        rm.noise_level([3, 2], (9, 5))
    with pytest.raises(rf.InputError, match="probability=95"):
        rm.concentration_bound(9, 5, 95)
