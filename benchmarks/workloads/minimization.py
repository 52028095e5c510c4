"""Smooth minimization with known solutions."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jopt
from benchmarks.harness import Workload
from benchmarks.libraries import jaxopt, optx
from benchmarks.workloads.common import (
    create_jopt_variants,
    create_variants,
    get_batch_shape,
    is_close,
    limit_batch_size,
)


def rosenbrock(x, solution):
    """Rosenbrock's function in pairs, shifted to `solution`."""
    z = x - solution + 1
    return jnp.sum(100 * (z[1::2] - z[::2] ** 2) ** 2 + (1 - z[::2]) ** 2)


def create_convex_objective(n):
    """Strictly convex, with a dense Hessian that is far from constant."""
    mixing = np.random.default_rng(n).normal(size=(2 * n, n)) / np.sqrt(n)

    def objective(x, solution):
        z = mixing @ (x - solution)
        return jnp.sum(jnp.exp(z) - z)

    return objective


def compute_ring_energy(x, solution):
    """Convex, with a sparse Hessian. The kernel compiler was not tuned on it."""
    z = x - solution
    return jnp.sum(jnp.sqrt(1 + z**2) + z**2 / 4 + jnp.log(jnp.cosh(z - jnp.roll(z, 1))))


def create_workload(family, n, batch_size, quick):
    batch_size = limit_batch_size(batch_size, quick)
    objective = {
        "rosenbrock": rosenbrock,
        "convex": create_convex_objective(n),
        "ring": compute_ring_energy,
    }[family]
    rng = np.random.default_rng(1)
    solution = rng.uniform(0.5, 2, (*get_batch_shape(batch_size), n))
    x0 = solution + rng.uniform(-1.5, 0.5, solution.shape)

    def create_optimistix_variants(method):
        def solve(tol, x0, solution):
            solver = getattr(optx, method)(tol, tol)
            return optx.minimise(objective, solver, x0, solution, max_steps=5000, throw=False).value

        return create_variants(solve, batch_size)

    def solve_jaxopt(tol, x0, solution):
        return jaxopt.BFGS(objective, maxiter=5000, tol=tol).run(x0, solution).params

    libraries = {
        "Optimistix BFGS": create_optimistix_variants("BFGS"),
        "Optimistix L-BFGS": create_optimistix_variants("LBFGS"),
    }
    if batch_size is None:  # under vmap it takes over ten minutes on the smallest workload
        libraries["JAXopt BFGS"] = create_variants(solve_jaxopt, batch_size)

    def solve_jopt(x0, solution, **options):
        return jopt.minimize(objective, x0, (solution,), **options).x

    return Workload(
        (jnp.array(x0), jnp.array(solution)),
        partial(is_close, solution=solution),
        create_jopt_variants(solve_jopt, batch_size),
        libraries,
        solve_one=solve_jopt,
    )


WORKLOADS = {
    f"minimize/{family}/{n}": partial(create_workload, family, n, batch_size)
    for family in ("rosenbrock", "convex", "ring")
    for n, batch_size in [(2, 16384), (8, 4096), (32, 1024)]
} | {
    f"single/{family}/{n}": partial(create_workload, family, n, None)
    for family in ("rosenbrock", "convex")
    for n in (2, 20, 200)
}
