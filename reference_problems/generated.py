"""Generated problems with known solutions for every solve function: rescaled, shifted, degenerate.

A family's `solve(t, data)` solves one problem, whose solution depends on t and is known at t = 0.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jopt

UNKNOWN_COUNT, CONSTRAINT_COUNT = 4, 5


class ProblemBatch(NamedTuple):
    data: dict  # arrays with one row for each problem; "nonfinite" is added to its data
    is_unique: np.ndarray  # the problems with exactly one solution, which must be found
    measure_error: Callable  # of the data and the solutions, in NumPy; about 1 is entirely wrong


class Family(NamedTuple):
    draw: Callable  # of a random generator, the problem count, and 1 in float32 or 2 in float64
    solve: Callable  # returns the solution in natural units, and the result
    relative_count: float = 1.0  # compared with other families
    has_derivative_check: bool = True


def _draw_affine(rng, count, precision, has_common_unit=False, n=UNKNOWN_COUNT):
    """Problems in y = x/units − solution, through a matrix of which a tenth are singular."""
    left, right = np.linalg.qr(rng.normal(size=(2, count, n, n)))[0]
    matrix = (
        left
        * 10 ** rng.uniform(-precision * (0.5 if has_common_unit else 1.25), 0, (count, 1, n))
        @ right
    )
    has_repeated_column, is_degenerate = (rng.random(count) < 0.05 for _ in range(2))
    matrix[has_repeated_column, :, 0], matrix[is_degenerate, 0] = (
        matrix[has_repeated_column, :, 1],
        0,
    )
    solution = rng.normal(size=(count, n)) * (rng.random((count, n)) > 0.25)
    x0 = rng.normal(size=(count, n)) * 10 ** rng.uniform(-2, 1, (count, 1))
    shift = (rng.random((count, 1)) < 0.2) * 10 ** rng.uniform(0, 1.5 * precision, (count, 1))
    data = {
        "matrix": matrix,
        "solution": solution + shift,
        "x0": (solution + x0) * (rng.random((count, n)) > 0.2) + shift,
        "units": 10 ** rng.uniform(-4, 4, (count, 1 if has_common_unit else n)) * np.ones(n),
        "scale": 10 ** rng.uniform(-9, 9, count),
        "offset": rng.choice([0, 1, -(100.0**precision)], count),
        "direction": rng.normal(size=(count, n)),
    }
    is_unique = ~(has_repeated_column | is_degenerate)

    def measure_error(data, x):
        y = x - data["solution"]
        y = np.where(is_unique[:, None], y, np.matvec(data["matrix"], y))
        return np.abs(y).max(1) / (1 + np.abs(data["solution"]).max(1))

    return ProblemBatch(data, is_unique, measure_error)


def _compute_displacement(x, t, d):
    return x / d["units"] - d["solution"] - t * d["direction"]


def _transform(x, t, d):
    return (d["matrix"] + d["nonfinite"]) @ _compute_displacement(x, t, d)


def _evaluate_convex(x, t, d):
    z = _transform(x, t, d)
    return jnp.sum(jnp.logaddexp(z, -z) + z**2 / 20) + d["offset"]


def _evaluate_equations(x, t, d):
    return d["scale"] * (jnp.arcsinh(_transform(x, t, d)) + _transform(x, t, d) / 5)


def _evaluate_residuals(x, t, d):
    return d["scale"] * jnp.append(jnp.expm1(_transform(x, t, d) / 3), d["offset"])


def _apply_contraction(x, t, d):
    image = 0.6 * jnp.tanh(_transform(x, t, d)) + d["nonfinite"]
    return d["units"] * (d["solution"] + t * d["direction"] + image)


def _apply_slow_map(x, t, d):
    """A slow map. With a singular matrix it has a line of fixed points."""
    return x - d["units"] * (jnp.tanh(_transform(x, t, d)) @ d["matrix"]) / 2


def _solve_with(solve, fn, t, d, **options):
    result = solve(fn, d["x0"] * d["units"], (t, d), **options)
    return result.x / d["units"], result


def _solve_bracketed(t, d):
    def fn(x):
        y = x / d["units"][0] - d["solution"][0] - t + d["nonfinite"]
        return d["scale"] * (jnp.arcsinh(y) + y**3)

    lower, upper = ((d["solution"][0] + k * (0.1 + abs(d["direction"][k]))) for k in (-1, 2))
    result = jopt.bracketed_root(fn, lower * d["units"][0], upper * d["units"][0])
    return d["solution"].at[0].set(result.x / d["units"][0]), result


def _solve_curve_fit(t, d, **options):
    """Every sample is there twice, with opposite errors; and there is one that is masked."""
    times = jnp.arange(2 * UNKNOWN_COUNT + 1) % UNKNOWN_COUNT

    def model(times, p):
        return d["scale"] * jnp.sinh(_transform(p, t, d) / 3)[times]

    y = d["scale"] * jnp.concatenate(
        [d["direction"] / 50, -d["direction"] / 50, jnp.array([jnp.nan])]
    )
    sigma = (1 + d["x0"] ** 2 / (1 + d["x0"] ** 2))[times]
    options |= {"sigma": sigma, "mask": ~jnp.isnan(y), "f_scale": d["scale"] / 10}
    result = jopt.curve_fit(model, times, y, d["x0"] * d["units"], **options)
    return result.x / d["units"], result


def _draw_bounded(rng, count, precision, has_common_unit=False, n=UNKNOWN_COUNT):
    """A third of the lower bounds are active; a tenth of those have no multiplier."""
    draw = _draw_affine(rng, count, precision, has_common_unit, n)
    is_active, is_weakly_active = rng.random((count, n)) < 0.3, rng.random((count, n)) < 0.1
    draw.data["linear_term"] = rng.uniform(0.1, 1, (count, n)) * (is_active & ~is_weakly_active)
    draw.data["lower"] = draw.data["solution"] - rng.uniform(0.1, 3, (count, n)) * ~is_active
    return draw


def evaluate_with_linear_term(x, t, d):
    return d["scale"] * (
        _evaluate_convex(x, t, d) + d["linear_term"] @ _compute_displacement(x, t, d)
    )


def _solve_within_bounds(argument_name, t, d, **options):
    lower = d["lower"] * d["units"]
    forms = {
        "bounds": jopt.Bounds(lower),
        "projection": lambda x: jnp.maximum(x, lower),
        "prox": lambda x, step: jnp.maximum(x, lower),
    }
    return _solve_with(
        jopt.minimize,
        evaluate_with_linear_term,
        t,
        d,
        **{argument_name: forms[argument_name]},
        **options,
    )


def _solve_bounded_least_squares(t, d, **options):
    """One more residual for each entry puts the linear term into the gradient at the solution."""

    def residuals(x, t, d):
        extra_residuals = d["linear_term"] * (1 + _compute_displacement(x, t, d) / 4)
        return jnp.append(_evaluate_equations(x, t, d), d["scale"] * extra_residuals)

    bounds = jopt.Bounds(d["lower"] * d["units"])
    return _solve_with(jopt.least_squares, residuals, t, d, bounds=bounds, **options)


def _solve_bounded_root(t, d):
    return _solve_with(
        jopt.root, _evaluate_equations, t, d, bounds=jopt.Bounds(d["lower"] * d["units"])
    )


def _draw_constrained(rng, count, precision):
    """One equality, and inequalities of which up to two are active. A fifth repeat a row."""
    draw = _draw_affine(rng, count, precision)
    rows = rng.normal(size=(count, CONSTRAINT_COUNT, UNKNOWN_COUNT))
    is_active = np.arange(CONSTRAINT_COUNT) <= rng.integers(3, size=(count, 1))
    multipliers, slack = rng.uniform(0.1, 1, (2, count, CONSTRAINT_COUNT)) * [is_active, ~is_active]
    has_repeated_row = rng.random(count) < 0.2
    rows[has_repeated_row, -1], slack[has_repeated_row, -1] = (
        rows[has_repeated_row, 1],
        slack[has_repeated_row, 1],
    )
    order = np.c_[np.zeros(count, int), 1 + rng.random((count, CONSTRAINT_COUNT - 1)).argsort(1)]
    draw.data["linear_term"] = -np.vecmat(multipliers, rows)
    draw.data["rows"] = np.take_along_axis(rows, order[..., None], 1)
    draw.data["slack"] = np.take_along_axis(slack, order, 1)
    draw.data["sizes"] = 10 ** rng.uniform(-3, 3, (count, CONSTRAINT_COUNT))

    def measure_error(data, x):
        excess = np.matvec(data["rows"], x - data["solution"]) - data["slack"]
        excess = np.maximum(excess.max(1), -excess[:, 0])
        return np.maximum(
            draw.measure_error(data, x), excess / (1 + np.abs(data["solution"]).max(1))
        )

    return draw._replace(measure_error=measure_error)


def _solve_nlp(t, d):
    def rows(x, t, d):
        """Each inequality is a curved function of its linear form, with the same sign."""
        forms = d["rows"] @ (x / d["units"] - d["solution"]) - d["slack"]
        curved = forms + jnp.logaddexp(forms, 0) - np.log(2).item()
        return d["sizes"] * curved.at[0].set(forms[0])

    constraints = {"eq": lambda *a: rows(*a)[0], "ineq": lambda *a: rows(*a)[1:]}
    return _solve_with(jopt.minimize, evaluate_with_linear_term, t, d, **constraints)


def _solve_qp(t, d):
    matrix = d["matrix"] / d["units"]
    center = d["matrix"] @ (d["solution"] + t * d["direction"])
    P, q = (
        d["scale"] * matrix.T @ matrix,
        d["scale"] * (d["linear_term"] / d["units"] - center @ matrix),
    )
    J = d["sizes"][:, None] * d["rows"] / d["units"]
    r = d["sizes"] * (d["rows"] @ d["solution"] + d["slack"])
    result = jopt.solve_qp(P + d["nonfinite"], q, A=J[:1], b=r[:1], G=J[1:], h=r[1:])
    return result.x / d["units"], result


def _draw_unique(rng, count, precision, **options):
    """For a family whose solution does not depend on the matrix's rank."""
    data, _, _ = _draw_affine(rng, count, precision, **options)

    def measure_error(data, x):
        return np.abs(x - data["solution"]).max(1) / (1 + np.abs(data["solution"]).max(1))

    return ProblemBatch(data, np.ones(count, bool), measure_error)


def _draw_with_mostly_common_units(draw, rng, count, precision, **options):
    """A fifth have entries in different units. Those need not be solved, but never falsely."""
    data, is_unique, measure_error = draw(rng, count, precision, has_common_unit=True, **options)
    has_mixed_units = rng.random(count) < 0.2
    data["units"][has_mixed_units] *= 10 ** rng.uniform(-3, 3, data["units"][has_mixed_units].shape)
    return ProblemBatch(data, is_unique & ~has_mixed_units, measure_error)


def _evaluate_scaled_convex(x, t, d):
    return d["scale"] * _evaluate_convex(x, t, d)


_DEFAULTS = {
    "minimize": Family(_draw_affine, partial(_solve_with, jopt.minimize, _evaluate_scaled_convex)),
    "root": Family(_draw_affine, partial(_solve_with, jopt.root, _evaluate_equations)),
    "least_squares": Family(
        _draw_affine, partial(_solve_with, jopt.least_squares, _evaluate_residuals)
    ),
    "fixed_point": Family(_draw_unique, partial(_solve_with, jopt.fixed_point, _apply_contraction)),
    "slow fixed_point": Family(
        partial(_draw_affine, has_common_unit=True),
        partial(_solve_with, jopt.fixed_point, _apply_slow_map),
    ),
    "bracketed_root": Family(_draw_unique, _solve_bracketed),
    "curve_fit": Family(_draw_affine, _solve_curve_fit),
    "huber": Family(_draw_affine, partial(_solve_curve_fit, loss="huber")),
    "cauchy": Family(_draw_affine, partial(_solve_curve_fit, loss="cauchy")),
    "bounds": Family(_draw_bounded, partial(_solve_within_bounds, "bounds")),
    "bounded squares": Family(_draw_bounded, _solve_bounded_least_squares),
    "bounded root": Family(_draw_bounded, _solve_bounded_root),
    "projection": Family(
        partial(_draw_bounded, has_common_unit=True), partial(_solve_within_bounds, "projection")
    ),
    "prox": Family(
        partial(_draw_bounded, has_common_unit=True), partial(_solve_within_bounds, "prox")
    ),
    "eq and ineq": Family(_draw_constrained, _solve_nlp),
    "solve_qp": Family(_draw_constrained, _solve_qp),
}
_OTHER_SOLVERS = {
    "minimize": (jopt.Newton, jopt.BFGS, jopt.NewtonKrylov, jopt.GradientDescent),
    "root": (jopt.LevenbergMarquardt, jopt.Broyden, jopt.NewtonKrylov),
    "least_squares": (jopt.NewtonKrylov,),
    "fixed_point": (jopt.SQUAREM, jopt.FixedPointIteration),
    "bounds": (jopt.Newton, jopt.LBFGS),
}
# Beyond 64 unknowns a matrix-free solver is judged without a matrix too.
# Restarted GMRES stagnates on these matrices, whose eigenvalues surround the origin.
_UNRESTARTED_GMRES = jopt.NewtonKrylov(restart=70, inner_steps=70)
_LARGE_PROBLEM_SOLVERS = {
    "minimize": None,
    "bounds": None,
    "root": _UNRESTARTED_GMRES,
    "fixed_point": None,
}


def _create_variant(name, solver, n=UNKNOWN_COUNT):
    draw, solve, *_ = _DEFAULTS[name]
    return Family(
        partial(_draw_with_mostly_common_units, draw, n=n),
        partial(solve, solver=solver, max_steps=3000),
        (UNKNOWN_COUNT / n) ** 0.75,
    )


FAMILIES = (
    _DEFAULTS
    | {
        f"{name} by {solver.__name__}": _create_variant(name, solver())
        for name, solvers in _OTHER_SOLVERS.items()
        for solver in solvers
    }
    | {
        f"large {name}": _create_variant(name, solver, n=70)
        for name, solver in _LARGE_PROBLEM_SOLVERS.items()
    }
)
