"""Unpenalised estimates and confidence intervals of the covariates' effects."""

import numpy as np
import pandas as pd
from scipy.special import ndtr

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.mixed_model import UnpenalizedEffects
from rankframe.count_model.global_effects import build_prior_covariance
from rankframe.count_model.hyperparameters import HYPERPARAMETERS
from rankframe.count_model.model import CountModel
from rankframe.count_model.residuals import ResidualSums

CONFIDENCE_LEVEL = 0.95
# Akaike's information criterion selects an effect whose z-score exceeds this.
AIC_Z_SCORE = np.sqrt(2)


def compute_effect_intervals(
    model: CountModel, sums: ResidualSums, scale_factors: Array
) -> pd.DataFrame:
    """Estimate the design's first effects without their shrinkage.

    An effect's variance has two parts. That from the year effects is the model's. That from the
    sites is scaled to the empirical variance of their scores, as in a sandwich estimator, because
    the prior of their intercepts is not fitted.

    Args:
        model: A fitted model with covariates.
        sums: Its residual sums.
        scale_factors: For each requested effect, the factor from its coefficient to the reported
            value.

    Returns:
        For each effect: `effect`, `se`, `lower` and `upper`; `selected`, the probability that AIC
        selects it; and `spread`, the standard deviation of its covariate.
    """
    assert sums.effect_sums is not None
    design = model.design
    posterior = model.effects_posterior
    effect_count = len(scale_factors)
    effect_indices = design.n_columns + np.arange(effect_count)
    prior = build_prior_covariance(design, posterior.variance_components)
    prior[effect_indices, effect_indices] = HYPERPARAMETERS.unpenalized_variance
    information = posterior.information[:, :-1]
    estimates = UnpenalizedEffects.from_normal_equations(
        prior, information, posterior.information[:, -1], effect_indices
    )

    effects_per_profile = np.bincount(design.profile_indices)
    site_df = sums.n_sites - 1 - effects_per_profile[design.profile_indices[:effect_count]]
    year_information = np.diag(information)[: design.n_columns] @ design.year_indicators
    observed_year_count = np.count_nonzero(year_information > 1e-9)
    year_effect_count = np.count_nonzero(estimates.column_variances > estimates.row_variances)
    year_df = int(observed_year_count - 2 - year_effect_count)

    sandwich_ratios = sums.effect_sums.compute_sandwich_ratios()[:effect_count]
    df_correction = divide_or_default(sums.n_sites, site_df)
    site_variances = estimates.row_variances * sandwich_ratios * df_correction
    intervals = estimates.compute_intervals(site_variances, site_df, year_df, CONFIDENCE_LEVEL)
    z_scores = np.abs(intervals["effect"] / intervals["se"])
    selection_probabilities = ndtr(z_scores - AIC_Z_SCORE) + ndtr(-z_scores - AIC_Z_SCORE)
    table = pd.DataFrame(intervals).mul(scale_factors, axis=0)
    return table.assign(selected=selection_probabilities, spread=1 / scale_factors)
