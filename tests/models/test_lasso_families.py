"""The binomial and Poisson families, groups, sparse X and several targets."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn import datasets, linear_model, metrics

import jopt
from benchmarks.workloads.regression import is_solved
from benchmarks.workloads.sparse_and_logistic import generate_sparse_data
from jopt import Status
from jopt.models.regression.sparse_input import as_compressed_columns

pytestmark = pytest.mark.filterwarnings("ignore::jopt.ConvergenceWarning")
MEANS = {"gaussian": lambda predictor: predictor, "binomial": expit, "poisson": np.exp}
TALL, WIDE = (60, 9), (60, 300)


def generate_data(family, shape=TALL, seed=0):
    """Unscaled, mostly zero columns. One has a large mean, one is constant and one is empty."""
    rng, mask = np.random.default_rng(seed), np.random.default_rng(99).random(shape) < 0.4
    X = rng.normal(size=shape) * mask
    X[:, 0] = rng.normal(size=shape[0])
    mean = MEANS[family](X[:, :4] @ [1, -1, 0.5, 1] / 1.5)
    draw = {
        "gaussian": rng.normal,
        "binomial": lambda p: rng.binomial(1, p),
        "poisson": rng.poisson,
    }
    X[:, 0], X[:, -2], X[:, -1] = X[:, 0] + 100, 0.1, 0
    return X * 10 ** rng.uniform(-2, 2, shape[1]), draw[family](mean).astype(float)


def fit_lasso(X, y, alpha, family, groups=None, weights=1, penalties=1, **options):
    """Pass every array, so that the tests share a compilation."""
    count = X.shape[1] if groups is None else groups.max() + 1
    options |= {
        "sample_weight": weights * np.ones(len(y)),
        "penalty_weights": penalties * np.ones(count),
    }
    return jopt.lasso(X, y, alpha, family, groups, **options)


def assert_optimal(X, y, family, groups, weights, l1, l2, fit):
    groups, w = np.arange(X.shape[1]) if groups is None else groups, np.array(fit.check().coef)
    residual = (
        weights / weights.sum() * (y - MEANS[family]((X @ w + fit.intercept) * (weights > 0)))
    )
    correlation = residual @ (X - X.mean(0)) - l2[groups] * w
    w_norms, norms = (np.sqrt(np.bincount(groups, v * v))[groups] for v in (w, correlation))
    direction = np.where(w_norms > 0, w, correlation)
    divisor = np.where(w_norms > 0, w_norms, np.maximum(norms, l1[groups])).clip(1e-300)
    errors = correlation - l1[groups] * direction / divisor
    assert np.all(abs(errors[:-2]) <= 1e-8 * X.std(0)[:-2] * y.std())
    assert abs(residual.sum()) <= 1e-8 * y.std() and not w[-2:].any()


@pytest.mark.parametrize(
    "family, is_sparse, has_groups, shape",
    [
        ("binomial", False, False, TALL),
        ("gaussian", True, False, TALL),
        pytest.param("poisson", False, False, WIDE, marks=pytest.mark.slow),
        pytest.param("binomial", False, True, WIDE, marks=pytest.mark.slow),
        pytest.param("poisson", True, True, TALL, marks=pytest.mark.slow),
    ],
)
def test_lasso_random_options_satisfy_kkt_conditions(family, is_sparse, has_groups, shape):
    for seed in range(6):
        rng, (X, y) = np.random.default_rng(seed), generate_data(family, shape, seed)
        groups = rng.permutation(np.arange(shape[1]) // 3) if has_groups else None
        weights, penalties = (
            rng.integers(0, 4, len(y)),
            rng.uniform(0.5, 2, shape[1] // (1 + 2 * has_groups)),
        )
        penalties[: seed % 2] = 0
        alpha, ratio = 10 ** rng.uniform(-3, -1), np.array([1.0, 0.5, 0.0][seed % 3])
        matrix = scipy.sparse.csr_array(X) if is_sparse else X
        fit = fit_lasso(matrix, y, alpha, family, groups, weights, penalties, l1_ratio=ratio)
        l1, l2 = alpha * penalties * ratio, alpha * penalties * (1 - ratio)
        assert_optimal(X, y, family, groups, weights, l1, l2, fit)


def test_lasso_binomial_unscaled_breast_cancer_matches_scikit_learn():
    X, y = datasets.load_breast_cancer(return_X_y=True)
    settings = {"l1_ratio": 1, "solver": "newton-cd-gram", "tol": 1e-10}
    reference = linear_model.LogisticRegression(alpha=0.01 * len(y), **settings).fit(X, y)
    for labels in (y, 2 * y - 1, y == 1):
        fit = jopt.lasso(X, labels, 0.01, "binomial").check()
        assert_allclose(fit.coef, reference.coef_[0], 1e-4)
    assert_allclose(fit.predict(X), reference.predict_proba(X)[:, 1], atol=1e-6)
    assert_allclose(fit.predict_linear(X), X @ fit.coef + fit.intercept, 1e-9)


@pytest.mark.parametrize("family", ["binomial", pytest.param("poisson", marks=pytest.mark.slow)])
def test_lasso_zero_penalty_matches_statsmodels_or_is_unbounded(family):
    def fit_family(X, y, alpha, **options):
        return fit_lasso(X, y, alpha, family, l1_ratio=np.array(1.0), **options)

    X, y = generate_data(family)
    distribution = getattr(sm.families, family.capitalize())()
    reference = sm.GLM(y, sm.add_constant(X[:, :-2]), distribution).fit(tol=1e-13)
    fit = fit_family(X, y, 0.0).check()
    assert_allclose([fit.intercept, *fit.coef[:-2]], reference.params, 1e-7)
    assert_allclose(fit.value, -reference.llf / len(y), 1e-10)
    assert fit_family(X, 0 * y, 0.1).status == Status.UNBOUNDED
    for column in (y == 0, (y == 0) & (np.arange(len(y)) < 12)):  # all rows, or only some
        X[:, 1] = column
        assert fit_family(X, y, 0.0).status == Status.UNBOUNDED
        assert fit_family(X, y, 0.01, penalties=np.arange(9) != 1).status == Status.UNBOUNDED
        assert fit_family(X, y, 1e-6).converged


@pytest.mark.parametrize(
    "options, match",
    [
        ({"family": "gamma"}, "family must be .* got 'gamma'"),
        ({"family": "binomial", "y": [0, 1, 2]}, "y must hold labels .* got 2"),
        ({"family": "binomial", "y": [-1, 0, 1]}, "y must hold labels .* got -1"),
        ({"family": "poisson", "y": [0, -3, 2]}, "y must hold nonnegative .* got -3"),
        ({"groups": [0, 1]}, "a label for each of the 3 columns"),
        ({"groups": [[0, 1], [1, 2]]}, "each column index from 0 to 2 once"),
        ({"groups": 2}, "divides the 3 columns"),
        ({"groups": [0, 0, 1], "positive": True}, "positive=True"),
        ({"groups": [0, 0, 1], "penalty_weights": [1, 1, 1]}, "one entry for each group"),
        ({"groups": 3, "solver": jopt.CoordinateDescent(accelerate=False)}, "omit solver"),
        ({"X": scipy.sparse.csr_array((3, 0))}, "at least one row and one column"),
    ],
)
def test_lasso_invalid_argument_raises(options, match):
    with pytest.raises(ValueError, match=match):
        jopt.lasso(**{"X": np.eye(3), "y": [0, 1, 1], "alpha": 0.1} | options)


def create_noncanonical_matrix(X):
    """Shuffled entries, each of which is split in two."""
    rows, columns = np.tile(np.nonzero(X), 2)
    order = np.random.default_rng(0).permutation(rows.size)
    return scipy.sparse.coo_array(
        (X[rows, columns][order] / 2, (rows[order], columns[order])), X.shape
    )


def test_lasso_sparse_formats_match_dense_predictions():
    def fit_matrix(X, y):
        return fit_lasso(X, y, 0.01, "gaussian", l1_ratio=np.array(1.0)).check()

    X, y = generate_data("gaussian")
    coo, expected = create_noncanonical_matrix(X), fit_matrix(scipy.sparse.csr_array(X), y)
    order = np.argsort(coo.col, stable=True)
    offsets = np.searchsorted(coo.col[order], np.arange(10))
    csc = scipy.sparse.csc_matrix((coo.data[order], coo.row[order], offsets), X.shape)
    padded = BCOO.fromdense(X, nse=X.size)
    for matrix in (coo, csc, coo.copy().todok(), coo.tolil(), BCOO.from_scipy_sparse(coo), padded):
        assert_allclose(fit_matrix(matrix, y).coef, expected.coef, 1e-8)
        assert_allclose(expected.predict(matrix), X @ expected.coef + expected.intercept, 1e-9)
    assert csc.nnz == coo.nnz == 2 * np.count_nonzero(X)
    extended = scipy.sparse.vstack([coo, np.ones((1, 9))])
    fit = fit_matrix(extended, pd.Series([*y, None], dtype="Float64"))
    assert_allclose(fit.coef, expected.coef, 1e-8)
    with jax.enable_x64(False):
        rounded = fit_matrix(coo, y.astype(np.float32).astype(float))
    assert rounded.coef.dtype == np.float32 and rounded.optimality < 1e-9


@pytest.mark.slow
def test_sparse_matrix_long_float32_columns_have_accurate_moments():
    X = np.random.default_rng(0).random((150_000, 3), np.float32)
    X[:, 0], X[:, 1], X[:, 2] = 0.1, X[:, 1] + 1000, X[:, 2] < 0.5
    matrix, weights = (
        as_compressed_columns("X", scipy.sparse.csc_array(X)),
        jnp.full(len(X), 1 / len(X), "f4"),
    )
    mean = jax.jit(lambda X: weights @ X)(matrix)
    assert_allclose(mean, X.mean(0, float), 3e-5)
    assert_allclose(
        jax.jit(lambda X: X.compute_variances(weights, mean))(matrix), X.var(0, float), 1e-2, 1e-14
    )


@pytest.mark.slow
def test_lasso_very_wide_sparse_matrix_closes_duality_gap():
    X, y = generate_sparse_data(2000, 270_000, 1e-3)
    for alpha in np.abs(y @ X).max() / len(y) / np.array([3, 40]):
        assert is_solved(
            X, y, alpha, np.array(jopt.lasso(X, y, alpha, fit_intercept=False).check().coef)
        )


@pytest.mark.parametrize("shape", [TALL, pytest.param((20, 50), marks=pytest.mark.slow)])
def test_ridge_sparse_several_targets_match_lstsq(shape):
    (X, y), alphas = generate_data("gaussian", shape), np.array([0, 0.5])
    Y, centered = np.column_stack([y, y**2]), (X - X.mean(0))[:, :-2]
    fits = jopt.ridge(scipy.sparse.csr_array(X), Y, alphas).check()
    for k, alpha in enumerate(alphas):
        matrix = np.vstack([centered, alpha**0.5 * np.eye(shape[1] - 2)])
        expected = np.linalg.lstsq(
            matrix, np.pad(Y - Y.mean(0), [(0, shape[1] - 2), (0, 0)]), 1e-11
        )[0]
        assert_allclose(fits.coef[:, k, :-2], expected.T, 1e-5, 1e-8)
    assert_allclose(fits.predict(X).mean(-1)[:, 0], Y.mean(0))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["binomial", "sparse poisson", "groups", "sparse ridge"])
def test_fit_derivatives_match_finite_differences(model):
    family = model.split()[-1] if model.split()[-1] in MEANS else "gaussian"
    (X, y), rng = generate_data(family), np.random.default_rng(0)
    coo = create_noncanonical_matrix(X[:, :-2])
    indices = np.column_stack(coo.coords)

    def compute_score(values, y, weights, alpha):
        matrix = BCOO((values, indices), shape=coo.shape)
        matrix = matrix if "sparse" in model else matrix.todense()
        if "ridge" in model:
            fit = jopt.ridge(matrix, y, alpha, sample_weight=weights)
        else:
            groups = [[0, 5], [1, 2, 3], [4, 6]] if model == "groups" else None
            fit = jopt.lasso(matrix, y, alpha, family, groups, sample_weight=weights, tol=1e-14)
        return jnp.sum(fit.coef * X.std(0)[:-2]) + fit.intercept / 100 + getattr(fit, "value", 0)

    point = [
        coo.data,
        0.1 + 0.8 * y if y.min() == 0 else y,
        rng.uniform(0.5, 2, len(y)),
        np.array(0.02),
    ]
    evaluate = jax.jit(jax.value_and_grad(compute_score, range(4)))
    for k, gradient in enumerate(evaluate(*point)[1]):
        step = 1e-6 * point[k] * rng.normal(size=point[k].shape)
        high, low = (evaluate(*point[:k], point[k] + s, *point[k + 1 :])[0] for s in (step, -step))
        assert_allclose(np.sum(gradient * step), (high - low) / 2, 1e-4)


@pytest.mark.slow
def test_lasso_several_targets_fail_independently():
    X, y = generate_data("binomial")
    Y = np.column_stack([y, 1 - y, y + 1])
    fit_targets = jax.jit(lambda Y: jopt.lasso(X, Y, 0.01, "binomial"))
    fits, expected = fit_targets(Y), fit_lasso(X, y, 0.01, "binomial", l1_ratio=np.array(1.0))
    assert_array_equal(fits.status, [Status.CONVERGED, Status.CONVERGED, Status.INVALID_INPUT])
    assert "range of family" in fits.message
    assert_allclose(fits.coef[:2], [expected.coef, -expected.coef], 1e-7)
    assert {choice.backend for choice in jopt.explain_backend(fit_targets, Y)} == {"kernel"}


@pytest.mark.slow
def test_lasso_cv_sparse_binomial_errors_are_deviances():
    (X, y), folds = generate_data("binomial"), np.arange(60) % 3
    fit = jopt.lasso_cv(scipy.sparse.csr_array(X), 2 * y - 1, 5, "binomial", folds=folds).check()
    assert not fit.path.coef[0].any() and fit.path.coef[1].any()
    for fold, k in np.ndindex(3, 5):
        options = {"weights": folds != fold, "l1_ratio": np.array(1.0)}
        predictions = fit_lasso(X, y, fit.alphas[k], "binomial", **options).predict(X)
        deviance = 2 * metrics.log_loss(y[folds == fold], predictions[folds == fold])
        assert_allclose(fit.errors[fold, k], deviance, 1e-6)
