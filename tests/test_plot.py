import matplotlib
import numpy as np
from numpy.testing import assert_allclose

import jopt
from reference_problems.synthetic_data import generate_clusters, generate_regression_data

matplotlib.use("agg")


def test_plot_mixture_and_convergence_match_fit():
    X = generate_clusters(100, 2, 2, 8)[0]
    fit = jopt.gaussian_mixture(X, 2, covariance_type="diag", history=True)
    outer = jopt.plot.mixture(fit, X).patches[1]
    assert_allclose(
        [*outer.center, outer.width * outer.height],
        [*fit.means[0], 16 * fit.covariances[0].prod() ** 0.5],
    )
    (line,) = jopt.plot.convergence({"SQUAREM": fit}).lines
    assert len(line.get_ydata()) == fit.steps + 1

    incomplete = np.ma.masked_greater(np.append(X[:, 0], 1e9), 1e8)
    axes = jopt.plot.mixture(jopt.gaussian_mixture(X[:, 0], 2), incomplete)
    grid, density = axes.lines[-1].get_data()
    assert_allclose(np.trapezoid(density, grid), 1, 0.02)


def test_plot_path_and_cross_validation_match_fit():
    fit = jopt.lasso_cv(*generate_regression_data(60, 12), 20)
    assert len(jopt.plot.path(fit.path).lines) == fit.path.coef.any(axis=0).sum()
    assert jopt.plot.cross_validation(fit).lines[1].get_xdata()[0] == fit.alpha


def test_plot_fit_draws_bands_and_scaled_residuals():
    def evaluate(t, p):
        return p * t

    t, y = [1.0, 2, 3], np.ma.array([2.5, 4, 99], mask=[0, 0, 1])
    fit = jopt.curve_fit(evaluate, t, y, 1, sigma=0.5)
    top, bottom = jopt.plot.fit(evaluate, t, y, fit, sigma=0.5)
    assert_allclose(bottom.lines[0].get_ydata(), [0.8, -0.4])
    highest = top.collections[1].get_paths()[0].vertices[:, 1].max()
    assert_allclose(highest, 2 * fit.confidence_interval()[1])
