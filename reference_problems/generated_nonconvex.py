"""Generated problems with plateaus, saddles or no solution, as in `generated`."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jopt
from reference_problems import fit_models
from reference_problems.generated import Family, ProblemBatch

_PAIR_COUNT = 35
_PIXELS = np.mgrid[-4:5, -4:5].reshape(2, -1)


def _draw_fits(model, rng, count, precision):
    """Half have their parameters in arbitrary units."""
    data = fit_models.draw_fits(model, rng, count)
    data["units"] = 10 ** (rng.uniform(-4, 4, data["p0"].shape) * rng.integers(2, size=(count, 1)))
    dtype = [np.float32, np.float64][precision - 1]

    def measure_error(data, x):
        return 1.0 - fit_models.is_local_minimum(model, data, np.nan_to_num(x), dtype)

    return ProblemBatch(data, np.zeros(count, bool), measure_error)


def _fit(model, _, d):
    def predict(t, p):
        return model.evaluate(t, p / d["units"], jnp)

    result = jopt.curve_fit(predict, d["t"], d["y"] + d["nonfinite"], d["p0"] * d["units"])
    return result.x / d["units"], result


def _draw_fits_with_zeros(model, rng, count, precision):
    """A third start at an amplitude of zero or nearly zero, where other unknowns have no effect."""
    batch = _draw_fits(model, rng, count, precision)
    batch.data["p0"][:, 0] *= rng.choice([0, 1e-25, 1], count, p=[0.25, 0.08, 0.67])
    return batch


def _minimize_squares(model, solver, _, d):
    def compute_cost(p):
        return jnp.sum((model.evaluate(d["t"], p / d["units"], jnp) - d["y"] - d["nonfinite"]) ** 2)

    result = jopt.minimize(compute_cost, d["p0"] * d["units"], solver=solver)
    return result.x / d["units"], result


def _draw_symmetric(rng, count, precision):
    """Pairs (u, v) whose minima have u − v = ±gap. x0 has u = v, which gradient steps preserve."""
    shape = count, _PAIR_COUNT
    data = {
        "weights": 10 ** rng.uniform(-1, 0, (2, *shape)).swapaxes(0, 1),
        "sums": rng.normal(size=shape),
        # Between one pair and half of them start at a saddle.
        "gaps": rng.uniform(0.5, 2, shape) * (rng.random(shape) < rng.choice([0, 0.5], (count, 1))),
        "x0": rng.choice([0.0, 1.0], (count, 1)) * np.ones(2 * _PAIR_COUNT),
        "units": 10 ** rng.uniform(-4, 4, count),
        "scale": 10 ** rng.uniform(-6, 6, count),
    }
    data["gaps"][:, 0] = 1

    def measure_error(data, x):
        u, v = np.split(x, 2, axis=1)
        return np.max(np.abs(u + v - data["sums"]) + np.abs(np.abs(u - v) - data["gaps"]), 1) / 10

    return ProblemBatch(data, np.ones(count, bool), measure_error)


def _solve_symmetric(is_least_squares, _, d):
    def compute_residuals(x):
        u, v = jnp.split(x / d["units"], 2)
        gap_errors = jnp.where(d["gaps"] > 0, (u - v) ** 2 - d["gaps"] ** 2, u - v)
        return d["weights"] * jnp.stack([u + v - d["sums"], gap_errors]) + d["nonfinite"]

    x0 = d["x0"] * d["units"]
    if is_least_squares:
        result = jopt.least_squares(lambda x: d["scale"] * compute_residuals(x), x0)
    else:
        result = jopt.minimize(lambda x: d["scale"] * jnp.sum(compute_residuals(x) ** 2), x0)
    return result.x / d["units"], result


def _draw_rootless(rng, count, precision):
    data = {
        "floor": 10 ** rng.uniform(-3, -1, count),
        "power": rng.choice([0.125, 0.5, 1], count),
        "units": 10 ** rng.uniform(-12, 6, (count, 1)) * 10 ** rng.uniform(-1, 1, (count, 2)),
    }
    return ProblemBatch(data, np.zeros(count, bool), lambda data, x: np.ones(len(x)))


def _solve_rootless(solver, _, d):
    """The residual decreases as x diverges, but stays above `floor`."""

    def compute_residuals(x):
        u, v = x / d["units"]
        return jnp.stack([u - v, u - v + d["floor"] + abs(u + v) ** -d["power"]]) + d["nonfinite"]

    result = jopt.root(compute_residuals, d["units"], solver=solver, max_steps=100)
    return result.x / d["units"], result


def _draw_plateau(n, rng, count, precision):
    """At x0, up to three residuals have saturated. Each involves three unknowns."""
    data = {
        "coupling": rng.uniform(-0.45, 0.45, (count, 2, n)),
        "solution": rng.normal(size=(count, n)) + rng.choice([0, 0, 100], (count, 1)),
        "units": 10 ** rng.uniform(-4, 4, count),
    }
    arguments, rows = 0.3 * rng.normal(size=(count, n)), np.arange(count)[:, None]
    sizes = rng.choice([-1, 1], (count, 3)) * rng.uniform(5, 100, (count, 3))
    arguments[rows, rng.integers(n, size=(count, 3))] = sizes
    transposed = _couple(data["coupling"].swapaxes(0, 1)[:, :, None], np.eye(n), np)
    data["x0"] = data["solution"] + np.linalg.solve(transposed.mT, arguments[..., None])[..., 0]

    def measure_error(data, x):
        return np.abs(x - data["solution"]).max(1) / (1 + np.abs(data["solution"]).max(1))

    return ProblemBatch(data, np.zeros(count, bool), measure_error)


def _couple(coupling, y, xp):
    return y + coupling[0] * xp.roll(y, 1, -1) + coupling[1] * xp.roll(y, -1, -1)


def _solve_plateau(kind, _, d):
    def compute_residuals(x):
        y = x / d["units"] - d["solution"]
        return jnp.tanh(_couple(d["coupling"], y, jnp)) + d["nonfinite"]

    x0 = d["x0"] * d["units"]
    if kind == "least_squares":
        result = jopt.least_squares(compute_residuals, x0)
    else:
        ineq = (lambda x: x[0] / d["units"] - 1e4) if kind == "ineq" else None
        result = jopt.minimize(lambda x: jnp.sum(compute_residuals(x) ** 2), x0, ineq=ineq)
    return result.x / d["units"], result


def _draw_ellipses(rng, count, precision):
    """x0 is a circle, or nearly one, so that the angle has almost no effect there."""
    truth = rng.uniform([1, 1.6, 0.8, -1.5], [5, 2.2, 1.3, 1.5], (count, 4))
    p0 = np.array([2, 1.5, 1.5, 0.0]) * np.ones((count, 1))
    p0[:, 2] += rng.choice([0, 0, 1e-9, 1e-5, 1e-3], count)
    p0[:, 3] = rng.choice([0, 0.5], count)
    data = {"y": evaluate_ellipse(_PIXELS, truth.T[..., None], np), "p0": p0}

    def measure_error(data, x):
        return np.abs(evaluate_ellipse(_PIXELS, x.T[..., None], np) - data["y"]).max(1) / 5

    return ProblemBatch(data, np.ones(count, bool), measure_error)


def evaluate_ellipse(t, p, xp=jnp):
    """p is the amplitude, the two widths and the angle."""
    cosine, sine = xp.cos(p[3]), xp.sin(p[3])
    u, v = (cosine * t[0] + sine * t[1]) / p[1], (cosine * t[1] - sine * t[0]) / p[2]
    return p[0] * xp.exp(-(u**2 + v**2) / 2)


def _fit_ellipse(_, d):
    t = _PIXELS.astype(d["y"].dtype)
    result = jopt.curve_fit(evaluate_ellipse, t, d["y"] + d["nonfinite"], d["p0"])
    return result.x, result


FAMILIES = {
    f"{name} fit": Family(partial(_draw_fits_with_zeros, model), partial(_fit, model), 2, False)
    for name, model in fit_models.MODELS.items()
} | {
    "symmetric minimize": Family(_draw_symmetric, partial(_solve_symmetric, False), 0.2, False),
    "symmetric least_squares": Family(
        _draw_symmetric, partial(_solve_symmetric, True), 0.05, False
    ),
    "no root": Family(_draw_rootless, partial(_solve_rootless, None), 1, False),
    "no root by NewtonKrylov": Family(
        _draw_rootless, partial(_solve_rootless, jopt.NewtonKrylov()), 1, False
    ),
    "ellipse fit": Family(_draw_ellipses, _fit_ellipse, 1, False),
}
FAMILIES |= {
    f"{name} squares by {solver.__name__}": Family(
        partial(_draw_fits_with_zeros, fit_models.MODELS[name]),
        partial(_minimize_squares, fit_models.MODELS[name], solver()),
        0.5,
        False,
    )
    for solver, names in [
        (jopt.DampedNewton, ("decay", "logistic", "peak", "oscillation")),
        (jopt.Newton, ("peak",)),
        (jopt.BFGS, ("decay",)),
        (jopt.InteriorPoint, ("decay",)),
    ]
    for name in names
}
# The sizes select dense, matrix-free and sparse solvers.
FAMILIES |= {
    f"plateau {kind} in {n}": Family(
        partial(_draw_plateau, n), partial(_solve_plateau, kind), (4 / n) ** 0.75, False
    )
    for kind, sizes in [("minimize", (4, 70, 120)), ("least_squares", (4, 120)), ("ineq", (4, 120))]
    for n in sizes
}
