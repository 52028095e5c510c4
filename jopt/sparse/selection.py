"""Find the patterns that a solver needs, and decide whether sparse factorizations are fastest."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jopt.driver.loop import BackendName
from jopt.problems.base import MAX_DENSE_UNKNOWNS, Problem
from jopt.sparse import constants
from jopt.sparse.coloring import select_long_rows
from jopt.sparse.derivatives import SparseDerivatives, create_pattern
from jopt.sparse.detection import detect_pattern
from jopt.sparse.pattern import Pattern
from jopt.sparse.plan import Plan, plan_general, plan_gram
from jopt.sparse.rules import is_inexact
from jopt.tracing import context
from jopt.tracing.traced_function import TracedFunction
from jopt.tracing.traced_jaxpr import OPAQUE_PRIMITIVES, TracedJaxpr

# With fewer unknowns a dense factorization is about as fast as a band.
MIN_SPARSE_ORDER = 100
# The same for a call of the host. XLA alone can be exported, and a kernel has no callbacks.
_MIN_HOST_ORDERS = {"auto": 256, "xla": MAX_DENSE_UNKNOWNS + 1, "kernel": np.inf}
# The limit on the entries of a factor, and of the products that evaluate a matrix: 2 GiB.
MAX_FACTOR_ENTRIES = 2**28
# Detection gives up above this many dependencies for each unknown and output, or in all.
_MAX_ENTRIES_PER_ROW, _MAX_PATTERN_ENTRIES = 128, 2**26
# A sparse factorization's operations, and its entries, each cost this many times a dense one's.
_SPARSE_OVERHEAD = 4
# A matrix-free solver is preferred above this many operations for each entry of the matrix. Meshes
# in two dimensions stay far below it, and large meshes in three exceed it.
_MAX_OPERATIONS_PER_ENTRY = 20_000
# With this many operations of a factorization for each entry and step, conjugate gradients take
# about a fifth of its time. Fewer than the minimum number of steps would rarely converge.
_OPERATIONS_PER_KRYLOV_ENTRY, _MIN_KRYLOV_STEPS = 8, 5
_CACHED_VARIANT_COUNT = 4


class Request(NamedTuple):
    """What a solver's steps need."""

    has_jacobian: bool
    has_hessian: bool
    is_square_solve: bool  # whether they factorize the Jacobian itself
    may_be_matrix_free: bool  # whether such a solver would be used otherwise
    backend: BackendName


def plan_steps(derivatives: SparseDerivatives, is_square_solve: bool) -> Plan:
    jacobian, base = derivatives[:2]
    if jacobian is None:
        assert base is not None
        return base.derive(Pattern.select_rows, 0, 0)[0].derive(plan_gram, base).plan
    if is_square_solve:
        return jacobian.derive(plan_general)
    if base is not None:  # without the objective's row
        jacobian = jacobian.derive(Pattern.select_rows, 1, jacobian.shape[0])[0]
    base = base or jacobian.transposed.derive(Pattern.create_diagonal, jacobian.shape[1])
    return jacobian.derive(plan_gram, base).plan


def _select_if_worthwhile(
    derivatives: SparseDerivatives, request: Request
) -> SparseDerivatives | None:
    """`derivatives` with their `max_krylov_steps`, or None if another method is faster."""
    patterns = [pattern for pattern in derivatives[:2] if isinstance(pattern, Pattern)]
    row_count, order = max(pattern.shape for pattern in patterns)
    for pattern in patterns:
        count = select_long_rows(pattern)[1]
        if count * _SPARSE_OVERHEAD > order or count * max(pattern.shape) > MAX_FACTOR_ENTRIES:
            return None
    plan = plan_steps(derivatives, request.is_square_solve)
    entry_count, operation_count = plan.estimate_cost()
    if request.may_be_matrix_free:
        limit = _MAX_OPERATIONS_PER_ENTRY * derivatives.entry_count
    else:
        limit = order**2 * max(order, row_count) // (3 * _SPARSE_OVERHEAD)
    if operation_count > limit or entry_count > MAX_FACTOR_ENTRIES:
        return None
    if plan.bandwidth is not None:
        return derivatives
    if order < _MIN_HOST_ORDERS[request.backend]:
        return None
    count = int(operation_count / (_OPERATIONS_PER_KRYLOV_ENTRY * derivatives.entry_count))
    return derivatives._replace(max_krylov_steps=count if count >= _MIN_KRYLOV_STEPS else 0)


class _Detection(NamedTuple):
    constants: dict[int, np.ndarray | None]  # the operands that it read, by index
    derivatives: SparseDerivatives | None


@lru_cache(maxsize=32)
def _get_detections(program: TracedJaxpr, problem_type: type, request: Request) -> list[_Detection]:
    return []


def _read_operand(function: TracedFunction, index: int) -> np.ndarray | None:
    """New floats in `args` must not recompile, so only closed-over ones reveal their zeros."""
    operand = function.operands[index]
    is_argument = index >= len(function.program.jaxpr.constvars)
    if is_argument and is_inexact(jax.typeof(operand).dtype):
        return None
    return constants.summarize(operand)


def _detect(problem: Problem, x0: list[Any], request: Request) -> _Detection:
    function, (output_count, order) = problem.function, problem.shape
    read_operands: dict[int, np.ndarray | None] = {}

    def read(index: int) -> np.ndarray | None:
        return read_operands.setdefault(index, _read_operand(function, index))

    def detect(f: Callable[[TracedFunction, Array], Array]) -> Any:
        indices = (i for i, operand in enumerate(function.operands) if operand is not None)
        return detect_pattern(
            lambda operands, x: f(TracedFunction(operands, function.program), x),
            function.operands,
            [cache(partial(read, index)) for index in indices],
            jax.typeof(x0[0]).update(shape=(order,), dtype=jnp.result_type(*x0), weak_type=False),
            min(_MAX_ENTRIES_PER_ROW * (order + output_count), _MAX_PATTERN_ENTRIES),
        )

    def compute_gradient(function: TracedFunction, x: Array) -> Array:
        """Of a function whose Hessian has the pattern of any cost or Lagrangian."""
        if request.has_jacobian or output_count == 1:
            return function.value_and_grad(lambda x: jnp.sum(function(x)), x)[1]
        return function.value_and_grad(lambda x: jnp.sum(function(x) ** 2), x)[1]

    jacobian = hessian = None
    if request.has_jacobian:
        if (matrix := detect(TracedFunction.__call__)) is None:
            return _Detection(read_operands, None)
        jacobian = create_pattern(matrix, request.backend)
    if request.has_hessian:
        if (matrix := detect(compute_gradient)) is None:
            return _Detection(read_operands, None)
        # Each triangle contains the true pattern.
        matrix = matrix * matrix.T + scipy.sparse.eye_array(order, dtype=bool)
        hessian = create_pattern(matrix, request.backend)
    derivatives = _select_if_worthwhile(SparseDerivatives(jacobian, hessian), request)
    return _Detection(read_operands, derivatives)


def detect_sparsity[P: Problem](problem: P, x0: list[Any], request: Request) -> P:
    """The problem, with sparse derivatives if it has them and they are worthwhile."""
    function = problem.function
    if not (function.modes.forward_hessian if request.has_hessian else function.modes.forward):
        return problem
    if function.program.primitives & OPAQUE_PRIMITIVES:
        return problem
    if request.has_hessian and not function.modes.reverse:
        return problem
    detections = _get_detections(function.program, type(problem), request)
    for detection in detections:
        pairs = ((old, _read_operand(function, i)) for i, old in detection.constants.items())
        if all(np.array_equal(old, new) for old, new in pairs):  # type: ignore[arg-type]
            break
    else:
        with context.use_internal_settings():
            detection = _detect(problem, x0, request)
        detections[:] = detection, *detections[: _CACHED_VARIANT_COUNT - 1]
    return replace(problem, sparsity=detection.derivatives)
