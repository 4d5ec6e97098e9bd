"""The program that the commands join."""

import typer

app = typer.Typer(
    help="Mechanistic interpretability for Dual Attention Transformers and GPT-2.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
