"""Newton's method: x ← x − t·J⁻¹F for roots, and x ← x − t·H⁻¹∇f for minima."""

import equinox as eqx
from jax import Array

from jopt.problems.minimization import Minimization
from jopt.problems.root import Root
from jopt.solvers import newton_minimization, newton_root
from jopt.solvers.base import MINIMIZATION_PROBLEMS, ROOT_PROBLEMS, Solver, State
from jopt.solvers.line_search import LineSearchState


class Newton(Solver):
    """Newton's method with a line search.

    A rectangular system takes the least-squares or the minimum-norm step, and a singular one a
    Levenberg-Marquardt step. A Hessian is shifted until its Cholesky factorization succeeds.

    Args:
        line_search: If False, take full steps without globalization.
    """

    line_search: bool = eqx.field(static=True, default=True)

    solves = MINIMIZATION_PROBLEMS + ROOT_PROBLEMS
    supported_constraints = ("bounds",)
    is_second_order = True
    tests_optimality = True

    @property
    def safeguarded(self) -> bool:
        return self.line_search

    def init(self, problem: Minimization | Root, x0: Array) -> State:
        if isinstance(problem, Root):
            return State.start(problem, x0, newton_root.BacktrackingState.create(x0))
        return State.start(problem, x0, LineSearchState.create_placeholder(x0))

    def step(self, problem: Minimization | Root, state: State) -> State:
        trial = problem.move(state.x, state.step)
        if isinstance(problem, Root):
            return newton_root.step(self, problem, state, self._linearize_root(problem, trial))
        linearization = self._linearize_gradient(problem, trial)
        return newton_minimization.step(self, problem, state, linearization)

    def _linearize_root(self, problem: Root, x: Array) -> newton_root.Linearization:
        return newton_root.linearize_with_matrix(problem, x)

    def _linearize_gradient(
        self, problem: Minimization, x: Array
    ) -> newton_minimization.Linearization:
        if problem.max_krylov_steps:
            return newton_minimization.linearize_with_fallback(problem, x)
        return newton_minimization.linearize_with_matrix(problem, x)
