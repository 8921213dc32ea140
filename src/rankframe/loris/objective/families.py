"""The built-in families. Each loss is half the deviance, as a function of the linear predictor x.

Import `Family` and `FAMILIES` from this module, so that these families are registered.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit, softmax, xlogy

from rankframe._linalg.arrays import Array
from rankframe.loris.objective.base_family import (
    FAMILIES,
    MIN_MEAN,
    RELATIVE_LOSS_RESOLUTION,
    Domain,
    Family,
    Scaling,
    Terms,
)
from rankframe.loris.objective.family_kernels import (
    MAX_LINK,
    compute_exp,
    compute_gaussian_terms,
    compute_log,
    compute_logistic_terms,
    compute_poisson_terms,
    run_terms_kernel,
)
from rankframe.loris.objective.marginal_statistics import MarginalStatistics

__all__ = [
    "FAMILIES",
    "MAX_LINK",
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Domain",
    "Family",
    "Gamma",
    "Gaussian",
    "MarginalStatistics",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "Scaling",
    "Terms",
    "Tweedie",
    "draw_poisson",
]

# Counts must fit in an int64, and NumPy rejects Poisson means near that limit.
MAX_COUNT = 1e18
MAX_POISSON_MEAN = 1e17


def draw_poisson(means: Array, rng: np.random.Generator) -> Array:
    return rng.poisson(np.minimum(means, MAX_POISSON_MEAN)).astype(float)


def _evaluate_logistic_loss(successes: Array | float, trials: Array, x: Array) -> Terms:
    """Evaluate trials * log(1 + exp(x)) - successes * x, overwriting `x`."""
    arrays = run_terms_kernel(compute_logistic_terms, x, successes, trials, derivative_count=2)
    return Terms(*arrays)


@dataclass(frozen=True)
class Gaussian(Family):
    """Real values with constant variance and the identity link."""

    name = "gaussian"
    curvature_bound = 1.0
    is_quadratic = True
    has_dispersion = True

    def terms(self, y: Array, x: Array, weights: Array) -> Terms:
        loss, gradient = run_terms_kernel(compute_gaussian_terms, x, y, weights, derivative_count=1)
        return Terms(loss, gradient, weights)

    def draw(self, x: Array, dispersion: Array, rng: np.random.Generator) -> Array:
        return x + np.sqrt(dispersion) * rng.standard_normal(x.shape)

    def mean(self, x: Array) -> Array:
        return x

    def link(self, mean: Array) -> Array:
        return mean

    def scaling(
        self, statistics: MarginalStatistics, *, standardize: bool, centre: bool
    ) -> Scaling:
        if not standardize:
            return Scaling()
        scale = math.sqrt(statistics.variance)
        if scale == 0:
            scale = abs(statistics.mean) if statistics.mean else 1.0
        return Scaling(centre=statistics.mean if centre else 0.0, scale=scale)

    def link_units(self, centre: float, scale: float) -> tuple[float, float]:
        return centre, scale

    def compute_support(self, statistics: MarginalStatistics, cap: float) -> tuple[float, float]:
        return statistics.inferred_bounds

    def compute_loss_resolution(self, y: Array) -> Array:
        # The rounding error is that of the residual, which the loss then squares.
        return 1e-18 * y * y


@dataclass(frozen=True)
class Binomial(Family):
    """Successes with the logit link. y is their proportion, and `trials` multiplies the weight."""

    trials: int = 1
    name = "binomial"
    curvature_bound = 0.25
    is_bounded = True

    @classmethod
    def from_parameters(cls, size: float | None, trials: int | None) -> Family:
        return cls(trials or 1)

    @property
    def domain(self) -> Domain:
        if self.trials == 1:
            return Domain(0, 1, noun="between 0 and 1, as it must be without a number of trials")
        noun = f"a number of successes in {self.trials} trials"
        return Domain(0, self.trials, is_integer=True, noun=noun)

    def terms(self, y: Array, x: Array, weights: Array) -> Terms:
        return _evaluate_logistic_loss(weights * y, weights, x)

    def constant(self, y: Array) -> Array:
        log_success = compute_log(np.maximum(y, MIN_MEAN))
        log_failure = compute_log(np.maximum(1 - y, MIN_MEAN))
        return y * log_success + (1 - y) * log_failure

    def draw(self, x: Array, dispersion: Array, rng: np.random.Generator) -> Array:
        return rng.binomial(self.trials, expit(x)) / self.trials

    def mean(self, x: Array) -> Array:
        return 1 / (1 + compute_exp(-x))

    def link(self, mean: Array) -> Array:
        return logit(np.clip(mean, MIN_MEAN, 1 - MIN_MEAN))

    def scaling(
        self, statistics: MarginalStatistics, *, standardize: bool, centre: bool
    ) -> Scaling:
        return Scaling(scale=self.trials, weight=self.trials)

    def link_units(self, centre: float, scale: float) -> tuple[float, float]:
        return 0.0, 1.0


@dataclass(frozen=True)
class Bernoulli(Binomial):
    """Two categories, coded as 0 and 1."""

    name = "bernoulli"
    has_categories = True

    def compute_probabilities(self, x: Array) -> Array:
        success_probabilities = expit(x)
        return np.array([1 - success_probabilities, success_probabilities])


class CountFamily(Family):
    """Non-negative integers with the log link."""

    is_count = True

    @property
    def domain(self) -> Domain:
        return Domain(0, MAX_COUNT, is_integer=True, noun="a count")

    def compute_support(self, statistics: MarginalStatistics, cap: float) -> tuple[float, float]:
        if np.isinf(cap):
            return 0, cap
        _, upper_bound = statistics.inferred_bounds
        return 0, min(upper_bound, cap)


@dataclass(frozen=True)
class Poisson(CountFamily):
    """Counts whose variance equals their mean."""

    name = "poisson"

    def terms(self, y: Array, x: Array, weights: Array) -> Terms:
        return Terms(*run_terms_kernel(compute_poisson_terms, x, y, weights, derivative_count=2))

    def constant(self, y: Array) -> Array:
        return y * (self.link(y) - 1)

    def draw(self, x: Array, dispersion: Array, rng: np.random.Generator) -> Array:
        return draw_poisson(self.mean(x), rng)


@dataclass(frozen=True)
class NegativeBinomial(CountFamily):
    """Overdispersed counts with variance mean + mean^2 / size."""

    size: float = 1.0
    name = "negative_binomial"
    has_size = True

    @classmethod
    def from_parameters(cls, size: float | None, trials: int | None) -> Family:
        return cls(size or 1.0)

    def terms(self, y: Array, x: Array, weights: Array) -> Terms:
        # The loss is that of y successes in y + size trials, at the log odds log(mean / size).
        x -= np.log(self.size)
        return _evaluate_logistic_loss(weights * y, weights * (y + self.size), x)

    def constant(self, y: Array) -> Array:
        return xlogy(y, y / (y + self.size)) - self.size * np.log1p(y / self.size)

    def draw(self, x: Array, dispersion: Array, rng: np.random.Generator) -> Array:
        return draw_poisson(self.mean(x) * rng.gamma(self.size, 1 / self.size, x.shape), rng)

    def compute_loss_resolution(self, y: Array) -> Array:
        return RELATIVE_LOSS_RESOLUTION * (1 + y + self.size)


class NonnegativeContinuousFamily(Family):
    """Non-negative measurements with the log link."""

    has_dispersion = True

    @property
    def domain(self) -> Domain:
        return Domain(minimum=0, noun="a finite number of 0 or more")

    def scaling(
        self, statistics: MarginalStatistics, *, standardize: bool, centre: bool
    ) -> Scaling:
        if not (standardize and statistics.mean > 0 and statistics.variance > 0):
            return Scaling()
        # With this weight, the deviance is about 1 per cell, as in the other columns.
        return Scaling(scale=statistics.mean, weight=statistics.mean**2 / statistics.variance)

    def compute_support(self, statistics: MarginalStatistics, cap: float) -> tuple[float, float]:
        lower_bound, upper_bound = statistics.inferred_bounds
        return lower_bound, min(upper_bound, cap)


@dataclass(frozen=True)
class Gamma(NonnegativeContinuousFamily):
    """Positive values with variance dispersion * mean^2."""

    name = "gamma"

    @property
    def domain(self) -> Domain:
        return Domain(minimum=1e-300, noun="a positive, finite number, as the gamma family needs")

    def terms(self, y: Array, x: Array, weights: Array) -> Terms:
        curvature = compute_exp(-x) * y * weights
        return Terms(curvature + weights * x, weights - curvature, curvature)

    def constant(self, y: Array) -> Array:
        return -1 - np.log(np.where(y > 0, y, 1))

    def draw(self, x: Array, dispersion: Array, rng: np.random.Generator) -> Array:
        return self.mean(x) * dispersion * rng.gamma(np.broadcast_to(1 / dispersion, x.shape))


@dataclass(frozen=True)
class Tweedie(NonnegativeContinuousFamily):
    """Skewed values with a point mass at 0, and variance dispersion * mean^1.5."""

    name = "tweedie"

    def terms(self, y: Array, x: Array, weights: Array) -> Terms:
        sqrt_mean = compute_exp(np.maximum(x, -MAX_LINK) / 2)
        mean_term = weights * sqrt_mean
        value_term = weights * y / sqrt_mean
        total = mean_term + value_term
        return Terms(loss=2 * total, gradient=mean_term - value_term, curvature=total / 2)

    def constant(self, y: Array) -> Array:
        return -4 * np.sqrt(y)

    def draw(self, x: Array, dispersion: Array, rng: np.random.Generator) -> Array:
        # At the power 1.5, the distribution is a compound Poisson sum of exponential variables.
        sqrt_mean = np.sqrt(self.mean(x))
        summand_counts = draw_poisson(2 * sqrt_mean / dispersion, rng)
        return rng.gamma(summand_counts) * dispersion * sqrt_mean / 2


class Multinomial(Family):
    """Three or more categories."""

    curvature_bound = 0.5
    is_bounded = True
    has_categories = True
    is_multinomial = True

    def _draw_category_codes(self, x: Array, rng: np.random.Generator) -> Array:
        """Sample by inverting the cumulative distribution function."""
        cumulative = np.cumsum(self.compute_probabilities(x), axis=0)[:-1]
        uniforms = rng.random(cumulative.shape[1:])
        return (cumulative < uniforms).sum(axis=0).astype(float)


@dataclass(frozen=True)
class Categorical(Multinomial):
    """Multinomial logit: a softmax over the first axis, along which y is one-hot encoded."""

    name = "categorical"
    is_one_hot = True

    def terms(self, y: Array, x: Array, weights: Array) -> Terms:
        x -= x.max(axis=0)
        probabilities = compute_exp(x)
        normaliser = probabilities.sum(axis=0)
        probabilities /= normaliser
        # A diagonal approximation of the Hessian diag(p) - pp'. Both diag(p) and diag(2p(1 - p))
        # majorise it. Their elementwise minimum, used here, is at least its diagonal p(1 - p), but
        # need not majorise it.
        curvature = weights * probabilities * np.minimum(1, 2 - 2 * probabilities)
        loss = weights * y * (compute_log(normaliser) - x)
        return Terms(loss, weights * (probabilities - y), curvature)

    def draw(self, x: Array, dispersion: Array, rng: np.random.Generator) -> Array:
        codes = self._draw_category_codes(x, rng)
        return np.equal.outer(np.arange(len(x)), codes).astype(float)

    def mean(self, x: Array) -> Array:
        return softmax(x, axis=0)

    def compute_probabilities(self, x: Array) -> Array:
        return self.mean(x)


@dataclass(frozen=True)
class Ordinal(Multinomial):
    """Cumulative logit (proportional odds): P(y <= k) = expit(thresholds[k] - x), k = 0, 1, ..."""

    thresholds: tuple[float, ...]
    name = "ordinal"

    @classmethod
    def from_category_counts(cls, counts: Array) -> Family:
        cumulative_proportions = np.cumsum(counts)[:-1] / counts.sum()
        return cls(tuple(logit(cumulative_proportions)))

    def get_adjacent_thresholds(self, y: Array) -> tuple[Array, Array]:
        """Return the thresholds below and above each cell's category."""
        edges = np.array([-MAX_LINK, *self.thresholds, MAX_LINK])
        codes = y.astype(np.intp)
        return edges[codes], edges[codes + 1]

    def terms(self, y: Array, x: Array, weights: Array) -> Terms:
        # P(y) = expit(upper - x) expit(x - lower) (1 - exp(lower - upper)), so up to a constant,
        # the loss is the sum of two logistic losses.
        lower, upper = self.get_adjacent_thresholds(y)
        upper_terms = _evaluate_logistic_loss(0.0, weights, x - upper)
        lower_terms = _evaluate_logistic_loss(0.0, weights, lower - x)
        return Terms(
            loss=upper_terms.loss + lower_terms.loss,
            gradient=upper_terms.gradient - lower_terms.gradient,
            curvature=upper_terms.curvature + lower_terms.curvature,
        )

    def constant(self, y: Array) -> Array:
        lower, upper = self.get_adjacent_thresholds(y)
        is_extreme_category = (y == 0) | (y == len(self.thresholds))
        return np.where(is_extreme_category, 0, -2 * np.log1p(np.exp((lower - upper) / 2)))

    def draw(self, x: Array, dispersion: Array, rng: np.random.Generator) -> Array:
        return self._draw_category_codes(x, rng)

    def mean(self, x: Array) -> Array:
        return expit(-np.subtract.outer(self.thresholds, x)).sum(axis=0)

    def link(self, mean: Array) -> Array:
        # The thresholds come from the categories' proportions, which x = 0 reproduces.
        return np.zeros_like(mean)

    def predict_values(self, x: Array) -> Array:
        return self.compute_probabilities(x).argmax(axis=0)

    def compute_probabilities(self, x: Array) -> Array:
        cumulative = expit(np.subtract.outer(self.thresholds, x))
        return np.diff(cumulative, axis=0, prepend=0, append=1)
