import pytest

from rankframe.distributed.scheduling import list_round_robin_workers, reduce_in_tree


def test_workers_are_listed_once_per_thread():
    assert list_round_robin_workers({"b": 1, "a": 2}) == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("max_result_count", "expected"),
    [(1, ["(((ab)(cd))((e)))"]), (3, ["(ab)", "(cd)", "(e)"]), (5, list("abcde"))],
)
def test_tree_reduction_preserves_order_and_fan_in(max_result_count, expected):
    def combine_groups(groups):
        return [f"({''.join(group)})" for group in groups]

    tasks = list("abcde")
    result = reduce_in_tree(tasks, combine_groups, fan_in=2, max_result_count=max_result_count)
    assert result == expected
