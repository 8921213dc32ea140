"""Time one Python peer's path for regression_speed.py, in a process and environment of its own."""

import sys
import time
from pathlib import Path

import numpy as np


def fit_adelie(kind, x, y, alphas):
    from adelie import glm, grpnet

    options = {"early_exit": False, "progress_bar": False, "penalty": np.ones(x.shape[1])}
    if kind == "rows":
        family = glm.multigaussian(np.ascontiguousarray(y))
        betas = grpnet(x, family, lmda_path=alphas / y.shape[1], **options).betas
        return betas.toarray().reshape(len(alphas), -1, y.shape[1]).T
    fits = [grpnet(x, glm.gaussian(column), lmda_path=alphas, **options) for column in y.T]
    return np.array([fit.betas.toarray().T for fit in fits])


def fit_sklearn(kind, x, y, alphas):
    from sklearn.linear_model import lasso_path

    if kind == "rows":
        return lasso_path(x, y, alphas=alphas)[1]
    # One Gram matrix for all the responses is the fastest way to use it on tall data.
    gram = x.T @ x if len(x) > x.shape[1] else False
    options = {"alphas": alphas, "precompute": gram, "copy_X": False}
    return np.array([lasso_path(x, column, **options)[1] for column in y.T])


def fit_skglm(kind, x, y, alphas):
    from skglm import Lasso, MultiTaskLasso

    # Its `path` fails for several responses, so the warm starts go through `fit`.
    model = (MultiTaskLasso if kind == "rows" else Lasso)(fit_intercept=False, warm_start=True)

    def fit_path(responses):
        vars(model).pop("coef_", None)
        return np.array([model.set_params(alpha=a).fit(x, responses).coef_.T + 0 for a in alphas]).T

    return fit_path(y) if kind == "rows" else np.array([fit_path(column) for column in y.T])


if __name__ == "__main__":
    peer = globals()[f"fit_{sys.argv[1]}"]
    kind = sys.argv[2]
    directory = Path(sys.argv[3])
    x, y, penalties = (np.load(directory / f"{name}.npy") for name in ("x", "y", "penalties"))
    x, y = (np.asfortranarray(values - values.mean(axis=0)) for values in (x, y))
    alphas = penalties / (2 * len(x))
    peer(kind, x[:, :200], y[:, :2], alphas)  # Importing and compiling are not timed.
    seconds = []
    while len(seconds) < 3 and sum(seconds) < 4:
        start = time.perf_counter()
        coefs = peer(kind, x, y, alphas)
        seconds.append(time.perf_counter() - start)
    np.save(directory / "coefs.npy", coefs.transpose(2, 0, 1))
    print(min(seconds))
