"""The LORIS estimator."""

import copy
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from rankframe._linalg.arrays import Array
from rankframe._utils.labels import is_default_index
from rankframe._utils.threads import use_thread_pool
from rankframe._utils.validation import check_option, derive_seed
from rankframe.errors import DataWarning, InputError
from rankframe.impute.cell_prediction import predict_cells
from rankframe.impute.diagnostics import Diagnostics, compute_diagnostics
from rankframe.impute.multiple_imputation import sample_imputations
from rankframe.impute.protocol import ImputationModel, Predictor
from rankframe.impute.selection import fit_imputation_model
from rankframe.impute.table_imputer import TableImputer
from rankframe.loris import results
from rankframe.loris.config import resolve_fit_config, validate_parameters
from rankframe.loris.inputs import fit_table_encoder, open_dataset
from rankframe.loris.model_selection.convex_fit import ConvexFit, fit_convex
from rankframe.loris.model_selection.noise import count_significant_components
from rankframe.loris.summary import build_fit_notes, summarize_loris_fit
from rankframe.preprocessing.dataset import Dataset, SideInformation
from rankframe.preprocessing.encoding import build_problem
from rankframe.preprocessing.terms import Term

type Table = pd.DataFrame | Array | Any
"""A table in the container type of the input: NumPy, pandas, polars, Arrow or Dask."""
type RandomState = int | np.random.Generator | np.random.RandomState | None

# The arguments whose resolved values are also attributes, with a trailing underscore.
RESOLVED_ARGUMENTS = (
    "interaction_penalty", "effect_penalty", "penalty_factors", "row_effects", "column_effects",
    "row_penalty", "column_penalty", "time_scale", "size", "row_weighting", "refine",
)  # fmt: skip


@dataclass(eq=False, repr=False)
class Loris(TransformerMixin, BaseEstimator):
    """Sparse main effects plus a low-rank interaction, for a mixed table with missing values.

    It minimises, over the observed cells,

        sum of weight * deviance(y, X) / 2
            + interaction_penalty * |L|_* + effect_penalty * |alpha|_1 + P(a) + P(b),
        X_ij = offset_ij + intercept + a_i + b_j + sum_k alpha_k U^k_ij + L_ij.

    An imputation model is then trained, starting from that optimum.

    Args:
        family: "auto", or a family for all columns, or `{column: family}`. The families are
            "gaussian", "bernoulli", "binomial", "poisson", "negative_binomial", "gamma",
            "tweedie", "ordinal" and "categorical"; "passthrough" leaves a column out.
        interaction_penalty: A number (`numpy.inf` for no interaction), "cv" for cross-validation,
            or "qut" for the quantile universal threshold.
        effect_penalty: A number or "cv": the l1 penalty on covariate, group and dictionary effects.
        penalty_factors: What multiplies that penalty for each effect, or None. "auto" makes a
            cross-validated penalty proportional to the standard error of each effect's gradient.
        covariate_effects: "common" gives a row covariate one effect on all columns. "by_column"
            gives it one on each, under the group lasso, which drops it from all at once. "auto" is
            "common" where the columns have a common scale.
        row_effects: "free" (unpenalised), "shrunk" (`P = penalty * |a|^2 / 2`), "sparse"
            (`P = penalty * |a|_1`), None, or "auto", which shrinks them where the columns have a
            common scale.
        column_effects: The same choices, and "smooth", which shrinks each year towards its
            neighbours. "auto" is smooth for years, shrunk for counts, cells and column
            covariates, and otherwise free.
        row_penalty: A number or "cv", for shrunk and sparse row effects.
        column_penalty: The same for the column effects.
        time_scale: The years over which the interaction stays correlated, or None. "auto"
            cross-validates it if the columns are years and `interaction_penalty` is "cv".
        row_weighting: "dispersion" divides the loss of each row of Poisson counts by its dispersion
            around the site + year model; or None. "auto" does so if `interaction_penalty` is "cv".
        refine: "held-out" imputes from the chained, factor or state-space model, whichever suits
            the table. None imputes from the convex optimum, and samples from its bootstrap. "auto"
            is "held-out" if `interaction_penalty` is "cv". It may also be a function from the
            `ConvexFit` to a `Predictor`.
        size: The negative binomial size. None estimates it.
        trials: The binomial number of trials, or `{column: trials}`.
        bounds: The minimum and maximum of imputed values, or `{column: (minimum, maximum)}`.
            Either may be None, to infer it from the column's observed values.
        fit_intercept: Whether there is an unpenalised intercept.
        standardize: Scale columns and covariates so that units do not matter. False minimises the
            objective on the data as given.
        solver: "newton", or "mcgd" for the paper's algorithm.
        tol: The relative duality gap at which to stop.
        max_iter: The iteration limit, at which the fit warns.
        n_jobs: The number of threads, or -1 for all cores. None is as many as BLAS may use.
        random_state: Seeds the folds and the bootstrap.

    Attributes:
        imputation_model_ (str): The model behind `impute` and `sample`: "chained", "factor",
            "state-space" or "convex".
        effects_ (pd.DataFrame): The `kind`, `name` and `effect` of each effect, in its original
            units. `standardised` is the effect on the scale that is penalised. Without
            `shared_unit_`, a covariate's effect on a Gaussian column is in that column's standard
            deviations.
        interaction_ (Interaction): Its rank, singular values, row scores and column loadings.
        rank_ (int): The interaction's rank.
        columns_ (pd.DataFrame): Each column's `family`, its `missing_share`, and the fraction of
            its held-out deviance that the interaction `explained`.
        shared_unit_ (bool): Whether all columns are modelled on a common scale, as counts by year
            are.
        notes_ (list[str]): Sentences on what was passed through, left out, absorbed or empty.
        empty_rows_ (pd.Index): The labels of the rows with no observed value.
        objective_ (float): The objective reached.
        gap_ (float): The relative duality gap, a bound on `(objective_ - optimum) / objective_`.
        converged_ (bool): Whether `gap_` is within `tol`.
        n_iter_ (int): The iterations of the final fit.
        objective_history_ (np.ndarray): The objective at the start of each.
        interaction_penalty_ (float): The penalty used. Each argument that may be "cv" or "auto" has
            such an attribute.
        settings_ (dict): All arguments as they were used: `Loris(**model.settings_)` repeats the
            fit.
        validation_ (pd.DataFrame): Each `parameter` and `value` tried, with its `rank` and held-out
            `deviance`.
        held_out_deviance_ (float | None): The held-out deviance at the selected penalties. It is
            the factor model's where that model scored them.
        effects_only_deviance_ (float | None): The held-out deviance without interaction.
        interaction_gain_ (float | None): The fraction of `effects_only_deviance_` that the
            interaction removes.
        interaction_test_ (InteractionTest | None): With "qut", the test of no interaction.
        dataset_ (Dataset): The labelled training data. With `convex_fit_` and `imputer_`, it is for
            those who extend the model, and may change between versions.
    """

    family: str | Mapping[Any, str] = "auto"
    _: KW_ONLY
    interaction_penalty: float | str = "cv"
    effect_penalty: float | str | None = "cv"
    penalty_factors: ArrayLike | None = "auto"
    covariate_effects: str = "auto"
    row_effects: str | None = "auto"
    column_effects: str | None = "auto"
    row_penalty: float | str | None = "cv"
    column_penalty: float | str | None = "cv"
    time_scale: float | str | None = "auto"
    row_weighting: str | None = "auto"
    refine: str | Callable[[ConvexFit], Predictor] | None = "auto"
    size: float | None = None
    trials: int | Mapping[Any, int] | None = None
    bounds: Sequence[float | None] | Mapping[Any, Sequence[float | None]] | None = None
    fit_intercept: bool = True
    standardize: bool = True
    solver: str = "newton"
    tol: float = 1e-4
    max_iter: int = 1000
    n_jobs: int | None = None
    random_state: RandomState = 0

    def fit(
        self,
        X: Table,
        y: object = None,
        *,
        row_covariates: Any = None,
        column_covariates: Any = None,
        cell_covariates: Any = None,
        products: Iterable[tuple[Hashable, Hashable]] | bool | None = None,
        row_groups: Any = None,
        dictionary: Any = None,
        offset: Any = None,
        weights: Any = None,
        times: Any = None,
        terms: Iterable[Term] = (),
    ) -> Self:
        """Tune what was left to "cv" or "qut", fit the model, and train its imputation model.

        Args:
            X: The table: a NumPy array, a pandas, polars or Dask frame, a Dask array, or `Cells`.
            y: Ignored.
            row_covariates: A frame, joined by the labels in its index or first column; the name
                of a column of the table; or a list of those.
            column_covariates: The same for the columns.
            cell_covariates: `{name: table}`, or a long frame whose first two columns name the cell.
            products: Pairs of a row and a column covariate's names, or True for every pair.
            row_groups: Each row's group, or the name of the row covariate or the column that
                holds it, or a list of names. Each group gets an effect in each column.
            dictionary: A list or `{name: matrix}` of dense or sparse matrices U^k, used as given.
            offset: A table, or a value for each row, or for each of the `Cells`.
            weights: The same forms. A cell of weight 0 is not fitted.
            times: Each column's time in years, where the labels are not years. Or, for a long
                panel with `row_groups`, the name of the column that holds each row's time.
            terms: Further kinds of effect.

        Returns:
            The fitted estimator.
        """
        parameters = self.get_params()
        validate_parameters(parameters)
        side_information = SideInformation(
            row_covariates, cell_covariates, row_groups, dictionary, offset, weights
        )
        time_column = times if isinstance(times, str) else None
        column_times = None if isinstance(times, str) else times
        with use_thread_pool(self.n_jobs):
            dataset = open_dataset(X, side_information)
            encoder, profile = fit_table_encoder(
                parameters,
                dataset,
                side_information,
                column_covariates=column_covariates,
                products=products,
                terms=terms,
                time_column=time_column,
                has_column_times=column_times is not None,
            )
            config, resolved = resolve_fit_config(parameters, dataset, encoder, column_times)
            fit = fit_convex(build_problem(dataset, encoder, profile), config)
            dataset.store_row_parameters(fit.solution.iterate.row_parameters)
            imputation_model = fit_imputation_model(fit, encoder, resolved["refine"])
            predictor = imputation_model.fit_predictor(for_new_rows=False)
            self.imputer_ = TableImputer.from_fit(fit, encoder, dataset, predictor)
            self._store_settings(fit, parameters | resolved)
            self._store_results(dataset, fit)
        self.imputation_model_ = imputation_model.name
        # `strip` replaces these three by None.
        self.dataset_: Dataset = dataset
        self.convex_fit_: ConvexFit = fit
        self._imputation_model: ImputationModel = imputation_model
        self._roles = dataset.roles
        self._has_offset = offset is not None
        self._diagnostics: Diagnostics | None = None
        self._intervals_by_level: dict[float, pd.DataFrame] = {}
        self._warn_of_incomplete_fit()
        return self

    def _store_settings(self, fit: ConvexFit, arguments: dict[str, Any]) -> None:
        """Store the resolved arguments, their validation scores and the solver's final state."""
        tuned_arguments = results.extract_penalty_settings(fit) | {"size": fit.size or self.size}
        self.settings_: dict[str, Any] = arguments | tuned_arguments
        for name in RESOLVED_ARGUMENTS:
            setattr(self, f"{name}_", self.settings_[name])
        solution = fit.solution
        self.objective_ = solution.objective
        self.objective_history_ = np.array(solution.objective_history)
        self.n_iter_ = len(solution.objective_history)
        self.gap_ = solution.duality_gap
        self.converged_ = solution.converged
        tuning = fit.tuning
        self.interaction_test_ = tuning.interaction_test
        self.validation_ = pd.DataFrame(
            tuning.validation_curve, columns=["parameter", "value", "rank", "deviance"]
        )
        best = tuning.best_trial.deviance if tuning.best_trial else None
        baseline = tuning.baseline_trial.deviance if tuning.baseline_trial else None
        self.held_out_deviance_ = best
        self.effects_only_deviance_ = baseline
        self.interaction_gain_ = 1 - best / baseline if baseline and best is not None else None

    def _store_results(self, dataset: Dataset, fit: ConvexFit) -> None:
        """Store the estimates, in the table's labels and units."""
        encoder = self.imputer_.encoder
        schema = encoder.schema
        self.n_rows_ = fit.problem.n_rows
        self.n_features_in_ = len(schema.columns)
        self.feature_names_in_ = np.asarray(schema.columns, dtype=object)
        if not all(isinstance(name, str) for name in schema.columns):
            del self.feature_names_in_
        self.interaction_ = results.build_interaction(fit.solution, dataset, self.imputer_)
        self.rank_ = self.interaction_.rank
        self.shared_unit_ = schema.has_common_scale
        self.effects_ = results.build_effects_table(encoder, fit, dataset.partition)
        self.columns_ = results.build_columns_table(schema, self.n_rows_, fit.tuning)
        self.empty_rows_ = dataset.find_empty_rows(fit.problem.blocks)
        self.notes_ = build_fit_notes(self.imputer_, self.columns_, self.empty_rows_)

    def _warn_of_incomplete_fit(self) -> None:
        if len(self.imputer_.unidentified_columns):
            warnings.warn(self.notes_[-1], DataWarning, stacklevel=3)
        if not self.converged_:
            warnings.warn(
                f"The fit stopped after {self.n_iter_} iterations with a duality gap of "
                f"{self.gap_:.2g}, above tol={self.tol:g}. Raise max_iter or tol.",
                ConvergenceWarning,
                stacklevel=3,
            )

    @contextmanager
    def _open_training_rows(self) -> Iterator[Dataset]:
        check_is_fitted(self)
        if self.dataset_ is None:
            raise InputError(
                "This model was stripped of its training table. Use transform, or fit it again."
            )
        with use_thread_pool(self.n_jobs):
            yield self.dataset_

    @contextmanager
    def _open_new_rows(self, X: Table, side_information: SideInformation) -> Iterator[Dataset]:
        check_is_fitted(self)
        if self._has_offset and side_information.offset is None:
            raise InputError("The model was fitted with an offset. Pass the new rows' offset too.")
        with use_thread_pool(self.n_jobs):
            yield open_dataset(
                X, self._roles.apply_column_references(side_information), self._roles
            )

    def _get_imputer(self, *, fill_all: bool) -> TableImputer:
        return replace(self.imputer_, structural_missingness=()) if fill_all else self.imputer_

    def _fit_imputer_for_new_rows(self) -> TableImputer:
        imputer = self._get_imputer(fill_all=True)
        if self._imputation_model is None:
            return imputer
        return replace(imputer, predictor=self._imputation_model.fit_predictor(for_new_rows=True))

    def impute(self, *, fill_all: bool = False) -> Table:
        """Impute the missing values of the training table.

        Float columns get expected values. Integer and categorical columns, 0/1 among them, get
        valid ones. Unless `imputation_model_` is "convex", they differ from `fitted()`.

        Args:
            fill_all: Also impute structurally missing values, which seem to mean "does not apply".
                `notes_` lists them.

        Returns:
            The table, with the same labels, types and observed values.
        """
        with self._open_training_rows() as dataset:
            return dataset.build_imputed_table(self._get_imputer(fill_all=fill_all).impute)

    def fit_transform(self, X: Table, y: object = None, **fit_params: Any) -> Table:
        """Fit, and impute every missing value, as the next step of a pipeline needs.

        Args:
            X: The table.
            y: Ignored.
            **fit_params: The keyword arguments of `fit`.

        Returns:
            `fit(X, **fit_params).impute(fill_all=True)`.
        """
        return self.fit(X, y, **fit_params).impute(fill_all=True)

    def transform(
        self,
        X: Table,
        *,
        row_covariates: Any = None,
        cell_covariates: Any = None,
        row_groups: Any = None,
        dictionary: Any = None,
        offset: Any = None,
        weights: Any = None,
    ) -> Table:
        """Impute new rows from the fitted column parameters.

        Args:
            X: The new rows. Their columns are matched by label.
            row_covariates: As in `fit`, for the new rows.
            cell_covariates: As in `fit`.
            row_groups: As in `fit`.
            dictionary: As in `fit`.
            offset: As in `fit`.
            weights: As in `fit`.

        Returns:
            The imputed rows, with their columns in the fitted order.
        """
        side_information = SideInformation(
            row_covariates, cell_covariates, row_groups, dictionary, offset, weights
        )
        with self._open_new_rows(X, side_information) as dataset:
            return dataset.build_imputed_table(self._fit_imputer_for_new_rows().impute)

    def fitted(self, scale: str = "mean") -> Table:
        """Return the fitted value of every cell, observed or not.

        Args:
            scale: "mean" or "link" for the convex optimum X on that scale, or "fill" for the
                imputation model's expected value.

        Returns:
            A table of numbers. A categorical column has one column for each category. For a binary
            column, the mean is the probability of the later category; for an ordinal one, the
            expected category index from 0.
        """
        with self._open_training_rows() as dataset:
            compute_values = partial(self.imputer_.compute_fitted_values, scale=scale)
            return dataset.build_numeric_table(compute_values)

    def predict_cells(self, rows: Any, columns: Any, scale: str = "fill") -> Array:
        """Predict single cells, without building the whole table.

        Args:
            rows: The row label of each cell, or one for all.
            columns: The column label of each cell, or one for all.
            scale: As in `fitted`.

        Returns:
            One value for each cell.
        """
        with self._open_training_rows() as dataset:
            return predict_cells(dataset, self.imputer_, rows, columns, scale)

    def predict_levels(self, column: Hashable, X: Table = None, **transform_params: Any) -> Table:
        """Predict the probability of each category of a column.

        Args:
            column: A binary, ordinal or categorical column.
            X: New rows, or None for the training rows.
            **transform_params: The keyword arguments of `transform`, for new rows.

        Returns:
            Rows x categories.
        """
        side_information = SideInformation(**transform_params)
        rows = self._open_training_rows() if X is None else self._open_new_rows(X, side_information)
        with rows as dataset:
            imputer = self.imputer_ if X is None else self._fit_imputer_for_new_rows()
            return dataset.build_numeric_table(
                partial(imputer.predict_probabilities, column=column)
            )

    def sample(
        self, n: int = 20, random_state: RandomState = 0, *, fill_all: bool = False
    ) -> Sequence[Table]:
        """Draw multiple imputations from the imputation model.

        They carry noise, overdispersion and the uncertainty of the parameters. Observed values
        never change.

        Args:
            n: The number of imputations.
            random_state: Seeds them.
            fill_all: As in `impute`.

        Returns:
            A lazy sequence of `n` completed tables.
        """
        check_option("n", n, minimum=1, is_integer=True)
        with self._open_training_rows() as dataset:
            imputer = self._get_imputer(fill_all=fill_all)
            seed = derive_seed(random_state)
            return sample_imputations(
                dataset, imputer, self._imputation_model, int(n), seed, self.n_jobs
            )

    def diagnostics(self) -> Diagnostics:
        """Check the imputation. The first call repeats the fit without a fifth of the cells.

        Returns:
            Each column's held-out scores, and samples of observed and imputed values.
        """
        with self._open_training_rows():
            if self._diagnostics is None:
                self._diagnostics = compute_diagnostics(
                    self.convex_fit_,
                    self._imputation_model,
                    self.settings_["refine"],
                    self.imputer_,
                )
            return self._diagnostics

    def effect_intervals(self, level: float = 0.95) -> pd.DataFrame:
        """Estimate the covariate, product, group and dictionary effects without shrinkage.

        The estimates therefore differ from `effects_`. Their standard errors allow for the
        interaction, for overdispersion, and for correlation within rows and within columns.

        Args:
            level: The confidence level.

        Returns:
            Each `effect`, with its `se` and its confidence interval from `lower` to `upper`. An
            effect that the data do not identify is NaN.
        """
        check_option("level", level, exclusive_minimum=0, exclusive_maximum=1)
        with self._open_training_rows():
            if level not in self._intervals_by_level:
                self._intervals_by_level[level] = results.build_effect_intervals_table(
                    self.convex_fit_, self.imputer_.encoder, level
                )
            return self._intervals_by_level[level].copy()

    def clear_rank(self) -> int:
        """Count the interaction's significant components. The others only help to impute.

        Returns:
            The number of components above the Marchenko-Pastur edge of the noise.
        """
        with self._open_training_rows():
            fit = self.convex_fit_
            return count_significant_components(fit.problem, fit.penalty, fit.solution.iterate)

    def axis_correlations(self) -> pd.DataFrame:
        """Correlate the covariates with the interaction's components.

        Returns:
            Covariates x components. Row covariates are included if the training rows are in memory.
        """
        check_is_fitted(self)
        partition = None if self.dataset_ is None else self.dataset_.partition
        return results.compute_component_correlations(
            self.imputer_.encoder, self.interaction_, partition
        )

    def summary(self) -> str:
        """Describe the fit.

        Returns:
            A few lines of text: families, effects, rank, imputation model, convergence and notes.
        """
        check_is_fitted(self)
        return summarize_loris_fit(self)

    def strip(self) -> Self:
        """Remove the training rows, donors and row labels from a copy of the model.

        The copy holds each column's name, categories and range; the effects and loadings; the
        names of `row_groups`, with their effects and means; and the regressions and trees, whose
        leaves are means of two rows or more. That is no guarantee of anonymity.

        Returns:
            A smaller model that can still `transform`.
        """
        check_is_fitted(self)
        stripped = copy.copy(self)
        with use_thread_pool(self.n_jobs):
            stripped.imputer_ = self._fit_imputer_for_new_rows()
        for name in ("dataset_", "convex_fit_", "_imputation_model", "_diagnostics"):
            setattr(stripped, name, None)
        stripped.interaction_ = replace(self.interaction_, left=None, row_labels=None)
        stripped.effects_ = self.effects_[self.effects_["kind"] != "row"].copy()
        stripped.empty_rows_ = pd.Index([])
        stripped.notes_ = build_fit_notes(stripped.imputer_, self.columns_, stripped.empty_rows_)
        return stripped

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> Array:
        """Return the names of the output columns, for scikit-learn's `set_output`.

        Args:
            input_features: The input's column names, if the table had none.

        Returns:
            The table's column labels.
        """
        check_is_fitted(self)
        labels = self.imputer_.encoder.schema.columns
        if input_features is None:
            return self._convert_to_feature_names(labels)
        if len(input_features) != len(labels):
            raise InputError(
                f"input_features should have length equal to number of features ({len(labels)})."
            )
        if hasattr(self, "feature_names_in_") and list(input_features) != list(labels):
            raise InputError("input_features is not equal to feature_names_in_.")
        return np.asarray(input_features, dtype=object)

    def _convert_to_feature_names(self, labels: pd.Index) -> Array:
        if is_default_index(labels):
            return np.asarray([f"x{label}" for label in labels], dtype=object)
        container = getattr(self, "_sklearn_output_config", {}).get("transform")
        if (container or get_config()["transform_output"]) == "polars":
            return np.asarray([str(label) for label in labels], dtype=object)
        # Years stay integers, so that set_output returns the table's original labels.
        return labels.to_numpy(copy=True, dtype=None if labels.dtype.kind in "iu" else object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
