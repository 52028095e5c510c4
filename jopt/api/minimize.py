"""Minimization of a scalar function."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp

from jopt.api import constraints, input_conversion, user_function
from jopt.api.entry_point import define_entry_point
from jopt.api.options import Options, get_tracing_options
from jopt.api.result import Result
from jopt.api.solve import solve_problem
from jopt.problems.base import MAX_DENSE_HESSIAN_ORDER
from jopt.problems.composite import Composite, Projection
from jopt.problems.constrained import Constrained
from jopt.problems.minimization import Minimization
from jopt.solvers.base import Solver
from jopt.solvers.bfgs import BFGS
from jopt.solvers.damped_newton import DampedNewton
from jopt.solvers.interior_point.solver import InteriorPoint
from jopt.solvers.lbfgs import LBFGS
from jopt.solvers.newton import Newton
from jopt.solvers.projected_gradient import ProjectedGradient, ProximalGradient


@define_entry_point(Minimization)
def minimize(
    fn: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...] = (),
    *,
    bounds: Any = None,
    eq: Callable[..., Any] | None = None,
    ineq: Callable[..., Any] | None = None,
    projection: Callable[[Any], Any] | None = None,
    prox: Callable[[Any, Any], Any] | None = None,
    warm_start: Result | None = None,
    **options: Unpack[Options],
) -> Result:
    """Find a local minimum of the scalar `fn(x, *args)`, starting from `x0`.

    Args:
        fn: The objective.
        x0: The initial point: a scalar, an array or any pytree.
        args: Further arguments of `fn`, `eq` and `ineq`.
        bounds: `(lower, upper)` or a `Bounds`. `fn` is never evaluated outside them.
        eq: Require `eq(x, *args) == 0`.
        ineq: Require `ineq(x, *args) <= 0`.
        projection: Restrict x to the set onto which `projection(x)` projects.
        prox: Add a convex penalty g, given by `prox(v, t)`, the minimizer of t·g(x) + ½‖x − v‖².
        warm_start: An earlier result, whose x and multipliers are the initial values if finite.
        options: The keyword arguments in `Options`.

    Returns:
        A `Result` whose `value` is that of `fn` at `x`, without the penalty of a `prox`.
    """
    if "constraints" in options:
        raise TypeError(
            f"minimize takes eq= and ineq=, not constraints=. {constraints.SIGN_ADVICE}"
        )
    arguments = {"bounds": bounds, "eq": eq, "ineq": ineq, "projection": projection, "prox": prox}
    given = [name for name, value in arguments.items() if value is not None]
    if len(given) > 1 and given[-1] in ("projection", "prox"):
        raise ValueError(
            f"{given[-1]}= cannot be combined with {given[0]}=: put both into one {given[-1]}, "
            "or use bounds, eq and ineq alone"
        )
    if warm_start is not None:
        x0 = constraints.get_warm_start_point(warm_start, x0)
    is_interior_point = isinstance(options.get("solver"), InteriorPoint)
    if is_interior_point and given in ([], ["bounds"]) or eq is not None or ineq is not None:
        traced = constraints.trace_constrained(
            fn, x0, args, eq, ineq, *get_tracing_options(options), (bounds, warm_start)
        )
        shapes = constraints.get_constraint_shapes(traced[0])
        multipliers = constraints.get_initial_multipliers(warm_start, shapes)
        return constraints.solve_constrained(Constrained, *traced, bounds, multipliers, options)

    operator = None
    if projection is not None or prox is not None:
        operator = constraints.trace_operator(x0, projection, prox)
    function, x0_arrays = user_function.trace_function(
        fn, x0, args, *get_tracing_options(options), (bounds, operator)
    )
    user_function.check_scalar_output(function.program.out, remedy=constraints.SCALAR_ADVICE)
    if operator is not None:
        problem = (Composite if prox else Projection)(function, operator)
        solver = ProximalGradient if prox else ProjectedGradient
        solution = solve_problem(problem, x0_arrays, solver, options, constraints=tuple(given))
        return solution.result

    def select_solver() -> type[Solver] | tuple[type[Solver], ...]:
        is_small = function.program.x.size <= MAX_DENSE_HESSIAN_ORDER
        if not is_small:
            return DampedNewton, LBFGS
        return DampedNewton if function.modes.hessian else BFGS if bounds is None else LBFGS

    solution = solve_problem(
        Minimization(function),
        x0_arrays,
        select_solver(),
        options,
        bounds=bounds,
        krylov_solver=Newton,  # which forms the Hessian only where it must
    )
    return solution.result


def soft_threshold(alpha: Any) -> Callable[[Any, Any], Any]:
    """Create the proximal operator of the penalty alpha·‖x‖₁.

    Args:
        alpha: The weight: a scalar, or a pytree that has the structure of x or a prefix of it.

    Returns:
        A function `prox(x, t)` for the `prox` argument of `minimize`.
    """

    def prox(x: Any, t: Any) -> Any:
        def shrink_subtree(weight: Any, subtree: Any) -> Any:
            return jax.tree.map(lambda v: v - jnp.clip(v, -t * weight, t * weight), subtree)

        return jax.tree.map(shrink_subtree, input_conversion.as_data("alpha", alpha, False), x)

    return prox
