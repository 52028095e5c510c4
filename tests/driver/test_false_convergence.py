"""Points that satisfy a first-order test without being solutions, on both backends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jopt
from jopt.solvers import levenberg_marquardt
from reference_problems.generated_nonconvex import evaluate_ellipse

pytestmark = [
    pytest.mark.filterwarnings("ignore::jopt.ConvergenceWarning"),
    pytest.mark.parametrize(
        "dtype, backend",
        [
            (np.float32, "auto"),
            pytest.param(np.float64, "auto", marks=pytest.mark.slow),
            pytest.param(np.float32, "xla", marks=pytest.mark.slow),
            pytest.param(np.float64, "xla", marks=pytest.mark.slow),
        ],
    ),
]


def evaluate_decay(t, p):
    return p[0] * jnp.exp(-p[1] * t) + p[2]


def fit_from_each(model, t, y, initial_points, dtype, backend):
    t, y, initial_points = (np.asarray(array, dtype) for array in (t, y, initial_points))
    return jax.vmap(lambda p0: jopt.curve_fit(model, t, y, p0, backend=backend))(initial_points)


def test_curve_fit_valley_through_infinity_reaches_minimum(dtype, backend):
    t = np.linspace(0, 100, 100)
    initial_points = [[3, 0.02, 0], [1, 1, 1], [3, -0.02, 80], [-448, -5.4e-5, 531]]
    y = 3 * np.exp(-0.02 * t) + 80
    fit = fit_from_each(evaluate_decay, t, y, initial_points, dtype, backend)
    assert_allclose(fit.check().x, [[3, 0.02, 80]] * 4, 1e-3)


def test_curve_fit_rank_deficient_saddle_reaches_minimum(dtype, backend):
    t, y = [40, 45, 50, 55, 60], [0.99359, 0.79780, 0.60201, 0.49522, 0.38842]
    initial_points = [[1, 1, 1], [1, 2, 1], [0, 0, np.mean(y)]]
    fit = fit_from_each(evaluate_decay, t, y, initial_points, dtype, backend)
    assert_allclose(fit.check().x, [[7.146, 0.05014, 0.0355]] * 3, 1e-2)


def test_curve_fit_power_law_with_exponent_of_wrong_sign_reaches_minimum(dtype, backend):
    t = np.array([15, 25, 35, 45, 55, 65, 75, 85, 95, 125, 175, 225, 275]) / 1000
    y = [5.6284, 4.6241, 3.7367, 3.0668, 2.5752, 2.0815, 1.7153, 1.4686, 1.2502]
    y += [0.80178, 0.43372, 0.26012, 0.19396]
    initial_points = np.random.default_rng(0).uniform(0.9, 1.1, (200, 3))
    initial_points[0] = 1
    fit = fit_from_each(lambda t, p: p[2] + p[1] * t ** p[0], t, y, initial_points, dtype, backend)
    assert_allclose(fit.check().x, [[-0.3481, 2.165, -3.465]] * 200, 2e-3)


def test_curve_fit_cancelling_terms_reaches_attainable_cost(dtype, backend):
    t = np.arange(1990, 2025.0)
    y = 0.02 * (t - 2005) ** 2

    def model(t, p):
        return p[0] * t * t + p[1] * t + p[2]

    fit = fit_from_each(model, t, y, np.ones((1, 3)), dtype, backend)
    assert_allclose(fit.x, [[0.02, -80.2, 80400.5]], 2e-3)


def test_minimize_large_symmetric_start_leaves_saddle(dtype, backend):
    rng = np.random.default_rng(0)
    matrix = (rng.normal(size=(20, 3)) @ rng.normal(size=(3, 20))).astype(dtype)
    result = jopt.minimize(
        lambda p: jnp.sum((p[:20] @ p[20:].T - matrix) ** 2),
        np.ones((40, 3), dtype),
        backend=backend,
    )
    assert result.check().value < 1e-4

    weights = np.arange(1, 65, dtype=dtype)
    result = jopt.minimize(
        lambda x: jnp.sum(weights * (x[1:] - 1) ** 2) + (x[0] ** 2 - 1) ** 2,
        np.zeros(65, dtype),
        backend=backend,
    )
    assert_allclose(np.abs(result.check().x), 1, 1e-3)


def test_solve_underflowed_peak_does_not_converge_on_plateau(dtype, backend):
    t = np.linspace(400, 700, 200, dtype=dtype)

    def peak(t, p):
        return p[0] * jnp.exp(-0.5 * ((t - p[1]) / p[2]) ** 2)

    y = peak(t, [5, 550, 10])
    for solver in (None, jopt.LBFGS()):
        result = jopt.minimize(
            lambda p: jnp.sum((peak(t, p) - y) ** 2),
            np.ones(3, dtype),
            solver=solver,
            backend=backend,
        )
        assert result.converged == (result.value < 1e-6)
    initial_points = [[1, 300, 0], [1, -7, 0], [1, 12345, 1]]
    fit = fit_from_each(
        lambda t, p: peak(t, [p[0], p[1], 10]) + p[2], t, y, initial_points, dtype, backend
    )
    # A negative peak beside the true one is a local minimum too.
    assert np.isfinite(fit.stderr[fit.converged]).all()
    assert not fit.converged[1:].any()


def test_least_squares_full_rank_maximum_reaches_minimum(dtype, backend):
    def solve(x0):
        return jopt.least_squares(
            lambda x: jnp.stack([x[0] ** 2 - 1, 0.1 * x[0], x[1] - 1]), x0, backend=backend
        )

    result = jax.vmap(solve)(np.array([[0, 1], [0, 0], [0, 1.001], [0, 50]], dtype))
    assert_allclose(np.abs(result.check().x), [[0.995**0.5, 1]] * 4, 1e-3)


def test_minimize_kink_with_zero_one_sided_derivative_reaches_minimum(dtype, backend):
    def solve(x0):
        return jopt.minimize(
            lambda w: (w[0] + 0.5) ** 2 - jnp.abs(w[0]) + (w[1] - 1) ** 2, x0, backend=backend
        )

    result = jax.vmap(solve)(np.array([[0, 1], [0, 0], [2, 3]], dtype))
    assert_allclose(result.check().x, [[-1, 1]] * 3, 1e-3)


@pytest.mark.parametrize("solve", [jopt.root, jopt.least_squares])
def test_solve_residual_underflows_to_zero_does_not_converge(solve, dtype, backend):
    result = jax.vmap(lambda x0: solve(lambda x: jnp.exp(-x * x), x0, backend=backend))(
        np.array([1e-3, 1, 40], dtype)
    )
    assert not result.converged.any()


def test_curve_fit_from_circular_gaussian_finds_its_angle(dtype, backend):
    """At p0 the angle's column of the Jacobian is rounding error."""
    pixels, truth = np.mgrid[-4:5, -4:5].reshape(2, -1), np.array([3, 1.8, 1, 0.6])
    y = evaluate_ellipse(pixels, truth, np)
    initial_points = [[2, 1.5, 1.5 + difference, 0.3] for difference in (0, 1e-9, 1e-5)]
    fit = fit_from_each(evaluate_ellipse, pixels, y, initial_points, dtype, backend).check()
    assert np.all(fit.chi_square < 1e-9) and np.all(np.abs(fit.x[:, 3]) < 1e4)


@pytest.mark.slow
def test_curve_fit_angle_without_digits_is_not_converged(dtype, backend, monkeypatch):
    """The termination test must not rely on the solver to prevent the long step."""
    monkeypatch.setattr(levenberg_marquardt, "_COLUMN_GROWTH_FACTOR", np.inf)
    pixels = np.mgrid[-4:5, -4:5].reshape(2, -1)
    y = evaluate_ellipse(pixels, np.array([3, 1.8, 1, 0.6]), np)
    initial_points = [[2, 1.5, 1.5 * (1 + k * np.finfo(dtype).eps), 0.3] for k in range(1, 9)]

    def evaluate(t, p):  # another program, so that no cached solve is used
        return evaluate_ellipse(t, p) / 2

    fit = fit_from_each(evaluate, pixels, y / 2, initial_points, dtype, backend)
    assert np.all(~fit.converged | (fit.chi_square < 1e-3))


@pytest.mark.parametrize(
    "solver", [jopt.DampedNewton, pytest.param(jopt.Newton, marks=pytest.mark.slow)]
)
def test_minimize_from_zero_amplitude_reaches_minimum(solver, dtype, backend):
    t = np.linspace(0, 4, 20, dtype=dtype)

    def compute_cost(p):
        return jnp.sum((p[0] * jnp.exp(-p[1] * t) - 2 * np.exp(-0.7 * t)) ** 2)

    initial_points = np.array([[0, 1], [1e-200, 1], [1e-30, 1]], dtype)
    solve = jax.vmap(lambda x0: jopt.minimize(compute_cost, x0, solver=solver(), backend=backend))
    assert_allclose(solve(initial_points).check().x, [[2, 0.7]] * 3, 1e-4)


@pytest.mark.slow
def test_minimize_redundancy_with_saturated_terms_converges(dtype, backend):
    """A common shift of all logits is flat, and changes saturated and other arguments alike."""
    frequencies = np.array([0.6, 0.4 - 1e-12, 1e-12], dtype)

    def compute_cost(logits):
        probabilities = jax.nn.softmax(jnp.append(logits, logits[0] - 30))
        return jnp.sum((probabilities - frequencies) ** 2) + 1

    result = jopt.minimize(compute_cost, np.zeros(2, dtype), backend=backend).check()
    assert_allclose(result.x[0] - result.x[1], np.log(1.5), 1e-3)


@pytest.mark.parametrize(
    "solver",
    [
        jopt.DampedNewton,
        *(pytest.param(s, marks=pytest.mark.slow) for s in (jopt.BFGS, jopt.InteriorPoint)),
    ],
)
@pytest.mark.parametrize("is_exponential", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_minimize_on_tail_converges_only_if_minimum_exists(solver, is_exponential, dtype, backend):
    """The constant hides the tail's effect on the cost long before its gradient underflows."""

    def compute_tail(u):
        return jnp.exp(-u) if is_exponential else 1 / (1 + u * u)

    def solve(x0, slope):
        def compute_cost(x):
            return 1 + (x[1] - 1) ** 2 + compute_tail(x[0]) + slope * x[0] ** 2

        return jopt.minimize(compute_cost, x0, solver=solver(), backend=backend)

    initial_points = np.array([[1, 0], [30, 0], [60, 1], [1, 0]], dtype)
    slope = -jax.grad(compute_tail)(5.0) / 10
    result = jax.vmap(solve)(initial_points, np.array([0, 0, 0, slope], dtype))
    assert result.converged.tolist() == [False, False, False, True]
    assert_allclose(result.x[3], [5, 1], 1e-3)


def _compute_tail(u):
    return (1 + u) ** -6


_reverse_only_tail = jax.custom_vjp(_compute_tail)
_reverse_only_tail.defvjp(lambda u: (_compute_tail(u), u), lambda u, c: (-6 * c * (1 + u) ** -7,))


def _compute_tail_residuals(x, level, compute_tail=_compute_tail):
    """Their sum of squares has a minimum only if `level` is positive."""
    last = jnp.stack([x[1] - 1 + compute_tail(x[0]) - level, jnp.ones_like(x[0])])
    return jnp.concatenate([x[1:] - 1, last])


def _assert_converges_only_at_minimum(solve, dtype):
    result = jax.vmap(solve)(np.array([0, _compute_tail(0.25)], dtype))
    assert result.converged.tolist() == [False, True]
    assert_allclose(result.x[1, :2], [0.25, 1], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compute_tail", "unknown_count", "solver"),
    [
        pytest.param(_compute_tail, 2, None, id="dense"),
        pytest.param(_reverse_only_tail, 2, None, id="custom_vjp"),
        pytest.param(_compute_tail, 100, None, id="sparse"),
        pytest.param(_compute_tail, 100, jopt.NewtonKrylov(), id="matrix-free"),
    ],
)
def test_least_squares_on_tail_does_not_converge(
    compute_tail, unknown_count, solver, dtype, backend
):
    """The steps of x[0] fall below its standard error, which diverges."""

    def solve(level):
        return jopt.least_squares(
            lambda x: _compute_tail_residuals(x, level, compute_tail),
            np.zeros(unknown_count, dtype),
            solver=solver,
            backend=backend,
        )

    _assert_converges_only_at_minimum(solve, dtype)


@pytest.mark.slow
def test_least_squares_on_lorentzian_tail_does_not_converge(dtype, backend):
    def compute_residuals(x):
        return _compute_tail_residuals(x, 0, lambda u: 1 / (1 + u**2))

    assert not jopt.least_squares(compute_residuals, np.ones(2, dtype), backend=backend).converged


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unknown_count", "options"),
    [
        pytest.param(100, {}, id="sparse"),
        pytest.param(2, {"projection": jax.nn.relu}, id="projection"),
        pytest.param(2, {"prox": lambda x, t: jax.nn.relu(x)}, id="prox"),
    ],
)
def test_minimize_on_coupled_tail_does_not_converge(unknown_count, options, dtype, backend):
    """The gradient of x[0] is below the effect of the error of x[1]."""

    def solve(level):
        return jopt.minimize(
            lambda x: jnp.sum(_compute_tail_residuals(x, level) ** 2),
            np.zeros(unknown_count, dtype),
            backend=backend,
            **options,
        )

    _assert_converges_only_at_minimum(solve, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [jopt.DampedNewton, jopt.Newton, jopt.BFGS])
def test_minimize_beside_pole_does_not_converge(solver, dtype, backend):
    def solve(x0):
        return jopt.minimize(
            lambda x: (x[1] - 1) ** 2 + 1 / (1.3 + x[0]), x0, solver=solver(), backend=backend
        )

    initial_points = np.random.default_rng(0).uniform(-4, -1.5, (50, 2)).astype(dtype)
    assert not jax.vmap(solve)(initial_points).converged.any()


@pytest.mark.slow
def test_minimize_peak_on_one_sample_does_not_converge(dtype, backend):
    """Two directions are flat there, and only a combination of them is a plateau."""
    t = np.linspace(0.125, 5, 40, dtype=dtype)

    def evaluate_peak(p):
        return p[0] * jnp.exp(-0.5 * ((t - p[1]) / p[2]) ** 2) + p[3]

    y = evaluate_peak(np.array([3, 1.8, 0.57, -8], dtype))

    def solve(x0):
        return jopt.minimize(lambda p: jnp.sum((evaluate_peak(p) - y) ** 2), x0, backend=backend)

    widths = np.geomspace(2e-3, 1e-2, 20)
    result = jax.vmap(solve)(np.array([[5, 1.9, width, y.mean()] for width in widths], dtype))
    assert np.all(~result.converged | (result.value < 1e-6))


@pytest.mark.slow
def test_least_squares_plateau_orthogonal_to_probe_does_not_converge(dtype, backend):
    """The flat direction turns by a full circle, so that it passes any fixed probe vector."""

    def solve(angle):
        cosine, sine = jnp.cos(angle), jnp.sin(angle)
        rotation = jnp.array([[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]])
        matrix = (np.eye(3, dtype=dtype) - dtype(2 / 3)) @ rotation
        x0 = matrix.T @ np.array([50, 0.2, 0.1], dtype)
        return jopt.least_squares(lambda x: jnp.tanh(matrix @ x), x0, backend=backend)

    result = jax.vmap(solve)(np.linspace(0, 2 * np.pi, 2000, dtype=dtype))
    assert np.all(~result.converged | (result.value < 1e-6))


@pytest.mark.slow
def test_minimize_in_valley_of_canceling_entries_does_not_converge(dtype, backend):
    """A decay approaches this concave curve only as its amplitude and offset diverge."""
    t = np.arange(1, 41, dtype=dtype) / 8

    def solve(slope):
        y = 40 + slope * t - t * t / 50

        def compute_cost(p):
            return jnp.sum((p[0] * jnp.exp(-p[1] * t) + p[2] - y) ** 2)

        return jopt.minimize(compute_cost, np.array([1, -0.1, 1], dtype), backend=backend)

    result = jax.vmap(solve)(np.linspace(0.3, 2, 500, dtype=dtype))
    assert np.all(np.abs(result.x[result.converged, 0]) < 200)


@pytest.mark.slow
def test_minimize_distant_quartic_minimum_converges(dtype, backend):
    """x lies in the null space of the Hessian, as it does in a valley without a minimum."""

    def solve(center, offset):
        return jopt.minimize(
            lambda x: (x[0] - x[1]) ** 2 + (x[0] - center) ** 4 + offset,
            np.zeros(2, dtype),
            backend=backend,
        )

    centers = np.geomspace(1, 100, 60, dtype=dtype)
    result = jax.vmap(solve)(centers, np.resize([0, 1, -100], 60).astype(dtype)).check()
    assert_allclose(result.x[:, 0], centers, 1e-2)
