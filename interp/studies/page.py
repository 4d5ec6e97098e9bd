"""What reports share: one HTML file that needs no network."""

import json
import numbers
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from interp.plots.figure import Figure
from interp.plots.interactive import draw
from interp.plots.pages import templates
from interp.plots.wording import number, words

_PHONE = 358  # pixels, within a page's margins
_NAME_COLUMNS = ("measure", "component", "place")  # whose values are names from the code, and not a user's text


def render_page(template: str, manifest: Mapping[str, Any], figures: Mapping[str, Figure], **values: Any) -> str:
    """Fill in a template with a run's manifest, its figures and any further `values`."""
    environment = templates(Path(__file__).parent)
    environment.filters |= {"words": words, "cell": _cell}
    return environment.get_template(template).render(
        figures={name: _drawings(figure) for name, figure in figures.items()},
        run=manifest,
        arguments=json.dumps(manifest["arguments"], ensure_ascii=False),
        plotly=Markup(get_plotlyjs()),
        **values,
    )


def _drawings(figure: Figure) -> dict[str, Any]:
    """Draw a figure twice: for a desk, and for a phone, where the panels stand one above another."""
    forms = {"wide": draw(figure), "narrow": draw(replace(figure, columns=1), _PHONE)}
    return {name: json.loads(drawing.to_json()) for name, drawing in forms.items()}


def _cell(value: Any, column: str) -> str:
    """Write one value of a table as text."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if pd.isna(value) or isinstance(value, numbers.Real):
        return number(value)
    return words(value) if column in _NAME_COLUMNS else str(value)
