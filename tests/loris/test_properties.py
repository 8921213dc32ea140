"""Whatever the frame, its observed cells, labels, order and types survive."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st
from polars.testing import assert_frame_equal

import rankframe as rf
from tests.loris.samples import (
    assert_observed_preserved,
    create_untuned_model,
    mask_at_random,
    simulate_measurements,
    simulate_people,
)

pytestmark = pytest.mark.filterwarnings("ignore::rankframe.DataWarning", "error::RuntimeWarning")
seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
WORDS = ["b", "a", "", "é ü", "=1+1", "NA"]
KINDS = {
    "float": lambda r, n: r.normal(size=n) * 10.0 ** r.integers(-8, 12),
    "float32": lambda r, n: r.normal(size=n).astype("float32"),
    "Float64": lambda r, n: pd.array(r.lognormal(0, 2, n), "Float64"),
    "counts": lambda r, n: r.poisson(2, n),
    "Int8": lambda r, n: pd.array(r.integers(-128, 128, n), "Int8"),
    "UInt8": lambda r, n: pd.array(r.integers(200, 256, n), "UInt8"),
    "huge": lambda r, n: pd.array(r.integers(2**60, 2**62, n), "Int64"),
    "coded": lambda r, n: pd.array(r.integers(1, 3, n), "Int64"),
    "arrow": lambda r, n: pd.array(r.integers(0, 50, n), "int64[pyarrow]"),
    "boolean": lambda r, n: pd.array(r.random(n) < 0.5, "boolean"),
    "bool": lambda r, n: r.random(n) < 0.5,
    "text": lambda r, n: r.choice(WORDS, n),
    "object": lambda r, n: pd.Series(r.choice(WORDS[:3], n), dtype=object),
    "string": lambda r, n: pd.array(r.choice(WORDS[:2], n), "string"),
    "category": lambda r, n: pd.Categorical(r.choice(WORDS[:4], n), WORDS),
    "ordered": lambda r, n: pd.Categorical(r.choice(WORDS[:4], n), WORDS, ordered=True),
    "constant": lambda r, n: np.full(n, 3.5),
    "date": lambda r, n: pd.to_datetime(r.integers(0, 9, n), unit="D"),
}
PANDAS_ONLY = {
    "number levels": lambda r, n: pd.Categorical(r.integers(0, 4, n)),
    "intervals": lambda r, n: pd.cut(r.random(n), [0, 0.3, 0.6, 1]),
    "object numbers": lambda r, n: pd.Series(r.normal(size=n), dtype=object),
    "sparse": lambda r, n: pd.arrays.SparseArray(r.normal(size=n)),
}
INDEXES = {
    "default": lambda r, n: pd.RangeIndex(n),
    "shuffled": lambda r, n: pd.Index(r.permutation(n)),
    "repeated": lambda r, n: pd.Index(r.choice(WORDS, n), name="who"),
    "dates": lambda r, n: pd.date_range("2020-01-01", periods=n),
    "pairs": lambda r, n: pd.MultiIndex.from_arrays([np.arange(n) // 2, r.choice(WORDS, n)]),
}


@st.composite
def generate_frames(draw, kinds):
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    n = draw(st.integers(1, 40))
    chosen = draw(st.lists(st.sampled_from(sorted(kinds)), min_size=1, max_size=6))
    frame = pd.DataFrame({f"{kind} {j}": kinds[kind](rng, n) for j, kind in enumerate(chosen)})
    frame = frame.mask(rng.random(frame.shape) < draw(st.sampled_from([0.2, 0.0, 0.7])))
    return frame.assign(anchor=rng.normal(size=n)), rng


def assert_imputed(model, imputed):
    modelled = (model.columns_["family"] != "passthrough") & (model.columns_["note"] != "is empty")
    assert imputed.loc[:, modelled.to_numpy()].notna().all(axis=None)


@settings(seeded, max_examples=30)
@given(
    generate_frames(KINDS | PANDAS_ONLY),
    st.sampled_from(sorted(INDEXES)),
    st.sampled_from(range(4)),
)
def test_pandas_input_returns_pandas(frame_and_rng, index, header):
    frame, rng = frame_and_rng
    frame.index = INDEXES[index](rng, len(frame))
    pairs = pd.MultiIndex.from_product([["x"], frame.columns])
    frame.columns = [frame.columns, range(frame.shape[1]), ["same"] * frame.shape[1], pairs][header]
    before = frame.copy()
    model = rf.Loris().fit(frame)
    for imputed in (model.impute(), model.transform(frame), model.sample(1)[0]):
        assert_observed_preserved(before, imputed)
        assert_imputed(model, imputed)
    assert f"{len(frame)} rows" in model.summary()
    pd.testing.assert_frame_equal(frame, before, check_exact=True)


@settings(seeded, max_examples=30)
@given(generate_frames(KINDS))
def test_polars_input_returns_polars(frame_and_rng):
    frame = pl.from_pandas(frame_and_rng[0]).with_columns(
        pl.col("^ordered.*$").cast(pl.String).cast(pl.Enum(WORDS))
    )
    before = frame.clone()
    model = create_untuned_model().fit(frame)
    for imputed in (model.impute(), model.transform(frame)):
        assert imputed.schema == frame.schema
        for name in frame.columns:
            observed_mask = frame[name].is_not_null()
            assert imputed[name].filter(observed_mask).equals(frame[name].filter(observed_mask))
        assert_imputed(model, imputed.to_pandas())
    assert_frame_equal(frame, before)


@pytest.mark.parametrize("dtype", ["float64", "float32", "object"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_numpy_input_returns_numpy(dtype, order):
    array = np.array(mask_at_random(simulate_measurements()), dtype=dtype, order=order)
    array.flags.writeable = False
    imputed = create_untuned_model().fit_transform(array)
    assert (type(imputed), imputed.dtype) == (np.ndarray, array.dtype)
    assert_observed_preserved(pd.DataFrame(array), pd.DataFrame(imputed))
    assert np.isfinite(imputed.astype(float)).all()


def test_masked_arrays_and_lists_are_tables():
    array = mask_at_random(simulate_measurements()).to_numpy()
    expected = create_untuned_model().fit_transform(array)
    masked = np.ma.array(np.nan_to_num(array), mask=np.isnan(array))
    for form in (masked, np.where(np.isnan(array), None, array).tolist()):
        np.testing.assert_allclose(
            create_untuned_model().fit_transform(form).astype(float), expected
        )


@pytest.mark.parametrize(
    "table", [mask_at_random(simulate_people()), mask_at_random(simulate_measurements())]
)
def test_model_shares_no_memory_with_the_caller(table):
    model = create_untuned_model().fit(table)
    expected = model.impute().copy()
    result = model.impute()
    table.iloc[:, 0] = result.iloc[:, 0] = 0.0
    pd.testing.assert_frame_equal(model.impute(), expected)


def test_permuting_rows_and_columns_permutes_the_fit():
    table = mask_at_random(simulate_people())
    mixed = table.sample(frac=1, random_state=0).iloc[:, ::-1]
    first, second = (create_untuned_model(tol=1e-9).fit(t).fitted("link") for t in (table, mixed))
    np.testing.assert_allclose(second.loc[first.index, first.columns], first, atol=0.02)
