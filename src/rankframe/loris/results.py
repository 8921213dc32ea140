"""The estimates of a fit, in the table's labels and units."""

from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.linear_systems import compute_balancing_transform
from rankframe.impute.table_imputer import TableImputer
from rankframe.loris.effect_inference import compute_effect_intervals
from rankframe.loris.model_selection.convex_fit import ConvexFit, TuningResult
from rankframe.loris.model_selection.search import compute_effect_penalty, compute_penalty_strength
from rankframe.loris.objective.penalties import ElasticNet
from rankframe.loris.solvers.problem import Solution
from rankframe.preprocessing.dataset import Dataset, Partition
from rankframe.preprocessing.encoder import Encoder
from rankframe.preprocessing.schema import Schema, Variable
from rankframe.preprocessing.terms import (
    ColumnCovariateTerm,
    ColumnSpecificSlopeTerm,
    GroupTerm,
    ProductTerm,
    RowCovariateTerm,
)

if TYPE_CHECKING:
    from rankframe.distributed.lazy_types import DaskFrame

EFFECTS_TABLE_COLUMNS = ["kind", "name", "effect", "standardised", "column", "reference", "penalty"]
COLUMNS_TABLE_COLUMNS = ["family", "levels", "success", "missing_share", "explained", "note"]
MAX_PRINTED_SINGULAR_VALUES = 6


@dataclass(frozen=True, repr=False)
class Interaction:
    """The singular value decomposition of the interaction, on the standardised link scale.

    `L = left @ diag(singular_values) @ right.T`. Its components are the principal components of
    what the main effects leave.

    Attributes:
        left: Rows x rank, orthonormal. Lazy for a Dask table; None in a stripped model.
        singular_values: In decreasing order.
        right: Columns x rank, orthonormal. A categorical column has a row for each category.
        row_labels: The labels of `left`, for a table in memory.
        column_labels: The labels of `right`.
    """

    left: Any
    singular_values: Array
    right: Array
    row_labels: pd.Index | None
    column_labels: pd.Index

    @property
    def rank(self) -> int:
        """The number of components."""
        return len(self.singular_values)

    @property
    def component_names(self) -> list[str]:
        return build_component_names(self.rank)

    @property
    def row_scores(self) -> pd.DataFrame | DaskFrame | None:
        """A frame of `left` times the singular values. It is lazy or None where `left` is."""
        if self.left is None:
            return None
        scores = self.left * self.singular_values
        if self.row_labels is None:
            return scores
        return pd.DataFrame(scores, self.row_labels, self.component_names)

    @property
    def column_loadings(self) -> pd.DataFrame:
        """`right`, with labels."""
        return pd.DataFrame(self.right, self.column_labels, self.component_names)

    def __repr__(self) -> str:
        values = [f"{value:.4g}" for value in self.singular_values[:MAX_PRINTED_SINGULAR_VALUES]]
        if self.rank > MAX_PRINTED_SINGULAR_VALUES:
            values.append("...")
        return f"Interaction(rank={self.rank}, singular_values=[{', '.join(values)}])"


def build_component_names(rank: int) -> list[str]:
    return [f"axis_{index + 1}" for index in range(rank)]


def _decompose_interaction(solution: Solution, schema: Schema) -> tuple[Array, Array, Array]:
    """Return the map from U to the left singular vectors, the values, and the right vectors."""
    factors = solution.iterate.loadings[schema.table_order]
    rank = solution.iterate.rank
    if rank == 0:
        return np.zeros((0, 0)), np.zeros(0), factors
    balanced = compute_balancing_transform(solution.row_moments[:rank, :rank], factors.T @ factors)
    right = factors @ balanced.right
    # Each component's largest loading is positive, so that plots do not flip between runs.
    signs = np.sign(right[np.abs(right).argmax(axis=0), np.arange(right.shape[1])])
    scale = signs / np.sqrt(balanced.singular_values)
    return balanced.left * scale, balanced.singular_values, right * scale


def _compute_left_vectors(
    imputer: TableImputer, left_transform: Array, partition: Partition
) -> pd.DataFrame:
    vectors = imputer.compute_row_parameters(partition)[:, :-1] @ left_transform
    return pd.DataFrame(vectors, partition.table.index, build_component_names(vectors.shape[1]))


def build_interaction(solution: Solution, dataset: Dataset, imputer: TableImputer) -> Interaction:
    schema = imputer.encoder.schema
    left_transform, singular_values, right = _decompose_interaction(solution, schema)
    partition = dataset.partition
    if partition is not None and partition.row_parameters is not None:
        row_labels = partition.table.index
        left = partition.row_parameters[:, :-1] @ left_transform
    else:
        row_labels = None
        left = dataset.build_numeric_table(partial(_compute_left_vectors, imputer, left_transform))
    return Interaction(left, singular_values, right, row_labels, schema.labels[schema.table_order])


def extract_penalty_settings(fit: ConvexFit) -> dict[str, Any]:
    """Return the penalties as arguments of `Loris`. Those of absent effects are None."""

    def get_strength(main_effect_penalty: ElasticNet | None) -> float | None:
        return (
            None if main_effect_penalty is None else compute_penalty_strength(main_effect_penalty)
        )

    penalty = fit.penalty
    input_factors = fit.config.penalty_factors
    strength = compute_effect_penalty(penalty.alpha, input_factors)
    if input_factors is not None and np.any(input_factors):
        factors = input_factors if np.ndim(input_factors) else None
    else:
        factors = penalty.alpha / strength if np.ndim(penalty.alpha) and strength else None
    return {
        "interaction_penalty": float(penalty.interaction),
        "effect_penalty": strength if fit.problem.design.n_alpha else None,
        "penalty_factors": factors,
        "row_penalty": get_strength(penalty.rows),
        "column_penalty": get_strength(penalty.columns),
        "time_scale": fit.tuning.time_scale,
    }


def _unscale_intercepts(encoder: Encoder, effects: Array) -> tuple[float, Array]:
    """Return the intercept and the column effects, for the original covariates and units."""
    schema = encoder.schema
    design = encoder.design
    shifts, scales = schema.link_units
    intercept = effects[0]
    column_effects = effects[design.columns] * scales
    if design.n_alpha:
        # Centring a covariate moved its mean effect into the intercept or into the column effects.
        metadata = encoder.effect_metadata
        mean_effects = effects[design.alpha_slice] * metadata["centre"].to_numpy(float)
        is_by_column = (metadata["kind"] == ColumnSpecificSlopeTerm.kind).to_numpy(bool)
        intercept -= mean_effects[~is_by_column].sum()
        by_column = mean_effects[is_by_column].reshape(-1, len(column_effects)).sum(axis=0)
        column_effects[schema.table_order] -= by_column * scales[schema.table_order]
    if schema.has_common_scale:
        return shifts[0] + scales[0] * intercept, column_effects
    # Without a common scale, the intercept is part of each column's effect.
    return 0.0, column_effects + shifts + scales * intercept


def _build_main_effects_table(
    encoder: Encoder, fit: ConvexFit, partition: Partition | None
) -> pd.DataFrame | None:
    schema = encoder.schema
    penalty = fit.penalty
    intercept, column_effects = _unscale_intercepts(encoder, fit.solution.iterate.effects)
    labelled_effects: dict[str, tuple[Any, Any]] = {}
    if schema.has_common_scale and penalty.has_intercept:
        labelled_effects["intercept"] = ["intercept"], [intercept]
    if penalty.columns is not None or not schema.has_common_scale:
        column_labels = schema.labels[schema.table_order].to_flat_index()
        labelled_effects["column"] = column_labels, column_effects[schema.table_order]
    if penalty.rows is not None and partition is not None and partition.row_parameters is not None:
        scale = schema.link_units[1][0] if schema.has_common_scale else 1.0
        row_effects = partition.row_parameters[:, -1] * scale
        labelled_effects["row"] = partition.table.index.to_flat_index(), row_effects
    if not labelled_effects:
        return None
    labels, values = zip(*labelled_effects.values(), strict=True)
    return pd.DataFrame(
        {
            "kind": pd.Index(list(labelled_effects)).repeat(list(map(len, values))),
            "name": pd.Index(chain(*labels), dtype=object, tupleize_cols=False),
            "effect": np.concatenate(values),
        }
    )


def build_effects_table(
    encoder: Encoder, fit: ConvexFit, partition: Partition | None
) -> pd.DataFrame:
    """Return a row for each effect: the terms' first, then the columns' and the rows'."""
    tables = []
    if encoder.design.n_alpha:
        metadata = encoder.effect_metadata
        alpha = fit.solution.iterate.effects[encoder.design.alpha_slice]
        unscaled = alpha * metadata["scale_factor"].to_numpy(float)
        tables.append(
            metadata.assign(effect=unscaled, standardised=alpha, penalty=fit.penalty.alpha)
        )
    main_effects = _build_main_effects_table(encoder, fit, partition)
    if main_effects is not None:
        tables.append(main_effects)
    if not tables:
        return pd.DataFrame(columns=EFFECTS_TABLE_COLUMNS)
    return pd.concat(tables, ignore_index=True).reindex(columns=EFFECTS_TABLE_COLUMNS)


def build_effect_intervals_table(fit: ConvexFit, encoder: Encoder, level: float) -> pd.DataFrame:
    """Return the unpenalised estimate of each alpha, with its confidence interval."""
    metadata = encoder.effect_metadata
    is_group = (metadata["kind"] == GroupTerm.kind).to_numpy(bool)
    # Groupings with many groups are stored as cell features, and serve as clusters of the errors.
    cluster_terms = [
        term for term in encoder.terms if isinstance(term, GroupTerm) and term.side == "cell"
    ]
    cluster_terms.sort(key=lambda term: len(term.categories))
    clusters = [
        np.flatnonzero(is_group & (metadata["source"] == str(term.name))) for term in cluster_terms
    ]
    intervals = pd.DataFrame(compute_effect_intervals(fit, is_group, clusters, level))
    intervals = intervals.mul(metadata["scale_factor"].to_numpy(float), axis=0)
    return pd.concat([metadata[["kind", "name", "column", "reference"]], intervals], axis=1)


def _describe_variable(variable: Variable, n_rows: int, explained: float) -> tuple[Any, ...]:
    """Return the variable's row of the columns table."""
    note = ""
    if variable.n_observed == 0:
        note = "is empty"
    elif variable.constant_value is not None:
        note = "is constant"
    categories = variable.categories or ()
    return (
        variable.family.name,
        len(categories) or np.nan,
        categories[1] if len(categories) == 2 else None,
        1 - variable.n_observed / n_rows,
        np.nan if note else explained,
        note,
    )


def build_columns_table(schema: Schema, n_rows: int, tuning: TuningResult) -> pd.DataFrame:
    """Return a row for each column. `success` is the category whose odds a binary column models."""
    explained = np.full(len(schema.variables), np.nan)
    if tuning.best_trial and tuning.baseline_trial:
        best = np.bincount(schema.variable_indices, tuning.best_trial.column_losses)
        baseline = np.bincount(schema.variable_indices, tuning.baseline_trial.column_losses)
        explained = 1 - divide_or_default(best, baseline, np.nan)
    records: dict[int, tuple[Any, ...]] = {
        position: ("passthrough", np.nan, None, np.nan, np.nan, reason)
        for position, reason in schema.passthrough_reasons.items()
    }
    for variable, fraction in zip(schema.variables, explained, strict=True):
        records[variable.position] = _describe_variable(variable, n_rows, fraction)
    ordered_records = [records[position] for position in range(len(records))]
    return pd.DataFrame(ordered_records, index=schema.columns, columns=COLUMNS_TABLE_COLUMNS)


def compute_component_correlations(
    encoder: Encoder, interaction: Interaction, partition: Partition | None
) -> pd.DataFrame:
    """Correlate row covariates with the row scores, and column covariates with the loadings."""
    labels = []
    correlations = []
    for term in encoder.terms:
        if isinstance(term, ColumnCovariateTerm):
            features = term.feature_matrix[encoder.schema.table_order]
            components = interaction.right
        elif isinstance(term, RowCovariateTerm) and not isinstance(term, ProductTerm) and partition:
            features = term.features(partition)
            components = interaction.left
        else:
            continue
        labels += [(term.kind, feature.name) for feature in term.coding.features]
        correlations.append(_normalize_columns(features).T @ _normalize_columns(components))
    index = pd.MultiIndex.from_tuples(labels, names=["kind", "name"])
    return pd.DataFrame(np.concatenate(correlations), index, interaction.component_names)


def _normalize_columns(matrix: Array) -> Array:
    centred = matrix - matrix.mean(axis=0)
    return divide_or_default(centred, np.linalg.norm(centred, axis=0))
