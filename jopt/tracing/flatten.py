"""Pytrees as flat vectors."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class PytreeSpec(NamedTuple):
    """The layout of a pytree's arrays in a flat vector, and its non-array leaves."""

    structure: Any
    arrays: tuple[tuple[tuple[int, ...], Any], ...]  # the shape and dtype of each
    others: tuple[tuple[int, Hashable], ...]  # the leaf index and value of each

    @staticmethod
    def from_tree(tree: Any, is_array: Callable[[Any], bool]) -> tuple["PytreeSpec", list[Any]]:
        leaves, structure = jax.tree.flatten(tree)
        arrays, others = [], []
        for i, leaf in enumerate(leaves):
            if is_array(leaf):
                arrays.append(leaf)
            else:
                others.append((i, leaf))
        types = tuple((np.shape(a), getattr(a, "dtype", None)) for a in arrays)
        return PytreeSpec(structure, types, tuple(others)), arrays

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape, _ in self.arrays)

    def split(self, flat: Array) -> list[Array]:
        sizes = [math.prod(shape) for shape, _ in self.arrays]
        pieces = lax.split(flat, sizes, flat.ndim - 1) if len(sizes) > 1 else [flat]
        return [
            piece.reshape(flat.shape[:-1] + shape).astype(promote_to_complex_like(flat, dtype))
            for piece, (shape, dtype) in zip(pieces, self.arrays, strict=True)
        ]

    def broadcast_and_ravel(self, arrays: Sequence[Any], dtype: Any) -> Array:
        """The flat vector of these arrays, each broadcast to its shape in the pytree."""
        shapes = (shape for shape, _ in self.arrays)
        return ravel(list(map(jnp.broadcast_to, arrays, shapes)), dtype)

    def unravel(self, flat: Array) -> Any:
        return self.unflatten(self.split(flat))

    def unflatten(self, arrays: Sequence[Any]) -> Any:
        leaves = list(arrays)
        for i, leaf in self.others:
            leaves.insert(i, leaf)
        return self.structure.unflatten(leaves)


def ravel(arrays: Sequence[Any], dtype: Any) -> Array:
    return jnp.concatenate([jnp.asarray(a, dtype).reshape(-1) for a in arrays])


def promote_to_complex_like(x: Array, dtype: Any) -> Any:
    """`dtype`, but complex if x is: the complex step must keep its imaginary part."""
    return x.dtype if jnp.iscomplexobj(x) else dtype
