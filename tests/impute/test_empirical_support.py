"""The pooled search and the empirical support against one pool at a time."""

import numpy as np
import pytest

from rankframe.impute.empirical_support import EmpiricalSupport, search_within_pools


@pytest.mark.parametrize("pool_sizes", [[30], [1, 30, 7]])
def test_pooled_search_matches_searchsorted_in_each_pool(pool_sizes):
    rng = np.random.default_rng(0)
    pools = [np.sort(rng.integers(10, size=size)).astype(float) for size in pool_sizes]
    pool_starts = np.cumsum([0, *pool_sizes])
    pool_indices = rng.integers(len(pools), size=200)
    queries = rng.integers(-2, 22, size=200) / 2

    indices = search_within_pools(np.concatenate(pools), pool_starts, pool_indices, queries)

    expected = [
        pool_starts[pool_index] + np.searchsorted(pools[pool_index], query)
        for pool_index, query in zip(pool_indices, queries, strict=True)
    ]
    np.testing.assert_array_equal(indices, expected)


@pytest.mark.parametrize(
    ("pool_index", "sample", "margin", "expected"),
    [
        pytest.param(0, 1.2, 0, 1, id="rounded to a repeated value"),
        pytest.param(0, 1.6, 0, 1.6, id="beyond the tolerance"),
        pytest.param(0, 2.9, 0, 2.9, id="value repeated only in another pool"),
        pytest.param(1, 3.1, 0, 3, id="rounded in its pool"),
        pytest.param(0, 9, 0, 3, id="clipped to the range"),
        pytest.param(1, 9, 1, 8, id="clipped to the margin"),
        pytest.param(1, 2.9, -1, 2.9, id="not rounded outside the range"),
    ],
)
def test_sample_is_restricted_to_its_pools_support(pool_index, sample, margin, expected):
    support = EmpiricalSupport.from_values(np.array([3, 1, 1, 7, 3, 3]), np.array([0, 3, 6]))
    clipped = support.clip_to_support(
        np.array([sample], float), np.array([0.5]), np.array([margin]), np.array([pool_index])
    )
    assert clipped.item() == expected
