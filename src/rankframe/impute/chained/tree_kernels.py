"""Compiled traversals of the node arrays that `forest.Tree` describes."""

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._utils.compilation import compile_kernel

# This many rows descend a tree together, one level at a time, so that the CPU can overlap their
# comparisons.
BATCH_SIZE = 128


@compile_kernel
def find_leaf_indices(
    features: Array,
    root_indices: Array,
    split_features: Array,
    thresholds: Array,
    right_child_offsets: Array,
    out: Array,
) -> None:
    """Write each row's leaf in each tree to `out`, which is trees x rows."""
    # Unsigned indices avoid numba's check for negative ones.
    active_rows = np.empty(BATCH_SIZE, np.uint32)
    for start in range(0, len(features), BATCH_SIZE):
        batch = features[start : start + BATCH_SIZE]
        for tree in range(len(root_indices)):
            nodes = out[tree, start : start + BATCH_SIZE]
            for index in range(len(batch)):
                nodes[index] = root_indices[tree]
                active_rows[index] = index
            active_count = len(batch) if right_child_offsets[root_indices[tree]] else 0
            while active_count:
                remaining_count = 0
                # This loop uses arithmetic in place of branches, which would be unpredictable.
                for position in range(active_count):
                    row = active_rows[np.uint32(position)]
                    node = np.uint32(nodes[row])
                    is_right = batch[row, np.uint16(split_features[node])] > thresholds[node]
                    child = np.uint32(node + 1 + is_right * (right_child_offsets[node] - 1))
                    nodes[row] = child
                    active_rows[np.uint32(remaining_count)] = row
                    remaining_count += right_child_offsets[child] > 0
                active_count = remaining_count


@compile_kernel
def find_pool_ranges(
    right_child_offsets: Array, node_starts: Array, min_pool_size: int, out: Array
) -> None:
    """Write each node's range of rows to `out`, or its parent's if it has too few.

    `node_starts` has the number of rows in the leaves before each node, and then the total.
    """
    node_count = len(right_child_offsets)
    subtree_stops = np.empty(node_count, np.int32)
    for node in range(node_count - 1, -1, -1):
        offset = right_child_offsets[node]
        subtree_stops[node] = subtree_stops[node + offset] if offset else node + 1
    out[:] = -1
    for node in range(node_count):
        start = node_starts[node]
        stop = node_starts[subtree_stops[node]]
        is_root = out[node, 0] < 0
        if is_root or stop - start >= min_pool_size:
            out[node, 0] = start
            out[node, 1] = stop
        if right_child_offsets[node]:
            out[node + 1] = out[node + right_child_offsets[node]] = out[node]
