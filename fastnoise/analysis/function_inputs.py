"""Digests of all that a swept function is seen to depend on: the user's own code, and the values and files it names.

Each has a name that suits a message, such as `variable cfg['lr']`. Small containers and the user's objects are taken
apart, so that a setting still counts when the function keeps a log or a cache beside it. Values are only digested,
since a file that is passed on should not give away a script's variables.
"""

import argparse
import ast
import contextlib
import dataclasses
import functools
import importlib.util
import os
import random
import re
import sys
import types
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from types import NoneType
from typing import Any

import numpy as np

from ..risks.linear import LinearRisk
from ..sampling.sampler import Sampler
from .fingerprints import Describer, Parents, digest, hashed, is_installed, is_library, sampler_state, wrapped_by
from .source_code import compiled_form, definition, enclosed, global_names, nested_code, syntax, written_form
from .stored_values import Json

# Code has a digest of its source and one of its compiled form, under the name of the Python that compiled it.
Digests = dict[str, str | dict[str, str]]
# Containers and objects beyond these limits get one digest.
DEEPEST, MOST_KEYS, MOST_ITEMS = 8, 200, 16
# An object is read this many times at most, since the ways through a graph of objects are too many.
MOST_VISITS = 32
# Floats, alone or in arrays up to this size, count to this many bits: they may come from another BLAS.
MOST_ROUNDED, KEPT_BITS = 4096, 34
# Objects from these packages are a process's machinery, and no part of an experiment.
MACHINERY = {"asyncio", "concurrent", "distributed", "logging", "multiprocessing", "os", "tempfile", "tqdm"}
SETTINGS = (int, float, complex, str, bytes, NoneType, range, list, tuple, np.generic, np.ndarray, LinearRisk)
FILE_BLOCK = 1 << 20


def _rounded(value: object) -> object:
    if not isinstance(value, (float, np.ndarray)) or type(value) not in (float, np.float64, np.ndarray):
        return value
    array = np.asarray(value)
    if array.dtype != np.float64 or array.size > MOST_ROUNDED or np.array_equal(array, np.trunc(array)):
        return value
    mantissa, exponent = np.frexp(array)
    with np.errstate(all="ignore"):
        return np.ldexp(np.rint(np.ldexp(mantissa, KEPT_BITS)), exponent - KEPT_BITS)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _attributes(value: object) -> dict[str, object]:
    found = {name: item for name, item in list(getattr(value, "__dict__", {}).items()) if not _is_special(name)}
    for base in type(value).__mro__ if hasattr(value, "__slots__") else ():
        for name, slot in vars(base).items():
            if isinstance(slot, types.MemberDescriptorType) and not _is_special(name) and hasattr(value, name):
                found[name] = getattr(value, name)
    return found


def _texts(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, (tuple, frozenset)):
            yield from _texts(constant)


def _home(function: Any) -> str:
    """The module in which the swept function was written."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__module__", None) or ""


class _Lasting(Describer):
    """Leaves out what differs between two runs of one program, and sets the user's own code aside."""

    def __init__(self, walk: "_Walk") -> None:
        super().__init__()
        self._walk = walk
        self.code: list[object] = []

    def _contents(self, value: Any, parents: Parents) -> Json:
        module = type(value).__module__
        if isinstance(value, (type, types.FunctionType, types.ModuleType)) and self._walk.is_own(value):
            self.code.append(value)
            return None
        if isinstance(value, np.random.Generator):
            seed: Any = value.bit_generator.seed_seq
            # Fresh entropy has 128 bits.
            is_chosen = hasattr(seed, "entropy") and not (isinstance(seed.entropy, int) and seed.entropy >> 80)
            return self.described([seed.entropy, seed.spawn_key] if is_chosen else None)
        if isinstance(value, (np.random.RandomState, np.random.BitGenerator, random.Random)):
            return None
        if self._walk.is_own(type(value)) or isinstance(value, (functools.partial, types.MethodType, Mapping)):
            return None if module == "os" else super()._contents(value, parents)
        if module.partition(".")[0] in MACHINERY or isinstance(value, Iterator):
            return None
        if wrapped := wrapped_by(value):
            return self.described(wrapped, parents)
        before = self._unpicklable
        contents = super()._contents(value, parents)
        # A library's object that holds a lock or a connection is machinery too. What holds it need not be.
        is_live, self._unpicklable = self._unpicklable > before, before + (contents is None)
        return None if is_live and module not in ("builtins", "types", "argparse") else contents


class _Walk:
    def __init__(self, inputs: "Inputs") -> None:
        self.digests: Digests = {}
        self._inputs, self._home = inputs, _home(inputs.function)
        # The names and texts in the code so far, which choose among the attributes of modules and large dicts.
        self._words = {value for value in inputs.values.values() if isinstance(value, str)}
        self._modules: dict[int, types.ModuleType] = {}
        self._waiting: deque[tuple[str, object]] = deque()
        self._seen: set[tuple[int, str]] = set()
        self._namesakes: Counter[str] = Counter()
        # By id: the object, which keeps the id its own, and the names under which it was read.
        self._visits: dict[int, tuple[object, list[str]]] = {}

    def run(self) -> Digests:
        self._visit("the function", self._inputs.function, ())
        for name, value in self._inputs.values.items():
            if isinstance(value, (str, os.PathLike)):
                self._file(value)
            else:
                self._visit(name, value, ())
        while True:
            for module in list(self._modules.values()):
                self._globals(vars(module), sorted(self._words & vars(module).keys()))
            if not self._waiting:
                return self.digests
            while self._waiting:
                name, value = self._waiting.popleft()
                if name.startswith("class ") and isinstance(value, type):
                    self._class(name, value)
                else:
                    self._visit(name, value, ())

    def _is_own_module(self, module: str) -> bool:
        package = module.partition(".")[0]
        # The package of the swept function is the user's, even where it is installed.
        is_home = package == self._home.partition(".")[0] and package not in {"fastnoise", *sys.stdlib_module_names}
        return is_home or not is_library(module)

    def is_own(self, value: object) -> bool:
        """Whether it is a function, class or module that the user wrote."""
        if isinstance(value, types.FunctionType):
            return self._is_own_module(value.__globals__.get("__name__", ""))
        if isinstance(value, types.ModuleType):
            return self._is_own_module(value.__name__)
        return isinstance(value, type) and self._is_own_module(value.__module__)

    def _prefix(self, module: str) -> str:
        return "" if module in (self._home, "") else f"{module}."

    def _enqueue(self, name: str, value: object, place: tuple[int, str]) -> None:
        """Globals and classes are named for themselves, and read once however many functions use them."""
        if place not in self._seen:
            self._seen.add(place)
            self._namesakes[name] += 1
            self._waiting.append((name if self._namesakes[name] == 1 else f"{name} ({self._namesakes[name]})", value))

    def _globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        prefix = self._prefix(namespace.get("__name__", ""))
        for name in names:
            if not _is_special(name):
                self._enqueue(f"variable {prefix}{name}", namespace.get(name), (id(namespace), name))

    def _visit(self, name: str, value: Any, parents: Parents, is_named: bool = True) -> None:
        if id(value) in parents:
            self.digests[name] = "cycle"
            return
        if not isinstance(value, (int, float, str, tuple, NoneType)):
            names = self._visits.setdefault(id(value), (value, []))[1]
            if len(names) == MOST_VISITS:
                self.digests[name] = names[0]
                return
            names.append(name)
        parents = (*parents, id(value))
        is_shallow = len(parents) <= DEEPEST
        if isinstance(value, (type, types.FunctionType, types.ModuleType)) and self.is_own(value):
            self._own_code(name, value, parents)
        elif isinstance(value, functools.partial):
            self._visit(name, value.func, parents)
            self._visit(f"{name}'s bound argument", dict(enumerate(value.args)) | value.keywords, parents)
        elif isinstance(value, types.MethodType):
            self._visit(name, value.__func__, parents)
            self._visit(f"{name}'s object", value.__self__, parents)
        elif not self.is_own(type(value)) and (wrapped := wrapped_by(value)):
            self._visit(name, wrapped, parents)
        elif is_shallow and isinstance(value, Sampler):
            self._kind(name, value)
            self._entries(name, sampler_state(value), "{}.{}", parents)
        elif is_shallow and isinstance(value, dict):
            self._kind(name, value)
            self._entries(name, dict(value), "{}[{!r}]", parents)
        elif is_shallow and type(value) in (list, tuple) and len(value) <= MOST_ITEMS:
            self.digests[name] = f"{type(value).__name__} of {len(value)}"
            for place, item in enumerate(tuple(value)):
                self._visit(f"{name}[{place}]", item, parents, is_named)
        elif is_shallow and self._is_record(value):
            self._kind(name, value)
            self._entries(name, _attributes(value), "{}.{}", parents)
            if self.is_own(type(value)) and not dataclasses.is_dataclass(value):
                self._inputs.unsure.add(name)
        else:
            self._whole(name, value, parents)
            if not isinstance(value, SETTINGS):
                self._inputs.unsure.add(name)
            if is_named and isinstance(value, (str, os.PathLike)):
                self._file(value)

    def _is_record(self, value: object) -> bool:
        """Whether its attributes are all that an object holds."""
        if isinstance(value, (types.SimpleNamespace, argparse.Namespace)):
            return True
        holds_more = (list, tuple, set, frozenset, deque, str, bytes, int, float, np.ndarray, os.PathLike, LinearRisk)
        is_data = isinstance(value, holds_more) or hasattr(type(value), "__array_priority__")
        return self.is_own(type(value)) and not is_data

    def _kind(self, name: str, value: object) -> None:
        self.digests[name] = type(value).__name__
        if self.is_own(type(value)):
            self._own_code(f"{name}'s class", type(value), ())

    def _entries(self, name: str, entries: dict[Any, object], pattern: str, parents: Parents) -> None:
        is_small = len(entries) <= MOST_KEYS and all(type(key) in (str, int) for key in entries)
        self._whole(f"{name}'s entries", dict.fromkeys(entries) if is_small else entries, parents)
        for key in sorted((key for key in entries if is_small or (type(key) is str and key in self._words)), key=repr):
            # A path among the settings that the code never mentions may well be the program's output.
            self._visit(pattern.format(name, key), entries[key], parents, key in self._words or type(key) is int)

    def _whole(self, name: str, value: object, parents: Parents) -> None:
        known = self._inputs.known
        if id(value) in known:
            self.digests[name] = known[id(value)][1]
            return
        describer = _Lasting(self)
        try:
            self.digests[name] = found = describer.fingerprint(_rounded(value))
        except (RecursionError, RuntimeError):
            # It is too deep, or another thread is changing it. The rerun has to do.
            return
        is_fixed = isinstance(value, LinearRisk) or (isinstance(value, np.ndarray) and not value.flags.writeable)
        if is_fixed and not describer.code:
            known[id(value)] = value, found
        code = sorted({id(part): part for part in describer.code}.values(), key=_written_name)
        for place, part in enumerate(code):
            self._visit(f"{name}'s code[{place}]", part, parents)

    def _own_code(self, name: str, value: type | types.FunctionType | types.ModuleType, parents: Parents) -> None:
        if isinstance(value, types.FunctionType):
            self._function(name, value, parents)
        elif isinstance(value, types.ModuleType):
            self.digests[name] = value.__name__
            self._modules[id(value)] = value
        else:
            self.digests[name] = title = f"class {self._prefix(value.__module__)}{value.__qualname__}"
            self._enqueue(title, value, (id(value), ""))

    def _function(self, name: str, function: types.FunctionType, parents: Parents) -> None:
        code, node = function.__code__, definition(function)
        module = self._prefix(function.__globals__.get("__name__", ""))
        forms = {"source": written_form(node)} if node else {}
        forms[sys.implementation.cache_tag] = compiled_form(code)
        self.digests[name] = {kind: digest([module, form]) for kind, form in forms.items()}
        texts = {text for inner in nested_code(code) for text in _texts(inner.co_consts)}
        for inner in nested_code(code):
            self._words.update(inner.co_names, inner.co_varnames, texts)
        for text in texts:
            self._file(text)
        for statement in ast.walk(node) if node else ():
            if isinstance(statement, (ast.Import, ast.ImportFrom)):
                self._imported(statement, function.__globals__.get("__package__"))
        self._globals(function.__globals__, global_names(code))
        defaults = dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})
        attributes = {f"attribute {key}": value for key, value in _attributes(function).items()}
        variables = {f"variable {key}": value for key, value in enclosed(function).items()}
        self._visit(f"{name}'s default", defaults, parents)
        for key, value in (attributes | variables).items():
            self._visit(f"{name}'s {key}", value, parents)

    def _class(self, name: str, kind: type) -> None:
        methods, constants = {}, {}
        for key, member in vars(kind).items():
            if isinstance(member, (property, functools.cached_property)):
                member = member.fget if isinstance(member, property) else member.func
            plain = member
            while not self.is_own(plain) and (wrapped := wrapped_by(plain)):
                plain = wrapped
            if isinstance(plain, types.FunctionType) and self.is_own(plain) and not key.startswith("__annotate"):
                methods[key] = plain
            elif not _is_special(key):
                constants[key] = member
        # Which special methods a dataclass is given depends on the version of Python.
        self.digests[name] = digest(sorted(key for key in methods if not _is_special(key)))
        self._visit(f"{name}'s bases", kind.__bases__, ())
        for key, method in methods.items():
            self._visit(f"{name}.{key}", method, ())
        for key, constant in constants.items():
            if key in self._words or not key.startswith("_"):
                self._visit(f"{name}.{key}", constant, (), key in self._words)

    def _imported(self, statement: ast.Import | ast.ImportFrom, package: str | None) -> None:
        """A module that a function imports when it runs counts by its whole source. Importing it here could do harm."""
        names = [alias.name for alias in statement.names]
        with contextlib.suppress(ImportError, ValueError):
            if isinstance(statement, ast.ImportFrom):
                base = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
                names = [base, *(f"{base}.{name}" for name in names)]
            for name in names:
                if (path := _own_source(name)) is not None:
                    with contextlib.suppress(OSError, SyntaxError), open(path, "rb") as file:
                        self.digests[f"module {name}"] = digest(syntax(ast.parse(file.read())))

    def _file(self, path: str | os.PathLike[str]) -> None:
        known = self._inputs.known
        with contextlib.suppress(OSError, ValueError, TypeError):
            status = os.stat(path)
            if status.st_size and os.path.isfile(path) and not _is_same(status, self._inputs.sweep_path):
                version = os.fspath(path), status.st_size, status.st_mtime_ns
                if version not in known:
                    with open(path, "rb") as file:
                        known[version] = None, hashed(iter(functools.partial(file.read, FILE_BLOCK), b""))
                self.digests[name := f"file {os.fspath(path)!r}"] = known[version][1]
                self._inputs.unsure.add(name)


def _written_name(code: Any) -> str:
    return str(getattr(code, "__qualname__", code.__name__))


def _is_same(status: os.stat_result, path: str) -> bool:
    return os.path.exists(path) and os.path.samestat(status, os.stat(path))


def _own_source(module: str) -> str | None:
    """The file of one of the user's modules, found without importing it or its packages."""
    package, *inner = module.split(".")
    spec = importlib.util.find_spec(package)
    if spec is None:
        return None
    stems = [os.path.join(folder, *inner) for folder in spec.submodule_search_locations or ()]
    paths = [stem + end for stem in stems for end in (".py", f"{os.sep}__init__.py")] if inner else [spec.origin or ""]
    return next(
        (path for path in paths if path.endswith(".py") and os.path.isfile(path) and not is_installed(path)), None
    )


class Inputs:
    """What `function` depends on when it is called with some of `values`, the grid's objects by name."""

    def __init__(self, function: object, values: dict[str, object], sweep_path: str) -> None:
        self.function, self.values, self.sweep_path = function, values, sweep_path
        # The digests of files and of data that cannot be written to, which are read only once.
        self.known: dict[object, tuple[object, str]] = {}
        # Objects and files, which may change without the experiment: a start time, a flag, a pickle's layout.
        self.unsure: set[str] = set()

    def digests(self) -> Digests:
        return _Walk(self).run()


def _agree(first: str | dict[str, str], second: str | dict[str, str]) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        # The source comes first, and decides if both have one.
        return next((first[kind] == second[kind] for kind in first if kind in second), True)
    return first == second


def differences(first: Digests, second: Digests) -> list[str]:
    """The names that both have, with other digests. What holds a name has a digest of its names."""
    return [name for name in second if name in first and not _agree(first[name], second[name])]


def _holders(name: str) -> Iterator[str]:
    """The names of all that a thing of this name is a part of."""
    return (name[: end.start()] for end in re.finditer(r"\[|\.|'s ", name))


def outside(names: Iterable[str], others: Iterable[str]) -> list[str]:
    """The names that are neither among `others` nor parts of them."""
    others = set(others)
    return [name for name in names if name not in others and others.isdisjoint(_holders(name))]


def written_between(before: Digests, after: Digests) -> list[str]:
    """What running the function made, changed or removed. That is its state, and no setting."""
    names = {*differences(before, after), *(before.keys() ^ after.keys())}
    return sorted(name for name in names if names.isdisjoint(_holders(name)))
