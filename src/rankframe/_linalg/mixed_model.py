"""Confidence intervals for effects in a mixed model with crossed row and column random effects."""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import stdtrit

from rankframe._linalg.arrays import Array, divide_or_default

# An effect is not identified unless the data supply more than this fraction of its posterior
# precision. Chosen empirically.
MIN_DATA_PRECISION_FRACTION = 0.02


class UnpenalizedEffects(NamedTuple):
    """Each effect estimated without its prior, while all other parameters keep theirs.

    All fields are NaN for an effect that is not identified.
    """

    effects: Array
    weights: Array
    """Each estimate as a linear combination of the scores, shape `(n_effects, n_parameters)`."""
    row_variances: Array
    """The model-based variance due to the rows' random effects and noise."""
    column_variances: Array
    """The variance due to the random effects that the rows share."""

    @classmethod
    def from_normal_equations(
        cls,
        prior_covariance: Array,
        information: Array,
        right_hand_side: Array,
        effect_indices: Array,
    ) -> Self:
        """Estimate the parameters at `effect_indices` by generalised least squares.

        Args:
            prior_covariance: The prior covariance of all parameters, which may be singular.
            information: Their Fisher information, after the row parameters are eliminated.
            right_hand_side: The right-hand side of those reduced normal equations.
            effect_indices: The indices of the parameters to estimate.
        """
        system = np.eye(len(prior_covariance)) + prior_covariance @ information
        posterior_rows = np.linalg.solve(system, prior_covariance)[effect_indices]
        # The prior shrinks each estimate by this factor, so dividing by it removes the shrinkage.
        data_fractions = np.einsum("kp,pk->k", posterior_rows, information[:, effect_indices])
        is_identified = data_fractions > MIN_DATA_PRECISION_FRACTION
        weights = posterior_rows / np.where(is_identified, data_fractions, np.nan)[:, None]
        total_variances = weights[np.arange(len(effect_indices)), effect_indices]
        score_variances = ((weights @ information) * weights).sum(axis=1)
        row_variances = np.clip(score_variances, 0, total_variances)
        return cls(
            effects=weights @ right_hand_side,
            weights=weights,
            row_variances=row_variances,
            column_variances=total_variances - row_variances,
        )

    def compute_intervals(
        self,
        empirical_row_variances: Array,
        row_df: Array,
        column_df: Array | int,
        confidence_level: float,
    ) -> dict[str, Array]:
        """Compute Student's t intervals with Satterthwaite's degrees of freedom.

        Args:
            empirical_row_variances: The estimates, from the rows' observed scores, that replace
                the model-based `row_variances`.
            row_df: The degrees of freedom of those estimates.
            column_df: The degrees of freedom of `column_variances`.
            confidence_level: The coverage of the intervals.

        Returns:
            The columns `effect`, `se`, `lower` and `upper`. They are NaN for an effect whose
            larger variance component has no degrees of freedom.
        """
        variances = empirical_row_variances + self.column_variances
        row_terms = empirical_row_variances**2 / np.maximum(row_df, 1)
        column_terms = self.column_variances**2 / np.maximum(column_df, 1)
        df = divide_or_default(variances**2, row_terms + column_terms, 1.0)
        dominant_df = np.where(self.column_variances > empirical_row_variances, column_df, row_df)
        standard_errors = np.where(dominant_df > 0, np.sqrt(np.abs(variances)), np.nan)
        effects = np.where(np.isfinite(standard_errors), self.effects, np.nan)
        margins = standard_errors * stdtrit(df, (1 + confidence_level) / 2)
        return {
            "effect": effects,
            "se": standard_errors,
            "lower": effects - margins,
            "upper": effects + margins,
        }
