import sys

import pytest

from .lab import Lab


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCALE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield Lab(tmp_path)
    for name in ("script", "helpers"):
        sys.modules.pop(name, None)
