"""Training of all variables' models on a sample of the rows, and single imputation with them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block
from rankframe._utils.threads import map_in_threads
from rankframe.impute.chained.column_model import ColumnModel
from rankframe.impute.chained.column_training import HeldOutPrediction, fit_column_model
from rankframe.impute.chained.features import FeatureBuilder
from rankframe.impute.chained.hyperparameters import HYPERPARAMETERS
from rankframe.impute.chained.leave_one_out import IncrementalPosterior
from rankframe.impute.chained.row_data import RowData
from rankframe.impute.chained.stacking import compute_r_squared
from rankframe.impute.chained.subject_effects import SubjectMeans, select_imputation_sources
from rankframe.impute.chained.target import Target
from rankframe.impute.factor.posterior import FactorParameters, FactorPosterior
from rankframe.impute.protocol import Prediction, VariablePrediction
from rankframe.loris.solvers.problem import ColumnParameters, Problem

# The expected number of rows in the training sample of a larger table.
MAX_TRAINING_ROWS = 30_000
# One variable's model is trained on at most this many of them.
MAX_ROWS_PER_TARGET = 10_000


def iter_visit_sequence(
    models: Sequence[ColumnModel], observed_mask: Array
) -> Iterator[tuple[int, Array]]:
    """Yield the index of a model and the indices of the rows that it imputes next.

    The first pass visits every missing value. The second visits those of predictable variables, in
    rows that have several missing values.
    """
    missing_mask = ~observed_mask[:, [model.target.first_column for model in models]]
    is_predictable = np.array([model.is_predictable for model in models], bool)
    revisit_mask = missing_mask & np.outer(missing_mask.sum(axis=1) > 1, is_predictable)
    for pass_mask in (missing_mask, revisit_mask):
        for model_index, row_mask in enumerate(pass_mask.T):
            if row_mask.any():
                yield model_index, np.flatnonzero(row_mask)


@dataclass(frozen=True)
class ChainedPredictor:
    """It contains no per-row data: a tree's leaf is the mean of at least two rows."""

    factor_parameters: FactorParameters
    feature_builder: FeatureBuilder
    columns: tuple[ColumnModel, ...]

    def predict(self, block: Block, rows: Array | None, model: ColumnParameters) -> Prediction:
        factor_posterior = FactorPosterior(block, self.factor_parameters)
        row_data = RowData.from_posterior(factor_posterior)
        posterior = IncrementalPosterior(row_data, self.factor_parameters)
        imputations = np.full(row_data.values.shape, np.nan)
        predictions = []
        for model_index, row_indices in iter_visit_sequence(self.columns, row_data.observed_mask):
            column_model = self.columns[model_index]
            target = column_model.target
            features = self.feature_builder.build_features(
                posterior, target, row_indices, imputations
            )
            values = column_model.impute(features)
            predictions.append(VariablePrediction(target.columns, row_indices, values))
            # As in missForest, earlier imputations are the predictors of later ones. An ordinal
            # variable's outputs are probabilities, which do not fit in its one column.
            if column_model.is_predictable and values.shape[1] == target.column_count:
                imputations[row_indices, target.columns] = values
        return Prediction(factor_posterior.predict_link_scale(), predictions)


def _sample_training_rows(
    block: Block, _: None, parameters: FactorParameters, fraction: float, seed: int
) -> tuple[None, list[RowData]]:
    sample = block.sample_rows(fraction, seed)
    if sample is None:
        return None, []
    return None, [RowData.from_posterior(FactorPosterior(sample, parameters))]


class ColumnFit(NamedTuple):
    """One variable's model, with the data of its training rows."""

    model: ColumnModel
    held_out: HeldOutPrediction
    outputs: Array
    """Rows x outputs of the observed values, on the scale of `ColumnFeatures.transform`."""
    values: Array
    """The variable's first column of observed values."""
    variance_predictor: Array


class ChainedTrainer:
    """Trains each variable's model when it is first requested, and caches it."""

    def __init__(
        self,
        problem: Problem,
        factor_parameters: FactorParameters,
        subject_means: SubjectMeans | None,
        seed: int,
    ) -> None:
        fraction = MAX_TRAINING_ROWS / problem.n_rows
        _, samples = problem.blocks.map(
            _sample_training_rows, None, factor_parameters, fraction, seed
        )
        self._rows = RowData.concatenate(samples)
        self._factor_parameters = factor_parameters
        self._seed = seed
        self._targets = Target.list_from_likelihood(problem.likelihood)
        self._fit_by_column: dict[int, ColumnFit | None] = {}
        sources = None
        if subject_means is not None:
            posterior = IncrementalPosterior(self._rows, factor_parameters)
            sources = select_imputation_sources(subject_means, posterior, self._targets)
        self.feature_builder = FeatureBuilder.from_rows(
            self._rows, self._targets, subject_means, sources
        )

    def _fit_target(self, posterior: IncrementalPosterior, target: Target) -> ColumnFit | None:
        """Return None if the factor model already predicts the variable almost exactly."""
        observed_rows = np.flatnonzero(posterior.observed_mask[:, target.first_column])
        rng = np.random.default_rng(self._seed)
        row_indices = rng.permutation(observed_rows)[:MAX_ROWS_PER_TARGET]
        features = self.feature_builder.build_features(posterior, target, row_indices)
        values = posterior.values[row_indices, target.columns]
        output_count = features.factor_prediction.shape[1]
        outputs = features.transform(target.encode_outputs(values, output_count))
        if features.baseline is None:
            factor_r_squared = compute_r_squared(outputs, features.factor_prediction)
            if factor_r_squared > HYPERPARAMETERS.exact_fit_r_squared:
                return None
        seed = [self._seed, target.first_column]
        model, held_out = fit_column_model(target, features, outputs, seed)
        return ColumnFit(model, held_out, outputs, values[:, 0], features.variance_predictor)

    def fit_columns(self, requested_columns: Array) -> list[ColumnFit]:
        """Return the fits for a mask of X's columns, from the most often observed variable down.

        Variables that are left to the factor model are omitted.
        """
        observed_counts = self._rows.observed_mask.sum(axis=0)
        is_eligible = requested_columns & (observed_counts >= HYPERPARAMETERS.min_observed_rows)
        targets = [target for target in self._targets if is_eligible[target.first_column]]
        targets.sort(key=lambda target: -observed_counts[target.first_column])
        unfitted = [target for target in targets if target.first_column not in self._fit_by_column]
        if unfitted:
            posterior = IncrementalPosterior(self._rows, self._factor_parameters)
            new_fits = map_in_threads(partial(self._fit_target, posterior), unfitted)
            for target, fit in zip(unfitted, new_fits, strict=True):
                self._fit_by_column[target.first_column] = fit
        fits = [self._fit_by_column[target.first_column] for target in targets]
        return [fit for fit in fits if fit is not None]

    def build_predictor(self, requested_columns: Array) -> ChainedPredictor:
        fits = self.fit_columns(requested_columns)
        models = tuple(fit.model.drop_unused_forest() for fit in fits)
        return ChainedPredictor(self._factor_parameters, self.feature_builder, models)
