"""The estimators with convex penalties: the lasso, the group lasso and the nuclear norm."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone

from rankframe._utils.memory import require_memory
from rankframe._utils.threads import use_thread_pool
from rankframe._utils.validation import check_option
from rankframe.errors import InputError
from rankframe.regression.adjustment import Adjustment, compute_predictor_moments
from rankframe.regression.base import LowRankRegression, TunedRegression
from rankframe.regression.hyperparameters import HYPERPARAMETERS
from rankframe.regression.inputs import TrainingData
from rankframe.regression.penalty_search import (
    FIT_TOL,
    PATH_TOL,
    PENALTY_RATIOS,
    SEARCH_TOL,
    compute_theoretical_penalty,
    solve_fold_path,
)
from rankframe.regression.solvers.penalties import Regulariser
from rankframe.regression.solvers.problem import Estimate, LeastSquaresProblem
from rankframe.regression.solvers.projection import Projection
from rankframe.regression.solvers.working_set import solve_path
from rankframe.regression.tuning import Trial, Tuner, find_best_trial

# The default grid of `path` ends at this fraction of its first penalty.
MIN_PATH_PENALTY_RATIO = 0.01


@dataclass(frozen=True)
class RegressionPath:
    """A regularisation path: the fits for n penalties, in the units of the data.

    Attributes:
        penalties: The penalties in the order given, shape `(n,)`.
        coefs: The coefficients, shape `(n, T, p)`.
        intercepts: The intercepts, shape `(n, T)`.
        objectives: The minimised objectives, shape `(n,)`.
        gaps: Their relative duality gaps, shape `(n,)`.
        x_scale: The standard deviations of the predictors, shape `(p,)`.
        feature_names: The names of the predictors, or None if they have none.
    """

    penalties: np.ndarray
    coefs: np.ndarray = field(repr=False)
    intercepts: np.ndarray = field(repr=False)
    objectives: np.ndarray = field(repr=False)
    gaps: np.ndarray = field(repr=False)
    x_scale: np.ndarray = field(repr=False)
    feature_names: np.ndarray | None = field(repr=False)


@dataclass(eq=False, repr=False)
class _ConvexRegression(TunedRegression):
    # Maps each penalty parameter of the estimator to the field of `Regulariser` that it sets.
    _penalty_terms: ClassVar[dict[str, str]]

    penalty: float | str = "cv"
    _: KW_ONLY
    tol: float | None = None
    max_iter: int = 10_000

    def _check_options(self) -> None:
        super()._check_options()
        for name in self._penalty_terms:
            check_option(name, getattr(self, name), ("cv", "theory"), minimum=0)

    def _build_regularizer(self, params: Mapping[str, float]) -> Regulariser:
        return Regulariser(**{term: params[name] for name, term in self._penalty_terms.items()})

    def _compute_max_penalties(self, problem: LeastSquaresProblem) -> dict[str, float]:
        """Return for each parameter the smallest value at which its term alone gives A = 0."""
        return {
            name: Regulariser(**{term: 1.0}).compute_dual_norm(problem.xty)
            for name, term in self._penalty_terms.items()
        }

    def _search_penalties(self, tuner: Tuner, fixed_params: dict[str, float]) -> Trial:
        """Cross-validate the parameters not in `fixed_params`. May return the null model's trial.

        With two such parameters, weight moves from the first term to the second while that helps.
        """
        max_penalties = self._compute_max_penalties(tuner.full_data.problem)
        tuned_names = [name for name in max_penalties if name not in fixed_params]
        fractions = (1.0,) if len(tuned_names) == 1 else HYPERPARAMETERS.group_penalty_fractions
        null_trial = tuner.score_null_model(**max_penalties | fixed_params)
        best = null_trial
        grid_start = 0
        for fraction in fractions:
            is_mixture = fraction < 1
            largest_params = {
                name: weight * max_penalties[name]
                for name, weight in zip(tuned_names, (fraction, 1 - fraction), strict=False)
            }
            settings = [
                fixed_params | {name: value * ratio for name, value in largest_params.items()}
                for ratio in PENALTY_RATIOS[grid_start:]
            ]
            penalties = [self._build_regularizer(params) for params in settings]
            trial = tuner.search_path(
                settings,
                partial(solve_fold_path, tuner, penalties),
                HYPERPARAMETERS.mixture_stopping
                if is_mixture
                else HYPERPARAMETERS.default_stopping,
            )
            # The best overall strength changes little between fractions, so start just before it.
            grid_start = max(grid_start + settings.index(dict(trial.params)) - 2, 0)
            is_exact_fit = trial.total_error < 1e-9 * null_trial.total_error
            required_error = best.total_error * (1 - HYPERPARAMETERS.min_mixture_improvement)
            if is_exact_fit or (is_mixture and trial.total_error > required_error):
                best = find_best_trial([best, trial])
                break
            best = trial
        return tuner.choose_parsimonious_trial(null_trial, best)

    def _estimate_noise_level(self, tuner: Tuner) -> float:
        problem = tuner.full_data.problem
        if problem.missingness is None:
            can_use_spectrum = (
                self._penalty_terms["penalty"] == "nuclear"
                and problem.n_responses >= HYPERPARAMETERS.min_singular_value_count
            )
            residual_dof = (problem.dof - problem.n_predictors) * problem.n_responses
            can_use_residuals = (
                residual_dof >= HYPERPARAMETERS.min_sparse_residual_dof
                and not problem.design.is_sparse
            )
            if can_use_spectrum or can_use_residuals:
                return Projection(problem).estimate_noise_level()
        other_params = {name: 0.0 for name in self._penalty_terms if name != "penalty"}
        trial = self._search_penalties(tuner, other_params)
        tuner.trials.clear()
        penalty = self._build_regularizer(trial.params)
        solution = next(solve_path(problem, [penalty], SEARCH_TOL, self.max_iter))
        return tuner.estimate_noise_level(trial, solution.loss)

    def _resolve_fixed_params(self, tuner: Tuner, names: list[str]) -> dict[str, float]:
        """Return the values for `tuner.full_data` of those parameters `names` that are not "cv"."""
        options = {name: getattr(self, name) for name in names}
        if "theory" in options.values():
            if self.noise_level is None:
                self.noise_level_ = self._estimate_noise_level(tuner)
            else:
                self.noise_level_ = self.noise_level
        params = {}
        for name, option in options.items():
            if option == "theory":
                params[name] = compute_theoretical_penalty(
                    tuner.full_data.problem, self._penalty_terms[name], self.noise_level_
                )
            elif option != "cv":
                params[name] = float(option) * tuner.weight_fraction
        return params

    def _solve(self, tuner: Tuner) -> Estimate:
        params = self._resolve_fixed_params(tuner, list(self._penalty_terms))
        if len(params) < len(self._penalty_terms):
            trial = self._search_penalties(tuner, params)
            params = dict(trial.params)
            self.validation_ = tuner.select_trial(trial)
        for name in self._penalty_terms:
            setattr(self, f"{name}_", float(params[name]))
        problem = tuner.full_data.problem
        penalty = self._build_regularizer(params)
        # Rounding error limits the attainable gap, and more so the smaller the penalty is.
        attainable_gap = min(1e-10 * penalty.compute_dual_norm(problem.xty), PATH_TOL)
        tol = max(FIT_TOL, attainable_gap) if self.tol is None else self.tol
        solution = next(solve_path(problem, [penalty], tol, self.max_iter))
        self.objective_ = solution.objective
        self.gap_ = solution.duality_gap
        self.n_iter_ = max(solution.n_iter, 1)
        self.converged_ = bool(solution.duality_gap <= tol)
        if not self.converged_:
            self._warn_unconverged(_format_gap(solution.duality_gap, tol))
        return solution.estimate

    def path(
        self, X: Any, Y: Any, penalties: ArrayLike | int = 30, sample_weight: Any = None
    ) -> RegressionPath:
        """Compute the regularisation path of `penalty`, with warm starts.

        The estimator is not changed.

        Args:
            X: The predictors, as in `fit`.
            Y: The responses, as in `fit`.
            penalties: The values of `penalty`, in any order. An integer requests that many, on a
                geometric grid from the smallest value that gives A = 0 down to 1/100 of it.
            sample_weight: The row weights, as in `fit`.

        Returns:
            The fit for each penalty.
        """
        model = clone(self)
        training = model._read_training_data(X, Y, sample_weight)
        tol = PATH_TOL if self.tol is None else self.tol
        # As in `fit` with a numeric penalty, "auto" leaves the responses unscaled.
        scale_responses = self.scale_responses != "auto" and bool(self.scale_responses)
        with use_thread_pool(self.n_jobs):
            tuner, adjustment = model._build_tuner(training, scale_responses)
            values = model._resolve_path_penalties(tuner.full_data.problem, penalties)
            path = model._solve_path(training, tuner, adjustment, values, tol)
        if (path.gaps > tol).any():
            self._warn_unconverged(_format_gap(path.gaps.max(), tol))
        return path

    def _resolve_path_penalties(
        self, problem: LeastSquaresProblem, penalties: ArrayLike | int
    ) -> np.ndarray:
        if isinstance(penalties, int | np.integer):
            check_option("penalties", penalties, is_integer=True, minimum=1)
            max_penalty = self._compute_max_penalties(problem)["penalty"]
            return max_penalty * np.geomspace(1, MIN_PATH_PENALTY_RATIO, penalties)
        values = np.array(penalties, dtype=float, ndmin=1)
        if values.ndim != 1 or not (np.isfinite(values) & (values >= 0)).all():
            raise InputError("penalties must be a list of finite numbers, each 0 or more.")
        return values

    def _solve_path(
        self,
        training: TrainingData,
        tuner: Tuner,
        adjustment: Adjustment,
        penalties: np.ndarray,
        tol: float,
    ) -> RegressionPath:
        other_names = [name for name in self._penalty_terms if name != "penalty"]
        fixed_params = self._resolve_fixed_params(tuner, other_names)
        if len(fixed_params) < len(other_names):
            raise InputError(
                "path varies only penalty. Set nuclear_penalty to a number or 'theory'."
            )
        data = tuner.full_data
        shape = (len(penalties), data.problem.n_responses, data.problem.n_predictors)
        require_memory(8 * np.prod(shape, dtype=float), "This path", "Pass fewer penalties.")
        coefs = np.zeros(shape)
        intercepts = np.zeros(shape[:2])
        objectives = np.zeros(len(penalties))
        gaps = np.zeros(len(penalties))
        decreasing_order = np.argsort(-penalties, kind="stable")
        regularisers = [
            self._build_regularizer(fixed_params | {"penalty": value})
            for value in penalties[decreasing_order]
        ]
        solutions = solve_path(data.problem, regularisers, tol, self.max_iter)
        for index, solution in zip(decreasing_order, solutions, strict=True):
            estimate, intercept = data.unscale_estimate(solution.estimate)
            coefs[index].T[estimate.support] = estimate.coef * adjustment.response_scale
            if adjustment.has_confounders:
                intercepts[index] = adjustment.update_confounder_coef(training.sample, coefs[index])
            else:
                intercepts[index] = intercept * adjustment.response_scale
            objectives[index] = solution.objective
            gaps[index] = solution.duality_gap
        x_scale = data.x_std
        if adjustment.has_confounders:
            # `data` holds only the residuals of the predictors on the confounders.
            _, x_scale = compute_predictor_moments(training.sample, self.fit_intercept)
        return RegressionPath(
            penalties, coefs, intercepts, objectives, gaps, x_scale, training.predictor_names
        )


def _format_gap(duality_gap: float, tol: float) -> str:
    return f"at a relative duality gap of {duality_gap:.2g} for tol={tol:g}"


class RowSparseRegression(_ConvexRegression):
    """The group lasso, or multi-task lasso. It selects the same predictors for all responses.

    It minimises

    ```text
    |Y - XA|^2 + penalty * sum_j |A_j|
    ```

    where `A_j` is row j of A. Y may have missing values (NaN), and X may be sparse. The other
    arguments and attributes are those of `TunedRegression` and `Regression`.

    Args:
        penalty: A number; "cv" for cross-validation; or "theory" for the value of Theorem 8.6,
            which is larger.
        tol: The relative duality gap at which to stop. By default 1e-7, and 1e-4 in `path`.
        max_iter: The maximum number of iterations. Reaching it gives a `ConvergenceWarning`.

    Attributes:
        penalty_: The penalty of the fit.
        validation_: The cross-validation curve, if a penalty was cross-validated.
        objective_: The minimised objective.
        gap_: Its relative duality gap.
        converged_: Whether `gap_` is within the tolerance.
        n_iter_: The number of iterations.
    """

    _penalty_terms: ClassVar[dict[str, str]] = {"penalty": "group"}


class SparseRegression(_ConvexRegression):
    """The lasso. It selects predictors separately for each response.

    It minimises

    ```text
    |Y - XA|^2 + penalty * sum_jk |A_jk|
    ```

    The arguments and attributes are those of `RowSparseRegression`.
    """

    _penalty_terms: ClassVar[dict[str, str]] = {"penalty": "l1"}


class NuclearNormRegression(_ConvexRegression, LowRankRegression):
    """Low-rank regression with shrinkage of the singular values.

    It minimises

    ```text
    |Y - XA|^2 + penalty * |A|_*
    ```

    The arguments and attributes are those of `RowSparseRegression`, except that "theory" is the
    penalty of Theorem 8.8. It also has the factors and `transform` of `LowRankRegression`.
    """

    _penalty_terms: ClassVar[dict[str, str]] = {"penalty": "nuclear"}


@dataclass(eq=False, repr=False)
class ConvexSparseLowRankRegression(_ConvexRegression, LowRankRegression):
    """Row-sparse and low-rank regression, by the sum of two convex penalties.

    It minimises

    ```text
    |Y - XA|^2 + penalty * sum_j |A_j| + nuclear_penalty * |A|_*
    ```

    The biases of the two penalties add up, so `SparseLowRankRegression` is more accurate if A has
    both structures. The other arguments and attributes are those of `NuclearNormRegression`.

    Args:
        penalty: The weight of the group penalty: a number, "cv" or "theory".
        nuclear_penalty: The weight of the nuclear norm: a number, "cv" or "theory".

    Attributes:
        penalty_: The weight of the group penalty in the fit.
        nuclear_penalty_: The weight of the nuclear norm in the fit.
    """

    _penalty_terms: ClassVar[dict[str, str]] = {"penalty": "group", "nuclear_penalty": "nuclear"}

    nuclear_penalty: float | str = "cv"
