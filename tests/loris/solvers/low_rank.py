"""The signal shared by the solvers' tests."""


def simulate_low_rank(rng, shape, rank):
    row_count, column_count = shape
    return rng.normal(size=(row_count, rank)) @ rng.normal(size=(rank, column_count))
