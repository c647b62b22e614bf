"""Variance reduction and diagnostics, against enumerated noise and searches for something better."""

import itertools

import numpy as np

from ...analysis import control_variates, estimators, variance_reduction
from ...analysis.exact import noise
from ...gradients.statistics import moments
from .. import formulas, identities
from . import enumeration
from .comparisons import Cases, Topic, at_least, at_most, equal
from .enumeration import subsets
from .problems import ANCHOR, POINT, STRATA, N, ordinary, outlier, ridge_gradients, rows_at

checks = Topic()
# A rival moves this much probability from one row to another.
NUDGE = 1e-3


@checks.named("optimal-importance")
def _optimal_importance() -> Cases:
    _, dense = ridge_gradients()
    for q in (dense, dense * (np.arange(N) != 2)[:, None], 0 * dense):
        p = variance_reduction.optimal_weights(q, mix=0)
        least = identities.least_importance_variance(moments(q), np.linalg.norm(q, axis=1))
        yield equal(least, enumeration.importance(p, 1).law.moment(q))
        for giver, taker in itertools.permutations(np.eye(N), 2):
            if giver @ p > NUDGE:
                yield at_least(least, enumeration.importance(p + NUDGE * (taker - giver), 1).law.moment(q))


@checks.named("defensive-importance")
def _defensive_importance() -> Cases:
    # With one dominant row, the uniform share is nearly all wasted, as the bound assumes.
    for q, mix in itertools.product((ridge_gradients()[1], np.eye(100, 1) + 1e-6), (0.01, 0.3, 0.9, 0.9999)):
        limit = identities.defensive_importance_bound(moments(q), np.linalg.norm(q, axis=1), mix)
        yield at_most(limit, enumeration.importance(variance_reduction.optimal_weights(q, mix=mix), 1).law.moment(q))


@checks.named("optimal-poisson")
def _optimal_poisson() -> Cases:
    g, q = ridge_gradients()
    for size in (1, 2.5, 5):
        pi = variance_reduction.optimal_poisson(g, size, mix=0)
        least, law = noise(g, enumeration.poisson(pi).sampler).second_moment, enumeration.poisson(pi).law
        yield equal(size, law.average(np.count_nonzero(law.factors, axis=1).astype(float)))
        # The variance is convex in pi, so a point that no small exchange improves is the best.
        for giver, taker in itertools.permutations(np.eye(N), 2):
            rival = pi + NUDGE * (taker - giver)
            if rival.min() > 0 and rival.max() <= 1:
                yield at_least(least, enumeration.poisson(rival).law.moment(q))


@checks.named("neyman-allocation")
def _neyman_allocation() -> Cases:
    # Sizes 2 and 4 with deviations 1 and 3/2 make the best real counts, 1 and 3, whole numbers.
    q = np.array([[4.0], [1.5], [6.0], [-1.5], [1.5], [-1.5]])
    least = min(enumeration.strata_with_replacement(STRATA, [k, 4 - k]).moment(q) for k in (1, 2, 3))
    yield equal(identities.neyman_variance([moments(q[STRATA == 0]), moments(q[STRATA == 1])], 4), least)
    g, q = ridge_gradients()
    for labels, size in ((STRATA, 3), (STRATA, 4), (np.arange(N) // 3, 3), (1 - np.arange(N) // 3, 3)):
        counts = [[k, size - k] for k in range(1, size) if (np.array([k, size - k]) <= np.bincount(labels)).all()]
        chosen = enumeration.stratified(labels, variance_reduction.neyman_allocation(g, labels, size).tolist())
        least = min(enumeration.stratified(labels, rival).law.moment(q) for rival in counts)
        yield equal(noise(g, chosen.sampler).second_moment, least)


@checks.named("control-variate-variance")
def _control_variate_variance() -> Cases:
    risk = ordinary("quadratic")
    g, q = risk.gradients(POINT) - risk.gradients(ANCHOR), ridge_gradients()[1] - ridge_gradients(w=ANCHOR)[1]
    for sampler, law in (enumeration.with_replacement(N, 2), enumeration.without_replacement(N, 4)):
        yield equal(noise(g, sampler, covariance=True).covariance, law.products(q))
    for risk in (outlier(30), ordinary("logistic"), ordinary("hinge", l1=0.1)):
        w, anchor = POINT[: risk.w_shape[0]], ANCHOR[: risk.w_shape[0]]
        limit = formulas.control_variate_bound(risk.constants(), float(np.linalg.norm(w - anchor)), 1 / 2)
        yield at_most(
            limit, enumeration.with_replacement(risk.n, 2).law.moment(rows_at(risk, w) - rows_at(risk, anchor))
        )


@checks.named("control-variate-coefficient")
def _control_variate_coefficient() -> Cases:
    for risk in (ordinary("quadratic"), ordinary("logistic")):
        best = control_variates.control_variate(risk.gradients(POINT), risk.gradients(ANCHOR))
        q, anchored = rows_at(risk, POINT), rows_at(risk, ANCHOR)
        # The variance is a parabola in the coefficient, so three values locate its vertex.
        left, middle, right = (subsets(N, 1).moment(q - c * anchored) for c in (-1, 0, 1))
        vertex = (left - right) / (2 * (left - 2 * middle + right))
        yield equal(best.coefficient, vertex)
        yield equal(best.variance, subsets(N, 1).moment(q - vertex * anchored))


@checks.named("noise-scale")
def _noise_scale() -> Cases:
    g, q = ridge_gradients()
    for size in (1, 3):
        noise_to_signal = enumeration.with_replacement(N, size).law.moment(q) / np.sum(q.mean(0) ** 2)
        yield equal(moments(g).noise_scale, size * noise_to_signal)


@checks.named("gradient-diversity")
def _gradient_diversity() -> Cases:
    for g, q in (ridge_gradients(), ridge_gradients(3, ANCHOR)):
        yield equal(moments(g).diversity, np.sum(q**2) / np.sum(q.sum(0) ** 2))


@checks.named("two-batch-estimator")
def _two_batch_estimator() -> Cases:
    _, q = ridge_gradients(4)
    for scheme, population in ((enumeration.with_replacement, None), (enumeration.without_replacement, 4)):
        estimator = estimators.NoiseScaleEstimator(1, 3, population=population)
        # All pairs of batches are equally likely, so the estimator's running average is its expectation.
        for small, big in itertools.product(*(scheme(4, size).law.factors @ q for size in (1, 3))):
            estimator.update(small @ small, big @ big)
        yield equal(estimator.estimate().variance, subsets(4, 1).moment(q))
        yield equal(estimator.estimate().squared_mean, np.sum(q.mean(0) ** 2))


@checks.named("one-batch-estimator")
def _one_batch_estimator() -> Cases:
    for n, batches, population in (
        (3, itertools.product(range(3), repeat=4), None),
        (N, itertools.combinations(range(N), 4), N),
    ):
        _, q = ridge_gradients(n)
        estimates = [estimators.estimate_noise_scale(q[list(rows)], population=population) for rows in batches]
        yield equal(np.mean([estimate.variance for estimate in estimates]), subsets(n, 1).moment(q))
