"""The compiler's input: a state machine that runs once for each element of a batch."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr

from jopt.kernel.ir import ELEMENT_SCOPE, INDEX, STATE_SCOPE, Buffer, Node
from jopt.kernel.lowering import check_jaxpr, lower_jaxpr
from jopt.kernel.tensor import Builder, Tensor, from_array

#: For each input, for each batch axis, whether the input has that axis. Batch axes come first.
type BatchAxes = tuple[tuple[bool, ...], ...]


class Phase(IntEnum):
    """The transition that a batch element needs next."""

    STEP = 0  # the inner loop
    CHECK = 1  # cheap, and needed whenever an element leaves the inner loop
    RECOVER = 2  # expensive and rare, so elements wait to share it
    DONE = 3


@dataclass(frozen=True, eq=False)
class StateMachine:
    """Jaxprs for one batch element. The outputs are those of this program:

        state = start(inputs)
        while (phase := get_phase(state)) != Phase.DONE:
            state = transitions[phase](inputs, state)
        outputs = finish(inputs, state)

    `get_phase` returns only `DONE` and the keys of `transitions`.
    """

    start: Jaxpr
    transitions: dict[Phase, Jaxpr]
    get_phase: Jaxpr
    finish: Jaxpr

    @property
    def jaxprs(self) -> list[Jaxpr]:
        return [self.start, *self.transitions.values(), self.get_phase, self.finish]


class Write(NamedTuple):
    """An assignment of a scalar at `offset`, or of a whole array."""

    target: Buffer
    offset: int
    value: Node


class Stage(NamedTuple):
    """One jaxpr of a state machine as a graph: what it assigns, and the next phase."""

    writes: list[Write]
    phase: Node

    @property
    def roots(self) -> list[Node]:
        return [*(write.value for write in self.writes), self.phase]


class LoweredMachine(NamedTuple):
    inputs: list[Buffer]
    state: list[Buffer]
    outputs: list[Buffer]
    stages: dict[str, Stage]


def lower_machine(
    machine: StateMachine, batch_axes: BatchAxes, platform: str, unroll_limits: tuple[int, int]
) -> LoweredMachine:
    """`unroll_limits` holds the longest unrolled axis of the frequent stages, and of `RECOVER`."""
    for jaxpr in machine.jaxprs:
        check_jaxpr(jaxpr)
    builder = Builder(platform, unroll_limits[0])

    def declare(avals: list[Any], scopes: Iterable[int]) -> dict[Buffer, Tensor]:
        buffers = [Buffer(a.dtype, a.size, s) for a, s in zip(avals, scopes, strict=False)]
        return {
            buffer: from_array(builder, aval.shape, builder.create_array(buffer))
            for buffer, aval in zip(buffers, avals, strict=True)
        }

    inputs = declare(machine.start.in_avals, [ELEMENT_SCOPE * any(axes) for axes in batch_axes])
    state = declare(machine.start.out_avals, itertools.repeat(STATE_SCOPE))
    outputs = declare(machine.finish.out_avals, itertools.repeat(STATE_SCOPE))

    def lower_stage(
        jaxpr: Jaxpr, operands: dict[Buffer, Tensor], targets: dict[Buffer, Tensor]
    ) -> Stage:
        results = lower_jaxpr(builder, jaxpr, list(operands.values()))
        writes = []
        for (buffer, old), new in zip(targets.items(), results, strict=True):
            if new is not old:
                writes += [Write(buffer, *pair) for pair in enumerate(new.flatten())]
        if targets is outputs:
            return Stage(writes, builder.constant(Phase.DONE, INDEX))
        return Stage(writes, lower_jaxpr(builder, machine.get_phase, results)[0].get(()))

    stages = {
        "start": lower_stage(machine.start, inputs, state),
        "finish": lower_stage(machine.finish, inputs | state, outputs),
    }
    for phase, jaxpr in sorted(machine.transitions.items()):
        builder.unroll_limit = unroll_limits[phase == Phase.RECOVER]
        stages[phase.name.lower()] = lower_stage(jaxpr, inputs | state, state)
    return LoweredMachine(list(inputs), list(state), list(outputs), stages)
