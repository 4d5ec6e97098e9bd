"""HTML pages."""

from pathlib import Path

import jinja2


def templates(folder: Path) -> jinja2.Environment:
    """Open a folder's templates. They escape all that is not marked as markup, so users' text stays text."""
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
