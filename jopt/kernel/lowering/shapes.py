"""Rules for the primitives that rearrange elements at indices that are known at compile time."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jopt.kernel.ir import Node, apply, select
from jopt.kernel.lowering.interpreter import register_rule
from jopt.kernel.tensor import (
    Builder,
    Entry,
    Index,
    Shape,
    Tensor,
    View,
    compute_offset,
    from_constant,
)

# A loop over a concatenation selects among this many parts. With more, it reads a stored copy.
_MAX_SELECTED_PARTS = 4


def reindex(
    operand: Tensor,
    shape: Shape,
    transform: Callable[[Index], Index],
    moved_axes: Sequence[int] = (),
) -> Tensor:
    """A view of `operand`. A loop along one of `moved_axes` shifts or repeats its elements."""

    def compute(index: Index, is_reused: bool) -> Node:
        for axis in moved_axes:
            is_reused = is_reused or type(index[axis]) is Node
        return operand.get(transform(index), is_reused)

    return View(operand.builder, shape, operand.dtype, compute, [operand])


def insert(index: Index, axis: int, entry: Any) -> Index:
    return (*index[:axis], entry, *index[axis:])


def replace(index: Index, axis: int, entry: Any) -> Index:
    return (*index[:axis], entry, *index[axis + 1 :])


def clamp(entry: Entry, largest: int) -> Entry:
    """`entry` limited to the range from 0 to `largest`."""
    if not isinstance(entry, Node):
        return min(max(entry, 0), largest)
    return apply("min", apply("max", entry, 0), largest) if largest else 0


def divide_index(entry: Entry, divisor: int) -> tuple[Entry, Entry]:
    """The quotient and the remainder of an entry that is not negative."""
    if not isinstance(entry, Node):
        return divmod(entry, divisor)
    if divisor == 1:
        return entry, 0
    quotient = entry / divisor
    return quotient, entry - quotient * divisor


@register_rule("broadcast_in_dim")
def _broadcast(
    builder: Builder, aval: Any, operand: Tensor, *, broadcast_dimensions: Shape, **_: Any
) -> Tensor:
    sources = [
        None if n == 1 else a for a, n in zip(broadcast_dimensions, operand.shape, strict=True)
    ]
    return reindex(
        operand,
        aval.shape,
        lambda index: tuple([0 if axis is None else index[axis] for axis in sources]),
        [axis for axis in range(aval.ndim) if axis not in sources] if operand.size > 1 else (),
    )


@register_rule("transpose")
def transpose(builder: Builder, aval: Any, operand: Tensor, *, permutation: Shape) -> Tensor:
    sources = np.argsort(permutation).tolist()
    shape = tuple(operand.shape[axis] for axis in permutation)
    return reindex(operand, shape, lambda index: tuple([index[axis] for axis in sources]))


def _group_axes(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in both shapes, without unit axes."""
    old_axes, new_axes = ([a for a, n in enumerate(shape) if n != 1] for shape in (old, new))
    groups = []
    while old_axes and 0 not in old:
        sources, targets = [old_axes.pop(0)], [new_axes.pop(0)]
        while excess := math.prod(old[a] for a in sources) - math.prod(new[a] for a in targets):
            group, remaining = (targets, new_axes) if excess > 0 else (sources, old_axes)
            group.append(remaining.pop(0))
        groups.append((sources, targets))
    return groups


@register_rule("reshape")
def _reshape(
    builder: Builder, aval: Any, operand: Tensor, *, dimensions: Any = None, **_: Any
) -> Tensor:
    if dimensions is not None:
        operand = transpose(builder, None, operand, permutation=dimensions)
    old, new = operand.shape, aval.shape
    groups = _group_axes(old, new)

    def transform(index: Index) -> Index:
        result: list[Entry] = [0] * len(old)
        for sources, targets in groups:
            offset = index[targets[0]]
            if len(targets) > 1:
                offset = compute_offset(*zip(*((index[a], new[a]) for a in targets), strict=True))
            for axis in sources[:0:-1]:
                offset, result[axis] = divide_index(offset, old[axis])
            result[sources[0]] = offset
        return tuple(result)

    return reindex(operand, new, transform)


@register_rule("squeeze")
def _squeeze(builder: Builder, aval: Any, operand: Tensor, **_: Any) -> Tensor:
    return _reshape(builder, aval, operand)


@register_rule("slice")
def _slice(
    builder: Builder,
    aval: Any,
    operand: Tensor,
    *,
    start_indices: Shape,
    strides: Any = None,
    **_: Any,
) -> Tensor:
    starts, steps = map(int, start_indices), map(int, strides or [1] * aval.ndim)
    terms = list(zip(starts, steps, strict=True))
    return reindex(
        operand,
        aval.shape,
        lambda index: tuple(
            [i * step + start for i, (start, step) in zip(index, terms, strict=True)]
        ),
        [axis for axis in range(aval.ndim) if aval.shape[axis] != operand.shape[axis]],
    )


@register_rule("split")
def _split(
    builder: Builder, avals: Any, operand: Tensor, *, sizes: Shape, axis: int
) -> list[Tensor]:
    origin = (0,) * len(operand.shape)
    return [
        _slice(builder, aval, operand, start_indices=replace(origin, axis, start))
        for aval, start in zip(avals, itertools.accumulate(sizes, initial=0), strict=False)
    ]


def take_slice(operand: Tensor, axis: int, entry: Entry) -> Tensor:
    """`operand` at one index of `axis`."""

    def compute(index: Index, is_reused: bool) -> Node:
        return operand.get(insert(index, axis, entry), is_reused or type(entry) is Node)

    shape = operand.shape[:axis] + operand.shape[axis + 1 :]
    return View(operand.builder, shape, operand.dtype, compute, [operand])


@register_rule("unstack")
def _unstack(builder: Builder, avals: Any, operand: Tensor, *, axis: int) -> list[Tensor]:
    return [take_slice(operand, axis, position) for position in range(len(avals))]


@register_rule("rev")
def _reverse(builder: Builder, aval: Any, operand: Tensor, *, dimensions: Shape) -> Tensor:
    def transform(index: Index) -> Index:
        return tuple(aval.shape[a] - 1 - i if a in dimensions else i for a, i in enumerate(index))

    return reindex(operand, aval.shape, transform, dimensions)


@register_rule("tile")
def _tile(builder: Builder, aval: Any, operand: Tensor, *, reps: Shape) -> Tensor:
    def transform(index: Index) -> Index:
        terms = zip(index, operand.shape, reps, strict=True)
        return tuple(i if count == 1 else divide_index(i, extent)[1] for i, extent, count in terms)

    return reindex(operand, aval.shape, transform, [a for a, n in enumerate(reps) if n > 1])


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    builder, dtype = parts[0].builder, parts[0].dtype
    shape = replace(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    parts = [part for part in parts if part.shape[axis]]
    starts = list(itertools.accumulate((part.shape[axis] for part in parts[:-1]), initial=0))

    def compute(index: Index, is_reused: bool) -> Node:
        if len(parts) == 1:
            return parts[0].get(index, is_reused)
        if type(index[axis]) is Node:
            return combined.get(index, is_reused)
        position = int(np.searchsorted(starts, index[axis], "right")) - 1
        return parts[position].get(replace(index, axis, index[axis] - starts[position]), is_reused)

    def select_part(index: Index) -> Node:
        entry = index[axis]
        if type(entry) is not Node:
            return compute(index, False)
        values = [
            part.get(replace(index, axis, clamp(entry - start, part.shape[axis] - 1)), True)
            for part, start in zip(parts, starts, strict=True)
        ]
        result = values[0]
        for start, value in zip(starts[1:], values[1:], strict=True):
            result = select(entry >= start, value, result)
        return result

    is_unrolled = (
        len(parts) > _MAX_SELECTED_PARTS and shape[axis] <= len(parts) * builder.unroll_limit
    )
    combined = Tensor(builder, shape, dtype, select_part, static_axes=[axis] * is_unrolled)
    return View(builder, shape, dtype, compute, parts)


@register_rule("concatenate")
def _concatenate(builder: Builder, aval: Any, *operands: Tensor, dimension: int) -> Tensor:
    return concatenate(operands, dimension)


def stack(operands: Sequence[Tensor], axis: int) -> Tensor:
    def remove_axis(index: Index) -> Index:
        return index[:axis] + index[axis + 1 :]

    return concatenate([reindex(a, insert(a.shape, axis, 1), remove_axis) for a in operands], axis)


@register_rule("stack")
def _stack(builder: Builder, aval: Any, *operands: Tensor, axis: int) -> Tensor:
    return stack(operands, axis)


def read_padded(operand: Tensor, index: Index, config: Sequence[Shape], padding: Node) -> Node:
    """The element at `index` of `operand` after `lax.pad` with this `config`."""
    own_index, is_reused = [], False
    is_inside: Any = True
    for entry, extent, (low, high, interior) in zip(index, operand.shape, config, strict=True):
        if extent == 0:
            return padding
        if low or high or interior:
            stride, position = int(interior) + 1, entry - int(low)
            entry = divide_index(clamp(position, (extent - 1) * stride), stride)[0]
            if isinstance(position, Node):
                is_inside, is_reused = position.eq(entry * stride) & is_inside, True
            elif position != entry * stride:
                return padding
        own_index.append(entry)
    value = operand.get(tuple(own_index), is_reused)
    return value if is_inside is True else select(is_inside, value, padding)


@register_rule("pad")
def _pad(
    builder: Builder, aval: Any, operand: Tensor, padding: Tensor, *, padding_config: Any
) -> Tensor:
    def compute(index: Index) -> Node:
        return read_padded(operand, index, padding_config, padding.get(()))

    return Tensor(builder, aval.shape, aval.dtype, compute, [operand, padding])


@register_rule("iota")
def _iota(builder: Builder, aval: Any, *, dimension: int, **_: Any) -> Tensor:
    def compute(index: Index, is_reused: bool) -> Node:
        return builder.as_node(index[dimension]).astype(aval.dtype)

    return View(builder, aval.shape, aval.dtype, compute)


@register_rule("empty", "empty2")
def _empty(builder: Builder, aval: Any, **_: Any) -> Tensor:
    return from_constant(builder, np.zeros(aval.shape, aval.dtype))
