"""The kernels' tests again, on each slower instruction set that this processor runs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fastnoise._core import ISA
from fastnoise._core.cpu import instruction_sets

KERNEL_TESTS = [
    "generator",
    "laws",
    "sampling_cases",
    "generated_rows",
    "gradients",
    "losses",
    "accuracy",
    "noise",
    "sgd",
    "shapes",
    "products",
    "fast_paths",
]


def run_with(isa, *arguments):
    environment = {**os.environ, "FASTNOISE_ISA": isa}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("isa", [isa for isa in instruction_sets() if isa != ISA])
def test_kernels(isa):
    loaded = run_with(isa, "-c", "import fastnoise._core.row_major as kernel; print(kernel.__file__)")
    assert Path(loaded.stdout).parent.name == isa
    files = [Path(__file__).with_name(f"test_{name}.py") for name in KERNEL_TESTS]
    done = run_with(isa, "-m", "pytest", "-q", "-x", "--capture=sys", "-p", "no:cacheprovider", *files)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]


def test_an_unknown_set_is_refused():
    assert "FASTNOISE_ISA must be one of" in run_with("sse9", "-c", "import fastnoise").stderr
