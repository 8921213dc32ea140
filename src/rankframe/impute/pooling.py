"""Rubin's rules: one analysis from the analyses of multiple imputations."""

import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from rankframe._linalg.arrays import Array
from rankframe._utils.messages import format_labels
from rankframe.errors import InputError

type TermSelection = str | Iterable[Hashable]

# SciPy's F distribution returns NaN for infinite degrees of freedom.
MAX_DENOMINATOR_DF = 1e9


class PooledTable(pd.DataFrame):
    """A frame that prints all its columns, where pandas would omit the intervals in the middle."""

    def __repr__(self) -> str:
        return self.to_string(float_format="{:.4g}".format, max_rows=60)


def pool(
    estimates: Iterable[Any],
    variances: Iterable[Any] | None = None,
    *,
    df: float | None = None,
    level: float = 0.95,
    exponentiate: bool = False,
    joint: TermSelection | Mapping[str, TermSelection] | None = None,
) -> pd.DataFrame:
    """Combine the results of one analysis on each of m imputed tables, by Rubin's rules.

    With W the mean of the variances and B the variance between the estimates, the pooled
    variance is W + (1 + 1/m) B. The degrees of freedom are Barnard and Rubin's.

    Args:
        estimates: For each table a fitted statsmodels result, or else a number, a vector or a
            labelled series. An array or a frame has a row for each table.
        variances: The squared standard errors, in the same form, or covariance matrices.
            Fitted results supply theirs.
        df: The degrees of freedom that a complete table would give. By default the results'
            residual ones, or else infinite.
        level: The confidence level.
        exponentiate: Add `ratio`, `ratio_lower` and `ratio_upper`: the odds ratios of a logistic
            model, the hazard ratios of a Cox model, or the rate ratios of a Poisson one.
        joint: Test that several terms are all 0, by Li, Raghunathan and Rubin's Wald test (D1).
            A list of terms; a categorical variable's name, for all its categories; or a dict from
            names to either, for several tests. Each adds a row with its `statistic`, an F on
            `n_terms` and `df` degrees of freedom, and its `p_value`. It needs fitted results or
            covariance matrices.

    Returns:
        For each term its `estimate`, `se`, confidence interval from `lower` to `upper`, `df`,
        `p_value` against 0, fraction of `missing_information`, and the `within` and `between`
        variances.
    """
    estimates = _list_by_imputation(estimates)
    if len(estimates) < 2:
        raise InputError(
            f"Pooling needs results from at least 2 imputed tables, not {len(estimates)}."
        )
    if variances is None:
        fits = estimates
        if not all(hasattr(fit, "params") and hasattr(fit, "bse") for fit in fits):
            raise InputError("Pass fitted statsmodels results, or estimates and their variances.")
        df = _get_residual_df(fits[0]) if df is None else df
        estimates = [_get_named_parameters(fit) for fit in fits]
        variances = [fit.bse**2 for fit in fits]
        covariances = [] if joint is None else [fit.cov_params() for fit in fits]
    else:
        covariances = _list_by_imputation(variances)
        variances = [_extract_diagonal(covariance) for covariance in covariances]
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    if df is not None and not df > 0:
        raise InputError(f"df must be positive, not {df!r}.")
    if len(variances) != len(estimates):
        raise InputError(f"There are {len(estimates)} estimates and {len(variances)} variances.")
    terms = _to_series(estimates[0]).index
    variance_matrix = _stack_by_term(variances, terms, "variance")
    is_negative = (variance_matrix < 0).any(axis=0)
    if is_negative.any():
        raise InputError(f"The variance of {format_labels(terms[is_negative])} is negative.")
    estimate_matrix = _stack_by_term(estimates, terms, "estimate")
    complete_df = df or np.inf
    table = PooledTable(
        _apply_rubin_rules(estimate_matrix, variance_matrix, complete_df, level), terms
    )
    if exponentiate:
        ratios = np.exp(table[["estimate", "lower", "upper"]].to_numpy())
        table[["ratio", "ratio_lower", "ratio_upper"]] = ratios
    if joint is None:
        return table
    tests = _run_joint_tests(joint, estimate_matrix, covariances, terms, complete_df)
    return PooledTable(pd.concat([table, tests]))


def _apply_rubin_rules(
    estimates: Array, variances: Array, complete_df: float, level: float
) -> dict[str, Array]:
    """Pool arrays of imputations x terms."""
    imputation_count = len(estimates)
    estimate = estimates.mean(axis=0)
    within = variances.mean(axis=0)
    # The shift makes the variance of identical estimates exactly 0.
    between = (estimates - estimates[0]).var(axis=0, ddof=1)
    imputation_variance = (1 + 1 / imputation_count) * between
    total_variance = within + imputation_variance
    se = np.sqrt(total_variance)
    with np.errstate(divide="ignore", invalid="ignore"):
        fraction = np.where(imputation_variance > 0, imputation_variance / total_variance, 0)
        df = _compute_barnard_rubin_df(fraction**2 / (imputation_count - 1), fraction, complete_df)
        p_value = 2 * stats.t.sf(np.abs(estimate / se), df)
    margin = se * stats.t.ppf((1 + level) / 2, df)
    return {
        "estimate": estimate,
        "se": se,
        "lower": estimate - margin,
        "upper": estimate + margin,
        "df": df,
        "p_value": p_value,
        "missing_information": fraction + (1 - fraction) * 2 / (df + 3),
        "within": within,
        "between": between,
    }


def _compute_barnard_rubin_df(
    inverse_df: Array | float, imputation_fraction: Array | float, complete_df: float
) -> Array:
    """Adjust large-sample degrees of freedom for a finite complete table.

    Args:
        inverse_df: The inverse of the large-sample degrees of freedom.
        imputation_fraction: The fraction of the total variance that is due to imputation.
        complete_df: The degrees of freedom without missing values.
    """
    if np.isfinite(complete_df):
        observed_df = (
            (complete_df + 1) / (complete_df + 3) * complete_df * (1 - imputation_fraction)
        )
        inverse_df = inverse_df + 1 / observed_df
    with np.errstate(divide="ignore"):
        return 1 / np.asarray(inverse_df)


def _run_joint_tests(
    joint: TermSelection | Mapping[str, TermSelection],
    estimates: Array,
    covariances: list[Any],
    terms: pd.Index,
    complete_df: float,
) -> pd.DataFrame:
    if isinstance(joint, str):
        joint = {joint: joint}
    elif not isinstance(joint, Mapping):
        names = list(joint)
        joint = {", ".join(map(str, names)): names}
    within = np.mean([_align_covariance(matrix, terms) for matrix in covariances], axis=0)
    tests = {}
    for name, selection in joint.items():
        indices = _find_term_indices(selection, terms)
        tests[f"{name} (joint)"] = _run_wald_test(
            estimates[:, indices], within[np.ix_(indices, indices)], complete_df
        )
    return pd.DataFrame(tests).T


def _run_wald_test(estimates: Array, within: Array, complete_df: float) -> dict[str, float]:
    """Compute the D1 statistic of Li, Raghunathan and Rubin, for m imputations of k terms.

    With r the mean relative increase in variance and t = k (m - 1), it is F distributed on k and
    4 + (t - 4) (1 + (1 - 2 / t) / r)^2 degrees of freedom, or t (1 + 1 / k) (1 + 1 / r)^2 / 2
    if t <= 4.
    """
    m, k = estimates.shape
    t = k * (m - 1)
    estimate = estimates.mean(axis=0)
    precision = np.linalg.pinv(within)
    r = (1 + 1 / m) * np.trace(np.atleast_2d(np.cov(estimates.T)) @ precision) / k
    statistic = estimate @ precision @ estimate / (k * (1 + r))
    imputation_fraction = r / (1 + r)
    # The inverse is finite where r is 0.
    if t > 4:
        inverse_df = r**2 / (4 * r**2 + (t - 4) * (r + 1 - 2 / t) ** 2)
    else:
        inverse_df = 2 * imputation_fraction**2 / (t * (1 + 1 / k))
    df = float(_compute_barnard_rubin_df(inverse_df, imputation_fraction, complete_df))
    p_value = stats.f.sf(statistic, k, min(df, MAX_DENOMINATOR_DF))
    return {"df": df, "p_value": p_value, "statistic": statistic, "n_terms": k}


def _find_term_indices(selection: TermSelection, terms: pd.Index) -> Array:
    if isinstance(selection, str):
        # Formulas name the categories of a variable x[T.a], or C(x, ...)[T.a].
        name = re.escape(selection)
        pattern = re.compile(rf"{name}|(?:{name}|C\({name}(?:,[^:]*)?\))\[[^\]]*\]")
        selection = [term for term in terms if pattern.fullmatch(str(term))] or [selection]
    requested = list(selection)
    if not requested:
        raise InputError(f"joint names no term. The terms are {format_labels(terms, 20)}.")
    unknown = [term for term in requested if term not in terms]
    if unknown:
        raise InputError(
            f"There is no term {format_labels(unknown)}. The terms are {format_labels(terms, 20)}."
        )
    return np.unique(terms.get_indexer(requested))


def _get_residual_df(fit: Any) -> float | None:
    # Cluster-robust errors have about as many degrees of freedom as there are clusters.
    inference_df = getattr(fit, "df_resid_inference", None)
    return getattr(fit, "df_resid", None) if inference_df is None else inference_df


def _get_named_parameters(fit: Any) -> Any:
    """Return `fit.params`. A Cox fit's come as an array, so take their names from its model."""
    names = getattr(getattr(fit, "model", None), "exog_names", None) or []
    if not isinstance(fit.params, np.ndarray) or fit.params.shape != (len(names),):
        return fit.params
    # statsmodels calls the columns of an array x1, x2 and so on.
    are_generated = all(re.fullmatch(r"x\d+|const", str(name)) for name in names)
    return fit.params if are_generated else pd.Series(fit.params, names)


def _align_covariance(covariance: Any, terms: pd.Index) -> Array:
    if np.shape(covariance) != (len(terms), len(terms)):
        raise InputError("A joint test needs each table's covariance matrix, or its fitted result.")
    is_labelled = isinstance(covariance, pd.DataFrame) and set(covariance.index) == set(terms)
    return np.asarray(covariance.loc[terms, terms] if is_labelled else covariance, float)


def _list_by_imputation(results: Iterable[Any]) -> list[Any]:
    if not np.iterable(results):
        raise InputError("Pass a list, with one result for each imputed table.")
    if isinstance(results, pd.DataFrame):
        return [row for _, row in results.iterrows()]
    return list(results)


def _extract_diagonal(variance: Any) -> Any:
    """Return the diagonal of a square matrix, and anything else unchanged."""
    if np.ndim(variance) < 2 or len(set(np.shape(variance))) > 1:
        return variance
    if isinstance(variance, pd.DataFrame):
        return pd.Series(np.diag(variance), variance.index)
    return np.diag(variance)


def _to_series(result: Any) -> pd.Series:
    if isinstance(result, pd.DataFrame):
        # A model of several equations, such as a multinomial one, has a column for each.
        return result.unstack()
    return pd.Series(result if isinstance(result, pd.Series | dict) else np.ravel(result))


def _stack_by_term(results: list[Any], terms: pd.Index, quantity: str) -> Array:
    """Return imputations x terms. Labelled terms are matched by label."""
    rows = []
    for number, result in enumerate(results, 1):
        row = _to_series(result)
        if isinstance(row.index, pd.RangeIndex) and len(row) == len(terms):
            row = row.set_axis(terms)
        unmatched_terms = row.index.symmetric_difference(terms, sort=False)
        if len(unmatched_terms):
            raise InputError(
                f"The {quantity}s of table {number} differ from the first table's estimates in the "
                f"terms {format_labels(unmatched_terms)}. "
                "Fit the same model, with the same levels, to every table."
            )
        values = (row if row.index.equals(terms) else row[terms]).to_numpy(float)
        if not np.isfinite(values).all():
            raise InputError(
                f"The {quantity} of {format_labels(terms[~np.isfinite(values)])} in table {number} "
                "is not finite. Simplify the model until it can be fitted to every table."
            )
        rows.append(values)
    return np.array(rows)
