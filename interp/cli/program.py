"""The program, with a command for each function, and a flag for each of its arguments."""

import gc
import inspect
import re
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import interp
from interp.cli import commands
from interp.cli.source import Function, Parameter, public_functions
from interp.errors import InterpError

_POSITIONAL = ("file", "recipe")
_TAKES_SEVERAL = re.compile(r"Models|Renaming|EdgesLike|Variants|.*\bSequence\[")  # matches a parameter's annotation
# Flags that a command has besides its function's arguments, or in another form.
_EXTRA_FLAGS = {
    "study": [Parameter("open", "bool", "False", "Open the report in a browser.")],
    "check": [Parameter("model", "Models", None, "A bundled model's name, a hub id, a folder or a .pt file.")],
    "explore": [Parameter("out", "PathLike", "'explorer.html'", "The HTML file to write.")],
}


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse a flag that takes one value and is given twice. The parser would keep only the last value.

        A required flag may be left out if `--vary` gives its values.
        """
        values, _, flags_in_order = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(flags_in_order).items():
            if count > 1 and not flag.multiple:
                raise InterpError(f"{flag.opts[0]} is given {count} times, and takes one value. Give it once.")
        varied = {text.partition("=")[0].strip().replace("-", "_") for text in values.get("vary") or ()}
        for flag in self.params:
            flag.required = flag.required and flag.name not in varied
        return super().parse_args(ctx, args)


def build_program() -> typer.Typer:
    program = typer.Typer(
        help="Mechanistic interpretability for Dual Attention Transformers and GPT-2.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for function in sorted(public_functions(), key=lambda function: function.name):
        if function.prints_a_table or function.name in commands.SPECIAL:
            register = program.command(function.name.replace("_", "-"), cls=_Command, help=function.summary)
            register(_command(function))
    return program


def _command(function: Function) -> Callable[..., None]:
    """Build the callable that typer runs for a function.

    It passes values on as text, and only if they were given. The function converts them, and has the defaults.
    """
    parameters = _command_parameters(function)
    run = commands.SPECIAL.get(function.name, partial(commands.analysis, function.name))
    defaults = {}
    if _needs_default_out(function, parameters):
        defaults["out"] = _as_typed(parameters["out"].default)

    def command(**flags: Any) -> None:
        arguments = {name: value for name, value in flags.items() if value not in (None, [])}
        _import_quickly(function.name)
        run(**(defaults | arguments))

    # typer reads a command's flags from its signature.
    signature = inspect.Signature([_flag(function, parameter) for parameter in parameters.values()])
    vars(command)["__signature__"] = signature
    return command


def _import_quickly(name: str) -> None:
    """Import a function. Its libraries make many lasting objects, which the garbage collector need not visit."""
    if "torch" in sys.modules:  # then the command is being run inside another program
        return
    gc.disable()
    getattr(interp, name)
    gc.freeze()
    gc.enable()


def _command_parameters(function: Function) -> dict[str, Parameter]:
    """Return the function's parameters by name, with those that its command adds or changes."""
    parameters = {parameter.name: parameter for parameter in function.parameters}
    if _needs_default_out(function, parameters):
        parameters["out"] = Parameter("out", "PathLike", f"'runs/{function.name}'", parameters["out"].description)
    for parameter in _EXTRA_FLAGS.get(function.name, ()):
        parameters[parameter.name] = parameter
    return parameters


def _needs_default_out(function: Function, parameters: dict[str, Parameter]) -> bool:
    # In a terminal, a result that is not saved is lost. `figures` saves into the run that it draws.
    return "out" in parameters and function.name != "figures"


def _flag(function: Function, parameter: Parameter) -> inspect.Parameter:
    """Describe one flag or positional argument in the form that typer reads."""
    value_type = _value_type(parameter)
    declaration = _declaration(function, parameter)
    if parameter.default is None:  # it is required; a default of None is the text "None"
        annotation: Any = Annotated[value_type, declaration]
        return inspect.Parameter(parameter.name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation)
    annotation = Annotated[value_type | None, declaration]
    return inspect.Parameter(parameter.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _value_type(parameter: Parameter) -> Any:
    if parameter.annotation.startswith("bool"):
        return bool
    if _TAKES_SEVERAL.match(parameter.annotation):
        return list[str]
    return str


def _declaration(function: Function, parameter: Parameter) -> Any:
    """Return the `typer.Argument` or `typer.Option` for a parameter, with its help."""
    help_text = " ".join(parameter.description.replace("`", "").split())
    if parameter.name in _POSITIONAL or (function.name, parameter.name) == ("figures", "run"):
        return typer.Argument(help=help_text, show_default=False)
    if _TAKES_SEVERAL.match(parameter.annotation):
        help_text += " May repeat."
    if parameter.default not in (None, "None", "False"):
        help_text += f" [default: {_as_typed(parameter.default)}]"
    metavar = None if _value_type(parameter) is bool else parameter.name.upper()
    return typer.Option(help=help_text, metavar=metavar, show_default=False)


def _as_typed(default: str | None) -> str:
    """Write a default as it would be typed: without the quotes of a text, or the brackets of a tuple."""
    return str(default).strip("'()")
