"""The base class of the response distributions, and their registry."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe.loris.objective.family_kernels import compute_exp, compute_log
from rankframe.loris.objective.marginal_statistics import MarginalStatistics

# Means and probabilities are kept this far from their bounds, so that their link is finite.
MIN_MEAN = 1e-13
# The default of `Family.compute_loss_resolution`, relative to the size of the loss's terms.
RELATIVE_LOSS_RESOLUTION = 1e-9

FAMILIES: dict[str, type[Family]] = {}
"""The registered families by name. Importing `families` adds the built-in ones."""


class Family(ABC):
    """The response distribution of a column: its loss, link function, domain and sampler.

    The loss of a cell is half its deviance, as a function of the value `y` and the linear predictor
    `x`, and must be convex in `x`. The duality gap needs no convex conjugate.

    To add a family, define a subclass that is a frozen dataclass and has a `name`. That registers
    it, and `Loris(family=...)` then accepts the name, for all columns or for some. It must be
    frozen because instances are hashed and compared, to evaluate columns of equal family together.

    | Implement | When |
    |---|---|
    | `terms`, `draw` | Always |
    | `constant` | Unless the loss from `terms` already has the minimum 0 for every `y` |
    | `domain` | Some finite numbers are invalid |
    | `mean`, `link`, `link_units` | The link is not the logarithm |
    | `scaling` | The values have a unit of measurement |
    | `from_parameters` | The family uses the `size` or `trials` argument of `Loris` |

    The arrays `y`, `x` and `weights` have one entry per cell and the same shape, with one or two
    dimensions. They are on the model's scale, that is, after `scaling`. A missing cell has `y` = 0
    and weight 0, so `terms` and `constant` must be finite at `y` = 0 even if that is outside the
    domain. Methods are called from several threads, and on Dask workers, so they must keep no
    state.

    Examples:
        The exponential distribution, with a log link:

        ```python
        from dataclasses import dataclass

        import numpy as np
        import rankframe as rf


        @dataclass(frozen=True)
        class Exponential(rf.Family):
            name = "exponential"
            domain = rf.Family.Domain(minimum=1e-300, noun="a positive waiting time")

            def terms(self, y, x, weights):
                curvature = weights * y * np.exp(-x)
                return self.Terms(curvature + weights * x, weights - curvature, curvature)

            def constant(self, y):
                return -1 - np.log(np.where(y > 0, y, 1))

            def draw(self, x, dispersion, rng):
                return rng.exponential(np.exp(x))


        model = rf.Loris(family="exponential")
        ```

    Attributes:
        name: The name in `Loris(family=...)`. It replaces any earlier family of that name. A
            subclass that defines none is not registered, and can serve as a base class.
        curvature_bound: An upper bound on the second derivative of the loss at weight 1. If it is
            infinite, the MCGD solver uses a backtracking line search.
        is_quadratic: Whether the loss is exactly `(x - y)**2 / 2`. The solvers may then use a
            least-squares kernel instead of `terms`.
        is_count: Whether the values are unbounded counts, with a log link. Unless `has_size`, they
            are treated as Poisson counts that may be overdispersed.
        is_bounded: Whether the values have a fixed range, as proportions and categories do.
        has_dispersion: Whether the values have a unit of measurement, and so a dispersion
            parameter, which is estimated and passed to `draw`.
        has_size: Whether the family has a negative binomial size, which is estimated and passed to
            `from_parameters`.
        has_categories: Whether the values are labels, which the model codes as 0, 1, ...
        is_multinomial: Whether there may be more than two categories. A column with only two is
            always Bernoulli.
        is_one_hot: Whether each category has a separate column of the model. The first axis of `y`
            and `x` then runs over the categories of one variable.
    """

    class Terms(NamedTuple):
        """The result of `Family.terms`. Each array is multiplied by the cell weights.

        Attributes:
            loss: Half the deviance, minus `Family.constant`.
            gradient: The first derivative of `loss` with respect to `x`.
            curvature: The second derivative, which is non-negative.
        """

        loss: Array
        gradient: Array
        curvature: Array

    class Domain(NamedTuple):
        """The valid values of a family, in their original units.

        Attributes:
            minimum: The smallest valid value. The defaults are limited so that squares are finite.
            maximum: The largest valid value.
            is_integer: Whether only integers are valid.
            noun: The description in an error message, such as "a count" in "-1 is not a count".
        """

        minimum: float = -1e150
        maximum: float = 1e150
        is_integer: bool = False
        noun: str = "a finite number"

    class Scaling(NamedTuple):
        """The transformation of a column to the model's scale: `y = (value - centre) / scale`.

        Attributes:
            centre: The number subtracted from each value.
            scale: The divisor.
            weight: The factor by which the column's loss is multiplied.
        """

        centre: float = 0.0
        scale: float = 1.0
        weight: float = 1.0

    name: ClassVar[str]
    curvature_bound: ClassVar[float] = np.inf
    is_quadratic: ClassVar[bool] = False
    is_count: ClassVar[bool] = False
    is_bounded: ClassVar[bool] = False
    has_dispersion: ClassVar[bool] = False
    has_size: ClassVar[bool] = False
    has_categories: ClassVar[bool] = False
    is_multinomial: ClassVar[bool] = False
    is_one_hot: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" in vars(cls):
            FAMILIES[cls.name] = cls

    @classmethod
    def from_parameters(cls, size: float | None, trials: int | None) -> Family:
        """Create the family of a numeric column. The default ignores both arguments.

        Args:
            size: The `size` argument of `Loris`, or its current estimate.
            trials: The column's entry of the `trials` argument of `Loris`.

        Returns:
            An instance of this class.
        """
        return cls()

    @classmethod
    def from_category_counts(cls, counts: Array) -> Family:
        """Create the family of a column with three or more categories.

        Args:
            counts: The frequency of each category, in the order of their codes.

        Returns:
            An instance of this class.
        """
        return cls()

    @property
    def is_nonnegative_continuous(self) -> bool:
        """Whether the values are continuous measurements that vary multiplicatively."""
        return not (self.is_quadratic or self.is_count or self.is_bounded)

    @property
    def domain(self) -> Domain:
        """The valid values; any other raises `InputError`. A class attribute may override it."""
        return self.Domain()

    @abstractmethod
    def terms(self, y: Array, x: Array, weights: Array) -> Terms:
        """Compute the weighted loss of each cell, and its first two derivatives in `x`.

        Args:
            y: The values, which must not be modified.
            x: The linear predictor, which may be overwritten. It can be extreme in a trial step; a
                step whose loss overflows is rejected.
            weights: The non-negative cell weights, which must not be modified.

        Returns:
            Three arrays in the shape of `x`.
        """

    def constant(self, y: Array) -> Array:
        """Compute the part of half the deviance that does not depend on `x`. The default is 0.

        Args:
            y: The values.

        Returns:
            The unweighted term to add to each cell's loss so that its infimum over `x` is 0.
        """
        return np.zeros_like(y)

    @abstractmethod
    def draw(self, x: Array, dispersion: Array, rng: np.random.Generator) -> Array:
        """Sample each cell from the distribution, for multiple imputation and the bootstrap.

        Args:
            x: The linear predictor.
            dispersion: The dispersion of each cell, which broadcasts against `x`. Ignore it unless
                `has_dispersion`.
            rng: The only source of randomness to use.

        Returns:
            Floats on the model's scale, in the shape of `x`.
        """

    def mean(self, x: Array) -> Array:
        """Apply the inverse link function. The default is the exponential.

        Args:
            x: The linear predictor.

        Returns:
            The expected value of each cell, on the model's scale.
        """
        return compute_exp(x)

    def link(self, mean: Array) -> Array:
        """Apply the link function, which gives starting values. The default is the logarithm.

        Args:
            mean: Expected values on the model's scale, possibly at the boundary of the domain.

        Returns:
            The linear predictor, which must be finite.
        """
        return compute_log(np.maximum(mean, MIN_MEAN))

    def predict_values(self, x: Array) -> Array:
        """Compute the point prediction that imputes a cell. The default is `mean`.

        Args:
            x: The linear predictor.

        Returns:
            The imputed value of each cell, on the model's scale.
        """
        return self.mean(x)

    def compute_probabilities(self, x: Array) -> Array:
        """Compute the probability of each category. Required only if `has_categories`.

        Args:
            x: The linear predictor.

        Returns:
            Shape `(n_categories, *x.shape)`, or the shape of `x` if `is_one_hot`.
        """
        raise NotImplementedError

    def scaling(
        self, statistics: MarginalStatistics, *, standardize: bool, centre: bool
    ) -> Scaling:
        """Choose the transformation of a column to the model's scale. The default is the identity.

        Args:
            statistics: A record of the column's observed values, or of all columns' if they have a
                common scale. Its fields are `n_observed`, `mean`, `variance`, `skewness`,
                `is_integer`, the extremes `low` and `high`, and their frequencies `n_low` and
                `n_high`.
            standardize: Whether the fit should be independent of the column's unit.
            centre: Whether the mean may be subtracted.

        Returns:
            The centre, scale and weight of the column.
        """
        return self.Scaling()

    def link_units(self, centre: float, scale: float) -> tuple[float, float]:
        """Convert the linear predictor back to the original units. The default suits a log link.

        Args:
            centre: The `centre` that `scaling` returned.
            scale: The `scale` that `scaling` returned.

        Returns:
            `(shift, factor)`, such that the linear predictor of the original values is
                `shift + factor * x`.
        """
        return math.log(scale), 1.0

    def compute_support(self, statistics: MarginalStatistics, cap: float) -> tuple[float, float]:
        """Choose the bounds of imputed and sampled values. The default is those of `domain`.

        Args:
            statistics: As in `scaling`. Its property `inferred_bounds` gives the bounds that the
                observed values suggest.
            cap: A suggested upper limit on extrapolation by a log link, which may be infinite.

        Returns:
            The lower and the upper bound, in the original units.
        """
        return self.domain.minimum, self.domain.maximum

    def compute_loss_resolution(self, y: Array) -> Array:
        """Estimate the loss at which rounding error reaches about 1e-4 of the loss.

        When a fit is nearly exact, the duality gap is measured relative to the sum of these values
        instead of the objective.

        Args:
            y: The values.

        Returns:
            That loss for each cell, unweighted.
        """
        return RELATIVE_LOSS_RESOLUTION * (1 + y)


Terms = Family.Terms
Domain = Family.Domain
Scaling = Family.Scaling
