"""The arguments of the lasso functions."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jopt.api.compiled import convert_nonnegative_scalar, convert_options_for_jit
from jopt.api.input_conversion import as_real, check_scalar
from jopt.api.options import Options
from jopt.models.data import as_vector, validate_integer
from jopt.models.regression.compressed_columns import CompressedColumns
from jopt.models.regression.families import check_family
from jopt.models.regression.groups import parse_groups
from jopt.models.regression.linear import (
    convert_data,
    map_targets,
)


class LassoOptions(Options, total=False):
    """`Options`, and the keyword arguments of every lasso function.

    Attributes:
        l1_ratio: Below 1 it gives the elastic net, whose penalty on a coefficient w is
            alpha·(l1_ratio·|w| + ½(1 − l1_ratio)·w²).
        fit_intercept: True by default. The intercept has no penalty.
        sample_weight: An integer weight equals that many copies of the row.
        penalty_weights: A factor on each feature's penalty, or with `groups` on each group's.
            Zero leaves it unpenalized.
        positive: Constrain the coefficients to be nonnegative.
        init: The initial coefficients, or an earlier fit.
    """

    l1_ratio: Any
    fit_intercept: bool
    sample_weight: Any
    penalty_weights: Any
    positive: bool
    init: Any


class LassoInputs(NamedTuple):
    """The checked arguments, in the form that `jit_data_function` takes."""

    X: Any
    y: Array
    weights: Array | None
    l1_ratio: Array
    penalty_weights: Array  # a scalar, or one for each feature
    init: Array | None
    initial_intercept: Array | None
    groups: Any
    family: str
    has_ridge_term: bool
    fit_intercept: bool
    positive: bool
    options: Options

    def map_targets[T](self, fit: Callable[["LassoInputs"], T]) -> T:
        def fit_target(y: Array, init: Array | None, intercept: Array | None) -> T:
            return fit(self._replace(y=y, init=init, initial_intercept=intercept))

        return map_targets(fit_target, self.y, self.init, self.initial_intercept)


def _parse_init(init: Any, X: Any, y: Any) -> tuple[Any, Any]:
    """The coefficients and the intercept, with a first axis for the columns of a 2-D y."""
    coef, intercept = getattr(init, "coef", init), getattr(init, "intercept", None)
    if coef is None:
        return None, None
    targets, p = y.shape[1:], X.shape[1]
    if not targets or np.shape(coef) != (*targets, p):
        coef = as_vector("init", coef, p, X.dtype)
    coef = jnp.broadcast_to(as_real("init", coef).astype(X.dtype), (*targets, p))
    if intercept is None:
        return coef, None
    return coef, jnp.broadcast_to(jnp.squeeze(intercept).astype(X.dtype), targets)


def parse_lasso_inputs(
    name: str,
    X: Any,
    y: Any,
    lasso_options: LassoOptions,
    family: str = "gaussian",
    groups: Any = None,
) -> LassoInputs:
    options: Any = dict(lasso_options)
    X, y, weights = convert_data(X, y, options.pop("sample_weight", None))
    check_family(family, y)
    l1_ratio, penalties = options.pop("l1_ratio", 1.0), options.pop("penalty_weights", None)
    if isinstance(l1_ratio, int | float) and l1_ratio > 1:
        raise ValueError(f"l1_ratio must lie in [0, 1], got {l1_ratio}")
    # A dense Gaussian fit compiles to one program for every l1_ratio.
    has_ridge_term = family == "gaussian" and not isinstance(X, CompressedColumns)
    has_ridge_term |= not (isinstance(l1_ratio, int | float) and l1_ratio == 1)
    l1_ratio = convert_nonnegative_scalar("l1_ratio", l1_ratio)
    penalties = as_real("penalty_weights", 1 if penalties is None else penalties)
    groups = None if groups is None else parse_groups(groups, X.shape[1])
    if penalties.ndim and groups is None:
        penalties = as_vector("penalty_weights", penalties, X.shape[1], X.dtype)
    elif penalties.ndim:
        label = "penalty_weights, which has one entry for each group,"
        penalties = as_vector(label, penalties, int(groups.max()) + 1, X.dtype)[groups]
    init = _parse_init(options.pop("init", None), X, y)
    flags = bool(options.pop("fit_intercept", True)), bool(options.pop("positive", False))
    if flags[1] and groups is not None:
        raise ValueError("positive=True is not supported with groups: omit one of them")
    options = convert_options_for_jit(name, options)
    return LassoInputs(
        X, y, weights, l1_ratio, penalties, *init, groups, family, has_ridge_term, *flags, options
    )


def parse_alphas(alphas: Any, span: Any) -> tuple[Any, Any]:
    """A vector of alphas or their count, and `span` as an array."""
    span = as_real("span", check_scalar("span", span, 0, strict=True))
    if alphas is None or isinstance(alphas, Integral):
        return validate_integer("alphas", 100 if alphas is None else alphas), span
    alphas = as_real("alphas", alphas)
    if alphas.ndim != 1 or not alphas.size:
        raise ValueError(f"alphas must be a count or a vector, got shape {alphas.shape}")
    return alphas, span
