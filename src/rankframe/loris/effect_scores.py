"""The score and the information of the effects under the factor model, summed over a block."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.blocks import Block
from rankframe.impute.factor.posterior import FactorParameters, FactorPosterior
from rankframe.loris.objective.design import (
    Design,
    as_dense,
    build_row_sum_matrix,
    compute_effect_derivatives,
    compute_row_adjoints,
)


class ScoreSums(NamedTuple):
    """Sums over the rows, with the row parameters integrated out."""

    score: Array
    """The gradient of the log-likelihood, shape `(n_parameters,)`."""
    information: Array
    score_products: Array
    """The sum of the outer products of the rows' scores. With clusters, instead the clusters'
    scores, shape `(n_clusters, n_parameters)`, since a cluster may span blocks."""
    weight_moments: Array
    """The sums of the rows' weights in each parameter and of their squares, `(2, n_parameters)`."""
    feature_moments: Array
    """Each by-column feature's inner products with the factor scores, then with itself."""


def sum_row_weights(block: Block, _: None) -> tuple[None, Array]:
    """Return the sum of the rows' weights, and the number of rows with a positive weight."""
    row_weights = block.row_weights
    return None, np.array([row_weights.sum(), np.count_nonzero(row_weights)])


def sum_scores(
    block: Block,
    _: None,
    parameters: FactorParameters,
    design: Design,
    mean_row_weight: float,
    cluster_map: sparse.sparray | None,
) -> tuple[None, ScoreSums]:
    """Sum over the block's rows. `cluster_map` maps cell features to clusters, if there are any."""
    layout = block.layout
    posterior = FactorPosterior(block, parameters)
    posterior.average_derivatives()
    weights = layout.broadcast_rows(block.row_weights / mean_row_weight)
    information = _compute_information(block, posterior, parameters, design, weights)
    row_scores = compute_row_adjoints(block, design, -posterior.gradient * weights)
    if cluster_map is None:
        score_products = row_scores.T @ row_scores
    else:
        row_sum_matrix = build_row_sum_matrix(layout, np.ones(layout.shape))
        cluster_indicators = (row_sum_matrix @ block.cell_features @ cluster_map).sign()
        score_products = cluster_indicators.T @ row_scores
    parameter_weights = _compute_parameter_weights(block, design, weights)
    features = block.by_column_features * ~block.is_empty_row[:, None]
    factor_scores = posterior.means[:, :-2]
    return None, ScoreSums(
        score=row_scores.sum(axis=0),
        information=information,
        score_products=score_products,
        weight_moments=np.array(
            [parameter_weights.sum(axis=0), (parameter_weights**2).sum(axis=0)]
        ),
        feature_moments=np.c_[features.T @ factor_scores, (features**2).sum(axis=0)],
    )


def _compute_information(
    block: Block,
    posterior: FactorPosterior,
    parameters: FactorParameters,
    design: Design,
    weights: Array,
) -> Array:
    """Compute the information, minus the low-rank terms that the row parameters absorb."""
    curvature = posterior.curvature.copy()
    absorbed_roots = list(posterior.iter_information_roots())
    for family, columns in parameters.likelihood.family_slices:
        if family.is_one_hot:
            # The solvers use a diagonal bound, but inference needs the softmax's diag(p) - pp'.
            probabilities = family.mean(posterior.predict_link_scale()[columns])
            curvature[columns] = probabilities * (block.weights[columns] > 0)
            probability_root = np.zeros_like(curvature)
            probability_root[columns] = curvature[columns]
            absorbed_roots.append(probability_root)
    # Only the Hessian is used, so the gradient argument is arbitrary. The infinite ridges disable
    # the elimination of the row effects, which `absorbed_roots` include.
    row_ridges = np.full(block.layout.n_rows, np.inf)
    sums = compute_effect_derivatives(block, design, curvature, curvature * weights, row_ridges)
    _, hessian = design.build_quadratic(sums)
    information = as_dense(hessian)
    for root in absorbed_roots:
        adjoints = compute_row_adjoints(block, design, root * np.sqrt(weights))
        information -= adjoints.T @ adjoints
    return information


def _compute_parameter_weights(block: Block, design: Design, weights: Array) -> Array:
    """Compute each row's weight in each parameter, shape `(n_rows, n_parameters)`.

    It is the row's total weight times the square of its mean absolute feature.
    """
    absolute_design = replace(design, basis_matrix=abs(design.basis_matrix))
    absolute_block = replace(
        block,
        row_features=abs(block.row_features),
        by_column_features=abs(block.by_column_features),
        cell_features=None if block.cell_features is None else abs(block.cell_features),
    )
    observed_weights = weights * (block.weights > 0)
    feature_sums = compute_row_adjoints(absolute_block, absolute_design, observed_weights)
    return divide_or_default(feature_sums**2, block.layout.sum_by_row(observed_weights)[:, None])
