"""The Kalman smoother against dense Gaussian conditioning."""

import numpy as np
import pytest

from rankframe._linalg.simd import FLOAT32_WIDTH
from rankframe.count_model.kalman import LatentProcess, run_kalman_smoother, to_float32


def test_kalman_smoother_matches_gaussian_conditioning():
    rng = np.random.default_rng(0)
    times = np.array([0, 1, 2, 4.5, 5, 9])
    cell_count = len(times)
    loadings = rng.normal(size=(cell_count, 4))
    variances = rng.gamma(2, size=(1, 4, FLOAT32_WIDTH))
    decay_rates = rng.random((1, 2, FLOAT32_WIDTH))
    factors = rng.gamma(1, size=(2, cell_count, FLOAT32_WIDTH))
    factors[:, 3] = 0
    process = LatentProcess(*map(to_float32, (times, loadings, variances, decay_rates)))
    out = np.empty((3, cell_count, FLOAT32_WIDTH), np.float32)

    divergences = run_kalman_smoother(
        np.array([0, cell_count]), np.arange(cell_count), process, to_float32(factors), out
    )

    lags = np.abs(times[:, None] - times)
    for lane in range(FLOAT32_WIDTH):
        precisions, shifts = factors[..., lane]
        decays = np.exp(-lags[..., None] * np.r_[0, 0, decay_rates[0, :, lane]])
        prior = np.einsum("ia,ja,a,ija->ij", loadings, loadings, variances[0, :, lane], decays)
        covariance = np.linalg.inv(np.linalg.inv(prior) + np.diag(precisions))
        mean = covariance @ shifts
        score = np.linalg.solve(prior, mean)
        ratio = np.linalg.solve(prior, covariance)
        log_determinant = np.linalg.slogdet(ratio).logabsdet
        divergence = (np.trace(ratio) - cell_count + mean @ score - log_determinant) / 2
        expected = [mean, np.diag(covariance), score]
        np.testing.assert_allclose(out[..., lane], expected, rtol=1e-3, atol=1e-4)
        assert divergences[0, lane] == pytest.approx(divergence, rel=1e-4)
