"""Curve fits to noisy samples, from one initial point."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jopt
from benchmarks.harness import Workload
from benchmarks.libraries import jaxopt, lx, optx
from benchmarks.workloads.common import (
    create_jopt_variants,
    create_variants,
    get_batch_shape,
    is_close,
    limit_batch_size,
)

# name: (model written for NumPy or JAX, sample points, center of the true parameters)
MODELS = {
    "decay": (lambda xp, t, p: p[0] * xp.exp(-p[1] * t) + p[2], np.linspace(0, 4, 24), [2, 1, 0.5]),
    "peak": (
        lambda xp, t, p: p[0] * xp.exp(-0.5 * ((t - p[1]) / p[2]) ** 2) + p[3],
        np.linspace(-2, 4, 32),
        [2, 1, 0.9, 0.5],
    ),
    "ring-down": (
        lambda xp, t, p: p[0] * xp.exp(-p[1] * t) * xp.cos(p[2] * t + p[3]) + p[4],
        np.linspace(0, 3, 40),
        [2, 0.6, 3, 0.5, 0.5],
    ),
    "two-lines": (
        lambda xp, t, p: (
            p[0] / (1 + ((t - p[1]) / p[2]) ** 2) + p[3] / (1 + ((t - p[4]) / p[5]) ** 2)
        ),
        np.linspace(-4, 4, 48),
        [2, -1.5, 0.7, 1.5, 1.5, 0.8],
    ),
    # A spot on 5 by 5 pixels, as in single-molecule microscopy.
    "spot": (
        lambda xp, t, p: (
            p[0] * xp.exp(-((t % 5 - p[1]) ** 2 + (t // 5 - p[2]) ** 2) / (2 * p[3] ** 2)) + p[4]
        ),
        np.arange(25.0),
        [5, 2, 2, 1, 0.5],
    ),
    "hill": (
        lambda xp, t, p: p[0] / (1 + (p[1] / t) ** p[2]) + p[3],
        np.geomspace(0.1, 10, 20),
        [4, 1, 1.5, 0.5],
    ),
    # The kernel compiler was not tuned on the next two.
    "stretched": (
        lambda xp, t, p: p[0] * xp.exp(-((t / p[1]) ** p[2])),
        np.linspace(0.1, 6, 28),
        [3, 2, 0.8],
    ),
    "logistic": (
        lambda xp, t, p: p[0] / (1 + xp.exp(-p[1] * (t - p[2]))),
        np.linspace(0, 10, 30),
        [5, 1, 4],
    ),
    "two-peaks": (
        lambda xp, t, p: (
            p[0] * xp.exp(-(((t - p[1]) / p[2]) ** 2))
            + p[3] * xp.exp(-(((t - p[4]) / p[5]) ** 2))
            + p[6] * t
            + p[7]
        ),
        np.linspace(-5, 5, 64),
        [3, -1.5, 1, 2, 1.5, 1, 0.1, 0.5],
    ),
}


def _is_fitted(model, t, y, true_parameters, p):
    """Whether the cost is at most that of the true parameters, and the Gauss-Newton step tiny."""
    p, y, true_parameters = (
        np.nan_to_num(np.atleast_2d(p)),
        np.atleast_2d(y),
        np.atleast_2d(true_parameters),
    )

    def residuals(p):
        return model(np, t, p.T[..., None]) - y

    with np.errstate(all="ignore"):
        columns = [residuals(p + 1e-30j * unit).imag / 1e-30 for unit in np.eye(p.shape[1])]
        jacobian = np.nan_to_num(np.stack(columns, axis=-1))
        step = (np.linalg.pinv(jacobian) @ residuals(p)[..., None])[..., 0]
        is_lower = np.sum(residuals(p) ** 2 - residuals(true_parameters) ** 2, -1) <= 0
        return is_close(p, p - step) & is_lower


def get_model(name, sample_count=None):
    """An entry of `MODELS`, optionally with another number of samples over the same range."""
    model, t, center = MODELS[name]
    return model, t if sample_count is None else np.linspace(t[0], t[-1], sample_count), center


def generate_samples(name, batch_size, noise_fraction=0.0, sample_count=None):
    """The true parameters and the data. A `noise_fraction` of the data sets is pure noise."""
    model, t, center = get_model(name, sample_count)
    rng = np.random.default_rng(0)
    true_parameters = center * rng.uniform(0.75, 1.25, (*get_batch_shape(batch_size), len(center)))
    y = model(np, t, true_parameters.T[..., None]) + 0.05 * rng.normal(
        size=(*get_batch_shape(batch_size), t.size)
    )
    y = np.where(
        rng.random((*get_batch_shape(batch_size), 1)) < noise_fraction, rng.normal(size=y.shape), y
    )
    return true_parameters, y


def create_workload(
    name,
    batch_size,
    quick,
    noise_fraction=0.0,
    includes_libraries=True,
    sample_count=None,
):
    batch_size = limit_batch_size(batch_size, quick)
    model, t, center = get_model(name, sample_count)
    true_parameters, y = generate_samples(name, batch_size, noise_fraction, sample_count)
    p0 = np.array(center, float)

    def residuals(p, y):
        return model(jnp, t, p) - y

    def create_optimistix_variants(method, uses_cholesky):
        def solve(tol, y):
            linear_solver = lx.Normal(lx.Cholesky()) if uses_cholesky else lx.QR()
            solver = getattr(optx, method)(tol, tol, linear_solver=linear_solver)
            return optx.least_squares(residuals, solver, jnp.array(p0), y, throw=False).value

        return create_variants(solve, batch_size)

    def solve_jaxopt(tol, y):
        solver = jaxopt.LevenbergMarquardt(
            residuals, 256, tol=tol, solver="cholesky", materialize_jac=True, damping_parameter=1e-3
        )
        return solver.run(jnp.array(p0), y).params

    libraries = {
        "Optimistix LM, QR": create_optimistix_variants("LevenbergMarquardt", False),
        "Optimistix LM, Cholesky": create_optimistix_variants("LevenbergMarquardt", True),
        "Optimistix Gauss-Newton": create_optimistix_variants("GaussNewton", True),
        "JAXopt LM": create_variants(solve_jaxopt, batch_size),
    }

    def solve_jopt(y, **options):
        return jopt.curve_fit(partial(model, jnp), t, y, p0, **options).x

    jopt_variants = create_jopt_variants(solve_jopt, batch_size)
    if not includes_libraries:
        jopt_variants, libraries = jopt_variants[:1], {}
    is_solved = partial(_is_fitted, model, t, y, true_parameters)
    return Workload((jnp.array(y),), is_solved, jopt_variants, libraries, solve_one=solve_jopt)


WORKLOADS = (
    {f"fit/{name}": partial(create_workload, name, 32768) for name in MODELS}
    | {
        f"fit/{name}/noise": partial(create_workload, name, 32768, noise_fraction=0.01)
        for name in MODELS
    }
    | {
        f"fit/{name}/1000": partial(create_workload, name, 1024, sample_count=1000)
        for name in ("decay", "peak", "logistic")
    }
    | {"single/fit": partial(create_workload, "peak", None)}
    | {
        f"scaling/1e{k}": partial(create_workload, "peak", 10**k, includes_libraries=False)
        for k in (4, 5, 6)
    }
)
