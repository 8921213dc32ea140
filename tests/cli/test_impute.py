"""`rankframe impute`, from input files to output files."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import rankframe as rf
from rankframe.cli import app
from rankframe.tables.output_directory import OutputDirectory
from tests.loris.samples import mask_at_random, simulate_people, simulate_survey

COUNTS, SITES, WEATHER = simulate_survey(25)
LONG_COUNTS = (
    COUNTS.rename_axis(columns="year").stack().dropna().astype(int).rename("count").reset_index()
)
NO_INTERACTION = "--interaction-penalty=inf"


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_impute(*arguments, exit_code=0):
    result = CliRunner().invoke(app, ["impute", *map(str, arguments), "--out", "out"])
    assert result.exit_code == exit_code, (result.output, result.exception)
    return result.output


def read_as_text(path="out/imputed.csv"):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def read_effects():
    return pd.read_csv("out/effects.csv", index_col="name")


@pytest.mark.parametrize(
    ("file_name", "write"),
    [("counts.xlsx", pd.DataFrame.to_excel), ("counts.parquet", pd.DataFrame.to_parquet)],
)
def test_file_format_does_not_affect_imputed_values(file_name, write):
    write(COUNTS.rename(columns=str), file_name)
    run_impute(file_name, NO_INTERACTION)
    expected = rf.Loris(interaction_penalty=np.inf).fit_transform(COUNTS)
    np.testing.assert_allclose(pd.read_csv("out/imputed.csv", index_col=0), expected, rtol=1e-3)


def test_wide_file_result_matches_library():
    COUNTS.to_csv("counts.csv")
    SITES[::-1].to_csv("sites.csv", sep=";", decimal=",")
    WEATHER[::-1].to_csv("years.csv")
    output = run_impute("counts.csv", "--row-covariates=sites.csv", "--column-covariates=years.csv")
    model = rf.Loris().fit(COUNTS, row_covariates=SITES, column_covariates=WEATHER)
    imputed = pd.read_csv("out/imputed.csv", index_col="site")
    np.testing.assert_allclose(imputed, model.impute(), rtol=1e-3)
    assert "8 poisson" in output
    assert read_effects().loc["area", "effect"] == pytest.approx(0.06, abs=0.02)
    assert list(read_as_text("out/row_scores.csv")["site"]) == list(COUNTS.index)
    assert len(read_as_text("out/column_loadings.csv")) == 8


def test_mixed_file_keeps_text_of_observed_values(tmp_path):
    table = mask_at_random(simulate_people(60)).assign(code=[f"{index:03}" for index in range(60)])
    table.to_csv("people.csv", index=False, float_format="%.2f")
    with OutputDirectory(tmp_path / "out", writer="rankframe impute") as previous_run:
        previous_run.stage_output("draws/imputed_9.csv").touch()
    output = run_impute("people.csv", "--draws=2", "--family=Income=gamma", "--row-groups=SEX")
    assert "gamma: 'income'" in output
    draw_paths = sorted((tmp_path / "out" / "draws").iterdir())
    assert [path.name for path in draw_paths] == ["imputed_1.csv", "imputed_2.csv"]
    original = read_as_text("people.csv")
    for imputed in map(read_as_text, ["out/imputed.csv", *draw_paths]):
        assert ((original == imputed) | (original == "")).all(axis=None)
        assert (imputed.drop(columns="sex") != "").all(axis=None)
        assert imputed["children"].str.isdigit().all()
        assert imputed["height"].str.len().max() <= 6
    assert "sex=M" in read_effects().index


def test_long_file_gains_records_for_absent_cells_and_years():
    records = LONG_COUNTS.query("year != 2004").join(SITES, on="site").rename(columns=str.upper)
    records.to_csv("long.csv", index=False)
    assert "Unused columns: 'HABITAT'." in run_impute("long.csv", "--row-covariates", "area")
    imputed = pd.read_csv("out/imputed.csv", index_col=["SITE", "YEAR"])
    counts = COUNTS.drop(columns=2004).reindex(columns=COUNTS.columns)
    expected = rf.Loris().fit_transform(counts, row_covariates=SITES["area"])
    np.testing.assert_allclose(imputed["COUNT"].unstack(), expected, rtol=1e-3)
    np.testing.assert_array_equal(imputed["imputed"].unstack(), counts.isna())


def test_long_file_columns_can_be_keys_and_covariates():
    records = LONG_COUNTS.join(SITES, on="site").join(WEATHER, on="year")
    records["hours"] = np.random.default_rng(0).integers(1, 4, len(records))
    records["count"] *= 2 ** records["hours"]
    records.rename(columns={"site": "lake", "count": "ducks"}).to_csv("long.csv", index=False)
    arguments = ["long.csv", "--row=lake", "--value=ducks", "--row-groups=habitat"]
    arguments += ["--effect-penalty=0.1", NO_INTERACTION]
    run_impute(*arguments, "--cell-covariates=hours", "--column-covariates=rain")
    effects = read_effects()
    assert effects.loc["hours", "effect"] == pytest.approx(np.log(2), abs=0.1)
    assert {"group", "column covariate"} < set(effects["kind"])
    output = run_impute(*arguments, "--row-covariates=hours", exit_code=2)
    assert "several values for lake" in output


def test_cell_covariate_file_may_be_wide_or_long():
    hours = pd.DataFrame(np.random.default_rng(0).integers(1, 4, (25, 8)), *COUNTS.axes)
    (COUNTS * 2**hours).to_csv("counts.csv")
    hours[::-1].to_csv("hours.csv")
    hours.rename_axis(columns="year").stack().rename("hours").to_csv("visits.csv")
    for file_name in ("hours.csv", "visits.csv"):
        run_impute("counts.csv", "--cell-covariates", file_name, NO_INTERACTION)
        assert read_effects().loc["hours", "effect"] == pytest.approx(np.log(2), abs=0.1)


def test_months_become_columns():
    records = pd.concat([LONG_COUNTS.assign(month=1), LONG_COUNTS.assign(month=2)])
    records.to_csv("monthly.csv", index=False)
    assert "16 columns by 'year' and 'month'" in run_impute("monthly.csv", NO_INTERACTION)
    assert len(read_as_text()) == 25 * 16


def test_duplicate_records_require_aggregation():
    pd.concat([LONG_COUNTS, LONG_COUNTS]).to_csv("duplicates.csv", index=False)
    assert "--duplicates" in run_impute("duplicates.csv", exit_code=2)
    run_impute("duplicates.csv", "--duplicates", "sum", NO_INTERACTION)
    observed = pd.read_csv("out/imputed.csv").query("~imputed")
    assert list(observed["count"]) == list(2 * LONG_COUNTS["count"])


def test_long_file_with_unknown_value_column_is_not_read_as_wide():
    LONG_COUNTS.rename(columns={"count": "ducks"}).to_csv("long.csv", index=False)
    assert "with --value, or pass --wide" in run_impute("long.csv", exit_code=2)
    output = run_impute("long.csv", "--wide", NO_INTERACTION)
    assert f"{len(LONG_COUNTS)} rows x 3 columns" in output


def test_column_of_wide_file_can_be_covariate():
    COUNTS.join(SITES["area"]).to_csv("counts.csv")
    assert "With 'area' beside the years" in run_impute("counts.csv", NO_INTERACTION)
    assert "columns: smooth" in run_impute("counts.csv", "--row-covariates=area", NO_INTERACTION)
    assert read_as_text()["area"].equals(read_as_text("counts.csv")["area"])


def test_sites_are_matched_by_number_and_empty_rows_are_imputed(tmp_path):
    (tmp_path / "counts.csv").write_text(
        ";2008;2009;2010\nsite 1;NA;16;32\nsite 2;299;286;346\nsite 3;NA;NA;NA\nsite 4;16;45;30\n"
    )
    (tmp_path / "sites.csv").write_text("Site;Surface\n4;0,98\n3;2,8\n2;15,4\n1;0,35\n")
    output = run_impute("counts.csv", "--row-covariates", "sites.csv", NO_INTERACTION)
    assert "from covariates and column effects: 'site 3'" in output
    assert pd.read_csv("out/imputed.csv", index_col=0).loc["site 3"].between(16, 346).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--family", "poison"], "no family 'poison'"),
        (["--family", "1999=gamma"], "names '1999'"),
        (["--family", "gamma", "--family", "poisson"], "--family names several families"),
        (["--bounds", "0:", "--bounds", "2001=0:9"], "Give --bounds either for all columns"),
        (["--row-groups", "soil"], "row groups 'soil' are neither"),
        (["--row", "site"], "no column 'year'. Name one of"),
        (["--row", "site", "--wide"], "Remove --wide"),
        (["--row-covariates", "absent.csv"], "absent.csv: No such file"),
        (["--row-effects", "fixed"], "'shrunk'"),
        (["--interaction-penalty", "big"], "'cv' or 'qut'"),
        (["--duplicates", "sum"], "--duplicates is for a long file"),
    ],
)
def test_invalid_option_is_explained_and_nothing_is_written(options, message, tmp_path):
    COUNTS.to_csv("counts.csv")
    assert message in run_impute("counts.csv", *options, exit_code=2)
    assert not (tmp_path / "out").exists()


def test_input_file_is_not_overwritten(tmp_path):
    (tmp_path / "out").mkdir()
    COUNTS.to_csv("out/imputed.csv")
    assert "would overwrite the input" in run_impute("out/imputed.csv", exit_code=2)


def test_group_effects_recover_simulated_differences():
    rng = np.random.default_rng(0)
    hobbies = ["music", "sport", "tv", "cards"]
    age_groups = np.arange(3000) % 5
    log_odds = np.outer(age_groups - 2, [-1, -0.6, 0, 0]) + rng.normal(size=(3000, 1))
    table = pd.DataFrame(log_odds + rng.logistic(size=log_odds.shape) > 0, columns=hobbies)
    table["age"] = [f"{20 * group}+" for group in age_groups]
    table.to_csv("hobbies.csv", index=False)
    run_impute("hobbies.csv", "--row-groups=Age", "--effect-penalty=0.1", NO_INTERACTION)
    effects = read_effects().query("kind == 'group'").groupby("column")["effect"]
    differences = effects.first() - effects.last()
    np.testing.assert_allclose(differences[hobbies], [3.4, 2, 0, 0], atol=0.45)


def test_bounds_apply_and_structural_missingness_is_kept_by_default():
    x = np.linspace(0, 10, 200)
    table = pd.DataFrame(
        {"x": x, "Dose": np.where(x < 7, x, np.nan), "treated": np.resize(["y", "n"], 200)}
    )
    table["days"] = np.where(table["treated"] == "y", 3 + x, np.nan)
    table.to_csv("trial.csv", index=False)
    assert "unless you pass --fill-all." in run_impute("trial.csv", "--bounds", "dose=0:8")
    imputed = pd.read_csv("out/imputed.csv")
    assert imputed["Dose"].max() == 8
    assert imputed["days"].isna().sum() == 100
    run_impute("trial.csv", "--fill-all")
    assert pd.read_csv("out/imputed.csv").notna().all(axis=None)
    assert "LOW:HIGH" in run_impute("trial.csv", "--bounds", "dose=8", exit_code=2)
