"""The Bayesian factor model against scikit-learn's maximum likelihood factor analysis."""

import numpy as np
from sklearn.decomposition import FactorAnalysis

import rankframe as rf
from rankframe.impute.factor.posterior import FactorPosterior
from rankframe.impute.factor.training import FactorTrainer


def test_factor_model_matches_factor_analysis_on_a_tall_table():
    rng = np.random.default_rng(0)
    noise_deviations = np.linspace(0.4, 1.2, 12)
    table = rng.normal(size=(3000, 2)) @ rng.normal(size=(2, 12))
    table += noise_deviations * rng.normal(size=table.shape)
    fit = rf.Loris("gaussian", interaction_penalty=90.0, standardize=False).fit(table).convex_fit_
    trainer = FactorTrainer(fit.problem, fit.penalty, fit.solution.iterate)
    for _ in range(300):
        trainer.sweep()
    model = trainer.model
    expected = FactorAnalysis(2, tol=1e-9, max_iter=5000, svd_method="lapack").fit(table)

    assert model.rank == 2
    np.testing.assert_allclose(model.dispersion, expected.noise_variance_, rtol=0.02)
    loadings = model.loadings
    expected_covariance = expected.components_.T @ expected.components_
    np.testing.assert_allclose(loadings @ loadings.T, expected_covariance, atol=0.02)
    posterior_means = np.hstack(
        [FactorPosterior(block, model).predict_link_scale() for block in fit.problem.blocks.blocks]
    )
    expected_means = expected.transform(table) @ expected.components_ + expected.mean_
    assert np.linalg.norm(posterior_means.T - expected_means) < 0.01 * np.linalg.norm(table)
