"""What noise does to singular values, and the penalties and risk bounds that follow.

The model is Y = X A + E, with Y of m x T, X of m x p and rank q, and independent N(0, sigma^2)
noise. W is a matrix of independent N(0, 1) cells, and P projects on the range of X. Numbered
results are those of Giraud, *Introduction to High-Dimensional Statistics*, chapter 8.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special, stats

from rankframe._linalg.arrays import Array
from rankframe.errors import InputError

__all__ = [
    "concentration_bound",
    "concentration_radius",
    "davidson_szarek_bound",
    "fixed_rank_loss_bound",
    "fixed_rank_risk_bound",
    "marchenko_pastur",
    "model_selection_penalty",
    "net_bound",
    "net_gram_bound",
    "noise_level",
    "nuclear_norm_loss_bound",
    "nuclear_norm_penalty",
    "nuclear_norm_probability",
    "projected_noise_bound",
    "rank_penalty",
    "rank_selection_rate",
    "row_sparse_penalty",
    "row_sparse_rate",
    "sparse_low_rank_rate",
]

# The 99% quantile of the Tracy-Widom distribution, for a real Wishart matrix's largest eigenvalue.
_TRACY_WIDOM_99 = 2.02


class _MarchenkoPastur(stats.rv_continuous):
    """The Marchenko-Pastur distribution, of shape 0 < beta <= 1.

    It is the limit of the squared singular values of W / sqrt(m), for W of m x T and T / m = beta.
    Use `scale=sigma**2` for noise of another level.
    """

    def _argcheck(self, beta: Any) -> Any:
        return (beta > 0) & (beta <= 1)

    def _get_support(self, beta: Any) -> Any:  # type: ignore[override]
        return (1 - np.sqrt(beta)) ** 2, (1 + np.sqrt(beta)) ** 2

    def _compute_root(self, x: Any, beta: Any) -> Any:
        low, high = self._get_support(beta)
        return np.sqrt(np.maximum((x - low) * (high - x), 0))

    def _pdf(self, x: Any, beta: Any) -> Any:  # type: ignore[override]
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(x > 0, self._compute_root(x, beta) / (2 * np.pi * beta * x), np.inf)

    def _cdf(self, x: Any, beta: Any) -> Any:  # type: ignore[override]
        root = self._compute_root(x, beta)
        outer = (1 + beta) * np.arctan2(x - 1 - beta, root)
        inner = (1 - beta) * np.arctan2((1 + beta) * x - (1 - beta) ** 2, (1 - beta) * root)
        return np.clip(0.5 + (root + outer - inner) / (2 * np.pi * beta), 0, 1)

    def _ppf(self, q: Any, beta: Any) -> Any:  # type: ignore[override]
        # SciPy's default searches for one quantile at a time, which makes `rvs` very slow.
        low, high = self._get_support(beta)
        for _ in range(60):
            middle = (low + high) / 2
            below = self._cdf(middle, beta) < q
            low = np.where(below, middle, low)
            high = np.where(below, high, middle)
        return middle

    def _stats(self, beta: Any) -> Any:  # type: ignore[override]
        return np.ones_like(beta, dtype=float), beta, np.sqrt(beta), beta - 1


marchenko_pastur = _MarchenkoPastur(name="marchenko_pastur", shapes="beta")


def _compute_exponential_quantile(probability: float) -> float:
    if not 0 <= probability < 1:
        raise InputError(f"probability={probability!r} must be at least 0 and below 1.")
    return -float(np.log1p(-probability))


def davidson_szarek_bound[Size: (float, Array)](n_rows: Size, n_columns: Size) -> Size:
    """Bound the mean of the largest singular value of W (Lemma 8.3).

    Args:
        n_rows: m, the number of rows.
        n_columns: T, the number of columns.

    Returns:
        `sqrt(m) + sqrt(T)`.
    """
    return np.sqrt(n_rows) + np.sqrt(n_columns)


def concentration_radius(probability: float = 0.95) -> float:
    """Bound the one-sided deviation of the largest singular value of W from its mean.

    Args:
        probability: The probability with which the result holds.

    Returns:
        `sqrt(2 L)`, where `exp(-L) = 1 - probability`.
    """
    return np.sqrt(2 * _compute_exponential_quantile(probability))


def concentration_bound(n_rows: int, n_columns: int, probability: float = 0.95) -> float:
    """Bound the largest singular value of W, by Gaussian concentration.

    Args:
        n_rows: m, the number of rows.
        n_columns: T, the number of columns.
        probability: The probability with which the result holds.

    Returns:
        `davidson_szarek_bound` plus `concentration_radius`.
    """
    return davidson_szarek_bound(n_rows, n_columns) + concentration_radius(probability)


def projected_noise_bound(
    x_rank: int, n_responses: int, sigma: float = 1.0, probability: float | None = None
) -> float:
    """Bound the operator norm of PE.

    Args:
        x_rank: q, the rank of X.
        n_responses: T, the number of responses.
        sigma: The standard deviation of the noise.
        probability: The probability with which the result holds.

    Returns:
        A bound with the given probability, or on the mean if that is None.
    """
    return sigma * concentration_bound(x_rank, n_responses, probability or 0.0)


def net_bound(n_rows: int, n_columns: int, probability: float = 0.95) -> float:
    """Bound the largest singular value of W by a net of the sphere.

    Args:
        n_rows: m, the number of rows.
        n_columns: T, the number of columns.
        probability: The probability with which the result holds.

    Returns:
        A weaker bound than `concentration_bound`.
    """
    tail = 1 + _compute_exponential_quantile(probability)
    return np.sqrt(n_rows) + 5 * np.sqrt(n_columns) + tail / np.sqrt(n_columns)


def net_gram_bound(n_rows: int, n_columns: int, probability: float = 0.95) -> float:
    """Bound the operator norm of `W'W - mI` by a net of the sphere.

    Args:
        n_rows: m, the number of rows.
        n_columns: T, the number of columns.
        probability: The probability with which the result holds.

    Returns:
        The bound.
    """
    tail = 1 + _compute_exponential_quantile(probability)
    return 2 * np.sqrt(n_rows * (18 * n_columns + 8 * tail)) + 9 * n_columns + 4 * tail


def rank_penalty[Size: (float, Array)](
    x_rank: Size, n_responses: Size, sigma: float = 1.0, constant: float | None = None
) -> Size:
    """Compute the threshold on the squared singular values of PY (Theorem 8.5).

    By default K is the smallest value, and at least 1.1, that pure noise exceeds with a probability
    under 1% by the Tracy-Widom distribution. It is near 2 for the smallest matrices.

    Args:
        x_rank: q, the rank of X.
        n_responses: T, the number of responses.
        sigma: The standard deviation of the noise.
        constant: The theorem's constant K.

    Returns:
        `K (sqrt(T) + sqrt(q))^2 sigma^2`.
    """
    edge = davidson_szarek_bound(x_rank, n_responses)
    if constant is not None:
        return constant * (edge * sigma) ** 2
    relative_scale = (x_rank**-0.5 + n_responses**-0.5) ** (1 / 3) / edge
    return np.maximum(1 + _TRACY_WIDOM_99 * relative_scale, 1.1) * (edge * sigma) ** 2


def noise_level(
    singular_values: ArrayLike,
    shape: tuple[int, int],
    *,
    residual: float = 0.0,
    residual_dof: float = 0.0,
) -> float:
    """Estimate sigma from all the singular values of a low-rank matrix plus noise.

    The signal is taken to end at the last singular value that the smaller ones cannot explain as
    noise. Those then give sigma.

    Args:
        singular_values: All singular values of the matrix.
        shape: Its shape.
        residual: A further sum of squares of pure noise, to pool with theirs.
        residual_dof: The degrees of freedom of `residual`.

    Returns:
        The estimated standard deviation of the noise.
    """
    squares = np.sort(np.asarray(singular_values, dtype=float) ** 2)[::-1]
    if squares.shape != (min(shape),) or not np.isfinite(squares).all():
        raise InputError(f"Pass all {min(shape)} singular values of the {shape} matrix.")
    ranks = np.arange(len(squares) + 1)
    tails = residual + np.append(np.cumsum(squares[::-1])[::-1], 0)
    tails = np.maximum(tails, 1e-24 * tails[0])
    dofs = residual_dof + (shape[0] - ranks) * (shape[1] - ranks)
    ranks = ranks[1:][dofs[1:] > 0]
    # A few small singular values can be tiny by chance, so sigma is taken at an upper limit.
    limits = tails[ranks] / special.chdtri(dofs[ranks], 1 - np.minimum(1e-3 * dofs[ranks], 0.05))
    edges = rank_penalty(shape[0] - ranks + 1, shape[1] - ranks + 1)
    rank = ranks[squares[ranks - 1] > edges * limits].max(initial=0)
    return float(np.sqrt(tails[rank] / dofs[rank])) if dofs[rank] > 0 else 0.0


def row_sparse_penalty(
    n_predictors: int, n_responses: int, sigma: float = 1.0, probability: float = 0.95
) -> float:
    """Compute the group lasso's penalty for columns of X of norm 1 (Theorem 8.6).

    With the given probability it is at least 1.5 times the penalty that gives pure noise no row,
    as the theorem needs. For the l1 penalty, pass pT predictors and one response.

    Args:
        n_predictors: p, the number of predictors.
        n_responses: T, the number of responses.
        sigma: The standard deviation of the noise.
        probability: The probability with which the result holds.

    Returns:
        `3 sigma (sqrt(T) + sqrt(2 log(p) + 2 L))`, where `exp(-L) = 1 - probability`.
    """
    tail = np.log(n_predictors) + _compute_exponential_quantile(probability)
    return 3 * sigma * (np.sqrt(n_responses) + np.sqrt(2 * tail))


def nuclear_norm_penalty(
    x_norm: float, x_rank: int, n_responses: int, sigma: float = 1.0, constant: float = 1.1
) -> float:
    """Compute the nuclear norm's penalty (Theorem 8.8).

    Args:
        x_norm: The largest singular value of X.
        x_rank: q, the rank of X.
        n_responses: T, the number of responses.
        sigma: The standard deviation of the noise.
        constant: The theorem's constant K.

    Returns:
        `2 K x_norm (sqrt(T) + sqrt(q)) sigma`.
    """
    return 2 * constant * x_norm * projected_noise_bound(x_rank, n_responses, sigma)


def model_selection_penalty[Size: (float, Array)](
    rank: Size, n_selected: int, n_predictors: int, n_responses: int, sigma: float = 1.0
) -> Size:
    """Compute the penalty of a support and a rank. Theorem 8.7 multiplies it by K > 1.

    The prior pi of a support of k rows is proportional to `exp(-k) / binom(p, k)`.

    Args:
        rank: r, the rank.
        n_selected: k, the number of non-zero rows of A.
        n_predictors: p, the number of predictors.
        n_responses: T, the number of responses.
        sigma: The standard deviation of the noise.

    Returns:
        `sigma^2 (sqrt(r) (sqrt(T) + sqrt(k)) + sqrt(2 log(1 / pi)))^2`.
    """
    log_support_count = -np.log(n_predictors + 1) - special.betaln(
        n_predictors - n_selected + 1, n_selected + 1
    )
    negative_log_prior = (
        n_selected + log_support_count + np.log(np.expm1(-n_predictors - 1) / np.expm1(-1))
    )
    size = np.sqrt(rank) * davidson_szarek_bound(n_selected, n_responses)
    return (sigma * (size + np.sqrt(2 * negative_log_prior))) ** 2


def fixed_rank_loss_bound(rank: int, noise_norm: float, bias: float = 0.0) -> float:
    """Bound the loss `|X(A_r - A)|^2` at rank r, for every realisation (Proposition 8.2).

    Args:
        rank: r, the rank.
        noise_norm: The operator norm of PE.
        bias: The squared distance of XA from rank r.

    Returns:
        `9 bias + 12 r |PE|^2`.
    """
    return 9 * bias + 12 * rank * noise_norm**2


def fixed_rank_risk_bound(
    rank: int, x_rank: int, n_responses: int, sigma: float = 1.0, bias: float = 0.0
) -> float:
    """Bound the mean of the loss at rank r (Corollary 8.4).

    Args:
        rank: r, the rank.
        x_rank: q, the rank of X.
        n_responses: T, the number of responses.
        sigma: The standard deviation of the noise.
        bias: The squared distance of XA from rank r.

    Returns:
        `9 bias + 36 r (sqrt(q) + sqrt(T))^2 sigma^2`.
    """
    noise_norm = np.sqrt(3) * projected_noise_bound(x_rank, n_responses, sigma)
    return fixed_rank_loss_bound(rank, noise_norm, bias)


def rank_selection_rate(
    rank: int, x_rank: int, n_responses: int, sigma: float = 1.0, bias: float = 0.0
) -> float:
    """Compute the risk of rank selection, up to a constant (Theorem 8.5).

    Args:
        rank: r, the rank.
        x_rank: q, the rank of X.
        n_responses: T, the number of responses.
        sigma: The standard deviation of the noise.
        bias: The squared distance of XA from rank r.

    Returns:
        `bias + r (T + q) sigma^2`.
    """
    return bias + rank * (n_responses + x_rank) * sigma**2


def row_sparse_rate(
    n_selected: int, n_predictors: int, n_responses: int, sigma: float = 1.0
) -> float:
    """Compute the group lasso's loss, up to a factor that depends on X (Theorem 8.6).

    Args:
        n_selected: k, the number of non-zero rows of A.
        n_predictors: p, the number of predictors.
        n_responses: T, the number of responses.
        sigma: The standard deviation of the noise.

    Returns:
        `k (T + log(p)) sigma^2`.
    """
    return n_selected * (n_responses + np.log(n_predictors)) * sigma**2


def sparse_low_rank_rate(
    rank: int, n_selected: int, n_predictors: int, n_responses: int, sigma: float = 1.0
) -> float:
    """Compute the risk of model selection, up to a constant (Theorem 8.7).

    Args:
        rank: r, the rank.
        n_selected: k, the number of non-zero rows of A.
        n_predictors: p, the number of predictors.
        n_responses: T, the number of responses.
        sigma: The standard deviation of the noise.

    Returns:
        `(r (T + k) + k log(e p / k)) sigma^2`.
    """
    search_cost = n_selected * np.log(np.e * n_predictors / max(n_selected, 1))
    return (rank * (n_responses + n_selected) + search_cost) * sigma**2


def nuclear_norm_loss_bound(
    rank: int,
    condition: float,
    x_rank: int,
    n_responses: int,
    sigma: float = 1.0,
    constant: float = 1.1,
    bias: float = 0.0,
) -> float:
    """Bound the loss under `nuclear_norm_penalty` (Theorem 8.8).

    The bound holds with `nuclear_norm_probability`.

    Args:
        rank: r, the rank.
        condition: c, the largest singular value of X over its smallest non-zero one.
        x_rank: q, the rank of X.
        n_responses: T, the number of responses.
        sigma: The standard deviation of the noise.
        constant: The theorem's constant K.
        bias: The squared distance of XA from rank r.

    Returns:
        `bias + (1 + sqrt(2))^2 K^2 c^2 (sqrt(T) + sqrt(q))^2 sigma^2 r`.
    """
    noise_norm = projected_noise_bound(x_rank, n_responses, sigma)
    return bias + rank * ((1 + np.sqrt(2)) * constant * condition * noise_norm) ** 2


def nuclear_norm_probability(x_rank: int, n_responses: int, constant: float = 1.1) -> float:
    """Bound from below the probability that `nuclear_norm_loss_bound` holds.

    Args:
        x_rank: q, the rank of X.
        n_responses: T, the number of responses.
        constant: The theorem's constant K.

    Returns:
        `1 - exp(-(K - 1)^2 (T + q) / 2)`.
    """
    return -np.expm1(-(max(constant - 1, 0) ** 2) * (n_responses + x_rank) / 2)
