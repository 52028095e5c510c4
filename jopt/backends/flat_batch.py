"""The elements of one or more nested `vmap`s, under a single index."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jopt.kernel import BatchAxes
from jopt.tracing.sharding import get_varying_axes, mark_varying


class FlatBatch(NamedTuple):
    """An input has only the batch axes that it is mapped over, so shared data is not copied."""

    inputs: Sequence[Array]
    shape: tuple[int, ...]
    axes: BatchAxes

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def take_rows(self, indices: Array) -> list[Array]:
        """The mapped inputs of the elements at `indices`."""
        position = jnp.unravel_index(indices, self.shape) if len(self.shape) > 1 else (indices,)
        return [
            array.at[tuple(i for i, has in zip(position, axes, strict=True) if has)].get(
                mode="clip"
            )
            for array, axes in zip(self.inputs, self.axes, strict=True)
            if any(axes)
        ]

    def map_rows(self, function: Callable[..., Any], rows: list[Array], *args: Any) -> Any:
        """`function(inputs, *args)` for each of `rows`. Shared inputs stay unbatched."""

        def call(row: list[Array], *args: Any) -> Any:
            mapped = iter(row)
            pairs = zip(self.inputs, self.axes, strict=True)
            return function([next(mapped) if any(axes) else array for array, axes in pairs], *args)

        return jax.vmap(call)(rows, *args)

    def allocate(self, count: int, avals: Sequence[Any]) -> list[Array]:
        """Zeros for `count` elements of each abstract value."""
        return mark_varying(
            [jnp.zeros((count, *a.shape), a.dtype) for a in avals], get_varying_axes(self.inputs)
        )
