"""Gaussian mixtures with full covariances."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
import scipy.stats

import jopt
from benchmarks.harness import Workload
from benchmarks.libraries import gmmx, mixture
from benchmarks.workloads.common import create_variants, jit_batch, limit_batch_size
from reference_problems.nist import DATA
from reference_problems.synthetic_data import generate_clusters, generate_overlapping_clusters

ITERATIONS = 20


def compute_log_likelihood(X, weights, means, covariances):
    """The mean over the rows of X."""
    k, d = len(weights), X.shape[1]
    components = zip(
        np.ravel(weights),
        np.reshape(means, (k, d)),
        np.reshape(covariances, (k, d, d)),
        strict=True,
    )
    joint = [np.log(w) + scipy.stats.multivariate_normal.logpdf(X, m, c) for w, m, c in components]
    return scipy.special.logsumexp(joint, axis=0).mean()


def _get_parameters(fit):
    return fit.weights, fit.means, fit.covariances


def _fit_sklearn(X, k, **settings):
    with warnings.catch_warnings(action="ignore"):
        fit = mixture.GaussianMixture(k, reg_covar=0, random_state=0, **settings).fit(X)
    return fit.weights_, fit.means_, fit.covariances_


def create_steps_workload(n, d, k, quick, dtype=np.float64):
    """Twenty unaccelerated EM steps from one initial point. The likelihoods must agree.

    gmmx works in float32 only, so it is the comparison library for that dtype.
    """
    X, means = generate_clusters(n // 20 if quick else n, d, k, 3)
    init = {
        "weights": np.full(k, 1 / k),
        "means": means + 0.5,
        "covariances": np.array([np.eye(d)] * k),
    }

    @jax.jit
    def fit_jopt(X):
        solver = jopt.FixedPointIteration()
        return _get_parameters(
            jopt.gaussian_mixture(X, k, init=init, solver=solver, max_steps=ITERATIONS, tol=0)
        )

    def fit_sklearn(X):
        return _fit_sklearn(
            np.asarray(X),
            k,
            weights_init=init["weights"],
            means_init=init["means"],
            precisions_init=init["covariances"],
            init_params="random_from_data",
            max_iter=ITERATIONS,
            tol=0,
        )

    @jax.enable_x64(False)
    def fit_gmmx(X):
        model = gmmx.GaussianMixtureModelJax.from_squeezed(**jax.tree.map(np.float32, init))
        fit = gmmx.EMFitter(ITERATIONS, tol=0.0, reg_covar=0.0).fit(X, model).gmm
        return fit.weights.ravel(), fit.means, fit.covariances.values

    expected = compute_log_likelihood(X, *fit_sklearn(X))
    libraries = {"gmmx": [fit_gmmx]} if dtype == np.float32 else {"scikit-learn": [fit_sklearn]}
    accuracy = 1e-4 if dtype == np.float32 else 1e-8

    def is_solved(output):
        actual = compute_log_likelihood(X, *(np.array(a, float) for a in output))
        return abs(actual - expected) < accuracy

    return Workload((jnp.array(X, dtype),), is_solved, [fit_jopt], libraries)


def create_fit_workload(n, d, k, quick, overlaps=False):
    """From each library's own initialization, to within 0.01 of the best total log-likelihood."""
    n = n // 10 if quick else n
    X = generate_overlapping_clusters(n, d, k) if overlaps else generate_clusters(n, d, k, 3)[0]

    def fit(tol, X):
        return _get_parameters(jopt.gaussian_mixture(X, k, tol=tol))

    jopt_variants = [partial(fit, tol) for tol in (None, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)]
    expected = compute_log_likelihood(X, *fit(None, X)) - 0.01 / len(X)
    sklearn_variants = [
        partial(_fit_sklearn, k=k, tol=10.0**-e, max_iter=10**5) for e in range(6, 13)
    ]
    return Workload(
        (X,),
        lambda output: compute_log_likelihood(X, *output) > expected,
        jopt_variants,
        {"scikit-learn": sklearn_variants},
    )


def create_bootstrap_workload(quick):
    """Old Faithful if it is available, and otherwise data of its shape."""
    path = DATA / "mixtures/faithful.csv"
    X = (
        np.loadtxt(path, delimiter=",", skiprows=1)
        if path.exists()
        else generate_clusters(272, 2, 2, 8)[0]
    )
    samples = X[np.random.default_rng(0).integers(len(X), size=(50 if quick else 1000, len(X)))]

    def fit_sklearn(samples, tol):
        fits = [_fit_sklearn(X, 2, tol=tol) for X in np.asarray(samples)]
        return [np.array(parameter) for parameter in zip(*fits, strict=True)]

    def compute_log_likelihoods(output):
        return np.array(
            [compute_log_likelihood(*fit) for fit in zip(samples, *output, strict=True)]
        )

    best = compute_log_likelihoods(fit_sklearn(samples, 1e-10)) - 0.01 / len(X)
    fit_jopt = jax.jit(jax.vmap(lambda X: _get_parameters(jopt.gaussian_mixture(X, 2))))
    sklearn_variants = [partial(fit_sklearn, tol=tol) for tol in (1e-3, 1e-4, 1e-5, 1e-6)]
    return Workload(
        (jnp.array(samples),),
        lambda output: compute_log_likelihoods(output) > best,
        [fit_jopt],
        {"scikit-learn loop": sklearn_variants},
    )


def create_batch_workload(batch_size, quick):
    """Two components in 100 rows of two features, fitted from one initial point."""
    batch_size = limit_batch_size(batch_size, quick)
    X, means = generate_clusters(100 * batch_size, 2, 2, 12)
    samples = X.reshape(batch_size, 100, 2)
    init = {"weights": np.full(2, 0.5), "means": means, "covariances": np.array([np.eye(2)] * 2)}

    def run_e_step(fitted):
        """The mean log-likelihood of each sample, and its responsibilities."""
        weights, means, covariances = (np.array(a, float) for a in fitted)
        z = samples[:, None] - means.reshape(batch_size, 2, 1, 2)
        covariances = covariances.reshape(batch_size, 2, 2, 2)
        scale = np.log(weights.reshape(batch_size, 2)) - np.linalg.slogdet(covariances)[1] / 2
        joint = scale[..., None] - np.sum(z @ np.linalg.inv(covariances) * z, -1) / 2
        return scipy.special.logsumexp(joint, 1).mean(1), scipy.special.softmax(joint, 1)

    best = [np.broadcast_to(a, (batch_size, *a.shape)) for a in init.values()]
    for _ in range(100):  # unaccelerated EM in NumPy, for the reference
        responsibilities = run_e_step(best)[1]
        counts = responsibilities.sum(2, keepdims=True)
        z = samples[:, None] - (centers := responsibilities @ samples / counts)[:, :, None]
        best = counts / 100, centers, (z * (responsibilities / counts)[..., None]).mT @ z

    def fit_gmmx(tol, X):
        model = gmmx.GaussianMixtureModelJax.from_squeezed(**jax.tree.map(jnp.array, init))
        fit = gmmx.EMFitter(1000, tol=tol, reg_covar=0.0).fit(X, model).gmm
        return fit.weights, fit.means, fit.covariances.values

    def fit_jopt(X, **options):
        return _get_parameters(jopt.gaussian_mixture(X, 2, init=init, **options))

    return Workload(
        (jnp.array(samples),),
        lambda output: run_e_step(output)[0] > run_e_step(best)[0] - 1e-4,
        [jit_batch(fit_jopt, batch_size)],
        {} if jax.config.jax_enable_x64 else {"gmmx": create_variants(fit_gmmx, batch_size)},
        solve_one=fit_jopt,
    )


def create_memory_workload(quick):
    """Three steps on ten million rows, for the working memory."""
    X = jax.random.normal(jax.random.key(0), (10**5 if quick else 10**7, 8))
    fit_jopt = jax.jit(lambda X: jopt.gaussian_mixture(X, 16, max_steps=3).log_likelihood)
    return Workload((X,), np.isfinite, [fit_jopt])


WORKLOADS = {
    f"em/steps/{n}x{d}/{k}{suffix}": partial(create_steps_workload, n, d, k, dtype=dtype)
    for n, d, k in [(200_000, 1, 3), (200_000, 8, 8), (50_000, 32, 16)]
    for suffix, dtype in [("", np.float64), ("/float32", np.float32)]
} | {
    "em/fit/20000x1/3": partial(create_fit_workload, 20_000, 1, 3),
    "em/fit/20000x4/4": partial(create_fit_workload, 20_000, 4, 4),
    "em/fit/100000x4/4/overlap": partial(create_fit_workload, 100_000, 4, 4, overlaps=True),
    "em/bootstrap": create_bootstrap_workload,
    "em/memory": create_memory_workload,
}
