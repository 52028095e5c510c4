"""Rules for calls, conditionals, loops and cumulative operations."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jopt.kernel.ir import Buffer, Loop, Node, get_identity, select
from jopt.kernel.lowering.elementwise import combine, map_elements
from jopt.kernel.lowering.interpreter import (
    RULES,
    check_jaxpr,
    lower_function,
    lower_jaxpr,
    register_rule,
)
from jopt.kernel.lowering.shapes import reindex, stack, take_slice, transpose
from jopt.kernel.tensor import (
    Builder,
    Tensor,
    compute_offset,
    flatten_all,
    from_array,
    from_constant,
    unflatten_all,
)

# A short scan is unrolled if that gives at most this many equations.
_MAX_UNROLLED_EQUATIONS = 1000

type ScanBody = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]


def _call(
    parameter: str, builder: Builder, avals: Any, /, *operands: Tensor, **params: Any
) -> list[Tensor]:
    return lower_jaxpr(builder, params[parameter], operands)


RULES.update(
    {
        primitive: partial(_call, parameter)
        for parameter, primitives in {
            "jaxpr": ("jit", "remat2"),
            "call_jaxpr": ("closed_call", "custom_jvp_call", "custom_vjp_call"),
            "call": ("custom_vmap_call",),
        }.items()
        for primitive in primitives
    }
)


@register_rule("custom_linear_solve")
def _custom_linear_solve(
    builder: Builder, avals: Any, *operands: Tensor, const_lengths: Any, jaxprs: Any
) -> list[Tensor]:
    start = const_lengths.matvec + const_lengths.vecmat
    constants = operands[start : start + const_lengths.solve]
    check_jaxpr(jaxprs.solve)
    return lower_jaxpr(builder, jaxprs.solve, [*constants, *operands[sum(const_lengths) :]])


@register_rule("call_hi_primitive")
def _expand_high_level_primitive(
    builder: Builder, avals: Any, *operands: Tensor, _prim: Any
) -> list[Tensor]:
    def expand(*leaves: Any) -> list[Any]:
        return jax.tree.leaves(_prim.expand(*jax.tree.unflatten(_prim.in_tree, leaves)))

    return lower_function(builder, avals, expand, *operands)


@register_rule("platform_index")
def _platform_index(builder: Builder, aval: Any, *, platforms: Any) -> Tensor:
    position = next(
        i for i, names in enumerate(platforms) if names is None or builder.platform in names
    )
    return from_constant(builder, np.array(position, aval.dtype))


@register_rule("cond")
def _cond(
    builder: Builder,
    avals: Any,
    selector: Tensor,
    *operands: Tensor,
    branches: Sequence[core.Jaxpr],
    branches_platforms: Any = None,
) -> list[Tensor]:
    if branches_platforms:
        selector = _platform_index(builder, selector, platforms=branches_platforms)
    index = selector.get(())
    if index.op == "constant":
        branch = branches[np.clip(index.value, 0, len(branches) - 1)]
        check_jaxpr(branch)
        return lower_jaxpr(builder, branch, operands)
    results: list[Tensor] = []
    for position, branch in enumerate(branches):
        # `lax.switch` has clamped the index.
        is_taken = index.eq(position)
        outputs = lower_jaxpr(builder, branch, operands)
        if branch.eqns:
            guarded = [builder.guard(is_taken, node) for node in flatten_all(outputs)]
            outputs = unflatten_all(builder, guarded, avals)
        results = [
            map_elements(builder, aval, partial(select, is_taken), output, result)
            for aval, output, result in zip(avals, outputs, results or outputs, strict=True)
        ]
    return results


@contextmanager
def _enter_loop(builder: Builder, loop: Loop) -> Iterator[None]:
    outer_scope, builder.loop_scope = builder.loop_scope, loop.scope
    yield
    builder.loop_scope = outer_scope


def _flatten_updates(loop: Loop, carries: list[Tensor], updates: Sequence[Tensor]) -> list[Node]:
    """Like `flatten_all`, but an unchanged array is not copied."""
    nodes: list[Node] = []
    for carry, update in zip(carries, updates, strict=True):
        is_unchanged_array = update is carry and not carry.builder.is_unrolled(carry.shape)
        nodes += [loop.carries[len(nodes)]] if is_unchanged_array else update.flatten()
    return nodes


@register_rule("while")
def _while(
    builder: Builder,
    avals: Any,
    *operands: Tensor,
    cond_jaxpr: core.Jaxpr,
    body_jaxpr: core.Jaxpr,
    cond_nconsts: int,
    body_nconsts: int,
) -> list[Tensor]:
    constant_count = cond_nconsts + body_nconsts
    loop = builder.open_loop(flatten_all(operands[constant_count:]))
    carries = unflatten_all(builder, loop.carries, avals)
    with _enter_loop(builder, loop):
        (condition,) = lower_jaxpr(builder, cond_jaxpr, [*operands[:cond_nconsts], *carries])
        updates = lower_jaxpr(
            builder, body_jaxpr, [*operands[cond_nconsts:constant_count], *carries]
        )
    if condition.shape:  # under vmap, each element of the carries stops by itself
        updates = [
            _select_rows(condition, new, old) for new, old in zip(updates, carries, strict=True)
        ]
        axes = tuple(range(len(condition.shape)))
        scalar = jax.ShapeDtypeStruct((), condition.dtype)
        condition = RULES["reduce_or"](builder, scalar, condition, axes=axes)
    loop.condition, loop.updates = condition.get(()), _flatten_updates(loop, carries, updates)
    # Hoisted out of a loop that does not run, this one might not terminate.
    return unflatten_all(builder, builder.close_loop(loop, builder.loop_scope)[1], avals)


def _select_rows(condition: Tensor, new: Tensor, old: Tensor) -> Tensor:
    rank = len(condition.shape)
    mask = reindex(condition, new.shape, lambda i: i[:rank], range(rank, len(new.shape)))
    return map_elements(new.builder, new, select, mask, new, old)


def _lower_scan(
    builder: Builder,
    body: ScanBody,
    initial: list[Tensor],
    inputs: list[Tensor],
    length: int,
    is_reversed: bool,
    is_unrolled: bool,
) -> list[Tensor]:
    """The final carries, then the stacked outputs. `length` is positive."""
    if is_unrolled:
        carries, rows = initial, [[]] * length  # type: ignore[var-annotated]
        for position in range(length)[:: -1 if is_reversed else 1]:
            carries, rows[position] = body(carries, [take_slice(x, 0, position) for x in inputs])
        return [*carries, *(stack(column, 0) for column in zip(*rows, strict=True))]

    loop = builder.open_loop(flatten_all(initial), length)
    assert loop.counter is not None
    row = length - 1 - loop.counter if is_reversed else loop.counter
    carries = unflatten_all(builder, loop.carries, initial)
    with _enter_loop(builder, loop):
        updates, outputs = body(carries, [take_slice(x, 0, row) for x in inputs])
    loop.updates = _flatten_updates(loop, carries, updates)
    buffers = [Buffer(output.dtype, length * output.size, loop.scope) for output in outputs]
    stores = []
    for buffer, output in zip(buffers, outputs, strict=True):
        variables, indices = builder.enumerate_indices(output.shape)
        for index in indices:
            offset = compute_offset((row, *index), (length, *output.shape))
            stores.append(builder.store(buffer, variables, offset, output.get(index)))
    loop.stores = stores
    node, results = builder.close_loop(loop)
    return unflatten_all(builder, results, initial) + [
        from_array(builder, (length, *output.shape), builder.create_array(buffer, [node]))
        for buffer, output in zip(buffers, outputs, strict=True)
    ]


def _count_equations(jaxpr: core.Jaxpr) -> int:
    return len(jaxpr.eqns) + sum(map(_count_equations, core.subjaxprs(jaxpr)))


@register_rule("scan")
def _scan(
    builder: Builder,
    avals: Any,
    *operands: Tensor,
    jaxpr: core.Jaxpr,
    length: int,
    reverse: bool,
    ft_in: Any,
    **_: Any,
) -> list[Tensor]:
    constants, initial, inputs = map(list, ft_in.update(operands).unpack())
    if length == 0:
        return initial + [
            from_constant(builder, np.zeros(a.shape, a.dtype)) for a in avals[len(initial) :]
        ]

    def body(carries: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        outputs = lower_jaxpr(builder, jaxpr, [*constants, *carries, *slices])
        return outputs[: len(initial)], outputs[len(initial) :]

    is_unrolled = (
        length <= builder.unroll_limit
        and length * _count_equations(jaxpr) <= _MAX_UNROLLED_EQUATIONS
        and all(builder.is_unrolled(aval.shape) for aval in jaxpr.out_avals)
    )
    return _lower_scan(builder, body, initial, inputs, length, reverse, is_unrolled)


def _accumulate(
    op: str, builder: Builder, aval: Any, operand: Tensor, *, axis: int, reverse: bool
) -> Tensor:
    length = aval.shape[axis]
    if operand.size == 0:
        return operand
    order = (axis, *(a for a in range(aval.ndim) if a != axis))
    rows = transpose(builder, None, operand, permutation=order)

    def body(carries: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        total = map_elements(builder, slices[0], partial(combine, op), *carries, *slices)
        return [total], [total]

    identity = from_constant(
        builder, np.full(rows.shape[1:], get_identity(op, aval.dtype), aval.dtype)
    )
    is_unrolled = length <= builder.unroll_limit
    totals = _lower_scan(builder, body, [identity], [rows], length, reverse, is_unrolled)[1]
    return transpose(builder, None, totals, permutation=tuple(np.argsort(order)))


RULES.update(
    {
        f"cum{name}": partial(_accumulate, op)
        for name, op in {"sum": "add", "prod": "mul", "max": "max", "min": "min"}.items()
    }
)
