"""The intermediate representation: a graph of scalar operations for one batch element.

Nodes have no position. Each records the scopes that it depends on, and the scheduler places it in
the outermost block where those are open. Equal operations are one node.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

BOOL, INDEX = np.dtype(bool), np.dtype(np.int32)
# Bits of `Node.scopes`. Each loop takes a further one.
ELEMENT_SCOPE, STATE_SCOPE = 1, 2
# Bounds the time that a refused program spends in lowering.
MAX_NODE_COUNT = 150_000

COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
_COMMUTATIVE = frozenset({"add", "mul", "exact_mul", "and", "or", "xor", "max", "min", "eq", "ne"})
_CONSTANT_FOLDS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{op: getattr(operator, op) for op in COMPARISONS},
    "and": operator.and_,
    "or": operator.or_,
    "exact_mul": operator.mul,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "max": lambda a, b: b if a == b and np.signbit(a) else np.maximum(a, b),
    "min": lambda a, b: a if a == b and np.signbit(a) else np.minimum(b, a),
    "sqrt": np.sqrt,
    "floor": np.floor,
    "roundeven": np.rint,
    "copysign": np.copysign,
}
_RIGHT_IDENTITIES = {"add": 0, "sub": 0, "or": 0, "xor": 0, "mul": 1, "exact_mul": 1, "div": 1}


class UnsupportedProgramError(Exception):
    """The program cannot be compiled to a kernel. The message gives the reason."""


@dataclass(eq=False)
class Buffer:
    """A flat array in memory. `data` holds the values of a constant table."""

    dtype: np.dtype
    size: int
    scopes: int = 0
    data: np.ndarray | None = None


@dataclass(eq=False)
class Loop:
    """A loop with carried values. It runs `counter.value` times, or while `condition` holds."""

    scope: int
    initial: list["Node"]
    carries: list["Node"]
    counter: "Node | None"
    condition: "Node | None" = None
    updates: Sequence["Node"] = ()
    stores: Sequence["Node"] = ()


def _binary(op: str, is_reflected: bool = False) -> Callable[["Node", Any], "Node"]:
    if is_reflected:
        return lambda self, other: self.graph.apply(op, other, self)
    return lambda self, other: self.graph.apply(op, self, other)


class Node:
    """One operation. Nodes compare by identity; `eq` and `ne` build comparisons.

    The meaning of `value` depends on `op`: a constant's number, an index variable's extent, the
    `Buffer` of an array or a store, a reduction's operator and index variable, or a `Loop`.
    """

    __slots__ = ("args", "dtype", "graph", "id", "op", "scopes", "value")

    def __init__(
        self, graph: "Graph", op: str, args: tuple["Node", ...], dtype: Any, value: Any, scopes: int
    ) -> None:
        self.graph, self.op, self.args, self.dtype = graph, op, args, dtype
        self.value, self.scopes, self.id = value, scopes, next(graph.node_ids)
        if self.id > MAX_NODE_COUNT:
            raise UnsupportedProgramError(f"the program has over {MAX_NODE_COUNT} operations")

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __and__ = __rand__ = _binary("and")
    __or__ = __ror__ = _binary("or")
    __xor__ = _binary("xor")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", True)
    __le__, __ge__ = _binary("le"), _binary("le", True)
    __lshift__, __rshift__ = _binary("shl"), _binary("lshr")
    eq, ne = _binary("eq"), _binary("ne")

    def __neg__(self) -> "Node":
        return self.graph.apply("neg", self)

    def __abs__(self) -> "Node":
        return self.graph.apply("abs", self)

    def __invert__(self) -> "Node":
        return self ^ np.invert(self.dtype.type(0))

    def __bool__(self) -> bool:
        raise TypeError("a Node has no truth value at compile time")

    def astype(self, dtype: Any) -> "Node":
        return self.graph.convert(self, np.dtype(dtype))

    def view(self, dtype: Any) -> "Node":
        return self.graph.apply("bitcast", self, dtype=np.dtype(dtype))


def select(condition: Node, if_true: Any, if_false: Any) -> Node:
    """`if_true` where `condition` holds, else `if_false`. At least one of them is a Node."""
    return condition.graph.select(condition, if_true, if_false)


def apply(op: str, *args: Any) -> Node:
    """The operation `op`, in the graph of whichever argument is a Node."""
    return next(a for a in args if isinstance(a, Node)).graph.apply(op, *args)


def get_identity(op: str, dtype: np.dtype) -> Any:
    """The value that the reduction `op` leaves unchanged."""
    if op in ("add", "or", "xor", "mul"):
        return int(op == "mul")
    if op == "and" or dtype == BOOL:
        return op != "max" and np.invert(dtype.type(0))
    if dtype.kind == "f":
        return -np.inf if op == "max" else np.inf
    return np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max


def merge_scopes(nodes: Sequence[Node]) -> int:
    scopes = 0
    for node in nodes:
        scopes |= node.scopes
    return scopes


class Graph:
    """Builds nodes, with constant folding and common subexpression elimination.

    Folds keep IEEE 754 results, except that x + 0 is x as in XLA. Only a structural zero, which
    stands for an absent term, absorbs the NaN or infinity that it is multiplied by.
    """

    def __init__(self) -> None:
        self.node_ids = itertools.count()
        self._nodes: dict[Any, Node] = {}
        self._scope_bits = (4 << shift for shift in itertools.count())
        self._index_variables: dict[int, Node] = {}
        self._structural_zeros: set[Node] = set()
        #: The scopes whose variables are loop indices, and so are equal in every batch element.
        self.index_scopes = 0

    def _intern(self, op: str, args: tuple[Node, ...], dtype: Any, value: Any = None) -> Node:
        key = op, args, dtype, value
        node = self._nodes.get(key)
        if node is None:
            node = self._nodes[key] = Node(self, op, args, dtype, value, merge_scopes(args))
        return node

    def constant(self, value: Any, dtype: np.dtype) -> Node:
        value = dtype.type(value)
        key = dtype, value.tobytes()
        node = self._nodes.get(key)
        if node is None:
            node = self._nodes[key] = Node(self, "constant", (), dtype, value, 0)
        return node

    def get_structural_zero(self, dtype: np.dtype) -> Node:
        zero = self._intern("constant", (), dtype, dtype.type(0))
        self._structural_zeros.add(zero)
        return zero

    def _coerce(self, args: Sequence[Any]) -> tuple[Node, ...]:
        dtype = next(a.dtype for a in args if type(a) is Node)
        return tuple([a if type(a) is Node else self.constant(a, dtype) for a in args])

    def apply(self, op: str, *args: Any, dtype: np.dtype | None = None) -> Node:
        """An arithmetic operation. Numbers among `args` take the dtype of the nodes."""
        first, last = args[0], args[-1]
        if type(first) is not Node or type(last) is not Node or len(args) == 3:
            args = self._coerce(args)
            first, last = args[0], args[-1]
        if dtype is None:
            dtype = BOOL if op in COMPARISONS else first.dtype
        if op in _COMMUTATIVE and (
            first.op == "constant" or (last.op != "constant" and first.id > last.id)
        ):
            first, last = args = last, first
        if first.op == "constant" or last.op == "constant":
            if (folded := self._fold(op, args, dtype)) is not None:
                return folded
        elif first is last and op in ("and", "or", "max", "min"):
            return first
        elif op in ("neg", "abs") and first.op == op:
            return first.args[0] if op == "neg" else first
        return self._intern(op, self._tabulate(args), dtype)

    def _fold(self, op: str, args: tuple[Node, ...], dtype: np.dtype) -> Node | None:
        first, last = args[0], args[-1]
        if op in ("mul", "div", "neg") and first in self._structural_zeros:
            return first
        if last in self._structural_zeros and op in ("mul", "add", "sub"):
            return last if op == "mul" else first
        if op == "sub" and first in self._structural_zeros:
            return -last
        if all(a.op == "constant" for a in args):
            if op == "bitcast":
                return self.constant(first.value.view(dtype), dtype)
            fold = _CONSTANT_FOLDS.get(op)
            return None if fold is None else self.constant(fold(*(a.value for a in args)), dtype)
        if len(args) != 2:
            return None
        if last.op == "constant":
            if last.value == _RIGHT_IDENTITIES.get(op):
                return first
            if dtype == BOOL and op in ("and", "or"):
                return first if bool(last.value) == (op == "and") else last
            if op == "mul" and dtype.kind == "f" and last.value == -1:
                return -first
            if op == "div" and dtype.kind == "f" and _has_exact_reciprocal(last.value):
                return first * (1 / last.value)
        choice = last if first.op == "constant" else first
        if choice.op == "select" and choice.args[1].op == choice.args[2].op == "constant":
            cases = ([case if a is choice else a for a in args] for case in choice.args[1:])
            return self.select(choice.args[0], *(self.apply(op, *c, dtype=dtype) for c in cases))
        return None

    def _tabulate(self, args: tuple[Node, ...]) -> tuple[Node, ...]:
        """Replace functions of one index and of shared data by tables that are computed once."""
        tabulated = args
        for position, arg in enumerate(args):
            if (
                arg.scopes in self._index_variables
                and arg.op not in ("load", "index")
                and merge_scopes(args) & (ELEMENT_SCOPE | STATE_SCOPE)
            ):
                index = self._index_variables[arg.scopes]
                if ("table", arg) not in self._nodes:
                    table = self.fill(arg.dtype, index.value, [([index], index, arg)])
                    self._nodes["table", arg] = self.load(table, index)
                entry = self._nodes["table", arg]
                tabulated = (*tabulated[:position], entry, *tabulated[position + 1 :])
        return tabulated

    def select(self, condition: Node, if_true: Any, if_false: Any) -> Node:
        if type(if_true) is not Node or type(if_false) is not Node:
            if_true, if_false = self._coerce((if_true, if_false))
        if condition.op == "constant":
            return if_true if condition.value else if_false
        if if_true is if_false:
            return if_true
        if if_true.op == if_false.op == "constant":
            if if_true.dtype == BOOL:
                return condition if if_true.value else ~condition
            if if_true.value.tobytes() == if_false.value.tobytes():
                return if_true if if_true in self._structural_zeros else if_false
        return self._intern("select", self._tabulate((condition, if_true, if_false)), if_true.dtype)

    def convert(self, node: Node, dtype: np.dtype) -> Node:
        if node.dtype == dtype:
            return node
        if dtype == BOOL:
            return node.ne(0)
        if node.dtype == BOOL:
            return self.select(node, self.constant(1, dtype), self.constant(0, dtype))
        if node in self._structural_zeros and dtype.kind == "f":
            return self.get_structural_zero(dtype)
        # NumPy does not saturate a conversion from floating point to integer.
        if node.op == "constant" and (dtype.kind == "f" or node.dtype.kind != "f"):
            return self.constant(node.value.astype(dtype), dtype)
        return self._intern("convert", (node,), dtype)

    def create_index(self, extent: int) -> Node:
        """A new variable that runs from 0 to `extent - 1`."""
        index = Node(self, "index", (), INDEX, extent, next(self._scope_bits))
        self.index_scopes |= index.scopes
        return index

    def get_index(self, extent: int, depth: int) -> Node:
        """The common variable of all loops of this extent and nesting depth, which can be fused."""
        key = "index", extent, depth
        if key not in self._nodes:
            index = self._nodes[key] = self.create_index(extent)
            self._index_variables[index.scopes] = index
        return self._nodes[key]

    def reduce(self, op: str | None, index: Node, term: Node) -> Node:
        """`term` combined by `op` over all values of `index`. With no `op`, a repeated store."""
        if op == "add" and term in self._structural_zeros:
            return term
        node = self._intern("reduce", (term,), term.dtype, (op, index))
        node.scopes &= ~index.scopes
        return node

    def guard(self, condition: Node, node: Node) -> Node:
        """`node`, computed only if `condition` holds. Otherwise its value is unspecified."""
        if not node.args:
            return node
        return self._intern(
            "guard", (condition, node), node.dtype, node.value if _is_array(node) else None
        )

    def create_array(self, buffer: Buffer, producers: Sequence[Node] = ()) -> Node:
        """The contents of `buffer` once its `producers` have run."""
        scopes = merge_scopes(producers) if producers else buffer.scopes
        return Node(self, "array", tuple(producers), None, buffer, scopes)

    def create_table(self, data: np.ndarray) -> Node:
        key = "table", data.dtype, data.tobytes()
        if key not in self._nodes:
            self._nodes[key] = self.create_array(Buffer(data.dtype, data.size, data=data.ravel()))
        return self._nodes[key]

    def load(self, array: Node, offset: Node | int) -> Node:
        """One element. `offset` must be within the array in every SIMD lane, active or not."""
        if not isinstance(offset, Node):
            offset = self.constant(offset, INDEX)
        return self._intern("load", (array, offset), array.value.dtype)

    def store(
        self, buffer: Buffer, indices: Sequence[Node], offset: Node | int, value: Node
    ) -> Node:
        """Write `value` at `offset`, for all values of `indices`."""
        if not isinstance(offset, Node):
            offset = self.constant(offset, INDEX)
        scopes = offset.scopes | value.scopes | buffer.scopes
        node = Node(self, "store", (offset, value), None, buffer, scopes)
        for index in reversed(indices):
            node = self.reduce(None, index, node)
        return node

    def fill(
        self, dtype: np.dtype, size: int, entries: Sequence[tuple[Sequence[Node], Node | int, Node]]
    ) -> Node:
        """A new array. Each entry holds the `indices`, `offset` and `value` of a store."""
        scopes = 0
        for indices, _, value in entries:
            scopes |= value.scopes & ~merge_scopes(indices)
        buffer = Buffer(dtype, size, scopes)
        return self.create_array(buffer, [self.store(buffer, *entry) for entry in entries])

    def open_loop(self, initial: Sequence[Node], length: int | None = None) -> Loop:
        """Before closing the loop, set its `updates` and, without a `length`, its `condition`."""
        scope = next(self._scope_bits)
        carries = [
            self.create_array(Buffer(node.value.dtype, node.value.size, scope))
            if _is_array(node)
            else Node(self, "carry", (), node.dtype, None, scope)
            for node in initial
        ]
        return Loop(
            scope, list(initial), carries, None if length is None else self.create_index(length)
        )

    def close_loop(self, loop: Loop, pinned_scopes: int = 0) -> tuple[Node, list[Node]]:
        """The loop's node and its final carries. It is not hoisted out of `pinned_scopes`."""
        control = loop.counter if loop.condition is None else loop.condition
        assert control is not None
        args = (*loop.initial, control, *loop.updates, *loop.stores)
        own_scopes = loop.scope | (0 if loop.counter is None else loop.counter.scopes)
        node = Node(
            self, "loop", args, None, loop, merge_scopes(args) & ~own_scopes | pinned_scopes
        )
        return node, [
            self.create_array(carry.value, [node])
            if _is_array(carry)
            else Node(self, "result", (node,), carry.dtype, carry, node.scopes)
            for carry in loop.carries
        ]


def _is_array(node: Node) -> bool:
    return node.dtype is None


def _has_exact_reciprocal(value: np.floating) -> bool:
    """Whether `value` is a power of two whose reciprocal is a normal number."""
    mantissa, exponent = np.frexp(value)
    return bool(abs(mantissa) == 0.5 and abs(exponent) < np.finfo(value.dtype).maxexp - 2)
