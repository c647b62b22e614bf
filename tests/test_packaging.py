import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import fastnoise as fn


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
