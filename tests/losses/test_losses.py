"""Each loss against 700-digit arithmetic and numerical derivatives, and the labels that users bring."""

import mpmath
import numpy as np
import pandas as pd
import pytest

import fastnoise as fn

from ..support.reference import LOSSES, assert_close, problem

SIZES = [0, 1e-300, 1e-20, 1e-8, 0.3, 1 - 2**-40, 1 + 2**-40, 2, 18, 33.3, 37, 100, 700, 709.7, 730, 746, 1e20, 1e150]
MARGINS = np.array([*SIZES, *(-size for size in SIZES[1:])])
# Each gives the value and the slope.
FORMULAS = {
    "quadratic": lambda m, y: ((m - y) ** 2, 2 * (m - y)),
    "huber": lambda m, y: (
        ((m - y) ** 2, 2 * (m - y)) if abs(m - y) <= 1 else (2 * abs(m - y) - 1, 2 * mpmath.sign(m - y))
    ),
    "poisson": lambda m, y: (mpmath.exp(m) - y * m, mpmath.exp(m) - y),
    "logistic": lambda m, y: (mpmath.log1p(mpmath.exp(-y * m)), -y / (1 + mpmath.exp(y * m))),
    "hinge": lambda m, y: (max(0, 1 - y * m), -y * (y * m <= 1)),
    "perceptron": lambda m, y: (max(0, -y * m), -y * (y * m <= 0)),
    "squared_hinge": lambda m, y: (max(0, 1 - y * m) ** 2, -2 * y * max(0, 1 - y * m)),
}


def assert_ulps(actual, expected):
    np.testing.assert_allclose(actual, np.array(expected, float), rtol=2e-15, atol=1e-307)


@pytest.mark.parametrize("loss", FORMULAS)
@mpmath.workdps(700)
def test_extreme_margins(loss):
    binary = loss not in ("quadratic", "huber", "poisson")
    for y in (-1, 1) if binary else (0, 3):
        risk = fn.LinearRisk([[1.0]], [y], loss, classes=[-1, 1] if binary else None)
        for margin in MARGINS:
            if loss == "poisson" and margin > 710:
                with pytest.raises(ValueError, match="row 0 overflows"):
                    risk.value([margin])
            else:
                found = [risk.value([margin]), risk.derivatives([margin])[0]]
                assert_ulps(found, FORMULAS[loss](mpmath.mpf(margin), y))


@pytest.mark.parametrize("label", range(3))
@mpmath.workdps(700)
def test_extreme_softmax_margins(label):
    risk = fn.LinearRisk([[1.0]], [label], "softmax", classes=[0, 1, 2])
    for margin in MARGINS:
        for w in ([margin, 0, 0], [margin, margin, -margin], [0, margin, margin / 2]):
            powers = [mpmath.exp(mpmath.mpf(m) - w[label]) for m in w]
            assert_ulps(risk.value(w), mpmath.log(sum(powers)))
            assert_ulps(risk.derivatives(w)[0], [p / sum(powers) - (k == label) for k, p in enumerate(powers)])


@pytest.mark.parametrize("loss", LOSSES)
def test_the_gradient_is_the_derivative_of_the_value(loss):
    X, y, w = problem(loss, 30, 4, intercept=True)
    options = {"l2": 0.3, "l1": 0.2, "intercept": True, "sample_weight": np.arange(30) % 3, "huber_delta": 1.7}
    risk, w = fn.LinearRisk(X, y, loss, **options), w.ravel()
    numerical = [(risk.value(w + step) - risk.value(w - step)) / 2e-6 for step in 1e-6 * np.eye(w.size)]
    assert_close(risk.gradient(w), numerical, 1e-8)


@pytest.mark.parametrize(
    ("loss", "w", "mean", "variance"),
    [
        ("hinge", [1, 0], [3 / 4, -1 / 4], 11 / 8),
        ("perceptron", [1, 0], [1, -1 / 4], 15 / 16),
        ("logistic", [0, 0], [1 / 8, -1 / 8], 11 / 32),
    ],
)
def test_worked_examples_on_the_kinks(loss, w, mean, variance):
    found = fn.moments(fn.LinearRisk([[1, 0], [0, 1], [1, 1], [1, -1]], [1, 1, -1, -1], loss, l1=0.5).gradients(w))
    assert (found.mean.tolist(), found.variance) == (mean, variance)


LABELS = {
    "0/1": lambda y: y,
    "-1/1": lambda y: 2.0 * y - 1,
    "1/2": lambda y: (y + 1).astype(np.uint8),
    "booleans": lambda y: y == 1,
    "column": lambda y: y[:, None],
    "huge": lambda y: y + 2**62,
    "huge objects": lambda y: [int(label) + 2**70 for label in y],
    "text": lambda y: np.array(["ham", "spam"])[y],
    "list of text": lambda y: [("ham", "spam")[label] for label in y],
    "bytes": lambda y: np.array([b"ham", b"spam"])[y],
    "objects": lambda y: np.array(["ham", "spam"], object)[y],
    "objects of bytes": lambda y: np.array([b"ham", b"spam"], object)[y],
    "variable-width text": lambda y: np.array(["ham", "spam"], "T")[y],
    "series": lambda y: pd.Series(np.array(["ham", "spam"])[y], index=np.arange(len(y))[::-1]),
    "categorical": lambda y: pd.Categorical.from_codes(y, ["ham", "spam"]),
    "nullable": lambda y: pd.array(y == 1, "boolean"),
}


@pytest.mark.parametrize("form", LABELS)
@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_labels_as_users_have_them(form, loss):
    X, y, w = problem("logistic", 1500, 3)
    y, w = (np.arange(1500) > 1400).astype(int), w if loss == "logistic" else np.array([w, 2 * w])
    labels = LABELS[form](y)
    risk = fn.LinearRisk(X, labels, loss)
    np.testing.assert_array_equal(risk.gradient(w), fn.LinearRisk(X, y, loss).gradient(w))
    swapped = fn.LinearRisk(X, labels, loss, classes=risk.classes[::-1])
    np.testing.assert_array_equal(swapped.gradient(w), fn.LinearRisk(X, 1 - y, loss).gradient(w))
    with pytest.raises(ValueError, match="only the label"):
        fn.LinearRisk(X[:9], LABELS[form](y[:9]), loss)


@pytest.mark.parametrize("classes", [127, 128, 129, 300])
def test_many_classes(classes):
    risk = fn.LinearRisk(np.ones((classes, 1)), np.arange(classes), "softmax")
    assert_close(risk.derivatives(np.zeros(classes)), 1 / classes - np.eye(classes))


@pytest.mark.parametrize(
    ("y", "loss", "options", "message"),
    [
        ([0, 1, 2], "hinge", {}, "has 3 labels"),
        ([0, 1, np.nan], "logistic", {}, r"y\[2\] is NaN"),
        (["a", "b", np.nan], "softmax", {}, r"y\[2\] is nan"),
        (["a", None, "b"], "softmax", {}, r"y\[1\] is None"),
        (pd.array([1, None, 0], "Int64"), "logistic", {}, r"y\[1\] is"),
        ([0, 1, 2], "logistic", {"classes": [0, 1]}, r"y\[2\] is 2"),
        ([0, 1, 1], "logistic", {"classes": ["0", "1"]}, "labels like"),
        ([0, 1, 1], "softmax", {"classes": [0, 1, 1]}, "distinct"),
        ([0.5, 1.5, 2.5], "softmax", {}, "fractions"),
        (np.eye(3), "softmax", {}, "one-dimensional"),
        ([0, 1j, 1], "softmax", {}, "complex"),
        (np.ma.masked_equal([0, 1, 2], 2), "logistic", {}, "masked"),
        ([0, -1, 1], "poisson", {}, r"y\[1\] is -1"),
        (["a", "b", "c"], "quadratic", {}, "text"),
        ([0, 1], "quadratic", {}, "2 entries"),
        ([0, 1, 1], "quadratic", {"classes": [0, 1]}, "classification"),
        ([0, 1, 1], "log", {}, "loss must be a Loss or one of"),
        ([0, 1, 1], "huber", {"l2": -1}, "l2"),
        ([0, 1, 1], "huber", {"sample_weight": [1, -1, 1]}, r"sample_weight\[1\] is negative"),
        ([0, 1, 1], "huber", {"sample_weight": [0, 0, 0]}, "all zero"),
    ],
)
def test_bad_targets_and_options(y, loss, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fn.LinearRisk(np.eye(3), y, loss, **options)
