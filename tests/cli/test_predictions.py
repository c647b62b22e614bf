"""The commands say when a prediction or a check shows nothing."""

import json

import numpy as np

from fastnoise.solvers import minimizer_set

from ..support.commands import result, run


def test_a_report_that_measured_nothing_fails():
    status, out, _ = run("report", "--schemes", "without-replacement", "--batch-sizes", 8, "--batches", 5, "--json")
    found = json.loads(out)
    assert [check["name"] for check in found["checks"] if check["status"] != "inconclusive"] == ["no-row-twice"]
    assert (status, found["passed"]) == (1, False)


def test_sgd_names_an_unstable_step_although_no_run_overflows():
    found = result("sgd", "--loss", "logistic", "--step", 50, "--batch-sizes", 4, "--steps", 50)
    assert any("unstable from the step" in note for note in found["notes"])
    assert found["results"][0]["diverged"] == 0


def test_sgd_goes_on_without_a_distance(tmp_path, monkeypatch):
    monkeypatch.setattr(minimizer_set, "MOST_FREE", 1)
    X = np.random.default_rng(0).normal(size=(30, 3))
    np.save(tmp_path / "separable.npy", np.column_stack([X, X[:, 0] > 0]))
    arguments = ("--loss", "hinge", "--step", 0.1, "--batch-sizes", 4, "--steps", 50, "--plot", tmp_path / "plot.png")
    found = result("sgd", tmp_path / "separable.npy", *arguments)
    assert found["results"][0]["msd"] is None and found["results"][0]["excess_risk"] > 0
    assert any(note.startswith("no msd") for note in found["notes"]) and (tmp_path / "plot.png").exists()
