"""How each primitive in a derivative's jaxpr propagates dependencies.

A rule returns a superset of the true dependencies, or None if it does not apply.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jopt.sparse.dependencies import Dependencies, TooDenseError, share_sets, unite
from jopt.sparse.pattern import decode_positions
from jopt.tracing.equations import bind_equation


class Call(NamedTuple):
    """An equation in which some input has dependencies."""

    equation: Any
    inputs: list[Dependencies | None]
    # For a constant input: its value if it is an index, or its nonzero mask. Otherwise None.
    read_constant: Callable[[int], np.ndarray | None]
    max_size: int

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def shape(self) -> tuple[int, ...]:
        return self.equation.outvars[0].aval.shape

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        return [variable.aval.shape for variable in self.equation.invars]

    @property
    def active_inputs(self) -> list[Dependencies]:
        return [part for part in self.inputs if part is not None]


type Rule = Callable[[Call], Dependencies | list[Dependencies] | None]


def is_inexact(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, np.inexact)


def _number_elements(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)


def _broadcast_in_dim(ids: Any, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    lengths = dict(zip(broadcast_dimensions, ids.shape, strict=True))
    return np.broadcast_to(ids.reshape([lengths.get(a, 1) for a in range(len(shape))]), shape)


def _pad(ids: Any, _: Any, padding_config: Any) -> Any:
    if min(map(min, padding_config), default=0) < 0 or not ids.size:
        return lax.pad(ids, np.int32(0), padding_config)
    sizes = [
        (n - 1) * (gap + 1) + 1 for n, (*_, gap) in zip(ids.shape, padding_config, strict=True)
    ]
    spread = np.zeros(sizes, np.int32)
    spread[tuple(slice(None, None, gap + 1) for *_, gap in padding_config)] = ids
    return np.pad(spread, [(low, high) for low, high, _ in padding_config]) if sizes else spread


# NumPy's equivalents of the commonest primitives, each of which JAX would compile for each shape.
NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "reshape": lambda a, new_sizes, dimensions, **_: a.transpose(
        dimensions or range(a.ndim)
    ).reshape(new_sizes),
    "rev": lambda a, dimensions: np.flip(a, dimensions),
    "slice": lambda a, start_indices, limit_indices, strides: a[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * a.ndim))
    ],
    "split": lambda a, sizes, axis: np.split(a, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda a, dimensions: np.squeeze(a, dimensions),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "transpose": lambda a, permutation: a.transpose(permutation),
    "unstack": lambda a, axis: list(np.moveaxis(a, axis, 0)),
}


def evaluate_equation(equation: Any, inputs: list[Any]) -> list[np.ndarray]:
    if (function := NUMPY_FUNCTIONS.get(equation.primitive.name)) is None:
        return [*map(np.asarray, bind_equation(equation, inputs))]
    outputs = function(*inputs, **equation.params)
    return outputs if equation.primitive.multiple_results else [outputs]


def _move(call: Call) -> list[Dependencies] | None:
    """For a primitive that only copies elements: apply it to their ids."""
    name = call.equation.primitive.name
    data_count = {"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}.get(name)
    indices = [call.read_constant(i) for i in range(len(call.inputs))[data_count:] if data_count]
    if any(index is None for index in indices):
        return None
    sets, ids = share_sets(call.inputs[:data_count], call.input_shapes[:data_count])
    if name == "pad" and call.inputs[1] is None:
        return [Dependencies(sets, np.asarray(_pad(*ids, **call.params)))]
    params = call.params | ({"fill_value": 0} if name == "gather" else {})
    outputs = evaluate_equation(call.equation.replace(params=params), [*ids, *indices])
    return [Dependencies(sets, output) for output in outputs]


def _gather(call: Call) -> Any:
    """Unknown indices may select any element along the axes that they index."""
    if (outputs := _move(call)) is not None:
        return outputs
    numbers, operand = call.params["dimension_numbers"], call.active_inputs[0]
    union = operand.reduce(numbers.start_index_map, call.max_size).broadcast(operand.ids.shape)
    zeros = np.zeros(call.input_shapes[1], np.int32)
    return _move(call._replace(inputs=[union, None], read_constant=lambda _: zeros))


def _scatter(call: Call) -> Dependencies | None:
    """The gather that transposes the scatter gives the target of each update."""
    (operand, _, updates), numbers = call.inputs, call.params["dimension_numbers"]
    if updates is None:
        return operand
    if (indices := call.read_constant(1)) is None:
        return None
    removed_axes = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = (updates.ids.shape[axis] for axis in numbers.update_window_dims)
    targets = lax.gather(
        _number_elements(call.shape),
        indices,
        lax.GatherDimensionNumbers(
            numbers.update_window_dims,
            numbers.inserted_window_dims,
            numbers.scatter_dims_to_operand_dims,
            numbers.operand_batching_dims,
            numbers.scatter_indices_batching_dims,
        ),
        tuple(1 if axis in removed_axes else next(sizes) for axis in range(len(call.shape))),
        mode="clip" if call.params["mode"] == lax.GatherScatterMode.CLIP else "fill",
        fill_value=-1,
    )
    flat = np.asarray(targets).reshape(-1)
    scattered = updates.combine(flat >= 0, flat[flat >= 0], call.shape, call.max_size)
    return unite([scattered, *([operand] if operand else [])], call.shape, call.max_size)


def _apply_elementwise(call: Call) -> Dependencies:
    return unite(call.active_inputs, call.shape, call.max_size)


def _reduce(call: Call) -> Dependencies:
    union = call.active_inputs[0].reduce(call.params["axes"], call.max_size)
    return union.move(lambda ids: ids.reshape(call.shape))


def _mix_along(get_axes: Callable[[Call], Any]) -> Rule:
    """For a primitive whose outputs depend on all elements along some axes of its inputs."""

    def apply(call: Call) -> Dependencies:
        parts = [part.reduce(get_axes(call), call.max_size) for part in call.active_inputs]
        return unite(parts, call.shape, call.max_size)

    return apply


def _list_trailing_axes(call: Call, count: int) -> range:
    return range(len(call.shape) - count, len(call.shape))


def _multiply_by_entries(
    call: Call, operand: Dependencies, axis: int, rows: Any, columns: Any, row_count: int
) -> Dependencies:
    """The product of a sparse matrix with `axis` of `operand`. Its rows are the first axis."""
    sources = np.moveaxis(_number_elements(operand.ids.shape), axis, 0)
    if len(rows) * sources[0].size > call.max_size:
        raise TooDenseError
    targets = _number_elements((row_count, *sources.shape[1:]))
    flat = (sources[columns].reshape(-1), targets[rows].reshape(-1))
    return operand.combine(*flat, targets.shape, call.max_size)


def _multiply_dense(call: Call) -> Dependencies:
    contracted, batch = call.params["dimension_numbers"]
    shapes, parts = call.input_shapes, []
    free = [
        [a for a in range(len(shapes[i])) if a not in (*contracted[i], *batch[i])] for i in (0, 1)
    ]
    for side, operand in enumerate(call.inputs):
        if operand is None:
            continue
        other = 1 - side
        is_matrix = (len(free[other]), len(contracted[other]), len(batch[other])) == (1, 1, 0)
        if is_matrix and (mask := call.read_constant(other)) is not None:
            mask = np.moveaxis(mask, free[other][0], 0)
            (rows, columns), axis = mask.nonzero(), contracted[side][0]
            product = _multiply_by_entries(call, operand, axis, rows, columns, len(mask))
            parts.append(product if side else product.move(lambda ids: np.moveaxis(ids, 0, -1)))
            continue
        union = operand.reduce(contracted[side], call.max_size)
        ids = union.ids.transpose(*batch[side], *free[side], *contracted[side])
        lengths = [[shapes[i][a] if i == side else 1 for a in free[i]] for i in (0, 1)]
        shape = *call.shape[: len(batch[0])], *lengths[0], *lengths[1]
        parts.append(Dependencies(union.sets, ids.reshape(shape)))
    return unite(parts, call.shape, call.max_size)


def _multiply_sparse(call: Call) -> Dependencies | None:
    """A constant BCOO or BCSR matrix times an array."""
    (left_axes, right_axes), batch = call.params["dimension_numbers"]
    shape, operand = call.params["lhs_spinfo"].shape, call.inputs[-1]
    if (
        len(call.active_inputs) > 1
        or operand is None
        or batch[0]
        or (len(shape), len(left_axes)) != (2, 1)
    ):
        return None
    indices: Any = [call.read_constant(i) for i in range(1, len(call.inputs) - 1)]
    if any(array is None for array in indices) or len(call.input_shapes[0]) != 1:
        return None
    positions, axis = decode_positions(shape, *indices)[0], left_axes[0]
    rows, columns = positions[1 - axis], positions[axis]
    return _multiply_by_entries(call, operand, right_axes[0], rows, columns, shape[1 - axis])


def _convolve(call: Call) -> Dependencies | None:
    """An output depends on all channels of its window, at the taps that may be nonzero."""
    (operand, kernel), params = call.inputs, call.params
    if operand is None or kernel is not None or params["batch_group_count"] != 1:
        return None
    input_axes, kernel_axes, output_axes = params["dimension_numbers"]
    union = operand.reduce(input_axes[1:2], call.max_size).move(lambda a: a.transpose(input_axes))
    gaps = zip(params["padding"], params["lhs_dilation"], strict=True)
    config = [(0, 0, 0)] * 2 + [(*padding, dilation - 1) for padding, dilation in gaps]
    ids, mask = np.asarray(_pad(union.ids, None, config)), call.read_constant(1)
    mask = np.ones(call.input_shapes[1], bool) if mask is None else mask
    lengths, windows = [call.shape[axis] for axis in output_axes[2:]], []
    for tap in np.argwhere(mask.transpose(kernel_axes).any(axis=(0, 1))):
        ranges = zip(tap * params["rhs_dilation"], lengths, params["window_strides"], strict=True)
        windows.append(
            ids[:, :, *(slice(start, start + n * step, step) for start, n, step in ranges)]
        )
        if len(windows) * windows[0].size > call.max_size:
            raise TooDenseError
    stacked = np.concatenate([np.zeros((len(ids), 1, *lengths), np.int32), *windows], axis=1)
    output = Dependencies(union.sets, stacked).reduce([1], call.max_size)
    return output.move(lambda a: a.transpose(np.argsort(output_axes))).broadcast(call.shape)


def _sum_windows(call: Call) -> Dependencies:
    operand, params = call.active_inputs[0], call.params
    gaps = zip(params["padding"], params["base_dilation"], strict=True)
    ids = np.asarray(_pad(operand.ids, None, [(*padding, gap - 1) for padding, gap in gaps]))
    if np.prod(params["window_dimensions"]) * np.prod(call.shape) > call.max_size:
        raise TooDenseError
    dilations = params["window_dilation"]
    spans = (np.array(params["window_dimensions"]) - 1) * dilations + 1
    steps = (slice(None, None, step) for step in (*params["window_strides"], *dilations))
    windows = np.lib.stride_tricks.sliding_window_view(ids, spans)[*steps]
    union = Dependencies(operand.sets, windows).reduce(range(ids.ndim, 2 * ids.ndim), call.max_size)
    return union.move(lambda ids: ids.reshape(call.shape))


def depend_on_everything(call: Call) -> list[Dependencies | None]:
    """The rule for any other primitive. An integer has no derivative."""
    scalars = [
        p.reduce(range(p.ids.ndim), call.max_size).move(np.squeeze) for p in call.active_inputs
    ]
    union, avals = unite(scalars, (), call.max_size), (v.aval for v in call.equation.outvars)
    return [union.broadcast(aval.shape) if is_inexact(aval.dtype) else None for aval in avals]


_MOVES = (*NUMPY_FUNCTIONS, "pad", "tile", "dynamic_slice", "dynamic_update_slice")
# A derivative is linear in its tangents, so it applies no other function to them.
_ELEMENTWISE = (
    *("add", "add_any", "sub", "neg", "mul", "div", "select_n", "real", "imag", "complex", "conj"),
    *("convert_element_type", "copy", "name", "reduce_precision", "sharding_constraint", "pvary"),
)
RULES: dict[str, Rule] = {
    **dict.fromkeys(_MOVES, _move),
    **dict.fromkeys(_ELEMENTWISE, _apply_elementwise),
    **dict.fromkeys(("scatter", "scatter-add", "scatter-sub", "scatter-mul"), _scatter),
    **dict.fromkeys(("bcoo_dot_general", "bcsr_dot_general"), _multiply_sparse),
    "gather": _gather,
    "reduce_sum": _reduce,
    "reduce_window_sum": _sum_windows,
    "dot_general": _multiply_dense,
    "conv_general_dilated": _convolve,
    "cumsum": _mix_along(lambda call: [call.params["axis"]]),
    "fft": _mix_along(lambda call: _list_trailing_axes(call, len(call.params["fft_lengths"]))),
    "triangular_solve": _mix_along(lambda call: _list_trailing_axes(call, 2)),
}
