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
    annotation: str  # as it is written in the source
    default: str | None  # as it is written in the source, or None if the parameter is required
    description: str


@dataclass(frozen=True)
class Function:
    name: str
    summary: str
    parameters: list[Parameter]
    prints_a_table: bool  # it is declared with `@analysis(printed=...)`


def public_functions() -> list[Function]:
    """Describe each function that `__init__.pyi` exports."""
    functions = []
    for statement in _parse("__init__.pyi"):
        if isinstance(statement, ast.ImportFrom) and statement.module:
            exported = {alias.name for alias in statement.names}
            functions += _functions_in(statement.module, exported)
    return functions


def _functions_in(module: str, names: set[str]) -> list[Function]:
    statements = _parse(f"{module.replace('.', '/')}.py")
    return [_function(node) for node in statements if isinstance(node, ast.FunctionDef) and node.name in names]


def _function(node: ast.FunctionDef) -> Function:
    docstring = _docstring(node)
    paragraphs = filter(None, (docstring.short_description, docstring.long_description))
    parameters = _named_parameters(node.args, docstring)
    if node.args.kwarg:
        parameters += _shared_options()
    return Function(node.name, "\n\n".join(paragraphs), parameters, _prints_a_table(node))


def _named_parameters(signature: ast.arguments, docstring: docstring_parser.Docstring) -> list[Parameter]:
    # The tree lists defaults only for the last positional parameters, but has an entry for every keyword-only one.
    n_required = len(signature.args) - len(signature.defaults)
    no_defaults = [None] * n_required
    defaults = [*no_defaults, *signature.defaults, *signature.kw_defaults]
    arguments = [*signature.args, *signature.kwonlyargs]
    return [
        _parameter(argument.arg, argument.annotation, default, docstring)
        for argument, default in zip(arguments, defaults, strict=True)
    ]


def _prints_a_table(node: ast.FunctionDef) -> bool:
    for decorator in node.decorator_list:
        if isinstance(decorator, ast.Call) and any(keyword.arg == "printed" for keyword in decorator.keywords):
            return True
    return False


@functools.cache
def _shared_options() -> list[Parameter]:
    """Describe the options that every analysis takes through `**options`."""
    parameters = []
    for node in _parse("data/options.py"):
        if isinstance(node, ast.ClassDef) and node.name in ("PromptOptions", "Options"):
            parameters += _fields(node)
    return parameters


def _fields(node: ast.ClassDef) -> list[Parameter]:
    docstring = _docstring(node)
    fields = [statement for statement in node.body if isinstance(statement, ast.AnnAssign)]
    return [_parameter(ast.unparse(field.target), field.annotation, field.value, docstring) for field in fields]


def _parameter(
    name: str, annotation: ast.expr | None, default: ast.expr | None, docstring: docstring_parser.Docstring
) -> Parameter:
    description = next((entry.description for entry in docstring.params if entry.arg_name == name), None)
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
    """Return the top-level statements of a file, whose name is relative to the package."""
    return ast.parse((PACKAGE / name).read_bytes()).body
