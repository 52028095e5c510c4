"""The GPU target without a GPU: its LLVM IR runs on CPU threads, and its PTX is assembled."""

import ctypes
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jopt
from jopt.kernel import compiler, cpu_runtime, cuda

BLOCK_SIZE, WARP_SIZE = cuda.BLOCK_SIZE, 32


def emulate_launch(source, block_count, arrays):
    """Run each thread of a block on a thread of its own, which synchronizes in Python."""
    position, votes = threading.local(), np.zeros((BLOCK_SIZE // WARP_SIZE, WARP_SIZE), np.uint32)
    block_barrier = threading.Barrier(BLOCK_SIZE)
    warp_barriers = [threading.Barrier(WARP_SIZE) for _ in votes]

    def vote(_, condition):
        warp, lane = divmod(position.thread, WARP_SIZE)
        votes[warp, lane] = (condition & 1) << lane
        warp_barriers[warp].wait()
        result = int(votes[warp].sum())
        warp_barriers[warp].wait()
        return result

    word = ctypes.c_uint32
    intrinsics = {
        "read.ptx.sreg.tid.x": ctypes.CFUNCTYPE(word)(lambda: position.thread),
        "read.ptx.sreg.ctaid.x": ctypes.CFUNCTYPE(word)(lambda: position.block),
        "barrier0": ctypes.CFUNCTYPE(word)(block_barrier.wait),
        "vote.ballot.sync": ctypes.CFUNCTYPE(word, word, word)(vote),
    }
    source = source.replace("ptx_kernel", "").replace("@llvm.nvvm.", "@")
    builder = llvm.JITLibraryBuilder().add_object_img(cpu_runtime.compile_object(source))
    for name, function in intrinsics.items():
        builder.import_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
    library = cpu_runtime._link(builder, "jopt_kernel")
    kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))(library["jopt_kernel"])

    def run_thread(block, thread):
        position.block, position.thread = block, thread
        kernel(*(array.ctypes.data for array in arrays))

    with ThreadPoolExecutor(BLOCK_SIZE) as executor:
        for block in range(block_count):
            list(executor.map(run_thread, [block] * BLOCK_SIZE, range(BLOCK_SIZE)))


@pytest.fixture
def emulated_gpu(monkeypatch):
    def launch(source, block_count, operands, result_types):
        def run(*operands):
            results = [np.zeros(t.shape, t.dtype) for t in result_types]
            emulate_launch(
                source, block_count, [*(np.array(a, order="C") for a in operands), *results]
            )
            return results

        return jax.pure_callback(run, result_types, *operands)

    monkeypatch.setattr(compiler, "_TARGETS", dict.fromkeys(["cpu", "cuda"], cuda.compile_for_cuda))
    monkeypatch.setattr(cuda, "_compile_ptx", lambda source: source)
    monkeypatch.setattr(cuda, "_launch", launch)
    monkeypatch.setattr(cuda, "_MAX_WARP_COUNT", 4)  # so that threads take several elements
    monkeypatch.setattr(cuda, "_MAX_LOCAL_BYTES", 1024)  # so that long inputs are interleaved


def fit_peak(y, backend):
    def model(t, p):
        return p[0] * jnp.exp(-p[1] * t**2) + p[2] * jnp.cos(t)

    return jopt.curve_fit(model, np.linspace(-2, 2, len(y)), y, [1, 1, 0], backend=backend)


@pytest.mark.parametrize("sample_count", [20, pytest.param(150, marks=pytest.mark.slow)])
def test_emulated_gpu_kernel_matches_xla(emulated_gpu, sample_count):
    """Exact data has a parameter of zero and needs the recovery stage. One element is invalid."""
    rng, t = np.random.default_rng(0), np.linspace(-2, 2, sample_count)
    y = 2 * np.exp(-(t**2) / 2) + rng.choice([0, 0.05], (301, 1)) * rng.normal(size=(301, t.size))
    y[7, 0] = np.nan
    actual, expected = (jax.vmap(lambda y, b=b: fit_peak(y, b))(y) for b in ("kernel", "xla"))
    assert_array_equal(actual.status, expected.status)
    assert actual.converged.sum() == 300
    assert_allclose(actual.x, expected.x, 1e-7, 1e-9)
    assert_allclose(actual.stderr, expected.stderr, 1e-6, 1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ptx_assembles_with_a_bounded_stack(dtype, monkeypatch, tmp_path):
    try:
        files = metadata.files("nvidia-cuda-nvcc")
    except metadata.PackageNotFoundError:
        pytest.skip("nvidia-cuda-nvcc, which has the PTX assembler, is not installed")
    assembler = next(file.locate() for file in files if file.stem == "ptxas")
    launch, kernels = cuda._launch, []
    monkeypatch.setattr(
        cuda, "_launch", lambda ptx, *args: kernels.append(ptx) or launch(ptx, *args)
    )

    def solve(a):
        return jopt.root(lambda x: jnp.sin(x) + x**1.5 - a, jnp.ones(2, dtype), backend="kernel").x

    traced = jax.jit(jax.vmap(solve)).trace(jax.ShapeDtypeStruct((1000, 2), dtype))
    assert "xla.gpu.ptx" in traced.lower(lowering_platforms=("cuda",)).as_text()
    (tmp_path / "kernel.ptx").write_text(kernels[0])
    command = [assembler, "-arch=sm_90", "--verbose", "kernel.ptx"]
    report = subprocess.run(
        command, cwd=tmp_path, check=True, capture_output=True, text=True
    ).stderr
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", report))) < 8192
