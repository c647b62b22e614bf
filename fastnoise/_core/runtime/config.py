"""What users can see and set of the threads and the instruction set."""

import contextlib
import sys
from collections.abc import Iterator

import numpy as np

from .. import ISA
from ..version import __version__
from .arguments import as_integer
from .cpu import instruction_sets
from .parallel import OPENMP, thread_count
from .resources import requested_threads

MAX_THREADS = 1024


@contextlib.contextmanager
def threads(n: int) -> Iterator[None]:
    """Inside the `with` block, the calling thread's fastnoise calls use `n` threads, however busy the machine is.

    Results do not depend on the count. A forked child, and a build without OpenMP, always use one.
    """
    token = requested_threads.set(as_integer(n, "n", 1, MAX_THREADS))
    try:
        yield
    finally:
        requested_threads.reset(token)


def show_config() -> None:
    """Print the versions, the instruction set and the number of threads in use."""
    print(f"fastnoise {__version__}, NumPy {np.__version__}, Python {sys.version.split()[0]}")
    print(f"instruction set: {ISA} (this processor runs {', '.join(instruction_sets())})")
    print(f"threads: {thread_count()} ({'OpenMP' if OPENMP else 'built without OpenMP'})")
