"""Runs a computation on a small data set as one kernel.

XLA compiles each of its operations separately, and under `vmap` stores every intermediate array for
the whole batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jopt.backends.dispatch import map_function
from jopt.backends.program import Settings
from jopt.driver.loop import BackendName
from jopt.models.regression.compressed_columns import CompressedColumns
from jopt.tracing import context
from jopt.tracing.mesh import get_row_axes

# Up to this many entries, X stays in the L2 cache for four SIMD lanes.
MAX_SMALL_ENTRIES = 2**14


def is_small_data(X: Array | CompressedColumns) -> bool:
    """False also if the rows may be sharded, because a kernel would gather them."""
    return (
        not isinstance(X, CompressedColumns)
        and X.size <= MAX_SMALL_ENTRIES
        and not get_row_axes(X)[1]
    )


def substitute_primal[T](primal: Callable[..., T], function: Callable[..., T], *args: Any) -> T:
    """`primal(*args)`, which must equal `function(*args)`. Differentiation uses the latter."""
    call = jax.custom_jvp(lambda *args: _call_fully_batched(primal, *args))
    rule = partial(_differentiate, partial(_call_fully_batched, function))
    call.defjvp(context.apply_internal_settings(rule), symbolic_zeros=True)
    # Without the checkpoint, JAX drops the rule when it differentiates `scan` twice.
    policy = jax.checkpoint_policies.everything_saveable
    return jax.checkpoint(call, prevent_cse=False, policy=policy)(*args)


def _call_fully_batched(function: Callable[..., Any], *args: Any) -> Any:
    """Make each output depend on all `args`. `vmap` must batch a function and its rule alike."""
    flag = jnp.stack([a[(0,) * a.ndim] == 0 for a in jax.tree.leaves(args) if a.size]).any()
    return jax.tree.map(lambda a: jnp.where(flag, a, a), function(*args))


def _differentiate(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """`jax.jvp` in the arguments whose tangents are not symbolic zeros."""
    leaves, structure = jax.tree.flatten(primals)
    nonzero_tangents = {
        index: tangent
        for index, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    }

    def evaluate(varied: dict[int, Array]) -> Any:
        updated = [varied.get(index, leaf) for index, leaf in enumerate(leaves)]
        return function(*jax.tree.unflatten(structure, updated))

    return jax.jvp(evaluate, ({i: leaves[i] for i in nonzero_tangents},), (nonzero_tangents,))


def run_on_data[T](
    task: str, backend: BackendName, function: Callable[..., T], X: Array, *args: Any
) -> T:
    """`function(X, *args)`, as a program of `backend` if X is small."""
    if not is_small_data(X):
        return function(X, *args)
    settings = Settings(task, backend, element_size=X.size, unknown_count=0, is_dense=False)

    def run_program(*args: Any) -> T:
        return map_function(lambda args: function(*args), args, settings)

    return substitute_primal(run_program, function, X, *args)
