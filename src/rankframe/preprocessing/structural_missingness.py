"""Detection of structural missingness: values that are missing because they do not apply.

An example is the daily number of cigarettes of non-smokers, which a questionnaire skips.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import add_sums
from rankframe._utils.messages import Message, Option, format_labels
from rankframe.preprocessing.dataset import Dataset, Partition
from rankframe.preprocessing.schema import Schema, Variable

# Bounds the probability of any detection in a table that is missing completely at random.
FAMILYWISE_ERROR_RATE = 1e-3
# The contingency table has one entry per category and variable, so wider tables are not checked.
MAX_VARIABLES = 2000


class StructuralMissingness(NamedTuple):
    """A variable that is never observed in some categories of a filter variable."""

    variable: Variable
    filter_variable: Variable
    categories: tuple[Any, ...]
    n_missing: int
    """The number of rows in those categories: at least half of the variable's missing values."""

    def format_note(self) -> Message:
        return Message(
            f"Column {self.variable.name!r} is never given where {self.filter_variable.name!r} is "
            f"{format_labels(self.categories)}, so it seems not to apply there. Those "
            f"{self.n_missing:,} missing values are not imputed, unless you pass ",
            Option("fill_all", True),
            ".",
        )


def _count_by_category(partition: Partition, schema: Schema) -> tuple[Array, Array]:
    """Count the rows in each category of each variable, and the observed values in those rows.

    The shapes are `(n_categories,)` and `(n_categories, n_variables)`.
    """
    assert isinstance(partition.table, pd.DataFrame)
    numeric_table = schema.to_numeric(partition.table)
    is_observed = ~np.isnan(numeric_table)
    n_categories = np.array([len(variable.categories or ()) for variable in schema.variables])
    category_offsets = np.cumsum(n_categories) - n_categories
    rows, variables = np.nonzero(is_observed & (n_categories > 0))
    categories = category_offsets[variables] + numeric_table[rows, variables].astype(int)
    membership = sparse.csr_array(
        (np.ones(len(rows)), (categories, rows)), (n_categories.sum(), len(numeric_table))
    )
    return membership.sum(axis=1), membership @ is_observed


def find_structural_missingness(
    dataset: Dataset, schema: Schema, n_rows: int
) -> tuple[StructuralMissingness, ...]:
    """Test each incomplete variable against each category, with a Bonferroni correction.

    If a fraction f of a variable is missing completely at random, it is unobserved in all m rows
    of a category with a probability of about f^m.
    """
    variables = schema.variables
    missing_counts = n_rows - schema.gather_attribute("n_observed")
    categories = [category for variable in variables for category in variable.categories or ()]
    if dataset.is_cells or len(variables) > MAX_VARIABLES:
        return ()
    if not (categories and missing_counts.any()):
        return ()
    n_categories = [len(variable.categories or ()) for variable in variables]
    category_variables = np.repeat(np.arange(len(variables)), n_categories)
    row_counts, observed_counts = add_sums(dataset.map_partitions(_count_by_category, schema))
    n_tests = np.count_nonzero(missing_counts) * len(categories)

    results = []
    for target in np.flatnonzero(missing_counts):
        # Each category must be significant by itself: among many small categories, some have no
        # observation at random.
        adjusted_p_values = n_tests * (missing_counts[target] / n_rows) ** row_counts
        is_skipped = (observed_counts[:, target] == 0) & (adjusted_p_values < FAMILYWISE_ERROR_RATE)
        skipped_rows_by_filter = np.bincount(category_variables, row_counts * is_skipped)
        filter_index = skipped_rows_by_filter.argmax()
        n_skipped_rows = int(skipped_rows_by_filter[filter_index])
        if 2 * n_skipped_rows >= missing_counts[target]:
            skipped_indices = np.flatnonzero(is_skipped & (category_variables == filter_index))
            skipped_categories = tuple(categories[index] for index in skipped_indices)
            results.append(
                StructuralMissingness(
                    variables[target], variables[filter_index], skipped_categories, n_skipped_rows
                )
            )
    return tuple(results)
