"""The README's figure: `interp.locate`'s maps, drawn into a page of our own under a sketch of each patch."""

import matplotlib as mpl
import matplotlib.pyplot as plt
from matplotlib.patches import FancyBboxPatch

WIDTH, HEIGHT = 6.9, 4.3  # inches: two columns of a paper
LEFT, PANEL, GAP = 0.56, 1.72, 0.14
LEFTS = [LEFT + column * (PANEL + GAP) for column in range(3)]  # of each stage's maps
ROWS = [(0.98, 1.72), (3.0, 0.645)]  # the top and the height of each model's maps
MIDDLE = LEFTS[1] + PANEL / 2
LINES = [["la", "^", "li", "^", "la"], ["bo", "^", "bu", "^", "bo"], ["ka", "^", "mi", "^"]]
# For each stage: what its heads do, and whether the token at a line and a place in it is patched.
STAGES = {
    "abstraction": ("find the rule\nin the examples", lambda line, _: line < 2),
    "induction": ("carry the rule\nto the query", lambda line, _: line == 2),
    "retrieval": ("fetch the answer\nat the final token", lambda line, place: (line, place) == (2, 3)),
}
PATCHED = "#FBE3A6"
UNPATCHED = "#F1F1F1"
GREY = "#666666"
STYLE = {
    "font.size": 7,
    "axes.linewidth": 0.5,
    "pdf.fonttype": 42,
    "text.hinting": "no_hinting",
    "xtick.major.size": 2,
    "xtick.major.width": 0.5,
    "xtick.major.pad": 1.5,
    "ytick.major.size": 2,
    "ytick.major.width": 0.5,
    "ytick.major.pad": 1.5,
}


@mpl.rc_context(STYLE)
def save_front_figure(located, path):
    """Draw and save the figure. `located` has two models, of which the second is the shallower."""
    page = plt.figure(figsize=(WIDTH, HEIGHT))
    maps = draw_maps(page, located)
    label_maps(page, maps, located.table)
    draw_headings(page)
    write(page, MIDDLE, 4.02, "head", ha="center")
    move_legend_to_foot(page, maps[-1][-1].get_legend())
    page.savefig(path, dpi=300)
    plt.close(page)


def add_axes(page, left, top, width, height):
    """Add axes at a place in inches from the page's top left corner."""
    return page.add_axes((left / WIDTH, 1 - (top + height) / HEIGHT, width / WIDTH, height / HEIGHT))


def write(page, left, top, text, **style):
    page.text(left / WIDTH, 1 - top / HEIGHT, text, va="center", **style)


def draw_maps(page, located):
    """Draw the maps and their colour bar, and give the maps' axes, by model and then by stage."""
    maps = []
    for top, height in ROWS:
        maps.append([add_axes(page, left, top, PANEL, height) for left in LEFTS])
    places = {axes: axes.get_position() for row in maps for axes in row}
    located.figure("stage-heads").matplotlib(ax=maps)
    bar = page.axes[-1]
    for axes, place in places.items():  # the colour bar took some of their room
        axes.set(position=place, title="", xlabel="")
    bar.set_box_aspect(None)
    bar.set_position(((LEFTS[-1] + PANEL + 0.1) / WIDTH, 1 - 2.7 / HEIGHT, 0.08 / WIDTH, 1.72 / HEIGHT))
    bar.set_ylabel("share of the full effect")
    return maps


def label_maps(page, maps, table):
    by_model = table.groupby("model", sort=False)
    for row, (top, height), (model, of_model) in zip(maps, ROWS, by_model, strict=True):
        write(page, 0.1, top + height / 2, model, rotation=90, ha="center", weight="bold", size=7.5)
        for axes, stage in zip(row, STAGES, strict=True):
            name_heads(axes, of_model[of_model.stage == stage])
        row[0].yaxis.set_label_coords(-0.13, 0.5)
        for axes in row[1:]:
            axes.set(ylabel="", yticks=[])


def draw_headings(page):
    for column, (stage, (role, is_patched)) in enumerate(STAGES.items()):
        left = LEFTS[column]
        write(page, left, 0.12, f"{column + 1}  {stage.capitalize()}", weight="bold", size=9)
        sketch(add_axes(page, left, 0.3, 0.85, 0.56), is_patched)
        write(page, left + 0.91, 0.58, f"Heads that\n{role}", size=6.5, linespacing=1.3)


def move_legend_to_foot(page, legend):
    """Replace the maps' legend by one for the whole page, which also explains the sketches' shading."""
    keys = [FancyBboxPatch((0, 0), 1, 1, color=PATCHED), *legend.legend_handles]
    names = ["tokens at which each head is patched", *(text.get_text() for text in legend.get_texts())]
    legend.remove()
    page.legend(
        keys,
        names,
        loc="lower center",
        bbox_to_anchor=(MIDDLE / WIDTH, 0),
        ncols=3,
        frameon=False,
        borderaxespad=0,
        handlelength=1.2,
    )


def sketch(axes, is_patched):
    """Draw a prompt under the rule ABA, with the patched tokens shaded."""
    for line, tokens in enumerate(LINES):
        for place, token in enumerate(tokens):
            colour = PATCHED if is_patched(line, place) else UNPATCHED
            box = FancyBboxPatch((place + 0.12, line + 0.14), 0.76, 0.72, "round,pad=0.07", color=colour, lw=0)
            axes.add_patch(box)
            axes.text(place + 0.5, line + 0.52, token, ha="center", va="center", family="DejaVu Sans Mono", size=6.5)
    axes.text(4.5, 2.52, "?", ha="center", va="center", weight="bold", color=GREY)
    axes.set(xlim=(0, 5), ylim=(3, 0))
    axes.set_axis_off()


def name_heads(axes, rows):
    """Name the significant heads on a map or, where those are too many to name, the strongest."""
    named = rows[rows.significant & (rows.effect > 0)].nlargest(3, "effect")
    is_crowded = rows.significant.sum() > 3
    is_deep = rows.layer.max() > 3
    if is_crowded:
        named = named.head(1)
        placement = {"xytext": (-4, 11), "ha": "center"}
    elif is_deep:
        placement = {"xytext": (-7, 0), "ha": "right"}
    else:
        placement = {"xytext": (10, 0), "ha": "left"}
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}  # hides the crosses behind a name
    style = {"textcoords": "offset points", "va": "center", "weight": "bold", "bbox": backing}
    for layer, head in named[["layer", "head"]].to_numpy():
        label = f"{layer}.{head}"
        axes.annotate(label, (head, layer), **style, **placement)
