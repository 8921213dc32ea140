"""Extremely randomised trees, fitted by scikit-learn and stored as a few compact arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from sklearn import config_context
from sklearn.tree import ExtraTreeClassifier, ExtraTreeRegressor

from rankframe._linalg.arrays import Array
from rankframe.impute.chained.hyperparameters import HYPERPARAMETERS
from rankframe.impute.chained.tree_kernels import find_leaf_indices, find_pool_ranges

# scikit-learn's classifier warns if there are more classes per row than this.
MAX_CLASSES_PER_ROW = 0.5


class Tree(NamedTuple):
    """Arrays by node, in depth-first order, so that a node's left child is the next node."""

    split_features: Array
    thresholds: Array
    right_child_offsets: Array
    """The right child's index minus the node's. It is 0 at a leaf."""
    values: Array
    """Nodes x outputs."""


def fit_tree(features: Array, targets: Array, seed: int) -> Tree:
    """Fit one tree to `targets`, which are rows x 1, or rows x categories of indicators."""
    options = {
        "min_samples_leaf": HYPERPARAMETERS.min_samples_leaf,
        "max_features": HYPERPARAMETERS.feature_fraction,
        "random_state": seed,
    }
    row_count, output_count = targets.shape
    with config_context(skip_parameter_validation=True):
        # On indicators, Gini impurity is equivalent to squared error, and the classifier is faster.
        if output_count > 1 and targets.any(axis=0).sum() <= MAX_CLASSES_PER_ROW * row_count:
            classifier = ExtraTreeClassifier(**options)
            tree = classifier.fit(features, targets.argmax(axis=1), check_input=False).tree_
            values = np.zeros((tree.node_count, output_count), np.float32)
            values[:, classifier.classes_] = tree.value[:, 0]
        else:
            tree = ExtraTreeRegressor(**options).fit(features, targets, check_input=False).tree_
            values = tree.value[:, :, 0]
    right_child_offsets = np.maximum(tree.children_right - np.arange(tree.node_count), 0)
    return Tree(
        tree.feature.astype(np.int16),
        tree.threshold.astype(np.float32),
        right_child_offsets.astype(np.int16),
        values.astype(np.float32),
    )


@dataclass(frozen=True)
class Forest:
    nodes: Tree
    """The nodes of all trees, concatenated."""
    root_indices: Array

    @classmethod
    def from_trees(cls, trees: Sequence[Tree]) -> Self:
        node_counts = [len(tree.values) for tree in trees]
        root_indices = np.cumsum([0, *node_counts[:-1]], dtype=np.int32)
        return cls(Tree(*map(np.concatenate, zip(*trees, strict=True))), root_indices)

    def find_leaves(self, features: Array, trees: slice = slice(None)) -> Array:
        """Return trees x rows of indices into `nodes`."""
        nodes = self.nodes
        root_indices = self.root_indices[trees].copy()
        leaves = np.empty((len(root_indices), len(features)), np.int32)
        find_leaf_indices(
            features,
            root_indices,
            nodes.split_features,
            nodes.thresholds,
            nodes.right_child_offsets,
            leaves,
        )
        return leaves

    def average_leaf_values(self, leaves: Array) -> Array:
        """Return rows x outputs, from trees x rows of leaves."""
        return self.nodes.values[leaves].mean(axis=0, dtype=float)

    def build_donor_pools(self, leaves: Array, min_pool_size: int) -> tuple[Array, Array]:
        """Return the row indices sorted by tree and leaf, and nodes x (start, stop) among them.

        A node's pool is the rows below it, or below its nearest ancestor with `min_pool_size` rows.
        """
        node_count = len(self.nodes.values)
        node_starts = np.r_[0, np.cumsum(np.bincount(leaves.ravel(), minlength=node_count))]
        pool_ranges = np.empty((node_count, 2), np.int32)
        find_pool_ranges(self.nodes.right_child_offsets, node_starts, min_pool_size, pool_ranges)
        return np.argsort(leaves, axis=1, kind="stable").astype(np.int32).ravel(), pool_ranges
