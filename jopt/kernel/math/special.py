"""The error function and the gamma family."""

import math
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from jopt.kernel.ir import Node, UnsupportedProgramError, apply, select
from jopt.kernel.math.approximation import (
    approximate,
    evaluate_polynomial,
    is_double,
    mp,
    multiply_exactly,
)
from jopt.kernel.math.arithmetic import integer_power
from jopt.kernel.math.exponential import exp, log
from jopt.kernel.math.trigonometric import cospi, sinpi

# t = (x - c)/(x + c) maps the tail of erfc to a short interval (Shepherd and Laframboise, 1981).
_ERFC_CENTER = 3.75
# erfc underflows beyond this argument in both dtypes.
_ERFC_LIMIT = 28.0
# The asymptotic series of the gamma family start at this argument, with these numbers of terms.
_ASYMPTOTIC_START, _ASYMPTOTIC_TERM_COUNTS = 8, (4, 11)
_MAX_POLYGAMMA_ORDER = 4


def _erf_ratio(z: Any) -> Any:
    return mp.erf(mp.sqrt(z)) / mp.sqrt(z)


def _scaled_erfc(t: Any) -> Any:
    x = _ERFC_CENTER * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x)


def _lgamma_without_zeros(u: Any) -> Any:
    z = 2 * mp.exp(u)
    return mp.loggamma(z) / (z - 1) / (z - 2)


def _erfc_of_magnitude(x: Node) -> Node:
    x = select(abs(x) > _ERFC_LIMIT, _ERFC_LIMIT, abs(x))
    square, error = multiply_exactly(x, x)
    scaled = approximate(
        _scaled_erfc, (x - _ERFC_CENTER) / (x + _ERFC_CENTER), (-1.0, 0.77), (11, 24)
    )
    return scaled / (2 * x + 1) * exp(-square, -error)


def erf(x: Node) -> Node:
    small = x * approximate(_erf_ratio, x * x, (0.0, 1.0), (7, 13))
    return select(abs(x) < 1, small, apply("copysign", 1 - _erfc_of_magnitude(x), x))


def erfc(x: Node) -> Node:
    tail = _erfc_of_magnitude(x)
    return select(x.eq(0), 1, select(x < 0, 2 - tail, tail))


def _sum_asymptotic_series(z: Node, order: int) -> Node:
    """The sum over k of B₂ₖ · (2k + order - 1)! / (2k)! / z²ᵏ⁻², with the Bernoulli numbers B."""
    coefficients = [
        float(mp.bernoulli(2 * k) * mp.factorial(2 * k + order - 1) / mp.factorial(2 * k))
        for k in range(1, _ASYMPTOTIC_TERM_COUNTS[is_double(z)] + 1)
    ]
    return evaluate_polynomial((1 / z) * (1 / z), coefficients)


def lgamma(x: Node) -> Node:
    is_reflected = x < 0.5
    z = select(is_reflected, 1 - x, x)
    logarithm, radius = log(z), math.log(_ASYMPTOTIC_START / 2)
    ratio = approximate(_lgamma_without_zeros, logarithm - math.log(2), (-radius, radius), (11, 25))
    stirling = (z - 0.5) * (logarithm - 1) + (math.log(2 * math.pi) - 1) / 2
    stirling += _sum_asymptotic_series(z, -1) * (1 / z)
    value = select(z < _ASYMPTOTIC_START, select(z.eq(1), 0, (z - 1) * (z - 2) * ratio), stirling)
    sine = abs(sinpi(x))
    reflected = select(sine > 0, -log(sine / math.pi) - value, np.inf)
    return select(is_reflected, x.graph.guard(is_reflected, reflected), value)


def _compute_polygamma(order: int, x: Node) -> Node:
    """By recurrence up to the asymptotic series, and by reflection for negative arguments."""
    is_reflected = x < 0
    z = select(is_reflected, 1 - x, x)
    shifted, factorial = z + _ASYMPTOTIC_START, math.factorial(order)
    power = integer_power(1 / shifted, order + 1)
    total = power * (_sum_asymptotic_series(shifted, order) * (1 / shifted) + factorial / 2)
    total += integer_power(1 / shifted, order) * (factorial / order) if order else -log(shifted)
    for offset in reversed(range(_ASYMPTOTIC_START)):
        total += integer_power(1 / (z + offset), order + 1) * factorial
    # The derivatives of π·cot(πx) are polynomials in the cotangent.
    derivative = Polynomial([0, math.pi])
    for _ in range(order):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    reflected = -total - evaluate_polynomial(cospi(x) / sinpi(x), derivative.coef.tolist())
    value = select(
        is_reflected, x.graph.guard(is_reflected, reflected), total if order % 2 else -total
    )
    is_pole = (x <= 0) & apply("floor", x).eq(x)
    pole = np.inf if order % 2 else select(x.eq(0) & (order == 0), -1 / x, np.nan)
    return select(is_pole, pole, value)


def digamma(x: Node) -> Node:
    return _compute_polygamma(0, x)


def polygamma(order: Node, x: Node) -> Node:
    if order.op != "constant" or order.value not in range(_MAX_POLYGAMMA_ORDER + 1):
        raise UnsupportedProgramError(
            f"polygamma needs a constant order from 0 to {_MAX_POLYGAMMA_ORDER}"
        )
    return _compute_polygamma(int(order.value), x)
