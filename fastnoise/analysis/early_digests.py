"""The digests in sweep files that have no `inputs`, which the first release wrote. They serve to take such files over.

Those of functions came from compiled code, and those of some data from its pickle. Where such a digest comes out the
same, nothing has changed. Where it does not, only running the points again can tell.
"""

import argparse
import dataclasses
import enum
import functools
import inspect
import numbers
import os
import types
from typing import Any

import numpy as np

from ..gradients.lazy import Gradients
from ..gradients.matrix import is_sparse
from ..sampling.sampler import Sampler
from .fingerprints import Describer, Parents, digest, is_library
from .source_code import definition, enclosed, global_names, instructions, modified_names
from .stored_values import Json

DEEPEST_SETTING = 8
DATA_METHODS = ("__array__", "gradients", "tocsr")
STEADY_PACKAGES = {"argparse", "builtins", "fastnoise", "numpy", "types"}


def _is_setting(value: object, module: str, depth: int = 0) -> bool:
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


def _members(kind: type) -> dict[str, object]:
    """The methods and constants that a class has from its own module."""
    members: dict[str, object] = {}
    for base in reversed([base for base in kind.__mro__ if base.__module__ == kind.__module__]):
        for name, member in vars(base).items():
            plain = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if isinstance(plain, types.FunctionType):
                members[f"{base.__name__}.{name}"] = plain
            elif not name.startswith("_") and _is_setting(plain, kind.__module__):
                members[name] = plain
    return members


def _read_variables(function: types.FunctionType, owner: object) -> dict[str, object]:
    found = {
        name: function.__globals__[name] for name in global_names(function.__code__) if name in function.__globals__
    }
    found |= enclosed(function) | {f".{name}": value for name, value in getattr(owner, "__dict__", {}).items()}
    return {name: found[name] for name in sorted(found.keys() - modified_names(definition(function)))}


class EarlyDescriber(Describer):
    def __init__(self) -> None:
        super().__init__()
        # Whether it met anything whose digest may differ though the thing does not.
        self.is_doubtful = False

    def _contents(self, value: Any, parents: Parents) -> Json:
        if isinstance(value, type):
            return super()._contents(value, parents)
        module = type(value).__module__
        is_function = isinstance(value, (types.FunctionType, types.MethodType, functools.partial))
        is_foreign = is_library(module) and module.partition(".")[0] not in STEADY_PACKAGES
        # The pickles of fastnoise's own classes may have grown.
        is_derived = not is_library(module) and any(
            base.__module__.startswith("fastnoise") for base in type(value).__mro__
        )
        self.is_doubtful |= is_function or is_foreign or is_derived or isinstance(value, types.CodeType)
        if is_function:
            return {name: self.part_digest(part, parents) for name, part in self.parts(value, parents).items()}
        if isinstance(value, types.CodeType):
            return [[name, self.described(argument)] for name, argument in instructions(value)]
        if is_sparse(value):
            matrix = value.tocsr()
            return self.described([matrix.shape, matrix.data, matrix.indices, matrix.indptr], parents)
        return self._pickled(value, parents) if module.startswith("pandas") else super()._contents(value, parents)

    def part_digest(self, part: "str | tuple[object, Parents]", parents: Parents = ()) -> str:
        return part if isinstance(part, str) else digest(self.described(part[0], (*parents, *part[1])))

    def parts(self, function: Any, parents: Parents = ()) -> dict[str, "str | tuple[object, Parents]"]:
        """By name, a text or else a value to digest with the further objects that count as holding it."""
        if isinstance(function, functools.partial):
            return self.parts(function.func, parents) | {"bound arguments": ([function.args, function.keywords], ())}
        parts: dict[str, str | tuple[object, Parents]] = {
            "function": getattr(function, "__qualname__", type(function).__qualname__),
            "bound arguments": "",
        }
        owner, plain = getattr(function, "__self__", None), getattr(function, "__func__", function)
        if not isinstance(plain, types.FunctionType):
            is_wrapper = hasattr(plain, "__wrapped__")
            owner, plain = (None, inspect.unwrap(plain)) if is_wrapper else (plain, type(plain).__call__)
        if not isinstance(plain, types.FunctionType):
            return parts
        read = _read_variables(plain, owner)
        variables = {f"variable {name}": value for name, value in read.items() if _is_setting(value, plain.__module__)}
        for kind in dict.fromkeys(value if isinstance(value, type) else type(value) for value in read.values()):
            if kind.__module__ == plain.__module__ and id(kind) not in parents:
                parts[f"class {kind.__name__}"] = _members(kind), (id(kind),)
        values = {
            "code": [plain.__code__, getattr(plain, "__wrapped__", None)],
            "default arguments": [plain.__defaults__, plain.__kwdefaults__],
            **variables,
        }
        return parts | {name: (value, ()) for name, value in (values | {"variables": sorted(variables)}).items()}


def early_description(value: object) -> tuple[Json, bool]:
    """A value's description in such a file, and whether an unchanged value may have had another."""
    describer = EarlyDescriber()
    return describer.described(value), describer.is_doubtful


def early_differences(function: object, settings: dict[str, Json]) -> dict[str, bool]:
    """The settings of such a file that `function` does not give, and for each whether that proves a change."""
    found = {}
    for name, part in EarlyDescriber().parts(function).items():
        describer = EarlyDescriber()
        if name in settings and describer.part_digest(part) != settings[name]:
            found[name] = not describer.is_doubtful and name != "variables"
    return found
