"""Generated data for the models, as in `generated`. NumPy checks the optimality conditions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

import jopt
from reference_problems.generated import Family, ProblemBatch


def _draw_design_matrix(rng, count, precision, X):
    """X with a repeated row, in other units and about another origin, with weights."""
    n, p = X.shape[1:]
    X[:, 0] = X[:, 1]
    origin = (rng.random((count, 1, p)) < 0.3) * 10 ** rng.uniform(
        0, 1.5 * precision, (count, 1, p)
    )
    units = 10 ** rng.uniform(-3, 3, (count, p))
    weights = rng.choice([0, 1, 1, 1, 1, 1, 2, 3.5], (count, n))
    return {"X": (X + origin) * units[:, None], "units": units, "weights": weights}


def _draw_regression(n, p, kind, rng, count, precision):
    """A twentieth have a repeated column, and as many a constant one."""
    X = rng.normal(size=(count, n, p)) + rng.normal(size=(count, n, 1)) * rng.random((count, 1, 1))
    y = np.matvec(X[..., :3], rng.normal(size=(count, 3))) + rng.normal(size=(count, n)) / 3
    data, has_repeated_column, is_degenerate = (
        _draw_design_matrix(rng, count, precision, X),
        *(rng.random((2, count)) < 0.05),
    )
    data["X"][has_repeated_column, :, 0], data["units"][has_repeated_column, 0] = (
        data["X"][has_repeated_column, :, 1],
        data["units"][has_repeated_column, 1],
    )
    data["X"][is_degenerate, :, 2] = data["X"][is_degenerate, :1, 2]
    data["scale"] = 10 ** rng.uniform(-6, 6, count)
    data["y"] = (y + rng.choice([0, 10], (count, 1))) * data["scale"][:, None]
    data["alpha"] = 10 ** rng.uniform(-2.5, 0, count)
    data["direction"] = rng.normal(size=(count, n))

    def measure_error(d, x):
        """Of the coefficients, which the penalty that they were fitted at follows."""
        w, alpha = x[:, :-1], x[:, -1:]
        fractions = d["weights"] / d["weights"].sum(1, keepdims=True)
        X, y = d["X"] / d["units"][:, None], d["y"] / d["scale"][:, None]
        X = X - np.vecmat(fractions, X)[:, None]
        correlation = np.vecmat(fractions * (y - np.matvec(X, w)), X)
        if kind == "ridge":
            shrinkage = alpha * w / d["units"] ** 2 / d["weights"].sum(1, keepdims=True)
            return np.abs(correlation - shrinkage).max(1)
        at_zero = abs(correlation)
        if kind == "net":  # half of each penalty, and no negative coefficient
            alpha, at_zero = alpha / 2, correlation
            correlation = np.where(
                w < 0, np.inf, correlation - alpha * w * d["scale"][:, None] / d["units"]
            )
        return np.where(w == 0, at_zero - alpha, abs(correlation - alpha * np.sign(w))).max(1)

    return ProblemBatch(data, ~has_repeated_column, measure_error)


def _perturb_data(t, d):
    """X, y and the sample weights."""
    in_y, weights = jnp.isinf(d["nonfinite"]), d["weights"] * (1 + t * d["direction"][::-1])
    X = d["X"].at[0, 0].add(jnp.where(in_y, 0, d["nonfinite"]))
    return X, d["y"] + d["scale"] * t * d["direction"] + jnp.where(in_y, d["nonfinite"], 0), weights


def _fit_ridge(t, d):
    X, y, weights = _perturb_data(t, d)
    fit = jopt.ridge(X, y, d["alpha"], sample_weight=weights)
    return jnp.append(fit.coef * d["units"] / d["scale"], fit.alpha), fit


def _fit_lasso(model, t, d):
    X, y, weights = _perturb_data(t, d)
    fit = model(X, y, d["alpha"] * d["scale"], sample_weight=weights, penalty_weights=d["units"])
    return jnp.append(fit.coef * d["units"], fit.alpha) / d["scale"], fit


def _create_unsorted_alphas(alpha):
    return jnp.stack([4 * alpha, alpha, 16 * alpha])


def _fit_path_end(X, y, alpha, **options):
    return jax.tree.map(
        lambda a: a[1], jopt.lasso_path(X, y, _create_unsorted_alphas(alpha), **options)
    )


def _fit_cross_validated(X, y, alpha, **options):
    return jopt.lasso_cv(X, y, _create_unsorted_alphas(alpha), folds=3, **options)


def _create_lasso_family(n, p, model, kind="lasso"):
    return Family(partial(_draw_regression, n, p, kind), partial(_fit_lasso, model))


def _draw_gaussians(rng, count, precision):
    """Two components in two features, from three to eight standard deviations apart."""
    labels = rng.random((count, 120, 1)) < rng.uniform(0.3, 0.7, (count, 1, 1))
    X = rng.normal(size=(count, 120, 2)) * (1 + labels * rng.uniform(-0.5, 0.5, (count, 1, 2)))
    data = _draw_design_matrix(
        rng, count, precision, X + labels * rng.uniform(3, 8, (count, 1, 1)) / 2**0.5
    )
    data["direction"] = rng.normal(size=X.shape)

    def measure_error(d, x):
        """What one step of plain EM changes, beyond the rounding of the data."""
        X, (mixing, means, covariances) = d["X"] / d["units"][:, None], np.split(x, [2, 6], 1)
        means, covariances = (
            means.reshape(-1, 2, 2),
            np.nan_to_num(covariances.reshape(-1, 2, 2, 2)),
        )
        z = X[:, None] - means[:, :, None]
        scale = np.log(mixing) - np.linalg.slogdet(covariances)[1] / 2
        joint = scale[..., None] - np.sum(z @ np.linalg.pinv(covariances) * z, -1) / 2
        fractions = softmax(joint, 1) * (d["weights"] / d["weights"].sum(1, keepdims=True))[:, None]
        second = (z * fractions[..., None]).mT @ z - mixing[..., None, None] * covariances
        changes = fractions.sum(2) - mixing, np.vecmat(fractions, z), second
        return np.max([np.abs(change).reshape(len(x), -1).max(1) for change in changes], 0)

    return ProblemBatch(data, np.ones(count, bool), measure_error)


def _fit_gaussian_mixture(t, d):
    X, units = d["X"] + t * d["direction"] * d["units"] + d["nonfinite"], d["units"]
    fit = jopt.gaussian_mixture(X, 2, sample_weight=d["weights"])
    parts = fit.weights, fit.means / units, fit.covariances / units / units[:, None]
    return jnp.concatenate([part.ravel() for part in parts]), fit


def _estimate_standard_deviation(d):
    return (1 + d["counts"].mean(-1)) ** 0.5


def _draw_counts(rng, count, precision):
    """From two rates, the larger at least three standard deviations above the smaller."""
    low = 10 ** rng.uniform(-0.5, 3, (count, 1))
    high = low + rng.uniform(3, 8, (count, 1)) * np.sqrt(low + 3)
    counts = rng.poisson(np.where(rng.random((count, 80)) < 0.4, low, high))
    data = {"counts": counts, "weights": rng.choice([1, 1, 2, 3.5], counts.shape)}
    data["direction"] = rng.normal(size=counts.shape)

    def measure_error(d, x):
        mixing, rates, counts = (
            x[:, :2, None],
            x[:, 2:, None] * _estimate_standard_deviation(d)[:, None, None],
            d["counts"][:, None],
        )
        fractions = softmax(np.log(mixing) + counts * np.log(rates) - rates, 1)
        fractions *= (d["weights"] / d["weights"].sum(1, keepdims=True))[:, None]
        changes = (
            fractions.sum(2) - mixing[..., 0],
            (fractions * (counts - rates) / (1 + rates) ** 0.5).sum(2),
        )
        return np.abs(changes).max((0, 2))

    return ProblemBatch(data, np.ones(count, bool), measure_error)


def _fit_poisson_mixture(t, d):
    weights = d["weights"] * (1 + t * d["direction"])
    fit = jopt.poisson_mixture(d["counts"] + d["nonfinite"], 2, sample_weight=weights)
    return jnp.concatenate([fit.weights, fit.rates / _estimate_standard_deviation(d)]), fit


def _fit_em(t, d):
    """The same mixture, by a user's own steps."""
    counts, weights = d["counts"] + d["nonfinite"], d["weights"] * (1 + t * d["direction"])

    def joint(p):
        return jnp.log(p[0] / p[0].sum())[:, None] + jax.scipy.stats.poisson.logpmf(
            counts, p[1][:, None]
        )

    def m_step(fractions, p):
        return fractions.sum(1) / fractions.sum(), fractions @ counts / fractions.sum(1)

    result = jopt.em(
        lambda p: jax.nn.softmax(joint(p), 0) * weights,
        m_step,
        (jnp.full(2, 0.5, t.dtype), jnp.quantile(counts, jnp.array([0.2, 0.8], t.dtype)) + 0.1),
        log_likelihood=lambda p: jax.nn.logsumexp(joint(p), 0) @ weights,
    )
    return jnp.concatenate([result.x[0], result.x[1] / _estimate_standard_deviation(d)]), result


FAMILIES = {
    "em": Family(_draw_counts, _fit_em),
    "gaussian_mixture": Family(_draw_gaussians, _fit_gaussian_mixture),
    "poisson_mixture": Family(_draw_counts, _fit_poisson_mixture),
    "tall lasso": _create_lasso_family(20, 6, jopt.lasso),
    "wide lasso": _create_lasso_family(16, 70, jopt.lasso),
    "elastic net": _create_lasso_family(
        20, 12, partial(jopt.lasso, l1_ratio=0.5, positive=True), "net"
    ),
    "lasso_path": _create_lasso_family(16, 24, _fit_path_end),
    "lasso_cv": _create_lasso_family(24, 6, _fit_cross_validated),
    "lasso_constrained": _create_lasso_family(20, 6, jopt.lasso_constrained),
    "ridge": Family(partial(_draw_regression, 20, 6, "ridge"), _fit_ridge),
}
