"""The CPU target: one batch element in each SIMD lane, on every core."""

import base64
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import llvmlite.binding as llvm
import numpy as np

from jopt.kernel import cpu_runtime
from jopt.kernel.codegen.memory import CACHE_LINE_BYTES, Arena, Placement, round_up
from jopt.kernel.codegen.module import PHASE_FIELD_BITS, ModuleWriter, Schedule
from jopt.kernel.ir import INDEX, Buffer, UnsupportedProgramError
from jopt.kernel.state_machine import BatchAxes

# The most scratch memory of one thread, and of all threads of a call.
MAX_WORKER_BYTES, _MAX_SCRATCH_BYTES = 2**26, 2**30
# Half of the stack of XLA's threads.
MAX_STACK_BYTES = 2**22
# Waking a thread takes about as long as this many operations.
_MIN_OPERATIONS_PER_WORKER = 200_000
# For choosing the number of threads: the steps that an element is assumed to take.
_ASSUMED_STEP_COUNT = 8
# A thread claims at most this many elements at a time, and claims at least this many times.
_MAX_CHUNK_SIZE, _MIN_CHUNK_COUNT = 256, 16
# A step this short waits for its own results, so a value spans two registers to overlap them.
_MAX_LATENCY_BOUND_COST = 600


def _compute_lane_count(schedule: Schedule) -> int:
    """As many values of the widest floating-point result or state as fit in the registers."""
    buffers = schedule.machine.state + schedule.machine.outputs
    item_bytes = max((b.dtype.itemsize for b in buffers if b.dtype.kind == "f"), default=4)
    vector_bytes = 64 if llvm.get_host_cpu_features().get("avx512f") else 32
    if schedule.costs["step"] <= _MAX_LATENCY_BOUND_COST and "step" in schedule.blocks:
        vector_bytes *= 2
    return min(vector_bytes // item_bytes, PHASE_FIELD_BITS)


class _Writer(ModuleWriter):
    parameters = (
        "ptr noalias %buffers, ptr noalias %shared, ptr noalias %temporary, ptr noalias %group"
    )

    def __init__(self, schedule: Schedule, batch_axes: BatchAxes, lane_count: int) -> None:
        super().__init__(schedule, batch_axes, lane_count)
        self.group_memory, self.temporary_memory = Arena("%group"), Arena("%temporary")
        self._per_element = [Buffer(INDEX, 1), *self.batched_inputs, *self.machine.state]
        for buffer in self._per_element:
            self.placements[buffer] = self.group_memory.allocate(buffer, lane_count)
        for buffer in self.machine.outputs:
            self.placements[buffer] = self.shared_memory.allocate(buffer, lane_count)

    def allocate_temporary(self, buffer: Buffer, is_varying: bool) -> Placement:
        return self.temporary_memory.allocate(buffer, self.lane_count if is_varying else 1)

    def release_temporaries(self) -> None:
        self.temporary_memory.position = 0

    def get_attributes(self, function_name: str) -> str:
        return 'nounwind "min-legal-vector-width"="512"'

    def write_functions(self) -> None:
        super().write_functions()
        with self.define(
            "swap_lanes", "void", ", i32 %lane, ptr noalias %other, i32 %other_lane"
        ) as writer:
            for buffer in self._per_element if "recover" in self.machine.stages else ():
                first = self.select_lane(buffer, "%lane")
                second = self.select_lane(buffer, "%other_lane")._replace(pointer="%other")
                for index, offset in writer.enumerate_elements(buffer, is_unrolled=False):
                    values = [
                        writer.load(side, buffer.dtype, index, offset) for side in (first, second)
                    ]
                    writer.store(first, values[1], index, offset)
                    writer.store(second, values[0], index, offset)


@dataclass(frozen=True)
class CpuKernel:
    code: str
    lane_count: int
    job_bytes: int
    worker_bytes: int
    element_cost: int

    def call(
        self, batch_shape: tuple[int, ...], operands: Sequence[Any], result_types: Sequence[Any]
    ) -> list[Any]:
        element_count = math.prod(batch_shape)
        group_count = -(-element_count // self.lane_count)
        worker_count = min(
            os.cpu_count() or 1,
            group_count,
            _MAX_SCRATCH_BYTES // self.worker_bytes,
            1 + group_count * self.element_cost // _MIN_OPERATIONS_PER_WORKER,
        )
        chunk_size = np.clip(element_count // (worker_count * _MIN_CHUNK_COUNT), 1, _MAX_CHUNK_SIZE)
        settings = np.array([element_count, worker_count, chunk_size, *batch_shape], np.int32)
        scratch = jax.ShapeDtypeStruct(
            (self.job_bytes + worker_count * self.worker_bytes,), np.uint8
        )
        cpu_runtime.register_handler()
        call = jax.ffi.ffi_call(cpu_runtime.TARGET_NAME, [*result_types, scratch])
        return list(call(settings, *operands, code=self.code)[:-1])


def compile_for_cpu(schedule: Schedule, batch_axes: BatchAxes) -> CpuKernel:
    if os.name != "posix":
        raise UnsupportedProgramError(f"kernels need a POSIX system, got {os.name}")
    lane_count = _compute_lane_count(schedule) if any(map(any, batch_axes)) else 1
    writer = _Writer(schedule, batch_axes, lane_count)
    writer.write_functions()
    shared_bytes, group_bytes = writer.shared_memory.size, writer.group_memory.size
    worker_bytes = shared_bytes + 2 * group_bytes + writer.temporary_memory.size
    if worker_bytes > MAX_WORKER_BYTES:
        raise UnsupportedProgramError(
            f"a thread needs {worker_bytes} bytes, above {MAX_WORKER_BYTES}"
        )
    # At worst, every value of a function is spilled to a slot of its own.
    stack_bytes = writer.max_instruction_count * lane_count * 8
    if stack_bytes > MAX_STACK_BYTES:
        raise UnsupportedProgramError(
            f"a thread may need {stack_bytes} bytes of stack, above {MAX_STACK_BYTES}"
        )
    buffer_count = 2 + len(schedule.machine.inputs) + len(schedule.machine.outputs)
    job_bytes = round_up(cpu_runtime.BUFFER_TABLE_OFFSET + 8 * buffer_count, CACHE_LINE_BYTES)
    source = writer.format_module(
        "cpu_worker.ll",
        all_lanes=2**lane_count - 1,
        idle_limit=schedule.compute_idle_limit(lane_count),
        buffer_table_offset=cpu_runtime.BUFFER_TABLE_OFFSET,
        job_bytes=job_bytes,
        worker_bytes=worker_bytes,
        shared_bytes=shared_bytes,
        group_bytes=group_bytes,
    )
    code = base64.b64encode(cpu_runtime.compile_object(source)).decode()
    element_cost = _ASSUMED_STEP_COUNT * schedule.costs["step"] + schedule.costs["finish"]
    return CpuKernel(code, lane_count, job_bytes, worker_bytes, element_cost)
