"""Each classical method, without globalization, against its formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jopt

X0 = np.array([1.5, 0.5])
HESSIAN = np.array([[3.0, 1.0], [1.0, 9.0]])


def system(x):
    return jnp.array([x[0] ** 2 + x[1] ** 2 - 2, jnp.exp(x[0] - 1) - x[1] ** 3])


def quadratic(x):
    return (x - 1) @ HESSIAN @ (x - 1) / 2


def compute_iterates(solve, fn, solver, x0=X0):
    result = solve(fn, x0, solver=solver, history=True).check()
    path = np.asarray(result.history.x[: result.steps + 1])
    return path[np.append(True, np.diff(path, axis=0).any(axis=1))]


def test_newton_without_line_search_converges_quadratically():
    path = compute_iterates(jopt.root, system, jopt.Newton(line_search=False))
    assert_allclose(path[1], X0 - np.linalg.solve(jax.jacobian(system)(X0), system(X0)))
    errors = np.linalg.norm(path - 1, axis=1)
    assert (errors[1:] <= 3 * errors[:-1] ** 2 + 1e-15).all()


def test_broyden_without_line_search_matches_secant_update():
    path = compute_iterates(
        jopt.root, system, jopt.Broyden(line_search=False), np.array([1.2, 0.9])
    )
    x, matrix = path[0], np.array(jax.jacobian(system)(path[0]))
    for point in path[1:6]:
        s = -np.linalg.solve(matrix, system(x))
        matrix += np.outer(system(x + s) - system(x) - matrix @ s, s) / (s @ s)
        x = x + s
        assert_allclose(point, x)


def test_gradient_descent_fixed_step_matches_formula():
    path = compute_iterates(jopt.minimize, quadratic, jopt.GradientDescent(step_size=0.1))
    assert_allclose(path[1:] - 1, (path[:-1] - 1) @ (np.eye(2) - 0.1 * HESSIAN), atol=1e-14)


def test_gradient_descent_exact_search_meets_kantorovich_bound():
    path = compute_iterates(jopt.minimize, quadratic, jopt.GradientDescent(curvature=1e-6))[:10]
    errors = np.sqrt([quadratic(x) for x in path])
    min_eigenvalue, max_eigenvalue = np.linalg.eigvalsh(HESSIAN)
    rate = (max_eigenvalue - min_eigenvalue) / (max_eigenvalue + min_eigenvalue)
    assert (errors[1:] / errors[:-1] <= rate + 1e-6).all()
    steps = np.diff(path, axis=0)
    steps /= np.linalg.norm(steps, axis=1, keepdims=True)
    assert_allclose(np.sum(steps[1:] * steps[:-1], axis=1), 0, atol=1e-5)


def test_damped_newton_fixed_factor_divides_damping_after_accepted_step():
    path = compute_iterates(jopt.minimize, quadratic, jopt.DampedNewton(damping=100.0, factor=10.0))
    for x, next_x, damping in zip(path, path[1:], [100, 10, 1, 0.1], strict=False):
        step = np.linalg.solve(HESSIAN + damping * np.eye(2), HESSIAN @ (1 - x))
        assert_allclose(next_x, x + step)


def test_solver_without_globalization_reports_failure_with_best_point():
    with pytest.warns(jopt.ConvergenceWarning):
        diverged = jopt.root(jnp.arctan, 2.0, solver=jopt.Newton(line_search=False))
        overshooting = jopt.minimize(quadratic, X0, solver=jopt.GradientDescent(step_size=1.0))
        maximum = jopt.minimize(jnp.cos, 0.0, solver=jopt.Newton(line_search=False))
    assert not diverged.converged and diverged.x == 2 and diverged.value == np.arctan(2)
    assert not overshooting.converged and (overshooting.x == X0).all()
    assert maximum.status == jopt.Status.NOT_A_MINIMUM
