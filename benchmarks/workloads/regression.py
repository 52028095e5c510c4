"""The lasso, to a duality gap that NumPy computes. The data are centered, and have no intercept."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jopt
from benchmarks.harness import Workload
from benchmarks.libraries import jaxopt, linear_model, skglm
from benchmarks.workloads.common import create_variants, jit_batch
from reference_problems.nist import DATA
from reference_problems.synthetic_data import generate_regression_data

# A solution is correct if its gap is below this fraction of the objective at zero.
MAX_RELATIVE_GAP = {"float64": 1e-8, "float32": 1e-4}
TOLERANCES = [10.0**-e for e in range(4, 15)]


def load_leukemia():
    data = np.load(DATA / "regression/leukemia.npz")
    X, y = data["X"].astype(float), 2.0 * data["y"] - 1
    return np.ascontiguousarray((X - X.mean(0)) / X.std(0)), y - y.mean()


def is_solved(X, y, alpha, w):
    residual = y - X @ w
    scale = min(1, len(y) * alpha / np.abs(residual @ X).max())
    primal = residual @ residual / 2 + len(y) * alpha * np.abs(w).sum()
    return (
        primal - (y @ y - np.sum((y - scale * residual) ** 2)) / 2
        <= MAX_RELATIVE_GAP[w.dtype.name] * (y @ y) / 2
    )


def _call_without_warnings(f, *args, **settings):
    with warnings.catch_warnings(action="ignore"):
        return f(*args, **settings)


def _create_lasso(library, *args, **settings):
    return library.Lasso(*args, **settings)


def _get_estimators(X):
    libraries = {"skglm": partial(_create_lasso, skglm)}
    libraries["scikit-learn"] = partial(_create_lasso, linear_model, max_iter=10**5, copy_X=False)
    if X.shape[0] > X.shape[1]:
        libraries["scikit-learn, Gram"] = partial(libraries["scikit-learn"], precompute=True)
    return libraries


def _create_library_variants(libraries, solve_library):
    return {
        name: [partial(solve_library, library, tol) for tol in TOLERANCES]
        for name, library in libraries.items()
    }


def create_single_workload(shape, alpha_divisor, quick):
    """The comparison libraries get X in column-major order, which is their fastest layout."""
    X, y = (
        load_leukemia()
        if shape is None
        else generate_regression_data(*(s // 10 if quick else s for s in shape))
    )
    alpha, X_fortran = np.abs(y @ X).max() / len(y) / alpha_divisor, np.asfortranarray(X)

    def solve_jopt(X, y):
        return jopt.lasso(X, y, alpha, fit_intercept=False).coef

    def solve_library(library, tol, *_):
        return _call_without_warnings(
            library(alpha, fit_intercept=False, tol=tol).fit, X_fortran, y
        ).coef_

    components = {
        "from NumPy": lambda *_: solve_jopt(X, y),
        "pass over X": jax.jit(lambda X, y: y @ X),
    }
    inputs = jnp.array(X), jnp.array(y)
    libraries = _create_library_variants(_get_estimators(X), solve_library)
    return Workload(
        inputs, partial(is_solved, X, y, alpha), [jax.jit(solve_jopt)], libraries, components
    )


def _create_path_problem(shape, quick):
    X, y = generate_regression_data(*(s // 10 if quick else s for s in shape))
    return X, y, np.abs(y @ X).max() / len(y) * np.geomspace(1, 1e-2, 100), np.asfortranarray(X)


def create_path_workload(shape, quick):
    X, y, alphas, X_fortran = _create_path_problem(shape, quick)
    libraries = {
        "scikit-learn": lambda tol: linear_model.lasso_path(
            X_fortran, y, alphas=alphas, tol=tol, max_iter=10**5, copy_X=False
        ),
        "skglm": lambda tol: skglm.Lasso(fit_intercept=False, tol=tol).path(X_fortran, y, alphas),
    }
    return Workload(
        (jnp.array(X), jnp.array(y)),
        lambda coefs: all(map(partial(is_solved, X, y), alphas, coefs)),
        [jax.jit(lambda X, y: jopt.lasso_path(X, y, alphas, fit_intercept=False).coef)],
        _create_library_variants(
            libraries, lambda library, tol, *_: _call_without_warnings(library, tol)[1].T
        ),
    )


def create_cv_workload(shape, quick):
    """Only the final fit is verified. The other libraries use its tolerance for their folds too."""
    X, y, alphas, X_fortran = _create_path_problem(shape, quick)

    def solve_jopt(X, y):
        fit = jopt.lasso_cv(X, y, alphas, fit_intercept=False)
        return fit.alpha, fit.coef

    def solve_library(library, tol, *_):
        fit = _call_without_warnings(
            library(alphas=alphas, cv=5, fit_intercept=False, tol=tol).fit, X_fortran, y
        )
        return fit.alpha_, fit.coef_

    libraries = {"scikit-learn": partial(linear_model.LassoCV, max_iter=10**5)}
    inputs = jnp.array(X), jnp.array(y)
    return Workload(
        inputs,
        lambda out: is_solved(X, y, *out),
        [jax.jit(solve_jopt)],
        _create_library_variants(libraries, solve_library),
    )


def create_batch_workload(shape, count, quick):
    problems = [generate_regression_data(*shape, seed) for seed in range(50 if quick else count)]
    Xs, ys = map(np.array, zip(*problems, strict=True))
    alphas = np.abs(np.vecmat(ys, Xs)).max(1) / shape[0] / 20
    problems = list(zip(map(np.asfortranarray, Xs), ys, alphas, strict=True))

    def solve_fista(tol, X, y, alpha):
        gram, correlation = X.T @ X / len(y), y @ X / len(y)
        step = 1 / jnp.linalg.eigvalsh(gram)[-1]
        solver = jaxopt.ProximalGradient(
            lambda w: w @ (gram @ w / 2 - correlation),
            jaxopt.prox.prox_lasso,
            tol=tol,
            maxiter=5000,
            stepsize=lambda _: step,
        )
        return solver.run(jnp.zeros_like(correlation), alpha).params

    def solve_jopt(X, y, alpha, **options):
        return jopt.lasso(X, y, alpha, fit_intercept=False, **options).coef

    def solve_each(library, tol, *_):
        return np.array(
            [library(a, fit_intercept=False, tol=tol).fit(X, y).coef_ for X, y, a in problems]
        )

    return Workload(
        tuple(map(jnp.array, (Xs, ys, alphas))),
        lambda coefs: list(map(is_solved, Xs, ys, alphas, coefs)),
        [jit_batch(solve_jopt, count)],
        _create_library_variants(
            _get_estimators(Xs[0]), partial(_call_without_warnings, solve_each)
        )
        | {"JAXopt FISTA": create_variants(solve_fista, count)},
        solve_one=solve_jopt,
    )


_SHAPES = [(500, 5000), (2000, 50_000), (20_000, 200), (200_000, 100)]
_DATA_SHAPES = {"leukemia": None} if DATA.is_dir() else {}
_DATA_SHAPES |= {f"{n}x{p}": (n, p) for n, p in _SHAPES}
WORKLOADS = {
    f"lasso/{name}/{alpha_divisor}": partial(create_single_workload, shape, alpha_divisor)
    for name, shape in _DATA_SHAPES.items()
    for alpha_divisor in (10, 100)
} | {
    f"lasso/{name}/{n}x{p}": partial(create_workload, (n, p))
    for name, create_workload, shapes in [
        ("path", create_path_workload, [(200, 2000), (20_000, 200)]),
        ("cross_validation", create_cv_workload, [(200, 2000), (20_000, 200)]),
        (
            "batch",
            lambda shape, quick: create_batch_workload(shape, 1000, quick),
            [(100, 20), (50, 100)],
        ),
    ]
    for n, p in shapes
}
