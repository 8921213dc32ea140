"""The variable that one model of the chain predicts."""

from typing import NamedTuple, Self

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe.loris.objective.families import Family
from rankframe.loris.objective.likelihood import Likelihood


class Target(NamedTuple):
    """Its outputs are its mean or, with more than two categories, their probabilities."""

    family: Family
    columns: slice
    """Its columns of X: one for each category if the family is one-hot, and otherwise one."""

    @classmethod
    def list_from_likelihood(cls, likelihood: Likelihood) -> list[Self]:
        targets = []
        for family, columns in likelihood.family_slices:
            if family.is_one_hot:
                targets.append(cls(family, columns))
            else:
                indices = range(columns.start, columns.stop)
                targets += [cls(family, slice(index, index + 1)) for index in indices]
        return targets

    @property
    def first_column(self) -> int:
        return self.columns.start

    @property
    def column_count(self) -> int:
        return self.columns.stop - self.columns.start

    def compute_expectation(self, link: Array) -> Array:
        """Convert rows x its columns of X to rows x outputs."""
        if not self.family.is_multinomial:
            return self.family.mean(link)
        return self.family.compute_probabilities(link.T if self.family.is_one_hot else link[:, 0]).T

    def encode_outputs(self, values: Array, output_count: int) -> Array:
        """Convert observed values to rows x outputs. Ordinal categories become indicators."""
        if values.shape[1] == output_count:
            return values
        return np.equal(values, np.arange(output_count)).astype(float)

    def encode_categories(self, categories: Array) -> Array:
        """Convert category indices to rows x its columns of values."""
        if self.column_count == 1:
            return categories[:, None].astype(float)
        return np.equal.outer(categories, np.arange(self.column_count)).astype(float)
