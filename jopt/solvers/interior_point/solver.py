"""A primal-dual interior-point method: Newton steps on ∇L = 0, c + s = 0 and sy = μ, as μ falls.

The iterates follow the central path until the active set can be predicted. A `Polish` then supplies
the trial points. If it fails, the path continues from its last iterate. `nonlinear.py` and
`quadratic.py` hold the iteration for each problem class.
"""

from types import ModuleType
from typing import ClassVar

import equinox as eqx
from jax import Array

from jopt.problems.constrained import Constrained
from jopt.problems.quadratic_program import QuadraticProgram
from jopt.solvers.base import Solver, State
from jopt.solvers.interior_point import nonlinear, quadratic


def _select_iteration(problem: Constrained) -> ModuleType:
    return quadratic if isinstance(problem, QuadraticProgram) else nonlinear


class InteriorPoint(Solver):
    """For any mix of `eq`, `ineq` and `bounds`, convex or not, and for `solve_qp`.

    Args:
        line_search: If False, every step has the largest length that keeps the slacks and the
            multipliers positive. `solve_qp` uses no line search.
    """

    line_search: bool = eqx.field(static=True, default=True)

    solves: ClassVar[tuple[str, ...]] = ("minimize", "solve_qp")
    supported_constraints: ClassVar[tuple[str, ...]] = ("eq", "ineq", "bounds")
    tests_optimality: ClassVar[bool] = True

    def init(self, problem: Constrained, z0: Array) -> State:
        return _select_iteration(problem).init(problem, z0)

    def step(self, problem: Constrained, state: State) -> State:
        if isinstance(problem, QuadraticProgram):
            return quadratic.step(problem, state)
        return nonlinear.step(problem, state, self.line_search)

    def verify_and_recover(self, problem: Constrained, state: State) -> State:
        return _select_iteration(problem).verify_and_recover(problem, state)


class NewtonKKT(InteriorPoint):
    """Newton's method for equalities: Hs + Jᵀν = −∇f and Js = −c, from any initial point.

    Args:
        line_search: If False, it takes full steps, without globalization.
    """

    supported_constraints: ClassVar[tuple[str, ...]] = ("eq",)
