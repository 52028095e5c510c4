"""The functions that all targets have: one for each stage, and those that transfer data."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from string import Template
from typing import Any

import llvmlite.binding as llvm

from jopt.kernel.codegen.contraction import contract_products
from jopt.kernel.codegen.emitter import Emitter
from jopt.kernel.codegen.memory import Arena, Placement
from jopt.kernel.codegen.schedule import (
    Block,
    Scheduler,
    count_operations,
    estimate_cost,
    find_reachable,
    find_unguarded,
)
from jopt.kernel.codegen.writer import FunctionWriter, Value
from jopt.kernel.ir import BOOL, ELEMENT_SCOPE, INDEX, STATE_SCOPE, Buffer, Node
from jopt.kernel.state_machine import BatchAxes, LoweredMachine, Phase

# Operand 0 of a kernel is an int32 vector: this many settings, then the shape of the batch.
SETTING_COUNT = 3
# A stage returns one field of this many bits for each phase, with a bit for each lane.
PHASE_FIELD_BITS = 16
# Interleaving the loops of a larger stage would add seconds of compile time.
_MAX_INTERLEAVED_STAGE_SIZE = 5000


def read_template(name: str) -> Template:
    return Template(resources.files("jopt.kernel").joinpath(name).read_text("utf-8"))


@contextmanager
def parse_module(source: str, machine: Any) -> Iterator[Any]:
    """An LLVM module for `machine`. The graph is already optimized, so few passes are run."""
    # A context of its own frees the module's constants and types with it.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
        passes.run(
            module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0))
        )
        yield module


class Schedule:
    """The blocks of all stages. `prepare` computes, once, the values that all elements share."""

    def __init__(self, machine: LoweredMachine) -> None:
        self.machine, stages = machine, machine.stages
        roots = [root for stage in stages.values() for root in stage.roots]
        contract_products(roots)
        frequent = [root for name in stages if name != "recover" for root in stages[name].roots]
        invariants = {
            node: None
            for node in find_unguarded(frequent)
            if not node.scopes
            and not (node.op == "load" and not node.args[0].args and not node.args[1].args)
        }
        # A stage that needs another result of a shared loop must not run it again.
        for node in find_reachable(roots):
            if node.args[0].op == "loop" and node.args[0] in invariants:
                invariants[node] = None
        operands = (arg for node in find_reachable(roots, invariants) for arg in node.args)
        self.shared = list(dict.fromkeys(n for n in (*roots, *operands) if n in invariants))
        self.blocks: dict[str, Block] = {"prepare": Scheduler().schedule(self.shared, 0)}
        for name, stage in stages.items():
            self.blocks[name] = Scheduler(self.shared).schedule(
                stage.roots, ELEMENT_SCOPE | STATE_SCOPE
            )
        self.operation_count = sum(map(count_operations, self.blocks.values()))
        self.costs = {
            name: estimate_cost(self.blocks.get(name, []))
            for name in (*self.blocks, "step", "check")
        }

    def compute_idle_limit(self, lane_count: int) -> int:
        """The steps, summed over idle lanes, that waste as much work as refilling them takes."""
        refill_cost = sum(self.costs[name] for name in ("start", "check", "finish"))
        return 1 + lane_count * refill_cost // max(self.costs["step"], 1)


class ModuleWriter(ABC):
    """Writes a kernel's LLVM module. A target supplies the memory and the loop over the batch."""

    #: The parameters of every function. `%buffers` is the table of XLA's operands and results.
    parameters: str

    def __init__(self, schedule: Schedule, batch_axes: BatchAxes, lane_count: int) -> None:
        self.schedule, self.machine = schedule, schedule.machine
        self.batch_axes, self.lane_count = batch_axes, lane_count
        self.max_instruction_count = 0
        self.shared_memory = Arena("%shared")
        self.placements: dict[Buffer, Placement] = {}
        self._slots: dict[Node, Placement] = {}
        self._definitions: dict[str, None] = {}
        self._tables: dict[Buffer, Placement] = {}
        self.batched_inputs = [buffer for buffer in self.machine.inputs if buffer.scopes]
        for position, buffer in enumerate(self.machine.inputs, 1):
            self.placements[buffer] = Placement(f"%buffer{position}")

    @abstractmethod
    def allocate_temporary(self, buffer: Buffer, is_varying: bool) -> Placement:
        """Memory that is valid until the current stage returns."""

    @abstractmethod
    def release_temporaries(self) -> None: ...

    @abstractmethod
    def get_attributes(self, function_name: str) -> str: ...

    @contextmanager
    def define(
        self, name: str, result_type: str = "void", extra_parameters: str = ""
    ) -> Iterator[FunctionWriter]:
        """A function. If it has a result, the body must name it `%result`."""
        writer = FunctionWriter(self.lane_count, self._definitions)
        for position in range(1 + len(self.machine.inputs) + len(self.machine.outputs)):
            entry = writer.write(f"getelementptr ptr, ptr %buffers, i64 {position}")
            writer.lines.append(f"%buffer{position} = load ptr, ptr {entry}")
        yield writer
        self.max_instruction_count = max(self.max_instruction_count, len(writer.lines))
        header = f"define internal {result_type} @{name}({self.parameters}{extra_parameters})"
        footer = "ret void" if result_type == "void" else f"ret {result_type} %result"
        lines = [f"{header} {self.get_attributes(name)} {{", "entry:", *writer.lines, footer, "}"]
        self._definitions["\n".join(lines)] = None

    def _place_table(self, buffer: Buffer) -> Placement:
        assert buffer.data is not None
        if buffer not in self._tables:
            self._tables[buffer] = Placement(f"@table{len(self._tables)}")
            text = "\\" + buffer.data.tobytes().hex("\\")
            definition = f'private constant [{buffer.data.nbytes} x i8] c"{text}", align 8'
            self._definitions[f"{self._tables[buffer].pointer} = {definition}"] = None
        return self._tables[buffer]

    def _create_emitter(self, writer: FunctionWriter, mask: Value, name: str) -> Emitter:
        def allocate(buffer: Buffer, is_varying: bool) -> Placement:
            if buffer.data is not None:
                return self._place_table(buffer)
            return (
                self.shared_memory.allocate(buffer)
                if name == "prepare"
                else self.allocate_temporary(buffer, is_varying)
            )

        is_small = count_operations(self.schedule.blocks[name]) <= _MAX_INTERLEAVED_STAGE_SIZE
        interleaves = name in ("step", "finish") and is_small
        return Emitter(
            writer,
            self.placements,
            allocate,
            self._slots,
            mask,
            interleaves,
        )

    def _write_prepare(self) -> None:
        with self.define("prepare") as writer:
            emitter = self._create_emitter(writer, Value("1", BOOL), "prepare")
            emitter.emit_block(self.schedule.blocks["prepare"])
            for node in self.schedule.shared:
                if node.dtype is None:
                    self.placements[node.value] = emitter.get_placement(node.value)
                else:
                    self._slots[node] = self.shared_memory.allocate(Buffer(node.dtype, 1))
                    writer.store(self._slots[node], emitter.get_value(node))

    def _write_stage(self, name: str) -> None:
        """A function from the mask of active lanes to their next phases."""
        with self.define(name, "i64", ", i32 %mask") as writer:
            if name not in self.machine.stages:
                writer.lines.append("%result = add i64 0, 0")
                return
            stage, mask = self.machine.stages[name], self._unpack_mask(writer)
            emitter = self._create_emitter(writer, mask, name)
            emitter.emit_block(self.schedule.blocks[name])
            for target, offset, value in stage.writes:
                placement, kept = self.placements[target], None if name == "finish" else mask
                if value.dtype is None:
                    emitter.copy_array(value, placement, kept)
                else:
                    writer.store(placement, emitter.get_value(value), None, offset, kept)
            fields = "0"
            for phase in Phase:
                is_next = writer.apply(
                    "eq", BOOL, emitter.get_value(stage.phase), Value(str(int(phase)), INDEX)
                )
                bits = writer.pack_mask(writer.apply("and", BOOL, is_next, mask), "i64")
                shifted = writer.write(f"shl i64 {bits}, {PHASE_FIELD_BITS * phase}")
                fields = writer.write(f"or i64 {fields}, {shifted}")
            writer.lines.append(f"%result = add i64 {fields}, 0")
        self.release_temporaries()

    def _unpack_mask(self, writer: FunctionWriter) -> Value:
        if self.lane_count == 1:
            return Value("1", BOOL)
        bits = writer.write(f"trunc i32 %mask to i{self.lane_count}")
        vector = writer.format_type(BOOL, True)
        return Value(writer.write(f"bitcast i{self.lane_count} {bits} to {vector}"), BOOL, True)

    def select_lane(self, buffer: Buffer, lane: str) -> Placement:
        placement = self.placements[buffer]
        return placement._replace(is_vector=False, lane=lane) if placement.is_vector else placement

    def _locate_row(
        self, writer: FunctionWriter, position: int, buffer: Buffer, row: str
    ) -> Placement:
        row_type = f"[{buffer.size * buffer.dtype.itemsize} x i8]"
        return Placement(
            writer.write(f"getelementptr {row_type}, ptr %buffer{position}, i32 {row}")
        )

    def _compute_row(self, writer: FunctionWriter, axes: tuple[bool, ...]) -> str:
        """The row for batch element `%index`, of an input that has only some of the batch axes."""
        if all(axes):
            return "%index"
        rest, row, stride = "%index", "0", "1"
        for axis in reversed(range(len(axes))):
            extent = writer.load(Placement("%buffer0"), INDEX, None, SETTING_COUNT + axis).name
            if axes[axis]:
                entry = writer.write(f"urem i32 {rest}, {extent}")
                row = writer.write(f"add i32 {row}, {writer.write(f'mul i32 {entry}, {stride}')}")
                stride = writer.write(f"mul i32 {stride}, {extent}")
            rest = writer.write(f"udiv i32 {rest}, {extent}")
        return row

    def _write_transfers(self) -> None:
        """Copies between row `%index` of XLA's arrays and one lane."""
        inputs, outputs = self.machine.inputs, self.machine.outputs
        with self.define("read_inputs", "void", ", i32 %lane, i32 %index") as writer:
            for position, (buffer, axes) in enumerate(zip(inputs, self.batch_axes, strict=True), 1):
                if any(axes):
                    row = self._locate_row(
                        writer, position, buffer, self._compute_row(writer, axes)
                    )
                    writer.copy(buffer, row, self.select_lane(buffer, "%lane"))
        with self.define("write_outputs", "void", ", i32 %lane, i32 %index") as writer:
            for position, buffer in enumerate(outputs, 1 + len(inputs)):
                row = self._locate_row(writer, position, buffer, "%index")
                writer.copy(buffer, self.select_lane(buffer, "%lane"), row)

    def write_functions(self) -> None:
        self._write_prepare()
        for name in ("step", "start", "check", "finish", "recover"):
            self._write_stage(name)
        self._write_transfers()

    def format_module(self, template_name: str, **substitutions: Any) -> str:
        main = read_template(template_name).substitute(substitutions)
        return "\n".join([main, *self._definitions])
