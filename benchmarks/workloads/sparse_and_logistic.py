"""The sparse and the logistic lasso, to a duality gap that NumPy computes, with no intercept."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from scipy.special import entr, expit

import jopt
from benchmarks.harness import Workload
from benchmarks.libraries import linear_model, skglm
from benchmarks.workloads.common import jit_batch
from benchmarks.workloads.regression import (
    MAX_RELATIVE_GAP,
    TOLERANCES,
    is_solved,
    load_leukemia,
)
from reference_problems.nist import DATA
from reference_problems.synthetic_data import generate_regression_data


def _create_library_variants(libraries, solve_library):
    def solve(library, tol, *_):
        with warnings.catch_warnings(action="ignore"):
            return solve_library(library, tol)

    return {
        name: [partial(solve, library, tol) for tol in [1e-2, 1e-3, *TOLERANCES]]
        for name, library in libraries.items()
    }


def generate_sparse_data(n, p, density, seed=0):
    """The entries are standard normal, and n/10 true coefficients are nonzero."""
    rng = np.random.default_rng(seed)
    X = scipy.sparse.random_array(
        (n, p), density=density, format="csc", rng=rng, data_sampler=rng.standard_normal
    )
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    signal = X[:, rng.choice(p, n // 10, replace=False)] @ rng.normal(size=n // 10)
    y = signal + signal.std() / 3 * rng.normal(size=n)
    return X, y - y.mean()


def create_sparse_workload(alpha_divisor, quick):
    """Every library starts from SciPy's compressed columns, so jopt's time includes conversion."""
    X, y = generate_sparse_data(*((2000, 20_000, 1e-3) if quick else (20_000, 10**6, 1e-4)))
    alpha = np.abs(y @ X).max() / len(y) / alpha_divisor
    libraries = {
        "skglm": lambda **settings: skglm.Lasso(**settings),
        "scikit-learn": lambda **settings: linear_model.Lasso(max_iter=10**5, **settings),
    }
    return Workload(
        (),
        partial(is_solved, X, y, alpha),
        [lambda: jopt.lasso(X, y, alpha, fit_intercept=False).coef],
        _create_library_variants(
            libraries,
            lambda library, tol: library(alpha=alpha, fit_intercept=False, tol=tol).fit(X, y).coef_,
        ),
    )


def is_logistic_solved(X, y, alpha, w):
    """For labels -1 and 1. The objective at zero is log 2."""
    margins = y * (X @ w)
    dual = expit(-margins)
    dual *= min(1, len(y) * alpha / np.abs((y * dual) @ X).max())
    primal = np.logaddexp(0, -margins).mean() + alpha * np.abs(w).sum()
    return primal - np.mean(entr(dual) + entr(1 - dual)) <= MAX_RELATIVE_GAP[w.dtype.name] * np.log(
        2
    )


def _fit_skglm(X, y, alphas, tol):
    model = skglm.SparseLogisticRegression(
        fit_intercept=False, tol=tol, max_iter=100, warm_start=True
    )
    return [model.set_params(alpha=alpha).fit(X, y).coef_[0].copy() for alpha in alphas]


def _fit_scikit_learn(solver, X, y, alphas, tol):
    settings = {"fit_intercept": False, "max_iter": 1000, "warm_start": True, "random_state": 0}
    model = linear_model.LogisticRegression(l1_ratio=1, solver=solver, tol=tol, **settings)
    # Its alpha is relative to the total loss.
    return [model.set_params(alpha=alpha * len(y)).fit(X, y).coef_[0].copy() for alpha in alphas]


def _get_logistic_libraries(X):
    """Each with its fastest layout of X."""
    libraries = {
        "skglm": (_fit_skglm, np.asfortranarray),
        "scikit-learn": (partial(_fit_scikit_learn, "newton-cd"), np.asfortranarray),
        "scikit-learn, liblinear": (partial(_fit_scikit_learn, "liblinear"), np.ascontiguousarray),
    }
    if X.shape[0] > X.shape[1]:
        libraries["scikit-learn, Gram"] = (
            partial(_fit_scikit_learn, "newton-cd-gram"),
            np.ascontiguousarray,
        )
    return libraries


def create_logistic_path_workload(quick):
    X, y = load_leukemia()
    y = np.sign(y)
    alphas = np.abs(y @ X).max() / (2 * len(y)) * np.geomspace(1, 1e-2, 10 if quick else 100)
    libraries = {
        name: partial(fit, arrange(X), y, alphas)
        for name, (fit, arrange) in _get_logistic_libraries(X).items()
    }
    return Workload(
        (jnp.array(X), jnp.array(y)),
        lambda coefs: all(map(partial(is_logistic_solved, X, y), alphas, coefs)),
        [jax.jit(lambda X, y: jopt.lasso_path(X, y, alphas, "binomial", fit_intercept=False).coef)],
        _create_library_variants(libraries, lambda fit, tol: np.array(fit(tol))),
    )


def create_logistic_batch_workload(shape, count, quick):
    problems = [generate_regression_data(*shape, seed) for seed in range(50 if quick else count)]
    Xs, ys = map(np.array, zip(*problems, strict=True))
    ys = np.sign(ys)
    alphas = np.abs(np.vecmat(ys, Xs)).max(1) / (2 * shape[0]) / 20

    def fit_each(fit, matrices, tol):
        problems = zip(matrices, ys, alphas, strict=True)
        return np.array([fit(X, y, [alpha], tol)[0] for X, y, alpha in problems])

    def solve_jopt(X, y, alpha, **options):
        return jopt.lasso(X, y, alpha, "binomial", fit_intercept=False, **options).coef

    libraries = {
        name: partial(fit_each, fit, [*map(arrange, Xs)])
        for name, (fit, arrange) in _get_logistic_libraries(Xs[0]).items()
    }
    return Workload(
        tuple(map(jnp.array, (Xs, ys, alphas))),
        lambda coefs: list(map(is_logistic_solved, Xs, ys, alphas, coefs)),
        [jit_batch(solve_jopt, count)],
        _create_library_variants(libraries, lambda fit, tol: fit(tol)),
        solve_one=solve_jopt,
    )


WORKLOADS = {
    f"lasso/sparse/20000x1000000/{alpha_divisor}": partial(create_sparse_workload, alpha_divisor)
    for alpha_divisor in (10, 100)
} | {"lasso/logistic/batch/100x20": partial(create_logistic_batch_workload, (100, 20), 1000)}
if DATA.is_dir():
    WORKLOADS["lasso/logistic/path/leukemia"] = create_logistic_path_workload
