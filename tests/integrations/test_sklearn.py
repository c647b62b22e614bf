"""A tightly fitted scikit-learn model minimises the risk that `from_sklearn` gives."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import linear_model as lm
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.impute import IterativeImputer, SimpleImputer
from sklearn.manifold import LocallyLinearEmbedding
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler, TargetEncoder
from sklearn.svm import LinearSVC

import fastnoise as fn

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 4))
SCORE = X @ [1, -0.5, 0.05, 0] + 0.4 + RNG.normal(size=120)
COUNTS = RNG.poisson(np.exp(SCORE / 2)).astype(float)
TWO, THREE = np.where(SCORE > 0.8, "yes", "no"), np.digitize(SCORE, [-0.5, 1]) * 10
WEIGHTS = RNG.uniform(0, 5, 120) * np.where(TWO == "yes", 2, 1)
TIGHT = {"tol": 1e-12, "max_iter": 20_000}
NEWTON = {"solver": "newton-cholesky", "tol": 1e-12}
SAGA = {"solver": "saga", "random_state": 0, **TIGHT}
LIBLINEAR = {"solver": "liblinear", "random_state": 0, "tol": 1e-9}
FOLDS = {"cv": 2, "scoring": "accuracy", "use_legacy_attributes": False}

EXACT = [
    (lm.LinearRegression(), COUNTS),
    (lm.LinearRegression(fit_intercept=False), COUNTS[:, None]),
    (lm.Ridge(alpha=30), COUNTS),
    (lm.RidgeCV(alphas=[3, 30]), COUNTS),
    (lm.RidgeClassifier(alpha=30, class_weight="balanced"), TWO),
    (lm.RidgeClassifierCV(alphas=[3, 30], class_weight="balanced"), TWO),
    (lm.Lasso(alpha=0.2, **TIGHT), COUNTS),
    (lm.LassoCV(alphas=[0.1, 0.2], cv=2, **TIGHT), COUNTS),
    (lm.ElasticNet(alpha=0.3, l1_ratio=0.3, **TIGHT), COUNTS),
    (lm.ElasticNetCV(alphas=[0.1, 0.2], l1_ratio=[0.2, 0.7], cv=2, **TIGHT), COUNTS),
    (lm.PoissonRegressor(alpha=0.3, **NEWTON), COUNTS),
    (lm.LogisticRegression(C=0.05, **NEWTON), TWO),
    (lm.LogisticRegression(C=np.inf, **NEWTON), TWO),
    (lm.LogisticRegression(C=0.05, fit_intercept=False, class_weight={"yes": 3}, **NEWTON), TWO),
    (lm.LogisticRegression(C=0.05, class_weight="balanced", **NEWTON), TWO),
    (lm.LogisticRegression(C=0.05, class_weight="balanced", **NEWTON), THREE),
    (lm.LogisticRegression(C=0.1, l1_ratio=0.4, **SAGA), TWO),
    (lm.LogisticRegression(C=0.1, l1_ratio=0.4, **SAGA), THREE),
    (lm.LogisticRegression(C=0.05, intercept_scaling=0.5, class_weight="balanced", **LIBLINEAR), TWO),
    (lm.LogisticRegression(C=0.1, l1_ratio=1, **LIBLINEAR), TWO),
    (lm.LogisticRegressionCV(Cs=[0.05, 0.1], l1_ratios=[0], class_weight="balanced", **FOLDS, **NEWTON), THREE),
    (lm.LogisticRegressionCV(Cs=[0.05, 0.1], l1_ratios=[0.3, 0.6], **FOLDS, **SAGA), TWO),
    (LinearSVC(C=0.05, class_weight="balanced", **TIGHT), TWO),
    (LinearSVC(C=0.05, loss="hinge", random_state=0, **TIGHT), TWO),
]


@pytest.mark.parametrize(("estimator", "y"), EXACT, ids=lambda value: repr(value)[:40] if hasattr(value, "fit") else "")
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_the_fitted_model_is_the_minimiser(estimator, y, weights):
    risk, w = fn.from_sklearn(clone(estimator).fit(X, y, sample_weight=weights), X, y, sample_weight=weights)
    np.testing.assert_allclose(risk.minimize(), w, atol=1e-6)
    if risk.loss != "hinge":
        assert np.abs(risk.gradient(w)[w != 0]).max() < 1e-6


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (lm.GammaRegressor(alpha=0.3, **NEWTON), COUNTS + 0.5),
        (lm.TweedieRegressor(power=1, alpha=0.3, **NEWTON), COUNTS),
        (lm.TweedieRegressor(power=1.4, alpha=0.3, fit_intercept=False, **NEWTON), COUNTS),
        (lm.TweedieRegressor(power=2, link="log", alpha=0, **NEWTON), COUNTS + 0.5),
    ],
)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_a_fitted_tweedie_model_is_stationary(estimator, y, weights):
    risk, w = fn.from_sklearn(clone(estimator).fit(X, y, sample_weight=weights), X, y, sample_weight=weights)
    assert np.abs(risk.gradient(w)).max() < 1e-9 < np.abs(risk.gradient(1.001 * w)).max()


@pytest.mark.parametrize("options", [{"power": 0}, {"power": 3}, {"power": 1.5, "link": "identity", "max_iter": 1}])
@pytest.mark.filterwarnings("ignore")
def test_other_tweedie_models_are_refused(options):
    with pytest.raises(ValueError, match="log link with a power from 1 to 2"):
        fn.from_sklearn(lm.TweedieRegressor(**options).fit(X, COUNTS + 5), X, COUNTS + 5)


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_a_fitted_quantile_model_is_optimal(weights):
    def fitted(quantile, alpha):
        model = lm.QuantileRegressor(quantile=quantile, alpha=alpha).fit(X, SCORE, sample_weight=weights)
        return fn.from_sklearn(model, X, SCORE, sample_weight=weights)

    risk, w = fitted(0.8, 0.05)
    nearby = w + 1e-3 * np.random.default_rng(0).normal(size=(300, 5))
    rivals = [fitted(*options)[1] for options in [(0.2, 0.05), (0.8, 0.025), (0.8, 0.1)]]
    assert risk.value(w) < min(map(risk.value, [*nearby, *rivals]))


SLOW = {"alpha": 0.2, "learning_rate": "invscaling", "eta0": 0.05, "power_t": 0.6, "tol": None, "random_state": 0}


@pytest.mark.parametrize(
    "estimator",
    [
        lm.SGDRegressor(**SLOW),
        lm.SGDRegressor(loss="huber", epsilon=0.5, **SLOW),
        lm.SGDRegressor(penalty="elasticnet", l1_ratio=0.3, **SLOW),
        lm.SGDRegressor(penalty=None, **SLOW),
        lm.SGDClassifier(loss="log_loss", class_weight="balanced", **SLOW),
        lm.SGDClassifier(loss="hinge", **SLOW),
        lm.SGDClassifier(loss="squared_hinge", penalty="l1", **SLOW),
        lm.SGDClassifier(loss="squared_error", class_weight={"yes": 2}, **SLOW),
    ],
    ids=lambda estimator: f"{estimator.loss}-{estimator.penalty}",
)
def test_stochastic_estimators_approach_the_minimiser(estimator):
    y = TWO if is_classifier(estimator) else COUNTS
    fitted = clone(estimator).set_params(max_iter=4000).fit(X, y, sample_weight=WEIGHTS)
    risk, w = fn.from_sklearn(fitted, X, y, sample_weight=WEIGHTS)
    np.testing.assert_allclose(risk.minimize(), w, atol=3e-3)


def test_pipelines_searches_and_data_frames():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(kind=pd.Categorical(np.arange(120) % 3))
    columns = make_column_transformer((OneHotEncoder(), ["kind"]), remainder=StandardScaler())
    pipeline = make_pipeline(columns, "passthrough", make_pipeline(lm.LogisticRegression(**NEWTON)))
    search = GridSearchCV(pipeline, {"pipeline__logisticregression__C": [0.1, 1]}, cv=2).fit(frame, pd.Series(TWO))
    risk, w = fn.from_sklearn(search, frame, pd.Series(TWO))
    assert risk.w_shape == (8,)
    assert np.abs(risk.gradient(w)).max() < 1e-9
    np.testing.assert_allclose(risk.X @ w[:-1] + w[-1], search.decision_function(frame))


def test_x_is_borrowed_and_coefficients_are_copied():
    matrix = sparse.csr_matrix(X)
    fitted = lm.LogisticRegression(fit_intercept=False, **NEWTON).fit(matrix, TWO)
    risk, w = fn.from_sklearn(fitted, matrix, TWO)
    assert np.shares_memory(risk.X.data, matrix.data)
    assert not np.shares_memory(w, fitted.coef_)
    np.testing.assert_array_equal(fn.from_sklearn(fitted.sparsify(), matrix, TWO)[1], w)


@pytest.mark.parametrize(
    ("estimator", "y", "message"),
    [
        (lm.Lasso(positive=True), COUNTS, "positive=True"),
        (lm.Ridge(), np.column_stack([COUNTS, SCORE]), "2 separate models"),
        (lm.SGDClassifier(), THREE, "3 separate models"),
        (lm.SGDClassifier(loss="modified_huber"), TWO, "modified_huber"),
        (lm.SGDRegressor(early_stopping=True), COUNTS, "early_stopping"),
        (lm.LogisticRegressionCV(Cs=2, l1_ratios=[0], refit=False, **FOLDS), TWO, "refit=False"),
        (lm.HuberRegressor(), COUNTS, "not HuberRegressor"),
        (lm.MultiTaskLasso(), COUNTS[:, None], "not MultiTaskLasso"),
        (type("Ridge", (lm.Ridge,), {})(), COUNTS, "must be, or end in"),
        (make_pipeline(TargetEncoder(), lm.Ridge()), SCORE, "TargetEncoder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_objectives_are_refused(estimator, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fn.from_sklearn(estimator.fit(X, y), X, y)


def test_data_that_does_not_fit_the_estimator_is_refused():
    frame = pd.DataFrame(X, columns=list("abcd"))
    fitted = lm.LogisticRegression().fit(frame, TWO)
    with pytest.raises(NotFittedError):
        fn.from_sklearn(lm.Ridge(), X, COUNTS)
    for features, y, weights, message in [
        (frame[list("bacd")], TWO, None, "was fitted on"),
        (X[:, :3], TWO, None, "3 columns"),
        (frame, TWO[1:], None, "119 entries"),
        (frame, np.where(TWO == "no", "never", TWO), None, "'never'"),
        (frame, TWO, WEIGHTS[1:], "sample_weight must have shape"),
        (frame, TWO, -WEIGHTS, "negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            fn.from_sklearn(fitted, features, y, sample_weight=weights)


def assert_stationary(model, features, y):
    risk, w = fn.from_sklearn(model, features, y)
    assert np.abs(risk.gradient(w)).max() < 1e-6


BARE = {"fit": lambda self, X, y: self, "transform": lambda self, X: 2 * X}
GAPS = np.where(np.random.default_rng(1).random(X.shape) < 0.1, np.nan, X)


@pytest.mark.parametrize(
    ("step", "features"),
    [
        (IterativeImputer(sample_posterior=True, random_state=0), GAPS),
        (make_column_transformer((IterativeImputer(sample_posterior=True), [0, 1, 2])), GAPS),
        (FunctionTransformer(lambda X: X + np.random.default_rng().normal(size=X.shape)), X),
        (FunctionTransformer(lambda X: np.add(X, 1, out=X)), X.copy()),
        (LocallyLinearEmbedding(random_state=0, reg=1.0), X),
    ],
)
def test_steps_that_fitted_on_other_features_are_refused(step, features):
    with pytest.raises(ValueError, match=rf"{type(step).__name__} (gives|gave).* other features"):
        fn.from_sklearn(make_pipeline(step, lm.Ridge()).fit(features, SCORE), features, SCORE)


@pytest.mark.parametrize(
    ("steps", "features"),
    [
        ([IterativeImputer(), PCA(3)], GAPS),
        ([StandardScaler(), FunctionTransformer(np.tanh)], X),
        ([PCA(3), type("Bare", (), BARE)()], X),
        ([StandardScaler(), PCA(3)], X.astype(np.float32)),
        ([CountVectorizer(), TfidfTransformer()], [f"word{i % 7} word{i % 5} word{i % 3}" for i in range(120)]),
        ([SimpleImputer(strategy="most_frequent"), OneHotEncoder()], pd.DataFrame({"kind": TWO})),
    ],
)
def test_steps_that_repeat_themselves_are_taken(steps, features):
    assert_stationary(make_pipeline(*steps, lm.Ridge(tol=1e-12)).fit(features, SCORE), features, SCORE)


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(copy=False), lm.Ridge()),
        make_pipeline("passthrough", make_pipeline(StandardScaler(copy=False), lm.Ridge())),
        make_pipeline(PCA(3, copy=False, svd_solver="full"), lm.Ridge()),
        lm.LinearRegression(copy_X=False),
    ],
)
def test_estimators_that_work_in_place(model):
    features = 3 * X + 5
    assert_stationary(model.fit(features.copy(), SCORE), features, SCORE)
    np.testing.assert_array_equal(features, 3 * X + 5)
    with pytest.raises(ValueError, match="Give `fit` a copy of X"):
        fn.from_sklearn(model.fit(features, SCORE), features, SCORE)


def test_a_scaled_intercept_is_right_or_refused():
    options = {"intercept_scaling": 5, **LIBLINEAR}
    search = lm.LogisticRegressionCV(Cs=[0.05], l1_ratios=[0], **options, **FOLDS).fit(X, TWO)
    with pytest.raises(ValueError, match="intercept_scaling"):
        fn.from_sklearn(search, X, TWO)
    assert_stationary(lm.LogisticRegression(C=search.C_, **options).fit(X, TWO), X, TWO)


def test_labels_are_kept_and_checked():
    frame, y = pd.DataFrame(X, columns=list("abcd")), pd.Series(TWO)
    model = lm.LogisticRegression(**LIBLINEAR).fit(frame, y)
    assert fn.from_sklearn(model, frame, y)[0].feature_names == [*"abcd", "intercept"]
    with pytest.raises(ValueError, match="label their rows differently"):
        fn.from_sklearn(model, frame.sort_values("a"), y)
