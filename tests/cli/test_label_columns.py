"""The distinction between labels, sentinel values and data in `impute` and `regress`."""

import pickle

import numpy as np
import pandas as pd
import pytest

import rankframe as rf
from tests.loris.samples import mask_at_random, simulate_measurements, simulate_people
from tests.monitoring.survey.test_reading import parse_suggested_options

X = simulate_measurements(60, 4).round(3)
Y = pd.DataFrame({"y1": X["v0"] - X["v1"], "y2": 2 * X["v2"]}).round(3)
IDS = np.arange(101, 161)
PERMUTATION = np.random.default_rng(0).permutation(60)
NO_INTERACTION = "--interaction-penalty=inf"
LEAST_SQUARES_OPTIONS = ["--model=least-squares", "--folds=2"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def read_imputed():
    return pd.read_csv("out/imputed.csv")


def assert_regression_recovers_y():
    assert pd.read_csv("out/comparison.csv")["error"].item() < 1e-4
    coefficients = pd.read_csv("out/coefficients.csv", index_col=0)
    assert list(coefficients.index[1:]) == list(X)
    assert list(coefficients) == list(Y)


@pytest.mark.parametrize(("sentinel", "max_answer"), [(-99, 5), (9, 4), (999.9, 10), (-9, 7)])
def test_sentinel_among_answers_stops_command(command, rng, sentinel, max_answer):
    answers = pd.DataFrame(rng.integers(1, max_answer + 1, (80, 3)), columns=list("abc"))
    table = mask_at_random(answers, 0.1).fillna(sentinel)
    na_option, keep_option = parse_suggested_options(command("impute", table, code=2))
    command("impute", table, NO_INTERACTION, *na_option)
    assert read_imputed().stack().between(1, max_answer).all()
    command("impute", table, NO_INTERACTION, *keep_option)
    assert read_imputed().equals(table)
    with pytest.warns(rf.DataWarning, match="looks like a code"):
        rf.Loris(interaction_penalty=np.inf).fit(table)


def test_sentinel_of_one_column_may_be_data_in_another(command, rng):
    table = X.assign(age=np.arange(40, 100), answer=np.r_[99, 99, rng.integers(1, 6, 58)])
    na_option, _ = parse_suggested_options(command("impute", table, code=2))
    command("impute", table, NO_INTERACTION, *na_option)
    imputed = read_imputed()
    assert imputed["age"].max() == 99
    assert imputed["answer"].max() <= 5
    assert "--na" in command("regress", table, Y, code=2)


@pytest.mark.parametrize("labels", [IDS, [f"p{number % 7}-{number}" for number in IDS]])
@pytest.mark.parametrize("column_index", [0, 2])
def test_files_are_joined_on_common_column(command, labels, column_index):
    x = X.copy()
    y = Y.copy()
    x.insert(column_index, "patient", labels)
    y.insert(column_index, "Patient", labels)
    shuffled_y = y.iloc[PERMUTATION]
    command("regress", x, shuffled_y, *LEAST_SQUARES_OPTIONS, "--predict", x[:3])
    assert_regression_recovers_y()
    assert pd.read_csv("out/predictions.csv")["patient"].tolist() == list(labels[:3])
    assert "twice" in command("regress", pd.concat([x, x[:1]]), y, code=2)
    assert "twice" in command("regress", x, pd.concat([y[1:], y[1:2]]), code=2)
    assert rf.compare_regressions(x, shuffled_y, "least-squares").scores["error"].item() < 1e-4


def test_files_are_joined_on_unnamed_index_of_ids(command):
    x = X.set_axis(IDS)
    y = Y.set_axis(IDS).iloc[PERMUTATION]
    for extension, write in (("csv", pd.DataFrame.to_csv), ("parquet", pd.DataFrame.to_parquet)):
        write(x, f"x.{extension}")
        write(y, f"y.{extension}")
        command("regress", f"x.{extension}", f"y.{extension}", *LEAST_SQUARES_OPTIONS)
        assert_regression_recovers_y()
    assert rf.compare_regressions(x, y, "least-squares").scores["error"].item() < 1e-4
    with pytest.raises(rf.InputError, match="different orders"):
        rf.compare_regressions(X, Y.iloc[PERMUTATION])
    with pytest.raises(rf.InputError, match="different orders"):
        rf.LeastSquaresRegression().fit(x, y)


def test_one_file_may_hold_predictors_and_responses(command):
    table = X.join(Y)
    options = ["--responses=y1,Y2", "--labels=patient", "--drop=note", *LEAST_SQUARES_OPTIONS]
    command("regress", table.assign(patient=IDS, note="x"), *options)
    assert_regression_recovers_y()
    for responses in (table, Y):
        assert "--responses" in command("regress", table, responses, code=2)


@pytest.mark.parametrize("name", ["day", "index", "sample", "location"])
def test_integer_column_is_modelled_if_it_predicts_other_columns(command, rng, name):
    days = np.arange(1, 31)
    table = pd.DataFrame(
        {name: days, "height": 6 + 2 * days + rng.normal(size=30), "mass": rng.normal(size=30)}
    ).round(1)
    table.loc[[1, 27], "height"] = np.nan
    command("impute", table)
    np.testing.assert_allclose(read_imputed()["height"][[1, 27]], [10, 62], atol=6)
    command("impute", table, "--labels", name)
    assert pd.read_csv("out/row_scores.csv")[name].tolist() == list(days)
    assert read_imputed()["height"][1] > 20
    table[name] = rng.permutation(days)
    assert rf.Loris().fit(table).columns_["family"][name] == "passthrough"


def test_integer_column_beside_only_years_is_label():
    counts = rf.datasets.waterbirds(15, 6).counts.set_axis(pd.Index(range(3, 48, 3), name="lake"))
    model = rf.Loris().fit(counts.reset_index())
    np.testing.assert_allclose(model.impute().set_index("lake"), rf.Loris().fit_transform(counts))


@pytest.mark.parametrize(("name", "visit_count"), [("patient_id", 30), ("patient", 3), ("nhs", 10)])
def test_repeated_ids_pass_through_and_are_absent_from_stripped_model(name, visit_count):
    ids = [f"NHS{7000 + index // visit_count}" for index in range(300)]
    table = mask_at_random(simulate_people(300).assign(**{name: ids}))
    model = rf.Loris(interaction_penalty=5.0).fit(table)
    assert model.impute()[name].equals(table[name])
    assert b"NHS70" not in pickle.dumps(model.strip())


@pytest.mark.parametrize("wards", [[*range(1, 13), "A", "B"], [1.1, 1.2, 2.1, 2.2, "annex"]])
def test_both_suggested_options_read_column_of_numbers_and_text(command, rng, wards):
    table = X.assign(ward=rng.choice(np.array([*wards, None], dtype=object), 60))
    na_option, text_option = parse_suggested_options(command("impute", table, code=2))
    command("impute", table, NO_INTERACTION, *text_option)
    assert set(read_imputed()["ward"]) <= set(map(str, wards))
    command("impute", table, NO_INTERACTION, *na_option, "--na=A", "--na=B")
    assert read_imputed()["ward"].dtype.kind in "if"


def test_hierarchical_numbering_is_read_as_text(command):
    command("impute", X.assign(area=["48.1", "48.2", "58.4.1", None] * 15), NO_INTERACTION)
    assert set(read_imputed()["area"]) == {"48.1", "48.2", "58.4.1"}


def test_second_header_row_is_not_read_as_data(command):
    answers = (X > 0).replace({True: "yes", False: "no"}).rename_axis("id").reset_index()
    second_header = pd.DataFrame("Response", [0], X.columns)
    table = pd.concat([second_header, answers.astype(str)])[answers.columns]
    command("impute", table, NO_INTERACTION)
    pd.testing.assert_frame_equal(read_imputed(), answers, check_dtype=False)


@pytest.mark.parametrize(
    ("file_name", "write"), [("a.csv", pd.DataFrame.to_csv), ("a.xlsx", pd.DataFrame.to_excel)]
)
def test_empty_row_is_kept_in_table_without_labels(command, file_name, write):
    table = X.drop([5, 6]).reindex(X.index)
    write(table, file_name, index=False)
    command("impute", file_name, NO_INTERACTION)
    pd.testing.assert_frame_equal(read_imputed().where(table.notna()), table)
    write(Y.drop(9).reindex(Y.index), file_name, index=False)
    command("regress", X, file_name, *LEAST_SQUARES_OPTIONS)
    assert_regression_recovers_y()
