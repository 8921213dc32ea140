"""Fitting of the `Encoder`, in passes over all partitions of a dataset."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import add_sums
from rankframe._utils.messages import format_labels
from rankframe.errors import InputError
from rankframe.loris.solvers.problem import Problem
from rankframe.preprocessing.covariates import (
    CELL_COVARIATE,
    COLUMN_COVARIATE,
    ROW_COVARIATE,
    CovariateNote,
    FeatureCoding,
    fit_feature_coding,
)
from rankframe.preprocessing.dataset import Dataset, Partition
from rankframe.preprocessing.encoder import Encoder
from rankframe.preprocessing.family_inference import SchemaOptions, infer_schema
from rankframe.preprocessing.panel import Panel
from rankframe.preprocessing.profile import (
    TableProfile,
    compute_profile,
    merge_profiles,
    sort_categories,
)
from rankframe.preprocessing.schema import Schema
from rankframe.preprocessing.sentinels import SentinelCounts, count_sentinels, warn_about_sentinels
from rankframe.preprocessing.terms import (
    MAX_DENSE_GROUPS,
    CellCovariateTerm,
    ColumnCovariateTerm,
    ColumnSpecificSlopeTerm,
    DictionaryTerm,
    GroupTerm,
    ProductTerm,
    RowCovariateTerm,
    Term,
)

# For the memory check: a sparse cell also stores its indices, so it counts as several dense cells.
SPARSE_CELL_SIZE_FACTOR = 3


def fit_encoder(
    dataset: Dataset,
    options: SchemaOptions,
    *,
    column_covariates: Any,
    products: Any,
    terms: Iterable[Term],
    absorbed_kinds: frozenset[str],
    has_groups: bool,
    time_column: Hashable | None,
    covariate_effects: str,
) -> tuple[Encoder, TableProfile]:
    """Infer the schema and build the terms. Returns the encoder and the profile of the table.

    `column_covariates`, `products`, `terms` and `covariate_effects` are the arguments of `Loris`.
    """
    profiles = _profile_dataset(dataset, options.find_multinomial_positions(dataset.roles.columns))
    schema = infer_schema(profiles.table, options, is_cells=dataset.is_cells)
    n_columns = len(schema.variable_indices)
    _warn_about_dataset_sentinels(dataset, profiles, schema)

    row_coding, cell_coding = _fit_codings(dataset, profiles, options.should_standardize)
    column_term = _fit_column_term(dataset, column_covariates, schema, options.should_standardize)
    dictionary_names: tuple[str, ...] = ()
    if options.has_common_effects:
        dictionary_names = dataset.map_partitions(_get_dictionary_names)[0]
    product_term = _build_product_term(products, row_coding, column_term)
    group_terms = _fit_group_terms(dataset, n_columns) if has_groups else []

    if covariate_effects == "auto":
        covariate_effects = "common" if schema.has_common_scale else "by_column"
        if covariate_effects == "by_column" and profiles.row_covariates is not None:
            row_coding, covariate_group_terms = _convert_large_categoricals_to_groups(
                row_coding, profiles.row_covariates, n_columns
            )
            group_terms += covariate_group_terms
    row_term_type = RowCovariateTerm if covariate_effects == "common" else ColumnSpecificSlopeTerm

    panel = None
    if not dataset.is_cells:
        panel = Panel.from_groups(group_terms, profiles.table, time_column)
    all_terms = (
        row_term_type(row_coding),
        column_term,
        product_term,
        *group_terms,
        CellCovariateTerm(cell_coding),
        DictionaryTerm(dictionary_names),
        *terms,
    )
    return Encoder(schema, all_terms, absorbed_kinds, panel), profiles.table


def build_problem(dataset: Dataset, encoder: Encoder, profile: TableProfile) -> Problem:
    """Encode the dataset as the optimisation problem of the solvers."""
    schema = encoder.schema
    if dataset.is_cells:
        n_cells = SPARSE_CELL_SIZE_FACTOR * schema.gather_attribute("n_observed").sum()
    else:
        n_cells = profile.n_rows * len(schema.variable_indices)
    n_cell_features = sum(
        len(coding.features) for coding in encoder.codings if coding.kind == CELL_COVARIATE
    )
    encode_partition = partial(encoder.build_blocks, profile=profile)
    blocks = dataset.build_blocks(encode_partition, n_cells * (1 + n_cell_features))
    problem = Problem(blocks, schema.likelihood, encoder.design)
    if problem.totals.cell_count == 0:
        raise InputError("Every observed cell has weight 0. Give some a positive weight.")
    return problem


class _DatasetProfiles(NamedTuple):
    table: TableProfile
    row_covariates: TableProfile | None
    cell_covariates: TableProfile | None
    """At the observed cells only."""


def _profile_partition(partition: Partition, categorical_positions: set[int]) -> _DatasetProfiles:
    row_covariates = partition.row_covariates
    cell_covariates = partition.get_observed_cell_covariates()
    return _DatasetProfiles(
        compute_profile(partition.table, categorical_positions),
        None if row_covariates is None else compute_profile(row_covariates),
        None if cell_covariates is None else compute_profile(cell_covariates),
    )


def _profile_dataset(dataset: Dataset, categorical_positions: set[int]) -> _DatasetProfiles:
    partition_profiles = dataset.map_partitions(_profile_partition, categorical_positions)
    tables, row_covariates, cell_covariates = zip(*partition_profiles, strict=True)
    return _DatasetProfiles(
        merge_profiles(tables),
        None if row_covariates[0] is None else merge_profiles(row_covariates),
        None if cell_covariates[0] is None else merge_profiles(cell_covariates),
    )


def _count_table_sentinels(partition: Partition, positions: Array) -> SentinelCounts:
    return count_sentinels(partition.table, positions)


def _count_covariate_sentinels(partition: Partition, positions: Array) -> SentinelCounts:
    assert partition.row_covariates is not None
    return count_sentinels(partition.row_covariates, positions)


def _warn_about_dataset_sentinels(
    dataset: Dataset, profiles: _DatasetProfiles, schema: Schema
) -> None:
    warn_about_sentinels(
        profiles.table,
        lambda positions: add_sums(dataset.map_partitions(_count_table_sentinels, positions)),
        schema.table_positions,
        is_pooled=schema.has_common_scale,
    )
    if profiles.row_covariates is not None:
        warn_about_sentinels(
            profiles.row_covariates,
            lambda positions: add_sums(
                dataset.map_partitions(_count_covariate_sentinels, positions)
            ),
        )


def _compute_fingerprints(
    partition: Partition, row_coding: FeatureCoding, cell_coding: FeatureCoding
) -> tuple[Array, Array]:
    first_cell = partition.first_row * partition.table.shape[1]
    return (
        row_coding.compute_fingerprints(partition.row_covariates, partition.first_row),
        cell_coding.compute_fingerprints(partition.get_observed_cell_covariates(), first_cell),
    )


def _fit_codings(
    dataset: Dataset, profiles: _DatasetProfiles, should_standardize: bool
) -> tuple[FeatureCoding, FeatureCoding]:
    """Fit the codings of the row covariates and the cell covariates, without duplicate features."""
    row_coding = fit_feature_coding(ROW_COVARIATE, profiles.row_covariates, should_standardize)
    cell_coding = fit_feature_coding(CELL_COVARIATE, profiles.cell_covariates, should_standardize)
    if not (row_coding.features or cell_coding.features):
        return row_coding, cell_coding
    row_fingerprints, cell_fingerprints = add_sums(
        dataset.map_partitions(_compute_fingerprints, row_coding, cell_coding)
    )
    return (
        row_coding.drop_duplicate_features(row_fingerprints),
        cell_coding.drop_duplicate_features(cell_fingerprints),
    )


def _fit_column_term(
    dataset: Dataset, column_covariates: Any, schema: Schema, should_standardize: bool
) -> ColumnCovariateTerm:
    # The model columns of a one-hot variable all get the covariates of its table column.
    positions, inverse = np.unique(schema.table_positions, return_inverse=True)
    frame = dataset.align_to_columns(column_covariates, "The column covariates", positions)
    if frame is None:
        return ColumnCovariateTerm(FeatureCoding(COLUMN_COVARIATE), np.zeros((len(inverse), 0)))
    frame = frame.iloc[positions]
    profile = compute_profile(frame)
    warn_about_sentinels(profile, partial(count_sentinels, frame))
    coding = fit_feature_coding(COLUMN_COVARIATE, profile, should_standardize)
    coding = coding.drop_duplicate_features(coding.compute_fingerprints(frame, 0))
    return ColumnCovariateTerm(coding, coding.encode_frame(frame, len(positions))[inverse])


def _get_dictionary_names(partition: Partition) -> tuple[str, ...]:
    return () if partition.dictionary is None else partition.dictionary.names


def _list_group_labels(partition: Partition) -> list[pd.Series]:
    """Return the distinct labels of each grouping variable."""
    if partition.groups is None:
        return []
    return [column.dropna().drop_duplicates() for _, column in partition.groups.items()]


def _fit_group_terms(dataset: Dataset, n_columns: int) -> list[GroupTerm]:
    terms = []
    for labels_by_partition in zip(*dataset.map_partitions(_list_group_labels), strict=True):
        labels = pd.concat(labels_by_partition).drop_duplicates()
        unit_counts = pd.Series(1, pd.Index(labels.astype(object)))
        categories = sort_categories(unit_counts, labels_by_partition[0].dtype)
        terms.append(GroupTerm(labels.name, tuple(categories), n_columns))
    return terms


def _convert_large_categoricals_to_groups(
    coding: FeatureCoding, profile: TableProfile, n_columns: int
) -> tuple[FeatureCoding, list[GroupTerm]]:
    """Replace row covariates with many categories by row groups.

    Both have one effect per category and column, but the features of many groups are sparse.
    """
    group_terms = []
    notes = list(coding.notes)
    for position, counts in profile.category_counts.items():
        name = profile.columns[position]
        if name not in coding.categories or counts is None or len(counts) <= MAX_DENSE_GROUPS:
            continue
        categories = tuple(sort_categories(counts, profile.dtypes[position]))
        group_terms.append(GroupTerm(name, categories, n_columns, is_covariate=True))
        description = f"has {len(categories)} levels, and is taken as row groups"
        notes.append(CovariateNote(ROW_COVARIATE, name, description))
    group_names = {term.name for term in group_terms}
    features = tuple(feature for feature in coding.features if feature.covariate not in group_names)
    return replace(coding, features=features, notes=tuple(notes)), group_terms


def _build_product_term(
    products: Any, row_coding: FeatureCoding, column_term: ColumnCovariateTerm
) -> ProductTerm:
    pairs = _resolve_feature_pairs(products, row_coding, column_term.coding)
    row_indices = sorted({row_index for row_index, _ in pairs})
    row_features = tuple(row_coding.features[index] for index in row_indices)
    coding = FeatureCoding(ROW_COVARIATE, row_features, categories=row_coding.categories)
    renumbered_pairs = tuple((row_indices.index(row), column) for row, column in pairs)
    return ProductTerm(coding, column_term, renumbered_pairs)


def _resolve_feature_pairs(
    products: Any, row_coding: FeatureCoding, column_coding: FeatureCoding
) -> Sequence[tuple[int, int]]:
    """Return distinct pairs of a row and a column feature index.

    `products` is True for all pairs, one pair of covariate names, or a sequence of such pairs.
    """
    if products is True:
        return list(product(range(len(row_coding.features)), range(len(column_coding.features))))
    name_pairs = list(products or ())
    if name_pairs and not isinstance(name_pairs[0], tuple | list):
        name_pairs = [name_pairs]
    if any(not isinstance(pair, tuple | list) or len(pair) != 2 for pair in name_pairs):
        raise InputError(
            f"products must be pairs of a row and a column covariate, or True, not {products!r}."
        )
    index_pairs: list[tuple[int, int]] = []
    for row_name, column_name in name_pairs:
        row_indices = _find_feature_indices(row_coding, row_name)
        column_indices = _find_feature_indices(column_coding, column_name)
        index_pairs += product(row_indices, column_indices)
    return list(dict.fromkeys(index_pairs))


def _find_feature_indices(coding: FeatureCoding, name: Hashable) -> list[int]:
    """Return the features of the covariate `name`, which are none if it was dropped."""
    if name not in coding.input_names:
        valid_names = format_labels(dict.fromkeys(feature.covariate for feature in coding.features))
        raise InputError(
            f"A product names the {coding.kind} {name!r}, but there are: {valid_names or 'none'}."
        )
    return [index for index, feature in enumerate(coding.features) if feature.covariate == name]
