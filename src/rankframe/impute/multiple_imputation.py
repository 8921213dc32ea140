"""Multiple imputation: completed tables that are drawn on demand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block
from rankframe._utils.threads import map_in_threads, use_thread_pool
from rankframe.impute.protocol import BlockSampler, ImputationModel
from rankframe.impute.table_imputer import TableImputer
from rankframe.preprocessing.dataset import Dataset, Partition


class Imputations(Sequence[Any]):
    """Completed tables, each drawn when it is indexed. The same index gives the same table."""

    def __init__(self, count: int, draw_table: Callable[[int], Any]) -> None:
        self._indices = range(count)
        self._draw_table = draw_table

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int | slice) -> Any:
        selected = self._indices[index]
        if isinstance(selected, range):
            return Imputations(len(selected), lambda position: self._draw_table(selected[position]))
        return self._draw_table(selected)

    def __repr__(self) -> str:
        return f"<{len(self)} completed tables, drawn on demand>"


@dataclass(frozen=True)
class _PartitionSampler:
    """The per-row part of sampling, which is sent to Dask workers."""

    imputer: TableImputer
    prepare_block: Callable[[Block], BlockSampler]
    seed: int

    def prepare_blocks(self, partition: Partition) -> dict[int, BlockSampler]:
        """Return each block's sampler, by the index of its first row."""
        blocks = [block for block, _ in self.imputer.encode_blocks(partition)]
        samplers = map_in_threads(self.prepare_block, blocks)
        return {block.first_row: sampler for block, sampler in zip(blocks, samplers, strict=True)}

    def draw_table(
        self,
        prepared: dict[int, BlockSampler] | None,
        parameters: Any,
        imputation_index: int,
        partition: Partition,
    ) -> pd.DataFrame:
        samplers = self.prepare_blocks(partition) if prepared is None else prepared

        def draw_block(first_row: int) -> Array:
            # The final 1 keeps the first block's stream apart from that of the global parameters.
            rng = np.random.default_rng([self.seed, imputation_index, first_row, 1])
            return samplers[first_row](parameters, rng)

        return self.imputer.decode_draw(
            partition, self.imputer.concatenate_blocks(map_in_threads(draw_block, samplers))
        )


def sample_imputations(
    dataset: Dataset,
    imputer: TableImputer,
    imputation_model: ImputationModel,
    count: int,
    seed: int,
    n_jobs: int | None,
) -> Imputations:
    """Return `count` lazy imputations of `dataset`."""
    with use_thread_pool(n_jobs):
        sampler = imputation_model.fit_sampler(seed)
        partition_sampler = _PartitionSampler(imputer, sampler.prepare_block, seed)
        # A table in memory is prepared once for all imputations.
        partition = dataset.partition
        prepared = None if partition is None else partition_sampler.prepare_blocks(partition)

    def draw_table(index: int) -> Any:
        with use_thread_pool(n_jobs):
            parameters = sampler.draw_parameters(np.random.default_rng([seed, index]))
            return dataset.build_imputed_table(
                partial(partition_sampler.draw_table, prepared, parameters, index)
            )

    return Imputations(count, draw_table)
