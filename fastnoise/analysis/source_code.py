"""What a function's code says, in a form that does not depend on its layout or on the version of Python."""

import ast
import contextlib
import dis
import functools
import linecache
import types
import warnings
from collections.abc import Iterator

from .stored_values import Json

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
MODIFYING_METHODS = {"append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
_UNCOUNTED_FIELDS = {"annotation", "ctx", "kind", "returns", "type_comment", "type_params"}


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code itself, and that of the functions and classes inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def global_names(code: types.CodeType) -> list[str]:
    # `co_names` would not tell the global `n` from the attribute in `risk.n`.
    steps = (step for inner in nested_code(code) for step in dis.get_instructions(inner))
    return sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})


def instructions(code: types.CodeType) -> list[tuple[str, object]]:
    """The operations and their arguments, without line numbers. Each version of Python has its own."""
    return [
        (step.opname, code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval)
        for step in dis.get_instructions(code)
        if step.opname != "NOP"
    ]


def compiled_form(value: object) -> Json:
    """Stands for a function that has no source."""
    if isinstance(value, types.CodeType):
        return [list(value.co_varnames), [[name, compiled_form(argument)] for name, argument in instructions(value)]]
    return sorted(map(ascii, value)) if isinstance(value, frozenset) else ascii(value)


def _is_idle(node: object) -> bool:
    """Docstrings and bare annotations."""
    match node:
        case ast.Expr(ast.Constant()) | ast.Pass() | ast.AnnAssign(value=None):
            return True
    return False


def syntax(node: object) -> Json:
    """A syntax tree as JSON. Empty fields are left out, since new versions of Python add them."""
    match node:
        case list():
            return [syntax(item) for item in node if not _is_idle(item)]
        case ast.AnnAssign(target, _, value) if value:
            return syntax(ast.Assign([target], value))
        case ast.JoinedStr(values):
            return {"text": syntax([part for part in values if getattr(part, "value", None) != ""])}
        case ast.AST():
            fields = {name: syntax(value) for name, value in ast.iter_fields(node) if name not in _UNCOUNTED_FIELDS}
            return {type(node).__name__: {name: value for name, value in fields.items() if value}}
    return None if node is None else ascii(node)


def _first_line(node: Definition) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])


@functools.lru_cache(maxsize=16)
def _definitions(text: str, of_lambdas: bool) -> dict[str, list[tuple[types.CodeType, Definition]]]:
    """The functions that a file defines, by name, each as compiled and as written."""
    found: dict[str, list[tuple[types.CodeType, Definition]]] = {}
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
        kinds = ast.Lambda if of_lambdas else (ast.FunctionDef, ast.AsyncFunctionDef)
        nodes = [node for node in ast.walk(tree) if isinstance(node, Definition) and isinstance(node, kinds)]
        for number, node in enumerate(nodes if of_lambdas else (), text.count("\n") + 2):
            # Code knows only its line, which lambdas may share.
            node.lineno, node.end_lineno = number, number + 1
        written = {(getattr(node, "name", "<lambda>"), _first_line(node)): node for node in nodes}
        # A notebook compiles each statement alone, which can give other instructions.
        for body in (tree.body, *([statement] for statement in tree.body)):
            for code in nested_code(compile(ast.Module(body, []), "", "exec", dont_inherit=True)):
                if (place := (code.co_name, code.co_firstlineno)) in written:
                    found.setdefault(code.co_name, []).append((code, written[place]))
    return found


def definition(function: types.FunctionType) -> Definition | None:
    """The function as written. None if it has no file, or if the file no longer says what is running."""
    code = function.__code__
    running = compiled_form(code)
    for _ in range(2):
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        for compiled, node in _definitions(text, code.co_name == "<lambda>").get(code.co_name, ()):
            if compiled_form(compiled) == running:
                return node
        linecache.checkcache(code.co_filename)
    return None


def written_form(node: Definition) -> Json:
    """The parameters and the body. Defaults and decorators count by what they made, and not by their text."""
    parameters = [part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)]
    return {"parameters": list(parameters), "body": syntax(node.body)}


def modified_names(node: Definition | None) -> set[str]:
    """The outer variables, and attributes as ".name", that a function is seen to write: counters, logs, caches."""
    names: set[str] = set()
    for part in ast.walk(node) if node else ():
        target: ast.AST | None = None
        match part:
            case ast.Global(declared) | ast.Nonlocal(declared):
                names.update(declared)
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                target = part
            case ast.Attribute(owner, method) if method in MODIFYING_METHODS:
                target = owner
        while isinstance(target, (ast.Attribute, ast.Subscript)):
            if isinstance(target, ast.Attribute):
                names.add(f".{target.attr}")
            target = target.value
        if isinstance(target, ast.Name):
            names.add(target.id)
    return names


def enclosed(function: types.FunctionType) -> dict[str, object]:
    """The variables that a function has from the functions around it."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            found[name] = cell.cell_contents
    return found
