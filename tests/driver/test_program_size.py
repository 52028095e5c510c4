"""The size of a traced solve determines its compile time."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

import jopt


def count_primitives(jaxpr):
    """In all nested jaxprs, those inside the solve's own primitive included."""
    counts = Counter(equation.primitive.name for equation in jaxpr.eqns)
    for equation in jaxpr.eqns:
        program = equation.params.get("program")
        for inner in program.machine.jaxprs if program else core.jaxprs_in_params(equation.params):
            counts += count_primitives(inner)
    return counts


def test_curve_fit_trace_stays_within_limits():
    t = np.linspace(0, 4, 30, dtype=np.float32)

    def fit(y):
        return jopt.curve_fit(lambda t, p: p[0] * jnp.exp(-p[1] * t) + p[2], t, y, t[1:4])

    counts = count_primitives(jax.make_jaxpr(fit)(t))
    # The step, verification, the candidates of recovery, and the covariance each call the model.
    assert counts["exp"] == 4 and counts.total() <= 2600
    without_covariance = partial_eval.dce_jaxpr(jax.make_jaxpr(lambda y: fit(y).x)(t), [True])[0]
    counts = count_primitives(without_covariance)
    assert counts["exp"] == 3 and counts.total() <= 2250
