"""An attribution graph's page, from plain data."""

import html
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from markupsafe import Markup

from interp.plots.pages import templates

_SCRIPTS = ("graph_parts.js", "graph_detail.js", "graph.js")


def render(contents: Mapping[str, Any]) -> str:
    folder = Path(__file__).parent
    script = "\n".join((folder / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    environment = templates(folder)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template("graph.jinja").render(graph=contents, script=Markup(script))


def framed(page: str) -> str:
    """Wrap a page for a notebook, in a frame that keeps its styles and scripts apart from the notebook's."""
    frame = 'sandbox="allow-scripts" title="Attribution graph" style="width:100%;height:800px;border:0"'
    return f'<div><iframe {frame} srcdoc="{html.escape(page)}"></iframe></div>'
