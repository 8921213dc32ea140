"""Non-negative least squares from normal equations."""

import numpy as np
from scipy.optimize import nnls

from rankframe._linalg.arrays import Array

# Eigenvalues are raised to this fraction of the largest, so that a singular system has a solution.
MIN_RELATIVE_EIGENVALUE = 1e-12


def solve_nonnegative_quadratic(gram: Array, right_hand_side: Array) -> Array:
    """Minimise x' gram x / 2 - right_hand_side' x over x >= 0, for a semidefinite `gram`."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    min_eigenvalue = MIN_RELATIVE_EIGENVALUE * eigenvalues[-1] + 1e-300
    roots = np.sqrt(np.maximum(eigenvalues, min_eigenvalue))
    # The equivalent least-squares problem has design' design = gram.
    design = (eigenvectors * roots).T
    target = eigenvectors.T @ right_hand_side / roots
    solution, _ = nnls(design, target)
    return solution
