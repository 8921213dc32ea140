"""The convex optimum as an `ImputationModel`."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block
from rankframe.impute.convex.bootstrap import fit_bootstrap_replicate
from rankframe.impute.convex.dispersion import estimate_dispersion
from rankframe.impute.convex.row_posterior import Dispersion, RowPosterior
from rankframe.impute.protocol import (
    BlockSampler,
    ImputationModelName,
    Prediction,
    Predictor,
    Sampler,
)
from rankframe.loris.model_selection.convex_fit import ConvexFit
from rankframe.loris.solvers.problem import ColumnParameters
from rankframe.loris.solvers.rows import predict_link_scale, resolve_row_parameters
from rankframe.preprocessing.encoder import Encoder


@dataclass(frozen=True)
class ConvexPredictor:
    def predict(
        self, block: Block, row_parameters: Array | None, column_parameters: ColumnParameters
    ) -> Prediction:
        row_parameters = resolve_row_parameters(block, row_parameters, column_parameters)
        return Prediction(predict_link_scale(block, row_parameters, column_parameters))


@dataclass(frozen=True)
class ConvexModel:
    convex_fit: ConvexFit
    predictor: Predictor = ConvexPredictor()
    name: ClassVar[ImputationModelName] = "convex"

    @classmethod
    def fit(cls, convex_fit: ConvexFit, encoder: Encoder) -> Self:
        return cls(convex_fit)

    def fit_predictor(self, *, for_new_rows: bool) -> Predictor:
        return self.predictor

    def fit_sampler(self, seed: int) -> Sampler:
        dispersion = estimate_dispersion(self.convex_fit)

        def draw_parameters(rng: np.random.Generator) -> ColumnParameters:
            return fit_bootstrap_replicate(self.convex_fit, dispersion, rng).column_parameters

        return Sampler(draw_parameters, partial(_prepare_block, dispersion))


def _prepare_block(dispersion: Dispersion, block: Block) -> BlockSampler:
    def draw_values(column_parameters: ColumnParameters, rng: np.random.Generator) -> Array:
        return RowPosterior(block, column_parameters, dispersion).draw_values(rng)

    return draw_values
