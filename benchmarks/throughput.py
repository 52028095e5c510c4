"""Problems solved per second, by family, precision, backend and batch size, on a GPU or the CPU.

Each tolerance is chosen on `DISTINCT_COUNT` problems, and a larger batch repeats those.
Compilation is most of the time on a GPU, so there several processes compile at once. A file lock
gives the device to one of them at a time.
"""

import fcntl
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import harness
from benchmarks.workloads import (
    constrained,
    fits,
    gradients,
    minimization,
    mixtures,
    regression,
    roots,
    sparse,
    sparse_and_logistic,
    spots,
)

DISTINCT_COUNT = 1000
BATCH_SIZES = [DISTINCT_COUNT, 30_000, 10**6]
# A batch size is skipped if its predicted time or its inputs exceed these.
_MAX_CALL_SECONDS, _MAX_INPUT_BYTES = 5, 4e9
# Each process holds a CUDA context, and the one that is timed needs a free core.
_MAX_PROCESS_COUNT = 12
_TIMING_SECONDS = 0.2
_BACKENDS = {"jopt, kernel": "kernel", "jopt, XLA": "xla"}

# Each workload as a function of the batch size, and its fastest JAX library on the CPU.
FAMILIES = {
    "banded systems": (partial(sparse.create_banded_batch_workload, 128), None),
    "nonlinear programs": (partial(constrained.create_nlp_workload, 4), None),
    "QPs": (partial(constrained.create_qp_workload, 5), "qpax i"),
    "bounds": (partial(constrained.create_bounded_workload, 8), "JAXopt L-BFGS-B"),
    "lasso": (partial(regression.create_batch_workload, (40, 10)), "JAXopt FISTA"),
    "logistic lasso": (partial(sparse_and_logistic.create_logistic_batch_workload, (40, 10)), None),
    "EM": (mixtures.create_batch_workload, "gmmx"),
    "Poisson spots": (spots.create_poisson_workload, "Optimistix LM, Cholesky"),
    "spot fits": (partial(fits.create_workload, "spot"), "JAXopt LM"),
    "decay fits": (partial(fits.create_workload, "decay"), "JAXopt LM"),
    "minimization": (partial(minimization.create_workload, "convex", 8), "Optimistix BFGS"),
    "roots": (partial(roots.create_workload, 4), "Optimistix Newton"),
    "fixed points": (partial(roots.create_fixed_point_workload, 4), "Optimistix iteration"),
    "gradients": (gradients.create_root_workload, "Optimistix Newton"),
}


class Job(NamedTuple):
    family: str
    dtype: str
    implementation: str


@contextmanager
def _lock_device(lock_path):
    """The system releases the lock if its process crashes."""
    with open(lock_path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _compile(function, workload, batch_size):
    shapes = [jax.ShapeDtypeStruct((batch_size, *a.shape[1:]), a.dtype) for a in workload.inputs]
    return function.lower(*shapes).compile()


def _select_variant(variants, workload, lock_path):
    """The first that solves nearly all problems, or else the last; compiled, and its fraction."""
    for function in variants:
        compiled = _compile(function, workload, DISTINCT_COUNT)
        with _lock_device(lock_path):
            output = jax.device_get(compiled(*workload.inputs))
        fraction = float(np.mean(workload.is_solved(output)))
        if fraction >= harness.EQUAL_ACCURACY:
            break
    return function, compiled, fraction


def _measure_job(platform, batch_sizes, lock_path, job):
    """One row for each batch size that time and memory allow. It runs in a process of its own."""
    jax.config.update("jax_enable_x64", job.dtype == "float64")
    jax.config.update("jax_default_device", platform)
    workload = FAMILIES[job.family][0](DISTINCT_COUNT, quick=False)
    if backend := _BACKENDS.get(job.implementation):
        variants = [jax.jit(jax.vmap(partial(workload.solve_one, backend=backend)))]
    elif not (variants := workload.libraries.get(job.implementation)):
        return []
    function, first_compiled, fraction = _select_variant(variants, workload, lock_path)
    rows, seconds_per_problem = [], 0
    for batch_size in sorted(batch_sizes):
        input_bytes = sum(a.nbytes for a in workload.inputs) * batch_size / DISTINCT_COUNT
        if seconds_per_problem * batch_size > _MAX_CALL_SECONDS or input_bytes > _MAX_INPUT_BYTES:
            break
        is_compiled = batch_size == DISTINCT_COUNT
        compiled = first_compiled if is_compiled else _compile(function, workload, batch_size)
        try:
            inputs = [a[jnp.arange(batch_size) % DISTINCT_COUNT] for a in workload.inputs]
            with _lock_device(lock_path):
                harness.time_call(compiled, inputs)
                seconds = harness.measure_median_seconds(compiled, inputs, _TIMING_SECONDS)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            break
        seconds_per_problem = seconds / max(batch_size, DISTINCT_COUNT)
        rows.append({"batch": batch_size, "per second": batch_size / seconds, "solved": fraction})
    return rows


def _run_job(measure, job):
    """A job that fails becomes one row with its error, and the others continue."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows = process.submit(measure, job).result()
    except Exception as error:
        rows = [{"error": f"{type(error).__name__}: {error}".splitlines()[0]}]
    for row in rows:
        print(*job, *row.values(), sep=", ", flush=True)
    return [job._asdict() | row for row in rows]


def _add_ratios(rows):
    """jopt's speed over that of the family's library, where that is equally accurate."""
    library_rows = {
        (row["family"], row["dtype"], row["batch"]): row
        for row in rows
        if row["implementation"] not in _BACKENDS and "batch" in row
    }
    for row in rows:
        other = library_rows.get((row["family"], row["dtype"], row.get("batch")))
        if other and other is not row and other["solved"] >= harness.EQUAL_ACCURACY * row["solved"]:
            row["ratio"] = row["per second"] / other["per second"]


def run_suite(platform, matches_name, matches_library, quick, batch_sizes):
    batch_sizes = batch_sizes or ([DISTINCT_COUNT] if quick else BATCH_SIZES)
    jobs = [
        Job(family, dtype, implementation)
        for family, (_, library) in FAMILIES.items()
        if matches_name(family)
        for dtype in ("float32", "float64")
        for implementation in (*_BACKENDS, library)
        if implementation in _BACKENDS or implementation and matches_library(implementation)
    ]
    process_count = 1 if platform == "cpu" else min(os.cpu_count() - 1, _MAX_PROCESS_COUNT) or 1
    with tempfile.NamedTemporaryFile() as lock_file, ThreadPoolExecutor(process_count) as threads:
        measure = partial(_measure_job, platform, batch_sizes, lock_file.name)
        rows = sum(threads.map(partial(_run_job, measure), jobs), [])
    _add_ratios(rows)
    return rows


def plot_rows(rows, path):
    from matplotlib.figure import Figure

    rows = [row for row in rows if "batch" in row]
    families = list(dict.fromkeys(row["family"] for row in rows))
    row_count = max(-(-len(families) // 3), 1)
    figure = Figure((13, 3.4 * row_count), layout="constrained")
    for i, family in enumerate(families):
        axes = figure.add_subplot(row_count, 3, i + 1, title=family)
        family_rows = [row for row in rows if row["family"] == family]
        for k, name in enumerate(dict.fromkeys(row["implementation"] for row in family_rows)):
            for dtype, style in (("float64", "o-"), ("float32", "x--")):
                points = [
                    (row["batch"], row["per second"])
                    for row in family_rows
                    if (row["implementation"], row["dtype"]) == (name, dtype)
                ]
                if points:
                    label = f"{name}, {dtype}"
                    axes.loglog(*np.transpose(points), style, color=f"C{k}", label=label)
        axes.set(xlabel="batch size", ylabel="problems per second")
        axes.legend(fontsize="x-small")
    figure.savefig(path, dpi=90)
