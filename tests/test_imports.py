"""Imports run in one direction, and a short command loads only what it needs."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np

import fastnoise as fn

PACKAGE = Path(fn.__file__).parent
# Each may import from itself and from those before it.
ORDER = [
    "_core",
    "_moved",
    "results",
    "inputs",
    "gradients",
    "losses",
    "sampling",
    "solvers",
    "risks",
    "api",
    "analysis",
]
ORDER += ["training", "theory", "sweeps", "integrations", "plots", "cli", "__main__", "__init__"]


def layer(module):
    """The folder or top-level module that a dotted name lies in. A name of the package itself is `__init__`'s."""
    name = [*module.split("."), "__init__"][1]
    return name if name in ORDER else "__init__"


def imported_names(source, package):
    """Of every import statement, also inside functions and for type checking."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def upward_imports(path, source):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    ours = [name for name in imported_names(source, ".".join(parts[:-1])) if name.split(".")[0] == "fastnoise"]
    return [f"{path.name} imports {name}" for name in ours if ORDER.index(layer(name)) > ORDER.index(parts[1])]


def test_each_folder_imports_only_from_those_before_it():
    files = [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.pyi")]
    assert len(files) > 50
    assert [line for path in files for line in upward_imports(path, path.read_text("utf-8"))] == []


def test_every_form_of_an_upward_import_is_seen():
    source = "import fastnoise.cli\nfrom .. import theory, sgd\nfrom . import a\ndef f(): from ..analysis import exact"
    assert len(upward_imports(PACKAGE / "risks" / "new.py", source)) == 4


def test_a_sweep_of_a_mapped_file_loads_no_other_library_command_or_reader(tmp_path):
    np.save(tmp_path / "data.npy", np.eye(3))
    program = "import sys; from fastnoise.cli import main; main(['sweep', sys.argv[1]]); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", program, tmp_path / "data.npy"], capture_output=True, text=True)
    loaded = set(done.stdout.splitlines()[-1].split())
    unneeded = {
        "scipy",
        "duckdb",
        "matplotlib",
        "concurrent.futures",
        "fastnoise.cli.report",
        "fastnoise.cli.reading.text",
    }
    assert "fastnoise.cli.sweep" in loaded and not loaded & unneeded
