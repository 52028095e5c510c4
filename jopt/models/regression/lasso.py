"""The lasso and the elastic net, at one alpha or along a path."""

from typing import Any, Unpack

from jax import Array

from jopt.api.compiled import convert_nonnegative_scalar, jit_data_function
from jopt.api.entry_point import define_entry_point
from jopt.models.regression.elastic_net import ElasticNet
from jopt.models.regression.families import FamilyName
from jopt.models.regression.lasso_inputs import (
    LassoInputs,
    LassoOptions,
    parse_alphas,
    parse_lasso_inputs,
)
from jopt.models.regression.prepared_lasso import LassoFit, PreparedLasso


@jit_data_function
def _fit_lasso(inputs: LassoInputs, alpha: Array) -> LassoFit:
    def fit_target(inputs: LassoInputs) -> LassoFit:
        model = PreparedLasso.create(inputs)
        if inputs.init is None or model.likelihood is None:
            return model.solve(alpha, inputs.init)[0]
        return model.solve(alpha, *model.create_initial_iterate(alpha))[0]

    return inputs.map_targets(fit_target)


@define_entry_point(ElasticNet, drops_missing_rows=True)
def lasso(
    X: Any,
    y: Any,
    alpha: Any,
    family: FamilyName = "gaussian",
    groups: Any = None,
    **options: Unpack[LassoOptions],
) -> LassoFit:
    """Minimize a mean loss, by default ‖y − Xw − b‖²/(2n), plus alpha·‖w‖₁.

    Args:
        X: The n-by-p matrix of features: dense, `scipy.sparse` or BCOO.
        y: The n targets, or a column of them for each independent fit.
        alpha: The penalty, a nonnegative scalar.
        family: With "binomial" or "poisson", the loss is the negative log-likelihood, and Xw + b
            is the log-odds or the logarithm of the mean. Binomial labels are 0 and 1, −1 and 1,
            or booleans.
        groups: Gives the group lasso, whose penalty is alpha·Σ‖w_g‖₂. It is a label for each
            column, a list of lists of column indices, or the size of consecutive groups.
        options: See `LassoOptions`.

    Returns:
        The fit, with w as `coef` and b as `intercept`. For a 2-D y, every field has a first axis
        for its columns.
    """
    inputs = parse_lasso_inputs("lasso", X, y, options, family, groups)
    return _fit_lasso(inputs, convert_nonnegative_scalar("alpha", alpha))


@jit_data_function
def _fit_path(inputs: LassoInputs, alphas: Any, span: Array) -> LassoFit:
    def fit_target(inputs: LassoInputs) -> LassoFit:
        model = PreparedLasso.create(inputs)
        grid = model.create_alpha_grid(alphas, span) if isinstance(alphas, int) else alphas
        return model.solve_path(grid)

    return inputs.map_targets(fit_target)


@define_entry_point(ElasticNet, drops_missing_rows=True)
def lasso_path(
    X: Any,
    y: Any,
    alphas: Any = None,
    family: FamilyName = "gaussian",
    groups: Any = None,
    *,
    span: Any = 1e-3,
    **options: Unpack[LassoOptions],
) -> LassoFit:
    """Fit the lasso at many alphas, with warm starts.

    Args:
        X: As in `lasso`.
        y: As in `lasso`.
        alphas: A vector in any order, or a count (100 by default). A count gives a decreasing
            geometric grid from the smallest alpha at which all penalized coefficients are zero.
        family: As in `lasso`.
        groups: As in `lasso`.
        span: The ratio of that grid's last alpha to its first.
        options: See `LassoOptions`.

    Returns:
        A fit in which every field has an axis for the alphas, after any for the columns of y.
    """
    inputs = parse_lasso_inputs("lasso_path", X, y, options, family, groups)
    return _fit_path(inputs, *parse_alphas(alphas, span))
