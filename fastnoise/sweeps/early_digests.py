"""The digests in the first release's sweep files, which have no `inputs`. They serve only to take such files over.

Those of functions came from bytecode, so this must stay as it is. Where one comes out the same, nothing that it covers
has changed. Where it does not, as under another Python, only running the points again can tell.
"""

import argparse
import dataclasses
import dis
import enum
import functools
import inspect
import numbers
import os
import types
from typing import Any

import numpy as np

from ..gradients.lazy import BaseGradients
from ..inputs.matrix import is_sparse
from ..sampling.sampler import Sampler
from .fingerprints import Describer, Parents, digest, sparse_parts
from .source_code import enclosed, nested_code
from .stored_values import Json

DEEPEST_SETTING = 8
DATA_METHODS = ("__array__", "gradients", "tocsr")
MODIFYING_METHODS = {"append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}


class _Early(Describer):
    def _contents(self, value: object, parents: Parents) -> Json:
        if isinstance(value, (types.FunctionType, types.MethodType, functools.partial)):
            return _function_parts(value, parents)
        if isinstance(value, types.CodeType):
            return _instructions(value)
        if is_sparse(value):
            return self.described(sparse_parts(value, is_sorted=False), parents)
        is_frame = type(value).__module__.startswith("pandas")
        return self._pickled(value, parents) if is_frame else super()._contents(value, parents)


def early_description(value: object) -> Json:
    return _Early().described(value)


def early_differences(function: object, settings: dict[str, Json]) -> list[str]:
    """The settings of such a file that `function` does not give."""
    return [name for name, value in _function_parts(function).items() if settings.get(name, value) != value]


def _instructions(code: types.CodeType) -> list[Any]:
    """The code without its comments, docstring and line numbers."""
    return [
        [step.opname, early_description(code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval)]
        for step in dis.get_instructions(code)
        if step.opname != "NOP"
    ]


def _changed_names(steps: list[dis.Instruction]) -> set[str]:
    """The outer variables, and attributes as ".name", that the code assigns or modifies: counters, logs, caches."""

    def start(step: dis.Instruction) -> object:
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


def _is_setting(value: object, module: str, depth: int = 0) -> bool:
    """Whether a variable holds constants, data or helpers from the function's own module."""
    if isinstance(value, (numbers.Number, str, bytes, type(None), range, os.PathLike, enum.Enum, np.generic, type)):
        return True
    if isinstance(value, (types.FunctionType, functools.partial)):
        return depth > 0 or isinstance(value, functools.partial) or value.__module__ == module
    if isinstance(value, (BaseGradients, Sampler)) or any(hasattr(type(value), name) for name in DATA_METHODS):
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
    steps = [step for code in nested_code(function.__code__) for step in dis.get_instructions(code)]
    read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    found = {name: function.__globals__[name] for name in read & function.__globals__.keys()}
    found |= enclosed(function) | {f".{name}": value for name, value in getattr(owner, "__dict__", {}).items()}
    return {name: found[name] for name in sorted(found.keys() - _changed_names(steps))}


def _function_parts(function: object, parents: Parents = ()) -> dict[str, str]:
    """What decides a function's results, as far as can be seen, under names that suit a message."""
    if isinstance(function, functools.partial):
        arguments = _Early().described([function.args, function.keywords], parents)
        return _function_parts(function.func, parents) | {"bound arguments": digest(arguments)}
    parts = {"function": getattr(function, "__qualname__", type(function).__qualname__), "bound arguments": ""}
    owner, plain = getattr(function, "__self__", None), getattr(function, "__func__", function)
    if not isinstance(plain, types.FunctionType):
        owner, plain = (
            (None, inspect.unwrap(plain))
            if callable(plain) and hasattr(plain, "__wrapped__")
            else (plain, type(plain).__call__)
        )
    if not isinstance(plain, types.FunctionType):
        return parts
    read = _variables(plain, owner)
    variables = {f"variable {name}": value for name, value in read.items() if _is_setting(value, plain.__module__)}
    for kind in dict.fromkeys(value if isinstance(value, type) else type(value) for value in read.values()):
        # Methods often name their own class, which must not be read again for each of them.
        if kind.__module__ == plain.__module__ and id(kind) not in parents:
            parts[f"class {kind.__name__}"] = _Early().fingerprint(_members(kind), (*parents, id(kind)))
    values = {
        "code": [plain.__code__, getattr(plain, "__wrapped__", None)],
        "default arguments": [plain.__defaults__, plain.__kwdefaults__],
        **variables,
        "variables": sorted(variables),
    }
    return parts | {name: _Early().fingerprint(value, parents) for name, value in values.items()}
