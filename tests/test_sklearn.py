import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn import linear_model, mixture
from sklearn.model_selection import GridSearchCV, GroupKFold, ShuffleSplit, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jopt
from reference_problems.synthetic_data import generate_clusters, generate_regression_data


@pytest.mark.parametrize(
    "name",
    [
        "GaussianMixture",
        "Lasso",
        "Ridge",
        *(
            pytest.param(name, marks=pytest.mark.long)
            for name in ("LassoCV", "LogisticLasso", "PoissonLasso")
        ),
    ],
)
@pytest.mark.slow
def test_estimators_default_settings_pass_check_estimator(name):
    check_estimator(getattr(jopt.sklearn, name)(), on_skip=None)


@pytest.mark.parametrize("name", ["Lasso", "Ridge"])
def test_estimators_pipeline_grid_search_matches_sklearn(name):
    def run_grid_search(estimator):
        grid = {f"{name.lower()}__alpha": [0.01, 0.1, 1]}
        return GridSearchCV(make_pipeline(StandardScaler(), estimator), grid).fit(
            *generate_regression_data(63, 10)
        )

    actual = run_grid_search(getattr(jopt.sklearn, name)())
    reference = run_grid_search(getattr(linear_model, name)(tol=1e-12))
    assert_allclose(
        actual.cv_results_["mean_test_score"], reference.cv_results_["mean_test_score"], 1e-8
    )


def create_regression(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(23, 5)) + 1
    return X, X[:, 0] - X[:, 1] + rng.normal(size=23), rng.uniform(0.1, 3, 23)


def assert_attributes_match(actual, reference, *names):
    for name in names:
        assert_allclose(getattr(actual, name), getattr(reference, name), 1e-6, 1e-8, err_msg=name)


@pytest.mark.parametrize("name", ["Lasso", "Ridge"])
def test_estimators_sample_weights_match_sklearn(name):
    actual = getattr(jopt.sklearn, name)(0.1).fit(*create_regression(0))
    reference = getattr(linear_model, name)(0.1, tol=1e-12).fit(*create_regression(0))
    assert_attributes_match(actual, reference, "coef_", "intercept_")


def assert_lasso_cv_matches_sklearn(data, groups=None, **options):
    actual = jopt.sklearn.LassoCV(**options).fit(*data, groups=groups)
    if groups is not None:
        options["cv"] = list(options["cv"].split(*data[:2], groups))
    reference = linear_model.LassoCV(tol=1e-12, **options).fit(*data)
    assert_attributes_match(actual, reference, "alpha_", "alphas_", "mse_path_", "coef_")


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.slow
def test_lasso_cv_unequal_folds_match_sklearn(is_weighted):
    for seed in range(20):
        data = create_regression(seed)
        assert_lasso_cv_matches_sklearn(data if is_weighted else data[:2], alphas=np.int64(10))


@pytest.mark.parametrize(
    "options",
    [
        {"cv": GroupKFold(3), "groups": np.arange(23) // 5},
        {"cv": ShuffleSplit(3, train_size=15, test_size=4, random_state=0)},
        {"cv": TimeSeriesSplit(2)},
        {"cv": [(np.arange(30) % 17, np.arange(17, 23)), (np.arange(23) > 5, np.arange(6))]},
        {"alphas": np.random.default_rng(0).uniform(0, 1, 10)},
    ],
    ids=["groups", "shuffle", "time series", "index pairs", "unsorted alphas"],
)
@pytest.mark.slow
def test_lasso_cv_any_splitter_matches_sklearn(options):
    assert_lasso_cv_matches_sklearn(create_regression(0), **{"alphas": 10} | options)


@pytest.mark.slow
def test_lasso_cv_metadata_routing_passes_groups():
    X, y, _ = create_regression(0)
    with sklearn.config_context(enable_metadata_routing=True):
        actual, reference = (
            make_pipeline(estimator(alphas=10, cv=GroupKFold(3), tol=1e-12)).fit(
                X, y, groups=np.arange(23) // 5
            )[0]
            for estimator in (jopt.sklearn.LassoCV, linear_model.LassoCV)
        )
    assert_attributes_match(actual, reference, "mse_path_")


@pytest.mark.parametrize("covariance_type", ["full", "spherical"])
@pytest.mark.slow
def test_gaussian_mixture_constant_feature_matches_sklearn(covariance_type):
    X = np.c_[generate_clusters(200, 2, 2, 8)[0], np.ones(200)]
    options = {"covariance_type": covariance_type, "random_state": 0}
    actual = jopt.sklearn.GaussianMixture(2, **options).fit(X)
    reference = mixture.GaussianMixture(2, tol=1e-12, **options).fit(X)
    assert actual.converged_
    assert_allclose(actual.score_samples(X), reference.score_samples(X), atol=1e-4)
    assert_allclose(actual.bic(X), reference.bic(X), 1e-6)


def test_gaussian_mixture_new_rows_scores_match_sklearn():
    X, new = np.split(generate_clusters(250, 2, 2, 8)[0], [200])
    actual = jopt.sklearn.GaussianMixture(2, random_state=0).fit(X)
    reference = mixture.GaussianMixture(2, tol=1e-12, random_state=0).fit(X)
    for method in ("score", "bic", "aic"):
        assert_allclose(getattr(actual, method)(new), getattr(reference, method)(new), 1e-6)
    assert actual.sample(7)[0].shape == (7, 2)
