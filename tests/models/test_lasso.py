import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model

import jopt
from examples import lasso_penalties
from jopt import Status
from reference_problems.synthetic_data import generate_regression_data

pytestmark = pytest.mark.filterwarnings("ignore::jopt.ConvergenceWarning")
# One for the Gram matrix, and one for working sets of columns.
SHAPES = {"tall": (60, 12), "wide": (40, 400)}
parametrize_shapes = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def fit_lasso(X, y, alpha, weights=1, penalties=1, l1_ratio=1.0, **options):
    """Pass every option, so that the tests share a compilation."""
    n, p = np.shape(X)
    options |= {"sample_weight": weights * np.ones(n), "penalty_weights": penalties * np.ones(p)}
    return jopt.lasso(X, y, alpha, l1_ratio=l1_ratio, **options)


def compute_objective(X, y, alpha, weights, penalties, l1_ratio, w, b):
    penalty = l1_ratio * abs(w) + (1 - l1_ratio) * w**2 / 2
    return weights @ (y - X @ w - b) ** 2 / weights.sum() / 2 + alpha * penalties @ penalty


def assert_optimal(X, y, alpha, weights, penalties, l1_ratio, result, positive=False, tol=1e-6):
    w, residual = np.array(result.check().coef, float), y - np.array(result.predict(X), float)
    correlation, l1 = (
        (weights * residual) @ (X - X.mean(0)) / weights.sum(),
        alpha * penalties * l1_ratio,
    )
    correlation -= alpha * penalties * (1 - l1_ratio) * w
    error = np.where(
        w != 0,
        abs(correlation - l1 * np.sign(w)),
        (correlation if positive else abs(correlation)) - l1,
    )
    assert np.all(error <= tol * X.std(0) * y.std())
    assert abs(weights @ residual) <= tol * weights @ abs(y)
    assert not positive or w.min() >= 0


@parametrize_shapes
@pytest.mark.parametrize("positive", [False, True])
def test_lasso_random_options_satisfy_kkt_conditions(shape, positive):
    """Small ratios give solutions too dense for any working set."""
    for seed in range(12):
        rng, (X, y) = np.random.default_rng(seed), generate_regression_data(*shape, seed)
        scales = 10 ** rng.uniform(-2, 2, shape[1])
        X, y = (X + rng.normal(size=shape[1]) * 30) * scales, (y + 5) * 10.0 ** (seed - 6)
        weights, penalties = rng.integers(0, 4, shape[0]), scales * rng.uniform(0.5, 2, shape[1])
        penalties[: seed % 3] = 0
        alpha, l1_ratio = y.std() * 10 ** rng.uniform(-3.5, -0.5), [1.0, 0.5, 1.0, 0.0][seed % 4]
        problem = X, y, alpha, weights, penalties, l1_ratio
        result = fit_lasso(*problem, positive=positive)
        assert_optimal(*problem, result, positive)
        assert_allclose(
            result.value, compute_objective(*problem, result.coef, result.intercept), 1e-7
        )


@parametrize_shapes
def test_lasso_cyclic_sweeps_gap_bounds_suboptimality(shape):
    X, y = generate_regression_data(*shape)
    ones, penalties = np.ones(shape[0]), np.minimum(np.arange(shape[1]), 1)
    options = {
        "solver": jopt.CoordinateDescent(accelerate=False),
        "history": True,
        "max_steps": 400,
    }
    for ratio in (1.0, 0.7):
        best = fit_lasso(X, y, 0.1, ones, penalties, ratio, positive=False).value
        cyclic = fit_lasso(X, y, 0.1, ones, penalties, ratio, **options)
        _, values, gaps = (a[: cyclic.steps + 1] for a in vars(cyclic.history).values())
        assert np.all(values - best <= gaps * values + 1e-14) and np.all(np.diff(values) < 1e-14)
    with pytest.warns(Warning):
        reference = linear_model.Lasso(0.1, max_iter=2, tol=0).fit(X, y)
    cyclic = fit_lasso(X, y, 0.1, **options)
    assert_allclose(cyclic.history.x[2], reference.coef_, 1e-9)


@parametrize_shapes
def test_lasso_degenerate_columns_and_alphas_are_optimal(shape):
    X, y = generate_regression_data(*shape)
    X[:, 0], X[:, 1], X[:, 2] = 0, 0.1, X[:, np.abs(y @ X)[3:].argmax() + 3]
    ones, max_alpha = (np.ones(shape[0]), np.ones(shape[1])), np.abs(y @ X).max() / shape[0]
    for alpha in (0.0, 1e-9, 0.05, max_alpha):
        result = fit_lasso(X, y, alpha, positive=False)
        trimmed = jax.tree.map(lambda a: a[2:] if a.ndim else a, result)
        assert_optimal(X[:, 2:], y, alpha, ones[0], ones[1][2:], 1, trimmed)
        assert_array_equal(result.coef[:2], 0)
    assert not result.coef.any() and result.steps == 0
    assert not fit_lasso(X, 0 * y + 0.3, 0.0, positive=False).check().coef.any()


def test_lasso_small_wide_kernel_satisfies_kkt_conditions():
    """The smaller alphas need the larger working set, and the elastic net exceeds it."""
    X, y = generate_regression_data(50, 90)
    for alpha, l1_ratio in [(0.3, 1.0), (1e-3, 1.0), (0.1, 0.01)]:
        problem = X, y, alpha, np.ones(50), np.ones(90), l1_ratio
        assert_optimal(*problem, fit_lasso(*problem, backend="kernel"))


def test_lasso_array_likes_without_penalty_match_lstsq():
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 9, SHAPES["tall"]), rng.integers(0, 9, 60)
    expected = np.linalg.lstsq(np.column_stack([X, np.ones(60)]), y)[0]
    for matrix in (X.tolist(), pd.DataFrame(X), np.asfortranarray(X)):
        result = fit_lasso(matrix, pd.Series(y), 5.0, penalties=0, positive=False).check()
        assert_allclose([*result.coef, result.intercept], expected, 1e-9)
    single_row = jopt.lasso([[2.0]], [3.0], 1.0, fit_intercept=False)
    assert_allclose(single_row.check().coef, [1.25])


def test_lasso_invalid_input_is_reported():
    X, y = generate_regression_data(*SHAPES["tall"])
    X_with_nan, negative_weights = np.where(X.max() == X, np.nan, X), np.arange(60) - 1.0
    for arguments, cause in [
        ((X_with_nan, y, 0.1), "X "),
        ((X, y * np.nan, 0.1), "y "),
        ((X, y, np.array(-0.1)), "alpha "),
        ((X, y, 0.1, negative_weights), "sample_weight "),
        ((X, y, 0.1, 1, negative_weights[:12]), "penalty_weights"),
    ]:
        result = fit_lasso(*arguments, positive=False)
        assert result.status == Status.INVALID_INPUT and cause in result.message
    for arguments, match in [
        ((X, y[1:], 1), "one entry for each"),
        ((X, y, -1), "alpha must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=match):
            jopt.lasso(*arguments)


@parametrize_shapes
@pytest.mark.slow
def test_lasso_float32_batch_with_nan_matches_float64(shape):
    X, y = generate_regression_data(*shape)
    rng = np.random.default_rng(0)
    weights = rng.uniform(0.5, 2, (20, shape[0]))
    data = [X + 20, y, np.array(0.2), weights, np.ones(shape[1])]
    directions = [rng.normal(size=a.shape) for a in data]
    targets = np.where(np.arange(20) == 3, np.nan, 0)

    def compute_loss(t, dtype):
        X, y, alpha, weights, penalties = (
            (a + t * d).astype(dtype) for a, d in zip(data, directions, strict=True)
        )
        fits = jax.vmap(
            lambda w, shift: jopt.lasso(
                X, y + shift, alpha, l1_ratio=0.9, sample_weight=w, penalty_weights=penalties
            )
        )(weights, targets)
        coef, value = (jnp.where(fits.converged, a.T, 0) for a in (fits.coef, fits.value))
        return jnp.sum(coef**2) + jnp.sum(value), fits

    evaluate = jax.jit(jax.value_and_grad(compute_loss, has_aux=True), static_argnums=1)
    (_, fits), gradient = evaluate(0.0, np.float64)
    assert_allclose(
        gradient,
        (evaluate(1e-7, np.float64)[0][0] - evaluate(-1e-7, np.float64)[0][0]) / 2e-7,
        1e-5,
    )
    (_, fits32), gradient32 = evaluate(0.0, np.float32)
    assert fits32.coef.dtype == np.float32
    assert_array_equal(fits32.converged, targets == 0)
    assert_allclose(fits32.coef, fits.coef, atol=2e-3)
    assert_allclose(gradient32, gradient, 2e-2)


def test_lasso_dense_wide_solution_gradient_matches_ridge():
    X, y = generate_regression_data(*SHAPES["wide"])
    actual = jax.grad(lambda a: jnp.sum(jopt.lasso(X, y, a, l1_ratio=0.0).coef ** 2))(0.5)
    assert_allclose(
        actual, jax.grad(lambda a: jnp.sum(jopt.ridge(X, y, 40 * a).coef ** 2))(0.5), 1e-5
    )


def test_lasso_path_first_alpha_zeroes_penalized_coefficients():
    X = np.array([[3, 1], [2, 5], [5, 3], [1, 4]])

    def fit_path(penalties):
        return jopt.lasso_path(
            X, X.sum(1), l1_ratio=0.5, sample_weight=[10, 1, 10, 1], penalty_weights=penalties
        ).check()

    assert_allclose(fit_path([1, 1]).alpha[0], 41 / 11)
    for penalties in ([1, 1], [0, 2]):
        coef = fit_path(penalties).coef[:2, np.nonzero(penalties)[0]]
        assert not coef[0].any() and coef[1].any()


@parametrize_shapes
def test_lasso_cv_labeled_folds_match_sklearn(shape):
    X, y = generate_regression_data(*shape)
    actual = jopt.lasso_cv(
        X + 1, y, 20, folds=np.repeat(list("abcd"), shape[0] // 4), span=0.01
    ).check()
    reference = linear_model.LassoCV(alphas=20, eps=0.01, cv=4, tol=1e-13, max_iter=10**5).fit(
        X + 1, y
    )
    assert_allclose(actual.errors.T, reference.mse_path_, 1e-6)
    assert_allclose(
        [actual.alpha, actual.intercept, *actual.coef],
        [reference.alpha_, reference.intercept_, *reference.coef_],
        1e-6,
    )
    mean, stderr = reference.mse_path_.mean(1), reference.mse_path_.std(1, ddof=1) / 2
    assert_allclose(
        actual.one_se.alpha, reference.alphas_[mean <= (mean + stderr)[mean.argmin()]].max()
    )


@pytest.mark.long
def test_lasso_constrained_active_bound_returns_equivalent_alpha():
    X, y = generate_regression_data(*SHAPES["tall"])

    def solve(bound):
        result = jopt.lasso_constrained(X, y, bound)
        return jnp.abs(result.coef).sum(), result

    evaluate, penalized = (
        jax.jit(jax.grad(solve, has_aux=True)),
        fit_lasso(X, y, 0.03, positive=False),
    )
    gradient, result = evaluate(float(abs(penalized.coef).sum()))
    assert_allclose(
        [result.check().alpha, gradient, *result.coef], [0.03, 1, *penalized.coef], 1e-6
    )
    assert evaluate(1e3)[1].check().alpha == 0 and not evaluate(0.0)[1].check().coef.any()
    assert_allclose(evaluate(1e3)[1].coef, np.linalg.lstsq(X, y)[0], 1e-6)


def test_lasso_penalty_tuning_lowers_validation_error():
    before, after = lasso_penalties.main()
    assert after < 0.75 * before


@pytest.mark.long
def test_lasso_published_data_match_reference_solutions(data):
    directory = data / "regression"
    reference = json.loads((directory / "lasso_reference.json").read_text())
    diabetes = pd.read_csv(directory / "diabetes.csv").to_numpy()
    datasets = {name: np.load(directory / f"{name}.npz") for name in ("leukemia", "riboflavin")}
    datasets["diabetes"] = {"X": diabetes[:, :-1], "y": diabetes[:, -1]}
    for name, arrays in datasets.items():
        X, y = arrays["X"] / arrays["X"].std(0), arrays["y"] * (2.0 if name == "leukemia" else 1)
        for entry in reference[name]["solutions"]:
            result = jopt.lasso(X, y, entry["alpha"]).check()
            assert_allclose(result.value, entry["objective"], 1e-10)
            assert_array_equal(np.nonzero(result.coef)[0], entry["support"])

    prostate = pd.read_csv(directory / "prostate.csv")
    table = pd.read_csv(directory / "prostate_table_3_3.csv")
    X = prostate.iloc[:, :8]
    X, y = ((X - X.mean()) / X.std())[prostate.train == 1], prostate.lpsa[prostate.train == 1]
    fits = jopt.ridge(X, y, 0), jopt.lasso(X, y, 0.2092, penalty_weights=X.std(ddof=0))
    for result, column in zip(fits, ("ls", "lasso"), strict=True):
        assert_allclose([result.intercept, *result.coef], table[column][:9].fillna(0), atol=6e-4)


def test_lasso_path_init_on_constant_column_matches_lasso():
    X, y = generate_regression_data(*SHAPES["wide"])
    X[:, 0] = 1e9
    path = jopt.lasso_path(X, y, [0.3], init=np.ones(X.shape[1])).check()
    assert_allclose(path.coef[0], fit_lasso(X, y, 0.3, positive=False).coef, atol=1e-8)


def test_lasso_cv_pooled_grams_match_separate_fits():
    """Uneven folds, a column that is constant without one of them, and an outlier in it."""
    X, y = generate_regression_data(*SHAPES["tall"])
    labels, weights = np.minimum(np.arange(60) % 7, 2), np.arange(60) % 3 + 0.5
    X[:, 0], X[0, :2] = 0.1, 1e7
    penalties, is_validation = np.minimum(np.arange(12), 1), labels == 0
    actual = jopt.lasso_cv(
        X, y, [0.1], folds=labels, sample_weight=weights, penalty_weights=penalties
    )
    separate = fit_lasso(X, y, 0.1, weights * ~is_validation, penalties, positive=False)
    expected = np.average((separate.predict(X) - y) ** 2, weights=weights * is_validation)
    assert_allclose(actual.check().errors[0], expected, 1e-7)


def test_lasso_entering_feature_has_exact_derivative():
    X, y = np.random.default_rng(0).normal(size=(2, 60, 12))
    X, y = X - X.mean(0), y[:, 0]
    correlation = X.T @ y / 60
    j = np.argmax(abs(correlation))
    gradient = jax.jacfwd(lambda alpha: fit_lasso(X, y, alpha).coef[j])(
        abs(correlation[j]) * (1 - 1e-6)
    )
    assert_allclose(gradient, -np.sign(correlation[j]) / X[:, j].var())
