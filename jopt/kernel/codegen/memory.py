"""Where arrays are stored. Every array has a fixed offset, so a kernel allocates nothing."""

from dataclasses import dataclass
from typing import NamedTuple

from jopt.kernel.ir import Buffer

CACHE_LINE_BYTES = 64


class Placement(NamedTuple):
    """Element i is at `pointer + offset` bytes, plus `i * stride + lane` elements."""

    pointer: str
    offset: int = 0
    stride: int = 1
    #: Whether an access covers `stride` adjacent values, one for each SIMD lane.
    is_vector: bool = False
    #: The LLVM value that selects one of the interleaved lanes.
    lane: str | None = None


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass
class Arena:
    """A bump allocator for the memory behind one pointer."""

    pointer: str
    #: The offset of the next allocation, which may be reset to reuse memory.
    position: int = 0
    #: The bytes that it needs.
    size: int = 0

    def allocate(self, buffer: Buffer, stride: int = 1, lane: str | None = None) -> Placement:
        element_bytes = buffer.dtype.itemsize * stride
        offset = round_up(self.position, element_bytes)
        self.position = offset + buffer.size * element_bytes
        self.size = max(self.size, round_up(self.position, CACHE_LINE_BYTES))
        return Placement(self.pointer, offset, stride, stride > 1 and lane is None, lane)
