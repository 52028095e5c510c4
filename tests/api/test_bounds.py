import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import jopt
from jopt import Bounds, Status

pytestmark = pytest.mark.filterwarnings("ignore::jopt.ConvergenceWarning")


def test_bounded_solve_known_problems_match_solutions():
    result = jopt.minimize(lambda x: -x[0], [1, 0], bounds=(-1, 1))
    assert_array_equal(result.check().x, [1, 0])
    assert_array_equal(result.multipliers.upper, [1, 0])

    bounds = [0, 0, 2], [10, 10, 2]
    result = jopt.minimize(
        lambda x: jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2),
        [2, 2, 2],
        bounds=bounds,
    )
    assert_allclose(result.check().x, [1.188614, 1.413597, 2], 1e-6)
    assert_allclose(
        jopt.least_squares(lambda x: x - 1e-12, 1.1e-12, bounds=(0, None)).check().x, 1e-12
    )


def test_minimize_jacobian_depends_on_active_bound():
    def solve(theta, lower):
        result = jopt.minimize(lambda p: (p - 1 - theta) ** 2 / 2, 5.0, bounds=(lower, 10))
        return jnp.stack([result.x, result.value, result.multipliers.lower])

    jacobian = jax.jit(jax.jacrev(solve, (0, 1)))
    assert_allclose(jacobian(0.5, 0.0), [[1, 0, 0], [0, 0, 0]], atol=1e-12)
    assert_allclose(jacobian(-3.0, 0.0), [[0, -2, -1], [1, 2, 1]], atol=1e-12)


def test_root_with_bounds_has_derivative_only_if_root_is_feasible():
    def solve(y):
        return jopt.root(lambda x: (x**2 + x) / 2 - y, -3.0, bounds=(0, 1)).x

    derivatives = jax.jit(lambda y: (solve(y), jax.hessian(solve)(y)))
    assert_allclose(derivatives(0.5), [(5**0.5 - 1) / 2, -8 / 5**1.5])
    assert np.isnan(derivatives(3.0)[1])  # the root is outside


@pytest.mark.parametrize(
    "solver",
    [None, jopt.Newton(), jopt.NewtonKrylov(), jopt.LBFGS(), jopt.ProjectedGradient()],
    ids=lambda s: type(s).__name__,
)
@pytest.mark.slow
def test_least_squares_bounded_linear_problem_matches_scipy(solver):
    rng = np.random.default_rng(0)
    A, b = rng.normal(size=(20, 12, 8)) + 0.8, rng.normal(size=(20, 12))
    lower, upper = np.array([0, -np.inf, -0.1, 0.2] * 2), np.array([np.inf, 0.1, 0.1, 0.3] * 2)

    def solve(A, b):
        return jopt.least_squares(
            lambda x: A @ x - b, np.ones(8), bounds=(lower, upper), solver=solver
        )

    expected = [
        scipy.optimize.lsq_linear(*pair, (lower, upper), "bvls").x
        for pair in zip(A, b, strict=True)
    ]
    assert_allclose(jax.vmap(solve)(A, b).check().x, expected, atol=1e-6)


@pytest.mark.parametrize(
    "solver",
    [None, jopt.InteriorPoint(), jopt.LBFGS(), jopt.ProjectedNewton(derivatives="forward")],
    ids=lambda s: type(s).__name__,
)
@pytest.mark.slow
def test_minimize_never_evaluates_outside_bounds(solver):
    evaluated_points = []

    def fn(x):
        jax.debug.callback(evaluated_points.append, x)
        return jnp.sum(jnp.cosh(x - np.array([3, -2, 0.5, 0]))) + x[0] * x[2] / 9

    lower, upper = np.array([0, 0, 0, 0.25]), np.array([1, 1, 1, 0.25])
    result = jopt.minimize(fn, [-4, 9, 0.9, 0], bounds=(lower, upper), solver=solver).check()
    jax.effects_barrier()
    assert_allclose(result.x, [1, 0, 0.5 - np.arcsinh(1 / 9), 0.25], 1e-4)
    assert evaluated_points and np.all(
        (lower <= np.array(evaluated_points)) & (np.array(evaluated_points) <= upper)
    )


def test_minimize_large_bounded_problem_has_exact_gradient():
    n = 500
    load = np.sin(np.linspace(0, 9, n))

    def solve(upper):
        def energy(x):
            return jnp.sum(10 * jnp.diff(x) ** 2) + jnp.sum(x**2 / 2 - load * x)

        result = jopt.minimize(energy, np.zeros(n), bounds=(None, upper))
        return result.x.sum(), result

    derivative, result = jax.grad(solve, has_aux=True)(0.5)
    difference = np.diff(np.eye(n), axis=0)
    hessian, is_free = 20 * difference.T @ difference + np.eye(n), result.check().x < 0.5
    assert_allclose(hessian @ result.x - load + result.multipliers.upper, 0, atol=1e-6)
    free_derivative = -np.linalg.solve(
        hessian[is_free][:, is_free], hessian[is_free][:, ~is_free].sum(1)
    )
    assert_allclose(derivative, free_derivative.sum() + np.sum(~is_free), 1e-6)


def test_curve_fit_fixed_parameter_and_active_bound_are_respected():
    t, rng = np.linspace(0, 2, 20), np.random.default_rng(0)
    y = 2 * np.exp(-t) + 0.01 * rng.normal(size=20)

    def fit(y, lower, upper):
        return jopt.curve_fit(
            lambda t, p: p[0] * jnp.exp(-p[1] * t), t, y, [1, 2], bounds=(lower, upper)
        )

    fixed = fit(y, np.array([0.0, 1]), np.array([9.0, 1])).check()
    x, covariance = scipy.optimize.curve_fit(lambda t, a: a * np.exp(-t), t, y)
    assert_allclose([fixed.x, fixed.stderr], [[x[0], 1], [covariance[0, 0] ** 0.5, 0]], 1e-6)
    assert fit(-y, np.array([0.0, 0]), np.array([9.0, 9])).check().x[0] == 0
    assert fit(y, np.array([3.0, 0]), np.array([1.0, 9])).status == Status.INVALID_INPUT


def test_minimize_pytree_bounds_are_broadcast():
    def fn(x):
        return sum(
            jnp.sum((leaf - 5) ** 2) for leaf in jax.tree.leaves(eqx.filter(x, eqx.is_array))
        )

    x0 = {"a": 0.0, "b": (np.zeros(2), eqx.nn.MLP(1, 1, 1, 0, key=jax.random.key(0)))}
    result = jopt.minimize(fn, x0, bounds=Bounds(upper={"a": None, "b": ([1, None], 2)})).check()
    assert_allclose(
        [result.x["a"], *result.x["b"][0], *result.x["b"][1].layers[0].bias], [5, 1, 5, 2]
    )
    assert_allclose(result.multipliers.upper["b"][0], [8, 0])


@pytest.mark.parametrize(
    "n, options, match",
    [
        (2, {"bounds": [(0, 1), (2, 3)]}, r"could be .* write bounds=jopt.Bounds"),
        (2, {"bounds": ((0, None), (0, None))}, "could be"),
        (2, {"bounds": ([0, 1], [2, 3])}, "could be"),
        (3, {"bounds": [(0, 1)] * 3}, "not one pair for each unknown"),
        (3, {"bounds": (np.zeros(2), None)}, r"lower bound must have the shape of x, \(3,\)"),
        (3, {"bounds": (0, 1), "solver": jopt.BFGS()}, "BFGS does not support bounds="),
        (3, {"bounds": (0, 1), "projection": abs}, "cannot be combined"),
        (3, {"projection": jnp.sum}, "projection must return shape"),
        (3, {"ineq": {"type": "ineq", "fun": abs}}, "other sign"),
        (3, {"constraints": [{"type": "ineq", "fun": abs}]}, "other sign"),
        (3, {"ineq": abs, "solver": jopt.NewtonKKT()}, "NewtonKKT does not support ineq="),
        (3, {"warm_start": np.zeros(3)}, "earlier result"),
    ],
)
def test_minimize_invalid_constraint_arguments_raise(n, options, match):
    with pytest.raises((TypeError, ValueError), match=match):
        jopt.minimize(jnp.sum, np.ones(n), **options)


def test_to_unbounded_matches_logit_and_round_trips():
    x = np.array([-0.9, 0.3, 2.9])
    t = 2 * (x + 1) / 4 - 1
    assert_allclose(jopt.to_unbounded(x, -1, 3), np.log((1 + t) / (1 - t)))
    assert_allclose(jopt.to_bounded(jopt.to_unbounded(x, -1, 3), -1, 3), x)


@pytest.mark.parametrize(
    "name", ["simplex", *(pytest.param(f"l{p}_ball", marks=pytest.mark.long) for p in (1, 2))]
)
def test_minimize_optax_projection_matches_value_and_jacobian(name):
    """The nearest point of a set is the projection, whatever the objective's scale."""
    project = getattr(optax.projections, f"projection_{name}")
    point = jnp.array([0.9, -0.6, 0.7, 0.1])

    def solve(point, size):
        def distance(x):
            return 1e9 * jnp.exp(jnp.sum((x - point) ** 2))

        return (jopt.minimize(distance, np.ones(4), projection=lambda x: project(x, size)).x,) * 2

    jacobians, x = jax.jacrev(solve, (0, 1), has_aux=True)(point, 1.0)
    assert_allclose(x, project(point, 1.0), atol=1e-7)
    for actual, expected in zip(jacobians, jax.jacfwd(project, (0, 1))(point, 1.0), strict=True):
        assert_allclose(actual, expected, atol=1e-6)


def test_minimize_projection_from_saddle_converges():
    result = jopt.minimize(
        lambda x: -(np.array([1, 3, 2]) @ x**2),
        [1, 0, 0],
        projection=optax.projections.projection_l2_ball,
    )
    assert_allclose(abs(result.check().x), [0, 1, 0], atol=1e-7)


def test_minimize_soft_threshold_matches_lasso():
    from sklearn.linear_model import Lasso

    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 50)), rng.normal(size=30)

    def solve(alpha):
        result = jopt.minimize(
            lambda w: jnp.mean((X @ w - y) ** 2) / 2, np.zeros(50), prox=jopt.soft_threshold(alpha)
        )
        return result.x, result

    derivative, result = jax.jacfwd(solve, has_aux=True)(0.1)
    expected = Lasso(0.1, fit_intercept=False, tol=1e-14, max_iter=10**5).fit(X, y).coef_
    support = expected != 0
    assert_allclose(result.check().x, expected, 1e-4)
    exact = -np.linalg.solve(X[:, support].T @ X[:, support] / 30, np.sign(expected[support]))
    assert_allclose(derivative[support], exact, 1e-6)


def test_minimize_projection_near_zero_solution_has_exact_jacobian():
    H = np.array([[2.0, 0.3, 0.1], [0.3, 1, 0.2], [0.1, 0.2, 3]])

    def solve(c):
        def fn(x):
            return (x - c) @ H @ (x - c) / 2 + x[0]

        return jopt.minimize(fn, np.ones(3), projection=lambda x: x.at[0].max(0)).x

    assert_allclose(jax.jacfwd(solve)(np.array([0, 1e-17, -2e-17]))[1:, 1:], np.eye(2), atol=1e-6)
