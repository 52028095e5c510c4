"""Mixtures of data with missing entries."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax

import jopt
from jopt import Status
from jopt.models.mixtures.conditioning import condition_on_observed, sum_covariances
from jopt.models.mixtures.quasi_newton import QuasiNewtonEM
from reference_problems.synthetic_data import generate_clusters

pytestmark = pytest.mark.filterwarnings("ignore::jopt.ConvergenceWarning")


def generate_incomplete_clusters(n, d):
    """30% of the entries are missing. Those hold NaN, an infinity or a huge number."""
    rng, X = np.random.default_rng(1), generate_clusters(n, d, 2, 10)[0] + 10
    mask = rng.random(X.shape) > 0.3
    return np.where(mask, X, rng.choice([np.nan, np.inf, -1e300], X.shape)), mask


X, MASK = generate_incomplete_clusters(200, 3)


def compute_log_joint(X, mask, weights, means, covariances):
    """By the marginal distribution of each pattern of observed entries."""
    log_joint = np.tile(np.log(weights), (len(X), 1))
    for pattern in filter(np.any, np.unique(mask, axis=0)):
        is_selected = np.all(mask == pattern, axis=1)
        residuals = X[is_selected][:, pattern] - means[:, None, pattern]
        blocks = covariances[:, pattern][:, :, pattern]
        squares = np.sum(residuals @ np.linalg.inv(blocks) * residuals, axis=2)
        log_joint[is_selected] -= (squares.T + np.linalg.slogdet(2 * np.pi * blocks)[1]) / 2
    return log_joint


def unpack_parameters(x, covariance_type):
    """The weights, means and covariance matrices of two components in three dimensions."""
    if covariance_type in ("full", "tied"):
        factors = np.zeros((x[7:].size // 6, 3, 3))
        factors[:, *np.tril_indices(3)] = x[7:].reshape(-1, 6)
        factors += np.eye(3)
    else:
        factors = (1 + x[7:].reshape(2, -1, 1)) * np.eye(3)
    covariances = np.broadcast_to(factors @ factors.mT, (2, 3, 3))
    return softmax([0, x[0]]), x[1:7].reshape(2, 3), covariances


@pytest.mark.slow
@pytest.mark.parametrize(
    "covariance_type, entry_count, solver",
    [
        ("full", 12, jopt.SQUAREM()),
        ("full", 12, QuasiNewtonEM()),
        ("tied", 6, QuasiNewtonEM()),
        ("diag", 6, QuasiNewtonEM()),
        ("spherical", 2, jopt.SQUAREM()),
    ],
)
def test_gaussian_mixture_masked_fit_is_monotone_and_matches_scipy(
    covariance_type, entry_count, solver
):
    def compute_cost(x):
        log_joint = compute_log_joint(X, MASK, *unpack_parameters(x, covariance_type))
        return -np.sum(logsumexp(log_joint, axis=1))

    options = {"covariance_type": covariance_type, "solver": solver, "max_steps": 200}
    fit = jopt.gaussian_mixture(X, 2, mask=MASK, history=True, **options).check()
    assert fit.steps > 5 and np.all(np.diff(fit.history.value[: fit.steps + 1]) > -1e-10)

    true_means = generate_clusters(200, 3, 2, 10)[1] + 10
    x0 = [0, *true_means.ravel(), *np.zeros(entry_count)]
    reference = scipy.optimize.minimize(compute_cost, x0, tol=1e-4)
    weights, means, covariances = unpack_parameters(reference.x, covariance_type)
    order = np.argsort(means[:, 0])
    weights, means, covariances = weights[order], means[order], covariances[order]
    expected_covariances = {
        "full": covariances,
        "tied": covariances[0],
        "diag": np.diagonal(covariances, axis1=1, axis2=2),
        "spherical": covariances[:, 0, 0],
    }
    assert_allclose(fit.log_likelihood, -reference.fun, 1e-11)
    assert_allclose([*fit.weights, *fit.means.ravel()], [*weights, *means.ravel()], atol=1e-5)
    assert_allclose(fit.covariances, expected_covariances[covariance_type], atol=2e-5)


@pytest.mark.parametrize("d, factor_count", [(5, 2), (17, 2), (17, 1)])
def test_condition_on_observed_matches_pseudoinverse(d, factor_count):
    """With 5 features by Gram-Schmidt, and with 17 by LAPACK."""
    rng = np.random.default_rng(0)
    factors = np.tril(rng.normal(size=(factor_count, d, d)) / 9) + np.eye(d)
    residuals, mask, weights = (
        rng.normal(size=(2, d, 4)),
        rng.random((d, 4)) > 0.3,
        rng.random((2, 4)),
    )

    @jax.jit
    def compute_moments(factors, residuals, mask):
        z_mean, basis, log_density = condition_on_observed(factors, residuals, mask * 1.0)
        return z_mean.mT, sum_covariances(basis, weights), log_density

    z_mean, covariance, log_density = compute_moments(factors, residuals, mask)
    observed = factors[:, None] * mask.T[..., None]
    inverse = np.linalg.pinv(observed, 1e-10)
    expected_mean = np.matvec(inverse, residuals.mT)
    assert_allclose(z_mean, expected_mean, atol=1e-12)
    expected_covariances = (np.eye(d) - inverse @ observed) * weights[..., None, None]
    assert_allclose(covariance, expected_covariances.sum(axis=1), atol=1e-12)
    log_determinant = np.linalg.slogdet(observed @ observed.mT + np.eye(d) * ~mask.T[:, None])[1]
    assert_allclose(log_density, -(np.sum(expected_mean**2, axis=2) + log_determinant) / 2)


def test_gaussian_mixture_incomplete_rows_have_marginal_densities():
    fit = jopt.gaussian_mixture(X, 2, mask=MASK).check()
    log_joint = compute_log_joint(
        X, MASK, *map(np.array, (fit.weights, fit.means, fit.covariances))
    )
    assert_allclose(fit.log_prob(X, mask=MASK), logsumexp(log_joint, axis=1), atol=1e-12)
    assert_allclose(fit.predict_proba(np.ma.array(X, mask=~MASK)), softmax(log_joint, axis=1))
    assert_array_equal(fit.predict(jnp.array(X), mask=MASK), log_joint.argmax(axis=1))
    row_count = MASK.any(axis=1).sum()
    assert row_count < len(X)
    assert_allclose(fit.bic, 19 * np.log(row_count) - 2 * logsumexp(log_joint, axis=1).sum())


def test_gaussian_mixture_missing_entries_of_containers_combine_with_mask():
    expected, is_even = jopt.gaussian_mixture(X, 2, mask=MASK), np.indices(X.shape)[0] % 2 == 0
    frame = pd.DataFrame(np.where(MASK | is_even, X, np.nan), columns=list("abc"))
    for data in np.ma.array(X, mask=~MASK & ~is_even), frame:
        fit = jopt.gaussian_mixture(data, 2, mask=MASK | ~is_even)
        assert_array_equal(fit.covariances, expected.covariances)
    reversed_densities = fit.log_prob(frame[list("cba")], mask=MASK[:, ::-1])
    assert_array_equal(reversed_densities, expected.log_prob(X, mask=MASK))


def test_gaussian_mixture_invalid_mask_is_reported():
    without_column = MASK & [True, False, True]
    for data, mask, match in [
        (X, without_column, "no observed entry in column 1"),
        (pd.DataFrame(X, columns=list("abc")).where(without_column), None, "in column 'b'"),
        (X, MASK[:, 0], r"mask must have the shape of X, \(200, 3\), got \(200,\)"),
        (X, MASK * 1.0, "mask must contain booleans"),
        (X, np.indices(X.shape)[0] == 0, "only 1 rows with an observed entry"),
    ]:
        with pytest.raises((TypeError, ValueError), match=match):
            jopt.gaussian_mixture(data, 2, mask=mask)
    fit = jopt.gaussian_mixture(X, 2, mask=MASK | np.isnan(X))
    assert fit.status == Status.INVALID_INPUT and "mask=" in fit.message


@pytest.mark.slow
def test_gaussian_mixture_empty_rows_and_missing_weights_equal_deleted_rows():
    is_kept, weights = MASK.any(axis=1) & (np.arange(len(X)) != 4), np.linspace(1, 2, len(X))
    options = {"n_components": 2, "n_init": 3}
    fit = jopt.gaussian_mixture(
        X, mask=MASK, sample_weight=np.ma.masked_equal(weights, weights[4]), **options
    ).check()
    expected = jopt.gaussian_mixture(
        X[is_kept], mask=MASK[is_kept], sample_weight=weights[is_kept], **options
    )
    assert_allclose([fit.bic, *fit.means.ravel()], [expected.bic, *expected.means.ravel()], 1e-7)


@pytest.mark.slow
def test_gaussian_mixture_masked_stderr_matches_finite_difference_information():
    def compute_cost(x):
        return -logsumexp(compute_log_joint(X, MASK, *unpack_parameters(x, "tied")), axis=1).sum()

    fit = jopt.gaussian_mixture(X, 2, mask=MASK, covariance_type="tied").check()
    factor = np.linalg.cholesky(fit.covariances) - np.eye(3)
    log_odds = np.log(fit.weights[1] / fit.weights[0])
    x = np.array([log_odds, *fit.means.ravel(), *factor[np.tril_indices(3)]])
    information = scipy.optimize.approx_fprime(
        x, lambda x: scipy.optimize.approx_fprime(x, compute_cost, 1e-4), 1e-4
    )
    expected = np.sqrt(np.diag(np.linalg.inv(information)))[1:7]
    assert_allclose(fit.stderr(X, mask=MASK)["means"].ravel(), expected, 1e-3)


@pytest.mark.slow
def test_gaussian_mixture_batch_of_masks_gradient_matches_finite_differences():
    """With more rows than a chunk holds. The second mask leaves a column empty."""
    rng, (X, mask) = np.random.default_rng(0), generate_incomplete_clusters(9001, 2)
    masks = np.stack([mask, mask & [True, False], mask & (rng.random(X.shape) > 0.1)])
    weights = rng.uniform(0.5, 1.5, len(X))

    @jax.jit
    @lambda f: jax.value_and_grad(f, (0, 1), has_aux=True)
    def compute_loss(X, weights):
        fits = jax.vmap(
            lambda mask: jopt.gaussian_mixture(X, 2, mask=mask, sample_weight=weights, tol=1e-12)
        )(masks)
        parts = fits.means.T, fits.covariances.T, fits.bic / 1e4
        return sum(jnp.sum(jnp.where(fits.converged, part, 0)) for part in parts), fits

    (_, fits), (by_entry, by_weight) = compute_loss(X, weights)
    assert fits.converged.tolist() == [True, False, True] and "no observed entry" in fits.message
    assert not by_entry[~mask].any() and not by_weight[~mask.any(axis=1)].any()
    entry_step, weight_step = 1e-4 * rng.normal(size=X.shape), 1e-4 * rng.normal(size=len(X))
    above, below = (
        compute_loss(X + sign * entry_step, weights + sign * weight_step)[0][0] for sign in (1, -1)
    )
    change = np.vdot(by_entry, entry_step) + by_weight @ weight_step
    assert_allclose(change, (above - below) / 2, 1e-5)


@pytest.mark.slow
def test_gaussian_mixture_masked_float32_and_promoted_fits_match_float64():
    expected = jopt.gaussian_mixture(X, 2, mask=MASK)
    with jax.enable_x64(False), np.errstate(over="ignore"):
        promoted = jopt.gaussian_mixture(X, 2, mask=MASK).check()
        single = jopt.gaussian_mixture(
            X.astype(np.float32), 2, mask=MASK, init={"means": np.float32(expected.means)}
        ).check()
    assert promoted.means.dtype == single.means.dtype == np.float32
    assert_allclose(promoted.covariances, expected.covariances, 1e-6)
    assert_allclose(single.covariances, expected.covariances, atol=5e-4)


def test_gaussian_mixture_masked_degenerate_columns_converge():
    x, y = generate_clusters(200, 2, 2, 8)[0].T
    constant, collinear = (
        jopt.gaussian_mixture(np.column_stack([x, column, y]), 2, mask=MASK).check()
        for column in (np.full_like(x, 0.1), 3 * x)
    )
    assert_allclose(constant.means[:, 1], 0.1)
    assert_allclose(collinear.means[:, 1], 3 * collinear.means[:, 0], 1e-6)
    assert not constant.collapsed.any() and collinear.collapsed.all()


def test_poisson_mixture_masked_fit_matches_marginal_likelihood():
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.array([[2, 9, 4], [7, 3, 1]])[rng.integers(2, size=len(MASK))])
    fit = jopt.poisson_mixture(np.where(MASK, counts, -1), 2, mask=MASK).check()
    terms = scipy.stats.poisson.logpmf(counts[:, None], np.array(fit.rates)) * MASK[:, None]
    log_joint = terms.sum(axis=2) + np.log(fit.weights)
    assert_allclose(fit.log_likelihood, logsumexp(log_joint, axis=1).sum())
    responsibilities = softmax(log_joint, axis=1).T
    assert_allclose(fit.rates, responsibilities @ (counts * MASK) / (responsibilities @ MASK), 1e-6)
