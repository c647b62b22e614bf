"""Every call on gradients, on narrow, tall, wide and sparse data, against NumPy's closed form for it.

The ratios print as a grid.
"""

import numpy as np
from scipy import sparse

import fastnoise as fn

from .gradients import OnData
from .problems import RESIDUALS
from .race import contender

L2, STRATA = 0.1, 5
SHAPES = [
    (3001, 1, "float64"),
    (5003, 37, "Fortran"),
    (300_007, 21, "float64"),
    (97, 100_003, "float64"),
    (97, 100_003, "Fortran"),
    (50_021, 30_011, "skewed CSR"),
]


class Everyday(OnData):
    """A subclass has `ours`, `theirs` and the name of its `call`. It is run on every shape that suits it."""

    target, needs_dense, widest = 1, False, None

    def __init_subclass__(cls):
        cls.title = f"{cls.call}, {{layout}}, {{n}} x {{m}}"
        for n, m, layout in SHAPES:
            if not (cls.needs_dense and "CSR" in layout) and m <= (cls.widest or m):
                cls.enter(n=n, m=m, layout=layout, cell=(cls.call, f"{n} x {m}, {layout}"))

    def prepare(self):
        super().prepare()
        self.risk, self.ridge = fn.LinearRisk(self.X, self.y, self.loss, l2=L2), 2 * L2 * self.w
        self.rng, self.size = np.random.Generator(np.random.SFC64(0)), min(16, self.n // 2)
        self.sampler = self.make_sampler()

    def make_sampler(self):
        return fn.WithReplacement(self.n, self.size, rng=0)

    def slopes(self):
        return RESIDUALS[self.loss](self.X @ self.w, self.y)

    def gradients(self):
        return self.risk.gradients(self.w)

    def squared_norms(self):
        margins = self.X @ self.w
        r = RESIDUALS[self.loss](margins, self.y)
        return r, r * r * self.row_squares() + 4 * L2 * r * margins + self.ridge @ self.ridge

    @contender
    def fastnoise(self):
        return self.ours

    @contender
    def numpy(self):
        return self.theirs


class Value(Everyday):
    call = "`value`"

    def ours(self):
        return self.risk.value(self.w)

    def theirs(self):
        return np.logaddexp(0, -self.y * (self.X @ self.w)).mean() + L2 * (self.w @ self.w)


class Gradient(Everyday):
    call = "`gradient`"

    def ours(self):
        return self.risk.gradient(self.w)

    def theirs(self):
        return self.slopes() @ self.X / self.n + 2 * L2 * self.w


class SomeRows(Everyday):
    call = "`gradient` of some rows"

    def prepare(self):
        super().prepare()
        self.rows = self.rng.integers(self.n, size=min(self.n // 4, 500))

    def ours(self):
        return self.risk.gradient(self.w, self.rows)

    def theirs(self):
        X = self.X[self.rows]
        return RESIDUALS[self.loss](X @ self.w, self.y[self.rows]) @ X / len(self.rows) + 2 * L2 * self.w


class Derivatives(Everyday):
    call = "`derivatives`"

    def ours(self):
        return self.risk.derivatives(self.w)

    def theirs(self):
        return self.slopes()


class Norms(Everyday):
    call = "`norms`"

    def ours(self):
        return self.gradients().norms()

    def theirs(self):
        return np.sqrt(self.squared_norms()[1])


class ToArray(Everyday):
    call, needs_dense = "`toarray`", True

    def ours(self):
        return self.gradients().toarray()

    def theirs(self):
        q = self.slopes()[:, None] * self.X
        q += self.ridge
        return q


class CovarianceMatrix(Everyday):
    call, widest = "covariance", 1000

    def ours(self):
        return fn.moments(self.gradients(), covariance=True).covariance

    def theirs(self):
        z = self.slopes()[:, None] * self.X
        z -= z.mean(0)
        return z.T @ z / self.n


class FourthMoment(Everyday):
    call, widest = "fourth moment of the `noise`", 1000

    def ours(self):
        return fn.noise(self.gradients(), self.sampler, fourth=True).fourth_moment

    def theirs(self):
        z = self.slopes()[:, None] * self.X
        z -= z.mean(0)
        squares, covariance = np.einsum("ij,ij->i", z, z), z.T @ z / self.n
        pairs = covariance.trace() ** 2 + 2 * np.vdot(covariance, covariance)
        return (squares @ squares / self.n + (self.size - 1) * pairs) / self.size**3


class UniformNoise(Everyday):
    call = "`noise`, uniform"

    def ours(self):
        return fn.noise(self.gradients(), self.sampler).second_moment

    def theirs(self):
        r = self.slopes()
        mean = r @ self.X / self.n
        return ((r * r) @ self.row_squares() / self.n - mean @ mean) / self.size


class ImportanceNoise(UniformNoise):
    call = "`noise`, importance"

    def make_sampler(self):
        self.p = self.rng.lognormal(size=self.n)
        self.p /= self.p.sum()
        return fn.Importance(self.p, self.size)

    def theirs(self):
        r, squares = self.squared_norms()
        mean = r @ self.X / self.n + self.ridge
        return ((squares / self.p).sum() / self.n**2 - mean @ mean) / self.size


class PoissonNoise(UniformNoise):
    call = "`noise`, Poisson"

    def make_sampler(self):
        return fn.Poisson(self.n, self.size)

    def theirs(self):
        return self.squared_norms()[1].mean() * (1 / self.size - 1 / self.n)


class StratifiedNoise(UniformNoise):
    call = "`noise`, stratified"

    def make_sampler(self):
        labels = np.arange(self.n) % STRATA
        self.members = labels == np.arange(STRATA)[:, None]
        self.sizes = self.members.sum(1)
        return fn.Stratified(labels, STRATA)

    def theirs(self):
        r = self.slopes()
        sums, squares = (self.members * r) @ self.X, self.members @ (r * r * self.row_squares())
        return (self.sizes @ squares - np.vdot(sums, sums)) / self.n**2


class MidEpochNoise(UniformNoise):
    call = "`noise`, mid-epoch"

    def make_sampler(self):
        sampler = fn.Reshuffling(self.n, self.size, rng=0)
        sampler.seek(sampler.batches_per_epoch // 2)
        self.unused = fn.LazyPermutation(self.n, rng=0)[sampler.position * self.size :]
        return sampler

    def theirs(self):
        r, kept, left = self.slopes(), np.zeros(self.n), len(self.unused)
        kept[self.unused] = r[self.unused]
        mean = kept @ self.X / left
        bias, variance = mean - r @ self.X / self.n, (kept * kept) @ self.row_squares() / left - mean @ mean
        return bias @ bias + variance * (left - self.size) / (self.size * (left - 1))


class FewBatches(Everyday):
    call = "`simulate`, a few batches"

    def prepare(self):
        super().prepare()
        self.batches = 100 if self.m < 1000 else 5

    def check(self, name, answer):
        exact = fn.noise(self.gradients(), self.sampler).second_moment
        assert exact / 3 < answer[0] < 3 * exact and 0 < answer[1] < exact

    def ours(self):
        found = fn.simulate(self.gradients(), self.sampler, batches=self.batches)
        return found.second_moment, found.second_moment_error

    def theirs(self):
        r, rows = self.slopes(), self.rng.integers(self.n, size=(self.batches, self.size))
        if sparse.issparse(self.X):
            sums = np.array([r[batch] @ self.X[batch] for batch in rows])
        else:
            sums = (r[rows][:, None] @ self.X[rows])[:, 0]
        noises = sums / self.size - r @ self.X / self.n
        squares = np.einsum("ij,ij->i", noises, noises)
        return squares.mean(), squares.std(ddof=1) / self.batches**0.5


class ShortDescent(Everyday):
    call, steps = "`sgd`, 20 steps", 20

    def ours(self):
        return fn.sgd(self.risk, self.w, self.sampler, 1e-3, steps=self.steps).w[0]

    @contender
    def numpy(self):
        batches = self.make_sampler().draw(self.steps)

        def loop():
            w = self.w.copy()
            for rows in batches:
                X = self.X[rows]
                w -= 1e-3 * (RESIDUALS[self.loss](X @ w, self.y[rows]) @ X / self.size + 2 * L2 * w)
            return w

        return loop
