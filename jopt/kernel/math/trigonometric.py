"""Trigonometric functions and their inverses."""

import math
from functools import cache
from typing import Any

import mpmath
import numpy as np

from jopt.kernel.ir import INDEX, Node, apply, select
from jopt.kernel.math.approximation import (
    add_exactly,
    approximate,
    is_double,
    mp,
    multiply_exactly,
    round_product,
    split_constant,
    to_bits,
)

_DOUBLE = np.dtype(np.float64)
# The largest arguments, in float32 and float64, that three words of π/2 reduce accurately.
_MAX_FAST_ARGUMENT = 2.0**16, 2.0**30
# The range of r² after the reduction to |r| ≤ π/4, with a margin for its rounding.
_REDUCED_INTERVAL = 0.0, 0.63


def _sin_tail(z: Any) -> Any:
    return (mp.sinc(mp.sqrt(z)) - 1) / z


def _cos_tail(z: Any) -> Any:
    return (mp.cos(mp.sqrt(z)) - 1) / z


def _atan_tail(z: Any) -> Any:
    return (mp.atan(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


@cache
def _tabulate_quadrants() -> np.ndarray:
    """For each float64 exponent e from 0, three words of (2^(e - 52) · 2/π) mod 4."""
    context = mpmath.MPContext()
    context.prec = 1400
    bits, rows = int(context.ldexp(2 / context.pi, 1300)), []
    for exponent in range(1025):
        # A fixed-point number with 157 fractional bits, cut into words of 53 bits.
        value = bits >> (1300 - 157 + 52 - exponent)
        rows.append([math.ldexp(value >> shift & 2**53 - 1, shift - 157) for shift in (106, 53, 0)])
    return np.array(rows)


def _reduce_large(x: Node) -> tuple[Node, Node]:
    """k and r for which x = k·π/2 + r modulo 2π (Payne and Hanek), for |x| ≥ 1."""
    bits, graph = to_bits(x.astype(_DOUBLE)), x.graph
    row = apply("max", (bits >> 52 & 0x7FF).astype(INDEX) - 1023, 0) * 3
    table = graph.create_table(_tabulate_quadrants())
    words = [graph.load(table, row + column) for column in range(3)]
    # x without its exponent: a signed integer of 53 bits.
    mantissa = (bits & (1 << 63 | 2**52 - 1) | (1023 + 52) << 52).view(_DOUBLE)
    first, first_error = multiply_exactly(mantissa, words[0])
    second, second_error = multiply_exactly(mantissa, words[1])
    total, error = add_exactly(first - 4 * apply("roundeven", first / 4) + first_error, second)
    k = apply("roundeven", total)
    fraction = total - k + (mantissa * words[2] + second_error + error)
    return k.astype(x.dtype), (fraction * (math.pi / 2)).astype(x.dtype)


def _evaluate_quadrant(k: Node, r: Node) -> tuple[Node, Node]:
    """The sine and the cosine of k·π/2 + r."""
    z, quadrant = r * r, round_product(k, 1)[1]
    sine = apply("copysign", r * z * approximate(_sin_tail, z, _REDUCED_INTERVAL, (4, 7)) + r, r)
    cosine = z * approximate(_cos_tail, z, _REDUCED_INTERVAL, (4, 7)) + 1

    def negate_lower_half(value: Node, quadrant: Node) -> Node:
        return (to_bits(value) ^ (quadrant & 2) << 8 * r.dtype.itemsize - 2).view(r.dtype)

    is_even = (quadrant & 1).eq(0)
    return (
        negate_lower_half(select(is_even, sine, cosine), quadrant),
        negate_lower_half(select(is_even, cosine, sine), quadrant + 1),
    )


def _compute_sine_and_cosine(x: Node) -> tuple[Node, Node]:
    k, r = round_product(x, 2 / math.pi)[0], x
    for word in split_constant(mp.pi / 2, x.dtype, 3):
        r = apply("fma", k, -word, r)
    is_large = (abs(x) > _MAX_FAST_ARGUMENT[is_double(x)]) & (abs(x) < np.inf)
    k, r = (
        select(is_large, x.graph.guard(is_large, slow), fast)
        for slow, fast in zip(_reduce_large(x), (k, r), strict=True)
    )
    sine, cosine = _evaluate_quadrant(k, r)
    return select(x.eq(0), x, sine), cosine


def sin(x: Node) -> Node:
    return _compute_sine_and_cosine(x)[0]


def cos(x: Node) -> Node:
    return _compute_sine_and_cosine(x)[1]


def tan(x: Node) -> Node:
    return sin(x) / cos(x)


def _compute_half_turns(x: Node) -> tuple[Node, Node]:
    """The sine and the cosine of π·x."""
    reduced = x - 2 * apply("roundeven", x / 2)
    k = apply("roundeven", 2 * reduced)
    return _evaluate_quadrant(k, (reduced - k / 2) * math.pi)


def sinpi(x: Node) -> Node:
    sine = _compute_half_turns(x)[0]
    return select(sine.eq(0), apply("copysign", 0, x), sine)


def cospi(x: Node) -> Node:
    cosine = _compute_half_turns(x)[1]
    return select(cosine.eq(0), 0, cosine)


def atan2(y: Node, x: Node) -> Node:
    is_steep = abs(y) > abs(x)
    ratio = select(is_steep, abs(x), abs(y)) / select(is_steep, abs(y), abs(x))
    # 0/0 and ∞/∞ have the limits 0 and 1.
    ratio = select(abs(x).eq(abs(y)), x.ne(0).astype(x.dtype), ratio)
    square = ratio * ratio
    angle = ratio * square * approximate(_atan_tail, square, (0.0, 1.0), (9, 21)) + ratio
    angle = select(is_steep, math.pi / 2 - angle, angle)
    return apply("copysign", select(apply("copysign", 1, x) < 0, math.pi - angle, angle), y)


def atan(x: Node) -> Node:
    return atan2(x, x.graph.constant(1, x.dtype))


def asin(x: Node) -> Node:
    return atan2(x, apply("sqrt", apply("fma", -x, x, 1)))


def acos(x: Node) -> Node:
    return atan2(apply("sqrt", apply("fma", -x, x, 1)), x)
