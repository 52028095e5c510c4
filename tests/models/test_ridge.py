import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jopt
from reference_problems import nist
from reference_problems.synthetic_data import generate_regression_data

ALPHAS = np.array([0, 1e-3, 1, 1e3])


def solve_exactly(X, y, alpha, weights):
    mean, y_mean, roots = weights @ X / weights.sum(), weights @ y / weights.sum(), weights**0.5
    stacked = jnp.vstack([(X - mean) * roots[:, None], alpha**0.5 * jnp.eye(X.shape[1])])
    w = jnp.linalg.pinv(stacked, 1e-10)[:, : len(y)] @ ((y - y_mean) * roots)
    return jnp.append(w, y_mean - mean @ w)


@pytest.mark.parametrize("shape", [(20, 6), (9, 15)])
def test_ridge_rank_deficient_data_match_exact_coef_df_and_loo(shape):
    X, y = generate_regression_data(*shape)
    X, weights = X + 3, np.arange(shape[0]) % 3 + 1.0
    X[:, 0], X[:, 1] = 0.7, 2 * X[:, 2]
    fits = jopt.ridge(X, y, ALPHAS, sample_weight=weights).check()
    solve_each = jax.jit(jax.vmap(solve_exactly, (None, None, None, 0)))
    for i, alpha in enumerate(ALPHAS):
        full, *others = solve_each(X, y, alpha, weights * (1 - np.eye(len(y) + 1, len(y), -1)))
        assert_allclose([*fits.coef[i], fits.intercept[i]], full, 1e-8, 1e-10)
        errors = y - np.sum(np.column_stack([X, np.ones(len(y))]) * others, axis=1)
        assert_allclose(fits.loo[i], weights @ errors**2 / weights.sum(), 1e-7)
    eigenvalues = np.linalg.eigvalsh(np.cov(X.T, aweights=weights, ddof=0) * weights.sum())
    eigenvalues = eigenvalues[eigenvalues > 1e-9]
    assert_allclose(fits.df, np.sum(eigenvalues / (eigenvalues + ALPHAS[:, None]), axis=1))
    assert np.all(np.diff(np.linalg.norm(fits.coef, axis=1)) < 0)


@pytest.mark.parametrize("shape", [(8, 4), (4, 8)])
def test_ridge_repeated_singular_values_have_exact_derivatives(shape):
    rng = np.random.default_rng(0)
    data = np.eye(*shape), rng.normal(size=shape[0]), 0.5, np.ones(shape[0])

    def fit_ridge(X, y, alpha, weights):
        fit = jopt.ridge(X, y, alpha, sample_weight=weights)
        return jnp.append(fit.coef, fit.intercept)

    jacobians = [jax.jit(jax.jacrev(f, range(4)))(*data) for f in (fit_ridge, solve_exactly)]
    for jacobian, expected in zip(*jacobians, strict=True):
        assert_allclose(jacobian, expected, atol=1e-10)


def test_ridge_constrained_active_bound_returns_equivalent_alpha():
    X, y = generate_regression_data(20, 6)
    w = solve_exactly(X, y, 7.0, np.ones(20))[:-1]
    result = jopt.ridge_constrained(X, y, w @ w).check()
    assert_allclose([result.alpha, *result.coef], [7, *w], 1e-7)
    assert jopt.ridge_constrained(X, y, np.array(1e6)).check().alpha == 0
    with pytest.warns(jopt.ConvergenceWarning, match="NaN"):
        jopt.ridge_constrained(X, y * np.nan, np.array(1.0))


def test_ridge_nist_problems_are_within_one_digit_of_scipy(data):
    for path in sorted((data / "nist_linear").glob("*.dat")):
        certified = dict(
            re.findall(r"^\s+B(\d+)\s+(\S+)\s+\S+\s*$", path.read_text(), re.MULTILINE)
        )
        y, *columns = np.loadtxt(path, skiprows=60).T
        powers, expected = np.array([*certified], int), np.array([*certified.values()], float)
        X = np.column_stack([y**0, *columns]) if len(columns) > 1 else columns[0][:, None] ** powers
        scale = np.linalg.norm(X, axis=0)
        scipy_solutions = [
            scipy.linalg.lstsq(X / scale, y, lapack_driver=d)[0] / scale
            for d in ("gelsd", "gelss", "gelsy")
        ]
        intercept = powers[0] == 0
        fit = jopt.ridge(X[:, int(intercept) :], y, 0, fit_intercept=intercept).check()
        actual = np.append([fit.intercept][: int(intercept)], fit.coef)
        best = max(nist.digits(solution, expected) for solution in scipy_solutions)
        print(path.stem, best, nist.digits(actual, expected))
        assert nist.digits(actual, expected) >= best - 1, path.stem


def test_ridge_tall_data_of_any_conditioning_match_projection():
    X, y = generate_regression_data(7000, 10)
    for separation in (1, 1e-5, 0):
        collinear = X * np.logspace(-6, 6, 10)
        collinear[:, 1] = collinear[:, 1] * separation + collinear[:, 0]
        fit = jopt.ridge(collinear, y, 0.0).check()
        basis = scipy.linalg.orth(
            np.column_stack([collinear / collinear.std(0), np.ones(len(y))]), 1e-12
        )
        residual, leverage = y - basis @ (y @ basis), np.sum(basis**2, axis=1)
        assert_allclose(y - fit.predict(collinear), residual, atol=1e-7)
        assert_allclose(fit.loo, np.mean((residual / (1 - leverage)) ** 2), 1e-9)


@pytest.mark.parametrize("shape", [(8, 4), (4, 8)])
def test_ridge_df_and_loo_derivatives_match_finite_differences(shape):
    X, y = generate_regression_data(*shape)
    direction = np.random.default_rng(0).normal(size=shape)

    def compute_df_and_loo(t):
        fit = jopt.ridge(X + t * direction, y, 0.7)
        return jnp.stack([fit.df, fit.loo])

    assert_allclose(
        jax.jacrev(compute_df_and_loo)(0.0),
        (compute_df_and_loo(1e-6) - compute_df_and_loo(-1e-6)) / 2e-6,
        1e-6,
    )
