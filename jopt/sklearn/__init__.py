"""scikit-learn estimators. They fit in float64 in either JAX mode, and store NumPy arrays."""

from jopt.sklearn.linear import Lasso, LassoCV, LogisticLasso, PoissonLasso, Ridge
from jopt.sklearn.mixture import GaussianMixture

__all__ = ["GaussianMixture", "Lasso", "LassoCV", "LogisticLasso", "PoissonLasso", "Ridge"]
