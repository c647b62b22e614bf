"""What a function's source says, in a form that does not depend on its layout or on the version of Python."""

import __future__

import ast
import contextlib
import functools
import linecache
import types
import warnings
import weakref
from collections.abc import Iterator

from .stored_values import Json

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_found: weakref.WeakKeyDictionary[types.CodeType, Definition] = weakref.WeakKeyDictionary()
_UNCOUNTED_FIELDS = {"annotation", "ctx", "kind", "returns", "type_comment", "type_params"}


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code itself, and that of the functions and classes inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def syntax(node: object) -> Json:
    """A syntax tree as JSON. Empty fields are left out, since new versions of Python add them."""
    match node:
        case ast.Expr(ast.Constant()) | ast.Pass() | ast.AnnAssign(value=None):
            return ...  # Docstrings and bare annotations do nothing.
        case list():
            return [part for part in map(syntax, node) if part is not ...]
        case ast.AnnAssign(target, _, value) if value:
            return syntax(ast.Assign([target], value))
        case ast.JoinedStr(values):
            return {"text": syntax([part for part in values if getattr(part, "value", None) != ""])}
        case ast.AST():
            fields = {name: syntax(value) for name, value in ast.iter_fields(node) if name not in _UNCOUNTED_FIELDS}
            return {type(node).__name__: {name: value for name, value in fields.items() if value}}
    return None if node is None else ascii(node)


@functools.lru_cache(maxsize=16)
def _definitions(text: str, flags: int) -> dict[types.CodeType, Definition]:
    """The functions that a file defines, by the code that they compile to."""
    found: dict[types.CodeType, Definition] = {}
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
        nodes = [node for node in ast.walk(tree) if isinstance(node, Definition)]
        # A notebook compiles each statement alone, which can give other code.
        bodies = [tree.body, *([statement] for statement in tree.body)]
        modules = [compile(ast.Module(body, []), "", "exec", flags, dont_inherit=True) for body in bodies]
        for code in (code for module in modules for code in nested_code(module)):
            # Lambdas may share a line, so each is known by where its body is.
            places = set(code.co_positions())
            for node in nodes:
                if isinstance(node, ast.Lambda):
                    body = node.body
                    is_it = (body.lineno, body.end_lineno, body.col_offset, body.end_col_offset) in places
                else:
                    is_it = min(part.lineno for part in [node, *node.decorator_list]) == code.co_firstlineno
                if is_it and code.co_name == getattr(node, "name", "<lambda>"):
                    found.setdefault(code, node)
    return found


def definition(function: types.FunctionType) -> Definition | None:
    """The function as written. None if it has no file, or if the file no longer says what is running."""
    code = function.__code__
    # The first answer stands, since the file may be edited while the function runs.
    if code not in _found:
        linecache.checkcache(code.co_filename)
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        node = _definitions(text, code.co_flags & __future__.annotations.compiler_flag).get(code)
        if node is None:
            return None
        _found[code] = node
    return _found[code]


def written_form(node: Definition) -> Json:
    """The parameters and the body. Defaults and decorators count by what they made, and not by their text."""
    parameters = [part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)]
    return {"parameters": list(parameters), "body": syntax(node.body)}


def compiled_form(value: object) -> Json:
    """Stands for a function that has no source. Each version of Python gives its own."""
    if isinstance(value, types.CodeType):
        return [value.co_code.hex(), list(value.co_names), [compiled_form(constant) for constant in value.co_consts]]
    return sorted(map(ascii, value)) if isinstance(value, frozenset) else ascii(value)


def enclosed(function: types.FunctionType) -> dict[str, object]:
    """The variables that a function has from the functions around it."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            found[name] = cell.cell_contents
    return found
