"""Every entry point with every solver, on a problem solved by `compute_solution(theta)`.

A new solver joins the contract suite by an entry in `CASES`.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
import optax

import jopt

MIXING = np.array([[1.0, 0.3], [-0.4, 0.8]], np.float32)
TIMES = np.linspace(0, 2, 8, dtype=np.float32)


def compute_solution(theta):
    return jnp.stack([theta**3, 1 + jnp.sin(theta)])


def equations(x, theta, scale, units):
    return scale * jnp.sinh(MIXING @ (x / units - compute_solution(theta))), 2 * x / units + theta


def objective(x, theta, scale, units):
    z = MIXING @ (x / units - compute_solution(theta))
    return scale * (jnp.sum(jnp.cosh(z)) + theta), 2 * x / units + theta


def residuals(x, theta, scale, units):
    outputs, aux = equations(x, theta, scale, units)
    return jnp.append(outputs, scale * theta), aux


def contraction(x, theta, scale, units):
    """A map has the units of x, so `scale` has nothing to multiply."""
    z = x / units - compute_solution(theta)
    return x - units * (z / 8 + jnp.tanh(MIXING @ z) / 2) + 0 * scale, 2 * x / units + theta


def _solve_unconstrained(entry_point, fn, solver, x0, theta, scale, units, **options):
    return entry_point(fn, x0, (theta, scale, units), solver=solver, has_aux=True, **options)


def _solve_curve_fit(x0, theta, scale, units, **options):
    def model(t, p, theta, scale, units):
        a, b = jnp.sinh(p / units - compute_solution(theta))
        return scale * (1 + a * t + b), 2 * p / units + theta

    y = scale * np.ones_like(TIMES)
    return jopt.curve_fit(model, TIMES, y, x0, (theta, scale, units), has_aux=True, **options)


def _solve_bracketed_root(x0, theta, scale, units, **options):
    def fn(x, *args):
        theta, scale, units = args
        return scale * jnp.sinh(x / units - theta**3), 2 * x / units + theta

    lower, upper = x0[0] - 3 * units[0], x0[0] + 5 * units[0]
    return jopt.bracketed_root(fn, lower, upper, (theta, scale, units[0]), has_aux=True, **options)


def _solve_constrained(solver, x0, theta, scale, units, **options):
    """A linear term in the objective, zero at the solution, makes each constraint active there."""
    options |= {"solver": solver, "has_aux": True}
    solution, name = compute_solution(jnp.nan_to_num(theta)) * units, type(solver).__name__
    weight = np.float32([1, 0.5] if name in ("NewtonKKT", "InteriorPoint") else [0, 0.5])

    def linear_term(x, theta, scale, units):
        return weight @ (x / units - compute_solution(theta))

    def constrained_objective(x, *args):
        value, aux = objective(x, *args)
        return value + scale * linear_term(x, *args), aux

    lower = jnp.stack([-5 * units[0], solution[1]])
    if name == "LevenbergMarquardt":

        def constrained_residuals(x, *args):
            outputs, aux = equations(x, *args)
            return jnp.append(outputs, scale * (theta + linear_term(x, *args))), aux

        return jopt.least_squares(
            constrained_residuals, x0, (theta, scale, units), bounds=(lower, None), **options
        )
    options |= {
        "NewtonKKT": {"eq": lambda *a: jnp.sinh(linear_term(*a))},
        "InteriorPoint": {
            "ineq": lambda *a: -jnp.sinh(linear_term(*a)),
            "bounds": (-5 * units, None),
        },
        "ProjectedGradient": {"projection": lambda x: jnp.maximum(x, lower)},
        "ProximalGradient": {"prox": lambda x, t: jnp.maximum(x, lower)},
    }.get(name, {"bounds": (lower, None)})
    return jopt.minimize(constrained_objective, x0, (theta, scale, units), **options)


def _create_cases(entry_point, fn, *solvers):
    return {
        f"{entry_point.__name__}-{type(s).__name__}": partial(
            _solve_unconstrained, entry_point, fn, s
        )
        for s in solvers
    }


CASES = {
    **_create_cases(jopt.root, equations, jopt.Newton(), jopt.LevenbergMarquardt(), jopt.Broyden()),
    **_create_cases(
        jopt.minimize,
        objective,
        jopt.DampedNewton(),
        jopt.Newton(),
        jopt.BFGS(),
        jopt.GradientDescent(),
    ),
    **_create_cases(jopt.least_squares, residuals, jopt.LevenbergMarquardt()),
    **_create_cases(jopt.minimize, objective, jopt.LBFGS(), jopt.NewtonKrylov()),
    **_create_cases(jopt.root, equations, jopt.NewtonKrylov()),
    "root-limited-Broyden": partial(
        _solve_unconstrained, jopt.root, equations, jopt.Broyden(memory=10)
    ),
    **_create_cases(
        jopt.fixed_point, contraction, jopt.FixedPointIteration(), jopt.Anderson(), jopt.SQUAREM()
    ),
    **_create_cases(jopt.minimize, objective, jopt.OptaxSolver(optax.lbfgs())),
    **{
        f"{entry_point}-bounded-{type(solver).__name__}": partial(_solve_constrained, solver)
        for entry_point, solver in [
            ("minimize", jopt.ProjectedNewton()),
            ("minimize", jopt.LBFGS()),
            ("minimize", jopt.ProjectedGradient()),
            ("minimize", jopt.ProximalGradient()),
            ("minimize", jopt.NewtonKKT()),
            ("minimize", jopt.InteriorPoint()),
            ("least_squares", jopt.LevenbergMarquardt()),
        ]
    },
    "curve_fit": _solve_curve_fit,
    "bracketed_root": _solve_bracketed_root,
}


def solve(case, theta, dtype=np.float64, scale=1, units=(1, 1), x0=(0.3, 0.4), **options):
    theta, scale, units, x0 = (jnp.asarray(a, dtype) for a in (theta, scale, units, x0))
    return CASES[case](x0 * units, theta, scale, units, **options)


def expected(case, theta):
    return theta**3 if case == "bracketed_root" else compute_solution(theta)
