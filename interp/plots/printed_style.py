"""The style of a printed figure, which lasts when a user edits the figure in Matplotlib and saves it."""

from collections.abc import Callable
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure as Drawing
from matplotlib.text import Text

from interp.plots.printed_layout import Page
from interp.plots.printed_text import AS_TEXT

# The sizes of fonts, in points.
TEXT = 7
SMALL = 6
TITLE = 8.5

_TRUE_TYPE: dict[Any, Any] = {"pdf.fonttype": 42, "ps.fonttype": 42}  # conferences refuse the default, Type 3
PLAIN_TEXT: dict[Any, Any] = {f"text.{name}": value for name, value in AS_TEXT.items()}
STYLE: dict[Any, Any] = {
    **PLAIN_TEXT,
    **_TRUE_TYPE,
    "font.size": TEXT,
    "legend.fontsize": TEXT,
    "xtick.labelsize": SMALL,
    "xtick.major.size": 2,
    "xtick.major.width": 0.5,
    "xtick.major.pad": 1.5,
    "ytick.labelsize": SMALL,
    "ytick.major.size": 2,
    "ytick.major.width": 0.5,
    "ytick.major.pad": 1.5,
    "axes.titlesize": TEXT,
    "axes.labelsize": TEXT,
    "axes.linewidth": 0.5,
    "axes.labelpad": 2,
    "axes.titlepad": 3,
    "text.hinting": "no_hinting",  # so that text is as wide in a PNG as in a PDF
    "svg.fonttype": "path",
    "svg.hashsalt": "interp",
}
# What a user adds takes these. It is not made plain text, since the user may mean to write mathematics.
_SIZES = {name: value for name, value in STYLE.items() if name.endswith(("size", "pad"))}


def save_with_fonts(drawing: Drawing, fname: Any, **options: Any) -> None:
    """Save a Matplotlib figure with TrueType fonts, and leave the global settings as they are."""
    # PdfPages embeds its fonts when it is closed, and they must be of the kind that the text was written for.
    with mpl.rc_context({} if isinstance(fname, PdfPages) else _TRUE_TYPE):
        Drawing.savefig(drawing, fname, **options)


def _with_our_sizes(method: Callable[..., Any]) -> Any:
    return mpl.rc_context(_SIZES)(method)


class PaperFigure(Drawing):
    """A printed figure. Matplotlib would take the sizes of new text, and the kind of font, from global settings."""

    text = _with_our_sizes(Drawing.text)
    legend = _with_our_sizes(Drawing.legend)

    @mpl.rc_context({"text.hinting": "no_hinting"})
    def savefig(self, fname: Any, **options: Any) -> None:
        save_with_fonts(self, fname, **options)

    def suptitle(self, t: str, **style: Any) -> Text:
        """Set the figure's title, in place of the one that it has."""
        page = self.get_layout_engine()
        if not isinstance(page, Page):
            return super().suptitle(t, **style)
        if page.title is None:
            page.title = self.text(0, 0, "", size=TITLE, weight="bold", va="top")
        return _rewritten(page.title, t, style)


class PaperAxes(Axes):
    """A panel of a printed figure. Where all panels share an axis label, setting a panel's label sets that one."""

    set_title = _with_our_sizes(Axes.set_title)
    text = _with_our_sizes(Axes.text)
    annotate = _with_our_sizes(Axes.annotate)
    legend = _with_our_sizes(Axes.legend)

    def set_xlabel(self, xlabel: str, *args: Any, **style: Any) -> Text:
        shared = getattr(self.figure.get_layout_engine(), "x_label", None)
        return _rewritten(shared, xlabel, style) if shared else super().set_xlabel(xlabel, *args, **style)

    def set_ylabel(self, ylabel: str, *args: Any, **style: Any) -> Text:
        shared = getattr(self.figure.get_layout_engine(), "y_label", None)
        return _rewritten(shared, ylabel, style) if shared else super().set_ylabel(ylabel, *args, **style)


def _rewritten(text: Text, words: str, style: dict[str, Any]) -> Text:
    """Give one of the page's texts a user's words and style. The page decides where it goes."""
    look = {name: value for name, value in style.items() if name not in ("labelpad", "loc", "fontdict")}
    text.set(**{"text": words, "parse_math": True, **(style.get("fontdict") or {}), **look})
    return text
