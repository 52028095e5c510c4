"""Measure the rounding error of a function, and find where its derivative has underflowed.

An interpreter perturbs each input and each sum by a pseudo-random rounding error, and forward mode
propagates the perturbations to the output. The result scales with the function and with the units
of x, and includes cancellation that no formula in x, f and their derivatives could reveal.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jopt.linalg.numerics import (
    ROUNDING_MARGIN,
    dot,
    get_epsilon,
    get_underflow_threshold,
    max_norm,
)
from jopt.tracing.cache_key import get_nested_primitives
from jopt.tracing.equations import get_primal_jaxpr, get_primitive_name
from jopt.tracing.sharding import bind_varying, get_varying_axes, mark_varying
from jopt.tracing.traced_function import TracedFunction
from jopt.tracing.traced_jaxpr import OPAQUE_PRIMITIVES

# One row for each sample, repeated along long arrays with a prime period. No entry is near zero,
# so that a value with a single source of error is never underestimated.
_PATTERNS = np.random.default_rng(0).uniform(0.5, 1.5, (3, 1021))
_PATTERNS *= np.random.default_rng(1).choice([-1, 1], _PATTERNS.shape)
# Products only propagate relative errors. In sums, errors can exceed the result.
_SUMS = frozenset({"add", "add_any", "sub", "reduce_sum", "cumsum", "dot_general", "scatter-add"})
# Strictly monotone functions whose computed derivative becomes zero.
SATURATING_PRIMITIVES = frozenset({"exp", "exp2", "expm1", "logistic", "tanh", "erf", "erfc"})
# An operand with more entries than this is not copied.
_LARGE_SIZE = 2**16
_NO_FORWARD_MODE = OPAQUE_PRIMITIVES | {"custom_vjp_call"}

type _Perturb = Callable[[Array, Array], Array]


class InstrumentedValue(NamedTuple):
    value: Any
    errors: Any  # samples of the rounding error of `value`, on a new first axis
    # Pseudo-random sums of the arguments of `SATURATING_PRIMITIVES`, in three rows: where the
    # derivative has underflowed; where it is below √ε, so that other terms can hide it; and
    # elsewhere. Each row has several sums, because the changes in one can cancel.
    saturation: Array


def can_saturate(function: TracedFunction) -> bool:
    return bool(function.program.primitives & SATURATING_PRIMITIVES)


def _is_float(x: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(x).dtype, jnp.floating)


def _lacks_forward_mode(equation: Any) -> bool:
    return bool(_NO_FORWARD_MODE & {get_primitive_name(equation), *get_nested_primitives(equation)})


def _bind(equation: Any, inputs: list[Any], perturb: _Perturb) -> tuple[list[Any], list[Array]]:
    """The outputs of an equation that calls no jaxpr, and its terms of the saturation."""
    primitive, name = equation.primitive, equation.primitive.name

    def bind(*inputs: Any) -> Any:  # a perturbation makes its input vary over the axes of x
        outputs = bind_varying(equation, inputs)
        return outputs if primitive.multiple_results else outputs[0]

    if _lacks_forward_mode(equation):
        inputs = lax.stop_gradient(inputs)
    if primitive.multiple_results:
        return bind(*inputs), []
    if not jax.dtypes.issubdtype(equation.outvars[0].aval.dtype, jnp.floating):
        return [bind(*inputs)], []
    if name in SATURATING_PRIMITIVES:
        argument = jnp.asarray(inputs[0])
        output, slope = jax.jvp(bind, (argument,), (jnp.ones_like(argument),))
        limits = [get_underflow_threshold(slope), get_epsilon(slope) ** 0.5, np.inf]
        slope = jnp.where(jnp.isinf(slope), 0, jnp.abs(slope)).ravel()
        is_below = slope < np.array(limits, slope.dtype)[:, None]
        is_counted = is_below & (slope >= np.array([0, 0, limits[1]], slope.dtype)[:, None])
        terms = jnp.where(is_counted, argument.ravel(), 0)
        return [output], [dot(terms[:, None], make_probe_vectors(slope))]
    if name == "dot_general" and max(map(jnp.size, inputs)) > _LARGE_SIZE:
        # Summing the magnitudes of the terms would copy the matrix, so perturb the other operand.
        index = int(jnp.size(inputs[1]) < jnp.size(inputs[0]))
        if _is_float(inputs[index]):
            inputs[index] = perturb(inputs[index], 2 * lax.stop_gradient(inputs[index]))
        return [bind(*inputs)], []
    output = bind(*inputs)
    if name in _SUMS:
        magnitudes = [jnp.abs(lax.stop_gradient(v)) if _is_float(v) else v for v in inputs]
        output = perturb(output, lax.add(*magnitudes) if name == "sub" else bind(*magnitudes))
    elif name == "convert_element_type" and jax.typeof(inputs[0]).dtype != output.dtype:
        output = perturb(output, lax.stop_gradient(output))
    return [output], []


def _scan(
    equation: Any, inputs: list[Any], evaluate: Callable[..., Any]
) -> tuple[list[Any], Array]:
    parameters = equation.params
    constants, carry, xs = (list(part) for part in parameters["ft_in"].update(inputs).unpack())
    axes = get_varying_axes(inputs)

    def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], Any]:
        outputs, saturation = evaluate(parameters["jaxpr"], [*constants, *carry, *x])
        return mark_varying(outputs[: len(carry)], axes), (outputs[len(carry) :], saturation)

    carry, (ys, saturations) = lax.scan(
        step, mark_varying(carry, axes), xs, parameters["length"], parameters["reverse"]
    )
    return [*carry, *ys], jnp.sum(saturations, axis=0)


def _evaluate(
    perturb: _Perturb, zero: Array, jaxpr: Any, args: Sequence[Any]
) -> tuple[list[Any], Array]:
    """The perturbed outputs of `jaxpr`, and its saturation, which has the type of `zero`."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *args], strict=True))
    evaluate, saturation = partial(_evaluate, perturb, zero), zero

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        name, parameters = get_primitive_name(equation), equation.params
        inputs = [read(variable) for variable in equation.invars]
        if name in ("jit", "remat2", "custom_vjp_call"):
            inner = get_primal_jaxpr(equation) if name == "custom_vjp_call" else parameters["jaxpr"]
            outputs, *terms = evaluate(inner, inputs)
        elif name == "cond" and not parameters.get("branches_platforms"):
            branches = [partial(evaluate, branch) for branch in parameters["branches"]]
            outputs, *terms = lax.switch(inputs[0], branches, inputs[1:])
        elif name == "scan":
            outputs, *terms = _scan(equation, inputs, evaluate)
        else:
            outputs, terms = _bind(equation, inputs, perturb)
        saturation = sum(
            (term.astype(zero.dtype) for term in terms if term is not zero), saturation
        )
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(variable) for variable in jaxpr.outvars], saturation


def _tile(pattern: Any, shape: tuple[int, ...]) -> Array:
    size = int(np.prod(shape))
    return pattern[:size].reshape(shape) if size <= pattern.size else jnp.resize(pattern, shape)


def make_probe_vector(x: Array) -> Array:
    """Pseudo-random numbers of about unit size, one for each entry of x."""
    return mark_varying(jnp.asarray(_tile(_PATTERNS[0], x.shape), x.dtype), get_varying_axes(x))


def make_probe_vectors(x: Array) -> Array:
    """Several independent `make_probe_vector` for a 1-D x, on a new first axis."""
    repeats = -(-x.size // _PATTERNS.shape[1])
    rows = jnp.tile(_PATTERNS[:, : x.size].astype(x.dtype), repeats)[:, : x.size]
    return mark_varying(rows, get_varying_axes(x))


def evaluate_instrumented(
    function: TracedFunction, f: Callable[[Array], Any], x: Array, input_error: Array | float = 1.0
) -> InstrumentedValue:
    """Evaluate `f`, which calls `function`. x itself has `input_error` rounding errors."""
    jaxpr, shapes = jax.make_jaxpr(f, return_shape=True)(x)
    rows = mark_varying(jnp.asarray(_PATTERNS, x.dtype), get_varying_axes(x))

    def evaluate_perturbed(row: Array) -> tuple[list[Array], Array]:
        offsets = itertools.count(step=37)

        def perturb(value: Array, magnitude: Array) -> Array:
            pattern = _tile(row[next(offsets) % (row.size // 2) :], value.shape)
            error = jnp.where(jnp.isfinite(magnitude), magnitude, 0) * get_epsilon(value)
            return value + pattern.astype(value.dtype) * error

        point = perturb(x, lax.stop_gradient(x) * input_error)
        return _evaluate(perturb, jnp.zeros_like(row, shape=(3, len(_PATTERNS))), jaxpr, [point])

    value, jvp, saturation = jax.linearize(
        evaluate_perturbed, jnp.zeros_like(rows[0]), has_aux=True
    )
    jvp = lax.stop_gradient(jvp)  # a caller differentiates only the value and the saturation
    # Under `vmap`, XLA would transpose a large matrix for its products.
    is_large = any(jnp.size(leaf) > _LARGE_SIZE for leaf in jax.tree.leaves(function.operands))
    errors = lax.map(lambda row: jvp(row), rows) if is_large else function.map(jvp, rows)
    errors = [jnp.where(jnp.isfinite(error), error, 0) for error in errors]
    unflatten = partial(jax.tree.unflatten, jax.tree.structure(shapes))
    return InstrumentedValue(unflatten(value), unflatten(errors), saturation)


def sample_rounding_errors(function: TracedFunction, f: Callable[[Array], Any], x: Array) -> Any:
    """Samples of the rounding error of `f(x)`, on a new first axis."""
    return evaluate_instrumented(function, f, x).errors


def detect_saturation(
    function: TracedFunction, f: Callable[[Array], Any], x: Array, tangent: Array
) -> Array:
    """Whether `tangent` changes the argument of a function whose derivative has underflowed."""
    changes = jax.jvp(lambda x: evaluate_instrumented(function, f, x).saturation, (x,), (tangent,))
    return jnp.any(changes[1][0] != 0)


def bound_rounding_error(samples: Array) -> Array:
    """A bound on the rounding error, from samples of it on the first axis."""
    return ROUNDING_MARGIN * max_norm(samples, axis=0)
