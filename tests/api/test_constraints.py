import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jopt
from examples import classical_constraints, mpc
from jopt import Multipliers, Status, diagnostics

pytestmark = pytest.mark.filterwarnings("ignore::jopt.ConvergenceWarning")

# name: objective, equality, inequality, lower bound, x0, then the solution or the status.
# The inequality -1 and the equality 0 always hold.
PROGRAMS = {
    "empty rows": (
        lambda a, b: a * a / 2 + a + b * b,
        lambda a, b: 0 * a,
        lambda a, b: 0 * a,
        -np.inf,
        [3, 1],
        [-1, 0],
    ),
    "infinite row": (
        lambda a, b: (a - 1) ** 2 + b * b,
        None,
        lambda a, b: a - np.inf,
        -np.inf,
        [3, 1],
        [1, 0],
    ),
    "infeasible": (
        lambda a, b: a * a + b * b,
        lambda a, b: a + b - 1,
        lambda a, b: 2 - a,
        0,
        [1, 1],
        Status.INFEASIBLE,
    ),
    "no real root": (
        lambda a, b: a + b,
        lambda a, b: a * a + b * b + 1,
        None,
        -np.inf,
        [1, 2],
        Status.INFEASIBLE,
    ),
    "unbounded": (lambda a, b: -a, lambda a, b: a - 2 * b, None, 0, [1, 1], Status.UNBOUNDED),
    "unbounded valley": (lambda a, b: (a - b) ** 2 - a, None, None, 0, [1, 1], Status.UNBOUNDED),
    "unbounded slowly": (lambda a, b: b * b - jnp.log(a), None, None, 0, [1, 1], Status.UNBOUNDED),
    "start at the center": (
        lambda a, b: a + b,
        lambda a, b: a * a + b * b - 2,
        None,
        -np.inf,
        [0, 0],
        [-1, -1],
    ),
    "start at the maximum": (
        lambda a, b: a + b,
        lambda a, b: a * a + b * b - 2,
        None,
        -np.inf,
        [1, 1],
        [-1, -1],
    ),
    "maximum on a bound": (lambda a, b: -a * a + b, None, lambda a, b: a - 1, 0, [0, 0], [1, 0]),
    "inflection": (lambda a, b: (a - 2) ** 3, lambda a, b: a - b, None, 0, [3, 3], [0, 0]),
    "weakly active": (lambda a, b: a * b + (a * a + b * b) / 9, None, None, 0, [1, 2], [0, 0]),
    "quartic at zero": (
        lambda a, b: a**4 + (b - 1) ** 2,
        lambda a, b: b - 2,
        None,
        -np.inf,
        [1, 1],
        [0, 2],
    ),
    "cancellation at zero": (
        lambda a, b: a + b,
        None,
        lambda a, b: (a - 0.7) ** 2 + (b - 0.7) ** 2 - 0.98,
        -np.inf,
        [1, 0.3],
        [0, 0],
    ),
    "start where f is infinite": (
        lambda a, b: -jnp.log(a) - 3 * jnp.log(b),
        lambda a, b: a + b - 1,
        None,
        0,
        [0, 0],
        [0.25, 0.75],
    ),
    "far constraint": (
        lambda a, b: a * a + b * b,
        None,
        lambda a, b: 1e9 - a,
        -np.inf,
        [1, 1],
        [1e9, 0],
    ),
    "far start": (
        lambda a, b: (a - 3) ** 2 + (b - 4) ** 2,
        None,
        lambda a, b: a * a + b * b - 1,
        -np.inf,
        [1e8, -1e8],
        [0.6, 0.8],
    ),
    "one far entry": (
        lambda a, b: (a - 3) ** 2 + (b - 4) ** 2,
        None,
        lambda a, b: a * a + b * b - 1,
        -np.inf,
        [1e7, 1],
        [0.6, 0.8],
    ),
    "tiny start": (
        lambda a, b: (a - 3) ** 2 + (b - 4) ** 2,
        None,
        lambda a, b: a * a + b * b - 1,
        0,
        [1e-12, 1e-15],
        [0.6, 0.8],
    ),
    "Maratos": (
        lambda a, b: 2 * (a * a + b * b - 1) - a,
        lambda a, b: a * a + b * b - 1,
        None,
        -np.inf,
        [0.8, 0.6],
        [1, 0],
    ),
    "NaN": (lambda a, b: a * np.nan, None, None, 0, [1, 1], Status.NONFINITE),
}


QUICK_PROGRAMS = [
    "empty rows",
    "infeasible",
    "unbounded",
    "inflection",
    "start where f is infinite",
]


@pytest.mark.parametrize(
    "names",
    [
        QUICK_PROGRAMS,
        pytest.param([n for n in PROGRAMS if n not in QUICK_PROGRAMS], marks=pytest.mark.long),
    ],
)
def test_minimize_degenerate_programs_give_expected_result_at_any_scale(names, subtests):
    """One compilation covers all programs: the first argument after x selects one."""

    def create_switch(column, default):
        functions = [PROGRAMS[n][column] or (lambda a, b: default + 0 * a) for n in names]
        return lambda x, index, scale: scale[column] * jax.lax.switch(index, functions, *x)

    @jax.jit
    def solve(index, lower, x0, scale):
        fn, eq, ineq = create_switch(0, None), create_switch(1, 0.0), create_switch(2, -1.0)
        return jopt.minimize(fn, x0, (index, scale), bounds=(lower, None), eq=eq, ineq=ineq)

    for index, name in enumerate(names):
        *_, lower, x0, expected = PROGRAMS[name]
        for scale in np.array([[1, 1, 1], [1e12, 1e-6, 1e3], [1e-12, 1e5, 1e-8]]):
            result = solve(index, float(lower), np.array(x0, float), scale)
            with subtests.test(name):
                if isinstance(expected, Status):
                    assert result.status == expected
                    assert "local" in result.message or expected is not Status.INFEASIBLE
                else:
                    assert_allclose(
                        result.check().x, expected, 1e-8, 1e-5 if "quartic" in name else 1e-9
                    )


@pytest.mark.long
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_minimize_diverging_iterates_converge_only_if_feasible(dtype):
    def solve(offset):
        def eq(x):
            u, v = x
            return jnp.stack([u - v, (offset > 0) * (u - v) + offset + (u + v) ** -0.125])

        return jopt.minimize(lambda x: (x[0] - x[1]) ** 2, np.ones(2, dtype), eq=eq)

    results = jax.vmap(solve)(np.r_[-0.4, np.geomspace(1e-3, 0.05, 16)].astype(dtype))
    assert results.converged[0] and not results.converged[1:].any()
    assert_allclose(results.x[0], 0.4**-8 / 2, 1e-3)


def test_minimize_textbook_problems_return_known_multipliers():
    ball = classical_constraints.nearest_in_ball(np.array([3.0, 4.0])).check()
    assert_allclose([*ball.x, ball.multipliers.ineq, ball.value], [0.6, 0.8, 4, 16], 1e-10)
    counts = np.array([3, 4] + [1] * 11)
    unigram = classical_constraints.unigram(counts).check()
    assert_allclose([*unigram.x, unigram.multipliers.eq], [*counts / 18, 18], 1e-8)

    data = np.random.default_rng(0).normal(size=(30, 4))
    scatter = np.cov(data.T) * 29
    eigenvalues, eigenvectors = np.linalg.eigh(scatter)
    for start in (np.ones(4), np.zeros(4), *eigenvectors.T):
        component = classical_constraints.principal_component(scatter, start).check()
        assert_allclose(
            [abs(component.x @ eigenvectors[:, -1]), component.multipliers.eq], [1, eigenvalues[-1]]
        )


def test_newton_kkt_quadratic_objective_converges_in_one_step():
    P, solver = np.array([[4.0, 1], [1, 2]]), jopt.NewtonKKT(line_search=False)
    result = jopt.minimize(
        lambda x: x @ P @ x / 2, [5, -9], eq=lambda x: x.sum() - 1, solver=solver, history=True
    )
    assert_allclose(
        [*result.check().history.x[1], result.multipliers.eq], [0.25, 0.75, -1.75], 1e-9
    )


def test_minimize_entropy_matches_softmax_derivatives():
    def solve(b):
        result = jopt.minimize(
            lambda x: 0.5 * x @ jnp.log(x) - 0.3 * x[0] - b * x[1],
            [0.5, 0.5],
            eq=lambda x: {"total": x.sum() - 1},
            bounds=(0, 1),
        )
        return jnp.stack([result.x[1], result.value, result.multipliers.eq["total"]])

    def exact(b):
        total = 0.5 * jnp.logaddexp(0.3 / 0.5, b / 0.5)
        return jnp.stack([jax.nn.sigmoid((b - 0.3) / 0.5), -total, total - 0.5])

    derivatives = jax.jit(
        lambda b: [(f(b), jax.jacrev(f)(b), jax.hessian(f)(b)) for f in (solve, exact)]
    )
    for b in (0.9, -8.0):
        assert_allclose(*derivatives(b), 1e-7, 1e-12)


@pytest.mark.slow
def test_solve_qp_warm_start_in_scan_takes_fewer_steps():
    states, plans, first = mpc.simulate(jnp.array([3.0, 0.0]))
    assert abs(states[-1]).max() < 1e-3
    assert_allclose(abs(states[:, 1]).max(), mpc.TOP_SPEED)
    assert plans.check().steps[0] == 0 and plans.steps.mean() < first.steps / 3


def test_diagnostics_ball_constraint_match_closed_forms():
    def fn(w):
        return jnp.sum((w - np.array([3, 4])) ** 2)

    ball, w = {"ineq": lambda w: w @ w - 1}, np.array([0.6, 0.8])
    assert_allclose(diagnostics.lagrangian(fn, [1, 1], Multipliers(ineq=4), **ball), 17)
    assert_allclose(diagnostics.kkt_residuals(fn, w, Multipliers(ineq=4), **ball), 0, atol=1e-14)
    assert_allclose(
        diagnostics.kkt_residuals(fn, [1, 1], Multipliers(ineq=-2), **ball), [10, 1, 2, 2]
    )
    assert_allclose(diagnostics.second_order(fn, w, Multipliers(ineq=4), **ball).eigenvalues, 10)

    dual = jax.jit(
        jax.value_and_grad(lambda y: diagnostics.dual_function(fn, w, Multipliers(ineq=y), **ball))
    )
    assert_allclose(dual(1.5), [25 * 1.5 / 2.5 - 1.5, 25 / 2.5**2 - 1])
    assert dual(-2.0)[0] == -np.inf


@pytest.mark.long
def test_solve_dual_convex_problem_has_zero_gap():
    def fn(w):
        return jnp.sum((w - np.array([3, 4])) ** 2)

    ball, w = {"ineq": lambda w: w @ w - 1}, np.array([0.6, 0.8])
    best = diagnostics.solve_dual(fn, w, **ball).check()
    assert_allclose([best.x.ineq, best.value], [4, 16])
    assert_allclose(diagnostics.duality_gap(fn, w, best.x, **ball), 0, atol=1e-12)


def test_second_order_active_bound_reduces_hessian():
    def fn(x):
        return x[0] - x[0] ** 2 + x[0] * x[1] + 2 * x[1] ** 2

    reduced = diagnostics.second_order(fn, [0, 0], Multipliers(lower=[1, 0]), bounds=(0, None))
    assert_allclose(reduced.reduced_hessian, [[1, 0], [0, 4]])
    assert reduced.sufficient and not diagnostics.second_order(fn, [0, 0], Multipliers()).necessary
