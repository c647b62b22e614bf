"""Moments of more rows than memory could hold. Run it as `python huge_n.py generated` or `python huge_n.py memmap`.

generated: more than 2**32 rows, made inside the kernel from their numbers.
memmap: a file read under an address-space cap that leaves no room for a copy of it (Linux).
"""

import resource
import sys
import tempfile
from pathlib import Path

import numpy as np

import fastnoise as fn


def status(field):
    """This process's memory in bytes, as Linux reports it."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def generated():
    model, w = fn.GaussianRegression([1.0], [[1.0]], noise_std=0.5), [0.0]
    population = fn.moments(model.gradients(w)).variance
    for n in (10**6, 2**32 + 10**6):
        found = fn.moments(model.sample(n, rng=0).gradients(w))
        peak = status("VmHWM") / 2**20
        print(f"n={found.n} variance={found.variance:.6f} population={population:.6f} peak_MiB={peak:.0f}")


def memmap(n=1 << 20, m=32):
    with tempfile.TemporaryDirectory() as folder:
        X = np.lib.format.open_memmap(Path(folder, "X.npy"), "w+", np.float64, (n, m))
        X[0::2], X[1::2] = 1, 3
        del X
        X, y = np.load(Path(folder, "X.npy"), mmap_mode="r"), np.ones(n)

        # Threads reserve address space for their stacks and heaps, so they are started before the cap is set.
        fn.moments(X[: n // 4])
        cap = status("VmSize") + X.nbytes // 2
        resource.setrlimit(resource.RLIMIT_AS, (cap, resource.getrlimit(resource.RLIMIT_AS)[1]))

        # At w = 0 the gradients are -2 X, so each of the m entries has variance 4.
        table = fn.noise_sweep(
            fn.LinearRisk(X, y, "quadratic"), np.zeros(m), batch_sizes=1, path=Path(folder, "sweep.jsonl")
        )
        try:
            copy = np.array(X).shape
        except MemoryError:
            copy = "refused"
        print(f"file_MiB={X.nbytes >> 20} copy={copy} variance={table['exact'][0]} expected={4.0 * m}")


if __name__ == "__main__":
    parts = {"generated": generated, "memmap": memmap}
    if len(sys.argv) != 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]]()
