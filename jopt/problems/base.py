"""The interface of a problem class, and the quadratic model that Newton-type solvers share."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jopt.linalg import dense
from jopt.linalg.numerics import (
    VectorFunction,
    diagonal,
    dot,
    mask_underflow,
    max_norm,
    replace_nonpositive,
    safe_relative_error,
)
from jopt.problems.box import Box
from jopt.problems.status import InvalidInput, Requirement
from jopt.tracing.record import Record
from jopt.tracing.traced_function import TracedFunction

# Up to this many unknowns, a Hessian costs little compared with the steps that it saves.
MAX_DENSE_HESSIAN_ORDER = 64
# Up to this many, a dense Jacobian costs little compared with the risk of a matrix-free solver.
MAX_DENSE_UNKNOWNS = 2000

# What dominates a step, which sets the sizes up to which a kernel is faster than XLA: a short pass
# over the rows of the data, a sweep that updates one unknown at a time, a long scan, products with
# sparse matrices, or none of them.
type StepKind = Literal["row_pass", "sweep", "scan", "sparse", "general"]
type ValueKind = Literal["objective", "residual", "smooth term"]


class QuadraticModel(NamedTuple):
    """A second-order model of a scalar cost at a point."""

    cost: Array
    gradient: Array
    hessian: Array
    active_mask: Array | None = None  # the entries at an active bound; the model is zero in them

    @staticmethod
    def from_residuals(residuals: Array, jacobian_transpose: Array) -> "QuadraticModel":
        """The Gauss-Newton model ½‖r‖², Jᵀr and JᵀJ."""
        squared_norm, gradient, gram = dense.compute_normal_equations(jacobian_transpose, residuals)
        return QuadraticModel(squared_norm / 2, gradient, gram)

    @property
    def has_positive_diagonal(self) -> Array:
        """Whether the curvature is positive along each free entry."""
        is_positive = diagonal(self.hessian) > 0
        return jnp.all(is_positive if self.active_mask is None else is_positive | self.active_mask)

    def compute_weights(self) -> tuple[Array, Array]:
        """√|Hⱼⱼ|, which makes the entries of x comparable, and its reciprocal or zero."""
        weights = jnp.sqrt(jnp.abs(diagonal(self.hessian)))
        return weights, jnp.where(weights > 0, 1 / weights, 0)

    def compute_curvature_scales(self) -> Array:
        """|Hⱼⱼ|, raised where it is too small for the coupling of entry j along the Jacobi step.

        That needs an indefinite H, as for the rate of a term whose amplitude is zero.
        """
        curvature = jnp.abs(diagonal(self.hessian))
        step = self.gradient / replace_nonpositive(curvature, jnp.inf)
        image = dot(self.hessian, step)
        size = jnp.maximum(jnp.abs(dot(step, image)), dot(step, self.gradient))
        return jnp.fmax(curvature, image * (image / replace_nonpositive(size, jnp.inf)))

    def restrict_to_free_variables(self, box: Box | None, x: Array) -> "QuadraticModel":
        if box is None:
            return self
        mask = box.find_active_bounds(x, self.gradient)
        hessian = dense.mask_matrix(self.hessian, mask, 0)
        return QuadraticModel(self.cost, jnp.where(mask, 0, self.gradient), hessian, mask)


class DerivedOutputs(NamedTuple):
    """Differentiable values at the solution, other than x and the value."""

    aux: list[Array]
    bound_multipliers: tuple[Array, Array] | None = None  # of the lower and the upper bounds
    constraint_multipliers: list[Array] | None = None  # shaped like the function's outputs
    model_outputs: Any = None  # a pytree that a model's problem class defines


class ConstraintGeometry(NamedTuple):
    """The bounds and the constraints at a solution. A member is None if there are none."""

    is_fixed: Array | None  # the entries of x whose bounds are equal
    jacobian: Array | None = None  # of the equalities and the active inequalities; other rows are 0
    curvature: Array | None = None  # their term of the Lagrangian's Hessian


class Sparsity(Protocol):
    """The patterns of a function's derivatives, which it evaluates as sparse matrices."""

    @property
    def has_jacobian(self) -> bool: ...

    @property
    def has_hessian(self) -> bool: ...

    @property
    def entry_count(self) -> int: ...

    @property
    def is_declared(self) -> bool: ...

    @property
    def max_krylov_steps(self) -> int: ...

    def evaluate_with_jacobian(self, function: TracedFunction, f: Any, x: Array) -> Any: ...

    def evaluate_with_hessian(self, function: TracedFunction, f: Any, x: Array) -> Any: ...

    def misses_entries(self, function: TracedFunction, x: Array) -> Array: ...


class Problem(Record):
    """A function, with its termination test and its optimality residual.

    `solve_problem` sets the tolerances.
    """

    function: TracedFunction
    tol: Any = eqx.field(default=None, kw_only=True)
    atol: Any = eqx.field(default=None, kw_only=True)
    # A relative step below this passes, however much it would change the cost.
    step_tol: Any = eqx.field(default=None, kw_only=True)
    sparsity: Sparsity | None = eqx.field(default=None, kw_only=True, static=True)

    #: The name of its entry point.
    name: ClassVar[str]
    #: The default `tol`, by the size of the dtype in bytes.
    default_tol: ClassVar[dict[int, float]] = {4: 5e-5, 8: 1e-8}
    #: False if its solver always evaluates the termination test, and detects stalling itself.
    is_verified_by_driver: ClassVar[bool] = True
    #: Whether the value is stationary at a solution, so that the envelope theorem applies.
    is_value_stationary: ClassVar[bool] = True
    #: Whether a solver needs the problem's help to keep its trial points in the domain.
    has_restricted_domain: ClassVar[bool] = False
    #: What its `value` is.
    value_kind: ClassVar[ValueKind] = "objective"
    #: What to report if the initial point is not finite.
    nonfinite_x0_cause: ClassVar[InvalidInput] = InvalidInput.NONFINITE_X0

    # Evaluation, for solvers and the driver.

    @property
    def value_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def shape(self) -> tuple[int, int]:
        """The number of outputs of the function, and of unknowns."""
        return self.function.program.out.size, self.function.program.x.size

    @property
    def box(self) -> Box | None:
        return self.function.domain and Box(*self.function.domain)

    def list_requirements(self) -> list[Requirement]:
        """The conditions on the data, whose values tracing cannot check."""
        bounds = [] if self.box is None else [(self.box.is_valid(), InvalidInput.BOUNDS)]
        return [((self.tol >= 0) & (self.atol >= 0), InvalidInput.TOLERANCE), *bounds]

    def list_point_requirements(self, x: Array) -> list[Requirement]:
        """The conditions on the function that must hold at the initial and at the final point."""
        if self.sparsity is None or not self.sparsity.is_declared:
            return []
        return [(~self.sparsity.misses_entries(self.function, x), InvalidInput.JAC_SPARSITY)]

    def prepare_initial_point(self, x0: Array) -> Array:
        return self.project(x0)

    def prepare_for_iteration(self) -> Self:
        """This problem without the data that only derivatives read."""
        return self

    def project(self, x: Array) -> Array:
        return self.function.clip(x)

    def move(self, x: Array, step: Array) -> Array:
        """The trial point. After a failed factorization the step is NaN, and that point is `x`."""
        return self.project(jnp.where(jnp.isnan(step), x, x + step))

    def project_to_free_variables(self, x: Array, gradient: Array, vector: Array) -> Array:
        """`vector` with zeros at the bounds that are active for this `gradient`."""
        if self.box is None:
            return vector
        return jnp.where(self.box.find_active_bounds(x, gradient), 0, vector)

    def evaluate_outputs(self, x: Array) -> Array:
        return self.function(x)

    def columns(self, x: Array) -> tuple[Array, Array]:
        """The outputs and their transposed Jacobian."""
        if self.sparsity is not None:
            return self.sparsity.evaluate_with_jacobian(self.function, self.evaluate_outputs, x)
        return self.function.evaluate_with_jacobian(self.evaluate_outputs, x)

    def evaluate_with_hessian(self, f: VectorFunction, x: Array) -> tuple[Array, Array, Array]:
        """The value, the gradient and the Hessian of this problem's cost or Lagrangian `f`."""
        if self.sparsity is not None:
            return self.sparsity.evaluate_with_hessian(self.function, f, x)
        return self.function.evaluate_with_hessian(f, x)

    @abstractmethod
    def value(self, x: Array) -> Array: ...

    def compute_cost(self, value: Array) -> Array:
        """A scalar that is lower at better points."""
        return value

    def get_history_value(self, x: Array, value: Array) -> Array:
        return self.compute_cost(value)

    def estimate_element_size(self, is_dense: bool) -> int:
        """About how many numbers one step reads."""
        if self.sparsity is not None:
            return sum(self.shape) + self.sparsity.entry_count
        return sum(self.shape) * (self.shape[1] if is_dense else 1)

    @property
    def max_krylov_steps(self) -> int:
        """The conjugate-gradient steps to try before a factorization."""
        return 0 if self.sparsity is None else self.sparsity.max_krylov_steps

    @property
    def step_kind(self) -> StepKind:
        return "general"

    def use_autodiff(self) -> Self:
        """This problem without finite differences, if its function has a derivative."""
        return replace(self, function=self.function.use_autodiff())

    @property
    def is_monotone(self) -> bool:
        """Whether the latest point of every solver is its best, whatever the cost."""
        return False

    # Termination. Each subclass adds `compute_optimality`.

    @property
    def is_small(self) -> bool:
        """Whether verification forms the matrix even for a matrix-free solver."""
        output_count, unknown_count = self.shape
        return (
            unknown_count <= MAX_DENSE_HESSIAN_ORDER
            and output_count * unknown_count <= MAX_DENSE_HESSIAN_ORDER**4
        )

    def apply_absolute_tolerance(self, error: Array, residual: Array) -> Array:
        """`error`, but at most `tol` where `residual` is within `atol`."""
        return jnp.where(jnp.abs(residual) <= self.atol, jnp.minimum(error, self.tol), error)

    def guess(self, residual: Array, error: Array, size: Array) -> Array:
        """A matrix-free solver's estimate of the optimality: `error` relative to `size`."""
        error = safe_relative_error(error, size)
        return mask_underflow(self.apply_absolute_tolerance(error, max_norm(residual)), residual)

    # The implicit derivative.

    @abstractmethod
    def compute_optimality_residual(self, x: Array) -> Array:
        """One number for each unknown, all zero at a solution."""

    @abstractmethod
    def compute_optimality_jacobian(self, x: Array) -> Array: ...

    def compute_cost_and_residual(self, x: Array) -> tuple[Array, Array]:
        return self.compute_cost(self.value(x)), self.compute_optimality_residual(x)

    def linearize_optimality_residual(self, x: Array) -> tuple[Array, VectorFunction]:
        """The residual, and the product of its Jacobian with a vector."""
        return self.function.linearize(self.compute_optimality_residual, x, self.is_symmetric)

    @property
    def has_sparse_optimality_jacobian(self) -> bool:
        return self.sparsity is not None and self.sparsity.has_hessian

    def factorize_optimality_jacobian(self, x: Array) -> Any:
        """A factorization with the members `solve` and `is_nonsingular`."""
        return dense.factorize_lu(self.compute_optimality_jacobian(x))

    def create_tangent_solver(self, x: Array) -> tuple[Array, VectorFunction] | None:
        """Whether the residual's Jacobian is nonsingular, and a solve that uses its structure."""
        return None

    @property
    def is_symmetric(self) -> bool:
        """Whether the optimality residual is a gradient."""
        return True

    @property
    def has_enough_equations(self) -> bool:
        """False if no solution can be locally unique."""
        return True

    def evaluate_envelope(self, x: Array) -> Array:
        """A function whose derivative at a fixed x is that of the value at the solution."""
        return jnp.zeros(self.value_shape, x.dtype)

    def prepare_for_differentiation(self) -> Self:
        """This problem in the form that suits derivatives with respect to its data."""
        return self

    def describe_constraints(self, x: Array) -> ConstraintGeometry | None:
        return self.box and ConstraintGeometry(self.box.is_fixed)

    def compute_derived_outputs(self, x: Array) -> DerivedOutputs:
        return DerivedOutputs(self.function.evaluate(x)[1] if self.function.has_aux else [])
