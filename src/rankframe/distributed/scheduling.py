"""Round-robin task placement and tree reduction."""

from collections.abc import Callable, Mapping


def list_round_robin_workers(thread_counts: Mapping[str, int]) -> list[str]:
    """List each worker's address once per thread. Task `i` goes to entry `i % len(result)`."""
    return [address for address, count in sorted(thread_counts.items()) for _ in range(count)]


def reduce_in_tree[T](
    tasks: list[T],
    combine_groups: Callable[[list[list[T]]], list[T]],
    *,
    fan_in: int,
    max_result_count: int,
) -> list[T]:
    """Combine consecutive tasks, `fan_in` at a time, until at most `max_result_count` remain.

    `combine_groups` creates one level of the tree, with one task for each group.
    """
    while len(tasks) > max_result_count:
        groups = [tasks[start : start + fan_in] for start in range(0, len(tasks), fan_in)]
        tasks = combine_groups(groups)
    return tasks
