"""The sizes of the working sets of a problem. Each is compiled separately, so there are few."""

from typing import NamedTuple

from jopt.models.regression.compressed_columns import CompressedColumns
from jopt.models.regression.design_matrix import BlockSize, DesignMatrix, GramMatrix
from jopt.models.regression.small_data import MAX_SMALL_ENTRIES

# Sizes with a Gram matrix double from the minimum. In float64 that matrix takes 128 MiB at the
# maximum, and under 5 MiB at the size that is always allowed.
MIN_WORKING_SET, _MAX_WORKING_SET, _ALLOWED_WORKING_SET = 64, 4096, 768
# With few rows, any support fits in a working set that is small enough for a kernel.
_MAX_FEW_ROWS, _FEW_ROWS_WORKING_SETS = 56, (40, 64)
# The ratios between consecutive matrix-free sizes, and their largest number. The entries grow
# faster, because the largest size has room for the longest columns.
_COLUMN_RATIO, _ENTRY_RATIO, _MAX_SIZE_COUNT = 4, 6, 4
# With fewer entries, a product takes less time than the operations around it.
_MIN_SPARSE_ENTRIES = 4096
# Without a ridge term, a working set of sparse columns needs at most this many for each row.
_MAX_COLUMNS_PER_ROW = 3


class ProblemStructure(NamedTuple):
    row_count: int
    has_groups: bool
    has_ridge_term: bool  # which allows a support of more than `row_count` features
    is_quadratic: bool


def list_block_sizes(design: DesignMatrix, structure: ProblemStructure) -> list[BlockSize]:
    """In increasing order."""
    n, p = structure.row_count, design.variances.size
    whole = BlockSize(p, is_matrix_free=True)
    if isinstance(design, GramMatrix):
        sizes = [p] if p <= 2 * MIN_WORKING_SET else [MIN_WORKING_SET, p]
        return [whole] if structure.has_groups else [*map(BlockSize, sizes)]
    if isinstance(design.data.X, CompressedColumns):
        return _list_sparse_sizes(design.data.X, structure)
    if structure.has_groups:
        sizes = [p // _COLUMN_RATIO**k for k in reversed(range(1, _MAX_SIZE_COUNT))]
        is_useful = [
            size >= MIN_WORKING_SET and n * size >= MAX_SMALL_ENTRIES // 4 for size in sizes
        ]
        return [BlockSize(a, True) for a, b in zip(sizes, is_useful, strict=True) if b] + [whole]
    sizes = _list_gram_sizes(n, p)
    # The quadratic problem has a matrix-free step of its own for a larger support.
    is_sufficient = sizes[-1] == p or sizes[-1] > n and not structure.has_ridge_term
    return [*map(BlockSize, sizes), *([] if structure.is_quadratic or is_sufficient else [whole])]


def _list_gram_sizes(n: int, p: int) -> list[int]:
    """For a large X, the largest takes less memory than X."""
    if p <= MIN_WORKING_SET:
        return [p]
    if n <= _MAX_FEW_ROWS and n * p <= MAX_SMALL_ENTRIES:
        return [*_FEW_ROWS_WORKING_SETS]
    memory_limit = max(int((n * p / 12) ** 0.5), _ALLOWED_WORKING_SET)
    # A lasso's support has at most n features. The excess is for candidates.
    support_limit = n + max(n // 8, MIN_WORKING_SET // 2)
    limit = max(min(memory_limit, support_limit, p // 2, _MAX_WORKING_SET), MIN_WORKING_SET)
    limit = p if p <= 2 * MIN_WORKING_SET else limit
    sizes = (MIN_WORKING_SET << k for k in range(7))
    return [size for size in sizes if 4 * size <= 3 * limit] + [limit]


def _list_sparse_sizes(X: CompressedColumns, structure: ProblemStructure) -> list[BlockSize]:
    (n, p), entry_count = X.shape, X.values.size
    limit = max(_MAX_COLUMNS_PER_ROW * n, _MAX_WORKING_SET)
    limit = p if structure.has_groups or structure.has_ridge_term or p < 2 * limit else limit
    capacity = X.bound_entry_count(limit)
    sizes = [BlockSize(limit, True, capacity)]
    for k in range(1, _MAX_SIZE_COUNT):
        column_count = limit // _COLUMN_RATIO**k
        entries = max(capacity // _ENTRY_RATIO**k, 3 * entry_count * column_count // (2 * p))
        if column_count >= MIN_WORKING_SET and entries >= _MIN_SPARSE_ENTRIES:
            sizes.insert(0, BlockSize(column_count, True, entries))
    return sizes
