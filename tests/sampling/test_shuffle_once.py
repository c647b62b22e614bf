"""`Reshuffling(once=True)` walks its first epoch again and again."""

import pickle

import numpy as np
import pytest

import fastnoise as fn

from ..support.schemes import listed


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("n", "size"), [(10, 4), (3001, 37), (3001, 500)])
def test_every_epoch_is_the_first(n, size, drop_last):
    sampler, plain = (fn.Reshuffling(n, size, drop_last=drop_last, once=once, rng=0) for once in (True, False))
    first = listed(plain.draw(count := plain.batches_per_epoch))
    assert listed(sampler.draw(3 * count)) == 3 * first
    assert listed(sampler.draw() for _ in range(2 * count)) == 2 * first
    assert sampler.batch(10**9 * count + 1).tolist() == first[1] != plain.batch(count + 1).tolist()


def test_states_and_pickles_keep_the_option_and_the_default_adds_no_field():
    once, plain = fn.Reshuffling(10, 4, once=True, rng=0), fn.Reshuffling(10, 4, rng=0)
    assert once.state_dict() == plain.state_dict() | {"once": True} and "once" not in plain.state_dict()
    for ours, theirs in ((once, plain), (plain, once)):
        with pytest.raises(ValueError, match="its once is"):
            ours.load_state_dict(theirs.state_dict())
    once.draw(4)
    loaded, unpickled = fn.Reshuffling(10, 4, once=True), pickle.loads(pickle.dumps(once))
    loaded.load_state_dict(once.state_dict())
    assert listed(loaded.draw(9)) == listed(unpickled.draw(9)) == listed(once.draw(9))
    with pytest.raises(TypeError, match="once must be True or False"):
        fn.Reshuffling(10, 4, once="yes")


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("size", [4, 10])
def test_the_first_epoch_is_random_and_later_batches_are_certain(size, drop_last):
    q = np.random.default_rng(0).normal(size=(10, 2)) + 3
    sampler, plain = (fn.Reshuffling(10, size, drop_last=drop_last, once=once, rng=0) for once in (True, False))
    for t in range(2 * sampler.batches_per_epoch):
        found = fn.noise(q, sampler, covariance=True, fourth=True)
        assert {check.status for check in fn.verify(q, sampler).checks} == {"passed"}
        assert fn.noise(q, sampler).second_moment == pytest.approx(found.second_moment)
        if t < sampler.batches_per_epoch:
            assert found.second_moment == pytest.approx(fn.noise(q, plain).second_moment)
        else:
            bias = q[sampler.batch(t)].mean(0) - q.mean(0)
            np.testing.assert_allclose([found.mean, fn.simulate(q, sampler, batches=5).mean], [bias] * 2, atol=1e-14)
            assert (found.second_moment, found.fourth_moment) == pytest.approx((bias @ bias, (bias @ bias) ** 2))
            assert not found.covariance.any()
            assert [(set(rows), p) for rows, p in sampler.outcomes()] == [(set(sampler.batch(t)), 1)]
        sampler.draw(), plain.draw()
