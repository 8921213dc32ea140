import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from threading import Barrier
from unittest.mock import Mock

import numpy as np
import pytest
from joblib import Parallel, delayed
from threadpoolctl import threadpool_info, threadpool_limits

import rankframe as rf
from rankframe._utils import threads
from rankframe._utils.threads import map_in_threads, use_thread_pool
from tests._utils.workloads import fit_all_estimators, fit_regression, list_cache_hits_and_misses

START_METHODS = sorted({"fork", "spawn"}.intersection(multiprocessing.get_all_start_methods()))


@pytest.fixture(scope="module")
def serial_results():
    """The results for the seeds 0 and 1, which differ for every estimator."""
    results = [fit_all_estimators(seed) for seed in (0, 1)]
    assert not any(map(np.array_equal, *results, strict=True))
    return results


def get_blas_limits():
    return {
        library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
    }


def get_blas_limits_in_pool_context(barrier):
    with use_thread_pool():
        barrier.wait(timeout=30)
        return get_blas_limits()


@pytest.mark.parametrize("user_limit", [None, 3])
def test_any_thread_limits_blas_to_one_thread_and_restores_it(serial_results, user_limit):
    user_context = threadpool_limits(user_limit) if user_limit else nullcontext()
    with user_context, ThreadPoolExecutor(2) as pool:
        original_info = threadpool_info()
        # A library that was built without threads, as one of CVXPY's is, stays at 1.
        with threadpool_limits(5):
            raised_limits = get_blas_limits()
        assert 5 in raised_limits

        assert get_blas_limits_in_pool_context(Barrier(1)) == {1}
        assert pool.submit(get_blas_limits_in_pool_context, Barrier(1)).result() == {1}
        barrier = Barrier(2)
        assert list(pool.map(get_blas_limits_in_pool_context, [barrier, barrier])) == [{1}, {1}]
        np.testing.assert_equal(list(pool.map(fit_all_estimators, (0, 1))), serial_results)

        assert threadpool_info() == original_info
        with threadpool_limits(5):
            assert get_blas_limits() == raised_limits


@pytest.mark.parametrize(("n_jobs", "expected_pool_sizes"), [(1, []), (3, [3])])
def test_n_jobs_sets_pool_size(monkeypatch, n_jobs, expected_pool_sizes):
    pool_sizes = []

    def create_pool(size, **options):
        pool_sizes.append(size)
        return ThreadPoolExecutor(size, **options)

    monkeypatch.setattr(threads, "_process_state", threads._ProcessState())
    monkeypatch.setattr(threads, "ThreadPoolExecutor", create_pool)
    table = np.random.default_rng(0).normal(size=(3000, 100))
    rf.Loris(interaction_penalty=100.0, n_jobs=n_jobs).fit(table).impute()
    rf.RowSparseRegression(n_jobs=n_jobs).fit(table[:, 10:], table[:, :10])
    assert pool_sizes == expected_pool_sizes


def test_trends_starts_processes_only_with_n_jobs(monkeypatch):
    create_executor = Mock(side_effect=RuntimeError("process pool requested"))
    monkeypatch.setattr("joblib._parallel_backends.get_memmapping_executor", create_executor)
    monkeypatch.setattr("rankframe.monitoring.multiple_species.get_active_client", lambda: None)
    table = rf.datasets.waterbirds(24, 4).counts.assign(species=np.arange(24) % 8)
    assert len(rf.trends(table)) == 8
    create_executor.assert_not_called()
    with pytest.raises(RuntimeError, match="process pool requested"):
        rf.trends(table, n_jobs=2)


@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork")
@pytest.mark.parametrize("start_method", START_METHODS)
def test_child_process_matches_serial_results_without_compiling(serial_results, start_method):
    with threadpool_limits(2):
        # Start the parent's pool, which a forked child inherits without its threads.
        map_in_threads(abs, range(8))
        with multiprocessing.get_context(start_method).Pool(1) as pool:
            results = pool.apply_async(fit_all_estimators, (1,)).get(timeout=300)
            np.testing.assert_equal(results, serial_results[1])
            if start_method == "spawn":
                cache_hits, cache_misses = pool.apply(list_cache_hits_and_misses)
                assert cache_hits
                assert cache_misses == []


def test_joblib_worker_matches_serial_results(serial_results):
    (results,) = Parallel(2)([delayed(fit_all_estimators)(1)])
    np.testing.assert_equal(results, serial_results[1])


def test_results_are_bitwise_independent_of_thread_count():
    counts = rf.datasets.waterbirds(9000, 30).counts
    penalties = {"interaction_penalty": 1500.0, "row_penalty": 1.0, "column_penalty": 1.0}

    def fit_with_threads(thread_count):
        with use_thread_pool(thread_count):
            model = rf.Loris("poisson", tol=1e-2, **penalties).fit(counts)
            assert model.interaction_.rank > 0
            coefficients = fit_regression(0, row_count=3000, predictor_count=100)
            return [model.fitted().to_numpy(), coefficients]

    np.testing.assert_equal(fit_with_threads(3), fit_with_threads(1))
