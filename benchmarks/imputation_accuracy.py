"""Held-out error and time of single and multiple imputation on mixed tables, beside the peers.

python benchmarks/imputation_accuracy.py [tuned] [fresh] [surveys] [ages] [picture]
"""

import io
import sys
import tempfile
import warnings

import numpy as np
import pandas as pd
import yardstick
from common import IMAGES, list_available_tables, run_r, time_call
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

import rankframe as rf

# Chosen before any was run, and never used to choose a method or a constant.
FRESH = {
    "birthwt": "MASS", "Carseats": "ISLR", "Hitters": "ISLR", "Affairs": "AER", "SLID": "carData",
    "HousePrices": "AER", "Computers": "Ecdat", "quakes": "datasets", "gbsg": "survival",
    "wa_churn": "modeldata",
}  # fmt: skip


def list_categorical_columns(table):
    return [
        name for name in table if table[name].dtype.kind not in "iuf" or table[name].nunique() <= 2
    ]


def impute_iteratively(table):
    """On standardised dummies. A first level has none, or the others would only predict it back."""
    categorical = list_categorical_columns(table)
    parts = {}
    for name, column in table.items():
        parts[name] = (
            pd.get_dummies(column, dtype=float, drop_first=True)
            if name in categorical
            else column.to_frame()
        )
        parts[name].loc[column.isna()] = np.nan
    coded = pd.concat(parts, axis=1)
    with warnings.catch_warnings(action="ignore"):
        imputed = IterativeImputer(random_state=0).fit_transform(
            ((coded - coded.mean()) / coded.std()).to_numpy()
        )
    imputed = pd.DataFrame(imputed, coded.index, coded.columns) * coded.std() + coded.mean()

    def decode(name):
        fractions = np.c_[1 - imputed[name].sum(axis=1), imputed[name]]
        return np.array(sorted(table[name].dropna().unique()))[fractions.argmax(axis=1)]

    return pd.DataFrame(
        {name: decode(name) if name in categorical else imputed[name].iloc[:, 0] for name in table}
    )


def impute_with_forests(table):
    """missForest's scheme, for 3 rounds of 100 trees."""
    # On a small table, threads only slow the forests down.
    jobs = -1 if len(table) > 2000 else 1
    categorical = list_categorical_columns(table)
    labels = {name: table[name].dropna().unique() for name in categorical}
    coded = table.assign(
        **{
            name: table[name].map({x: k for k, x in enumerate(labels[name])})
            for name in categorical
        }
    ).astype(float)
    imputed = coded.fillna(
        {
            name: coded[name].mode()[0] if name in categorical else coded[name].mean()
            for name in table
        }
    )
    for name in (
        list(coded.isna().sum().loc[lambda missing_mask: missing_mask > 0].sort_values().index) * 3
    ):
        kind = RandomForestClassifier if name in categorical else RandomForestRegressor
        missing_mask = coded[name].isna()
        others = imputed.drop(columns=name).to_numpy()
        leaf = 1 if name in categorical else 3
        forest = kind(
            100, max_features="sqrt", min_samples_leaf=leaf, n_jobs=jobs, random_state=0
        ).fit(others[~missing_mask], coded[name][~missing_mask])
        imputed.loc[missing_mask, name] = forest.predict(others[missing_mask])
    return imputed.assign(
        **{name: np.asarray(labels[name])[imputed[name].astype(int)] for name in categorical}
    )


def impute_in_r(package, table, call):
    """The seconds and the tables of an R call that makes a list of them from `x`; or None."""
    labels = {
        name: {x: f"v{j}_{k}" for k, x in enumerate(table[name].dropna().unique())}
        for j, name in enumerate(list_categorical_columns(table))
    }
    with tempfile.TemporaryDirectory() as directory:
        coded = table.assign(**{name: table[name].map(codes) for name, codes in labels.items()})
        coded.to_csv(f"{directory}/in.csv", index=False)
        output = run_r(
            package,
            f"x <- read.csv('{directory}/in.csv', na.strings='', stringsAsFactors=TRUE); "
            f"cat(system.time(f <- {call})[[3]], '\\n'); write.csv(do.call(rbind, f), row.names=F)",
        )
    if output is None:
        return None
    seconds, text = output.split("\n", 1)
    imputed = pd.read_csv(io.StringIO(text)).set_axis(table.columns, axis=1)
    for name, codes in labels.items():
        imputed[name] = imputed[name].map({code: label for label, code in codes.items()})
    return float(seconds), [part for _, part in imputed.groupby(imputed.index // len(table))]


def impute_with_mice_cart(table, draws, seed):
    call = f"complete(mice(x, {draws}, method='cart', printFlag=F, seed={seed}), 'all')"
    return impute_in_r("mice", table, call)


def impute_with_rankframe(table):
    """The seconds and the result of imputing, and of five draws with the fit."""
    fit_seconds, model = time_call(lambda: rf.Loris().fit(table))
    impute_seconds, imputed = time_call(lambda: model.impute(fill_all=True))
    sample_seconds, draws = time_call(lambda: list(model.sample(5, fill_all=True)))
    return (fit_seconds + impute_seconds, imputed), (fit_seconds + sample_seconds, draws)


def compare_imputers(table, seed, peers):
    held_out_mask = yardstick.hide_cells(table, seed)
    training_data = table.mask(held_out_mask)
    records = {}
    single_imputations, draws = (
        {"rankframe": result} for result in impute_with_rankframe(training_data)
    )
    if "forests" in peers:
        single_imputations["forests"] = time_call(lambda: impute_with_forests(training_data))
    if "linear" in peers:
        single_imputations["IterativeImputer"] = time_call(
            lambda: impute_iteratively(training_data)
        )
        famd = impute_in_r("missMDA", training_data, "list(imputeFAMD(x, ncp=2)$completeObs)")
        single_imputations["imputeFAMD"] = famd and (famd[0], famd[1][0])
    # mice takes minutes on a table, so it gets the first mask alone.
    if "mice" in peers and seed == 0:
        draws["mice, cart"] = impute_with_mice_cart(training_data, 5, seed)
    for method, (seconds, imputed) in filter(lambda pair: pair[1], single_imputations.items()):
        numbers, categorical = yardstick.mixed_errors(table, imputed, held_out_mask)
        records[method] = {"numbers": numbers, "categories": categorical, "fill, s": seconds}
    for method, (seconds, drawn) in filter(lambda pair: pair[1], draws.items()):
        error = yardstick.draw_error(table, drawn, held_out_mask)
        records[method] = records.get(method, {}) | {"draws": error, "five draws, s": seconds}
    return pd.DataFrame(records).T


def report_errors(tables, seeds, peers):
    """Means over the masks, and their geometric means over the tables."""
    results = {
        name: pd.concat(compare_imputers(table, seed, peers) for seed in seeds)
        .groupby(level=0)
        .mean()
        for name, table in tables.items()
    }
    results = pd.concat(results)
    print(results.round(3).to_string(), flush=True)
    print(np.exp(np.log(results).groupby(level=1).mean()).round(3).to_string(), flush=True)


def load_r_tables(packages):
    return {name: yardstick.r_table(name, package) for name, package in packages.items()}


def load_surveys():
    names = list_available_tables(*yardstick.MIXED_TABLES)
    return {name: pd.read_csv(yardstick.DATA / f"{name}.csv") for name in names}


def plot_age_effects():
    table = pd.read_csv(yardstick.DATA / "hobbies.csv")
    model = rf.Loris().fit(table.drop(columns="Age"), row_groups=table["Age"])
    effects = model.effects_.query("kind == 'group'").pivot(
        index="name", columns="column", values="effect"
    )
    print(effects[["Listening music", "Sport", "Gardening"]].round(2))
    rf.plot.effects(model).figure.savefig(IMAGES / "hobbies-ages.png", dpi=90)


def plot_observed_and_imputed():
    model = rf.Loris().fit(yardstick.r_table("pbc"))
    rf.plot.observed_and_drawn(model).figure.savefig(IMAGES / "observed-and-drawn.png", dpi=80)


PARTS = {
    "picture": plot_observed_and_imputed,
    "tuned": lambda: report_errors(
        load_r_tables(yardstick.R_TABLES), range(3), ("forests", "mice")
    ),
    "fresh": lambda: report_errors(load_r_tables(FRESH), [0], ("forests", "mice")),
    "surveys": lambda: load_surveys() and report_errors(load_surveys(), [0], ("forests", "linear")),
    "ages": lambda: list_available_tables("hobbies") and plot_age_effects(),
}

if __name__ == "__main__":
    impute_with_rankframe(yardstick.r_table("penguins"))
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
