"""Figures show the right numbers in the right places, in both forms, and saved runs give them back."""

import html
import itertools
import json
import re
import subprocess
import sys

import chromium
import numpy as np
import oracles
import pandas as pd
import pytest
import torch
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure as Drawing

import interp
from interp import InterpError
from interp.plots.maps import visible
from interp.results.run import Run
from interp.studies.identity_rules.report import render_report

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")

TEXT = "la^li^la\nbo^bu^"
TOKENS = ["la", "^", "li", "^", "la", "↵", "bo", "^", "bu", "^"]
LOWER = np.tri(10, dtype=bool)


@pytest.fixture(scope="module")
def cache(dat):
    return dat.run_with_cache(TEXT)[1]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    models = ["dat-tiny", "transformer-tiny-early"]
    result = interp.study(model=models, shots=2, prompts=20, pairs=12, controls=2, out=out)
    return result, out


def cells(figure):
    """Return what each form of a figure draws in its first heatmap. The forms must agree."""
    heatmap = next(trace for trace in figure.plotly().data if trace.type == "heatmap")
    interactive = np.asarray(heatmap.z)
    mesh = next(artist for artist in figure.matplotlib().axes[0].collections if isinstance(artist, QuadMesh))
    np.testing.assert_allclose(mesh.get_array().filled(np.nan), interactive, rtol=1e-6, atol=1e-30)
    return interactive


def test_a_relation_is_drawn_with_the_query_on_the_axis_that_says_so(dat):
    def plant(relations, hook):
        relations.zero_()[0, 7, 2, 1] = 5

    with dat.hooks(fwd_hooks=[("blocks.1.attn.hook_relations", plant)]):
        figure = interp.relation_map(dat.run_with_cache(TEXT)[1], 1, 1, masked=False)
    assert np.argwhere(cells(figure)).tolist() == [[7, 2]]
    layout = figure.plotly().layout
    axes = figure.matplotlib().axes[0]
    assert layout.yaxis.title.text == axes.get_ylabel() == "query"
    assert layout.xaxis.title.text == axes.get_xlabel() == "key"
    assert layout.yaxis.range == axes.get_ylim() == (9.5, -0.5)
    assert (layout.coloraxis.cmin, layout.coloraxis.cmax) == (-5, 5)


def test_repeated_tokens_keep_their_own_rows_and_columns(cache):
    figure = interp.attention_map(cache, 0, 3)
    layout = figure.plotly().layout
    axes = figure.matplotlib().axes[0]
    assert cells(figure).shape == (10, 10)
    assert list(layout.xaxis.ticktext) == TOKENS
    assert list(layout.yaxis.ticktext) == TOKENS
    assert [label.get_text() for label in axes.get_yticklabels()] == TOKENS
    assert list(layout.xaxis.tickvals) == list(range(10))
    assert visible(" a\n\t\r") == "␣a↵⇥\\r"


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("transform", ["raw", "sign", "sigmoid", "softmax"])
def test_transforms_masks_and_weights(cache, transform, masked):
    raw = cache["blocks.2.attn.hook_relations"][0, :, :, 3].double().numpy()
    shown = np.where(LOWER, raw, np.nan) if masked else raw
    expected = {
        "raw": shown,
        "sign": np.sign(shown),
        "sigmoid": 1 / (1 + np.exp(-shown)),
        "softmax": np.exp(shown) / np.nansum(np.exp(shown), axis=1, keepdims=True),
    }[transform]
    options = {"transform": transform, "masked": masked}
    np.testing.assert_allclose(cells(interp.relation_map(cache, 2, 3, **options)), expected, atol=1e-5)
    weighted = interp.relation_map(cache, 2, head=6, **options)
    np.testing.assert_allclose(weighted.panels[3].values, expected * cache["pattern", 2][0, 6].numpy(), atol=1e-5)
    assert len(weighted.panels) == 4
    assert len(weighted.scales) == 1
    assert (weighted.scales[0].low < 0) == (transform in ("raw", "sign"))
    tinted_text = interp.relation_text(cache, 2, 3, token=6, **options)
    np.testing.assert_allclose(tinted_text.panels[0].values, expected[6], atol=1e-5)


def test_the_side_by_side_map_shows_each_stream_and_a_relation(cache):
    figure = interp.stream_map(cache, 1, sensory=2, relational=5, relation=3)
    expected = cache["pattern", 1][0, 2], cache["pattern", 1][0, 5], cache["blocks.1.attn.hook_relations"][0, :, :, 3]
    for panel, values in zip(figure.panels, expected, strict=True):
        np.testing.assert_allclose(panel.values, np.where(LOWER, values, np.nan))
    assert [trace.coloraxis for trace in figure.plotly().data] == ["coloraxis", "coloraxis", "coloraxis2"]


def test_scores_of_a_later_prompt_of_a_model_with_no_tokenizer():
    _, cache = interp.load(oracles.build("gpt2"), device="cpu").run_with_cache(oracles.random_tokens(2, 10))
    expected = np.where(LOWER, cache["attn_scores", 1][1, 2], np.nan)
    np.testing.assert_allclose(cells(interp.attention_map(cache, 1, 2, scores=True, prompt=1)), expected)
    with pytest.raises(InterpError, match="has no relations"):
        interp.relation_map(cache, 0)


def test_a_map_that_cannot_be_drawn_says_why(dat, cache):
    for draw, message in (
        (lambda: interp.relation_map(cache, 3), "layer 3 is out of range"),
        (lambda: interp.relation_map(cache, 0, 4), "relation 4 is out of range"),
        (lambda: interp.relation_map(cache, 0, head=1), "0.1 is not relational"),
        (lambda: interp.relation_map(dat, 0), "needs a cache"),
        (lambda: interp.attention_map(dat.run_with_cache(TEXT, pos_slice=-1)[1], 0), "without pos_slice"),
        (
            lambda: interp.attention_map(dat.run_with_cache(TEXT, names_filter="blocks.0.attn.hook_z")[1], 0),
            "cache lacks",
        ),
    ):
        with pytest.raises(InterpError, match=message):
            draw()


def test_cells_are_vector_shapes_and_fonts_are_embedded(cache, tmp_path):
    figure = interp.relation_map(cache, 0, 0)
    svg = figure.save(tmp_path / "map.svg", width="single").read_bytes()
    pdf = figure.save(tmp_path / "map.pdf", width="single").read_bytes()
    assert not re.search(b"<image|<text", svg)
    assert svg.count(b"<path") > 55
    assert not re.search(b"/Subtype /(Image|Type3)", pdf)
    assert b"/FontFile2" in pdf
    assert float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) == pytest.approx(3.3 * 72)


def test_tokens_that_look_like_markup_stay_text(gpt2, tmp_path):
    figure = interp.attention_map(gpt2.run_with_cache("<b>$\\x$</b> &")[1], 0, 0)
    assert "".join(figure.plotly().layout.xaxis.ticktext) == "&lt;b&gt;&#36;\\x&#36;&lt;/b&gt;␣&amp;"
    assert figure.save(tmp_path / "map.png").stat().st_size


@pytest.mark.parametrize("width", ["single", "double"])
def test_no_printed_text_overlaps_or_runs_off_the_page(study, cache, width):
    maps = [
        interp.relation_map(cache, 0),
        interp.stream_map(cache, 0),
        interp.relation_text(cache, 0, 0),
        interp.attention_map(cache, 0),
    ]
    for figure in (*study[0].figures.values(), *maps):
        oracles.assert_legible(figure, width)


def test_a_head_map_shows_the_tables_effects_marks_and_streams(study):
    result, _ = study
    figure = result.figures["mediation-dat-tiny"]
    rows = result.tables["mediation"].query("model == 'dat-tiny' and stage == 'abstraction'")
    np.testing.assert_allclose(cells(figure), rows.effect_normalised.to_numpy().reshape(3, 8), rtol=1e-6)
    marks = figure.plotly().data[1]
    significant = rows[rows.significant][["layer", "head"]]
    assert list(zip(marks.y, marks.x, strict=True)) == list(significant.itertuples(index=False))
    assert figure.panels[0].divider == 4
    assert "12 pairs" in figure.caption


SETTINGS_AROUND_DRAWING = """
import sys
import matplotlib, plotly.io

def settings():
    default = plotly.io.templates.default
    return dict(dict.items(matplotlib.rcParams)), default, plotly.io.templates[default].to_plotly_json()

matplotlib.use("agg")
before = settings()
import interp
result = interp.open_run(sys.argv[1])
result.plot()
result.save(sys.argv[2], figure="routing")
from matplotlib.figure import Figure
interp.heatmap([[1, 2]]).matplotlib(ax=Figure().subplots())
assert settings() == before
"""


def test_importing_and_drawing_leave_the_libraries_settings_alone(study, tmp_path):
    """In a new process, so that the settings are read before any of the package is imported."""
    subprocess.run([sys.executable, "-c", SETTINGS_AROUND_DRAWING, study[1], tmp_path / "one.pdf"], check=True)


def test_a_saved_run_opens_whole(study):
    result, folder = study
    opened = interp.open_run(folder)
    assert list(opened.tables) == list(result.tables)
    for name, table in result.tables.items():
        text = table.select_dtypes(exclude=["number", "bool"]).columns
        expected = table.fillna(dict.fromkeys(text, ""))
        pd.testing.assert_frame_equal(opened.tables[name], expected, rtol=1e-6, check_dtype=False)


def test_text_survives_saving_and_is_never_a_live_formula(tmp_path):
    texts = ["NA", "null", "007", " x ", "", "=1+1", "-", "@a", "+", "'quoted", 'a,"b"\n', "\r", "\t", "é"]
    Run("test", {"seed": 0}, tmp_path).finish({"t": pd.DataFrame({"text": texts, "x": -1.5})})
    assert interp.open_run(tmp_path).table.to_dict("list") == {"text": texts, "x": [-1.5] * len(texts)}
    assert not pd.read_csv(tmp_path / "t.csv", keep_default_na=False).text.str.match(r"[=+\-@\t\r]").any()


def test_a_damaged_or_newer_run_is_refused(tmp_path):
    with pytest.raises(InterpError, match="not a saved run"):
        interp.open_run(tmp_path)
    interp.evaluate("dat-tiny", shots=1, prompts=2, out=tmp_path)
    table = tmp_path / "behaviour.csv"
    table.write_text("\n".join(table.read_text().splitlines()[:-1]))
    with pytest.raises(InterpError, match=r"behaviour\.csv is missing or changed"):
        interp.open_run(tmp_path)
    manifest = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(InterpError, match="Upgrade"):
        interp.open_run(tmp_path)


def test_a_run_is_redrawn_by_a_process_that_has_run_no_analysis(study, tmp_path):
    script = "from interp.cli import main; main()"
    subprocess.run(
        [sys.executable, "-c", script, "figures", study[1], "--format", "svg", "--out", tmp_path],
        check=True,
        capture_output=True,
    )
    assert study[0].figures
    assert {file.stem for file in tmp_path.glob("*.svg")} == set(study[0].figures)


def test_several_runs_share_a_figure_and_a_colour_scale(dat):
    results = {
        "plain": interp.mediate(dat, stage="induction", pairs=12, bos=False),
        "BOS": interp.mediate(dat, stage="induction", pairs=12, bos=True),
    }
    figure = interp.combine(results).figures["mediation"]
    assert [axes.get_title() for axes in figure.matplotlib().axes[:2]] == ["plain", "BOS"]
    assert list(interp.combine(results).table.model.unique()) == ["dat-tiny (plain)", "dat-tiny (BOS)"]
    largest = max(result.table.effect_normalised.abs().max() for result in results.values())
    assert [scale.high for scale in figure.scales] == [largest]


def test_latex_escapes_text_and_joins_intervals():
    table = pd.DataFrame(
        {"my_model": ["a&b_c^d\\<#%"], "x": [-0.5], "x_low": [-1.0], "x_high": [0.25], "n": [3], "y": [np.nan]}
    )
    latex = interp.Result({"t": table}, {}).to_latex()
    assert r"my\_model & x & n & y \\" in latex
    assert r"a\&b\_c\textasciicircum{}d\textbackslash{}\textless{}\#\% & $-$0.50 [$-$1.00, 0.25] & 3 & -- \\" in latex
    assert r"{r}" in interp.Result({"t": table}, {}).to_latex(columns=["x"], where="n > 0")


def test_a_figure_shows_in_jupyter_and_on_github(cache):
    with torch.no_grad():
        bundle = interp.relation_map(cache, 0, 0)._repr_mimebundle_()
    assert set(bundle) == {"application/vnd.plotly.v1+json", "image/png"}


def texts(drawing):
    """Return the titles and labels that are printed, each with its box in pixels."""
    drawing.draw_without_rendering()
    labels = [label for axes in drawing.axes for label in (axes.title, axes.xaxis.label, axes.yaxis.label)]
    listed = [text for legend in drawing.legends for text in legend.get_texts()]
    printed = [text for text in (*drawing.texts, *labels, *listed) if text.get_text()]
    return [(" ".join(text.get_text().split()), text.get_window_extent()) for text in printed]


def test_six_panels_stay_a_grid_in_one_column_and_share_their_labels(study):
    drawing = study[0].figures["mediation"].matplotlib(width="single", captions=False)
    printed = texts(drawing)
    boxes = [axes.get_window_extent() for axes in drawing.axes[:6]]
    assert len({round(box.x0) for box in boxes}) == 3
    assert len({round(box.y0) for box in boxes}) == 2
    assert drawing.get_figheight() < 3.3
    words = [text for text, _ in printed]
    assert [words.count(label) for label in ("layer", "head", "dat-tiny", "induction at final")] == [1, 1, 1, 1]
    assert 0 < boxes[-1].y0 - drawing.legends[0].get_window_extent().y1 < 0.4 * drawing.dpi


@pytest.mark.parametrize("width", ["single", "double"])
def test_labels_keep_clear_of_each_other_and_of_the_panels(study, cache, width):
    for figure in (*study[0].figures.values(), interp.stream_map(cache, 0)):
        drawing = figure.matplotlib(width=width)
        parts = texts(drawing) + [("axes", axes.get_window_extent()) for axes in drawing.axes]
        for (first, first_box), (second, second_box) in itertools.combinations(parts, 2):
            assert not first_box.padded(-1).overlaps(second_box), (figure, first, second)


def test_a_printed_figure_makes_room_for_a_users_title():
    drawing = interp.heatmap([[1, 2]]).matplotlib(width="single")
    drawing.axes[0].set_title("Mine", size=14)
    assert dict(texts(drawing))["Mine"].y1 <= drawing.bbox.y1


@pytest.mark.parametrize("dpi", [72, 150])
def test_a_caption_ends_at_the_foot_of_the_page_at_any_resolution(dpi):
    drawing = interp.heatmap([[1, 2]], caption="Heads of a typical layer. " * 30).matplotlib(width="single")
    drawing.set_dpi(dpi)
    (box,) = (extent for text, extent in texts(drawing) if text.startswith("Heads"))
    assert 0 <= box.y0 / dpi < 0.06


def test_a_model_with_one_stream_does_not_mention_streams(study):
    def said(model):
        tables = {name: table[table.model == model] for name, table in study[0].tables.items()}
        return " ".join(figure.plotly().to_json() for figure in interp.Result(tables, {}).figures.values())

    assert not re.findall("sensory|relational|stream", said("transformer-tiny-early"))
    assert {"sensory", "relational"} == set(re.findall("sensory|relational", said("dat-tiny")))


def test_labels_are_the_titles_even_without_captions(dat, early):
    mine = interp.evaluate({"my $model$": dat}, shots=1, prompts=2)
    other = interp.evaluate([dat, early], shots=1, prompts=2)
    assert mine.figure().matplotlib(captions=False).axes[0].get_title().startswith("my $model$")
    titles = [panel.title for panel in interp.combine({"one": mine, 2: other}).figure().panels]
    assert titles == ["one", "2: dat-tiny", "2: dat-tiny-early"]
    unsorted = interp.combine({"z": other, "a": mine}).figure(column="margin").panels
    expected = pd.concat([other.table, mine.table]).query("rule == 'ABA'").margin  # the first curve of each panel
    assert [panel.title for panel in unsorted] == ["z: dat-tiny", "z: dat-tiny-early", "a"]
    assert [np.asarray(panel.series[0].y)[0] for panel in unsorted] == expected.tolist()


def test_the_caption_names_the_test_and_the_legend_tells_significant_heads_from_estimated_ones(dat):
    figure = interp.mediate(dat, stage="retrieval", pairs=64, method="screen").figure()
    assert re.search("Squares mark significant.*two-sided.*Holm.*Crosses mark estimates", figure.caption)
    drawn = [(line.get_label().strip(), line.get_marker()) for axes in figure.matplotlib().axes for line in axes.lines]
    assert {("significant", "s"), ("estimated, not measured", "X")} <= set(drawn)


def test_panels_are_drawn_into_a_users_axes(cache):
    drawing = Drawing(figsize=(8, 3))
    figure = interp.stream_map(cache, 1, relation=2)
    mine, untouched = drawing.subplots(1, 2)
    assert figure.matplotlib(ax=[None, None, mine]) is drawing
    expected = np.where(LOWER, cache["blocks.1.attn.hook_relations"][0, :, :, 2], np.nan)
    np.testing.assert_allclose(mine.collections[0].get_array().filled(np.nan), expected)
    assert mine.get_title() == "relation 2"
    assert not untouched.has_data()
    assert tuple(drawing.get_size_inches()) == (8, 3)
    assert [axes.get_ylabel() for axes in drawing.axes] == ["query", "", "relation"]
    for ax, message in ((untouched, "needs 3, one for each panel"), ("left", "must be Matplotlib axes")):
        with pytest.raises(InterpError, match=message):
            figure.matplotlib(ax=ax)
    assert not untouched.has_data()


def test_plot_shows_the_column_that_is_chosen(study, dat):
    result = study[0]
    for name, table, column in (
        ("mediation", result.tables["mediation"].query("stage == 'abstraction'"), "p_fwer"),
        ("stage-heads", result.tables["stages"].query("stage == 'abstraction'"), "effect"),
        ("routing", result.tables["routing"].query("rule == 'all'"), "contribution"),
    ):
        expected = table[table.model == "dat-tiny"][column].to_numpy().reshape(3, 8)
        np.testing.assert_allclose(result.plot(name, column=column).data[0].z, expected, rtol=1e-6)
    rows = result.tables["behaviour"].query("model == 'dat-tiny' and rule == 'ABA'")
    np.testing.assert_allclose(result.plot("accuracy", column="margin").data[0].y, rows.margin)

    swept = interp.sweep(dat, {"without": interp.edits.Zero("0.4")}, prompts=4)
    (points,) = swept.plot(column="value").data  # and not split by the test of another column
    np.testing.assert_allclose(points.x, swept.table.query("rule == 'all'").value)
    with pytest.raises(InterpError, match="column must be one of n, clusters, value, "):
        swept.plot(column="efect")


def test_every_figure_draws_any_column_or_says_why_not(study):
    result, _ = study
    n_drawn = 0
    for name, entry in result._catalogue.items():
        for column in entry.rows:
            try:
                figure = result.figure(name, column=column)
            except InterpError as error:
                if name.startswith("claim-") and "no choice of column" in str(error):  # it draws several statistics
                    continue
                values = entry.rows[column]
                assert column in ("layer", "head") or values.dtype.kind not in "fib" or values.isna().all()
            else:
                assert figure.panels
                n_drawn += 1
    assert n_drawn > 0


def test_no_figure_pools_or_drops_the_cells_of_a_grid(study):
    def count_values(figure):
        in_maps = sum(panel.values.size for panel in figure.panels if hasattr(panel, "values"))
        return in_maps + sum(np.size(series.y) for panel in figure.panels for series in getattr(panel, "series", ()))

    result, _ = study
    tables = {
        name: pd.concat([table.assign(seed=seed) for seed in (0, 1)], ignore_index=True)
        for name, table in result.tables.items()
    }
    grid = interp.Result(tables, result.manifest | {"vary": {"seed": [0, 1]}})
    assert list(grid.figures) == list(result.figures)
    for name, figure in result.figures.items():
        assert count_values(grid.figures[name]) == 2 * count_values(figure), name
        assert count_values(grid.figure(name, where="seed == 1")) == count_values(figure), name


def test_a_heatmap_shows_a_users_numbers():
    values = torch.tensor([[1.0, -2.0, -torch.inf], [0.5, 0.25, 0.0]], dtype=torch.bfloat16, requires_grad=True)
    figure = interp.heatmap(values, x=[" the", "a b", " the"], y="layer", label="$score$")
    np.testing.assert_array_equal(cells(figure), [[1, -2, np.nan], [0.5, 0.25, 0]])
    axes, bar = figure.matplotlib().axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["␣the", "a b", "␣the"]
    assert axes.get_ylabel() == "layer"
    assert (bar.get_ylabel() or bar.get_xlabel()) == "$score$"
    assert axes.collections[0].get_clim() == (-2, 2)

    frame = pd.DataFrame({"a": [1, 2], "b": pd.array([3, None])}, index=pd.Index([10, 20], name="step"))
    layout = interp.heatmap(frame, limits=(0, 5)).plotly().layout
    assert layout.xaxis.ticktext == ("a", "b")
    assert layout.yaxis.ticktext == ("10", "20")
    assert layout.yaxis.title.text == "step"
    assert layout.coloraxis.cmax == 5
    several = interp.heatmap(np.arange(24).reshape(4, 2, 3), panels="first second third fourth".split())
    assert several.panels[3].title == "fourth"
    assert several.panels[3].values[1, 2] == 23
    assert len(several.scales) == 1
    oracles.assert_legible(several, "single")


def test_zero_is_white_on_a_lopsided_scale():
    mesh = interp.heatmap([[-1, 0, 4]], limits=(-1, 4)).matplotlib().axes[0].collections[0]
    assert min(mesh.to_rgba(0.0)) > 0.94


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        ([1, 2], {}, r"shape is \(2,\)"),
        ([[1], [2, 3]], {}, "as many in each row"),
        ([["a"]], {}, "real numbers"),
        ([[1j]], {}, "real numbers"),
        ([[1, 2]], {"x": ["a"]}, "x has 1 labels, but the array has 2 columns"),
        ([[1, 2]], {"y": 3}, "a label for each row"),
        ([[1, 2]], {"limits": (1, 0)}, "a lower and a higher"),
        (np.zeros((200, 1, 1)), {}, "at most 144 panels"),
    ],
)
def test_a_heatmap_that_cannot_be_drawn_says_why(array, options, message):
    with pytest.raises(InterpError, match=message):
        interp.heatmap(array, **options)


def test_a_transformed_or_weighted_relation_says_so_in_its_title(cache):
    assert interp.relation_map(cache, 0).title == "Relations in layer 0 of dat-tiny"
    figure = interp.relation_map(cache, 0, 1, transform="sign", head=4)
    assert figure.title == "Sign of relations in layer 0 of dat-tiny, weighted by the attention of head 0.4"
    assert figure.panels[0].title == "sign of relation 1 × attention of 0.4"
    assert interp.relation_text(cache, 0, 1, transform="softmax").title.startswith("Softmax of relation 1 in")


def test_latex_takes_a_caption_and_a_label():
    result = interp.Result({"t": pd.DataFrame({"x": [1]})}, {})
    assert result.to_latex(caption="50% of\na_b", label="tab:my_heads") == (
        f"\\begin{{table}}\n\\centering\n\\caption{{50\\% of a\\_b}}\n\\label{{tab:my_heads}}\n"
        f"{result.to_latex()}\\end{{table}}\n"
    )
    with pytest.raises(InterpError, match="label must be a name"):
        result.to_latex(label="a}b")


def test_a_reports_tables_have_words_and_one_format(study):
    page = (study[1] / "report.html").read_text("utf-8").rpartition(">Tables</h2>")[2]
    headers = {html.unescape(header) for header in re.findall("<th>([^<]*)", page)}
    assert {"share of the full effect", "sample size"} <= headers
    assert not [header for header in headers if "_" in header or len(header) < 3]
    cell_text = " ".join(re.findall("<td>([^<]*)", page))
    assert {len(decimals) for decimals in re.findall(r"\d\.(\d+)", cell_text)} == {3}
    assert not re.search(r"%| -\d", cell_text)


def test_a_reports_tables_name_streams_only_for_a_model_that_has_two(study):
    def tables(result):
        section = render_report(result).rpartition(">Tables</h2>")[2].partition("<footer>")[0]
        return re.sub(r"\w+\.csv", "", section)

    result, _ = study
    plain = "transformer-tiny-early"
    assert set(re.findall("<tr><td>([^<]*).*<td>sensory", tables(result))) == {"dat-tiny"}
    alone = interp.Result(
        {name: table[table.model == plain] for name, table in result.tables.items()},
        result.manifest | {"models": {plain: result.manifest["models"][plain]}},
    )
    assert f"<td>{plain}<td>heads<td>" in tables(alone)
    assert not re.findall("sensory|relational|stream", tables(alone))


def test_hover_text_has_powers_of_ten_only_on_a_tiny_scale(study):
    def said(table):
        return str([trace.hovertext for trace in interp.Result({"mediation": table}, {}).plot().data])

    table = study[0].tables["mediation"].query("model == 'dat-tiny'")
    assert "full effect: 0.000" in said(table)
    assert "e−" not in said(table)
    assert "full effect: 1.23e−05" in said(table.assign(effect_normalised=1.234e-5))


@pytest.mark.slow
def test_in_a_browser_no_toolbar_uploads_and_hover_text_names_the_head(study, tmp_path):
    result, folder = study
    # A user's own page has plotly's default settings.
    result.plot("mediation-dat-tiny").write_html(tmp_path / "mine.html", div_id="mediation-dat-tiny")
    row = result.tables["mediation"].query(
        "model == 'dat-tiny' and stage == 'abstraction' and layer == 0 and head == 4"
    )
    with chromium.launched() as browser:
        page = browser.new_page(offline=True)
        for file in (folder / "report.html", tmp_path / "mine.html"):
            page.goto(file.as_uri())
            page.eval_on_selector_all("details", "all => all.forEach(part => part.open = true)")
            cell = page.locator("#mediation-dat-tiny .nsewdrag").first
            box = cell.bounding_box()
            cell.hover(position={"x": box["width"] * 4.5 / 8, "y": box["height"] / 6})
            page.wait_for_selector(".hovertext")
            lines = page.locator(".hovertext tspan.line").all_text_contents()
            assert lines[:2] == ["dat-tiny: abstraction at third items", "relational head 0.4"]
            effect = f"effect: {row.effect.item():.3f} [{row.effect_low.item():.3f}, {row.effect_high.item():.3f}]"
            assert effect in lines
            buttons = set(page.eval_on_selector_all(".modebar-btn", "all => all.map(button => button.dataset.title)"))
            assert "Zoom" in buttons
            assert not [button for button in buttons if re.search("share|cloud|studio", button, re.IGNORECASE)]
