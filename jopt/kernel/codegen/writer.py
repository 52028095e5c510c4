"""LLVM instructions for scalars and SIMD vectors, as text."""

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from jopt.kernel.codegen.memory import Placement
from jopt.kernel.ir import BOOL, COMPARISONS, INDEX, Buffer

LLVM_TYPES: dict[np.dtype, str] = {
    BOOL: "i1",
    np.dtype("float32"): "float",
    np.dtype("float64"): "double",
    **{np.dtype(f"{kind}{size}"): f"i{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)},
}
_BYTE = np.dtype("uint8")
_FLOAT_INTRINSICS = {
    **{name: name for name in ("sqrt", "floor", "round", "roundeven", "fma", "copysign")},
    "muladd": "fmuladd",
    "abs": "fabs",
    "max": "maximum",
    "min": "minimum",
}
# A copy of at most this many elements is not a loop.
_MAX_UNROLLED_COPY = 32


class Value(NamedTuple):
    name: str
    dtype: np.dtype
    is_vector: bool = False


def format_constant(value: Any, dtype: np.dtype) -> Value:
    if dtype.kind == "f":
        return Value(f"0x{struct.pack('>d', value).hex()}", dtype)
    # LLVM reads integer literals as signed.
    return Value(
        str(int(value if dtype == BOOL else dtype.type(value).view(f"i{dtype.itemsize}"))), dtype
    )


class FunctionWriter:
    """The body of one function. An operation is a vector if any of its operands is one."""

    def __init__(self, lane_count: int, declarations: dict[str, None]) -> None:
        self.lane_count, self._declarations = lane_count, declarations
        self.lines: list[str] = []
        self.block = "entry"
        self._names = itertools.count()
        self._broadcasts: dict[tuple[str, str], str] = {}

    def format_type(self, dtype: np.dtype, is_vector: bool) -> str:
        return f"<{self.lane_count} x {LLVM_TYPES[dtype]}>" if is_vector else LLVM_TYPES[dtype]

    def create_name(self) -> str:
        return f"%v{next(self._names)}"

    def write(self, instruction: str) -> str:
        name = self.create_name()
        self.lines.append(f"{name} = {instruction}")
        return name

    def broadcast(self, value: Value, is_vector: bool) -> str:
        """The name of `value`, as a vector if `is_vector`."""
        if value.is_vector or not is_vector:
            return value.name
        scalar, vector = LLVM_TYPES[value.dtype], self.format_type(value.dtype, True)
        if value.name[0] != "%":
            return f"splat ({scalar} {value.name})"
        key = self.block, value.name
        if key not in self._broadcasts:
            first = self.write(f"insertelement {vector} poison, {scalar} {value.name}, i32 0")
            self._broadcasts[key] = self.write(
                f"shufflevector {vector} {first}, {vector} poison, "
                f"<{self.lane_count} x i32> zeroinitializer"
            )
        return self._broadcasts[key]

    def format_operand(self, value: Value, is_vector: bool) -> str:
        return f"{self.format_type(value.dtype, is_vector)} {self.broadcast(value, is_vector)}"

    def call_intrinsic(
        self, name: str, result_type: str, operands: list[tuple[str, str]], flags: str = ""
    ) -> str:
        """`operands` holds types and names. `name` includes the suffixes for the types."""
        self._declarations[
            f"declare {result_type} @llvm.{name}({', '.join(t for t, _ in operands)})"
        ] = None
        arguments = ", ".join(f"{t} {operand}" for t, operand in operands)
        return self.write(f"call {flags}{result_type} @llvm.{name}({arguments})")

    def _format_suffix(self, dtype: np.dtype, is_vector: bool) -> str:
        scalar = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else LLVM_TYPES[dtype]
        return f"v{self.lane_count}{scalar}" if is_vector else scalar

    def apply(self, op: str, dtype: np.dtype, *args: Value, flags: str = "") -> Value:
        """An operation of the intermediate representation, whose result has this `dtype`."""
        if op == "mulsub":
            return self.apply("muladd", dtype, *args[:2], self.apply("neg", dtype, args[2]))
        if op == "submul":
            return self.apply("muladd", dtype, self.apply("neg", dtype, args[0]), *args[1:])
        is_vector = args[0].is_vector or args[-1].is_vector or args[len(args) // 2].is_vector
        source = args[-1].dtype
        kind, operand_type = source.kind, self.format_type(source, is_vector)
        names = [self.broadcast(arg, is_vector) for arg in args]
        operands = f"{operand_type} {', '.join(names)}"
        sign = "s" if kind == "i" else "u"
        intrinsic = None
        if op == "select":
            cases = f"{operand_type} {names[1]}, {operand_type} {names[2]}"
            instruction = f"select {self.format_type(BOOL, is_vector)} {names[0]}, {cases}"
        elif op in COMPARISONS and kind == "f":
            instruction = f"fcmp {'u' if op == 'ne' else 'o'}{op} {operands}"
        elif op in COMPARISONS:
            instruction = f"icmp {'' if op in ('eq', 'ne') else sign}{op} {operands}"
        elif op == "convert" and kind == "f" and dtype.kind != "f":
            suffix = self._format_suffix(dtype, is_vector)
            intrinsic = f"fpto{'s' if dtype.kind == 'i' else 'u'}i.sat.{suffix}"
        elif op in ("convert", "bitcast"):
            cast = "bitcast" if op == "bitcast" else _select_cast(source, dtype)
            instruction = f"{cast} {operands} to {self.format_type(dtype, is_vector)}"
        elif kind == "f":
            intrinsic = _FLOAT_INTRINSICS.get(op)
            instruction = f"f{'mul' if op.endswith('_mul') else op} {flags}{operands}"
        elif op in ("max", "min"):
            intrinsic = sign + op
        elif op == "neg":
            instruction = f"sub {operand_type} zeroinitializer, {names[0]}"
        elif op == "abs":
            return self.apply("max", dtype, args[0], self.apply("neg", dtype, args[0]))
        else:
            instruction = f"{sign if op in ('div', 'rem') else ''}{op} {operands}"
        if intrinsic is None:
            return Value(self.write(instruction), dtype, is_vector)
        intrinsic += f".{self._format_suffix(source, is_vector)}"
        typed = [(operand_type, name) for name in names]
        result = self.call_intrinsic(intrinsic, self.format_type(dtype, is_vector), typed, flags)
        return Value(result, dtype, is_vector)

    def offset_index(self, index: Value, offset: int) -> Value:
        return (
            Value(self.write(f"add nuw nsw i32 {index.name}, {offset}"), INDEX) if offset else index
        )

    def pack_mask(self, mask: Value, integer_type: str) -> str:
        """An integer with one bit for each lane."""
        if self.lane_count == 1:
            return self.write(f"zext i1 {mask.name} to {integer_type}")
        bits = self.write(f"bitcast {self.format_operand(mask, True)} to i{self.lane_count}")
        return self.write(f"zext i{self.lane_count} {bits} to {integer_type}")

    def test_any(self, mask: Value) -> str:
        return (
            self.write(f"icmp ne i32 {self.pack_mask(mask, 'i32')}, 0")
            if mask.is_vector
            else mask.name
        )

    def _compute_address(
        self, placement: Placement, dtype: np.dtype, index: Value | None, offset: int
    ) -> str:
        """The pointer to element `index + offset`."""
        element, pointer = f"i{8 * dtype.itemsize}", placement.pointer
        if placement.lane is not None:
            pointer = self.write(f"getelementptr {element}, ptr {pointer}, i32 {placement.lane}")
        if index is not None:
            pointer = self.write(
                f"getelementptr [{placement.stride} x {element}], ptr {pointer}, i32 {index.name}"
            )
        if byte_offset := placement.offset + offset * placement.stride * dtype.itemsize:
            pointer = self.write(f"getelementptr i8, ptr {pointer}, i64 {byte_offset}")
        return pointer

    def load(
        self, placement: Placement, dtype: np.dtype, index: Value | None = None, offset: int = 0
    ) -> Value:
        if dtype == BOOL:
            byte = self.load(placement, _BYTE, index, offset)
            return self.apply("ne", BOOL, byte, Value("0", _BYTE))
        if index is not None and index.is_vector:
            return self._gather(placement, dtype, index, offset)
        address = self._compute_address(placement, dtype, index, offset)
        value_type = self.format_type(dtype, placement.is_vector)
        name = self.write(f"load {value_type}, ptr {address}, align {dtype.itemsize}")
        return Value(name, dtype, placement.is_vector)

    def _gather(self, placement: Placement, dtype: np.dtype, index: Value, offset: int) -> Value:
        """One scalar load for each lane. Gather instructions are slower on many processors."""
        vector, result = self.format_type(dtype, True), "poison"
        for lane in range(self.lane_count):
            entry = self.write(f"extractelement {self.format_operand(index, True)}, i32 {lane}")
            start = placement.offset + placement.is_vector * lane * dtype.itemsize
            scalar = placement._replace(offset=start, is_vector=False)
            value = self.load(scalar, dtype, Value(entry, INDEX), offset)
            result = self.write(
                f"insertelement {vector} {result}, {self.format_operand(value, False)}, i32 {lane}"
            )
        return Value(result, dtype, True)

    def store(
        self,
        placement: Placement,
        value: Value,
        index: Value | None = None,
        offset: int = 0,
        mask: Value | None = None,
    ) -> None:
        """With a `mask`, the other lanes keep their values."""
        is_masked = mask is not None and mask.is_vector
        if mask is not None and is_masked:
            old = self.load(placement, value.dtype, index, offset)
            value = self.apply("select", value.dtype, mask, value, old)
        if value.dtype == BOOL:
            value = self.apply("convert", _BYTE, value)
        operand = self.format_operand(value, placement.is_vector)
        address = self._compute_address(placement, value.dtype, index, offset)
        # `volatile` keeps LLVM from forming a masked store, which is slow on AMD processors.
        self.lines.append(
            f"store {'volatile ' * is_masked}{operand}, ptr {address}, align {value.dtype.itemsize}"
        )

    def enumerate_elements(
        self, buffer: Buffer, is_unrolled: bool = True
    ) -> Iterator[tuple[Value | None, int]]:
        """The `index` and `offset` of each element. A long array takes one pass, inside a loop."""
        if buffer.size <= (_MAX_UNROLLED_COPY if is_unrolled else 1):
            yield from ((None, offset) for offset in range(buffer.size))
        else:
            with self.count("0", str(buffer.size)) as loop:
                yield loop.index, 0

    def copy(
        self, buffer: Buffer, source: Placement, target: Placement, mask: Value | None = None
    ) -> None:
        for index, offset in self.enumerate_elements(buffer):
            self.store(target, self.load(source, buffer.dtype, index, offset), index, offset, mask)

    def create_label(self) -> str:
        return f"b{next(self._names)}"

    def start_block(self, label: str, terminator: str | None = None) -> None:
        """End the current block with `terminator`, by default a jump to the new one."""
        self.lines += [terminator or f"br label %{label}", f"{label}:"]
        self.block = label

    def open_phis(self, initial: Sequence[Value], vector_flags: Sequence[bool]) -> "Phis":
        """Start the first block of a loop, with one phi for each initial value."""
        names = [self.broadcast(*pair) for pair in zip(initial, vector_flags, strict=True)]
        incoming = [f"[{name}, %{self.block}]" for name in names]
        self.start_block(self.create_label())
        values = [
            Value(self.create_name(), v.dtype, f)
            for v, f in zip(initial, vector_flags, strict=True)
        ]
        self.lines.append("")
        return Phis(self.block, len(self.lines) - 1, incoming, values)

    def close_phis(self, phis: "Phis", updates: Sequence[Value]) -> list[Value]:
        """Give the phis their values from the current block, which must branch back to them."""
        updated = [
            phi._replace(name=self.broadcast(update, phi.is_vector))
            for phi, update in zip(phis.values, updates, strict=True)
        ]
        self.lines[phis.line] = "\n".join(
            f"{phi.name} = phi {self.format_type(phi.dtype, phi.is_vector)} "
            f"{first}, [{update.name}, %{self.block}]"
            for phi, first, update in zip(phis.values, phis.incoming, updated, strict=True)
        )
        return updated

    @contextmanager
    def count(
        self,
        start: str,
        stop: str,
        initial: Sequence[Value] = (),
        vector_flags: Sequence[bool] = (),
        step: int = 1,
    ) -> Iterator["CountedLoop"]:
        """A loop from `start` to below `stop`, which runs at least once.

        The body replaces `carries` by their updates. Afterwards they are the final values.
        """
        phis = self.open_phis([Value(start, INDEX), *initial], [False, *vector_flags])
        loop = CountedLoop(phis.values[0], phis.values[1:])
        yield loop
        following = self.offset_index(loop.index, step)
        loop.carries[:] = self.close_phis(phis, [following, *loop.carries])[1:]
        is_unfinished, label = (
            self.write(f"icmp slt i32 {following.name}, {stop}"),
            self.create_label(),
        )
        self.start_block(label, f"br i1 {is_unfinished}, label %{phis.label}, label %{label}")


class Phis(NamedTuple):
    label: str
    line: int
    incoming: list[str]
    values: list[Value]


class CountedLoop(NamedTuple):
    index: Value  # type: ignore[assignment]
    carries: list[Value]


def _select_cast(source: np.dtype, target: np.dtype) -> str:
    if source.kind == "f":
        return "fpext" if target.itemsize > source.itemsize else "fptrunc"
    if target.kind == "f":
        return "sitofp" if source.kind == "i" else "uitofp"
    if source == BOOL or target.itemsize > source.itemsize:
        return "sext" if source.kind == "i" else "zext"
    return "trunc" if target.itemsize < source.itemsize else "bitcast"
