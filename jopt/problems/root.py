"""Systems of equations."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jopt.linalg import dense
from jopt.linalg.numerics import max_norm, norm
from jopt.problems.base import Problem, ValueKind
from jopt.problems.status import InvalidInput, Requirement
from jopt.problems.termination import compute_noise_tolerance, measure_backward_error
from jopt.tracing.rounding_error import can_saturate


class Root(Problem):
    name: ClassVar[str] = "root"
    value_kind: ClassVar[ValueKind] = "residual"
    default_tol: ClassVar[dict[int, float]] = {4: 1e-6, 8: 1e-13}

    @property
    def value_shape(self) -> tuple[int, ...]:
        return self.shape[:1]

    def value(self, x: Array) -> Array:
        return self.evaluate_outputs(x)

    def compute_cost(self, value: Array) -> Array:
        return norm(value)

    def compute_term_sizes(self, x: Array, columns: Array) -> Array:
        """Σⱼ|Jᵢⱼxⱼ| for each equation i."""
        return abs(columns * x[:, None]).sum(axis=0)

    def compute_optimality(self, value: Array, term_sizes: Array) -> Array:
        return measure_backward_error(self, value, term_sizes)

    def require_small_step(self, optimality: Array, x: Array, step: Array, is_full: Array) -> Array:
        """Fail a sparse problem's test unless x is the end of a small, undamped Newton step.

        On a fine mesh, every smooth x has a residual that is small compared with its terms.
        """
        if self.sparsity is None:
            return optimality
        is_small = is_full & (max_norm(step) <= compute_noise_tolerance(self.tol) * max_norm(x))
        return jnp.maximum(optimality, jnp.where(is_small | (self.atol > 0), 0, 2 * self.tol))

    def may_have_underflowed(self, columns: Array) -> Array:
        """Whether an equation is constant, so that a residual of zero may be an underflow."""
        if not can_saturate(self.function):
            return jnp.asarray(False)
        return jnp.any(max_norm(columns, axis=0) == 0)

    def bound_residual(self, x: Array, value: Array) -> Array:
        """How large the true residual can be at a point that passed the termination test."""
        return self.compute_cost(value)

    @property
    def has_enough_equations(self) -> bool:
        return self.shape[0] >= self.shape[1]

    @property
    def is_symmetric(self) -> bool:
        """A rectangular system is differentiated through its normal equations."""
        return self.shape[0] != self.shape[1]

    @property
    def has_sparse_optimality_jacobian(self) -> bool:
        return self.sparsity is not None

    def compute_optimality_residual(self, x: Array) -> Array:
        if not self.is_symmetric:
            return self.value(x)
        return self.function.value_and_grad(lambda x: jnp.sum(self.value(x) ** 2) / 2, x)[1]

    def compute_optimality_jacobian(self, x: Array) -> Array:
        columns = self.columns(x)[1]
        return dense.compute_gram(columns) if self.is_symmetric else columns.T


class BracketedRoot(Root):
    """A scalar root between `lower` and `upper`."""

    lower: Array
    upper: Array

    name: ClassVar[str] = "bracketed_root"

    def list_requirements(self) -> list[Requirement]:
        is_valid = (self.lower <= self.upper) & jnp.isfinite(self.lower) & jnp.isfinite(self.upper)
        return [*super().list_requirements(), (is_valid, InvalidInput.BRACKET)]

    def bound_residual(self, x: Array, value: Array) -> Array:
        """Zero, since the bound only detects divergence, and x cannot leave the bracket."""
        return jnp.zeros_like(x[0])
