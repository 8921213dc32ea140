"""Multiple imputations are valid, varied and repeatable."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import rankframe as rf
from tests.loris.samples import (
    assert_observed_preserved,
    create_untuned_model,
    mask_at_random,
    simulate_measurements,
    simulate_people,
    simulate_survey,
)

RNG = np.random.default_rng(0)
X = simulate_measurements(80, 5).to_numpy() / 2
CASES = {
    "gaussian": (X, np.isfinite),
    "bernoulli": (np.where(X > 0, 2.0, 1.0), lambda y: np.isin(y, [1, 2])),
    "binomial": (RNG.binomial(7, 1 / (1 + np.exp(-X))), lambda y: np.isin(y, range(8))),
    "poisson": (RNG.poisson(np.exp(X)), lambda y: (y >= 0) & (y % 1 == 0)),
    "negative_binomial": (RNG.geometric(0.2, X.shape) - 1, lambda y: (y >= 0) & (y % 1 == 0)),
    "gamma": (np.exp(X), lambda y: y > 0),
    "tweedie": (np.exp(X) * (X > -0.3), lambda y: y >= 0),
    "ordinal": (10 * np.digitize(X, [-0.3, 0, 0.3]), lambda y: np.isin(y, [0, 10, 20, 30])),
    "categorical": (np.digitize(X, [-0.3, 0.3]) + 0.5, lambda y: np.isin(y, [0.5, 1.5, 2.5])),
}


@pytest.mark.parametrize("is_single_family", [True, False])
@pytest.mark.parametrize("refine", ["auto", None])
@pytest.mark.parametrize("family", CASES)
def test_draws_are_valid_for_every_family(family, is_single_family, refine):
    values, is_valid = CASES[family]
    table = mask_at_random(
        pd.DataFrame(values).assign(**({} if is_single_family else {"other": X[:, 0]}))
    )
    draws = rf.Loris(dict.fromkeys(range(5), family), trials=7, refine=refine).fit(table).sample(3)
    assert len(draws) == 3
    for draw in draws:
        assert_observed_preserved(table, draw)
        assert is_valid(draw.to_numpy()[:, :5]).all()
    assert not draws[0].equals(draws[1])


@pytest.mark.parametrize("table", [simulate_survey()[0], mask_at_random(simulate_people())])
def test_imputation_depends_only_on_seed_and_index(table):
    model = create_untuned_model().fit(table)
    draws = model.sample(4, random_state=1)
    assert draws[-1].equals(list(model.sample(4, random_state=1))[3])
    assert draws[1:3][1].equals(draws[2])
    assert not draws[0].equals(model.sample(4, random_state=2)[0])


def test_imputations_have_the_input_container_type():
    table = mask_at_random(simulate_measurements())
    for form in (table.to_numpy(), pl.from_pandas(table)):
        assert type(create_untuned_model().fit(form).sample(1)[0]) is type(form)


@pytest.mark.parametrize("n", [0, -1, 2.5, "ten"])
def test_number_of_draws_is_checked(n):
    with pytest.raises(rf.InputError, match="n must be"):
        create_untuned_model().fit(simulate_measurements()).sample(n)


def test_draws_keep_the_shape_of_a_column_that_no_family_fits():
    rng = np.random.default_rng(0)
    table = simulate_measurements(3000, 4, noise=0.5)
    table["fuel"] = np.where(table["v0"] > 0.4, 300 + 100 * table["v0"], 2).round()
    missing_mask = rng.random(len(table)) < np.where(table["v1"] > 0, 0.5, 0.1)
    draws = rf.Loris().fit(table.assign(fuel=table["fuel"].mask(missing_mask))).sample(3)
    truth = table["fuel"][missing_mask]
    drawn = pd.concat([draw["fuel"][missing_mask] for draw in draws])
    assert ((drawn == 2) | (drawn >= 340)).mean() > 0.98
    # The missing values are unlike the observed cells, and the draws follow the missing values.
    for measure in (np.mean, lambda values: np.mean(values == 2)):
        selection_bias = measure(table["fuel"][~missing_mask]) - measure(truth)
        assert abs(measure(drawn) - measure(truth)) < abs(selection_bias) / 3


def test_gaussian_draws_are_not_copies_of_observed_values():
    table = mask_at_random(simulate_measurements(500, 4))
    drawn = create_untuned_model().fit(table).sample(1)[0]["v0"][table["v0"].isna()]
    # All but those that are held to the ends of the range.
    inner = table["v0"].dropna().sort_values().to_numpy()[1:-1]
    assert not np.isclose(drawn.to_numpy()[:, None], inner, 0, 1e-12).any()


@pytest.mark.parametrize("family", ["gaussian", "gamma"])
def test_imputations_follow_an_offset_beyond_the_observed_range(family):
    rng = np.random.default_rng(0)
    missing_mask = np.arange(1500) < 200
    table = simulate_measurements(1500, 2).assign(
        amount=np.where(missing_mask, np.nan, rng.lognormal(0, 1, 1500))
    )
    shift = {"gaussian": 100.0, "gamma": np.log(100)}[family]
    model = rf.Loris({"amount": family}, interaction_penalty=np.inf, row_effects=None)
    model.fit(table, offset=np.outer(missing_mask, [0, 0, shift]))
    mean = table["amount"].mean()
    expected = {"gaussian": mean + 100, "gamma": mean * 100}[family]
    assert model.impute()["amount"][missing_mask].mean() == pytest.approx(expected, rel=0.02)
    assert model.sample(1)[0]["amount"][missing_mask].mean() == pytest.approx(expected, rel=0.25)
