"""`jopt.batched` on curve fits: over all CPU cores, and streamed from a file.

python -m benchmarks.scale [fits]
"""

import multiprocessing
import os
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jopt
from benchmarks.harness import format_table, measure_median_seconds, time_call
from benchmarks.workloads import fits

_BLOCK_SIZE = 100_000


def fit_peak(y):
    model, t, p0 = fits.MODELS["peak"]
    result = jopt.curve_fit(partial(model, jnp), t, y, p0)
    return result.x, result.converged


def get_peak_bytes():
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


def measure_rows(fit_count):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", os.cpu_count())
    block = fits.generate_samples("peak", _BLOCK_SIZE)[1]
    mesh = jax.make_mesh((os.cpu_count(),), ("batch",), devices=jax.devices("cpu"))
    implementations = {
        "`jit(vmap)`, 10⁵ in memory": (jax.jit(jax.vmap(fit_peak)), jnp.array(block)),
        "`batched`": (jopt.batched(fit_peak), block),
        f"`batched` over {mesh.size} CPU devices": (jopt.batched(fit_peak, mesh=mesh), block),
    }
    for f, y in implementations.values():
        time_call(f, [y])
    # Interleave the runs, so that a drift in the machine's speed affects all equally.
    times = [
        [measure_median_seconds(f, [y], 1) for f, y in implementations.values()] for _ in range(5)
    ]
    rates = dict(zip(implementations, _BLOCK_SIZE / np.median(times, axis=0), strict=True))

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "samples")
        with path.open("wb") as file:
            for _ in range(fit_count // _BLOCK_SIZE):
                block.tofile(file)
        samples = np.memmap(path, block.dtype, "r").reshape(-1, block.shape[1])
        seconds, (x, converged) = time_call(implementations["`batched`"][0], [samples])
    extra_bytes = get_peak_bytes() - x.nbytes - converged.nbytes
    name = (
        f"`batched`, {len(x):,} from a file of {samples.nbytes / 1e9:.1f} GB, in "
        f"{extra_bytes / 1e9:.2f} GB beyond the outputs"
    )
    rates[name] = converged.sum() / seconds
    return [{"Form": name, "Fits a second": f"{round(r, -4):,.0f}"} for name, r in rates.items()]


def measure_in_subprocess(fit_count=10**7):
    """A new process can set its device count, and has its own peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure_rows, fit_count).result()


if __name__ == "__main__":
    print(format_table(measure_in_subprocess(*map(int, sys.argv[1:]))))
