"""Orders the nodes of a graph into nested blocks.

A node goes to the outermost block in which its scopes are open, which hoists loop invariants. Only
a guard keeps operands inside. Independent reductions over one index share a loop.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jopt.kernel.ir import Node

_REGION_OPS = frozenset({"reduce", "guard", "loop"})
# For estimates of cost: the iterations of a loop whose length is not known.
_ASSUMED_ITERATION_COUNT = 8
# LLVM takes as long to compile a loop or a branch as to compile this many operations.
_REGION_SIZE = 25


@dataclass(eq=False)
class Region:
    """Fused reductions, guards with one condition, or one loop, whose `header` tests for exit."""

    nodes: list[Node]
    header: list["Node | Region"] = field(default_factory=list)
    body: list["Node | Region"] = field(default_factory=list)


type Block = list[Node | Region]


def find_reachable(roots: Iterable[Node], excluded: Collection[Node] = ()) -> dict[Node, None]:
    """The operations that `roots` depend on, without those behind the `excluded` ones."""
    found: dict[Node, None] = {}
    stack = list(roots)
    while stack:
        node = stack.pop()
        if node.args and node not in found and node not in excluded:
            found[node] = None
            stack += node.args
    return found


def find_unguarded(roots: Sequence[Node], excluded: Collection[Node] = ()) -> list[Node]:
    """The reachable operations, without those that are needed under one condition only.

    Emitting an operation under each of several conditions would double the code at every `cond`.
    """
    conditions: dict[Node, Node | None] = dict.fromkeys(roots)
    nodes = sorted(find_reachable(roots, excluded), key=lambda node: -node.id)
    for node in nodes:
        for position, arg in enumerate(node.args):
            condition = conditions[node]
            if condition is None and node.op == "guard" and position == 1:
                condition = node.args[0]
            conditions[arg] = condition if conditions.get(arg, condition) is condition else None
    return [node for node in nodes if conditions[node] is None]


def _get_fusion_key(node: Node) -> Any:
    if node.op == "reduce":
        return node.value[1]
    return node.args[0] if node.op == "guard" else node


class Scheduler:
    def __init__(self, available: Iterable[Node] = ()) -> None:
        # The nodes whose values dominate the current position, in order of placement.
        self._placed: dict[Node, None] = dict.fromkeys(available)

    def schedule(self, roots: Sequence[Node], open_scopes: int) -> Block:
        """A block that computes `roots`, depth first, which keeps few values live."""
        placed = self._placed
        needed = find_unguarded(roots, placed)
        local = {node: None for node in needed if not node.scopes & ~open_scopes}
        regions = sorted((node for node in local if node.op in _REGION_OPS), key=lambda n: n.id)
        bits = {node: 1 << position for position, node in enumerate(regions)}
        upstream = self._find_upstream_regions(bits)
        candidates: dict[Any, list[Node]] = {}
        for node in regions:
            candidates.setdefault((node.op, _get_fusion_key(node)), []).append(node)

        block: Block = []
        pending_bits = 0  # of the regions whose operands are being placed
        stack: list[tuple[Any, bool]] = [(root, False) for root in reversed(roots)]
        while stack:
            item, is_ready = stack.pop()
            if type(item) is Region:
                self._schedule_region(item, open_scopes)
                block.append(item)
                for node in item.nodes:
                    placed[node] = None
                    pending_bits &= ~bits[node]
            elif item in placed or not item.args:
                continue
            elif is_ready:
                block.append(item)
                placed[item] = None
            elif item in bits:
                region, required_bits = Region([]), 0
                for node in [item, *candidates[item.op, _get_fusion_key(item)]]:
                    is_waiting = (bits[node] | upstream[node]) & pending_bits
                    if node not in placed and not is_waiting and not bits[node] & required_bits:
                        region.nodes.append(node)
                        pending_bits |= bits[node]
                        required_bits |= upstream[node]
                operands = self._find_operands(region.nodes, local)
                stack += [(region, True), *((operand, False) for operand in operands[::-1])]
            else:
                stack += [(item, True), *((arg, False) for arg in item.args[::-1])]
        return block

    def _find_upstream_regions(self, bits: dict[Node, int]) -> dict[Node, int]:
        """For each node, the bits of the regions that it depends on."""
        upstream: dict[Node, int] = {}
        for node in sorted(find_reachable(bits, self._placed), key=lambda n: n.id):
            mask = 0
            for arg in node.args:
                mask |= upstream.get(arg, 0) | bits.get(arg, 0)
            upstream[node] = mask
        return upstream

    def _find_operands(self, nodes: list[Node], local: Collection[Node]) -> list[Node]:
        """The nodes of the current block that the region of these `nodes` reads."""
        operands, seen = [], set()
        stack = [arg for node in nodes[::-1] for arg in node.args[::-1]]
        while stack:
            node = stack.pop()
            if node not in seen and node not in self._placed:
                seen.add(node)
                if node in local:
                    operands.append(node)
                else:
                    stack += node.args[::-1]
        return operands

    def _schedule_region(self, region: Region, open_scopes: int) -> None:
        first, placed_count = region.nodes[0], len(self._placed)
        if first.op == "loop":
            loop = first.value
            open_scopes |= loop.scope | (0 if loop.counter is None else loop.counter.scopes)
            if loop.condition is not None:
                region.header = self.schedule([loop.condition], open_scopes)
            region.body = self.schedule([*loop.stores, *loop.updates], open_scopes)
        else:
            open_scopes |= first.value[1].scopes if first.op == "reduce" else 0
            region.body = self.schedule([node.args[-1] for node in region.nodes], open_scopes)
        while len(self._placed) > placed_count:
            self._placed.popitem()


def count_operations(block: Block) -> int:
    """The size of the code, as it affects compile time."""
    return sum(
        _REGION_SIZE + len(item.nodes) + count_operations(item.header + item.body)
        if type(item) is Region
        else 1
        for item in block
    )


def estimate_cost(block: Block) -> int:
    """About how many operations one run executes."""
    cost = len(block)
    for item in block:
        if isinstance(item, Region):
            first, iteration_count = item.nodes[0], 1
            if first.op != "guard":
                index = first.value[1] if first.op == "reduce" else first.value.counter
                iteration_count = _ASSUMED_ITERATION_COUNT if index is None else index.value
            cost += iteration_count * (len(item.nodes) + estimate_cost(item.header + item.body))
    return cost
