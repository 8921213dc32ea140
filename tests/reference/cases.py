"""Seeded inputs for each default model, and the outputs that are stored for them.

After an intended change of a model, store its new outputs:

    python tests/reference/cases.py [CASE ...]
"""

import json
import platform
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from numba.core.codegen import get_host_cpu_features
from threadpoolctl import threadpool_info

import rankframe as rf

OUTPUT_DIRECTORY = Path(__file__).with_name("outputs")
# Each output is stored as an evenly spaced subset of its values, and their sum.
MAX_STORED_VALUES = 40


def describe_platform():
    """Identify what determines rounding: the vector instructions and the BLAS kernels."""
    features = get_host_cpu_features().split(",")
    vector_features = [name for name in ("+avx2", "+fma", "+avx512f") if name in features]
    blas_kernels = {info.get("architecture") or "" for info in threadpool_info()}
    return " ".join([platform.system(), platform.machine(), *vector_features, max(blas_kernels)])


def to_numbers(output):
    """Flatten an array or frame. Categories and text become their sorted codes."""
    if isinstance(output, pd.DataFrame):
        return np.concatenate([to_numbers(column) for _, column in output.items()])
    if isinstance(output, pd.Series):
        if pd.api.types.is_numeric_dtype(output):
            return output.to_numpy(float, na_value=np.nan)
        return pd.factorize(output.astype(str), sort=True)[0].astype(float)
    return np.ravel(output).astype(float)


def summarize_output(output):
    values = to_numbers(output)
    step = -(-len(values) // MAX_STORED_VALUES)
    return np.r_[values[::step], np.nansum(np.abs(values)) / len(values)]


def mask_at_random(table, fraction=0.2):
    return table.mask(np.random.default_rng(1).random(table.shape) < fraction)


def simulate_low_rank(row_count, column_count, rank=2):
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(row_count, rank)) @ rng.normal(size=(rank, column_count))
    return pd.DataFrame(signal + 0.5 * rng.normal(size=signal.shape)).add_prefix("v")


def simulate_mixed_table(row_count=200):
    latent = simulate_low_rank(row_count, 7).to_numpy().T
    rng = np.random.default_rng(2)
    return pd.DataFrame(
        {
            "height": 170 + 5 * latent[0],
            "income": np.exp(10 + 0.6 * latent[1]),
            "curve": latent[0] ** 2 + latent[2],
            "children": pd.array(rng.poisson(np.exp(0.4 * latent[3])), "Int64"),
            "smokes": pd.array(latent[4] > 0, "boolean"),
            "region": pd.cut(latent[5], [-99, -0.5, 0.5, 99], labels=list("wne"), ordered=False),
            "grade": pd.cut(latent[6], [-99, -0.5, 0.5, 99], labels=["low", "mid", "high"]),
        }
    )


def collect_loris_outputs(model, table):
    is_missing = table.isna().to_numpy().T.ravel()
    return {
        "objective": model.objective_,
        "interaction_penalty": model.interaction_penalty_,
        "singular_values": np.r_[model.interaction_.singular_values, model.rank_],
        "effects": model.effects_["effect"],
        "fitted": model.fitted(),
        "imputed": to_numbers(model.impute())[is_missing],
        "sampled": to_numbers(model.sample(2)[1])[is_missing],
    }


def run_chained():
    table = mask_at_random(simulate_mixed_table())
    model = rf.Loris().fit(table)
    return collect_loris_outputs(model, table) | {
        "new_rows": model.strip().transform(mask_at_random(table[:20], 0.4)),
        "probabilities": model.predict_levels("region"),
        "diagnostics": model.diagnostics().held_out,
    }


def run_chained_panel():
    rng = np.random.default_rng(3)
    subject = np.repeat(np.arange(30), 6)
    table = simulate_low_rank(180, 4) + 2 * rng.normal(size=(30, 4))[subject]
    table = mask_at_random(table).assign(
        subject=[f"s{index}" for index in subject], year=np.tile(np.arange(2001, 2007), 30)
    )
    return collect_loris_outputs(rf.Loris().fit(table, row_groups="subject"), table)


def run_chained_with_covariates():
    complete = simulate_low_rank(150, 7)
    table = mask_at_random(complete.iloc[:, :5])
    model = rf.Loris().fit(table, row_covariates=complete.iloc[:, 5:])
    intervals = model.effect_intervals()[["effect", "se"]]
    return collect_loris_outputs(model, table) | {"intervals": intervals}


def run_factor():
    table = mask_at_random(simulate_low_rank(60, 110, rank=3))
    model = rf.Loris().fit(table)
    return collect_loris_outputs(model, table) | {"clear_rank": model.clear_rank()}


def run_factor_on_cells():
    table = mask_at_random(simulate_low_rank(150, 120), 0.9).to_numpy()
    rows, columns = np.nonzero(~np.isnan(table))
    model = rf.Loris().fit(rf.Cells(rows, columns, table[rows, columns], table.shape))
    return {"objective": model.objective_, "cells": model.predict_cells(np.arange(100), 3)}


def run_state_space():
    survey = rf.datasets.waterbirds(40, 10)
    model = rf.Loris().fit(
        survey.counts, row_covariates=survey.sites, column_covariates=survey.years
    )
    intervals = model.effect_intervals()[["effect", "se"]]
    return collect_loris_outputs(model, survey.counts) | {"intervals": intervals}


def run_state_space_without_times():
    table = rf.datasets.waterbirds(40, 8).counts.set_axis(list("abcdefgh"), axis=1)
    return collect_loris_outputs(rf.Loris("poisson").fit(table), table)


def run_convex():
    table = mask_at_random(simulate_mixed_table(80))
    outputs = {}
    for name, options in {
        "newton": {"interaction_penalty": 4.0},
        "mcgd": {"interaction_penalty": 8.0, "solver": "mcgd", "tol": 0.02},
        "qut": {"interaction_penalty": "qut"},
    }.items():
        model = rf.Loris(**options).fit(table)
        outputs |= {f"{name} objective": model.objective_, f"{name} imputed": model.impute()}
    return outputs


def collect_trend_outputs(result):
    slope = result.slope
    return {
        "totals": result.totals,
        "index": result.index,
        "expected": result.expected,
        "smooth": result.smooth["index"],
        "slope": [slope.lower, slope.upper],
        "imputed": result.imputed,
        "sampled": result.sample(1)[0],
        "sites": result.sites,
        "departures": result.departures,
    }


def run_trends():
    survey = rf.datasets.waterbirds(60, 12)
    result = rf.trends(
        survey.counts,
        site_covariates=survey.sites,
        year_covariates=survey.years,
        regions="region",
        threshold=50,
    )
    return collect_trend_outputs(result) | {
        "regions": result.region_totals,
        "effects": result.effects[["effect", "se", "selected"]],
        "validation": np.r_[to_numbers(result.validation), result.coverage],
    }


def run_trends_by_month():
    counts = rf.datasets.waterbirds(20, 18).counts
    columns = pd.MultiIndex.from_product([range(2001, 2007), [1, 2, 3]], names=["year", "month"])
    records = counts.set_axis(columns, axis=1).stack(["year", "month"]).rename("count")
    return collect_trend_outputs(rf.trends(records.dropna().reset_index(), yearly="peak"))


def run_trim():
    counts = rf.datasets.waterbirds(60, 12).counts
    return collect_trend_outputs(rf.trends(counts, model="trim", serial_correlation=True))


def run_indicator():
    indicator = rf.trends(rf.datasets.scheme(3, 25, 10).counts).indicator()
    return {"index": indicator.index, "slope": [indicator.slope.lower, indicator.slope.upper]}


def simulate_regression(row_count, predictor_count):
    rng = np.random.default_rng(4)
    x = rng.normal(size=(row_count, predictor_count))
    coefficients = rng.normal(size=(4, 2)) @ rng.normal(size=(2, 6))
    return x, x[:, :4] @ coefficients + rng.normal(size=(row_count, 6))


def run_regression_estimators():
    estimators = [
        rf.LeastSquaresRegression,
        rf.SparseRegression,
        rf.RowSparseRegression,
        rf.ReducedRankRegression,
        rf.NuclearNormRegression,
        rf.ConvexSparseLowRankRegression,
        rf.SparseLowRankRegression,
        rf.ExhaustiveSparseLowRankRegression,
    ]
    tall_x, tall_y = simulate_regression(60, 10)
    wide_x, wide_y = simulate_regression(30, 80)
    outputs = {kind.__name__: kind().fit(tall_x, tall_y).coef_ for kind in estimators}
    for kind in (rf.RowSparseRegression, rf.SparseLowRankRegression):
        outputs[f"wide {kind.__name__}"] = kind().fit(wide_x, wide_y).predict(wide_x)
    return outputs


def run_regression_comparison():
    comparison = rf.compare_regressions(*simulate_regression(60, 15))
    return {"scores": comparison.scores, "predictors": comparison.predictors}


CASES = {
    name.removeprefix("run_"): function
    for name, function in list(globals().items())
    if name.startswith("run_")
}


def compute_outputs(case_name):
    return {name: summarize_output(output) for name, output in CASES[case_name]().items()}


def store_outputs(case_name):
    outputs = compute_outputs(case_name)
    entries = {"platform": describe_platform()}
    entries |= {name: [float(f"{value:.10g}") for value in outputs[name]] for name in outputs}
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    (OUTPUT_DIRECTORY / f"{case_name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    for requested_name in sys.argv[1:] or CASES:
        store_outputs(requested_name)
