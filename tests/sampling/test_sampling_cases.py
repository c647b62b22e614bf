"""Small inputs that have tripped other sampling libraries, each with its right answer."""

import itertools
import tracemalloc

import numpy as np
import pytest

import fastnoise as fn

from ..support.counts import assert_binomial, assert_law, assert_ordered_law, assert_unrelated, distinct

G = np.array([[1.0], [2], [3], [6]])


def test_no_cap_on_the_number_of_weights():
    p = np.zeros(2**24 + 3)
    p[-3:] = 1
    assert sorted(fn.choice(len(p), 3, replace=False, p=p, rng=0)) == [2**24, 2**24 + 1, 2**24 + 2]


def test_float32_weights_are_summed_in_float64():
    weights = np.ones(2**20 + 1, np.float32)
    weights[0] = 2**24
    assert_binomial(np.count_nonzero(fn.Importance(weights, 200_000, rng=0).draw()), 200_000, 1 / 17)


def test_zero_weights_are_never_drawn():
    weights = [0, 0.1, 0, 0.2, 0.7, 0]
    assert_law(fn.Importance(weights, 3_000_000, rng=0).draw(), weights)
    assert all(set(fn.choice(6, 3, replace=False, p=weights, rng=seed)) == {1, 3, 4} for seed in range(200))


def test_too_few_positive_weights():
    with pytest.raises(ValueError, match="only 2 positive.* 3 draws"):
        fn.choice(4, 3, replace=False, p=[1, 0, 0, 1])


def test_weights_need_not_sum_to_one_or_to_a_float():
    assert fn.Importance([2, 3, 5], 1).probabilities.tolist() == [0.2, 0.3, 0.5]
    assert fn.Importance([1e308, 1e308], 1).probabilities.tolist() == [0.5, 0.5]
    assert_law(fn.choice(2, 10_000, p=[1e308, 1e308], rng=0), [1, 1])


@pytest.mark.parametrize(
    ("weights", "fault"),
    [
        ([1, np.nan], r"\[1\] is NaN"),
        ([1, 1, np.inf], r"\[2\] is infinite"),
        ([1, -1e-300], r"\[1\] is negative"),
        ([0, 0], "all zero"),
        ([], "empty"),
        ([[1, 2]], "one-dimensional"),
    ],
)
def test_invalid_weights_are_named(weights, fault):
    with pytest.raises(ValueError, match=f"weights.*{fault}"):
        fn.Importance(weights, 1)
    for replace in (True, False):
        with pytest.raises(ValueError, match=f"p.*{fault}"):
            fn.choice(max(len(weights), 1), 1, replace=replace, p=weights)


def test_equal_weights_of_every_length():
    rng = np.random.default_rng(0)
    for n in range(1, 5001):
        sampler = fn.Importance(np.full(n, 0.1), 8, rng=rng)
        assert np.abs(sampler.probabilities * n - 1).max() < 1e-14 and sampler.draw().max() < n


def test_weighted_draws_without_replacement_are_successive():
    rng, p = np.random.default_rng(0), np.array([4.0, 3, 2, 1])
    rows = np.array([fn.choice(4, 2, replace=False, p=p, rng=rng) for _ in range(30_000)])
    assert_binomial(np.bincount(rows.ravel()), 30_000, np.array([451 / 630, 73 / 120, 139 / 315, 197 / 840]))


def test_updated_weights_do_not_drift():
    sampler = fn.Importance([1, 1, 1], 10_000, rng=0)
    sampler.update([0], [1e18])
    sampler.update([0], [0])
    assert sampler.probabilities.tolist() == [0, 0.5, 0.5]
    assert_law(sampler.draw(), [0, 1, 1])


def test_many_batches_at_once():
    batches = np.sort(fn.WithoutReplacement(5, 3, rng=0).draw(100_000))
    assert_ordered_law(batches, 5, lambda batch: batch in itertools.combinations(range(5), 3))


def test_memory_does_not_follow_n():
    tracemalloc.start()
    try:
        assert distinct(fn.choice(2**62, 10, replace=False, rng=0))
        assert distinct(fn.WithoutReplacement(2**62, 10, rng=0).draw())
        late = fn.Reshuffling(10**12, 32, rng=0).batch(10**9)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(late, fn.LazyPermutation(10**12, rng=0)[32 * 10**9 : 32 * 10**9 + 32])


def test_no_modulo_bias():
    n = 3 * 2**30
    for rows in (fn.choice(n, 100_000, rng=0), fn.choice(n, 100_000, replace=False, rng=0)):
        assert_binomial((rows < 2**30).sum(), 100_000, 1 / 3)


def test_small_lazy_orders_are_true_shuffles():
    assert_ordered_law(np.array([fn.LazyPermutation(5, rng=seed)[:] for seed in range(6000)]), 5, distinct)


def test_lazy_orders_are_bijections_around_powers_of_two():
    for n in {2**k + step for k in range(19) for step in (-1, 0, 1)}:
        np.testing.assert_array_equal(np.sort(fn.LazyPermutation(n, rng=n)[:]), np.arange(n))


@pytest.mark.parametrize("n", [200, 20_000])
def test_seed_and_epoch_do_not_add(n):
    orders = np.array([fn.Reshuffling(n, n, drop_last=True, rng=seed).draw(2) for seed in range(21)])
    assert_unrelated(orders[:-1, 1] % 8, orders[1:, 0] % 8)


def test_resume_after_every_batch():
    expected, sampler = fn.Reshuffling(10, 3, rng=0).draw(12), fn.Reshuffling(10, 3, rng=0)
    for batch in expected:
        np.testing.assert_array_equal(sampler.draw(), batch)
        state, sampler = sampler.state_dict(), fn.Reshuffling(10, 3)
        sampler.load_state_dict(state)
    assert [len(batch) for batch in expected] == [3, 3, 3, 1] * 3


def test_empty_poisson_batches_are_kept_and_estimate_zero():
    sampler = fn.Poisson(10, 1, rng=0)
    batches = sampler.draw(100_000)
    sizes = np.diff(batches.offsets)
    assert_binomial((sizes == 0).sum(), 100_000, 0.9**10)
    empty = batches[int(sizes.argmin())]
    risk = fn.LinearRisk(np.ones((10, 2)), np.ones(10), "quadratic", l2=1.0)
    assert risk.gradient([1.0, 2.0], empty, correction=sampler.correction(empty)).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("sampler", "second_moment"),
    [
        (fn.Poisson(4, 2, rng=0), 25 / 8),
        (fn.WithReplacement(4, 2, rng=0), 7 / 4),
        (fn.WithoutReplacement(4, 2, rng=0), 7 / 6),
        (fn.Importance([1, 2, 3, 6], 2, rng=0), 0),
    ],
    ids=repr,
)
def test_corrections_give_the_known_noise(sampler, second_moment):
    assert fn.noise(G, sampler).second_moment == pytest.approx(second_moment, abs=1e-14)
    squares = np.array([(sampler.correction(batch) @ G[batch, 0] - 3) ** 2 for batch in sampler.draw(10_000)])
    assert squares.mean() == pytest.approx(second_moment, abs=5 * squares.std() / 100 + 1e-14)
