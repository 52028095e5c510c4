"""Batched, differentiable solvers in JAX."""

import importlib
from types import ModuleType

from jopt import derivatives, diagnostics
from jopt.api.bounds import Bounds, to_bounded, to_unbounded
from jopt.api.fixed_point import fixed_point
from jopt.api.least_squares import least_squares
from jopt.api.minimize import minimize, soft_threshold
from jopt.api.multistart import multistart
from jopt.api.options import Options
from jopt.api.result import ConvergenceError, ConvergenceWarning, History, Multipliers, Result
from jopt.api.root import bracketed_root, root
from jopt.api.solve_qp import solve_qp
from jopt.backends.dispatch import explain_backend
from jopt.backends.selection import BackendChoice
from jopt.batching import batched
from jopt.implicit.tangent_solve import Implicit
from jopt.models.covariance import covariance
from jopt.models.curve_fit.fit import curve_fit
from jopt.models.curve_fit.intervals import Band, prediction_band, profile_interval
from jopt.models.curve_fit.result import Fit
from jopt.models.em import EMResult, em
from jopt.models.mixtures.fit import Mixture
from jopt.models.mixtures.gaussian import gaussian_mixture
from jopt.models.mixtures.poisson import poisson_mixture
from jopt.models.regression.constrained import lasso_constrained, ridge_constrained
from jopt.models.regression.coordinate_descent import CoordinateDescent
from jopt.models.regression.cross_validation import lasso_cv
from jopt.models.regression.lasso import lasso, lasso_path
from jopt.models.regression.lasso_inputs import LassoOptions
from jopt.models.regression.linear import LinearFit
from jopt.models.regression.ridge import ridge
from jopt.problems.status import Status
from jopt.solvers.anderson import Anderson
from jopt.solvers.base import Solver, State
from jopt.solvers.bfgs import BFGS
from jopt.solvers.broyden import Broyden
from jopt.solvers.damped_newton import DampedNewton, ProjectedNewton
from jopt.solvers.fixed_point_iteration import FixedPointIteration
from jopt.solvers.gradient_descent import GradientDescent
from jopt.solvers.interior_point.solver import InteriorPoint, NewtonKKT
from jopt.solvers.lbfgs import LBFGS
from jopt.solvers.levenberg_marquardt import LevenbergMarquardt
from jopt.solvers.newton import Newton
from jopt.solvers.newton_krylov import NewtonKrylov
from jopt.solvers.optax_solver import OptaxSolver
from jopt.solvers.projected_gradient import ProjectedGradient, ProximalGradient
from jopt.solvers.squarem import SQUAREM

__all__ = [
    "Anderson",
    "BFGS",
    "BackendChoice",
    "Band",
    "Bounds",
    "Broyden",
    "ConvergenceError",
    "ConvergenceWarning",
    "CoordinateDescent",
    "DampedNewton",
    "EMResult",
    "Fit",
    "FixedPointIteration",
    "GradientDescent",
    "History",
    "Implicit",
    "InteriorPoint",
    "LBFGS",
    "LassoOptions",
    "LevenbergMarquardt",
    "LinearFit",
    "Mixture",
    "Multipliers",
    "Newton",
    "NewtonKKT",
    "NewtonKrylov",
    "OptaxSolver",
    "Options",
    "ProjectedGradient",
    "ProjectedNewton",
    "ProximalGradient",
    "Result",
    "SQUAREM",
    "Solver",
    "State",
    "Status",
    "batched",
    "bracketed_root",
    "covariance",
    "curve_fit",
    "derivatives",
    "diagnostics",
    "em",
    "explain_backend",
    "fixed_point",
    "gaussian_mixture",
    "lasso",
    "lasso_constrained",
    "lasso_cv",
    "lasso_path",
    "least_squares",
    "minimize",
    "multistart",
    "poisson_mixture",
    "prediction_band",
    "profile_interval",
    "ridge",
    "ridge_constrained",
    "root",
    "soft_threshold",
    "solve_qp",
    "to_bounded",
    "to_unbounded",
]


def __getattr__(name: str) -> ModuleType:
    """`jopt.plot` and `jopt.sklearn` are imported on first use, because they need extras."""
    if name in ("plot", "sklearn"):
        return importlib.import_module(f"jopt.{name}")
    raise AttributeError(f"module 'jopt' has no attribute {name!r}")
