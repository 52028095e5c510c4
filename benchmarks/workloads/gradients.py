"""The gradient of the sum of a batch's solutions, with respect to each problem's data."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jopt
from benchmarks.harness import Workload
from benchmarks.libraries import jaxopt, lx, optx
from benchmarks.workloads import fits, minimization, roots
from benchmarks.workloads.common import get_tolerances, is_close, jit_batch, limit_batch_size


def _jit_gradient(solve):
    return jax.jit(jax.grad(lambda data: jnp.sum(jax.vmap(solve)(data))))


def _create_workload(data, exact, solve_jopt, libraries, batch_size):
    libraries = {
        name: [_jit_gradient(partial(solve, tol)) for tol in get_tolerances()]
        for name, solve in libraries.items()
    }
    return Workload(
        (jnp.array(data),),
        partial(is_close, solution=exact),
        [_jit_gradient(solve_jopt)],
        libraries,
        {"forward": jit_batch(solve_jopt, batch_size)},
        solve_one=jax.grad(lambda data, **options: jnp.sum(solve_jopt(data, **options))),
    )


def _compute_jacobian(f, x):
    """By complex step, for each row of x: outputs on the second axis, inputs on the third."""
    return np.stack([f(x + 1e-30j * unit).imag / 1e-30 for unit in np.eye(x.shape[1])], axis=-1)


def create_fit_workload(batch_size, quick):
    batch_size, (model, t, p0) = limit_batch_size(batch_size, quick), fits.MODELS["peak"]
    true_parameters, y = fits.generate_samples("peak", batch_size)
    p0 = jnp.array(p0, float)

    def predict(p):
        return model(np, t, p.T[..., None])

    def gradient(p):
        return np.einsum("bm,bmn->bn", predict(p) - y, _compute_jacobian(predict, p))

    p = true_parameters
    for _ in range(8):  # Newton's method in NumPy, for the reference
        hessian = np.stack([gradient(p + h) - gradient(p - h) for h in 1e-5 * np.eye(4)], -1) / 2e-5
        p = p - np.linalg.solve(hessian, gradient(p)[..., None])[..., 0]
    exact = (_compute_jacobian(predict, p) @ np.linalg.solve(hessian, np.ones((batch_size, 4, 1))))[
        ..., 0
    ]

    def residuals(p, y):
        return model(jnp, t, p) - y

    def solve_optimistix(method, tol, y):
        solver = getattr(optx, method)(tol, tol, linear_solver=lx.Normal(lx.Cholesky()))
        return optx.least_squares(residuals, solver, p0, y, throw=False).value

    libraries = {
        "Optimistix LM, Cholesky": partial(solve_optimistix, "LevenbergMarquardt"),
        "Optimistix Gauss-Newton": partial(solve_optimistix, "GaussNewton"),
    }

    def solve_jopt(y, **options):
        return jopt.least_squares(residuals, p0, (y,), **options).x

    return _create_workload(y, exact, solve_jopt, libraries, batch_size)


def create_root_workload(batch_size, quick):
    batch_size, x0 = limit_batch_size(batch_size, quick), jnp.full(4, 0.5)
    equations, rhs, solution = roots.create_dense_system(4, batch_size)
    jacobian = _compute_jacobian(lambda x: equations(x, rhs, np), solution)
    exact = np.linalg.solve(jacobian.mT, np.ones((batch_size, 4, 1)))[..., 0]

    def solve_optimistix(tol, rhs):
        return optx.root_find(equations, optx.Newton(tol, tol), x0, rhs, throw=False).value

    def solve_jopt(rhs, **options):
        return jopt.root(equations, x0, (rhs,), **options).x

    libraries = {"Optimistix Newton": solve_optimistix}
    return _create_workload(rhs, exact, solve_jopt, libraries, batch_size)


def create_minimize_workload(batch_size, quick):
    batch_size = limit_batch_size(batch_size, quick)
    x0, objective = jnp.ones(4), minimization.create_convex_objective(4)
    solution = np.random.default_rng(0).uniform(0.5, 2, (batch_size, 4))

    def solve_optimistix(tol, solution):
        return optx.minimise(objective, optx.BFGS(tol, tol), x0, solution, throw=False).value

    def solve_jaxopt(tol, solution):
        return jaxopt.BFGS(objective, tol=tol).run(x0, solution).params

    def solve_jopt(solution, **options):
        return jopt.minimize(objective, x0, (solution,), **options).x

    libraries = {"Optimistix BFGS": solve_optimistix, "JAXopt BFGS": solve_jaxopt}
    return _create_workload(solution, 1.0, solve_jopt, libraries, batch_size)


WORKLOADS = {
    "grad/fit": partial(create_fit_workload, 32768),
    "grad/root": partial(create_root_workload, 32768),
    "grad/minimum": partial(create_minimize_workload, 16384),
}
