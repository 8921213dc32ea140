"""Model selection over all supports and ranks: the theoretical benchmark of the other methods."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankframe._utils.validation import check_option
from rankframe.errors import InputError
from rankframe.regression.base import LowRankRegression
from rankframe.regression.hyperparameters import HYPERPARAMETERS
from rankframe.regression.inputs import TrainingData
from rankframe.regression.solvers.best_subset import (
    MAX_GUARANTEED_PREDICTORS,
    MAX_PREDICTORS,
    SupportSearch,
)
from rankframe.regression.solvers.preparation import PreparedData
from rankframe.regression.solvers.problem import Estimate
from rankframe.regression.solvers.projection import Projection
from rankframe.regression.tuning import Trial, Tuner


@dataclass(eq=False, repr=False)
class ExhaustiveSparseLowRankRegression(LowRankRegression):
    """Best-subset reduced-rank regression: the exact minimiser of the criterion of Theorem 8.7.

    Over all supports J and ranks r, it minimises

    ```text
    |Y - XA|^2 + penalty * (sqrt(r) (sqrt(T) + sqrt(|J|)) + sqrt(2 log(1 / pi_J)))^2
    ```

    where the prior `pi_J` is proportional to `exp(-|J|) / binom(p, |J|)`. The time doubles with
    each predictor. Up to 20 predictors are always accepted, and more than 30 never. In between, the
    penalty must rule out the large supports.

    The other arguments and attributes are those of `LowRankRegression` and its bases.
    `standardize` affects only rounding errors.

    Args:
        penalty: A number; "theory", which is 1.1 times the noise variance; or "cv".

    Attributes:
        penalty_: The penalty of the fit.
        noise_level_: The standard deviation of the noise, given or estimated.
        objective_: The minimised criterion.
        validation_: The cross-validation curve, if `penalty` is "cv".
    """

    supports_missing_y = False

    penalty: float | str = "theory"

    def _check_options(self) -> None:
        super()._check_options()
        check_option("penalty", self.penalty, ("cv", "theory"), minimum=0)

    def _read_training_data(
        self, X: Any, Y: Any, sample_weight: Any, groups: Any = None
    ) -> TrainingData:
        shape = getattr(X, "shape", None) or np.asarray(X, dtype=object).shape
        if len(shape) == 2 and shape[1] > MAX_PREDICTORS:
            raise InputError(
                f"X has {shape[1]:,} predictors, too many to try every support. "
                f"Keep at most {MAX_GUARANTEED_PREDICTORS}, or use SparseLowRankRegression."
            )
        return super()._read_training_data(X, Y, sample_weight, groups)

    def _solve(self, tuner: Tuner) -> Estimate:
        problem = tuner.full_data.problem
        if self.noise_level is None:
            self.noise_level_ = Projection(problem).estimate_noise_level()
        else:
            self.noise_level_ = self.noise_level
        theoretical_penalty = max(
            HYPERPARAMETERS.exhaustive_penalty_constant * self.noise_level_**2,
            1e-14 * problem.null_loss,
        )
        if self.penalty == "cv":
            trial = _search_penalties(tuner, theoretical_penalty)
            self.penalty_ = trial.params["penalty"]
            self.validation_ = tuner.select_trial(trial)
        elif self.penalty == "theory":
            self.penalty_ = theoretical_penalty
        else:
            self.penalty_ = float(self.penalty)
        estimate, penalty_value = SupportSearch(problem).select_model(self.penalty_)
        self.objective_ = problem.compute_loss(estimate) + penalty_value
        return estimate


def _search_penalties(tuner: Tuner, theoretical_penalty: float) -> Trial:
    exponents = np.array(HYPERPARAMETERS.exhaustive_penalty_exponents)
    penalties = (theoretical_penalty * 2**exponents).tolist()

    def solve_path(data: PreparedData) -> Iterator[Estimate]:
        search = SupportSearch(data.problem)
        for penalty in penalties:
            estimate, _ = search.select_model(penalty)
            yield estimate

    null_trial = tuner.score_null_model(penalty=tuner.full_data.problem.null_loss)
    best = tuner.search_path([{"penalty": penalty} for penalty in penalties], solve_path)
    return tuner.choose_parsimonious_trial(null_trial, best)
