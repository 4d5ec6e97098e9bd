"""What reports share: one HTML file that needs no network."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from interp.plots.figure import Figure
from interp.plots.pages import templates


def render_page(template: str, manifest: Mapping[str, Any], figures: Mapping[str, Figure], **values: Any) -> str:
    options = {"include_plotlyjs": False, "full_html": False, "config": {"displaylogo": False}}
    page = templates(Path(__file__).parent).get_template(template)
    return page.render(
        figures=[Markup(figure.plotly().to_html(div_id=name, **options)) for name, figure in figures.items()],
        run=manifest,
        arguments=json.dumps(manifest["arguments"], ensure_ascii=False),
        plotly=Markup(get_plotlyjs()),
        **values,
    )


def with_interval(rows: pd.DataFrame, column: str) -> list[str]:
    return [
        f"{number(value)} [{number(low)}, {number(high)}]" if pd.notna(low) else number(value)
        for value, low, high in rows[[column, f"{column}_low", f"{column}_high"]].to_numpy(dtype=float)
    ]


def number(value: float) -> str:
    return "–" if pd.isna(value) else f"{value:z,.{0 if abs(value) >= 100 else 3}f}".replace("-", "−")


def p_value(p: float) -> str:
    return "" if pd.isna(p) else "< 0.001" if p < 0.001 else f"{p:.3f}"
