"""Adding, dropping and rotating components of the interaction, from the gradient's spectrum.

A component is *strong* if alternating sweeps find its direction quickly, and otherwise *weak*.
"""

from dataclasses import replace

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe.loris.solvers.alternating_descent import (
    MAX_CHOLESKY_RANK,
    MAX_GRAM_COLUMNS,
    AlternatingDescent,
)
from rankframe.loris.solvers.gradient_spectrum import PROBE_COUNT, GradientSpectrum
from rankframe.loris.solvers.problem import Iterate
from rankframe.loris.solvers.state import SolverState

# The number of sweeps until the next update, once no component appears to be missing.
STABLE_RANK_CHECK_INTERVAL = 6
# The same after an update that changed nothing. It doubles with each further such update.
INITIAL_BACKOFF_INTERVAL = 8
# The interval between proximal steps doubles, up to this limit, if one fails to halve the gap.
MAX_PROXIMAL_INTERVAL = 16
# The length of the proximal step is multiplied by these factors after a success and a failure.
STEP_INCREASE_FACTOR = 1.3
STEP_DECREASE_FACTOR = 0.4
MIN_STEP_LENGTH = 0.05
MAX_PROXIMAL_ATTEMPTS = 2
# A new component's singular value must exceed the penalty by this fraction of `tol`, relatively.
MIN_EXCESS_FRACTION = 0.3
# New components must predict at least this fraction of the last sweep's decrease.
MIN_DECREASE_FRACTION = 0.3


class RankAdapter:
    """Schedules and applies the updates of the components, backing off after small improvements."""

    def __init__(self, descent: AlternatingDescent, tol: float) -> None:
        self._descent = descent
        self._tol = tol
        self._sweeps_until_update = 0
        self._backoff_interval = INITIAL_BACKOFF_INTERVAL
        self._proximal_interval = 1
        self._step_length = 1.0
        self._last_proximal_gap = np.inf

    @property
    def max_new_components(self) -> int:
        """The maximum number of components that one update may add."""
        return max(PROBE_COUNT, self._descent.state.iterate.rank // 2)

    @property
    def _is_small_problem(self) -> bool:
        """Whether every sweep computes G'G anyway, and takes exact Newton steps."""
        return (
            self._descent.problem.n_columns <= MAX_GRAM_COLUMNS
            and self._descent.state.iterate.rank < MAX_CHOLESKY_RANK
        )

    def advance_schedule(self) -> bool:
        """Return whether an update is due. Call this once before each sweep."""
        self._sweeps_until_update -= 1
        return self._sweeps_until_update <= 0 or self._is_small_problem

    def update_components(
        self, spectrum: GradientSpectrum, gap: float, sweep_decrease: float
    ) -> bool:
        """Take a proximal step or else add components, and return whether the iterate changed.

        No component is added if a sweep, which last achieved `sweep_decrease`, promises more.
        """
        state = self._descent.state
        max_rank = state.iterate.rank + self.max_new_components
        if not self._is_small_problem and self._try_proximal_step(spectrum):
            self._schedule_after_proximal_step(spectrum, gap, max_rank)
            return True
        extended = _add_components(state, spectrum, self._tol, sweep_decrease)
        if extended is None:
            self._sweeps_until_update = self._backoff_interval
            self._backoff_interval *= 2
            return False
        self._descent.restart(extended)
        self._sweeps_until_update = 1 if extended.rank == max_rank else STABLE_RANK_CHECK_INTERVAL
        self._backoff_interval = INITIAL_BACKOFF_INTERVAL
        return True

    def _try_proximal_step(self, spectrum: GradientSpectrum) -> bool:
        """Try a proximal step at the last successful length, then at a shorter one."""
        state = self._descent.state
        strong_count = _count_strong_components(state, spectrum)
        if strong_count == state.iterate.rank:
            return False
        basis, gram = _build_weak_subspace(spectrum, strong_count)
        for _ in range(MAX_PROXIMAL_ATTEMPTS):
            candidate = _compute_proximal_step(
                state, spectrum, strong_count, basis, gram, self._step_length
            )
            if self._descent.try_restart(candidate):
                self._step_length = min(STEP_INCREASE_FACTOR * self._step_length, 1)
                return True
            self._step_length = max(STEP_DECREASE_FACTOR * self._step_length, MIN_STEP_LENGTH)
        return False

    def _schedule_after_proximal_step(
        self, spectrum: GradientSpectrum, gap: float, max_rank: int
    ) -> None:
        state = self._descent.state
        rank = state.iterate.rank
        if gap > self._last_proximal_gap / 2 and rank < max_rank:
            self._proximal_interval = min(2 * self._proximal_interval, MAX_PROXIMAL_INTERVAL)
        self._last_proximal_gap = gap
        if rank < max_rank and _count_strong_components(state, spectrum) == rank:
            self._sweeps_until_update = STABLE_RANK_CHECK_INTERVAL
        else:
            self._sweeps_until_update = self._proximal_interval


def _count_strong_components(state: SolverState, spectrum: GradientSpectrum) -> int:
    """Count the components that are twice as large as any direction orthogonal to the loadings.

    The size of a component is the singular value that the gradient would have without it.
    """
    penalty = state.penalty.interaction
    component_sizes = penalty + spectrum.curvature @ state.iterate.loadings**2
    max_orthogonal_size = min(spectrum.singular_values.max(initial=0), penalty)
    return int(np.sum(component_sizes > 2 * max_orthogonal_size))


def _compute_directions(
    state: SolverState, spectrum: GradientSpectrum, basis: Array
) -> tuple[Array, Array]:
    """Return the whitened `basis` as loadings, and the estimated loss curvature along each."""
    directions = state.penalty.kernel.apply_power(0.5, basis)
    return directions, spectrum.curvature @ directions**2


def _add_components(
    state: SolverState, spectrum: GradientSpectrum, tol: float, sweep_decrease: float
) -> Iterate | None:
    """Add the directions whose singular value exceeds the penalty.

    Returns None if there are none, or if they predict much less than `sweep_decrease`.
    """
    iterate = state.iterate
    rank = iterate.rank
    penalty = state.penalty.interaction
    excesses = spectrum.singular_values - penalty
    new_indices = np.flatnonzero(excesses > MIN_EXCESS_FRACTION * tol * penalty)
    if len(new_indices) == 0:
        return None
    excesses = excesses[new_indices]
    new_basis = spectrum.basis[:, rank + new_indices]
    directions, curvatures = _compute_directions(state, spectrum, new_basis)
    singular_values = divide_or_default(excesses, curvatures, 1.0)
    predicted_decrease = excesses @ singular_values / 2
    if predicted_decrease < MIN_DECREASE_FRACTION * sweep_decrease:
        return None
    # The new scores start at zero, between the old scores and the row effect.
    row_transform = np.insert(np.eye(rank + 2, rank + 1), [rank] * len(new_indices), 0, axis=1)
    loadings = np.c_[iterate.loadings, directions * np.sqrt(singular_values)]
    return replace(iterate, loadings=loadings, row_transform=row_transform)


def _build_weak_subspace(spectrum: GradientSpectrum, strong_count: int) -> tuple[Array, Array]:
    """Build an orthonormal basis for the proximal step, and the projection of H'H onto it.

    The basis holds the weak components, the candidates for new components, and the residuals of
    the weak components under H'H.
    """
    images = spectrum.gram_image[:, strong_count:]
    weak_count = images.shape[1]
    spectrum_size = spectrum.basis.shape[1]
    residuals = np.linalg.qr(np.c_[spectrum.basis, images]).Q[:, spectrum_size:]
    basis = np.c_[spectrum.basis[:, strong_count:], residuals]
    # The candidates are eigenvectors, so their block is diagonal. The rest comes from products.
    gram = np.diag(
        np.r_[np.zeros(weak_count), spectrum.singular_values**2, np.zeros(residuals.shape[1])]
    )
    if residuals.size:
        images = np.c_[images, spectrum.multiply_gram(residuals)]
    image_indices = np.r_[:weak_count, spectrum_size - strong_count : len(gram)]
    gram[:, image_indices] = basis.T @ images
    gram[image_indices] = gram[:, image_indices].T
    return basis, gram


def _compute_proximal_step(
    state: SolverState,
    spectrum: GradientSpectrum,
    strong_count: int,
    basis: Array,
    gram: Array,
    length: float,
) -> Iterate:
    """Take a proximal gradient step (singular value thresholding) in the span of `basis`.

    The first `strong_count` components stay fixed. Sweeps rotate a weak component only as fast as
    the power method would, which takes hundreds of sweeps among the clustered singular values of
    noise.
    """
    iterate = state.iterate
    weak = slice(strong_count, iterate.rank)
    directions, curvatures = _compute_directions(state, spectrum, basis)
    step_sizes = length * divide_or_default(1.0, curvatures, 1.0)
    thresholds = state.penalty.interaction * step_sizes

    # Z'Z in the basis, where Z = U V' - G diag(step_sizes).
    row_gram, _ = state.factor_grams
    weak_loadings = basis.T @ state.whitened_loadings[:, weak]
    gradient_products = state.sums.gradient[:, weak].T @ directions * step_sizes
    half_terms = weak_loadings @ (row_gram[weak, weak] @ weak_loadings.T / 2 - gradient_products)
    step_gram = half_terms + half_terms.T + gram * np.outer(step_sizes, step_sizes)

    # Soft thresholding: the positive part of (Z'Z)^(1/2) - diag(thresholds).
    eigenvalues, eigenvectors = np.linalg.eigh(step_gram)
    gram_root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)) @ eigenvectors.T
    eigenvalues, eigenvectors = np.linalg.eigh(gram_root - np.diag(thresholds))
    is_positive = eigenvalues > 0
    singular_values = eigenvalues[is_positive][::-1]
    singular_vectors = eigenvectors[:, is_positive][:, ::-1]
    new_loadings = singular_vectors * np.sqrt(singular_values)

    row_transform = np.zeros((iterate.rank + 2, strong_count + len(singular_values) + 1))
    row_transform[:strong_count, :strong_count] = np.eye(strong_count)
    row_transform[iterate.rank, -1] = 1
    # The scores start from the U V' term of Z, and their next Newton step adds the gradient term.
    unthresholded_values = singular_values + thresholds @ singular_vectors**2
    row_transform[weak, strong_count:-1] = weak_loadings.T @ new_loadings / unthresholded_values
    loadings = np.c_[iterate.loadings[:, :strong_count], directions @ new_loadings]
    return replace(iterate, loadings=loadings, row_transform=row_transform)
