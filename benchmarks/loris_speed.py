"""The whole `fit` call beside each peer, in one run, on the yardstick's problems.

python benchmarks/loris_speed.py [counts] [large-counts] [dense] [large-dense] [sparse] [high-rank]
    [other-counts] [other-dense] [other-sparse]

The peers are told the rank, and rankframe is not. Objectives are computed here.
"""

import sys
import tracemalloc

import numpy as np
import yardstick
from common import run_r_with_arrays, time_call
from scipy import sparse
from scipy.special import kl_div

import rankframe as rf

NO_EFFECTS = {
    "row_effects": None,
    "column_effects": None,
    "fit_intercept": False,
    "standardize": False,
}


def report_timing(name, seconds, value, our_seconds=None, note=""):
    ratio = f"{seconds / our_seconds:7.1f}x ours" if our_seconds else " " * 13
    print(f"  {name:32}{seconds:9.3f} s {ratio}  objective {value:16,.1f}  {note}", flush=True)


def compute_nuclear_norm(left, right):
    return np.linalg.svd(
        np.linalg.qr(left, mode="r") @ np.linalg.qr(right, mode="r").T, compute_uv=False
    ).sum()


def benchmark_counts(n_sites, penalty, n_years=30):
    table = yardstick.bird_counts(n_sites, n_years)
    observed_mask = ~np.isnan(table)
    print(f"Poisson, {n_sites:,} x {n_years}, free row and column effects")

    def compute_objective(x, interaction):
        return kl_div(
            table[observed_mask], np.exp(x[observed_mask])
        ).sum() + penalty * np.linalg.norm(interaction, "nuc")

    model = rf.Loris(
        "poisson", interaction_penalty=penalty, row_effects="free", column_effects="free"
    )
    our_seconds, _ = time_call(lambda: model.fit(table), 7)
    decomposition = model.interaction_
    value = compute_objective(
        model.fitted("link"),
        decomposition.left * decomposition.singular_values @ decomposition.right.T,
    )
    report_timing(
        "rankframe", our_seconds, value, note=f"rank {decomposition.rank}, gap {model.gap_:.0e}"
    )
    # lori fails without a covariate, so it gets one that is 0. Its loss is a sum, like ours.
    script = (
        f"Y <- matrix(y, {n_sites}); Y[is.nan(Y)] <- NA; seconds <- system.time(f <- lori(Y, "
        f"cov=matrix(0, length(Y), 1), lambda1={penalty}, lambda2=0, "
        "rank.max=10, algo='mcgd'))[[3]];"
        "out <- list(X=f$X, L=f$theta)"
    )
    seconds, outputs = run_r_with_arrays("lori", {"y": table}, script)
    if seconds:
        report_timing(
            "lori (mcgd)",
            seconds,
            compute_objective(*(outputs[k].reshape(table.shape, order="F") for k in "XL")),
            our_seconds,
        )


def benchmark_gaussian(n, p, rank, fraction, penalty, max_rank):
    rows, columns, values = yardstick.gaussian_cells(n, p, rank, fraction)
    print(f"Gaussian, {n:,} x {p:,}, {fraction:.0%} observed, penalty {penalty}")

    def compute_objective(left, right):
        chunks = np.array_split(np.arange(len(rows)), 200)
        errors = (
            values[c] - np.einsum("ik,ik->i", left[rows[c]], right[columns[c]]) for c in chunks
        )
        return sum(error @ error for error in errors) / 2 + penalty * compute_nuclear_norm(
            left, right
        )

    model = rf.Loris("gaussian", interaction_penalty=penalty, **NO_EFFECTS)
    is_sparse = fraction < 0.5
    if is_sparse:
        table = rf.Cells(rows, columns, values, (n, p))
    else:
        table = np.full((n, p), np.nan)
        table[rows, columns] = values
    our_seconds, _ = time_call(lambda: model.fit(table), 7 if n * p * max_rank < 1e8 else 3)
    decomposition = model.interaction_
    note = ""
    if n * p > 1e7 and not is_sparse:
        tracemalloc.start()
        rf.Loris(**model.get_params()).fit(table)
        note = f", peak {1 + tracemalloc.get_traced_memory()[1] / table.nbytes:.1f} x the table"
        tracemalloc.stop()
    value = compute_objective(
        decomposition.left * decomposition.singular_values, decomposition.right
    )
    report_timing(
        "rankframe",
        our_seconds,
        value,
        note=f"rank {decomposition.rank}, gap {model.gap_:.0e}{note}",
    )

    build = "x <- Incomplete(i, j, y)" if is_sparse else f"x <- matrix(y, {n}); x[is.nan(x)] <- NA"
    arrays = {"i": rows + 1, "j": columns + 1, "y": values} if is_sparse else {"y": table}
    # 1e-5 is its default. At a high rank that stops short, so it is also run on.
    for threshold in (1e-5, 1e-7) if max_rank > 50 else (1e-5,):
        script = (
            f"{build}; seconds <- system.time(f <- softImpute(x, rank.max={max_rank}, "
            f"lambda={penalty}, type='als', thresh={threshold}, maxit=100))[[3]]; "
            "out <- list(U=t(t(f$u) * f$d), V=f$v)"
        )
        seconds, outputs = run_r_with_arrays("softImpute", arrays, script)
        if seconds:
            left = outputs["U"].reshape(n, -1, order="F")
            right = outputs["V"].reshape(p, -1, order="F")
            report_timing(
                f"softImpute, thresh {threshold}",
                seconds,
                compute_objective(left, right),
                our_seconds,
            )
    if is_sparse:
        try:
            from cmfrec import CMF
        except ImportError:
            print("cmfrec is not installed, so it is not timed.")
            return
        matrix = sparse.coo_matrix((values, (rows, columns)), (n, p))
        # 10 rounds is its default. The reference figure is for 20.
        for rounds in (10, 20):
            peer = CMF(
                k=rank,
                lambda_=penalty,
                user_bias=False,
                item_bias=False,
                center=False,
                niter=rounds,
                use_float=False,
                precompute_for_predictions=False,
                verbose=False,
            )
            seconds, _ = time_call(lambda peer=peer: peer.fit(matrix), 3)
            report_timing(
                f"cmfrec, told the rank, {rounds} rounds",
                seconds,
                compute_objective(peer.A_, peer.B_),
                our_seconds,
            )


PARTS = {
    "counts": lambda: benchmark_counts(2000, 8964.152),
    "large-counts": lambda: benchmark_counts(25000, 53479.42),
    "dense": lambda: benchmark_gaussian(3000, 600, 5, 0.7, 115.9058, 5),
    "large-dense": lambda: benchmark_gaussian(15000, 3000, 4, 0.8, 534.9245, 4),
    "sparse": lambda: benchmark_gaussian(20000, 4000, 10, 0.02, 43.14882, 10),
    "high-rank": lambda: benchmark_gaussian(3000, 600, 5, 0.7, 58.0, 80),
    # Shapes, ranks and densities that the solver was not developed on.
    "other-counts": lambda: benchmark_counts(5000, 16000.0, 22),
    "other-dense": lambda: benchmark_gaussian(4500, 1500, 3, 0.55, 133.0, 3),
    "other-sparse": lambda: benchmark_gaussian(30000, 2500, 7, 0.03, 57.0, 7),
}

if __name__ == "__main__":
    # Kernels are loaded, or compiled, outside the timings.
    rf.Loris().fit(yardstick.bird_counts(30, 6))
    rf.Loris(interaction_penalty=3.0).fit(rf.Cells(*yardstick.gaussian_cells(200, 100, 2, 0.05)))
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
