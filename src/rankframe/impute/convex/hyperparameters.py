"""The hyperparameters of the convex model's bootstrap."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BootstrapHyperparameters:
    prior_df: float = 10.0
    """A column's dispersion is shrunk towards that of its family's other columns with this many
    degrees of freedom, as in the factor model."""
    min_df_fraction: float = 0.1
    """The residual degrees of freedom are at least this fraction of the observed cells, so that
    a saturated fit has a finite dispersion. As for the negative binomial size."""
    max_overdispersion: float = 10.0
    """The largest k in a count's variance of k * mean^2. Real surveys of flocking birds reach 3."""
    tol: float = 1e-3
    """The relative duality gap of a replicate. Reweighting changes the objective by far more."""
    max_iter: int = 100
    """The iteration limit of a replicate, which starts from the optimum."""
    replicate_count: int = 100
    """The replicates behind a standard error, which then has a relative error of 7%."""


HYPERPARAMETERS = BootstrapHyperparameters()
