"""Cross-validated comparison of the estimators, with a stability-selected list of predictors."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import divide_or_default
from rankframe._utils.messages import build_summary, format_labels
from rankframe._utils.threads import create_progress_bar, map_in_threads, use_thread_pool
from rankframe._utils.validation import check_option
from rankframe.errors import InputError
from rankframe.preprocessing.profile import compute_profile
from rankframe.preprocessing.sentinels import count_sentinels, warn_about_sentinels
from rankframe.regression import convex
from rankframe.regression.adjustment import (
    Adjustment,
    compute_response_scale,
    find_confounder_indices,
)
from rankframe.regression.alignment import join_tables, join_tables_with_groups
from rankframe.regression.base import OutputArray, Regression, TunedRegression, compute_effect_sizes
from rankframe.regression.exhaustive import ExhaustiveSparseLowRankRegression
from rankframe.regression.folds import Split, derive_fold_seed, encode_groups, split_rows
from rankframe.regression.hyperparameters import HYPERPARAMETERS
from rankframe.regression.inputs import get_column_names
from rankframe.regression.predictor_encoder import PredictorEncoder
from rankframe.regression.reduced_rank import LeastSquaresRegression, ReducedRankRegression
from rankframe.regression.solvers.sample import Sample
from rankframe.regression.sparse_low_rank import SparseLowRankRegression
from rankframe.regression.stability import compute_selection_frequencies

# The order breaks ties between equal errors, so the more parsimonious estimators come first.
ESTIMATORS: dict[str, Callable[[], Regression]] = {
    "sparse-low-rank": SparseLowRankRegression,
    "exhaustive": ExhaustiveSparseLowRankRegression,
    "row-sparse": convex.RowSparseRegression,
    "convex-sparse-low-rank": convex.ConvexSparseLowRankRegression,
    "sparse": convex.SparseRegression,
    "reduced-rank": ReducedRankRegression,
    "nuclear-norm": convex.NuclearNormRegression,
    "least-squares": LeastSquaresRegression,
}
# With more predictors, the exhaustive search is too slow to run by default.
MAX_DEFAULT_EXHAUSTIVE_PREDICTORS = 14
MAX_SUMMARY_PREDICTORS = 20


@dataclass(frozen=True, eq=False)
class RegressionComparison:
    """The result of `compare_regressions`.

    Attributes:
        scores: One row for each model, the best first. `error` is the held-out squared error
            relative to that of the `baseline`, and `se` is its standard error. `predictors` and
            `rank` describe the fit to all rows.
        predictors: One row for each predictor, in decreasing order of stability. `effect` is the
            root mean square change of the responses per standard deviation, under the best model.
            `stability` is the fraction of 50 half-samples that select it. `shortlisted` is whether
            that is at least 80%.
        responses: One row for each response. `explained` is the fraction of its held-out variance
            that the best model explains.
        models: Each estimator by name, fitted to all rows of `x` and `y`.
        response_scale: The standard deviations of the responses if those differ more than tenfold,
            and otherwise ones.
        x: The encoded predictors.
        y: The responses, divided by `response_scale`.
        n_folds: The number of folds.
        false_selections: The bound on the expected number of irrelevant predictors in the
            shortlist (the per-family error rate).
        confounders: The labels of the unpenalised predictors.
    """

    scores: pd.DataFrame
    predictors: pd.DataFrame = field(repr=False)
    responses: pd.DataFrame = field(repr=False)
    models: dict[str, Regression] = field(repr=False)
    response_scale: np.ndarray = field(repr=False)
    x: pd.DataFrame = field(repr=False)
    y: pd.DataFrame = field(repr=False)
    n_folds: int = field(repr=False)
    false_selections: float = field(repr=False)
    confounders: list[Hashable] = field(repr=False)
    _encoder: PredictorEncoder = field(repr=False)

    @property
    def baseline(self) -> str:
        """A description of the model whose error is 1."""
        return "the confounders alone" if self.confounders else "the means"

    @property
    def best(self) -> str:
        """The name of the estimator with the smallest error."""
        return str(self.scores.index[0])

    @property
    def scaled(self) -> bool:
        """Whether the responses were divided by their standard deviations."""
        return bool((self.response_scale != 1).any())

    @property
    def shortlist(self) -> pd.DataFrame:
        """The rows of `predictors` that stability selection retains."""
        return self.predictors[self.predictors["shortlisted"]]

    @property
    def ties(self) -> list[str]:
        """The other models whose error is within one standard error of the smallest."""
        errors = self.scores["error"]
        max_error = errors[self.best] + self.scores["se"][self.best]
        return list(errors.index[errors <= max_error][1:])

    def coefficients(self) -> pd.DataFrame:
        """Tabulate the coefficients of the best model, in the original units.

        Returns:
            A row for the intercept and one for each predictor, with a column for each response.
            The first category of a binary column is the reference, and has the coefficient 0.
        """
        table = self.models[self.best].coefficients() * self.response_scale
        labels = [table.index[0], *self._encoder.labels_with_references]
        return table.reindex(labels, fill_value=0.0)

    def predict(self, X: Any) -> pd.DataFrame:
        """Predict with the best model.

        Args:
            X: New rows, with the columns of the training predictors.

        Returns:
            The expected responses, in the original units.
        """
        x = self._encoder.encode_predictors(X)
        return self._unscale_responses(self.models[self.best].predict(x), x.index)

    def predict_interval(self, X: Any, level: float = 0.95) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Compute the prediction intervals of the best model.

        Args:
            X: New rows, with the columns of the training predictors.
            level: The coverage probability, between 0 and 1.

        Returns:
            The lower and the upper limits, in the original units.
        """
        x = self._encoder.encode_predictors(X)
        lower, upper = self.models[self.best].predict_interval(x, level)
        return self._unscale_responses(lower, x.index), self._unscale_responses(upper, x.index)

    def _unscale_responses(self, values: OutputArray, index: pd.Index) -> pd.DataFrame:
        return pd.DataFrame(values * self.response_scale, index, self.y.columns)

    def summary(self) -> str:
        """Summarise the comparison.

        Returns:
            The table of scores and the shortlist, as text.
        """
        table = self.scores.reset_index().to_string(index=False, float_format="{:.3f}".format)
        lines = [f"Held-out error, where 1 is that of predicting by {self.baseline}:", table, ""]
        if self.scaled:
            lines.append(
                "The responses differ in scale, so each was divided by its standard deviation."
            )
        selected_count = self.scores["predictors"][self.best] - len(self.confounders)
        if not selected_count or self.scores["error"][self.best] >= 1:
            lines.append(f"Nothing predicts these responses better than {self.baseline}.")
            return build_summary(lines)
        ties = f" Within one standard error: {', '.join(self.ties)}." if self.ties else ""
        lines.append(f"Best: {self.best}.{ties}")
        if len(self.shortlist):
            names = format_labels(self.shortlist.index, MAX_SUMMARY_PREDICTORS)
            lines.append(f"Shortlist: {names}.")
            lines.append(
                f"On average, at most {self.false_selections:g} on such a list is there by chance."
            )
        else:
            effects = self.predictors["effect"].drop(self.confounders)
            names = format_labels(effects.nlargest(selected_count).index, MAX_SUMMARY_PREDICTORS)
            lines.append(
                f"No predictor is stable enough for the shortlist. Largest effects: {names}."
            )
        return build_summary(lines)

    def __repr__(self) -> str:
        return self.summary()


def compare_regressions(
    X: Any,
    Y: Any,
    models: Iterable[str] | None = None,
    *,
    cv: Any = 5,
    groups: Any = None,
    unpenalized: Any = None,
    false_selections: float = 1.0,
    n_jobs: int | None = None,
    random_state: int = 0,
) -> RegressionComparison:
    """Cross-validate the estimators with their defaults, and run stability selection.

    Each estimator is scored on each fold at the setting that the other folds choose for it.

    Args:
        X: The predictors, as an array or a data frame. A categorical column becomes one indicator
            for each category, or a single indicator if it has two.
        Y: The responses, which may have missing values (NaN). Rows are joined by label if both
            tables have labels, and otherwise by position.
        models: Some of "sparse-low-rank", "exhaustive", "row-sparse", "sparse",
            "convex-sparse-low-rank", "reduced-rank", "nuclear-norm" and "least-squares". By
            default, all that can fit the data, but "exhaustive" only up to 14 predictors.
        cv: A number of folds, or a scikit-learn splitter. If it holds out contiguous rows, as
            `TimeSeriesSplit` does, stability selection also subsamples contiguous blocks.
        groups: The name of a column of X, or one label for each row of X. Each group is held out
            as a whole.
        unpenalized: The names of confounders in X. Every model includes them without shrinkage.
        false_selections: A bound on the expected number of irrelevant predictors in the shortlist.
        n_jobs: The number of threads, as in the estimators.
        random_state: The seed of the folds and the half-samples.

    Returns:
        The scores, the fitted models and the shortlist of predictors.
    """
    check_option("false_selections", false_selections, exclusive_minimum=0)
    x, y, encoder, group_codes = _read_inputs(X, Y, groups, cv, n_jobs)
    seed = derive_fold_seed(random_state)
    confounders = encoder.get_feature_labels(unpenalized)
    splits = split_rows(cv, x, y, group_codes, seed)
    model_names = _select_model_names(models, x, y)
    cluster_codes = _assign_time_blocks(splits, len(y)) if group_codes is None else group_codes
    x_values = x.to_numpy(float)
    with use_thread_pool(n_jobs):
        response_scale = compute_response_scale(Sample.from_arrays(x_values, y.to_numpy()), "auto")
        y = y / response_scale
        fitted_models = _fit_models(model_names, x, y, splits, confounders)
        confounder_indices = find_confounder_indices(confounders, get_column_names(x), x.shape[1])
        adjustment = Adjustment(np.ones(y.shape[1]), confounder_indices, has_intercept=True)
        frequencies = compute_selection_frequencies(
            x_values, y.to_numpy(), cluster_codes, adjustment, false_selections, seed
        )
        baseline_errors = _compute_baseline_errors(x_values, y, splits, adjustment)
    scores = _tabulate_scores(fitted_models, baseline_errors.sum(axis=1))
    best_model = fitted_models[scores.index[0]]
    beats_baseline = scores["error"].iloc[0] < 1 - 1e-9
    return RegressionComparison(
        scores=scores,
        predictors=_tabulate_predictors(best_model, x.columns, frequencies, beats_baseline),
        responses=_tabulate_responses(best_model, y.columns, baseline_errors),
        models=fitted_models,
        response_scale=response_scale,
        x=x,
        y=y,
        n_folds=len(splits),
        false_selections=false_selections,
        confounders=list(x.columns[confounder_indices]),
        _encoder=encoder,
    )


class _Inputs(NamedTuple):
    x: pd.DataFrame
    y: pd.DataFrame
    encoder: PredictorEncoder
    group_codes: np.ndarray | None


def _read_inputs(X: Any, Y: Any, groups: Any, cv: Any, n_jobs: int | None) -> _Inputs:
    """Join, encode and validate the tables, and drop the rows without an observed response."""
    if groups is None:
        x, y = join_tables(X, Y)
    else:
        if not isinstance(groups, str):
            encode_groups(groups, len(X))  # Validates them against the rows of X before the join.
        x, y, groups = join_tables_with_groups(X, Y, groups)
    encoder = PredictorEncoder.from_frame(x)
    x = encoder.encode_predictors(x)
    warn_about_sentinels(compute_profile(y), partial(count_sentinels, y))
    # All estimators reject the same input, so validate it once, before any is fitted.
    convex.RowSparseRegression(cv=cv, n_jobs=n_jobs)._read_training_data(x, y, None, groups)
    has_response = y.notna().any(axis=1).to_numpy()
    n_rows = int(has_response.sum())
    if isinstance(cv, Integral) and n_rows < int(cv) + 2:
        raise InputError(f"{n_rows} rows are too few for {cv} folds. Use more rows or fewer folds.")
    group_codes = None if groups is None else encode_groups(groups[has_response], n_rows)
    return _Inputs(x[has_response], y[has_response].astype(float), encoder, group_codes)


def _select_model_names(
    models: Iterable[str] | None, x: pd.DataFrame, y: pd.DataFrame
) -> list[str]:
    """Return the requested or the default names, in the order of `ESTIMATORS`."""
    if models is None:
        names = list(ESTIMATORS)
        if x.shape[1] > MAX_DEFAULT_EXHAUSTIVE_PREDICTORS:
            names.remove("exhaustive")
        if y.isna().to_numpy().any():
            names = [name for name in names if ESTIMATORS[name]().supports_missing_y]
        return names
    requested = {models} if isinstance(models, str) else set(models)
    unknown = sorted(requested - set(ESTIMATORS))
    if unknown or not requested:
        error = f"There is no model {format_labels(unknown)}" if unknown else "models is empty"
        raise InputError(
            f"{error}. Choose from {', '.join(ESTIMATORS)}. "
            "The lasso is sparse, and the group lasso is row-sparse."
        )
    return [name for name in ESTIMATORS if name in requested]


def _assign_time_blocks(splits: list[Split], n_rows: int) -> np.ndarray:
    """Return contiguous blocks if every fold holds out contiguous rows, and else single rows."""
    is_time_ordered = all(len(test) > 2 and np.ptp(test) + 1 == len(test) for _, test in splits)
    block_count = min(HYPERPARAMETERS.time_block_count, n_rows) if is_time_ordered else n_rows
    return np.arange(n_rows) * block_count // n_rows


def _fit_models(
    names: list[str],
    x: pd.DataFrame,
    y: pd.DataFrame,
    splits: list[Split],
    confounders: list[Hashable],
) -> dict[str, Regression]:
    with create_progress_bar("Comparing", len(names)) as progress_bar:

        def fit_model(name: str) -> Regression:
            model = ESTIMATORS[name]().set_params(cv=splits, validate=True, unpenalized=confounders)
            if isinstance(model, TunedRegression):
                model.set_params(scale_responses=False)
            progress_bar.update()
            return model.fit(x, y)

        return dict(zip(names, map_in_threads(fit_model, names), strict=True))


def _compute_baseline_errors(
    x: np.ndarray, y: pd.DataFrame, splits: list[Split], adjustment: Adjustment
) -> np.ndarray:
    """Return the test errors of the intercept and the confounders alone, shape (n_folds, T)."""
    y_values = y.to_numpy()
    errors = [
        adjustment.compute_baseline_errors(
            Sample.from_arrays(x[train], y_values[train]),
            Sample.from_arrays(x[test], y_values[test]),
        )
        for train, test in splits
    ]
    # The errors of a constant response are only rounding error.
    return np.where((y.nunique() > 1).to_numpy(), errors, 0.0)


def _tabulate_scores(models: dict[str, Regression], baseline_errors: np.ndarray) -> pd.DataFrame:
    """Return the `scores` table. `baseline_errors` has one total for each fold."""
    if not baseline_errors.any():
        raise InputError("Every response is constant, so there is nothing to predict.")
    fold_errors = np.array([model.held_out_errors_ for model in models.values()]).sum(axis=2)
    relative_errors = fold_errors.sum(axis=1) / baseline_errors.sum()
    # The standard error of a ratio estimator, by linearisation.
    residuals = fold_errors - np.outer(relative_errors, baseline_errors)
    relative_stds = np.std(residuals, axis=1, ddof=1) / baseline_errors.mean()
    columns = {
        "error": relative_errors,
        "se": relative_stds / np.sqrt(len(baseline_errors)),
        "predictors": [int(model.support_.sum()) for model in models.values()],
        "rank": [np.linalg.matrix_rank(model.coef_ * model.x_scale_) for model in models.values()],
    }
    scores = pd.DataFrame(columns, pd.Index(list(models), name="model"))
    # Errors that differ only by rounding keep the order of `ESTIMATORS`.
    sort_keys = (relative_errors / relative_errors.max()).round(12)
    return scores.iloc[np.argsort(sort_keys, kind="stable")]


def _tabulate_predictors(
    model: Regression, labels: pd.Index, frequencies: np.ndarray, beats_baseline: bool
) -> pd.DataFrame:
    columns = {
        "effect": compute_effect_sizes(model),
        "stability": frequencies,
        "shortlisted": (frequencies >= HYPERPARAMETERS.stability_threshold) & beats_baseline,
    }
    table = pd.DataFrame(columns, labels.rename("predictor"))
    return table.sort_values(["shortlisted", "stability", "effect"], ascending=False)


def _tabulate_responses(
    model: Regression, labels: pd.Index, baseline_errors: np.ndarray
) -> pd.DataFrame:
    errors = model.held_out_errors_.sum(axis=0)
    explained = 1 - divide_or_default(errors, baseline_errors.sum(axis=0), np.nan)
    return pd.DataFrame({"explained": explained}, labels.rename("response"))
