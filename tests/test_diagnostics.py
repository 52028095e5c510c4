import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import jopt
from jopt import diagnostics


def quadratic(x):
    return (x[0] - 1) ** 2 / 2 + 9 * (x[1] - 1) ** 2 / 2


def test_convergence_newton_and_broyden_have_theoretical_orders():
    def measure_convergence(solver):
        result = jopt.root(lambda x: x * x - 2, 3, solver=solver, history=True)
        return diagnostics.convergence(result, 2**0.5)

    assert_allclose(measure_convergence(jopt.Newton()), (2, 8**-0.5), 0.15)
    assert_allclose(measure_convergence(jopt.Broyden()).order, (1 + 5**0.5) / 2, 0.05)
    with pytest.raises(ValueError, match="history=True"):
        diagnostics.convergence(jopt.root(jnp.sin, 3))


def test_convergence_optimal_fixed_step_attains_steepest_descent_rate():
    bound = diagnostics.conditioning(quadratic, [0, 0])
    assert_allclose(bound[1:], (9, 0.8))
    result = jopt.minimize(quadratic, [0, 0], solver=jopt.GradientDescent(0.2), history=True)
    assert_allclose(diagnostics.convergence(result.history), (1, 0.8), 1e-2)


@pytest.mark.parametrize(
    "fn, kind",
    [
        (lambda x: 1e-12 * x[0] ** 2 + 1e12 * x[1] ** 2, "minimum"),
        (lambda x: jnp.sum(jnp.cos(x)), "maximum"),
        (lambda x: x[0] * x[1], "saddle"),
        (lambda x: x[0] ** 2 + x[1] ** 3, "degenerate"),
        (lambda x: 1e-12 * quadratic(x), "not stationary"),
        (lambda x: x[0], "not stationary"),
    ],
)
def test_classify_known_points_returns_expected_kind(fn, kind):
    assert diagnostics.classify(fn, [0, 0]) == kind


def test_convexity_counterexample_convex_region_returns_none():
    def double_well(x):
        return jnp.sum((x**2 - 1) ** 2)

    x, y, gap = diagnostics.convexity_counterexample(double_well, [0, 0])
    assert gap > 0
    assert_allclose(double_well(x) + 4 * x * (x**2 - 1) @ (y - x) - double_well(y), gap)
    assert diagnostics.convexity_counterexample(double_well, [3, 3]) is None
    assert diagnostics.convexity_counterexample(lambda x: jnp.sum(0.1 * x) + 1e9, [0, 0]) is None
