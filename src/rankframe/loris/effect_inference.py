"""Unpenalised estimates of the effects of a convex fit, with their confidence intervals.

The factor model is treated as a mixed model. Rows have random effects and scores. Columns have
random effects, and random slopes on the row covariates of products. The rows' part of an effect's
variance is the sandwich estimate, which is robust to any other correlation within a row. The
columns' part is model-based.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.mixed_model import UnpenalizedEffects
from rankframe.errors import InputError
from rankframe.impute.factor.posterior import FactorParameters
from rankframe.impute.factor.training import FactorTrainer
from rankframe.loris.effect_scores import ScoreSums, sum_row_weights, sum_scores
from rankframe.loris.model_selection.convex_fit import ConvexFit
from rankframe.loris.objective.design import (
    Design,
)
from rankframe.loris.objective.timeline import Timeline

# The information matrix is dense, so its solves take time cubic in the number of parameters.
MAX_PARAMETERS = 3000


@dataclass(frozen=True)
class EffectInferenceHyperparameters:
    """All values were chosen empirically."""

    gls_iterations: int = 3
    """The number of alternations between the factor model and generalised least squares."""
    reml_iterations: int = 8
    """The number of Fellner-Schall updates of the variance components in each alternation."""
    min_variance_ratio: float = 0.2
    """The smallest factor by which one update multiplies a variance."""
    max_variance_ratio: float = 5
    """The largest such factor."""
    flat_prior_scale: float = 1e8
    """A prior variance that shrinks nothing, as a multiple of the effect's inverse information."""
    null_prior_scale: float = 0.5
    """The prior variance of an effect that appears to be 0, in the same unit."""
    min_significant_z: float = 1.5
    """An effect whose z-score in the convex fit exceeds this always has the flat prior."""
    min_rows_per_feature: int = 3
    """Covariates have the flat prior only if the table has more rows than this per feature."""
    model_variance_df: float = 2
    """The sandwich is shrunk towards the model-based variance, which counts as this many rows."""
    max_sandwich_inflation: float = 3
    """The upper limit of the sandwich's small-sample correction, n / (n - covariate count)."""


HYPERPARAMETERS = EffectInferenceHyperparameters()


class _VarianceComponent(NamedTuple):
    """Random effects whose covariance is one unknown variance times `covariance`."""

    indices: Array
    covariance: Array


def compute_effect_intervals(
    fit: ConvexFit, is_group_effect: Array, clustered_effects: list[Array], confidence_level: float
) -> dict[str, Array]:
    """Compute the "effect", "se", "lower" and "upper" of each alpha, shape `(n_alpha,)`.

    `clustered_effects` holds the alpha indices of each grouping with many categories, coarsest
    first. Those effects are not estimated and are NaN. They stay in the residuals, and the sandwich
    is clustered by the coarsest grouping.
    """
    alpha_count = fit.problem.design.n_alpha
    is_estimated = np.ones(alpha_count, dtype=bool)
    for indices in clustered_effects:
        is_estimated[indices] = False
    table = {name: np.full(alpha_count, np.nan) for name in ("effect", "se", "lower", "upper")}
    if not is_estimated.any():
        return table
    model = _MixedModel(
        fit,
        np.flatnonzero(is_estimated),
        is_group_effect[is_estimated],
        clustered_effects[0] if clustered_effects else None,
    )
    estimates, sums = model.estimate_effects()
    row_variances, row_df = model.estimate_row_variances(estimates, sums)
    column_df = model.compute_column_df(estimates)
    intervals = estimates.compute_intervals(row_variances, row_df, column_df, confidence_level)
    for name, values in intervals.items():
        table[name][is_estimated] = values
    return table


class _MixedModel:
    """The parameters are [intercept, column effects, the estimated alphas, random slopes]."""

    def __init__(
        self,
        fit: ConvexFit,
        alpha_indices: Array,
        is_group_effect: Array,
        cluster_indices: Array | None,
    ) -> None:
        convex_design = fit.problem.design
        self._fit = fit
        self._is_group_effect = is_group_effect
        self._design, self._slope_indices = _build_mixed_design(convex_design, alpha_indices)
        if self._design.size > MAX_PARAMETERS:
            raise InputError(
                f"Intervals for these effects need {self._design.size:,} parameters, including "
                f"those of the columns, and the limit is {MAX_PARAMETERS:,}. "
                "Use fewer covariates or columns."
            )
        self._cluster_map = None
        if cluster_indices is not None:
            self._cluster_map = _build_cluster_map(convex_design, cluster_indices)
        alpha_start = convex_design.alpha_slice.start
        # The index in `Iterate.effects` of each parameter before the random slopes.
        self._effect_indices = np.r_[:alpha_start, alpha_start + alpha_indices]
        # The parameters for which intervals are computed.
        self._target_indices = np.arange(alpha_start, len(self._effect_indices))
        _, (weight_sum, self._row_count) = fit.problem.blocks.map(sum_row_weights, None)
        self._mean_row_weight = weight_sum / self._row_count
        # The one-hot features of a grouping count as one.
        self._feature_count = self._design.n_row_features + len(set(self._design.by_column_set_ids))

    def estimate_effects(self) -> tuple[UnpenalizedEffects, ScoreSums]:
        """Alternate between the factor model and generalised least squares for the effects."""
        problem = self._fit.problem
        iterate = self._fit.solution.iterate
        effect_indices = self._effect_indices
        targets = self._target_indices
        effects = np.zeros(problem.design.size)
        effects[effect_indices] = iterate.effects[effect_indices]
        components = self._build_variance_components()
        for iteration in range(HYPERPARAMETERS.gls_iterations):
            trainer = FactorTrainer(problem, self._fit.penalty, replace(iterate, effects=effects))
            factor_parameters = trainer.fit(should_stop_early=True)
            effects[problem.design.columns] = factor_parameters.column_means[:, -1]
            _, sums = problem.blocks.map(
                sum_scores,
                None,
                factor_parameters,
                self._design,
                self._mean_row_weight,
                self._cluster_map,
            )
            information = (sums.information + sums.information.T) / 2
            effect_information = information[:, : len(effect_indices)]
            right_hand_side = sums.score + effect_information @ effects[effect_indices]
            variances = divide_or_default(1, information.diagonal())
            if iteration == 0:
                prior_scales = self._choose_prior_scales(effects, variances, components)
            prior = _estimate_prior_covariance(
                np.diag(prior_scales * variances), components, information, right_hand_side
            )
            posterior_means = np.linalg.solve(
                np.eye(len(prior)) + prior @ information, prior @ right_hand_side
            )
            effects[effect_indices] = posterior_means[: len(effect_indices)]
        for feature, indices in self._slope_indices.items():
            prior[indices, indices] += _estimate_absorbed_slope_variance(
                sums.feature_moments[feature], factor_parameters
            )
        return (
            UnpenalizedEffects.from_normal_equations(prior, information, right_hand_side, targets),
            sums,
        )

    def estimate_row_variances(
        self, estimates: UnpenalizedEffects, sums: ScoreSums
    ) -> tuple[Array, Array]:
        """Return the sandwich variances, shrunk towards the model-based ones, and their df."""
        if self._cluster_map is None:
            score_products = sums.score_products
            cluster_count = self._row_count
        else:
            score_products = sums.score_products.T @ sums.score_products
            cluster_count = len(sums.score_products)
        sandwich = (estimates.weights @ score_products * estimates.weights).sum(axis=1)
        # The scores come from a fit that has used degrees of freedom for the row covariates. Two
        # of the features are constants.
        covariate_count = self._feature_count - 2
        min_residual_df = cluster_count / HYPERPARAMETERS.max_sandwich_inflation
        sandwich *= cluster_count / max(cluster_count - covariate_count, min_residual_df)
        # Kish's effective sample size.
        weight_sums, squared_weight_sums = sums.weight_moments[:, self._target_indices]
        sample_sizes = divide_or_default(weight_sums**2, squared_weight_sums)
        sample_sizes = np.minimum(sample_sizes, cluster_count)
        model_df = HYPERPARAMETERS.model_variance_df
        df = sample_sizes - 1 + model_df
        pooled_squares = sample_sizes * sandwich + model_df * estimates.row_variances
        return pooled_squares / np.maximum(df, 1), df

    def compute_column_df(self, estimates: UnpenalizedEffects) -> int:
        """Return the number of columns, minus the effects that are estimated between columns."""
        is_between_columns = estimates.column_variances > estimates.row_variances
        effect_count = np.count_nonzero(is_between_columns & ~self._is_group_effect)
        # The column effects and each set of random slopes are separate strata.
        stratum_count = 1 + len(self._slope_indices)
        return max(int(self._design.n_columns - 2 - effect_count // stratum_count), 1)

    def _build_variance_components(self) -> list[_VarianceComponent]:
        """Build those of the random slopes and, if they are penalised, of the column effects."""
        design = self._design
        components = [
            _VarianceComponent(indices, np.eye(design.n_columns))
            for indices in self._slope_indices.values()
        ]
        column_penalty = self._fit.penalty.columns
        if column_penalty is None or not column_penalty.is_unpenalized:
            indices = np.arange(design.size)[design.columns]
            covariances = _build_column_covariances(self._fit.config.timeline, design.n_columns)
            components += [_VarianceComponent(indices, covariance) for covariance in covariances]
        return components

    def _choose_prior_scales(
        self, effects: Array, variances: Array, components: list[_VarianceComponent]
    ) -> Array:
        """Choose each parameter's fixed prior variance, as a multiple of `variances`.

        Group effects are measured against those that appear to be 0, and so are covariates if there
        are many. Random effects and the effects on a reference category have no fixed variance.
        """
        targets = self._target_indices
        has_few_features = (
            HYPERPARAMETERS.min_rows_per_feature * self._feature_count < self._row_count
        )
        squared_effects = effects[self._effect_indices[targets]] ** 2
        is_significant = squared_effects > HYPERPARAMETERS.min_significant_z**2 * variances[targets]
        has_flat_prior = is_significant | (~self._is_group_effect & has_few_features)
        scales = np.full(self._design.size, HYPERPARAMETERS.flat_prior_scale)
        scales[targets[~has_flat_prior]] = HYPERPARAMETERS.null_prior_scale
        scales[targets[self._find_reference_effects()]] = 0
        for component in components:
            scales[component.indices] = 0
        return scales

    def _find_reference_effects(self) -> Array:
        """Mark the targets that act only on the most frequent category of a categorical column."""
        problem = self._fit.problem
        _, by_column_map, _ = self._design.basis_maps
        entries = abs(by_column_map[:, self._target_indices]).tocoo()
        has_single_column = np.bincount(entries.col)[entries.col] == 1
        single_columns = np.full(len(self._target_indices), -1)
        single_columns[entries.col] = np.where(
            has_single_column, entries.row % problem.n_columns, -1
        )
        reference_columns = [
            columns.start + problem.totals.value_sums[columns].argmax()
            for family, columns in problem.likelihood.family_slices
            if family.is_one_hot
        ]
        return np.isin(single_columns, reference_columns)


def _build_mixed_design(design: Design, alpha_indices: Array) -> tuple[Design, dict[int, Array]]:
    """Restrict `design` to `alpha_indices`, and append random slopes for the products.

    Returns:
        The new design, and for each by-column feature with random slopes their parameter indices.
    """
    column_count = design.n_columns
    by_column_start = design.n_row_features
    basis_matrix = sparse.csc_array(design.basis_matrix)[:, alpha_indices]
    # A product spans all columns of one by-column feature. Feature 0 is the constant.
    spans_columns = np.diff(basis_matrix.indptr) > 1
    basis_indices = basis_matrix[:, spans_columns].indices
    features = np.unique((basis_indices - by_column_start) // column_count)
    features = features[(features > 0) & (features < len(design.by_column_set_ids))]
    slope_basis_indices = (
        by_column_start + features[:, None] * column_count + np.arange(column_count)
    )
    identity = sparse.eye_array(basis_matrix.shape[0], format="csc")
    slope_matrix = identity[:, slope_basis_indices.ravel()]
    mixed_design = Design(
        column_count,
        design.n_row_features,
        design.by_column_set_ids,
        design.n_cell_features,
        sparse.hstack([basis_matrix, slope_matrix], format="csc"),
    )
    slope_start = design.alpha_slice.start + len(alpha_indices)
    slope_indices = np.arange(slope_start, mixed_design.size).reshape(-1, column_count)
    return mixed_design, dict(zip(features.tolist(), slope_indices, strict=True))


def _build_cluster_map(design: Design, alpha_indices: Array) -> sparse.sparray:
    """Build the map from the cell features to the groups whose effects are at `alpha_indices`."""
    cluster_count = len(alpha_indices) // design.n_columns
    cluster_of_effect = sparse.kron(sparse.eye_array(cluster_count), np.ones((design.n_columns, 1)))
    _, _, cell_map = design.basis_maps
    return cell_map[:, design.alpha_slice.start + alpha_indices] @ cluster_of_effect


def _build_column_covariances(timeline: Timeline | None, column_count: int) -> list[Array]:
    """Build those of independent effects and, with times, of a trend, a random walk and months."""
    covariances = [np.eye(column_count)]
    if timeline is None:
        return covariances
    # On a time axis scaled to [0, 1], all components can start from the same variance.
    duration = np.ptp(timeline.years) or 1
    times = (timeline.years - timeline.years.min()) / duration
    covariances += [np.outer(times, times), timeline.random_walk_covariance / duration]
    if timeline.months is not None:
        covariances.append(timeline.month_effect_covariance)
    return covariances


def _estimate_prior_covariance(
    fixed_prior: Array,
    components: list[_VarianceComponent],
    information: Array,
    right_hand_side: Array,
) -> Array:
    """Add the `components` to `fixed_prior`, at their REML variances (Fellner-Schall updates)."""
    if not components:
        return fixed_prior
    marginal_effects = divide_or_default(right_hand_side, information.diagonal())
    variances = np.maximum([np.var(marginal_effects[indices]) for indices, _ in components], 1e-12)

    def build_prior() -> Array:
        prior = fixed_prior.copy()
        for (indices, covariance), variance in zip(components, variances, strict=True):
            prior[np.ix_(indices, indices)] += variance * covariance
        return prior

    for _ in range(HYPERPARAMETERS.reml_iterations):
        solution = np.linalg.solve(
            np.eye(len(information)) + information @ build_prior(),
            np.c_[information, right_hand_side],
        )
        for component_index, (indices, covariance) in enumerate(components):
            scores = solution[indices, -1]
            expected_square = np.vdot(covariance, solution[np.ix_(indices, indices)])
            ratio = divide_or_default(scores @ covariance @ scores, expected_square, 1.0)
            variances[component_index] *= np.clip(
                ratio, HYPERPARAMETERS.min_variance_ratio, HYPERPARAMETERS.max_variance_ratio
            )
    return build_prior()


def _estimate_absorbed_slope_variance(moments: Array, parameters: FactorParameters) -> float:
    """Estimate the variance of the slopes on a covariate that the loadings have absorbed.

    They absorb them as far as the factor scores are correlated with the covariate. `moments` is
    the covariate's row of `feature_moments`.
    """
    score_products = moments[:-1]
    sum_of_squares = moments[-1]
    # The squared regression coefficients of the factor scores, minus their sampling variance.
    squared_coefficients = np.maximum(score_products**2 - sum_of_squares, 0) / sum_of_squares**2
    loadings = parameters.column_means[:, :-2]
    return (loadings**2).mean(axis=0) @ squared_coefficients
