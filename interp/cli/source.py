"""Reading a function's arguments and their descriptions from its source. Importing it would take seconds."""

import ast
import functools
from dataclasses import dataclass
from pathlib import Path

import docstring_parser

from interp.descriptions import SHARED

PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Parameter:
    name: str
    annotation: str  # as it is written, and so is the default
    default: str | None
    description: str


@dataclass(frozen=True)
class Function:
    name: str
    summary: str
    parameters: list[Parameter]
    prints_a_table: bool  # it is declared with `@analysis(printed=...)`


def public_functions() -> list[Function]:
    """Those that `__init__.pyi` exports."""
    functions = []
    for line in _parse("__init__.pyi"):
        if isinstance(line, ast.ImportFrom) and line.module:
            definitions = _parse(f"{line.module.replace('.', '/')}.py")
            exported = {alias.name for alias in line.names}
            functions += [
                _function(each) for each in definitions if isinstance(each, ast.FunctionDef) and each.name in exported
            ]
    return functions


def _function(node: ast.FunctionDef) -> Function:
    given, documented = node.args, _docstring(node)
    defaults = [*[None] * (len(given.args) - len(given.defaults)), *given.defaults, *given.kw_defaults]
    parameters = [
        _parameter(each.arg, each.annotation, default, documented)
        for each, default in zip([*given.args, *given.kwonlyargs], defaults, strict=True)
    ]
    summary = "\n\n".join(filter(None, (documented.short_description, documented.long_description)))
    printed = any(each.arg == "printed" for call in node.decorator_list for each in getattr(call, "keywords", ()))
    return Function(node.name, summary, parameters + (_shared_options() if given.kwarg else []), printed)


@functools.cache
def _shared_options() -> list[Parameter]:
    return [
        _parameter(ast.unparse(field.target), field.annotation, field.value, _docstring(options))
        for options in _parse("data/options.py")
        if isinstance(options, ast.ClassDef) and options.name in ("PromptOptions", "Options")
        for field in options.body
        if isinstance(field, ast.AnnAssign)
    ]


def _parameter(
    name: str, annotation: ast.expr | None, default: ast.expr | None, documented: docstring_parser.Docstring
) -> Parameter:
    description = next((each.description for each in documented.params if each.arg_name == name), None)
    return Parameter(
        name,
        ast.unparse(annotation) if annotation else "",
        ast.unparse(default) if default else None,
        description or SHARED.get(name, ""),
    )


def _docstring(node: ast.FunctionDef | ast.ClassDef) -> docstring_parser.Docstring:
    return docstring_parser.parse(ast.get_docstring(node) or "", docstring_parser.Style.GOOGLE)


@functools.cache
def _parse(name: str) -> list[ast.stmt]:
    return ast.parse((PACKAGE / name).read_bytes()).body
