"""Row-sparse and low-rank regression without convex relaxation."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from rankframe import random_matrix
from rankframe._utils.validation import check_option
from rankframe.regression.base import LowRankRegression
from rankframe.regression.hyperparameters import HYPERPARAMETERS, StoppingRule
from rankframe.regression.penalty_search import (
    FIT_TOL,
    MAX_SEARCH_ITERATIONS,
    PENALTY_RATIOS,
    SEARCH_TOL,
    compute_theoretical_penalty,
)
from rankframe.regression.pilot import (
    MAX_THRESHOLDING_SEARCH_ITERATIONS,
    THRESHOLDING_SEARCH_TOL,
    Pilot,
)
from rankframe.regression.solvers.alternating_minimisation import (
    solve_rank_constrained_group_lasso,
)
from rankframe.regression.solvers.factored_fit import FactoredFit, build_null_fit
from rankframe.regression.solvers.hard_thresholding import (
    initialize_from_group_lasso,
    solve_hard_thresholding,
)
from rankframe.regression.solvers.penalties import Regulariser
from rankframe.regression.solvers.preparation import PreparedData
from rankframe.regression.solvers.problem import Estimate, LeastSquaresProblem
from rankframe.regression.solvers.working_set import solve_path
from rankframe.regression.stacking import (
    BaseLearner,
    average_estimates,
    stack_trials,
    tune_reduced_rank_ridge,
)
from rankframe.regression.tuning import Trial, Tuner, find_best_trial


class _PenaltyPath(NamedTuple):
    """Penalties to solve in order, with warm starts from the group lasso."""

    penalties: list[float]
    rank: int | None
    """None lets the solver choose the rank."""
    stopping: StoppingRule = HYPERPARAMETERS.default_stopping


@dataclass(eq=False, repr=False)
class SparseLowRankRegression(LowRankRegression):
    """Row-sparse, low-rank regression that adapts to a few strong effects or to many weak ones.

    With A = UV, it minimises

    ```text
    |Y - XUV|^2 + |U'U - VV'|^2 / 2 + penalty * (number of non-zero rows of U)
    ```

    by gradient descent with group hard thresholding, which starts from the group lasso and is
    followed by stepwise exchanges of predictors. If cross-validation clearly favours shrinkage,
    that fit is stacked with the group lasso and a reduced-rank ridge. Y may have missing values
    (NaN), and X may be sparse. The other arguments and attributes are those of `LowRankRegression`
    and its bases.

    Args:
        penalty: A number; "theory", a decrease of the loss that irrelevant predictors rarely
            achieve; or "cv", which is that value unless another has a significantly smaller
            cross-validation error.
        rank: An integer; "auto", which applies Theorem 8.5 to the selected predictors; or "cv".
        thresholding: "hard" never shrinks. "soft" is the rank-constrained group lasso, whose
            objective is `|Y - XA|^2 + penalty * sum_j |A_j|`. "auto" chooses the shrinkage by
            stacking if `penalty` and `rank` have their defaults, and is otherwise "hard".
        tol: The relative decrease of the objective at which to stop. By default 1e-7.
        max_iter: The maximum number of iterations. Reaching it gives a `ConvergenceWarning`.

    Attributes:
        selected_: A boolean mask of the predictors in the thresholded fit, before any stacking.
        penalty_: The penalty of the thresholded fit.
        objective_: Its objective.
        converged_: Whether it converged.
        n_iter_: Its number of iterations.
        noise_level_: The standard deviation of the noise, given or estimated.
        shares_: With the default settings, the ensemble weight of each fit in `coef_`, by name.
        validation_: The cross-validation curve, if the penalty or the rank was cross-validated.
    """

    penalty: float | str = "cv"
    rank: int | str = "auto"
    _: KW_ONLY
    thresholding: str = "auto"
    tol: float | None = None
    max_iter: int = 10_000

    def _check_options(self) -> None:
        super()._check_options()
        check_option("penalty", self.penalty, ("cv", "theory"), minimum=0)
        check_option("rank", self.rank, ("auto", "cv"), is_integer=True, minimum=0)
        check_option("thresholding", self.thresholding, ("auto", "hard", "soft"))

    def _solve_path(
        self, tuner: Tuner, pilot: Pilot, path: _PenaltyPath, data: PreparedData
    ) -> Iterator[FactoredFit]:
        """Yield the fit to `data` for each penalty of `path`."""
        problem = data.problem
        is_final_fit = data is tuner.full_data
        if is_final_fit:
            tol = FIT_TOL if self.tol is None else self.tol
            max_iter = self.max_iter
        else:
            tol = THRESHOLDING_SEARCH_TOL
            max_iter = MAX_THRESHOLDING_SEARCH_ITERATIONS

        if self.thresholding == "soft":
            weight_fraction = data.total_weight / tuner.full_data.total_weight
            if not isinstance(self.penalty, str):
                weight_fraction *= tuner.weight_fraction
            penalties = [Regulariser(group=value * weight_fraction) for value in path.penalties]
            starts = solve_path(problem, penalties, SEARCH_TOL, MAX_SEARCH_ITERATIONS)
            rank = pilot.rank if path.rank is None else path.rank
            for penalty, start in zip(penalties, starts, strict=True):
                yield solve_rank_constrained_group_lasso(
                    problem, start.estimate, penalty, rank, tol, max_iter
                )
            return

        theoretical_penalty = pilot.build_penalty(path.rank)
        if is_final_fit and path.rank is None:
            fit = pilot.fit
        else:
            fit = initialize_from_group_lasso(
                problem, pilot.compute_start(data), theoretical_penalty
            )
        for row_penalty in path.penalties:
            l0_penalty = replace(theoretical_penalty, row_penalty=row_penalty)
            fit = solve_hard_thresholding(problem, fit, l0_penalty, tol, max_iter)
            yield fit

    def _build_paths(
        self, problem: LeastSquaresProblem, pilot: Pilot, rank: int | None
    ) -> list[_PenaltyPath]:
        """Return the candidate penalties. The l0 penalties lead away from the theoretical one."""
        if not isinstance(self.penalty, str):
            return [_PenaltyPath([float(self.penalty)], rank)]
        if self.thresholding == "soft":
            if self.penalty == "theory":
                penalties = [compute_theoretical_penalty(problem, "group", pilot.noise_level)]
            else:
                penalties = (pilot.max_penalty * PENALTY_RATIOS).tolist()
            return [_PenaltyPath(penalties, rank, HYPERPARAMETERS.group_lasso_stopping)]
        row_penalty = pilot.build_penalty(rank).row_penalty
        if self.penalty == "theory":
            return [_PenaltyPath([row_penalty], rank)]
        decrease_steps = np.arange(HYPERPARAMETERS.l0_decrease_count)
        increase_steps = np.arange(1, HYPERPARAMETERS.l0_increase_count + 1)
        decreasing = row_penalty * HYPERPARAMETERS.l0_decrease_ratio**decrease_steps
        increasing = row_penalty * HYPERPARAMETERS.l0_increase_ratio**increase_steps
        # Every penalty above the null loss gives A = 0, so one of them is enough.
        increasing = increasing[: 1 + (increasing < problem.null_loss).sum()]
        return [
            _PenaltyPath(decreasing.tolist(), rank, HYPERPARAMETERS.l0_decrease_stopping),
            _PenaltyPath(increasing.tolist(), rank, HYPERPARAMETERS.l0_increase_stopping),
        ]

    def _search_penalties(
        self, tuner: Tuner, pilot: Pilot, rank: int | None
    ) -> tuple[Trial, _PenaltyPath]:
        """Return the best trial at `rank`, and the path that ends at its penalty."""

        def solve_fold(path: _PenaltyPath, data: PreparedData) -> Iterator[Estimate]:
            return (fit.estimate for fit in self._solve_path(tuner, pilot, path, data))

        paths = self._build_paths(tuner.full_data.problem, pilot, rank)
        rank_params = {"rank": rank} if self.rank == "cv" else {}
        first_trial_index = len(tuner.trials)
        trials = []
        for path in paths:
            settings = [{"penalty": value, **rank_params} for value in path.penalties]
            trials.append(tuner.search_path(settings, partial(solve_fold, path), path.stopping))
        best = find_best_trial(trials)
        if self.thresholding != "soft":
            theoretical_trial = tuner.trials[first_trial_index]
            best = tuner.choose_parsimonious_trial(theoretical_trial, best)
        best_penalty = best.params["penalty"]
        penalties = next(path.penalties for path in paths if best_penalty in path.penalties)
        return best, _PenaltyPath(penalties[: penalties.index(best_penalty) + 1], rank)

    def _tune(self, tuner: Tuner, pilot: Pilot) -> _PenaltyPath:
        """Return the path that ends at the final setting."""
        problem = tuner.full_data.problem
        fixed_rank = None if isinstance(self.rank, str) else int(self.rank)
        if self.penalty != "cv" and self.rank != "cv":
            (path,) = self._build_paths(problem, pilot, fixed_rank)
            return path
        null_penalty = pilot.max_penalty if self.thresholding == "soft" else problem.null_loss
        ranks: Sequence[int | None]
        if self.rank == "cv":
            ranks = range(1, min(problem.n_responses, problem.n_predictors) + 1)
            null_trial = tuner.score_null_model(penalty=null_penalty, rank=0)
        else:
            ranks = [fixed_rank]
            null_trial = tuner.score_null_model(penalty=null_penalty)
        path_by_trial = {}
        for index, rank in enumerate(ranks):
            trial, path = self._search_penalties(tuner, pilot, rank)
            path_by_trial[trial] = path
            best = find_best_trial(path_by_trial)
            if best is trial:
                best_index = index
            elif index - best_index >= HYPERPARAMETERS.rank_n_iter_no_change:
                break
        selected = tuner.choose_parsimonious_trial(null_trial, best)
        self.validation_ = tuner.select_trial(selected)
        if selected is null_trial:
            return _PenaltyPath([null_penalty], rank=0)
        return path_by_trial[selected]

    def _solve(self, tuner: Tuner) -> Estimate:
        problem = tuner.full_data.problem
        pilot = Pilot(tuner, self.noise_level)
        path = self._tune(tuner, pilot)
        *_, fit = self._solve_path(tuner, pilot, path, tuner.full_data)
        self.penalty_ = path.penalties[-1]
        self.noise_level_ = pilot.noise_level
        if self.thresholding == "soft":
            penalty_term = Regulariser(group=1).compute_value(fit.estimate.coef)
        else:
            is_theoretical = self.penalty == "theory" and self.rank == "auto"
            if is_theoretical and _is_insignificant(problem, fit, pilot.noise_level):
                fit = build_null_fit(problem)
            penalty_term = fit.support_size
        self.objective_ = fit.loss + self.penalty_ * penalty_term
        self.converged_ = fit.has_converged
        self.n_iter_ = max(fit.n_iter, 1)
        if not fit.has_converged:
            self._warn_unconverged(
                f"with the objective still decreasing after {fit.n_iter} iterations"
            )
        self.selected_ = np.isin(np.arange(problem.n_predictors), fit.estimate.support)
        if self.thresholding == "auto" and self.penalty == "cv" and self.rank == "auto":
            return self._stack_with_shrinkage(tuner, pilot, fit.estimate)
        return fit.estimate

    def _stack_with_shrinkage(self, tuner: Tuner, pilot: Pilot, estimate: Estimate) -> Estimate:
        """Return the hard-thresholded `estimate`, unless an ensemble is significantly better."""
        hard_trial = tuner.selected_trial
        assert hard_trial is not None
        lasso_trial = pilot.group_lasso_trial
        self.shares_ = {"hard thresholding": 1.0}
        if len(tuner.folds) < 2:
            return estimate
        if tuner.choose_parsimonious_trial(lasso_trial, hard_trial) is hard_trial:
            return estimate
        tuner.trials.append(lasso_trial)
        learners = {
            "hard thresholding": BaseLearner(hard_trial, lambda: estimate),
            "group lasso": BaseLearner(lasso_trial, pilot.fit_group_lasso),
        }
        if not tuner.full_data.problem.design.is_sparse:
            learners["ridge"] = tune_reduced_rank_ridge(tuner)
        ensemble_trial, weights = stack_trials(
            tuner, [learner.trial for learner in learners.values()]
        )
        # Against the null model, the search of each base learner is an opportunity to overfit.
        search_count = 1 if len(estimate.support) else len(learners)
        selected = tuner.choose_parsimonious_trial(hard_trial, ensemble_trial, search_count)
        self.validation_ = tuner.select_trial(selected)
        if selected is hard_trial:
            return estimate
        self.shares_ = dict(zip(learners, weights.tolist(), strict=True))
        return average_estimates(
            [learner.fit_full_data() for learner in learners.values()], weights
        )


def _is_insignificant(problem: LeastSquaresProblem, fit: FactoredFit, noise_level: float) -> bool:
    """Return whether `fit` explains less than the penalty of Theorem 8.7.

    The l0 penalty for each predictor ignores that the components were also selected.
    """
    threshold = random_matrix.model_selection_penalty(
        fit.rank, fit.support_size, problem.n_predictors, problem.n_responses, noise_level
    )
    return problem.null_loss - fit.loss < threshold
