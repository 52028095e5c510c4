"""The finite-difference methods of `jopt.derivatives`: error against step size, and cost."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness import measure_median_seconds
from jopt import derivatives

LINE_STYLES = {"forward": "-", "backward": ":", "central": "-", "complex_step": "-"}


def _plot_errors(path):
    """Squire and Trapp's example, whose derivative has a closed form."""

    def fn(x):
        return jnp.exp(x) / jnp.sqrt(jnp.sin(x) ** 3 + jnp.cos(x) ** 3)

    x, steps = 1.5, np.logspace(-16, -1, 121)
    sine, cosine = np.sin(x), np.cos(x)
    exact = fn(x) * (1 - 1.5 * sine * cosine * (sine - cosine) / (sine**3 + cosine**3))
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for method, style in LINE_STYLES.items():
        gradient = partial(derivatives.gradient, fn, x, method=method)
        errors = np.abs(jax.vmap(lambda h, f=gradient: f(step=h))(steps) / exact - 1)
        axes.loglog(steps, np.maximum(errors, 1e-16), style, label=method)
    axes.set(xlabel="step h", ylabel="relative error of the derivative")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
    print(f"wrote {path}")


def run_suite(path):
    """The gradient of a sum of 200 exponentials of linear forms, in 200 variables."""
    _plot_errors(path)
    rng = np.random.default_rng(0)
    mixing, x = rng.normal(size=(200, 200)) / 200**0.5, jnp.array(rng.normal(size=200))
    exact = np.exp(mixing @ x) @ mixing

    def fn(x):
        return jnp.sum(jnp.exp(mixing @ x))

    for method in ("autodiff", *LINE_STYLES):
        gradient = jax.jit(partial(derivatives.gradient, fn, method=method))
        error = float(np.max(np.abs(gradient(x) - exact)) / np.max(np.abs(exact)))
        yield {
            "method": method,
            "error": error,
            "warm ms": measure_median_seconds(gradient, (x,), 1) * 1e3,
        }
