"""The largest singular values of H = G K^(1/2), the gradient under the column kernel.

The operator norm gives the duality gap, and the singular vectors are the candidates for new
components.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe.loris.solvers.lanczos import BlockLanczos, compute_top_eigenpairs
from rankframe.loris.solvers.passes import (
    GradientSums,
    compute_gradient_gram,
    multiply_gradient_gram,
)
from rankframe.loris.solvers.problem import Problem
from rankframe.loris.solvers.state import SolverState

# Up to this many columns, H'H is always formed and decomposed.
MAX_ALWAYS_EXACT_COLUMNS = 256
# With sparse storage and more columns than this, Lanczos is used unless the rank is very high.
MAX_SPARSE_EXACT_COLUMNS = 1500
# The minimum block size of Lanczos.
PROBE_COUNT = 12
# The relative tolerance of the top eigenvalue if the caller sets none, and its lower limit.
DEFAULT_LANCZOS_TOL = 0.01
MIN_LANCZOS_TOL = 1e-6
# A direction is accepted for a new component once its eigenvalue is certain to exceed the squared
# penalty by this factor.
NEW_COMPONENT_EIGENVALUE_RATIO = 1.05


@dataclass(frozen=True)
class GradientSpectrum:
    operator_norm: float
    """|H|_op, or a probabilistic upper bound on it."""
    singular_values: Array
    """The largest singular values orthogonal to the current loadings, in descending order."""
    basis: Array
    """An orthonormal basis of the whitened loadings, followed by the right singular vectors of
    `singular_values`. Shape `(n_columns, rank + len(singular_values))`."""
    gram_image: Array
    """H'H @ `basis[:, :rank]`."""
    multiply_gram: Callable[[Array], Array]
    """Multiplies any other vectors by H'H."""
    curvature: Array
    """Each column's mean curvature of the loss, weighted towards rows with a large gradient."""


class _GramDecomposition(NamedTuple):
    """The top eigenpairs of H'H in the complement of a deflated subspace."""

    eigenvalues: Array
    eigenvectors: Array
    squared_operator_norm: float
    """The top eigenvalue without deflation."""
    deflated_image: Array
    """H'H times the basis of the deflated subspace."""
    multiply_gram: Callable[[Array], Array]
    sums: GradientSums


def compute_gradient_spectrum(
    state: SolverState, count: int, tol: float | None, *, should_deflate: bool = True
) -> GradientSpectrum:
    """Compute `count` singular values: exactly for a narrow table, by Lanczos for a wide one.

    Lanczos stops once the norm is known to the relative tolerance `tol`, or is certain to be below
    the penalty. With `tol=None` it only searches for new components, and `operator_norm` is not a
    bound. With `should_deflate=False`, the span of the current loadings is not excluded.
    """
    column_count = state.problem.n_columns
    if should_deflate:
        deflated_basis = np.linalg.qr(state.whitened_loadings).Q
    else:
        deflated_basis = np.zeros((column_count, 0))
    rank = deflated_basis.shape[1]
    count = min(count, column_count - rank)
    if state.pass_config.should_compute_gram or _should_form_gram(state.problem, rank):
        decomposition = _decompose_exactly(state, deflated_basis, count)
    else:
        decomposition = _decompose_by_lanczos(state, deflated_basis, count, tol)
    sums = decomposition.sums
    return GradientSpectrum(
        operator_norm=np.sqrt(max(decomposition.squared_operator_norm, 0)),
        singular_values=np.sqrt(np.maximum(decomposition.eigenvalues, 0)),
        basis=np.c_[deflated_basis, decomposition.eigenvectors],
        gram_image=decomposition.deflated_image,
        multiply_gram=decomposition.multiply_gram,
        curvature=divide_or_default(sums.curvature, sums.squared_norm, 1.0),
    )


def _should_form_gram(problem: Problem, rank: int) -> bool:
    """Return whether forming and decomposing G'G costs no more than a few sweeps."""
    column_count = problem.n_columns
    if column_count <= MAX_ALWAYS_EXACT_COLUMNS or 4 * (rank + PROBE_COUNT) > column_count:
        return True
    if problem.totals.dense_row_count == problem.n_rows:
        return column_count <= min(problem.n_rows, MAX_ALWAYS_EXACT_COLUMNS + 20 * rank)
    is_affordable = column_count**3 <= 100 * rank * problem.totals.cell_count
    return is_affordable and column_count <= MAX_SPARSE_EXACT_COLUMNS


def _decompose_exactly(state: SolverState, deflated_basis: Array, count: int) -> _GramDecomposition:
    sums = state.sums.gradient_sums
    if sums is None:
        _, sums = state.problem.blocks.map(
            compute_gradient_gram, state.iterate.row_parameters, state.column_parameters
        )
    kernel = state.penalty.kernel
    gram = kernel.apply_power(0.5, kernel.apply_power(0.5, sums.gram).T)
    deflated_image = gram @ deflated_basis
    # Project out the deflated subspace on the right, then on the left.
    projected_gram = gram - deflated_image @ deflated_basis.T
    projected_gram = projected_gram - deflated_basis @ (deflated_basis.T @ projected_gram)
    eigenvalues, eigenvectors = compute_top_eigenpairs(projected_gram, count)
    return _GramDecomposition(
        eigenvalues=eigenvalues,
        eigenvectors=eigenvectors,
        squared_operator_norm=float(np.linalg.eigvalsh(gram)[-1]),
        deflated_image=deflated_image,
        multiply_gram=partial(np.matmul, gram),
        sums=sums,
    )


def _decompose_by_lanczos(
    state: SolverState, deflated_basis: Array, count: int, tol: float | None
) -> _GramDecomposition:
    column_count, rank = deflated_basis.shape
    block_size = max(count, PROBE_COUNT)
    random_probes = np.random.default_rng(rank).standard_normal((column_count, block_size))
    lanczos = BlockLanczos(deflated_basis, random_probes)
    # The first pass also multiplies the deflated basis and sums the curvature.
    sums = _run_gram_pass(
        state, np.c_[lanczos.extend_basis(), deflated_basis], should_sum_curvature=True
    )
    image, deflated_image = np.hsplit(sums.gram, [block_size])
    squared_penalty = state.penalty.interaction**2
    # With few observed cells the gradient is noisy, so its directions take longer to find.
    min_steps = 1 if state.problem.totals.dense_row_count else 2
    for step in range(lanczos.max_steps):
        if step:
            image = _multiply_gram(state, lanczos.extend_basis())
        ritz_values, residual_norm = lanczos.update_ritz_pairs(image, max(count, 1))
        top_value = ritz_values[0]
        upper_bound = top_value + residual_norm
        if step:
            # From random probes the top Ritz value increases towards its limit. After k further
            # steps, the limit is very unlikely to exceed it by the factor 1 + 3 / k^2.
            probable_bound = upper_bound * (1 + 3 / step**2)
            if probable_bound < squared_penalty < np.inf:
                upper_bound = probable_bound
                break
        if step >= min_steps:
            # New components need not be exact, unlike a norm that is requested alone (count=1).
            lower_bound = top_value - residual_norm
            if count > 1 and lower_bound > squared_penalty * NEW_COMPONENT_EIGENVALUE_RATIO:
                break
            if tol is None and rank and upper_bound < squared_penalty:
                break
        relative_tol = max(tol or DEFAULT_LANCZOS_TOL, MIN_LANCZOS_TOL)
        if rank and step >= 3:
            # The top value need only be known well within its distance from the squared penalty.
            relative_distance = abs(1 - top_value / squared_penalty)
            relative_tol = max(relative_tol, min(0.1 * relative_distance, DEFAULT_LANCZOS_TOL))
        if residual_norm <= relative_tol * top_value:
            break
    return _GramDecomposition(
        eigenvalues=ritz_values[:count],
        eigenvectors=lanczos.compute_ritz_vectors()[:, :count],
        squared_operator_norm=_bound_top_eigenvalue(deflated_basis, deflated_image, upper_bound),
        deflated_image=deflated_image,
        multiply_gram=partial(_multiply_gram, state),
        sums=sums,
    )


def _bound_top_eigenvalue(
    deflated_basis: Array, deflated_image: Array, complement_bound: float
) -> float:
    """Bound the top eigenvalue of H'H, given a bound in the complement of `deflated_basis`."""
    deflated_block = deflated_basis.T @ deflated_image
    coupling = np.linalg.qr(deflated_image - deflated_basis @ deflated_block).R
    complement_block = complement_bound * np.eye(deflated_basis.shape[1])
    majoriser = np.block([[deflated_block, coupling.T], [coupling, complement_block]])
    return max(complement_bound, np.linalg.eigvalsh(majoriser).max(initial=0))


def _run_gram_pass(
    state: SolverState, vectors: Array, *, should_sum_curvature: bool
) -> GradientSums:
    """Run the pass whose `gram` is H'H @ `vectors`."""
    kernel = state.penalty.kernel
    _, sums = state.problem.blocks.map(
        multiply_gradient_gram,
        state.iterate.row_parameters,
        state.column_parameters,
        kernel.apply_power(0.5, vectors),
        should_sum_curvature,
    )
    return sums._replace(gram=kernel.apply_power(0.5, sums.gram))


def _multiply_gram(state: SolverState, vectors: Array) -> Array:
    return _run_gram_pass(state, vectors, should_sum_curvature=False).gram
