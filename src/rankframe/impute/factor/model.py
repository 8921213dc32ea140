"""The factor model as an `ImputationModel`, for wide or mostly missing tables."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block
from rankframe.impute.factor.hyperparameters import HYPERPARAMETERS
from rankframe.impute.factor.posterior import FactorParameters, FactorPosterior
from rankframe.impute.factor.sampling import FactorSampler
from rankframe.impute.factor.training import (
    FactorTrainer,
    can_fit_factor_model,
    update_row_posterior,
)
from rankframe.impute.protocol import BlockSampler, ImputationModelName, Prediction, Sampler
from rankframe.loris.model_selection.convex_fit import ConvexFit
from rankframe.loris.model_selection.cross_validation import score_convex_fit, sum_held_out_losses
from rankframe.loris.objective.penalties import Penalty
from rankframe.loris.solvers.problem import ColumnParameters, Iterate, Problem
from rankframe.preprocessing.encoder import Encoder


@dataclass(frozen=True)
class FactorPredictor:
    parameters: FactorParameters

    def predict(self, block: Block, rows: Array | None, model: ColumnParameters) -> Prediction:
        return Prediction(FactorPosterior(block, self.parameters).predict_link_scale())


@dataclass(frozen=True)
class FactorModel:
    problem: Problem
    parameters: FactorParameters
    has_common_scale: bool
    name: ClassVar[ImputationModelName] = "factor"

    @classmethod
    def fit(cls, convex_fit: ConvexFit, encoder: Encoder) -> Self:
        trainer = FactorTrainer(convex_fit.problem, convex_fit.penalty, convex_fit.solution.iterate)
        parameters = trainer.fit(should_stop_early=False)
        return cls(convex_fit.problem, parameters, encoder.schema.has_common_scale)

    def fit_predictor(self, *, for_new_rows: bool) -> FactorPredictor:
        return FactorPredictor(self.parameters)

    def fit_sampler(self, seed: int) -> Sampler:
        all_columns = np.ones(self.problem.n_columns, bool)
        sampler = FactorSampler(
            self.problem, self.parameters, self.has_common_scale, all_columns, seed
        )
        return Sampler(sampler.draw_column_parameters, partial(_prepare_block, sampler))


def _prepare_block(sampler: FactorSampler, block: Block) -> BlockSampler:
    return partial(sampler.draw_cells, FactorPosterior(block, sampler.model))


def _score_block(
    block: Block, means: Array | None, model: FactorParameters, rotation: Array
) -> tuple[None, Array]:
    link = update_row_posterior(block, means, model, rotation).predict_link_scale()
    return None, sum_held_out_losses(block, model.likelihood, link)


def score_factor_model(problem: Problem, penalty: Penalty, point: Iterate) -> Array:
    """The `FoldScorer` of the factor model that starts from a fold's convex fit."""
    if not can_fit_factor_model(point):
        return score_convex_fit(problem, penalty, point)
    trainer = FactorTrainer(problem, penalty, point)
    for _ in range(HYPERPARAMETERS.scoring_sweeps):
        trainer.sweep()
    _, losses = trainer.map_blocks(_score_block)
    return losses
