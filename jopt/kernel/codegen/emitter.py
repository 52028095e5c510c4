"""Writes a scheduled block as LLVM IR, with one batch element in each SIMD lane.

A value that is equal in all lanes stays a scalar. A loop runs while any active lane needs it, and a
mask keeps the other lanes unchanged.
"""

import math
from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence

from jopt.kernel.codegen.memory import Placement
from jopt.kernel.codegen.schedule import Block, Region
from jopt.kernel.codegen.writer import FunctionWriter, Value, format_constant
from jopt.kernel.ir import BOOL, ELEMENT_SCOPE, INDEX, STATE_SCOPE, Buffer, Node, get_identity

# A longer sum adds up partial sums of at least this many terms, which limits its rounding error.
_SUM_BLOCK_LENGTH = 64
# The most iterations of an innermost loop that are emitted side by side, and their most operations.
_MAX_INTERLEAVED_ITERATIONS, _MAX_INTERLEAVED_OPERATIONS = 4, 1200
_MAX_LATENCY_BOUND_TOTALS = 3


def _has_clear_sign_bit(node: Node, depth: int = 16) -> bool:
    if node.op == "max" and depth:
        return all(_has_clear_sign_bit(arg, depth - 1) for arg in node.args)
    return node.op == "abs"


class Emitter:
    """Emits the blocks of one function.

    Args:
        placements: Of the arrays that exist before the function runs.
        allocate: From an array, and whether it differs between lanes, to new memory.
        slots: Where the scalars are stored that another function has computed.
        mask: The active lanes.
        interleaves: Whether to emit iterations of innermost loops side by side, for speed.
    """

    def __init__(
        self,
        writer: FunctionWriter,
        placements: dict[Buffer, Placement],
        allocate: Callable[[Buffer, bool], Placement],
        slots: dict[Node, Placement],
        mask: Value,
        interleaves: bool,
    ) -> None:
        self.writer, self.placements, self.mask = writer, dict(placements), mask
        self._allocate, self._slots = allocate, slots
        self._values: MutableMapping[Node, Value] = {}
        self._interleaves = interleaves
        self._varying_scopes = ELEMENT_SCOPE | STATE_SCOPE if writer.lane_count > 1 else 0

    def get_value(self, node: Node) -> Value:
        value = self._values.get(node)
        if value is not None:
            return value
        if node.op == "constant":
            value = self._values[node] = format_constant(node.value, node.dtype)
            return value
        return self.writer.load(self._slots[node], node.dtype)

    def get_placement(self, buffer: Buffer) -> Placement:
        if buffer not in self.placements:
            self.placements[buffer] = self._allocate(buffer, self._is_varying(buffer.scopes))
        return self.placements[buffer]

    def _is_varying(self, scopes: int) -> bool:
        return bool(scopes & self._varying_scopes)

    def emit_block(self, block: Block) -> None:
        for item in block:
            self._emit_item(item)

    def _emit_item(self, item: Node | Region) -> None:
        if isinstance(item, Region):
            getattr(self, f"_emit_{item.nodes[0].op}")(item)
        elif item.op == "store":
            index, offset = self._split_offset(item.args[0])
            self.writer.store(
                self.get_placement(item.value), self.get_value(item.args[1]), index, offset
            )
        elif item.op != "array":
            self._values[item] = self._emit_operation(item)

    def _split_offset(self, node: Node) -> tuple[Value | None, int]:
        """The variable and the constant part, which then folds into the address."""
        if node.op == "constant":
            return None, int(node.value)
        if node.op == "add" and node.args[1].op == "constant" and node not in self._slots:
            return self.get_value(node.args[0]), int(node.args[1].value)
        return self.get_value(node), 0

    def _emit_operation(self, node: Node) -> Value:
        if node.op == "load":
            placement = self.get_placement(node.args[0].value)
            return self.writer.load(placement, node.dtype, *self._split_offset(node.args[1]))
        if node.op == "result":
            return self._values[node.value]
        flags = "contract " if node.op == "summed_mul" else ""
        if node.op == "max" and node.dtype.kind == "f" and _has_clear_sign_bit(node):
            flags = "nsz "  # ordering the two zeros would double the cost
        return self.writer.apply(node.op, node.dtype, *map(self.get_value, node.args), flags=flags)

    def _emit_reduce(self, region: Region) -> None:
        writer, variable = self.writer, region.nodes[0].value[1]
        nodes = [node for node in region.nodes if node.value[0] is not None]
        identities = [format_constant(get_identity(n.value[0], n.dtype), n.dtype) for n in nodes]
        vector_flags = [self._is_varying(node.scopes) for node in nodes]

        def accumulate(totals: list[Value], terms: Sequence[Value]) -> None:
            for position, (node, term) in enumerate(zip(nodes, terms, strict=True)):
                flags = "contract " if node.args[0].op == "summed_mul" else ""
                totals[position] = writer.apply(
                    node.value[0], node.dtype, totals[position], term, flags=flags
                )

        def emit_iterations(totals: list[Value], first: Value, count: int) -> None:
            """Iterations are interleaved, so that the processor overlaps their latencies."""
            outer_values = self._values
            copies = [
                ChainMap({variable: writer.offset_index(first, offset)}, outer_values)
                for offset in range(count)
            ]
            for item in region.body:
                for self._values in copies:
                    self._emit_item(item)
            rows = []
            for self._values in copies:
                rows.append([self.get_value(node.args[0]) for node in nodes])
            self._values = outer_values
            # With few totals, one addition after another would set the pace of the loop.
            while len(nodes) <= _MAX_LATENCY_BOUND_TOTALS and len(rows) > 1:
                accumulate(rows[0], rows.pop())
            for row in rows:
                accumulate(totals, row)

        def emit_range(start: str, stop: str) -> list[Value]:
            with writer.count(start, stop, identities, vector_flags, factor) as loop:
                emit_iterations(loop.carries, loop.index, factor)
            return loop.carries

        factor = self._choose_interleaving(region)
        end = variable.value - variable.value % factor
        if end > 2 * _SUM_BLOCK_LENGTH and any(node.value[0] == "add" for node in nodes):
            length = max(_SUM_BLOCK_LENGTH, math.isqrt(end)) // factor * factor
            with writer.count("0", str(end), identities, vector_flags, length) as outer:
                stop = writer.apply(
                    "min", INDEX, writer.offset_index(outer.index, length), Value(str(end), INDEX)
                )
                accumulate(outer.carries, emit_range(outer.index.name, stop.name))
            totals = outer.carries
        else:
            totals = emit_range("0", str(end))
        emit_iterations(totals, Value(str(end), INDEX), variable.value - end)
        self._values.update(zip(nodes, totals, strict=True))

    def _choose_interleaving(self, region: Region) -> int:
        has_inner_loop = any(
            type(item) is Region and item.nodes[0].op != "guard" for item in region.body
        )
        if has_inner_loop or not self._interleaves:
            return 1
        count = _MAX_INTERLEAVED_OPERATIONS // (len(region.body) + len(region.nodes))
        return max(min(count, _MAX_INTERLEAVED_ITERATIONS, region.nodes[0].value[1].value), 1)

    def _restrict_mask(self, condition: Value) -> str:
        """Deactivate the lanes where `condition` fails. Returns whether any lane is left."""
        if not condition.is_vector:
            return condition.name
        self.mask = self.writer.apply("and", BOOL, self.mask, condition)
        return self.writer.test_any(self.mask)

    def _emit_guard(self, region: Region) -> None:
        writer, outer_mask = self.writer, self.mask
        is_needed = self._restrict_mask(self.get_value(region.nodes[0].args[0]))
        skipping, body, end = writer.block, writer.create_label(), writer.create_label()
        writer.start_block(body, f"br i1 {is_needed}, label %{body}, label %{end}")
        self.emit_block(region.body)
        results = {n: self.get_value(n.args[1]) for n in region.nodes if n.dtype is not None}
        computing, self.mask = writer.block, outer_mask
        writer.start_block(end)
        for node, value in results.items():
            incoming = f"[zeroinitializer, %{skipping}], [{value.name}, %{computing}]"
            name = writer.write(
                f"phi {writer.format_type(value.dtype, value.is_vector)} {incoming}"
            )
            self._values[node] = value._replace(name=name)

    def _emit_loop(self, region: Region) -> None:
        writer, outer_mask, loop = self.writer, self.mask, region.nodes[0].value
        is_varying = self._is_varying(region.nodes[0].scopes)
        self._varying_scopes |= loop.scope if is_varying else 0
        variables = list(zip(loop.carries, loop.initial, loop.updates, strict=True))
        arrays = [variable for variable in variables if variable[0].dtype is None]
        scalars = [variable for variable in variables if variable[0].dtype is not None]
        for carry, initial, _ in arrays:
            self.copy_array(initial, self.get_placement(carry.value))
        initial_values = [self.get_value(initial) for _, initial, _ in scalars]
        carries, vector_flags = [carry for carry, _, _ in scalars], [is_varying] * len(scalars)

        def emit_body(mask: Value | None) -> list[Value]:
            self.emit_block(region.body)
            for carry, _, update in arrays:
                if update is not carry:
                    self.copy_array(update, self.get_placement(carry.value), mask)
            return [
                self.get_value(update)
                if mask is None or update is carry
                else writer.apply(
                    "select", carry.dtype, mask, self.get_value(update), self._values[carry]
                )
                for carry, _, update in scalars
            ]

        if loop.counter is not None:
            with writer.count(
                "0", str(loop.counter.value), initial_values, vector_flags
            ) as counted:
                self._values.update(
                    zip([loop.counter, *carries], [counted.index, *counted.carries], strict=True)
                )
                counted.carries[:] = emit_body(None)
            self._values.update(zip(carries, counted.carries, strict=True))
            return
        phis = writer.open_phis(initial_values, vector_flags)
        self._values.update(zip(carries, phis.values, strict=True))
        self.emit_block(region.header)
        condition = self.get_value(loop.condition)
        is_unfinished, body, end = (
            self._restrict_mask(condition),
            writer.create_label(),
            writer.create_label(),
        )
        writer.start_block(body, f"br i1 {is_unfinished}, label %{body}, label %{end}")
        writer.close_phis(phis, emit_body(self.mask if condition.is_vector else None))
        writer.start_block(end, f"br label %{phis.label}")
        self.mask = outer_mask

    def copy_array(self, source: Node, target: Placement, mask: Value | None = None) -> None:
        self.writer.copy(source.value, self.get_placement(source.value), target, mask)
