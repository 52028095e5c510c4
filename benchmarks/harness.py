"""Time each implementation of a workload, and verify its results independently of its status."""

import os
import platform
import re
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import jax
import numpy as np

# A comparison library counts as equally accurate if it solves this fraction of what jopt solves.
EQUAL_ACCURACY = 0.99
PACKAGES = ["jax", "jaxlib", "equinox", "optax", "llvmlite", "scipy", "numpy", "scikit-learn"]
PACKAGES += ["optimistix", "jaxopt", "qpax", "piqp", "slsqp-jax", "gmmx", "skglm"]
PACKAGES += ["feral-solver", "casadi"]


@dataclass
class Workload:
    """An implementation is a list of functions of `inputs`, from loose to tight tolerances."""

    inputs: tuple
    is_solved: Callable  # maps an implementation's output to a boolean for each problem
    jopt: list[Callable]  # the defaults, optionally followed by a list of tolerances
    libraries: dict[str, list[Callable]] = field(default_factory=dict)
    # Parts of jopt's work, such as the forward pass, each reported as a fraction of its time.
    components: dict[str, Callable] = field(default_factory=dict)
    # jopt on one problem of the batch. It takes the options of a solve as keywords.
    solve_one: Callable | None = None


def describe_environment(device):
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return {
        "device": device.device_kind,
        "processor": model[1] if model else platform.machine(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "versions": {d.name: d.version for d in metadata.distributions() if d.name in PACKAGES},
    }


def time_call(function, inputs):
    """The duration of one call in seconds, and its output."""
    start = time.perf_counter()
    output = jax.block_until_ready(function(*inputs))
    return time.perf_counter() - start, output


def measure_median_seconds(function, inputs, budget_seconds):
    times = []
    while sum(times) < budget_seconds and len(times) < 1000:
        times.append(time_call(function, inputs)[0])
    return float(np.median(times))


def _measure_peak_bytes(function, inputs):
    """Working memory beyond inputs and outputs: XLA's own count, or Python's allocations."""
    if hasattr(function, "lower"):
        return function.lower(*inputs).compile().memory_analysis().temp_size_in_bytes
    tracemalloc.start()
    function(*inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def select_variant(variants, workload, min_fraction):
    """The first variant that solves `min_fraction` of the problems, or else the last.

    Returns it, the fraction that it solves, and the seconds of its first call.
    """
    for function in variants:
        jax.clear_caches()
        first_seconds, output = time_call(function, workload.inputs)
        fraction = float(np.mean(workload.is_solved(jax.tree.map(np.asarray, output))))
        if fraction >= min_fraction:
            break
    return function, fraction, first_seconds


def measure_installed(libraries, measure):
    """Yield `measure(name, variants)` for each library that is installed."""
    for name, variants in libraries.items():
        try:
            yield measure(name, variants)
        except ModuleNotFoundError as error:
            print(f"  {name} is skipped: {error}")


def run_workload(
    workload_name, workload, matches_library, budget_seconds, measures_library_memory=True
):
    """One row per implementation. jopt's ratio is to the fastest equally accurate library."""

    def measure_ms(function):
        return measure_median_seconds(function, workload.inputs, budget_seconds) * 1e3

    def measure(name, variants, min_fraction):
        function, fraction, first_seconds = select_variant(variants, workload, min_fraction)
        warm_ms = measure_ms(function)
        print(f"  {name}: {warm_ms:.4g} ms, solved {fraction:.3g}", flush=True)
        has_memory = measures_library_memory or name.startswith("jopt")
        return {
            "workload": workload_name,
            "implementation": name,
            "first s": first_seconds,
            "warm ms": warm_ms,
            "solved": fraction,
            "peak MB": _measure_peak_bytes(function, workload.inputs) / 1e6 if has_memory else None,
        }

    default, *variants = workload.jopt
    jopt_rows = [measure("jopt", [default], 0)]
    min_fraction = EQUAL_ACCURACY * jopt_rows[0]["solved"]
    if variants:
        jopt_rows.append(measure("jopt, loosest tol", variants, min_fraction))
    libraries = {name: v for name, v in workload.libraries.items() if matches_library(name)}
    library_rows = list(measure_installed(libraries, lambda *a: measure(*a, min_fraction)))
    times = [row["warm ms"] for row in library_rows if row["solved"] >= min_fraction]
    for row in jopt_rows:
        row["ratio"] = min(times) / row["warm ms"] if times else None
    for name, function in workload.components.items():
        time_call(function, workload.inputs)
        jopt_rows[0][f"{name} fraction"] = measure_ms(function) / jopt_rows[0]["warm ms"]
    return jopt_rows + library_rows


def format_table(rows):
    """Format a list of dicts as a Markdown table."""
    columns = list(dict.fromkeys(key for row in rows for key in row))

    def format_cell(value):
        if isinstance(value, float):
            return f"{value:.0f}" if value >= 1000 else f"{value:.3g}"
        return "" if value is None else str(value)

    cells = [columns] + [[format_cell(row.get(c)) for c in columns] for row in rows]
    widths = [min(max(len(line[i]) for line in cells), 32) for i in range(len(columns))]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)
