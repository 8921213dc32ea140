"""`rankframe trends` and `rankframe example`, and the trend reports in a browser."""

import base64
import hashlib
import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import rankframe as rf
from rankframe.cli import app

# Labels that must be escaped in HTML, in CSV and in Matplotlib.
UNSAFE_LABELS = ["<script>document.title='ran'</script>", "=1+1", "$x_{$"]
OVERFLOW_EXPRESSION = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
requires_chromium = pytest.mark.skipif(
    not shutil.which("chromium"), reason="No Chromium on the PATH"
)


def run_cli(*arguments, exit_code=0):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments])
    assert result.exit_code == exit_code, (result.output, result.exception)
    return result.output


def evaluate_in_browser(page, expression, directory):
    """Evaluate JavaScript in the page, in a frame with the width of a phone.

    The Content Security Policy is removed, so a script in an unescaped label would run too.
    """
    assert not re.search(r"""(src|href)=["'](?!data:|species/)""", page)
    script = (
        f"<script>onload = () => parent.postMessage(JSON.stringify({expression}), '*')</script>"
    )
    page = re.sub(r"<meta [^>]*Content-Security-Policy[^>]*>", "", page)
    (directory / "page.html").write_text(page.replace("</body>", script), encoding="utf-8")
    (directory / "frame.html").write_text(
        "<script>onmessage = e => document.title = e.data</script><iframe src=page.html width=360>"
    )
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--virtual-time-budget=5000",
        f"--user-data-dir={directory / 'profile'}",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command_line = ["chromium", *flags, "--dump-dom", (directory / "frame.html").as_uri()]
    process = subprocess.run(command_line, capture_output=True, text=True, timeout=120, check=True)
    return json.loads(html.unescape(re.search("<title>(.*)</title>", process.stdout)[1]))


@pytest.fixture(scope="module")
def survey():
    return rf.datasets.waterbirds(10, 8, coverage=(0.8, 0.8))


@pytest.fixture(scope="module")
def results_directory(survey, tmp_path_factory):
    """The results of a survey with unsafe site labels, read from files with decimal commas."""
    directory = tmp_path_factory.mktemp("trends")
    counts_path = directory / "counts.csv"
    sites_path = directory / "sites.csv"
    labels = dict(zip(survey.counts.index, UNSAFE_LABELS, strict=False))
    dialect = {"sep": ";", "decimal": ",", "lineterminator": "\r\n", "na_rep": "NA"}
    survey.counts.rename(labels).to_csv(counts_path, **dialect)
    survey.sites[["log_area", "region"]].rename(labels).to_csv(sites_path, **dialect)
    options = ["--site-covariates", sites_path, "--regions", "region"]
    run_cli("trends", counts_path, *options, "--out", directory / "out")
    return directory / "out"


def test_written_tables_match_library(survey, results_directory):
    expected = rf.trends(
        survey.counts, site_covariates=survey.sites[["log_area", "region"]], regions="region"
    )
    totals = pd.read_csv(results_directory / "totals.csv", index_col="year")
    pd.testing.assert_frame_equal(totals, expected.totals, check_dtype=False, atol=1e-5)
    slope = pd.read_csv(results_directory / "slope.csv")
    assert slope.loc[0, "category"] == expected.slope.category
    assert "'=1+1" in pd.read_csv(results_directory / "imputed.csv")["site"].tolist()


@requires_chromium
def test_report_renders_at_phone_width(results_directory, tmp_path):
    page = (results_directory / "report.html").read_text(encoding="utf-8")
    widths = "[...document.querySelectorAll('.plot > svg')].map(svg => svg.getBBox().width)"
    expression = f"[document.title, {OVERFLOW_EXPRESSION}, {widths}, document.body.innerText]"
    title, overflow, chart_widths, text = evaluate_in_browser(page, expression, tmp_path)
    assert title == "Population trend"
    assert overflow == 0
    assert len(chart_widths) == 9
    assert min(chart_widths) > 100
    headings = ["Totals", "Regions", "Important sites", "For the analyst", "deviance"]
    assert sorted(headings, key=text.index) == headings
    assert UNSAFE_LABELS[0] in text


@requires_chromium
def test_scheme_table_sorts_despite_unsafe_labels_and_unknown_trend(tmp_path):
    scheme = rf.datasets.scheme(5, 20, 14)
    labels = dict(zip(scheme.species.index, [*UNSAFE_LABELS, "Long" * 40, "Rare"], strict=True))
    counts = scheme.counts.replace({"species": labels})
    counts.loc[counts["species"] == "Rare", "count"] = 0
    counts.loc[counts.index[-1], "count"] = 10**9
    results = rf.trends(counts)
    page = rf.report.html(results)
    script = re.search("<script>(.*?)</script>", page, re.DOTALL)[1]
    assert base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() in page
    sort_rows = (
        "(document.querySelector('.sortable [data-column=\"2\"]').click(), "
        "[...document.querySelectorAll('.sortable tbody th')].map(cell => cell.textContent))"
    )
    expression = f"[document.title, {OVERFLOW_EXPRESSION}, {sort_rows}, {sort_rows}]"
    title, overflow, ascending, descending = evaluate_in_browser(page, expression, tmp_path)
    expected = list(results.slopes.sort_values("log_slope").index)
    assert title == "Population trends"
    assert overflow == 0
    assert ascending == expected
    assert descending == [*reversed(expected[:-1]), "Rare"]


def test_written_scheme_tables_match_library(command):
    scheme = rf.datasets.scheme(4, 20, 14)
    options = ["--groups", scheme.species, "--threshold", scheme.species, "--regions=region"]
    command("trends", scheme.counts, *options, "--base-year=2012-2014", "--periods=10,2012-2020")
    expected = rf.trends(scheme.counts, regions="region", base_year=(2012, 2014))
    indicator = pd.read_csv("out/indicator.csv", index_col=["group", "year"]).loc["Waders"]
    expected_indicator = expected.indicator(["Wader 1", "Wader 2"])
    np.testing.assert_allclose(indicator["upper"], expected_indicator.index["upper"], atol=1e-5)
    periods = pd.read_csv("out/periods.csv")["period"].unique().tolist()
    assert periods == ["2011 to 2024", "2015 to 2024", "2012 to 2020"]
    assert pd.read_csv("out/site_importance.csv")["probability"].max() > 0.9
    assert 'href="species/Duck_1/report.html"' in Path("out/report.html").read_text("utf-8")
    species_directory = Path("out/species/Duck_1")
    assert "<title>Duck 1</title>" in (species_directory / "report.html").read_text("utf-8")
    flags = pd.read_csv(species_directory / "imputed_flags.csv", index_col=0)
    np.testing.assert_array_equal(flags, expected["Duck 1"].counts.isna())
    covariance = pd.read_csv(species_directory / "expected_covariance.csv", index_col=0)
    np.testing.assert_allclose(covariance, expected["Duck 1"].covariance, rtol=1e-5)


def test_long_file_of_several_species_with_sentinel(survey, tmp_path):
    records = survey.counts.fillna(-1).astype(int).stack().rename("Number").reset_index()
    records = pd.concat([records.assign(Species="../teal"), records.assign(Species="=coot")])
    records.to_csv(tmp_path / "long.csv", index=False)
    output_path = tmp_path / "out"
    arguments = ["trends", tmp_path / "long.csv", "--out", output_path, "--model=trim"]
    assert "--count NAME" in run_cli(*arguments, exit_code=2)
    assert "--na -1" in run_cli(*arguments, "--count", "number", exit_code=2)
    assert not output_path.exists()
    run_cli(*arguments, "--count", "number", "--na", "-1")
    summary = pd.read_csv(output_path / "summary.csv")
    expected = rf.trends(survey.counts, model="trim").slope.log_slope
    np.testing.assert_allclose(summary["log_slope"], expected, atol=1e-6)
    directories = [path.parent.name for path in output_path.glob("species/*/report.html")]
    assert sorted(directories) == ["coot", "teal"]


def test_input_file_is_not_overwritten(survey, tmp_path):
    path = tmp_path / "totals.csv"
    survey.counts.to_csv(path)
    original = path.read_bytes()
    assert "would overwrite" in run_cli("trends", path, "--out", tmp_path, exit_code=2)
    assert path.read_bytes() == original


def test_example_files_are_labelled_as_simulated(tmp_path):
    run_cli("example", "--out", tmp_path)
    counts = pd.read_csv(tmp_path / "simulated_counts.csv", index_col="site")
    np.testing.assert_array_equal(counts, rf.datasets.waterbirds().counts)


def test_rerun_removes_stale_results_and_keeps_user_files(survey, results_directory, tmp_path):
    output_path = shutil.copytree(results_directory, tmp_path / "out")
    (output_path / "summary.csv").write_text("user data")
    stale_files = {"effects.csv", "region_totals.csv"}
    assert stale_files < set(os.listdir(output_path))
    survey.counts.to_csv(tmp_path / "counts.csv")
    run_cli("trends", tmp_path / "counts.csv", "--model=trim", "--out", output_path)
    assert stale_files.isdisjoint(os.listdir(output_path))
    assert (output_path / "summary.csv").read_text() == "user data"


def test_species_directories_are_independent_of_order_and_keep_user_files(survey, tmp_path):
    table = survey.counts.assign(species=["teal", "Teal.", "鴨", "aux", "coot"] * 2)
    output_path = tmp_path / "out"
    user_file = output_path / "species" / "coot" / "notes.txt"
    user_file.parent.mkdir(parents=True)
    user_file.write_text("user data")

    def list_species_directories(counts):
        counts.to_csv(tmp_path / "counts.csv")
        run_cli("trends", tmp_path / "counts.csv", "--model=trim", "--out", output_path)
        return {path.parent.name for path in output_path.glob("species/*/totals.csv")}

    directories = list_species_directories(table)
    assert list_species_directories(table[::-1][1:]) == directories
    assert len({name.lower() for name in directories} - {"aux"}) == 5
    assert {"coot", "鴨"} < directories
    assert user_file.read_text() == "user data"


@pytest.mark.parametrize(
    "name", ["totals.csv", "report.html", "summary.csv", "species/b/slope.csv"]
)
def test_conflicting_user_file_stops_run_before_fit(survey, tmp_path, monkeypatch, name):
    # Calling it would raise TypeError, and change the exit code.
    monkeypatch.setattr(rf, "trends", None, raising=False)
    survey.counts.assign(species=["a", "b"] * 5).to_csv(tmp_path / "counts.csv")
    user_file = tmp_path / name
    user_file.parent.mkdir(parents=True, exist_ok=True)
    user_file.write_text("user data")
    output = run_cli("trends", tmp_path / "counts.csv", "--out", tmp_path, exit_code=2)
    assert f"{user_file} is in the way" in output
    assert user_file.read_text() == "user data"


def test_covariates_are_named_by_column_list_and_by_file_name(survey, tmp_path):
    survey.sites.join(survey.counts).to_csv(tmp_path / "counts.csv")
    rng = np.random.default_rng(0)
    options = ["--site-covariates", "Habitat,log_area"]
    for name in ("wind", "ice"):
        path = tmp_path / f"{name}.csv"
        pd.DataFrame(rng.random(survey.counts.shape), *survey.counts.axes).to_csv(path)
        options += ["--visit-covariates", path]
    output = run_cli("trends", tmp_path / "counts.csv", *options, "--out", tmp_path)
    assert "Unused columns: 'latitude', 'region'." in output
    assert {"wind", "ice", "log_area"} < set(pd.read_csv(tmp_path / "effects.csv")["name"])


def test_species_on_cluster_match_local_result(survey, dask_client, tmp_path):
    table = pd.concat({"teal": survey.counts, "coot": 2 * survey.counts}, names=["species"])
    table.to_csv(tmp_path / "counts.csv")

    def count_executed_tasks():
        counts = dask_client.run(lambda dask_worker: dask_worker.state.executed_count)
        return sum(counts.values())

    expected = rf.trends(table.reset_index(), n_jobs=1).totals
    task_count = count_executed_tasks()
    pd.testing.assert_frame_equal(rf.trends(table.reset_index()).totals, expected)
    assert count_executed_tasks() > task_count

    task_count = count_executed_tasks()
    address = dask_client.scheduler.address
    run_cli("trends", tmp_path / "counts.csv", "--scheduler", address, "--out", tmp_path)
    assert count_executed_tasks() > task_count
    totals = pd.read_csv(tmp_path / "totals.csv", index_col=["species", "year"])
    np.testing.assert_allclose(totals, expected, atol=1e-5)
