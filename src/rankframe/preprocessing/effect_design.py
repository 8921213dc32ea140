"""Assembly of the solvers' `Design` from the terms and their effects.

The basis of a design has three consecutive sections, one per `Term.side`:

    "row"      the constant 1, then each row feature
    "level"    the constant 1, then each level feature; each once per model column
    "cell"     each cell feature
"""

from collections.abc import Collection, Sequence
from itertools import chain

import numpy as np
from scipy import sparse

from rankframe.loris.objective.design import Design
from rankframe.preprocessing.terms import Effect, Side, Term


def select_terms(terms: Sequence[Term], side: Side) -> list[Term]:
    """Return the terms that have features on `side`."""
    return [term for term in terms if term.side == side and term.n_features]


def build_design(
    terms: Sequence[Term],
    effects_by_term: Sequence[Sequence[Effect]],
    n_columns: int,
    absorbed_kinds: Collection[str],
) -> Design:
    """Effects of `absorbed_kinds` stay in the coefficient vector, but have no basis entries."""
    set_ids = _assign_exclusive_set_ids(select_terms(terms, "level"))
    n_row_features = 1 + sum(term.n_features for term in select_terms(terms, "row"))
    n_cell_features = sum(term.n_features for term in select_terms(terms, "cell"))
    basis_matrix = _build_basis_matrix(
        terms, effects_by_term, absorbed_kinds, n_row_features, len(set_ids), n_columns
    )
    effects = list(chain.from_iterable(effects_by_term))
    shifted_columns = np.array([effect.shifted_column for effect in effects], int)
    is_grouped = np.array([effect.is_grouped_with_previous for effect in effects], bool)
    return Design(
        n_columns,
        n_row_features,
        set_ids,
        n_cell_features,
        basis_matrix,
        shifted_columns,
        is_grouped,
    )


def _assign_exclusive_set_ids(level_terms: Sequence[Term]) -> tuple[int, ...]:
    """Number the level features, from the constant. Mutually exclusive ones get the same number."""
    set_ids = [0]
    for term in level_terms:
        first_id = len(set_ids)
        if term.is_exclusive:
            set_ids += [first_id] * term.n_features
        else:
            set_ids += range(first_id, first_id + term.n_features)
    return tuple(set_ids)


def _build_basis_matrix(
    terms: Sequence[Term],
    effects_by_term: Sequence[Sequence[Effect]],
    absorbed_kinds: Collection[str],
    n_row_features: int,
    n_level_features: int,
    n_columns: int,
) -> sparse.csc_array | None:
    """Return the map from effects to the basis, shape `(basis_size, n_effects)`, or None."""
    level_constant_start = n_row_features
    next_start = {
        "row": 1,
        "level": level_constant_start + n_columns,
        "cell": level_constant_start + n_level_features * n_columns,
    }
    indices_by_effect = []
    loadings_by_effect = []
    for term, effects in zip(terms, effects_by_term, strict=True):
        term_start = next_start[term.side]
        stride = n_columns if term.side == "level" else 1
        entries = slice(0) if term.kind in absorbed_kinds else slice(None)
        for effect in effects:
            if effect.feature is None:
                start = level_constant_start
            else:
                start = term_start + stride * effect.feature
            indices_by_effect.append(np.add(start, effect.columns)[entries])
            loadings_by_effect.append(effect.loadings[entries])
        next_start[term.side] += stride * term.n_features
    if not indices_by_effect:
        return None
    basis_size = next_start["cell"]
    index_pointers = np.cumsum([0, *map(len, indices_by_effect)])
    return sparse.csc_array(
        (np.concatenate(loadings_by_effect), np.concatenate(indices_by_effect), index_pointers),
        shape=(basis_size, len(indices_by_effect)),
    )
