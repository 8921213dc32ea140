"""What LORIS, trends and regression do alike."""

import numpy as np
import pandas as pd
import pytest

import rankframe as rf
from tests.loris.samples import mask_at_random, simulate_measurements, simulate_survey

TABLE = simulate_measurements(60, 7)
X = TABLE.iloc[:, :4]
Y = TABLE.iloc[:, 4:]
RESULTS = {
    "totals.csv": lambda: rf.trends(simulate_survey()[0], model="trim"),
    "row_scores.csv": lambda: rf.Loris().fit(mask_at_random(TABLE)),
    "coefficients.csv": lambda: rf.compare_regressions(X, Y, ["reduced-rank"], cv=2),
}


@pytest.mark.parametrize("name", RESULTS)
def test_every_result_is_summarised_and_saved(name, tmp_path):
    result = RESULTS[name]()
    assert repr(result.summary()).count("\n") > 2
    assert tmp_path / name in rf.report.save(result, tmp_path, title="Geese & ducks")
    assert len(pd.read_csv(tmp_path / name)) > 4
    assert "<h1>Geese &amp; ducks" in (tmp_path / "report.html").read_text(encoding="utf-8")
    with pytest.raises(rf.InputError, match="must be a directory path"):
        rf.report.save(result, tmp_path / "page.html")


def test_report_and_plot_reject_unsupported_result_type():
    model = rf.ReducedRankRegression().fit(X, Y)
    for function in (rf.report.html, rf.plot.validation_curve, rf.plot.totals):
        with pytest.raises(rf.InputError, match="this ReducedRank"):
            function(model)


@pytest.mark.parametrize("estimator", [rf.Loris, rf.RowSparseRegression])
def test_estimators_accept_the_same_seed_types(estimator):
    first, second = (estimator(random_state=np.random.default_rng(1)).fit(X, Y) for _ in range(2))
    pd.testing.assert_frame_equal(first.validation_, second.validation_)
    with pytest.raises(rf.InputError, match="random_state must be an integer"):
        estimator(random_state="one").fit(X, Y)


def test_regression_labels_its_coefficients():
    model = rf.LeastSquaresRegression().fit(X, Y)
    frame = model.coefficients()
    np.testing.assert_allclose(X @ frame.iloc[1:] + frame.loc["(intercept)"], model.predict(X))
    assert list(frame.columns) == list(Y.columns)
    assert "3 responses on 4 of 4 predictors" in model.summary()
    assert rf.LeastSquaresRegression().fit(X, Y["v4"]).coefficients().shape == (5, 1)


def test_columns_table_reports_explained_deviance():
    table = TABLE.assign(noise=np.random.default_rng(1).normal(size=60))
    table["rare"] = table["v0"].where(table.index < 9)
    model = rf.Loris().fit(mask_at_random(table))
    assert model.columns_["explained"]["noise"] < 0.2 < model.columns_["explained"][:7].median()
    assert "at least 80% missing are imputed too: 'rare'" in model.summary()


def test_save_replaces_only_files_in_the_manifest(tmp_path):
    counts, sites, _ = simulate_survey()
    rf.report.save(rf.trends(counts, model="trim", regions=sites["habitat"]), tmp_path)
    assert (tmp_path / "region_totals.csv").exists()
    rf.report.save(result := rf.trends(counts, model="trim"), tmp_path)
    assert not (tmp_path / "region_totals.csv").exists()
    user_directory = tmp_path / "user"
    user_directory.mkdir()
    (user_directory / "imputed.csv").write_text("mine")
    with pytest.raises(rf.InputError, match="no earlier run wrote it"):
        rf.report.save(result, user_directory)
    assert [path.read_text() for path in user_directory.iterdir()] == ["mine"]


def test_predictors_labelled_by_years_keep_their_labels():
    years = X.set_axis([2001, 2002, 2003, 2004], axis=1)
    result = rf.compare_regressions(years, Y, ["sparse-low-rank"], cv=2)
    assert len(result.shortlist)
    assert list(result.coefficients().index) == ["(intercept)", 2001, 2002, 2003, 2004]
    assert "2001" in rf.LeastSquaresRegression().fit(years, Y).summary()
    assert "Which predictors matter" in rf.report.html(result)
