"""Compare native kernels with XLA on random small programs.

Usage: python -m benchmarks.kernel_fuzz [--count 1000] [--seed 0]

Values stay multiples of 1/4 below 64 in magnitude, so arithmetic is exact in any order, and the two
backends must agree exactly. `tests/kernel` checks the rounding of each mathematical function.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jopt.backends.dispatch import map_function
from jopt.backends.program import Settings

# Lengths on both sides of the compiler's limits for unrolling and for blocked sums.
EXTENTS = [1, 2, 3, 4, 5, 7, 12, 13, 25, 33, 150]
MAX_SIZE = 700
OPERATIONS = []


def run_kernel(function, *args):
    """`function(*args)` as a native kernel. It works under `jax.vmap`."""
    settings = Settings("test", "kernel", element_size=1, unknown_count=1, is_dense=False)
    return jax.jit(lambda *a: map_function(lambda inputs: function(*inputs), a, settings))(*args)


def register(operation):
    """An operation takes a generator, a matrix, another matrix and the remaining nesting depth."""
    OPERATIONS.append(operation)
    return operation


def quantize(x):
    """A multiple of 1/4 below 64 in magnitude. Non-finite values stay as they are."""
    return jnp.where(jnp.isfinite(x), jnp.floor(4 * x) / 4 - 64 * jnp.round(x / 64), x)


def to_integer(x):
    return jnp.nan_to_num(x, posinf=99, neginf=-99).astype(jnp.int32)


def draw_extent(rng, limit=MAX_SIZE):
    return int(rng.choice([n for n in EXTENTS if n <= limit]))


@register
def combine_elements(rng, a, b, depth):
    function = rng.choice([jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum, jnp.fmod])
    shape = tuple(extent if rng.random() < 0.7 else 1 for extent in a.shape)
    return function(a, jnp.resize(b, shape))


@register
def select_elements(rng, a, b, depth):
    return jnp.where(a > jnp.resize(b, a.shape), a, jnp.arange(a.shape[1], dtype=a.dtype))


@register
def rearrange(rng, a, b, depth):
    divisor = rng.choice([n for n in range(1, a.size + 1) if a.size % n == 0])
    options = [a.T, a[::-1], a.reshape(divisor, -1), a.T.reshape(-1, divisor), jnp.roll(a, 2, 1)]
    return options[rng.integers(len(options))]


@register
def take_slice(rng, a, b, depth):
    return a[rng.integers(len(a)) :: rng.integers(1, 4), : rng.integers(a.shape[1]) + 1]


@register
def concatenate(rng, a, b, depth):
    parts = [jnp.resize(b, (rng.integers(1, 3), a.shape[1])) + i for i in range(rng.integers(1, 7))]
    return jnp.concatenate([a, *parts]) if rng.random() < 0.8 else jnp.tile(a, (1, 2))


@register
def pad(rng, a, b, depth):
    config = [
        (rng.integers(-1 if n > 1 else 0, 3), rng.integers(3), rng.integers(2)) for n in a.shape
    ]
    return lax.pad(a, b[0, 0], config)


@register
def reduce_axis(rng, a, b, depth):
    function = rng.choice([jnp.sum, jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.any])
    result = function(a, axis=rng.choice([0, 1, None]), keepdims=True).astype(a.dtype)
    return result if rng.random() < 0.5 else a - result


@register
def multiply_matrices(rng, a, b, depth):
    return a @ jnp.resize(b, (a.shape[1], draw_extent(rng, 33))) if rng.random() < 0.7 else a @ a.T


@register
def accumulate(rng, a, b, depth):
    function = rng.choice([lax.cumsum, lax.cummax, lax.cummin])
    return function(jnp.nan_to_num(a, posinf=1, neginf=1), int(rng.integers(2)), rng.random() < 0.5)


@register
def sort(rng, a, b, depth):
    return jnp.sort(a[:, :33], axis=1)


@register
def gather(rng, a, b, depth):
    mode, indices = rng.choice(["clip", "fill"]), to_integer(b.ravel()[: draw_extent(rng)])
    if rng.random() < 0.5:
        return a.at[indices].get(mode=mode, fill_value=7)
    return jnp.take_along_axis(a, jnp.resize(indices, a.shape), 1, mode=mode)


@register
def scatter(rng, a, b, depth):
    method, mode = rng.choice(["add", "max", "set"]), rng.choice(["clip", "drop"])
    indices = to_integer(b.ravel()[: 1 if method == "set" else draw_extent(rng, 25)])
    return getattr(a.at[indices], method)(jnp.resize(b, (len(indices), a.shape[1])), mode=mode)


@register
def update_window(rng, a, b, depth):
    shape, starts = [rng.integers(n) + 1 for n in a.shape], to_integer(jnp.resize(b, 2))
    window = lax.dynamic_slice(a, starts, shape)
    return window if rng.random() < 0.5 else lax.dynamic_update_slice(a, -window, starts[::-1])


@register
def divide_integers(rng, a, b, depth):
    function = rng.choice([lax.div, lax.rem, lax.shift_right_arithmetic, lax.bitwise_xor])
    return function(to_integer(a), to_integer(jnp.resize(b, a.shape) / 8)).astype(a.dtype)


def create_body(rng, shape, depth):
    """A random function of two matrices, with a result of this shape."""
    seed = rng.integers(2**32)
    return lambda a, b: jnp.resize(evaluate_program(seed, [a, b], 2, depth - 1)[-1], shape)


@register
def branch(rng, a, b, depth):
    branches = [create_body(rng, a.shape, depth) for _ in range(rng.integers(2, 4))]
    return lax.switch(to_integer(b[0, 0]) % 3, branches, a, b)


@register
def loop(rng, a, b, depth):
    body, limit = create_body(rng, a.shape, depth), to_integer(b[0, 0]) % 4

    def iterate(carry):
        count, first, second = carry
        return count + 1, body(second, b), first

    return lax.while_loop(lambda carry: carry[0] < limit, iterate, (0, a, -a))[1]


@register
def scan(rng, a, b, depth):
    body = create_body(rng, b[:4].shape, depth)

    def step(carry, row):
        return body(carry, row[None]), row + carry[0, 0]

    final, rows = lax.scan(step, b[:4], a, reverse=bool(rng.random() < 0.5))
    return rows + final[0, 0]


def evaluate_program(seed, values, length, depth=2):
    """Append `length` results to `values`, each of two earlier matrices."""
    rng, values = np.random.default_rng(seed), list(values)
    operations = [op for op in OPERATIONS if depth or op not in (branch, loop, scan)]
    for _ in range(length):
        a, b = values[-1 - rng.integers(2)], values[rng.integers(len(values))]
        result = rng.choice(operations)(rng, a, b, depth)
        values.append(quantize(result[: max(MAX_SIZE // result.shape[1], 1), :MAX_SIZE]))
    return values


def check_program(seed):
    """Raise an AssertionError if the backends disagree on the program and inputs of this seed."""
    rng = np.random.default_rng(seed)
    dtype, batch_size = rng.choice([np.float32, np.float64]), rng.integers(1, 20)
    in_axes = (0, rng.choice([0, None]), None)
    inputs = []
    for axis in in_axes:
        rows = draw_extent(rng)
        shape = (batch_size,) * (axis == 0) + (rows, draw_extent(rng, MAX_SIZE // rows))
        values = rng.integers(-32, 32, shape) / 4
        special = rng.choice([np.nan, np.inf, -np.inf], shape)
        inputs.append(
            np.where(rng.random(shape) < rng.choice([0, 0, 0.01]), special, values).astype(dtype)
        )
    length = rng.integers(2, 9)

    def program(*matrices):
        return evaluate_program(seed, matrices[::-1], length)[-3:]

    def run_each(*inputs):
        """One element at a time, since `vmap` would rewrite the reference's control flow."""

        def run(i):
            return program(
                *(a if axis is None else a[i] for a, axis in zip(inputs, in_axes, strict=True))
            )

        return lax.map(run, jnp.arange(batch_size))

    if batch_size < 4:
        actual = run_kernel(run_each, *inputs)
    else:
        actual = jax.vmap(lambda *a: run_kernel(program, *a), in_axes)(*inputs)
    for computed, expected in zip(actual, jax.jit(run_each)(*inputs), strict=True):
        np.testing.assert_array_equal(computed, expected, f"seed {seed}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernel_fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="the number of programs")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first program")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    failure_count = refusal_count = 0
    for seed in range(options.seed, options.seed + options.count):
        try:
            check_program(seed)
        except AssertionError as error:
            failure_count += 1
            print(error, flush=True)
        except ValueError as error:
            if 'backend="kernel"' not in str(error):
                raise
            refusal_count += 1
            print(f"seed {seed}: {error}", flush=True)
        jax.clear_caches()
    print(f"{options.count} programs: {failure_count} differ, {refusal_count} refused")
    return int(failure_count > 0)


if __name__ == "__main__":
    raise SystemExit(main())
