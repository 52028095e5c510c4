"""Run jopt and the comparison libraries, and print a table."""

import argparse
import json
import os
import re
from pathlib import Path

import jax

from benchmarks import accuracy, differences, harness, throughput
from benchmarks.workloads import WORKLOADS


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex of workload names")
    parser.add_argument("--sides", default="", help="a regex of comparison libraries")
    parser.add_argument("--accuracy", action="store_true", help="run the accuracy test sets")
    parser.add_argument("--differences", action="store_true", help="compare finite differences")
    parser.add_argument("--device", choices=["cpu", "gpu"], help="run the throughput suite")
    parser.add_argument("--batches", type=int, nargs="+", help="throughput batch sizes")
    parser.add_argument("--quick", action="store_true", help="small batches and few repeats")
    parser.add_argument("--float32", action="store_true", help="run the workloads in float32")
    parser.add_argument("--list", action="store_true", help="print the workload names")
    parser.add_argument("--json", type=Path, default=Path("benchmark-results/latest.json"))
    options = parser.parse_args()
    if options.list:
        return print("\n".join(WORKLOADS))
    jax.config.update("jax_enable_x64", not options.float32)
    matches_name = re.compile(options.pattern).search
    matches_library = re.compile(options.sides).search
    # The throughput suite's processes share the device with this one.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    try:
        device = jax.devices(options.device)[0]
    except RuntimeError:
        raise SystemExit(
            'JAX finds no GPU. If there is one, install ".[cuda]"; if not, use --device cpu.'
        ) from None
    print(harness.describe_environment(device))

    rows = []
    options.json.parent.mkdir(parents=True, exist_ok=True)
    if options.device:
        rows += throughput.run_suite(
            options.device, matches_name, matches_library, options.quick, options.batches
        )
        throughput.plot_rows(rows, options.json.with_suffix(".png"))
    elif options.differences:
        rows += differences.run_suite(options.json.with_name("step-size.png"))
    elif options.accuracy:
        rows += accuracy.run_suite(matches_name, matches_library)
    else:
        for name in filter(matches_name, WORKLOADS):
            print(f"{name} ...", flush=True)
            workload = WORKLOADS[name](options.quick)
            rows += harness.run_workload(
                name, workload, matches_library, 0.05 if options.quick else 1.0
            )
    if not rows:
        parser.error(f"nothing matches {options.pattern!r}; see --list")
    print(harness.format_table(rows))
    options.json.with_suffix(".md").write_text(harness.format_table(rows) + "\n")
    options.json.write_text(
        json.dumps(harness.describe_environment(device) | {"rows": rows}, indent=1)
    )


if __name__ == "__main__":
    main()
