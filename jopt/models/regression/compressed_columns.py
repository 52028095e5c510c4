"""A sparse matrix in compressed-column order, with the products that a regression needs."""

from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from jopt.linalg.numerics import take_entries

# A product reads the entries in chunks of at least this size, which bounds its working memory. The
# count is limited because a derivative in X makes one pass over all entries for each chunk.
_MIN_CHUNK_ENTRIES, _MAX_CHUNK_COUNT = 2**17, 16
_MIN_PADDED_CHUNK_ENTRIES = 2**11
# A scatter adds sequentially, which loses digits in a long column. Runs of this length go first.
_RUN_LENGTH = 128
_IN_BOUNDS: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class CompressedColumns(eqx.Module):
    """The entries are sorted by column. Of those with equal indices, at most one is nonzero."""

    values: Array
    row_indices: Array
    column_indices: Array
    column_offsets: Array  # each column's first entry, and the end of the last column
    shape: tuple[int, int] = eqx.field(static=True)
    # Item k bounds the number of entries beyond the first 2ᵏ of each column. The last item is zero.
    excess_entry_counts: tuple[int, ...] = eqx.field(static=True)
    # Whether products skip the entries after the last column. They then have no derivative.
    is_padded: bool = eqx.field(static=True, default=False)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def column_lengths(self) -> Array:
        return jnp.diff(self.column_offsets)

    def bound_entry_count(self, column_count: int) -> int:
        """An upper bound on the entries in any `column_count` columns."""
        bounds = (column_count * 2**k + excess for k, excess in enumerate(self.excess_entry_counts))
        return min(self.values.size, *bounds)

    def _accumulate(self, add_entries: Any, size: int) -> Array:
        """Fold `add_entries(total, values, rows, columns)` over chunks of the entries."""
        entries = self.values, self.row_indices, self.column_indices
        min_length = _MIN_PADDED_CHUNK_ENTRIES if self.is_padded else _MIN_CHUNK_ENTRIES
        count, total = (
            min(self.values.size // min_length, _MAX_CHUNK_COUNT),
            jnp.zeros(size, self.dtype),
        )
        if count < 2:
            return add_entries(total, *entries)
        length = self.values.size // count

        def add_chunk(index: Array, total: Array) -> Array:
            chunk = (lax.dynamic_slice_in_dim(a, index * length, length) for a in entries)
            return add_entries(total, *chunk)

        if count * length < self.values.size:
            total = add_entries(total, *(a[count * length :] for a in entries))
        stop = (
            jnp.minimum(-(-self.column_offsets[-1] // length), count) if self.is_padded else count
        )
        return lax.fori_loop(0, stop, add_chunk, total)

    def sum_columns(self, compute_terms: Any) -> Array:
        """Each column's sum of `compute_terms(values, rows, columns)`."""

        def add_entries(total: Array, values: Array, rows: Array, columns: Array) -> Array:
            terms, end = compute_terms(values, rows, columns), len(values) & -_RUN_LENGTH
            if end and self.bound_entry_count(1) > 4 * _RUN_LENGTH:
                runs, first = terms[:end].reshape(-1, _RUN_LENGTH), columns[:end:_RUN_LENGTH]
                is_in_one_column = first == columns[_RUN_LENGTH - 1 : end : _RUN_LENGTH]
                sums = jnp.where(is_in_one_column, jnp.sum(runs, axis=1), 0)
                total = total.at[first].add(sums, **_IN_BOUNDS)
                others = jnp.where(is_in_one_column[:, None], 0, runs)
                terms = jnp.concatenate([others.ravel(), terms[end:]])
            return total.at[columns].add(terms, **_IN_BOUNDS)

        return self._accumulate(add_entries, self.shape[1])

    def __matmul__(self, vector: Array) -> Array:
        def add_entries(total: Array, values: Array, rows: Array, columns: Array) -> Array:
            return total.at[rows].add(values * take_entries(vector, columns), **_IN_BOUNDS)

        return self._accumulate(add_entries, len(self))

    def __rmatmul__(self, vector: Array) -> Array:
        return self.sum_columns(lambda values, rows, _: values * take_entries(vector, rows))

    def gather_columns(self, indices: Array, capacity: int) -> tuple[Self, Array]:
        """The leading columns at `indices` that fit in `capacity` entries, and their mask.

        The other columns of the result are empty.
        """
        capacity += -capacity % _MAX_CHUNK_COUNT
        starts = take_entries(self.column_offsets, indices)
        lengths = take_entries(self.column_offsets, indices + 1) - starts
        ends = jnp.cumsum(lengths, dtype=lengths.dtype)
        is_included = ends <= capacity
        total = jnp.max(jnp.where(is_included, ends, 0))
        offsets = jnp.minimum(jnp.pad(ends, (1, 0)), total)
        boundaries = jnp.zeros(capacity, ends.dtype).at[offsets[1:-1]].add(1, mode="drop")
        columns = jnp.cumsum(boundaries, dtype=ends.dtype)
        entries = jnp.arange(capacity, dtype=ends.dtype)
        is_used = entries < total
        sources = jnp.where(is_used, entries + take_entries(starts - offsets[:-1], columns), 0)
        block = replace(
            self,
            values=jnp.where(is_used, take_entries(self.values, sources), 0),
            row_indices=take_entries(self.row_indices, sources),
            column_indices=columns,
            column_offsets=offsets,
            shape=(len(self), indices.size),
            is_padded=True,
        )
        return block, is_included

    def compute_variances(self, weights: Array, mean: Array | None) -> Array:
        """For `weights` that sum to 1. Without a `mean`, these are the mean squares."""
        if mean is None:
            return self.sum_columns(lambda x, rows, _: take_entries(weights, rows) * x * x)
        is_used = weights > 0
        counts = self.sum_columns(
            lambda x, rows, _: (take_entries(is_used, rows) & (x != 0)).astype(x.dtype)
        )
        # Only a column with no zero can have a variance far below its squared mean.
        is_full = counts >= jnp.sum(is_used)
        origin = jnp.where(is_full, mean, 0)

        def sum_powers(exponent: int) -> Array:
            def compute_terms(x: Array, rows: Array, columns: Array) -> Array:
                deviations = jnp.where(x == 0, 0, x - take_entries(origin, columns))
                return take_entries(weights, rows) * deviations**exponent

            return self.sum_columns(compute_terms)

        squares = sum_powers(2)
        variances = squares - sum_powers(1) ** 2
        # In a constant column both terms are the squared rounding error of the mean.
        variances = jnp.where(is_full & (variances < 1e-3 * squares), 0, variances)
        min_weight = jnp.min(jnp.where(is_used, weights, 1))
        return jnp.maximum(variances, jnp.where(is_full, 0, min_weight * mean**2))
