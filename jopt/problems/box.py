"""Bounds on a flat vector."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Box(NamedTuple):
    lower: Array
    upper: Array

    @property
    def is_fixed(self) -> Array:
        return self.lower == self.upper

    def is_valid(self) -> Array:
        return jnp.all(self.lower <= self.upper)

    def clip(self, x: Array) -> Array:
        return jnp.clip(x, self.lower, self.upper)

    def find_active_bounds(self, x: Array, gradient: Array) -> Array:
        """The entries that are at a bound, and whose descent direction crosses it."""
        at_lower, at_upper = (x <= self.lower) & (gradient > 0), (x >= self.upper) & (gradient < 0)
        return at_lower | at_upper | self.is_fixed

    def restrict_to_face(self, x: Array, gradient: Array) -> tuple[Array, Array]:
        """The active entries, and x with their bounds substituted, so that derivatives follow."""
        is_active = self.find_active_bounds(x, gradient)
        return is_active, jnp.where(is_active, jnp.where(gradient < 0, self.upper, self.lower), x)

    def compute_multipliers(self, x: Array, gradient: Array) -> tuple[Array, Array]:
        """The multipliers of the lower and of the upper bounds, which cancel the gradient."""
        is_active = self.find_active_bounds(x, gradient)
        lower = jnp.where(is_active & (gradient > 0), gradient, 0)
        return lower, jnp.where(is_active & (gradient < 0), -gradient, 0)
