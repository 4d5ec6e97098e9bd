"""The README's figure: `interp.locate`'s maps, drawn into a page of our own under a sketch of each patch."""

import matplotlib as mpl
import matplotlib.pyplot as plt
from matplotlib.patches import FancyBboxPatch

WIDTH, HEIGHT = 6.9, 4.3  # inches: two columns of a paper
LEFT, PANEL, GAP = 0.56, 1.72, 0.14
LINES = [["la", "^", "li", "^", "la"], ["bo", "^", "bu", "^", "bo"], ["ka", "^", "mi", "^"]]
# For each stage: what its heads do, and whether the token at a line and a place in it is patched.
STAGES = {
    "abstraction": ("find the rule\nin the examples", lambda line, _: line < 2),
    "induction": ("carry the rule\nto the query", lambda line, _: line == 2),
    "retrieval": ("fetch the answer\nat the final token", lambda line, place: (line, place) == (2, 3)),
}
PATCHED, GREY = "#FBE3A6", "#666666"
STYLE = {"font.size": 7, "axes.linewidth": 0.5, "pdf.fonttype": 42, "text.hinting": "no_hinting"}
STYLE |= {
    f"{axis}tick.major.{name}": value for axis in "xy" for name, value in {"size": 2, "width": 0.5, "pad": 1.5}.items()
}


@mpl.rc_context(STYLE)
def save_front_figure(located, path):
    """`located` has two models, of which the second is the shallower."""
    page = plt.figure(figsize=(WIDTH, HEIGHT))

    def add(left, top, width, height):
        return page.add_axes((left / WIDTH, 1 - (top + height) / HEIGHT, width / WIDTH, height / HEIGHT))

    def write(left, top, text, **style):
        page.text(left / WIDTH, 1 - top / HEIGHT, text, **{"va": "center", **style})

    lefts, rows = [LEFT + column * (PANEL + GAP) for column in range(3)], [(0.98, 1.72), (3.0, 0.645)]
    maps = [[add(left, top, PANEL, height) for left in lefts] for top, height in rows]
    places = {axes: axes.get_position() for row in maps for axes in row}
    located.figure("stage-heads").matplotlib(ax=maps)
    bar, legend = page.axes[-1], maps[-1][-1].get_legend()
    for axes, place in places.items():  # the colour bar took some of their room
        axes.set(position=place, title="", xlabel="")
    bar.set_box_aspect(None)
    bar.set_position(((lefts[-1] + PANEL + 0.1) / WIDTH, 1 - 2.7 / HEIGHT, 0.08 / WIDTH, 1.72 / HEIGHT))
    bar.set_ylabel("share of the full effect")

    for row, (top, height), (model, table) in zip(maps, rows, located.table.groupby("model", sort=False), strict=True):
        write(0.1, top + height / 2, model, rotation=90, ha="center", weight="bold", size=7.5)
        for axes, stage in zip(row, STAGES, strict=True):
            name_heads(axes, table[table.stage == stage])
        row[0].yaxis.set_label_coords(-0.13, 0.5)
        for axes in row[1:]:
            axes.set(ylabel="", yticks=[])
    for number, (left, (stage, (role, is_patched))) in enumerate(zip(lefts, STAGES.items(), strict=True), 1):
        write(left, 0.12, f"{number}  {stage.capitalize()}", weight="bold", size=9)
        sketch(add(left, 0.3, 0.85, 0.56), is_patched)
        write(left + 0.91, 0.58, f"Heads that\n{role}", size=6.5, linespacing=1.3)

    write(lefts[1] + PANEL / 2, 4.02, "head", ha="center")
    keys = [FancyBboxPatch((0, 0), 1, 1, color=PATCHED), *legend.legend_handles]
    names = ["tokens at which each head is patched", *(text.get_text() for text in legend.get_texts())]
    legend.remove()
    middle = (lefts[1] + PANEL / 2) / WIDTH
    page.legend(
        keys,
        names,
        loc="lower center",
        bbox_to_anchor=(middle, 0),
        ncols=3,
        frameon=False,
        borderaxespad=0,
        handlelength=1.2,
    )
    page.savefig(path, dpi=300)
    plt.close(page)


def sketch(axes, is_patched):
    """A prompt under the rule ABA, with the patched tokens shaded."""
    for line, tokens in enumerate(LINES):
        for place, token in enumerate(tokens):
            colour = PATCHED if is_patched(line, place) else "#F1F1F1"
            axes.add_patch(
                FancyBboxPatch((place + 0.12, line + 0.14), 0.76, 0.72, "round,pad=0.07", color=colour, lw=0)
            )
            axes.text(place + 0.5, line + 0.52, token, ha="center", va="center", family="DejaVu Sans Mono", size=6.5)
    axes.text(4.5, 2.52, "?", ha="center", va="center", weight="bold", color=GREY)
    axes.set(xlim=(0, 5), ylim=(3, 0))
    axes.set_axis_off()


def name_heads(axes, rows):
    """The significant ones or, where those are too many to name, the strongest."""
    found = rows[rows.significant & (rows.effect > 0)].nlargest(3, "effect")
    crowded, deep = rows.significant.sum() > 3, rows.layer.max() > 3
    offset, side = ((2, 12), "center") if crowded else ((-7, 0), "right") if deep else ((10, 0), "left")
    for layer, head in found.head(1 if crowded else 3)[["layer", "head"]].to_numpy():
        axes.annotate(
            f"{layer}.{head}", (head, layer), offset, textcoords="offset points", ha=side, va="center", weight="bold"
        )
