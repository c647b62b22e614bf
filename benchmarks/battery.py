"""Feeds the interleaved streams of neighbouring seeds to dieharder: `python benchmarks/battery.py -d 0`.

All arguments go to dieharder, so `-a` runs the whole battery.
"""

import contextlib
import itertools
import subprocess
import sys

import numpy as np

from fastnoise._core.random.generator import random_words
from fastnoise._core.runtime.arguments import as_key

SEEDS = range(16)
UNIFORM_STREAM = 2**63  # the one that WithReplacement and WithoutReplacement read
GROUPS = 256


def main() -> int:
    keys = [as_key(seed) for seed in SEEDS]
    battery = subprocess.Popen(["dieharder", "-g", "200", *sys.argv[1:]], stdin=subprocess.PIPE)
    # dieharder closes the pipe when it has read enough.
    with contextlib.suppress(BrokenPipeError), battery.stdin:
        for group in itertools.count(0, GROUPS):
            streams = [random_words(key, UNIFORM_STREAM, group, GROUPS).view(np.uint32).ravel() for key in keys]
            battery.stdin.write(np.stack(streams, axis=1))
    return battery.wait()


if __name__ == "__main__":
    sys.exit(main())
