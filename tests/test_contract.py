"""The guarantees of every solver, in both precisions and on both backends.

Nearly all of the time is compilation. The tests of one case, dtype and backend share a compiled
solve and its traces, and `pytest -n 2 --dist loadgroup` runs them on the same worker.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jopt
from jopt import Status
from jopt.tracing import context
from tests import contract
from tests.contract import expected

# The backends and the derivative rule barely depend on the solver. So the quick run has every case
# in float64 on the kernel backend, and one case of each problem class in the other variants.
_REPRESENTATIVE_CASES = {
    "root-Newton",
    "root-NewtonKrylov",
    "minimize-DampedNewton",
    "minimize-LBFGS",
    "fixed_point-SQUAREM",
    "curve_fit",
    "bracketed_root",
    "minimize-bounded-ProjectedNewton",
    "minimize-bounded-ProximalGradient",
    "minimize-bounded-InteriorPoint",
}
_HESSIAN_CASES = {"root-Newton", "minimize-LBFGS", "minimize-bounded-ProjectedNewton"}
# These steps depend on the units of x. They may stall if its entries differ by a factor of 10⁸.
_UNIT_DEPENDENT_CASES = {
    f"minimize-{name}" for name in ("BFGS", "LBFGS", "GradientDescent", "OptaxSolver")
}
RTOL = {np.float32: 5e-4, np.float64: 1e-7}


def create_parameters(dtype, quick_on_kernel=(), quick_on_xla=()):
    """Every case on both backends. Those that are not listed as quick are marked `long`."""
    parameters = []
    for backend, quick_cases in [("kernel", quick_on_kernel), ("xla", quick_on_xla)]:
        for case in contract.CASES:
            name = f"{case}-{dtype.__name__}-{backend}"
            marks = [pytest.mark.xdist_group(name)] + [pytest.mark.long] * (case not in quick_cases)
            parameters.append(pytest.param(case, dtype, backend, marks=marks, id=name))
    return parameters


parametrize = partial(pytest.mark.parametrize, "case, dtype, backend")
_FLOAT64 = create_parameters(np.float64, contract.CASES, _REPRESENTATIVE_CASES)
_BOTH_DTYPES = create_parameters(np.float32, _REPRESENTATIVE_CASES) + _FLOAT64


@pytest.fixture
def solve(case, dtype, backend, monkeypatch):
    """An eager call would compile the solve without recovery first, and then again with it."""
    monkeypatch.setattr(context, "is_eager", lambda: False)
    return partial(contract.solve, case, dtype=dtype, backend=backend)


@parametrize(_BOTH_DTYPES)
@pytest.mark.filterwarnings("ignore::jopt.ConvergenceWarning")
def test_solve_rescaled_problem_converges_to_solution(solve, case, dtype):
    for scale in (1, 1e-12, 1e12):
        for unit in (1, 1e-4, 1e4):
            result = solve(0.9, scale=scale, units=(unit, unit))
            assert result.x.dtype == result.optimality.dtype == dtype
            assert_allclose(result.aux, 2 * result.x / unit + 0.9, 1e-6)
            # Optax's first step is the gradient, which may be far below the resolution of x.
            may_stall = "Optax" in case and scale / unit**2 < np.finfo(dtype).eps / 100
            if not (may_stall and result.status == Status.STALLED):
                assert result.converged, (scale, unit)
                assert_allclose(result.x / unit, expected(case, 0.9), RTOL[dtype])


@parametrize(_BOTH_DTYPES)
@pytest.mark.filterwarnings("ignore::jopt.ConvergenceWarning")
def test_solve_mixed_units_converges_unless_steps_depend_on_units(solve, case, dtype):
    units = np.array([1e-5, 1e3])
    result = solve(0.9, units=units)
    if case not in _UNIT_DEPENDENT_CASES or result.status != Status.STALLED:
        x = result.check().x / units[: result.x.size]
        assert_allclose(x, expected(case, 0.9), 10 * RTOL[dtype])


@parametrize(_BOTH_DTYPES)
@pytest.mark.filterwarnings("ignore::jopt.ConvergenceWarning")
def test_solve_distant_x0_converges_unless_function_overflows(solve, case, dtype):
    for x0 in [(25, -30), (1e9, 1e9)]:
        result = solve(0.9, x0=x0)
        if case == "bracketed_root":  # the bracket around x0 has no root
            assert result.status == Status.INVALID_INPUT
        elif x0[0] == 1e9 and not case.startswith("fixed_point"):  # only the map has no sinh
            assert result.status == Status.NONFINITE
        else:
            assert_allclose(result.check().x, expected(case, 0.9), 10 * RTOL[dtype])


@parametrize(_BOTH_DTYPES)
def test_solve_x0_at_solution_or_solution_at_zero_converges(solve, case, dtype):
    result = solve(0.9, x0=contract.compute_solution(dtype(0.9))).check()
    # The constrained solvers must first compute the multipliers.
    max_steps = 2 if "KKT" in case or "Interior" in case else 0
    assert result.steps <= max_steps or case == "bracketed_root"
    assert_allclose(solve(0).check().x, expected(case, 0.0), RTOL[dtype], RTOL[dtype])


@parametrize(_BOTH_DTYPES)
def test_solve_failure_warns_and_reports_status(solve):
    with pytest.warns(jopt.ConvergenceWarning, match="MAX_STEPS"):
        result = solve(1.2, max_steps=1)
    assert result.steps == 1 and np.isfinite(result.x).all()
    with pytest.raises(jopt.ConvergenceError, match="max_steps"):
        result.check()
    with pytest.warns(jopt.ConvergenceWarning):
        result = solve(np.nan)
    assert result.status in (Status.NONFINITE, Status.INVALID_INPUT)
    assert result.steps == 0
    with pytest.warns(jopt.ConvergenceWarning, match="INVALID_INPUT"):
        solve(0.9, x0=(np.inf, 1))


def is_solve_compiled(call, caplog):
    caplog.clear()
    with jax.log_compiles():
        call().check()
    return "jopt_solve" in caplog.text


def test_is_solve_compiled_new_function_returns_true(caplog):
    """The positive control of the next test."""
    assert is_solve_compiled(lambda: jopt.root(lambda x: jnp.cbrt(x) + x - 2, 3.0), caplog)


@parametrize(_FLOAT64)
def test_solve_new_values_do_not_recompile(solve, caplog):
    solve(0.9, tol=1e-7)
    assert not is_solve_compiled(lambda: solve(0.8, scale=3, tol=1e-6, max_steps=500), caplog)


@parametrize(
    create_parameters(np.float32)
    + create_parameters(np.float64, _REPRESENTATIVE_CASES, _HESSIAN_CASES)
)
def test_grad_of_vmap_nan_element_does_not_affect_others(solve, case, dtype):
    """The batch is wider than the active batch, and its elements share a parameter."""
    thetas = np.linspace(0.5, 1.2, 700, dtype=dtype)
    thetas[3] = np.nan
    is_valid, rtol = ~np.isnan(thetas), RTOL[dtype]

    def loss(shared, thetas):
        result = jax.vmap(lambda theta: solve(theta + shared))(thetas)
        x = result.x.reshape(len(thetas), -1)
        return jnp.sum(jnp.where(result.converged[:, None], x, 0)), result

    gradients, result = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(dtype(0), thetas)
    assert_array_equal(result.converged, is_valid)
    assert_allclose(result.x[is_valid], expected(case, thetas[is_valid]).T, rtol, rtol / 10)
    derivatives = jax.vmap(jax.grad(lambda t: jnp.sum(expected(case, t))))(thetas)
    assert_allclose(gradients[1], np.where(is_valid, derivatives, 0), 10 * rtol)
    assert_allclose(gradients[0], derivatives[is_valid].sum(), 10 * rtol)


@parametrize(create_parameters(np.float64, _REPRESENTATIVE_CASES, {"curve_fit"}))
def test_jacfwd_of_x_value_and_aux_matches_closed_form(solve, case):
    def compute_outputs(theta, max_steps):
        result = solve(theta, max_steps=max_steps)
        return result.x, result.aux, result.value

    x, aux, value = jax.jacfwd(compute_outputs)(0.9, None)
    derivative = jax.jacfwd(partial(expected, case))(0.9)
    assert_allclose(x, derivative, 1e-6)
    assert_allclose(aux, 2 * derivative + 1, 1e-6)
    value_derivative = {"minimize": 1, "least_squares": 0.9}.get(case.split("-")[0], 0)
    assert_allclose(value, value_derivative, 0, 1e-6)
    assert all(np.isnan(tangent).all() for tangent in jax.jacfwd(compute_outputs)(0.9, 1))


@parametrize(create_parameters(np.float64, _HESSIAN_CASES, {"root-Newton"}))
@pytest.mark.slow
def test_hessian_through_scan_under_vmap_matches_closed_form(solve, case):
    def compute_hessians(function):
        def sum_outputs(theta):
            def accumulate(total, factor):
                return total + jnp.sum(function(theta * factor)), None

            return jax.lax.scan(accumulate, 0.0, jnp.array([1, 0.8]))[0]

        return jax.jit(jax.vmap(jax.hessian(sum_outputs)))(jnp.array([0.7, 1.1]))

    def add_x_and_aux(theta):
        result = solve(theta)
        return result.x + result.aux

    expected_hessians = compute_hessians(lambda theta: 3 * expected(case, theta))
    assert_allclose(compute_hessians(add_x_and_aux), expected_hessians, 1e-5)
