"""Arrays that are sharded over several devices."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec


def _get_shardings(tree: Any) -> list[Any]:
    return [jax.typeof(a).sharding for a in jax.tree.leaves(tree) if isinstance(a, Array)]


def get_mesh(tree: Any) -> Any:
    """The mesh of the current context, or else that of the arrays in `tree`. It may be empty."""
    mesh = jax.sharding.get_abstract_mesh()
    return next((s.mesh for s in _get_shardings(tree) if mesh.empty and not s.mesh.empty), mesh)


def get_row_axes(X: Array) -> tuple[Any, tuple[str, ...]]:
    """The mesh, and the automatic axes over which the rows of X can be split evenly.

    A tracer does not show its automatic sharding, but splitting replicated rows needs no
    communication.
    """
    mesh = get_mesh(X)
    names = tuple(name for name in mesh.auto_axes if mesh.shape[name] > 1)
    while len(X) % math.prod(mesh.shape[name] for name in names):
        names = names[:-1]
    return mesh, names


def call_with_auto_sharding(
    function: Callable[..., Any], *args: Any, everywhere: bool = False
) -> Any:
    """Call `function(*args)` with explicit mesh axes made automatic, and replicate the results.

    Only the axes that shard `args` are converted, unless `everywhere` is true.
    """
    mesh = get_mesh(args)
    sharded_axes = jax.tree.leaves([tuple(s.spec) for s in _get_shardings(args)])
    if not mesh.explicit_axes:
        return function(*args)
    if names := tuple(name for name in mesh.explicit_axes if everywhere or name in sharded_axes):
        function = jax.sharding.auto_axes(function, axes=names, out_sharding=PartitionSpec())
    with jax.sharding.use_abstract_mesh(mesh):
        return function(*args)
