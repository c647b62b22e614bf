"""The compiled core.

Its vector modules are built once for each instruction set, each set into a folder of its own. Putting the
chosen folder on a subpackage's path makes every import, from Python or Cython, find that build.
"""

import os

try:
    from .runtime.cpu import instruction_sets
except ModuleNotFoundError:
    raise ImportError(
        f"fastnoise was imported from {os.path.dirname(os.path.dirname(__file__))}, where its core is not "
        "compiled. Run `python -m pip install -e .` in the checkout, or start Python in another folder."
    ) from None

from .runtime.resources import note_import

_ALL_SETS = ("baseline", "avx2", "avx512")


def _choose_instruction_set() -> str:
    limit = os.environ.get("FASTNOISE_ISA") or _ALL_SETS[-1]
    if limit not in _ALL_SETS:
        raise ValueError(f"FASTNOISE_ISA must be one of {', '.join(_ALL_SETS)}, not {limit!r}")
    return instruction_sets()[: _ALL_SETS.index(limit) + 1][-1]


ISA = _choose_instruction_set()
note_import()


def vector_folder(package_folder: str) -> str:
    """Where a subpackage's vector modules are, for the chosen instruction set."""
    return os.path.join(package_folder, ISA)
