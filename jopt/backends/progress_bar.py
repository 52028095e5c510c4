"""A progress bar that compiled code can update."""

from functools import partial

import jax
import numpy as np
from jax.typing import ArrayLike
from tqdm.auto import tqdm

_open_bars: dict[str, tqdm] = {}


def _update_on_host(unit: str, done_count: np.ndarray, total: np.ndarray) -> None:
    if unit not in _open_bars:
        if done_count >= total > 0 and unit == "step":
            return  # the step limit has just closed this bar
        _open_bars[unit] = tqdm(total=int(total), desc="jopt", unit=unit)
    bar = _open_bars[unit]
    bar.total = int(total)
    bar.update(int(done_count) - bar.n)
    if done_count >= total:
        _open_bars.pop(unit).close()


def update_progress_bar(done_count: ArrayLike, total: ArrayLike, unit: str) -> None:
    """Set the bar to `done_count`. It closes when that reaches `total`."""
    jax.debug.callback(partial(_update_on_host, unit), done_count, total)
