"""Runs a program file as a module, with some of its constants overridden."""

import ast
import hashlib
import linecache
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import ModuleType

from stitch.errors import ProgramError, UsageError
from stitch.frontend.blame import blaming
from stitch.frontend.program.overrides import read_override
from stitch.startup import program_folders
from stitch.suggestions import suggestion

_OVERRIDES = "__stitch_overrides__"


def read_source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(
            f"Cannot read the program {path}: {error.strerror}.",
            "Give the path of a Python file that defines Model, get_inputs() and get_init_inputs().",
        ) from None


def run_source(path: Path, source: bytes, overrides: Mapping[str, object]) -> ModuleType:
    """Runs a program's source. It is not `__main__`, and can import the files beside it."""
    path = path.resolve()
    tree = _parse(path, source)
    _insert_overrides(tree, overrides, path)
    module = ModuleType(f"stitch_program_{hashlib.sha256(source).hexdigest()[:12]}")
    vars(module).update({"__file__": str(path), _OVERRIDES: partial(_override, overrides, vars(module))})
    _enter_folder(path.parent)
    linecache.checkcache()
    sys.modules[module.__name__] = module
    with blaming(f"loading {path.name}"):
        exec(compile(tree, str(path), "exec", dont_inherit=True), vars(module))
    return module


def _parse(path: Path, source: bytes) -> ast.Module:
    try:
        return ast.parse(source, str(path))  # From bytes, Python honours a BOM and an encoding line.
    except SyntaxError as error:
        place = f"\n  {path.name}:{error.lineno}: {error.text.strip()}" if error.text and error.lineno else ""
        raise ProgramError(
            f"{path.name} has a syntax error: {error.msg}{place}", "Fix it and run again."
        ) from None
    except ValueError:
        raise ProgramError(f"{path.name} is not Python source.", "Give the path of a .py file.") from None


def _insert_overrides(tree: ast.Module, overrides: Mapping[str, object], path: Path) -> None:
    """Assigns each name again right after the program does, so that constants derived from it follow."""
    constants = dict.fromkeys(_assigned_names(tree))
    if unknown := sorted(overrides.keys() - constants.keys()):
        raise UsageError(
            f"{path.name} has no module-level constant named {', '.join(unknown)}.",
            suggestion(unknown[0], constants, "--set can change:"),
        )
    _Reassigner(overrides).visit(tree)


class _Reassigner(ast.NodeTransformer):
    def __init__(self, overrides: Mapping[str, object]) -> None:
        self._overrides = overrides

    def visit(self, node: ast.AST) -> ast.AST | list[ast.AST]:
        names = [name for name in _assigned_names(node) if name in self._overrides]
        if not names:
            return node
        self.generic_visit(node)
        again = "\n".join(f"{name} = {_OVERRIDES}({name!r})" for name in dict.fromkeys(names))
        return [node, *ast.parse(again).body] if isinstance(node, ast.stmt) else node


def _override(overrides: Mapping[str, object], constants: Mapping[str, object], name: str) -> object:
    given = overrides[name]
    return read_override(name, given, constants.get(name)) if isinstance(given, str) else given


def _assigned_names(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    if isinstance(
        node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda | ast.comprehension
    ):
        return []
    return [name for child in ast.iter_child_nodes(node) for name in _assigned_names(child)]


def _enter_folder(folder: Path) -> None:
    """Puts a program's folder on the path until the next program's, for imports inside `forward`."""
    while program_folders:
        previous = program_folders.pop()
        sys.path[:] = [entry for entry in sys.path if entry != previous]
        for name, module in list(sys.modules.items()):
            top = f"{previous}/{name.partition('.')[0]}"
            file = isinstance(module, ModuleType) and vars(module).get("__file__")
            if file and file.startswith((f"{top}.py", f"{top}/")) and not name.startswith("stitch"):
                del sys.modules[name]
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
        program_folders.append(str(folder))
