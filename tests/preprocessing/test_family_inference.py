"""The families that are inferred for common kinds of table and column."""

import numpy as np
import pandas as pd
import pytest

import rankframe as rf
from tests.loris.samples import (
    create_untuned_model,
    mask_at_random,
    simulate_people,
    simulate_survey,
)

RNG = np.random.default_rng(0)
COUNTS, _, _ = simulate_survey()
CENTS = np.round(RNG.normal(250_000, 40_000, (60, 8)))
ABUNDANCES = RNG.poisson(np.outer(RNG.lognormal(0, 0.5, 70), RNG.lognormal(-1, 1.5, 40)))


def infer_families(table, **parameters):
    return (
        create_untuned_model(interaction_penalty=np.inf, **parameters).fit(table).columns_["family"]
    )


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        pytest.param(COUNTS, "poisson", id="counts by year"),
        pytest.param(COUNTS.to_numpy(), "poisson", id="counts as an array"),
        pytest.param(COUNTS.add_prefix("duck"), "poisson", id="counts by name"),
        pytest.param(RNG.poisson(np.geomspace(20, 500, 30), (6, 30)).T, "poisson", id="no zeros"),
        pytest.param(RNG.integers(18, 90, (200, 6)), "gaussian", id="ages"),
        pytest.param(RNG.negative_binomial(0.3, 0.001, (50, 10)), "poisson", id="overdispersed"),
        pytest.param(ABUNDANCES, "poisson", id="species by site"),
        pytest.param(RNG.integers(1, 6, (100, 10)), "gaussian", id="ratings from 1 to 5"),
        pytest.param(RNG.integers(1, 11, (100, 10)), "gaussian", id="ratings from 1 to 10"),
        pytest.param(RNG.integers(0, 5, (100, 10)), "gaussian", id="ratings from 0 to 4"),
        pytest.param(RNG.integers(-2, 3, (100, 10)), "gaussian", id="ratings around 0"),
        pytest.param(RNG.integers(0, 101, (100, 10)), "gaussian", id="marks out of 100"),
        pytest.param(RNG.integers(0, 2, (40, 6)), "bernoulli", id="presence-absence"),
        pytest.param(CENTS, "gaussian", id="cents"),
        pytest.param(pd.DataFrame(CENTS, columns=COUNTS.columns), "gaussian", id="cents by year"),
        pytest.param(np.log1p(COUNTS), "gaussian", id="measurements by year"),
        pytest.param(COUNTS**2 / 3.7, "tweedie", id="skewed non-negative values by year"),
    ],
)
def test_homogeneous_table_gets_one_family(table, expected):
    assert set(infer_families(table)) == {expected}


def test_mixed_table_gets_one_family_per_column():
    rng = np.random.default_rng(1)
    table = mask_at_random(simulate_people().assign(cents=rng.integers(100_000, 900_000, 150)))
    table = table.assign(number=np.arange(150), heat_index=rng.integers(60, 99, 150))
    assert infer_families(table).to_dict() == {
        "height": "gaussian",
        "income": "tweedie",
        "children": "poisson",
        "smokes": "bernoulli",
        "sex": "bernoulli",
        "owner": "bernoulli",
        "region": "categorical",
        "grade": "ordinal",
        "cents": "gaussian",
        "number": "passthrough",
        "heat_index": "gaussian",
    }


def test_family_for_the_entire_table_skips_the_label_column():
    families = infer_families(COUNTS.reset_index(), family="negative_binomial")
    assert families.value_counts().to_dict() == {"negative_binomial": 8, "passthrough": 1}


def test_ordinal_family_requires_ordered_categories():
    age_bands = ["5-9", "10-14", "15+"]
    table = simulate_people().assign(age=np.random.default_rng(2).choice(age_bands, 150))
    model = create_untuned_model(family={"age": "ordinal"}).fit(table)
    assert list(model.predict_levels("age").columns) == age_bands
    with pytest.raises(rf.InputError, match=r"order of 'east', 'north', 'west' is unknown"):
        infer_families(table, family={"region": "ordinal"})
