"""Descriptions of values that are equal from one process to the next, and differ when the values do.

Points are stored under these descriptions and seeded from them, so they must not change.
"""

import contextlib
import copyreg
import dis
import functools
import hashlib
import itertools
import os
import pathlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from .._core.runtime.aliases import Array, ArrayLike
from ..inputs.axes import is_instance
from ..inputs.matrix import is_sparse
from ..losses.base import Loss
from ..risks.base import Risk
from ..risks.gaussian import GaussianRisk
from ..risks.linear import LinearRisk
from ..sampling.sampler import Sampler
from .source_code import compiled_form, definition, enclosed, written_form
from .stored_values import Json, encode, sorted_json

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch import Tensor

BLOCK_NUMBERS = 1 << 18
RISK_FIELDS = ("X", "y", "loss", "l2", "l1", "intercept", "sample_weight", "classes")
# What stands for these leaves out the attributes that a subclass adds.
PARTLY_STORED = (Sampler, LinearRisk, GaussianRisk)
# Objects that hold the one being described, which end a cycle.
Parents = tuple[int, ...]


@runtime_checkable
class Chunked(Protocol):
    """A risk whose rows lie on workers."""

    def of_each_chunk(self, job: Callable[[LinearRisk], str]) -> list[str]: ...


def hashed(pieces: Iterable[bytes]) -> str:
    summary = hashlib.sha256()
    for piece in pieces:
        summary.update(piece)
    return summary.hexdigest()[:32]


def digest(description: Json) -> str:
    return hashed([sorted_json(description).encode()])


def _array_digest(array: Array) -> str:
    """Of the entries in C order, whatever the layout, and in flat memory."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    blocks = (np.asarray(block).tobytes() for block in np.nditer(array, flags, order="C", buffersize=BLOCK_NUMBERS))
    return hashed(itertools.chain([f"{array.dtype.str}{array.shape}".encode()], blocks))


def is_installed(path: str | None) -> bool:
    """Whether a module's file belongs to Python or to an installed library."""
    if path is None or not {"site-packages", "dist-packages"}.isdisjoint(pathlib.PurePath(path).parts):
        return True
    return path.startswith((os.path.dirname(os.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep))


def is_library(module: str) -> bool:
    """Whether the module of that name is not the user's own."""
    loaded = None if module in ("__main__", "__mp_main__") else sys.modules.get(module)
    if loaded is None:
        return False
    return is_installed(vars(loaded).get("__file__") or next(iter(vars(loaded).get("__path__", ())), None))


def is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "fastnoise"


def wrapped_by(value: object) -> object:
    """What a decorator such as `lru_cache` or `njit` was given, or None."""
    if not isinstance(value, type) and (callable(value) or isinstance(value, classmethod)):
        with contextlib.suppress(AttributeError):
            return object.__getattribute__(value, "__wrapped__")
    return None


def own_attributes(value: object) -> dict[str, object]:
    """What a user's subclass of one of fastnoise's classes has added to an instance."""
    members = [pair for kind in type(value).__mro__ if is_ours(kind) for pair in vars(kind).items()]
    steps = (step for _, member in members if isinstance(member, types.FunctionType) for step in dis.Bytecode(member))
    inherited = {name for name, _ in members} | {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return {name: part for name, part in vars(value).items() if name not in inherited}


def sparse_parts(value: ArrayLike, is_sorted: bool = True) -> list[object]:
    matrix = value.tocsr()
    # SciPy sorts a matrix in place whenever it suits it.
    if is_sorted and not matrix.has_sorted_indices:
        matrix = matrix.sorted_indices()
    return [matrix.shape, matrix.data, matrix.indices, matrix.indptr]


def _holds_an_address(value: object) -> bool:
    return is_instance(value, "scipy", "LowLevelCallable") or (
        type(value) is tuple and any(map(_holds_an_address, value))
    )


def _some_values(loss: Loss) -> list[str]:
    """A loss's derivatives at a few margins, which stand for a function that is only an address."""
    margins = np.linspace(-7.3, 7.9, 24)
    return [f"{slope:.6g}" for slope in loss.derivative(margins, np.resize([-1.0, 0.0, 1.0, 3.0], 24))]


def _tensor_numbers(tensor: "Tensor") -> object:
    torch = sys.modules["torch"]
    tensor = tensor.detach()
    if tensor.is_meta:
        return None
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse().coalesce()
        return [entries.indices(), entries.values()]
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.resolve_conj().resolve_neg()
    # NumPy lacks some of PyTorch's types, and holds the bytes of all.
    flat = tensor.cpu().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


def _tensor_parts(tensor: "Tensor") -> object:
    return [str(tensor.dtype), list(tensor.shape), _tensor_numbers(tensor)]


def _pandas_parts(data: "DataFrame") -> object:
    """Of a Series or an Index too."""
    if is_instance(data, "pandas", "Index"):
        return [list(data.names), np.asarray(data)]
    if data.ndim == 1:
        return [data.index, data.name, np.asarray(data)]
    return [data.index, data.columns, [np.asarray(column) for _, column in data.items()]]


class Describer:
    """Describes values. Subclasses change what counts about some kinds of object."""

    def __init__(self) -> None:
        # Each object is kept with its description, so that its id stays its own.
        self._done: dict[int, tuple[object, Json]] = {}

    def described(self, value: object, parents: Parents = ()) -> Json:
        """JSON for any value: plain values as they are stored, and anything else as its name and a digest."""
        if id(value) in parents:
            return {"$cycle": parents.index(id(value))}
        parents = (*parents, id(value))
        if type(value) is list:
            return [self.described(item, parents) for item in value]
        if type(value) is tuple:
            return {"$tuple": self.described(list(value), parents)}
        if type(value) is dict:
            pairs = [[self.described(key, parents), self.described(item, parents)] for key, item in value.items()]
            plain = all(type(key) is str and not key.startswith("$") for key in value)
            return dict(pairs) if plain else {"$dict": sorted(pairs, key=digest)}
        if type(value) is np.ndarray or type(value) is np.memmap:
            content = self.fingerprint(value.tolist(), parents) if value.dtype.hasobject else _array_digest(value)
            return {"$object": ["ndarray", content]}
        with contextlib.suppress(TypeError):
            return encode(value)
        if id(value) not in self._done or isinstance(value, types.FunctionType):
            name = value.__qualname__ if isinstance(value, (type, types.FunctionType)) else type(value).__name__
            self._done[id(value)] = value, {"$object": [name, digest(self._contents(value, parents))]}
        return self._done[id(value)][1]

    def fingerprint(self, value: object, parents: Parents = ()) -> str:
        return digest(self.described(value, parents))

    def _contents(self, value: object, parents: Parents) -> Json:
        if isinstance(value, (set, frozenset)):
            return sorted(self.fingerprint(item, parents) for item in value)
        if isinstance(value, (type, types.ModuleType)):
            return value.__name__
        essence = self._essence(value)
        contents = self._pickled(value, parents) if essence is None else self.described(essence, parents)
        if isinstance(value, PARTLY_STORED) and not is_ours(type(value)) and (added := own_attributes(value)):
            return [contents, self.described(added, parents)]
        if isinstance(value, Loss) and any(map(_holds_an_address, vars(value).values())):
            return [contents, _some_values(value)]
        return contents

    def _essence(self, value: object) -> object:
        """What stands for an object whose pickle says too little, or depends on more than its value. Else None."""
        if is_sparse(value):
            return sparse_parts(value)
        if type(value) is LinearRisk:
            # Its pickle would give a memmap's name and not its numbers.
            offset = {} if value.offset is None else {"offset": value.offset}
            return {name: getattr(value, name) for name in RISK_FIELDS} | {"_huber_delta": value.huber_delta, **offset}
        if isinstance(value, GaussianRisk):
            # Its pickle, but for the names, which change no number.
            state = {name: part for name, part in value.__getstate__().items() if name != "feature_names"}
            return [(type(value),), state, None, None]
        if isinstance(value, Sampler):
            # Without a seed, its key is another in every process.
            return value.state_dict() | ({} if value.is_seeded else {"key": None})
        if isinstance(value, pathlib.PurePath):
            return [value.parts]
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if is_instance(value, "torch", "Tensor"):
            return _tensor_parts(value)
        if any(is_instance(value, "pandas", name) for name in ("DataFrame", "Series", "Index")):
            return _pandas_parts(value)
        # Data that lies elsewhere is not fetched.
        if isinstance(value, Risk) and isinstance(value, Chunked):
            return value.of_each_chunk(fingerprint)
        tokenize = getattr(type(value), "__dask_tokenize__", None)
        return tokenize and tokenize(value)

    def _function(self, function: types.FunctionType) -> object:
        """What tells one function of a grid from another. The globals that it reads are checked apart."""
        module = function.__globals__.get("__name__", "")
        if is_library(module):
            return [module.partition(".")[0], wrapped_by(function) or enclosed(function)]
        node = definition(function)
        code = digest(written_form(node) if node else compiled_form(function.__code__))
        return [code, function.__defaults__, function.__kwdefaults__, enclosed(function)]

    def _pickled(self, value: object, parents: Parents) -> Json:
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            # Locks, open files and the like hold no data. Each refuses to be pickled in its own way.
            return None
        if isinstance(recipe, str):
            return recipe
        if is_library(type(value).__module__) and (wrapped := wrapped_by(value)):
            return self.described(wrapped, parents)
        return self.described([list(part) if isinstance(part, Iterator) else part for part in recipe[1:5]], parents)


def described(value: object) -> Json:
    return Describer().described(value)


def fingerprint(value: object) -> str:
    return Describer().fingerprint(value)
