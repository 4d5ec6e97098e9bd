"""The program, with a command for each function, and a flag for each of its arguments."""

import inspect
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from interp.cli import commands
from interp.cli.source import Function, Parameter, public_functions
from interp.errors import InterpError

_POSITIONAL = ("file", "recipe")
# Flags that a command has besides its function's arguments, or in another form.
_OWN_FLAGS = {
    "study": [Parameter("open", "bool", "False", "Open the report in a browser.")],
    "check": [Parameter("model", "Models", None, "A bundled model's name, a hub id, a folder or a .pt file.")],
    "explore": [Parameter("out", "PathLike", "'explorer.html'", "The HTML file to write.")],
}


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Of a flag that is given twice, the parser would keep only the last value."""
        for flag, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if count > 1 and not flag.multiple:
                raise InterpError(f"{flag.opts[0]} is given {count} times, and takes one value. Give it once.")
        return super().parse_args(ctx, args)


def build_program() -> typer.Typer:
    program = typer.Typer(
        help="Mechanistic interpretability for Dual Attention Transformers and GPT-2.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for function in sorted(public_functions(), key=lambda each: each.name):
        if function.prints_a_table or function.name in commands.OTHERS:
            program.command(function.name.replace("_", "-"), cls=_Command, help=function.summary)(_command(function))
    return program


def _command(function: Function) -> Callable[..., None]:
    """Values are passed on as text, and only if they were given. The function converts them, and has the defaults."""
    parameters = {each.name: each for each in function.parameters}
    if "out" in parameters and function.name != "figures":  # in a terminal, a result that is not saved is lost
        parameters["out"] = Parameter("out", "PathLike", f"'runs/{function.name}'", parameters["out"].description)
    parameters |= {each.name: each for each in _OWN_FLAGS.get(function.name, ())}
    run = commands.OTHERS.get(function.name, partial(commands.analysis, function.name))
    out = {"out": _bare(parameters["out"].default)} if "out" in parameters and function.name != "figures" else {}

    def command(**given: Any) -> None:
        run(**out | {name: value for name, value in given.items() if value not in (None, [])})

    vars(command)["__signature__"] = inspect.Signature([_flag(function, each) for each in parameters.values()])
    return command


def _flag(function: Function, parameter: Parameter) -> inspect.Parameter:
    name, text = parameter.name, " ".join(parameter.description.replace("`", "").split())
    repeats = re.match(r"Models|Renaming|EdgesLike|Variants|.*\bSequence\[", parameter.annotation)
    kind: Any = bool if parameter.annotation.startswith("bool") else list[str] if repeats else str
    if name in _POSITIONAL or (function.name, name) == ("figures", "run"):
        form = typer.Argument(help=text, show_default=False)
    else:
        default = "" if parameter.default in (None, "None", "False") else f" [default: {_bare(parameter.default)}]"
        form = typer.Option(
            help=f"{text}{' May repeat.' * bool(repeats)}{default}",
            metavar=None if kind is bool else name.upper(),
            show_default=False,
        )
    required = parameter.default is None
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if required else None,
        annotation=Annotated[kind if required else kind | None, form],
    )


def _bare(default: str | None) -> str:
    """A default as it would be typed: without the quotes of a text, or the brackets of a tuple."""
    return str(default).strip("'()")
