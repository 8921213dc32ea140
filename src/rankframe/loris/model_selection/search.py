"""The penalty search: a regularisation path for the interaction, then line searches."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe.loris.model_selection.cross_validation import Folds, Trial, score_convex_fit
from rankframe.loris.model_selection.hyperparameters import HYPERPARAMETERS
from rankframe.loris.objective.penalties import ElasticNet, Kernel, Penalty
from rankframe.loris.objective.timeline import Timeline
from rankframe.loris.solvers.alternating_descent import MAX_CHOLESKY_RANK, MIN_CG_STEPS
from rankframe.loris.solvers.gradient_spectrum import PROBE_COUNT, compute_gradient_spectrum
from rankframe.loris.solvers.passes import PassConfig
from rankframe.loris.solvers.state import evaluate_iterate

type PenaltySetting = ElasticNet | Array | float
"""The value of one field of `Penalty`."""

# The argument of `Loris` for each field of `Penalty` that penalises effects.
PARAMETER_NAME_BY_FIELD = {
    "alpha": "effect_penalty",
    "rows": "row_penalty",
    "columns": "column_penalty",
}
# The relative tolerance of the singular values from which the path takes its next penalty.
PATH_SPECTRUM_TOL = 0.03
# A held-out deviance below this multiple of the loss's rounding error counts as an exact fit.
EXACT_FIT_FACTOR = 1e3


@dataclass(frozen=True)
class ValidationCurvePoint:
    """A row of `Loris.validation_`."""

    parameter: str
    value: float
    """The value to pass to `Loris` for the full table."""
    rank: int
    deviance: float


class PenaltySearch:
    """Minimises the held-out deviance over the penalties, one at a time.

    Attributes:
        time_scale: The time scale of the best trial so far, or None if it has no kernel.
        validation_curve: The trials so far, in order.
    """

    def __init__(
        self,
        folds: Folds,
        on_trial: Callable[[], object],
        time_scale: float | None,
        penalty_factors: Array | float | None,
    ) -> None:
        self.time_scale = time_scale
        self.validation_curve: list[ValidationCurvePoint] = []
        self._folds = folds
        self._on_trial = on_trial
        self._penalty_factors = penalty_factors
        self._scorer = folds.scorer

    def run(self, penalty: Penalty, tuned_fields: Collection[str]) -> tuple[Trial, Trial]:
        """Return the best trial, and the baseline trial without interaction.

        `penalty.interaction` is on the scale of the full table, and `penalty.alpha` on that of a
        fold.
        """
        if "time_scale" in tuned_fields:
            self.time_scale = HYPERPARAMETERS.default_time_scale
            penalty = replace(penalty, kernel=self._build_kernel(self.time_scale, penalty))
        baseline = self._run_trial(
            "interaction_penalty", np.inf, replace(penalty, interaction=np.inf), None
        )
        if "interaction" in tuned_fields:
            best = self._search_path(baseline, "interaction_penalty")
        elif np.isinf(penalty.interaction):
            best = baseline
        else:
            fold_interaction = penalty.interaction / self._folds.interaction_scale_factor
            fold_penalty = replace(penalty, interaction=fold_interaction)
            best = self._run_trial(
                "interaction_penalty", penalty.interaction, fold_penalty, baseline
            )
        if "time_scale" in tuned_fields:
            best = self._search_time_scale(best, baseline)
        return self._search_effect_penalties(best, tuned_fields), baseline

    def _run_trial(
        self, parameter: str, value: float, penalty: Penalty, warm_start: Trial | None
    ) -> Trial:
        trial = self._folds.run_trial(penalty, warm_start, self._scorer)
        self._record_trial(parameter, value, trial)
        self._on_trial()
        return trial

    def _record_trial(self, parameter: str, value: float, trial: Trial) -> None:
        self.validation_curve.append(
            ValidationCurvePoint(parameter, value, trial.rank, trial.deviance)
        )

    def _compute_argument_value(self, fold_penalty: Penalty, field: str) -> float:
        """Convert one `field` of a fold's penalty to the value of the argument of `Loris`."""
        if field == "interaction":
            return fold_penalty.interaction * self._folds.interaction_scale_factor
        if field == "alpha":
            alpha = fold_penalty.alpha * self._folds.subsample_scale_factor
            return compute_effect_penalty(alpha, self._penalty_factors)
        return compute_penalty_strength(getattr(fold_penalty, field))

    def _search_path(self, baseline: Trial, parameter: str) -> Trial:
        """Decrease the interaction penalty until the deviance stops improving, then bisect once."""

        def run_path_trial(interaction: float, warm_start: Trial) -> Trial:
            penalty = replace(warm_start.penalty, interaction=interaction)
            value = self._compute_argument_value(penalty, "interaction")
            return self._run_trial(parameter, value, penalty, warm_start)

        rounding_error = self._folds[0].problem.compute_objective_scale(0)
        if baseline.deviance * baseline.held_out_count <= EXACT_FIT_FACTOR * rounding_error:
            return baseline
        trials = [baseline]
        best = baseline
        best_index = 0
        for index in range(1, HYPERPARAMETERS.max_path_steps + 1):
            interaction = self._choose_next_interaction(trials[-1])
            min_interaction = HYPERPARAMETERS.min_penalty_to_noise_ratio * np.sqrt(best.deviance)
            if not interaction > min_interaction:
                break
            trial = run_path_trial(interaction, trials[-1])
            trials.append(trial)
            if _is_improvement(trial, best):
                best = trial
                best_index = index
            if index - best_index >= self._choose_n_iter_no_change(trial, best, baseline):
                break
            if trial.deviance < HYPERPARAMETERS.min_deviance_ratio * baseline.deviance:
                break
        # The factor model is almost the same from any penalty near the best: skip the bisection.
        if best is baseline or best is trials[-1] or self._folds.is_warm_start:
            return best
        neighbours = [trials[index] for index in (best_index - 1, best_index + 1) if index > 0]
        neighbour = min(neighbours, key=lambda trial: trial.deviance)
        midpoint = np.sqrt(best.penalty.interaction * neighbour.penalty.interaction)
        trial = run_path_trial(midpoint, best)
        return trial if _is_improvement(trial, best) else best

    def _choose_n_iter_no_change(self, trial: Trial, best: Trial, baseline: Trial) -> int:
        """Return the number of steps without improvement at which the path ends after `trial`."""
        is_significantly_worse = trial.deviance > best.deviance * (1 + 2 * _compute_margin(trial))
        is_expensive = trial.rank > min(
            HYPERPARAMETERS.max_inexpensive_rank, best.rank + HYPERPARAMETERS.max_extra_components
        )
        should_stop_early = is_significantly_worse or is_expensive or self._folds.is_warm_start
        if should_stop_early and best is not baseline:
            return 1
        return HYPERPARAMETERS.n_iter_no_change

    def _choose_next_interaction(self, trial: Trial) -> float:
        """Take the longest step on the path, unless that would admit too many new components."""
        problem = self._folds[0].problem
        iterate = trial.iterates[0]
        cg_steps = MIN_CG_STEPS if iterate.rank > MAX_CHOLESKY_RANK else 0
        state = evaluate_iterate(
            problem, trial.penalty, iterate, PassConfig(row_tolerance=np.inf, cg_steps=cg_steps)
        )
        max_new_components = max(PROBE_COUNT, iterate.rank)
        spectrum = compute_gradient_spectrum(state, max_new_components, PATH_SPECTRUM_TOL)
        singular_values = spectrum.singular_values
        # The path starts at the top singular value, the smallest penalty that gives rank 0.
        current = trial.penalty.interaction if iterate.rank else singular_values[0]
        lower_limit = HYPERPARAMETERS.min_penalty_ratio * current
        upper_limit = HYPERPARAMETERS.max_penalty_ratio * current
        if len(singular_values) < max_new_components or problem.n_columns <= 4 * PROBE_COUNT:
            return float(lower_limit)
        return float(np.clip(singular_values[-1], lower_limit, upper_limit))

    def _search_time_scale(self, start: Trial, baseline: Trial) -> Trial:
        """Compare other time scales with `start`, the best trial at the default time scale."""
        default_scale = HYPERPARAMETERS.default_time_scale
        self._record_trial("time_scale", default_scale, start)
        if start.rank == 0:
            # The kernel suppresses an interaction that is uncorrelated from year to year.
            self.time_scale = None
            baseline = replace(baseline, penalty=replace(baseline.penalty, kernel=Kernel()))
            return self._search_path(baseline, "interaction_penalty, no kernel")
        best = start
        for time_scale in HYPERPARAMETERS.shorter_time_scales:
            best = self._try_time_scale(time_scale, start, best)
        for previous, time_scale in pairwise((default_scale, *HYPERPARAMETERS.longer_time_scales)):
            if self.time_scale != previous:
                break
            best = self._try_time_scale(time_scale, start, best)
        if best is start:
            return best
        return self._search_line(best, "interaction_penalty, chosen kernel", "interaction")

    def _try_time_scale(self, time_scale: float, start: Trial, best: Trial) -> Trial:
        """Return the trial at `time_scale` if it is better than `best`, and otherwise `best`."""
        # Rescale the penalty to keep the prior variance of the change over `reference_lag`.
        interaction = (
            start.penalty.interaction
            * _compute_roughness(time_scale)
            / _compute_roughness(HYPERPARAMETERS.default_time_scale)
        )
        kernel = self._build_kernel(time_scale, best.penalty)
        penalty = replace(best.penalty, kernel=kernel, interaction=interaction)
        trial = self._run_trial("time_scale", time_scale, penalty, best)
        if trial.deviance < best.deviance * (1 - _compute_margin(best) / 2):
            self.time_scale = time_scale or None
            return trial
        return best

    def _build_kernel(self, time_scale: float, penalty: Penalty) -> Kernel:
        if time_scale == 0:
            return Kernel()
        assert self._folds.timeline is not None
        return self._folds.timeline.build_kernel(time_scale, should_centre=penalty.rows is not None)

    def _search_effect_penalties(self, start: Trial, tuned_fields: Collection[str]) -> Trial:
        """Run a line search for each tuned penalty on effects, scored by the convex fit."""
        folds = self._folds
        # The factor model estimates the priors of the row and column effects, but keeps alpha.
        candidate_fields = ["alpha"] if folds.is_warm_start else list(PARAMETER_NAME_BY_FIELD)
        fields = [field for field in candidate_fields if field in tuned_fields]
        if not fields:
            return start
        self._scorer = score_convex_fit
        rescored_start = folds.score_iterates(start.penalty, start.iterates, score_convex_fit)
        best = rescored_start
        for field in fields:
            best = self._search_line(best, PARAMETER_NAME_BY_FIELD[field], field)
        if best is rescored_start:
            return start
        return folds.score_iterates(best.penalty, best.iterates, folds.scorer)

    def _search_line(self, start: Trial, parameter: str, field: str) -> Trial:
        """Scale one `field` of the penalty down, or else up, while that helps significantly."""
        self._record_trial(parameter, self._compute_argument_value(start.penalty, field), start)
        best = start
        for direction in (-1, 1):
            for _ in range(HYPERPARAMETERS.max_line_search_steps):
                setting = _scale_setting(getattr(best.penalty, field), direction)
                penalty = replace(best.penalty, **{field: setting})
                value = self._compute_argument_value(penalty, field)
                trial = self._run_trial(parameter, value, penalty, best)
                if not trial.deviance < best.deviance * (1 - _compute_margin(best)):
                    break
                best = trial
            if best is not start:
                break
        return best


def compute_penalty_strength(setting: PenaltySetting) -> float:
    """Return a penalty as one number: its ridge or l1 weight, or the median of its weights."""
    if isinstance(setting, ElasticNet):
        return setting.ridge + setting.l1
    return float(np.median(setting))


def compute_effect_penalty(alpha: Array | float, penalty_factors: Array | float | None) -> float:
    """Return the `effect_penalty` whose product with `penalty_factors` is the weights `alpha`.

    Automatic factors (None) are normalised to a median of 1.
    """
    if penalty_factors is None or not np.any(penalty_factors):
        return compute_penalty_strength(alpha)
    return float(np.max(alpha) / np.max(penalty_factors))


def _scale_setting[T: (ElasticNet, Array, float)](setting: T, direction: int) -> T:
    """Take one step of the line search: down if `direction` is -1, and up if it is 1."""
    l1_factor = HYPERPARAMETERS.l1_step_ratio**direction
    if isinstance(setting, ElasticNet):
        ridge_factor = HYPERPARAMETERS.ridge_step_ratio**direction
        return replace(setting, ridge=setting.ridge * ridge_factor, l1=setting.l1 * l1_factor)
    return setting * l1_factor


def _compute_roughness(time_scale: float) -> float:
    """Return the standard deviation of the change over `reference_lag`, relative to no kernel."""
    if time_scale == 0:
        return 1.0
    lag = np.array(HYPERPARAMETERS.reference_lag)
    return float(np.sqrt(1 - Timeline.compute_autocorrelation(lag, time_scale)))


def _is_improvement(trial: Trial, best: Trial) -> bool:
    """Return whether the decrease of the deviance exceeds the complexity cost of the added rank."""
    column_count = len(trial.column_losses)
    if column_count > HYPERPARAMETERS.max_narrow_columns:
        component_cost = HYPERPARAMETERS.wide_component_cost
    else:
        component_cost = HYPERPARAMETERS.component_cost
    complexity_cost = component_cost * (trial.rank - best.rank)
    max_deviance_ratio = 1 - HYPERPARAMETERS.min_step_improvement - complexity_cost
    return trial.deviance < best.deviance * max_deviance_ratio


def _compute_margin(trial: Trial) -> float:
    """Return the relative difference from `trial` that sampling error alone could explain."""
    standard_error = HYPERPARAMETERS.difference_se_scale / np.sqrt(max(trial.held_out_count, 1))
    return max(standard_error, HYPERPARAMETERS.min_relative_margin)
