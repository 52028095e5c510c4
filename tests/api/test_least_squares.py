import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jopt
from reference_problems import mgh

T = np.linspace(0, 3, 30)
Y = 2 * np.exp(-1.3 * T) + np.random.default_rng(0).normal(0, 0.05, 30) + (np.arange(30) % 9 == 4)


@pytest.mark.parametrize("loss", ["linear", "soft_l1", "huber", "cauchy", "arctan"])
def test_least_squares_robust_loss_matches_scipy(loss):
    def residuals(p, xp=jnp):
        return p[0] * xp.exp(-p[1] * T) - Y

    # The first residual starts at exactly zero, where a loss's factor is 0/0.
    x0, options = [Y[0], 1.0], {"loss": loss, "f_scale": 0.2}
    result = jopt.least_squares(residuals, x0, **options).check()
    tolerances = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
    expected = scipy.optimize.least_squares(residuals, x0, args=(np,), **options, **tolerances)
    assert_allclose(result.x, expected.x, 1e-6)
    assert_allclose(result.value, expected.cost, 1e-10)


@pytest.mark.parametrize("dtype, degree", [(np.float64, 12), (np.float32, 5)])
def test_least_squares_ill_conditioned_jacobian_reaches_minimum(dtype, degree):
    design = np.vander(T / 3, degree + 1).astype(dtype)
    result = jopt.least_squares(lambda p: design @ p - Y.astype(dtype), np.zeros(degree + 1, dtype))
    best = np.linalg.lstsq(design.astype(float), Y)
    assert_allclose(result.check().value, best[1][0] / 2, 1e3 * np.finfo(dtype).eps ** 0.7)


def test_least_squares_redundant_and_unused_parameters_converge():
    result = jopt.least_squares(lambda p: (p[0] + p[1]) * T - Y, [1, 2, 3]).check()
    assert_allclose([result.x[0] + result.x[1], result.x[2]], [T @ Y / (T @ T), 3])


def test_least_squares_zero_jacobian_at_x0_converges():
    assert_allclose(abs(jopt.least_squares(lambda x: x * x - 4, 0.0).check().x), 2)


def test_least_squares_large_constant_residual_keeps_accuracy():
    result = jopt.least_squares(lambda x: jnp.array([jnp.exp(x) - 2, 1e9]), 3.0).check()
    assert_allclose(result.x, np.log(2), 1e-8)


@pytest.mark.parametrize(
    "entry_point, t, degree, is_solvable",
    [
        ("least_squares", np.arange(2015, 2025), 2, False),
        ("least_squares", np.arange(1990, 2025), 3, False),
        ("minimize", np.arange(1990, 2025), 3, False),
        ("least_squares", 2_460_000 + np.arange(30), 1, True),
    ],
)
@pytest.mark.slow
def test_polynomial_fit_in_float32_converges_only_at_minimum(entry_point, t, degree, is_solvable):
    """Each fit must succeed with a centered t. With the raw t, it may stall or time out."""
    centered = (t - t.mean()) / t.std()
    samples = 10 * centered**degree + np.random.default_rng(0).normal(size=(20, t.size))
    expected = np.polyfit(centered, samples.T, degree, full=True)[1] / 2

    def solve(t, y):
        def fn(p):
            residuals = jnp.polyval(p, t) - y
            return residuals @ residuals / 2 if entry_point == "minimize" else residuals

        return getattr(jopt, entry_point)(fn, np.zeros(degree + 1, np.float32))

    solve_all = jax.jit(jax.vmap(solve, (None, 0)))
    assert_allclose(
        solve_all(np.float32(centered), np.float32(samples)).check().value, expected, 1e-4
    )
    results = solve_all(np.float32(t), np.float32(samples))
    converged = np.asarray(results.converged)
    assert converged.all() or not is_solvable
    assert np.all(results.value[converged] < 2 * expected[converged] + 20)
    assert set(results.status[~converged].tolist()) <= {jopt.Status.STALLED, jopt.Status.MAX_STEPS}
    assert np.all(results.value < np.sum(samples**2, axis=1) / 2)


@pytest.mark.parametrize("entry_point", ["least_squares", "minimize"])
def test_powell_singular_function_with_shifted_solution_converges(entry_point):
    residuals, x0, _ = mgh.PROBLEMS["powell_singular_4"]

    def solve(shift, factor):
        def fn(x):
            return (
                jnp.sum(residuals(x - shift) ** 2)
                if entry_point == "minimize"
                else residuals(x - shift)
            )

        return getattr(jopt, entry_point)(fn, factor * x0)

    shifts, factors = np.repeat([0.0, 1.0, -7.3], 3), np.tile([1.0, 10.0, 100.0], 3)
    assert_allclose(jax.vmap(solve)(shifts, factors).check().x - shifts[:, None], 0, atol=1e-6)


def test_least_squares_zero_entry_with_divergent_gauss_newton_converges():
    """The large residual makes each undamped step multiply the error by `rate`."""

    def residuals(x, rate):
        z = x[0] + 3 * (x[1] - 1)
        return jnp.stack([z + 1, rate * z * z + z - 1, (x[0] - x[1] + 1) / 10])

    solve = jax.vmap(lambda rate: jopt.least_squares(residuals, [0.3, 1.2], (rate,)))
    assert_allclose(solve(np.linspace(-1, -3, 40)).check().x - np.array([0, 1]), 0, atol=1e-7)
