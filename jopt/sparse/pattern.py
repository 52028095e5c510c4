"""The positions of a sparse matrix's entries, which are known while tracing."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from jopt.driver.loop import BackendName


def decode_positions(
    shape: tuple[int, int], indices: Any, indptr: Any = None
) -> tuple[np.ndarray, np.ndarray]:
    """A BCOO or BCSR matrix's rows and columns as one array, and the stored entry of each."""
    positions, sizes = np.asarray(indices).T, np.array(shape)[:, None]
    if indptr is not None:
        rows = np.searchsorted(np.asarray(indptr), np.arange(len(positions)), "right") - 1
        positions = np.stack([rows, positions])
    positions = np.where(positions < 0, positions + sizes, positions)
    # JAX pads with indices that are out of range.
    (entries,) = np.nonzero(np.all((positions >= 0) & (positions < sizes), axis=0))
    return positions[:, entries], entries


class Pattern:
    """Distinct positions, in any order.

    It compares by identity. So each derived pattern is cached, which gives equal expressions equal
    pytree structures. They inherit `backend`, on which their factorizations run.
    """

    def __init__(self, rows: Any, columns: Any, shape: tuple[int, int], backend: BackendName):
        self.rows, self.columns = np.asarray(rows, np.int32), np.asarray(columns, np.int32)
        self.shape, self.backend, self.entry_count = shape, backend, len(self.rows)
        self._derived: dict[Hashable, Any] = {}

    @staticmethod
    def merge(
        rows: Any, columns: Any, shape: tuple[int, int], backend: BackendName
    ) -> tuple["Pattern", np.ndarray]:
        """The pattern of positions that may repeat, in row-major order, and the entry of each."""
        keys = np.asarray(rows, np.int64) * shape[1] + columns
        # A stable sort is fastest on keys that are nearly sorted already.
        order = np.argsort(keys, kind="stable")
        is_first = np.diff(keys[order], prepend=-1) != 0
        entries = np.empty(len(keys), np.int32)
        entries[order] = np.cumsum(is_first) - 1
        rows, columns = np.divmod(keys[order[is_first]], shape[1])
        return Pattern(rows, columns, shape, backend), entries

    def derive[T](self, function: Callable[..., T], *args: Hashable) -> T:
        """`function(self, *args)`, computed once."""
        key = function, args
        if key not in self._derived:
            self._derived[key] = function(self, *args)
        return self._derived[key]

    @cached_property
    def transposed(self) -> "Pattern":
        pattern = Pattern(self.columns, self.rows, self.shape[::-1], self.backend)
        pattern.transposed = self
        return pattern

    @cached_property
    def row_lengths(self) -> np.ndarray:
        return np.bincount(self.rows, minlength=self.shape[0])

    @cached_property
    def diagonal_entries(self) -> np.ndarray:
        return np.flatnonzero(self.rows == self.columns).astype(np.int32)

    def to_scipy(self, values: Any = None) -> scipy.sparse.csr_array:
        values = np.ones(self.entry_count, bool) if values is None else values
        return scipy.sparse.csr_array((values, (self.rows, self.columns)), self.shape)

    def select_rows(self, start: int, stop: int) -> tuple["Pattern", np.ndarray]:
        """The pattern of these rows, and the indices of its entries."""
        entries = np.flatnonzero((self.rows >= start) & (self.rows < stop)).astype(np.int32)
        shape = stop - start, self.shape[1]
        rows, columns = self.rows[entries] - start, self.columns[entries]
        return Pattern(rows, columns, shape, self.backend), entries

    def combine(
        self, shape: tuple[int, int], *blocks: tuple["Pattern", int, int]
    ) -> tuple["Pattern", np.ndarray]:
        """`merge` for this pattern at the origin, and others at a row and a column offset."""
        blocks = (self, 0, 0), *blocks
        rows = np.concatenate([pattern.rows + offset for pattern, offset, _ in blocks])
        columns = np.concatenate([pattern.columns + offset for pattern, _, offset in blocks])
        return Pattern.merge(rows, columns, shape, self.backend)

    def create_diagonal(self, order: int) -> "Pattern":
        return Pattern(np.arange(order), np.arange(order), (order, order), self.backend)

    def __repr__(self) -> str:
        return f"Pattern({self.shape}, {self.entry_count} entries)"
