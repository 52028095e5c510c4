"""The 35 problems of Moré, Garbow and Hillstrom, ACM TOMS 7 (1981), as residuals and x0."""

import jax.numpy as jnp
import numpy as np
from jax.numpy import cos, exp, sin, sqrt


def _one_to(m):
    return np.arange(1.0, m + 1)


def _parse_floats(text):
    return np.array(text.split(), float)


def _concat(*parts):
    return jnp.concatenate([jnp.atleast_1d(part) for part in parts])


def rosenbrock(x):
    return _concat(10 * (x[1::2] - x[::2] ** 2), 1 - x[::2])


def freudenstein_roth(x):
    a, b = x
    return _concat(-13 + a + ((5 - b) * b - 2) * b, -29 + a + ((b + 1) * b - 14) * b)


def powell_badly_scaled(x):
    return _concat(1e4 * x[0] * x[1] - 1, exp(-x[0]) + exp(-x[1]) - 1.0001)


def brown_badly_scaled(x):
    return _concat(x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2)


def beale(x):
    return _concat(*[y - x[0] * (1 - x[1] ** (i + 1)) for i, y in enumerate([1.5, 2.25, 2.625])])


def jennrich_sampson(x):
    i = _one_to(10)
    return 2 + 2 * i - exp(i * x[0]) - exp(i * x[1])


def helical_valley(x):
    theta = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + jnp.where(x[0] < 0, 0.5, 0)
    return _concat(10 * (x[2] - 10 * theta), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2])


def bard(x):
    y = _parse_floats(".14 .18 .22 .25 .29 .32 .35 .39 .37 .58 .73 .96 1.34 2.10 4.39")
    u = _one_to(15)
    return y - x[0] - u / ((16 - u) * x[1] + np.minimum(u, 16 - u) * x[2])


def gaussian(x):
    half = _parse_floats(".0009 .0044 .0175 .0540 .1295 .2420 .3521")
    y = np.concatenate([half, [0.3989], half[::-1]])
    return x[0] * exp(-x[1] * ((8 - _one_to(15)) / 2 - x[2]) ** 2 / 2) - y


def meyer(x):
    y = _parse_floats(
        "34780 28610 23650 19630 16370 13720 11540 9744 8261 7030 6005 5147 4427 3820 3307 2872"
    )
    return x[0] * exp(x[1] / (45 + 5 * _one_to(16) + x[2])) - y


def gulf(x):
    t = _one_to(99) / 100
    return exp(-(jnp.abs(25 + (-50 * np.log(t)) ** (2 / 3) - x[1]) ** x[2]) / x[0]) - t


def box_3d(x):
    t = _one_to(10) / 10
    return exp(-t * x[0]) - exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))


def powell_singular(x):
    a, b, c, d = x.reshape(-1, 4).T
    return _concat(a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2)


def wood(x):
    a, b, c, d = x
    coupling = 10**0.5 * (b + d - 2), (b - d) / 10**0.5
    return _concat(10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c, *coupling)


def kowalik_osborne(x):
    y = _parse_floats(".1957 .1947 .1735 .1600 .0844 .0627 .0456 .0342 .0323 .0235 .0246")
    u = _parse_floats("4 2 1 .5 .25 .167 .125 .1 .0833 .0714 .0625")
    return y - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3])


def brown_dennis(x):
    t = _one_to(20) / 5
    return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2


def osborne_1(x):
    y = _parse_floats(
        ".844 .908 .932 .936 .925 .908 .881 .850 .818 .784 .751 .718 .685 .658 .628 .603 .580 "
        ".558 .538 .522 .506 .490 .478 .467 .457 .448 .438 .431 .424 .420 .414 .411 .406"
    )
    t = 10 * (_one_to(33) - 1)
    return y - x[0] - x[1] * exp(-t * x[3]) - x[2] * exp(-t * x[4])


def biggs_exp6(x):
    t = _one_to(13) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return x[2] * exp(-t * x[0]) - x[3] * exp(-t * x[1]) + x[5] * exp(-t * x[4]) - y


def osborne_2(x):
    y = _parse_floats(
        "1.366 1.191 1.112 1.013 .991 .885 .831 .847 .786 .725 .746 .679 .608 .655 .616 .606 .602 "
        ".626 .651 .724 .649 .649 .694 .644 .624 .661 .612 .558 .533 .495 .500 .423 .395 .375 .372 "
        ".391 .396 .405 .428 .429 .523 .562 .607 .653 .672 .708 .633 .668 .645 .632 .591 .559 .597 "
        ".625 .739 .710 .729 .720 .636 .581 .428 .292 .162 .098 .054"
    )
    t = (_one_to(65) - 1) / 10
    peaks = sum(x[k] * exp(-((t - x[k + 7]) ** 2) * x[k + 4]) for k in (1, 2, 3))
    return y - x[0] * exp(-t * x[4]) - peaks


def watson(x):
    powers = np.vander(_one_to(29) / 29, len(x), increasing=True)
    derivative = powers[:, :-1] @ (_one_to(len(x) - 1) * x[1:])
    return _concat(derivative - (powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1)


def penalty_1(x):
    return _concat(1e-5**0.5 * (x - 1), x @ x - 0.25)


def penalty_2(x):
    i, e = _one_to(len(x)), exp(x / 10)
    pairs = e[1:] + e[:-1] - np.exp(i[1:] / 10) - np.exp(i[:-1] / 10)
    return _concat(
        x[0] - 0.2, sqrt(1e-5) * _concat(pairs, e[1:] - np.exp(-0.1)), i[::-1] @ x**2 - 1
    )


def variably_dimensioned(x):
    total = _one_to(len(x)) @ (x - 1)
    return _concat(x - 1, total, total**2)


def trigonometric(x):
    return len(x) - jnp.sum(cos(x)) + _one_to(len(x)) * (1 - cos(x)) - sin(x)


def brown_almost_linear(x):
    return _concat(x[:-1] + jnp.sum(x) - len(x) - 1, jnp.prod(x) - 1)


def boundary_value(x):
    h, padded = 1 / (len(x) + 1), jnp.pad(x, 1)
    return 2 * x - padded[:-2] - padded[2:] + h**2 * (x + h * _one_to(len(x)) + 1) ** 3 / 2


def integral_equation(x):
    t = _one_to(len(x)) / (len(x) + 1)
    kernel = np.minimum.outer(t, t) * (1 - np.maximum.outer(t, t))
    return x + t[0] / 2 * kernel @ (x + t + 1) ** 3


def broyden_tridiagonal(x):
    padded = jnp.pad(x, 1)
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


def broyden_banded(x):
    offset = np.subtract.outer(_one_to(len(x)), _one_to(len(x)))
    band = (offset <= 5) & (offset >= -1) & (offset != 0)
    return x * (2 + 5 * x**2) + 1 - band.astype(float) @ (x * (1 + x))


def linear_full_rank(x):
    return jnp.pad(x, (0, 10 - len(x))) - jnp.sum(x) / 5 - 1


def linear_rank_1(x):
    return _one_to(10) * (_one_to(len(x)) @ x) - 1


def linear_rank_1_zeros(x):
    return np.pad(_one_to(8), 1) * (_one_to(len(x))[1:-1] @ x[1:-1]) - 1


def chebyquad(x):
    polynomials = [jnp.ones_like(x), 2 * x - 1]
    for _ in x[1:]:
        polynomials.append(2 * polynomials[1] * polynomials[-1] - polynomials[-2])
    integrals = [0 if i % 2 else -1 / (i * i - 1) for i in range(1, len(x) + 1)]
    return jnp.mean(jnp.stack(polynomials[1:]), axis=1) - np.array(integrals)


_GRID = _one_to(10) / 11
# name: (residuals, x0, the published sums of squares at its minima)
PROBLEMS = {
    f"{f.__name__}_{len(x0)}": (f, np.array(x0, float), minima)
    for f, x0, *minima in [
        (rosenbrock, [-1.2, 1], 0),
        (freudenstein_roth, [0.5, -2], 0, 48.9842),
        (powell_badly_scaled, [0, 1], 0),
        (brown_badly_scaled, [1, 1], 0),
        (beale, [1, 1], 0),
        (jennrich_sampson, [0.3, 0.4], 124.362),
        (helical_valley, [-1, 0, 0], 0),
        (bard, [1, 1, 1], 8.21487e-3),
        (gaussian, [0.4, 1, 0], 1.12793e-8),
        (meyer, [0.02, 4000, 250], 87.9458),
        (gulf, [5, 2.5, 0.15], 0),
        (box_3d, [0, 10, 20], 0),
        (powell_singular, [3, -1, 0, 1], 0),
        (wood, [-3, -1, -3, -1], 0),
        (kowalik_osborne, [0.25, 0.39, 0.415, 0.39], 3.07505e-4),
        (brown_dennis, [25, 5, -5, -1], 85822.2),
        (osborne_1, [0.5, 1.5, -1, 0.01, 0.02], 5.46489e-5),
        (biggs_exp6, [1, 2, 1, 1, 1, 1], 0, 5.65565e-3),
        (osborne_2, [1.3, 0.65, 0.65, 0.7, 0.6, 3, 5, 7, 2, 4.5, 5.5], 4.01377e-2),
        (watson, [0] * 9, 1.39976e-6),
        (rosenbrock, [-1.2, 1] * 5, 0),
        (powell_singular, [3, -1, 0, 1] * 3, 0),
        (penalty_1, _one_to(10), 7.08765e-5),
        (penalty_2, [0.5] * 10, 2.93660e-4),
        (variably_dimensioned, 1 - _one_to(10) / 10, 0),
        (trigonometric, [0.1] * 10, 0, 2.79506e-5),
        (brown_almost_linear, [0.5] * 10, 0, 1),
        (boundary_value, _GRID * (_GRID - 1), 0),
        (integral_equation, _GRID * (_GRID - 1), 0),
        (broyden_tridiagonal, [-1] * 10, 0),
        (broyden_banded, [-1] * 10, 0),
        (linear_full_rank, [1] * 5, 5),
        (linear_rank_1, [1] * 5, 90 / 42),
        (linear_rank_1_zeros, [1] * 5, 124 / 34),
        (chebyquad, _one_to(7) / 8, 0),
    ]
}


def scale_initial_point(x0):
    """`x0` times 1, 10 and 100. A zero `x0` gives vectors of 0s, 10s and 100s."""
    return [x0] + [factor * (x0 if x0.any() else x0 + 1) for factor in (10, 100)]
