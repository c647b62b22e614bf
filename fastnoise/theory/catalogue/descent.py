"""What the noise does to SGD, against the exact recursion of its second moments and against real runs."""

import itertools
from collections.abc import Iterator

import numpy as np

from ..._core.runtime.aliases import Floats
from ...risks.linear import LinearRisk
from ...sampling.sampler import Sampler
from ...sampling.streaming import Streaming
from ...sampling.with_replacement import WithReplacement
from ...training.descent import sgd
from ...training.schedules import EpochDoubling
from .. import bounds, formulas, interpolation, steady
from . import enumeration
from .comparisons import DRAWS, RECURSION, STANDARD_ERRORS, Cases, Comparison, Topic, at_least, at_most, equal
from .enumeration import Law
from .problems import LOPSIDED, POINT, RIDGE, ROWS, STRATA, TARGETS, N, isotropic, line, ordinary, probes, rows_at
from .streams import gaussian_nodes, gaussian_stream

checks = Topic()


class Recursion:
    """Least squares under SGD. A step maps (error, 1) by a random matrix, so its second moments follow a fixed one."""

    def __init__(self, X: Floats, y: Floats, l2: float, law: Law) -> None:
        self.law, self.width = law, X.shape[1]
        # Each batch's estimate is hessians @ w - pulls.
        self.hessians = np.tensordot(law.factors, 2 * X[:, :, None] * X[:, None] + 2 * l2 * np.eye(self.width), 1)
        pulls = law.factors @ (2 * X * y[:, None])
        self.best = np.linalg.solve(law.average(self.hessians), law.average(pulls))
        self.at_best = self.hessians @ self.best - pulls

    def _operator(self, maps: Floats) -> Floats:
        operator: Floats = np.einsum("k,kab,kcd->acbd", self.law.probabilities, maps, maps).reshape(maps[0].size, -1)
        return operator

    def _errors(self, step: float, steps: int, start: Floats) -> Floats:
        """E error error', after these steps from the error `start`."""
        maps = np.tile(np.eye(self.width + 1), (len(self.hessians), 1, 1))
        maps[:, :-1] -= step * np.dstack([self.hessians, self.at_best])
        state = np.append(start, 1)
        moments = np.linalg.matrix_power(self._operator(maps), steps) @ np.kron(state, state)
        # The last entry is 1, but for the rounding of the probabilities.
        errors: Floats = moments.reshape(len(state), -1)[:-1, :-1] / moments[-1]
        return errors

    def msd(self, step: float, steps: int, start: Floats) -> float:
        return float(np.trace(self._errors(step, steps, start)))

    def limits(self, step: float) -> tuple[float, float]:
        """The MSD and the excess risk, long after the start is forgotten."""
        errors = self._errors(step, int(200 / step), np.ones(self.width))
        return float(np.trace(errors)), float(np.sum(self.law.average(self.hessians) * errors) / 2)

    def max_step(self) -> float:
        """The step from which some start makes the second moments grow."""
        from scipy.optimize import brentq

        def growth(step: float) -> float:
            return float(np.linalg.eigvalsh(self._operator(np.eye(self.width) - step * self.hessians))[-1]) - 1

        return float(brentq(growth, 1e-4, 100, xtol=1e-15))


def _recursion(risk: LinearRisk, law: Law) -> Recursion:
    return Recursion(risk.X, np.asarray(risk.y), risk.l2, law)


@checks.named("msd-bound")
def _msd_bound() -> Cases:
    for risk in (line([1, 1], [1, -1]), isotropic(), ordinary("quadratic")):
        (sampler, law), known = enumeration.with_replacement(risk.n, 2), risk.constants()
        found, start = bounds.bound(risk, sampler), np.full(risk.w_shape, 10.0)
        longest = 2 * known.nu / (known.delta_risk**2 + found.beta2)
        for share, steps in itertools.product((0.01, 0.5, 0.99), (1, 10, 10_000)):
            limit = formulas.msd_bound(known, found.beta2, found.sigma2, share * longest, steps, float(start @ start))
            yield at_most(limit, _recursion(risk, law).msd(share * longest, steps, start), RECURSION)
    for risk in (ordinary("logistic"), ordinary("hinge"), ordinary("quadratic", l1=2.0)):
        sampler, law = enumeration.without_replacement(N, 2)
        found, known = bounds.bound(risk, sampler), risk.constants()
        for (w, d), step in itertools.product(probes(risk), (0.01, 0.2)):
            rate, drive = formulas.msd_recursion(known, found.beta2, found.sigma2, step)
            errors = w - step * law.factors @ rows_at(risk, w) - found.minimizer
            yield at_most(rate * d * d + drive, float(law.average(np.sum(errors**2, axis=1))))


@checks.named("msd-first-order")
def _msd_first_order() -> Cases:
    # No error reaches this Huber threshold, so the recursion is exact where the library goes to first order.
    risk, step = LinearRisk(ROWS, TARGETS, "huber", l2=RIDGE, huber_delta=1e3), 1e-6
    for sampler, law in (enumeration.with_replacement(N, 2), enumeration.importance(LOPSIDED, 1)):
        predicted, (msd, excess) = steady.steady_state(risk, sampler, step), _recursion(risk, law).limits(step)
        yield equal(predicted.msd, msd, RECURSION, allowed=1e-3 * msd)
        yield equal(predicted.excess_risk, excess, RECURSION, allowed=1e-3 * excess)
    risk, sampler, step = ordinary("logistic"), WithReplacement(N, 1, rng=0), 0.005
    predicted, best = steady.steady_state(risk, sampler, step), risk.minimize()
    path = np.asarray(sgd(risk, best, sampler, step, steps=50_000, runs=100, record_every=250, record_path=True).path)
    per_run = np.sum((path[:, 10:] - best) ** 2, axis=2).mean(1)
    next_order = step * risk.constants().delta_ms * per_run.mean()
    allowed = STANDARD_ERRORS * per_run.std(ddof=1) / len(per_run) ** 0.5 + next_order
    yield equal(predicted.msd, per_run.mean(), DRAWS, allowed=allowed)


def _ridge_cases() -> Iterator[tuple[LinearRisk, Sampler, Recursion]]:
    risk = ordinary("quadratic")
    for sampler, law in (
        enumeration.with_replacement(N, 1),
        enumeration.with_replacement(N, 3),
        enumeration.without_replacement(N, 4),
        enumeration.importance(LOPSIDED, 2),
        enumeration.poisson(LOPSIDED),
        enumeration.stratified(STRATA, [1, 2]),
    ):
        yield risk, sampler, _recursion(risk, law)


def _limits_agree(predicted: steady.SteadyState, recursion: Recursion, step: float) -> Comparison:
    return equal([predicted.msd, predicted.excess_risk], recursion.limits(step), RECURSION)


@checks.named("msd-exact-quadratic")
def _msd_exact_quadratic() -> Cases:
    for (risk, sampler, recursion), share in itertools.product(_ridge_cases(), (0.1, 0.8)):
        step = share * recursion.max_step()
        yield _limits_agree(steady.steady_state(risk, sampler, step), recursion, step)


@checks.named("mean-square-stability")
def _mean_square_stability() -> Cases:
    for risk, sampler, recursion in _ridge_cases():
        yield equal(steady.steady_state(risk, sampler, 1e-3).max_step, recursion.max_step(), RECURSION)


@checks.named("msd-exact-gaussian")
def _msd_exact_gaussian() -> Cases:
    nodes = gaussian_nodes(3)
    for l2, size in itertools.product((0.0, RIDGE), (1, 2)):
        recursion = Recursion(nodes.X, nodes.y, l2, nodes.batches(size))
        step = 0.7 * recursion.max_step()
        predicted = steady.steady_state(gaussian_stream(l2), Streaming(size, rng=0), step)
        yield _limits_agree(predicted, recursion, step)
        yield equal(predicted.max_step, recursion.max_step(), RECURSION)


@checks.named("epoch-doubling")
def _epoch_doubling() -> Cases:
    for risk, distance in itertools.product((line([1, 1], [1, -1]), isotropic()), (0.0, 30.0)):
        sampler, known = WithReplacement(risk.n, 1, rng=0), risk.constants()
        found = bounds.bound(risk, sampler)
        step = known.nu / (known.delta_risk**2 + found.beta2)
        schedule = EpochDoubling(step, int(np.ceil(4 / (step * known.nu))))
        terms, target = {"nu": known.nu, "a0": found.sigma2, "distance2": distance**2}, 0.1
        epochs, start = schedule.epochs_for(target, **terms), found.minimizer + distance / len(found.minimizer) ** 0.5
        runs = sgd(risk, start, sampler, schedule, steps=schedule.steps_for(epochs), runs=200)
        errors = np.sum((np.asarray(runs.averages) - found.minimizer) ** 2, axis=2).mean(0)
        for epoch, error in enumerate(errors, 1):
            yield at_most(schedule.error_bound(epoch, **terms), error, DRAWS)
        # The bound has just been checked, so the predicted count reaches the target if the bound there does.
        yield at_most(target, schedule.error_bound(epochs, **terms), DRAWS)


@checks.named("interpolation-rate")
def _interpolation_rate() -> Cases:
    risks = line([1, 1, 0.95, 0.9], [0, 0, 0, 0]), LinearRisk(ROWS, ROWS @ POINT, "quadratic")
    for risk, scheme in itertools.product(risks, (enumeration.with_replacement, enumeration.without_replacement)):
        sampler, law = scheme(risk.n, 2)
        best, w = interpolation.interpolation_step(risk, sampler), np.ones(risk.w_shape)
        factor, q, before = law.moment(np.eye(risk.n)) / (1 - 1 / risk.n), rows_at(risk, w), risk.value(w)
        squares = float(np.sum(q * q) / risk.n), float(np.sum(q.mean(0) ** 2))
        for step in (best.step / 10, best.step, 2 / best.smoothness):
            after = float(law.average(np.mean((np.asarray(risk.y) - (w - step * law.factors @ q) @ risk.X.T) ** 2, 1)))
            yield at_most(before - formulas.interpolation_decrease(best.smoothness, factor, step, *squares), after)
            rate = formulas.interpolation_rate(best.smoothness, best.pl_constant, factor, step)
            yield at_most(rate * before, after)
            yield at_least(best.rate, rate)
        yield equal(best.rate, formulas.interpolation_rate(best.smoothness, best.pl_constant, factor, best.step))
