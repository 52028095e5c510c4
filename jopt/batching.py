"""Batches that are larger than memory, or are sharded over devices."""

import mmap
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache, partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from tqdm.auto import tqdm

from jopt.api.input_conversion import as_data
from jopt.api.input_validation import check_resolution
from jopt.backends.config import get_config
from jopt.backends.progress_bar import update_progress_bar
from jopt.tracing.cache_key import JaxprCacheKey
from jopt.tracing.flatten import PytreeSpec
from jopt.tracing.mesh import call_with_auto_sharding
from jopt.tracing.traced_jaxpr import is_operand, is_output, remove_constants

# The first batch fixes the chunk size. This floor, a fraction of the largest size, bounds both the
# padding of a small first batch and the chunk count of a later large one.
_MIN_CHUNK_FRACTION = 1 / 64


@dataclass(frozen=True)
class _ElementFunction:
    """`fn`, traced for one batch element. It takes the shared arrays, then the mapped arrays."""

    cache_key: JaxprCacheKey  # a cached function is never differentiated, so its rules need no key
    mapped_count: int  # part of the key
    jaxpr: Any = field(compare=False)

    def __call__(self, shared: list[Any], mapped: list[Any]) -> list[Any]:
        count = len(self.jaxpr.constvars)
        return jax.core.eval_jaxpr(self.jaxpr, shared[:count], *shared[count:], *mapped)

    def allocate_outputs(self, size: int) -> list[Any]:
        return [np.empty((size, *v.aval.shape), v.aval.dtype) for v in self.jaxpr.outvars]

    def vectorize(self, mesh: Mesh | None) -> Callable[..., list[Any]]:
        """The function of a chunk. Each device runs independent loops on its shard."""
        fn = jax.vmap(self, (None, 0))
        if mesh is None:
            return fn
        spec = jax.P(mesh.axis_names)
        specs = jax.P(), spec
        return jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=spec, check_vma=False)


def _compute_padded_indices(start: int, count: int, batch_size: int) -> np.ndarray:
    """`count` indices from `start`. Those past the end repeat the last element."""
    return np.minimum(np.arange(start, start + count), batch_size - 1)


def _flatten_axes(in_axes: Any, args: tuple[Any, ...]) -> tuple[list[Any], list[int | None], Any]:
    """The leaves of `args`, the mapped axis of each, and their pytree structure."""
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    leaves, structure = jax.tree.flatten(args)
    try:
        axes = structure.flatten_up_to(jax.tree.broadcast(in_axes, args, lambda a: a is None))  # type: ignore[attr-defined]
    except ValueError as error:
        raise ValueError(f"in_axes must be a prefix of {structure}, got {in_axes!r}") from error
    sizes = set()
    for leaf, axis in zip(leaves, axes, strict=True):
        if axis is not None:
            if not isinstance(axis, int) or not -np.ndim(leaf) <= axis < np.ndim(leaf):
                raise ValueError(f"in_axes has {axis!r} for an argument of shape {np.shape(leaf)}")
            sizes.add(leaf.shape[axis])
    if len(sizes) != 1:
        raise ValueError(f"in_axes must map axes of one size, got sizes {sorted(sizes)}")
    return leaves, axes, structure


def _get_type(array: Any, first_axis: int = 0) -> jax.ShapeDtypeStruct:
    is_weak = isinstance(array, float | complex) or getattr(array, "weak_type", False)
    dtype = array.dtype if isinstance(array, jax.Array) else jnp.result_type(array)
    return jax.ShapeDtypeStruct(np.shape(array)[first_axis:], dtype, weak_type=is_weak)


def _trace_element(
    fn: Callable[..., Any], in_axes: Any, args: tuple[Any, ...]
) -> tuple[_ElementFunction, list[Any], list[Any], PytreeSpec]:
    """The function, the shared arrays, the mapped arrays (batch axis first), and the output spec.

    Each call traces again, so that `fn` sees the current values of its closure.
    """
    leaves, axes, structure = _flatten_axes(in_axes, as_data("an argument", args, False))
    pairs = list(zip(leaves, axes, strict=True))
    mapped = [np.moveaxis(a, axis, 0) if axis else a for a, axis in pairs if axis is not None]
    shared_spec, shared = PytreeSpec.from_tree([a for a, axis in pairs if axis is None], is_operand)
    for array in shared:
        if getattr(array, "dtype", None) == np.float64:
            check_resolution("an unmapped argument", array)
    out_specs = []

    def call_flat(shared: list[Any], mapped: list[Any]) -> list[Any]:
        shared_leaves, mapped_leaves = iter(shared_spec.unflatten(shared)), iter(mapped)
        leaves = [next(shared_leaves if axis is None else mapped_leaves) for axis in axes]
        out_spec, arrays = PytreeSpec.from_tree(fn(*structure.unflatten(leaves)), is_output)
        out_specs.append(out_spec)
        return arrays

    types = [_get_type(a) for a in shared], [_get_type(a, 1) for a in mapped]
    # A jaxpr traced without a mesh can run under any mesh.
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        closed = jax.make_jaxpr(call_flat)(*types)
    jaxpr = remove_constants(closed)
    function = _ElementFunction(JaxprCacheKey(jaxpr), len(mapped), jaxpr)
    return function, [*closed.consts, *shared], mapped, out_specs[0]


def _select_chunk_size(function: _ElementFunction, mapped: list[Any], mesh: Mesh | None) -> int:
    """Divide the batch into equal chunks within the platform's limits."""
    config = get_config(jax.default_backend() if mesh is None else mesh.devices.flat[0].platform)
    entry_count = sum(v.aval.size for v in function.jaxpr.outvars)
    entry_count += sum(int(np.prod(a.shape[1:])) for a in mapped)
    limit = max(min(config.max_chunk_size, config.max_chunk_bytes // max(8 * entry_count, 1)), 1)
    limit *= 1 if mesh is None else mesh.size
    chunk_count = max(-(-len(mapped[0]) // limit), 1)
    return max(-(-len(mapped[0]) // chunk_count), int(limit * _MIN_CHUNK_FRACTION), 1)


@lru_cache(maxsize=32)
def _jit_chunk_function(function: _ElementFunction, mesh: Mesh | None) -> Callable[..., list[Any]]:
    # Every host needs all of a chunk's results.
    replicated = NamedSharding(mesh, jax.P()) if mesh and mesh.is_multi_process else None
    return jax.jit(function.vectorize(mesh), out_shardings=replicated)


def _release_pages(array: Any) -> None:
    """Evict a memory map's pages, unless it is copy-on-write and they could hold the only copy."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if isinstance(array, np.memmap) and array.mode != "c" and hasattr(array.base, "madvise"):
        array.base.madvise(mmap.MADV_DONTNEED)


def _stream_chunks(
    function: _ElementFunction,
    chunk_size: int,
    mesh: Mesh | None,
    progress: bool,
    shared: list[Any],
    mapped: list[Any],
) -> list[Any]:
    """Loop on the host, reading each chunk while the previous one is solved."""
    size, solve = len(mapped[0]), _jit_chunk_function(function, mesh)
    mapped, outputs = [np.asarray(a) for a in mapped], function.allocate_outputs(size)
    shared = jax.device_put(shared, None if mesh is None else NamedSharding(mesh, jax.P()))

    def load_chunk(array: np.ndarray, start: int) -> Any:
        indices = _compute_padded_indices(start, chunk_size, size)
        chunk: Any
        if mesh is None:
            chunk = array[indices]
        else:
            shape = chunk_size, *array.shape[1:]
            sharding = NamedSharding(mesh, jax.P(mesh.axis_names))
            chunk = jax.make_array_from_callback(shape, sharding, lambda s: array[indices[s[0]]])  # type: ignore[index]
        element_axes = array.shape[1:]
        axis = 1 + int(np.argmax(element_axes)) if element_axes else 0
        if array.dtype == np.float64 and (mesh is None or not mesh.is_multi_process):
            check_resolution("a mapped argument", array[start : start + chunk_size], axis=axis)
        _release_pages(array)
        return chunk

    with tqdm(total=size, desc="jopt", unit="solve", disable=not progress) as bar:
        pending = None
        for start in range(0, size + chunk_size, chunk_size):
            latest = solve(shared, [load_chunk(a, start) for a in mapped]) if start < size else None
            if pending is not None:
                count = min(start, size) - (start - chunk_size)
                for output, chunk in zip(outputs, pending, strict=True):
                    output[start - chunk_size : start] = np.asarray(chunk)[:count]
                bar.update(count)
            pending = latest
    return outputs


def _scan_chunks(
    function: _ElementFunction,
    chunk_size: int,
    mesh: Mesh | None,
    progress: bool,
    shared: list[Any],
    mapped: list[Any],
) -> list[Any]:
    """Loop on the devices, for arrays that are traced or have shards on other hosts."""
    size, solve = len(mapped[0]), function.vectorize(mesh)
    count = -(-size // chunk_size)

    def solve_chunk(item: tuple[Any, list[Any]]) -> list[Any]:
        outputs = solve(shared, item[1])
        if progress:
            update_progress_bar(jnp.minimum((item[0] + 1) * chunk_size, size), size, "solve")
        return outputs

    # Chunk i is the slice [i::count], so that a sharded batch stays on its devices.
    indices = _compute_padded_indices(0, count * chunk_size, size)
    mapped = [jnp.asarray(a) if indices.size == size else jnp.asarray(a)[indices] for a in mapped]
    chunks = [a.reshape(chunk_size, count, *a.shape[1:]).swapaxes(0, 1) for a in mapped]
    outputs = lax.map(solve_chunk, (jnp.arange(count), chunks))
    return [a.swapaxes(0, 1).reshape(indices.size, *a.shape[2:])[:size] for a in outputs]


def batched(
    fn: Callable[..., Any],
    in_axes: Any = 0,
    *,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Callable[..., Any]:
    """Map `fn` like `jax.vmap`, one chunk at a time, with one compilation for all batch sizes.

    Args:
        fn: The function of one batch element.
        in_axes: The mapped axes, as in `jax.vmap`.
        chunk_size: The number of elements in a chunk, over all devices. `None` selects it from the
            first batch.
        mesh: Shard each chunk over all devices of this mesh.
        progress: Show a progress bar of finished elements.

    Returns:
        The batched function. It streams NumPy arrays and memory maps from the host, and returns
        NumPy arrays for them. For JAX arrays it returns JAX arrays, and is differentiable.
    """
    if chunk_size is not None and not (isinstance(chunk_size, int | np.integer) and chunk_size > 0):
        raise ValueError(f"chunk_size must be a positive integer or None, got {chunk_size!r}")
    if mesh is not None:
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a Mesh from jax.make_mesh, got {type(mesh).__name__}")
        mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    chunk_sizes: dict[Hashable, int] = {}

    @wraps(fn)
    def call(*args: Any) -> Any:
        function, shared, mapped, out_spec = _trace_element(fn, in_axes, args)
        batch_size, shapes = len(mapped[0]), tuple(a.shape[1:] for a in mapped)
        arrays = [a for a in (*shared, *mapped) if isinstance(a, jax.Array)]
        needs_scan = function.cache_key.captures_tracer or any(
            isinstance(a, jax.core.Tracer) or not a.is_fully_addressable for a in arrays
        )
        size = chunk_size or _select_chunk_size(function, mapped, mesh)
        size = min(size, batch_size) if needs_scan else chunk_sizes.setdefault(shapes, size)
        size += -size % (1 if mesh is None else mesh.size)
        if not batch_size:
            return out_spec.unflatten(function.allocate_outputs(0))
        if needs_scan:
            scan = partial(_scan_chunks, function, size, mesh, progress)
            outputs = call_with_auto_sharding(scan, shared, mapped, everywhere=True)
            return out_spec.unflatten(outputs)
        # No input is traced, so this runs eagerly even inside a transformation.
        with jax.core.eval_context(), jax.set_mesh(mesh):
            outputs = _stream_chunks(function, size, mesh, progress, shared, mapped)
        is_on_device = any(isinstance(a, jax.Array) for a in mapped)
        return out_spec.unflatten(jax.device_put(outputs) if is_on_device else outputs)

    return call
