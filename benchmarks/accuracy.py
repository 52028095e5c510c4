"""Accuracy on published test sets: the problems solved, and the false reports of success."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jopt
from benchmarks import constrained_accuracy
from benchmarks.libraries import optx
from reference_problems import mgh, nist


def _wrap_jopt(entry_point, solver=None):
    def solve(fn, x0, *args):
        result = entry_point(fn, x0, args, solver=solver)
        return result.x, result.converged

    return jax.jit(solve, static_argnums=0)


@partial(jax.jit, static_argnums=0)
def _solve_optimistix(fn, x0, *args):
    solver = optx.LevenbergMarquardt(1e-12, 1e-12)
    result = optx.least_squares(lambda x, _: fn(x, *args), solver, x0, max_steps=5000, throw=False)
    return result.value, result.result == optx.RESULTS.successful


def _wrap_scipy(function, method, **options):
    def solve(fn, x0, *args):
        derivatives = {"jac": jax.jit(jax.jacfwd(fn))}
        if method == "trust-exact":
            derivatives["hess"] = jax.jit(jax.hessian(fn))
        derivatives = {k: lambda *a, f=f: np.array(f(*a)) for k, f in derivatives.items()}
        compiled = jax.jit(fn)
        try:
            result = function(
                lambda *a: np.array(compiled(*a)),
                x0,
                args=args,
                method=method,
                **derivatives,
                **options,
            )
        except (ValueError, np.linalg.LinAlgError):  # SciPy raises on a non-finite value
            return x0, False
        return result.x, result.success

    return solve


def _summarize(test_set, solver_name, runs):
    """`runs` is a list of (problem name, is solved, is a false success)."""
    return {
        "test set": test_set,
        "implementation": solver_name,
        "runs": len(runs),
        "solved": sum(solved for _, solved, _ in runs),
        "false successes": sum(is_false for _, _, is_false in runs),
        "failures": " ".join(
            name + "!" * is_false for name, solved, is_false in runs if not solved
        ),
    }


def run_nist(matches_library):
    tolerances = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": 5000, "x_scale": "jac"}
    solvers = {
        "jopt": _wrap_jopt(jopt.least_squares),
        "Optimistix LM": _solve_optimistix,
        "SciPy lm": _wrap_scipy(scipy.optimize.least_squares, "lm", **tolerances),
    }
    for solver_name in filter(matches_library, solvers):
        runs = {"NIST": [], "NIST rescaled": []}
        rng = np.random.default_rng(0)
        for name, model in nist.MODELS.items():
            data = nist.load(name)

            def residuals(z, units, factor, model=model, data=data):
                return factor * (model(data.x, z * units) - data.y)

            for i, x0 in enumerate(data.initial_points):
                scaling = 10 ** rng.uniform(-6, 6, x0.size), 10 ** rng.uniform(-9, 9)
                for test_set, (units, factor) in zip(
                    runs, [(x0 * 0 + 1, 1.0), scaling], strict=True
                ):
                    z, reports_success = solvers[solver_name](residuals, x0 / units, units, factor)
                    sum_of_squares = np.sum(residuals(z, units, 1.0) ** 2)
                    is_above_minimum = (
                        not sum_of_squares <= data.sum_of_squares * (1 + 1e-6) + 1e-22
                    )
                    digits = nist.digits(z * units, data.certified)
                    runs[test_set].append(
                        (f"{name}/{i + 1}", digits, bool(reports_success) and is_above_minimum)
                    )
        for test_set, scores in runs.items():
            row = _summarize(
                test_set, solver_name, [(n, s >= 4, is_false) for n, s, is_false in scores]
            )
            yield row | {"mean digits": np.mean([s for _, s, _ in scores])}
        jax.clear_caches()


def _is_minimum(objective, x):
    """Whether SciPy's exact trust region, started at x, finds no lower value."""
    polished, _ = _wrap_scipy(
        scipy.optimize.minimize, "trust-exact", tol=1e-30, options={"maxiter": 20}
    )(objective, np.array(x))
    return objective(x) <= objective(polished) * (1 + 1e-6) + 1e-18


def run_mgh(matches_name, matches_library):
    """The equations are the square problems; a minimization is solved at a published minimum."""
    minimizers = [jopt.DampedNewton(), jopt.Newton(), jopt.BFGS(), jopt.GradientDescent()]
    options = {"tol": 1e-12, "options": {"maxiter": 5000}}
    root_finders = [jopt.Newton(), jopt.LevenbergMarquardt(), jopt.Broyden()]
    test_sets = {
        "MGH equations": {
            f"jopt {type(s).__name__}": _wrap_jopt(jopt.root, s) for s in root_finders
        }
        | {f"SciPy {m}": _wrap_scipy(scipy.optimize.root, m, tol=1e-13) for m in ("hybr", "lm")},
        "MGH minimization": {
            f"jopt {type(s).__name__}": _wrap_jopt(jopt.minimize, s) for s in minimizers
        }
        | {
            f"SciPy {m}": _wrap_scipy(scipy.optimize.minimize, m, **options)
            for m in ("trust-exact", "BFGS", "L-BFGS-B")
        },
    }
    for test_set in filter(matches_name, test_sets):
        solvers = test_sets[test_set]
        for solver_name in filter(matches_library, solvers):
            runs = []
            for name, (residuals, standard_x0, minima) in mgh.PROBLEMS.items():
                is_system = test_set == "MGH equations"
                if is_system and residuals(standard_x0).size != standard_x0.size:
                    continue

                def objective(x, residuals=residuals):
                    return jnp.sum(residuals(x) ** 2)

                for factor, x0 in zip(
                    (1, 10, 100), mgh.scale_initial_point(standard_x0), strict=True
                ):
                    x, reports_success = solvers[solver_name](
                        residuals if is_system else objective, x0
                    )
                    value = float(objective(x))
                    known_minima = [0] if is_system else minima
                    solved = any(abs(value - m) <= 1e-5 * m + 1e-16 for m in known_minima)
                    is_false = (
                        reports_success
                        and not solved
                        and (is_system or not _is_minimum(objective, x))
                    )
                    runs.append((f"{name}*{factor}", solved, bool(is_false)))
            yield _summarize(test_set, solver_name, runs)
            jax.clear_caches()


def run_suite(matches_name, matches_library):
    with warnings.catch_warnings(action="ignore"):
        if matches_name("NIST") and (nist.DATA / "nist").is_dir():
            yield from run_nist(matches_library)
        elif matches_name("NIST"):
            print("NIST: skipped; set JOPT_DATA to a directory that contains nist/")
        yield from run_mgh(matches_name, matches_library)
        for test_set in filter(matches_name, constrained_accuracy.SWEEPS):
            runs = list(constrained_accuracy.SWEEPS[test_set]())
            for solver_name in dict(runs):
                yield _summarize(
                    test_set, solver_name, [run for name, run in runs if name == solver_name]
                )
