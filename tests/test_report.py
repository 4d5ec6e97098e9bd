"""The study's report, read in headless Chromium as on a phone, and the figures and the table for a paper."""

import re
import shutil
import subprocess
import warnings

import chromium
import numpy as np
import oracles
import pandas as pd
import pytest
from playwright.sync_api import expect

import interp

pytestmark = pytest.mark.slow

PHONE = {"width": 390, "height": 664}  # what a browser leaves of the screen
UNFOLD = "all => all.forEach(part => part.open = true)"
CUT_OFF = """texts => texts.filter(text => {
  const box = text.getBoundingClientRect();
  const plot = text.closest("svg").getBoundingClientRect();
  return box.width && (box.left < plot.left - 1 || box.right > plot.right + 1);
}).map(text => text.textContent)"""
NUMBER = re.compile(r"(?<![\w.])(−?\d+(?:,\d{3})*(?:\.\d+)?)(%?)(?!\w)")
# Each piece of text outside the figures, with the files that its part links to, and whether it defines terms.
PIECES = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  const pieces = [];
  while (walker.nextNode()) {
    const parent = walker.currentNode.parentElement;
    if (parent.closest("script, nav, footer, figure, .optional")) continue;
    const links = parent.closest(".sourced")?.querySelectorAll(".source a") ?? [];
    const files = [...links].map((link) => link.getAttribute("href"));
    pieces.push([walker.currentNode.textContent, files, parent.closest(".definition") !== null]);
  }
  return pieces;
}"""
IN_DEFINITIONS = {*"1234567", "1.4", "95", "0.05", "10", "19", "2502.20332"}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    sizes = {"draws": 4, "shots": 2, "prompts": 120, "pairs": 12, "controls": 2}
    with warnings.catch_warnings(action="ignore", category=interp.InterpWarning):
        interp.study(model=["dat-abstract", "transformer-abstract"], similarity=0.8, out=out, **sizes)
    return out


@pytest.fixture(scope="module")
def browser():
    with chromium.launched() as browser:
        yield browser


@pytest.fixture
def phone(browser, study):
    context = browser.new_context(viewport=PHONE, has_touch=True, is_mobile=True, offline=True)
    page = context.new_page()
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto((study / "report.html").as_uri())
    yield page
    context.close()
    assert errors == []


def numbers_in(text):
    """Give each printed number's value, and half a unit of its last digit."""
    for digits, percent in NUMBER.findall(text):
        unit = 0.01 if percent else 1
        decimals = len(digits.partition(".")[2])
        yield unit * chromium.number(digits.replace(",", "")), unit * 0.5001 * 10**-decimals


def numbers_of(file):
    """Give the numbers in a file. Of a table, only the rows that have a sample size count."""
    if file.suffix == ".json":
        return np.array([value for value, _ in numbers_in(file.read_text().replace(",", " "))])
    table = pd.read_csv(file)
    table = table[table["sets_tried" if "sets_tried" in table else "n"].notna()]
    sentences = " ".join(table.filter(["reason", "decided_by", "threshold"]).fillna("").to_numpy().ravel())
    cells = table.select_dtypes("number").to_numpy(dtype=float).ravel()
    return np.array([*cells, *(value for value, _ in numbers_in(sentences))])


def unsourced(page, folder):
    """List the pieces of a page's text that have a number which is in no file that they link to."""
    models = list(interp.open_run(folder).manifest["models"])
    pieces = page.evaluate(PIECES)
    numbers = {name: numbers_of(folder / name) for name in {name for _, files, _ in pieces for name in files}}
    missing = []
    for text, files, is_definition in pieces:
        for model in models:
            text = text.replace(model, "")
        if is_definition:
            missing += [text for digits, _ in NUMBER.findall(text) if digits not in IN_DEFINITIONS]
            continue
        linked = np.concatenate([[], *(numbers[name] for name in files)])
        for value, rounding in numbers_in(text.replace("< 0.001", "")):
            if not (np.abs(linked - value) <= rounding).any():
                missing.append(text)
    return missing


def test_one_plain_sentence_says_what_was_found_on_a_phones_first_screen(phone):
    finding = phone.locator("#main-finding")
    expect(finding).to_be_in_viewport(ratio=1)
    assert phone.locator("h1 + p").get_attribute("id") == "main-finding"
    sentence = re.fullmatch(r"Main finding\. ([^.]+)\. behaviour\.csv, verdicts\.csv", finding.inner_text())[1]
    assert "Dual Attention Transformer (DAT)" in sentence
    assert "confusing on purpose" in sentence
    assert not re.search("baseline|margin|routing|ρ|claim|logit|specialis", sentence)


def test_every_number_is_in_a_table_that_it_links_to_with_its_sample_size(phone, study):
    assert unsourced(phone, study) == []
    assert phone.locator(".conditions .number").count() > 100

    value = phone.locator(".conditions .number").first
    value.evaluate("part => part.textContent = '123.456'")
    assert unsourced(phone, study) == ["123.456"]


def test_every_figure_links_to_its_table_and_every_table_is_linked(phone, study):
    files = phone.eval_on_selector_all("a[href$='.csv']", "all => all.map(link => link.getAttribute('href'))")
    assert set(files) == {file.name for file in study.glob("*.csv")}
    for caption in phone.locator("figcaption").all():
        tables = [pd.read_csv(study / link.get_attribute("href")) for link in caption.locator("a").all()]
        sizes = set(pd.concat(tables).n)
        for low, high in re.findall(r"n = (\d+)(?: to (\d+))?", caption.text_content()):
            assert {int(low), int(high or low)} <= sizes


def swipe_up(page, plot):
    """Move a finger up over a plot. Give how far the page scrolled, and whether the plot's axes stayed as they were."""
    area = plot.locator(".nsewdrag").first
    area.evaluate("part => part.scrollIntoView({block: 'center'})")
    box = area.bounding_box()
    ranges = "plot => JSON.stringify([plot._fullLayout.xaxis.range, plot._fullLayout.yaxis.range])"
    ranges_before = plot.evaluate(ranges)
    top_before = page.evaluate("scrollY")
    middle = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
    chromium.swipe(page, middle, across=24, down=-160)
    return page.evaluate("scrollY") - top_before, plot.evaluate(ranges) == ranges_before


def test_a_swipe_over_a_plot_scrolls_the_page(phone):
    plot = phone.locator("#claim-1-figure .js-plotly-plot").first
    plot.evaluate("plot => Plotly.relayout(plot, {dragmode: 'zoom'})")  # as plotly would have it
    assert swipe_up(phone, plot) == (0, False)

    scrolled, kept_its_axes = swipe_up(phone, phone.locator("#claim-3-figure .js-plotly-plot").first)
    assert scrolled > 100
    assert kept_its_axes


def test_on_a_phone_each_plot_fits_the_screen_and_many_panels_are_shown_a_model_at_a_time(phone):
    phone.eval_on_selector_all("#claim-7 details", UNFOLD)
    expect(phone.locator("#dose-response .js-plotly-plot")).to_have_count(3)
    heights = phone.eval_on_selector_all(".js-plotly-plot", "all => all.map(plot => plot.offsetHeight)")
    assert max(heights) < PHONE["height"]
    assert phone.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert phone.eval_on_selector_all("section .js-plotly-plot text", CUT_OFF) == []

    phone.locator("figure:has(#stage-heads) select").select_option(index=1)
    expect(phone.locator("#stage-heads")).to_contain_text("transformer-abstract")
    expect(phone.locator("#stage-heads")).not_to_contain_text("dat-abstract")


def test_a_link_shows_its_claims_heading_and_unfolds_its_evidence_every_time(phone):
    link = phone.locator("#grid tr").last.locator("a").first
    evidence = phone.locator(link.get_attribute("href")).locator("details")
    for _ in range(2):
        link.tap()
        expect(evidence).to_have_attribute("open", "")
        heading = phone.locator("#claim-7 h3")
        expect(heading).to_be_in_viewport(ratio=1)
        expect(phone.locator("nav")).to_be_in_viewport(ratio=1)
        assert heading.bounding_box()["y"] >= phone.locator("nav").bounding_box()["height"]
        evidence.evaluate("fold => fold.open = false")


def test_a_verdict_that_is_not_support_leads_with_what_is_not_met(phone):
    leads = phone.locator(".finding:has(.inconclusive, .contradicted) > .conditions li:first-child")
    assert leads.count()
    assert all(lead.startswith("✗ not met") for lead in leads.all_inner_texts())


def test_printing_keeps_the_reasons(browser, study, tmp_path):
    if not shutil.which("pdftotext"):
        pytest.skip("pdftotext is not installed")
    page = browser.new_page(offline=True)
    page.goto((study / "report.html").as_uri())
    page.pdf(path=tmp_path / "report.pdf")
    printed = subprocess.run(["pdftotext", tmp_path / "report.pdf", "-"], capture_output=True, text=True, check=True)
    assert "The strongest tenth of the heads: L" in " ".join(printed.stdout.split())
    expect(page.locator(".finding details[open]")).to_have_count(0)


@pytest.mark.parametrize("width", ["single", "double"])
def test_every_claim_has_a_figure_that_fits_a_paper(study, width):
    figures = interp.open_run(study).figures
    for claim in range(1, 8):
        oracles.assert_legible(figures[f"claim-{claim}"], width)
