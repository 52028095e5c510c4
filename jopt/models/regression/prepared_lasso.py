"""One data set's lasso, prepared once and solved at any alpha."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jopt.api.result import History
from jopt.api.solve import solve_problem
from jopt.api.user_function import trace_function
from jopt.driver.loop import BackendName
from jopt.linalg.numerics import dot, get_epsilon, replace_nonpositive
from jopt.models.regression.block_sizes import ProblemStructure
from jopt.models.regression.compressed_columns import CompressedColumns
from jopt.models.regression.coordinate_descent import CoordinateDescent
from jopt.models.regression.design_matrix import (
    CenteredData,
    ColumnDesignMatrix,
    DesignMatrix,
    GramMatrix,
    compute_moments,
    create_design_matrix,
    should_use_gram,
)
from jopt.models.regression.elastic_net import ElasticNet, Iterate, project_coefficients
from jopt.models.regression.families import FAMILIES
from jopt.models.regression.lasso_inputs import (
    LassoInputs,
)
from jopt.models.regression.likelihood import Likelihood, PenalizedLikelihood
from jopt.models.regression.linear import (
    LinearFit,
    center_data,
    require_valid_alpha,
)
from jopt.models.regression.penalty import Penalty
from jopt.models.regression.small_data import run_on_data
from jopt.problems.status import InvalidInput, find_invalid_input
from jopt.tracing.mesh import get_row_axes
from jopt.tracing.sharding import get_varying_axes, mark_varying

# The floor on l1_ratio in a path's first alpha, which is infinite at l1_ratio = 0.
_MIN_L1_RATIO = 1e-3


class LassoFit(LinearFit):
    """A `LinearFit` with the objective's `value`. Its `optimality` is the relative duality gap."""

    value: Array
    history: History | None


def _select_backend(inputs: LassoInputs, design: DesignMatrix) -> LassoInputs:
    """A kernel would gather sharded rows, and would unroll the scatters of sparse X and groups."""
    needs_xla = isinstance(inputs.X, CompressedColumns) or inputs.groups is not None
    needs_xla |= isinstance(design, ColumnDesignMatrix) and bool(get_row_axes(inputs.X)[1])
    if needs_xla and inputs.options.get("backend", "auto") == "auto":
        return inputs._replace(options={**inputs.options, "backend": "xla"})
    return inputs


class PreparedLasso(NamedTuple):
    """The inputs, and the quantities that do not depend on alpha."""

    inputs: LassoInputs
    data: CenteredData
    y_mean: Array  # the intercept if all coefficients are zero
    invalid_input: Array
    design: DesignMatrix
    penalty: Penalty  # at alpha = 1

    @staticmethod
    def create(inputs: LassoInputs, gram: GramMatrix | None = None) -> "PreparedLasso":
        family, fit_intercept = FAMILIES[inputs.family], inputs.fit_intercept

        def preprocess(X: Array, y: Array, weights: Array | None) -> Any:
            data, y_mean, cause = center_data(X, y, weights, fit_intercept, family)
            uses_gram = family is None and should_use_gram(X)
            moments = gram or compute_moments(lax.stop_gradient(data), fit_intercept, uses_gram)
            return data[1:], y_mean, cause, moments

        backend: BackendName = "xla" if inputs.options.get("backend") == "xla" else "auto"
        rows = inputs.X, inputs.y, inputs.weights
        vectors, y_mean, cause, moments = (
            preprocess(*rows) if gram else run_on_data("lasso moments", backend, preprocess, *rows)
        )
        data, factors = CenteredData(inputs.X, *vectors), inputs.penalty_weights
        if not isinstance(inputs.X, CompressedColumns):  # where a vector can be as large as X
            factors = jnp.broadcast_to(factors, data.mean.shape)
        factors, ratio = factors.astype(y_mean.dtype), inputs.l1_ratio.astype(y_mean.dtype)
        penalty = Penalty(factors * ratio, factors * (1 - ratio), inputs.groups, inputs.positive)
        design = create_design_matrix(*lax.stop_gradient((data, moments)))
        return PreparedLasso(_select_backend(inputs, design), data, y_mean, cause, design, penalty)

    @property
    def likelihood(self) -> Likelihood | None:
        """None for the Gaussian family."""
        family = FAMILIES[self.inputs.family]
        if family is None:
            return None
        assert isinstance(self.design, ColumnDesignMatrix)
        return Likelihood(self.design.data, family, self.inputs.fit_intercept)

    def compute_null_gradient(self) -> Any:
        if (likelihood := self.likelihood) is None:
            return self.design.compute_gradient(None)
        return likelihood.compute_gradient(None, self.y_mean)

    def create_initial_iterate(self, alphas: Array) -> Iterate:
        """From the `init` argument."""
        inputs, likelihood = self.inputs, self.likelihood
        if inputs.init is None:
            return jnp.zeros_like(self.data.mean), self.compute_null_gradient()
        init, intercept = lax.stop_gradient((inputs.init, inputs.initial_intercept))
        w = project_coefficients(init, self.design, self.data, inputs.positive)
        if likelihood is None:
            return w, self.design.compute_gradient(w)
        has_zero_penalty = jnp.any(alphas == 0) | jnp.any(self.penalty.l1 + self.penalty.l2 == 0)
        return likelihood.select_initial_iterate(w, intercept, self.y_mean, has_zero_penalty)

    def solve(
        self, alpha: Array, init: Array | None, initial_gradient: Any = None
    ) -> tuple[LassoFit, Any]:
        """The fit, and the `initial_gradient` for a solve that starts from it.

        Only the Gaussian family takes an `init` without its gradient.
        """
        alpha, inputs, penalty = alpha.astype(self.y_mean.dtype), self.inputs, self.penalty
        cause = find_invalid_input(
            (self.invalid_input == 0, self.invalid_input),
            require_valid_alpha(alpha),
            (jnp.all((penalty.l1 >= 0) & (penalty.l2 >= 0)), InvalidInput.PENALTY_WEIGHTS),
        )
        data = self.data, self.design, penalty.multiply_strength(alpha), initial_gradient, cause
        family, has_groups = FAMILIES[inputs.family], inputs.groups is not None
        structure = ProblemStructure(len(inputs.X), has_groups, inputs.has_ridge_term, not family)
        x0 = jnp.zeros_like(self.data.mean) if init is None else lax.stop_gradient(init)
        if family is not None:
            x0 = jnp.append(x0, initial_gradient.intercept if initial_gradient else self.y_mean)
        function, arrays = trace_function(lambda x: x, x0, (), data=data)
        fields: Any = function, *data, structure, init is not None
        problem = (
            PenalizedLikelihood(*fields, family=family, fit_intercept=inputs.fit_intercept)
            if family
            else ElasticNet(*fields)
        )
        result, _, gradient = solve_problem(problem, arrays, CoordinateDescent, inputs.options)
        coef, intercept, history = result.x, self.y_mean, result.history
        if family is not None:
            coef, intercept = coef[:-1], coef[-1]
            history = history and replace(history, x=history.x[:, :-1])
        finite_mean = jnp.nan_to_num(self.data.mean, posinf=0, neginf=0)
        fit = LassoFit(
            **result.get_status_fields(),
            coef=coef,
            intercept=intercept - dot(finite_mean, coef),
            alpha=alpha,
            family=inputs.family,
            value=result.value,
            history=history,
        )
        return fit, lax.stop_gradient(gradient)

    def compute_max_alpha(self) -> Array:
        """The smallest alpha at which every penalized coefficient is zero."""
        gradient, penalty = self.compute_null_gradient(), self.penalty
        if self.inputs.penalty_weights.ndim:
            # Fit the unpenalized features, with a penalty on the others above any correlation.
            mean_square = self.design.y_variance
            if self.likelihood is not None:  # whose fit may increase the residual's norm
                mean_square = len(self.data.y) * (1 + mean_square)
            ceiling = penalty.compute_norms(2 * jnp.sqrt(self.design.variances * mean_square))
            l1 = jnp.where(penalty.l1 + penalty.l2 > 0, replace_nonpositive(ceiling, 1), 0)
            model = self._replace(penalty=replace(penalty, l1=l1, l2=penalty.l2 * 0))
            gradient = model.solve(jnp.ones(()), None)[1]
        threshold = penalty.compute_zeroing_penalty(gradient.correlation)
        l1 = replace_nonpositive(jnp.maximum(penalty.l1, _MIN_L1_RATIO * penalty.l2), jnp.inf)
        return lax.stop_gradient(replace_nonpositive(jnp.max(threshold / l1), get_epsilon(l1)))

    def create_alpha_grid(self, count: int, span: Array) -> Array:
        alpha = self.compute_max_alpha()
        return alpha * span.astype(alpha.dtype) ** jnp.linspace(0, 1, count, dtype=alpha.dtype)

    def solve_path(self, alphas: Array) -> LassoFit:
        """Each solve starts from the solution at the next larger alpha."""

        def solve_next(iterate: Iterate, alpha: Array) -> tuple[Iterate, LassoFit]:
            fit, gradient = self.solve(alpha, *iterate)
            return (lax.stop_gradient(fit.coef), gradient), fit

        axes = get_varying_axes((self, alphas))
        iterate = mark_varying(self.create_initial_iterate(alphas), axes)
        order = jnp.argsort(-lax.stop_gradient(alphas))
        fits = lax.scan(solve_next, iterate, alphas[order])[1]
        return jax.tree.map(lambda a: a[jnp.argsort(order)], fits)
