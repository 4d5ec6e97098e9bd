"""The command line. Each command is built from the signature and docstring of the function of the same name."""

import io
import sys
import warnings
from typing import Any

from interp.cli.program import build_program
from interp.errors import InterpError, InterpWarning

app = build_program()
_INTERRUPTED = 130  # what typer exits with on Ctrl-C


def main() -> None:
    """Run the command line, and show the errors and warnings that are meant for users without a traceback."""
    _show_warnings_plainly()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a token may be outside the terminal's encoding
    try:
        app()
    except InterpError as error:
        sys.exit(f"Error: {error}")
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            print("\nStopped. Run the same command again to go on from here.", file=sys.stderr)
        raise


def _show_warnings_plainly() -> None:
    """Print each of our warnings as one line, above any progress bar. Other warnings are shown as before."""
    show_as_before = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        from tqdm import tqdm

        if issubclass(category, InterpWarning):
            tqdm.write(f"Warning: {message}", file=sys.stderr)
        else:
            show_as_before(message, category, *args, **kwargs)

    warnings.showwarning = show
