"""What a sampler draws in the processes that inherit it."""

import copy
import multiprocessing
import pickle

import pytest

import fastnoise as fn

from ..support.schemes import SMALL, listed

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def send(pipe, work, sampler):
    pipe.send(work(sampler))


def in_child(work, sampler, method="fork"):
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    child = context.Process(target=send, args=(theirs, work, sampler))
    child.start()
    theirs.close()
    result = ours.recv()
    child.join()
    return result


def look(sampler):
    spawned = sampler.spawn(1)[0]
    return {
        "draw": str(listed([sampler.draw(), *sampler.draw(3)])),
        "spawn": str(listed(spawned.draw(4))),
        "batch": str(listed([sampler.batch(t) for t in range(4)] + [copy.copy(sampler).batch(9)])),
    }


def distinct(looks):
    return {name: len({found[name] for found in looks}) for name in looks[0]}


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(("rng", "streams"), [(None, 5), (0, 1)])
def test_forks_and_their_forks_draw_their_own_rows_unless_seeded(name, rng, streams):
    sampler = SMALL[name](rng)
    sampler.draw()
    looks = [in_child(look, sampler), in_child(look, sampler)]
    looks += in_child(lambda inherited: [in_child(look, inherited), look(inherited)], sampler)
    assert distinct([*looks, look(sampler)]) == {"draw": streams, "spawn": streams, "batch": 1}


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize(("rng", "streams"), [(None, 3), (0, 1)])
def test_so_do_processes_that_get_the_sampler_by_pickle(method, rng, streams):
    sampler = fn.Reshuffling(1000, 8, rng=rng)
    looks = [in_child(look, sampler, method), in_child(look, sampler, method), look(sampler)]
    assert distinct(looks) == {"draw": streams, "spawn": streams, "batch": 1}


def test_copies_states_and_pickles_continue_the_stream_of_their_process():
    def continuations(sampler):
        sampler.draw()
        loaded = fn.WithReplacement(1000, 8)
        loaded.load_state_dict(sampler.state_dict())
        return {str(twin.draw()) for twin in [loaded, copy.copy(sampler), pickle.loads(pickle.dumps(sampler)), sampler]}

    sampler = fn.WithReplacement(1000, 8)
    in_fork, here = in_child(continuations, sampler), continuations(sampler)
    assert len(in_fork) == len(here) == 1 and in_fork != here


def test_a_copy_stays_unseeded_and_a_loaded_state_is_a_seed():
    sampler, loaded = fn.WithReplacement(1000, 8), fn.WithReplacement(1000, 8)
    loaded.load_state_dict(sampler.state_dict())
    for twin in (copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler)), sampler.spawn(1)[0]):
        assert in_child(look, twin)["draw"] != look(twin)["draw"]
    assert in_child(look, loaded) == look(loaded)
