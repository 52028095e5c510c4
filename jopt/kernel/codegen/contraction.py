"""Fuses multiplications into additions, in the graph.

LLVM would decide this in each basic block. A node that two loops compute could then round
differently in each, and fail a test for equality with itself.
"""

from collections import Counter
from collections.abc import Sequence

from jopt.kernel.codegen.schedule import find_reachable
from jopt.kernel.ir import Node

# The fused operation, by the outer operation and the position of the product in it.
_FUSED_OPS = {
    ("add", 0): "muladd",
    ("add", 1): "muladd",
    ("sub", 0): "mulsub",
    ("sub", 1): "submul",
}


def contract_products(roots: Sequence[Node]) -> None:
    """Rewrite nodes in place. A product that has another use stays, so all see one value of it."""
    nodes = find_reachable(roots)
    use_counts = Counter(arg for node in nodes for arg in node.args) + Counter(roots)
    for node in nodes:
        for position, arg in enumerate(node.args):
            if arg.op == "mul" and arg.dtype.kind == "f" and use_counts[arg] == 1:
                if (node.op, position) in _FUSED_OPS:
                    node.op = _FUSED_OPS[node.op, position]
                    node.args = (*arg.args, node.args[1 - position])
                elif node.op == "reduce" and node.value[0] == "add":
                    arg.op = "summed_mul"  # the emitter adds it to the total
