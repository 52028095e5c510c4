"""NIST's Statistical Reference Datasets for nonlinear regression."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.numpy import cos, exp, pi, sin

DATA = Path(os.environ.get("JOPT_DATA", Path(__file__).parents[2] / "shared" / "data"))


def _rational(x, b):
    k = (len(b) + 1) // 2
    return jnp.polyval(b[:k][::-1], x) / (1 + x * jnp.polyval(b[k:][::-1], x))


def _peaks(x, b):
    peaks = sum(b[i] * exp(-((x - b[i + 1]) ** 2) / b[i + 2] ** 2) for i in (2, 5))
    return b[0] * exp(-b[1] * x) + peaks


def _decays(x, b):
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


def _cycles(x, b):
    harmonics = (12, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8])
    return b[0] + sum(c * cos(2 * pi * x / p) + s * sin(2 * pi * x / p) for p, c, s in harmonics)


def _saturation(x, b):
    return b[0] * (1 - exp(-b[1] * x))


def _chwirut(x, b):
    return exp(-b[0] * x) / (b[1] + b[2] * x)


MODELS = {
    "Bennett5": lambda x, b: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _saturation,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "DanWood": lambda x, b: b[0] * x ** b[1],
    "ENSO": _cycles,
    "Eckerle4": lambda x, b: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    **dict.fromkeys(["Gauss1", "Gauss2", "Gauss3"], _peaks),
    **dict.fromkeys(["Hahn1", "Kirby2", "Thurber"], _rational),
    **dict.fromkeys(["Lanczos1", "Lanczos2", "Lanczos3"], _decays),
    "MGH09": lambda x, b: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda x, b: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda x, b: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": _saturation,
    "Misra1b": lambda x, b: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda x, b: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda x, b: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda x, b: b[0] - b[1] * x[:, 0] * exp(-b[2] * x[:, 1]),
    "Rat42": lambda x, b: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda x, b: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda x, b: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / pi,
}


class Regression(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    initial_points: np.ndarray
    certified: np.ndarray
    stderr: np.ndarray
    sum_of_squares: float


def load(name):
    lines = (DATA / "nist" / f"{name}.dat").read_text().splitlines()
    header, table = "\n".join(lines[:60]), np.loadtxt(lines[60:])
    rows = np.loadtxt(re.findall(r"^\s*b\d+ =(.*)$", header, re.MULTILINE))
    sum_of_squares = float(re.search(r"Residual Sum of Squares:(.*)", header)[1])
    y = np.log(table[:, 0]) if name == "Nelson" else table[:, 0]
    return Regression(
        table[:, 1:].squeeze(), y, rows[:, :2].T, rows[:, 2], rows[:, 3], sum_of_squares
    )


def digits(estimate, certified):
    """The correct digits of the worst entry, up to the 11 that NIST certifies."""
    error = np.max(np.abs(np.asarray(estimate) / certified - 1))
    return float(np.clip(-np.log10(error + 1e-300), 0, 11)) if np.isfinite(error) else 0.0
