"""The state-space model of counts as an `ImputationModel`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block
from rankframe._linalg.storage import get_cell_indices
from rankframe.count_model.design import (
    DesignEffect,
    GlobalEffects,
    SiteDesign,
    Sites,
    build_site_design,
)
from rankframe.count_model.hyperparameters import HYPERPARAMETERS
from rankframe.count_model.model import CountModel
from rankframe.count_model.predictive import ChunkedPredictive, PosteriorPredictive
from rankframe.count_model.training import fit_count_model
from rankframe.impute.protocol import BlockSampler, ImputationModelName, Prediction, Sampler
from rankframe.loris.model_selection.convex_fit import ConvexFit
from rankframe.loris.objective.design import BasisCoefficients, compute_link_values
from rankframe.loris.objective.families import Poisson
from rankframe.loris.objective.timeline import Timeline
from rankframe.loris.solvers.problem import ColumnParameters
from rankframe.loris.solvers.rows import resolve_row_parameters
from rankframe.preprocessing.encoder import Encoder
from rankframe.preprocessing.terms import (
    ColumnSpecificSlopeTerm,
    CovariateTerm,
    Effect,
    GroupTerm,
    Term,
)

# A block's first row feature and its first by-column feature are both the constant 1.
CONSTANT_FEATURE = 0


class _EncodedTerm(NamedTuple):
    """A term of the encoder, with its location in the convex fit and in the blocks."""

    term: Term
    effects: list[Effect]
    coefficient_indices: slice
    """Its entries of the convex fit's vector of effects."""
    first_feature: int
    """The index of its first feature among a block's features of the same side."""

    def get_feature_index(self, effect: Effect) -> int:
        return CONSTANT_FEATURE if effect.feature is None else self.first_feature + effect.feature


def _iter_encoded_terms(encoder: Encoder, first_coefficient: int) -> Iterator[_EncodedTerm]:
    """Yield the terms that have effects, except those that unpenalised effects absorb."""
    next_feature = {"row": CONSTANT_FEATURE + 1, "level": CONSTANT_FEATURE + 1, "cell": 0}
    start = first_coefficient
    for term in encoder.terms:
        effects = list(term.effects(encoder.schema))
        stop = start + len(effects)
        if effects and term.kind not in encoder.absorbed_kinds:
            yield _EncodedTerm(term, effects, slice(start, stop), next_feature[term.side])
        next_feature[term.side] += term.n_features
        start = stop


def _is_common_covariate_term(term: Term) -> bool:
    """Whether the term is of row, column or cell covariates or products, shared by all columns."""
    return isinstance(term, CovariateTerm) and not isinstance(term, ColumnSpecificSlopeTerm)


def _is_dense_group_term(term: Term) -> bool:
    return isinstance(term, GroupTerm) and term.side == "level"


class _CovariateEffects(NamedTuple):
    """The effects that the count model estimates, and where a block has their features."""

    effects: list[DesignEffect]
    site_feature_indices: list[int]
    """Each effect's index among the row features followed by the by-column features."""
    visit_feature_indices: list[int]
    """Each visit feature's index among the cell features."""


def _convert_covariate_terms(
    terms: list[_EncodedTerm], column_order: Array, row_feature_count: int
) -> _CovariateEffects:
    effects = []
    site_feature_indices = []
    visit_feature_indices: list[int] = []
    for encoded in terms:
        for effect in sorted(encoded.effects, key=encoded.get_feature_index):
            component = (encoded.term.kind, effect.source)
            feature_index = encoded.get_feature_index(effect)
            if encoded.term.side == "row":
                effects.append(DesignEffect(component, time_profile=np.ones(len(column_order))))
                site_feature_indices.append(feature_index)
            elif encoded.term.side == "level":
                loadings = np.zeros(len(column_order))
                loadings[effect.columns] = effect.loadings
                effects.append(DesignEffect(component, time_profile=loadings[column_order]))
                site_feature_indices.append(row_feature_count + feature_index)
            else:
                visit_index = len(visit_feature_indices)
                effects.append(DesignEffect(component, visit_feature_index=visit_index))
                site_feature_indices.append(CONSTANT_FEATURE)
                visit_feature_indices.append(feature_index)
    return _CovariateEffects(effects, site_feature_indices, visit_feature_indices)


def _sort_timeline(timeline: Timeline) -> tuple[Timeline, Array]:
    """Return the timeline in chronological order, and the permutation of the columns."""
    if timeline.months is None:
        order = np.argsort(timeline.years, kind="stable")
        return Timeline(timeline.years[order]), order
    order = np.lexsort([timeline.months, timeline.years])
    return Timeline(timeline.years[order], timeline.months[order]), order


@dataclass(frozen=True)
class BlockReader:
    """Converts a block to the count model's sites.

    The count model estimates the covariates' effects again, and the first grouping with dense
    features defines its regions. All other effects keep their convex estimates, in the offset.
    """

    design: SiteDesign
    column_order: Array
    """The block's columns in chronological order."""
    fixed_coefficients: BasisCoefficients
    """The effects that are part of the offset."""
    site_feature_indices: Array
    """Each effect's index among the row features followed by the by-column features."""
    visit_feature_indices: Array
    """Each visit feature's index among the cell features."""
    region_feature_indices: Array
    """Each region's indicator among the by-column features. Region 0 is the rows of no group."""

    @classmethod
    def from_convex_fit(cls, convex_fit: ConvexFit, encoder: Encoder) -> Self:
        convex_design = convex_fit.problem.design
        terms = list(_iter_encoded_terms(encoder, convex_design.alpha_slice.start))
        covariate_terms = [encoded for encoded in terms if _is_common_covariate_term(encoded.term)]
        region_term = next(
            (encoded for encoded in terms if _is_dense_group_term(encoded.term)), None
        )

        fixed_effects = np.zeros(convex_design.size)
        for encoded in terms:
            if encoded is not region_term and not _is_common_covariate_term(encoded.term):
                indices = encoded.coefficient_indices
                fixed_effects[indices] = convex_fit.solution.iterate.effects[indices]
        region_features = np.arange(0)
        if region_term is not None:
            region_features = region_term.first_feature + np.arange(region_term.term.n_features)

        column_indices = np.arange(float(convex_design.n_columns))
        timeline, order = _sort_timeline(convex_fit.config.timeline or Timeline(column_indices))
        covariates = _convert_covariate_terms(covariate_terms, order, convex_design.n_row_features)
        # All row covariates have one profile, and so have all products with one column covariate.
        design = build_site_design(
            timeline, covariates.effects, len(region_features) + 1, should_merge_profiles=True
        )
        if convex_fit.config.timeline is None:
            design = design.to_unordered()
        return cls(
            design=design,
            column_order=order,
            fixed_coefficients=convex_design.expand_effects(fixed_effects),
            site_feature_indices=np.array(covariates.site_feature_indices, int),
            visit_feature_indices=np.array(covariates.visit_feature_indices, int),
            region_feature_indices=region_features,
        )

    def with_added_slopes(self, slopes: Array) -> Self:
        """Add columns x by-column features to the fixed coefficients."""
        fixed = self.fixed_coefficients
        return replace(self, fixed_coefficients=replace(fixed, by_column=fixed.by_column + slopes))

    def __call__(self, block: Block) -> Sites:
        layout = block.layout

        def to_table(cells: Array) -> Array:
            return layout.to_matrix(np.asarray(cells, float))[:, self.column_order]

        offset = compute_link_values(
            block,
            self.fixed_coefficients,
            np.zeros(layout.n_rows),
            np.zeros((layout.n_rows, 0)),
            np.zeros((layout.n_columns, 0)),
        )
        visit_tables = [
            to_table(block.cell_features[:, [index]].toarray().reshape(layout.shape))
            for index in self.visit_feature_indices
        ]
        visit_features = np.reshape(visit_tables, (-1, layout.n_rows, layout.n_columns))
        features = np.hstack([block.row_features, block.by_column_features])
        region_indicators = block.by_column_features[:, self.region_feature_indices]
        sites = Sites(
            counts=to_table(block.values * (block.user_weights > 0)),
            weights=to_table(block.user_weights),
            offset=to_table(offset),
            features=features[:, self.site_feature_indices],
            visit_features=visit_features.transpose(1, 2, 0),
            regions=(region_indicators @ np.arange(1, self.design.n_regions)).astype(int),
        )
        return self.design.add_mundlak_terms(sites)

    def to_cells(self, block: Block, table: Array) -> Array:
        """Convert sites x chronological columns to the block's cell array."""
        rows, columns = get_cell_indices(block.layout)
        return table[rows, np.argsort(self.column_order)[columns]]


def _sum_row_moments(
    block: Block, rows: Array | None, model: ColumnParameters
) -> tuple[None, Array]:
    """Sum the outer products of [by-column features, factor scores] over the non-empty rows."""
    scores = resolve_row_parameters(block, rows, model)[:, :-1]
    vectors = np.c_[block.by_column_features, scores][~block.is_empty_row]
    return None, vectors.T @ vectors


def _decompose_interaction(convex_fit: ConvexFit, has_slopes: bool) -> tuple[Array, Array]:
    """Split the convex interaction L into slopes on the by-column features, and a remainder.

    The penalties leave much in L that the covariates could predict for a new site, so the factor
    scores are regressed on them with a ridge penalty.

    Returns:
        The slopes, columns x by-column features, which are 0 unless `has_slopes`; and the loadings
        of the remainder's L'L / n, columns x rank, inflated to offset the penalty's shrinkage.
    """
    point = convex_fit.solution.iterate
    feature_count = len(convex_fit.problem.design.by_column_set_ids)
    _, moments = convex_fit.problem.blocks.map(
        _sum_row_moments, point.row_parameters, convex_fit.column_parameters
    )
    gram = moments[:feature_count, :feature_count]
    cross_products = moments[:feature_count, feature_count:]
    if not has_slopes:
        cross_products = np.zeros_like(cross_products)
    row_count = gram[CONSTANT_FEATURE, CONSTANT_FEATURE]
    ridge = np.diag(gram.diagonal() * feature_count / row_count + 1e-12)
    score_slopes = np.linalg.solve(gram + ridge, cross_products)

    residual_moments = moments[feature_count:, feature_count:] - cross_products.T @ score_slopes
    eigenvalues, eigenvectors = np.linalg.eigh(residual_moments)
    variances = HYPERPARAMETERS.convex_variance_inflation * eigenvalues.clip(0) / row_count
    remainder = point.loadings @ eigenvectors * np.sqrt(variances)
    left_vectors, singular_values, _ = np.linalg.svd(remainder, full_matrices=False)
    loadings = (left_vectors * singular_values)[:, : HYPERPARAMETERS.max_convex_components]
    return point.loadings @ score_slopes.T, loadings


@dataclass(frozen=True)
class StateSpaceModel:
    """It contains no per-row data, so it also serves as the `Predictor`."""

    reader: BlockReader
    count_model: CountModel
    name: ClassVar[ImputationModelName] = "state-space"

    @classmethod
    def fit(cls, convex_fit: ConvexFit, encoder: Encoder) -> Self:
        reader = BlockReader.from_convex_fit(convex_fit, encoder)
        loadings = None
        if convex_fit.config.timeline is None:
            has_slopes = encoder.has_effects(ColumnSpecificSlopeTerm.kind)
            slopes, loadings = _decompose_interaction(convex_fit, has_slopes)
            reader = reader.with_added_slopes(slopes)
        blocks = convex_fit.folds.full_problem.blocks
        count_model, _ = fit_count_model(blocks, reader, reader.design, loadings)
        return cls(reader, count_model)

    def fit_predictor(self, *, for_new_rows: bool) -> Self:
        return self

    def fit_sampler(self, seed: int) -> Sampler:
        return Sampler(self.count_model.effects_posterior.draw, self._prepare_block)

    def predict(self, block: Block, rows: Array | None, model: ColumnParameters) -> Prediction:
        sites = self.reader(block)
        means = [
            PosteriorPredictive(sites[chunk], self.count_model, is_joint=False).means
            for chunk in sites.split_into_slices()
        ]
        return Prediction(Poisson().link(self.reader.to_cells(block, np.concatenate(means))))

    def _prepare_block(self, block: Block) -> BlockSampler:
        predictive = ChunkedPredictive(self.reader(block), self.count_model)

        def draw_cells(global_effects: GlobalEffects, rng: np.random.Generator) -> Array:
            return self.reader.to_cells(block, predictive.draw_completed_table(global_effects, rng))

        return draw_cells
