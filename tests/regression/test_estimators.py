"""Properties of every regression estimator, including degenerate and invalid input."""

import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    check_estimator,
)
from threadpoolctl import threadpool_limits

import rankframe as rf
from tests.regression.problems import (
    ALL_ESTIMATORS,
    MISSING_Y_ESTIMATORS,
    TUNED_ESTIMATORS,
    mask_at_random,
    simulate_problem,
)

for_each_estimator = pytest.mark.parametrize("estimator_class", ALL_ESTIMATORS)
LOW_RANK_ESTIMATORS = [estimator for estimator in ALL_ESTIMATORS if hasattr(estimator, "transform")]
# Full cross-validation is slow over the 100 noiseless fits of scikit-learn's checks. The estimators
# with fixed penalties here share their tuning code with the first two.
FAST_OPTIONS = {
    rf.SparseRegression: {"cv": 2},
    rf.RowSparseRegression: {"cv": 2},
    rf.NuclearNormRegression: {"penalty": 5.0},
    rf.ConvexSparseLowRankRegression: {"penalty": 5.0, "nuclear_penalty": 5.0},
    rf.SparseLowRankRegression: {"penalty": "theory", "cv": 2},
}


@for_each_estimator
def test_scikit_learn_estimator_checks_pass(estimator_class):
    model = estimator_class(**FAST_OPTIONS.get(estimator_class, {}))
    check_estimator(model, on_skip=None)
    check_dataframe_column_names_consistency(estimator_class.__name__, model)


@for_each_estimator
def test_integer_and_boolean_predictors_fit_like_floats(estimator_class):
    x, y, _ = simulate_problem(n_predictors=6)
    x = x > x.mean(axis=0)
    expected = estimator_class().fit(x.astype(float), y).coef_
    assert expected.any()
    for dtype in (bool, np.uint8):
        np.testing.assert_array_equal(estimator_class().fit(x.astype(dtype), y).coef_, expected)


@for_each_estimator
def test_fit_is_equivariant_to_scale_and_shift(estimator_class):
    x, y, true_coef = simulate_problem(100, 10)
    scales = np.geomspace(1e-8, 1e8, 10)
    model = estimator_class().fit((x + 1000) * scales, 1e-5 * y + 7)
    expected = estimator_class().fit(x, y).coef_
    np.testing.assert_allclose(1e5 * model.coef_ * scales, expected, atol=1e-4)
    assert model.support_[:4].all()
    if estimator_class in (rf.SparseLowRankRegression, rf.ExhaustiveSparseLowRankRegression):
        np.testing.assert_array_equal(model.support_, true_coef.any(axis=1))


@for_each_estimator
def test_single_response_or_predictor_has_scikit_learn_shapes(estimator_class):
    x, y, _ = simulate_problem(n_predictors=5, n_responses=1, n_active=1, rank=1)
    vector_model = estimator_class().fit(x, y[:, 0])
    assert vector_model.coef_.shape == (5,)
    assert vector_model.predict(x).shape == (60,)
    assert isinstance(vector_model.intercept_, float)
    assert vector_model.score(x, y) > 0.3

    column_model = estimator_class().fit(x, y)
    assert column_model.coef_.shape == (1, 5)
    assert column_model.predict(x).shape == (60, 1)
    np.testing.assert_array_equal(vector_model.coef_, column_model.coef_[0])

    two_responses = np.hstack([y, -y])
    single_predictor_model = estimator_class().fit(x[:, :1], two_responses)
    assert single_predictor_model.coef_.shape == (2, 1)
    assert single_predictor_model.score(x[:, :1], two_responses) > 0.3


@for_each_estimator
def test_fit_with_more_predictors_than_rows_generalises(estimator_class):
    x, y, _ = simulate_problem(213, 14, n_active=2, noise=0.1)
    assert estimator_class().fit(x[:13], y[:13]).score(x[13:], y[13:]) > 0.6


@for_each_estimator
def test_duplicated_and_constant_columns_barely_change_predictions(estimator_class):
    x, y, _ = simulate_problem(100, 6)
    extended_x = np.column_stack([x, x[:, 0], np.full(100, 0.1)])
    extended_y = np.column_stack([y, np.full(100, 0.3)])
    model = estimator_class().fit(extended_x, extended_y)
    predictions = model.predict(extended_x)
    assert not model.support_[-1]
    np.testing.assert_allclose(predictions[:, -1], 0.3)
    expected = estimator_class().fit(x, y).predict(x)
    np.testing.assert_allclose(predictions[:, :-1], expected, atol=0.4)


@for_each_estimator
@pytest.mark.parametrize("case", ["one row", "constant x", "constant y"])
def test_degenerate_data_is_predicted_by_means(estimator_class, case):
    x, y, _ = simulate_problem(1 if case == "one row" else 20, 4)
    if case == "constant x":
        x[:] = 2
    elif case == "constant y":
        y[:] = 2
    np.testing.assert_allclose(estimator_class().fit(x, y).predict(x + 1)[0], y.mean(axis=0))


@pytest.mark.parametrize("estimator_class", TUNED_ESTIMATORS)
@pytest.mark.parametrize("n_rows", [80, 12])
def test_pure_noise_is_predicted_by_means(estimator_class, n_rows):
    rng = np.random.default_rng(n_rows)
    null_model_count = 0
    for _ in range(5):
        x = rng.standard_normal((n_rows, 14))
        y = 5 + rng.standard_normal((n_rows, 6))
        model = estimator_class().fit(x, y)
        is_empty = not model.support_.any() and getattr(model, "rank_", 0) == 0
        if is_empty and np.allclose(model.predict(x), y.mean(axis=0)):
            null_model_count += 1
    # The false positive rate, which the benchmarks measure, is about 2%.
    assert null_model_count >= 4


@for_each_estimator
def test_missing_responses_are_fitted_or_error_names_an_alternative(estimator_class):
    x, y, true_coef = simulate_problem(150, 8)
    y = mask_at_random(y, 0.3)
    y[0] = np.nan
    if estimator_class in MISSING_Y_ESTIMATORS:
        assert np.abs(estimator_class().fit(x, y).coef_.T - true_coef).max() < 0.5
    else:
        with pytest.raises(rf.InputError, match="Use SparseLowRankRegression"):
            estimator_class().fit(x, y)


@for_each_estimator
def test_integer_weights_are_frequencies_and_others_are_scale_free(estimator_class):
    x, y, _ = simulate_problem(80, 6)
    frequencies = np.random.default_rng(0).integers(0, 3, 80)
    all_rows = np.arange(80)

    def fit_rows(rows, weights):
        even = np.flatnonzero(rows % 2 == 0)
        odd = np.flatnonzero(rows % 2 == 1)
        model = estimator_class(cv=[(even, odd), (odd, even)])
        return model.fit(x[rows], y[rows], weights).coef_

    expected = fit_rows(np.repeat(all_rows, frequencies), None)
    assert expected.any()
    np.testing.assert_allclose(fit_rows(all_rows, frequencies), expected, atol=1e-5)
    np.testing.assert_allclose(
        fit_rows(all_rows, frequencies * 1e-3), fit_rows(all_rows, frequencies * 100.1), atol=1e-5
    )


@pytest.mark.parametrize("estimator_class", LOW_RANK_ESTIMATORS)
def test_factors_and_scores_reconstruct_predictions(estimator_class):
    x, y, _ = simulate_problem(100, 8)
    model = estimator_class().set_output(transform="pandas").fit(x, y)
    scores = model.transform(x)
    assert scores.shape == (100, model.rank_)
    assert model.rank_ == np.linalg.matrix_rank(model.coef_, tol=1e-9) > 1
    np.testing.assert_allclose(model.left_factor_ @ model.right_factor_, model.coef_.T, atol=1e-9)
    np.testing.assert_allclose(y.mean(axis=0) + scores @ model.right_factor_, model.predict(x))
    np.testing.assert_allclose(scores.T @ scores, np.diag(model.singular_values_**2), atol=1e-7)


@pytest.mark.parametrize(
    "model",
    [rf.RowSparseRegression(60), rf.SparseRegression(40), rf.SparseLowRankRegression(cv=2)],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.parametrize("shape", [(2500, 250), (120, 2500)])
def test_fit_is_bitwise_identical_for_any_thread_count(model, shape):
    x, y, _ = simulate_problem(*shape, n_responses=40)
    x.flags.writeable = False
    y.flags.writeable = False
    coefs = []
    for thread_count in (1, 3):
        with threadpool_limits(thread_count):
            coefs.append(model.fit(x, y).coef_)
    assert coefs[0].any()
    np.testing.assert_array_equal(*coefs)


def test_input_errors_name_row_and_column():
    x, y, _ = simulate_problem(5, 4, 2)
    x = pd.DataFrame(x, index=list("vwxyz"), columns=list("abcd"))
    y = pd.DataFrame(y, index=x.index, columns=["early", "late"])
    arguments_by_message = {
        "X, row 'x', column 'b' is missing": (x.assign(b=[1, 2, None, 4, 5]), y),
        "X, column 'c' is not numeric": (x.assign(c="north"), y),
        "Y, row 'v', column 'late' is infinite": (x, y.assign(late=np.inf)),
        "Y, column 'late' holds only NaN": (x, y.assign(late=np.nan)),
        "X has 5 rows and Y has 4": (x, y[:4]),
        "different orders": (x, y[::-1]),
        "Weights must be 0 or more": (x, y, [1, 1, -1, 1, 1]),
    }
    for message, arguments in arguments_by_message.items():
        with pytest.raises(rf.InputError, match=message):
            rf.RowSparseRegression().fit(*arguments)


@pytest.mark.parametrize(
    ("name", "value"),
    [("penalty", -1), ("penalty", "auto"), ("rank", 1.5), ("cv", 1), ("tol", "a")],
)
def test_invalid_option_is_named(name, value):
    x, y, _ = simulate_problem(5, 4, 2)
    with pytest.raises(rf.InputError, match=f"{name} must be a"):
        rf.SparseLowRankRegression(**{name: value}).fit(x, y)
