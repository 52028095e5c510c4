"""Problems that are too large for verification to form a matrix."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

import jopt
from reference_problems import mgh
from tests.tracing.test_traced_function import host_exp, reverse_exp

parametrize_minimizers = pytest.mark.parametrize(
    "solver", [jopt.LBFGS(), jopt.NewtonKrylov()], ids=["LBFGS", "Krylov"]
)


@parametrize_minimizers
@pytest.mark.parametrize("dtype, atol", [(np.float64, 1e-6), (np.float32, 5e-3)])
@pytest.mark.slow
def test_minimize_scaled_logistic_regression_matches_scikit_learn(solver, dtype, atol):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(400, 150)) * (np.arange(150) > 0)  # the first column is zero
    labels = np.sign(features[:, :9].sum(1) + rng.normal(size=400))
    reference = LogisticRegression(fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    margins = (features * labels[:, None]).astype(dtype)

    def loss(w, scale):
        return scale * (jnp.sum(jax.nn.softplus(-margins @ w)) + w @ w / 2)

    for scale in (1.0, 1e-12, 1e12):
        result = jopt.minimize(loss, np.ones(150, dtype), (scale,), solver=solver).check()
        assert_allclose(result.x, reference.fit(features, labels).coef_[0], atol=atol)


@parametrize_minimizers
@pytest.mark.slow
def test_minimize_large_valley_zero_solution_and_saddle_converge(solver):
    def solve(fn, x0):
        return jopt.minimize(fn, x0, solver=solver).check()

    valley = solve(lambda x: jnp.sum(mgh.rosenbrock(x) ** 2), np.tile([-1.2, 1], 50))
    assert_allclose(valley.x, 1, 1e-5)
    assert_allclose(solve(lambda x: np.arange(1, 101) @ x**2, np.ones(100)).x, 0, atol=1e-12)
    saddle = solve(lambda x: jnp.sum(x[1:] ** 2) + jnp.cos(x[0]), np.zeros(100))
    assert_allclose(saddle.value, -1)


@pytest.mark.parametrize(
    "solver", [jopt.NewtonKrylov(), jopt.Broyden(memory=30)], ids=["Krylov", "Broyden"]
)
def test_root_large_tridiagonal_system_converges(solver):
    result = jopt.root(mgh.broyden_tridiagonal, -np.ones(500), solver=solver).check()
    assert_allclose(mgh.broyden_tridiagonal(result.x), 0, atol=1e-10)


def test_root_jvp_when_restarted_gmres_stagnates_is_exact():
    def solve(b):
        solver = jopt.NewtonKrylov(restart=70)
        return jopt.root(lambda x: jnp.roll(x, 1) - b, np.zeros(70), solver=solver).x

    unit_vector = np.eye(70)[0]
    assert_allclose(
        jax.jvp(solve, (unit_vector,), (unit_vector,))[1], np.roll(unit_vector, -1), atol=1e-9
    )


@pytest.mark.parametrize("exp", [reverse_exp, host_exp])
def test_minimize_large_reverse_only_function_converges(exp):
    a = np.linspace(1, 3, 100)

    def minimize(a):
        return jopt.minimize(lambda x: jnp.sum(exp(x) - a * x), np.ones(100)).x

    assert_allclose(minimize(a), np.log(a), atol=1e-6)
    if exp is reverse_exp:
        assert_allclose(jax.grad(lambda a: minimize(a).sum())(a), 1 / a, 1e-5)
        root = jopt.root(lambda x: exp(x) - a, np.ones(100), solver=jopt.NewtonKrylov())
        assert_allclose(root.x, np.log(a), atol=1e-10)


def test_optax_solver_pytree_parameters_keep_structure():
    model = eqx.nn.MLP(2, 1, 1, 0, key=jax.random.key(0))
    points = np.random.default_rng(0).normal(size=(20, 2))

    def loss(model):
        return jnp.mean((jax.vmap(model)(points)[:, 0] - points @ np.array([1, 2]) - 3) ** 2)

    def label_parameters(tree):
        return jax.tree.map(lambda leaf: "weight" if leaf.ndim == 2 else "bias", tree)

    schedule = optax.linear_schedule(0, 0.3, 5)  # its first update is zero
    transforms = {"weight": optax.sgd(schedule, 0.5), "bias": optax.sgd(schedule)}
    solver = jopt.OptaxSolver(optax.partition(transforms, label_parameters))
    (layer,) = jopt.minimize(loss, model, solver=solver).check().x.layers
    assert_allclose([*layer.weight[0], *layer.bias], [1, 2, 3], 1e-6)


def solve_with_sgd(rate):
    solver = jopt.OptaxSolver(optax.sgd(rate))
    return jopt.minimize(lambda x: (x - 3 * rate) ** 2 + 1, 1.0, solver=solver)


def test_optax_solver_new_rate_reuses_compiled_solve(caplog):
    slow = solve_with_sgd(0.1)
    with jax.log_compiles():
        fast = solve_with_sgd(0.3)
    assert "jopt_solve" not in caplog.text and fast.steps < slow.steps
    assert_allclose([slow.x, fast.x], [0.3, 0.9], 1e-6)


@pytest.mark.slow
def test_optax_solver_traced_rate_gives_solution_and_gradient():
    solve = jax.jit(jax.vmap(jax.value_and_grad(lambda rate: solve_with_sgd(rate).x)))
    assert_allclose(solve(np.array([0.1, 0.3])), [[0.3, 0.9], [3, 3]], 1e-6)


def test_optax_solver_adam_in_float32_converges():
    solver = jopt.OptaxSolver(optax.adam(0.05))
    result = jopt.minimize(
        lambda x: jnp.sum((x - 2) ** 2) + 1, np.zeros(3, "float32"), solver=solver
    )
    assert_allclose(result.check().x, 2, 1e-4)
