"""Running a script in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap

import pytest

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
measures_memory = pytest.mark.skipif(
    sys.platform != "linux" or os.environ.get("FASTNOISE_SANITIZE") == "1",
    reason="needs /proc, and an address space that AddressSanitizer has not taken",
)

# `in_child(work)` gives the exit code of a fork that runs `work`. The alarm ends a child that hangs.
IN_CHILD = """
import os, signal, traceback

def in_child(work):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    signal.alarm(60)
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)

def threaded_work():
    import numpy as np, fastnoise as fn
    with fn.threads(2):
        assert (np.sort(fn.permutation(2**21, rng=0)) == np.arange(2**21)).all()
        q = np.random.default_rng(0).normal(size=(50_000, 20))
        assert np.isclose(fn.moments(q).variance, q.var(0).sum(), rtol=1e-12)
"""


def run_python(*parts, **variables):
    """What the script made of `parts` prints, with these environment variables set, or unset if None."""
    environment = {name: str(value) for name, value in (os.environ | variables).items() if value is not None}
    script = "\n".join(map(textwrap.dedent, parts))
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
