"""Calls of jopt with the data and the error conventions of scikit-learn."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.sparse
import scipy.special
from sklearn import exceptions
from sklearn.utils import check_array
from sklearn.utils.validation import check_non_negative

import jopt

# On small data compilation dominates. Padding lets similar sizes, such as folds, share it.
_PADDING_MULTIPLE, _MAX_PADDED_ROWS = 256, 4096


def pad_rows(*arrays: Any) -> list[Any]:
    """Append copies of the last row, or to a sparse matrix empty rows."""
    n = arrays[0].shape[0]
    extra = -n % _PADDING_MULTIPLE if n < _MAX_PADDED_ROWS else 0

    def pad(array: Any) -> Any:
        if scipy.sparse.issparse(array):
            return scipy.sparse.vstack([array, scipy.sparse.csr_array((extra, array.shape[1]))])
        return np.concatenate([array, array[-1:].repeat(extra, axis=0)])

    return [pad(array) if extra else array for array in arrays]


def check_weights(sample_weight: Any, X: Any) -> np.ndarray:
    n = X.shape[0]
    if sample_weight is None or np.isscalar(sample_weight):
        sample_weight = np.full(n, 1 if sample_weight is None else sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (n,):
        raise ValueError(f"sample_weight must have shape {(n,)}, got {weights.shape}")
    check_non_negative(weights, "sample_weight")
    if not weights.any():
        raise ValueError("sample_weight must contain a weight above zero")
    return weights


def pad_weights(weights: np.ndarray) -> np.ndarray:
    (padded,) = pad_rows(weights.copy())
    padded[len(weights) :] = 0
    return padded


def run_fit(fit: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Return the fit with NumPy arrays. Invalid input raises an error, and other failures warn."""
    with (
        jax.enable_x64(True),
        warnings.catch_warnings(action="ignore", category=jopt.ConvergenceWarning),
    ):
        result = jax.device_get(fit(*args, **options))
    if np.any(result.status == jopt.Status.INVALID_INPUT):
        raise ValueError(result.message)
    if not np.all(result.converged):
        warnings.warn(result.message, exceptions.ConvergenceWarning, stacklevel=3)
    return result
