import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jopt
from reference_problems.spots import PIXELS, evaluate_spot, fit_spot, generate_spots

T = np.linspace(0, 5, 40)
COUNTS = np.random.default_rng(0).poisson(np.exp(2 - T))


def fit_rate(counts, **options):
    def evaluate(t, p):
        return jnp.exp(p[0] + p[1] * t)

    return jopt.curve_fit(evaluate, T, counts, [0, 0], loss="poisson", **options)


def test_curve_fit_poisson_matches_statsmodels():
    mask = np.arange(40) % 5 > 0
    fit = fit_rate(np.where(mask, COUNTS, np.nan), mask=mask)
    family = sm.families.Poisson()
    expected = sm.GLM(COUNTS[mask], sm.add_constant(T[mask]), family).fit(tol=1e-12)
    assert_allclose(fit.x, expected.params, 1e-7)
    assert_allclose(fit.covariance, expected.cov_params(), 1e-6)
    assert_allclose(np.transpose(fit.confidence_interval()), expected.conf_int(), 1e-6)
    assert_allclose([fit.chi_square, fit.degrees_of_freedom], [expected.deviance, 30])
    with pytest.warns(jopt.ConvergenceWarning, match="INVALID_INPUT: a count is negative"):
        fit_rate(COUNTS - 1.0, mask=mask)


@pytest.mark.slow
def test_curve_fit_poisson_derivative_in_counts_matches_closed_form():
    expected = fit_rate(COUNTS).covariance[1] @ np.array([T * 0 + 1, T])
    assert_allclose(jax.grad(lambda y: fit_rate(y).x[1])(COUNTS * 1.0), expected, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_curve_fit_poisson_spots_converge_with_calibrated_errors(dtype):
    solve = jax.jit(jax.vmap(fit_spot))
    with jax.enable_x64(dtype == np.float64):
        truth, counts = generate_spots(4000, 2000, (5, 100))
        fits = solve(counts.astype(dtype)).check()
        assert_allclose(np.std((fits.x - truth) / fits.stderr, axis=0), 1, 0.05)
        counts = generate_spots(4000, 300, (0.1, 0.1))[1]
        fits = jax.device_get(solve(counts.astype(dtype)))
    assert fits.converged.mean() >= 0.999
    means = evaluate_spot(PIXELS, fits.x.T[..., None].astype(float), np)
    assert means.min() > -1e-6

    # Where the maximum lies at a mean of zero, SLSQP with that constraint finds nothing better.
    for i in np.argsort(means.min(axis=1))[:200:40]:

        def compute_cost(p, y=counts[i]):
            return np.sum(scipy.special.kl_div(y, evaluate_spot(PIXELS, p, np).clip(0)))

        constraint = {"type": "ineq", "fun": lambda p: evaluate_spot(PIXELS, p, np)}
        start = fits.x[i] + [0, 0, 0, 0, 0.1]
        best = scipy.optimize.minimize(compute_cost, start, constraints=constraint, tol=1e-12)
        assert abs(compute_cost(fits.x[i].astype(float)) - best.fun) < 1e-3


@pytest.mark.slow
def test_profile_interval_refit_outside_domain_is_continued():
    """Lowering the offset alone makes the last means negative."""

    def evaluate(t, p, xp=jnp):
        return p[0] * xp.exp(-t / p[1]) + p[2]

    def is_covered(y):
        fit = jopt.curve_fit(evaluate, T[::3], y, truth, loss="poisson")
        lower, upper = jopt.profile_interval(evaluate, T[::3], y, fit)
        return (lower < truth) & (truth < upper)

    truth = np.array([100, 1.5, 2])
    counts = np.random.default_rng(0).poisson(evaluate(T[::3], truth, np), (3000, 14))
    assert_allclose(jax.jit(jax.vmap(is_covered))(counts).mean(axis=0), 0.95, atol=0.01)
