"""Validation of the estimator's arguments, and resolution of "auto" for one table."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe._utils.messages import format_labels
from rankframe._utils.validation import check_n_jobs, check_option, derive_seed
from rankframe.errors import InputError
from rankframe.impute.factor.model import score_factor_model
from rankframe.impute.selection import select_default_model
from rankframe.loris.model_selection.convex_fit import FitConfig
from rankframe.loris.model_selection.cross_validation import FoldScorer, score_convex_fit
from rankframe.loris.objective.penalties import ElasticNet, Kernel, Penalty
from rankframe.loris.objective.timeline import Timeline
from rankframe.preprocessing.covariates import COLUMN_COVARIATE, ROW_COVARIATE
from rankframe.preprocessing.dataset import Dataset
from rankframe.preprocessing.encoder import Encoder
from rankframe.preprocessing.schema import Schema
from rankframe.preprocessing.time_labels import (
    is_time_index,
    is_year_month_index,
    parse_year_labels,
    to_month_numbers,
    to_year_numbers,
)

type Parameters = dict[str, Any]
"""The arguments of `Loris`, by name."""

MAIN_EFFECT_OPTIONS = ("auto", "free", "shrunk", "sparse", None)
# The time kernel is a dense matrix of columns x columns.
MAX_TIME_POINTS = 1200
# It replaces an infinite l1 penalty, whose product with an effect of 0 would be NaN.
MAX_EFFECT_PENALTY = 1e300


def validate_parameters(parameters: Parameters) -> None:
    """Raise `InputError` for an argument that is invalid whatever the table."""

    def check(name: str, keywords: tuple[str | None, ...] = (), **limits: Any) -> None:
        check_option(name, parameters[name], keywords, **limits)

    for name in ("effect_penalty", "row_penalty", "column_penalty"):
        check(name, ("cv", None), minimum=0, is_finite=False)
    check("interaction_penalty", ("cv", "qut"), exclusive_minimum=0, is_finite=False)
    check("time_scale", ("auto", "cv", None), exclusive_minimum=0)
    check("covariate_effects", ("auto", "common", "by_column"))
    check("row_effects", MAIN_EFFECT_OPTIONS)
    check("column_effects", (*MAIN_EFFECT_OPTIONS, "smooth"))
    check("row_weighting", ("auto", "dispersion", None))
    if not callable(parameters["refine"]):
        check("refine", ("auto", "held-out", None))
    if isinstance(parameters["penalty_factors"], str):
        check("penalty_factors", ("auto", None))
    check_n_jobs(parameters["n_jobs"])
    check("size", (None,), exclusive_minimum=0)
    check("solver", ("newton", "mcgd"))
    check("tol", exclusive_minimum=0)
    check("max_iter", minimum=1, is_integer=True)
    if parameters["time_scale"] == "cv" and parameters["interaction_penalty"] != "cv":
        raise InputError(
            "time_scale='cv' needs interaction_penalty='cv': the best penalty depends on the scale."
        )


def _build_timeline(dataset: Dataset, schema: Schema, times: Any) -> Timeline | None:
    """Return the times of the columns of X, from `times` or from labels of years and months."""
    labels = schema.columns[schema.table_positions]
    if not schema.has_common_scale or (times is None and not is_time_index(labels)):
        return None
    if len(labels) > MAX_TIME_POINTS:
        raise InputError(
            f"There are {len(labels):,} time points, and the limit is {MAX_TIME_POINTS:,}. "
            "Merge some, or split the period."
        )
    if times is not None:
        return Timeline(_align_times(dataset, schema, times))
    if is_year_month_index(labels):
        years = to_year_numbers(labels.get_level_values(0))
        months = to_month_numbers(labels.get_level_values(1))
        return Timeline(years.astype(float), months.astype(float))
    return Timeline(parse_year_labels(labels))


def _align_times(dataset: Dataset, schema: Schema, times: Any) -> Array:
    positions = schema.table_positions
    times = pd.Series(times) if isinstance(times, pd.Series | Mapping) else np.ravel(times)
    years = np.full(len(positions), np.nan)
    if isinstance(times, pd.Series) or len(times) in (len(positions), len(schema.columns)):
        aligned = dataset.align_to_columns(times, "The times", np.sort(positions))
        assert aligned is not None
        years = pd.to_numeric(aligned.iloc[positions, 0], errors="coerce").to_numpy(float)
    if len(set(years[np.isfinite(years)])) < len(positions):
        raise InputError(
            f"times must be {len(positions)} distinct numbers, one a column, "
            f"not {format_labels(times)}."
        )
    return years


def _select_fold_scorer(schema: Schema, timeline: Timeline | None) -> FoldScorer:
    """Tune for the factor model, if the table's default imputation model builds on it.

    With times, the search also compares time scales, which needs the convex fit's predictions.
    """
    if timeline is None and select_default_model(schema, has_times=False) != "state-space":
        return score_factor_model
    return score_convex_fit


def _select_column_effects(dataset: Dataset, encoder: Encoder, timeline: Timeline | None) -> str:
    if timeline is not None:
        return "smooth"
    schema = encoder.schema
    has_empty_column = not schema.gather_attribute("n_observed").all()
    # An unpenalised effect is infinite for a column of zero counts, and unknown for an empty one.
    may_lack_information = (
        dataset.is_cells
        or schema.likelihood.is_count_table
        or (schema.has_common_scale and has_empty_column)
    )
    return "shrunk" if may_lack_information or encoder.has_effects(COLUMN_COVARIATE) else "free"


def _resolve_auto_arguments(
    parameters: Parameters, dataset: Dataset, encoder: Encoder, timeline: Timeline | None
) -> Parameters:
    likelihood = encoder.schema.likelihood
    is_tuned = parameters["interaction_penalty"] == "cv"
    is_poisson = likelihood.is_count_table and not likelihood.family_slices[0][0].has_size
    should_weight_rows = is_poisson and is_tuned and parameters["standardize"]
    # An effect common to a row means nothing across columns of different units.
    has_row_effects = encoder.schema.has_common_scale or encoder.has_effects(ROW_COVARIATE)
    defaults = {
        "row_effects": "shrunk" if has_row_effects else None,
        "column_effects": _select_column_effects(dataset, encoder, timeline),
        "row_weighting": "dispersion" if should_weight_rows else None,
        "refine": "held-out" if is_tuned else None,
    }
    resolved = {
        name: default if parameters[name] == "auto" else parameters[name]
        for name, default in defaults.items()
    }
    if resolved["row_weighting"] and not is_poisson:
        raise InputError("row_weighting='dispersion' is for a table of Poisson counts.")
    return resolved


def _get_initial_strength(parameters: Parameters, name: str) -> float:
    """Return a penalty argument as a number. The pilot fit replaces the 1 of a tuned penalty."""
    if parameters[name] is None:
        raise InputError(f"{name} is None, but the model has such effects. Give it a number.")
    return 1.0 if parameters[name] == "cv" else float(parameters[name])


def _build_main_effect_penalty(
    parameters: Parameters, dimension: Literal["row", "column"], timeline: Timeline | None
) -> ElasticNet | None:
    kind = parameters[f"{dimension}_effects"]
    if kind is None:
        return None
    if kind == "free":
        return ElasticNet()
    strength = _get_initial_strength(parameters, f"{dimension}_penalty")
    if kind == "sparse":
        return ElasticNet(l1=strength)
    precision = timeline.build_precision() if timeline and kind == "smooth" else None
    return ElasticNet(strength, precision=precision)


def _resolve_penalty_factors(parameters: Parameters, effect_count: int) -> Array | float | None:
    """Return each effect's factor, or None for the standard error of its gradient."""
    factors = parameters["penalty_factors"]
    if factors is None:
        return 1.0
    if isinstance(factors, str):
        return None if parameters["standardize"] else 1.0
    message = f"penalty_factors must be {effect_count} numbers of 0 or more, one for each effect."
    try:
        factors = np.array(factors, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(message) from error
    if factors.shape != (effect_count,) or not (np.isfinite(factors) & (factors >= 0)).all():
        raise InputError(message)
    return factors


def _list_tuned_fields(
    parameters: Parameters, effect_count: int, timeline: Timeline | None
) -> frozenset[str]:
    """Return the fields of `Penalty` to cross-validate, and "time_scale" if that is too."""
    is_tuned = {"interaction": parameters["interaction_penalty"] == "cv"}
    is_tuned["time_scale"] = (
        is_tuned["interaction"]
        and timeline is not None
        and isinstance(parameters["time_scale"], str)
    )
    is_tuned["alpha"] = effect_count > 0 and parameters["effect_penalty"] == "cv"
    for dimension in ("row", "column"):
        is_penalised = parameters[f"{dimension}_effects"] not in (None, "free")
        is_tuned[f"{dimension}s"] = is_penalised and parameters[f"{dimension}_penalty"] == "cv"
    return frozenset(field for field in is_tuned if is_tuned[field])


def resolve_fit_config(
    parameters: Parameters, dataset: Dataset, encoder: Encoder, column_times: Any
) -> tuple[FitConfig, Parameters]:
    """Return the configuration of the convex fit, and the value of each "auto" argument."""
    schema = encoder.schema
    timeline = _build_timeline(dataset, schema, column_times)
    has_time_scale = parameters["time_scale"] not in ("auto", None)
    if timeline is None and (parameters["column_effects"] == "smooth" or has_time_scale):
        raise InputError(
            "Smoothing over time needs columns of one kind, with times. "
            "Label them by year, or pass times= to fit."
        )
    resolved = _resolve_auto_arguments(parameters, dataset, encoder, timeline)
    parameters = parameters | resolved

    effect_count = encoder.design.n_alpha
    factors = _resolve_penalty_factors(parameters, effect_count)
    effect_penalty = 1.0
    if effect_count:
        effect_penalty = min(
            _get_initial_strength(parameters, "effect_penalty"), MAX_EFFECT_PENALTY
        )
    time_scale = None
    kernel = Kernel()
    if timeline is not None and isinstance(parameters["time_scale"], Real):
        time_scale = float(parameters["time_scale"])
        kernel = timeline.build_kernel(time_scale, should_centre=bool(parameters["row_effects"]))
    interaction_penalty = parameters["interaction_penalty"]
    penalty = Penalty(
        interaction=np.inf if isinstance(interaction_penalty, str) else float(interaction_penalty),
        alpha=effect_penalty if factors is None else effect_penalty * factors,
        rows=_build_main_effect_penalty(parameters, "row", timeline),
        columns=_build_main_effect_penalty(parameters, "column", timeline),
        has_intercept=bool(parameters["fit_intercept"]),
        kernel=kernel,
    )
    has_size = any(variable.family.has_size for variable in schema.variables)
    config = FitConfig(
        penalty,
        _list_tuned_fields(parameters, effect_count, timeline),
        timeline,
        time_scale,
        factors,
        should_use_qut=interaction_penalty == "qut",
        should_estimate_size=has_size and parameters["size"] is None,
        should_weight_rows=bool(parameters["row_weighting"]),
        scorer=_select_fold_scorer(schema, timeline),
        solver=parameters["solver"],
        tol=float(parameters["tol"]),
        max_iter=int(parameters["max_iter"]),
        seed=derive_seed(parameters["random_state"]),
    )
    return config, resolved
