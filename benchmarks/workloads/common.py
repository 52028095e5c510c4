"""Helpers that several workloads use."""

from functools import partial

import jax
import numpy as np

# A result is correct if it is this close to the solution, relative to 1 + |x|.
ACCURACY = {"float64": 1e-6, "float32": 1e-3}
TOLERANCES = (1e-4, 1e-6, 1e-8, 1e-10)


def get_tolerances():
    return TOLERANCES if jax.config.jax_enable_x64 else (1e-2, 1e-3, 1e-4, 1e-5)


def jit_batch(solve, batch_size):
    """`solve` under `jit`, and under `vmap` unless `batch_size` is None."""
    return jax.jit(solve if batch_size is None else jax.vmap(solve))


def create_variants(solve, batch_size):
    """`solve(tol, *inputs)` at each tolerance, from loose to tight."""
    return [jit_batch(partial(solve, tol), batch_size) for tol in get_tolerances()]


def create_jopt_variants(solve_one, batch_size):
    """`solve_one(*inputs, tol=tol)` with the default tolerance, and then from loose to tight."""
    tolerances = None, *get_tolerances()
    return [jit_batch(partial(solve_one, tol=tol), batch_size) for tol in tolerances]


def is_close(x, solution):
    return np.all(np.abs(x - solution) <= ACCURACY[x.dtype.name] * (1 + np.abs(solution)), axis=-1)


def get_batch_shape(batch_size):
    return () if batch_size is None else (batch_size,)


def limit_batch_size(batch_size, quick):
    return batch_size and (min(batch_size, 256) if quick else batch_size)
