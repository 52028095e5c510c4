"""Minimization of ½xᵀPx + qᵀx subject to rows of Jx − r that are zero or nonpositive."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jopt.linalg import dense
from jopt.linalg.numerics import (
    all_finite,
    diagonal,
    dot,
    get_epsilon,
    max_norm,
    replace_nonpositive,
)
from jopt.problems.base import ConstraintGeometry, Problem
from jopt.problems.constrained import Constrained, LocalModel
from jopt.problems.status import InvalidInput, Requirement


class QuadraticData(NamedTuple):
    P: Any  # symmetric
    q: Array
    J: Any  # the equalities, then the inequalities
    r: Array

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        """The objective and the constraints."""
        return dot(self.P @ x / 2 + self.q, x), self.J @ x - self.r


class QuadraticProgram(Constrained):
    """Its function is `QuadraticData.evaluate`, traced with the data as its arguments."""

    data_structure: Any = eqx.field(static=True)  # of a `QuadraticData`

    name: ClassVar[str] = "solve_qp"

    @property
    def data(self) -> QuadraticData:
        """The function's own operands, so that batching and derivatives see one copy of them."""
        start, structure = len(self.function.program.jaxpr.constvars), self.data_structure
        return structure.unflatten(self.function.operands[start : start + structure.num_leaves])

    def list_requirements(self) -> list[Requirement]:
        data, eps = self.data, get_epsilon(self.data.P)
        min_curvature = eps * replace_nonpositive(max_norm(data.P), 1)
        margin = eps**0.5 * replace_nonpositive(diagonal(data.P), min_curvature)
        is_convex = (
            dense.solve_positive_definite(dense.add_to_diagonal(data.P, margin), data.q)[1] > 0
        )
        is_finite = all_finite(data.q, diagonal(data.P), data.J @ jnp.ones_like(data.q), data.r)
        return [
            *super().list_requirements(),
            (is_finite, InvalidInput.NONFINITE_QP),
            (is_convex, InvalidInput.INDEFINITE_P),
        ]

    def describe_constraints(self, z: Array) -> ConstraintGeometry | None:
        """Without the Jacobian, which would be a copy of the data for each batch element."""
        return Problem.describe_constraints(self, z)

    def evaluate_model(self, x: Array, y: Array) -> LocalModel:
        data = self.data
        gradient = data.P @ x + data.q
        value = dot(gradient + data.q, x) / 2
        return LocalModel(value, gradient, data.P, data.J @ x - data.r, data.J)

    def linearize_constraints(self, x: Array) -> tuple[Array, Array]:
        return self.data.J @ x - self.data.r, self.data.J

    def compute_constraint_curvature(self, x: Array, y: Array) -> Array:
        return self.data.P * 0

    def sample_gradient_errors(self, x: Array, y: Array) -> Array:
        """Zero: the termination test includes the rounding errors of matrix products."""
        return jnp.zeros_like(x)[None]

    def measure_constraint_errors(self, x: Array) -> Array:
        return jnp.zeros_like(self.data.r)
