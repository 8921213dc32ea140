"""The pilot estimate of `SparseLowRankRegression`: its starting point, rank and noise level."""

from collections.abc import Iterator

from rankframe.regression.hyperparameters import HYPERPARAMETERS
from rankframe.regression.penalty_search import PATH_TOL, PENALTY_RATIOS, solve_fold_path
from rankframe.regression.solvers.factored_fit import FactoredFit, estimate_residual_noise
from rankframe.regression.solvers.hard_thresholding import (
    ComplexityPenalty,
    compute_row_penalty,
    initialize_from_group_lasso,
    solve_hard_thresholding,
)
from rankframe.regression.solvers.penalties import Regulariser
from rankframe.regression.solvers.preparation import PreparedData
from rankframe.regression.solvers.problem import Estimate
from rankframe.regression.tuning import Trial, Tuner

# The relative duality gap of the pilot group lasso.
PILOT_TOL = 1e-2
# The pilot's path ends when its support exceeds both this size and twice the degrees of freedom.
# A support far larger than least squares can refit is costly, and is not a better starting point.
MIN_SUPPORT_LIMIT = 200
# The relative decrease and the iteration limit of every thresholded fit except the final one.
THRESHOLDING_SEARCH_TOL = 1e-4
MAX_THRESHOLDING_SEARCH_ITERATIONS = 200


class Pilot:
    """A cross-validated group lasso, and a hard-thresholded fit that starts from it.

    Attributes:
        max_penalty: The smallest group penalty that gives A = 0.
        group_lasso_trial: The best trial of the group lasso.
        group_lasso_penalty: The penalty of that trial.
        noise_level: The standard deviation of the noise, given or estimated.
        rank: The rank of `fit`.
        fit: The hard-thresholded fit to all rows, at the theoretical penalty.
    """

    def __init__(self, tuner: Tuner, noise_level: float | None) -> None:
        self._tuner = tuner
        problem = tuner.full_data.problem
        self.max_penalty = Regulariser(group=1).compute_dual_norm(problem.xty)
        self.group_lasso_trial = self._search_group_lasso()
        self.group_lasso_penalty = Regulariser(group=self.group_lasso_trial.params["group_lasso"])
        self._starts = {
            fold.train: estimate
            for fold, estimate in zip(tuner.folds, self.group_lasso_trial.estimates, strict=True)
        }
        start = self.compute_start(tuner.full_data)
        if noise_level is None:
            training_loss = problem.compute_loss(start)
            self.noise_level = tuner.estimate_noise_level(self.group_lasso_trial, training_loss)
        else:
            self.noise_level = noise_level
        self.rank = min(problem.n_responses, HYPERPARAMETERS.initial_rank)
        self.fit = self._fit_with_noise_updates(start, is_noise_known=noise_level is not None)
        self.rank = self.fit.rank

    def _search_group_lasso(self) -> Trial:
        tuner = self._tuner
        penalties = [Regulariser(group=self.max_penalty * ratio) for ratio in PENALTY_RATIOS[1::2]]

        def solve_path(data: PreparedData) -> Iterator[Estimate]:
            for estimate in solve_fold_path(tuner, penalties, data, PILOT_TOL):
                yield estimate
                if len(estimate.support) > max(2 * data.problem.dof, MIN_SUPPORT_LIMIT):
                    return

        settings = [{"group_lasso": penalty.group} for penalty in penalties]
        trial = tuner.search_path(settings, solve_path, HYPERPARAMETERS.group_lasso_stopping)
        tuner.trials.clear()
        return trial

    def _fit_with_noise_updates(self, start: Estimate, *, is_noise_known: bool) -> FactoredFit:
        """Alternate hard thresholding with updates of `noise_level` and `rank`.

        The bias of the group lasso inflates the first noise level, which hides weak predictors and
        weak components.
        """
        problem = self._tuner.full_data.problem
        fit = initialize_from_group_lasso(problem, start, self.build_penalty())
        for _ in range(HYPERPARAMETERS.max_noise_iterations):
            self.rank = fit.rank
            previous_noise_level = self.noise_level
            fit = solve_hard_thresholding(
                problem,
                fit,
                self.build_penalty(),
                THRESHOLDING_SEARCH_TOL,
                MAX_THRESHOLDING_SEARCH_ITERATIONS,
            )
            if not is_noise_known:
                self.noise_level = estimate_residual_noise(problem, fit) or self.noise_level
            noise_change = abs(self.noise_level - previous_noise_level)
            max_noise_change = HYPERPARAMETERS.noise_level_tol * previous_noise_level
            if fit.rank == self.rank and noise_change <= max_noise_change:
                break
        return fit

    def _solve_group_lasso(self, data: PreparedData, tol: float) -> Estimate:
        return next(solve_fold_path(self._tuner, [self.group_lasso_penalty], data, tol))

    def compute_start(self, data: PreparedData) -> Estimate:
        """Return the approximate group lasso solution on `data`, which is cached."""
        if data not in self._starts:
            self._starts[data] = self._solve_group_lasso(data, PILOT_TOL)
        return self._starts[data]

    def fit_group_lasso(self) -> Estimate:
        """Solve the group lasso on all rows, accurately enough for prediction."""
        return self._solve_group_lasso(self._tuner.full_data, PATH_TOL)

    def build_penalty(self, fixed_rank: int | None = None) -> ComplexityPenalty:
        """Return the theoretical l0 penalty at the current noise level."""
        rank = self.rank if fixed_rank is None else fixed_rank
        n_predictors = self._tuner.full_data.problem.n_predictors
        row_penalty = compute_row_penalty(self.noise_level, rank, n_predictors)
        return ComplexityPenalty(row_penalty, self.noise_level, fixed_rank)
