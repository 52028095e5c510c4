import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jopt.linalg import dense


@pytest.mark.parametrize("n", [1, 2, 4, 6, 9, 20])
def test_dense_solves_badly_scaled_matrix_match_numpy(n):
    rng = np.random.default_rng(n)
    a, b, scale = rng.normal(size=(n, n)), rng.normal(size=n), 10 ** rng.uniform(-9, 9, n)
    a[0, 0] *= n == 1  # forces a row exchange
    definite = a @ a.T + np.eye(n)
    solution, _ = dense.solve_positive_definite(definite * scale * scale[:, None], b * scale)
    assert_allclose(solution * scale, np.linalg.solve(definite, b), 1e-9)
    assert np.isnan(dense.solve_positive_definite(definite - 1e3 * np.outer(b, b), b)[0]).all()

    assert_allclose(dense.solve_square(a * scale[:, None], b * scale), np.linalg.solve(a, b), 1e-9)
    factorization = dense.factorize_lu(a * scale[:, None])
    assert factorization.is_nonsingular
    assert not dense.factorize_lu(np.ones((n, n)) * (n > 1)).is_nonsingular
    assert_allclose(factorization.solve(b * scale), np.linalg.solve(a, b), 1e-9)
    assert_allclose(factorization.solve(b, transpose=True) * scale, np.linalg.solve(a.T, b), 1e-9)


@pytest.mark.parametrize("n", [2, 12])
def test_invert_gram_nearly_dependent_rows_has_accurate_value_and_gradient(n):
    rows = np.linalg.qr(np.random.default_rng(0).normal(size=(20, n)))[0].T

    def compute_variance(gap):
        columns = jnp.asarray(rows).at[1].set(rows[0] + gap * rows[1])
        return dense.invert_gram(columns, np.zeros(n, bool))[1, 1]

    assert_allclose(jax.value_and_grad(compute_variance)(1e-10), [1e20, -2e30], 1e-3)
