"""Selection of the lasso's alpha by cross-validation."""

from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax

from jopt.api.compiled import jit_data_function
from jopt.api.entry_point import define_entry_point
from jopt.models.regression.compressed_columns import CompressedColumns
from jopt.models.regression.design_matrix import should_use_gram
from jopt.models.regression.elastic_net import ElasticNet
from jopt.models.regression.families import FAMILIES, FamilyName
from jopt.models.regression.folds import Folds
from jopt.models.regression.lasso_inputs import (
    LassoInputs,
    LassoOptions,
    parse_alphas,
    parse_lasso_inputs,
)
from jopt.models.regression.linear import LinearFit, multiply_sparse
from jopt.models.regression.prepared_lasso import LassoFit, PreparedLasso
from jopt.problems.status import split_status
from jopt.tracing.sharding import get_varying_axes, mark_varying


class LassoCVFit(LinearFit):
    """The fit to all rows at the alpha with the smallest validation error.

    `converged` requires every solve on every fold to converge, and `steps` is their total.

    Attributes:
        one_se: The fit at the largest alpha whose error is within one standard error of that.
        path: The fits to all rows at every alpha.
        errors: The mean validation deviance, by fold and alpha. The Gaussian deviance is the
            squared error.
        mean_error: Its mean over the folds, weighted by their total sample weights.
        stderr: The standard error of that mean.
    """

    one_se: LassoFit
    path: LassoFit
    errors: Array
    mean_error: Array
    stderr: Array

    @property
    def alphas(self) -> Array:
        return self.path.alpha


@jit_data_function
def _cross_validate(inputs: LassoInputs, alphas: Any, span: Array, folds: Folds) -> LassoCVFit:
    return inputs.map_targets(partial(_cross_validate_target, alphas, span, folds))


def _cross_validate_target(
    alphas: Any, span: Array, folds: Folds, inputs: LassoInputs
) -> LassoCVFit:
    X, y, (n, p) = inputs.X, inputs.y, inputs.X.shape
    weights = jnp.ones_like(y) if inputs.weights is None else inputs.weights
    family, get_gram = FAMILIES[inputs.family], None
    # Together the Gram matrices take less memory than X.
    if family is None and should_use_gram(X) and folds.count * p <= n:
        constant_data = lax.stop_gradient((X, y, weights))
        get_gram = folds.compute_training_grams(*constant_data, inputs.fit_intercept)

    def prepare_without(fold: Array) -> PreparedLasso:
        training_inputs = inputs._replace(weights=weights - folds.mask_weights(fold, weights))
        return PreparedLasso.create(training_inputs, get_gram and get_gram(fold))

    def sum_deviances(predictors: Array, y: Array, weights: Array) -> tuple[Array, Array]:
        if family is None:
            return weights @ (predictors - y[:, None]) ** 2, jnp.sum(weights)
        predictors = jnp.where(weights[:, None] == 0, 0, predictors)  # they might overflow
        deviances = family.compute_deviance(family.encode_response(y)[:, None], predictors)
        return weights @ deviances, jnp.sum(weights)

    def validate_fold(_: Array, fold: Array) -> tuple[Array, Any]:
        """Only the last fold's coefficients are kept."""
        path = prepare_without(fold).solve_path(alphas)

        def sum_rows(X: Array, y: Array, weights: Array) -> tuple[Array, Array]:
            return sum_deviances(X @ path.coef.T + path.intercept, y, weights)

        if isinstance(X, CompressedColumns):
            predictors = multiply_sparse(X, path.coef).T + path.intercept
            sums = sum_deviances(predictors, y, folds.mask_weights(fold, weights))
        else:
            sums = folds.sum_fold(sum_rows, fold, X, y, weights)
        return path.coef, (replace(path, coef=None), sums)  # type: ignore[arg-type]

    # The fold with index `folds.count` is empty, so its path is fitted to all rows.
    if isinstance(alphas, int):
        alphas = prepare_without(jnp.asarray(folds.count)).create_alpha_grid(alphas, span)
    coef = mark_varying(jnp.zeros((len(alphas), p), X.dtype), get_varying_axes((inputs, alphas)))
    coef, results = lax.scan(validate_fold, coef, jnp.arange(folds.count + 1))
    paths, (totals, sizes) = results
    totals, sizes = totals[:-1], sizes[:-1, None]
    errors, mean = totals / sizes, jnp.sum(totals, axis=0) / jnp.sum(sizes)
    scatter = jnp.sum(jnp.where(sizes > 0, sizes * (errors - mean) ** 2, 0), axis=0)
    stderr = jnp.sqrt(scatter / jnp.sum(sizes) / (jnp.sum(sizes > 0) - 1).astype(mean.dtype))
    best = jnp.argmin(mean)
    one_se_index = jnp.argmax(jnp.where(mean <= (mean + stderr)[best], alphas, -1))
    path = replace(jax.tree.map(lambda a: a[-1], paths), coef=coef)
    return LassoCVFit(
        optimality=jnp.max(paths.optimality),
        **split_status(jnp.max(paths.status_detail)),
        steps=jnp.sum(paths.steps),
        coef=path.coef[best],
        intercept=path.intercept[best],
        alpha=path.alpha[best],
        family=inputs.family,
        one_se=jax.tree.map(lambda a: a[one_se_index], path),
        path=path,
        errors=errors,
        mean_error=mean,
        stderr=stderr,
    )


@define_entry_point(ElasticNet, drops_missing_rows=True)
def lasso_cv(
    X: Any,
    y: Any,
    alphas: Any = None,
    family: FamilyName = "gaussian",
    groups: Any = None,
    *,
    folds: Any = 5,
    span: Any = 1e-3,
    **options: Unpack[LassoOptions],
) -> LassoCVFit:
    """Select alpha by cross-validation along a path.

    Args:
        X: As in `lasso`.
        y: As in `lasso`. Each column of a 2-D y gets its own alpha.
        alphas: As in `lasso_path`.
        family: As in `lasso`. The validation error is its deviance.
        groups: As in `lasso`.
        folds: The number of consecutive blocks of rows, or a label for each row.
        span: As in `lasso_path`.
        options: See `LassoOptions`.

    Returns:
        The fit at the selected alpha, with the path and the validation errors.
    """
    inputs = parse_lasso_inputs("lasso_cv", X, y, options, family, groups)
    fit = _cross_validate(inputs, *parse_alphas(alphas, span), Folds.create(folds, len(inputs.X)))
    return fit
