"""Minimization of a scalar function, with optional bounds."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jopt.linalg.dense import mask_matrix
from jopt.linalg.numerics import VectorFunction, max_norm
from jopt.problems.base import DerivedOutputs, Problem, QuadraticModel
from jopt.problems.termination import compute_error_scales, measure_newton_step
from jopt.tracing.rounding_error import make_probe_vector


class Minimization(Problem):
    name: ClassVar[str] = "minimize"
    is_sum_of_squares: ClassVar[bool] = False

    def value(self, x: Array) -> Array:
        return self.function(x)[0]

    def value_and_gradient(self, x: Array) -> tuple[Array, Array]:
        return self.function.value_and_grad(self.value, x)

    def compute_gradient(self, x: Array) -> Array:
        return self.value_and_gradient(x)[1]

    def build_quadratic_model(self, x: Array) -> QuadraticModel:
        model = QuadraticModel(*self.evaluate_with_hessian(self.value, x))
        return model.restrict_to_free_variables(self.box, x)

    def compute_optimality(self, x: Array, model: QuadraticModel, newton_step: Array) -> Array:
        scales = compute_error_scales(self, x, model, self.is_sum_of_squares)
        return measure_newton_step(self, model.gradient, newton_step, *scales)

    def estimate(self, x: Array, cost: Array, gradient: Array, step: Array) -> Array:
        """A first-order solver's estimate of the optimality, from its own step."""
        if self.is_small:
            return measure_newton_step(self, gradient, step, jnp.abs(x), jnp.abs(cost))
        return self.guess(gradient, max_norm(step), max_norm(x))

    def excludes_plateaus(self, cost: Array, cost_error: Array) -> Array:
        """A sum of squares that is zero is a minimum anywhere."""
        return (self.atol == 0) & ((cost > cost_error) | (not self.is_sum_of_squares))

    def create_curvature_operator(self, x: Array) -> tuple[VectorFunction, Array]:
        """A symmetric operator that is semidefinite at a minimum, and a vector in its domain."""
        vector = make_probe_vector(x)
        if self.box is not None:
            vector = self.project_to_free_variables(x, self.compute_gradient(x), vector)
        return self.linearize_optimality_residual(x)[1], vector

    def compute_cost_and_residual(self, x: Array) -> tuple[Array, Array]:
        value, gradient = self.value_and_gradient(x)
        return value, self.project_to_free_variables(x, gradient, gradient)

    def compute_optimality_residual(self, x: Array) -> Array:
        if self.box is None:
            return self.compute_gradient(x)
        is_active, on_face = self.box.restrict_to_face(x, self.compute_gradient(x))
        return jnp.where(is_active, x - on_face, self.compute_gradient(on_face))

    def compute_optimality_jacobian(self, x: Array) -> Array:
        _, _, hessian, active_mask = self.build_quadratic_model(x)
        return hessian if active_mask is None else mask_matrix(hessian, active_mask)

    def evaluate_envelope(self, x: Array) -> Array:
        if self.box is None:
            return self.value(x)
        return self.value(self.box.restrict_to_face(x, self.compute_gradient(x))[1])

    def compute_derived_outputs(self, x: Array) -> DerivedOutputs:
        multipliers = self.box and self.box.compute_multipliers(x, self.compute_gradient(x))
        return super().compute_derived_outputs(x)._replace(bound_multipliers=multipliers)
