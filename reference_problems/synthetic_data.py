"""Seeded data for QPs, mixtures and regression."""

import numpy as np
import scipy.signal


def generate_qps(n, batch_size):
    """n/5 equalities and n inequalities, of which about a third are active; and the solution."""
    rng, shape = np.random.default_rng(n), () if batch_size is None else (batch_size,)
    factor, A, G = (rng.normal(size=(*shape, rows, n)) / n**0.5 for rows in (n, n // 5, n))
    P, x = factor @ factor.mT + 0.1 * np.eye(n), rng.normal(size=(*shape, n))
    active = np.arange(n) < rng.integers(0, 2 * n // 3 + 1, (*shape, 1))
    y, slack = rng.uniform(0.1, 1, (2, *shape, n)) * np.stack([active, ~active])
    nu = rng.normal(size=(*shape, n // 5))
    q = -(np.matvec(P, x) + np.vecmat(y, G) + np.vecmat(nu, A))
    return (P, q, A, np.matvec(A, x), G, np.matvec(G, x) + slack), x, active


def generate_clusters(n, d, k, separation):
    """Rows, and the true means. Each component has its own covariance."""
    rng = np.random.default_rng(0)
    means = (
        separation * rng.normal(size=(k, d)) / d**0.5
        if d > 1
        else separation * np.arange(k)[:, None] / 2
    )
    labels, X = rng.integers(k, size=n), rng.normal(size=(n, d))
    for j in range(k):
        X[labels == j] = means[j] + X[labels == j] @ (
            np.eye(d) + 0.2 * rng.normal(size=(d, d)) / d**0.5
        )
    return X, means


def generate_overlapping_clusters(n, d, k):
    """Rows of unit variance around means whose standard deviation is 1.2."""
    rng = np.random.default_rng(1)
    return rng.normal(size=(n, d)) + 1.2 * rng.normal(size=(k, d))[rng.integers(k, size=n)]


def generate_regression_data(n, p, seed=0):
    """Adjacent columns have a correlation of 0.6, and the true coefficients are sparse."""
    rng = np.random.default_rng(seed)
    X = scipy.signal.lfilter([0.8], [1, -0.6], rng.normal(size=(n, p)), axis=1)
    count = max(min(n // 10, p // 5), 1)
    signal = X[:, rng.choice(p, count, replace=False)] @ rng.normal(size=count)
    y = signal + signal.std() / 3 * rng.normal(size=n)
    X -= X.mean(0)
    return X, y - y.mean()
