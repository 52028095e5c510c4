"""From a problem and its options to a result."""

from functools import cache
from typing import Any, NamedTuple

import jax

from jopt.api import input_conversion
from jopt.api.bounds import parse_bounds
from jopt.api.compilation import SolveArguments, SolveArrays, run_compiled_solve
from jopt.api.options import Options, StepLimit, check_matrix_size, check_options, get_backend
from jopt.api.result import History, Multipliers, Result
from jopt.api.sparsity import add_sparsity
from jopt.driver.loop import LoopSettings
from jopt.implicit.tangent_solve import Implicit
from jopt.problems.base import Problem
from jopt.problems.constrained import Constrained
from jopt.problems.minimization import Minimization
from jopt.solvers.base import MINIMIZATION_PROBLEMS, Solver
from jopt.tracing.mesh import get_mesh

# A minimum is only as accurate as the finite-difference gradient that locates it.
_FINITE_DIFFERENCE_TOL = {4: 1e-2, 8: 1e-5}
_SOLVERS_BY_CONSTRAINT = {
    "bounds": "ProjectedNewton, LevenbergMarquardt or LBFGS",
    "eq": "NewtonKKT or InteriorPoint",
    "ineq": "InteriorPoint",
    "projection": "ProjectedGradient",
    "prox": "ProximalGradient",
}
_DEFAULT_DERIVATIVE = Implicit()


class Solution(NamedTuple):
    result: Result
    model_outputs: Any  # from `Problem.compute_derived_outputs`
    warm_start_cache: Any  # from `Solver.get_warm_start_cache`


@cache
def _create_solver(solver_type: type[Solver]) -> Solver:
    return solver_type()


def _check_solver(solver: Any, problem: Problem, constraints: tuple[str, ...]) -> None:
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be an instance such as jopt.Newton(), got {solver!r}")
    name, function, (output_count, unknown_count) = (
        type(solver).__name__,
        problem.function,
        problem.shape,
    )
    if problem.name not in solver.solves:
        raise TypeError(
            f"solver {name} does not support {problem.name}; it supports {', '.join(solver.solves)}"
        )
    for constraint in constraints:
        if constraint not in solver.supported_constraints:
            raise TypeError(
                f"solver {name} does not support {constraint}=; "
                f"use {_SOLVERS_BY_CONSTRAINT[constraint]}"
            )
    is_rectangular = not isinstance(problem, Minimization) and output_count != unknown_count
    if solver.requires_square_system and is_rectangular:
        raise ValueError(
            f"solver {name} needs as many equations as unknowns, got {output_count} and "
            f"{unknown_count}: use LevenbergMarquardt"
        )
    if solver.dense and problem.sparsity is None:
        remedy = "use a matrix-free solver, such as NewtonKrylov or LBFGS"
        if isinstance(problem, Constrained):  # its matrices include the multipliers
            unknown_count += output_count
            remedy = "use bounds or a projection alone, or make its derivatives sparse"
        check_matrix_size(f"solver {name}", max(output_count, unknown_count), unknown_count, remedy)
    if solver.needs_derivatives and function.uses_autodiff and not function.modes.gradient:
        raise TypeError(
            f"solver {name} needs a derivative, and JAX has none for this function: give it a "
            f'jax.custom_jvp, or use differences with {name}(derivatives="central")'
        )


def _build_result(problem: Problem, arrays: SolveArrays) -> Result:
    program, multipliers = problem.function.program, {}
    if arrays.derived.constraint_multipliers is not None:
        multipliers = program.out.unflatten(arrays.derived.constraint_multipliers)[1]
    if arrays.bound_multipliers is not None:
        lower, upper = map(program.x.unflatten, arrays.bound_multipliers)
        multipliers |= {"lower": lower, "upper": upper}
    value, history = arrays.value, arrays.history
    return Result(
        x=program.x.unflatten(arrays.x),
        value=program.out.unflatten(value) if isinstance(value, list) else value,
        optimality=arrays.optimality,
        **arrays.status_fields,
        steps=arrays.steps,
        multipliers=Multipliers(**multipliers) if multipliers else None,
        aux=program.aux.unflatten(arrays.derived.aux),
        history=history and History(program.x.unflatten(history[0]), *history[1:]),
        constraint_geometry=arrays.constraint_geometry,
        value_kind=problem.value_kind,
    )


def solve_problem(
    problem: Problem,
    x0: list[Any],
    default_solver: type[Solver] | tuple[type[Solver], ...],
    options: Options,
    *,
    bounds: Any = None,
    constraints: tuple[str, ...] = (),
    jac_sparsity: Any = None,
    krylov_solver: type[Solver] | None = None,
) -> Solution:
    """Check the options, and solve `problem` from the arrays `x0`.

    `constraints` names the arguments other than `bounds` that the solver must support. If
    `default_solver` is a pair, the first is for a sparse problem and the second for any other.
    `krylov_solver` is the default for a sparse problem that conjugate gradients may solve faster.
    """
    check_options(problem.name, options)
    program = problem.function.program
    if bounds is not None:
        bounds = parse_bounds(bounds, program.x, problem.name != "minimize")
        constraints = *constraints, "bounds"
    backend = get_backend(options)
    types = default_solver if isinstance(default_solver, tuple) else (default_solver,)
    solvers = (
        [*map(_create_solver, types)] if options.get("solver") is None else [options["solver"]]
    )
    problem = add_sparsity(problem, x0, solvers[0], jac_sparsity, len(solvers) > 1, backend)
    solver: Any = solvers[-1 if problem.sparsity is None else 0]
    if options.get("solver") is None and krylov_solver and problem.max_krylov_steps:
        solver = _create_solver(krylov_solver)
    _check_solver(solver, problem, constraints)
    derivative = options.get("derivative") or _DEFAULT_DERIVATIVE
    if not isinstance(derivative, Implicit):
        raise TypeError(f"derivative must be a jopt.Implicit(...), got {derivative!r}")
    if derivative.method == "dense" and not problem.has_sparse_optimality_jacobian:
        check_matrix_size("derivative", program.x.size, program.x.size, 'use Implicit("iterative")')

    tol, atol = options.get("tol"), options.get("atol")
    if tol is None:
        is_inexact = solver.has_truncation_error and problem.name in MINIMIZATION_PROBLEMS
        defaults = _FINITE_DIFFERENCE_TOL if is_inexact else problem.default_tol
        tol = defaults[max(array.dtype.itemsize for array in x0)]
    tol = input_conversion.check_scalar("tol", tol, 0)
    atol = 0.0 if atol is None else input_conversion.check_scalar("atol", atol, 0)
    limit: Any = options.get("max_steps")
    if not isinstance(limit, StepLimit):
        limit = StepLimit.from_integer(solver.max_steps if limit is None else limit)
    history_length = int(limit.steps) + 1 if options.get("history") else 0
    check_matrix_size("history", history_length, program.x.size, "lower max_steps")

    solver = solver.prepare(problem, x0)
    settings = LoopSettings(history_length, bool(options.get("progress")), backend)
    arguments = SolveArguments(problem, solver, x0, bounds, derivative, tol, atol, limit.steps)
    # JAX cannot batch over a sharded axis what was traced without its mesh.
    with jax.sharding.use_abstract_mesh(get_mesh((problem, x0, bounds))):
        arrays = run_compiled_solve(settings, arguments)
    result = _build_result(problem, arrays)
    return Solution(result, arrays.derived.model_outputs, arrays.warm_start_cache)
