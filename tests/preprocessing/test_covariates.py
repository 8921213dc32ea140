"""Covariates, groups, offsets, weights and dictionaries: input formats, and units of effects."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import sparse

import rankframe as rf
from tests.loris.samples import (
    YEARS,
    create_untuned_model,
    mask_at_random,
    simulate_measurements,
    simulate_survey,
)

COUNTS, SITES, WEATHER = simulate_survey()
N_SITES, N_YEARS = COUNTS.shape
EFFORT = pd.DataFrame(np.random.default_rng(1).uniform(1, 3, COUNTS.shape), SITES.index, YEARS)


def shuffle_rows(frame):
    return frame.sample(frac=1, random_state=1)


def to_polars(frame):
    return pl.from_pandas(frame.reset_index().rename(columns=str))


def add_unmatched_rows(frame):
    return pd.concat([frame, frame[:2].rename(lambda label: label * 2)])


def fit_link_matrix(table=COUNTS, **side_information):
    return np.asarray(create_untuned_model(tol=1e-8).fit(table, **side_information).fitted("link"))


def assert_fits_match(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def get_effect(model, name):
    return model.effects_.set_index("name").loc[name, "effect"]


TABLES = {
    "index": COUNTS,
    "text years": COUNTS.add_prefix("X"),
    "first column": COUNTS.reset_index(),
    "polars": to_polars(COUNTS),
}
COVARIATE_FORMATS = {
    "shuffled": shuffle_rows,
    "extra rows": lambda frame: shuffle_rows(add_unmatched_rows(frame)),
    "first column": lambda frame: shuffle_rows(frame.reset_index()),
    "other name": lambda frame: shuffle_rows(frame).rename_axis("label").reset_index(),
    "unnamed text": lambda frame: shuffle_rows(frame).rename(str).rename_axis(None),
    "polars": lambda frame: to_polars(shuffle_rows(frame)),
}


@pytest.fixture(scope="module")
def link_with_covariates():
    link_matrix = fit_link_matrix(row_covariates=SITES, column_covariates=WEATHER)
    assert np.abs(link_matrix - fit_link_matrix()).max() > 0.05
    return link_matrix


@pytest.mark.parametrize("covariate_format", COVARIATE_FORMATS)
@pytest.mark.parametrize("table_format", TABLES)
def test_covariates_are_joined_by_label(table_format, covariate_format, link_with_covariates):
    convert = COVARIATE_FORMATS[covariate_format]
    actual = fit_link_matrix(
        TABLES[table_format], row_covariates=convert(SITES), column_covariates=convert(WEATHER)
    )
    assert_fits_match(actual, link_with_covariates)


@pytest.mark.parametrize("covariate_format", COVARIATE_FORMATS)
@pytest.mark.parametrize("table_format", TABLES)
def test_error_names_the_label_absent_from_the_covariates(table_format, covariate_format):
    table = TABLES[table_format]
    convert = COVARIATE_FORMATS[covariate_format]
    with pytest.raises(rf.InputError, match=r"no row for .*'s07'"):
        create_untuned_model().fit(table, row_covariates=convert(SITES.rename({"s07": "zz"})))
    with pytest.raises(rf.InputError, match=r"no row for .*2003"):
        create_untuned_model().fit(table, column_covariates=convert(WEATHER.rename({2003: 1990})))


def test_single_covariate_gives_the_same_fit_in_every_format():
    area = SITES["area"]
    expected = fit_link_matrix(row_covariates=SITES[["area"]])
    inputs = [shuffle_rows(area), area.to_numpy(), list(area), {"a": list(area)}, pl.Series(area)]
    for covariate in inputs:
        assert_fits_match(fit_link_matrix(row_covariates=covariate), expected)


def test_categorical_covariate_uses_its_mode_as_reference():
    counts = COUNTS.mul(np.where(SITES["habitat"] == "lake", 5, 1), axis=0)
    model = rf.Loris().fit(counts, row_covariates=SITES)
    contrasts = model.effects_.dropna(subset="reference").set_index("name")
    assert set(contrasts["reference"]) == {SITES["habitat"].mode()[0]}
    lake, marsh = contrasts["effect"].reindex(["habitat=lake", "habitat=marsh"], fill_value=0)
    assert lake - marsh == pytest.approx(np.log(5), abs=0.5)


@pytest.mark.parametrize("n_noise_covariates", [1, 70])
def test_fit_converges_with_collinear_or_more_covariates_than_rows(n_noise_covariates):
    noise = np.random.default_rng(0).normal(size=(N_SITES, n_noise_covariates))
    covariates = pd.DataFrame(noise, SITES.index).assign(area=SITES["area"])
    covariates["total"] = covariates[0] + covariates["area"] / 10
    model = rf.Loris().fit(COUNTS, row_covariates=covariates)
    assert model.converged_
    combined_effect = get_effect(model, "area") + get_effect(model, "total") / 10
    assert combined_effect == pytest.approx(0.06, abs=0.025)


def test_missing_covariate_value_is_imputed_by_the_mean():
    incomplete = SITES.assign(area=SITES["area"].mask(SITES.index == "s03"))
    mean_imputed = incomplete.fillna({"area": incomplete["area"].mean()})
    model = create_untuned_model(standardize=False).fit(COUNTS, row_covariates=incomplete)
    expected = (
        create_untuned_model(standardize=False).fit(COUNTS, row_covariates=mean_imputed).fitted()
    )
    assert_fits_match(model.fitted(), expected)
    assert "'area' lacks 1 value, which counts as its average" in model.summary()


def test_uninformative_covariates_are_dropped_with_a_note():
    uninformative = {
        "constant_number": 1.0,
        "constant_text": "x",
        "all_missing": np.nan,
        "affine_copy": 3 - 2.47 * SITES["area"],
        "relabelled_copy": SITES["habitat"].str.upper(),
        "plot_id": np.arange(N_SITES),
    }
    model = rf.Loris().fit(COUNTS, row_covariates=SITES.assign(**uninformative))
    assert_fits_match(model.impute(), rf.Loris().fit_transform(COUNTS, row_covariates=SITES))
    summary = model.summary()
    for name in uninformative:
        assert f"covariate '{name}" in summary


def test_unpenalised_row_effects_absorb_row_covariates():
    model = create_untuned_model(row_effects="free").fit(COUNTS, row_covariates=SITES)
    assert get_effect(model, "area") == 0
    assert "absorb the row covariates 'area', 'habitat'" in model.summary()


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize(
    ("family", "glm_family"),
    [("poisson", sm.families.Poisson()), ("gaussian", sm.families.Gaussian())],
    ids=["poisson", "gaussian"],
)
def test_effects_equal_glm_coefficients_in_original_units(family, glm_family, standardize):
    model = rf.Loris(
        family,
        row_effects=None,
        column_effects=None,
        interaction_penalty=np.inf,
        effect_penalty=0,
        standardize=standardize,
        tol=1e-10,
    )
    model.fit(
        COUNTS,
        row_covariates=SITES[["area"]],
        column_covariates=WEATHER,
        cell_covariates={"effort": EFFORT},
        offset=np.log(EFFORT),
    )
    observed = COUNTS.stack().dropna()
    area = SITES["area"][observed.index.get_level_values(0)]
    rain = WEATHER["rain"][observed.index.get_level_values(1)]
    effort = EFFORT.stack()[observed.index].to_numpy()
    design = sm.add_constant(np.c_[area, rain, effort])
    expected = sm.GLM(observed.to_numpy(), design, glm_family, offset=np.log(effort)).fit().params
    actual = get_effect(model, ["intercept", "area", "rain", "effort"])
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize("products", [True, ("area", "rain"), [("area", "rain")]])
def test_product_effect_is_in_the_units_of_both_covariates(products):
    area = SITES[["area"]]
    rain = WEATHER[["rain"]]
    table = 0.003 * (area - area.mean()) @ (rain - rain.mean()).T.to_numpy()
    model = create_untuned_model(interaction_penalty=np.inf, effect_penalty=0).fit(
        table.set_axis(YEARS, axis=1),
        row_covariates=area,
        column_covariates=rain,
        products=products,
    )
    assert get_effect(model, "area x rain") == pytest.approx(0.003, rel=1e-3)


@pytest.mark.parametrize("argument", ["offset", "weights", "cell_covariates", "dictionary"])
@pytest.mark.parametrize("table_format", ["index", "polars"])
def test_cell_values_give_the_same_fit_in_every_format(table_format, argument):
    def fit_with_values(table, values):
        if argument in ("cell_covariates", "dictionary"):
            values = {"effort": values}
        return fit_link_matrix(table, **{argument: values})

    expected = fit_with_values(COUNTS, EFFORT)
    assert np.abs(expected - fit_link_matrix()).max() > 0.005
    permuted = shuffle_rows(EFFORT).iloc[:, ::-1]
    with_label_column = permuted.rename(columns=str).reset_index()
    for values in (permuted, with_label_column, to_polars(permuted), EFFORT.to_numpy()):
        assert_fits_match(fit_with_values(TABLES[table_format], values), expected)
    assert_fits_match(fit_with_values(COUNTS, sparse.csr_array(EFFORT)), expected)


@pytest.mark.parametrize("table_format", ["index", "polars"])
def test_cell_covariates_are_accepted_in_long_format(table_format):
    wind = (EFFORT * 100 % 2 > 1).replace({True: "y", False: "n"})
    expected = fit_link_matrix(cell_covariates={"effort": EFFORT, "wind": wind})
    indexed = shuffle_rows(pd.DataFrame({"effort": EFFORT.stack(), "wind": wind.stack()}))
    records = indexed.rename_axis(["Site", "year"]).reset_index()
    reordered = records[["year", "Site", "wind", "effort"]]
    for covariates in (indexed, records, reordered, pl.from_pandas(records)):
        actual = fit_link_matrix(TABLES[table_format], cell_covariates=covariates)
        assert_fits_match(actual, expected)
    with pytest.raises(rf.InputError, match="has two rows of 'effort'"):
        fit_link_matrix(cell_covariates=pd.concat([records, records[:1].assign(effort=9)]))


def test_offset_by_row_is_broadcast_over_columns():
    by_row = EFFORT[2001].rename("area")
    expected = fit_link_matrix(offset=np.tile(by_row, (N_YEARS, 1)).T)
    for offset in (shuffle_rows(by_row), by_row.to_numpy(), shuffle_rows(by_row).to_frame()):
        assert_fits_match(fit_link_matrix(offset=offset), expected)


def test_offset_by_column_is_broadcast_over_rows():
    by_column = EFFORT.iloc[0]
    expected = fit_link_matrix(offset=np.tile(by_column, (N_SITES, 1)))
    for offset in (shuffle_rows(by_column), by_column.to_numpy()):
        assert_fits_match(fit_link_matrix(offset=offset), expected)


def test_cell_of_weight_zero_is_treated_as_missing():
    weights = pd.DataFrame(1.0, SITES.index, YEARS)
    weights.iloc[::3, 2] = 0
    corrupted = COUNTS + 500 * (1 - weights)
    expected = fit_link_matrix(COUNTS.where(weights > 0))
    assert_fits_match(fit_link_matrix(corrupted, weights=weights), expected)


def test_row_groups_in_every_format_equal_their_indicator_dictionary():
    habitat = SITES["habitat"]
    expected = fit_link_matrix(row_groups=habitat)
    vectors = [shuffle_rows(habitat), list(habitat), habitat.to_numpy(), habitat.astype("category")]
    for groups in vectors:
        assert_fits_match(fit_link_matrix(row_groups=groups), expected)
    for names in ("habitat", ["habitat"]):
        from_covariates = fit_link_matrix(row_groups=names, row_covariates=habitat.to_frame())
        from_table = fit_link_matrix(COUNTS.assign(habitat=habitat), row_groups=names)
        assert_fits_match(from_covariates, expected)
        assert_fits_match(from_table, expected)
    matrices = [
        np.outer(habitat == category, column_indicator)
        for category in habitat.unique()
        for column_indicator in np.eye(N_YEARS)
    ]
    for dictionary in (matrices, np.array(matrices), list(map(sparse.coo_array, matrices))):
        assert_fits_match(fit_link_matrix(dictionary=dictionary), expected)


def test_group_effects_are_in_the_unit_of_each_column():
    groups = np.arange(400) % 4
    table = simulate_measurements(400) * [1, 1000, 1, 1, 1, 1]
    table.loc[groups == 2, "v1"] += 5000
    effects = rf.Loris().fit(mask_at_random(table), row_groups=groups).effects_
    largest = effects.loc[effects["standardised"].abs().idxmax()]
    assert (largest["name"], largest["column"]) == ("group=2", "v1")
    assert largest["effect"] == pytest.approx(5000, rel=0.15)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"weights": EFFORT.mask(COUNTS.max(axis=None) == COUNTS, -1)},
            "Site .*-1 is not a weight",
        ),
        ({"offset": EFFORT * np.nan}, "Site 's0.', column 2001: nan is not a finite offset"),
        ({"offset": np.ones((3, 3))}, r"offsets have shape \(3, 3\)"),
        ({"offset": EFFORT.drop(columns=2002)}, "offsets have no column 2002"),
        ({"weights": 0}, "Every observed cell has weight 0"),
        ({"row_covariates": np.ones((5, 2))}, "5 rows for 40"),
        ({"row_covariates": pd.concat([SITES, SITES[:1]])}, "list 's00' twice"),
        ({"row_covariates": SITES.assign(area=np.inf)}, "'area' has an infinite value"),
        ({"row_covariates": SITES.astype(str)}, "'area' holds numbers as text"),
        ({"row_covariates": SITES, "products": [("area", "sun")]}, "column covariate 'sun'"),
        ({"row_covariates": SITES, "row_groups": "soil"}, "'soil' are neither"),
        ({"dictionary": {"u": EFFORT * np.inf}}, "'u' has a value that is not finite"),
        ({"times": [1, 2]}, "times must be 8 distinct numbers"),
    ],
)
def test_invalid_side_information_raises_input_error(arguments, message):
    with pytest.raises(rf.InputError, match=message):
        create_untuned_model().fit(COUNTS, **arguments)


def test_times_argument_is_equivalent_to_year_labels():
    table = COUNTS.set_axis(list("abcdefgh"), axis=1).reset_index()
    expected = fit_link_matrix()
    for times in (YEARS, dict(zip("hgfedcba", YEARS[::-1], strict=True))):
        assert_fits_match(fit_link_matrix(table, times=times), expected)
