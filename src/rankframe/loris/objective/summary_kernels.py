"""One-pass summary statistics of each column of a table, ignoring NaN."""

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._utils.compilation import compile_inline, compile_kernel

# The number of columns that `summarize_table` processes at a time.
TILE_WIDTH = 64

# The rows of the output, in the order of `preprocessing.profile.STATISTIC_NAMES`.
_COUNT = 0
# The first observed value. Sums of powers of the deviation from it stay accurate when the mean is
# much larger than the standard deviation.
_ORIGIN = 1
_SUM = 2
_SUM_OF_SQUARES = 3
_SUM_OF_CUBES = 4
_MINIMUM = 5
_MINIMUM_COUNT = 6
_MAXIMUM = 7
_MAXIMUM_COUNT = 8
_NONINTEGER_COUNT = 9
_NEGATIVE_COUNT = 10
_STATISTIC_COUNT = 11


@compile_inline
def _accumulate_value(value: float, column: int, out: Array) -> None:
    """Update one column's statistics. This is branch-free, because missingness is unpredictable."""
    is_observed = value == value
    is_first = out[_COUNT, column] == 0
    origin = value if is_first else out[_ORIGIN, column]
    minimum = np.inf if is_first else out[_MINIMUM, column]
    maximum = -np.inf if is_first else out[_MAXIMUM, column]
    deviation = value - origin if is_observed else 0.0
    out[_COUNT, column] += is_observed
    out[_ORIGIN, column] = origin
    out[_SUM, column] += deviation
    out[_SUM_OF_SQUARES, column] += deviation * deviation
    out[_SUM_OF_CUBES, column] += deviation * deviation * deviation
    minimum_count = out[_MINIMUM_COUNT, column] + (value == minimum)
    out[_MINIMUM, column] = value if value < minimum else minimum
    out[_MINIMUM_COUNT, column] = 1.0 if value < minimum else minimum_count
    maximum_count = out[_MAXIMUM_COUNT, column] + (value == maximum)
    out[_MAXIMUM, column] = value if value > maximum else maximum
    out[_MAXIMUM_COUNT, column] = 1.0 if value > maximum else maximum_count
    out[_NONINTEGER_COUNT, column] += value > np.floor(value)
    out[_NEGATIVE_COUNT, column] += value < 0


@compile_kernel
def summarize_cells(values: Array, columns: Array, out: Array) -> None:
    """Accumulate listed cells into `out`, which starts as zeros of shape `(11, n_columns)`."""
    for cell in range(len(values)):
        _accumulate_value(values[cell], columns[cell], out)


@compile_kernel
def summarize_table(table: Array, out: Array) -> None:
    """Write the statistics of `table`, shape `(n_rows, n_columns)`, as `summarize_cells` does."""
    for start in range(0, table.shape[1], TILE_WIDTH):
        # LLVM vectorises the loop only if it can prove that the rows of statistics do not overlap,
        # which takes a local array of constant shape.
        tile = np.zeros((_STATISTIC_COUNT, TILE_WIDTH))
        width = min(TILE_WIDTH, table.shape[1] - start)
        for row in range(len(table)):
            values = table[row, start:]
            for column in range(width):
                _accumulate_value(values[column], column, tile)
        for statistic in range(len(tile)):
            for column in range(width):
                out[statistic, start + column] = tile[statistic, column]
