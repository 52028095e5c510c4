import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from numpy.testing import assert_allclose

from examples import bilevel_penalties, deep_equilibrium, demo

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_demo_fits_converge_and_gradient_matches_finite_differences(capsys):
    fits, gradient, difference = demo.main()
    assert fits.converged.mean() > 0.98
    assert_allclose(gradient, difference, 1e-3)
    output = capsys.readouterr().out
    assert "fits/s" in output and "backend: kernel" in output


@pytest.mark.long
def test_deep_equilibrium_training_reaches_high_accuracy():
    accuracy, converged = deep_equilibrium.main()
    assert accuracy > 0.95 and converged.all()


@pytest.mark.long
def test_bilevel_penalties_tuning_halves_test_loss():
    before, after = bilevel_penalties.main()
    assert after < before / 2


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(p, id=p.name, marks=() if p.stem == "README" else pytest.mark.slow)
        for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
        if "```python" in p.read_text()
    ],
)
def test_documentation_snippets_run_without_error(page, tmp_path, monkeypatch):
    """A page's Python blocks form one program, whose own assertions must hold."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr(os, "cpu_count", jax.device_count)  # fixed once JAX has started
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    exec("\n".join(blocks), {"__name__": page.stem})


def run_benchmarks(*arguments):
    """With XLA's default options, unlike the rest of the suite."""
    command, environment = [sys.executable, "-m", "benchmarks"], os.environ | {"XLA_FLAGS": ""}
    return subprocess.run([*command, *arguments], cwd=ROOT, env=environment, stderr=subprocess.PIPE)


@pytest.mark.slow
def test_benchmarks_throughput_suite_writes_reports(tmp_path):
    report = tmp_path / "report.json"
    run_benchmarks("spot fits", "--device", "cpu", "--quick", "--json", report).check_returncode()
    rows = json.loads(report.read_text())["rows"]
    assert {(row["dtype"], row["implementation"]) for row in rows if row["solved"] > 0.99} == {
        (dtype, name)
        for dtype in ("float32", "float64")
        for name in ("jopt, kernel", "jopt, XLA", "JAXopt LM")
    }
    assert report.with_suffix(".png").exists() and "spot" in report.with_suffix(".md").read_text()


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
@pytest.mark.slow
def test_benchmarks_missing_gpu_reports_error():
    process = run_benchmarks("--device", "gpu")
    assert process.returncode and b"no GPU" in process.stderr


@pytest.mark.long
def test_benchmarks_workload_reports_speed_ratio(tmp_path):
    report = tmp_path / "report.json"
    run_benchmarks("^root/2$", "--quick", "--sides", "Newton", "--json", report).check_returncode()
    jopt_row, _, library_row = json.loads(report.read_text())["rows"]
    assert jopt_row["solved"] == 1 and library_row["solved"] >= 0.99 and jopt_row["ratio"] > 0
