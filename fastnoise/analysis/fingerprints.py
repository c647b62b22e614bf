"""Descriptions of functions and data that are equal from one process to the next, and differ when they do."""

import argparse
import contextlib
import copyreg
import dataclasses
import dis
import enum
import functools
import inspect
import itertools
import numbers
import os
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .._core.aliases import Array
from ..gradients.lazy import Gradients
from ..gradients.matrix import is_sparse
from ..risks.linear import LinearRisk
from ..sampling.sampler import Sampler
from .stored_values import encode, sorted_json

BLOCK_NUMBERS = 1 << 18
DEEPEST_SETTING = 8
RISK_FIELDS = ("X", "y", "loss", "l2", "l1", "intercept", "sample_weight", "classes", "_huber_delta")
DATA_METHODS = ("__array__", "gradients", "tocsr")
MODIFYING_METHODS = {"append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
# Objects that hold the one being described, which end a cycle.
Parents = tuple[int, ...]


def _hashed(pieces: Iterable[bytes]) -> str:
    # It loads OpenSSL, which a sweep without a seed or a file does not need.
    import hashlib

    summary = hashlib.sha256()
    for piece in pieces:
        summary.update(piece)
    return summary.hexdigest()[:32]


def digest(description: Any) -> str:
    return _hashed([sorted_json(description).encode()])


def _array_digest(array: Array) -> str:
    """Of the entries in C order, whatever the layout, and in flat memory."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    blocks = (np.asarray(block).tobytes() for block in np.nditer(array, flags, order="C", buffersize=BLOCK_NUMBERS))
    return _hashed(itertools.chain([f"{array.dtype.str}{array.shape}".encode()], blocks))


def _contents(value: Any, parents: Parents) -> Any:
    if is_sparse(value):
        matrix = value.tocsr()
        return described([matrix.shape, matrix.data, matrix.indices, matrix.indptr], parents)
    if type(value) is LinearRisk:
        # Its pickle would give a memmap's name and not its numbers.
        return described({name: getattr(value, name) for name in RISK_FIELDS}, parents)
    if isinstance(value, Sampler):
        # Without a seed, its key is another in every process.
        return described(value.state_dict() | ({} if value._seeded else {"key": None}), parents)
    if isinstance(value, (set, frozenset)):
        return sorted(fingerprint(item, parents) for item in value)
    if isinstance(value, (types.FunctionType, types.MethodType, functools.partial)):
        return function_parts(value, parents)
    if isinstance(value, types.CodeType):
        return _instructions(value)
    if isinstance(value, (type, types.ModuleType)):
        return value.__name__
    # Data that lies elsewhere is not fetched.
    if hasattr(type(value), "_of_each_chunk"):
        return value._of_each_chunk(fingerprint)
    if hasattr(type(value), "__dask_tokenize__"):
        return described(value.__dask_tokenize__(), parents)
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        recipe = reducer(value) if reducer else value.__reduce_ex__(4)
    except (TypeError, RuntimeError, NotImplementedError):
        # Locks, open files and the like cannot be pickled, and hold no data.
        return None
    if isinstance(recipe, str):
        return recipe
    return described([list(part) if isinstance(part, Iterator) else part for part in recipe[1:5]], parents)


def described(value: Any, parents: Parents = ()) -> Any:
    """JSON for any value: plain values as they are stored, and anything else as its name and a digest."""
    if id(value) in parents:
        return {"$cycle": parents.index(id(value))}
    parents = (*parents, id(value))
    if type(value) is list:
        return [described(item, parents) for item in value]
    if type(value) is tuple:
        return {"$tuple": described(list(value), parents)}
    if type(value) is dict:
        pairs = [[described(key, parents), described(item, parents)] for key, item in value.items()]
        plain = all(type(key) is str and not key.startswith("$") for key in value)
        return dict(pairs) if plain else {"$dict": sorted(pairs, key=digest)}
    if type(value) in (np.ndarray, np.memmap):
        content = fingerprint(value.tolist(), parents) if value.dtype.hasobject else _array_digest(value)
        return {"$object": ["ndarray", content]}
    with contextlib.suppress(TypeError):
        return encode(value)
    name = value.__qualname__ if isinstance(value, (type, types.FunctionType)) else type(value).__name__
    return {"$object": [name, digest(_contents(value, parents))]}


def fingerprint(value: Any, parents: Parents = ()) -> str:
    return digest(described(value, parents))


def _instructions(code: types.CodeType) -> list[Any]:
    """The code without its comments, docstring and line numbers."""
    return [
        [step.opname, described(code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval)]
        for step in dis.get_instructions(code)
        if step.opname != "NOP"
    ]


def _steps(code: types.CodeType) -> Iterator[dis.Instruction]:
    """The instructions of a function and of those inside it."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _steps(inner)


def _changed_names(steps: list[dis.Instruction]) -> set[str]:
    """The outer variables, and attributes as ".name", that the code assigns or modifies: counters, logs, caches."""

    def start(step: dis.Instruction) -> Any:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    def modifies(step: dis.Instruction) -> bool:
        is_method = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        return step.argval in MODIFYING_METHODS if is_method else step.opname in ("STORE_SUBSCR", "STORE_ATTR")

    # In `log.append(x)` or `cache[k] = x`, the variable starts where the whole expression does.
    targets = {start(step) for step in steps if modifies(step)}
    return {
        f".{step.argval}" if step.opname.endswith("ATTR") else step.argval
        for step in steps
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
        or (step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR") and start(step) in targets)
    }


def _is_setting(value: Any, module: str, depth: int = 0) -> bool:
    """Whether a variable holds constants, data or helpers from the function's own module."""
    if isinstance(value, (numbers.Number, str, bytes, type(None), range, os.PathLike, enum.Enum, np.generic, type)):
        return True
    if isinstance(value, (types.FunctionType, functools.partial)):
        return depth > 0 or isinstance(value, functools.partial) or value.__module__ == module
    if isinstance(value, (Gradients, Sampler)) or any(hasattr(type(value), name) for name in DATA_METHODS):
        return True
    if dataclasses.is_dataclass(value) or isinstance(value, (types.SimpleNamespace, argparse.Namespace)):
        value = getattr(value, "__dict__", ())
    if not isinstance(value, (dict, list, tuple, frozenset)) or depth > DEEPEST_SETTING:
        return False
    return all(_is_setting(item, module, depth + 1) for item in (value.values() if isinstance(value, dict) else value))


def _members(kind: type) -> dict[str, Any]:
    """The methods and constants that a class has from its own module."""
    members: dict[str, Any] = {}
    for base in reversed([base for base in kind.__mro__ if base.__module__ == kind.__module__]):
        for name, member in vars(base).items():
            plain = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if isinstance(plain, types.FunctionType):
                members[f"{base.__name__}.{name}"] = plain
            elif not name.startswith("_") and _is_setting(plain, kind.__module__):
                members[name] = plain
    return members


def _variables(function: types.FunctionType, owner: object) -> dict[str, Any]:
    """The globals, enclosing variables and attributes of `owner` that the function only reads."""
    steps = list(_steps(function.__code__))
    read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    found = {name: function.__globals__[name] for name in read & function.__globals__.keys()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            found[name] = cell.cell_contents
    found |= {f".{name}": value for name, value in getattr(owner, "__dict__", {}).items()}
    return {name: found[name] for name in sorted(found.keys() - _changed_names(steps))}


def function_parts(function: Any, parents: Parents = ()) -> dict[str, str]:
    """What decides a function's results, as far as can be seen, under names that suit a message.

    Values are only digested, since a file that is passed on should not give away a script's variables.
    """
    if isinstance(function, functools.partial):
        arguments = described([function.args, function.keywords], parents)
        return function_parts(function.func, parents) | {"bound arguments": digest(arguments)}
    parts = {"function": getattr(function, "__qualname__", type(function).__qualname__), "bound arguments": ""}
    owner, plain = getattr(function, "__self__", None), getattr(function, "__func__", function)
    if not isinstance(plain, types.FunctionType):
        owner, plain = (None, inspect.unwrap(plain)) if hasattr(plain, "__wrapped__") else (plain, type(plain).__call__)
    if not isinstance(plain, types.FunctionType):
        return parts
    read = _variables(plain, owner)
    variables = {f"variable {name}": value for name, value in read.items() if _is_setting(value, plain.__module__)}
    for kind in dict.fromkeys(value if isinstance(value, type) else type(value) for value in read.values()):
        # Methods often name their own class, which must not be read again for each of them.
        if kind.__module__ == plain.__module__ and id(kind) not in parents:
            parts[f"class {kind.__name__}"] = fingerprint(_members(kind), (*parents, id(kind)))
    values = {
        "code": [plain.__code__, getattr(plain, "__wrapped__", None)],
        "default arguments": [plain.__defaults__, plain.__kwdefaults__],
        **variables,
        "variables": sorted(variables),
    }
    return parts | {name: fingerprint(value, parents) for name, value in values.items()}
