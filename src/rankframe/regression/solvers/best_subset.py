"""Best-subset selection: the exact minimiser over all supports and ranks (Theorem 8.7)."""

from itertools import combinations, islice
from math import comb
from typing import NamedTuple

import numpy as np

from rankframe._utils.threads import raise_if_cancelled
from rankframe.errors import InputError
from rankframe.random_matrix import model_selection_penalty
from rankframe.regression.solvers.design import compute_compact_svd
from rankframe.regression.solvers.problem import Estimate, LeastSquaresProblem
from rankframe.regression.solvers.projection import Projection

# Every problem with at most this many predictors is solved.
MAX_GUARANTEED_PREDICTORS = 20
# Up to this many, a problem is solved if the bound leaves at most 2^20 supports.
MAX_PREDICTORS = 30
SUPPORTS_PER_BATCH = 4096


class _BestSupports(NamedTuple):
    """The best support of one size for each rank from 1, and its explained sum of squares."""

    supports: np.ndarray
    explained: np.ndarray


class SupportSearch:
    """Enumerates the supports of a size when a penalty first needs it, and caches the best."""

    def __init__(self, problem: LeastSquaresProblem) -> None:
        self.problem = problem
        basis, self._x = np.linalg.qr(problem.design.columns.T)
        projected_svd = compute_compact_svd(basis.T @ problem.y)
        # Rotating the responses changes no singular value, and leaves at most p responses.
        self._y = projected_svd.left * projected_svd.values
        self._max_explained_by_rank = np.cumsum(projected_svd.values**2)
        self._candidates = np.flatnonzero(problem.design.column_norms).tolist()
        self._best_by_size: dict[int, _BestSupports] = {}

    def _compute_explained(self, supports: np.ndarray) -> np.ndarray:
        """Return the explained sum of squares of each row of `supports`, at each rank from 1."""
        bases, factors = np.linalg.qr(self._x.T[supports].mT)
        pivots = np.abs(factors.diagonal(axis1=1, axis2=2))
        relative_pivots = pivots / self.problem.design.column_norms[supports]
        projected = bases.mT @ self._y
        if supports.shape[1] <= self._y.shape[1]:
            grams = projected @ projected.mT
        else:
            grams = projected.mT @ projected
        explained = np.linalg.eigvalsh(grams)[:, ::-1].cumsum(axis=1)
        # A collinear support explains no more than a subset of it, whose penalty is smaller.
        explained[relative_pivots.min(axis=1) < 1e-10] = -np.inf
        return explained

    def _find_best_supports(self, size: int) -> _BestSupports:
        if size in self._best_by_size:
            return self._best_by_size[size]
        rank_count = min(size, len(self._max_explained_by_rank))
        best_explained = np.full(rank_count, -np.inf)
        best_supports = np.zeros((rank_count, size), dtype=np.intp)
        supports = combinations(self._candidates, size)
        while batch := list(islice(supports, SUPPORTS_PER_BATCH)):
            raise_if_cancelled()
            batch_supports = np.array(batch)
            explained = self._compute_explained(batch_supports)
            batch_best = explained.max(axis=0)
            is_better = batch_best > best_explained
            best_supports[is_better] = batch_supports[explained.argmax(axis=0)][is_better]
            best_explained = np.maximum(best_explained, batch_best)
        self._best_by_size[size] = _BestSupports(best_supports, best_explained)
        return self._best_by_size[size]

    def _select_sizes(
        self, penalties_by_size: dict[int, np.ndarray], null_criterion: float
    ) -> list[int]:
        """Return the sizes that could beat forward selection, if they explained all that X does."""
        upper_bound = null_criterion
        selected: list[int] = []
        for penalties in penalties_by_size.values():
            supports = np.array(
                [[*selected, index] for index in self._candidates if index not in selected]
            )
            criteria = (penalties - self._compute_explained(supports)).min(axis=1)
            selected = supports[criteria.argmin()].tolist()
            upper_bound = min(upper_bound, criteria.min())
        upper_bound += 1e-12 * self.problem.null_loss
        sizes = [
            size
            for size, penalties in penalties_by_size.items()
            if (penalties - self._max_explained_by_rank[:size] <= upper_bound).any()
        ]
        support_count = sum(comb(len(self._candidates), size) for size in sizes)
        if support_count > 2**MAX_GUARANTEED_PREDICTORS:
            raise InputError(
                f"X has {self.problem.n_predictors} predictors, so the exhaustive search would "
                f"have to try {support_count:,} supports. Keep at most "
                f"{MAX_GUARANTEED_PREDICTORS} predictors, or use SparseLowRankRegression."
            )
        return sizes

    def select_model(self, penalty: float) -> tuple[Estimate, float]:
        """Return the minimiser of loss + `penalty` * `model_selection_penalty`, and that term."""
        problem = self.problem
        shape = problem.n_predictors, problem.n_responses
        ranks = np.arange(1, len(self._max_explained_by_rank) + 1)
        max_size = min(len(self._candidates), len(self._x)) if len(ranks) else 0
        penalties_by_size = {
            size: penalty * model_selection_penalty(ranks[:size], size, *shape)
            for size in range(1, max_size + 1)
        }
        # A criterion is the objective minus the null loss.
        best_penalty = penalty * float(model_selection_penalty(0, 0, *shape))
        best_criterion = best_penalty
        best_support = np.empty(0, dtype=np.intp)
        best_rank = 0
        for size in self._select_sizes(penalties_by_size, best_criterion):
            candidates = self._find_best_supports(size)
            criteria = penalties_by_size[size] - candidates.explained
            rank_index = int(criteria.argmin())
            if criteria[rank_index] < best_criterion:
                best_criterion = criteria[rank_index]
                best_penalty = penalties_by_size[size][rank_index]
                best_support = candidates.supports[rank_index]
                best_rank = rank_index + 1
        if not best_rank:
            return problem.build_zero_estimate(), best_penalty
        factors = Projection(problem.select_predictors(best_support)).compute_factors()
        estimate = factors.truncate_to_rank(best_rank)
        return Estimate(best_support[estimate.support], estimate.coef), float(best_penalty)
