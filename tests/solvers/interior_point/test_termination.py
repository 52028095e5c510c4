"""Statuses at conflicting constraints, plateaus, saddle points and nonregular solutions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jopt
from jopt import Status

pytestmark = pytest.mark.parametrize(
    "backend, dtype",
    [
        ("kernel", np.float32),
        pytest.param("kernel", np.float64, marks=pytest.mark.slow),
        pytest.param("xla", np.float32, marks=pytest.mark.slow),
        pytest.param("xla", np.float64, marks=pytest.mark.slow),
    ],
)


def create_conflicting_programs(count, gap):
    """Rows that are consistent if `gap` is zero. The terms of each row are of size 1."""
    rng, zero = np.random.default_rng(0), np.zeros(3)
    for _ in range(count):
        a, b, x = rng.uniform(0.3, 1, (3, 3)) * rng.choice([-1, 1], (3, 3))
        a, b = (row / (np.abs(row) @ np.abs(x)) for row in (a, b))
        factor = rng.normal(size=(3, 3))
        P = np.eye(3) + factor @ factor.T / 3
        q = 0.1 * rng.normal(size=3) - P @ x
        for A, G, b_offset, h_offset in [
            ([a, a], [zero] * 3, [0, gap], [1, 1, 1]),
            ([zero] * 2, [a, -a, zero], [0, 0], [0, -gap, 1]),
            ([a, zero], [-a, b, zero], [0, 0], [-gap, 1, 1]),
            ([zero] * 2, [a, b, -(a + b) / 2], [0, 0], [0, 0, -gap]),
        ]:
            yield P, q, A, A @ x + b_offset, G, G @ x + h_offset


def test_solve_qp_conflicting_constraints_are_infeasible(backend, dtype):
    @jax.jit
    @jax.vmap
    def solve(P, q, A, b, G, h):
        return jopt.solve_qp(P, q, A=A, b=b, G=G, h=h, backend=backend).status

    for gap in (0, 1e-5, 1e-4, 1e-3):
        data = zip(*create_conflicting_programs(50, gap), strict=True)
        statuses = solve(*(np.array(array, dtype) for array in data))
        assert_array_equal(statuses, Status.INFEASIBLE if gap else Status.CONVERGED, f"{gap=}")


def compute_peak_error(center, width, height):
    t = jnp.linspace(400, 700, 7, dtype=center.dtype)
    data = 5 * jnp.exp(-0.5 * ((t - 550) / 10) ** 2)
    return jnp.sum((height * jnp.exp(-0.5 * ((t - center) / width) ** 2) - data) ** 2)


def ball(a, b, c):
    return [a * a + b * b + c * c - 3, -1, -1]


# name: the objective, three inequalities, x0, and the minimum or the status.
PROGRAMS = {
    "no curvature at x0": (
        lambda a, b, c: jnp.log(a * a + 1) + b**4 + a * c,
        lambda a, b, c: [1 - a**3 + b * b, -a, -c],
        [0, 0, 0],
        np.log(2),
    ),
    "saddle": (lambda a, b, c: a * a - b * b + c * c, ball, [0, 0, 0], -3),
    "symmetric iterates": (lambda a, b, c: a * b + c * c, ball, [1, 1, 0], -1.5),
    "third-order saddle": (lambda a, b, c: a * b * c, ball, [0, 0, 0], -1),
    "flat minimum at x0": (lambda a, b, c: a**4 + (b - 1) ** 2 + c * c, ball, [0, 0, 0], 0),
    "saddle on an inequality": (
        lambda a, b, c: b * b + c * c - a * a,
        lambda a, b, c: [-a, a - 1, -1],
        [0, 0, 0],
        -1,
    ),
    "large multiplier": (
        lambda a, b, c: 100 * (3 - a * a - b * b - c * c) - a / 3**0.5,
        ball,
        [0.08, 0.06, 0.1],
        -1,
    ),
    "plateau": (
        compute_peak_error,
        lambda a, b, c: [-a, 0.5 - b, c - 10],
        [1, 1, 1],
        Status.STALLED,
    ),
    "small conflict": (
        lambda a, b, c: a * a + b * b + c * c,
        lambda a, b, c: [a + b - 1, 1.0001 - a - b, -1],
        [0, 0, 0],
        Status.INFEASIBLE,
    ),
}


@pytest.mark.slow
def test_minimize_degenerate_initial_points_give_expected_result(backend, dtype, subtests):
    """One compilation covers all programs: the argument after x selects one."""

    def create_switch(column):
        functions = [
            lambda *x, f=program[column]: jnp.array(f(*x), dtype) for program in PROGRAMS.values()
        ]
        return lambda x, index: jax.lax.switch(index, functions, *x)

    @jax.jit
    def solve(x0, index):
        return jopt.minimize(create_switch(0), x0, (index,), ineq=create_switch(1), backend=backend)

    for index, (name, (*_, x0, expected)) in enumerate(PROGRAMS.items()):
        result = solve(np.array(x0, dtype), index)
        with subtests.test(name):
            if isinstance(expected, Status):
                assert result.status == expected
            else:
                assert_allclose(
                    result.check().value, expected, 1e-5, 1e-4 if "multiplier" in name else 1e-6
                )


def test_minimize_nonregular_solution_converges_only_if_accurate(backend, dtype):
    """No multipliers exist at the cusp (1, 0), unless the implied bound x[0] <= 1 is added."""

    @jax.jit
    def solve(upper):
        return jopt.minimize(
            lambda x: (x[0] - 2) ** 2 + x[1] ** 2,
            np.full(2, -2, dtype),
            ineq=lambda x: x[1] - (1 - x[0]) ** 3,
            bounds=jopt.Bounds(0, upper),
            backend=backend,
        )

    result = solve(np.full(2, np.inf, dtype))
    assert not result.converged or np.allclose(result.x, [1, 0], atol=1e-4)
    assert_allclose(solve(np.array([1, np.inf], dtype)).check().x, [1, 0], atol=1e-6)


@pytest.mark.slow
def test_minimize_follows_curved_constraint_without_restart(backend, dtype):
    """The multiplier cancels the curvature, so every long step leaves the sphere."""

    def solve(x0):
        return jopt.minimize(
            lambda x: 10 * (3 - x @ x) - x[0], x0, ineq=lambda x: x @ x - 3, backend=backend
        )

    initial_points = np.random.default_rng(0).uniform(0.04, 0.12, (200, 3)).astype(dtype)
    result = jax.vmap(solve)(initial_points).check()
    assert_allclose(result.x - np.array([3**0.5, 0, 0]), 0, atol=2e-3)
    assert np.median(result.steps) < 60


def test_minimize_without_constraints_finds_minimum(backend, dtype):
    """The vectors of multipliers and slacks are empty."""
    result = jopt.minimize(
        lambda x: jnp.sum(jnp.exp(x) - 2 * x),
        np.array([0, 3], dtype),
        solver=jopt.InteriorPoint(),
        backend=backend,
    )
    assert_allclose(result.check().x, np.log(2), 1e-5)
