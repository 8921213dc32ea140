"""Inference of each column's family, scale and support from its dtype and summary statistics."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from rankframe._utils.labels import is_identifier_name
from rankframe._utils.messages import Option, format_labels
from rankframe.errors import InputError
from rankframe.loris.objective.families import FAMILIES, Bernoulli, Family
from rankframe.preprocessing.alignment import locate_labels
from rankframe.preprocessing.common_family import infer_common_family
from rankframe.preprocessing.conversion import ColumnDtype
from rankframe.preprocessing.hyperparameters import HYPERPARAMETERS
from rankframe.preprocessing.passthrough import (
    IDENTIFIER_REASON,
    SENTINEL_OPTION,
    find_passthrough_reason,
)
from rankframe.preprocessing.profile import TableProfile, has_natural_order, sort_categories
from rankframe.preprocessing.schema import Schema, Variable
from rankframe.preprocessing.time_labels import parse_distinct_years

MAX_REPORTED_PASSTHROUGH_COLUMNS = 5


@dataclass(frozen=True)
class SchemaOptions:
    """The user's settings that affect the schema. The first six are arguments of `Loris`."""

    family: str | Mapping[Any, str] = "auto"
    size: float | None = None
    trials: int | Mapping[Any, int] | None = None
    should_standardize: bool = True
    should_centre: bool = True
    bounds: Any = None
    """A `(minimum, maximum)` pair or a mapping from columns to pairs, not yet validated."""
    exclusion_reasons: Mapping[Hashable, str] = field(default_factory=dict)
    """By name, the passthrough reasons of columns that are used as side information."""
    label_column: Hashable | None = None
    """The column that labels the rows, if the index does not."""
    measurement_columns: Collection[Hashable] = ()
    """Columns of distinct integers that are known not to be row numbers."""
    has_offset: bool = False
    has_years: bool = False
    has_common_effects: bool = False
    """Whether some effect is common to all columns. Gaussian columns with similar standard
    deviations then keep one scale, so that the effect is in their unit."""

    def resolve_family_names(self, columns: pd.Index) -> list[str]:
        """Return for each column a key of `FAMILIES`, "auto" or "passthrough"."""
        family_names = [
            str(name).lower().replace(" ", "_").replace("-", "_")
            for name in _expand_by_column(self.family, columns, "auto", "family")
        ]
        valid_names = [*FAMILIES, "passthrough"]
        if unknown_names := set(family_names) - {"auto", *valid_names}:
            raise InputError(
                f"There is no family {format_labels(unknown_names)}. "
                f"Choose among {format_labels(valid_names, 20)}."
            )
        return family_names

    def find_multinomial_positions(self, columns: pd.Index) -> set[int]:
        """Return the positions of the columns that are declared ordinal or categorical."""
        return {
            position
            for position, name in enumerate(self.resolve_family_names(columns))
            if name in FAMILIES and FAMILIES[name].is_multinomial
        }


def _expand_by_column(
    setting: Any, columns: pd.Index, default: Any, parameter_name: str
) -> list[Any]:
    """Return one value per column, from a single value or a `{column: value}` mapping."""
    if not isinstance(setting, Mapping):
        return [setting] * len(columns)
    keys = pd.Index(list(setting), tupleize_cols=False)
    positions = locate_labels(keys, columns, "The table's columns")
    values = [default] * len(columns)
    for key, position in zip(setting, positions, strict=True):
        if position < 0:
            raise InputError(
                f"{parameter_name} names {key!r}, but the columns are {format_labels(columns, 12)}."
            )
        values[position] = setting[key]
    return values


def infer_schema(profile: TableProfile, options: SchemaOptions, *, is_cells: bool) -> Schema:
    """Select the columns to model, and infer the family, scale and support of each."""
    family_names = options.resolve_family_names(profile.columns)
    if is_cells and "passthrough" in family_names:
        raise InputError("Cells cannot have a passthrough column. Omit its cells instead.")
    reasons = {} if is_cells else _find_passthrough_reasons(profile, family_names, options)
    positions = np.setdiff1d(np.arange(len(family_names)), list(reasons)).tolist()
    if not profile["count"][positions].any():
        raise _build_empty_table_error(profile.columns, reasons)

    # Only the numeric statistics of this profile are read.
    modelled = replace(
        profile, columns=profile.columns[positions], statistics=profile.statistics[positions]
    )
    has_years = options.has_years or parse_distinct_years(modelled.columns) is not None
    common_family = None
    if "auto" in family_names and profile.category_counts.keys().isdisjoint(positions):
        common_family = infer_common_family(modelled, is_cells, has_years)
    for position in positions:
        if family_names[position] == "auto":
            family_names[position] = common_family or _infer_column_family(profile, position)
    family_types = {FAMILIES[family_names[position]] for position in positions}
    if is_cells and any(family_type.is_multinomial for family_type in family_types):
        raise InputError(
            "Cells must be numeric. For ordinal or categorical columns, pass cells.to_frame()."
        )

    has_common_scale = _has_common_scale(family_types, modelled, options, is_cells or has_years)
    pooled = modelled.pool_columns() if has_common_scale else None
    builder = _VariableBuilder(profile, pooled, options)
    trials = _expand_by_column(options.trials, profile.columns, None, "trials")
    variables = [
        builder.build_variable(position, FAMILIES[family_names[position]], trials[position])
        for position in positions
    ]
    bounds = _expand_by_column(options.bounds, profile.columns, None, "bounds")
    variables = [
        _apply_bounds(variable, bounds[variable.position], profile) for variable in variables
    ]
    if not is_cells:
        variables.sort(key=lambda variable: (variable.family.name, variable.position))
    return Schema(profile.columns, tuple(variables), reasons, has_common_scale)


def _build_empty_table_error(columns: pd.Index, passthrough_reasons: dict[int, str]) -> InputError:
    reported = list(passthrough_reasons.items())[:MAX_REPORTED_PASSTHROUGH_COLUMNS]
    details = "".join(f" {columns[position]!r} {reason}." for position, reason in reported)
    return InputError(f"The table has no observed cell that can be modelled.{details}")


def _has_common_scale(
    family_types: set[type[Family]],
    modelled: TableProfile,
    options: SchemaOptions,
    is_homogeneous: bool,
) -> bool:
    """Whether all columns get the same centre and scale, instead of being standardised apart."""
    family_type, *other_types = family_types
    if other_types or family_type.is_multinomial:
        return False
    if is_homogeneous or not (options.should_standardize and family_type.has_dispersion):
        return True
    if not options.has_common_effects:
        return False
    deviations = np.sqrt(modelled.variance[modelled.variance > 0])
    if len(deviations) == 0:
        return True
    return bool(deviations.max() < HYPERPARAMETERS.max_common_scale_ratio * deviations.min())


def _apply_bounds(variable: Variable, bounds: Any, profile: TableProfile) -> Variable:
    """Replace the inferred support by the user's `bounds`, within the domain of the family."""
    if bounds is None or variable.categories is not None:
        return variable
    if np.shape(bounds) != (2,) or not all(isinstance(bound, Real | None) for bound in bounds):
        raise InputError(
            f"bounds must be a minimum and a maximum, each a number or None, not {bounds!r}."
        )
    lower, upper = (
        float(inferred if requested is None else requested)
        for inferred, requested in zip(variable.support, bounds, strict=True)
    )
    observed_min = profile["min"][variable.position]
    observed_max = profile["max"][variable.position]
    if variable.n_observed and not lower <= observed_min <= observed_max <= upper:
        raise InputError(
            f"Column {variable.name!r} has values from {observed_min:g} to {observed_max:g}, "
            f"outside its bounds {tuple(bounds)}. Correct those values, or widen ",
            Option("bounds"),
            ".",
        )
    domain = variable.family.domain
    return replace(variable, support=(max(lower, domain.minimum), min(upper, domain.maximum)))


def _find_passthrough_reasons(
    profile: TableProfile, family_names: list[str], options: SchemaOptions
) -> dict[int, str]:
    """Map the position of each column that is not modelled to the reason."""
    reasons = {}
    for position, name in enumerate(profile.columns):
        has_identifier_name = is_identifier_name(name)
        may_be_row_number = has_identifier_name or name not in options.measurement_columns
        inferred_reason = None
        # A family for the entire table does not apply to its identifiers and dates.
        if isinstance(options.family, str) or family_names[position] == "auto":
            is_label_column = position == 0 and name == options.label_column
            if is_label_column and position not in profile.category_counts:
                inferred_reason = IDENTIFIER_REASON
            elif has_identifier_name or profile.dtypes[position].kind in "OUmM":
                inferred_reason = find_passthrough_reason(
                    profile, position, "auto", may_be_row_number
                )
        reason = (
            options.exclusion_reasons.get(name)
            or inferred_reason
            or find_passthrough_reason(profile, position, family_names[position], may_be_row_number)
        )
        if reason:
            reasons[position] = reason
    return reasons


def _infer_column_family(profile: TableProfile, position: int) -> str:
    """Return the name of the family of one column of a heterogeneous table."""
    category_counts = profile.category_counts.get(position)
    if category_counts is not None:
        if len(category_counts) <= 2:
            return "bernoulli"
        return "ordinal" if getattr(profile.dtypes[position], "ordered", False) else "categorical"
    count = profile["count"][position]
    if profile.is_binary[position] and count >= HYPERPARAMETERS.min_binary_observations:
        return "bernoulli"
    minimum = profile["min"][position]
    if minimum < 0 or count < HYPERPARAMETERS.min_non_gaussian_observations:
        return "gaussian"
    mean = profile.mean[position]
    variance = profile.variance[position]
    skewness = profile.skewness[position]
    has_ceiling = profile["n_at_max"][position] >= max(
        HYPERPARAMETERS.min_ceiling_count, HYPERPARAMETERS.min_ceiling_fraction * count
    )
    is_count = (
        minimum == 0
        and not profile["n_fractional"][position]
        and not has_ceiling
        and mean < HYPERPARAMETERS.max_poisson_mean
        and skewness > HYPERPARAMETERS.min_poisson_skewness
    )
    if is_count:
        return "poisson" if variance < HYPERPARAMETERS.max_poisson_dispersion * mean else "tweedie"
    # A log link helps only if the standard deviation exceeds the mean, so that a normal
    # distribution would have substantial mass below 0.
    if skewness > HYPERPARAMETERS.min_tweedie_skewness and variance > mean**2:
        return "tweedie"
    return "gaussian"


class _VariableBuilder:
    """Builds the `Variable` of each column.

    `pooled` is the profile of all modelled values as one column if they have a common scale, and
    otherwise None.
    """

    def __init__(
        self, profile: TableProfile, pooled: TableProfile | None, options: SchemaOptions
    ) -> None:
        self._profile = profile
        self._options = options
        self._has_common_scale = pooled is not None
        self._scale_profile = profile if pooled is None else pooled
        # Python lists are faster to index than arrays, which matters for thousands of columns.
        self._names = profile.columns.tolist()
        self._counts_and_ranges = np.c_[profile["count"], profile["min"], profile["max"]].tolist()
        self._min_constant_count = HYPERPARAMETERS.min_constant_fraction * profile.n_rows
        # All columns on a common scale have the same fields.
        self._get_numeric_fields = cache(self._compute_numeric_fields)

    def build_variable(
        self, position: int, family_type: type[Family], trials: int | None
    ) -> Variable:
        name = self._names[position]
        count, minimum, maximum = self._counts_and_ranges[position]
        scale_position = 0 if self._has_common_scale else position
        if family_type.has_categories:
            variable = Variable(name, position, Bernoulli(), int(count))
            category_counts = self._profile.category_counts.get(position)
            if category_counts is None:
                return self._add_numeric_categories(variable, scale_position)
            dtype = self._profile.dtypes[position]
            return _add_label_categories(variable, family_type, category_counts, dtype)
        is_constant = minimum == maximum and count >= max(2, self._min_constant_count)
        return Variable(
            name,
            position,
            n_observed=int(count),
            constant_value=minimum if is_constant else None,
            **self._get_numeric_fields(family_type, scale_position, trials),
        )

    def _compute_numeric_fields(
        self, family_type: type[Family], scale_position: int, trials: int | None
    ) -> dict[str, Any]:
        """Compute the fields of a `Variable` that depend only on its family and its scale."""
        options = self._options
        marginal = self._scale_profile.get_marginal_statistics(scale_position)
        family = family_type.from_parameters(options.size, trials)
        scaling = family.scaling(
            marginal,
            standardize=options.should_standardize and np.isfinite(marginal.variance),
            centre=options.should_centre,
        )
        cap = np.inf
        # In a heterogeneous table, a log link can extrapolate an outlying row far beyond the data.
        if not self._has_common_scale and marginal.high > 0 and not options.has_offset:
            maximum = marginal.high + 1 if marginal.is_integer else marginal.high
            cap = HYPERPARAMETERS.support_cap_factor * maximum
        return scaling._asdict() | {
            "family": family,
            "is_integer": marginal.is_integer or family.domain.is_integer,
            "support": family.compute_support(marginal, cap),
        }

    def _add_numeric_categories(self, variable: Variable, scale_position: int) -> Variable:
        """Set the two values of a numeric Bernoulli column: the table's, or else the column's."""
        column_min = self._profile["min"][variable.position]
        column_max = self._profile["max"][variable.position]
        if self._scale_profile.is_binary[scale_position]:
            values = {self._scale_profile[name][scale_position] for name in ("min", "max")}
        elif column_max > column_min and not self._profile.is_binary[variable.position]:
            raise InputError(
                f"Column {variable.name!r} has more than two values, from {column_min:g} to "
                f"{column_max:g}, so it is not Bernoulli. Use ",
                SENTINEL_OPTION,
                " for a missing value, or choose another family.",
            )
        else:
            values = {column_min, column_max}
        categories = (0.0, 1.0) if values <= {0, 1} else tuple(sorted(map(float, values)))
        constant_code = None
        if column_min == column_max and variable.n_observed >= self._min_constant_count:
            constant_code = categories.index(column_min)
        return replace(variable, categories=categories, constant_value=constant_code)


def _add_label_categories(
    variable: Variable, family_type: type[Family], counts: pd.Series, dtype: ColumnDtype
) -> Variable:
    """Set the categories of a non-numeric column. With at most two, it stays Bernoulli."""
    categories = sort_categories(counts, dtype)
    family = variable.family
    if len(categories) > 2:
        if not family_type.is_multinomial:
            raise InputError(
                f"Column {variable.name!r} has the categories {format_labels(categories)}: too "
                "many for Bernoulli. Make it categorical."
            )
        if not (family_type.is_one_hot or has_natural_order(counts.index, dtype)):
            raise InputError(
                f"Column {variable.name!r} cannot be {family_type.name}: the order of "
                f"{format_labels(categories)} is unknown. Number the categories, or make the "
                "column an ordered categorical."
            )
        family = family_type.from_category_counts(counts.loc[categories].to_numpy(float))
    constant_code = None
    if len(categories) == 1 and dtype.kind == "b":
        constant_code = int(categories[0])
        categories = [False, True]
    elif len(categories) == 1:
        constant_code = 0
    return replace(
        variable, family=family, categories=tuple(categories), constant_value=constant_code
    )
