"""The families of `generated` with sparse matrices: on a ring, which is a band, and on a torus."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO

import jopt
from reference_problems import generated
from reference_problems.generated import Family

# The unknown count, and the offsets of the cyclic diagonals. The torus is factorized on the host.
_STRUCTURES = {"banded": (120, (0, -1, 1)), "mesh": (289, (0, -1, 1, -17, 17))}
_OFFSETS_BY_COUNT = {len(offsets): offsets for _, offsets in _STRUCTURES.values()}
# Constraint i involves the unknowns 2i and 2i + 1. The first of them are equalities.
_EQUALITY_COUNT = 20


def _list_positions(n, offsets):
    """The rows and the columns, with a first axis for the offsets."""
    return np.broadcast_arrays(np.arange(n), (np.arange(n) + np.c_[list(offsets)]) % n)


class _CyclicMatrix(NamedTuple):
    diagonals: jnp.ndarray

    def __add__(self, scalar):
        return _CyclicMatrix(self.diagonals + scalar)

    def __matmul__(self, vector):
        pairs = zip(self.diagonals, _OFFSETS_BY_COUNT[len(self.diagonals)], strict=True)
        return sum(diagonal * jnp.roll(vector, -offset) for diagonal, offset in pairs)


def _draw_sparse(draw, n, offsets, rng, count, precision):
    """Diagonally dominant with either sign, and rescaled by rows. A zero row makes it singular."""
    batch = draw(rng, count, precision, n=n)
    diagonals = rng.uniform(-0.9, 0.9, (count, len(offsets), n)) / (len(offsets) - 1)
    diagonals[:, 0] = rng.choice([-1, 1], (count, n))
    diagonals *= 10 ** rng.uniform(-precision, 0, (count, 1, n))
    diagonals[~batch.is_unique, :, 0] = 0
    batch.data["matrix"][:] = 0
    batch.data["matrix"][:, *_list_positions(n, offsets)] = diagonals
    return batch


def _solve_sparse(solve, n, offsets, t, d):
    return solve(t, d | {"matrix": _CyclicMatrix(d["matrix"][*_list_positions(n, offsets)])})


def _apply_rows(rows, y):
    return (rows * y[..., : 2 * rows.shape[-2]].reshape(rows.shape)).sum(-1)


def _draw_constrained(rng, count, precision, n):
    """A third of the inequalities are active."""
    batch, shape = generated.FAMILIES["minimize"].draw(rng, count, precision, n=n), (count, n // 2)
    rows, is_equality = rng.normal(size=(*shape, 2)), np.arange(n // 2) < _EQUALITY_COUNT
    is_active = is_equality | (rng.random(shape) < 0.3)
    multipliers, slack = rng.uniform(0.1, 1, (2, *shape)) * [is_active, ~is_active]
    linear_term = -(multipliers[..., None] * rows).reshape(count, -1)
    batch.data["linear_term"] = np.pad(linear_term, [(0, 0), (0, n % 2)])
    batch.data.update(rows=rows, slack=slack, sizes=10 ** rng.uniform(-3, 3, shape))

    def measure_error(data, x):
        excess = _apply_rows(data["rows"], x - data["solution"]) - data["slack"]
        excess = np.where(is_equality, np.abs(excess), excess).max(1)
        size = 1 + np.abs(data["solution"]).max(1)
        return np.maximum(batch.measure_error(data, x), excess / size)

    return batch._replace(measure_error=measure_error)


def _solve_nlp(t, d):
    def evaluate_rows(x, t, d):
        """A curved function of each linear form, with the same sign."""
        forms = _apply_rows(d["rows"], x / d["units"] - d["solution"]) - d["slack"]
        return d["sizes"] * (forms + jnp.logaddexp(forms, 0) - np.log(2).item())

    result = jopt.minimize(
        generated.evaluate_with_linear_term,
        d["x0"] * d["units"],
        (t, d),
        eq=lambda *args: evaluate_rows(*args)[:_EQUALITY_COUNT],
        ineq=lambda *args: evaluate_rows(*args)[_EQUALITY_COUNT:],
    )
    return result.x / d["units"], result


def _solve_qp(n, offsets, t, d):
    matrix, row_count = d["matrix"] / d["units"], n // 2
    center = d["matrix"] @ (d["solution"] + t * d["direction"])
    q = d["scale"] * (d["linear_term"] / d["units"] - center @ matrix)
    gram_offsets = sorted({a - b for a in offsets for b in offsets})
    positions = np.reshape(_list_positions(n, gram_offsets), (2, -1))
    entries = d["scale"] * (matrix.T @ matrix)[*positions] + d["nonfinite"]
    J = d["sizes"][:, None] * d["rows"] / d["units"][: 2 * row_count].reshape(-1, 2)
    r = d["sizes"] * (_apply_rows(d["rows"], d["solution"]) + d["slack"])

    def select_rows(start, stop):
        columns = np.arange(2 * start, 2 * stop)
        indices = np.c_[columns // 2 - start, columns]
        return _create_bcoo(J[start:stop].ravel(), indices, (stop - start, n)), r[start:stop]

    (A, b), (G, h) = select_rows(0, _EQUALITY_COUNT), select_rows(_EQUALITY_COUNT, row_count)
    result = jopt.solve_qp(_create_bcoo(entries, positions.T, (n, n)), q, A=A, b=b, G=G, h=h)
    return result.x / d["units"], result


def _create_bcoo(values, indices, shape):
    with jax.ensure_compile_time_eval():
        indices = jnp.asarray(indices)
    return BCOO((values, indices), shape=shape)


def _list_families(n, offsets):
    relative_count = 20 / n
    draw_constrained = partial(_draw_sparse, _draw_constrained, n, offsets)
    for name in ("root", "minimize", "least_squares", "bounds", "bounded squares"):
        draw, solve, *_ = generated.FAMILIES[name]
        yield (
            name,
            Family(
                partial(_draw_sparse, draw, n, offsets),
                partial(_solve_sparse, solve, n, offsets),
                relative_count,
            ),
        )
    yield (
        "eq and ineq",
        Family(draw_constrained, partial(_solve_sparse, _solve_nlp, n, offsets), relative_count),
    )
    yield "solve_qp", Family(draw_constrained, partial(_solve_qp, n, offsets), relative_count)


FAMILIES = {
    f"{label} {name}": family
    for label, structure in _STRUCTURES.items()
    for name, family in _list_families(*structure)
}
