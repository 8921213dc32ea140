"""Least squares, with and without a constraint on the rank."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial

import numpy as np

from rankframe._utils.validation import check_option
from rankframe.regression.base import LowRankRegression, Regression
from rankframe.regression.hyperparameters import HYPERPARAMETERS
from rankframe.regression.solvers.design import sum_products
from rankframe.regression.solvers.preparation import PreparedData
from rankframe.regression.solvers.problem import Estimate
from rankframe.regression.solvers.projection import Projection
from rankframe.regression.tuning import Trial, Tuner, find_best_trial


class LeastSquaresRegression(Regression):
    """Ordinary least squares. If the minimiser is not unique, it has the minimum norm.

    The arguments and the other attributes are those of `Regression`.

    Attributes:
        x_rank_: The rank of the centred X.
        objective_: The residual sum of squares.
    """

    supports_missing_y = False

    def _solve(self, tuner: Tuner) -> Estimate:
        data = tuner.full_data
        projection = Projection(data.problem, data.x_scale)
        self.x_rank_ = projection.x_rank
        self.objective_ = projection.rss
        return Estimate(np.arange(data.problem.n_predictors), projection.ols_coef)


@dataclass(eq=False, repr=False)
class ReducedRankRegression(LowRankRegression):
    """Reduced-rank regression with an optional ridge penalty, in closed form.

    Over the matrices A of at most a given rank, it minimises

    ```text
    |Y - XA|^2 + ridge * |A|^2
    ```

    The theoretical rank (Theorem 8.5) counts the squared singular values of the least-squares fit
    PY that exceed

    ```text
    K (sqrt(T) + sqrt(q))^2 sigma^2
    ```

    where q is the rank of the centred X. The noise level sigma is estimated also when p >= m. The
    other arguments and attributes are those of `LowRankRegression` and its bases.

    Args:
        rank: An integer; "cv"; "theory"; or "auto", which is the theoretical rank unless another
            has a significantly smaller cross-validation error, as happens with correlated noise.
            If `noise_level` or `constant` is set, "auto" is "theory".
        ridge: A number; "cv"; or "auto", which is 0 unless `rank` is also "auto" and a ridge has a
            significantly smaller cross-validation error. With `standardize`, it applies to
            predictors of unit variance.
        constant: K. By default, pure noise gets rank 0 with a probability of about 99%.

    Attributes:
        projected_singular_values_: All the singular values of PY.
        rank_penalty_: The theoretical threshold on their squares.
        noise_level_: sigma, given or estimated.
        x_rank_: q, the rank of the centred X.
        ridge_: The ridge of the fit.
        objective_: The minimised objective.
        validation_: The cross-validation curve, if the rank or the ridge was cross-validated.
    """

    supports_missing_y = False

    rank: int | str = "auto"
    _: KW_ONLY
    ridge: float | str = "auto"
    constant: float | None = None

    def _check_options(self) -> None:
        super()._check_options()
        check_option("rank", self.rank, ("auto", "cv", "theory"), is_integer=True, minimum=0)
        check_option("ridge", self.ridge, ("auto", "cv"), minimum=0)
        check_option("constant", self.constant, (None,), minimum=0)

    def _should_standardize(self) -> bool:
        # Without a ridge, the fit does not depend on the scales of the predictors, and the
        # numerical rank of X is reliable only if they are equal.
        has_no_ridge = self.ridge == 0 or (self.ridge == "auto" and self.rank != "auto")
        return self.standardize or has_no_ridge

    def _search_grid(self, tuner: Tuner, ranks: Sequence[int], ridges: Sequence[float]) -> Trial:
        """Cross-validate a path of `ranks` for each of the decreasing `ridges`."""
        null_trial = tuner.score_null_model(rank=0, ridge=ridges[0])
        if not ranks:
            return null_trial
        trials: list[Trial] = []
        for ridge in ridges:
            settings = [{"rank": rank, "ridge": ridge} for rank in ranks]
            trials.append(tuner.search_path(settings, partial(_solve_rank_path, ranks, ridge)))
            if len(trials) > 2:
                first, second, third = (trial.total_error for trial in trials[-3:])
                if third > second > (1 + HYPERPARAMETERS.min_ridge_error_increase) * first:
                    break
        best = find_best_trial(trials)
        if isinstance(self.rank, str):
            return tuner.choose_parsimonious_trial(null_trial, best)
        return best

    def _tune(self, tuner: Tuner, projection: Projection, default_rank: int) -> tuple[int, float]:
        """Return the rank and the ridge. `default_rank` is the given or the theoretical rank."""
        max_rank = len(projection.singular_values)
        is_noise_unidentified = (
            self.noise_level is None
            and not projection.residual_dof
            and max_rank < HYPERPARAMETERS.min_singular_value_count
        )
        is_automatic = self.rank == "auto" and self.noise_level is None and self.constant is None
        should_search_ranks = (
            self.rank == "cv"
            or is_automatic
            or (isinstance(self.rank, str) and is_noise_unidentified)
        )
        ranks = range(1, max_rank + 1) if should_search_ranks else [default_rank]
        if self.ridge == "cv":
            ridges = build_ridge_grid(tuner.full_data)
        else:
            ridges = [0.0 if self.ridge == "auto" else float(self.ridge)]
        if not should_search_ranks and len(ridges) == 1:
            return default_rank, ridges[0]

        trial = self._search_grid(tuner, ranks, ridges)
        if is_automatic and not is_noise_unidentified and trial.params["rank"] != default_rank:
            theoretical_trial = _score_setting(tuner, default_rank, trial.params["ridge"])
            trial = tuner.choose_parsimonious_trial(theoretical_trial, trial)
        if is_automatic and self.ridge == "auto" and _can_ridge_help(projection, default_rank):
            ridge_trial = self._search_grid(tuner, ranks, build_ridge_grid(tuner.full_data))
            trial = tuner.choose_parsimonious_trial(trial, ridge_trial, search_count=2)
        self.validation_ = tuner.select_trial(trial)
        return trial.params["rank"], float(trial.params["ridge"])

    def _solve(self, tuner: Tuner) -> Estimate:
        problem = tuner.full_data.problem
        projection = Projection(problem, tuner.full_data.x_scale)
        self.projected_singular_values_ = projection.singular_values
        self.x_rank_ = projection.x_rank
        if self.noise_level is None:
            self.noise_level_ = projection.estimate_noise_level()
        else:
            self.noise_level_ = self.noise_level
        self.rank_penalty_ = projection.compute_rank_penalty(self.noise_level, self.constant)
        if isinstance(self.rank, str):
            default_rank = int((projection.singular_values**2 > self.rank_penalty_).sum())
        else:
            default_rank = self.rank
        rank, self.ridge_ = self._tune(tuner, projection, default_rank)
        estimate = projection.compute_factors(self.ridge_).truncate_to_rank(rank)
        squared_norm = sum_products(estimate.coef, estimate.coef)
        self.objective_ = problem.compute_loss(estimate) + self.ridge_ * squared_norm
        return estimate


def _solve_rank_path(ranks: Sequence[int], ridge: float, data: PreparedData) -> Iterator[Estimate]:
    factors = Projection(data.problem, data.x_scale).compute_factors(ridge)
    return (factors.truncate_to_rank(rank) for rank in ranks)


def _score_setting(tuner: Tuner, rank: int, ridge: float) -> Trial:
    estimates = [next(_solve_rank_path([rank], ridge, fold.train)) for fold in tuner.folds]
    return tuner.score_estimates({"rank": rank, "ridge": ridge}, estimates)


def _can_ridge_help(projection: Projection, rank: int) -> bool:
    problem = projection.problem
    parameter_count = max(rank, 1) * (projection.x_rank + problem.n_responses)
    min_parameter_count = HYPERPARAMETERS.min_ridge_dof_fraction * problem.dof * problem.n_responses
    return parameter_count > min_parameter_count


def build_ridge_grid(data: PreparedData) -> list[float]:
    """Return a decreasing geometric grid that spans the eigenvalues of X'X."""
    eigenvalues = data.problem.design.svd.values**2
    if not len(eigenvalues):
        return [0.0]
    max_ridge = HYPERPARAMETERS.max_ridge_ratio * eigenvalues[0]
    min_ridge = HYPERPARAMETERS.min_ridge_ratio * eigenvalues[-1]
    count = int(HYPERPARAMETERS.ridges_per_decade * np.log10(max_ridge / min_ridge))
    return np.geomspace(max_ridge, min_ridge, min(count, HYPERPARAMETERS.max_ridge_count)).tolist()
