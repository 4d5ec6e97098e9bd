"""An extension of griffe, which reads the docstrings for the API reference."""

import re
from typing import Any

import griffe

from interp.descriptions import completed

EXAMPLE = re.compile(r"^( *)>>> .*(?:\n *\S.*)*", re.MULTILINE)  # up to the next empty line


class FencedExamples(griffe.Extension):
    """Describe the shared arguments, and fence each doctest, or Markdown would read `>>>` as quotations."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if not obj.docstring:
            return
        if _is_analysis(obj):
            names = [parameter.name.replace("options", "**options") for parameter in obj.parameters]
            obj.docstring.value = completed(obj.docstring.value, names)
        obj.docstring.value = EXAMPLE.sub(r"\1```pycon\n\g<0>\n\1```", obj.docstring.value)


def _is_analysis(obj: griffe.Object) -> bool:
    return isinstance(obj, griffe.Function) and "options" in obj.parameters and obj.source.startswith("@analysis")
