"""`rankframe regress`, from input files to output files."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from rankframe.cli import app
from tests.regression.problems import simulate_clustered_noise, simulate_frames

FAST_OPTIONS = ["--model", "least-squares", "--model", "sparse-low-rank", "--folds", "2"]


def write_table(frame, path):
    frame.to_csv(path, index=frame.index.name is not None)
    return str(path)


def run_regress(directory, x, y, *options, new_rows=None):
    arguments = ["regress", write_table(x, directory / "x.csv")]
    if y is not None:
        arguments.append(write_table(y, directory / "y.csv"))
    if new_rows is not None:
        arguments += ["--predict", write_table(new_rows, directory / "new.csv")]
    return CliRunner().invoke(app, [*arguments, "--out", str(directory / "out"), *options])


def read_output(directory, name, index_col=0):
    return pd.read_csv(directory / "out" / f"{name}.csv", index_col=index_col)


def read_report(directory):
    return (directory / "out" / "report.html").read_text(encoding="utf-8")


def test_command_joins_by_label_compares_models_and_predicts(tmp_path):
    x, y = simulate_frames()
    x["soil"] = np.tile(["clay", "sand"], 40)
    y["mid"] += 4 * (x["soil"] == "sand")
    new_rows = x.iloc[:5, ::-1].assign(unused=1)
    result = run_regress(tmp_path, x[::-1], y, "--folds", "2", new_rows=new_rows)
    assert result.exit_code == 0, result.output

    scores = read_output(tmp_path, "comparison")
    assert len(scores) == 8
    assert scores["error"].round(10).is_monotonic_increasing
    assert scores["error"].iloc[0] < 0.4
    assert f"Best: {scores.index[0]}." in result.output
    assert read_output(tmp_path, "predictors").loc[["<b>$a$", "'=b"], "shortlisted"].all()

    predictions = read_output(tmp_path, "predictions")
    design = np.column_stack([np.ones(5), x.iloc[:5, :6], pd.get_dummies(x["soil"])[:5]])
    np.testing.assert_allclose(
        predictions, design @ read_output(tmp_path, "coefficients").to_numpy()
    )
    assert predictions.index.equals(new_rows.index)

    report = read_report(tmp_path)
    assert report.count('role="img"') == 2
    assert "&lt;b&gt;$a$" in report
    assert "<b>" not in report


def test_pure_noise_is_reported_as_unpredictable(tmp_path):
    x, y = simulate_frames()
    y[:] = np.random.default_rng(5).standard_normal(y.shape)
    result = run_regress(tmp_path, x.reset_index(drop=True), y, *FAST_OPTIONS)
    assert "Nothing predicts these responses" in result.output
    assert "No model found anything" in read_report(tmp_path)


def test_invalid_files_are_rejected_with_location_and_without_output(tmp_path):
    x, y = simulate_frames()
    x_with_soil = x.assign(soil=np.tile(["clay", "sand"], 40))
    x_with_notes = x.assign(note=[f"text {row}" for row in range(80)])
    tables_by_message = {
        "no row for gene 'gene 0'": (x[1:], None),
        "79 rows for 80": (x[1:].reset_index(drop=True), None),
        "Gene 'gene 3', column 'c' is missing": (x.assign(c=x["c"].drop("gene 3")), None),
        "80 distinct values": (x_with_notes, None),
        "has no column 'f'": (x, x.iloc[:, :5]),
        "category 'peat', which the model was not fitted on": (x_with_soil, x.assign(soil="peat")),
    }
    for message, (predictors, new_rows) in tables_by_message.items():
        result = run_regress(tmp_path, predictors, y, *FAST_OPTIONS, new_rows=new_rows)
        assert result.exit_code == 2
        assert message in result.output
        assert not (tmp_path / "out").exists()


def test_unknown_model_lists_alternatives(tmp_path):
    x, y = simulate_frames()
    assert "Choose from" in run_regress(tmp_path, x, y, "--model", "ridge").output


@pytest.mark.parametrize(
    "options", ["--groups family", "--ordered --drop family", "--unpenalized family"]
)
def test_groups_order_and_confounders_each_prevent_spurious_effects(tmp_path, options):
    x, y, groups = simulate_clustered_noise()
    table = pd.DataFrame(np.c_[x, y]).add_prefix("v").assign(family=[f"f{code}" for code in groups])
    arguments = f"--responses v12,v13,v14,v15,v16 --model row-sparse {options}".split()
    result = run_regress(tmp_path, table, None, *arguments, new_rows=table)
    assert result.exit_code == 0, result.output
    selected = read_output(tmp_path, "predictors").query("effect > 0").index
    assert all(name.startswith("family=") for name in selected)
    if "--unpenalized" in options:
        assert len(selected) == 12
        lower = read_output(tmp_path, "predictions_lower", index_col=None)["v12"]
        upper = read_output(tmp_path, "predictions_upper", index_col=None)["v12"]
        assert ((lower < y[:, 0]) & (y[:, 0] < upper)).mean() == pytest.approx(0.95, abs=0.04)
