import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jopt
from jopt import derivatives

# method: the accuracy of first and of second derivatives
ACCURACY = {
    "autodiff": (1e-14, 1e-14),
    "forward": (1e-6, 1e-3),
    "backward": (1e-6, 1e-3),
    "central": (1e-9, 1e-6),
    "complex_step": (1e-14, 1e-9),
}
POINT = {"a": 0.7, "b": np.array([[0.2, -1.5]])}


def vector_fn(x, k):
    return {"p": jnp.exp(k * x["a"] * x["b"]), "q": jnp.sin(x["a"])}


def scalar_fn(x, k):
    return jnp.sum(vector_fn(x, k)["p"])


@pytest.mark.parametrize("method", ACCURACY)
def test_derivatives_pytrees_under_jit_match_jax(method):
    first, second = ACCURACY[method]
    for jopt_derivative, jax_derivative, fn, tol in [
        (derivatives.gradient, jax.grad, scalar_fn, first),
        (derivatives.jacobian, jax.jacobian, vector_fn, first),
        (derivatives.hessian, jax.hessian, scalar_fn, second),
    ]:
        actual = jax.jit(lambda x, f=jopt_derivative, fn=fn: f(fn, x, (1.5,), method=method))(POINT)
        for a, b in zip(
            *map(jax.tree.leaves, (actual, jax_derivative(fn)(POINT, 1.5))), strict=True
        ):
            assert_allclose(a, b, tol, tol, strict=True)


@pytest.mark.parametrize("method", ACCURACY)
def test_gradient_extreme_scales_are_accurate(method):
    assert_allclose(derivatives.gradient(lambda x: x - 3, 1e-9, method=method), 1, 1e-6)
    assert_allclose(derivatives.gradient(jnp.log, 1e12, method=method), 1e-12, 1e-5)
    assert_allclose(derivatives.gradient(jnp.log, 1e-12, method=method, typical=1e-12), 1e12, 1e-5)


@pytest.mark.parametrize("method, order", [("forward", 1), ("backward", 1), ("central", 2)])
def test_gradient_truncation_error_has_expected_order(method, order):
    errors = [derivatives.gradient(jnp.exp, 0, method=method, step=h) - 1 for h in (1e-2, 1e-3)]
    assert_allclose(np.log10(errors[0] / errors[1]), order, atol=0.01)


@pytest.mark.parametrize(
    "fn", [jnp.abs, jax.nn.relu, lambda x: jnp.where(x > 0, x, 0), jnp.floor, jnp.real]
)
def test_gradient_complex_step_on_nonanalytic_function_raises(fn):
    with pytest.raises(ValueError, match="does not apply"):
        derivatives.gradient(fn, 1.5, method="complex_step")
    report = derivatives.check(fn, 1.5)
    assert report and "complex_step: the complex step does not apply" in str(report)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_check_correct_derivative_with_rounding_error_passes(dtype):
    def ill_conditioned_fn(x):
        parts = jnp.sin(50 * x[0]), (x[1] + 1e4) - 1e4, 1e-12 * x[0] * x[1], x[2] ** 3, x[2] ** 2
        return jnp.stack([*parts, jnp.cos(x[0]) ** 2 + jnp.sin(x[0]) ** 2])

    for x in np.random.default_rng(0).normal(size=(20, 3)) * [1, 10, 0]:
        report = derivatives.check(ill_conditioned_fn, x.astype(dtype))
        assert report.ok and len(report.errors) == 4, report


def test_check_wrong_jvp_reports_entry():
    sine = jax.custom_jvp(jnp.sin)
    sine.defjvp(lambda x, t: (jnp.sin(x[0]), 1.001 * jnp.cos(x[0]) * t[0]))
    report = derivatives.check(lambda x: jnp.stack([x["a"], sine(x["b"][0, 1])]), POINT)
    assert not report and min(report.errors.values()) > 1
    assert "central: DISAGREES at d fn[1] / d x['b'][0, 1]" in str(report)


@pytest.mark.parametrize("method", list(ACCURACY)[1:])
@pytest.mark.long
def test_solvers_finite_difference_derivatives_converge(method):
    def residuals(x):
        return jnp.array([10 * (x[1] - x[0] ** 2), 1 - x[0]])

    def objective(x):
        return jnp.sum(residuals(x) ** 2)

    for solve, fn, solver in [
        (jopt.root, residuals, jopt.NewtonKrylov),
        (jopt.least_squares, residuals, jopt.LevenbergMarquardt),
        (jopt.minimize, objective, jopt.DampedNewton),
    ]:
        result = solve(fn, [-1.2, 1], solver=solver(derivatives=method))
        assert_allclose(result.check().x, 1, 1e-4)


def test_root_callback_without_derivative_converges_with_central_differences():
    def fn(x):
        return jax.pure_callback(np.exp, jax.ShapeDtypeStruct((), x.dtype), x) - 2

    with pytest.raises(TypeError, match='derivatives="central"'):
        jopt.root(fn, 0)
    assert_allclose(jopt.root(fn, 0, solver=jopt.Newton(derivatives="central")).x, np.log(2))
