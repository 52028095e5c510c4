import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import jopt
from examples import portfolios
from jopt import Status
from reference_problems import maros_meszaros
from reference_problems.synthetic_data import generate_qps

pytestmark = pytest.mark.filterwarnings("ignore::jopt.ConvergenceWarning")
INF = np.inf


def _solve_padded(P=((0, 0), (0, 0)), q=(0, 0), A=(), b=(), G=(), h=(), lower=-INF, upper=INF):
    """Pad with zero equalities and infinite inequalities, so that all programs compile once."""
    A, G = (np.vstack([np.reshape(M, (-1, 2)), np.zeros((2 - len(M), 2))]) for M in (A, G))
    b, h = np.append(b, [0] * (2 - len(b))), np.append(h, [INF] * (2 - len(h)))
    bounds = [np.broadcast_to(side, 2) * 1.0 for side in (lower, upper)]
    return jopt.solve_qp(P, q, A=A, b=b, G=G, h=h, bounds=bounds)


def test_solve_qp_textbook_problems_return_known_solutions():
    result = _solve_padded(
        [[8, 2], [2, 10]], [1.5, -2], G=[[-1, 2], [-2, -1]], h=[6, -2], lower=0, upper=[20, INF]
    )
    assert_allclose([*result.check().x, *result.multipliers.ineq], [0.7625, 0.475, 0, 4.275], 1e-10)
    result = jopt.solve_qp([[4, 1], [1, 2]], [0, 0], A=[1, 1], b=1).check()
    assert_allclose([*result.x, *result.multipliers.eq], [0.25, 0.75, -1.75], 1e-10)


@pytest.mark.parametrize(
    "program, expected",
    [
        (dict(P=np.eye(2), q=[1, 0], G=[[0, 0]], h=[0]), [-1, 0]),
        (dict(P=np.eye(2)), [0, 0]),
        (dict(P=np.eye(2), lower=0), [0, 0]),
        (dict(P=np.eye(2), A=[[1, 1], [2, 2]], b=[1, 2]), [0.5, 0.5]),
        (dict(P=np.eye(2), G=[[1, 1], [-1, -1]], h=[1, -1]), [0.5, 0.5]),
        (dict(P=np.eye(2), q=[-1e15, 1], lower=0), [1e15, 0]),
        (dict(P=np.eye(2), q=[1, 1], lower=[2, -1e20], upper=[2, 1e20]), [2, -1]),
        (dict(q=[-1, -2], G=[[1, 1]], h=[1], lower=0, upper=1), [0, 1]),
        (dict(P=[[1, -1], [-1, 1]], q=[-1, 0], upper=[INF, 5]), [6, 5]),
        (dict(P=np.eye(2), A=[[1, 1]], b=[1], G=[[-1, 0]], h=[-2], lower=0), Status.INFEASIBLE),
        (dict(P=np.eye(2), A=[[1, 1], [1, 1]], b=[1, 1.001]), Status.INFEASIBLE),
        (dict(P=np.eye(2), G=[[0, 0]], h=[-1]), Status.INFEASIBLE),
        (dict(q=[-1, 0], G=[[0, 1], [0, -1]], h=[0, -1]), Status.INFEASIBLE),
        (dict(q=[-1, 1], lower=0), Status.UNBOUNDED),
        (dict(P=[[1, -1], [-1, 1]], q=[-1, 0]), Status.UNBOUNDED),
        (dict(q=[-1, 0], A=[[1, -1]], b=[3], lower=0), Status.UNBOUNDED),
        (dict(P=[[1, 0], [0, -1]], lower=-1, upper=1), Status.INVALID_INPUT),
        (dict(P=np.eye(2), G=[[np.nan, 0]], h=[1]), Status.INVALID_INPUT),
        (dict(P=np.eye(2), lower=1, upper=0), Status.INVALID_INPUT),
    ],
)  # fmt: skip
def test_solve_qp_degenerate_programs_give_expected_result(program, expected):
    result = _solve_padded(**program)
    if isinstance(expected, Status):
        assert result.status == expected
    else:
        assert_allclose(result.check().x, expected, 1e-9, 1e-12)


def _solve(P, q, A, b, G, h, **options):
    return jopt.solve_qp(P, q, A=A, b=b, G=G, h=h, **options)


@pytest.mark.parametrize("dtype, tol", [(np.float32, 2e-3), (np.float64, 1e-9)])
@pytest.mark.slow
def test_solve_qp_rescaled_batch_with_nan_element_has_correct_gradient(dtype, tol):
    (P, q, A, b, G, h), solution, active = generate_qps(10, 300)
    rng = np.random.default_rng(0)
    units, rows, factor = (10 ** rng.uniform(-3, 3, (300, k)) for k in (10, 10, 1))
    P, q = factor[..., None] * P * units[:, None] * units[..., None], factor * q * units
    A, G, h = A * units[:, None], G * units[:, None] * rows[..., None], h * rows
    q[7] = np.nan
    is_valid = np.arange(300) != 7

    def sum_values(shift, *data):
        P, q, A, b, G, h = data
        result = jax.vmap(_solve)(P, q, A, b + shift, G, h)
        return jnp.sum(jnp.where(result.converged, result.value / factor[:, 0], 0)), result

    data = [a.astype(dtype) for a in (P, q, A, b, G, h)]
    gradient, result = jax.jit(jax.grad(sum_values, has_aux=True))(dtype(0), *data)
    assert result.x.dtype == dtype
    assert_array_equal(result.converged, is_valid)
    assert_allclose((result.x * units)[is_valid], solution[is_valid], tol, tol)
    assert_array_equal(result.multipliers.ineq[is_valid] > 0, active[is_valid])
    assert_allclose(gradient, -np.sum((result.multipliers.eq / factor)[is_valid]), tol)


def test_solve_qp_perturbed_data_match_derivative_and_warm_start():
    data, _, _ = generate_qps(10, None)
    directions = [np.random.default_rng(0).normal(size=a.shape) for a in data]

    def outputs(t):
        result = _solve(*(a + t * d for a, d in zip(data, directions, strict=True)))
        return jnp.concatenate([result.x, result.multipliers.eq, result.multipliers.ineq])

    assert_allclose(jax.jacrev(outputs)(0.0), (outputs(1e-6) - outputs(-1e-6)) / 2e-6, 1e-5, 1e-6)
    cold, perturbed = _solve(*data), (data[0], data[1] + 0.01, *data[2:])
    assert _solve(*data, warm_start=cold).steps == 0
    warm = _solve(*perturbed, warm_start=cold).check()
    assert warm.steps <= 2 < cold.steps
    assert_allclose(warm.x, _solve(*perturbed).x, 1e-9)
    nan_result = jax.tree.map(lambda a: a * np.nan if a.dtype == float else a, cold)
    assert_allclose(_solve(*data, warm_start=nan_result).check().x, cold.x, 1e-9)


@pytest.mark.slow
def test_solve_qp_repeated_rows_keep_x_differentiable():
    def solve(q, b):
        return jopt.solve_qp(np.eye(2), q, A=np.ones((2, 2)), b=b, G=np.ones(2), h=b).x

    for jacobian in (jax.jacfwd, jax.jacrev):
        q_jacobian, b_jacobian = jacobian(solve, (0, 1))(np.array([-3.0, -2]), 1.0)
        assert_allclose(q_jacobian, [[-0.5, 0.5], [0.5, -0.5]], 1e-9)
        assert_allclose(b_jacobian, [0.5, 0.5], 1e-9)


def test_solve_qp_linear_programs_match_highs():
    rng = np.random.default_rng(0)
    q, G, h = (rng.integers(-3, 4, (200, *shape)) for shape in ((6,), (8, 6), (8,)))
    result = jax.vmap(lambda q, G, h: jopt.solve_qp(None, q, G=G, h=h + 1, bounds=(0, None)))(
        q, G, h
    )
    expected = [
        scipy.optimize.linprog(*program, options={"presolve": False})
        for program in zip(q, G, h + 1, strict=True)
    ]
    statuses = {0: Status.CONVERGED, 2: Status.INFEASIBLE, 3: Status.UNBOUNDED}
    assert_array_equal(result.status, [statuses[e.status] for e in expected])
    assert_allclose(
        result.value[result.converged], [e.fun for e in expected if e.success], 1e-9, 1e-9
    )


def test_solve_qp_portfolio_gradients_match_finite_differences():
    forecast, covariance, realized = portfolios.market()
    aversions, direction = np.geomspace(1, 100, 20), np.linspace(-1, 1, 8) * 1e-7

    def evaluate(forecast):
        return portfolios.returns_and_gradients(forecast, covariance, realized, aversions)

    difference = (evaluate(forecast + direction)[0] - evaluate(forecast - direction)[0]) / 2
    assert_allclose(evaluate(forecast)[1] @ direction, difference, 1e-5, 1e-15)


@pytest.mark.parametrize("name", ["QAFIRO", "QPCBLEND"])
@pytest.mark.slow
def test_solve_qp_maros_meszaros_reaches_reference_objective(data, name):
    program = maros_meszaros.load(name)
    assert program.error(np.asarray(jopt.solve_qp(**program.arguments).check().x)) < 1e-7


@pytest.mark.parametrize(
    "options, match",
    [
        ({"A": np.eye(2)}, "A and b must be given together"),
        ({"G": np.eye(3), "h": np.ones(3)}, "G must have 2 columns"),
        ({"G": np.eye(2), "h": np.ones(3)}, "h must have the shape"),
        ({"solver": jopt.Newton()}, "does not support solve_qp"),
    ],
)
def test_solve_qp_invalid_argument_raises_with_its_name(options, match):
    with pytest.raises((TypeError, ValueError), match=match):
        jopt.solve_qp(np.eye(2), np.ones(2), **options)
