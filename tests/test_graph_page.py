"""An attribution graph's page, clicked through in headless Chromium, and its figures for print."""

import copy
import itertools

import chromium
import oracles
import pandas as pd
import pytest
from chromium import number
from matplotlib.backends.backend_agg import FigureCanvasAgg
from playwright.sync_api import expect
from transcoders import with_own_transcoders

import interp
from interp import InterpError
from interp.analyses.graphs import page as graph_page
from interp.edits import At
from interp.plots.graph import framed
from interp.plots.maps import visible

PROMPT = "la^li^la\nbo^bu^"
CORPUS = pd.DataFrame({"text": ["ka^mi^mi\nlo^lu^lu\nbo^bu^bu", "la^li^la\nzo^ki^zo\ndi^do^di"]})
HOSTILE = "</script><img src=x onerror=alert(1)>$\\"


@pytest.fixture(scope="module")
def model(dat):
    module = oracles.build("plain", vocab_size=dat.cfg.d_vocab)
    return with_own_transcoders(interp.load(module, device="cpu", tokenizer=dat.tokenizer))


@pytest.fixture(scope="module")
def graph(model):
    return interp.attribution_graph(model, PROMPT, node_share=0.95, text=CORPUS)


@pytest.fixture(scope="module")
def browser():
    with chromium.launched() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Open an offline page that fails the test on any error, dialog or request."""
    page = browser.new_page(viewport=chromium.LAPTOP, offline=True)
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog))
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))
    yield page
    page.close()
    assert problems == []


def show(page, graph, folder):
    (file,) = graph.save(folder / "graph.html")
    page.goto(file.as_uri())


def button(page, name):
    return page.locator(f'#grid [data-node="{name}"]')


def last_cells(page, part):
    return [number(text) for text in page.locator(f"{part} td:last-child").all_inner_texts() if "%" not in text]


def drawn_nodes(page):
    return page.locator("#grid button").evaluate_all("buttons => buttons.map(button => button.dataset.node)")


def test_a_click_shows_a_features_effect_edges_examples_and_promoted_tokens(page, model, graph, tmp_path):
    show(page, graph, tmp_path)
    node = next(graph.table.query("kind == 'feature' and layer == 1").itertuples())
    button(page, node.node).click()
    assert last_cells(page, "#numbers") == pytest.approx([node.effect, node.predicted, node.activation], abs=0.006)
    assert page.locator("#detail .warning").count() == node.misleads

    edges = graph.tables["graph_edges"]
    for part, end in (("#inputs", edges.receiver), ("#outputs", edges.sender)):
        strongest = edges.weight[end == node.node].sort_values(key=abs, ascending=False)[:8]
        assert len(strongest)
        assert last_cells(page, part) == pytest.approx(strongest.tolist(), abs=0.006)
    promoted = graph.tables["graph_promoted"].query("layer == 1 and unit == @node.unit and rank > 0")
    assert page.locator("#promotes .token").all_inner_texts() == list(map(visible, promoted.token))
    top = interp.top_examples(model, At("features", 1, node.unit), text=CORPUS, k=5).table.query("value > 0")
    examples = page.locator("#examples .text")
    assert examples.count() == len(top) > 0
    assert visible(top.context.iloc[0]) in "".join(examples.first.locator(".token").all_inner_texts())

    page.locator("#inputs button").first.click()
    strongest_sender = edges.sender[edges.weight[edges.receiver == node.node].abs().idxmax()]
    expect(button(page, strongest_sender)).to_have_attribute("aria-pressed", "true")


def test_nodes_lie_by_token_and_layer_and_the_slider_prunes_them(page, graph, tmp_path):
    show(page, graph, tmp_path)
    inner = graph.table.dropna(subset="layer")
    ends = set(graph.table.node) - set(inner.node)
    assert page.locator("#count").get_attribute("max") == str(len(inner))
    page.locator("#count").fill("12")
    assert set(drawn_nodes(page)) == ends | set(inner.node[:12])
    boxes = {node: button(page, node.node).bounding_box() for node in inner[:12].itertuples()}
    for first, second in itertools.permutations(boxes, 2):
        assert first.position >= second.position or boxes[first]["x"] < boxes[second]["x"]
        assert first.layer >= second.layer or boxes[first]["y"] > boxes[second]["y"]

    page.locator("#count").fill("0")
    assert set(drawn_nodes(page)) == ends
    edges = graph.tables["graph_edges"]
    assert page.locator("#edges path").count() == (edges.sender.isin(ends) & edges.receiver.isin(ends)).sum() > 0


def test_a_relations_pairs_are_listed_and_lead_to_their_nodes(page, graph, tmp_path):
    show(page, graph, tmp_path)
    pairs = graph.tables["relation_pairs"]
    first = pairs[(pairs["rank"] == 1).cumsum() == 1]
    assert last_cells(page, "details[open]") == pytest.approx(first.weight.tolist(), abs=0.006)
    page.locator("#count").fill("0")
    page.locator("details").evaluate_all("parts => parts.forEach(part => part.open = true)")
    page.locator("#comparisons button", has_text="layer").first.click()  # an error or a symbol, which is now pruned
    expect(page.locator("#grid .inner [aria-pressed=true]")).to_be_visible()


def test_the_keyboard_reaches_the_slider_and_every_node(page, graph, tmp_path):
    show(page, graph, tmp_path)
    page.locator("#count").fill("9")
    page.locator("#count").focus()
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#count-text")).to_contain_text("8 of")
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    chosen = page.locator("#grid [aria-pressed=true]")
    expect(chosen).to_be_focused()
    assert "logit" not in chosen.get_attribute("data-node")
    expect(page.locator("#detail")).to_contain_text(chosen.get_attribute("data-node"))

    reach_by_arrows = """() => {
        const reached = new Set([document.activeElement]);
        for (const start of reached) {
            for (const key of ["ArrowLeft", "ArrowRight", "ArrowUp", "ArrowDown"]) {
                start.click();
                start.focus();
                start.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
                reached.add(document.activeElement);
            }
        }
        return reached.size;
    }"""
    assert page.evaluate(reach_by_arrows) == len(drawn_nodes(page))


def test_the_page_fits_a_phone_and_a_notebooks_frame(page, graph):
    page.set_viewport_size({"width": 390, "height": 800})
    page.set_content(f'<body style="margin: 0">{framed(graph.html)}')
    frame = page.frame_locator("iframe")
    frame.locator("#grid .feature").first.click()
    expect(frame.locator("#detail h2")).to_contain_text("feature")
    assert frame.locator("html").evaluate("html => html.scrollWidth <= html.clientWidth")


def test_tokens_stay_text(page, graph, tmp_path):
    tables = copy.deepcopy(graph.tables)
    for table in tables.values():
        for column in {"token", "answer", "query_token", "model"} & set(table):
            table[column] = HOSTILE
    hostile = interp.AttributionGraph(tables, graph.manifest)
    show(page, hostile, tmp_path)
    page.locator("#grid .feature").first.click()
    assert page.locator("img").count() == 0
    expect(page.locator("#promotes .token").first).to_have_text(visible(HOSTILE))
    assert hostile.save(tmp_path / "graph.svg")


def test_a_graph_too_large_for_the_page_loses_its_least_nodes_and_says_so(graph, monkeypatch):
    assert graph_page.BUDGET < 8 * 10**6
    assert "This page has the leading" not in graph.html
    budget = len(graph.html.encode()) * 4 // 5
    monkeypatch.setattr(graph_page, "BUDGET", budget)
    monkeypatch.setattr(graph_page, "_MOST_NODES", len(graph.table))
    page = graph.html
    assert len(page.encode()) <= budget
    assert "This page has the leading" in page


def test_the_page_replaces_no_file_of_the_users(graph, tmp_path):
    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(InterpError, match=r"mine\.html"):
        graph.save(tmp_path / "mine.html")
    assert (tmp_path / "mine.html").read_text() == "mine"
    with pytest.raises(InterpError, match="width applies to figures"):
        graph.save(tmp_path / "page.html", width="single")


@pytest.mark.parametrize("width", ["single", "double"])
def test_no_two_nodes_overlap_in_print(graph, width):
    drawing = graph.figure().matplotlib(width=width)
    FigureCanvasAgg(drawing).draw()
    boxes = [text.get_window_extent() for text in drawing.axes[0].texts]
    assert len(boxes) > 15
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


@pytest.mark.slow
def test_every_figure_is_legible_and_takes_the_usual_options(graph, tmp_path):
    for figure in graph.figures.values():
        oracles.assert_legible(figure, "double")
    assert graph.save(tmp_path / "graph.pdf")[0].read_bytes().startswith(b"%PDF")
    without_errors = graph.figure(where="kind != 'error'").panels[0]
    assert {node.kind for node in graph.figure().panels[0].nodes} - {node.kind for node in without_errors.nodes} == {
        "error"
    }
    assert len(interp.combine({"first": graph, "second": graph}).figure("graph").panels) == 2
