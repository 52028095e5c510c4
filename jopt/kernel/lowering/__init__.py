"""From a jaxpr to the intermediate representation. Importing a module registers its rules."""

from jopt.kernel.lowering import (  # noqa: F401
    control_flow,
    elementwise,
    indexing,
    linalg,
    reductions,
    shapes,
)
from jopt.kernel.lowering.interpreter import check_jaxpr, lower_jaxpr, register_rule

__all__ = ["check_jaxpr", "lower_jaxpr", "register_rule"]
