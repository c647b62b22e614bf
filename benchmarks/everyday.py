"""Other interfaces and calls, and the inputs on which fastnoise does worst. None has a target but the import."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numba
import numpy as np

import fastnoise as fn
from fastnoise.integrations.numba import SamplerHandle, fill_batch

from .gradients import OnData
from .race import NOTES, Job, contender


@numba.njit
def our_batches(handle, size, count):
    rows, corrections, total = np.empty(size, np.int64), np.empty(size), 0
    for t in range(count):
        fill_batch(handle, t, rows, corrections)
        total += rows.sum()
    return total / (size * count)


@numba.njit
def numba_batches(n, size, count):
    rows, total = np.empty(size, np.int64), 0
    for _ in range(count):
        for i in range(size):
            rows[i] = np.random.randint(n)  # noqa: NPY002
        total += rows.sum()
    return total / (size * count)


class Compiled(Job):
    title, target, tolerance = "1e5 batches of {size} from compiled code, against Numba's `randint`", None, 0.02

    @contender
    def fastnoise(self):
        handle = SamplerHandle(fn.WithReplacement(10**6, self.size, rng=0))
        return lambda: our_batches(handle, self.size, 10**5)

    @contender
    def numba(self):
        return lambda: numba_batches(10**6, self.size, 10**5)


Compiled.enter(size=1)
Compiled.enter(size=32)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True)


class Import(Job):
    title, target = "starting Python and importing fastnoise, against NumPy alone", None

    def check(self, name, answer):
        if name == "fastnoise":
            program = "import numpy, time; t = time.perf_counter(); import fastnoise; print(time.perf_counter() - t)"
            added = np.median([float(python("-c", program).stdout) for _ in range(9)])
            NOTES.append(f"`import fastnoise` adds {1000 * added:.0f} ms to NumPy (target 30)")

    @contender
    def fastnoise(self):
        return lambda: python("-c", "import fastnoise")

    @contender
    def numpy(self):
        return lambda: python("-c", "import numpy")


Import.enter()


class CommandLine(OnData):
    title, target = "`fastnoise sweep` on a {n} x {m} `.npy` file, against a NumPy script", None
    SCRIPT = (
        "import sys, numpy as np; data = np.load(sys.argv[1], mmap_mode='r'); X, r = data[:, :-1], -data[:, -1] / 2;"
        "mean = r @ X / len(X); print('%.6g' % ((r * r) @ np.einsum('ij,ij->i', X, X) / len(X) - mean @ mean))"
    )

    def saved(self):
        path = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()), "data.npy")
        np.save(path, np.column_stack([self.X, self.y]))
        return path

    def check(self, name, answer):
        assert f"{fn.moments(self.risk.gradients(0 * self.w)).variance:.6g}" in answer.stdout

    @contender
    def fastnoise(self):
        path = self.saved()
        return lambda: python("-m", "fastnoise", "sweep", path, "--batch-sizes", "1", "--schemes", "with-replacement")

    @contender
    def numpy(self):
        path = self.saved()
        return lambda: python("-c", self.SCRIPT, path)


CommandLine.enter(n=2 * 10**6, m=30)


class StratifiedNoise(OnData):
    title, target = "stratified `noise`, {layout}, {n} x {m}", None

    def labels(self):
        return np.arange(self.n) % 5

    @contender
    def fastnoise(self):
        sampler = fn.Stratified(self.labels(), 5)
        return lambda: fn.noise(self.risk.gradients(self.w), sampler).second_moment

    @contender
    def numpy(self):
        members = self.labels() == np.arange(5)[:, None]
        sizes = members.sum(1)

        def closed_form():
            r = self.residuals()
            sums, squares = (members * r) @ self.X, members @ (r * r * np.einsum("ij,ij->i", self.X, self.X))
            return (sizes @ squares - np.vdot(sums, sums)) / self.n**2

        return closed_form


for n, m, layout in [(20, 3, "float64"), (300_007, 21, "float64"), (97, 100_003, "Fortran")]:
    StratifiedNoise.enter(n=n, m=m, layout=layout)


class Minimize(OnData):
    title, target, tolerance = "`minimize`, logistic, {layout}, {n} x {m}", None, 1e-6

    def prepare(self):
        super().prepare()
        self.risk = fn.LinearRisk(self.X, self.y, "logistic", l2=1e-3)

    def check(self, name, answer):
        assert np.abs(self.risk.gradient(answer)).max() < 1e-8

    @contender
    def fastnoise(self):
        return self.risk.minimize

    @contender
    def sklearn(self):
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(C=1 / (2e-3 * self.n), fit_intercept=False, tol=1e-10, solver="newton-cg")
        return lambda: model.fit(self.X, self.y).coef_[0]


for n, m, layout in [(200_000, 30, "float64"), (200, 1000, "float64"), (50_000, 5000, "CSR")]:
    Minimize.enter(n=n, m=m, layout=layout)
