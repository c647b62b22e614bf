"""Huber, Tweedie, Quantile and offsets, against scikit-learn, statsmodels and long arithmetic."""

import pickle

import mpmath
import numpy as np
import pytest
import statsmodels.api as sm
from sklearn.metrics import mean_pinball_loss, mean_tweedie_deviance

import fastnoise as fn

from ..support.reference import assert_close

RNG = np.random.default_rng(0)
X, W, OFFSET = RNG.normal(size=(200, 3)), np.array([0.3, -0.2, 0.1]), RNG.normal(size=200) / 2
AMOUNTS = RNG.gamma(2, np.exp(X @ W + OFFSET) / 2)
CLAIMS = AMOUNTS * (RNG.random(200) < 0.6)


@pytest.mark.parametrize("power", [1, 1.2, 1.5, 1.99, 2])
def test_tweedie_is_half_the_deviance_and_has_the_scores_of_a_glm(power):
    y = AMOUNTS if power == 2 else CLAIMS
    risk = fn.LinearRisk(X, y, fn.Tweedie(power), offset=OFFSET)
    deviances = [mean_tweedie_deviance(y, np.exp(X @ w + OFFSET), power=power) for w in (W, -W)]
    assert_close(risk.value(W) - risk.value(-W), (deviances[0] - deviances[1]) / 2, 1e-10)
    glm = sm.GLM(y, X, sm.families.Tweedie(var_power=power), offset=OFFSET)
    scores = glm.score_obs(W, scale=1)
    assert_close(risk.gradients(W).toarray(), -scores)
    assert_close(fn.moments(risk.gradients(W)).variance, scores.var(0).sum())
    assert_close(risk.hessian_matrix(W), -glm.hessian(W, scale=1, observed=True) / len(y))


@pytest.mark.parametrize("power", [1.25, 1.5, 2])
@mpmath.workdps(60)
def test_tweedie_at_extreme_margins(power):
    loss = fn.Tweedie(power)
    for margin in map(mpmath.mpf, (-600, -30.5, -1e-9, 0, 2, 600)):
        rising, falling = mpmath.exp((2 - power) * margin), 3 * mpmath.exp((1 - power) * margin)
        value = (rising / (2 - power) if power < 2 else margin) + falling / (power - 1)
        found = [method(float(margin), 3) for method in (loss.value, loss.derivative, loss.curvature)]
        expected = [value, rising - falling, (2 - power) * rising + (power - 1) * falling]
        assert found == pytest.approx(list(map(float, expected)), rel=1e-14)


def test_a_zero_target_does_not_overflow():
    assert fn.Tweedie(1.5).derivative(-1e4, 0) == fn.Tweedie(1.5).value(-1e4, 0) == 0


@pytest.mark.parametrize("q", [0.05, 0.5, 0.9])
def test_quantile_is_the_pinball_loss(q):
    risk, margins = fn.LinearRisk(X, AMOUNTS, fn.Quantile(q), offset=OFFSET), X @ W + OFFSET
    assert_close(risk.value(W), mean_pinball_loss(AMOUNTS, margins, alpha=q))
    assert_close(risk.derivatives(W), (margins > AMOUNTS) - q)
    assert fn.Quantile(q).derivative(1.0, 1.0) == -q


def test_huber_is_the_named_loss():
    by_name, by_object = fn.LinearRisk(X, AMOUNTS, "huber", huber_delta=0.3), fn.LinearRisk(X, AMOUNTS, fn.Huber(0.3))
    assert by_name.value(W) == by_object.value(W)
    assert_close(by_object.value(W), 2 * sm.robust.norms.HuberT(0.3).rho(X @ W - AMOUNTS).mean())


@pytest.mark.parametrize("loss", ["quadratic", "logistic", "hinge", "poisson", fn.Quantile(0.3), fn.Tweedie(1.5)])
def test_an_offset_is_a_column_with_a_fixed_weight(loss):
    y, rows, weights = CLAIMS > 0, [7, 3, 3, 199], np.arange(200) % 4
    risk = pickle.loads(pickle.dumps(fn.LinearRisk(X, y, loss, offset=OFFSET, sample_weight=weights)))
    wider, longer = fn.LinearRisk(np.c_[X, OFFSET], y, loss, sample_weight=weights), np.append(W, 1)
    assert_close(risk.value(W), wider.value(longer))
    assert_close(risk.gradient(W, rows), wider.gradient(longer, rows)[:3])
    change = wider.gradients(longer) - wider.gradients(np.append(-W, 1))
    assert_close((risk.gradients(W) - risk.gradients(-W)).toarray(), change.toarray()[:, :3])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fn.Tweedie(0.5), "from 1 to 2"),
        (lambda: fn.Tweedie(np.nan), "finite"),
        (lambda: fn.Quantile(1), "between 0 and 1"),
        (lambda: fn.Quantile(0), "positive"),
        (lambda: fn.Huber(0), "positive"),
        (lambda: fn.LinearRisk(X, CLAIMS, fn.Tweedie(2)), r"y\[\d+\] is 0.0, but Tweedie\(2.0\) needs targets above 0"),
        (lambda: fn.LinearRisk(X, -AMOUNTS, fn.Tweedie(1.5)), "targets of at least 0"),
        (lambda: fn.LinearRisk(X, AMOUNTS, fn.Huber(2), huber_delta=3), "huber_delta goes only"),
        (lambda: fn.LinearRisk(X, AMOUNTS, fn.Huber), "loss must be a Loss"),
    ],
)
def test_bad_parameters(build, message):
    with pytest.raises(ValueError, match=message):
        build()
