"""The posterior predictive distribution of every visit: its moments, and samples from it."""

from functools import cached_property

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe.count_model import latent_classes as classes
from rankframe.count_model.design import GlobalEffects, Sites
from rankframe.count_model.hyperparameters import HYPERPARAMETERS
from rankframe.count_model.kalman import to_float32
from rankframe.count_model.linearized_exp import (
    compute_linearized_exp,
    compute_linearized_exp_moments,
)
from rankframe.count_model.model import CountModel
from rankframe.count_model.posterior import SitePosterior, fit_posterior
from rankframe.loris.objective.families import MAX_LINK, draw_poisson

# The limit of sites x columns x columns for caching predictive distributions between draws. Each
# has four single-precision arrays of that shape.
MAX_CACHED_ENTRIES = 30_000_000


class PosteriorPredictive:
    """The predictive distribution of some sites, at the estimates of the global effects.

    The attributes after `means` exist only with `is_joint`.

    Attributes:
        means: Sites x columns of expected counts, also for the observed visits.
        variances: Sites x columns of the variances of new counts.
        process_variances: The part of them that is correlated between a site's visits.
        correlations: Sites x columns x columns: those correlations, between missing visits.
        cross_covariances: Sites x columns x columns: the covariances between the expected counts of
            the observed visits and those of the missing visits.
        sensitivity: Sites x columns x columns: the Jacobian of the log means in the linear
            predictor.
    """

    def __init__(self, sites: Sites, model: CountModel, *, is_joint: bool = True) -> None:
        self.sites = model.clip_features(sites)
        self.model = model
        posterior = fit_posterior(self.sites, model)
        missing_mask = sites.weights == 0

        def split_by_site(cells: Array) -> Array:
            """Return sites x columns x classes, without the intercept cells."""
            return cells.reshape(len(sites), -1, classes.N_CLASSES)[:, 1:]

        deviations = np.sqrt(posterior.variance)
        exp_moments = np.empty((2, *deviations.shape), np.float32)
        compute_linearized_exp_moments(deviations, exp_moments)
        first_moments, second_moments = map(split_by_site, exp_moments)
        occupancy = split_by_site(posterior.occupancy_probability)
        medians = np.exp(np.minimum(split_by_site(posterior.mean), 30))
        class_weights = to_float32(posterior.class_probabilities[:, :, None])
        class_means = first_moments * medians * occupancy
        relative_means = (class_means @ class_weights)[..., 0].astype(float)

        self._scales = np.exp(np.minimum(posterior.linear_predictor, MAX_LINK))
        unvisited = missing_mask.all(axis=1)
        self._scales[unvisited] *= model.intercept_moments.mean_ratio / relative_means[unvisited]
        self.means = relative_means * self._scales
        self._class_thresholds = posterior.class_probabilities.cumsum(axis=1)[:, :-1]
        # These three are missing cells x classes.
        self._medians = medians[missing_mask]
        self._deviations = split_by_site(deviations)[missing_mask]
        self._occupancy = occupancy[missing_mask]
        if is_joint:
            self._set_variances(posterior, second_moments * medians**2 * occupancy, occupancy)
            self._set_covariances(posterior, missing_mask)

    def _set_variances(
        self, posterior: SitePosterior, second_moments: Array, occupancy: Array
    ) -> None:
        """`second_moments` are those of the relative means, as sites x columns x classes."""
        class_weights = to_float32(posterior.class_probabilities[:, :, None])
        gamma_moments = to_float32(1 + 1 / classes.NEGATIVE_BINOMIAL_SIZE)[:, None]
        rate_moments = (second_moments @ (class_weights * gamma_moments))[..., 0] * self._scales**2
        rate_variances = np.maximum(rate_moments - self.means**2, 0)
        underdispersed_probability = posterior.class_probabilities @ classes.CAN_BE_UNDERDISPERSED
        dispersions = 1 - (1 - self.model.dispersion) * underdispersed_probability
        self.variances = rate_variances + self.means * dispersions[:, None]

        # Occupancy that persists for over a year is part of the process. Otherwise it is noise.
        is_persistent = to_float32(classes.OCCUPANCY_TIME_SCALE > 1)
        class_moments = second_moments * np.maximum(occupancy, is_persistent)
        process_moments = (class_moments @ class_weights)[..., 0] * self._scales**2
        self.process_variances = np.maximum(process_moments - self.means**2, 0)

    def _set_covariances(self, posterior: SitePosterior, missing_mask: Array) -> None:
        identity = np.eye(missing_mask.shape[1], dtype=np.float32)
        responses = posterior.to_table(posterior.compute_linear_responses().means)
        self.sensitivity = identity - responses * ~missing_mask[:, None, :]
        latent_deviations = np.sqrt(np.maximum(np.einsum("ijj->ij", responses), 0))
        inverse_deviations = divide_or_default(missing_mask, latent_deviations).astype(np.float32)
        responses *= inverse_deviations[:, None, :]
        observed_means = to_float32(self.means * ~missing_mask)
        process_deviations = to_float32(np.sqrt(self.process_variances))
        self.cross_covariances = (
            responses * observed_means[:, :, None] * process_deviations[:, None, :]
        )
        correlations = responses * inverse_deviations[:, :, None]
        correlations *= HYPERPARAMETERS.correlation_shrinkage
        self.correlations = np.where(identity, 1, correlations)

    def draw(
        self,
        rng: np.random.Generator,
        global_effects: GlobalEffects | None = None,
        draw_count: int = 1,
        cell_mask: Array | None = None,
    ) -> Array:
        """Draw each site's class, then its latent values and occupancy, and then its counts.

        Args:
            rng: The source of random numbers.
            global_effects: A draw from their posterior, which requires `is_joint`. Without it,
                a site's cells are independent given its class.
            draw_count: The number of draws.
            cell_mask: Sites x columns: the missing cells to draw. The default is all of them.

        Returns:
            Cells x draws of counts, with the cells in row-major order.
        """
        missing_mask = self.sites.weights == 0
        if cell_mask is None:
            cell_mask = missing_mask
        rows, columns = np.nonzero(cell_mask)
        class_uniforms = rng.random((len(self.sites), 1, draw_count))
        site_classes = (class_uniforms > self._class_thresholds[:, :, None]).sum(axis=1)
        cell_classes = site_classes[rows]
        if global_effects is None:
            normals = rng.standard_normal(cell_classes.shape)
            uniforms = rng.random(cell_classes.shape)
            scales = self._scales
        else:
            white_noise: Array = rng.standard_normal((*self.means.shape, draw_count), np.float32)
            normals = (self._correlation_roots @ white_noise)[rows, columns]
            uniforms = self._draw_occupancy_uniforms(rng, site_classes)[rows, columns]
            scales = self._compute_scales(global_effects)
        entries = np.flatnonzero(cell_mask[missing_mask])[:, None], cell_classes
        means = self._medians[entries] * compute_linearized_exp(self._deviations[entries] * normals)
        is_occupied = uniforms < self._occupancy[entries]
        means = means * scales[rows, columns, None] * is_occupied
        return self._draw_counts(means, cell_classes, rng)

    @cached_property
    def _correlation_roots(self) -> Array:
        return np.linalg.cholesky(self.correlations)

    def _compute_scales(self, global_effects: GlobalEffects) -> Array:
        """Return the scales at other global effects, by the log means' linear response."""
        estimates = self.model.global_effects
        errors = GlobalEffects(
            global_effects.common - estimates.common, global_effects.regional - estimates.regional
        )
        change = self.model.design.compute_linear_predictor(self.sites, errors).astype(np.float32)
        log_mean_change = (self.sensitivity @ change[:, :, None])[..., 0]
        return self._scales * compute_linearized_exp(log_mean_change)

    def _draw_occupancy_uniforms(self, rng: np.random.Generator, site_classes: Array) -> Array:
        """Draw sites x columns x draws of uniforms, each renewed at its class's occupancy rate."""
        intervals = np.diff(self.model.process.times)[:, None]
        shape = (*self.means.shape, site_classes.shape[1])
        time_scales = classes.OCCUPANCY_TIME_SCALE[site_classes][:, None]
        is_renewed = rng.standard_exponential(shape) * time_scales < intervals
        renewal_columns = is_renewed * np.arange(len(intervals))[:, None]
        last_renewals = np.maximum.accumulate(renewal_columns, axis=1)
        return np.take_along_axis(rng.random(shape), last_renewals, axis=1)

    def _draw_counts(self, means: Array, cell_classes: Array, rng: np.random.Generator) -> Array:
        """Draw from the gamma-Poisson mixture, or from the gamma-binomial if underdispersed."""
        dispersion = self.model.dispersion
        sizes = classes.NEGATIVE_BINOMIAL_SIZE[cell_classes]
        rates = means * rng.standard_gamma(sizes) / sizes
        is_binomial = classes.CAN_BE_UNDERDISPERSED[cell_classes] & (dispersion < 1)
        counts = np.empty_like(rates)
        counts[~is_binomial] = draw_poisson(rates[~is_binomial], rng)
        counts[is_binomial] = _draw_binomial(rates[is_binomial], dispersion, rng)
        return counts


def _draw_binomial(means: Array, dispersion: float, rng: np.random.Generator) -> Array:
    """Draw counts whose variance is as near to `dispersion * means` as integer trials allow."""
    trial_counts = np.ceil(np.minimum(means / (1 - dispersion), 1e17))
    probabilities = np.minimum(divide_or_default(means, trial_counts), 1)
    return rng.binomial(trial_counts.astype(int), probabilities).astype(float)


class ChunkedPredictive:
    """The predictive distribution of any number of sites. A small table's chunks are cached."""

    def __init__(self, sites: Sites, model: CountModel) -> None:
        self._sites = sites
        self._model = model
        self._should_cache = model.n_cells * model.design.n_columns <= MAX_CACHED_ENTRIES
        self._cache: dict[int, PosteriorPredictive] = {}

    def draw_completed_table(
        self, global_effects: GlobalEffects, rng: np.random.Generator
    ) -> Array:
        """Return sites x columns of the counts, with a draw for each missing observation."""
        table = self._sites.counts.copy()
        for chunk_index, rows in enumerate(self._sites.split_into_slices()):
            predictive = self._cache.get(chunk_index)
            if predictive is None:
                predictive = PosteriorPredictive(self._sites[rows], self._model)
            if self._should_cache:
                self._cache[chunk_index] = predictive
            table[rows][self._sites.weights[rows] == 0] = predictive.draw(rng, global_effects)[:, 0]
        return table
