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
_SCRIPTS = (
    "explorer_data.js",
    "explorer_parts.js",
    "explorer_maps.js",
    "explorer_measures.js",
    "explorer_effects.js",
    "explorer_looks.js",
    "explorer.js",
)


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
    """Give the page's file, after checking that a page may be written there."""
    file = as_path(path)
    if file.suffix.lower() not in (".html", ".htm"):
        raise InterpError(f"The explorer is one HTML file, so its name must end in .html, unlike {path}.")
    require_replaceable(file, overwrite)
    return file


def render_explorer(overview: Mapping[str, Any], layers: Mapping[int, Mapping[str, NDArray[np.floating]]]) -> Explorer:
    """Make the page from what it says of the whole model, and from each included layer's arrays, by name."""
    packed_layers = {}
    for layer, arrays in layers.items():
        packed_layers[layer] = {name: _pack(values) for name, values in arrays.items()}
    folder = Path(__file__).parent
    script = "\n".join((folder / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    template = templates(folder).get_template("explorer.jinja")
    page = template.render(
        overview={**overview, "palettes": _palettes(), "included": list(layers)},
        layers=packed_layers,
        script=Markup(script),
    )
    return Explorer(page)


def _palettes() -> dict[str, list[str]]:
    # Support has colours of its own, since red and blue show the signs of relations, which say nothing of the answer.
    brown_to_green = colormaps["BrBG"](np.linspace(0.05, 0.95, 17))
    return {
        "signed": ColourScale("", -1, 1).colours(),
        "unsigned": ColourScale("", 0, 1).colours(),
        "support": [colors.to_hex(colour) for colour in brown_to_green],
    }


def image_address(image: NDArray[np.uint8]) -> str:
    """Give a URL that holds an image, which is [height, width, RGB], as a PNG."""
    content = io.BytesIO()
    Image.fromarray(image).save(content, "png")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"


def _pack(values: NDArray[np.floating]) -> dict[str, Any]:
    """Keep three significant digits, scaled into the top of half precision's range so that neither end is lost."""
    largest = float(np.abs(values).max()) or 1.0
    unit = largest / 2**15
    halves = (values / unit).astype("<f2")
    return {"unit": unit, "data": base64.b64encode(halves.tobytes()).decode()}
