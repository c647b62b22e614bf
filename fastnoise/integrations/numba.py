"""The functions of `fastnoise/api.pxd`, for Numba. They work in jitted code and from Python.

Pass a handle to a jitted function as an argument. It is borrowed for that call, so do not store it in a
jitclass or a typed container. Unlike in Cython, buffers are checked and failures raise.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import llvmlite.binding  # type: ignore[import-untyped]
from numba import njit, types
from numba.extending import NativeValue, get_cython_function_address, models, register_model, typeof_impl, unbox

from .._core.aliases import Floats, Indices
from ..api import Error, LossHandle, SamplerHandle

__all__ = [
    "LossHandle",
    "SamplerHandle",
    "batch_capacity",
    "fill_batch",
    "loss_derivative",
    "loss_derivatives",
    "margin_count",
]

_Function = TypeVar("_Function")
_OUT_OF_RANGE, _OUT_OF_MEMORY = int(Error.OUT_OF_RANGE), int(Error.OUT_OF_MEMORY)


class _HandleType(types.Type):  # type: ignore[misc]
    """To Numba, a handle is the address of its Python object, which is what the Cython functions take."""


register_model(_HandleType)(models.OpaqueModel)
unbox(_HandleType)(lambda kind, handle, context: NativeValue(handle))
_SAMPLER, _LOSS = _HandleType("SamplerHandle"), _HandleType("LossHandle")
typeof_impl.register(SamplerHandle)(lambda handle, context: _SAMPLER)
typeof_impl.register(LossHandle)(lambda handle, context: _LOSS)


def _linked(name: str, signature: Any) -> Any:
    """Calling by name, and not through a ctypes pointer, lets callers use `cache=True`."""
    symbol = f"fastnoise_{name}"
    llvmlite.binding.add_symbol(symbol, get_cython_function_address("fastnoise.api", name))
    return types.ExternalFunction(symbol, signature)


def _compiled(signature: Any) -> Callable[[_Function], _Function]:
    return cast(Callable[[_Function], _Function], njit(signature, nogil=True))


_INT, _INTS, _REALS = types.int64, types.CPointer(types.int64), types.CPointer(types.float64)
_batch_capacity = _linked("batch_capacity", _INT(_SAMPLER))
_fill_batch = _linked("fill_batch", _INT(_SAMPLER, _INT, _INTS, _REALS))
_margin_count = _linked("margin_count", _INT(_LOSS))
_loss_derivative = _linked("loss_derivative", types.float64(_LOSS, _INT, types.float64))
_loss_derivatives = _linked("loss_derivatives", _INT(_LOSS, _INT, _REALS, _REALS))

# The signatures admit only writable, contiguous arrays of the right type. Numba lets unaligned ones through.
_ROWS, _VALUES = types.int64[::1], types.float64[::1]


@_compiled(_INT(_SAMPLER))
def batch_capacity(sampler: SamplerHandle) -> int:
    """No batch has more rows than this."""
    return int(_batch_capacity(sampler))


@_compiled(_INT(_SAMPLER, _INT, _ROWS, _VALUES))
def fill_batch(sampler: SamplerHandle, t: int, rows: Indices, corrections: Floats) -> int:
    """Write batch `t` and its corrections to the start of the two arrays, and return its size."""
    if min(len(rows), len(corrections)) < _batch_capacity(sampler):
        raise ValueError("rows and corrections each need batch_capacity(sampler) entries")
    if (rows.ctypes.data | corrections.ctypes.data) & 7:
        raise ValueError("rows and corrections must be aligned")
    size: int = _fill_batch(sampler, t, rows.ctypes, corrections.ctypes)
    if size == _OUT_OF_RANGE:
        raise ValueError("t is negative, or past this sampler's last batch")
    if size == _OUT_OF_MEMORY:
        raise MemoryError("there is not enough memory for fastnoise's working space")
    return size


@_compiled(_INT(_LOSS))
def margin_count(loss: LossHandle) -> int:
    """The number of margins that a row has: 1, or for softmax the number of classes."""
    return int(_margin_count(loss))


@_compiled(types.float64(_LOSS, _INT, types.float64))
def loss_derivative(loss: LossHandle, row: int, margin: float) -> float:
    """The row's weighted loss, differentiated in its margin, as `risk.derivatives` gives it."""
    derivative: float = _loss_derivative(loss, row, margin)
    if derivative - derivative != 0:
        if _margin_count(loss) != 1:
            raise ValueError("loss has several margins a row: use loss_derivatives")
        raise ValueError("row is out of range, or margin or its derivative is not finite")
    return derivative


@_compiled(types.void(_LOSS, _INT, _VALUES, _VALUES))
def loss_derivatives(loss: LossHandle, row: int, margins: Floats, out: Floats) -> None:
    """The same for all of a row's margins, which serves softmax too. `out` may be `margins`."""
    if not len(margins) == len(out) == _margin_count(loss):
        raise ValueError("margins and out each need margin_count(loss) entries")
    if (margins.ctypes.data | out.ctypes.data) & 7:
        raise ValueError("margins and out must be aligned")
    status = _loss_derivatives(loss, row, margins.ctypes, out.ctypes)
    if status == _OUT_OF_RANGE:
        raise ValueError("row is out of range")
    if status == _OUT_OF_MEMORY:
        raise MemoryError("there is not enough memory for fastnoise's working space")
    for derivative in out:
        if derivative - derivative != 0:
            raise ValueError("margins or their derivatives are not finite")
