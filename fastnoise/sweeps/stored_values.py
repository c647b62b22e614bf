"""Values as strict JSON that reads back exactly. What JSON lacks is an object with one key that starts with "$"."""

import json
import math
from typing import Any

import numpy as np

# What `json` reads and writes. Its shape is known only to whoever wrote it.
Json = Any
_PLAIN = (type(None), bool, int, str)
_ARRAY_KINDS = "biufcSU"
# The same text for equal values, in whatever order their keys are.
sorted_json = json.JSONEncoder(sort_keys=True).encode


def _is_storable(dtype: "np.dtype[Any]") -> bool:
    return dtype.kind in _ARRAY_KINDS and dtype.char not in "gG"


def encode(value: object) -> Json:
    """What `json` should write for `value`. NumPy scalars become the equal Python values."""
    if isinstance(value, np.generic) and _is_storable(value.dtype):
        value = value.item()
    if type(value) in _PLAIN:
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"$float": repr(value)}
    if type(value) is list:
        return [encode(item) for item in value]
    if type(value) is tuple:
        return {"$tuple": encode(list(value))}
    if type(value) is dict:
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {"$dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if type(value) is complex:
        return {"$complex": encode([value.real, value.imag])}
    if type(value) is bytes:
        return {"$bytes": value.hex()}
    if (type(value) is np.ndarray or type(value) is np.memmap) and _is_storable(value.dtype):
        return {"$array": [value.dtype.str, list(value.shape), encode(value.ravel().tolist())]}
    what = f"an array of {value.dtype}" if type(value) is np.ndarray else f"a {type(value).__name__}"
    raise TypeError(f"a sweep file cannot hold {what}, only numbers, text, None, arrays, lists, tuples and dicts")


def decode(stored: Json) -> Json:
    """The value that `encode` was given."""
    if isinstance(stored, list):
        return [decode(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    match list(stored.items()):
        case [("$float", text)]:
            return float(text)
        case [("$tuple", items)]:
            return tuple(decode(items))
        case [("$dict", pairs)]:
            return dict(decode(pairs))
        case [("$complex", parts)]:
            return complex(*decode(parts))
        case [("$bytes", digits)]:
            return bytes.fromhex(digits)
        case [("$array", [dtype, shape, entries])]:
            return np.array(decode(entries), dtype).reshape(shape)
    return {key: decode(item) for key, item in stored.items()}
