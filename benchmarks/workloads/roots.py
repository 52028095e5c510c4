"""Square systems and fixed points with known solutions."""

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


def create_dense_system(n, batch_size):
    """The equations, their right-hand sides and their solutions."""
    rng = np.random.default_rng(2)
    coupling = rng.normal(size=(n, n)) / np.sqrt(n) / 3
    solution = rng.uniform(-2, 2, (*get_batch_shape(batch_size), n))

    def equations(x, rhs, xp=jnp):
        return x + x**3 / 3 + xp.tanh(x) @ coupling - rhs

    return equations, equations(solution, 0, np), solution


def create_pendulum_ring(n, batch_size):
    """The same, for coupled pendulums. The kernel compiler was not tuned on it."""
    solution = np.random.default_rng(3).uniform(-2, 2, (*get_batch_shape(batch_size), n))

    def equations(x, rhs, xp=jnp):
        return 3 * x - (xp.roll(x, 1, -1) + xp.roll(x, -1, -1)) / 2 + xp.sin(x) - rhs

    return equations, equations(solution, 0, np), solution


def create_workload(n, batch_size, quick, create_system=create_dense_system):
    batch_size = limit_batch_size(batch_size, quick)
    equations, rhs, solution = create_system(n, batch_size)
    x0 = jnp.full(n, 0.5)

    def solve_optimistix(tol, rhs):
        return optx.root_find(equations, optx.Newton(tol, tol), x0, rhs, throw=False).value

    def solve_jaxopt(tol, rhs):
        return jaxopt.Broyden(equations, tol=tol).run(x0, rhs).params

    libraries = {
        "Optimistix Newton": create_variants(solve_optimistix, batch_size),
        "JAXopt Broyden": create_variants(solve_jaxopt, batch_size),
    }

    def solve_jopt(rhs, **options):
        return jopt.root(equations, x0, (rhs,), **options).x

    return Workload(
        (jnp.array(rhs),),
        partial(is_close, solution=solution),
        create_jopt_variants(solve_jopt, batch_size),
        libraries,
        solve_one=solve_jopt,
    )


def create_fixed_point_workload(n, batch_size, quick):
    """A layer x = tanh(Wx + input), whose weights have a norm of 0.8."""
    batch_size, rng = limit_batch_size(batch_size, quick), np.random.default_rng(4)
    weights, solution = rng.normal(size=(n, n)), rng.uniform(-0.8, 0.8, (batch_size, n))
    weights *= 0.8 / np.linalg.norm(weights, 2)

    def apply_layer(x, inputs):
        return jnp.tanh(x @ weights + inputs)

    def solve_jopt(inputs, **options):
        return jopt.fixed_point(apply_layer, jnp.zeros(n), (inputs,), **options).x

    def solve_optimistix(tol, inputs):
        solver = optx.FixedPointIteration(tol, tol)
        return optx.fixed_point(apply_layer, solver, jnp.zeros(n), inputs, throw=False).value

    return Workload(
        (jnp.array(np.arctanh(solution) - solution @ weights),),
        partial(is_close, solution=solution),
        create_jopt_variants(solve_jopt, batch_size),
        {"Optimistix iteration": create_variants(solve_optimistix, batch_size)},
        solve_one=solve_jopt,
    )


WORKLOADS = (
    {f"root/{n}": partial(create_workload, n, 32768) for n in (1, 2, 4, 8)}
    | {
        f"root/ring/{n}": partial(create_workload, n, 32768, create_system=create_pendulum_ring)
        for n in (3, 6)
    }
    | {"fixed-point/4": partial(create_fixed_point_workload, 4, 32768)}
    | {f"single/root/{n}": partial(create_workload, n, None) for n in (2, 20, 200)}
)
