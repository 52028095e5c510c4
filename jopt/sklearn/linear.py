"""The penalized linear estimators."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import scipy.sparse
import scipy.special
from sklearn import metrics, model_selection
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data

import jopt
from jopt.sklearn.adapter import check_weights, pad_rows, pad_weights, run_fit

_SPARSE_FORMATS = ("csc", "csr", "coo")


class _LinearEstimator(BaseEstimator):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validate(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, ...]:
        is_numeric = isinstance(self, RegressorMixin)
        X, y = validate_data(
            self, X, y, dtype=float, accept_sparse=_SPARSE_FORMATS, y_numeric=is_numeric
        )
        return X, y, check_weights(sample_weight, X)

    def _fit(self, model: Callable[..., Any], *data: Any, **options: Any) -> Any:
        X, y, weights = data
        options |= {"fit_intercept": self.fit_intercept, "sample_weight": pad_weights(weights)}
        return run_fit(model, *pad_rows(X, y), **options)

    def _compute_predictor(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=float, accept_sparse=_SPARSE_FORMATS, reset=False)
        return X @ self.coef_.T + self.intercept_


class _LinearRegressor(RegressorMixin, _LinearEstimator):
    def predict(self, X: Any) -> np.ndarray:
        return self._compute_predictor(X)


class Ridge(_LinearRegressor):
    """`jopt.ridge`, for one target."""

    def __init__(self, alpha: float = 1.0, *, fit_intercept: bool = True):
        self.alpha, self.fit_intercept = alpha, fit_intercept

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        fit = self._fit(jopt.ridge, *self._validate(X, y, sample_weight), alpha=float(self.alpha))
        self.coef_, self.intercept_ = np.array(fit.coef), float(fit.intercept)
        return self


class _LassoEstimator(_LinearEstimator):
    def _fit_lasso(self, model: Callable[..., Any], *data: Any, **options: Any) -> Any:
        shared = {name: getattr(self, name) for name in ("l1_ratio", "positive", "tol")}
        return self._fit(model, *data, max_steps=self.max_iter, **shared, **options)


class _SingleAlphaEstimator(_LassoEstimator):
    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 1.0,
        groups: Any = None,
        fit_intercept: bool = True,
        positive: bool = False,
        tol: float | None = None,
        max_iter: int | None = None,
    ):
        self.alpha, self.l1_ratio, self.fit_intercept = alpha, l1_ratio, fit_intercept
        self.groups, self.positive, self.tol, self.max_iter = groups, positive, tol, max_iter

    def _fit_family(self, family: str, *data: Any) -> Self:
        fit = self._fit_lasso(
            jopt.lasso, *data, alpha=self.alpha, family=family, groups=self.groups
        )
        self.coef_: Any = np.array(fit.coef)
        self.intercept_: Any = float(fit.intercept)
        self.n_iter_ = int(fit.steps) + 1
        return self


class Lasso(_LinearRegressor, _SingleAlphaEstimator):
    """`jopt.lasso`, for one target. `tol` and `max_iter` are its `tol` and `max_steps`."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._fit_family("gaussian", *self._validate(X, y, sample_weight))


class _FamilyEstimator(_SingleAlphaEstimator):
    # An alpha of 1 sets every logistic coefficient of standardized columns to zero.
    def __init__(
        self,
        alpha: float = 0.01,
        *,
        l1_ratio: float = 1.0,
        groups: Any = None,
        fit_intercept: bool = True,
        positive: bool = False,
        tol: float | None = None,
        max_iter: int | None = None,
    ):
        options: Any = {"fit_intercept": fit_intercept, "positive": positive, "tol": tol}
        super().__init__(alpha, l1_ratio=l1_ratio, groups=groups, max_iter=max_iter, **options)


class LogisticLasso(ClassifierMixin, _FamilyEstimator):
    """`jopt.lasso` with `family="binomial"`, for two classes. It has the parameters of `Lasso`."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = self._validate(X, y, sample_weight)
        check_classification_targets(y)
        if (kind := type_of_target(y, input_name="y")) != "binary":
            raise ValueError(
                f"Only binary classification is supported, but y is {kind}: wrap this estimator in "
                "sklearn.multiclass.OneVsRestClassifier"
            )
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(present := np.unique(y[weights > 0])) < 2:
            raise ValueError(
                f"y must have two classes with positive weight, got one class: {present[0]}"
            )
        self._fit_family("binomial", X, labels, weights)
        self.coef_, self.intercept_ = self.coef_[None], np.array([self.intercept_])
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        return self._compute_predictor(X)[:, 0]

    def predict_proba(self, X: Any) -> np.ndarray:
        return scipy.special.expit(np.outer(self.decision_function(X), [-1, 1]))

    def predict(self, X: Any) -> np.ndarray:
        is_positive = self.decision_function(X) > 0
        return self.classes_[is_positive.astype(int)]


class PoissonLasso(RegressorMixin, _FamilyEstimator):
    """`jopt.lasso` with `family="poisson"`. It has the parameters of `Lasso`."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._fit_family("poisson", *self._validate(X, y, sample_weight))

    def predict(self, X: Any) -> np.ndarray:
        return np.exp(self._compute_predictor(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the fraction of the deviance that is explained, as `PoissonRegressor` does."""
        return metrics.d2_tweedie_score(y, self.predict(X), sample_weight=sample_weight, power=1)


class LassoCV(_LinearRegressor, _LassoEstimator):
    """`jopt.lasso_path` on each split. `cv` is a count, a splitter or (train, test) pairs."""

    __metadata_request__fit = {"groups": True}

    def __init__(
        self,
        *,
        alphas: Any = 100,
        eps: float = 1e-3,
        cv: Any = None,
        l1_ratio: float = 1.0,
        fit_intercept: bool = True,
        positive: bool = False,
        tol: float | None = None,
        max_iter: int | None = None,
    ):
        self.alphas, self.eps, self.cv, self.l1_ratio = alphas, eps, cv, l1_ratio
        self.fit_intercept, self.positive = fit_intercept, positive
        self.tol, self.max_iter = tol, max_iter

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """`groups` is passed to the splitter."""
        X, y, weights = self._validate(X, y, sample_weight)
        splits = list(model_selection.check_cv(self.cv).split(X, y, groups))
        if not splits:
            raise ValueError(f"cv must yield at least one split, but {self.cv!r} yielded none")
        alphas = np.sort(self.alphas)[::-1] if np.ndim(self.alphas) else self.alphas
        path = self._fit_lasso(jopt.lasso_path, X, y, weights, alphas=alphas, span=self.eps)

        rows = X.tocsr() if scipy.sparse.issparse(X) else X

        def compute_test_errors(train: Any, test: Any) -> np.ndarray:
            # Weights in place of a selection of rows let all splits share one compiled path.
            counts = np.bincount(np.arange(len(y))[train], minlength=len(y))
            fit = self._fit_lasso(jopt.lasso_path, X, y, counts * weights, alphas=path.alpha)
            errors = rows[test] @ fit.coef.T + fit.intercept - y[test, None]
            return np.average(errors**2, axis=0, weights=weights[test])

        self.mse_path_ = np.stack([compute_test_errors(*split) for split in splits], axis=1)
        # As in scikit-learn, and unlike `jopt.lasso_cv`, each split counts equally.
        best = np.argmin(self.mse_path_.mean(axis=1))
        self.alphas_, self.alpha_ = np.array(path.alpha), float(path.alpha[best])
        self.coef_, self.intercept_ = np.array(path.coef[best]), float(path.intercept[best])
        self.n_iter_ = int(path.steps[best]) + 1
        return self
