"""Polynomial approximations and the bit layout of floating-point numbers."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import mpmath
import numpy as np

from jopt.kernel.ir import Node, apply

#: A private context, so that no global precision is changed.
mp = mpmath.MPContext()
mp.prec = 160


def is_double(x: Node) -> bool:
    return x.dtype.itemsize == 8


@cache
def fit_polynomial(
    function: Callable[[Any], Any], lower: float, upper: float, term_count: int
) -> tuple[float, ...]:
    """The coefficients, lowest degree first, of the interpolant at Chebyshev points."""
    middle, radius = mp.mpf(lower + upper) / 2, mp.mpf(upper - lower) / 2
    # The offset keeps the points off the removable singularities at 0.
    points = [
        middle + radius * mp.cospi(mp.mpf(2 * k + 1) / (2 * term_count)) + mp.mpf(2) ** -40
        for k in range(term_count)
    ]
    differences = [function(point) for point in points]
    for order in range(1, term_count):
        for k in range(term_count - 1, order - 1, -1):
            differences[k] = (differences[k] - differences[k - 1]) / (points[k] - points[k - order])
    coefficients: list[Any] = []
    for point, difference in zip(points[::-1], differences[::-1], strict=True):
        shifted = zip([difference, *coefficients], [*coefficients, 0], strict=True)
        coefficients = [low - point * high for low, high in shifted]
    return tuple(map(float, coefficients))


def evaluate_polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """Horner's rule. A long polynomial is split by parity, which halves the latency."""
    if len(coefficients) > 8:
        square = x * x
        even, odd = (_run_horner(square, coefficients[start::2]) for start in (1, 2))
        return (odd * x + even) * x + coefficients[0]
    return _run_horner(x, coefficients)


def _run_horner(x: Node, coefficients: Sequence[float]) -> Node:
    total = x.graph.constant(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def approximate(
    function: Callable[[Any], Any],
    x: Node,
    interval: tuple[float, float],
    term_counts: tuple[int, int],
) -> Node:
    """`function(x)` on `interval`, with the number of terms for float32 and for float64."""
    return evaluate_polynomial(x, fit_polynomial(function, *interval, term_counts[is_double(x)]))


def split_constant(value: Any, dtype: np.dtype, count: int) -> list[float]:
    """Numbers of this dtype, largest first, whose sum is `value` to `count` times its precision."""
    parts = []
    for _ in range(count):
        parts.append(float(dtype.type(float(value))))
        value -= parts[-1]
    return parts


def multiply_exactly(a: Node, b: Any) -> tuple[Node, Node]:
    """The rounded product and its rounding error."""
    product = apply("exact_mul", a, b)
    return product, apply("fma", a, b, -product)


def add_exactly(a: Node, b: Node) -> tuple[Node, Node]:
    """The rounded sum and its rounding error (Knuth's TwoSum)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def add_smaller_exactly(a: Node, b: Node) -> tuple[Node, Node]:
    """`add_exactly` where `a` is zero or no smaller than `b` in magnitude (Dekker's Fast2Sum)."""
    total = a + b
    return total, b - (total - a)


def to_bits(x: Node) -> Node:
    return x.view(f"u{x.dtype.itemsize}")


def round_product(x: Node, factor: float, bias: int = 0) -> tuple[Node, Node]:
    """The integer k nearest to `x * factor`, and a word whose low bits are k + `bias`."""
    magic = 1.5 * 2.0 ** np.finfo(x.dtype).nmant + bias
    shifted = apply("fma", x, factor, magic)
    return shifted - magic, to_bits(shifted)
