"""Ordinary fitting models with an offset, naive initial points, and a NumPy check of a result."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

SAMPLE_COUNT = 40
# The relative error of a parameter that counts as correct.
ACCURACY = {np.float32: 1e-3, np.float64: 1e-6}


class FitModel(NamedTuple):
    evaluate: Callable  # of t, the parameters, and NumPy or jax.numpy
    # The ranges of the parameters for t in (0, 1], and the power of t's unit in the unit of each.
    ranges: list[tuple[float, float]]
    time_powers: list[int]
    rate_index: int  # of the parameter whose sign a user may get wrong


def _decay(t, p, xp):
    return p[0] * xp.exp(-p[1] * t) + p[2]


def _two_decays(t, p, xp):
    return p[0] * xp.exp(-p[1] * t) + p[2] * xp.exp(-p[3] * t) + p[4]


def _power_law(t, p, xp):
    return p[0] * t ** p[1] + p[2]


def _logistic(t, p, xp):
    return p[0] / (1 + xp.exp(-p[1] * (t - p[2]))) + p[3]


def _saturation(t, p, xp):
    return p[0] * t / (p[1] + t) + p[2]


def _peak(t, p, xp):
    return p[0] * xp.exp(-0.5 * ((t - p[1]) / p[2]) ** 2) + p[3]


def _oscillation(t, p, xp):
    return p[0] * xp.exp(-p[1] * t) * xp.cos(p[2] * t + p[3]) + p[4]


# The first parameter is an amplitude, and the last is the offset.
MODELS = {
    "decay": FitModel(_decay, [(1, 10), (1, 8), (-100, 100)], [0, -1, 0], 1),
    "two decays": FitModel(
        _two_decays, [(1, 10), (10, 25), (1, 10), (1, 4), (-10, 10)], [0, -1, 0, -1, 0], 1
    ),
    "power law": FitModel(_power_law, [(1, 10), (-1.5, 2.5), (-10, 10)], [0, 0, 0], 1),
    "logistic": FitModel(_logistic, [(1, 10), (8, 40), (0.3, 0.7), (-10, 10)], [0, -1, 1, 0], 1),
    "saturation": FitModel(_saturation, [(1, 10), (0.05, 0.5), (-10, 10)], [0, 1, 0], 0),
    "peak": FitModel(_peak, [(1, 10), (0.3, 0.7), (0.05, 0.2), (-10, 10)], [0, 1, 1, 0], 0),
    "oscillation": FitModel(
        _oscillation, [(1, 10), (1, 4), (8, 25), (-1, 1), (-10, 10)], [0, -1, -1, 0, 0], 1
    ),
}


def predict(model, t, parameters):
    """The model for a batch, with a row of `t` and of `parameters` for each problem."""
    return model.evaluate(t, parameters.T[..., None], np)


def draw_fits(model, rng, count, is_naive=True):
    """t, y, the true parameters and the initial point of `count` fits, with 0 to 10% noise.

    A naive initial point is all ones; or it has the wrong sign of a rate, or an offset of zero, or
    each entry off by up to a factor of 3. Any other is within 20% of the true parameters.
    """
    duration = rng.choice([1.0, 5.0, 20.0, 100.0], (count, 1))
    t = duration * np.linspace(1 / SAMPLE_COUNT, 1, SAMPLE_COUNT)
    truth = rng.uniform(*np.transpose(model.ranges), (count, len(model.ranges)))
    truth *= duration ** np.array(model.time_powers, float)
    y = predict(model, t, truth)
    noise = rng.choice([0, 0.001, 0.01, 0.1], (count, 1)) * y.std(1, keepdims=True)
    y += noise * rng.normal(size=y.shape)
    p0 = truth * rng.uniform(0.8, 1.2, truth.shape)
    if is_naive:
        kind = rng.integers(4, size=count)
        p0[kind == 0] = 1
        p0[kind == 1, model.rate_index] *= -1
        p0[kind == 2, -1] = 0
        p0[kind == 3] *= 3 ** rng.uniform(-1, 1, p0[kind == 3].shape)
    return {"t": t, "y": y, "truth": truth, "p0": p0}


def compute_cost(model, data, parameters):
    return np.sum((predict(model, data["t"], parameters) - data["y"]) ** 2, axis=1) / 2


def _compute_jacobian(model, t, parameters):
    """By the complex step."""
    steps = 1e-30j * np.eye(parameters.shape[1])
    return np.stack([predict(model, t, parameters + step).imag * 1e30 for step in steps], axis=2)


@np.errstate(all="ignore")
def refine(model, data, parameters, step_count=40):
    """The parameters and the cost after Levenberg-Marquardt steps in float64, each from an SVD."""
    cost, damping = compute_cost(model, data, parameters), np.full((len(parameters), 1), 1e-8)
    for _ in range(step_count):
        jacobian = np.nan_to_num(
            _compute_jacobian(model, data["t"], parameters), posinf=0, neginf=0
        )
        scale = np.abs(jacobian).max(1) + 1e-300
        left, singular, right = np.linalg.svd(jacobian / scale[:, None], full_matrices=False)
        residuals = predict(model, data["t"], parameters) - data["y"]
        step = np.vecmat(np.vecmat(residuals, left) * singular / (singular**2 + damping), right)
        trial = parameters - step / scale
        trial_cost = compute_cost(model, data, trial)
        is_lower = (trial_cost < cost)[:, None]
        parameters, cost = np.where(is_lower, trial, parameters), np.fmin(cost, trial_cost)
        damping = damping * np.where(is_lower, 0.1, 30)
    return parameters, cost


def compute_cost_tolerance(data, cost, dtype):
    """A thousandth of the cost, plus the effect of 30 rounding errors in each sample."""
    return 1e-3 * cost + np.sum((30 * np.finfo(dtype).eps * data["y"]) ** 2, axis=1)


@np.errstate(all="ignore")
def is_local_minimum(model, data, parameters, dtype):
    """False if steps from beside the point reach a lower cost elsewhere, or it is on a plateau."""
    cost = compute_cost(model, data, parameters)
    # No solver in this dtype can resolve the rounding error of the model itself.
    rounded = predict(model, data["t"].astype(dtype), parameters.astype(dtype))
    model_error = np.nan_to_num(rounded - predict(model, data["t"], parameters))
    tolerance = compute_cost_tolerance(data, cost, dtype) + np.sum((3 * model_error) ** 2, axis=1)
    effect = np.fmax.reduce(np.abs(_compute_jacobian(model, data["t"], parameters)), axis=1)
    is_plateau = np.any(effect < np.finfo(dtype).tiny, axis=1) & (cost > tolerance)
    shifted = parameters * (1 + 1e-5 * np.random.default_rng(0).normal(size=parameters.shape))
    refined, refined_cost = refine(model, data, shifted)
    # The change of each parameter that offsets four rounding errors of another.
    resolution = (
        4 * np.finfo(dtype).eps * np.abs(parameters * effect).max(1, keepdims=True) / effect
    )
    is_accurate = np.abs(refined - parameters) <= ACCURACY[dtype] * np.abs(parameters) + resolution
    return (is_accurate.all(1) | (refined_cost >= cost - tolerance)) & ~is_plateau


@np.errstate(all="ignore")
def is_global_minimum(model, data, parameters, dtype):
    """Whether the cost is as low as that of the minimum beside the true parameters."""
    best = refine(model, data, data["truth"])[1]
    tolerance = compute_cost_tolerance(data, best, dtype) + 1e-12 * np.var(data["y"], axis=1)
    return compute_cost(model, data, parameters) <= best + tolerance
