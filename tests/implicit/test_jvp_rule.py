"""The derivative rule against closed forms, dense and matrix-free."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jopt
from jopt import Implicit

parametrize_methods = pytest.mark.parametrize("method", ["dense", "iterative"])


def solve_cube_root(a, **options):
    return jopt.root(lambda x: x**3 - a, 1.0, **options)


def solve_conjugate(a, **options):
    """The minimum of exp(x) - a x is a - a log a, at log a."""
    return jopt.minimize(lambda x: jnp.exp(x) - a * x, 0.0, **options)


@parametrize_methods
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.grad])
@pytest.mark.slow
def test_third_derivative_of_closed_over_value_matches_closed_form(method, outer):
    def compute_third_derivative(f):
        return jax.jit(outer(jax.grad(jax.jacfwd(f))))(2.0)

    options = {"derivative": Implicit(method)}
    assert_allclose(
        compute_third_derivative(lambda a: solve_cube_root(a, **options).x), 10 / 27 * 2 ** (-8 / 3)
    )
    assert_allclose(
        compute_third_derivative(lambda a: solve_conjugate(a, **options).value), 1 / 4, 1e-6
    )


@parametrize_methods
def test_grad_and_hessian_masked_failure_contributes_zero(method):
    def loss(shared, masked):
        def solve_element(c):
            result = jopt.root(lambda x: x * x - c * shared, 1.0, derivative=Implicit(method))
            return jnp.where(result.converged | (not masked), result.x, 0)

        return jnp.sum(jax.vmap(solve_element)(jnp.array([4.0, -1.0, 9.0])))

    assert_allclose(jax.grad(loss)(1.0, True), 5 / 2)
    assert_allclose(jax.hessian(loss)(1.0, True), -5 / 4)
    assert np.isnan(jax.grad(loss)(1.0, False))


def test_hessian_masked_nan_element_does_not_affect_shared_parameter():
    def loss(shared):
        def solve_element(c):
            result = jopt.root(lambda x: x * x - c * shared**2, 1.0)
            return jnp.where(result.converged, result.x, 0) ** 2

        return jnp.sum(jax.vmap(solve_element)(jnp.array([4.0, np.nan, 9.0])))

    assert_allclose([jax.hessian(loss)(1.0), jax.grad(jax.grad(loss))(1.0)], 26)


def test_grad_with_respect_to_x0_is_zero():
    assert jax.grad(lambda x0: jopt.root(lambda x: x**3 - 8, x0).x)(1.0) == 0


def test_grad_nonunique_minimum_is_finite_for_value_and_nan_for_x():
    def solve(a):
        return jopt.minimize(lambda x: (x[0] + x[1] - a) ** 2 + a**2, jnp.zeros(2))

    assert_allclose(jax.grad(lambda a: solve(a).value)(3.0), 6)
    assert np.isnan(jax.grad(lambda a: solve(a).x[0])(3.0))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("unknown_count", [8, 60])
def test_grad_on_line_of_minima_is_nan_for_any_rounding(unknown_count, dtype):
    """The last pivot of the Hessian is the sum of many rounding errors, and not zero."""

    def compute_sum(offsets, weights):
        x0 = jnp.zeros(unknown_count, dtype)
        result = jopt.minimize(lambda x: weights @ (jnp.diff(x) - offsets) ** 2, x0)
        return result.x.sum(), result.converged

    data = np.random.default_rng(0).uniform(0.5, 2, (2, 50, unknown_count - 1)).astype(dtype)
    gradients, converged = jax.vmap(jax.grad(compute_sum, has_aux=True))(*data)
    assert converged.all()
    assert np.isnan(gradients).all()


def test_grad_at_last_iterate_uses_unconverged_point():
    def solve(a, derivative):
        return solve_cube_root(a, max_steps=2, derivative=derivative).x

    point, gradient = jax.value_and_grad(solve)(3.0, Implicit(at_last_iterate=True))
    assert_allclose(gradient, 1 / (3 * point**2))
    assert np.isnan(jax.grad(solve)(3.0, None))


@pytest.mark.parametrize("entry_point", [jopt.root, jopt.minimize])
def test_grad_unconverged_tangent_solve_is_nan(entry_point):
    weights = np.linspace(1, 1e3, 100)

    def fn(x, b):
        return weights * x - b if entry_point is jopt.root else jnp.sum(weights * x**2 / 2 - b * x)

    def create_gradient_function(max_steps):
        derivative = Implicit("iterative", max_steps=max_steps)
        return jax.grad(
            lambda b: entry_point(fn, np.zeros(100), (b,), derivative=derivative).x.sum()
        )

    assert_allclose(create_gradient_function(3000)(jnp.ones(100)), 1 / weights, 1e-6)
    assert np.isnan(create_gradient_function(2)(jnp.ones(100))).all()


def test_minimize_with_nested_solve_converges():
    result = jopt.minimize(lambda a: (solve_cube_root(a).x - 2) ** 2, 5.0)
    assert_allclose(result.check().x, 8)


@pytest.mark.parametrize(
    "entry_point", [jopt.root, jopt.fixed_point, jopt.minimize, jopt.least_squares]
)
@pytest.mark.slow
def test_grad_large_problem_uses_linear_memory(entry_point):
    n = 100_000
    b = np.random.default_rng(0).uniform(1, 2, n)

    def equations(x, b):
        return 3 * x + jnp.tanh(x) - jnp.roll(x, 1) / 2 - jnp.roll(x, -1) / 2 - b

    fn = {
        jopt.fixed_point: lambda x, b: x - equations(x, b) / 4,
        jopt.minimize: lambda x, b: jnp.sum(
            1.5 * x**2 + jnp.log(jnp.cosh(x)) - x * jnp.roll(x, 1) / 2 - b * x
        ),
    }.get(entry_point, equations)

    def sum_solution(b):
        x = entry_point(fn, jnp.zeros(n), (b,)).x
        return jnp.sum(x), x

    compiled = jax.jit(jax.grad(sum_solution, has_aux=True)).lower(b).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * 8 * n
    gradient, x = compiled(b)
    assert_allclose(equations(x, b), 0, atol=1e-6)
    assert_allclose(jax.jvp(lambda x: equations(x, b), (x,), (gradient,))[1], 1, 1e-6)
