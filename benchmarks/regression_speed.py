"""Time paths and rank selection beside the peers, and compare the objectives reached.

    python benchmarks/regression_speed.py [rows] [cells] [rank] [tall] [wide] [other] [OPTIONS]

RSCRIPT names an R with glmnet and rrpack, and ADELIE_PYTHON a Python with adelie. A peer that is
not installed is left out. Peers run at their default tolerances, and only their fit is timed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import yardstick
from common import run_r, time_call

import rankframe as rf

SHAPES = {"tall": (5000, 500, 100, 40), "wide": (300, 5000, 50, 20), "other": (250, 6000, 40, 30)}
ESTIMATORS = {"rows": rf.RowSparseRegression, "cells": rf.SparseRegression}
GLMNET = {
    "rows": """seconds <- system.time(fit <- glmnet(x, y, family = "mgaussian", lambda = scaled,
        standardize = FALSE))[[3]]; betas <- fit$beta""",
    "cells": """seconds <- system.time(betas <- lapply(seq_len(ncol(y)), function(t)
        glmnet(x, y[, t], lambda = scaled, standardize = FALSE)$beta))[[3]]""",
}


def time_best_of_three(function):
    """The best of three runs, as for the peers that are quick enough to repeat."""
    return min((time_call(function) for _ in range(3)), key=lambda run: run[0])


def write_r_inputs(directory, **arrays):
    """Save arrays for both peers' languages, and return the R code that reads them."""
    records = []
    for name, values in arrays.items():
        np.save(directory / f"{name}.npy", values)
        values.T.tofile(directory / name)
        read = f'readBin("{(directory / name).as_posix()}", "double", {values.size})'
        records.append(f"{name} <- drop(matrix({read}, {len(values)}));")
    return "".join(records)


def run_glmnet(kind, preamble, directory, shape):
    script = f"""{preamble} scaled <- penalties / (2 * nrow(x))
        invisible(glmnet(x[, 1:2], y[, 1])); {GLMNET[kind]}; cat(seconds)
        writeBin(unlist(lapply(betas, as.vector)), "{(directory / "coefs").as_posix()}")"""
    if (output := run_r("glmnet", script)) is None:
        return None
    coefs = np.fromfile(directory / "coefs").reshape(shape[1], shape[0], shape[2])
    return float(output), coefs.transpose(1, 0, 2)


def run_python_peer(name, kind, directory):
    python = os.environ.get(f"{name.upper()}_PYTHON", sys.executable)
    if subprocess.run([python, "-c", f"import {name}"], capture_output=True).returncode:
        print(f"  {name} is not timed. Set {name.upper()}_PYTHON to a Python that has it.")
        return None
    command = [python, Path(__file__).with_name("regression_peers.py"), name, kind, directory]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return float(output), np.load(directory / "coefs.npy")


def compute_objectives(kind, x, y, penalties, coefs):
    x = x - x.mean(axis=0)
    y = y - y.mean(axis=0)
    sizes = np.linalg.norm(coefs, axis=1) if kind == "rows" else np.abs(coefs).sum(axis=1)
    return np.array([((y - x @ coef.T) ** 2).sum() for coef in coefs]) + penalties * sizes.sum(1)


def benchmark_paths(kind, x, y, directory, skipped):
    model = ESTIMATORS[kind](standardize=False)
    penalties = model.path(x, y, 1).penalties[0] * np.geomspace(1, 1 / 50, 30)
    model.path(x, y, penalties)
    seconds, path = time_best_of_three(lambda: model.path(x, y, penalties))
    our_objectives = compute_objectives(kind, x, y, penalties, path.coefs)
    print(f"  rankframe     {seconds:7.3f} s   largest gap {path.gaps.max():.0e}")
    preamble = write_r_inputs(directory, x=x, y=y, penalties=penalties)
    for peer in ("glmnet", "adelie", "skglm", "sklearn"):
        if peer in skipped:
            continue
        if peer == "glmnet":
            peer_run = run_glmnet(kind, preamble, directory, path.coefs.shape)
        else:
            peer_run = run_python_peer(peer, kind, directory)
        if peer_run:
            above = compute_objectives(kind, x, y, penalties, peer_run[1]) / our_objectives - 1
            print(
                f"  {peer:13} {peer_run[0]:7.3f} s  {peer_run[0] / seconds:6.1f}x   "
                "objective "
                f"above ours: mean {above.mean():.0e}, from {above.min():.0e} to {above.max():.0e}"
            )


def benchmark_rank_selection(x, y, directory):
    seconds, model = time_best_of_three(lambda: rf.ReducedRankRegression("theory").fit(x, y))
    print(f"  rankframe     {seconds:7.3f} s   rank {model.rank_}")
    script = f"""{write_r_inputs(directory, x=x, y=y)}
        cat(min(replicate(3, system.time(fit <<- rrr(y, x))[[3]])), fit$rank)"""
    if output := run_r("rrpack", script):
        peer_seconds, rank = map(float, output.split())
        print(
            f"  rrpack rrr    {peer_seconds:7.3f} s  {peer_seconds / seconds:6.1f}x   "
            f"rank {rank:.0f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--skip", action="append", default=[], metavar="PEER")
    arguments = parser.parse_args()
    kinds = [kind for kind in (*ESTIMATORS, "rank") if kind in arguments.only]
    for shape in [name for name in SHAPES if name in arguments.only] or SHAPES:
        x, y, _ = yardstick.regression_problem(*SHAPES[shape], seed=arguments.seed)
        for kind in kinds or (*ESTIMATORS, "rank"):
            with tempfile.TemporaryDirectory() as directory:
                if kind != "rank":
                    print(f"Path of 30 penalties on {kind}, {shape}", flush=True)
                    benchmark_paths(kind, x, y, Path(directory), arguments.skip)
                elif shape == "tall":
                    print("Rank selection, tall")
                    benchmark_rank_selection(x, y, Path(directory))


if __name__ == "__main__":
    main()
