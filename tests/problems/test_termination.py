"""The termination tests as functions of arrays, with no solve."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jopt.problems.base import QuadraticModel
from jopt.problems.least_squares import LeastSquares
from jopt.problems.minimization import Minimization
from jopt.problems.root import Root
from jopt.problems.termination import compute_step_tolerance

TOL = jnp.asarray(1e-8)
TOLERANCES = {"tol": TOL, "atol": 0.0, "step_tol": compute_step_tolerance(TOL)}
MINIMIZATION = Minimization(None, **TOLERANCES)
LEAST_SQUARES = LeastSquares(None, 1.0, "linear", **TOLERANCES)
HESSIAN = np.array([[2.0, 0.5], [0.5, 1.0]])


def measure(problem, x, step, cost=1.0, hessian=HESSIAN):
    x, step = jnp.asarray(x, float), jnp.asarray(step, float)
    model = QuadraticModel(jnp.asarray(cost), -hessian @ step, jnp.asarray(hessian))
    return problem.compute_optimality(x, model, step)


@pytest.mark.parametrize("problem", [MINIMIZATION, LEAST_SQUARES])
def test_compute_optimality_rescaled_problem_is_unchanged(problem):
    rng = np.random.default_rng(0)
    for _ in range(20):
        x, step = rng.normal(size=(2, 2)) * [[1], [10 ** rng.uniform(-12, 0)]]
        units, scale = 10 ** rng.uniform(-9, 9, 2), 10 ** rng.uniform(-12, 12)
        rescaled = x * units, step * units, scale, scale * HESSIAN / np.outer(units, units)
        assert_allclose(measure(problem, *rescaled), measure(problem, x, step), 1e-10)


@pytest.mark.parametrize(
    "x, step, cost, passes",
    [
        ([1, 2], [1e-9, 1e-9], 1.0, True),
        ([1, 2], [1e-7, 0], 1.0, False),
        ([1, 2], [1e-7, 0], 1e12, False),  # a constant in the cost
        ([1e9, 1e9], [1, 1], 1.0, False),  # small relative to x, but not to the cost
        ([1, 2], [1e-13, 0], 1e-26, True),  # a minimum of zero
        ([1, 0], [0, 1e-16], 1.0, True),  # a coupled entry of zero
        ([0, 0], [1e-17, 1e-17], 1.0, True),
        ([0, 0], [1e-10, 0], 1.0, False),
        ([1, 2], [np.nan, 0], 1.0, False),
    ],
)
def test_compute_optimality_minimum_matches_formula(x, step, cost, passes):
    assert (measure(MINIMIZATION, x, step, cost) <= TOL) == passes


def test_compute_optimality_uncoupled_large_entry_does_not_loosen_test():
    assert measure(LEAST_SQUARES, [1, 1], [0, 1e-7], 1e18, np.diag([1e18, 1.0])) > TOL


def test_compute_optimality_underflowing_gradient_fails():
    assert not measure(MINIMIZATION, [700, 1], [1e-9, 0], 1.0, HESSIAN * 1e-290) <= TOL


@pytest.mark.parametrize(
    "residuals, term_sizes, expected",
    [([1e-9, 0], [2, 0], 5e-10), ([1e-9, 1], [1, 0], np.inf), ([1, 0], [np.inf, 1], np.inf)],
)
def test_compute_optimality_root_is_backward_error(residuals, term_sizes, expected):
    arrays = jnp.asarray(residuals, float), jnp.asarray(term_sizes, float)
    assert_allclose(Root(None, **TOLERANCES).compute_optimality(*arrays), expected)
