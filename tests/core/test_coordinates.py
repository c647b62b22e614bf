"""The kinked quadratic solvers against an enumeration of all corners, and their manners."""

import _thread
import itertools
import threading

import numpy as np
import pytest
from scipy import sparse

import fastnoise as fn
from fastnoise._core.optim.coordinates import RowDescent
from fastnoise._core.passes.model import Model
from fastnoise.inputs.matrix import as_rows
from fastnoise.solvers.active_set import active_set


def value(matrix, linear, limits, x):
    return x @ matrix @ x / 2 + linear @ x + limits @ np.abs(x)


def least_value(matrix, linear, limits, low, high):
    """Each coordinate is on a bound, at 0, or free on one side of it."""
    best = np.inf
    for states in itertools.product(range(5), repeat=len(linear)):
        x, sides = np.choose(states, [low, high, 0, 0, 0]), np.choose(states, [0, 0, 0, -1, 1])
        free = sides != 0
        x[free] = np.linalg.lstsq(matrix[free][:, free], -(linear + matrix @ x + limits * sides)[free], rcond=None)[0]
        best = min(best, value(matrix, linear, limits, np.clip(x, low, high)))
    return best


@pytest.mark.parametrize("rank", [1, 2, 4])
@pytest.mark.parametrize("seed", range(6))
def test_sweeps_find_the_best_corner(rank, seed):
    rng = np.random.default_rng(seed)
    rows, linear, limits = rng.normal(size=(4, rank)) + 8, rng.normal(size=4), rng.random(4) * [0, 0.3, 0.3, 1]
    matrix, low, high = rows @ rows.T, -3 * rng.random(4) * [1, 0, 1, 1], 3 * rng.random(4)
    least = least_value(matrix, linear, limits, low, high)
    model = Model(as_rows(sparse.csr_array(rows) if seed % 2 else rows, "X")[1])
    descent = RowDescent(model, np.zeros(4), limits, low, high, matrix.diagonal(), 1e-9, linear, 0.0, 0.0, 0.0)
    descent.descend(np.arange(4), 1, 1e6, np.inf)
    assert (np.clip(descent.x, low, high) == descent.x).all()
    assert value(matrix, linear, limits, descent.x) == pytest.approx(least, abs=1e-10)


@pytest.mark.parametrize("rank", [1, 2, 4])
@pytest.mark.parametrize("seed", range(6))
def test_the_active_set_finds_the_best_corner(rank, seed):
    rng = np.random.default_rng(seed)
    rows, limits, start = rng.normal(size=(4, rank)) + 8, rng.random(4) * [0, 0.3, 0.3, 1], rng.normal(size=4).round()
    matrix, linear = rows @ rows.T, rows @ rng.normal(size=rank)
    x = active_set(matrix, linear + matrix @ start, start, limits, 1e-10)
    least = least_value(matrix, linear, limits, np.full(4, -99.0), np.full(4, 99.0))
    assert value(matrix, linear, limits, x) == pytest.approx(least, abs=1e-10)


def test_a_slope_without_curvature_or_a_corner_has_no_minimum():
    assert active_set(np.ones((2, 2)), np.array([1.0, -1]), np.zeros(2), 0.1, 1e-10) is None


def test_ctrl_c_stops_an_endless_descent():
    model = Model(as_rows(np.array([[1.0], [1.0]]), "X")[1])
    descent = RowDescent(model, np.zeros(2), 0, -np.inf, np.inf, np.ones(2), 1, np.array([9.0, -9]), 0, 0, 0)
    alarm = threading.Timer(0.05, _thread.interrupt_main)
    alarm.start()
    with pytest.raises(KeyboardInterrupt):
        descent.descend(np.arange(2), 1, 1e15)
    assert descent.x[0] < -9


@pytest.mark.parametrize("l1", [1e-3, 0.3, 3])
@pytest.mark.parametrize("floor", [1, 1e-7])
def test_a_streams_lasso_meets_its_optimality_conditions(l1, floor):
    scales, w_true = np.logspace(0, 1, 60), np.sin(np.arange(60))
    covariance = (floor * np.eye(60) + np.cos(np.subtract.outer(range(60), range(60)))) * np.outer(scales, scales)
    w = fn.GaussianRegression(w_true, covariance, 1.0, l1=l1).minimize()
    slopes = 2 * covariance @ (w - w_true)
    assert np.where(w, np.abs(slopes + l1 * np.sign(w)), np.abs(slopes) - l1).max() < 1e-10
