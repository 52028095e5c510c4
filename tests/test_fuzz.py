"""A few hundred of the fuzzer's problems for every solve function and model."""

import numpy as np
import pytest

from benchmarks import fuzz
from reference_problems import generated_sparse

_QUICK_FAMILIES = {"root", "solve_qp", "tall lasso", "decay fit"}
# A solution on a bound with no multiplier is a kink, where finite differences check nothing. The
# probability that a problem has none is 0.7 to the 4th, and 0.97 to the 70th.
_SMOOTH_FRACTIONS = {"bounded root": 0.24, "large bounds": 0.12}
# The other sparse families take minutes each, and run in `make fuzz` only.
_SPARSE_FAMILIES = {"banded root", "banded minimize", "mesh minimize", "banded solve_qp"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", fuzz.MAX_ERROR)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name,
            marks=[
                pytest.mark.xdist_group(name),
                *[pytest.mark.long] * (name not in _QUICK_FAMILIES),
            ],
        )
        for name in fuzz.FAMILIES
        if name in _SPARSE_FAMILIES or name not in generated_sparse.FAMILIES
    ],
)
def test_family_random_problems_are_solved_without_false_success(name, dtype):
    family = fuzz.FAMILIES[name]
    outcomes = fuzz.check_family(name, dtype, int(400 * family.relative_count), seed=1)[0]
    counts = {key: flags.sum() for key, flags in outcomes.items()}
    assert counts["false successes"] == counts["derivatives wrong"] == 0
    assert counts["solved"] >= 0.99 * counts["well posed"]
    if family.has_derivative_check:
        expected = _SMOOTH_FRACTIONS.get(name, 1) * counts["solved"]
        assert counts["derivatives checked"] - counts["derivatives NaN"] > 0.6 * expected


@pytest.mark.slow
@pytest.mark.parametrize("dtype", fuzz.MAX_ERROR)
@pytest.mark.parametrize(("name", "count"), [("solve_qp", 100_000), ("eq and ineq", 30_000)])
def test_constrained_family_has_no_rare_fault(name, count, dtype):
    """Cycling, weak curvature and false tails each affect about one problem in 10⁴ or 10⁵."""
    outcomes = fuzz.check_family(name, dtype, count, seed=1)[0]
    assert not outcomes["false successes"].any()
    assert (outcomes["solved"] == outcomes["well posed"]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "count"),
    [
        pytest.param("logistic squares by DampedNewton", np.float64, 779, id="overflowing tail"),
        pytest.param("oscillation fit", np.float32, 3115, id="diverged phase"),
    ],
)
def test_fit_with_diverged_parameter_does_not_converge(name, dtype, count):
    assert not fuzz.check_family(name, dtype, count, seed=53)[0]["false successes"].any()
