"""The sparse derivatives of a problem's function."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jopt.driver.loop import BackendName
from jopt.linalg.numerics import VectorFunction, get_epsilon, max_norm, replace_nonpositive
from jopt.sparse.coloring import evaluate_matrix
from jopt.sparse.matrix import SparseMatrix
from jopt.sparse.pattern import Pattern
from jopt.sparse.plan import MAX_GRAM_ROW_LENGTH
from jopt.tracing.rounding_error import make_probe_vector
from jopt.tracing.traced_function import TracedFunction


def create_pattern(matrix: scipy.sparse.sparray, backend: BackendName) -> Pattern:
    """The positions of a boolean matrix's stored entries."""
    matrix = scipy.sparse.csr_array(matrix)
    matrix.sum_duplicates()
    rows, columns = matrix.tocoo().coords
    return Pattern(rows, columns, matrix.shape, backend)


def _create_gram_pattern(jacobian: Pattern) -> Pattern:
    matrix = jacobian.to_scipy()
    identity = scipy.sparse.eye_array(jacobian.shape[1], dtype=bool)
    return create_pattern(matrix.T @ matrix + identity, jacobian.backend)


class SparseDerivatives(NamedTuple):
    """Implements `jopt.problems.base.Sparsity`. A pattern that no step needs is None."""

    jacobian: Pattern | None
    hessian: Pattern | None
    is_declared: bool = False  # whether `jacobian` is the user's
    # The conjugate-gradient steps to try before factorizing the Hessian or JᵀJ.
    max_krylov_steps: int = 0

    @property
    def has_jacobian(self) -> bool:
        return self.jacobian is not None

    @property
    def has_hessian(self) -> bool:
        """The Hessian of a sum of squares has the pattern of JᵀJ, which one long row would fill."""
        if self.hessian is not None or self.jacobian is None:
            return self.hessian is not None
        return bool(np.all(self.jacobian.row_lengths <= MAX_GRAM_ROW_LENGTH))

    @property
    def entry_count(self) -> int:
        return sum(pattern.entry_count for pattern in self[:2] if isinstance(pattern, Pattern))

    def evaluate_with_jacobian(
        self, function: TracedFunction, f: VectorFunction, x: Array
    ) -> tuple[Array, SparseMatrix]:
        assert self.jacobian is not None
        output, jacobian = evaluate_matrix(self.jacobian, function, f, x, is_gradient=False)
        return output, jacobian.T

    def evaluate_with_hessian(
        self, function: TracedFunction, f: VectorFunction, x: Array
    ) -> tuple[Array, Array, SparseMatrix]:
        pattern = self.hessian or self.jacobian and self.jacobian.derive(_create_gram_pattern)
        assert pattern is not None
        gradient, hessian = evaluate_matrix(
            pattern, function, lambda x: function.value_and_grad(f, x)[1], x, is_gradient=True
        )
        return f(x), gradient, hessian

    def misses_entries(self, function: TracedFunction, x: Array) -> Array:
        """Whether a pseudo-random product reveals an entry outside the Jacobian's pattern."""
        output, columns = self.evaluate_with_jacobian(function, function, x)
        vector = make_probe_vector(x) * replace_nonpositive(jnp.abs(x), 1)
        error = jnp.abs(function.linearize(function, x)[1](vector) - vector @ columns)
        terms = jnp.abs(vector) @ abs(columns) + jnp.abs(output)
        tol = get_epsilon(x) ** (0.5 if function.uses_autodiff else 0.25)
        return jnp.any(error > tol * (terms + tol * max_norm(terms)))
