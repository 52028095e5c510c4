"""Measure the published tables into `results.json`, then write the manual's tables and plot.

python -m benchmarks.publish [a regex of "table:entry" names]

The entries that do not match keep their stored results. A pattern of "^$" only writes the manual.
"""

import json
import re
import sys
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np

from benchmarks import (
    accuracy,
    differences,
    fit_robustness,
    harness,
    interfaces,
    scale,
    verification_rate,
)
from benchmarks.workloads import WORKLOADS
from reference_problems import fit_models

RESULTS_PATH = Path(__file__).with_name("results.json")
DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"

_FITS = "fit/(?!.*noise)"
# For each table of speeds: regexes of its workloads, and of the libraries that run beside jopt.
# `python -m benchmarks` runs the other workloads and libraries too.
SPEED_TABLES = {
    "batches": {
        _FITS: "Gauss-Newton|JAXopt",
        "fit/peak/noise": "Gauss-Newton|JAXopt",
        "poisson/spot": "",
        "minimize/.*/(2|8|32)$": "Optimistix BFGS",
        "root/|fixed-point/": "Optimistix",
        r"qp/\d+$|qp/5/grad": "qpax i",
        "nlp/4|bounded/8": "SciPy|JAXopt",
        "grad/": "Optimistix (?!LM)",
    },
    "float32": {f"{_FITS}[^/]+$": "Gauss-Newton|JAXopt"},
    "single": {"single/(fit|.*/2$|convex/200|root/200)": "Optimistix (?!LM)", "eager/": ""},
    "large": {"large/(logistic|fixed-point/1e4)": "Optax|JAXopt iteration"},
    "sparse": {"sparse/|control/|sparse-qp/": ""},
    "models": {
        r"em/(steps/\w+/\d+$|fit/20000x4|bootstrap)": "",
        "lasso/(leukemia/100|500x5000|(20000x200|200000x100)/100|path/20000x|batch/100x20)": "",
        "lasso/(cross_validation/20000x|batch/50x100)": "scikit-learn",
        "lasso/(sparse/.*/10$|logistic/path)": "skglm",
        "lasso/logistic/batch": "skglm|liblinear",
    },
}


def _measure_speed(name, libraries, uses_float64):
    with jax.enable_x64(uses_float64):
        workload = WORKLOADS[name](False)
        del workload.jopt[1:]
        workload.components.clear()
        own, *others = harness.run_workload(
            name, workload, re.compile(libraries).search, 0.5, measures_library_memory=False
        )
    accurate = [row for row in others if row["solved"] >= harness.EQUAL_ACCURACY * own["solved"]]
    # If no library is as accurate, show the one that comes closest.
    other = min(accurate or others, key=lambda row: row["warm ms"] if accurate else -row["solved"])
    return [
        {
            "Workload": name,
            "jopt, ms": own["warm ms"],
            "Fastest other library": other["implementation"],
            "Its ms": other["warm ms"],
            "Ratio": own["ratio"],
            "Solved": f"{own['solved']:.0%} / {other['solved']:.0%}",
            "First call, s": f"{own['first s']:.2g} / {other['first s']:.2g}",
            "jopt, MB": own["peak MB"],
        }
    ]


def _measure_accuracy(name):
    rows = accuracy.run_suite(re.compile(f"^{name}").search, lambda _: True)
    return [
        {
            "Test set": row["test set"],
            "Implementation": row["implementation"],
            "Solved": f"{row['solved']} of {row['runs']}",
            "False successes": row["false successes"],
        }
        | ({"Mean digits": row["mean digits"]} if "mean digits" in row else {})
        for row in rows
    ]


def list_entries():
    """Yield the table, the name and the function that returns the rows, for each entry."""
    for table, libraries_by_workload in SPEED_TABLES.items():
        for pattern, libraries in libraries_by_workload.items():
            for name in filter(re.compile(pattern).match, WORKLOADS):
                yield table, name, partial(_measure_speed, name, libraries, table != "float32")
    for name in interfaces.CALLS:
        yield "interfaces", name, partial(interfaces.measure_call, name)
    yield "scale", "peak", scale.measure_in_subprocess
    for name in fit_models.MODELS:
        yield (
            "naive-starts",
            name,
            lambda name=name: [fit_robustness.compare_with_scipy(name, 2000)],
        )
    for name in verification_rate.FAMILIES:
        yield "verification", name, lambda name=name: [verification_rate.measure_family(name)]
    for name in ("NIST", "MGH"):
        yield "accuracy", name, partial(_measure_accuracy, name)
    for name in accuracy.constrained_accuracy.SWEEPS:
        yield "constrained-accuracy", name, partial(_measure_accuracy, name)
    yield (
        "differences",
        "gradient",
        partial(differences.run_suite, DOCS_DIRECTORY / "step-size.png"),
    )


def collect_tables(results):
    tables = {}
    for table, name, _ in list_entries():
        tables.setdefault(table, []).extend(results["tables"].get(table, {}).get(name, []))
    return tables


def insert_tables(text, tables):
    """Replace what follows each `<!-- table: name -->`, up to `<!-- end -->`."""
    for name, rows in tables.items():
        if rows:
            content = f"<!-- table: {name} -->\n\n{harness.format_table(rows)}\n\n<!-- end -->"
            text = re.sub(rf"(?s)<!-- table: {name} -->.*?<!-- end -->", content, text)
    return text


def plot_throughput(rows, path):
    """One workload of each family, by the batch sizes that benchmarks.md states."""
    from matplotlib.figure import Figure

    families = {
        "fit/peak": ("Peak fits", 32_768),
        "minimize/convex/8": ("Minima, 8 unknowns", 4096),
        "root/4": ("Systems, 4 unknowns", 32_768),
        "root/1": ("Scalar roots", 32_768),
        "qp/10": ("QPs, 10 unknowns", 4096),
        "grad/fit": ("Gradients of fits", 32_768),
    }
    rows = [row for row in rows if row["Workload"] in families]
    figure = Figure((7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for i, row in enumerate(rows):
        rates = families[row["Workload"]][1] * 1e3 / np.array([row["jopt, ms"], row["Its ms"]])
        bars = axes.barh([i - 0.2, i + 0.2], rates, 0.38, color=["#2458b3", "#b0b6bf"], log=True)
        labels = f"jopt, {row['Ratio']:.2g}×", row["Fastest other library"]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [families[row["Workload"]][0] for row in rows])
    axes.set(xlabel="problems per second: two CPU cores, float64", xlim=(1e3, 2e8))
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)


def main(pattern=""):
    jax.config.update("jax_enable_x64", True)
    results = json.loads(RESULTS_PATH.read_text())
    for table, name, measure in list_entries():
        if re.search(pattern, f"{table}:{name}"):
            print(f"{table}:{name} ...", flush=True)
            with warnings.catch_warnings(action="ignore"):
                results["tables"].setdefault(table, {})[name] = list(measure())
            results["environment"] = harness.describe_environment(jax.devices()[0])
            RESULTS_PATH.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    tables, page = collect_tables(results), DOCS_DIRECTORY / "benchmarks.md"
    page.write_text(insert_tables(page.read_text(), tables))
    plot_throughput(tables["batches"], DOCS_DIRECTORY / "throughput.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
