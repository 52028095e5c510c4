"""Poisson fits of Gaussian spots on 7 by 7 pixels, and many starts of one fit."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

import jopt
from benchmarks.harness import Workload
from benchmarks.libraries import jaxopt, lx, optx
from benchmarks.workloads import fits
from benchmarks.workloads.common import (
    create_variants,
    get_tolerances,
    is_close,
    jit_batch,
    limit_batch_size,
)
from reference_problems.spots import PIXELS, estimate_spot, evaluate_spot, fit_spot, generate_spots


def create_poisson_workload(batch_size, quick):
    batch_size = limit_batch_size(batch_size, quick)
    truth, counts = generate_spots(batch_size, 1000, (0.1, 100))

    def compute_costs(p):
        mean = evaluate_spot(PIXELS, np.asarray(p, float).T[..., None], np)
        return scipy.special.kl_div(counts, np.where(mean > -1e-9, mean.clip(0), np.nan)).sum(1)

    def compute_residuals(p, y):
        mean = evaluate_spot(PIXELS, p)
        squares = 2 * (mean - y - jax.scipy.special.xlogy(y, mean / jnp.maximum(y, 1)))
        return jnp.sign(mean - y) * jnp.sqrt(jnp.maximum(squares, 1e-20)) + 0 * jnp.log(mean)

    def solve_optimistix(tol, y):
        solver = optx.LevenbergMarquardt(tol, tol, linear_solver=lx.Normal(lx.Cholesky()))
        return optx.least_squares(compute_residuals, solver, estimate_spot(y), y, throw=False).value

    def solve_jaxopt(tol, y):
        solver = jaxopt.LevenbergMarquardt(compute_residuals, tol=tol, materialize_jac=True)
        return solver.run(estimate_spot(y), y).params

    def is_solved(p):
        """The likelihood is at least the truth's, and the score test finds no way to raise it."""
        p = np.nan_to_num(np.asarray(p, float), nan=1.0)
        shifted = p[:, None] + 1e-30j * np.eye(5)
        means = evaluate_spot(PIXELS, np.moveaxis(shifted, -1, 0)[..., None], np)
        mean, columns = means[:, 0].real.clip(1e-12), means.imag / 1e-30
        scores = (1 - counts / mean) * np.sqrt(mean)
        basis = np.linalg.qr(np.nan_to_num(columns / np.sqrt(mean[:, None])).mT)[0]
        statistic = np.sum(np.einsum("bm,bmn->bn", scores, basis) ** 2, axis=1)
        return (compute_costs(p) <= compute_costs(truth)) & (statistic <= get_tolerances()[0])

    libraries = {
        "Optimistix LM, Cholesky": create_variants(solve_optimistix, batch_size),
        "JAXopt LM": create_variants(solve_jaxopt, batch_size),
    }

    def solve_jopt(y, **options):
        return fit_spot(y, **options).x

    return Workload(
        (jnp.array(counts),),
        is_solved,
        [jit_batch(solve_jopt, batch_size)],
        libraries,
        {"least squares": jit_batch(partial(solve_jopt, loss="linear"), batch_size)},
        solve_one=solve_jopt,
    )


def create_multistart_workload(transform, quick):
    model, t, center = fits.MODELS["peak"]
    starts = center * np.random.default_rng(0).uniform(0.2, 3, (1000, 4))

    def solve(y):
        return jopt.multistart(lambda p0: jopt.curve_fit(partial(model, jnp), t, y, p0), starts).x

    is_solved = partial(is_close, solution=np.array(center))
    return Workload((jnp.array(model(np, t, center)),), is_solved, [transform(solve)], {})


WORKLOADS = {
    "poisson/spot": partial(create_poisson_workload, 4096),
    "multistart/jit": partial(create_multistart_workload, jax.jit),
    "multistart/eager": partial(create_multistart_workload, lambda solve: solve),
}
