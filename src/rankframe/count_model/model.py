"""The parameters of the count model, which define the prior of a site."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe.count_model import latent_classes as classes
from rankframe.count_model.design import GlobalEffects, SiteDesign, Sites
from rankframe.count_model.global_effects import GlobalEffectsPosterior
from rankframe.count_model.hyperparameters import HYPERPARAMETERS
from rankframe.count_model.kalman import LatentProcess, to_float32
from rankframe.count_model.variational_step import ObservationModel


class InterceptMoments(NamedTuple):
    """The distribution of the visited sites' intercepts, which applies to an unvisited site."""

    mean_ratio: float
    """Their mean counts over the means that the offset and the global effects give."""
    log_variance: float
    """The variance of the intercepts, on the log scale."""


INITIAL_INTERCEPT_MOMENTS = InterceptMoments(mean_ratio=1.0, log_variance=1.0)


class _State(NamedTuple):
    loadings: Array
    """By column."""
    variance: Array | float
    """By latent class, or one for all."""


@dataclass(frozen=True)
class CountModel:
    """It contains no per-site data, so it can be serialised and sent to Dask workers."""

    design: SiteDesign
    effects_posterior: GlobalEffectsPosterior
    feature_bounds: tuple[Array, Array]
    """The minimum and the maximum of the site features and then the visit features, over the
    observed cells."""
    interaction_loadings: Array
    """Columns x rank. The sites' factor scores are standard normal."""
    n_cells: int
    """The size of the training table."""
    class_logits: Array
    """The log prior probability of each latent class, up to a constant."""
    class_intercepts: Array
    """The location of each class's intercept prior, relative to the global effects."""
    prior_concentration: float = 1.0
    """The power of the intercept's log-F prior."""
    dispersion: float = 1.0
    """A count's conditional variance over its mean: 1, or less for territorial species."""
    intercept_moments: InterceptMoments = INITIAL_INTERCEPT_MOMENTS
    has_converged: bool = False
    """Whether the last iteration changed the column effects by less than the tolerance."""

    @property
    def global_effects(self) -> GlobalEffects:
        return self.effects_posterior.mean

    def clip_features(self, sites: Sites) -> Sites:
        """Clip the covariates to their training range, beyond which their effects are unknown."""
        lower, upper = self.feature_bounds
        split = sites.features.shape[1]
        return replace(
            sites,
            features=np.clip(sites.features, lower[:split], upper[:split]),
            visit_features=np.clip(sites.visit_features, lower[split:], upper[split:]),
        )

    @cached_property
    def process(self) -> LatentProcess:
        """The prior of a site's latent value. An extra first column has the intercept alone."""
        timeline = self.design.timeline
        times = timeline.years - timeline.years[0]
        ones = np.ones(self.design.n_columns)
        process_variances = classes.PROCESS_STD**2
        trend_variances = HYPERPARAMETERS.trend_variance_fraction * process_variances
        constant_states = [
            _State(ones, HYPERPARAMETERS.diffuse_variance),
            _State(self.design.trend_profile, trend_variances),
            *(_State(loadings, 1.0) for loadings in self.interaction_loadings.T),
        ]
        decaying_states = [_State(ones, process_variances)]
        time_scales = [classes.PROCESS_TIME_SCALE]
        if timeline.months is not None:
            times = times + timeline.months / 12
            variability = np.minimum(classes.PROCESS_STD + 1 / classes.NEGATIVE_BINOMIAL_SIZE, 1)
            constant_states += [
                _State(loadings, HYPERPARAMETERS.season_variance * variability)
                for loadings in _build_seasonal_basis(timeline.months).T
            ]
            decaying_states.append(_State(ones, HYPERPARAMETERS.short_term_variance * variability))
            time_scales.append(np.full(classes.N_CLASSES, HYPERPARAMETERS.short_term_time_scale))

        states = constant_states + decaying_states
        intercept_loadings = np.arange(len(states)) == 0
        column_loadings = np.column_stack([state.loadings for state in states])
        return LatentProcess(
            times=to_float32(np.r_[times[0], times]),
            loadings=to_float32(np.vstack([intercept_loadings, column_loadings])),
            variances=to_float32([np.broadcast_arrays(*(state.variance for state in states))]),
            decay_rates=to_float32(1 / np.array([time_scales])),
        )

    @cached_property
    def observation_model(self) -> ObservationModel:
        """The likelihood of the visits, and the intercept's log-F prior in the same form."""
        left_slope, right_slope = HYPERPARAMETERS.intercept_tail_slopes
        sizes = classes.NEGATIVE_BINOMIAL_SIZE
        prior_offsets = np.log(right_slope / left_slope) + self.class_intercepts
        return ObservationModel(
            sizes=to_float32([np.full(classes.N_CLASSES, right_slope), sizes]),
            logit_offsets=to_float32([prior_offsets, np.log(sizes)]),
            occupancy=to_float32([classes.OCCUPANCY]),
            occupancy_decay_rates=to_float32([1 / classes.OCCUPANCY_TIME_SCALE]),
        )


def _build_seasonal_basis(months: Array) -> Array:
    """Return up to four centred columns that span two annual harmonics, the second at half size."""
    angles = 2 * np.pi * months / 12
    harmonics = np.column_stack(
        [wave(frequency * angles) / frequency for frequency in (1, 2) for wave in (np.cos, np.sin)]
    )
    centred = harmonics - harmonics.mean(axis=0)
    left_vectors, singular_values, _ = np.linalg.svd(centred, full_matrices=False)
    return (left_vectors * singular_values)[:, singular_values > 1e-6]
