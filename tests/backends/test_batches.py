"""`jax.vmap` of a solve, on both backends."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import jopt

both_backends = pytest.mark.parametrize("backend", ["kernel", "xla"])


def solve_cube_root(a, b=0.0, backend="auto"):
    return jopt.root(lambda x: x**3 - a - b, 1.0, backend=backend)


@both_backends
def test_vmap_nested_with_shared_axes_solves_every_pair(backend):
    a, b = np.linspace(1, 9, 40), np.linspace(0, 5, 30)
    solve = partial(solve_cube_root, backend=backend)
    result = jax.vmap(jax.vmap(solve, (None, 0)), (0, None))(a, b)
    assert_allclose(result.x, np.cbrt(a[:, None] + b))


@both_backends
def test_vmap_empty_batch_returns_empty_result(backend):
    solve = partial(solve_cube_root, backend=backend)
    assert jax.vmap(solve)(jnp.zeros(0)).x.shape == (0,)
    assert jax.vmap(jax.vmap(solve))(jnp.zeros((3, 0))).x.shape == (3, 0)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 17, 31, 257, 10_007])
def test_vmap_odd_batch_size_solves_every_element(size):
    a = np.linspace(1, 9, size)
    assert_allclose(jax.vmap(partial(solve_cube_root, backend="kernel"))(a).check().x, np.cbrt(a))


@both_backends
def test_vmap_mixed_outcomes_match_single_solves(backend):
    """Easy, singular, unsolvable and invalid problems, mixed in one batch."""

    def solve(c):
        return jopt.root(lambda x: x * x - c, 1.0, max_steps=60, history=True, backend=backend)

    constants = np.array([4.0, 0.0, -1.0, np.nan, 1e40])
    choice = np.random.default_rng(0).integers(5, size=2000)
    batch, unbatched = jax.vmap(solve)(constants[choice]), jax.lax.map(solve, constants)
    assert_array_equal(batch.status, unbatched.status[choice])
    is_converged = np.asarray(batch.converged)
    assert_array_equal(batch.steps[is_converged], unbatched.steps[choice][is_converged])
    assert_allclose(
        batch.history.x[is_converged], unbatched.history.x[choice][is_converged], atol=1e-12
    )


def test_vmap_on_kernel_gives_identical_bits_in_any_order():
    t, rng = np.linspace(0, 4, 30), np.random.default_rng(0)
    y = np.exp(-t) + rng.choice([0.01, 1], (3000, 1)) * rng.normal(size=(3000, 30))
    fit = jax.jit(
        jax.vmap(lambda y: jopt.curve_fit(lambda t, p: p[0] * jnp.exp(-p[1] * t), t, y, [1, 2]))
    )
    order = rng.permutation(len(y))
    jax.tree.map(lambda a, b: assert_array_equal(a[order], b), fit(y), fit(y[order]))


@both_backends
@pytest.mark.slow
def test_vmap_working_memory_does_not_grow_with_batch_size(backend):
    t = np.linspace(0, 1, 50)

    def fit(y):
        model, p0 = (lambda t, p: p[0] * jnp.exp(p[1] * t)), [1.0, 1.0]
        result = jopt.curve_fit(model, t, y, p0, backend=backend)
        return result.x, result.stderr

    def measure_working_bytes(batch_size):
        lowered = jax.jit(jax.vmap(fit)).lower(jax.ShapeDtypeStruct((batch_size, 50), float))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert measure_working_bytes(1_000_000) < 2 * measure_working_bytes(10_000)


@both_backends
def test_shard_map_gives_values_and_gradients(backend):
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu"))
    spec, cube_root = PartitionSpec("batch"), partial(solve_cube_root, backend=backend)

    @jax.shard_map(mesh=mesh, in_specs=spec, out_specs=spec)
    def solve(a):
        def minimize(a):
            return jopt.minimize(lambda x, a: x**4 / 4 - a * x, 1.0, (a,), backend=backend).x

        return jax.vmap(lambda a: cube_root(a).x + minimize(a))(a) + cube_root(a[0]).x * 0

    a = np.arange(1.0, 7.0)
    value, gradient = jax.jit(jax.value_and_grad(lambda a: jnp.sum(solve(a))))(a)
    assert_allclose(value, 2 * np.cbrt(a).sum())
    assert_allclose(gradient, 2 / 3 * a ** (-2 / 3), 1e-6)


def test_progress_under_jit_and_vmap_shows_final_counts(capsys):
    def solve(a):
        return jopt.root(lambda x: x**3 - a, 1.0, progress=True).steps

    steps = int(jax.jit(solve)(8.0))
    jax.jit(jax.vmap(solve))(jnp.arange(1.0, 901.0)).block_until_ready()
    jax.effects_barrier()
    output = capsys.readouterr().err
    assert f"{steps}/{steps}" in output and "900/900" in output
