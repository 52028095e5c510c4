import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.mixture import GaussianMixture

import jopt
from jopt import Status
from reference_problems.synthetic_data import generate_clusters, generate_overlapping_clusters

pytestmark = pytest.mark.filterwarnings("ignore::jopt.ConvergenceWarning")
X, MEANS = generate_clusters(272, 2, 2, 8)
ONES = np.ones(len(X))


def fit_gmm(X, weights=ONES):
    """Always pass weights, so that the tests share a compilation."""
    return jopt.gaussian_mixture(X, 2, sample_weight=weights)


def test_mixtures_published_data_match_reference_fits(data):
    faithful = pd.read_csv(data / "mixtures/faithful.csv")
    bivariate = fit_gmm(faithful).check()
    assert_allclose(bivariate.log_likelihood, -1130.26396018, 1e-10)
    assert_allclose(bivariate.means, [[2.036388, 54.478516], [4.289662, 79.968115]], 1e-6)
    waiting = jopt.gaussian_mixture(faithful.waiting, 2, covariance_type="tied").check()
    assert_allclose(
        [waiting.log_likelihood, waiting.covariances.item() ** 0.5], [-1034.00176036, 5.86909], 1e-6
    )

    deaths, days = np.loadtxt(data / "mixtures/hasselblad_deaths.csv", delimiter=",", skiprows=1).T
    init = {
        "weights": [0.44629444987719813, 0.55370555012280187],
        "rates": [5.3433980730263855, 0.8713512982686988],
    }
    notices = jopt.poisson_mixture(deaths, 2, sample_weight=days, init=init).check()
    assert_allclose(
        [notices.weights[1], *notices.rates],
        [0.6401146029910, 1.2560951012662, 2.6634043566619],
        1e-6,
    )
    assert_allclose(notices.log_likelihood, -1989.94585988296, 1e-12)
    assert notices.steps + 1 <= 100


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_gaussian_mixture_unaccelerated_steps_match_sklearn(covariance_type):
    """With more rows than a chunk holds, and not a multiple of it."""
    rows, means = generate_clusters(20_011, 3, 4, 3)
    rows, means = rows * [1, 5, 0.2] + 10, means[np.argsort(means[:, 0])] * [1, 5, 0.2] + 10
    identity = {
        "full": np.array([np.eye(3)] * 4),
        "tied": np.eye(3),
        "diag": np.ones((4, 3)),
        "spherical": np.ones(4),
    }[covariance_type]
    weights, options = (
        [0.1, 0.2, 0.3, 0.4],
        {"covariance_type": covariance_type, "reg_covar": 1e-3, "tol": 0},
    )
    init = {"weights": weights, "means": means, "covariances": 2 * identity}
    actual = jopt.gaussian_mixture(
        rows, 4, init=init, solver=jopt.FixedPointIteration(), max_steps=3, **options
    )
    reference = GaussianMixture(
        4,
        weights_init=weights,
        means_init=means,
        precisions_init=identity / 2,
        max_iter=3,
        **options,
    ).fit(rows)
    order = np.argsort(reference.means_[:, 0])
    assert_allclose(actual.weights, reference.weights_[order], 1e-9)
    assert_allclose(actual.means, reference.means_[order], 1e-9)
    assert_allclose(
        actual.covariances,
        reference.covariances_[... if covariance_type == "tied" else order],
        1e-8,
    )
    assert_allclose([actual.bic, actual.aic], [reference.bic(rows), reference.aic(rows)], 1e-10)
    assert_allclose(actual.log_prob(rows[:9]), reference.score_samples(rows[:9]), 1e-9)
    assert_allclose(
        actual.predict_proba(rows[:9]), reference.predict_proba(rows[:9])[:, order], 1e-7
    )


def test_gaussian_mixture_rescaled_or_weighted_data_give_equivalent_fit():
    base, scale, shift = fit_gmm(X).check(), np.array([1e-9, 1e7]), np.array([1e-3, -1e12])
    rescaled = fit_gmm(X * scale + shift).check()
    assert_allclose((rescaled.means - shift) / scale, base.means, 1e-6)
    assert_allclose(rescaled.covariances / scale / scale[:, None], base.covariances, 1e-6)
    assert_array_equal(rescaled.predict(X * scale + shift), base.predict(X))

    copies = np.tile([2, 0, 1, 1], len(X) // 4)
    weighted, repeated = fit_gmm(X, copies), fit_gmm(np.repeat(X, copies, axis=0))
    assert_allclose(
        [weighted.bic, *weighted.means.ravel()], [repeated.bic, *repeated.means.ravel()], 1e-6
    )


def test_gaussian_mixture_float32_with_large_offset_is_accurate():
    shifted = fit_gmm((X + 1e4).astype(np.float32)).check()
    assert shifted.means.dtype == np.float32
    assert_allclose(shifted.covariances, fit_gmm(X).covariances, 5e-3, 2e-3)
    pair = jopt.gaussian_mixture(np.float32([0, 9999]), 2, covariance_type="spherical").check()
    assert_allclose(pair.means[:, 0], [0, 9999], atol=1e-3)
    assert np.all(pair.covariances > 0) and pair.collapsed.all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gaussian_mixture_degenerate_columns_converge(dtype):
    def solve(*columns):
        return fit_gmm(np.column_stack(columns).astype(dtype)).check()

    constant, collinear = solve(X[:, 0], 0.1 * ONES), solve(X[:, 0], 3 * X[:, 0])
    assert_allclose(constant.means[:, 1], 0.1, 1e-6)
    assert_allclose(constant.means[:, 0], collinear.means[:, 0], 1e-2)
    assert not constant.collapsed.any() and collinear.collapsed.all()
    assert_allclose(solve(ONES, ONES).means, 1)
    # Tight clusters far apart are not collapsed, and keep their variances.
    separated = X[:, 0] - X[:, 0].mean() + 1e4 * (np.arange(len(X)) % 2)
    tight = solve(separated, X[:, 1])
    assert_allclose(tight.covariances[:, 0, 0], [separated[::2].var(), separated[1::2].var()], 1e-3)


def test_mixtures_invalid_input_is_reported():
    X_with_nan, negative = X.copy(), ONES.copy()
    X_with_nan[5, 1], negative[5] = np.nan, -1
    for result, cause in (
        (fit_gmm(X_with_nan), "X contains a NaN"),
        (fit_gmm(X, negative), "sample_weight"),
        (fit_gmm(X, 0 * ONES), "sample_weight"),
        (jopt.poisson_mixture([3, -1, 2], 1), "negative"),
    ):
        assert result.status == Status.INVALID_INPUT and cause in result.message
    for arguments, options, match in [
        ((X[:2], 3), {}, "only 2 rows"),
        ((X, 2), {"covariance_type": "round"}, "covariance_type must be"),
        ((X, 2), {"sample_weight": [1, 2]}, "sample_weight must have shape"),
        ((X, 2), {"init": {"means": np.ones((3, 2))}}, "means must have shape"),
        ((X, 2), {"max_iter": 3}, "no option 'max_iter'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=match):
            jopt.gaussian_mixture(*arguments, **options)


@pytest.mark.slow
def test_gaussian_mixture_slow_contraction_has_error_near_tol():
    """The clusters overlap, so each EM step is about a hundredth of the remaining error."""
    rows, means = generate_clusters(200, 2, 2, 3)
    init = {"weights": np.ones(2), "means": means, "covariances": np.array([np.eye(2)] * 2)}
    exact, loose = (jopt.gaussian_mixture(rows, 2, init=init, tol=tol) for tol in (1e-13, 1e-6))
    assert_allclose(loose.means, exact.means, rtol=0, atol=1.5e-6)
    start = {
        "weights": exact.weights,
        "means": exact.means + 1e-6,
        "covariances": exact.covariances,
    }
    assert jopt.gaussian_mixture(rows, 2, init=start, tol=1e-5).steps > 0


@pytest.mark.slow
def test_gaussian_mixture_large_overlapping_fit_converges_in_few_monotone_steps():
    """SQUAREM takes over 300 steps. With `reg_covar`, the fixed point is not the maximum."""
    rows = generate_overlapping_clusters(10_000, 4, 4)
    plain, regularized = (
        jopt.gaussian_mixture(rows, 4, reg_covar=reg_covar, max_steps=120, history=True).check()
        for reg_covar in (0.0, 1e-3)
    )
    assert np.all(np.diff(plain.history.value[: plain.steps + 1]) > -1e-9)
    responsibilities = np.array(regularized.predict_proba(rows)).T
    expected = [np.cov(rows.T, aweights=r, ddof=0) + 1e-3 * np.eye(4) for r in responsibilities]
    assert_allclose(regularized.covariances, expected, atol=1e-7)


def test_gaussian_mixture_empty_component_leaves_others_unchanged():
    result = jopt.gaussian_mixture(X, 3, init={"means": [*MEANS, [1e4, 0]]}).check()
    assert_allclose(result.weights, [*fit_gmm(X).weights, 0], 1e-6)


def test_gaussian_mixture_restarts_prefer_uncollapsed_run():
    rows = np.append(X[:60, 0], [X[:60, 0].max() + 0.8] * 2)
    key = jax.random.key(1)
    runs = jax.vmap(lambda key: jopt.gaussian_mixture(rows, 3, key=key))(jax.random.split(key, 24))
    best, is_uncollapsed = (
        jopt.gaussian_mixture(rows, 3, key=key, n_init=24).check(),
        ~runs.collapsed.any(axis=1),
    )
    assert is_uncollapsed.any() and not is_uncollapsed.all()
    assert_allclose(best.log_likelihood, runs.log_likelihood[is_uncollapsed].max())
    assert_allclose(best.log_prob(rows).sum(), best.log_likelihood)


def test_gaussian_mixture_stderr_and_samples_match_theory():
    """Clusters far apart have the errors of separate samples."""
    rows = (
        np.random.default_rng(0).normal(size=X.shape)
        + np.where(np.arange(len(X)) < 72, 0, 50)[:, None]
    )
    result, counts = fit_gmm(rows), np.array([[72], [200]])
    errors, variances = result.stderr(rows), np.diagonal(result.covariances, axis1=1, axis2=2)
    assert_allclose(errors["weights"], (72 * 200 / 272**3) ** 0.5, 1e-6)
    assert_allclose(errors["means"], np.sqrt(variances / counts), 1e-6)
    assert_allclose(
        np.diagonal(errors["covariances"], axis1=1, axis2=2), variances * np.sqrt(2 / counts), 1e-6
    )

    samples, labels = map(
        np.array, fit_gmm(X).sample(jax.random.key(0), 50_000, return_labels=True)
    )
    assert_allclose(
        [labels.mean(), *samples[labels == 1].mean(0)],
        [fit_gmm(X).weights[1], *fit_gmm(X).means[1]],
        atol=0.03,
    )
    assert_allclose(np.cov(samples[labels == 1].T), fit_gmm(X).covariances[1], atol=0.05)


@pytest.mark.slow
def test_gaussian_mixture_batch_with_nan_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    rows, weights = generate_clusters(9001, 2, 2, 6)[0], rng.uniform(0.5, 1.5, (3, 9001))
    weights[1, 0] = np.nan
    directions = rng.normal(size=rows.shape), rng.normal(size=weights.shape)

    @jax.jit
    @jax.value_and_grad
    def compute_loss(t):
        def sum_fields(weights):
            result = jopt.gaussian_mixture(
                rows + t * directions[0], 2, sample_weight=weights, tol=1e-12
            )
            parts = result.means, result.covariances, result.weights[0], result.log_likelihood / 1e4
            return sum(jnp.sum(jnp.where(result.converged, part, 0)) for part in parts)

        return jnp.sum(jax.vmap(sum_fields)(weights + t * directions[1]))

    assert_allclose(
        compute_loss(0.0)[1], (compute_loss(1e-4)[0] - compute_loss(-1e-4)[0]) / 2e-4, 1e-5
    )


def test_poisson_mixture_zero_inflated_columns_match_scipy():
    rng = np.random.default_rng(0)
    counts = rng.poisson([4, 9], (400, 2)) * (np.arange(400) >= 100)[:, None]
    result = jopt.poisson_mixture(counts, 2).check()
    assert_allclose(result.rates, [[0, 0], counts[100:].mean(0)], 1e-4, 1e-12)
    density = (
        scipy.stats.poisson.pmf(counts[:, None], np.array(result.rates)).prod(-1) @ result.weights
    )
    assert_allclose(
        [*result.log_prob(counts), result.log_likelihood], [*np.log(density), np.log(density).sum()]
    )


@pytest.mark.slow
def test_gaussian_mixture_overlapping_float32_fits_reach_maxima():
    """Without repeated passes of the test, 1% end near a saddle; without restarts, the last 4."""
    rng, n = np.random.default_rng(0), 10_000
    means = np.take_along_axis(1.2 * rng.normal(size=(n, 3)), rng.integers(3, size=(n, 300)), 1)
    rows = (means + rng.normal(size=means.shape)).astype(np.float32)
    rows = rows[[*range(600), 641, 734, 5396, 6032]]
    fits = jax.vmap(lambda x: jopt.gaussian_mixture(x, 3))(rows).check()
    refined = jax.vmap(lambda x, fit: jopt.gaussian_mixture(x, 3, init=fit))(
        rows.astype(float), fits
    )
    gains = (refined.log_likelihood - fits.log_likelihood)[~fits.collapsed.any(axis=1)]
    assert gains.size > 550 and np.sum(gains > 0.01) <= 1
