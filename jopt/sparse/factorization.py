"""The linear solves of `jopt.linalg.dense`, for sparse matrices."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from jopt.linalg import dense
from jopt.linalg.numerics import all_finite, diagonal, get_epsilon, norm, take_entries
from jopt.sparse import banded, host
from jopt.sparse.gram import GramMatrix
from jopt.sparse.matrix import SparseMatrix, sum_segments
from jopt.sparse.pattern import Pattern
from jopt.sparse.plan import GramPlan, Plan, plan_general, plan_gram
from jopt.tracing.record import Record

# An unknown that only long rows determine must look like a small pivot, so that it is delayed.
_MIN_SHORT_FRACTION = 1e-4


def _permute(vector: Array, indices: Any) -> Array:
    return vector if indices is None else take_entries(vector, indices)


def _assemble(plan: Plan, terms: Array, is_symmetric: bool) -> Array:
    if plan.bandwidth is None:
        return sum_segments(terms, plan.targets, plan.pattern.entry_count)
    n, width = plan.pattern.shape[0], plan.bandwidth * (1 if is_symmetric else 2) + 1
    return sum_segments(terms, plan.targets, n * width).reshape(n, width)


class _Cholesky(Record):
    """The members are those of `dense.CholeskyFactorization`."""

    scale: Array
    factors: tuple[Array, ...]  # L and D of a band; or the matrix, whose factors the host caches
    pivot: Array
    patterns: tuple[Pattern, Pattern] = eqx.field(static=True)

    @property
    def is_nonsingular(self) -> Array:
        return self.pivot > dense.SINGULARITY_MARGIN * get_epsilon(self.pivot)

    def solve(self, rhs: Array, transpose: bool = False) -> Array:
        plan, rhs = _get_gram_plan(*self.patterns).plan, self.scale * rhs
        if plan.bandwidth is None:
            count = plan.pattern.shape[0] - rhs.size
            padded = jnp.pad(rhs, (0, count))
            solution = host.solve_on_host(plan.pattern, count, self.factors[0], padded, False)[0]
            return self.scale * solution[: rhs.size]
        rhs = _permute(rhs, plan.order)
        solution = banded.run_scans(banded.solve_ldl, plan.pattern.backend, *self.factors, rhs)
        return self.scale * _permute(solution, plan.rank)


class _LowRank(Record):
    """S + RᵀC⁻¹R for a diagonal S of signs, by Woodbury's identity. It acts as a `_Cholesky`."""

    scale: Array
    signs: Array
    rows: Array  # R, in the eigenbasis of C + RSRᵀ
    eigenvalues: Array
    pivot: Array

    is_nonsingular = _Cholesky.is_nonsingular

    @staticmethod
    def factorize(scale: Array, signs: Array, rows: Array, compliance: Array) -> "_LowRank":
        schur_complement = dense.add_to_diagonal((rows * signs) @ rows.T, compliance)
        eigenvalues, basis = jnp.linalg.eigh(schur_complement)
        is_definite = jnp.sum(eigenvalues < 0) == jnp.sum(signs < 0)
        pivot = jnp.where(is_definite, jnp.min(jnp.abs(eigenvalues)), -1)
        return _LowRank(scale, signs, basis.T @ rows, eigenvalues, pivot)

    def solve(self, rhs: Array, transpose: bool = False) -> Array:
        rhs = self.scale * rhs
        correction = (self.rows @ (self.signs * rhs) / self.eigenvalues) @ self.rows
        return self.scale * self.signs * (rhs - correction)


def _get_gram_plan(rows: Pattern, base: Pattern) -> GramPlan:
    return rows.derive(plan_gram, base)


def _as_gram(matrix: SparseMatrix | GramMatrix) -> GramMatrix:
    if isinstance(matrix, GramMatrix):
        return matrix
    return GramMatrix(matrix, matrix[:0], matrix.values[:0])


@dense.factorize_cholesky.register
def _factorize_cholesky(matrix: SparseMatrix | GramMatrix) -> _Cholesky | _LowRank:
    gram = _as_gram(dense.add_to_diagonal(matrix, jnp.zeros(len(matrix), matrix.dtype)))
    patterns = gram.rows.pattern, gram.base.pattern
    plan, base_entries, products, long_entries, long_pattern, long_only_mask, is_low_rank = (
        _get_gram_plan(*patterns)
    )
    rows = gram.rows * jnp.sqrt(gram.weights)[:, None]
    long_rows = SparseMatrix(take_entries(rows.values, long_entries), long_pattern)
    curvature = diagonal(gram)
    if len(long_rows):  # they would hide the other terms from the pivot search
        short_rows = replace(rows, values=rows.values.at[long_entries].set(0))
        short_part = GramMatrix(gram.base, short_rows, jnp.ones_like(gram.weights))
        floor = jnp.where(long_only_mask, _MIN_SHORT_FRACTION, get_epsilon(curvature) ** 2)
        signs = jnp.where((short := diagonal(short_part)) < 0, -1, jnp.ones_like(short))
        curvature = jnp.maximum(jnp.abs(short), floor.astype(short.dtype) * jnp.abs(curvature))
    scale = lax.rsqrt(curvature)
    base, rows, long_rows = gram.base * scale * scale[:, None], rows * scale, long_rows * scale
    long_scale = 1 / jnp.hypot(1, norm(long_rows))
    long_rows *= long_scale[:, None]
    if is_low_rank:
        return _LowRank.factorize(scale, signs, dense.to_array(long_rows), long_scale**2)
    terms = [
        take_entries(base.values, base_entries),
        take_entries(rows.values, products[0]) * take_entries(rows.values, products[1]),
        long_rows.values,
        -(long_scale**2),
    ]
    stored = _assemble(plan, jnp.concatenate(terms), is_symmetric=True)
    if plan.bandwidth is None:
        zeros = jnp.zeros_like(stored, shape=plan.pattern.shape[0])
        pivot = host.solve_on_host(plan.pattern, len(long_rows), stored, zeros, False)[1]
        return _Cholesky(scale, (stored,), pivot, patterns)
    pivots, columns = banded.run_scans(banded.factorize_ldl, plan.pattern.backend, stored)
    return _Cholesky(scale, (columns, pivots), jnp.min(pivots), patterns)


@dense.solve_positive_definite.register
def _solve_positive_definite(matrix: SparseMatrix | GramMatrix, rhs: Array) -> tuple[Array, Array]:
    factorization = _factorize_cholesky(matrix)
    solution = factorization.solve(rhs) if rhs.ndim == 1 else lax.map(factorization.solve, rhs.T).T
    pivot = factorization.pivot
    return jnp.where(pivot > 0, solution, jnp.nan), pivot


def _solve_general(matrix: SparseMatrix, rhs: Array, is_transposed: bool) -> tuple[Array, Array]:
    """The smallest pivot, after the solution: infinite if rounding leaves it no correct digit."""
    plan = matrix.pattern.derive(plan_general)
    if plan.bandwidth is None:
        stored = _assemble(plan, matrix.values, is_symmetric=False)
        return host.solve_on_host(plan.pattern, None, stored, rhs, is_transposed)
    if is_transposed:
        return _solve_general(matrix.T, rhs, False)
    band, rhs = _assemble(plan, matrix.values, is_symmetric=False), _permute(rhs, plan.order)
    solution, pivot, error = banded.run_scans(
        banded.solve_with_pivoting, plan.pattern.backend, band, rhs
    )
    return jnp.where(error < 0.5, _permute(solution, plan.rank), jnp.inf), pivot


@dense.solve_square.register
def _solve_square(matrix: SparseMatrix, rhs: Array) -> Array:
    matrix, rows, columns = dense.equilibrate(matrix)
    solution, pivot = _solve_general(matrix, rhs * rows, False)
    return jnp.where(dense.is_pivot_nonzero(pivot, len(matrix)), solution * columns, jnp.nan)


class _LU(Record):
    """The members are those of `dense.LUFactorization`. Elimination is part of each solve."""

    matrix: SparseMatrix
    row_scale: Array
    column_scale: Array
    pivot: Array

    @property
    def is_nonsingular(self) -> Array:
        return dense.is_pivot_nonzero(self.pivot, len(self.matrix))

    def solve(self, rhs: Array, transpose: bool = False) -> Array:
        before, after = (self.row_scale, self.column_scale)[:: -1 if transpose else 1]
        return _solve_general(self.matrix, rhs * before, transpose)[0] * after


@dense.factorize_lu.register
def _factorize_lu(matrix: SparseMatrix) -> _LU:
    matrix, rows, columns = dense.equilibrate(matrix)
    solution, pivot = _solve_general(matrix, jnp.zeros_like(rows), False)
    return _LU(matrix, rows, columns, jnp.where(all_finite(solution), pivot, 0))


dense.factorize_lu.register(GramMatrix, _factorize_cholesky)
