"""The NVIDIA GPU target: one batch element in each thread. XLA assembles and launches the PTX."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import llvmlite.binding as llvm
import numpy as np
from jax.interpreters import mlir

from jopt.kernel.codegen.memory import Arena, Placement
from jopt.kernel.codegen.module import ModuleWriter, Schedule, parse_module
from jopt.kernel.ir import Buffer, UnsupportedProgramError
from jopt.kernel.state_machine import BatchAxes

_WARP_SIZE, _WARPS_PER_BLOCK = 32, 2
BLOCK_SIZE = _WARP_SIZE * _WARPS_PER_BLOCK
# The driver reserves a thread's local memory for every thread that the device can hold, so arrays
# beyond these limits go to a scratch buffer that XLA allocates.
_MAX_STATE_BYTES, _MAX_LOCAL_BYTES = 2048, 2048
_MAX_SCRATCH_BYTES = 2**30
# A block that needs more scratch memory would leave too few blocks to fill a device.
MAX_BLOCK_BYTES = _MAX_SCRATCH_BYTES // 128
# About as many warps as the largest devices hold. A larger batch gives each thread more elements.
_MAX_WARP_COUNT = 8192
_MAX_REGISTER_COUNT = 255
# The parameters of a kernel take at most 4 KB.
_MAX_BUFFER_COUNT = 500


class _Writer(ModuleWriter):
    parameters = "ptr %buffers, ptr %state, ptr %local, ptr %shared, ptr %global, i32 %thread_lane"

    def __init__(self, schedule: Schedule, batch_axes: BatchAxes) -> None:
        super().__init__(schedule, batch_axes, lane_count=1)
        self.state_memory, self.local_memory = Arena("%state"), Arena("%local")
        self.global_memory = Arena("%global")
        for buffer in sorted(self.machine.outputs + self.machine.state, key=lambda b: b.size):
            self.placements[buffer] = self._allocate(buffer, self.state_memory, _MAX_STATE_BYTES)
        for buffer in self.batched_inputs:
            self.placements[buffer] = self.allocate_temporary(buffer, True)
        self._persistent_bytes = self.local_memory.position, self.global_memory.position

    def _allocate(self, buffer: Buffer, arena: Arena, limit: int) -> Placement:
        if arena.position + buffer.size * buffer.dtype.itemsize <= limit:
            return arena.allocate(buffer)
        # The threads of a warp are interleaved, so that their accesses coalesce.
        return self.global_memory.allocate(buffer, _WARP_SIZE, "%thread_lane")

    def allocate_temporary(self, buffer: Buffer, is_varying: bool) -> Placement:
        return self._allocate(buffer, self.local_memory, _MAX_LOCAL_BYTES)

    def release_temporaries(self) -> None:
        self.local_memory.position, self.global_memory.position = self._persistent_bytes

    def get_attributes(self, function_name: str) -> str:
        return "noinline" if function_name == "recover" else "alwaysinline"


def _launch(
    ptx: str, block_count: int, operands: Sequence[Any], result_types: Sequence[Any]
) -> Any:
    dimensions = {"grid_x": block_count, "block_x": BLOCK_SIZE, "shared_mem_bytes": 0}
    dimensions |= dict.fromkeys(["grid_y", "grid_z", "block_y", "block_z"], 1)
    strings = {"name": "jopt_kernel", "kernel_type": "ptx", "kernel_data": ptx}
    output_indices = range(len(operands), len(operands) + len(result_types))
    with mlir.make_ir_context():
        config = {name: mlir.i32_attr(value) for name, value in dimensions.items()}
        config |= {name: mlir.ir.StringAttr.get(text) for name, text in strings.items()}
        config["output_indices"] = mlir.ir.ArrayAttr.get([*map(mlir.i32_attr, output_indices)])
        text = str(mlir.ir.DictAttr.get(config))
    return jax.ffi.ffi_call(
        "__gpu$xla.gpu.ptx", result_types, custom_call_api_version=2, legacy_backend_config=text
    )(*operands)


@dataclass(frozen=True)
class CudaKernel:
    ptx: str
    block_bytes: int

    def call(
        self, batch_shape: tuple[int, ...], operands: Sequence[Any], result_types: Sequence[Any]
    ) -> list[Any]:
        element_count = math.prod(batch_shape)
        block_limit = min(
            _MAX_WARP_COUNT // _WARPS_PER_BLOCK,
            _MAX_SCRATCH_BYTES // self.block_bytes,
        )
        elements_per_thread = -(-element_count // (block_limit * BLOCK_SIZE))
        block_count = -(-element_count // (elements_per_thread * BLOCK_SIZE))
        settings = [element_count, block_count, elements_per_thread * _WARP_SIZE, *batch_shape]
        scratch = jax.ShapeDtypeStruct((block_count * self.block_bytes,), np.uint8)
        operands = [np.array(settings, np.int32), *operands]
        return list(_launch(self.ptx, block_count, operands, [*result_types, scratch])[:-1])


def _compile_ptx(source: str) -> str:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The oldest architecture of CUDA 13. The assembler compiles its PTX for any later one.
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    machine = target.create_target_machine("sm_75", "+ptx70", opt=1)
    with parse_module(source, machine) as module:
        return machine.emit_assembly(module)


def compile_for_cuda(schedule: Schedule, batch_axes: BatchAxes) -> CudaKernel:
    writer = _Writer(schedule, batch_axes)
    writer.write_functions()
    shared_bytes, warp_bytes = max(writer.shared_memory.size, 1), writer.global_memory.size
    shared_bytes += -shared_bytes % 256
    block_bytes = shared_bytes + _WARPS_PER_BLOCK * warp_bytes
    if block_bytes > MAX_BLOCK_BYTES:
        raise UnsupportedProgramError(
            f"a thread block needs {block_bytes} bytes, above {MAX_BLOCK_BYTES}"
        )
    buffer_count = 1 + len(schedule.machine.inputs) + len(schedule.machine.outputs)
    if buffer_count > _MAX_BUFFER_COUNT:
        raise UnsupportedProgramError(
            f"the program has {buffer_count} arrays, above {_MAX_BUFFER_COUNT}"
        )
    common = "ptr %local, ptr %shared, ptr %global, i32 %lane"
    source = writer.format_module(
        "cuda_kernel.ll",
        parameters="".join(f"ptr noalias %argument{i}, " for i in range(buffer_count))
        + "ptr %scratch",
        store_buffers="\n".join(
            f"%slot{i} = getelementptr ptr, ptr %buffers, i64 {i}\n"
            f"store ptr %argument{i}, ptr %slot{i}"
            for i in range(buffer_count)
        ),
        arguments=f"ptr %buffers, ptr %state, {common}",
        recovery_arguments=f"ptr %recovery_buffers, ptr %recovery_state, {common}",
        buffer_count=buffer_count,
        buffer_table_bytes=8 * buffer_count,
        state_bytes=writer.state_memory.size,
        local_bytes=writer.local_memory.size,
        shared_bytes=shared_bytes,
        warp_bytes=warp_bytes,
        block_bytes=block_bytes,
        block_size=BLOCK_SIZE,
        warps_per_block=_WARPS_PER_BLOCK,
        register_limit=_MAX_REGISTER_COUNT,
        idle_limit=schedule.compute_idle_limit(_WARP_SIZE),
    )
    return CudaKernel(_compile_ptx(source), block_bytes)
