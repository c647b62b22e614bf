"""Samplers written outside the package, against loops over their batches."""

import copy
import itertools
import pickle
import threading

import numpy as np
import pytest
from scipy import sparse

import fastnoise as fn
from fastnoise.api import SamplerHandle
from fastnoise.sampling.registry import SAMPLERS

from ..support.schemes import SMALL, listed
from .test_child_processes import distinct, in_child, look


class Systematic(fn.Sampler):
    """Every `stride`-th row from a random start. Its batches differ in size unless `stride` divides `n`."""

    def __init__(self, n, stride, *, rng=None):
        super().__init__(n, n / stride, rng=rng)
        self.stride = stride

    def batch(self, t):
        return range(self.generator(t).integers(self.stride), self.n, self.stride)

    def correction(self, indices):
        assert indices.ndim == 1 and len(indices)
        return np.full(len(indices), self.stride / self.n)


class Listed(Systematic):
    def outcomes(self):
        return ((range(start, self.n, self.stride), 1 / self.stride) for start in range(self.stride))


class WithFormula(Systematic):
    def exact_noise(self, g):
        q = g.toarray()
        noises = [q[start :: self.stride].sum(0) * self.stride / self.n - q.mean(0) for start in range(self.stride)]
        return fn.Noise(np.zeros(q.shape[1]), np.sum(np.square(noises)) / self.stride)


class Pairs(fn.Sampler):
    def batch(self, t):
        return self.generator(t).integers(self.n, size=2)


def subclass(base, **methods):
    return type("Mine", (base,), methods)


def penalised(n, layout=np.asarray):
    rng = np.random.default_rng(n)
    risk = fn.LinearRisk(layout(rng.normal(size=(n, 3))), rng.normal(size=n) + np.linspace(0, 4, n), "quadratic", l2=2)
    return risk.gradients([1.0, -2.0, 0.5])


def noises_of(q, sampler, batches):
    return np.array([sampler.correction(list(rows)) @ q[list(rows)] - q.mean(0) for rows in batches])


def failures(report):
    return {check.name for check in report.checks if check.status == "failed"}


# Rows and stride, for batches of one size, of two, and some empty.
SHAPES = [(12, 3), (13, 3), (3, 5)]


@pytest.mark.parametrize(("n", "stride"), SHAPES)
def test_draws_follow_batch_however_they_are_split(n, stride):
    sampler = Systematic(n, stride, rng=0)
    expected = [list(range(sampler.generator(t).integers(stride), n, stride)) for t in range(41)]
    assert {tuple(rows) for rows in expected} == {tuple(range(start, n, stride)) for start in range(stride)}
    first, many = sampler.draw(), sampler.draw(40)
    assert first.dtype == np.int64 and [first.tolist(), *listed(many)] == expected
    assert isinstance(many, fn.Batches) == bool(n % stride)
    assert len(sampler.draw(0)) == 0 and sampler.position == 41 and sampler.batch(7).tolist() == expected[7]
    corrections = sampler.correction(many)
    assert corrections.shape == getattr(many, "indices", many).shape and (corrections == stride / n).all()
    assert listed(Systematic(n, stride, rng=1).draw(41)) != expected


def test_the_default_correction_is_one_over_each_batch_s_size():
    sampler = subclass(fn.Sampler, batch=lambda self, t: range(t % 3))(5, 1, rng=0)
    assert sampler.correction(sampler.draw(3)).tolist() == [1, 0.5, 0.5]


def test_out_takes_batches_of_one_size():
    sampler, one, many = Pairs(9, 2, rng=0), np.empty(2, np.int64), np.empty((3, 2), np.int64)
    assert sampler.draw(out=one) is one and sampler.draw(3, out=many) is many
    assert [one.tolist(), *many.tolist()] == listed(Pairs(9, 2, rng=0).draw(4))
    for refusing, out in ((sampler, one), (Systematic(13, 3), np.empty((3, 4), np.int64))):
        position = refusing.position
        with pytest.raises((TypeError, ValueError), match="out"):
            refusing.draw(3, out=out)
        assert refusing.position == position


def test_a_caller_cannot_change_the_sampler_s_own_array():
    sampler = subclass(fn.Sampler, rows=np.arange(3), batch=lambda self, t: self.rows)(3, 3)
    sampler.draw()[:] = 0
    assert sampler.draw().tolist() == [0, 1, 2]


class Sorted(fn.Stratified):
    def __init__(self, n, *, rng=None):
        self.stride = -1
        super().__init__(np.arange(n) % 3, 6, rng=rng)

    def batch(self, t):
        return np.sort(super().batch(t))[:: self.stride]


class Tempered(fn.Importance):
    def __init__(self, n, *, rng=None):
        super().__init__(np.arange(1, n + 1), 4, rng=rng)
        self.stride = 0.5

    def correction(self, indices):
        return super().correction(indices) ** self.stride


class Renamed(fn.Poisson):
    def __init__(self, n, *, rng=None):
        super().__init__(n, 4, rng=rng)
        self.stride = 7


OWN = {"direct": lambda n, rng: Systematic(n, 7, rng=rng), "batch": Sorted, "correction": Tempered, "nothing": Renamed}


@pytest.mark.parametrize("rng", [0, None])
@pytest.mark.parametrize("name", OWN)
def test_copies_pickles_and_states_continue(name, rng):
    sampler, loaded = OWN[name](30, rng=rng), OWN[name](30, rng=5)
    sampler.draw(3)
    sampler.spawn(1)
    loaded.load_state_dict(sampler.state_dict())
    twins = [copy.copy(sampler), copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler)), loaded]
    drawn, child = sampler.draw(9), sampler.spawn(1)[0].draw(9)
    assert listed(child) != listed(sampler.batch(t) for t in range(9))
    for twin in twins:
        assert type(twin) is type(sampler) and twin.stride == sampler.stride
        assert listed(twin.draw(9)) == listed(drawn) and listed(twin.spawn(1)[0].draw(9)) == listed(child)
        np.testing.assert_array_equal(twin.correction(drawn), sampler.correction(drawn))


def test_a_deep_copy_has_attributes_of_its_own():
    sampler = Pairs(9, 2)
    sampler.notes = []
    copy.deepcopy(sampler).notes.append(1)
    assert sampler.notes == []


class Locked(Pairs):
    def __getstate__(self):
        return {"note": self.note}

    def __setstate__(self, state):
        self.note, self.lock = state["note"], threading.Lock()


def test_a_subclass_may_choose_what_is_pickled():
    sampler = Locked(9, 2, rng=0)
    sampler.note, sampler.lock = "kept", threading.Lock()
    twin = pickle.loads(pickle.dumps(sampler))
    assert twin.note == "kept" and not twin.lock.locked() and listed(twin.draw(5)) == listed(sampler.draw(5))


def test_a_state_fits_only_its_own_class():
    with pytest.raises(ValueError, match="its scheme is 'Pairs', not 'Systematic'"):
        Systematic(8, 4).load_state_dict(Pairs(8, 2).state_dict())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(("rng", "streams"), [(None, 3), (0, 1)])
def test_child_processes_draw_their_own_rows_unless_seeded(rng, streams):
    sampler = Pairs(1000, 2, rng=rng)
    looks = [in_child(look, sampler), in_child(look, sampler), look(sampler)]
    assert distinct(looks) == {"draw": streams, "spawn": streams, "batch": 1}


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("name", OWN)
def test_simulate_is_a_loop_over_the_batches_with_the_penalty(name, layout):
    g, sampler = penalised(30, layout), OWN[name](30, rng=0)
    noises = noises_of(g.toarray(), sampler, copy.copy(sampler).draw(60))
    found = fn.simulate(g, sampler, batches=60)
    np.testing.assert_allclose(found.mean, noises.mean(0), atol=1e-12)
    assert found.second_moment == pytest.approx(np.sum(noises**2) / 60, rel=1e-12) and sampler.position == 0


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("n", "stride"), SHAPES)
def test_outcomes_give_the_exact_noise(n, stride, layout):
    g, sampler = penalised(n, layout), Listed(n, stride, rng=0)
    noises = noises_of(g.toarray(), sampler, [range(start, n, stride) for start in range(stride)])
    found, squares = fn.noise(g, sampler, covariance=True, fourth=True), np.sum(noises**2, axis=1)
    np.testing.assert_allclose(found.mean, 0, atol=1e-13)
    np.testing.assert_allclose(found.covariance, noises.T @ noises / stride, rtol=1e-11)
    assert (found.second_moment, found.fourth_moment) == pytest.approx((squares.mean(), np.mean(squares**2)), rel=1e-12)
    assert fn.noise(g, WithFormula(n, stride)).second_moment == pytest.approx(squares.mean(), rel=1e-12)


def test_an_offset_costs_the_sum_over_outcomes_no_digits():
    q, sampler = np.random.default_rng(0).integers(-5, 5, (12, 2)).astype(float), Listed(12, 4)
    assert fn.noise(q + 2.0**50, sampler).second_moment == pytest.approx(fn.noise(q, sampler).second_moment, rel=1e-12)


class Both(Listed, WithFormula):
    pass


def every_pair(self):
    return ((pair, self.n**-2) for pair in itertools.product(range(self.n), repeat=2))


@pytest.mark.parametrize(
    "sampler",
    [
        Listed(13, 3, rng=0),
        WithFormula(13, 3, rng=0),
        Both(3, 5, rng=0),
        subclass(Pairs, outcomes=every_pair)(4, 2, rng=0),
    ],
    ids=["outcomes", "formula", "both", "ordered outcomes"],
)
def test_verify_passes_a_right_sampler(sampler):
    report = fn.verify(penalised(sampler.n), sampler)
    assert [check.name for check in report.checks[:2]] == ["unbiased", f"{type(sampler).__name__}-variance"]
    assert {check.status for check in report.checks} == {"passed"}


def too_small(self, g):
    return fn.Noise(np.zeros(g.shape[1]), 0.8 * WithFormula.exact_noise(self, g).second_moment)


def lopsided(self):
    return [(rows, p) for (rows, _), p in zip(Listed.outcomes(self), (0.4, 0.3, 0.3), strict=True)]


FAULTS = {
    "correction, by outcomes": (subclass(Listed, correction=lambda self, rows: 1 / len(rows)), "unbiased"),
    "correction, by formula": (subclass(WithFormula, correction=lambda self, rows: 0.3), "unbiased"),
    "formula, by outcomes": (subclass(Listed, exact_noise=too_small), "Mine-variance"),
    "formula, by draws": (subclass(Systematic, exact_noise=too_small), "Mine-variance"),
    "probabilities": (subclass(Systematic, outcomes=lopsided), "draws-follow-the-law"),
    "batches": (subclass(Systematic, outcomes=lambda self: [(range(self.n), 1)]), "draws-follow-the-law"),
    "an order that matters": (
        subclass(
            Listed,
            batch=lambda self, t: Systematic.batch(self, t)[::-1],
            correction=lambda self, rows: 3 / 13 + 1e-3 * (np.arange(len(rows)) == 0),
        ),
        "draws-follow-the-law",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_verify_catches_a_wrong(fault):
    kind, check = FAULTS[fault]
    assert check in failures(fn.verify(penalised(13), kind(13, 3, rng=0), batches=5000))


@pytest.mark.parametrize("name", ["direct", "batch", "correction"])
def test_no_law_is_inherited_or_guessed(name):
    g, sampler = penalised(30), OWN[name](30, rng=0)
    assert not sampler.is_compiled and sampler.law().variance_factor is None and not sampler.law().is_balanced
    for call in (fn.noise, fn.verify):
        with pytest.raises(TypeError, match="defines no outcomes.*exact_noise.*simulate"):
            call(g, sampler)
    with pytest.raises(TypeError, match="compiled code cannot run"):
        SamplerHandle(sampler)
    with pytest.raises(ValueError, match="no bound or steady state is known"):
        fn.bound(g.source, sampler)


def test_inherited_outcomes_serve_only_the_inherited_batches():
    with pytest.raises(ValueError, match="defines no outcomes"):
        Sorted(9).outcomes()
    sampler = subclass(Tempered, outcomes=lambda self: Tempered.outcomes(self))(4)
    batches, probabilities = zip(*sampler.outcomes(), strict=True)
    expected = probabilities @ noises_of(penalised(4).toarray(), sampler, batches)
    np.testing.assert_allclose(fn.noise(penalised(4), sampler).mean, expected)


def test_a_formula_may_build_on_the_inherited_one():
    g = penalised(12)
    for base in (Listed, fn.WithReplacement):
        kind = subclass(base, exact_noise=lambda self, g, base=base: base.exact_noise(self, g))
        assert fn.noise(g, kind(12, 3)).second_moment == fn.noise(g, base(12, 3)).second_moment


def test_a_subclass_that_overrides_nothing_keeps_the_law_and_the_speed():
    sampler = Renamed(30, rng=0)
    assert sampler.is_compiled and SamplerHandle(sampler).capacity >= 4
    assert fn.noise(penalised(30), sampler).second_moment == fn.noise(penalised(30), fn.Poisson(30, 4)).second_moment


def test_a_mixin_is_an_override_too():
    mixin = type("Mixin", (), {"batch": lambda self, t: [t, t]})
    assert type("Mine", (mixin, fn.WithReplacement), {})(9, 2).draw(3).tolist() == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize("base", [fn.Sampler, fn.WithReplacement])
def test_an_override_of_draw_is_refused_at_once(base):
    with pytest.raises(TypeError, match=r"overrides draw.*override batch\(t\)"):
        subclass(base, draw=lambda self, k=None: None)


def failing(self, *_):
    raise ZeroDivisionError("of the user's")


MISTAKES = [
    (r"Mine.batch\(0\)\[1\] is 9, out of range for 9 rows", "batch", lambda self, t: [0, 9]),
    (r"Mine.batch\(0\)\[0\] is -1", "batch", lambda self, t: [-1, 0]),
    (r"Mine.batch\(0\) must hold integers", "batch", lambda self, t: [0.0, 1.0]),
    (r"Mine.batch\(0\) must be one-dimensional", "batch", lambda self, t: [[0, 1]]),
    (r"Mine.batch\(0\)", "batch", lambda self, t: None),
    (r"Mine.correction\(indices\)\[1\] is NaN", "correction", lambda self, rows: [1, np.nan]),
    (r"Mine.correction\(indices\).* is infinite", "correction", lambda self, rows: np.inf),
    (r"Mine.correction\(indices\) must .* shape \(2,\), not \(3,\)", "correction", lambda self, rows: [1, 1, 1]),
    (r"Mine.correction\(indices\)", "correction", lambda self, rows: None),
    (r"Mine.outcomes\(\) add up to 0.5", "outcomes", lambda self: [([0, 1], 0.5)]),
    (r"probability 1 of Mine.outcomes", "outcomes", lambda self: [([0, 1], 2), ([1, 2], -1)]),
    (r"batch 0 of Mine.outcomes.* out of range", "outcomes", lambda self: [([0, 9], 1)]),
    (r"Mine.outcomes\(\) must give pairs", "outcomes", lambda self: [0.5, 0.5]),
    (r"Mine.exact_noise must return a fastnoise.Noise", "exact_noise", lambda self, g: 1.0),
    (r"mean from Mine.exact_noise must have shape \(3,\)", "exact_noise", lambda self, g: fn.Noise(0, 1.0)),
    (r"second_moment from Mine.exact_noise", "exact_noise", lambda self, g: fn.Noise(np.zeros(3), -1.0)),
    *[("of the user's", name, failing) for name in ("batch", "correction", "outcomes", "exact_noise")],
]


@pytest.mark.parametrize(("message", "name", "method"), MISTAKES)
def test_mistakes_are_named(message, name, method):
    with pytest.raises((TypeError, ValueError, ZeroDivisionError), match=message):
        fn.simulate(penalised(9), subclass(Pairs, **{name: method})(9, 2, rng=0), batches=3)


def test_a_failed_draw_does_not_move_the_sampler():
    sampler = subclass(fn.Sampler, batch=lambda self, t: [t])(3, 1)
    with pytest.raises(ValueError, match=r"batch\(3\)"):
        sampler.draw(5)
    with pytest.raises(ValueError, match="memory"):
        sampler.draw(10**15)
    assert sampler.position == 0


def test_unfinished_classes_say_what_they_lack():
    with pytest.raises(TypeError, match=r"define batch\(t\)"):
        subclass(fn.Sampler)(3, 1).draw()
    with pytest.raises(TypeError, match=r"must first call super\(\).__init__"):
        subclass(Pairs, __init__=lambda self: None)().draw()
    with pytest.raises(TypeError, match="give its exact_noise the covariance"):
        fn.noise(penalised(12), WithFormula(12, 3), covariance=True)


@pytest.mark.parametrize(
    "sampler",
    [
        fn.WithReplacement(4, 3, rng=0),
        fn.WithoutReplacement(5, 2, rng=0),
        fn.Reshuffling(5, 2, rng=0),
        fn.Importance([1, 0, 2, 3], 2, rng=0),
        fn.Poisson.from_probabilities([0.5, 0, 1, 0.2], rng=0),
        fn.Stratified([0, 1, 0, 1, 1], 3, rng=0),
    ],
    ids=lambda sampler: sampler.name,
)
def test_built_in_outcomes_give_the_built_in_noise(sampler):
    g, (batches, probabilities) = penalised(sampler.n), zip(*sampler.outcomes(), strict=True)
    squares = np.sum(noises_of(g.toarray(), sampler, batches) ** 2, axis=1)
    assert sum(probabilities) == pytest.approx(1) and SAMPLERS[sampler.name] is type(sampler)
    assert squares @ probabilities == pytest.approx(fn.noise(g, sampler).second_moment, rel=1e-12)


def test_too_many_outcomes_are_refused():
    for name in ("with-replacement", "without-replacement", "reshuffling", "poisson", "importance", "stratified"):
        with pytest.raises(ValueError, match="too many"):
            SMALL[name](0).outcomes()
    endless = subclass(Pairs, outcomes=lambda self: itertools.repeat((range(1000), 1e-30)))(1000, 2)
    with pytest.raises(ValueError, match="too many outcomes"):
        fn.noise(penalised(1000), endless)


@pytest.mark.parametrize("base", [Pairs, fn.Poisson])
@pytest.mark.parametrize("name", ["key", "spawned", "scheme", "renews", "n", "position", "generator", "batch"])
def test_an_attribute_cannot_replace_one_of_ours(base, name):
    sampler = subclass(base)(9, 2, rng=0)
    with pytest.raises(TypeError, match=f"Mine cannot set {name}, .* another name"):
        setattr(sampler, name, 1)
    assert listed(sampler.draw(5)) == listed(base(9, 2, rng=0).draw(5))


@pytest.mark.parametrize("member", [{"key": 3}, {"name": property(len)}, {"probabilities": 1}, {"__slots__": ["a"]}])
def test_a_class_cannot_replace_our_fields(member):
    with pytest.raises(TypeError, match=f"Mine.*{next(iter(member))}"):
        subclass(fn.Importance, **member)


@pytest.mark.parametrize("name", OWN)
def test_other_attributes_are_the_user_s_own(name):
    sampler, fresh = OWN[name](30, rng=0), OWN[name](30, rng=1)
    sampler.name, sampler.weights, sampler.rng = "my run", [1, 2], 7
    fresh.load_state_dict(sampler.state_dict())
    assert listed(fresh.draw(5)) == listed(sampler.draw(5))
    for twin in (pickle.loads(pickle.dumps(sampler)), copy.deepcopy(sampler), *sampler.spawn(1)):
        assert (twin.name, twin.weights, twin.rng) == ("my run", [1, 2], 7)


def test_a_generator_of_its_own_is_refused():
    sampler = subclass(fn.Sampler, batch=lambda self, t: self.rng.integers(self.n, size=4))(1000, 4)
    sampler.rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match=r"differs between calls.*self.generator\(t\)"):
        sampler.draw()
