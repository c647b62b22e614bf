"""A weighted batch keeps the corrections of its draw. The expected ones come from weights that the tests track."""

import copy
import threading

import numpy as np
import pytest

import fastnoise as fn
from fastnoise._core.random.batches import as_batches


def by_formula(weights, rows, size):
    weights = np.asarray(weights, float)
    return weights.sum() / (weights[np.asarray(rows)] * len(weights) * size)


def uneven(n, size):
    weights = np.random.default_rng(n).uniform(1, 3, n)
    return fn.Importance(weights, size, rng=0), weights


VIEWS = {
    "itself": lambda rows: rows,
    "slice": lambda rows: rows[1:3],
    "reversed": lambda rows: rows[::-1],
    "as a matrix": lambda rows: rows.reshape(2, -1),
}
COPIES = {
    "list": lambda rows: rows.tolist(),
    "copy": lambda rows: rows.copy(),
    "int32": lambda rows: rows.astype(np.int32),
    "buffer": memoryview,
}
DRAWS = {
    "draw": lambda sampler: sampler.draw(),
    "batch": lambda sampler: sampler.batch(77),
    "draw(k)": lambda sampler: sampler.draw(4),
    "out": lambda sampler: sampler.draw(out=np.empty(6, np.int64)),
    "one of many": lambda sampler: sampler.draw(5)[3],
    "one of very many": lambda sampler: sampler.draw(5000)[3],
}


def test_draw_update_correction():
    sampler = fn.Importance([1, 1, 1, 1], 2, rng=0)
    rows = sampler.draw()
    sampler.update(rows, 9)
    assert sampler.correction(rows).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("form", VIEWS | COPIES)
def test_any_draw_in_any_form_outlasts_updates_zeros_and_a_loaded_state(draw, form):
    sampler, weights = uneven(1000, 6)
    sampler.draw(3)
    rows = (VIEWS | COPIES)[form](DRAWS[draw](sampler))
    for change in (
        lambda: sampler.update(rows, 50),
        lambda: sampler.update(rows, 0),
        lambda: sampler.load_state_dict(fn.Importance(np.arange(1000), 6).state_dict()),
    ):
        change()
        sampler.draw()
        try:
            found = sampler.correction(rows)
        except ValueError as error:
            # An array of the caller's own cannot be marked, so only whole batches of it are recognised.
            assert draw == "out" and form in VIEWS and form != "itself" and "may be part of a batch" in str(error)
        else:
            np.testing.assert_allclose(found, by_formula(weights, rows, 6), rtol=1e-13)


def test_a_loaded_state_alone_leaves_a_batch_its_corrections():
    sampler, weights = uneven(1000, 6)
    rows = sampler.draw()
    sampler.load_state_dict(fn.Importance(np.ones(1000), 6).state_dict())
    for form in (rows, rows.tolist()):
        np.testing.assert_allclose(sampler.correction(form), by_formula(weights, rows, 6))


@pytest.mark.parametrize("n", [3, 1000])
@pytest.mark.parametrize("seed", range(4))
def test_batches_outstanding_in_any_order_are_right_and_only_ambiguous_copies_are_refused(n, seed):
    (sampler, weights), rng, waiting = uneven(n, 4), np.random.default_rng(seed), []
    for action in rng.integers(3, size=200):
        if action == 0:
            rows = sampler.draw(None if rng.integers(2) else 2)
            waiting.append((rows, by_formula(weights, rows, 4)))
        elif action == 1:
            row = rng.integers(n)
            weights[row] = rng.uniform(1, 9)
            sampler.update([row], weights[row])
        elif waiting:
            rows, expected = waiting.pop(rng.integers(len(waiting)))
            try:
                found = sampler.correction(rows.tolist())
            except ValueError as error:
                assert n == 3 and "drawn twice" in str(error)
                found = sampler.correction(rows)
            np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("update_first", [False, True])
def test_a_long_loop_over_few_rows_is_never_refused(reuse, update_first):
    (sampler, weights), rng, out = uneven(3, 2), np.random.default_rng(0), None
    for _ in range(500):
        drawn = sampler.draw(out=out)
        rows, out = (drawn, drawn) if reuse else (drawn.tolist(), None)
        expected, found = by_formula(weights, rows, 2), None if update_first else sampler.correction(rows)
        weights[rows] = rng.uniform(1, 9)
        sampler.update(rows, weights[rows])
        np.testing.assert_allclose(sampler.correction(rows) if update_first else found, expected)


def test_batches_of_two_moments_can_be_joined():
    sampler, weights = uneven(1000, 6)
    first = sampler.draw()
    sampler.update(range(1000), 1)
    second = sampler.draw()
    sampler.update(second, 7)
    expected = [by_formula(weights, first, 6), np.full(6, 1 / 6)]
    np.testing.assert_allclose(sampler.correction(np.stack([first, second])), expected)
    np.testing.assert_allclose(sampler.correction([*first, *second]), np.ravel(expected))


def test_an_array_that_was_written_to_follows_its_contents():
    sampler, _ = uneven(1000, 6)
    rows = sampler.draw()
    sampler.update(range(1000), 1)
    rows[:] = sampler.draw()
    sampler.update(rows, 7)
    np.testing.assert_allclose(sampler.correction(rows), 1 / 6)


def test_a_copy_is_not_mistaken_for_an_out_array_whose_place_it_took():
    sampler, weights = uneven(1000, 6)
    rows = sampler.draw().tolist()
    sampler.update([0], 99)
    for _ in range(20):
        sampler.draw(out=np.empty(6, np.int64))
        np.testing.assert_allclose(sampler.correction(np.array(rows)), by_formula(weights, rows, 6))


def test_other_rows_and_other_samplers_have_the_present_weights():
    sampler, weights = uneven(1000, 6)
    rows = sampler.draw()
    sampler.update(rows, 9)
    weights[rows] = 9
    for other in ([0, 1, 2], range(6), np.arange(1000), [rows[0], 0], []):
        np.testing.assert_allclose(sampler.correction(other), by_formula(weights, np.array(other, int), 6))
    np.testing.assert_allclose(copy.copy(sampler).correction(rows), by_formula(weights, rows, 6))
    np.testing.assert_allclose(fn.Importance(np.ones(1000), 6).correction(rows), 1 / 6)


@pytest.mark.parametrize("part", [lambda rows: rows.tolist()[:2], np.sort, lambda rows: rows[[0, 4]]])
def test_a_copied_part_of_a_batch_is_refused(part):
    sampler, _ = uneven(1000, 6)
    rows = sampler.draw()
    sampler.update([0], 9)
    with pytest.raises(ValueError, match="part of a batch.*Pass the array that draw returned"):
        sampler.correction(part(rows))


def test_an_array_is_never_forgotten_and_a_forgotten_copy_is_refused():
    sampler, weights = uneven(10**5, 6)
    rows = sampler.draw()
    for _ in range(1000):
        sampler.update(sampler.draw(), 9)
    np.testing.assert_allclose(sampler.correction(rows), by_formula(weights, rows, 6))
    with pytest.raises(ValueError, match="too long ago"):
        sampler.correction(rows.tolist())


@pytest.mark.parametrize("draw", [lambda s: s.draw(200_000), lambda s: [s.batch(2 * t) for t in range(5000)]])
def test_more_batches_than_are_listed(draw):
    sampler, weights = uneven(10**5, 6)
    batches = draw(sampler)
    sampler.update([0], 1e5)
    for rows in (batches[1], batches[-1].tolist()):
        np.testing.assert_allclose(sampler.correction(rows), by_formula(weights, rows, 6))
    with pytest.raises(ValueError, match="Pass the array that draw returned"):
        sampler.correction(batches[1].tolist())


def test_batches_in_the_ragged_form():
    sampler, weights = uneven(1000, 6)
    batches = as_batches(sampler.draw(3))
    sampler.update([0], 99)
    np.testing.assert_allclose(sampler.correction(batches), by_formula(weights, batches.indices, 6))


@pytest.mark.parametrize("size", [8, 20_000])
def test_another_thread_may_update_at_any_time(size):
    # Either the even rows can be drawn, or one odd row, so a batch shows which weights it came from.
    choices = np.resize([1.0, 0], 100), np.eye(100)[1]
    sampler, stop = fn.Importance(choices[0], size, rng=0), threading.Event()

    def keep_updating():
        while not stop.is_set():
            for weights in choices:
                sampler.update(np.arange(100), weights)

    thread = threading.Thread(target=keep_updating)
    thread.start()
    try:
        for _ in range(60):
            rows = sampler.draw()
            stop.wait(1e-4)
            np.testing.assert_allclose(sampler.correction(rows), by_formula(choices[rows[0] % 2], rows, size))
    finally:
        stop.set()
        thread.join()


def test_a_batch_that_was_sorted_in_place_keeps_its_corrections():
    weights = np.random.default_rng(0).uniform(1, 3, 1000)
    sampler = fn.Importance(weights, 6, rng=0)
    sampler.draw()
    rows = sampler.draw(4)
    rows.sort(axis=1)
    for _ in range(3):
        sampler.update(rows, 50.0)
        np.testing.assert_allclose(sampler.correction(rows), weights.sum() / weights[rows] / 6000)
        sampler.draw()


@pytest.mark.parametrize("part", [lambda r: r[r > 100], lambda r: r[:, ::2].copy(), lambda r: np.unique(r)[1:]])
def test_a_copied_part_of_several_batches_is_refused(part):
    sampler = fn.Importance(np.ones(1000), 6, rng=0)
    rows = sampler.draw(4)
    sampler.update(rows, 50.0)
    with pytest.raises(ValueError, match="part of a batch"):
        sampler.correction(part(rows))
