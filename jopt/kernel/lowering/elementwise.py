"""Rules for the primitives that act on each element separately."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from jax import lax

from jopt.kernel.ir import BOOL, Node, UnsupportedProgramError, apply, select
from jopt.kernel.lowering.interpreter import RULES, register_rule
from jopt.kernel.math import arithmetic, exponential, special, trigonometric
from jopt.kernel.tensor import Builder, Index, Tensor, select_case
from jopt.tracing.context import STRUCTURAL_ZEROS


def map_elements(
    builder: Builder, aval: Any, function: Callable[..., Node], *operands: Tensor
) -> Tensor:
    """Apply `function` to corresponding elements. Scalars and axes of size 1 are broadcast."""
    shape = aval.shape

    def compute(index: Index) -> Node:
        elements = []
        for operand in operands:
            if operand.shape == shape:
                elements.append(operand.get(index))
            elif not operand.shape:
                elements.append(operand.get(()))
            else:
                pairs = list(zip(index, operand.shape, strict=True))
                is_reused = any(extent == 1 and type(entry) is Node for entry, extent in pairs)
                own_index = tuple([0 if extent == 1 else entry for entry, extent in pairs])
                elements.append(operand.get(own_index, is_reused))
        return function(*elements)

    return Tensor(builder, shape, aval.dtype, compute, operands)


def resolve_op(op: str, dtype: np.dtype) -> str:
    """`op`, or for booleans the logical operation that it stands for."""
    logical_ops = {"add": "or", "max": "or", "mul": "and", "min": "and"}
    return logical_ops.get(op, op) if dtype == BOOL else op


def combine(op: str, a: Node, b: Node) -> Node:
    return a.graph.apply(resolve_op(op, a.dtype), a, b)


def is_less(a: Node, b: Node) -> Node:
    return ~a & b if a.dtype == BOOL else a < b


def _is_less_or_equal(a: Node, b: Node) -> Node:
    return ~a | b if a.dtype == BOOL else a <= b


def to_total_order(x: Node) -> Node:
    """An integer that is ordered as IEEE 754's totalOrder orders `x`."""
    if x.dtype.kind != "f":
        return x
    bits = x.view(f"i{x.dtype.itemsize}")
    return select(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _select_n(index: Node, *cases: Node) -> Node:
    return select(index, cases[-1], cases[0]) if index.dtype == BOOL else select_case(index, cases)


_FUNCTIONS: dict[str, Callable[..., Node]] = {
    **{op: partial(combine, op) for op in ("add", "mul", "max", "min", "and", "or", "xor")},
    **{op: partial(apply, op) for op in ("sub", "neg", "abs", "eq", "ne", "sqrt", "floor", "fma")},
    "add_any": partial(combine, "add"),
    "not": operator.invert,
    "lt": is_less,
    "le": _is_less_or_equal,
    "gt": lambda a, b: is_less(b, a),
    "ge": lambda a, b: _is_less_or_equal(b, a),
    "eq_to": lambda a, b: to_total_order(a).eq(to_total_order(b)),
    "lt_to": lambda a, b: is_less(to_total_order(a), to_total_order(b)),
    "le_to": lambda a, b: _is_less_or_equal(to_total_order(a), to_total_order(b)),
    "select_n": _select_n,
    "clamp": lambda lower, x, upper: combine("min", combine("max", x, lower), upper),
    "is_finite": lambda x: abs(x) < np.inf,
    "ceil": lambda x: -apply("floor", -x),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: apply("fma", -x, x, 1),
    "fmuladd": lambda a, b, c: a * b + c,
    "polynomial": lambda x, *terms: reduce(lambda total, term: total * x + term, terms[::-1]),
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "div": arithmetic.divide,
    "rem": arithmetic.remainder,
    "sign": arithmetic.sign,
    "shift_left": partial(arithmetic.shift, "shl"),
    "shift_right_logical": partial(arithmetic.shift, "lshr"),
    "shift_right_arithmetic": partial(arithmetic.shift, "ashr"),
    **{
        name: getattr(module, name)
        for module, names in {
            exponential: "exp exp2 expm1 log log2 log1p pow cbrt logistic sinh cosh tanh "
            "asinh acosh atanh",
            trigonometric: "sin cos tan sinpi cospi asin acos atan atan2",
            special: "erf erfc lgamma digamma polygamma",
        }.items()
        for name in names.split()
    },
}


def _lower_function(
    function: Callable[..., Node], builder: Builder, aval: Any, *operands: Tensor, **params: Any
) -> Tensor:
    if params.get("out_dtype") is not None:
        operands = tuple(convert(builder, operand, aval.dtype) for operand in operands)
    return map_elements(builder, aval, function, *operands)


RULES.update({name: partial(_lower_function, f) for name, f in _FUNCTIONS.items()})


def convert(builder: Builder, operand: Tensor, dtype: np.dtype) -> Tensor:
    if operand.dtype == dtype:
        return operand
    return Tensor(builder, operand.shape, dtype, lambda i: operand.get(i).astype(dtype), [operand])


@register_rule("convert_element_type")
def _convert_element_type(builder: Builder, aval: Any, operand: Tensor, **_: Any) -> Tensor:
    return convert(builder, operand, aval.dtype)


@register_rule("bitcast_convert_type")
def _bitcast(builder: Builder, aval: Any, operand: Tensor, **_: Any) -> Tensor:
    if operand.shape != aval.shape:
        raise UnsupportedProgramError("a bitcast between dtypes of different sizes has no lowering")
    return map_elements(builder, aval, lambda x: x.view(aval.dtype), operand)


@register_rule("integer_pow")
def _integer_pow(builder: Builder, aval: Any, operand: Tensor, *, y: int) -> Tensor:
    return map_elements(builder, aval, lambda x: arithmetic.integer_power(x, y), operand)


@register_rule("round")
def _round(builder: Builder, aval: Any, operand: Tensor, *, rounding_method: Any) -> Tensor:
    is_even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
    return map_elements(builder, aval, partial(apply, "roundeven" if is_even else "round"), operand)


@register_rule("name")
def _name(builder: Builder, aval: Any, operand: Tensor, *, name: str) -> Tensor:
    def mark(x: Node) -> Node:
        is_zero = x.op == "constant" and x.value == 0
        return builder.get_structural_zero(x.dtype) if is_zero else x

    return map_elements(builder, aval, mark, operand) if name == STRUCTURAL_ZEROS else operand


@register_rule("copy", "stop_gradient", "pvary", "reshard", "sharding_constraint")
def _identity(builder: Builder, aval: Any, operand: Tensor, **_: Any) -> Tensor:
    return operand


@register_rule("device_put")
def _identities(builder: Builder, avals: Any, *operands: Tensor, **_: Any) -> list[Tensor]:
    return list(operands)


@register_rule("optimization_barrier")
def _optimization_barrier(builder: Builder, avals: Any, *operands: Tensor) -> list[Tensor]:
    return [operand.materialize() for operand in operands]
