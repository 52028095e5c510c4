"""Search random problems for false convergence and wrong derivatives, in both precisions.

python -m benchmarks.fuzz [problem count in each precision] [seed] [a regex of families]
"""

import math
import re
import sys
from functools import cache

import jax
import numpy as np

from benchmarks import harness
from reference_problems import generated, generated_models, generated_nonconvex, generated_sparse

FAMILIES = generated.FAMILIES | generated_models.FAMILIES | generated_nonconvex.FAMILIES
FAMILIES |= generated_sparse.FAMILIES
# The limits on the error of a solution, and on that of a derivative relative to 1 + its size.
MAX_ERROR = {np.float32: 3e-3, np.float64: 1e-6}
MAX_DERIVATIVE_ERROR = {np.float32: 5e-2, np.float64: 1e-2}
_DIFFERENCE_STEP = 1e-4


@cache
def _jit_family(name):
    family = FAMILIES[name]

    def solve_one(t, data):
        if not family.has_derivative_check:
            x, result = family.solve(t, data)
            return x, x * np.nan, result.status
        x, derivative, result = jax.jvp(
            lambda t: family.solve(t, data), (t,), (t * 0 + 1,), has_aux=True
        )
        return x, derivative, result.status

    return jax.jit(jax.vmap(solve_one))


@np.errstate(all="ignore")
def check_family(name, dtype, count, seed):
    """A boolean array over the problems for each outcome, and the arrays behind them."""
    family, rng = FAMILIES[name], np.random.default_rng(seed)
    data, is_unique, measure_error = family.draw(rng, count, np.dtype(dtype).itemsize // 4)
    data["nonfinite"] = rng.choice([0, np.nan, np.inf], count, p=[0.96, 0.02, 0.02])
    data = {key: array.astype(dtype).astype(float) for key, array in data.items()}
    is_finite = data["nonfinite"] == 0

    def solve(t, dtype):
        inputs = jax.tree.map(lambda a: a.astype(dtype), (np.full(count, t), data))
        return [np.array(array, float) for array in _jit_family(name)(*inputs)]

    x, derivative, status = solve(0, dtype)
    is_false = (status == 0) & ~(is_finite & (measure_error(data, x) <= MAX_ERROR[dtype]))
    is_checked, derivative_error = np.zeros(count, bool), np.zeros(count)
    if family.has_derivative_check:
        # Finite differences in float64 are the reference, where four of them agree.
        points, derivatives, statuses = zip(
            *(solve(k * _DIFFERENCE_STEP, np.float64) for k in (-3, -1, 0, 1, 3)), strict=True
        )
        quotients = np.diff(points, axis=0) / _DIFFERENCE_STEP / np.c_[[2, 1, 1, 2]][..., None]
        expected = (quotients[1] + quotients[2]) / 2
        size = 1 + np.abs(expected).max(1)
        is_smooth = np.abs(quotients - expected).max((0, 2)) < 2e-3 * size
        # Within the tolerance of a large x, the points cannot show a small kink.
        is_smooth &= ~(np.abs(derivatives[3] - derivatives[1]).max(1) > 2e-3 * size)
        is_same_optimum = np.abs(x - points[2]).max(1) < 10 * MAX_ERROR[dtype]
        is_checked = is_unique & is_smooth & is_same_optimum & (status + sum(statuses) == 0)
        derivative_error = np.abs(derivative - expected).max(1) / size
    return {
        "well posed": is_finite & is_unique,
        "solved": is_finite & is_unique & (status == 0) & ~is_false,
        "false successes": is_false,
        "derivatives checked": is_checked,
        "derivatives NaN": is_checked & np.isnan(derivative_error),
        "derivatives wrong": is_checked & (derivative_error > MAX_DERIVATIVE_ERROR[dtype]),
    }, {"data": data, "x": x, "status": status}


def main(problem_count=100_000, seed=0, pattern=""):
    jax.config.update("jax_enable_x64", True)
    base_count = int(problem_count) / sum(family.relative_count for family in FAMILIES.values())
    rows = []
    for name in filter(re.compile(pattern).search, FAMILIES):
        count = math.ceil(base_count * FAMILIES[name].relative_count)
        for dtype in MAX_ERROR:
            outcomes = check_family(name, dtype, count, int(seed))[0]
            counts = {key: int(np.sum(flags)) for key, flags in outcomes.items()}
            rows.append({"family": name, "dtype": dtype.__name__, "problems": count} | counts)
            print(*rows[-1].values(), file=sys.stderr, flush=True)
        jax.clear_caches()
    totals = {key: sum(row[key] for row in rows) for key in list(rows[0])[2:]}
    print(harness.format_table([*rows, {"family": "all"} | totals]))


if __name__ == "__main__":
    main(*sys.argv[1:])
