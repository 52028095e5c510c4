"""Quadratic and nonlinear programs, and bounded problems, with known solutions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jopt
from benchmarks.harness import Workload
from benchmarks.libraries import jaxopt, optx, piqp, qpax, slsqp_jax
from benchmarks.workloads import fits, minimization
from benchmarks.workloads.common import (
    TOLERANCES,
    create_variants,
    get_batch_shape,
    is_close,
    jit_batch,
    limit_batch_size,
)
from reference_problems.synthetic_data import generate_qps


def create_qp_workload(n, batch_size, quick):
    batch_size = limit_batch_size(batch_size, quick)
    data, solution, _ = generate_qps(n, batch_size)

    def solve_jopt(P, q, A, b, G, h, **options):
        return jopt.solve_qp(P, q, A=A, b=b, G=G, h=h, **options).x

    def solve_qpax(backend, tol, *data):
        return qpax.solve_qp(*data, solver_tol=tol, max_iter=60, backend=backend)[0]

    def solve_piqp(tol, *data):
        solutions = []
        for P, q, A, b, G, h in zip(
            *(np.array(a, ndmin=a.ndim + (not batch_size)) for a in data), strict=True
        ):
            solver = piqp.DenseSolver()
            solver.settings.eps_abs = solver.settings.eps_duality_gap_abs = tol
            solver.setup(P, q, A, b, G, None, h)
            solver.solve()
            solutions.append(solver.result.x.copy())
        return np.reshape(solutions, solution.shape)

    libraries = {f"qpax {b}": create_variants(partial(solve_qpax, b), batch_size) for b in "ei"}
    libraries["PIQP loop"] = [partial(solve_piqp, tol) for tol in TOLERANCES]
    inputs = tuple(map(jnp.array, data))
    return Workload(
        inputs,
        partial(is_close, solution=solution),
        [jit_batch(solve_jopt, batch_size)],
        libraries,
        solve_one=solve_jopt,
    )


def create_qp_gradient_workload(n, batch_size, quick):
    """The gradient of Σx in q, correct to 1e-4: qpax smooths it by design."""
    batch_size = limit_batch_size(batch_size, quick)
    data, _, active = generate_qps(n, batch_size)
    rows = np.concatenate([data[2], data[4] * active[..., None]], axis=1)
    kkt = np.block([[data[0], rows.mT], [rows, 1e-13 * np.eye(rows.shape[1]) + 0 * rows @ rows.mT]])
    exact = -np.linalg.solve(kkt, np.append(np.ones(n), np.zeros(rows.shape[1])))[:, :n]

    def solve_jopt(P, q, A, b, G, h):
        return jopt.solve_qp(P, q, A=A, b=b, G=G, h=h).x.sum()

    def solve_qpax(backend, tol, *data):
        settings = {"solver_tol": tol, "target_kappa": tol, "max_iter": 60, "backend": backend}
        return jax.grad(lambda *a: qpax.solve_qp_primal(*a, **settings).sum(), 1)(*data)

    return Workload(
        tuple(map(jnp.array, data)),
        lambda gradient: is_close(gradient / 100, exact / 100),
        [jit_batch(jax.grad(solve_jopt, 1), batch_size)],
        {f"qpax {b}": create_variants(partial(solve_qpax, b), batch_size) for b in "ei"},
    )


def create_nlp_workload(n, batch_size, quick):
    """A convex program in x ≥ 0 with an equality and two balls; a ball and a bound are active."""
    batch_size = limit_batch_size(batch_size, quick)
    rng = np.random.default_rng(n)
    solution = rng.uniform(0.5, 1.5, (*get_batch_shape(batch_size), n)) * (np.arange(n) > 0)
    center = rng.uniform(0, 1, solution.shape)
    linear_term = np.sinh(solution) + 2 * (solution - center) + 0.5 - (np.arange(n) == 0)
    squared_radius = np.sum((solution - center) ** 2, -1)
    inputs = tuple(map(jnp.array, (linear_term, center, squared_radius, solution.sum(-1))))
    x0 = np.ones(n)

    def objective(x, linear_term, *_):
        return jnp.sum(jnp.cosh(x) - linear_term * x)

    def eq(x, linear_term, center, squared_radius, total):
        return jnp.sum(x, keepdims=True) - total

    def ineq(x, linear_term, center, squared_radius, total):
        return jnp.stack([jnp.sum((x - center) ** 2) - squared_radius, jnp.sum(x**2) - 3 * n])

    def solve_jopt(*args, **options):
        return jopt.minimize(objective, x0, args, bounds=(0, None), eq=eq, ineq=ineq, **options).x

    def nonnegative_ineq(x, *args):
        return -ineq(x, *args)

    def solve_slsqp_jax(tol, *args):
        solver = slsqp_jax.SLSQP(
            config=slsqp_jax.SLSQPConfig(slsqp_jax.ToleranceConfig(rtol=tol, atol=tol)),
            eq_constraint_fn=lambda x, args: eq(x, *args),
            ineq_constraint_fn=lambda x, args: nonnegative_ineq(x, *args),
            n_eq_constraints=1,
            n_ineq_constraints=2,
            bounds=np.array([[0, np.inf]] * n),
        )
        return optx.minimise(
            lambda x, args: (objective(x, *args), None),
            solver,
            jnp.array(x0),
            args,
            has_aux=True,
            max_steps=100,
            throw=False,
        ).value

    jitted = {f: (jax.jit(f), jax.jit(jax.jacfwd(f))) for f in (objective, eq, nonnegative_ineq)}

    def solve_scipy(tol, *inputs):
        solutions = []
        for args in zip(
            *(np.array(a, ndmin=a.ndim + (not batch_size)) for a in inputs), strict=True
        ):
            constraints = [
                {"type": kind, "fun": jitted[f][0], "jac": jitted[f][1], "args": args}
                for kind, f in (("eq", eq), ("ineq", nonnegative_ineq))
            ]
            fn, jac = jitted[objective]
            solutions.append(
                scipy.optimize.minimize(
                    fn,
                    x0,
                    args,
                    "SLSQP",
                    jac,
                    bounds=[(0, None)] * n,
                    constraints=constraints,
                    tol=tol / 1e4,
                ).x
            )
        return np.reshape(solutions, solution.shape)

    libraries = {
        "slsqp-jax": create_variants(solve_slsqp_jax, batch_size),
        "SciPy SLSQP loop": [partial(solve_scipy, tol) for tol in TOLERANCES],
    }
    return Workload(
        inputs,
        partial(is_close, solution=solution),
        [jit_batch(solve_jopt, batch_size)],
        libraries,
        solve_one=solve_jopt,
    )


def create_bounded_workload(n, batch_size, quick):
    """A convex objective plus a linear term that makes 30% of the lower bounds active."""
    batch_size = limit_batch_size(batch_size, quick)
    convex_objective = minimization.create_convex_objective(n)
    rng = np.random.default_rng(n)
    active = rng.random((*get_batch_shape(batch_size), n)) < 0.3
    solution, linear_term = rng.uniform(0.2, 2, active.shape) * np.stack([~active, active])
    x0, box = np.ones(n), (np.zeros(n), np.full(n, 3.0))

    def objective(x, solution, linear_term):
        return convex_objective(x, solution) + linear_term @ x

    def solve_jaxopt(tol, *args):
        return jaxopt.LBFGSB(objective, maxiter=500, tol=tol).run(jnp.array(x0), box, *args).params

    def solve_jopt(*args, **options):
        return jopt.minimize(objective, x0, args, bounds=box, **options).x

    return Workload(
        (jnp.array(solution), jnp.array(linear_term)),
        partial(is_close, solution=solution),
        [jit_batch(solve_jopt, batch_size)],
        {"JAXopt L-BFGS-B": create_variants(solve_jaxopt, batch_size)},
        solve_one=solve_jopt,
    )


def create_bounded_fit_workload(name, batch_size, quick):
    """The last parameter's bound is active in half the fits. The reference is an unbounded fit."""
    model, t, center = fits.MODELS[name]
    _, y = fits.generate_samples(name, limit_batch_size(batch_size, quick))
    upper = np.append(3 * np.abs(center[:-1]), center[-1])

    def fit(bounds, y):
        return jopt.curve_fit(partial(model, jnp), t, y, center, bounds=bounds).converged

    solve_jopt, solve_unbounded = (
        jit_batch(partial(fit, box), batch_size) for box in ((None, upper), None)
    )
    return Workload(
        (jnp.array(y),),
        lambda converged: converged,
        [solve_jopt],
        {"no bounds": [solve_unbounded]},
    )


WORKLOADS = (
    {f"qp/{n}": partial(create_qp_workload, n, 4096) for n in (5, 7, 10, 30)}
    | {f"qp/{n}/grad": partial(create_qp_gradient_workload, n, 4096) for n in (5, 10, 30)}
    | {f"nlp/{n}": partial(create_nlp_workload, n, 4096) for n in (4, 10)}
    | {f"bounded/{n}": partial(create_bounded_workload, n, 4096) for n in (2, 8, 32)}
    | {
        f"bounded/fit/{name}": partial(create_bounded_fit_workload, name, 32768)
        for name in ("decay", "peak")
    }
    | {
        "single/qp": partial(create_qp_workload, 30, None),
        "single/nlp": partial(create_nlp_workload, 4, None),
    }
)
