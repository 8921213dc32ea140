"""Chained equations as an `ImputationModel`: one model per variable, given all the others."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block
from rankframe.impute.chained.sampling import ChainedSampler
from rankframe.impute.chained.subject_effects import SubjectMeans
from rankframe.impute.chained.training import ChainedTrainer
from rankframe.impute.factor.model import FactorModel
from rankframe.impute.factor.sampling import FactorSampler
from rankframe.impute.factor.training import FactorTrainer
from rankframe.impute.protocol import ImputationModelName, Predictor, Sampler
from rankframe.loris.model_selection.convex_fit import ConvexFit
from rankframe.loris.solvers.problem import Iterate
from rankframe.preprocessing.encoder import Encoder


def _count_missing(block: Block, _: None) -> tuple[None, Array]:
    return None, block.layout.sum_by_column(block.weights == 0)


def _remove_subject_effects(convex_fit: ConvexFit, encoder: Encoder) -> Iterate:
    """Zero the group effects of a panel's subjects. Leave-one-out subject means replace them.

    The effect of a small group would leak the value of each of its cells.
    """
    point = convex_fit.solution.iterate
    if encoder.panel is None:
        return point
    metadata = encoder.effect_metadata
    subject_name = str(encoder.panel.subject_term.name)
    is_subject = (metadata["kind"] == "group") & (metadata["source"] == subject_name)
    effects = point.effects.copy()
    effects[convex_fit.problem.design.alpha_slice][is_subject.to_numpy(bool)] = 0
    return replace(point, effects=effects)


@dataclass(frozen=True)
class ChainedModel:
    factor_model: FactorModel
    """One of each variable's base estimators. It also imputes the variables without a model."""
    trainer: ChainedTrainer
    has_missing: Array
    """By column of X."""
    name: ClassVar[ImputationModelName] = "chained"

    @classmethod
    def fit(cls, convex_fit: ConvexFit, encoder: Encoder) -> Self:
        """Train the factor model, and a model for each variable that has missing values."""
        problem = convex_fit.problem
        schema = encoder.schema
        start = _remove_subject_effects(convex_fit, encoder)
        parameters = FactorTrainer(problem, convex_fit.penalty, start).fit(should_stop_early=True)
        subject_means = None
        if encoder.panel is not None:
            subject_count = len(encoder.panel.subject_term.categories)
            subject_means = SubjectMeans.from_blocks(
                problem.blocks, schema.log_origins, subject_count
            )
        trainer = ChainedTrainer(problem, parameters, subject_means, convex_fit.config.seed)
        _, missing_counts = problem.blocks.map(_count_missing, None)
        has_missing = missing_counts > 0
        trainer.fit_columns(has_missing)
        return cls(FactorModel(problem, parameters, schema.has_common_scale), trainer, has_missing)

    def fit_predictor(self, *, for_new_rows: bool) -> Predictor:
        requested_columns = self.has_missing | for_new_rows
        if not requested_columns.any():
            return self.factor_model.fit_predictor(for_new_rows=for_new_rows)
        return self.trainer.build_predictor(requested_columns)

    def fit_sampler(self, seed: int) -> Sampler:
        factor_model = self.factor_model
        column_fits = self.trainer.fit_columns(self.has_missing)
        if not column_fits:
            return factor_model.fit_sampler(seed)
        remaining_columns = np.copy(self.has_missing)
        for column_fit in column_fits:
            remaining_columns[column_fit.model.target.columns] = False
        factor_sampler = FactorSampler(
            factor_model.problem,
            factor_model.parameters,
            factor_model.has_common_scale,
            remaining_columns,
            seed,
        )
        sampler = ChainedSampler.from_column_fits(
            factor_sampler, self.trainer.feature_builder, column_fits
        )
        return Sampler(sampler.draw_parameters, sampler.prepare_block)
