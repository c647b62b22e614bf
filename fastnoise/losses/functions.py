"""A user's function of margins and targets, in the form that the core calls."""

import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from .._core.runtime.aliases import ArrayLike, Floats
from .._core.runtime.arguments import as_numbers
from ..inputs.axes import is_instance

if TYPE_CHECKING:
    from scipy import LowLevelCallable

Function: TypeAlias = "Callable[[Floats, Floats], ArrayLike] | LowLevelCallable"
PIECES = ("value", "derivative", "curvature")
SIGNATURES = ("double (double, double)", "double (double, double, void *)")


class LossFunction:
    """One of a loss's `PIECES`. If it is None, calling it says what is missing."""

    def __init__(self, function: "Function | None", piece: str) -> None:
        self.function: Any = function
        self.piece = piece
        self.entry_point: object = None
        self.is_numba = is_instance(function, "numba.core.ccallback", "CFunc")
        if self.is_numba:
            self.entry_point = self._numba_address()
        elif is_instance(function, "scipy", "LowLevelCallable"):
            self.entry_point = self._capsule()
        elif not (function is None or callable(function)):
            raise TypeError(f"{piece} must be a function of (margin, y), not {function!r:.60}")

    def _capsule(self) -> object:
        if self.function.signature not in SIGNATURES:
            raise TypeError(f"{self.piece} must have the signature {SIGNATURES[0]}, not {self.function.signature}")
        # SciPy keeps the capsule first in the tuple, and bars only its own indexing.
        return tuple.__getitem__(self.function, 0)

    def _numba_address(self) -> int:
        wrapper = self.function.ctypes
        if (wrapper.restype, *wrapper.argtypes) != (ctypes.c_double,) * 3:
            raise TypeError(f"{self.piece} must have the signature float64(float64, float64)")
        # Numba's public address is that of a wrapper which turns an exception into the result 0.
        library = self.function._library  # noqa: SLF001
        if not (address := library.get_pointer_to_function(self.function.native_name.removeprefix("cfunc."))):
            raise TypeError(f"this version of Numba hides {self.piece}: pass LowLevelCallable({self.piece}.ctypes)")
        return int(address)

    def on_arrays(self, margin: Floats, y: Floats) -> Floats:
        if self.function is None:
            raise ValueError(f"this needs the loss's {self.piece}: pass it to Loss")
        # Worker threads do not inherit the caller's settings, and the core names whatever is not finite.
        with np.errstate(all="ignore"):
            result = as_numbers(self.function(margin, y), f"the loss's {self.piece}")
        # One number for all rows is a constant curvature, or else a mean that was taken by mistake.
        if result.shape != margin.shape and (result.ndim or self.piece != "curvature"):
            raise ValueError(f"the loss's {self.piece} has shape {result.shape} for margins of shape {margin.shape}")
        return np.require(result if result.ndim else np.full(margin.shape, result), np.float64, ["C", "A"])

    def explain_nan(self, margin: float, y: float, row: int | None) -> None:
        """Raise what a compiled function raised; or else, for a row of a risk, name the NaN."""
        if self.is_numba:
            with np.errstate(all="ignore"):
                self.function.__wrapped__(margin, y)
        if row is not None:
            raise ValueError(f"the loss's {self.piece} is NaN in row {row}, where the margin is {margin} and y is {y}")
