"""The text summary of a fit, and its notes for the user."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe._utils.messages import Message, Option, Summary, build_summary, format_labels
from rankframe.impute.table_imputer import TableImputer
from rankframe.preprocessing.encoder import Encoder
from rankframe.preprocessing.schema import Schema
from rankframe.preprocessing.time_labels import extract_calendar_years

MAX_LISTED_EFFECTS = 15
HIGH_MISSING_FRACTION = 0.8


def build_fit_notes(
    imputer: TableImputer, columns: pd.DataFrame, empty_rows: pd.Index
) -> list[str]:
    """Return sentences on what was passed through, left out, absorbed or empty.

    The note on unidentified columns comes last, because the estimator also warns with it.
    """
    encoder = imputer.encoder
    schema = encoder.schema
    notes: list[str] = [pattern.format_note() for pattern in imputer.structural_missingness]
    for position, reason in schema.passthrough_reasons.items():
        label = format_labels([schema.columns[position]])
        notes.append(f"Column {label} {reason}; it is passed through unchanged.")
    notes += map(str, encoder.notes)
    notes += _describe_absorbed_covariates(encoder)
    if not schema.has_common_scale:
        notes += _describe_atypical_columns(schema, columns["missing_share"])
    if len(empty_rows):
        notes.append(
            "Rows with nothing observed are imputed from covariates and column effects: "
            f"{format_labels(empty_rows)}."
        )
    notes += _describe_empty_columns(schema, imputer.unidentified_columns)
    return notes


def _describe_absorbed_covariates(encoder: Encoder) -> Iterator[str]:
    for kind in sorted(encoder.absorbed_kinds, reverse=True):
        codings = [coding for coding in encoder.codings if coding.kind == kind]
        names = dict.fromkeys(
            feature.covariate for coding in codings for feature in coding.features
        )
        if names:
            yield (
                f"Free {kind.split()[0]} effects absorb the {kind}s {format_labels(names)}, "
                "whose effects are therefore 0."
            )


def _describe_atypical_columns(schema: Schema, missing_fractions: pd.Series) -> Iterator[str]:
    """Name a minority of columns that are not years, or that are mostly missing."""
    modelled = schema.columns[np.unique(schema.table_positions)].to_flat_index()
    non_years = modelled[np.isnan(extract_calendar_years(modelled))]
    if 0 < 2 * len(non_years) < len(modelled):
        yield (
            f"With {format_labels(non_years)} beside the years, each column is modelled on its own "
            "scale. To model one measure over time, pass them as row covariates instead."
        )
    is_mostly_missing = missing_fractions.between(HIGH_MISSING_FRACTION, 1, inclusive="left")
    mostly_missing = missing_fractions.index[is_mostly_missing.to_numpy()]
    if 0 < 2 * len(mostly_missing) < len(modelled):
        yield (
            f"Columns with at least {HIGH_MISSING_FRACTION:.0%} missing are imputed too: "
            f"{format_labels(mostly_missing)}. "
            "To leave one as it is, set its family to 'passthrough'."
        )


def _describe_empty_columns(schema: Schema, unidentified_columns: Array) -> Iterator[str]:
    imputed_names = [
        variable.name
        for variable in schema.variables
        if variable.n_observed == 0 and variable.position not in unidentified_columns
    ]
    if imputed_names:
        yield (
            "Columns with nothing observed are imputed from covariates or neighbouring times: "
            f"{format_labels(imputed_names)}."
        )
    if len(unidentified_columns):
        yield (
            "Columns with nothing observed are left empty: "
            f"{format_labels(schema.columns[unidentified_columns])}. "
            "Column covariates, or years as column labels, would let them be imputed."
        )


def summarize_loris_fit(model: Any) -> Summary:
    """Return the summary of a fitted `Loris`."""
    lines = [*_describe_table(model), *_describe_fit(model), *_describe_effects(model.effects_)]
    return build_summary(lines, model.notes_)


def _describe_table(model: Any) -> Iterator[str]:
    columns = model.columns_[model.columns_["family"] != "passthrough"]
    shape = f"{model.n_rows_:,} rows x {model.n_features_in_:,} columns"
    yield f"LORIS on {shape}, {columns['missing_share'].mean():.1%} missing"
    family_counts = columns["family"].value_counts()
    families = ", ".join(f"{count} {name}" for name, count in family_counts.items())
    yield f"Families      {families}" + (f" (size {model.size_:.3g})" if model.size_ else "")
    if len(family_counts) > 1:
        for name in family_counts.index:
            yield f"  {name}: {format_labels(columns.index[columns['family'] == name], 20)}"
        yield Message("  To change one, pass ", Option("family", {"COLUMN": "NAME"}), ".")


def _describe_fit(model: Any) -> Iterator[str]:
    row_effects = model.row_effects_ or "none"
    column_effects = model.column_effects_ or "none"
    yield f"Main effects  of rows: {row_effects}, of columns: {column_effects}"
    interaction = "none"
    if np.isfinite(model.interaction_penalty_):
        interaction = f"rank {model.rank_} at penalty {model.interaction_penalty_:.4g}"
        if model.time_scale_:
            interaction += f", time scale {model.time_scale_:g}"
    yield f"Interaction   {interaction}"
    if model.interaction_test_:
        yield f"Test          {model.interaction_test_}"
    gain = model.interaction_gain_
    if gain is not None:
        yield (
            f"Held out      deviance {model.held_out_deviance_:.4g}, against "
            f"{model.effects_only_deviance_:.4g} with the effects alone "
            f"({abs(gain):.1%} {'less' if gain >= 0 else 'more'})"
        )
    yield f"Imputation    {model.imputation_model_} model"
    yield (
        f"Solver        {'converged' if model.converged_ else 'NOT converged'} in {model.n_iter_} "
        f"iterations: objective {model.objective_:,.6g}, duality gap {model.gap_:.1e}"
    )


def _describe_effects(effects_table: pd.DataFrame) -> Iterator[str]:
    """List the penalised effects that are not 0, strongest first."""
    penalised = effects_table[effects_table["standardised"].notna()]
    if penalised.empty:
        return
    selected = penalised[penalised["effect"] != 0]
    selected = selected.sort_values("standardised", key=abs, ascending=False, kind="stable")
    yield (
        f"Effects       {len(selected):,} of {len(penalised):,} selected, "
        "per unit on the link scale"
    )
    for effect in selected.head(MAX_LISTED_EFFECTS).itertuples():
        text = f"  {effect.effect:+11.4g}  {effect.name}"
        if isinstance(effect.column, tuple) or pd.notna(effect.column):
            text += f" on {effect.column}"
        if pd.notna(effect.reference):
            text += f" (against {effect.reference})"
        yield text
    if len(selected) > MAX_LISTED_EFFECTS:
        yield f"  and {len(selected) - MAX_LISTED_EFFECTS:,} more"
