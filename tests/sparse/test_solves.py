import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax.experimental.sparse import BCOO

import jopt
from jopt.sparse import host
from reference_problems import control, sparse, sparse_programs
from reference_problems.sparse import compute_bratu_residual

slow = pytest.mark.slow


def solve_bratu(shape, strength, drift=0.0, dtype=float, **options):
    return jopt.root(compute_bratu_residual, jnp.zeros(shape, dtype), (strength, drift), **options)


def compute_reference(shape, strength, drift=0.0):
    operator = sparse.build_bratu_operator(shape, drift)
    return sparse.solve_bratu_by_newton(operator, "COLAMD", 1e-12, strength).reshape(shape)


def assert_gradient_matches_difference(f, x, step=1e-5, rtol=1e-6):
    f = jax.jit(jax.value_and_grad(f))
    direction = np.random.default_rng(0).uniform(0.5, 1, np.shape(x))
    difference = (f(x + step * direction)[0] - f(x - step * direction)[0]) / (2 * step)
    np.testing.assert_allclose(np.sum(f(x)[1] * direction), difference, rtol=rtol)


@pytest.mark.parametrize("shape, drift", [((3000,), 0.0), ((20, 20), 0.0), ((20, 20), 5.0)])
def test_bratu_matches_newton_loop(shape, drift):
    result = solve_bratu(shape, 3.0, drift)
    assert result.converged and result.steps <= 6
    np.testing.assert_allclose(result.x, compute_reference(shape, 3.0, drift), rtol=1e-8)


@pytest.mark.filterwarnings("ignore::jopt.ConvergenceWarning")
@pytest.mark.parametrize(
    "dtype, n", [(np.float64, 200_000), pytest.param(np.float32, 20_000, marks=slow)]
)
def test_small_residual_on_fine_mesh_is_not_enough(dtype, n):
    solution = compute_reference((n,), 1.0)
    for factor in (0.5, 1.02):
        result = jopt.root(compute_bratu_residual, (factor * solution).astype(dtype), (1.0,))
        assert result.converged or dtype == np.float32
        assert not result.converged or np.abs(result.x - solution).max() < 0.01 * solution.max()


@slow
@pytest.mark.parametrize("shape", [(150,), (17, 17)])
def test_root_under_vmap_and_derivatives(shape):
    def compute_total(strength):
        result = solve_bratu(shape, strength, 2.0)
        return jnp.sum(jnp.where(result.converged, result.x, 0)), result.status

    # The largest strength has no solution.
    strengths = np.array([1.0, 1.0001, 0.9999, 50])
    (totals, statuses), gradients = jax.jit(
        jax.vmap(jax.value_and_grad(compute_total, has_aux=True))
    )(strengths)
    assert [*(statuses == jopt.Status.CONVERGED)] == [True, True, True, False]
    np.testing.assert_allclose(totals[0], compute_reference(shape, 1.0, 2.0).sum())
    np.testing.assert_allclose(gradients[0], (totals[1] - totals[2]) / 2e-4)
    assert gradients[3] == 0
    curvature = jax.jit(jax.hessian(lambda s: compute_total(s)[0]))(1.0)
    np.testing.assert_allclose(curvature, (gradients[1] - gradients[2]) / 2e-4, rtol=1e-6)


@slow
def test_host_factorization_in_shard_map():
    mesh, spec = jax.make_mesh((1,), ("i",)), jax.P("i")
    solve = jax.vmap(lambda strength: solve_bratu((17, 17), strength).x)
    sharded = jax.shard_map(solve, mesh=mesh, in_specs=spec, out_specs=spec)
    x = jax.jit(sharded)(jax.device_put(np.array([1.0, 2]), jax.NamedSharding(mesh, spec)))
    np.testing.assert_allclose(np.asarray(x)[1], compute_reference((17, 17), 2.0))


def test_float64_data_is_solved_in_float64_on_host():
    with jax.enable_x64(False):
        result = jopt.root(compute_bratu_residual, np.zeros((18, 18)), (3.0,))
    assert result.x.dtype == np.float32 and result.optimality < 1e-13


@slow
def test_singular_initial_jacobian_is_recovered():
    result = jopt.root(lambda x: jnp.append(jnp.diff(x), x[0] ** 2 - 4), jnp.arange(200.0) / 100)
    np.testing.assert_allclose(np.abs(result.x), 2)


@slow
def test_singular_system_converges_only_if_consistent():
    def solve(source):
        return jopt.root(lambda x: jnp.diff(jnp.pad(jnp.diff(x), 1)) - source, np.ones(1000))

    source = np.random.default_rng(0).normal(size=1000)
    assert np.abs(solve(source - source.mean()).value).max() < 1e-9
    with pytest.warns(jopt.ConvergenceWarning):
        solve(source)


@slow
def test_fit_with_free_offset_converges():
    rng = np.random.default_rng(0)
    data, x0 = rng.normal(size=2999), 5 + rng.normal(size=3000)
    assert jopt.least_squares(
        lambda x: jnp.append(jnp.sinh(jnp.diff(x)) - data, x[2:] - x[:-2]), x0
    ).converged


@pytest.mark.parametrize("transform", [lambda f: f, pytest.param(jax.jit, marks=slow)])
def test_scipy_matrix_in_args_is_sparse(transform):
    operator = sparse.build_bratu_operator((3000,), 0)

    def solve(strength):
        return jopt.root(lambda u, A: A @ u + strength * jnp.exp(u), np.zeros(3000), (operator,))

    result = transform(solve)(1.0)
    assert result.steps <= 4
    np.testing.assert_allclose(result.x, compute_reference((3000,), 1.0), rtol=1e-8)


def test_changed_closure_changes_pattern():
    matrix = np.eye(150)

    def solve():
        return jopt.root(lambda x: matrix @ x - 1, np.zeros(150)).x

    np.testing.assert_allclose(solve(), 1)
    matrix[3, 140] = 5
    np.testing.assert_allclose(solve(), np.linalg.solve(matrix, np.ones(150)))


def test_pose_graph_matches_gauss_newton():
    graph = sparse.PoseGraph(900)
    result = jopt.least_squares(graph.compute_residuals, graph.x0, (graph.measurements,))
    np.testing.assert_allclose(result.x, graph.solve_by_gauss_newton(), atol=1e-6)


@slow
@pytest.mark.parametrize("has_long_row", [False, True])
def test_bounded_robust_fit_matches_dense_fit_and_differences(has_long_row):
    y = np.sin(np.arange(300) / 20) + 0.1 * np.random.default_rng(0).normal(size=300)

    class DenseSolver(jopt.LevenbergMarquardt):
        pass

    def compute_residuals(x, weight):
        parts = [jnp.sinh(x) - y, weight * jnp.diff(x)] + [jnp.sum(x)[None]] * has_long_row
        return jnp.concatenate(parts)

    def solve(weight, **options):
        settings = {"bounds": (-0.7, 0.7), "loss": "soft_l1", "tol": 1e-11}
        return jopt.least_squares(
            compute_residuals, np.zeros(300), (weight,), **settings, **options
        ).x

    np.testing.assert_allclose(solve(2.0), solve(2.0, solver=DenseSolver()), atol=1e-8)
    assert_gradient_matches_difference(lambda weight: jnp.sum(solve(weight) ** 2), 2.0, rtol=1e-5)


def compute_energy(u, strength=1.0):
    return jnp.sum(jnp.diff(jnp.pad(u, 1)) ** 2) * (u.size + 1.0) ** 2 / 2 - strength * jnp.sum(
        jnp.exp(u)
    )


@slow
@pytest.mark.filterwarnings("ignore::jopt.ConvergenceWarning")
def test_minimum_beyond_float32_is_not_claimed():
    solution = compute_reference((250_000,), 1.0)
    result = jopt.minimize(compute_energy, (solution / 2).astype(np.float32), max_steps=2)
    assert not result.converged or np.abs(result.x - solution).max() < 0.01 * solution.max()


def test_minimum_of_ill_conditioned_energy():
    result = jopt.minimize(compute_energy, jnp.zeros(5000))
    assert result.steps < 20
    np.testing.assert_allclose(result.x, compute_reference((5000,), 1.0), rtol=1e-7)


@slow
def test_sparse_saddle_is_left():
    result = jopt.minimize(lambda x: jnp.sum((x**2 - 1) ** 2), jnp.zeros(200))
    np.testing.assert_allclose(np.abs(result.x), 1)


@slow
def test_control_gradient_matches_differences():
    def compute_effort(state):
        result = control.solve_control_problem(control.compute_oscillator_rates, 60, state)
        return jnp.sum(result.x["forces"] ** 2) + result.multipliers.eq[0, 0]

    assert_gradient_matches_difference(compute_effort, np.array([0.5, 1.5]), rtol=1e-5)


@slow
def test_batch_of_control_problems_runs_as_one_kernel():
    def solve(state, **options):
        return control.solve_control_problem(control.compute_oscillator_rates, 40, state, **options)

    states = np.random.default_rng(0).uniform(0.5, 1.5, (9, 2))
    assert jopt.explain_backend(jax.vmap(solve), states)[0].backend == "kernel"
    results, expected = jax.vmap(solve)(states), solve(states[8], backend="xla")
    assert np.all(results.converged)
    np.testing.assert_allclose(results.x["forces"][8], expected.x["forces"], atol=1e-7)


def assert_kkt_conditions(result, P, q, A, b, G, h, bounds):
    x, y = np.asarray(result.x), jax.tree.map(np.asarray, result.multipliers)
    gradient, slacks = P @ x + q, []
    if A is not None:
        gradient += y.eq @ A
        np.testing.assert_allclose(A @ x, b, atol=1e-9)
    if G is not None:
        gradient += y.ineq @ G
        slacks.append((h - G @ x, y.ineq))
    if bounds is not None:
        gradient += y.upper - y.lower
        slacks += [(x - bounds[0], y.lower), (bounds[1] - x, y.upper)]
    np.testing.assert_allclose(gradient, 0, atol=1e-6)
    for slack, multiplier in slacks:
        np.testing.assert_allclose(np.minimum(slack, multiplier), 0, atol=1e-9)


@pytest.mark.parametrize(
    "name",
    [pytest.param("control", marks=slow), pytest.param("portfolio", marks=slow), "total-variation"],
)
def test_sparse_program_meets_kkt_conditions(name):
    program = P, q, A, b, G, h, bounds = sparse_programs.GENERATORS[name](
        300, np.random.default_rng(0)
    )
    assert_kkt_conditions(jopt.solve_qp(P, q, A=A, b=b, G=G, h=h, bounds=bounds), *program)


@slow
@pytest.mark.filterwarnings("ignore::jopt.ConvergenceWarning")
def test_sparse_program_reports_failures():
    identity, ones = sp.eye_array(200), np.ones(200)
    G = sp.diags_array([-1.0, 1], offsets=[0, 1], shape=(199, 200))

    def get_status(curvature, limit):
        return jopt.solve_qp(curvature * identity, ones, G=G, h=-1.0, bounds=(-limit, limit)).status

    assert get_status(1.0, 1e3) == jopt.Status.CONVERGED
    assert get_status(1.0, 10.0) == jopt.Status.INFEASIBLE
    assert get_status(0.0, np.inf) == jopt.Status.UNBOUNDED
    assert get_status(-1.0, 1e3) == jopt.Status.INVALID_INPUT


@slow
def test_gradient_in_bcoo_values():
    matrix = BCOO.from_scipy_sparse(
        sp.diags_array([1.0, 3, 1], offsets=[-1, 0, 1], shape=(120, 120))
    )

    def compute_norm(data):
        P = BCOO((data, matrix.indices), shape=matrix.shape)
        x = jopt.solve_qp(P, np.sin(np.arange(120)), A=jnp.ones(120), b=1.0, bounds=(0, None)).x
        return x @ x

    assert_gradient_matches_difference(compute_norm, matrix.data, step=1e-3, rtol=1e-5)


def test_small_sparse_program_sums_duplicate_entries():
    P = sp.coo_array(([1, 1, 4], ([0, 0, 1], [0, 0, 1])), (2, 2))
    np.testing.assert_allclose(jopt.solve_qp(P, [-2, -2]).x, [1, 0.5])


def test_declared_pattern_serves_opaque_function():
    operator, call_counts = sparse.build_bratu_operator((400,), 0), []

    def evaluate(u):
        call_counts.append(1)
        return operator @ np.asarray(u) + np.exp(np.asarray(u))

    result = jopt.root(
        lambda u: jax.pure_callback(evaluate, jax.ShapeDtypeStruct(u.shape, u.dtype), u),
        np.zeros(400),
        jac_sparsity=operator,
        solver=jopt.Newton(derivatives="central"),
    )
    np.testing.assert_allclose(result.x, compute_reference((400,), 1.0), rtol=1e-7)
    assert len(call_counts) < 200


def test_declared_pattern_is_checked():
    with pytest.warns(jopt.ConvergenceWarning, match="outside jac_sparsity"):
        result = solve_bratu((200,), 1.0, jac_sparsity=np.eye(200) + np.eye(200, k=1))
    assert result.status == jopt.Status.INVALID_INPUT
    with pytest.raises(ValueError, match=r"jac_sparsity must have shape \(200, 200\)"):
        solve_bratu((200,), 1.0, jac_sparsity=np.eye(3))
    with pytest.raises(TypeError, match="Broyden does not support jac_sparsity"):
        solve_bratu((200,), 1.0, jac_sparsity=np.eye(200), solver=jopt.Broyden())


@pytest.mark.parametrize("is_root", [True, pytest.param(False, marks=slow)])
def test_preconditioner_serves_solve_and_derivative(is_root):
    n = 3000

    def invert_laplacian(v):
        sums = jnp.cumsum(jnp.cumsum(jnp.append(0, v)))
        return (sums[-1] * jnp.arange(1, n + 1) / (n + 1) - sums[:-1]) / (n + 1) ** 2

    def compute_total(strength):
        options = {"derivative": jopt.Implicit(max_steps=100), "max_steps": 12}
        options["solver"] = jopt.NewtonKrylov(inner_steps=10, preconditioner=invert_laplacian)
        if is_root:
            return solve_bratu((n,), strength, **options).x.sum()
        return jopt.minimize(compute_energy, jnp.zeros(n), (strength,), **options).x.sum()

    total, gradient = jax.value_and_grad(compute_total)(1.0)
    totals = [compute_reference((n,), strength).sum() for strength in (1, 1.001, 0.999)]
    np.testing.assert_allclose(
        [total, gradient], [totals[0], (totals[1] - totals[2]) / 0.002], rtol=1e-5
    )


@slow
def test_dense_system_above_2000_unknowns_converges():
    rng, n = np.random.default_rng(0), 2001
    Q, b = np.linalg.qr(rng.normal(size=(n, n)))[0], rng.normal(size=n)
    assert jopt.root(lambda x: Q @ x + 0.1 * jnp.tanh(x) - b, np.zeros(n)).steps <= 4


def test_gmres_continues_where_restarts_stall():
    b = np.random.default_rng(0).normal(size=200)
    solver = jopt.NewtonKrylov()
    assert (
        jopt.root(lambda x: jnp.roll(x, 1) + 0.1 * jnp.tanh(x) - b, 0 * b, solver=solver).steps < 12
    )


def test_large_dense_constrained_problem_is_refused():
    with pytest.raises(ValueError, match="above the limit of 268435456 entries"):
        jopt.minimize(lambda x: jnp.sum(x) ** 2, jnp.zeros(20_000), eq=lambda x: x[0] - 1)


@slow
def test_root_with_a_run_of_zeros_converges():
    """Rounding leaves tiny entries in the run, whose own equations may hold all the same."""
    rng = np.random.default_rng(0)
    solutions = rng.normal(size=(50, 120)) * (rng.random((50, 120)) < 0.6)

    def compute_residuals(x, solution):
        y = x - solution
        return jnp.arcsinh(y + 0.4 * jnp.roll(y, 1) - 0.3 * jnp.roll(y, -1))

    initial_points = rng.normal(size=(50, 120)) * (rng.random((50, 120)) < 0.6)
    solve = jax.vmap(lambda x0, solution: jopt.root(compute_residuals, x0, (solution,)))
    np.testing.assert_allclose(solve(initial_points, solutions).check().x, solutions, atol=1e-12)


@pytest.fixture
def factorizations(monkeypatch):
    """A list with an entry for each symmetric factorization on the host."""
    calls, factorize = [], host._Factorization._factorize_symmetric
    monkeypatch.setattr(
        host._Factorization, "_factorize_symmetric", lambda self: calls.append(factorize(self))
    )
    return calls


@slow
def test_minimize_well_conditioned_mesh_factorizes_rarely(factorizations):
    image = np.random.default_rng(0).random((64, 64))

    def compute_cost(u):
        squares = jnp.diff(u, axis=0)[:, 1:] ** 2 + jnp.diff(u, axis=1)[1:] ** 2
        return jnp.sum((u - image) ** 2) + 0.1 * jnp.sum(jnp.sqrt(squares + 1e-3))

    result = jopt.minimize(compute_cost, image, bounds=(0.2, 0.8)).check()
    expected = jopt.minimize(compute_cost, image, bounds=(0.2, 0.8), solver=jopt.LBFGS()).check()
    np.testing.assert_allclose(result.x, expected.x, atol=1e-6)
    assert 1 <= len(factorizations) <= 3 < result.steps


@slow
def test_least_squares_well_conditioned_mesh_factorizes_rarely(factorizations):
    image = np.random.default_rng(0).random((64, 64))

    def compute_residuals(u):
        return u + u**3 - image, jnp.diff(u, axis=0), jnp.diff(u, axis=1)

    result = jopt.least_squares(compute_residuals, image).check()
    assert 1 <= len(factorizations) <= 3 < result.steps
    expected = jopt.least_squares(compute_residuals, image, solver=jopt.LBFGS()).check()
    np.testing.assert_allclose(result.x, expected.x, atol=1e-6)


@slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("copy_count", [1, 2])
def test_program_on_mesh_has_derivative_with_dependent_rows(copy_count, dtype):
    """The derivative's shift of the multipliers is the smallest pivot on the host."""
    line = sp.diags_array([-1.0, 2.5, -1.0], offsets=[-1, 0, 1], shape=(40, 40))
    P, A = sp.kronsum(line, line, "csr"), sp.eye_array(1600, format="csr")[::7]
    q, rows = np.random.default_rng(0).normal(size=1600), sp.vstack([A] * copy_count)

    def compute_sum(q):
        b = np.zeros(rows.shape[0], dtype)
        return jopt.solve_qp(P.astype(dtype), q, A=rows.astype(dtype), b=b).x.sum()

    kkt_matrix = sp.block_array([[P, A.T], [A, None]], format="csc")
    rhs = np.append(np.ones(1600), np.zeros(A.shape[0]))
    expected = -sp.linalg.spsolve(kkt_matrix, rhs)[:1600]
    np.testing.assert_allclose(jax.grad(compute_sum)(q.astype(dtype)), expected, atol=1e-4)


@slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_program_on_mesh_with_line_of_minima_has_nan_derivative(dtype):
    """A constant added to x changes neither the objective nor the constraints."""
    difference = sp.eye_array(39, 40) - sp.eye_array(39, 40, k=1)
    line = difference.T @ difference
    P = sp.kronsum(line, line, "csr").astype(dtype)
    A = (sp.eye_array(1600) - sp.eye_array(1600, k=1)).tocsr()[:1500:40].astype(dtype)
    q = P @ np.random.default_rng(0).integers(-3, 3, 1600).astype(dtype)

    def compute_sum(q):
        result = jopt.solve_qp(P, q, A=A, b=np.zeros(A.shape[0], dtype))
        return result.x.sum(), result.converged

    gradient, converged = jax.grad(compute_sum, has_aux=True)(q)
    assert converged
    assert np.isnan(gradient).all()


@slow
def test_minimize_with_large_constant_does_not_converge_on_concave_plateau():
    """The gradient there is negligible, and the predicted decrease is below the cost's error."""
    matrix = np.eye(120) + 0.4 * (np.eye(120, k=1) + np.eye(120, k=-1))

    def compute_cost(x):
        y = jnp.pad(x - 100, 1)
        return 1e12 + jnp.sum(jnp.expm1(y[1:-1] + 0.4 * (y[2:] + y[:-2])) ** 2)

    exponents = np.outer(np.eye(120)[60], [-12, -16, -16.5, -17.5, -18])
    initial_points = 100 + np.linalg.solve(matrix, exponents).T
    result = jax.vmap(lambda x0: jopt.minimize(compute_cost, x0))(initial_points)
    assert result.converged[0]
    np.testing.assert_allclose(result.x[result.converged], 100, 1e-6)
