"""A user's script and its sweep file."""

import importlib
import json
import linecache
import sys

import pytest

import fastnoise as fn

GRID = {"a": [1, 2, 3]}
HEAD = "import dataclasses, functools, logging, os, random, threading, time, numpy as np, fastnoise as fn\n"


class Lab:
    """Loads a user's script afresh, as a new process would, and sweeps its function `f`."""

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "sweep.jsonl"

    def write(self, name, text):
        (self.folder / f"{name}.py").write_text(HEAD + text)
        sys.modules.pop(name, None)
        linecache.clearcache()
        importlib.invalidate_caches()

    def load(self, text, helpers=""):
        self.write("helpers", helpers)
        self.write("script", text)
        return importlib.import_module("script")

    def sweep(self, script, grid=GRID, **options):
        return fn.sweep(script.f, getattr(script, "grid", grid), path=self.path, **options)

    def refuses(self, script, message="another sweep", **options):
        # A refusal must not even cut a torn line.
        with self.path.open("a") as file:
            file.write('{"poi')
        before = self.path.read_bytes()
        with pytest.raises(ValueError, match=message):
            self.sweep(script, **options)
        assert self.path.read_bytes() == before

    def lines(self):
        return [json.loads(line) for line in self.path.read_text().splitlines()]

    def rewrite(self, lines):
        self.path.write_text("".join(json.dumps(line) + "\n" for line in lines))

    def make_first_quickest(self):
        lines = self.lines()
        self.rewrite(line | {"seconds": place} if "result" in line else line for place, line in enumerate(lines))


def reading(expression):
    """A function whose first point does not show `expression`."""
    return f"\ndef f(a):\n    return dict(x=a if a == 1 else float({expression}))"
