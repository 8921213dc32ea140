"""Multiple imputation by chained equations.

A row's missing values are drawn in sequence, each given the observed cells and the earlier draws.
Each variable's model is trained with the remaining values missing, so this is approximately a draw
from the joint distribution. The predictable variables are then drawn once more, given all the
others, as in Gibbs sampling.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block
from rankframe.impute.chained.column_model import ColumnModel
from rankframe.impute.chained.features import FeatureBuilder
from rankframe.impute.chained.leave_one_out import IncrementalPosterior
from rankframe.impute.chained.predictive_mean_matching import PredictiveMeanMatcher
from rankframe.impute.chained.row_data import RowData
from rankframe.impute.chained.training import ColumnFit, iter_visit_sequence
from rankframe.impute.factor.posterior import FactorPosterior
from rankframe.impute.factor.sampling import FactorSampler
from rankframe.impute.protocol import BlockSampler


class SampledParameters(NamedTuple):
    """The random parameters that all rows of one imputation share."""

    factor_columns: Array
    """The factor model's column parameters."""
    coefficient_normals: list[Array]
    """For each variable, the standard normals that perturb its regression coefficients."""
    bootstrap_seed: int
    """The seed of the donors' weights."""


@dataclass(frozen=True)
class ChainedSampler:
    factor_sampler: FactorSampler
    feature_builder: FeatureBuilder
    models: list[ColumnModel]
    matchers: list[PredictiveMeanMatcher | None]
    """One for each model, or None if its variable is categorical."""

    @classmethod
    def from_column_fits(
        cls,
        factor_sampler: FactorSampler,
        feature_builder: FeatureBuilder,
        fits: Sequence[ColumnFit],
    ) -> Self:
        def build_matcher(fit: ColumnFit) -> PredictiveMeanMatcher | None:
            if fit.model.target.family.has_categories:
                return None
            return PredictiveMeanMatcher.from_column_fit(fit)

        models = [fit.model for fit in fits]
        return cls(factor_sampler, feature_builder, models, [build_matcher(fit) for fit in fits])

    def prepare_block(self, block: Block) -> BlockSampler:
        return _PreparedBlock(self, block).draw

    def draw_parameters(self, rng: np.random.Generator) -> SampledParameters:
        coefficient_normals = [
            rng.standard_normal((len(model.ridge.covariance_root), len(model.ridge.intercept)))
            for model in self.models
        ]
        factor_columns = self.factor_sampler.draw_column_parameters(rng)
        return SampledParameters(factor_columns, coefficient_normals, int(rng.integers(2**31)))


def _draw_categories(
    probabilities: Array, coefficient_errors: Array, rng: np.random.Generator
) -> Array:
    """Draw category indices. A binary variable has one column: the probability of category 1."""
    noise_stds = np.sqrt(probabilities * (1 - probabilities))
    probabilities = np.clip(probabilities + noise_stds * coefficient_errors, 0, 1)
    if probabilities.shape[1] == 1:
        probabilities = np.c_[1 - probabilities, probabilities]
    cumulative = probabilities.cumsum(axis=1)
    thresholds = rng.random((len(cumulative), 1)) * cumulative[:, -1:]
    return (cumulative[:, :-1] < thresholds).sum(axis=1)


class _PreparedBlock:
    """A block's posterior given its observed cells, from which each imputation starts."""

    def __init__(self, sampler: ChainedSampler, block: Block) -> None:
        self._sampler = sampler
        self._block = block
        parameters = sampler.factor_sampler.model
        row_data = RowData.from_posterior(FactorPosterior(block, parameters))
        self._initial_posterior = IncrementalPosterior(row_data, parameters)

    def draw(self, parameters: SampledParameters, rng: np.random.Generator) -> Array:
        sampler = self._sampler
        posterior = self._initial_posterior.copy()
        visit_sequence = iter_visit_sequence(sampler.models, self._initial_posterior.observed_mask)
        for model_index, row_indices in visit_sequence:
            model = sampler.models[model_index]
            matcher = sampler.matchers[model_index]
            posterior.remove_observations(model.target, row_indices)
            features = sampler.feature_builder.build_features(posterior, model.target, row_indices)
            prediction = model.predict(features, rng)
            errors = prediction.error_loadings @ parameters.coefficient_normals[model_index]
            if matcher is None:
                categories = _draw_categories(prediction.means, errors, rng)
                values = model.target.encode_categories(categories)
            else:
                values = matcher.draw(features, prediction, errors, parameters.bootstrap_seed, rng)
            posterior.add_observations(model.target, row_indices, values, features.link)

        cells = posterior.values.T
        is_complete = posterior.observed_mask.T
        if is_complete.all():
            return cells
        # The variables without a model are drawn last, from the factor model.
        block = replace(self._block, values=cells, weights=is_complete)
        factor_cells = sampler.factor_sampler.draw_cells(
            FactorPosterior(block, posterior.model), parameters.factor_columns, rng
        )
        return np.where(is_complete, cells, factor_cells)
