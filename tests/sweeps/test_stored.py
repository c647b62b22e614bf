"""Sweep files of the first release resume without losing points."""

import json
import shutil
import sys

import pytest

from fastnoise.sweeps import early_digests

from ..support.commands import complaint, run
from . import stored_sweeps as stored

on_the_same_python = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the files come from Python 3.11")


@pytest.fixture
def copy(tmp_path):
    stored.CALLS.clear()
    return lambda name: shutil.copy(stored.STORED / f"sweep-{name}.jsonl", tmp_path / "sweep.jsonl")


def results(path):
    return [line["result"] for line in map(json.loads, path.read_text().splitlines()) if "result" in line]


@pytest.mark.parametrize(
    ("name", "column"), [("plain", "x"), ("values", "draw"), ("functions", "draw"), ("risks", "draw")]
)
def test_a_sweep_resumes(copy, name, column):
    path = copy(name)
    before = path.read_bytes()
    expected = [result[column] for result in results(path)]
    for _ in range(2):
        stored.CALLS.clear()
        assert stored.CALLS_OF[name](path=path)[column].tolist() == expected
    assert len(stored.CALLS) <= 1 and path.read_bytes().startswith(before)


def test_points_keep_their_seeds(copy):
    assert stored.CALLS_OF["values"]()["draw"].tolist() == [result["draw"] for result in results(copy("values"))]


@pytest.mark.parametrize("name", ["noise", "noise-minimiser", "noise-sparse"])
def test_a_noise_sweep_resumes(copy, name):
    path = copy(name)
    before = results(path)
    table = stored.CALLS_OF[name](path=path)
    assert table["measured"].tolist() == [result["measured"] for result in before if "measured" in result]
    assert table["exact"] == pytest.approx(stored.CALLS_OF[name]()["exact"], rel=1e-8)
    assert results(path) == before


@pytest.mark.parametrize("name", stored.COMMANDS)
def test_a_checkpoint_resumes(copy, name):
    path = copy(f"command-{name}")
    before = results(path)
    status, out, _ = run("sweep", *stored.COMMANDS[name], "--checkpoint", path, "--json")
    measured = [row["measured"] for row in json.loads(out)["noise"]]
    assert status == 0 and measured == [result["measured"] for result in before if "measured" in result]
    assert results(path) == before


@pytest.mark.parametrize("name", stored.COMMANDS)
@pytest.mark.parametrize("change", [("--l2", "0.5"), ("--seed", "1"), ("--loss", "quadratic")])
def test_a_checkpoint_of_another_command_is_refused(copy, name, change):
    path = copy(f"command-{name}")
    before = path.read_bytes()
    assert "another sweep" in complaint("sweep", *stored.COMMANDS[name], *change, "--checkpoint", path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "variable", "value"),
    [
        ("plain", "SETTINGS", {"scale": 2.5, "shifts": [1, 2]}),
        ("plain", "square", stored.cube),  # They agree at the first point.
        ("plain", "plain", stored.functools.partial(stored.plain, offset=1)),
        ("noise", "Y", 1 - stored.Y),
        ("noise-minimiser", "X", 2 * stored.X),
        ("noise-sparse", "unsorted_counts", lambda: stored.sparse.eye_array(3)),
    ],
)
def test_a_changed_experiment_is_refused(copy, monkeypatch, name, variable, value):
    path = copy(name)
    before = path.read_bytes()
    monkeypatch.setattr(stored, variable, value)
    with pytest.raises(ValueError, match="another sweep"):
        stored.CALLS_OF[name](path=path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(("name", "column"), [("plain", "x"), ("functions", "draw")])
def test_a_file_from_another_python_resumes(copy, monkeypatch, name, column):
    path = copy(name)
    expected = [result[column] for result in results(path)]
    monkeypatch.setattr(early_digests, "_instructions", lambda code: [("NEW_OPERATION", code.co_name)])
    for _ in range(2):
        stored.CALLS.clear()
        assert stored.CALLS_OF[name](path=path)[column].tolist() == expected
    assert len(stored.CALLS) == 1


@on_the_same_python
@pytest.mark.parametrize("name", ["plain", "values", "functions"])
def test_under_the_same_python_only_one_point_is_rerun(copy, name):
    stored.CALLS_OF[name](path=copy(name))
    assert len(stored.CALLS) == 1


@on_the_same_python
def test_a_changed_function_of_the_grid_is_a_new_point(copy, monkeypatch):
    path = copy("functions")
    monkeypatch.setattr(stored, "steps", lambda: [lambda t: t * t + 1, lambda t: 2 * t])
    assert stored.CALLS_OF["functions"](path=path)["x"].tolist() == [2, 5, 10, 2, 4, 6]


def test_a_change_is_refused_if_varying_results_would_hide_it(copy, monkeypatch):
    monkeypatch.setattr(stored, "SETTINGS", {"scale": 2.5, "shifts": [1, 2]})
    with pytest.raises(ValueError, match="differ in (variable SETTINGS|code)"):
        stored.CALLS_OF["plain"](path=copy("plain"), varying="x")
