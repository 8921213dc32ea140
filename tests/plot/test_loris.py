"""The plots of a `Loris` show its fitted values."""

import numpy as np
import pytest

import rankframe as rf
from rankframe.plot.style import create_detached_axes
from tests.loris.samples import (
    create_untuned_model,
    mask_at_random,
    simulate_measurements,
    simulate_survey,
)

COUNTS, SITES, WEATHER = simulate_survey()


@pytest.fixture(scope="module")
def model():
    return rf.Loris(effect_penalty=0.2, time_scale=None).fit(
        COUNTS, row_covariates=SITES, column_covariates=WEATHER, row_groups="habitat"
    )


def test_biplot_inner_products_are_proportional_to_interaction():
    model = create_untuned_model().fit(mask_at_random(simulate_measurements()))
    ax = create_detached_axes()
    assert rf.plot.biplot(model, ax) is ax
    columns, rows = (np.asarray(points.get_offsets()) for points in ax.collections)
    interaction = model.interaction_
    expected = (
        interaction.left[:, :2] * interaction.singular_values[:2] @ interaction.right[:, :2].T
    )
    products = rows @ columns.T
    np.testing.assert_allclose(products / products.std(), expected / expected.std(), atol=1e-9)


def test_biplot_arrows_are_covariate_correlations(model):
    expected = np.corrcoef(SITES["area"], model.interaction_.row_scores["axis_1"])[0, 1]
    tips = {
        text.get_text(): text.xy for text in rf.plot.biplot(model, create_detached_axes()).texts
    }
    assert tips["area"][0] == pytest.approx(expected)
    assert "rain" in tips


def test_biplot_of_stripped_model_has_only_columns(model):
    assert len(rf.plot.biplot(model.strip(), create_detached_axes()).collections) == 1


def test_scree_plot_shows_singular_values(model):
    bars = rf.plot.singular_values(model, create_detached_axes()).patches
    assert [bar.get_height() for bar in bars] == list(model.interaction_.singular_values)


def test_largest_standardised_effect_is_first_bar(model):
    ax = rf.plot.effects(model, create_detached_axes())
    assert ax.get_yticklabels()[0].get_text() == "area"
    assert ax.patches[0].get_width() == model.effects_["standardised"][0]


def test_validation_curve_minimum_is_near_selected_penalty(model):
    curve = rf.plot.validation_curve(model, create_detached_axes()).lines[0]
    best_penalty = curve.get_xdata()[np.argmin(curve.get_ydata())]
    assert best_penalty == pytest.approx(model.interaction_penalty_, rel=0.6)


def test_group_effects_are_plotted_as_heatmap(model):
    image = rf.plot.effects(model, create_detached_axes(), kind="group").images[0].get_array()
    group_effects = model.effects_.query("kind == 'group'")
    expected = group_effects.pivot(index="name", columns="column", values="effect")
    np.testing.assert_array_equal(image, expected)
    assert image.any()


def test_absent_terms_are_explained():
    model = create_untuned_model(interaction_penalty=np.inf).fit(simulate_measurements())
    for plot, expected in (
        (rf.plot.biplot, "There is no interaction"),
        (rf.plot.singular_values, "There is no interaction"),
        (rf.plot.effects, "There are no covariate or group effects"),
    ):
        assert plot(model, create_detached_axes()).texts[0].get_text() == expected
    with pytest.raises(rf.InputError, match="not cross-validated"):
        rf.plot.validation_curve(model, create_detached_axes())
    assert "main effects alone" in rf.report.html(model)
