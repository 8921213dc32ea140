"""Small fits of each estimator, which child processes can import and tests compare bitwise."""

import numpy as np

import rankframe as rf


def fit_loris(seed):
    counts = rf.datasets.waterbirds(30, 8, random_state=seed).counts
    return rf.Loris("poisson", interaction_penalty=20.0).fit(counts).fitted().to_numpy()


def fit_trends(seed):
    counts = rf.datasets.waterbirds(12, 6, random_state=seed).counts
    return rf.trends(counts).totals.to_numpy()


def fit_regression(seed, row_count=60, predictor_count=30):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((row_count, predictor_count))
    y = x[:, :3] @ rng.standard_normal((3, 4)) + rng.standard_normal((row_count, 4))
    return rf.RowSparseRegression().fit(x, y).coef_


def fit_all_estimators(seed):
    return [fit_loris(seed), fit_trends(seed), fit_regression(seed)]


def list_cache_hits_and_misses():
    """Return the names of the kernels that this process loaded, and of those that it compiled."""
    from rankframe.loris.objective import family_kernels, summary_kernels
    from rankframe.regression.solvers import coordinate_descent

    members = vars(family_kernels) | vars(summary_kernels) | vars(coordinate_descent)
    dispatchers = {name: member for name, member in members.items() if hasattr(member, "py_func")}
    return (
        [name for name, dispatcher in dispatchers.items() if dispatcher.stats.cache_hits],
        [name for name, dispatcher in dispatchers.items() if dispatcher.stats.cache_misses],
    )
