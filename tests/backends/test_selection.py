import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jopt
from jopt.kernel import compiler
from tests import contract


def fit_decay(y, **options):
    t = np.linspace(0, 4, y.shape[-1])
    return jopt.curve_fit(lambda t, p: p[0] * jnp.exp(-p[1] * t), t, y, [1.0, 2.0], **options)


def solve_with_fft(a, **options):
    return jopt.root(lambda x: jnp.fft.fft(x).real[0] + x - a, jnp.zeros(2), **options)


@pytest.mark.parametrize("case", ["curve_fit", "bracketed_root", "minimize-bounded-InteriorPoint"])
def test_explain_backend_small_problem_reports_kernel(case):
    choices = jopt.explain_backend(
        jax.vmap(lambda theta: contract.solve(case, theta).x), jnp.ones(9)
    )
    assert choices and {choice.backend for choice in choices} == {"kernel"}


@pytest.mark.parametrize(
    "solve, reason",
    [
        (lambda: fit_decay(jnp.ones(9), backend="xla"), 'backend="xla"'),
        (lambda: fit_decay(jnp.ones(9), progress=True), "progress bar"),
        (lambda: fit_decay(jnp.ones(10**5)), "XLA is faster"),
        (lambda: solve_with_fft(1.0), "has no lowering"),
        (lambda: jopt.root(lambda x: x * jnp.abs(1 + 2j) - 1, 0.0), "type complex"),
        (lambda: jopt.root(lambda x: jax.debug.print("{}", x) or x, 1.0), "side effects"),
    ],
)
def test_explain_backend_xla_reports_reason(solve, reason):
    choice = jopt.explain_backend(solve)[0]
    assert choice.backend == "xla" and reason in choice.reason


def test_unsupported_primitive_runs_on_xla_unless_kernel_is_required():
    assert_allclose(solve_with_fft(3.0).check().x, [1, 1])
    with pytest.raises(ValueError, match='backend="kernel" cannot run root: .* has no lowering'):
        solve_with_fft(3.0, backend="kernel")


def test_unknown_backend_raises_with_received_value():
    with pytest.raises(ValueError, match="backend must be .* got 'llvm'"):
        solve_with_fft(3.0, backend="llvm")


def test_oversized_kernel_is_refused_before_code_generation(monkeypatch):
    monkeypatch.setattr(compiler, "MAX_OPERATION_COUNT", 100)
    monkeypatch.setattr(compiler, "_TARGETS", dict.fromkeys(["cpu", "cuda"]))
    choice = jopt.explain_backend(fit_decay, jnp.ones(11))[0]
    assert choice.backend == "xla" and "operations, above 100" in choice.reason


def test_kernel_size_does_not_grow_with_sample_count_or_batch_size():
    def measure_program_size(*shape):
        lowered = jax.jit(jax.vmap(lambda y: jopt.least_squares(compute_residuals, 1.0, (y,)).x))
        return len(lowered.lower(jax.ShapeDtypeStruct(shape, float)).as_text())

    def compute_residuals(rate, y):
        return jnp.exp(-rate * jnp.arange(len(y))) - y

    assert measure_program_size(10**5, 10_000) < 1.2 * measure_program_size(10, 200)


@pytest.mark.slow
def test_export_contains_no_kernel():
    solve = jax.jit(lambda a: jopt.root(lambda x: x**3 - a, 1.0).x)
    exported = jax.export.export(solve, platforms=["cpu", "cuda"])(8.0)
    assert "jopt_kernel" not in exported.mlir_module()
    assert_allclose(exported.call(8.0), 2)


def test_disable_jit_solves():
    with jax.disable_jit():
        assert_allclose(jopt.root(lambda x: x**3 - 8, 1.0).check().x, 2)
