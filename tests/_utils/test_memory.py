from contextlib import contextmanager

import numpy as np
import pandas as pd
import psutil
import pytest

from rankframe import Cells, ExhaustiveSparseLowRankRegression, InputError, trends
from rankframe._utils import memory
from rankframe.tables.reading import read_table

pytestmark = pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="needs `ulimit -v`")

AVAILABLE_BYTES = 500_000_000


@contextmanager
def assert_rejected_under_memory_limit(message):
    """Limit the address space, so that allocating before the check raises `MemoryError`.

    The names under test are imported above, so that lazy imports do not count towards the limit.
    """
    process = psutil.Process()
    soft_limit, hard_limit = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + AVAILABLE_BYTES, hard_limit))
    try:
        with pytest.raises(InputError, match=message):
            yield
    finally:
        process.rlimit(psutil.RLIMIT_AS, (soft_limit, hard_limit))


def test_oversized_survey_is_rejected_before_allocation():
    sites = np.arange(100_000)
    records = pd.DataFrame({"site": sites, "year": 1800 + sites % 200, "count": 1})
    with assert_rejected_under_memory_limit("100,000 sites x 200 occasions needs about"):
        trends(records)


def test_mistyped_year_is_rejected_before_allocation():
    records = pd.DataFrame({"site": [1, 2], "year": [2001, 2_001_000_000], "count": 1})
    with assert_rejected_under_memory_limit("limit of 300 years"):
        trends(records)


def test_too_many_regions_are_rejected_before_allocation():
    counts = pd.DataFrame(np.ones((3000, 2)), columns=[2001, 2002])
    with assert_rejected_under_memory_limit("3,000 regions, and the limit is 2,000"):
        trends(counts, regions=np.arange(3000))


def test_oversized_dense_conversion_is_rejected_before_allocation():
    cells = Cells([0], [0], [1.0], shape=(100_000, 10_000))
    with assert_rejected_under_memory_limit("needs about .* predict_cells"):
        cells.to_frame()


def test_oversized_file_is_rejected_before_reading(tmp_path):
    path = tmp_path / "large.csv"
    with path.open("w") as file:
        file.write("a,b\n1,2\n")
        file.truncate(600_000_000)
    with assert_rejected_under_memory_limit("Reading it needs about"):
        read_table(path)


def test_exhaustive_search_of_too_many_predictors_is_rejected_before_allocation():
    rng = np.random.default_rng(0)
    model = ExhaustiveSparseLowRankRegression()
    with assert_rejected_under_memory_limit("SparseLowRankRegression"):
        model.fit(rng.standard_normal((100, 60)), rng.standard_normal((100, 3)))


@pytest.mark.parametrize(
    ("cgroup_entry", "files"),
    [
        pytest.param(
            "0::/jobs/7",
            {
                "jobs/7/memory.max": "max",
                "jobs/memory.max": "900",
                "jobs/memory.current": "500",
                "jobs/memory.stat": "anon 1\ninactive_file 100",
            },
            id="version 2",
        ),
        pytest.param(
            "5:memory:/docker/a1",
            {
                "memory/memory.limit_in_bytes": "900",
                "memory/memory.usage_in_bytes": "500",
                "memory/memory.stat": "total_inactive_file 100",
            },
            id="version 1",
        ),
    ],
)
def test_available_memory_respects_ancestor_cgroup(tmp_path, monkeypatch, cgroup_entry, files):
    process_cgroup_file = tmp_path / "cgroup"
    process_cgroup_file.write_text(f"3:cpu:/\n{cgroup_entry}\n")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "PROCESS_CGROUP_FILE", process_cgroup_file)
    assert memory.get_available_memory() == 900 - 500 + 100
