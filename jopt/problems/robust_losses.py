"""Robust losses ρ(z) of a squared residual z, as in SciPy.

Each is given as the factor sqrt(ρ(z)/z). The square of a residual times its factor is the loss,
so solvers treat a robust problem as ordinary least squares.
"""

import jax.numpy as jnp
from jax import Array

from jopt.linalg.numerics import VectorFunction, get_epsilon


def _compute_huber_factor(z: Array) -> Array:
    clamped_z = jnp.where(z > 1, z, 1)
    return jnp.sqrt((2 * jnp.sqrt(clamped_z) - 1) / clamped_z)


def _create_factor(rho: VectorFunction, series: VectorFunction) -> VectorFunction:
    """Near z = 0, where `rho(z) / z` is 0/0, the factor uses its Taylor `series`."""

    def compute_factor(z: Array) -> Array:
        is_small = z < get_epsilon(z) ** 0.5
        safe_z = jnp.where(is_small, 1, z)
        approximation = series(jnp.where(is_small, z, 0))
        return jnp.sqrt(jnp.where(is_small, approximation, rho(safe_z) / safe_z))

    return compute_factor


LOSS_FACTORS: dict[str, VectorFunction] = {
    "linear": jnp.ones_like,
    "soft_l1": lambda z: jnp.sqrt(2 / (1 + jnp.sqrt(1 + z))),
    "huber": _compute_huber_factor,
    "cauchy": _create_factor(jnp.log1p, lambda z: 1 - z / 2),
    "arctan": _create_factor(jnp.arctan, lambda z: 1 - z * z / 3),
}
