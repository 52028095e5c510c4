"""Which backend runs a program, and why."""

import math
import os
from typing import NamedTuple
from weakref import WeakKeyDictionary

from jopt.backends.program import BatchProgram, Settings
from jopt.kernel import UNROLL_LIMIT, BatchAxes, Kernel, UnsupportedProgramError, compile_kernel


class _Limits(NamedTuple):
    """Where XLA overtakes a kernel, since it also vectorizes and blocks within one problem."""

    element_size: int
    step_cost: float
    unroll_limit: int = UNROLL_LIMIT


# By whether the solve is batched, and whether all its unknowns are unrolled. docs/backends.md has
# the measurements.
_LIMITS = {
    (False, True): _Limits(element_size=2**16, step_cost=1_000_000),
    (False, False): _Limits(element_size=2**8, step_cost=40_000),
    (True, True): _Limits(element_size=2**19, step_cost=10_000_000),
    (True, False): _Limits(element_size=2**12, step_cost=1_500_000),
}
# XLA compiles a pass over few rows slowly. It cannot vectorize a sweep over the unknowns, so only
# the size of the data limits such a kernel. A scan keeps its whole carry in registers.
_LIMITS_BY_STEP_KIND = {
    "row_pass": _LIMITS[True, True],
    "sweep": _Limits(2**14, math.inf),
    "scan": _Limits(2**31, math.inf, unroll_limit=34),
}
# A kernel gains on sparse matrices only by sharing their indices across a batch.
_MAX_SPARSE_ELEMENT_SIZE, _MAX_SPARSE_STEP_COST = 2**14, 30_000_000


class BackendChoice(NamedTuple):
    """How one part of a computation runs.

    Attributes:
        task: The part, such as "curve_fit" or "curve_fit derivative".
        backend: "kernel" or "xla".
        reason: Why that backend was chosen.
    """

    task: str
    backend: str
    reason: str


_kernels: WeakKeyDictionary[BatchProgram, dict[object, Kernel | str]] = WeakKeyDictionary()


def get_limits(settings: Settings, is_batched: bool) -> _Limits:
    if settings.step_kind == "sparse":
        return _Limits(_MAX_SPARSE_ELEMENT_SIZE * is_batched, _MAX_SPARSE_STEP_COST)
    limits = _LIMITS[is_batched, settings.unknown_count <= UNROLL_LIMIT]
    return _LIMITS_BY_STEP_KIND.get(settings.step_kind, limits)


def _compile(program: BatchProgram, batch_axes: BatchAxes, platform: str) -> Kernel | str:
    """The kernel, or the reason that there is none."""
    settings = program.settings
    limits = get_limits(settings, any(map(any, batch_axes)))
    is_forced = settings.backend == "kernel"
    if program.report_count is not None:
        return "a kernel cannot update a progress bar"
    if settings.element_size > limits.element_size and not is_forced:
        size, limit = settings.element_size, limits.element_size
        return f"a step reads {size} numbers; above {limit}, XLA is faster"
    try:
        max_cost = math.inf if is_forced else limits.step_cost
        return compile_kernel(program.machine, batch_axes, platform, max_cost, limits.unroll_limit)
    except UnsupportedProgramError as error:
        return str(error)


def select_backend(
    program: BatchProgram, batch_shape: tuple[int, ...], batch_axes: BatchAxes, platform: str
) -> tuple[BackendChoice, Kernel | None]:
    """The choice, and the kernel if that is the choice. A kernel serves every batch size."""
    task, requested = program.settings.task, program.settings.backend
    if requested == "xla":
        return BackendChoice(task, "xla", 'backend="xla" was passed'), None
    if platform == "cuda" and requested == "auto" and os.environ.get("JOPT_GPU_KERNELS") != "1":
        return BackendChoice(task, "xla", "GPU kernels are off: set JOPT_GPU_KERNELS=1"), None
    if math.prod(batch_shape) == 0:
        return BackendChoice(task, "xla", "the batch is empty"), None
    if math.prod(batch_shape) >= 2**31:
        raise ValueError(
            f"a batch must have under 2**31 elements, got shape {batch_shape}: use jopt.batched"
        )
    kernels = _kernels.setdefault(program, {})
    if (batch_axes, platform) not in kernels:
        kernels[batch_axes, platform] = _compile(program, batch_axes, platform)
    kernel = kernels[batch_axes, platform]
    if not isinstance(kernel, str):
        return BackendChoice(
            task, "kernel", "the problem is small and every primitive has a lowering"
        ), kernel
    if requested == "kernel":
        raise ValueError(f'backend="kernel" cannot run {task}: {kernel}. Pass backend="auto"')
    return BackendChoice(task, "xla", kernel), None
