"""The options that every figure takes, figures of grids, and tables for LaTeX."""

import itertools
import re
import shutil
import subprocess

import matplotlib as mpl
import numpy as np
import oracles
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.colors import to_hex
from matplotlib.figure import Figure as Drawing
from matplotlib.text import Text

import interp
from interp import InterpError
from interp.edits import At, Zero, each
from interp.plots.panels import BLUE, Intervals, Plot, Series, Threshold
from interp.plots.series import curve

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")

MODELS = {"dat-tiny": "dat-tiny", "dat-tiny-twin": "transformer-tiny"}  # one name is within the other


@pytest.fixture(scope="module")
def curves():
    """A sweep over layers, of two models and two seeds."""
    return interp.sweep(MODELS, each(Zero(At("mlp_out")), "layer"), prompts=6, shots=1, vary={"seed": [0, 1]})


@pytest.fixture(scope="module")
def maps():
    return interp.sweep(["dat-tiny", "transformer-tiny"], each(Zero(At("z")), "layer", "unit"), prompts=4, shots=1)


@pytest.fixture(scope="module")
def named():
    """A sweep of named variants, which has no axis but those of its grid."""
    variants = {"first": Zero("0.4"), "second": Zero("2.3")}
    return interp.sweep(MODELS, variants, prompts=6, vary={"shots": [1, 2]})


def effects(result, query, column="effect"):
    return result.table.query(f"variant != 'baseline' and {query}")[column].to_numpy()


def printed_text(figure, **options):
    """Give all the text that Matplotlib prints."""
    drawing = figure.matplotlib(**options)
    drawing.draw_without_rendering()
    return " | ".join(" ".join(text.get_text().split()) for text in drawing.findobj(Text) if text.get_visible())


def test_each_cell_of_a_grid_has_its_own_panel_on_one_scale(curves):
    figure = curves.figure()
    cells = list(itertools.product(MODELS, (0, 1)))
    assert [panel.title for panel in figure.panels] == [f"{model}\nseed {seed}" for model, seed in cells]
    for axes, (model, seed) in zip(figure.matplotlib().axes, cells, strict=True):
        expected = effects(curves, f"model == '{model}' and seed == {seed} and rule == 'all'")
        np.testing.assert_allclose(axes.lines[-1].get_ydata(), expected)
    ((low, high),) = {axes.get_ylim() for axes in figure.matplotlib().axes}
    assert low < effects(curves, "rule == 'all'", "effect_low").min()
    assert high > effects(curves, "rule == 'all'", "effect_high").max()
    assert {axis.range for axis in figure.plotly().select_yaxes()} == {(low, high)}


def test_a_varied_number_has_a_curve(named):
    assert list(named.figures) == ["sweep", "along-shots"]
    assert len(named.figure().panels) == 4
    twin = named.figure("along-shots", column="value").panels[1]
    assert (twin.title, twin.x_label) == ("dat-tiny-twin", "shots")
    (second,) = (series for series in twin.series if series.name == "second")
    assert list(second.x) == [1, 2]
    chosen = "model == 'dat-tiny-twin' and variant == 'second' and rule == 'all'"
    np.testing.assert_allclose(second.y, effects(named, chosen, "value"))
    assert named.figure("along-shots", where="variant == 'first'").note == "first"


def test_overlaid_models_share_a_panel_in_both_forms(curves):
    figure = curves.figure(overlay="model", labels={"dat-tiny": "DAT"}, colours={"DAT": "C3"}, limits=(-30, 5))
    assert [panel.title for panel in figure.panels] == ["seed 0", "seed 1"]
    traces = figure.plotly().data
    assert [trace.name for trace in traces] == ["DAT", "dat-tiny-twin"] * 2
    np.testing.assert_allclose(traces[3].y, effects(curves, "model == 'dat-tiny-twin' and seed == 1 and rule == 'all'"))
    axes = figure.matplotlib().axes[0]
    (line,) = (line for line in axes.lines if line.get_label().strip() == "DAT")
    np.testing.assert_allclose(line.get_ydata(), effects(curves, "model == 'dat-tiny' and seed == 0 and rule == 'all'"))
    assert line.get_color() == traces[0].line.color == to_hex("C3") != traces[1].line.color
    assert axes.get_ylim() == figure.plotly().layout.yaxis.range == (-30, 5)
    oracles.assert_legible(figure, "single")


def test_overlaid_seeds_share_their_models_colour_and_are_not_pooled(curves):
    figure = curves.figure(overlay=["model", "seed"])
    (panel,) = figure.panels
    assert len({series.colour for series in panel.series}) == 2
    drawn = sorted(np.concatenate([series.y for series in panel.series]))
    np.testing.assert_allclose(drawn, sorted(effects(curves, "rule == 'all'")))
    assert "2 seeds, drawn separately" in printed_text(figure, captions=False)


def test_overlaid_rows_are_matched_by_name_and_do_not_cover_each_other(named):
    where = "shots == 1 and (model == 'dat-tiny-twin' or variant == 'second')"
    (panel,) = named.figure(where=where, overlay="model").panels
    drawn = {}
    for series in panel.series:
        drawn |= {(series.group, panel.names[row]): value for row, value in zip(series.x, series.y, strict=True)}
    rows = named.table.query(f"{where} and rule == 'all' and variant != 'baseline'")
    assert drawn == rows.set_index(["model", "variant"]).effect.to_dict()
    assert len({place for places in panel.places() for place in places}) == 3


@pytest.mark.parametrize(
    ("where", "rule", "note"),
    [
        ("seed == 1", "all", "seed 1; ABA and ABB pooled"),
        ("seed == 1 and rule == 'ABB'", "ABB", "seed 1; only ABB"),
        ("seed == 1 and layer > 0", "all", "seed 1; only where seed == 1 and layer > 0; ABA and ABB pooled"),
    ],
)
def test_what_was_chosen_or_pooled_stays_without_the_caption(curves, where, rule, note):
    figure = curves.figure(where=where)
    expected = effects(curves, f"{where} and model == 'dat-tiny' and rule == '{rule}'")
    np.testing.assert_allclose(figure.panels[0].series[0].y, expected)
    assert note in printed_text(figure, captions=False)
    assert note in printed_text(figure, ax=Drawing(figsize=(12, 3)).subplots(1, 2))
    assert any(note.replace(">", "&gt;") in annotation.text for annotation in figure.plotly().layout.annotations)


def test_rules_that_are_chosen_together_are_not_pooled(curves):
    figure = curves.figure(where="rule != 'all' and seed == 0 and model == 'dat-tiny'")
    assert [panel.title for panel in figure.panels] == ["dat-tiny\nABA", "dat-tiny\nABB"]
    expected = effects(curves, "rule == 'ABB' and seed == 0 and model == 'dat-tiny'")
    np.testing.assert_allclose(figure.panels[1].series[0].y, expected)
    assert "pooled" not in figure.note


def test_labels_rename_whole_names_everywhere(curves, maps):
    labels = {"dat-tiny": "$DAT$", "effect": "Harm", "layer": "Depth", "seed": "draw"}
    figure = curves.figure(labels=labels, title="Mine")
    printed = set(printed_text(figure, captions=False).split(" | "))
    assert {"Mine", "$DAT$", "dat-tiny-twin", "Harm", "Depth", "draw 1"} <= printed
    assert not re.search(r"dat-tiny(?!-)|change in margin|seed \d", figure.plotly().to_json())
    renamed = maps.figure(labels={"effect": "Harm", "relational": "RA"})
    assert renamed.scales[0].label == "Harm"
    assert renamed.panels[0].sides == ["sensory", "RA"]
    assert curves.figure(labels={"baseline": "Intact"}).caption == curves.figure().caption  # prose keeps its words


def test_a_map_takes_limits_and_a_colour_map_and_says_what_they_hide(maps):
    figure = maps.figure(limits=(-0.01, 0.01), colours="coolwarm")
    mesh = figure.matplotlib().axes[0].collections[0]
    assert mesh.get_clim() == (-0.01, 0.01)
    assert to_hex(mesh.to_rgba(0.01)) == to_hex(mpl.colormaps["coolwarm"](1.0))
    assert "some values lie outside −0.01 to 0.01" in figure.note
    assert "outside" not in maps.figure(limits=(-1000, 1000)).note


def test_a_sweep_of_heads_has_the_line_between_the_streams_alone_or_combined(maps):
    assert [panel.divider for panel in maps.figure().panels] == [4, None]
    assert [panel.divider for panel in interp.combine({"a": maps, "b": maps}).figure().panels] == [4, None] * 2
    assert maps.figure(where="unit >= 2").panels[0].divider == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "seed == 7"}, "leaves no rows"),
        ({"where": "sead == 0"}, "does not select rows"),
        ({"overlay": "modle"}, "Did you mean 'model'"),
        ({"labels": {"dat-tini": "DAT"}}, "names 'dat-tini', which this result does not have"),
        ({"labels": ["DAT"]}, "labels must be a dictionary"),
        ({"limits": (1, 0)}, "a lower and a higher"),
        ({"colours": {"dat-tiny": "blurple"}}, "must be one such as"),
        ({"colours": {"dat-tiny": "red"}}, "add overlay='model'"),
        ({"colours": "viridis"}, "has no colour scale"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_and_nothing_is_written(curves, tmp_path, options, message):
    for call in (curves.figure, curves.plot, lambda **options: curves.save(tmp_path / "all", **options)):
        with pytest.raises(InterpError, match=message):
            call(**options)
    assert not list(tmp_path.iterdir())


def test_one_mistaken_label_among_others_is_reported(curves):
    with pytest.warns(interp.InterpWarning, match="names 'dat-tini', which"):
        curves.figure(labels={"dat-tini": "DAT", "layer": "Depth", "p_fwer": "p"})


def test_in_a_folder_maps_stay_apart_while_other_figures_are_overlaid(maps, tmp_path):
    with pytest.raises(InterpError, match="Maps and diagrams cannot share a panel"):
        maps.figure(overlay="model")
    options = {"overlay": "model", "colours": {"dat-tiny": "#123456"}, "where": "layer == 0"}
    files = maps.save(tmp_path, format="svg", width="single", **options)
    assert {file.stem: b"#123456" in file.read_bytes() for file in files} == {"sweep": False, "sweep-largest": True}


def test_an_edited_table_is_drawn_as_it_now_is(curves):
    result = interp.Result({"sweep": curves.table.copy()}, curves.manifest)
    assert result.figures["sweep"].panels[0].series[0].y.max() != 7
    result.table["effect"] = 7.0
    assert list(result.figures["sweep"].panels[0].series[0].y) == [7, 7, 7]
    assert list(result.plot().data[0].y) == [7, 7, 7]


def test_thresholds_are_drawn_in_both_forms():
    series = [Series("a", [0, 1], [0.6, 0.7], BLUE)]
    rows = Intervals(series=series, names=["x", "y"], thresholds=[Threshold(0.5), Threshold(0.9, row=1)])
    figure = interp.Figure("", "", [rows, Plot(series=series, thresholds=[Threshold(0.25, "chance")])], 2)
    left, right = figure.matplotlib().axes
    lines = [line.get_xydata().tolist() for line in left.lines if line.get_label().strip() == "threshold"]
    assert lines == [[[0.5, 0], [0.5, 1]], [[0.9, 0.5], [0.9, 1.5]]]
    assert list(right.lines[-1].get_ydata()) == [0.25, 0.25]
    interactive = figure.plotly()
    assert (interactive.layout.shapes[0].x0, interactive.layout.shapes[1].y0) == (0.5, 0.25)
    assert [trace.name for trace in interactive.data if trace.showlegend] == ["a", "threshold", "chance"]


def test_a_curve_of_one_point_still_shows_its_interval():
    rows = pd.DataFrame({"x": [1], "y": [0.5], "y_low": [0.4], "y_high": [0.7]})
    figure = interp.Figure("", "", [Plot(series=[curve("a", rows, "x", "y", BLUE, band=True)])], 1)
    np.testing.assert_allclose(figure.plotly().data[0].error_y.array, [0.2])


def test_a_figure_edited_in_matplotlib_keeps_its_fonts(curves, tmp_path):
    drawing = curves.figure().matplotlib(captions=False)
    first = drawing.axes[0]
    first.set_title("Mine")
    first.set_ylabel("My label")
    assert (
        first.title.get_fontsize() == drawing.axes[1].title.get_fontsize() == first.text(0, 0, "a").get_fontsize() == 7
    )
    texts = [text.get_text() for text in drawing.findobj(Text)]
    assert texts.count("My label") == 1
    assert not [text for text in texts if "change in margin" in text]

    page = Drawing()
    interp.heatmap([[1, 2]]).matplotlib(ax=page.subplots())
    for edited in (drawing, page):
        edited.savefig(tmp_path / "edited.pdf")
        pdf = (tmp_path / "edited.pdf").read_bytes()
        assert b"/FontFile2" in pdf
        assert b"/Type3" not in pdf
    assert mpl.rcParams["pdf.fonttype"] == 3

    with PdfPages(tmp_path / "pages.pdf") as pages:  # which has the global kind of font, and must be written for it
        pages.savefig(page)
    assert b"/FontFile2" not in (tmp_path / "pages.pdf").read_bytes()


@pytest.mark.parametrize("layout", [None, "constrained"])
def test_in_a_users_axes_the_legend_and_the_note_cover_nothing_and_stay_on_the_page(curves, layout):
    page = Drawing(figsize=(3.3, 2.2), layout=layout)
    axes = page.subplots()
    curves.figure(overlay=["model", "seed"]).matplotlib(ax=axes)
    FigureCanvasAgg(page).draw()
    (note,) = axes.texts
    boxes = [part.get_window_extent() for part in (axes, axes.xaxis.label, axes.get_legend(), note)]
    assert all(upper.y0 >= lower.y1 - 1 for upper, lower in itertools.pairwise(boxes))
    assert boxes[-1].y0 >= 0


SCORES = pd.DataFrame(
    {
        "model": ["z_b", "z_b", "a"],
        "rule": ["ABB", "ABA", "ABA"],
        "accuracy": [0.1, 0.2, 0.3],
        "accuracy_low": [0.0, 0.1, 0.2],
        "accuracy_high": [0.2, 0.3, 0.4],
        "n": [1, 2, 3],
    }
)
SCORED = interp.Result({"t": SCORES}, {"keys": {"t": ["model", "rule"]}})


def test_latex_pivots_and_takes_the_labels_of_figures():
    labels = {"a": "DAT (ρ ≤ 0.7)", "accuracy": "Accuracy %"}
    assert SCORED.to_latex(columns=["rule", "accuracy"], pivot="model", labels=labels, digits=1).splitlines()[2:-2] == [
        r" & \multicolumn{2}{c}{Accuracy \%} \\",
        r"\cmidrule(lr){2-3}",
        r"rule & z\_b & DAT ($\rho$ $\leq$ 0.7) \\",
        r"\midrule",
        r"ABB & 0.1 [0.0, 0.2] & -- \\",
        r"ABA & 0.2 [0.1, 0.3] & 0.3 [0.2, 0.4] \\",
    ]
    both = SCORED.to_latex(pivot="model", digits=1)
    assert r" & \multicolumn{2}{c}{z\_b} & \multicolumn{2}{c}{a} \\" in both
    assert r"ABA & 0.2 [0.1, 0.3] & 2 & 0.3 [0.2, 0.4] & 3 \\" in both
    assert r"DAT ($\rho$ $\leq$ 0.7) & ABA & 0.30" in SCORED.to_latex(labels=labels)
    with pytest.raises(InterpError, match=r"several rows fall in one cell.* of rule"):
        SCORED.to_latex(columns=["accuracy"], pivot="model")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_a_pivoted_table_compiles(tmp_path):
    table = SCORED.to_latex(pivot="model", labels={"a": "d′ × Δλ ≥ −1 “x” ␣↵ &"}, caption="ρ")
    document = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{table}\end{{document}}"
    (tmp_path / "table.tex").write_text(document, encoding="utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "table.tex"], cwd=tmp_path, check=True, capture_output=True)
