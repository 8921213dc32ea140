"""Tables on which other tools fail, with default settings."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import rankframe as rf
from tests.loris.samples import (
    assert_observed_preserved,
    create_untuned_model,
    mask_at_random,
    simulate_measurements,
    simulate_people,
    simulate_survey,
)


@pytest.mark.parametrize("columns", [None, range(2001, 2007)])
@pytest.mark.parametrize("value", [100, 0, 1, -2.5, 1e9])
def test_constant_table_is_imputed_with_its_constant(value, columns):
    table = pd.DataFrame(np.full((6, 6), float(value)), columns=columns)
    table.iloc[2, 3] = np.nan
    model = rf.Loris().fit(table)
    assert model.converged_
    assert model.impute().iloc[2, 3] == value
    assert model.sample(1)[0].iloc[2, 3] == value


def test_empty_rows_are_imputed_from_covariates():
    counts, sites, _ = simulate_survey(80)
    empty = [sites["area"].idxmin(), sites["area"].idxmax()]
    counts.loc[empty] = np.nan
    model = rf.Loris().fit(counts, row_covariates=sites)
    means = model.impute().loc[empty].mean(axis=1)
    np.testing.assert_allclose(means, np.exp(0.06 * sites.loc[empty, "area"]), rtol=0.4)
    assert set(model.empty_rows_) == set(empty)
    assert repr(empty[0]) in model.summary()


def test_empty_row_of_mixed_frame_is_imputed():
    table = simulate_people()
    table.iloc[3] = np.nan
    assert rf.Loris().fit_transform(table).notna().all(axis=None)


@pytest.mark.parametrize(
    "table", [simulate_measurements(), simulate_people(), simulate_survey()[0].add_prefix("duck")]
)
def test_unidentified_empty_column_stays_missing(table):
    with pytest.warns(rf.DataWarning, match="left empty: 'void'"):
        model = create_untuned_model().fit(mask_at_random(table).assign(void=np.nan))
    for imputed in (model.impute(), model.sample(1)[0]):
        assert imputed["void"].isna().all()
        assert imputed.drop(columns="void").notna().all(axis=None)


def test_empty_column_is_imputed_from_times_or_covariates():
    counts, _, years = simulate_survey()
    truth = counts[2004].mean()
    counts[2004] = np.nan
    by_time = rf.Loris().fit(counts)
    by_covariates = rf.Loris().fit(counts.to_numpy(), column_covariates=years.to_numpy())
    assert by_time.impute()[2004].mean() == pytest.approx(truth, rel=0.35)
    assert by_covariates.impute()[:, 3].mean() == pytest.approx(truth, rel=0.35)
    assert "2004" in by_time.notes_[-1]


@pytest.mark.parametrize("effects", ["auto", "free"])
def test_all_zero_row_and_column_give_finite_fit(effects):
    counts = simulate_survey()[0]
    counts.iloc[0], counts[2003] = 0 * counts.iloc[0], 0 * counts[2003]
    counts.iloc[0, :2] = 0, np.nan
    model = rf.Loris(row_effects=effects, column_effects=effects).fit(counts)
    assert model.converged_
    assert np.isfinite(model.fitted("link")).all(axis=None)
    assert (model.impute()[2003] == 0).all()
    assert model.impute().iloc[0].max() < 1


@pytest.mark.parametrize("value", ["yes", 7.25, 0.0, 1.0, True])
def test_constant_column_is_imputed_with_its_constant(value):
    model = rf.Loris().fit(mask_at_random(simulate_measurements().assign(same=value)))
    assert model.converged_
    assert (model.impute()["same"] == value).all()
    assert (model.sample(1)[0]["same"] == value).all()


@pytest.mark.parametrize(("labelled", "unit"), [(True, 1), (False, 1), (True, 1.01)])
def test_large_site_does_not_bias_small_sites(labelled, unit):
    rng = np.random.default_rng(0)
    means = np.outer(np.r_[1e6, rng.uniform(5, 20, 29)], rng.uniform(0.8, 1.2, 10))
    counts = mask_at_random(unit * rng.poisson(means))
    table = pd.DataFrame(counts, columns=range(2001, 2011)) if labelled else counts
    errors = np.abs(np.log(np.asarray(rf.Loris().fit_transform(table)) / means))
    assert np.median(errors[1:][np.isnan(counts[1:])]) < 0.15
    assert errors[0].max() < 0.3


@pytest.mark.parametrize("family", ["gaussian", {"v0": "gamma"}, {"v0": "tweedie"}])
def test_imputation_is_equivariant_to_change_of_unit(family):
    table = mask_at_random(simulate_measurements().assign(v0=lambda t: np.exp(t["v0"] / 2)))
    units = np.array([1e8, 1e-5, 1, 100, 1, 1])
    plain, scaled = (rf.Loris(family).fit_transform(table * unit) for unit in (1, units))
    np.testing.assert_allclose(scaled / units, plain, atol=1e-3)


@pytest.mark.parametrize("is_counts", [True, False])
@pytest.mark.parametrize(
    ("shape", "missing_count"),
    [((2, 2), 1), ((9, 1), 2), ((20, 5), 1), ((20, 5), 0), ((15, 53), 53)],
)
def test_small_and_wide_shapes_are_imputed(shape, missing_count, is_counts):
    rng = np.random.default_rng(0)
    table = rng.poisson(8, shape) + (0.0 if is_counts else rng.random(shape))
    table[np.arange(missing_count) % shape[0], np.arange(missing_count) % shape[1]] = np.nan
    model = rf.Loris().fit(table)
    for imputed in (model.impute(), model.sample(1)[0]):
        assert_observed_preserved(pd.DataFrame(table), pd.DataFrame(imputed))
        assert ((imputed >= 0) & (imputed < 40)).all()


def test_single_row_of_years_is_imputed():
    table = pd.DataFrame([[10, 12, np.nan, 11, 13]], columns=range(2001, 2006))
    assert 10 < rf.Loris().fit_transform(table).loc[0, 2003] < 13


@pytest.mark.parametrize("family", ["auto", "gaussian"])
def test_skewed_positive_column_has_no_negative_imputation(family):
    table = mask_at_random(simulate_measurements(200).assign(amount=lambda t: np.exp(t["v0"] * 2)))
    model = rf.Loris(family).fit(table)
    assert min(model.impute()["amount"].min(), model.sample(1)[0]["amount"].min()) >= 0


def test_dtypes_are_preserved_and_categories_are_predicted():
    truth = simulate_people(300)
    truth["region"] = truth["region"].cat.add_categories("unused")
    table = mask_at_random(truth)
    imputed = rf.Loris().fit_transform(table)
    assert_observed_preserved(table, imputed)
    assert imputed.notna().all(axis=None)
    for name in ("smokes", "sex", "owner", "region", "grade"):
        missing_mask = table[name].isna()
        assert (imputed[name] == truth[name])[missing_mask].mean() > 0.6
        assert set(imputed[name]) == set(truth[name])


@pytest.mark.parametrize("n", [30, 700])
def test_identifiers_text_and_dates_pass_through(n):
    days = pd.date_range("2020-01-01", periods=n)
    others = {
        "code": [f"P{i}" for i in range(n)],
        "patient_id": np.arange(n) * 7.0 + 1000,
        "remark": [f"seen on day {i // 2} at gate {i % 5}" for i in range(n)],
        "kept_as_category": pd.Categorical([f"P{i}" for i in range(n)]),
        "day": days,
        "zoned": days.tz_localize("UTC"),
        "written": days[np.arange(n) % 3].strftime("%d/%m/%Y"),
        "wait": days - days[0],
        "month": days.to_period("M"),
        "lists": [[i] for i in range(n)],
    }
    table = mask_at_random(simulate_measurements(n).assign(**others))
    model = create_untuned_model().fit(table)
    pd.testing.assert_frame_equal(model.impute()[list(others)], table[list(others)])
    assert all(f"Column {name!r}" in model.summary() for name in others)
    assert model.impute()["v0"].notna().all()


def test_collinear_columns_predict_each_other():
    rng = np.random.default_rng(0)
    truth = pd.DataFrame(rng.normal(size=(200, 4)), columns=list("abcd"))
    truth["twin"] = truth["a"] + 0.01 * rng.normal(size=200)
    table = truth.copy()
    table.loc[:29, "a"] = np.nan
    table.loc[30:59, "twin"] = np.nan
    errors = rf.Loris().fit_transform(table) - truth
    assert np.linalg.norm(errors) / np.sqrt(60) < 0.25


@pytest.mark.parametrize("family", ["auto", "poisson", "negative_binomial"])
@pytest.mark.parametrize("value", [-1, 2.5, np.inf, -999])
def test_invalid_count_is_named_in_error(value, family):
    counts = simulate_survey()[0]
    counts.loc["s05", 2003] = value
    with pytest.raises(
        rf.InputError, match=rf"Site 's05', column 2003: {value} is not .*NaN in its place"
    ):
        rf.Loris(family).fit(counts)


def test_infinite_measurement_is_named_in_error():
    table = simulate_measurements()
    table.loc[4, "v2"] = -np.inf
    with pytest.raises(rf.InputError, match=r"Row 4, column 'v2': -inf is not a finite"):
        rf.Loris().fit(table)


@pytest.mark.parametrize("words", [["1,5", "2,25", "3,1"], ["1.5", "2.5", "3.5", "n/a"]])
def test_numbers_as_text_never_become_a_category(words):
    with pytest.raises(rf.InputError, match="'depth' holds numbers as text"):
        rf.Loris().fit(simulate_measurements().assign(depth=words * (60 // len(words))))


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.coo_matrix])
def test_sparse_matrix_is_rejected_as_ambiguous(kind):
    with pytest.raises(rf.InputError, match=r"zeros.*toarray.*missing.*from_sparse"):
        rf.Loris().fit(kind(np.eye(4)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"family": "poison"}, "no family 'poison'.*'poisson'"),
        ({"family": {"v9": "gamma"}}, "names 'v9', but the columns are 'v0'"),
        ({"family": "gamma"}, "column 'v0'.*is not a positive"),
        ({"family": "bernoulli"}, "'v0' has more than two values"),
        ({"family": "binomial"}, "number of trials"),
        ({"interaction_penalty": -1}, "interaction_penalty must be a number above 0 or 'cv'"),
        ({"penalty_factors": ["a"]}, "penalty_factors must be 0 numbers"),
        ({"row_effects": "fixed"}, "row_effects must be 'auto'"),
        ({"column_effects": "smooth"}, "Label them by year"),
    ],
)
def test_invalid_argument_raises_input_error(settings, message):
    with pytest.raises(rf.InputError, match=message):
        rf.Loris(**settings).fit(simulate_measurements())


@pytest.mark.parametrize("table", [np.zeros((0, 3)), np.full((3, 3), np.nan), np.arange(4.0)])
def test_table_without_observed_cells_is_rejected(table):
    with pytest.raises(rf.InputError, match=r"empty|no observed cell|rows and columns"):
        rf.Loris().fit(table)


def test_rare_categories_are_imputed_without_warning():
    rng = np.random.default_rng(0)
    x = rng.normal(size=90)
    kind = pd.Series(pd.qcut(x, 36, labels=False)).map("k{}".format).astype("category")
    table = pd.DataFrame({"x": x, "y": x + rng.normal(size=90), "kind": kind})
    imputed = rf.Loris().fit(table.assign(kind=kind.mask(rng.random(90) < 0.2))).impute()
    assert imputed["kind"].isin(kind).all()


def test_leave_one_out_downdate_matches_exact_solve(monkeypatch):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(2000, 2)) @ rng.normal(size=(2, 8)) + rng.normal(size=(2000, 8))
    missing_mask = rng.random(truth.shape) < 0.2

    def compute_errors():
        model = rf.Loris().fit(np.where(missing_mask, np.nan, truth))
        result = model.impute(), np.array(model.sample(20))
        return [np.mean((x - truth)[..., missing_mask] ** 2) for x in result]

    updated = compute_errors()
    monkeypatch.setattr(
        "rankframe.impute.chained.leave_one_out.MIN_DOWNDATE_CELLS_PER_COMPONENT", np.inf
    )
    solved = compute_errors()
    assert updated != solved
    assert updated == pytest.approx(solved, rel=0.02)
