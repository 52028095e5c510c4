"""Large sparse systems of equations and least-squares problems."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jopt
from benchmarks.harness import Workload
from benchmarks.workloads.common import TOLERANCES, is_close, jit_batch, limit_batch_size
from reference_problems.sparse import (
    PoseGraph,
    build_bratu_operator,
    compute_bratu_residual,
    solve_bratu_by_newton,
)


def create_bratu_workload(shape, drift, quick):
    shape = tuple(n // 10 for n in shape) if quick else shape
    solve = partial(solve_bratu_by_newton, build_bratu_operator(shape, drift))
    strength = 3.0 * len(shape)

    def solve_jopt(strength):
        return jopt.root(compute_bratu_residual, jnp.zeros(shape), (strength, drift)).x.ravel()

    libraries = {
        f"Newton, spsolve {ordering}": [partial(solve, ordering, tol) for tol in TOLERANCES]
        for ordering in ("COLAMD", "MMD_AT_PLUS_A" if shape[1:] else "NATURAL")
    }
    is_solved = partial(is_close, solution=solve("MMD_AT_PLUS_A", 1e-10, strength))
    return Workload((jnp.array(strength),), is_solved, [jax.jit(solve_jopt)], libraries)


def create_banded_batch_workload(n, batch_size, quick):
    """Boundary-value problems u″ = sinh(u) + source on n points, with known solutions."""
    batch_size, t = limit_batch_size(batch_size, quick), np.arange(1, n + 1) / (n + 1)
    modes = np.sin(np.pi * np.outer([1, 2, 3], t))
    solution = np.random.default_rng(0).normal(size=(batch_size, 3)) @ modes

    def compute_residual(u, source, xp=jnp):
        return xp.diff(u, 2, prepend=0, append=0) * (n + 1) ** 2 - xp.sinh(u) - source

    def solve_jopt(source, **options):
        return jopt.root(compute_residual, jnp.zeros(n), (source,), **options).x

    return Workload(
        (jnp.array(compute_residual(solution, 0, np)),),
        partial(is_close, solution=solution),
        [jit_batch(solve_jopt, batch_size)],
        solve_one=solve_jopt,
    )


def create_pose_graph_workload(pose_count, quick):
    graph = PoseGraph(pose_count // 30 if quick else pose_count)
    pattern = graph.compute_jacobian(graph.x0) != 0

    def solve_scipy(tol, measurements):
        options = {"atol": tol * 100, "btol": tol * 100}
        return scipy.optimize.least_squares(
            graph.compute_residuals, graph.x0, jac_sparsity=pattern, ftol=tol, xtol=tol, gtol=tol,
            tr_options=options, args=(np.asarray(measurements), np),
        ).x  # fmt: skip

    def solve_jopt(measurements):
        return jopt.least_squares(graph.compute_residuals, graph.x0, (measurements,)).x

    solution = graph.solve_by_gauss_newton()
    return Workload(
        (jnp.array(graph.measurements),),
        lambda x: np.max(np.abs(x - solution)) < 1e-4,
        [jax.jit(solve_jopt)],
        {"SciPy, jac_sparsity": [partial(solve_scipy, tol) for tol in (1e-8, 1e-10, 1e-12, 1e-14)]},
    )


WORKLOADS = {
    "banded/128": partial(create_banded_batch_workload, 128, 4096),
    "sparse/bratu-1d/2e4": partial(create_bratu_workload, (20_000,), 0.0),
    "sparse/bratu-1d/2.5e5": partial(create_bratu_workload, (250_000,), 0.0),
    "sparse/bratu-2d/1e4": partial(create_bratu_workload, (100, 100), 0.0),
    "sparse/bratu-2d/2.5e5": partial(create_bratu_workload, (500, 500), 0.0),
    "sparse/convection-2d/1e5": partial(create_bratu_workload, (316, 316), 10.0),
    "sparse/pose-graph/1e5": partial(create_pose_graph_workload, 33_334),
}
