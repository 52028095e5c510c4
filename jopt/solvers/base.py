"""The solver protocol: settings, and two pure functions over a state."""

import math
from abc import abstractmethod
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jopt.linalg.numerics import VectorFunction
from jopt.problems.base import Problem
from jopt.problems.status import Status, select_status
from jopt.tracing.finite_differences import check_method

# Values for `Solver.solves`.
LEAST_SQUARES_PROBLEMS = ("least_squares", "curve_fit")
MINIMIZATION_PROBLEMS = ("minimize", *LEAST_SQUARES_PROBLEMS)
ROOT_PROBLEMS = ("root", "fixed_point")


class State(NamedTuple):
    """A step evaluates the trial point `x + step`, accepts or rejects it, and proposes the next.

    The first trial point is `x0`, so that the loop has one call site of `fn`.

    Attributes:
        x: The last accepted point.
        value: The objective or the residual at `x`.
        step: The offset of the next trial point.
        optimality: An estimate of the optimality measure. At or below `tol`, `x` is verified.
        status: The status that the solve would report if it ended now, so `MAX_STEPS` while it can
            continue. Any other status ends it.
        fresh: True until the first trial point has been evaluated.
        needs_verification: True if the solver has no further step from `x`.
        cost_rounding_error: The measured rounding error of the cost; zero before any verification.
        memory: The solver's own state.
    """

    x: Array
    value: Array
    step: Array
    optimality: Array
    status: Array
    fresh: Array
    needs_verification: Array
    cost_rounding_error: Array
    memory: Any

    @staticmethod
    def start(problem: Problem, x: Array, memory: Any = None) -> "State":
        """Create the state before the first step.

        Args:
            problem: The problem being solved.
            x: The initial point.
            memory: The initial value of the solver's own state, any pytree of arrays.

        Returns:
            A state whose first trial point is `x`.
        """
        return State(
            x=x,
            value=jnp.full(problem.value_shape, jnp.nan, x.dtype),
            step=jnp.zeros_like(x),
            optimality=jnp.asarray(jnp.inf, x.dtype),
            status=jnp.int32(Status.MAX_STEPS),
            fresh=jnp.asarray(True),
            needs_verification=jnp.asarray(False),
            cost_rounding_error=jnp.zeros((), x.dtype),
            memory=memory,
        )

    @property
    def is_running(self) -> Array:
        return self.status == Status.MAX_STEPS

    def next(
        self,
        x: Array,
        value: Array,
        step: Array,
        optimality: Array,
        memory: Any,
        *,
        finite: ArrayLike,
        certified: ArrayLike = False,
        needs_verification: ArrayLike = False,
    ) -> "State":
        """Create the state after a step.

        Args:
            x: The accepted point.
            value: The objective or the residual at `x`.
            step: The offset of the next trial point.
            optimality: An estimate of the optimality measure at `x`.
            memory: The solver's own state.
            finite: Whether the values at this step's trial point were finite.
            certified: Whether the solver has evaluated the problem's termination test at `x`, and
                it passed.
            needs_verification: Whether the solver has no further step from `x`.

        Returns:
            The next state.
        """
        status = select_status(
            (certified, Status.CONVERGED),
            (self.fresh & jnp.logical_not(finite), Status.NONFINITE),
            otherwise=Status.MAX_STEPS,
        )
        return State(
            x=x,
            value=value,
            step=step,
            optimality=optimality,
            status=status,
            fresh=jnp.asarray(False),
            needs_verification=jnp.logical_and(needs_verification, status == Status.MAX_STEPS),
            cost_rounding_error=self.cost_rounding_error,
            memory=memory,
        )


class Solver(eqx.Module):
    """Settings, and two pure functions over a `State`.

    Args:
        derivatives: How steps compute derivatives: "autodiff", or as a cross-check one of the
            finite-difference methods "forward", "backward", "central" and "complex_step".
    """

    derivatives: str = eqx.field(static=True, default="autodiff", kw_only=True)

    #: The names of the entry points that it supports.
    solves: ClassVar[tuple[str, ...]]
    #: The constraint arguments that it supports.
    supported_constraints: ClassVar[tuple[str, ...]] = ()
    #: The default of `max_steps`.
    max_steps: ClassVar[int] = 1000
    #: Whether recovery may take Newton steps when the solver's own steps fail.
    is_second_order: ClassVar[bool] = False
    #: Whether, if it is dense, its step evaluates the termination test.
    tests_optimality: ClassVar[bool] = False
    needs_derivatives: ClassVar[bool] = True
    requires_square_system: ClassVar[bool] = False

    @property
    def dense(self) -> bool:
        """Whether it stores an n-by-n matrix."""
        return True

    @property
    def safeguarded(self) -> bool:
        """False for a method without globalization, whose iterates recovery must not change."""
        return True

    @property
    def is_monotone(self) -> bool:
        """Whether its latest point always has the lowest cost."""
        return self.safeguarded

    @property
    def has_truncation_error(self) -> bool:
        """Whether its derivatives are difference quotients."""
        return self.derivatives in ("forward", "backward", "central")

    def __check_init__(self) -> None:
        check_method("derivatives", self.derivatives)

    def check_range(self, name: str, value: Any, above: float, below: float = math.inf) -> None:
        """Raise if a numeric setting is out of range. None and traced values are not checked."""
        if isinstance(value, Real) and not above < float(value) < below:
            raise ValueError(
                f"{type(self).__name__}: {name} must lie in ({above}, {below}), got {value}"
            )

    def prepare(self, problem: Any, x0: list[Any]) -> "Solver":
        """The solver that is passed to `jit`. This runs on every call, with the arrays of `x0`."""
        return self

    @abstractmethod
    def init(self, problem: Any, x0: Array) -> State: ...

    @abstractmethod
    def step(self, problem: Any, state: State) -> State: ...

    def verify_and_recover(self, problem: Any, state: State) -> State:
        """Handle `state.needs_verification` for a problem that the driver does not verify."""
        return state

    def get_preconditioner(self) -> VectorFunction | None:
        """An approximate inverse of the optimality residual's Jacobian, for the derivative."""
        return None

    def get_curvature(self, state: State) -> Array | None:
        """The diagonal of the cost's Hessian at `state.x`, if the state holds it."""
        return None

    def get_warm_start_cache(self, state: State) -> Any:
        """Values at the last point that the solve of a nearby problem can reuse."""
        return None
