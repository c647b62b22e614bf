import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest

import fastnoise as fn

from .support.paths import ROOT
from .support.processes import measures_memory

SCRIPT = ROOT / "docs" / "examples" / "huge_n.py"


def run(part):
    done = subprocess.run([sys.executable, SCRIPT, part], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [dict(field.split("=") for field in line.split()) for line in done.stdout.splitlines()]


@measures_memory
def test_more_than_2_to_the_32_generated_rows_take_no_more_memory():
    small, huge = run("generated")
    assert int(huge["n"]) == 2**32 + 10**6
    assert int(huge["peak_MiB"]) < min(int(small["peak_MiB"]) + 10, 200)
    # The gradient -2 x (x + e / 2) has variance 9. Its standard error is 5e-4 here, and 3e-2 if the count wraps.
    assert float(huge["variance"]) == pytest.approx(9, abs=2.5e-3)
    assert abs(float(small["variance"]) - 9) > 2.5e-3


@measures_memory
def test_a_memmap_is_swept_under_a_cap_that_forbids_a_copy():
    (found,) = run("memmap")
    assert found["copy"] == "refused" and float(found["variance"]) == 128


def test_rows_past_2_to_the_32_are_new_rows():
    g = fn.GaussianRegression([1.0], [[1.0]], 0.5).sample(2**40, rng=0).gradients([0.0])
    rows = np.arange(100) + np.array([[0], [2**31], [2**32], [2**33]])
    assert len(np.unique(g.toarray(rows.ravel()))) == 400


def test_a_sweep_keeps_64_bit_counts(tmp_path, monkeypatch):
    n, b = 10**10 + 1, 2**33 + 1
    known = fn.Moments(n, np.array([2.0]), 3.0)
    monkeypatch.setattr("fastnoise.sweeps.noise_sweeps.moments_along", lambda risk, points: [known])
    risk = fn.GaussianRegression([1.0], [[1.0]], 0.5).sample(n, rng=0)
    for _ in range(2):
        table = fn.noise_sweep(risk, [0], batch_sizes=b, schemes=["reshuffling", "poisson"], path=tmp_path / "f")
        assert table["n"].tolist() == [n, n] and table["batch_size"].tolist() == [b, b]
        expected = [float(Fraction(3 * (n - b), b * (n - 1))), float(Fraction(7 * (n - b), b * n))]
        assert table["exact"].tolist() == pytest.approx(expected, rel=1e-15, abs=0)
