"""Arithmetic whose edge cases are undefined in LLVM and defined in XLA."""

import numpy as np

from jopt.kernel.ir import Node, apply, select
from jopt.kernel.math.approximation import to_bits

# The bits of the quotient that one iteration of a floating-point remainder removes.
_QUOTIENT_BITS = 20


def _get_safe_divisor(a: Node, b: Node) -> Node:
    """`b`, or 1 where the integer division would trap."""
    is_invalid = b.eq(0)
    if a.dtype.kind == "i":
        is_invalid |= a.eq(np.iinfo(a.dtype).min) & b.eq(-1)
    return select(is_invalid, 1, b)


def divide(a: Node, b: Node) -> Node:
    """An integer divided by zero has all bits set."""
    if a.dtype.kind == "f":
        return a / b
    return select(b.eq(0), np.invert(a.dtype.type(0)), a / _get_safe_divisor(a, b))


def remainder(a: Node, b: Node) -> Node:
    """The exact remainder, with the sign of `a`. An integer modulo zero is itself."""
    if a.dtype.kind != "f":
        return select(b.eq(0), a, apply("rem", a, _get_safe_divisor(a, b)))
    divisor, is_valid = abs(b), (abs(a) < np.inf) & (abs(b) > 0)
    loop = a.graph.open_loop([select(is_valid, abs(a), np.nan)])
    (rest,), mantissa_bits = loop.carries, np.finfo(a.dtype).nmant
    # The divisor's mantissa with an exponent that keeps the quotient exactly representable.
    exponent = (to_bits(rest * 2.0**-_QUOTIENT_BITS) >> mantissa_bits) << mantissa_bits
    normal = select(divisor < np.finfo(a.dtype).tiny, divisor * 2.0**mantissa_bits, divisor)
    scaled = (exponent | to_bits(normal) & (1 << mantissa_bits) - 1).view(a.dtype)
    scaled = select(
        rest * 2.0**-_QUOTIENT_BITS > apply("max", divisor, np.finfo(a.dtype).tiny), scaled, divisor
    )
    reduced = apply("fma", -apply("floor", rest / scaled), scaled, rest)
    loop.condition, loop.updates = rest >= divisor, [select(reduced < 0, reduced + scaled, reduced)]
    return apply("copysign", a.graph.close_loop(loop)[1][0], a)


def sign(x: Node) -> Node:
    if x.dtype.kind == "f":
        return select(abs(x) > 0, apply("copysign", 1, x), x)
    return apply("min", x if x.dtype.kind == "u" else apply("max", x, -1), 1)


def shift(op: str, x: Node, count: Node) -> Node:
    """A shift by the width or more, or by a negative count, shifts out every bit."""
    width = 8 * x.dtype.itemsize
    is_valid = (count >= 0) & (count < width)
    shifted = apply(op, x, select(is_valid, count, width - 1))
    return shifted if op == "ashr" else select(is_valid, shifted, 0)


def integer_power(x: Node, exponent: int) -> Node:
    if exponent < 0:
        return 1 / integer_power(x, -exponent)
    if exponent <= 1:
        return x if exponent else x.graph.constant(1, x.dtype)
    half = integer_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half
