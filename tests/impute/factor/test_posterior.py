"""The row posterior of the factor model."""

import numpy as np
import pytest

import rankframe as rf
from rankframe.impute.factor.posterior import FactorPosterior
from rankframe.impute.factor.training import FactorTrainer

CACHED_MOMENTS = ("covariances", "second_moments", "variances")


@pytest.fixture(scope="module")
def block_and_parameters():
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.exp(1 + 0.5 * rng.normal(size=(60, 2)) @ rng.normal(size=(2, 8))))
    fit = rf.Loris("poisson", interaction_penalty=10.0).fit(counts).convex_fit_
    trainer = FactorTrainer(fit.problem, fit.penalty, fit.solution.iterate)
    return fit.problem.blocks.blocks[0], trainer.fit(should_stop_early=True)


@pytest.mark.parametrize(
    "update", [FactorPosterior.take_newton_step, FactorPosterior.average_derivatives]
)
def test_cached_moments_are_invalidated_when_means_change(block_and_parameters, update):
    posterior = FactorPosterior(*block_and_parameters)
    moments_before = {name: getattr(posterior, name) for name in CACHED_MOMENTS}
    update(posterior)
    expected = FactorPosterior(*block_and_parameters)
    update(expected)

    for name in CACHED_MOMENTS:
        assert not np.array_equal(getattr(posterior, name), moments_before[name]), name
        np.testing.assert_array_equal(getattr(posterior, name), getattr(expected, name), name)
