"""Minimization under equalities and inequalities. The unknown is z: x, then the multipliers y."""

from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jopt.linalg import dense
from jopt.linalg.dense import mask_matrix
from jopt.linalg.numerics import (
    ROUNDING_MARGIN,
    VectorFunction,
    cond_if_any,
    diagonal,
    dot,
    get_epsilon,
    get_underflow_threshold,
    max_norm,
    norm,
    replace_nonpositive,
    safe_relative_error,
)
from jopt.problems.base import ConstraintGeometry, DerivedOutputs, Problem
from jopt.tracing.rounding_error import (
    bound_rounding_error,
    detect_saturation,
    make_probe_vector,
    sample_rounding_errors,
)

# The test allows for the effect on the gradient of this many rounding errors in x.
_ROUNDING_ALLOWANCE = 16.0
# Of the constraints' tolerance. In float32 that is 8 rounding errors of their terms.
_CONFLICT_FRACTION = 0.25
_EQUILIBRATION_PASSES = 3
# Up to this order of the KKT matrix, the limit on a pivot is below the shift of its multipliers.
_MAX_PIVOT_TEST_ORDER = 64


class LocalModel(NamedTuple):
    """The values and derivatives at a point. The Hessian is the Lagrangian's."""

    value: Array
    gradient: Array
    hessian: Array
    constraints: Array
    jacobian: Array

    def equilibrate(self) -> Array:
        """Scales of x, up to a common factor, that balance the columns of the KKT matrix."""
        hessian, jacobian = abs(self.hessian), abs(self.jacobian)
        curvature = diagonal(hessian)
        scales = lax.rsqrt(
            replace_nonpositive(curvature, replace_nonpositive(jnp.mean(curvature), 1))
        )

        def balance_columns(_: Any, scales: Array) -> Array:
            row_sums = hessian @ scales
            column_sums = (1 / replace_nonpositive(jacobian @ scales, jnp.inf)) @ jacobian
            column_sums += row_sums / replace_nonpositive(jnp.mean(scales * row_sums), 1)
            return jnp.sqrt(scales / replace_nonpositive(column_sums, 1 / scales))

        return lax.fori_loop(0, _EQUILIBRATION_PASSES, balance_columns, scales)

    def compute_lagrangian_gradient(self, y: Array) -> Array:
        return self.gradient + y @ self.jacobian

    def sum_gradient_terms(self, y: Array) -> Array:
        """The sum of the magnitudes of the terms of the Lagrangian's gradient."""
        return jnp.abs(self.gradient) + jnp.abs(y) @ abs(self.jacobian)

    def find_flat_entries(self, y: Array) -> Array:
        """The entries of x in which every term of the Lagrangian is constant to second order."""
        terms = self.sum_gradient_terms(y)
        return terms + abs(self.hessian).sum(axis=1) < get_underflow_threshold(terms)


class KKTVerification(NamedTuple):
    model: LocalModel
    optimality: Array
    has_conflict: Array
    gradient_errors: Array  # samples of the rounding error of the Lagrangian's gradient


class _KKTFactorization(NamedTuple):
    """The KKT matrix, factorized with a shift that dependent constraints cannot make singular."""

    scale: Array
    shift: Array
    factors: dense.LUFactorization

    @property
    def is_nonsingular(self) -> Array:
        epsilon = get_epsilon(self.shift)
        is_nonsingular = self.factors.pivot > dense.SINGULARITY_MARGIN * epsilon
        if self.shift.size <= _MAX_PIVOT_TEST_ORDER:
            return is_nonsingular & self.factors.is_nonsingular

        def iterate(_: Array, vector: Array) -> Array:
            return jnp.where(self.shift == 0, self.factors.solve(vector / norm(vector)), 0)

        def test_least_curvature(_: Array) -> Array:
            probe = jnp.where(self.shift == 0, make_probe_vector(self.shift), 0)
            return ROUNDING_MARGIN * epsilon * norm(lax.fori_loop(0, 2, iterate, probe)) < 1

        # The shift can itself be a pivot below the limit, so inverse iteration must decide.
        is_undecided = is_nonsingular & ~self.factors.is_nonsingular
        return cond_if_any(is_undecided, test_least_curvature, is_nonsingular)

    def solve(self, rhs: Array, transpose: bool = False) -> Array:
        """Multipliers are NaN if dependent constraints are perturbed inconsistently."""
        change = total = self.factors.solve(self.scale * rhs)
        for _ in range(2):  # each term of this series removes more of the shift
            change = self.factors.solve(self.shift * change)
            total += change
        has_not_converged = (self.shift != 0) & (max_norm(change) > 0.01 * max_norm(total))
        return jnp.where(has_not_converged, jnp.nan, self.scale * total)


class Constrained(Problem):
    """The function's outputs are the objective, the equalities and the inequalities."""

    # A cold start has zeros, so that both kinds of start share their compiled code.
    initial_multipliers: Array
    is_warm_start: Array
    equality_count: int = eqx.field(static=True)

    name: ClassVar[str] = "minimize"
    is_verified_by_driver: ClassVar[bool] = False

    @property
    def is_equality(self) -> np.ndarray:
        return np.arange(self.shape[0] - 1) < self.equality_count

    @property
    def has_only_equalities(self) -> bool:
        return self.box is None and bool(self.is_equality.all())

    def split(self, z: Array) -> tuple[Array, Array]:
        return z[: self.shape[1]], z[self.shape[1] :]

    def prepare_initial_point(self, x0: Array) -> Array:
        y = jnp.zeros_like(x0, shape=self.is_equality.shape)
        y += self.initial_multipliers.astype(x0.dtype)
        return jnp.concatenate([self.project(x0), y])

    def evaluate_outputs(self, x: Array) -> Array:
        """An inequality at −∞ is absent. It becomes one that always holds."""
        outputs = self.function(x)
        return jnp.where((outputs == -jnp.inf) & np.append(False, ~self.is_equality), -1, outputs)

    def value(self, z: Array) -> Array:
        return self.function(self.split(z)[0])[0]

    def evaluate_lagrangian(self, x: Array, y: Array) -> Array:
        outputs = self.evaluate_outputs(x)
        return outputs[0] + dot(y, outputs[1:])

    def differentiate_lagrangian(self, x: Array, y: Array) -> tuple[Array, Array]:
        """The value and the gradient of the Lagrangian, without the bounds' terms."""
        return self.function.value_and_grad(lambda x: self.evaluate_lagrangian(x, y), x)

    def compute_lagrangian_gradient(self, x: Array, y: Array) -> Array:
        return self.differentiate_lagrangian(x, y)[1]

    def evaluate_model(self, x: Array, y: Array) -> LocalModel:
        outputs, columns = self.columns(x)
        hessian = self.evaluate_with_hessian(partial(self.evaluate_lagrangian, y=y), x)[2]
        return LocalModel(outputs[0], columns.T[0], hessian, outputs[1:], columns.T[1:])

    def linearize_constraints(self, x: Array) -> tuple[Array, Array]:
        """Their values and their Jacobian."""
        outputs, columns = self.columns(x)
        return outputs[1:], columns.T[1:]

    def compute_constraint_curvature(self, x: Array, y: Array) -> Array:
        """The constraints' term of the Lagrangian's Hessian."""
        return self.evaluate_with_hessian(lambda x: dot(y, self.evaluate_outputs(x)[1:]), x)[2]

    def compute_optimality(
        self, x: Array, y: Array, model: LocalModel, errors: tuple[Any, Any] = (0, 0)
    ) -> Array:
        """The largest KKT residual, each relative to the terms that it is the sum of.

        A positive multiplier requires its constraint to hold with equality. `errors` are further
        allowances for the gradient and for the constraints.
        """
        ratio, size, jacobian = self.step_tol / self.tol, jnp.abs(x), abs(model.jacobian)
        gradient = model.compute_lagrangian_gradient(y)
        gradient = self.project_to_free_variables(x, gradient, gradient)
        gradient_error = _ROUNDING_ALLOWANCE * get_epsilon(x) * (abs(model.hessian) @ size)
        gradient_terms = jnp.abs(model.gradient) + ratio * (jnp.abs(y) @ jacobian)
        gradient_terms += (gradient_error + errors[0]) / self.tol
        is_active = self.is_equality | (y > 0)
        violations = jnp.where(is_active, model.constraints, model.constraints.clip(0))
        residuals = jnp.concatenate([gradient, violations])
        terms = jnp.concatenate([gradient_terms, ratio * (jacobian @ size) + errors[1] / self.tol])
        relative_errors = safe_relative_error(residuals, terms)
        return jnp.max(self.apply_absolute_tolerance(relative_errors, residuals))

    def has_conflict(self, x: Array, jacobian: Array, values: Array, errors: Any = 0) -> Array:
        """Whether the constraint `values` show a violation that rounding does not explain.

        Such a violation can pass the termination test, but must be removable by some step.
        """
        violations = jnp.where(self.is_equality, jnp.abs(values), values)
        tolerances = _CONFLICT_FRACTION * self.step_tol * (abs(jacobian) @ jnp.abs(x))
        return jnp.any(violations > tolerances + errors + self.atol)

    def sample_gradient_errors(self, x: Array, y: Array) -> Array:
        gradient = partial(self.compute_lagrangian_gradient, y=y)
        return sample_rounding_errors(self.function, gradient, x)

    def measure_constraint_errors(self, x: Array) -> Array:
        samples = sample_rounding_errors(self.function, self.evaluate_outputs, x)
        return bound_rounding_error(samples)[1:]

    def verify_optimality(self, x: Array, y: Array) -> KKTVerification:
        """Test a point that Newton's method cannot improve, with measured rounding errors."""
        model, size = self.evaluate_model(x, y), jnp.abs(x)
        samples = self.sample_gradient_errors(x, y)
        gradient_error = bound_rounding_error(samples)
        constraint_error = self.measure_constraint_errors(x)
        has_conflict = self.has_conflict(x, model.jacobian, model.constraints, constraint_error)
        # Ignore a gradient that changes the Lagrangian by less than its rounding error over ‖x‖.
        scales, jacobian = model.equilibrate(), abs(model.jacobian)
        terms = model.sum_gradient_terms(y) + abs(model.hessian) @ size
        resolution = _ROUNDING_ALLOWANCE * get_epsilon(x)
        gradient_error += resolution * safe_relative_error(dot(terms, size), max_norm(x))
        # A constraint cannot be met more accurately than those with which it shares unknowns.
        weights = 1 / replace_nonpositive(jacobian @ scales, jnp.inf)
        sizes = safe_relative_error((weights**2 * (jacobian @ size)) @ jacobian, weights @ jacobian)
        constraint_error += self.step_tol * (jacobian @ (scales * sizes))
        # An entry that is zero within the rounding error of the gradient moves by that error in
        # each step, and the step is exact to a fraction of its length only.
        noise = resolution * terms / replace_nonpositive(jnp.abs(diagonal(model.hessian)), jnp.inf)
        noise = jnp.minimum(noise, get_epsilon(x) ** 0.5 * scales * max_norm(x / scales))
        constraint_error += get_epsilon(x) ** 0.25 * (jacobian @ jnp.where(size <= noise, noise, 0))
        optimality = self.compute_optimality(x, y, model, (gradient_error, constraint_error))
        return KKTVerification(model, optimality, has_conflict, samples)

    def has_saturated(self, x: Array, mask: Array) -> Array:
        """Whether an entry in `mask` enters an elementary function whose derivative underflows."""
        return detect_saturation(
            self.function, self.evaluate_outputs, x, mask * make_probe_vector(x)
        )

    def _restrict_to_active_set(self, z: Array) -> tuple[Any, Any, Array, Array]:
        """The masks of active bounds and constraints, and x and y with these sets imposed."""
        x, y = self.split(z)
        active_mask = self.is_equality | (y > 0)
        bound_mask = jnp.zeros_like(x, bool)
        if self.box is not None:
            bound_mask, x = self.box.restrict_to_face(x, self.compute_lagrangian_gradient(x, y))
        return bound_mask, active_mask, x, jnp.where(active_mask, y, 0)

    def compute_optimality_residual(self, z: Array) -> Array:
        bound_mask, active_mask, x, y = self._restrict_to_active_set(z)
        residual = jnp.concatenate(
            [self.compute_lagrangian_gradient(x, y), self.evaluate_outputs(x)[1:]]
        )
        fixed_mask = jnp.concatenate([bound_mask, ~active_mask])
        return jnp.where(fixed_mask, z - jnp.concatenate([x, y]), residual)

    def evaluate_envelope(self, z: Array) -> Array:
        return self.evaluate_lagrangian(*self._restrict_to_active_set(z)[2:])

    def _build_kkt_matrix(self, z: Array) -> tuple[LocalModel, Array, Array]:
        bound_mask, active_mask, x, y = self._restrict_to_active_set(z)
        model = self.evaluate_model(x, y)
        matrix = dense.build_saddle_point_matrix(model.hessian, model.jacobian)
        return model, matrix, jnp.concatenate([bound_mask, ~active_mask])

    def compute_optimality_jacobian(self, z: Array) -> Array:
        return mask_matrix(*self._build_kkt_matrix(z)[1:])

    @property
    def is_symmetric(self) -> bool:
        """The KKT matrix is indefinite, so conjugate gradients do not apply."""
        return False

    def linearize_optimality_residual(self, z: Array) -> tuple[Array, VectorFunction]:
        return self.function.linearize(self.compute_optimality_residual, z, True)

    def factorize_optimality_jacobian(self, z: Array) -> _KKTFactorization:
        model, matrix, fixed_mask = self._build_kkt_matrix(z)
        scales = model.equilibrate()
        scales *= lax.rsqrt(replace_nonpositive(jnp.max(scales * (abs(model.hessian) @ scales)), 1))
        row_norms = replace_nonpositive(norm(model.jacobian * scales), 1)
        scale = jnp.where(fixed_mask, 1, jnp.concatenate([scales, 1 / row_norms]))
        shift = jnp.where(fixed_mask | (jnp.arange(z.size) < scales.size), 0, -64 * get_epsilon(z))
        matrix, shift = (
            mask_matrix(matrix * scale * scale[:, None], fixed_mask),
            shift.astype(z.dtype),
        )
        return _KKTFactorization(
            scale, shift, dense.factorize_lu(dense.add_to_diagonal(matrix, shift))
        )

    def describe_constraints(self, z: Array) -> ConstraintGeometry | None:
        if not self.function.is_transparent:
            return super().describe_constraints(z)
        x, y = self.split(z)
        jacobian = dense.mask_rows(self.linearize_constraints(x)[1], (y == 0) & ~self.is_equality)
        curvature = self.compute_constraint_curvature(x, y)
        return ConstraintGeometry(self.box and self.box.is_fixed, jacobian, curvature)

    def compute_derived_outputs(self, z: Array) -> DerivedOutputs:
        x, y = self.split(z)
        box = self.box
        return DerivedOutputs(
            super().compute_derived_outputs(x).aux,
            box and box.compute_multipliers(x, self.compute_lagrangian_gradient(x, y)),
            self.function.program.out.split(jnp.append(x[:1] * 0, y)),
        )
