"""Test sets with constraints: Maros-Meszaros, and CUTEst problems through sif2jax.

If JOPT_BENCHMARK_CACHE names a directory, the results of Ipopt and SLSQP are stored there.
"""

import contextlib
import os
import re
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree

import jopt
from reference_problems import maros_meszaros

ACCURACY = 1e-5
FEASIBILITY_TOLERANCE = 1e-7
# The settings of Ipopt and SLSQP.
COMPARISON_TOLERANCE, COMPARISON_MAX_ITERATIONS = 1e-10, 3000
MAX_UNKNOWNS, MAX_CONSTRAINTS = 20, 100


def _report(implementation, name, is_solved, is_false_success):
    """Print the progress, and return an item of a test set."""
    outcome = "solved" if is_solved else "FALSE SUCCESS" if is_false_success else "not solved"
    print(f"{name}: {implementation}: {outcome}", file=sys.stderr, flush=True)
    return implementation, (name, bool(is_solved), bool(is_false_success))


def run_maros_meszaros():
    for name in maros_meszaros.names():
        problem = maros_meszaros.load(name)
        result = jopt.solve_qp(**problem.arguments)
        is_accurate, converged = problem.error(np.asarray(result.x)) <= ACCURACY, result.converged
        yield _report("jopt", name, converged and is_accurate, converged and not is_accurate)


def convert_problem(problem):
    """A sif2jax problem as arguments of `minimize`. Its inequalities have the other sign."""
    x0 = np.array(problem.y0, float)
    shapes = jax.eval_shape(getattr(problem, "constraint", lambda x: (None, None)), x0)
    constraints = {
        name: lambda x, i=i, sign=sign: sign * ravel_pytree(problem.constraint(x)[i])[0]
        for i, (name, sign) in enumerate([("eq", 1), ("ineq", -1)])
        if shapes[i] is not None
    }
    bounds = problem.bounds and jopt.Bounds(*problem.bounds)
    return {"fn": lambda x: problem.objective(x, problem.args), "x0": x0, "bounds": bounds} | (
        constraints
    )


class CompiledProblem:
    """Values and derivatives as NumPy arrays, for the other solvers and the independent check."""

    def __init__(self, fn, x0, bounds, eq=lambda x: x[:0], ineq=lambda x: x[:0]):
        def evaluate(x):
            return jnp.concatenate([jnp.reshape(fn(x), 1), eq(x), ineq(x)])

        self.x0 = x0
        self.lower, self.upper = map(np.array, bounds or np.outer([-1, 1], x0 + np.inf))
        self.is_equality = np.repeat(
            [True, False], [jax.eval_shape(f, x0).size for f in (eq, ineq)]
        )
        self._linearize = jax.jit(jax.jacfwd(lambda x: (evaluate(x),) * 2, has_aux=True))
        self._hessian = jax.jit(jax.hessian(lambda x, weights: weights @ evaluate(x)))

    def linearize(self, x):
        """The objective, its gradient, the constraints and their Jacobian."""
        jacobian, outputs = map(np.array, self._linearize(np.array(x, float)))
        return outputs[0], jacobian[0], outputs[1:], jacobian[1:]

    def compute_hessian(self, x, objective_weight, multipliers):
        return np.array(self._hessian(x, np.append(objective_weight, multipliers)))

    def _compute_violations(self, x):
        """Each constraint as an inequality: its value over its tolerance, and its gradient."""
        (*_, values, jacobian), identity = self.linearize(x), np.eye(x.size)
        values = np.r_[self.lower - x, x - self.upper, values, -values[self.is_equality]]
        normals = np.r_[-identity, identity, jacobian, -jacobian[self.is_equality]]
        return values / (FEASIBILITY_TOLERANCE * (1 + np.abs(normals) @ np.abs(x))), normals

    def compute_feasible_value(self, x):
        """The objective, or infinity if x is infeasible."""
        value = self.linearize(x)[0]
        is_feasible = np.all(self._compute_violations(x)[0] <= 1)
        return value if is_feasible and np.isfinite(value) else np.inf

    def is_kkt_point(self, x):
        """Whether x is feasible, and there are multipliers that cancel the gradient."""
        (violations, normals), gradient = self._compute_violations(x), self.linearize(x)[1]
        if not (np.all(violations <= 1) and np.isfinite(gradient).all()):
            return False
        active = np.vstack([normals[violations >= -1], 0 * x])
        residual = scipy.optimize.nnls(active.T, -gradient, maxiter=10_000)[1]
        return residual <= ACCURACY * max(1, np.linalg.norm(gradient))


def solve_with_slsqp(problem):
    constraints = [
        {
            "type": name,
            "fun": lambda x, mask=mask: -problem.linearize(x)[2][mask],
            "jac": lambda x, mask=mask: -problem.linearize(x)[3][mask],
        }
        for name, mask in [("eq", problem.is_equality), ("ineq", ~problem.is_equality)]
        if mask.any()
    ]
    result = scipy.optimize.minimize(
        lambda x: problem.linearize(x)[:2],
        problem.x0,
        method="SLSQP",
        jac=True,
        bounds=scipy.optimize.Bounds(problem.lower, problem.upper),
        constraints=constraints,
        tol=COMPARISON_TOLERANCE,
        options={"maxiter": COMPARISON_MAX_ITERATIONS},
    )
    return result.x, result.success


def solve_with_ipopt(problem):
    """Ipopt with MUMPS and the exact Hessian. "Solved to acceptable level" counts as success."""
    import casadi

    class Callback(casadi.Callback):
        def __init__(self, function, input_sizes, output_shapes):
            super().__init__()
            self.function, self.sizes, self.shapes = function, input_sizes, output_shapes
            self.construct("callback", {})

        def get_n_in(self):
            return len(self.sizes)

        def get_n_out(self):
            return len(self.shapes)

        def get_sparsity_in(self, index):
            return casadi.Sparsity.dense(self.sizes[index])

        def get_sparsity_out(self, index):
            return casadi.Sparsity.dense(*self.shapes[index])

        def eval(self, inputs):
            outputs = self.function(*(np.array(array).ravel() for array in inputs))
            return [casadi.DM(np.reshape(*pair)) for pair in zip(outputs, self.shapes, strict=True)]

    n, m = problem.x0.size, problem.is_equality.size
    linearize = Callback(problem.linearize, [n], [(1, 1), (n, 1), (m, 1), (m, n)])
    hessian = Callback(lambda *inputs: [problem.compute_hessian(*inputs)], [n, 1, m], [(n, n)])
    x, parameters, weight, multipliers = (casadi.MX.sym("input", size) for size in (n, 0, 1, m))
    value, gradient, constraints, jacobian = linearize(x)
    options = {
        "grad_f": casadi.Function("grad_f", [x, parameters], [value, gradient]),
        "jac_g": casadi.Function("jac_g", [x, parameters], [constraints, jacobian]),
        "hess_lag": casadi.Function(
            "hess_lag",
            [x, parameters, weight, multipliers],
            [casadi.triu(hessian(x, weight, multipliers))],
        ),
        "no_nlp_grad": True,
        "calc_lam_p": False,
        "print_time": False,
        "show_eval_warnings": False,
        "ipopt": {
            "tol": COMPARISON_TOLERANCE,
            "max_iter": COMPARISON_MAX_ITERATIONS,
            "print_level": 0,
            "sb": "yes",
        },
    }
    solver = casadi.nlpsol("solver", "ipopt", {"x": x, "f": value, "g": constraints}, options)
    lower_limits = np.where(problem.is_equality, 0, -np.inf)
    result = solver(x0=problem.x0, lbx=problem.lower, ubx=problem.upper, lbg=lower_limits, ubg=0)
    return np.array(result["x"]).ravel(), solver.stats()["success"]


def run_comparisons(name, problem):
    """For Ipopt and SLSQP, the last point and whether the solver reported success."""
    directory, results = os.environ.get("JOPT_BENCHMARK_CACHE"), {}
    for implementation, solve in [("Ipopt", solve_with_ipopt), ("SciPy SLSQP", solve_with_slsqp)]:
        path = directory and Path(directory, f"{name}-{solve.__name__}.npy")
        row = np.load(path) if path and path.exists() else np.append(*solve(problem))
        if path:
            np.save(path, row)
        results[implementation] = row[:-1], bool(row[-1])
    return results


def classify_results(source, problem, results):
    """For each implementation, whether it solved the problem, and whether its success is false.

    Solved means success at the lowest feasible value among all results and the recorded solution.
    The recorded values alone are not enough: several problems differ from their originals. A false
    success is one at a higher or infeasible point that is not a KKT point.
    """
    points = [x for x, _ in results.values()]
    with contextlib.suppress(NotImplementedError, TypeError):  # some have no recorded solution
        points.append(np.array(source.expected_result, float) + 0 * problem.x0)
    best = min(map(problem.compute_feasible_value, points))
    threshold = best + ACCURACY * max(1, abs(best))
    for implementation, (x, converged) in results.items():
        is_lowest = problem.compute_feasible_value(x) <= threshold < np.inf
        is_false_success = converged and not is_lowest and not problem.is_kkt_point(x)
        yield implementation, converged and is_lowest, is_false_success


def _is_small(problem):
    x0 = jax.eval_shape(lambda: problem.y0)
    if x0.size > MAX_UNKNOWNS:
        return False
    constraints = jax.eval_shape(getattr(problem, "constraint", lambda x: ()), x0)
    return sum(leaf.size for leaf in jax.tree.leaves(constraints)) <= MAX_CONSTRAINTS


def select_problems(family):
    """The small sif2jax problems of the family "HS", "constrained" or "bounded"."""
    import sif2jax

    if family == "bounded":
        return filter(_is_small, sif2jax.bounded_minimisation_problems)
    return (
        problem
        for problem in sif2jax.constrained_minimisation_problems
        if bool(re.fullmatch(r"HS\d+", problem.name)) == (family == "HS")
        and problem.name != "HS108"  # unbounded as transcribed
        and _is_small(problem)
    )


def run_cutest(family):
    for source in select_problems(family):
        if source.name == "HS105":  # a Python loop of 235 terms, too slow to compile
            yield _report("jopt", source.name, False, False)
            continue
        arguments = convert_problem(source)
        problem, result = CompiledProblem(**arguments), jopt.minimize(**arguments)
        results = {"jopt": (np.array(result.x), bool(result.converged))}
        results |= run_comparisons(source.name, problem)
        for implementation, *outcome in classify_results(source, problem, results):
            yield _report(implementation, source.name, *outcome)
        jax.clear_caches()


# Each yields `(implementation, (problem name, is_solved, is_false_success))`.
SWEEPS = {
    "Maros-Meszaros": run_maros_meszaros,
    "Hock-Schittkowski": partial(run_cutest, "HS"),
    "CUTEst constrained": partial(run_cutest, "constrained"),
    "CUTEst bounded": partial(run_cutest, "bounded"),
}
