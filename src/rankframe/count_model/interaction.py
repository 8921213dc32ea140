"""The low-rank interaction: latent factors over the columns, which many sites share.

As in LORIS, the loadings have a ridge penalty under a kernel of time. The sites' factor scores are
integrated out, so a component is kept only if it raises the marginal likelihood, and it is then
hardly shrunk.
"""

from typing import NamedTuple, Self

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe.count_model.hyperparameters import HYPERPARAMETERS
from rankframe.loris.objective.timeline import Timeline

MIN_COLUMNS = 3


class ScoreMoments(NamedTuple):
    """Sums over sites, of the score u: the log likelihood's gradient in the site's log means."""

    cross_products: Array
    """Of u u'."""
    norm_fourth_moment: float
    """Of |u|^4."""
    column_fourth_moments: Array
    """Of each entry's fourth power."""

    @classmethod
    def from_scores(cls, scores: Array) -> Self:
        squared_norms = (scores**2).sum(axis=1)
        return cls(scores.T @ scores, float((squared_norms**2).sum()), (scores**4).sum(axis=0))


def _build_noise_edge(timeline: Timeline, information: Array, moments: ScoreMoments) -> Array:
    """Return the matrix that the scores' cross-products must exceed along a component.

    Noise alone raises the largest eigenvalue by a margin of order sqrt(columns / sites). A column's
    sites are counted by their information, from the fourth moment of a normal score, which is 3.
    """
    aspect_ratios = divide_or_default(
        len(information) * moments.column_fourth_moments, 3 * np.diag(moments.cross_products) ** 2
    )
    margin_roots = aspect_ratios**0.25
    margins = HYPERPARAMETERS.noise_edge_margin * np.outer(margin_roots, margin_roots)
    kernel = timeline.build_correlation_matrix(HYPERPARAMETERS.loading_time_scale)
    return information * (1 + margins) + HYPERPARAMETERS.loading_penalty * np.linalg.inv(kernel)


def update_loadings(
    loadings: Array, timeline: Timeline, information: Array, moments: ScoreMoments
) -> Array:
    """Take a Fisher scoring step for `loadings @ loadings.T`, and return columns x new rank.

    The step is towards the directions in which the scores vary more than `information` predicts.
    """
    column_count = len(loadings)
    if column_count < MIN_COLUMNS or not moments.norm_fourth_moment:
        return loadings
    effective_site_count = np.trace(moments.cross_products) ** 2 / moments.norm_fourth_moment
    noise_edge = _build_noise_edge(timeline, information, moments)
    # A constant component would duplicate the sites' random intercepts.
    contrasts = np.linalg.qr(np.ones((column_count, 1)), "complete").Q[:, 1:]
    edge_root = np.linalg.cholesky(contrasts.T @ noise_edge @ contrasts)
    whitening = np.linalg.solve(edge_root, contrasts.T)
    whitened_products = whitening @ moments.cross_products @ whitening.T
    whitened_loadings = edge_root.T @ contrasts.T @ loadings

    largest_eigenvalue = np.linalg.eigvalsh(whitened_products)[-1]
    step_size = HYPERPARAMETERS.loading_step_size / max(largest_eigenvalue / 2, 1)
    covariance = whitened_loadings @ whitened_loadings.T / effective_site_count
    covariance += step_size * (whitened_products - np.eye(column_count - 1))
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    retained = np.flatnonzero(eigenvalues > HYPERPARAMETERS.min_component_eigenvalue)
    retained = retained[-HYPERPARAMETERS.max_rank :]
    scales = np.sqrt(eigenvalues[retained] * effective_site_count)
    return whitening.T @ eigenvectors[:, retained] * scales
