"""Residual statistics of a fitted count model, for its dispersion and its effects' intervals."""

from typing import NamedTuple, Self

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe.count_model import latent_classes as classes
from rankframe.count_model.design import INTERCEPT_PROFILE, TREND_PROFILE
from rankframe.count_model.hyperparameters import HYPERPARAMETERS
from rankframe.count_model.model import InterceptMoments
from rankframe.count_model.posterior import SitePosterior


class EffectScoreSums(NamedTuple):
    """Sums over the sites, for each effect of the design."""

    squared_scores: Array
    conditional_information: Array
    """With each site's class probabilities and Gaussian factors fixed."""
    marginal_information: Array
    """With both re-estimated as the effect changes."""

    def compute_sandwich_ratios(self) -> Array:
        """Return each effect's sandwich variance over its model-based variance."""
        min_information = HYPERPARAMETERS.min_information_fraction * self.conditional_information
        information = np.maximum(self.marginal_information, min_information)
        return divide_or_default(self.squared_scores * self.conditional_information, information**2)


class ResidualSums(NamedTuple):
    """Sums over the visited sites."""

    n_sites: int
    dispersion_score: float
    """The score of `CountModel.dispersion` at 1."""
    dispersion_information: float
    mean_count_sum: float
    """Of each site's mean count."""
    mean_expected_sum: float
    """Of each site's mean of exp(linear predictor)."""
    intercept_sum: float
    """Of each site's mean latent value."""
    squared_intercept_sum: float
    effect_sums: EffectScoreSums | None
    """None without covariates."""

    @classmethod
    def from_posterior(cls, posterior: SitePosterior) -> Self:
        sites = posterior.sites
        visit_counts = np.count_nonzero(sites.weights, axis=1)
        latent_means = posterior.to_table(posterior.average_over_classes(posterior.mean))
        means = np.exp(np.minimum(latent_means + posterior.linear_predictor, 30))
        expected = np.exp(posterior.linear_predictor) * (sites.weights > 0)
        class_mask = classes.CAN_BE_UNDERDISPERSED.astype(np.float32)

        def sum_underdispersed_classes(cells: Array) -> Array:
            return posterior.to_table(posterior.average_over_classes(cells * class_mask))

        def average_over_visits(table: Array) -> Array:
            return divide_or_default(table.sum(axis=1), visit_counts)

        information = posterior.information
        excess_squares = sum_underdispersed_classes(posterior.score**2 - information)
        squared_information = sum_underdispersed_classes(information**2)
        intercepts = average_over_visits(latent_means)
        has_covariates = posterior.model.design.has_covariates
        return cls(
            n_sites=int(np.count_nonzero(visit_counts)),
            dispersion_score=(excess_squares / (means + 1)).sum(),
            dispersion_information=divide_or_default(
                squared_information, means * (means + 1)
            ).sum(),
            mean_count_sum=average_over_visits(sites.counts).sum(),
            mean_expected_sum=average_over_visits(expected).sum(),
            intercept_sum=intercepts.sum(),
            squared_intercept_sum=float(intercepts @ intercepts),
            effect_sums=_sum_effect_scores(posterior) if has_covariates else None,
        )

    @property
    def dispersion(self) -> float:
        """One Fisher scoring step from 1. It is at most 1: the classes model overdispersion."""
        information = self.dispersion_information + HYPERPARAMETERS.dispersion_prior_information
        estimate = 1 + self.dispersion_score / information
        return float(np.clip(estimate, HYPERPARAMETERS.min_dispersion, 1))

    @property
    def intercept_moments(self) -> InterceptMoments:
        mean_count = self.mean_count_sum / self.n_sites
        mean_expected = self.mean_expected_sum / self.n_sites
        mean_intercept = self.intercept_sum / self.n_sites
        variance = self.squared_intercept_sum / self.n_sites - mean_intercept**2
        return InterceptMoments(
            mean_count / mean_expected, max(variance, HYPERPARAMETERS.min_intercept_variance)
        )


def _sum_effect_scores(posterior: SitePosterior) -> EffectScoreSums:
    design = posterior.model.design
    probabilities = posterior.class_probabilities
    profiles = design.build_site_profiles(posterior.sites)
    # Sites x profiles x classes, and then sites x profiles.
    class_scores = profiles.transpose(0, 2, 1) @ posterior.to_table(posterior.score)
    scores = (class_scores @ probabilities[:, :, None])[..., 0]
    cell_information = posterior.to_table(posterior.compute_linear_responses().scores)
    conditional = (cell_information @ profiles * profiles).sum(axis=1)

    # Other contrasts within a site are assumed to lose the same fraction as its trend.
    trend_information = _measure_marginal_information(posterior, design.trend_profile)
    retained_fraction = divide_or_default(
        trend_information.sum(), conditional[:, TREND_PROFILE].sum(), 1.0
    )
    marginal = conditional * retained_fraction
    marginal[:, TREND_PROFILE] = trend_information
    # By Louis's identity, an intercept loses only the variance of its score between the classes.
    mean_squared_scores = (class_scores[:, INTERCEPT_PROFILE] ** 2 * probabilities).sum(axis=1)
    marginal[:, INTERCEPT_PROFILE] = (
        conditional[:, INTERCEPT_PROFILE] - mean_squared_scores + scores[:, INTERCEPT_PROFILE] ** 2
    )
    by_effect = np.array([scores**2, conditional, marginal])[..., design.profile_indices]
    return EffectScoreSums(*(by_effect * posterior.sites.features**2).sum(axis=1))


def _measure_marginal_information(posterior: SitePosterior, profile: Array) -> Array:
    """Return minus the derivative of each site's score along `profile`, by a central difference.

    The class probabilities and the Gaussian factors are re-estimated on each side.
    """

    def compute_scores(shift: float) -> Array:
        shifted = posterior.with_added_offset(shift * profile)
        shifted.update(HYPERPARAMETERS.finite_difference_iterations)
        return shifted.to_table(shifted.average_over_classes(shifted.score)) @ profile

    step = HYPERPARAMETERS.finite_difference_step
    return (compute_scores(-step) - compute_scores(step)) / (2 * step)
