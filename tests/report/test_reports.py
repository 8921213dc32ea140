"""The text and the files of whole reports."""

import copy
import re
from dataclasses import replace

import numpy as np
import pytest

import rankframe as rf
from rankframe.report import file_names
from tests.loris.samples import (
    create_untuned_model,
    mask_at_random,
    simulate_measurements,
    simulate_people,
)


def extract_header(page):
    return re.search("<header>(.*)</header>", page, re.DOTALL)[1]


def save_and_list_files(result, directory):
    return {path.relative_to(directory).as_posix() for path in rf.report.save(result, directory)}


@pytest.fixture(scope="module")
def trends():
    survey = rf.datasets.waterbirds(10, 8, coverage=(0.8, 0.8))
    return rf.trends(
        survey.counts, site_covariates=survey.sites[["log_area", "region"]], regions="region"
    )


@pytest.fixture(scope="module")
def scheme_trends():
    return rf.trends(rf.datasets.scheme(2, 10, 8).counts, model="trim", threshold=5)


@pytest.fixture(scope="module")
def imputation():
    return create_untuned_model(interaction_penalty=np.inf).fit(
        mask_at_random(simulate_measurements())
    )


@pytest.mark.parametrize(
    ("method", "name"), [("state-space", "state-space"), ("loris", "LORIS"), ("trim", "TRIM")]
)
def test_trend_report_names_model_in_header_and_methods(trends, method, name):
    page = rf.report.html(replace(trends, method=method), subtitle="counts.csv")
    assert f"counts.csv \N{MIDDLE DOT} Model: {name}<" in extract_header(page)
    assert f"<strong>{name}" in page.partition("<h2>Methods</h2>")[2]


def test_scheme_report_names_model_in_header_and_methods(scheme_trends):
    page = rf.report.html(scheme_trends)
    assert "<p>Model: TRIM</p>" in extract_header(page)
    assert "<strong>TRIM" in page.partition("<h2>Methods</h2>")[2]


@pytest.mark.parametrize(
    ("method", "expected", "unexpected"),
    [("state-space", "Akaike", "lasso"), ("loris", "lasso", "Akaike")],
)
def test_selection_frequency_is_defined_for_the_model(trends, method, expected, unexpected):
    page = rf.report.html(replace(trends, method=method))
    assert expected in page
    assert unexpected not in page


@pytest.mark.parametrize("name", ["chained", "factor", "state-space", "convex"])
def test_imputation_report_names_model_in_header_and_text(imputation, name):
    model = copy.copy(imputation)
    model.imputation_model_ = name
    page = rf.report.html(model)
    assert f"Imputation model: {name}<" in extract_header(page)
    assert re.findall(r"imputed by the <strong>(\S+) model", page) == [name]


def test_imputation_report_escapes_labels():
    table = mask_at_random(simulate_people()).rename(
        columns={"height": "<script>$\\x{$", "grade": "<b>"}
    )
    page = rf.report.html(create_untuned_model().fit(table, row_groups="<b>"), subtitle="<i>")
    assert "&lt;script&gt;" in page
    assert not any(tag in page for tag in ("<script", "<b>", "<i>"))
    assert page.count("<img") == 3


def test_species_file_list_matches_written_files(trends, tmp_path):
    expected = file_names.list_species_files(has_effects=True, has_regions=True)
    assert save_and_list_files(trends, tmp_path) == set(expected)


def test_scheme_file_list_matches_written_files(scheme_trends, tmp_path):
    species_files = file_names.list_species_files(has_effects=False, has_regions=False)
    expected = file_names.list_scheme_files(scheme_trends, species_files, has_threshold=True)
    assert save_and_list_files(scheme_trends, tmp_path) == set(expected)


def test_imputation_file_list_matches_written_files(imputation, tmp_path):
    # Only the command writes the imputed table itself.
    expected = set(file_names.list_imputation_files(0, "csv")) - {"imputed.csv"}
    assert save_and_list_files(imputation, tmp_path) == expected


def test_regression_file_list_matches_written_files(tmp_path):
    table = simulate_measurements()
    comparison = rf.compare_regressions(table.iloc[:, :3], table.iloc[:, 3:], "least-squares", cv=2)
    expected = file_names.list_regression_files(has_predictions=False)
    assert save_and_list_files(comparison, tmp_path) == set(expected)
