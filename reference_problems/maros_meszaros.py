"""The small convex quadratic programs of Maros and Mészáros (1999)."""

from typing import NamedTuple

import numpy as np

import jopt
from reference_problems.nist import DATA

FOLDER = DATA / "maros_meszaros"


class Program(NamedTuple):
    """Minimize ½xᵀPx + qᵀx + r with lower ≤ Ax ≤ upper. The last rows of A are the identity."""

    P: np.ndarray
    q: np.ndarray
    r: float
    A: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    objective: float

    @property
    def arguments(self):
        """The keyword arguments of `solve_qp`."""
        n = self.q.size
        rows, lower, upper = self.A[:-n], self.lower[:-n], self.upper[:-n]
        equal = lower == upper
        G, h = np.vstack([rows[~equal], -rows[~equal]]), np.append(upper[~equal], -lower[~equal])
        constraints = {"A": rows[equal], "b": upper[equal], "G": G[h < np.inf], "h": h[h < np.inf]}
        bounds = jopt.Bounds(self.lower[-n:], self.upper[-n:])
        return {"P": self.P, "q": self.q, "bounds": bounds} | constraints

    def error(self, x):
        """The larger of the objective's relative error and the constraints' violation."""
        excess = abs(x @ self.P @ x / 2 + self.q @ x + self.r - self.objective)
        violation = np.maximum(self.lower - self.A @ x, self.A @ x - self.upper).max()
        return np.maximum(excess / max(1, abs(self.objective)), violation)


def names():
    return sorted(path.stem for path in FOLDER.glob("*.npz"))


def load(name):
    data = np.load(FOLDER / f"{name}.npz")
    return Program(*(data[key] for key in ("P", "q", "r", "A", "l", "u", "objective")))
