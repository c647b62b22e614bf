"""The constants of linear risks, against explicit gradients at pairs of points and explicit Hessians."""

from dataclasses import astuple

import mpmath
import numpy as np
import pytest
from scipy import sparse

import fastnoise as fn

from ..support.reference import LAYOUTS, LOSSES, explicit_gradients, problem

SMALL_X = np.array([[1.0, 0], [0, 1], [1, 1], [1, -1]])


def test_worked_example():
    found = fn.LinearRisk(SMALL_X, [1, 2, 0, -1], "quadratic", l2=0.5).constants()
    assert astuple(found) == pytest.approx((2.5, 5, 0, 3, 0, 2.5))


def test_hinge_with_lasso():
    found = fn.LinearRisk(SMALL_X, [1, 1, -1, -1], "hinge", l2=0.25, l1=0.5).constants()
    assert astuple(found) == pytest.approx((0.5, 0.5, 2 * 2**0.5, 0.5, 1.5**0.5 + 2**0.5, 0.5))


@pytest.mark.parametrize("loss", [loss for loss in LOSSES if loss != "poisson"])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize(("l2", "l1", "weighted"), [(0, 0, False), (0.3, 0, True), (20, 0.2, True)])
def test_inequalities_hold_on_pairs_of_points(loss, intercept, l2, l1, weighted):
    X, y, w = problem(loss, 9, 3, intercept=intercept)
    rng = np.random.default_rng(1)
    options = {"l2": l2, "l1": l1, "intercept": intercept, "sample_weight": rng.random(9) ** 2 if weighted else None}
    risk = fn.LinearRisk(X, y, loss, **options)
    c = risk.constants()
    assert 0 <= c.nu <= c.delta_risk <= c.delta_ms <= c.delta
    slack = 1 + 1e-7
    for scale, gap in rng.choice([0, 1e-3, 1, 100], (60, 2)):
        v = scale * rng.normal(size=w.shape)
        move = (gap or 0.1) * rng.normal(size=w.shape) * (rng.random(w.shape) < 0.6)
        at_v, d = explicit_gradients(X, y, v, loss, **options), np.linalg.norm(move)
        change = explicit_gradients(X, y, v + move, loss, **options) - at_v
        norms = np.linalg.norm(change, axis=1)
        assert norms.max() <= slack * (c.delta * d + c.delta2)
        assert np.sqrt(np.mean(norms**2)) <= slack * (c.delta_ms * d + c.delta2_ms)
        assert np.linalg.norm(change.mean(0)) <= slack * (c.delta_risk * d + c.delta2_ms)
        assert slack * risk.value(v + move) >= risk.value(v) + at_v.mean(0) @ move.ravel() + c.nu / 2 * d * d


@pytest.mark.parametrize(("loss", "share"), [("quadratic", 2), ("huber", 2), ("squared_hinge", 2), ("logistic", 0.25)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_smooth_constants_are_those_of_the_steepest_hessians(loss, share, layout):
    X, y, _ = problem(loss, 30, 4)
    weights = np.linspace(0, 2, 30)
    hessians = share * np.einsum("i,ij,ik->ijk", weights, X, X) + 0.6 * np.eye(4)
    c = fn.LinearRisk(LAYOUTS[layout](X), y, loss, l2=0.3, sample_weight=weights).constants()
    spectrum = np.linalg.eigvalsh(hessians.mean(0))
    assert c.delta == pytest.approx(np.linalg.eigvalsh(hessians).max())
    assert c.delta_ms**2 == pytest.approx(np.linalg.eigvalsh((hessians @ hessians).mean(0))[-1])
    assert (c.nu, c.delta_risk) == pytest.approx((spectrum[0] if loss == "quadratic" else 0.6, spectrum[-1]))


@pytest.mark.parametrize(("width", "l2"), [(65, 0), (250, 0), (250, 3.0)])
def test_iterated_eigenvalues_are_close_and_on_the_safe_side(width, l2):
    X, y, _ = problem("quadratic", 300, width)
    spectrum = 2 * np.linalg.eigvalsh(X.T @ X / 300) + 2 * l2
    stream = fn.GaussianRegression(np.ones(width), X.T @ X / 300, 1.0, l2=l2)
    for c in (fn.LinearRisk(X, y, "quadratic", l2=l2).constants(), stream.constants()):
        assert -1e-12 < 1 - c.nu / spectrum[0] < 2e-8
        assert -1e-12 < c.delta_risk / spectrum[-1] - 1 < 2e-8


def test_softmax_curvature_is_attained():
    risk = fn.LinearRisk([[2.0], [2.0]], [0, 1], "softmax")
    move = 1e-6 * np.array([[1.0], [-1.0]])
    slope = np.linalg.norm(risk.gradient(move) - risk.gradient(0 * move)) / np.linalg.norm(move)
    assert risk.constants().delta_risk == pytest.approx(slope)


def test_the_penalty_does_not_curve_the_intercept():
    X, y, _ = problem("logistic", 20, 3)
    assert fn.LinearRisk(X, y, "logistic", l2=5, intercept=True).constants().nu == 0
    rows = np.column_stack([X, np.ones(20)])
    least = np.linalg.eigvalsh(rows.T @ rows / 10 + np.diag([10, 10, 10, 0]))[0]
    assert fn.LinearRisk(X, y, "quadratic", l2=5, intercept=True).constants().nu == pytest.approx(least)


def test_dependent_columns_are_not_strongly_convex():
    X, y, _ = problem("quadratic", 20, 3)
    assert fn.LinearRisk(np.column_stack([X, X.sum(1)]), y, "quadratic").constants().nu == 0


def test_nu_of_a_column_with_a_huge_offset():
    X = np.random.default_rng(0).normal(size=(12, 2)) * [1, 1e-3] + [1e8, 0]
    with mpmath.workdps(60):
        rows = mpmath.matrix(np.column_stack([X, np.ones(12)]).tolist())
        least = float(min(mpmath.eigsy(rows.T * rows / 6, eigvals_only=True)))
    assert fn.LinearRisk(X, X[:, 1], "quadratic", intercept=True).constants().nu == pytest.approx(
        least, rel=1e-5, abs=0
    )


@pytest.mark.parametrize("intercept", [False, True])
def test_wide_rows_need_no_square_matrix(intercept):
    rng = np.random.default_rng(0)
    used = rng.normal(size=(40, 60)) * (rng.random((40, 60)) < 0.3) + 0.2
    X = sparse.hstack([sparse.csr_array(used), sparse.csr_array((40, 150_000))], format="csr")
    options = {"l2": 0.1, "intercept": intercept, "sample_weight": rng.random(40)}
    wide, narrow = (fn.LinearRisk(rows, np.ones(40), "quadratic", **options).constants() for rows in (X, used))
    assert astuple(wide)[1:] == pytest.approx(astuple(narrow)[1:], rel=1e-7)
    assert wide.delta_ms >= narrow.delta_ms * (1 - 1e-14)
    assert narrow.nu / 10 < wide.nu <= narrow.nu * (1 + 1e-12)


def test_generated_rows():
    risk = fn.GaussianRegression([1.0, 2, 3], [1.0, 2, 3], 1.0, l2=0.1).sample(500, rng=0)
    stored = fn.LinearRisk(*risk.toarrays(), "quadratic", l2=0.1)
    assert astuple(risk.constants()) == pytest.approx(astuple(stored.constants()))


@pytest.mark.parametrize(
    ("X", "loss", "message"),
    [
        (SMALL_X, "poisson", "no Lipschitz constants"),
        (SMALL_X * 1e100, "quadratic", "overflow"),
        (np.where(SMALL_X < 0, np.nan, SMALL_X), "quadratic", "X has NaN in row 3"),
    ],
)
def test_refusals(X, loss, message):
    with pytest.raises(ValueError, match=message):
        fn.LinearRisk(X, np.ones(4), loss).constants()
