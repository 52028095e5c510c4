"""Ordinary problems whose functions overflow, are noisy or are badly scaled, on both backends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jopt
from tests.driver.test_false_convergence import fit_from_each, pytestmark  # noqa: F401


def test_curve_fit_exponential_overflows_in_denominator_converges(dtype, backend):
    def logistic(t, p):
        return p[0] / (1 + jnp.exp(-p[1] * (t - p[2])))

    t = np.linspace(0, 100, 101)
    for truth in ([10, 0.2, 50], [10, 2, 60]):  # the second overflows at its solution
        y = truth[0] / (1 + np.exp(-truth[1] * (t - truth[2])))
        fit = fit_from_each(logistic, t, y, [[10, 1.3, 70], [10, 12, 70]], dtype, backend)
        assert_allclose(fit.check().x, [truth] * 2, 1e-3)
        assert np.isfinite(fit.stderr).all()


def test_curve_fit_step_data_never_reports_nonfinite(dtype, backend):
    t = np.linspace(0, 100, 50)
    y = 5.0 * (t > 40) + np.random.default_rng(0).normal(0, 0.01, t.size)

    def logistic(t, p):
        return p[0] / (1 + jnp.exp(-p[1] - p[2] * t))

    fit = fit_from_each(logistic, t, y, np.full((1, 3), 0.5), dtype, backend)
    assert fit.status != jopt.Status.NONFINITE and fit.value < 0.01


def test_curve_fit_power_of_zero_sample_converges(dtype, backend):
    t = np.linspace(0, 5, 30)
    y = 2 * np.exp(-((t / 1.5) ** 0.7))
    fit = fit_from_each(
        lambda t, p: p[0] * jnp.exp(-((t / p[1]) ** p[2])), t, y, [[1, 1, 0.5]], dtype, backend
    )
    assert_allclose(fit.check().x, [[2, 1.5, 0.7]], 1e-3)


def test_curve_fit_redundant_factor_stays_in_range(dtype, backend):
    t, y = np.arange(2011, 2016), [255, 349, 449, 554, 658]
    fit = fit_from_each(
        lambda t, p: p[0] * jnp.exp(p[1] * t + p[2]), t, y, [[1, 0, 0]], dtype, backend
    )
    assert_allclose(fit.check().x[0, 1], 0.221181, 2e-3)


def test_minimize_cancelling_sum_in_scan_converges(dtype, backend):
    samples = np.random.default_rng(0).normal(size=(20, 300))
    samples = (samples - samples.mean(1, keepdims=True)).astype(dtype)

    def objective(mean, values):
        return jax.lax.scan(lambda s, v: (s + (v - mean) ** 2, None), dtype(0), values)[0]

    result = jax.vmap(lambda v: jopt.minimize(objective, dtype(1), (v,), backend=backend))(samples)
    assert_allclose(result.check().x, 0, atol=100 * np.finfo(dtype).eps)


def test_root_chemical_equilibrium_reaches_positive_root(dtype, backend):
    """Phosphate and carbonate in water, with sodium."""

    def equations(c):
        h, oh, h3a, h2a, ha, a, h2b, hb, b = c
        mass_action = [h * oh - 1e-14, h * h2a - 1e-2 * h3a, h * ha - 6e-8 * h2a]
        mass_action += [h * a - 5e-13 * ha, h * hb - 4e-7 * h2b, h * b - 5e-11 * hb]
        charge = h + 0.12 - oh - h2a - 2 * ha - 3 * a - hb - 2 * b
        return jnp.stack([*mass_action, h3a + h2a + ha + a - 0.1, h2b + hb + b - 0.02, charge])

    result = jopt.root(equations, np.ones(9, dtype), bounds=(0, None), backend=backend)
    h, oh, *_ = x = np.asarray(result.check().x, float)
    assert np.all(x > 0)
    assert_allclose([h * oh, h * x[5] / x[4], x[2:6].sum()], [1e-14, 5e-13, 0.1], 1e-4)


@pytest.mark.parametrize("ode_tol", [1e-3, 1e-6])
def test_curve_fit_adaptive_integrator_converges(dtype, backend, ode_tol):
    def integrate(end, p):
        """Logistic growth by Heun's method, whose step sizes are not differentiated."""

        def step(carry):
            t, y, size = carry
            size = jnp.minimum(size, end - t)
            first = p[0] * y * (1 - y / p[1])
            second = p[0] * (y + size * first) * (1 - (y + size * first) / p[1])
            error = jax.lax.stop_gradient(jnp.abs(size * (second - first) / y)) / ode_tol
            t, y = jnp.where(
                error < 1, jnp.stack([t + size, y + size * (first + second) / 2]), jnp.stack([t, y])
            )
            return t, y, size * jnp.clip(0.9 / jnp.sqrt(error), 0.2, 5)

        initial = dtype(0), p[2], dtype(0.1)
        return jax.lax.while_loop(lambda carry: carry[0] < end * 0.999999, step, initial)[1]

    t = np.linspace(0.5, 8, 8, dtype=dtype)
    samples = 10 / (1 + 19 * np.exp(-t)) + np.random.default_rng(0).normal(0, 0.2, (40, t.size))

    def fit_with(model):
        p0 = np.array([1.1, 9, 0.6], dtype)
        fit = jax.vmap(lambda y: jopt.curve_fit(model, t, y, p0, backend=backend))
        return fit(samples.astype(dtype)).check()

    exact = fit_with(lambda t, p: p[1] / (1 + (p[1] / p[2] - 1) * jnp.exp(-p[0] * t)))
    approximate = fit_with(jax.vmap(integrate, (0, None)))
    assert np.all(np.abs(approximate.x - exact.x) < 0.1 * exact.stderr)
