"""JAX transformations of the entry points that take data instead of a function.

The tests on generated problems cover their optimality and first derivatives at every scale.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks import fuzz

MODELS = (
    "solve_qp",
    "em",
    "gaussian_mixture",
    "poisson_mixture",
    "tall lasso",
    "wide lasso",
    "ridge",
)
NONFINITE_OFFSETS = np.array([0, np.nan, 0, 0, np.inf, 0])


def parametrize_models(*quick_names):
    cases = [
        pytest.param(name, marks=() if name in quick_names else pytest.mark.long) for name in MODELS
    ]
    return pytest.mark.parametrize("name", cases)


def create_batch(name):
    data, unique, _ = fuzz.FAMILIES[name].draw(np.random.default_rng(0), 20, 1)
    data = {key: a[unique][: NONFINITE_OFFSETS.size].astype(float) for key, a in data.items()}
    return data | {"nonfinite": NONFINITE_OFFSETS}


def sum_if_converged(name, t, data):
    x, result = fuzz.FAMILIES[name].solve(t, data)
    return jnp.sum(jnp.where(result.converged, x, 0)), result.converged


@parametrize_models("tall lasso", "ridge")
def test_models_failed_elements_under_shard_map_are_isolated(name):
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
    def solve_shard(ts, data):
        return jax.vmap(lambda t, data: sum_if_converged(name, t, data))(ts, data)

    def compute_total(t, data):
        values, converged = solve_shard(jnp.full(NONFINITE_OFFSETS.size, t), data)
        return jnp.sum(values), converged

    evaluate, data = jax.jit(jax.value_and_grad(compute_total, has_aux=True)), create_batch(name)
    (_, converged), gradient = evaluate(0.0, data)
    assert_array_equal(converged, NONFINITE_OFFSETS == 0)
    assert_allclose(
        gradient, (evaluate(1e-4, data)[0][0] - evaluate(-1e-4, data)[0][0]) / 2e-4, 5e-3
    )


@parametrize_models("ridge")
def test_models_second_derivatives_match_finite_differences_or_are_nan(name):
    def compute_gradient(t, data):
        return jax.grad(lambda t: jnp.sum(fuzz.FAMILIES[name].solve(t, data)[0]))(t)

    evaluate = jax.jit(
        jax.vmap(
            lambda t, data: jax.jvp(lambda t: compute_gradient(t, data), (t,), (1.0,)), (None, 0)
        )
    )
    (first, second), above, below = (evaluate(t, create_batch(name)) for t in (0.0, 1e-4, -1e-4))
    assert_array_equal(np.isnan(first), NONFINITE_OFFSETS != 0)
    assert_allclose(second, (above[0] - below[0]) / 2e-4, 1e-2, 1e-3)


@parametrize_models("tall lasso")
def test_models_new_values_do_not_recompile(name, caplog):
    first, other = ({key: jnp.array(a[i]) for key, a in create_batch(name).items()} for i in (0, 2))
    fuzz.FAMILIES[name].solve(jnp.zeros(()), first)
    with jax.log_compiles():
        assert fuzz.FAMILIES[name].solve(jnp.zeros(()), other)[1].converged
    assert "Compiling" not in caplog.text
