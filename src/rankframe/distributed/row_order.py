"""A reproducible row order for Dask frames that were merged, shuffled or sorted.

Dask optimises each frame separately, so `both[xs]` and `both[ys]` each get their own copy of the
merge that produced `both`, possibly with different partitions. Its disk shuffle, the default
without a Client, also orders rows differently in every computation. Either would pair the rows of
one frame with the wrong rows of the other.
"""

from typing import Any

import dask
import dask.dataframe as dd
import pandas as pd
from dask.dataframe.dask_expr._collection import new_collection
from dask.dataframe.dask_expr._merge import Merge
from dask.dataframe.dask_expr._shuffle import DiskShuffle, ShuffleBase, TaskShuffle
from dask.delayed import Delayed
from dask.typing import Key
from dask.utils import key_split

from rankframe.errors import InputError
from rankframe.preprocessing.conversion import is_dask


def is_dask_frame(data: object) -> bool:
    """Return whether `data` is a Dask DataFrame or Series, as opposed to an array."""
    return isinstance(data, dd.DataFrame | dd.Series)


def to_ordered_partitions(frame: Any) -> list[Delayed]:
    """Return the delayed partitions of `frame`, with the same row order in every computation.

    Frames that derive from one merge, shuffle or sort also get the same order as each other,
    because the graph is lowered without the optimisations that depend on the selected columns.
    """
    expression = frame.expr.lower_completely()
    if not any(isinstance(node, ShuffleBase | Merge) for node in expression.walk()):
        return frame.to_delayed()
    # A substitution also rebuilds the shuffles that depend on it, so the search starts again.
    while (shuffle := next(expression.find_operations(DiskShuffle), None)) is not None:
        expression = expression.substitute(shuffle, TaskShuffle(*shuffle.operands))
    return new_collection(expression).to_delayed(optimize_graph=False)


def compute_row_labels(frame: Any) -> pd.Index:
    """Return the index of `frame`, in the order of `to_ordered_partitions`."""
    first, *others = dask.compute(*to_ordered_partitions(frame.index))
    return first.append(others)


def _find_disk_shuffles(data: Any) -> set[Key]:
    """Return the task key of each disk shuffle's temporary store. It is unique to the graph."""
    if not is_dask(data):
        return set()
    return {key for key in data.__dask_graph__() if key_split(key) == "zpartd"}


def require_positional_match(table: Any, other: Any, name: str) -> None:
    """Raise `InputError` if `other` cannot be paired with the rows of `table` by position.

    Two Dask frames can, through `to_ordered_partitions`. An array or in-memory data from a disk
    shuffle has the order of one particular computation, which cannot be reproduced.
    """
    if is_dask_frame(table) and is_dask_frame(other):
        return
    if _find_disk_shuffles(table) != _find_disk_shuffles(other):
        raise InputError(
            f"{name} cannot be paired with the rows by position: without a Client, Dask orders "
            "the rows of a merge, shuffle or sort differently in each computation. Pass both as "
            "columns of the same Dask frame, or call persist() on that frame first."
        )
