import os
import platform
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import fastnoise as fn

from .support.paths import ROOT


def test_a_checkout_that_is_not_built_says_what_to_do(tmp_path):
    shutil.copytree(Path(fn.__file__).parent, tmp_path / "fastnoise", ignore=shutil.ignore_patterns("*.so"))
    # Without `site`, an editable install cannot supply the missing modules.
    environment = {**os.environ, "PYTHONPATH": str(Path(np.__file__).parents[1])}
    command = [sys.executable, "-S", "-c", "import fastnoise"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "pip install -e ." in done.stderr.splitlines()[-1]


def test_every_public_name_loads_and_has_a_docstring():
    names = set(fn.__all__) - {"__version__"}
    assert [name for name in names if not getattr(fn, name).__doc__] == []
    assert names <= set(dir(fn))


BOTH = "-O2 -arch arm64 -arch x86_64"


@pytest.mark.parametrize(
    ("machine", "python_flags", "archflags", "avx2"),
    [
        ("arm64", BOTH, "", ["-Xarch_x86_64", "-mavx2", "-Xarch_x86_64", "-mfma"]),
        ("x86_64", BOTH, "", ["-Xarch_x86_64", "-mavx2", "-Xarch_x86_64", "-mfma"]),
        ("arm64", BOTH, "-arch x86_64", ["-mavx2", "-mfma", "-mbmi", "-mbmi2"]),
        ("x86_64", "-O2", "-arch arm64", []),
        ("arm64", "-O2", "", []),
    ],
)
def test_a_mac_builds_for_its_targets_and_not_for_its_own_processor(
    monkeypatch, machine, python_flags, archflags, avx2
):
    choose = runpy.run_path(str(ROOT / "setup.py"))["instruction_sets"]
    with monkeypatch.context() as mac:
        mac.setattr(sys, "platform", "darwin")
        mac.setattr(platform, "machine", lambda: machine)
        mac.setattr(sysconfig, "get_config_var", {"CFLAGS": python_flags}.get)
        mac.setenv("ARCHFLAGS", archflags)
        sets = choose()
    assert sets["baseline"] == [] and sets.get("avx2", [])[:4] == avx2 and ("avx512" in sets) == bool(avx2)
