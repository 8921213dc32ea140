"""The base classes of the regression estimators: input handling, units and prediction."""

import os
import warnings
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    MultiOutputMixin,
    RegressorMixin,
    TransformerMixin,
    clone,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from rankframe._utils.messages import build_summary
from rankframe._utils.threads import use_thread_pool
from rankframe._utils.validation import check_n_jobs, check_option
from rankframe.errors import InputError
from rankframe.preprocessing.conversion import is_dask, load_into_memory
from rankframe.regression import inputs
from rankframe.regression.adjustment import (
    Adjustment,
    compute_predictor_moments,
    compute_response_scale,
    find_confounder_indices,
)
from rankframe.regression.inputs import TrainingData
from rankframe.regression.intervals import ResidualDistribution
from rankframe.regression.solvers.preparation import PreparedData
from rankframe.regression.solvers.problem import Estimate
from rankframe.regression.solvers.projection import factorize_estimate
from rankframe.regression.solvers.sample import Sample
from rankframe.regression.tuning import Tuner

if TYPE_CHECKING:
    from rankframe.distributed.lazy_types import DaskArray

type OutputArray = np.ndarray | DaskArray

# `summary` prints these fitted attributes, if the estimator has them.
SUMMARY_FIELDS = ("rank", "penalty", "nuclear_penalty", "ridge", "noise_level", "objective", "gap")
MAX_SUMMARY_PREDICTORS = 15
# Only some settings assign these, so `fit` deletes the values of an earlier fit.
OPTIONAL_FITTED_ATTRIBUTES = (
    "validation_",
    "noise_level_",
    "held_out_errors_",
    "shares_",
    "_residual_distribution",
)


@dataclass(eq=False, repr=False, kw_only=True)
class Regression(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """The linear model Y = intercept + X A + noise. Subclasses define the estimator of A.

    X has m rows and p predictors, and Y has T responses.

    Args:
        fit_intercept: Whether each response has an unpenalised intercept.
        unpenalized: Confounders, as names, indices or a boolean mask of the columns of X. They are
            always in the model and are not shrunk. The rank, factors and scores exclude them.
        validate: Whether to cross-validate even if no setting needs it, for `predict_interval`.
        cv: A number of folds, a scikit-learn splitter, or a list of splits.
        n_jobs: The number of threads, or -1 for all cores. None uses as many as BLAS may use.
        random_state: The seed of the folds.

    Attributes:
        coef_: The transpose of A, shape `(T, p)`, or `(p,)` if Y was a vector.
        intercept_: Shape `(T,)`, or a float if Y was a vector.
        support_: A boolean mask of the predictors in the model.
        held_out_errors_: After cross-validation, the sums of squared test errors, shape
            `(n_folds, T)`. Each fold is scored at the setting that the other folds choose.
    """

    fit_intercept: bool = True
    unpenalized: Any = None
    validate: bool = False
    cv: Any = 5
    n_jobs: int | None = None
    random_state: int | np.random.Generator | np.random.RandomState | None = 0
    supports_missing_y = True

    if TYPE_CHECKING:
        coef_: np.ndarray = field(init=False)
        intercept_: Any = field(init=False)

    def _check_options(self) -> None:
        """Validate the constructor's arguments, before any data is read."""
        params = self.get_params()
        if isinstance(self.cv, Number | str):
            check_option("cv", self.cv, is_integer=True, minimum=2)
        check_n_jobs(self.n_jobs)
        check_option("tol", params.get("tol"), (None,), minimum=0)
        check_option("max_iter", params.get("max_iter", 1), is_integer=True, minimum=1)
        check_option("noise_level", params.get("noise_level"), (None,), minimum=0)

    def _should_standardize(self) -> bool:
        return True

    def _resolve_scale_responses(self) -> bool | str:
        return False

    def _solve(self, tuner: Tuner) -> Estimate:
        """Fit `tuner.full_data`, and set the attributes that describe the tuning and the solver."""
        raise NotImplementedError

    def _read_training_data(
        self, X: Any, Y: Any, sample_weight: Any, groups: Any = None
    ) -> TrainingData:
        self._check_options()
        if is_dask(X):
            from rankframe.regression import partitioned

            if groups is not None:
                raise InputError("groups is not supported with Dask input. Leave it out.")
            return partitioned.read_training_data(self, X, Y, sample_weight)
        return inputs.read_training_data(self, X, load_into_memory(Y), sample_weight, groups)

    def _build_tuner(
        self, training: TrainingData, scale_responses: bool | str
    ) -> tuple[Tuner, Adjustment]:
        sample = training.sample
        if not self.supports_missing_y and np.isnan(sample.y).any():
            raise InputError(
                f"Y has missing values (NaN), which {type(self).__name__} cannot fit. Use "
                "SparseLowRankRegression, NuclearNormRegression, RowSparseRegression or "
                "SparseRegression: they fit the observed values."
            )
        confounder_indices = find_confounder_indices(
            self.unpenalized, training.predictor_names, sample.x.shape[1]
        )
        response_scale = compute_response_scale(sample, scale_responses)
        adjustment = Adjustment(response_scale, confounder_indices, self.fit_intercept)
        tuner = Tuner(
            adjustment.adjust_training_data(training),
            fit_intercept=self.fit_intercept,
            standardize=self._should_standardize(),
        )
        return tuner, adjustment

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: ArrayLike | None = None
    ) -> Self:
        """Fit the responses on the predictors. Rows are paired by position.

        Args:
            X: The predictors, shape `(m, p)`: an array, a data frame, a SciPy sparse matrix, or a
                Dask array or data frame.
            y: The responses, shape `(m, T)` or `(m,)`.
            sample_weight: One weight for each row. Integers that include 1 are frequency weights,
                which count repeats of a row. Any others are relative precisions.
            groups: One label for each row. Cross-validation holds out each group as a whole.

        Returns:
            The fitted estimator.
        """
        training = self._read_training_data(X, y, sample_weight, groups)
        for name in OPTIONAL_FITTED_ATTRIBUTES:
            self.__dict__.pop(name, None)
        with use_thread_pool(self.n_jobs):
            tuner, adjustment = self._build_tuner(training, self._resolve_scale_responses())
            estimate = self._solve(tuner)
            response_scale = adjustment.response_scale
            self._store_estimate(
                replace(tuner.full_data, y_mean=tuner.full_data.y_mean * response_scale),
                Estimate(estimate.support, estimate.coef * response_scale),
            )
            if adjustment.has_confounders:
                self._store_confounders(training.sample, adjustment)
            self._store_held_out_errors(tuner, response_scale)
        self.response_scale_ = response_scale
        # Unlike `feature_names_in_`, these need not be strings.
        self.predictor_names_ = training.predictor_names
        self.response_names_ = training.response_names
        if training.is_vector:
            self.coef_ = self.coef_[0]
            self.intercept_ = self.intercept_[0]
        return self

    def _store_estimate(self, data: PreparedData, estimate: Estimate) -> None:
        unscaled, self.intercept_ = data.unscale_estimate(estimate)
        coef = unscaled.expand_coef(np.arange(data.problem.n_predictors))
        self.coef_ = np.ascontiguousarray(coef.T)
        self.support_ = np.asarray(coef.any(axis=1))
        self.x_mean_ = data.x_mean
        self.x_scale_ = data.x_std

    def _store_confounders(self, sample: Sample, adjustment: Adjustment) -> None:
        self.intercept_ = adjustment.update_confounder_coef(sample, self.coef_)
        self.support_[adjustment.confounder_indices] = True
        self.x_mean_, self.x_scale_ = compute_predictor_moments(sample, self.fit_intercept)

    def _store_held_out_errors(self, tuner: Tuner, response_scale: np.ndarray) -> None:
        trial = tuner.selected_trial
        if trial is None and self.validate:
            estimates = [
                clone(self)._solve(tuner.restrict_to_fold(fold.train)) for fold in tuner.folds
            ]
            trial = tuner.score_estimates({}, estimates)
        if trial is not None and trial.estimates:
            self.held_out_errors_ = (trial.squared_errors + trial.optimism) * response_scale**2
            self._residual_distribution = ResidualDistribution.from_trial(
                tuner, trial, response_scale
            )

    def _apply_affine_map(
        self, X: Any, matrix: np.ndarray, offset: np.ndarray | float
    ) -> OutputArray:
        if is_dask(X):
            from rankframe.regression import partitioned

            return partitioned.apply_affine_map(self, X, matrix, offset)
        x = inputs.validate_predictors(self, X, reset=False)
        with use_thread_pool(self.n_jobs):
            return x @ matrix + offset

    def predict(self, X: Any) -> OutputArray:
        """Predict the expected responses.

        Args:
            X: The predictors, shape `(n, p)`.

        Returns:
            An array of shape `(n, T)`, or `(n,)` if Y was a vector. It is a lazy Dask array if `X`
            is a Dask collection.
        """
        check_is_fitted(self, "coef_")
        return self._apply_affine_map(X, self.coef_.T, self.intercept_)

    def predict_interval(self, X: Any, level: float = 0.95) -> tuple[OutputArray, OutputArray]:
        """Compute prediction intervals from the quantiles of the cross-validation residuals.

        The coverage is marginal: it holds on average over rows like the training rows. If the
        residuals are too few for `level`, Student's t distribution extrapolates them.

        Args:
            X: The predictors, shape `(n, p)`.
            level: The coverage probability, between 0 and 1.

        Returns:
            The lower and the upper limits, each like the result of `predict`.
        """
        check_option("level", level, exclusive_minimum=0, exclusive_maximum=1)
        check_is_fitted(self, "coef_")
        if not hasattr(self, "_residual_distribution"):
            raise InputError("Intervals need held-out residuals. Fit again with validate=True.")
        predictions = self.predict(X)
        lower_margin, upper_margin = self._residual_distribution.compute_margins(level)
        return predictions + lower_margin, predictions + upper_margin

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> float:
        """Compute the coefficient of determination, R squared.

        Args:
            X: The predictors, shape `(n, p)`.
            y: The responses, which may have missing values.
            sample_weight: One weight for each row.

        Returns:
            The mean over the responses of R squared on the observed values. Responses with fewer
            than two observed values are left out, and the result is NaN if none remains.
        """
        predictions = np.asarray(self.predict(X))
        y = np.asarray(load_into_memory(y), float)
        if not np.isnan(y).any():
            return float(r2_score(y, predictions, sample_weight=sample_weight))
        n_rows = len(y)
        weights = np.broadcast_to(1.0 if sample_weight is None else sample_weight, n_rows)
        responses = y.reshape(n_rows, -1).T
        scores = []
        for actual, predicted in zip(responses, predictions.reshape(n_rows, -1).T, strict=True):
            rows = np.flatnonzero(~np.isnan(actual))
            if len(rows) > 1:
                scores.append(r2_score(actual[rows], predicted[rows], sample_weight=weights[rows]))
        return float(np.mean(scores)) if scores else np.nan

    def coefficients(self) -> pd.DataFrame:
        """Tabulate the coefficients with their labels.

        Returns:
            A row for the intercept and one for each predictor, with a column for each response.
        """
        check_is_fitted(self, "coef_")
        values = np.vstack([self.intercept_, np.atleast_2d(self.coef_).T])
        names = self.predictor_names_
        labels = range(self.n_features_in_) if names is None else names
        index = pd.Index(["(intercept)", *labels], name="predictor")
        return pd.DataFrame(values, index, self.response_names_)

    def summary(self) -> str:
        """Summarise the fit.

        Returns:
            A few lines of text with the model's size, its settings and its largest effects.
        """
        slopes = self.coefficients().iloc[1:]
        n_predictors, n_responses = slopes.shape
        effects = pd.Series(compute_effect_sizes(self), slopes.index)[self.support_]
        lines = [
            f"{type(self).__name__}: {n_responses:,} responses on {len(effects):,} of "
            f"{n_predictors:,} predictors"
        ]
        for name in SUMMARY_FIELDS:
            value = getattr(self, f"{name}_", None)
            if value is not None:
                lines.append(f"{name:<16}{value:.6g}")
        if hasattr(self, "shares_"):
            weights = ", ".join(f"{weight:.0%} {name}" for name, weight in self.shares_.items())
            lines.append(f"{'shares':<16}{weights}")
        if (self.response_scale_ != 1).any():
            lines.append("Each response was divided by its standard deviation for the fit.")
        if len(effects):
            lines.append("Strongest effects of one standard deviation, as root mean squares:")
            largest_effects = effects.nlargest(MAX_SUMMARY_PREDICTORS)
            lines += [f"  {effect:11.4g}  {name}" for name, effect in largest_effects.items()]
        return build_summary(lines)

    def _warn_unconverged(self, detail: str) -> None:
        warnings.warn(
            f"{type(self).__name__} stopped before converging, {detail}. Increase max_iter or tol.",
            ConvergenceWarning,
            skip_file_prefixes=(os.path.dirname(__file__),),
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def compute_effect_sizes(model: Regression) -> np.ndarray:
    """Return the root mean square change of the responses per standard deviation of a predictor."""
    return np.sqrt((np.atleast_2d(model.coef_) ** 2).mean(axis=0)) * model.x_scale_


@dataclass(eq=False, repr=False, kw_only=True)
class TunedRegression(Regression):
    """A regression with a penalty or a rank.

    Args:
        noise_level: The standard deviation of the noise. By default it is estimated where needed.
        standardize: Whether predictors are scaled to unit variance for the fit. Coefficients are
            reported in the original units either way.
        scale_responses: Whether each response is divided by its standard deviation for the fit.
            "auto" does so if those differ more than tenfold, unless least squares shows similar
            noise levels, or a penalty, the rank or the noise level is given as a number.

    Attributes:
        response_scale_: The divisor of each response, shape `(T,)`.
    """

    noise_level: float | None = None
    standardize: bool = True
    scale_responses: bool | str = "auto"

    def _check_options(self) -> None:
        super()._check_options()
        if self.scale_responses not in ("auto", True, False):
            raise InputError(
                f"scale_responses must be 'auto', True or False, not {self.scale_responses!r}."
            )

    def _should_standardize(self) -> bool:
        return bool(self.standardize)

    def _resolve_scale_responses(self) -> bool | str:
        has_numeric_setting = any(
            isinstance(getattr(self, name, None), Number)
            for name in ("penalty", "nuclear_penalty", "rank", "noise_level")
        )
        if self.scale_responses == "auto" and has_numeric_setting:
            return False
        return self.scale_responses


class LowRankRegression(ClassNamePrefixFeaturesOutMixin, TransformerMixin, TunedRegression):
    """A regression whose coefficients factor: `coef_.T = left_factor_ @ right_factor_`.

    Attributes:
        rank_: The rank of `coef_`.
        left_factor_: Shape `(p, rank)`. It maps centred predictors to the scores of `transform`.
        right_factor_: Shape `(rank, T)`, with orthonormal rows. It maps scores to responses.
        singular_values_: The singular values of the centred fitted values.
    """

    def _store_estimate(self, data: PreparedData, estimate: Estimate) -> None:
        super()._store_estimate(data, estimate)
        self.singular_values_, right_vectors = factorize_estimate(data.problem, estimate)
        self.left_factor_ = self.coef_.T @ right_vectors
        self.right_factor_ = right_vectors.T
        self.rank_ = self._n_features_out = right_vectors.shape[1]
        self._score_matrix = self.left_factor_
        self._score_offset = -self.x_mean_ @ self.left_factor_

    def _store_confounders(self, sample: Sample, adjustment: Adjustment) -> None:
        """Also residualise the scores on the confounders."""
        super()._store_confounders(sample, adjustment)
        control_coef = adjustment.fit_controls(sample, sample.x @ self.left_factor_)
        self._score_matrix = self.left_factor_.copy()
        self._score_matrix[adjustment.confounder_indices] -= control_coef[1:]
        self._score_offset = -control_coef[0]

    def transform(self, X: Any) -> OutputArray:
        """Compute the scores of the latent factors.

        Args:
            X: The predictors, shape `(n, p)`.

        Returns:
            An array of shape `(n, rank)`, lazy if `X` is a Dask collection. On the training rows
            its columns are uncorrelated and in decreasing order of variance.
        """
        check_is_fitted(self, "coef_")
        return self._apply_affine_map(X, self._score_matrix, self._score_offset)
