"""Structural missingness, and the checks that come with an imputation."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure

import rankframe as rf
from tests.loris.samples import (
    mask_at_random,
    simulate_measurements,
    simulate_people,
    simulate_survey,
)


def simulate_smokers():
    rng = np.random.default_rng(0)
    smoker = rng.choice(["yes", "no"], 120)
    daily = np.where((smoker == "yes") & (rng.random(120) < 0.8), rng.poisson(16, 120), np.nan)
    return pd.DataFrame({"age": rng.normal(50, 12, 120), "smoker": smoker, "daily": daily})


def test_structurally_missing_values_are_imputed_only_on_request():
    model = rf.Loris().fit(table := simulate_smokers())
    for imputed in (model.impute(), model.sample(1)[0]):
        assert imputed["daily"].isna().equals(table["smoker"] == "no")
    assert "'daily' is never given where 'smoker' is 'no'" in model.notes_[0]
    complete_results = (
        model.impute(fill_all=True),
        model.sample(1, fill_all=True)[0],
        model.transform(table),
    )
    for imputed in (
        *complete_results,
        model.strip().transform(table),
        rf.Loris().fit_transform(table),
    ):
        assert imputed["daily"].notna().all()
    kept = rf.Loris().fit(pl.from_pandas(table)).impute()["daily"].null_count()
    assert kept == (table["smoker"] == "no").sum()


def test_rare_category_is_not_mistaken_for_structural_missingness():
    table = mask_at_random(simulate_measurements(100).assign(kind=["rare"] + 99 * ["usual"]), 0.1)
    table.loc[0, ["v0", "kind"]] = np.nan, "rare"
    assert rf.Loris().fit(table).impute().notna().all(axis=None)


def test_held_out_scores_match_true_imputation_error():
    truth = simulate_measurements(3000, 5, noise=0.5).assign(
        noise=np.random.default_rng(1).normal(size=3000)
    )
    model = rf.Loris().fit(table := mask_at_random(truth))
    real = ((model.impute() - truth)[table.isna()] ** 2).mean() / truth.var()
    result = model.diagnostics().held_out
    # The second fit has fewer cells in each row, so it does a little worse.
    assert (result["error"] - real).between(-0.1, 0.2).all()
    assert result.loc["noise", "error"] > 0.98
    assert result["coverage"].mean() == pytest.approx(0.9, abs=0.03)


def test_sampled_values_have_original_units_and_categories():
    result = rf.Loris().fit(table := mask_at_random(simulate_people())).diagnostics()
    np.testing.assert_allclose(result.observed["income"], table["income"])
    assert result.drawn["region"].notna().tolist() == 3 * table["region"].isna().tolist()
    assert set(result.drawn["sex"].dropna()) == {"F", "M"}
    assert result.held_out["coverage"].notna().tolist() == 3 * [True] + 5 * [False]


def simulate_ratings():
    rng = np.random.default_rng(0)
    return mask_at_random(pd.DataFrame(rng.normal(size=(300, 2)) @ rng.normal(size=(2, 120))), 0.9)


@pytest.mark.parametrize(
    "table",
    [
        mask_at_random(simulate_people()),
        simulate_survey()[0],
        simulate_smokers(),
        mask_at_random(simulate_measurements()).set_axis([*"aabcde"], axis=1),
        simulate_ratings(),
        np.floor(np.exp(simulate_ratings() / 2)),
    ],
)
def test_diagnostic_plots_show_the_diagnostics(table):
    model = rf.Loris().fit(table)
    diagnostics = model.diagnostics()

    (image,) = rf.plot.holes(model, Figure().add_subplot()).images
    assert image.get_array().shape[0] == diagnostics.observed.shape[1]
    assert image.get_array().mean() == pytest.approx(
        diagnostics.observed.isna().mean(axis=None), abs=0.01
    )

    *_, errors, _ = rf.plot.held_out(model, Figure().add_subplot()).lines
    assert len(errors.get_xdata()) >= min(table.shape[1], 30)
    plotted_errors = pd.Series(errors.get_xdata()).dropna()
    assert len(plotted_errors) > 1
    assert plotted_errors.isin(diagnostics.held_out["error"].clip(upper=1.5)).all()

    ax = rf.plot.observed_and_drawn(model, Figure().add_subplot())
    # A mostly missing table stores no missing cells, and has no imputations to show.
    if table.isna().mean(axis=None) > 0.8:
        assert [text.get_text()[:12] for text in ax.texts] == ["There are no"]
    else:
        panels = ax.child_axes or [ax]
        assert len(panels) == table.isna().any().sum()
        assert all(np.ptp(panel.lines[-1].get_xydata()) > 0 for panel in panels)

    page = rf.report.html(model)
    assert (
        page.index("Pattern of missing values")
        < page.index("How well each")
        < page.index("The columns")
    )
    assert "Pattern of missing values" not in rf.report.html(model.strip())
