"""The hyperparameters of the factor model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FactorHyperparameters:
    # Priors.
    dispersion_prior_count: float = 10.0
    """A column's dispersion is shrunk towards the pooled one with the weight of this many cells.
    Chosen empirically."""
    min_relative_dispersion: float = 1e-10
    """The lower limit of a column's dispersion over its initial value. It keeps the weights of an
    exactly fitted column finite."""
    overdispersion_prior_count: float = 200.0
    """The prior weight for a Poisson column's overdispersion, in cells. Its estimate is far noisier
    than that of a variance, so the weight is larger. Chosen empirically."""
    initial_overdispersion: float = 0.01
    """The initial k in the variance mean + k mean^2. Chosen empirically."""
    overdispersion_bounds: tuple[float, float] = (1e-9, 100.0)
    """The range of k. The lower bound is positive because its updates are limited by a ratio."""
    unpenalized_effect_precision: float = 0.1
    """An unpenalised column effect has this prior precision around its previous value, which keeps
    it finite. Chosen empirically."""
    min_cell_df: float = 0.01
    """The lower limit of an observed cell's residual degrees of freedom, 1 - leverage. Chosen
    empirically."""
    pruning_threshold: float = 0.01
    """A component is removed when the squares of its loadings' means are below this fraction of
    their second moments. Chosen empirically."""

    # Training.
    max_sweeps: int = 12
    """The limit of the passes over the table. Chosen empirically."""
    early_stopping_sweeps: int = 6
    """That limit where the fit is only the start of another model. Chosen empirically."""
    scoring_sweeps: int = 2
    """The sweeps before the model is scored in cross-validation. Chosen empirically."""
    sweep_tolerance: float = 0.003
    """Training has converged when the columns' residual sums of squares change by less than this
    fraction on average. Chosen empirically."""
    precision_iterations: int = 5
    """The updates of the components' prior precisions in each sweep. Chosen empirically."""
    max_precision_ratio: float = 4.0
    """The largest factor by which one such update raises a precision. Chosen empirically."""
    max_overdispersion_ratio: float = 10.0
    """The largest factor by which one sweep changes an overdispersion. Chosen empirically."""
    max_conjugate_gradient_steps: int = 50
    """The limit for columns that a time kernel couples. Chosen empirically."""

    # The posterior of a row.
    max_newton_steps: int = 20
    """The limit for rows without a warm start. Chosen empirically."""
    newton_tolerance: float = 0.03
    """Those steps end when no parameter changes by this much. The scores have unit prior variance.
    Chosen empirically."""
    quadrature_iterations: int = 2
    """The Newton steps with derivatives averaged over the posterior. Chosen empirically."""

    # Sampling.
    nearest_donor_count: int = 30
    """A residual is drawn from this many observed cells of similar mean. Chosen empirically."""


HYPERPARAMETERS = FactorHyperparameters()
