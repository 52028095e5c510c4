"""Statistics over batches of ordinary problems."""

import jax
import numpy as np
import pytest

import jopt
from benchmarks import fit_robustness, verification_rate
from reference_problems import fit_models, nist

both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@both_dtypes
@pytest.mark.parametrize(
    "name",
    [
        "decay",
        "peak at 0, noise 0",
        "peak at 0.5, noise 0.5",
        "minimum at (0, 0)",
        "root at (0, 0)",
    ],
)
def test_verification_rate_ordinary_problems_is_below_two_percent(name, dtype):
    assert verification_rate.measure_verification_rate(name, dtype, 500) < 0.02


def test_verification_rate_naive_fits_is_positive(monkeypatch):
    """The positive control of the test above."""
    draw_fits = fit_models.draw_fits
    monkeypatch.setattr(fit_models, "draw_fits", lambda *args, is_naive: draw_fits(*args))
    assert verification_rate.measure_verification_rate("decay", np.float32, 500) > 0.1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n != "decay")) for n in fit_models.MODELS],
)
def test_curve_fit_naive_initial_points_match_or_beat_scipy(name):
    row = fit_robustness.compare_with_scipy(name, 200)
    assert min(row["jopt float32 %"], row["jopt float64 %"]) >= row["SciPy %"]
    assert name != "decay" or min(row["jopt float32 %"], row["jopt float64 %"]) >= 95


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * (n != "MGH10")) for n in nist.MODELS]
)
def test_least_squares_nist_in_any_units_reaches_certified_values(name, data):
    problem, rng = nist.load(name), np.random.default_rng(0)
    initial_points = np.repeat(problem.initial_points, 2, axis=0)
    is_rescaled = np.array([0, 1, 0, 1])
    units = 10 ** (is_rescaled[:, None] * rng.uniform(-6, 6, initial_points.shape))

    def solve(x0, units, factor):
        def compute_residuals(x):
            return factor * (nist.MODELS[name](problem.x, x * units) - problem.y)

        return jopt.least_squares(compute_residuals, x0 / units)

    result = jax.vmap(solve)(initial_points, units, 10 ** (is_rescaled * rng.uniform(-9, 9, 4)))
    np.testing.assert_allclose(result.check().x * units, [problem.certified] * 4, 1e-4)
