"""The convex fit of an encoded table: tune the penalties, then solve at them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block
from rankframe._utils.threads import create_progress_bar
from rankframe.loris.model_selection.cross_validation import Folds, FoldScorer, Trial
from rankframe.loris.model_selection.hyperparameters import HYPERPARAMETERS
from rankframe.loris.model_selection.negative_binomial_size import estimate_size, replace_size
from rankframe.loris.model_selection.pilot import fit_effects, fit_pilot
from rankframe.loris.model_selection.row_weights import RowDispersionModel, fit_row_dispersion_model
from rankframe.loris.model_selection.search import PenaltySearch, ValidationCurvePoint
from rankframe.loris.model_selection.universal_threshold import (
    InteractionTest,
    run_interaction_test,
)
from rankframe.loris.objective.penalties import Penalty
from rankframe.loris.objective.timeline import Timeline
from rankframe.loris.solvers import mcgd, newton
from rankframe.loris.solvers.problem import (
    ColumnParameters,
    Iterate,
    Problem,
    Solution,
    build_column_parameters,
)


@dataclass(frozen=True)
class FitConfig:
    penalty: Penalty
    """The fixed penalties, and placeholders for the tuned ones."""
    tuned_fields: frozenset[str]
    """The fields of `penalty` to cross-validate, and possibly "time_scale"."""
    timeline: Timeline | None
    time_scale: float | None
    penalty_factors: Array | float | None
    """Each effect's multiplier of a tuned l1 penalty. None uses its gradient's standard error."""
    should_use_qut: bool
    """Whether the interaction penalty is the quantile universal threshold."""
    should_estimate_size: bool
    """Whether the negative binomial size is estimated."""
    should_weight_rows: bool
    scorer: FoldScorer
    """Scores the interaction penalty on each fold."""
    solver: str
    tol: float
    max_iter: int
    seed: int


@dataclass(frozen=True)
class TuningResult:
    """The selected penalties, on the scale of the full table, and the record of their search."""

    penalty: Penalty
    time_scale: float | None
    warm_start: Iterate | None = None
    interaction_test: InteractionTest | None = None
    validation_curve: Sequence[ValidationCurvePoint] = ()
    best_trial: Trial | None = None
    baseline_trial: Trial | None = None
    """The trial without interaction."""


@dataclass(frozen=True)
class ConvexFit:
    """The optimum of `problem` under `penalty`, with the training data."""

    config: FitConfig
    problem: Problem
    """Includes the row weights, if there are any."""
    tuning: TuningResult
    solution: Solution
    folds: Folds
    dispersion_model: RowDispersionModel | None
    """Set for a table of counts, if the row weights or the tuning needed it."""
    size: float | None = None
    """The negative binomial size, if it was estimated."""

    @property
    def penalty(self) -> Penalty:
        return self.tuning.penalty

    @property
    def column_parameters(self) -> ColumnParameters:
        return build_column_parameters(self.problem, self.penalty, self.solution.iterate)

    def refit_first_fold(self, n_rows: int) -> ConvexFit:
        """Fit the first fold at the selected penalties. A dense table keeps about `n_rows` rows."""
        folds = self.folds
        fold = folds[0]
        penalty = replace(
            self.penalty,
            interaction=self.penalty.interaction / folds.interaction_scale_factor,
            alpha=self.penalty.alpha / folds.subsample_scale_factor,
        )
        best_trial = self.tuning.best_trial
        [iterate] = folds.fit_folds(penalty, () if best_trial is None else best_trial.iterates, 1)
        problem = fold.problem
        is_dense = problem.totals.dense_row_count == problem.n_rows
        if is_dense and n_rows < problem.n_rows:
            blocks = problem.blocks.derive(_sample_rows, None, n_rows / problem.n_rows)
            problem = replace(problem, blocks=blocks)
            iterate = replace(iterate, row_parameters=None)
        return ConvexFit(
            config=self.config,
            problem=problem,
            tuning=TuningResult(penalty, self.tuning.time_scale),
            solution=replace(self.solution, iterate=iterate),
            folds=Folds(problem, None, seed=0, should_weight_rows=False, scorer=self.config.scorer),
            dispersion_model=fold.dispersion_model,
        )


def _sample_rows(block: Block, _: None, fraction: float) -> Block | None:
    return block.sample_rows(fraction)


def fit_convex(problem: Problem, config: FitConfig) -> ConvexFit:
    """Tune and solve. An unknown negative binomial size alternates with the fit to convergence."""
    should_tune = bool(config.tuned_fields) or config.should_use_qut
    dispersion_model = None
    if problem.likelihood.is_count_table and (config.should_weight_rows or should_tune):
        dispersion_model = fit_row_dispersion_model(
            problem, config.timeline, config.should_weight_rows
        )
    tuning = TuningResult(config.penalty, config.time_scale)
    with create_progress_bar("Fitting") as progress_bar:
        fit_at_size = partial(_fit_at_size, problem, config, dispersion_model, progress_bar.update)
        if not config.should_estimate_size:
            return fit_at_size(None, tuning, should_tune)
        null_state = fit_effects(problem, config.penalty)
        size = estimate_size(problem, null_state.penalty, null_state.iterate)
        fit = fit_at_size(size, tuning, should_tune)
        tol = HYPERPARAMETERS.tuned_log_size_tol if should_tune else HYPERPARAMETERS.log_size_tol
        for iteration in range(HYPERPARAMETERS.max_size_iterations):
            previous_size = size
            size = estimate_size(fit.problem, fit.penalty, fit.solution.iterate)
            if abs(np.log(size / previous_size)) < tol:
                break
            tuning = replace(fit.tuning, warm_start=fit.solution.iterate)
            should_retune = should_tune and iteration < HYPERPARAMETERS.max_size_retunings
            fit = fit_at_size(size, tuning, should_retune)
        return fit


def _fit_at_size(
    problem: Problem,
    config: FitConfig,
    dispersion_model: RowDispersionModel | None,
    on_progress: Callable[[], object],
    size: float | None,
    tuning: TuningResult,
    should_tune: bool,
) -> ConvexFit:
    """Solve at the penalties of `tuning` or, with `should_tune`, at newly tuned ones."""
    if size is not None:
        problem = replace(problem, likelihood=replace_size(problem.likelihood, size))
    # The folds take the unweighted problem, because each estimates its row weights.
    folds = Folds(problem, config.timeline, config.seed, config.should_weight_rows, config.scorer)
    if dispersion_model is not None:
        problem = dispersion_model.weight_problem(problem)
    if should_tune:
        tuning = _tune_penalties(problem, config, folds, dispersion_model, on_progress)
    if config.solver == "mcgd" and np.isfinite(tuning.penalty.interaction):
        solve = partial(mcgd.solve_mcgd, problem, tuning.penalty)
    else:
        solve = partial(newton.solve_newton, problem, tuning.penalty, tuning.warm_start)
    solution = solve(tol=config.tol, max_iter=config.max_iter, on_iteration=on_progress)
    tuning = replace(tuning, warm_start=None)
    return ConvexFit(config, problem, tuning, solution, folds, dispersion_model, size)


def _tune_penalties(
    problem: Problem,
    config: FitConfig,
    folds: Folds,
    dispersion_model: RowDispersionModel | None,
    on_progress: Callable[[], object],
) -> TuningResult:
    """Initialise the penalties from a pilot fit, then apply the threshold and cross-validation."""
    max_dispersion = np.inf
    if dispersion_model is not None and not dispersion_model.should_weight_rows:
        # The dispersion of the largest sites must not set the shrinkage of the smallest.
        max_dispersion = dispersion_model.mean_dispersion
    pilot = fit_pilot(
        problem,
        config.penalty,
        config.tuned_fields - {"interaction", "time_scale"},
        penalty_factors=config.penalty_factors,
        max_dispersion=max_dispersion,
    )
    interaction = config.penalty.interaction
    interaction_test = None
    if config.should_use_qut:
        interaction_test = run_interaction_test(pilot, config.seed, on_progress)
        # A threshold of 0 means that the effects fit exactly, which leaves no interaction.
        interaction = interaction_test.threshold or np.inf
    penalty = replace(pilot.penalty, interaction=interaction)
    if not config.tuned_fields:
        return TuningResult(penalty, config.time_scale, pilot.iterate, interaction_test)
    tuning = _cross_validate_penalties(penalty, config, folds, on_progress)
    return replace(tuning, interaction_test=interaction_test)


def _cross_validate_penalties(
    penalty: Penalty, config: FitConfig, folds: Folds, on_progress: Callable[[], object]
) -> TuningResult:
    """Search from `penalty` on the folds, and rescale the result to the full table."""
    scale_factor = folds.subsample_scale_factor
    search = PenaltySearch(folds, on_progress, config.time_scale, config.penalty_factors)
    best, baseline = search.run(
        replace(penalty, alpha=penalty.alpha / scale_factor), config.tuned_fields
    )
    interaction = penalty.interaction
    if "interaction" in config.tuned_fields:
        interaction = best.penalty.interaction * folds.interaction_scale_factor
    alpha = best.penalty.alpha * scale_factor if "alpha" in config.tuned_fields else penalty.alpha
    warm_start = best.iterates[0]
    if scale_factor != 1:
        # The subsample's row parameters do not cover the table. Singular values grow by
        # `scale_factor`, and balanced loadings by its square root.
        warm_start = Iterate(warm_start.effects, warm_start.loadings * np.sqrt(scale_factor))
    return TuningResult(
        penalty=replace(best.penalty, interaction=interaction, alpha=alpha),
        time_scale=search.time_scale,
        warm_start=warm_start,
        validation_curve=search.validation_curve,
        best_trial=best,
        baseline_trial=baseline,
    )
