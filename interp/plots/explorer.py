"""The explorer's page, from arrays alone."""

import base64
import html
import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import colormaps, colors
from numpy.typing import NDArray
from PIL import Image

from interp.arguments import checked
from interp.errors import InterpError
from interp.io.files import PathLike, as_path
from interp.io.ownership import require_replaceable, save_drawing
from interp.plots.pages import templates
from interp.plots.panels import ColourScale

BYTES_PER_VALUE = 2 * 4 / 3  # half precision, in base 64
_SCRIPTS = ("explorer_data.js", "explorer_parts.js", "explorer_effects.js", "explorer_looks.js", "explorer.js")


@dataclass(frozen=True, repr=False)
class Explorer:
    html: str

    @checked
    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write the page. It replaces an earlier explorer and, with `overwrite`, a run's report."""
        return save_drawing(destination(path, overwrite), self.html, overwrite)

    def __repr__(self) -> str:
        return f"Explorer({len(self.html) / 1e6:.1f} MB)"

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" title="Explorer" style="width:100%;height:900px;border:0"'
        return f'<div><iframe {frame} srcdoc="{html.escape(self.html)}"></iframe></div>'


def destination(path: PathLike, overwrite: bool) -> Path:
    """The file, if a page may be written there."""
    if as_path(path).suffix.lower() not in (".html", ".htm"):
        raise InterpError(f"The explorer is one HTML file, so its name must end in .html, unlike {path}.")
    require_replaceable(as_path(path), overwrite)
    return as_path(path)


def render_explorer(overview: Mapping[str, Any], layers: Mapping[int, Mapping[str, NDArray[np.floating]]]) -> Explorer:
    palettes = {"signed": ColourScale("", -1, 1).colours(), "unsigned": ColourScale("", 0, 1).colours()}
    # Colours of its own, since red and blue also show the signs of relations, which say nothing of the answer.
    palettes["support"] = [colors.to_hex(each) for each in colormaps["BrBG"](np.linspace(0.05, 0.95, 17))]
    folder = Path(__file__).parent
    page = templates(folder).get_template("explorer.jinja")
    return Explorer(
        page.render(
            overview={**overview, "palettes": palettes, "included": list(layers)},
            layers={
                layer: {name: _pack(values) for name, values in arrays.items()} for layer, arrays in layers.items()
            },
            script=Markup("\n".join((folder / name).read_text(encoding="utf-8") for name in _SCRIPTS)),
        )
    )


def image_address(image: NDArray[np.uint8]) -> str:
    content = io.BytesIO()
    Image.fromarray(image).save(content, "png")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"


def _pack(values: NDArray[np.floating]) -> dict[str, Any]:
    """Three significant digits, scaled into the top of half precision's range so that neither end is lost."""
    unit = (float(np.abs(values).max()) or 1.0) / 2**15
    return {"unit": unit, "data": base64.b64encode((values / unit).astype("<f2").tobytes()).decode()}
