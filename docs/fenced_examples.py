"""An extension of griffe, which reads the docstrings for the API reference."""

import re
from typing import Any

import griffe

EXAMPLE = re.compile(r"^( *)>>> .*(?:\n *\S.*)*", re.MULTILINE)  # up to the next empty line


class FencedExamples(griffe.Extension):
    """Mark each doctest as code, since Markdown would read `>>>` as three nested quotations."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(r"\1```pycon\n\g<0>\n\1```", obj.docstring.value)
