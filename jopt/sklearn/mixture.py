"""The mixture estimator."""

from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

import jopt
from jopt.sklearn.adapter import pad_rows, pad_weights, run_fit


class GaussianMixture(DensityMixin, BaseEstimator):
    """`jopt.gaussian_mixture`. `tol` and `max_iter` are its `tol` and `max_steps`."""

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float = 1e-6,
        max_iter: int | None = None,
        n_init: int = 1,
        random_state: Any = None,
    ):
        self.n_components, self.covariance_type, self.tol = n_components, covariance_type, tol
        self.reg_covar, self.max_iter, self.n_init = reg_covar, max_iter, n_init
        self.random_state = random_state

    def _create_key(self) -> jax.Array:
        return jax.random.key(check_random_state(self.random_state).randint(2**31))

    def fit(self, X: Any, y: Any = None) -> Self:
        X = validate_data(self, X, dtype=float, ensure_min_samples=max(self.n_components, 2))
        self.mixture_ = fit = run_fit(
            jopt.gaussian_mixture,
            *pad_rows(X),
            self.n_components,
            covariance_type=self.covariance_type,
            reg_covar=self.reg_covar,
            key=self._create_key(),
            n_init=self.n_init,
            sample_weight=pad_weights(np.ones(len(X))),
            tol=self.tol,
            max_steps=self.max_iter,
        )
        self.weights_, self.means_, self.covariances_ = fit.weights, fit.means, fit.covariances
        self.converged_, self.n_iter_ = bool(fit.converged), int(fit.steps) + 1
        self.lower_bound_ = float(fit.log_likelihood) / len(X)
        return self

    def _evaluate_rows(self, method: str, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=float, reset=False)
        with jax.enable_x64(True):
            return np.array(getattr(self.mixture_, method)(*pad_rows(X)))[: len(X)]

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._evaluate_rows("predict_proba", X)

    def predict(self, X: Any) -> np.ndarray:
        return self.predict_proba(X).argmax(axis=1)

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X).predict(X)

    def score_samples(self, X: Any) -> np.ndarray:
        return self._evaluate_rows("log_prob", X)

    def score(self, X: Any, y: Any = None) -> float:
        return float(self.score_samples(X).mean())

    def aic(self, X: Any) -> float:
        change = self.score_samples(X).sum() - self.mixture_.log_likelihood
        return float(self.mixture_.aic - 2 * change)

    def bic(self, X: Any) -> float:
        scores = self.score_samples(X)
        parameter_count = self.mixture_.aic / 2 + self.mixture_.log_likelihood
        return float(parameter_count * np.log(len(scores)) - 2 * scores.sum())

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        check_is_fitted(self)
        with jax.enable_x64(True):
            fit = jax.device_put(self.mixture_)
            return jax.device_get(fit.sample(self._create_key(), n_samples, return_labels=True))
