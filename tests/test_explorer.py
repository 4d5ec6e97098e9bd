"""The explorer, clicked through in headless Chromium."""

import json
import re
from contextlib import contextmanager

import chromium
import oracles
import package_forms
import pandas as pd
import pytest
import torch
from chromium import number
from playwright.sync_api import expect

import interp
from interp import InterpError
from interp.edits import At, Zero
from interp.views.outcomes import BYTES_PER_OUTCOME

TEXT = "la^li^la\nbo^bu^"
DONOR = "la^li^li\nbo^bu^"
ABA = "la^li^la\nbo^bu^bo\nka^mi^"
ABB = "la^li^li\nbo^bu^bu\nka^mi^"
# Gives each number that runs out of its cell or off the screen.
CLIPPED_NUMBERS = """[...document.querySelectorAll("td:not(.token), .swatch, small, .legend, #readout b")]
    .filter(part => /\\d/.test(part.textContent) && !part.closest("#grid"))
    .filter(part => {
        const contents = document.createRange();
        contents.selectNodeContents(part);
        const limit = Math.min(part.getBoundingClientRect().right, document.body.getBoundingClientRect().right);
        return contents.getBoundingClientRect().right > limit + 1;
    })
    .map(part => part.textContent)"""


@pytest.fixture(scope="module")
def browser():
    with chromium.launched() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with watched_page(browser, viewport=chromium.LAPTOP) as page:
        yield page


@pytest.fixture
def phone(browser):
    with watched_page(browser, viewport=chromium.PHONE, has_touch=True, is_mobile=True) as page:
        yield page


@pytest.fixture(scope="module")
def compared():
    """ABA beside ABB, in a DAT whose strongest head and strongest relation are in different layers."""
    return interp.explore("dat-abstract", ABA, donor=ABB)


@contextmanager
def watched_page(browser, **options):
    """Open a page that fails the test on any console error, and on any request but for the page itself."""
    page = browser.new_page(offline=True, **options)
    problems = []

    def note_console_error(message):
        if message.type == "error":
            problems.append(message.text)

    def note_other_request(request):
        if not request.is_navigation_request():
            problems.append(request.url)

    page.on("console", note_console_error)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", note_other_request)
    yield page
    page.close()
    assert problems == []


def show(page, explorer, folder, fragment=""):
    file = explorer.save(folder / "page.html")
    page.goto(file.as_uri() + fragment)


def cell_of(canvas, query, key):
    """Give the middle of a cell, from the canvas's corner."""
    size = canvas.bounding_box()["width"] / int(canvas.get_attribute("width"))
    return {"x": (key + 0.5) * size, "y": (query + 0.5) * size}


def value_at(page, section, query, key):
    canvas = page.locator(f"#{section} .cells canvas")
    canvas.hover(position=cell_of(canvas, query, key))
    return value_read_out(page, query)


def value_read_out(page, query):
    expect(page.locator("#readout")).to_contain_text(f"query {query} ")
    readout = page.inner_text("#readout")
    return number(readout.rsplit(": ", 1)[1])


def near(value):
    return pytest.approx(float(value), rel=1e-2, abs=1e-5)


def values_in_titles(page, selector):
    titles = page.locator(selector).evaluate_all("buttons => buttons.map(button => button.title)")
    return [number(title.split(": ")[1].split()[0]) for title in titles]


def numbers_in(page, selector):
    return [number(text) for text in page.locator(selector).all_inner_texts()]


def backgrounds(page, selector):
    """Give the colour of each element that matches, as [element, RGB]."""
    colours = page.locator(selector).evaluate_all("all => all.map(part => getComputedStyle(part).backgroundColor)")
    return torch.tensor([list(map(int, re.findall(r"\d+", colour)))[:3] for colour in colours])


def painted(page, section):
    """Give the colours of a map, as [query, key, RGB]."""
    canvas = page.locator(f"#{section} .cells canvas")
    length = int(canvas.get_attribute("width"))
    pixels = canvas.evaluate("map => [...map.getContext('2d').getImageData(0, 0, map.width, map.height).data]")
    return torch.tensor(pixels).view(length, length, 4)[..., :3]


def overview(explorer):
    return json.loads(re.search('id="overview">(.*?)</script>', explorer.html)[1])


@torch.no_grad()
def removed_by_loop(model, inputs):
    """Return the output's logits: intact, and then without each head and each relation, one forward pass each."""

    def last(hooks):
        return model.run_with_hooks(inputs, fwd_hooks=hooks).flatten(0, -2)[-1]

    def without(site, axis, count):
        def zeroing(index):
            return lambda x, hook: x.index_fill(axis, torch.tensor(index), 0)

        logits = {}
        for layer in range(model.cfg.n_layers):
            for index in range(count):
                logits[f"{layer}.{index}"] = last([(f"blocks.{layer}.attn.{site}", zeroing(index))])
        return logits

    intact = last([])
    heads = without("hook_z", 2, model.cfg.n_heads)
    relations = without("hook_relations", 3, model.cfg.n_relations)
    return intact, heads, relations


def assert_removals_are_a_loops(model, inputs, explorer, answers=None):
    intact, heads, relations = removed_by_loop(model, inputs)
    answers = answers or intact.topk(2).indices.tolist()
    outcomes = overview(explorer)["outcomes"]
    assert set(outcomes["heads"]) == set(heads)
    assert set(outcomes["relations"]) == set(relations)
    pairs = [(outcomes["intact"], intact)]
    pairs += [(outcomes["heads"][name], logits) for name, logits in heads.items()]
    pairs += [(outcomes["relations"][name], logits) for name, logits in relations.items()]
    before = float(intact[answers[0]] - intact[answers[1]])
    for outcome, logits in pairs:
        margin = float(logits[answers[0]] - logits[answers[1]])
        assert [outcome["margin"], outcome["effect"]] == pytest.approx([margin, margin - before], abs=2e-4)
        ids = [*answers, *logits.topk(min(5, len(logits))).indices.tolist()]
        labels, probabilities = zip(*outcome["answers"], *outcome["top"], strict=True)
        assert list(labels) == [model.answer_label(token).replace("\n", "↵") for token in ids]
        assert probabilities == pytest.approx(logits.softmax(0)[ids].tolist(), rel=2e-3)


@pytest.mark.parametrize(
    "name", ["plain", "softmax relations", "rca", "disrca, relative", "post-norm", "gpt2", "gemma2"]
)
def test_removals_are_those_of_a_hook_loop(dat, name):
    model = interp.load(oracles.build(name, vocab_size=67), tokenizer=dat.tokenizer, device="cpu")
    assert_removals_are_a_loops(model, TEXT, interp.explore(model, TEXT))


@pytest.mark.parametrize("option", ["plain", "mean"])
def test_removals_from_an_image_are_those_of_a_hook_loop(option):
    model = interp.load(package_forms.build("vision", True, option), device="cpu")
    (pixels,) = package_forms.inputs("vision")
    explorer = interp.explore(model, image=pixels[0], correct=1, wrong=3)
    assert_removals_are_a_loops(model, pixels[:1], explorer, [1, 3])


def test_removals_keep_the_users_hooks_and_equal_a_sweeps(dat):
    answers = [dat.to_single_token("bo"), dat.to_single_token("bu")]
    with dat.hooks(fwd_hooks=[("blocks.1.hook_mlp_out", lambda x, hook: x / 2)]):
        assert_removals_are_a_loops(dat, TEXT, interp.explore(dat, TEXT, correct="bo", wrong="bu"), answers)
    outcomes = overview(interp.explore(dat, TEXT, correct="bo", wrong="bu"))["outcomes"]
    data = pd.DataFrame({"prompt": [TEXT], "correct": "bo", "wrong": "bu"})
    swept = interp.sweep(dat, [Zero("0.4"), Zero(At("relations", 0, 2))], data=data).tables["sweep_prompts"].effect
    shown = [0, outcomes["heads"]["0.4"]["effect"], outcomes["relations"]["0.2"]["effect"]]
    assert shown == pytest.approx(swept, abs=2e-4)


def test_the_page_shows_the_effect_of_zeroing_each_head_and_relation(page, dat, tmp_path):
    show(page, interp.explore(dat, TEXT, correct="bu", wrong="bo"), tmp_path)
    page.select_option("#colour", "zeroing")
    intact, heads, relations = removed_by_loop(dat, TEXT)
    bu = dat.to_single_token("bu")
    bo = dat.to_single_token("bo")

    def effect(logits):
        return float(logits[bu] - logits[bo] - intact[bu] + intact[bo])

    def assert_shows(table, logits):
        top = logits.softmax(0).topk(5)
        cells = page.locator(f"{table} .top td").all_inner_texts()
        assert cells[::2] == [dat.answer_label(token).replace("\n", "↵") for token in top.indices.tolist()]
        assert list(map(number, cells[1::2])) == pytest.approx(top.values.tolist(), abs=6e-4)
        assert {"bu", "bo"} <= set(page.locator(f"{table} .token").all_inner_texts())
        assert number(page.inner_text(f"{table} .margin td")) == pytest.approx(float(logits[bu] - logits[bo]), abs=1e-3)

    expected = [pytest.approx(effect(logits), rel=1e-2, abs=1e-4) for logits in heads.values()]
    assert values_in_titles(page, "#grid button") == expected
    for ranking, edited in (("#head-effects", heads), ("#relation-effects", relations)):
        by_size = sorted(map(effect, edited.values()), key=abs, reverse=True)
        assert numbers_in(page, f"{ranking} .swatch") == pytest.approx(by_size, abs=1e-3)

    page.click("[data-head='2.4']")
    assert_shows("#intact", intact)
    assert_shows("#without-head", heads["2.4"])
    page.get_by_text("layer 0, relation 2").click()
    assert_shows("#without-relation", relations["0.2"])
    expect(page.locator("#relations h2")).to_have_text("Relation 2 of layer 0")
    expect(page.locator("#pattern h2")).to_have_text("Attention of relational head 2.4")
    page.locator("#head-effects").get_by_text("sensory head 1.1").click()
    assert_shows("#without-head", heads["1.1"])
    expect(page.locator("#relations h2")).to_have_text("Relation 2 of layer 0")


def test_effects_and_layers_limit_what_is_removed(page, dat, tmp_path):
    def removed(**options):
        outcomes = overview(interp.explore(dat, TEXT, **options))["outcomes"]
        return len(outcomes["heads"]), sorted(outcomes["relations"])

    assert removed(layers=1) == (24, ["1.0", "1.1", "1.2", "1.3"])
    assert removed(effects="heads") == (24, [])
    show(page, interp.explore(dat, TEXT, effects="none"), tmp_path)
    expect(page.locator("#colour option")).to_have_text(["Colour by contribution"])
    expect(page.locator("#outcomes caption")).to_have_text(["The text"])
    page.select_option("#layer", "2")
    expect(page.locator("#relations h2")).to_have_text("Relation 0 of layer 2")
    assert values_in_titles(page, "#grid [aria-pressed=true]") == [max(values_in_titles(page, "#grid button"))]
    with_all = len(interp.explore(dat, TEXT, effects="all").html)
    with_none = len(interp.explore(dat, TEXT, effects="none").html)
    assert 0 < with_all - with_none < (24 + 12) * BYTES_PER_OUTCOME


def test_equal_answers_are_refused(dat, command):
    status, _ = command("explore", "--model", "dat-tiny", "--text", TEXT, "--correct", "bo", "--wrong", "bo")
    assert "are both 'bo'" in status
    with pytest.raises(InterpError, match="are both 'yes'"):  # a class, by its name and by its number
        interp.explore("dat-vision-tiny", image=interp.game_pairs("same")[1], correct="yes", wrong=1)


def test_sixty_tokens_are_tinted_and_fit_a_laptops_screen(page, gpt2, tmp_path):
    text = " international researchers understood everything," * 12
    page.set_viewport_size({"width": 1366, "height": 620})  # what a browser's bars leave of the screen
    show(page, interp.explore(gpt2, text, layers=5, effects="none"), tmp_path, "#head=5.5&first=true")
    tokens = page.locator("#text .token")
    expect(tokens).to_have_count(60)
    for part in (*tokens.all(), page.locator("#grid"), page.locator("#outcomes")):
        expect(part).to_be_in_viewport(ratio=1)
    assert tokens.evaluate_all("all => all.every(token => parseFloat(getComputedStyle(token).fontSize) >= 14)")

    _, cache = gpt2.run_with_cache(text, names_filter="blocks.5.attn.hook_pattern")
    pattern = cache["pattern", 5][0, 5]
    for query in (59, 12):
        assert values_in_titles(page, "#text .token")[: query + 1] == list(map(near, pattern[query, : query + 1]))
        lightness = backgrounds(page, "#text .token").sum(1)
        assert lightness.argmin() == pattern[query].argmax()
        tokens.nth(12).click()


def test_a_hovered_cell_lights_its_query_and_its_key(page, dat, tmp_path):
    show(page, interp.explore(dat, TEXT), tmp_path)
    value_at(page, "pattern", 6, 2)
    for query, key in (("#text", "#text"), ("#pattern .rows", "#pattern .columns")):
        expect(page.locator(f"{query} .lit")).to_have_text("bo")
        expect(page.locator(f"{key} .lit-key")).to_have_text("li")
    expect(page.locator("#text .lit-key")).not_to_have_css("box-shadow", "none")
    column = page.locator("#pattern .light-key")
    label = page.locator("#pattern .lit-key")
    assert column.bounding_box()["x"] == pytest.approx(label.bounding_box()["x"], abs=1)
    page.hover("h1")
    expect(page.locator(".lit, .lit-key")).to_have_count(0)


def test_a_relations_title_says_what_was_done_to_it(page, dat, tmp_path):
    show(page, interp.explore(dat, TEXT), tmp_path, "#head=1.6&relation=1.2")
    title = page.locator("#relations h2")
    page.select_option("#transform", "softmax")
    page.check("#weighted")
    expect(title).to_have_text("Softmax of relation 2 of layer 1, weighted by the attention of head 1.6")
    page.click("[data-head='1.0']")  # a sensory head weights no relation, so a relational one stands in
    expect(title).to_have_text(re.compile(r"of layer 1, weighted by the attention of head 1\.[4-7]$"))
    page.uncheck("#weighted")
    page.uncheck("#masked")
    expect(title).to_have_text("Softmax of relation 2 of layer 1, unmasked")


def test_keyboard_focus_survives_each_change(page, dat, tmp_path):
    show(page, interp.explore(dat, TEXT), tmp_path, "#head=1.6&relation=1.2")
    steps = [
        ("[data-head='1.5']", "Enter", "[data-head='1.5']", "head=1.5"),
        ("[data-head='1.5']", "ArrowDown", "[data-head='2.5']", "head=2.5"),
        ("[data-relation='1']", "ArrowRight", "[data-relation='2']", "relation=1.2"),
        ("#text [data-position='6']", "ArrowLeft", "#text [data-position='5']", "query=5"),
        ("[id='ranked-relation-0.3']", "Space", "[id='ranked-relation-0.3']", "relation=0.3"),
        ("[id='ranked-head-0.4']", "Space", "[id='ranked-head-0.4']", "head=0.4"),
        ("#first", "Space", "#first", "first=false"),
        ("#transform", "ArrowDown", "#transform", "transform=sign"),
        ("#weighted", "Space", "#weighted", "weighted=true"),
        ("#colour", "ArrowDown", "#colour", "colour=zeroing"),
    ]
    for start, key, end, change in steps:
        page.press(start, key)
        expect(page).to_have_url(re.compile(change))
        expect(page.locator(end)).to_be_focused()


def test_a_click_leads_to_the_heads_own_numbers_and_the_address_keeps_the_view(page, dat, tmp_path):
    interp.explore(dat, TEXT, out=tmp_path / "page.html", correct="bo", wrong="bu")
    _, cache = dat.run_with_cache(TEXT)
    page.goto((tmp_path / "page.html").as_uri())
    assert page.locator("#grid button.sensory").count() == 12
    assert page.locator("#grid button.relational").count() == 12

    page.click("[data-head='1.6']")
    page.select_option("#layer", "1")
    page.click("[data-relation='2']")
    relation = cache["blocks.1.attn.hook_relations"][0, :, :, 2]
    pattern = cache["pattern", 1][0, 6]
    symbols = cache["blocks.1.hook_symbols"][0]
    assert value_at(page, "pattern", 7, 3) == near(pattern[7, 3])
    assert value_at(page, "relations", 7, 3) == near(relation[7, 3])
    assert value_at(page, "symbols", 7, 2) == near(torch.cosine_similarity(symbols[7], symbols[2], dim=0))
    page.uncheck("#masked")
    assert value_at(page, "relations", 3, 7) == near(relation[3, 7])
    page.check("#masked")
    page.select_option("#transform", "softmax")
    page.check("#weighted")
    page.reload()
    expect(page.locator("#pattern h2")).to_have_text("Attention of relational head 1.6")
    assert value_at(page, "relations", 7, 3) == near(relation[7, :8].softmax(0)[3] * pattern[7, 3])

    (tmp_path / "p.csv").write_text(f'prompt,correct,wrong\n"{TEXT}",bo,bu\nla^li^,la,li\n')
    rows = interp.route(dat, data=tmp_path / "p.csv").tables["routing_prompts"]
    routed = rows.query("trial == 0 and layer == 1 and head == 6")
    shown = page.locator("#contribution tr").last.locator("td").all_inner_texts()
    assert shown[:3] == ["^", "bo", "bu"]
    expected = routed[["contribution", "contribution_relation", "contribution_symbol"]].to_numpy()[0]
    assert list(map(number, shown[3:])) == pytest.approx(expected, abs=3e-3)

    page.click("[data-head='0.1']")
    page.go_back()
    expect(page.locator("#pattern h2")).to_have_text("Attention of relational head 1.6")


def test_hovering_a_token_lights_up_its_row(page, dat, tmp_path):
    show(page, interp.explore(dat, TEXT), tmp_path, "#head=99.1&relation=x&colour=none")
    page.hover("#text [data-position='6']")
    label = page.locator("#pattern .rows .lit")
    light = page.locator("#pattern .light")
    expect(label).to_have_text("bo")
    assert light.bounding_box()["y"] == pytest.approx(label.bounding_box()["y"], abs=1)
    page.hover("h1")
    expect(light).to_be_hidden()


def test_a_run_colours_the_grid(page, dat, tmp_path):
    table = interp.mediate(["transformer-tiny", dat], pairs=12, out=tmp_path / "run").table
    show(page, interp.explore(dat, TEXT, run=tmp_path / "run"), tmp_path)
    page.select_option("#colour", "retrieval")
    rows = table.query("model == 'dat-tiny' and stage == 'retrieval'")
    assert values_in_titles(page, "#grid button") == [near(effect) for effect in rows.effect]
    assert [bool(text) for text in page.locator("#grid button").all_inner_texts()] == list(rows.significant)
    expect(page.locator("#grid-legend")).to_contain_text("These come from the saved run")
    expect(page.locator("#grid-legend")).not_to_contain_text("support")
    top = rows.loc[rows.effect.abs().idxmax()]
    page.locator("#head-effects button").first.click()
    for part in ("#measures [data-measure=retrieval]", "#head-effects [aria-pressed=true]"):
        shown = re.search(r"(\S+)\s+\[(.+), (.+)\]", page.inner_text(part)).groups()
        assert list(map(number, shown)) == [near(top.effect), near(top.effect_low), near(top.effect_high)]
    with pytest.raises(InterpError, match="no results for the weights of dat-tiny-early"):
        interp.explore("dat-tiny-early", TEXT, run=tmp_path / "run")


def test_markup_in_the_text_stays_text_in_a_file_and_inline(page, gpt2, tmp_path):
    text = '</script><img src=x onerror=alert(1)><!--"&amp;'
    explorer = interp.explore(gpt2, text, layers="0,10-11", effects="none")
    show(page, explorer, tmp_path)
    assert "".join(page.locator("#text .token").all_inner_texts()) == text.replace(" ", "␣")
    assert page.locator("#grid button:enabled").count() == 36
    page.set_content(explorer._repr_html_())
    frame = page.frame_locator("iframe")
    frame.locator("[data-head='10.7']").click()
    expect(frame.locator("#pattern h2")).to_have_text("Attention of head 10.7")


@pytest.mark.parametrize("name", ["relative symbols", "rca", "disrca", "no sensory heads", "post-norm"])
def test_every_kind_of_dat_opens(page, dat, name, tmp_path):
    model = interp.load(oracles.build(name, vocab_size=67), tokenizer=dat.tokenizer)
    show(page, interp.explore(model, TEXT), tmp_path)
    page.locator("#grid button.relational").last.click()
    n_further_maps = 0 if name == "rca" else 1
    assert page.locator("#relations canvas").count() == model.cfg.n_relations + n_further_maps
    assert page.locator("#symbols canvas").count() == 1


def test_the_343m_shape_fits_at_64_tokens_and_a_longer_text_says_how_to_choose_layers(page, dat, tmp_path):
    # Its layers, heads and relations, which decide the page's size, at a width that is quick to run.
    narrow = {"d_model": 128, "symbol_retrieval_kwargs": {"d_model": 128, "n_heads": 8, "n_symbols": 8}}
    module = oracles.build(
        "plain", vocab_size=67, n_layers=24, n_heads_sa=8, n_heads_ra=8, ra_kwargs={"n_relations": 64}, **narrow
    )
    model = interp.load(module, tokenizer=dat.tokenizer)
    file = interp.explore(model, "la^" * 32, effects="none").save(tmp_path / "page.html")
    assert file.stat().st_size + 24 * (16 + 64) * BYTES_PER_OUTCOME < 30e6
    page.goto(file.as_uri() + "#head=23.15&relation=23.63")
    expect(page.locator("#relations h2")).to_have_text("Relation 63 of layer 23")
    with pytest.raises(InterpError, match=r"128 tokens.*30 MB.*--layers 0-7"):
        interp.explore(model, "la^" * 64)
    assert len(interp.explore(model, "la^" * 64, layers="0-7", effects="none").html) < 30e6


def test_a_click_chooses_the_source_patch(page, tmp_path):
    model = interp.load("dat-vision-tiny", device="cpu")
    _, pixels = interp.game_pairs("same")
    _, cache = model.run_with_cache(pixels)
    show(page, interp.explore(model, image=pixels), tmp_path, "#head=0.1&relation=0.0")
    page.locator("#image figure").first.locator("[data-patch='6']").click()
    expect(page.locator("#image h2")).to_have_text("From patch 1,2")
    expected = cache["pattern", 0][0, 1, 6, 8], cache["blocks.0.attn.hook_relations"][0, 6, 8, 0]
    for figure, value in enumerate(expected):
        title = page.locator("#image figure").nth(figure).locator("[data-patch='8']").get_attribute("title")
        assert number(title.rsplit(": ")[1]) == near(value)
    assert value_at(page, "pattern", 1, 9) == near(cache["pattern", 0][0, 1, 1, 9])
    page.reload()
    expect(page.locator("#image h2")).to_contain_text("1,2")
    page.select_option("#transform", "sign")
    expect(page.locator("#image figcaption").nth(1)).to_have_text("sign of relation 0 of layer 0")
    page.press("#attention-patch-6", "ArrowUp")
    expect(page.locator("#attention-patch-3")).to_be_focused()


@pytest.mark.parametrize("option", ["plain", "mean"])
def test_a_last_heads_contribution_to_an_image_is_what_removing_it_takes_away(option):
    module = package_forms.build("vision", True, option)
    (pixels,) = package_forms.inputs("vision")
    model = interp.load(module, device="cpu")
    explorer = interp.explore(model, image=pixels[0], correct="1", wrong="3")
    shown = overview(explorer)["colourings"][0]["values"][-1]
    mlp = model.run_with_cache(pixels[:1])[1]["mlp_out", 1]
    with model.hooks(fwd_hooks=[("blocks.1.hook_mlp_out", lambda x, hook: mlp)]):
        change = model(pixels[:1]) - oracles.edited_logits(model, pixels[:1], [(1, 3)], slice(None), lambda z, *_: 0)
    assert shown == pytest.approx((change[0, 1] - change[0, 3]).item(), abs=1e-4)


def opens_on(page, explorer, tmp_path):
    page.goto("about:blank")
    show(page, explorer, tmp_path)
    return page.locator("#grid [aria-pressed=true]").get_attribute("data-head")


def test_a_donor_gives_patches_and_both_prompts_maps(page, dat, tmp_path):
    opened = opens_on(page, interp.explore(dat, TEXT, donor=DONOR), tmp_path)
    expect(page.locator("#answer")).to_contain_text("“bo”, compared with “bu”")
    _, cache = dat.run_with_cache(TEXT)
    _, donated = dat.run_with_cache(DONOR)

    def patched(layer, head):
        def write(z, hook):
            z[:, :, head] = donated[hook.name][:, :, head]

        logits = dat.run_with_hooks(TEXT, fwd_hooks=[(f"blocks.{layer}.attn.hook_z", write)]) - dat(TEXT)
        return float((logits[0, -1, dat.to_single_token("bo")] - logits[0, -1, dat.to_single_token("bu")]).detach())

    effects = {f"{layer}.{head}": patched(layer, head) for layer in range(3) for head in range(8)}
    expected = [pytest.approx(effect, rel=1e-2, abs=1e-4) for effect in effects.values()]
    assert values_in_titles(page, "#grid button") == expected
    assert opened == min(effects, key=effects.get)
    page.click("[data-head='0.4']")
    page.click("[data-relation='2']")
    for section, first, second in (
        ("pattern", cache["pattern", 0][0, 4, 4, 2], donated["pattern", 0][0, 4, 4, 2]),
        ("relations", cache["relations", 0][0, 4, 2, 2], donated["relations", 0][0, 4, 2, 2]),
    ):
        shown = [value_at(page, f"{section} .{kind}", 4, 2) for kind in ("text", "donor", "difference")]
        assert shown == pytest.approx([float(first), float(second), float(first - second)], rel=1e-2, abs=2e-3)
    for donor, message in ((TEXT, "the same as the text"), ("la^", "has 2 tokens and the text 10")):
        with pytest.raises(InterpError, match=message):
            interp.explore(dat, TEXT, donor=donor)


def test_one_colour_supports_the_answer_everywhere(page, dat, tmp_path):
    opens_on(page, interp.explore(dat, TEXT, donor=DONOR), tmp_path)

    def is_green(part):
        background = part.evaluate("part => getComputedStyle(part).backgroundColor")
        red, green, _ = map(int, re.findall(r"\d+", background))
        return green > red

    assert is_green(page.locator("#relation-effects span").first)
    for colour, supporting in (("patching", min), ("zeroing", min), ("contribution", max)):
        page.select_option("#colour", colour)
        values = values_in_titles(page, "#grid button")
        button = page.locator("#grid button").nth(values.index(supporting(values)))
        assert is_green(button)
    button.click()
    assert is_green(page.locator("#contribution tr").last.locator("td").nth(3))


def test_it_opens_on_a_stages_head_in_the_bundled_dat(page, tmp_path):
    stages = interp.locate("dat-abstract", roles=False).table.query("significant")
    opened = opens_on(page, interp.explore("dat-abstract", "la^li^la\nbo^bu^bo\nka^mi^", effects="none"), tmp_path)
    assert opened in set(stages.layer.astype(str) + "." + stages["head"].astype(str))


def test_it_opens_on_heads_that_the_literature_names_in_gpt2(page, gpt2, tmp_path):
    text, donor = (f"When Mary and John went to the store, {name} gave a drink to" for name in ("John", "Mary"))
    patched = overview(interp.explore(gpt2, text, donor=donor))["donor"]["outcomes"]["heads"]
    by_effect = sorted(patched, key=lambda head: patched[head]["effect"])
    assert set(by_effect[:4]) == {"8.10", "7.9", "7.3", "9.9"}
    assert opens_on(page, interp.explore(gpt2, text, effects="none"), tmp_path) in ("9.6", "9.9", "10.0")  # name movers
    expect(page.locator("#first")).not_to_be_checked()
    words = " fig lamp river cold judge seven paint horse glass north"
    repeated = interp.explore(gpt2, words + words.rpartition(" ")[0], effects="none")
    layer, head = map(int, opens_on(page, repeated, tmp_path).split("."))
    # An induction head, by its definition: it attends to what followed the current token before.
    pattern = gpt2.run_with_cache(words * 2)[1]["pattern", layer][0, head]
    most_attended = pattern[11:, 1:].argmax(1) + 1
    assert (most_attended == torch.arange(2, 11)).float().mean() > 0.75


def test_the_value_behind_a_colour_stands_beside_the_other_measures(page, dat, tmp_path):
    explorer = interp.explore(dat, TEXT, correct="bo", wrong="bu")
    show(page, explorer, tmp_path)
    contributions = torch.tensor(values_in_titles(page, "#grid button"))
    zeroed = torch.tensor([outcome["effect"] for outcome in overview(explorer)["outcomes"]["heads"].values()])
    # With one sign in both, a head adds to the margin and yet removing it helps, or the other way round.
    place = int((contributions * zeroed).argmax())
    assert contributions[place] * zeroed[place] > 0.01
    page.locator("#grid button").nth(place).click()

    expect(page.locator("#measures .shown th")).to_have_text("contribution")
    expected = [float(contributions[place]), float(zeroed[place])]
    assert numbers_in(page, "#measures .swatch") == pytest.approx(expected, rel=1e-2, abs=1e-3)
    remarks = ["supports the answer", "opposes the answer"]
    expect(page.locator("#measures .remark")).to_have_text(remarks if expected[0] > 0 else remarks[::-1])
    expect(page.locator("#chosen-head .note")).to_contain_text("the measures can disagree")


def test_a_runs_noise_is_pale_and_it_says_whether_any_head_is_significant(page, dat, tmp_path):
    runs = {stage: interp.mediate(dat, stage=stage, pairs=32) for stage in ("induction", "retrieval")}
    assert runs["induction"].table.effect.abs().max() < 0.1
    show(page, interp.explore(dat, TEXT, run=runs["induction"], effects="none"), tmp_path, "#colour=induction")
    assert backgrounds(page, "#grid button").min() > 215
    expect(page.locator("#grid-legend b")).to_contain_text("No head is significant")

    page.goto("about:blank")
    show(page, interp.explore(dat, TEXT, run=interp.combine(runs), effects="none"), tmp_path, "#colour=retrieval")
    n_significant = runs["retrieval"].table.significant.sum()
    expect(page.locator("#grid-legend b")).to_contain_text(f"significant heads: {n_significant} of 24")
    assert backgrounds(page, "#grid button").min() < 50
    scale = page.inner_text("#grid-legend .legend")
    page.select_option("#colour", "induction")
    assert page.inner_text("#grid-legend .legend") == scale


def test_each_part_of_a_combined_run_is_a_colouring_that_names_its_metric(dat):
    runs = {metric: interp.mediate(dat, stage="retrieval", pairs=4, metric=metric) for metric in ("margin", "kl")}
    _, *colourings = overview(interp.explore(dat, TEXT, run=interp.combine(runs), effects="none"))["colourings"]
    assert [colouring["key"] for colouring in colourings] == ["retrieval, run margin", "retrieval, run kl"]
    assert [colouring["values"] for colouring in colourings] == [run.table.effect.tolist() for run in runs.values()]
    assert "KL divergence" in colourings[1]["label"]
    assert colourings[1]["verdict"] == "The run did not test these effects."


def test_each_cell_of_a_grid_is_a_colouring(dat):
    grid = interp.mediate(dat, stage="retrieval", pairs=4, vary={"seed": [0, 1]})
    _, *colourings = overview(interp.explore(dat, TEXT, run=grid, effects="none"))["colourings"]
    assert [colouring["key"] for colouring in colourings] == ["retrieval, seed 0", "retrieval, seed 1"]
    assert colourings[1]["values"] == grid.table.query("seed == 1").effect.tolist()


def test_a_runs_estimates_have_crosses_and_no_interval(page, dat, tmp_path):
    run = interp.mediate(dat, stage="retrieval", pairs=4, method="gradient")
    show(page, interp.explore(dat, TEXT, run=run, effects="none"), tmp_path, "#colour=retrieval")
    expect(page.locator("#grid button")).to_have_text(["×"] * 24)
    expect(page.locator("#head-effects small")).to_have_text(["estimated, not measured"] * 24)


def test_it_opens_on_the_relation_that_matters_with_each_map_beside_its_list(page, compared, tmp_path):
    patched = overview(compared)["donor"]["outcomes"]["relations"]
    layer, index = max(patched, key=lambda name: abs(patched[name]["effect"])).split(".")
    assert not opens_on(page, compared, tmp_path).startswith(f"{layer}.")
    expect(page.locator("#relations h2")).to_have_text(f"Relation {index} of layer {layer}")
    for part in ("#grid", "#measures", "#outcomes"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    for width in (1366, 1000):  # a laptop's screen, and a notebook's cell on it
        page.set_viewport_size({"width": width, "height": 768})
        for ranking, section in (("#head-effects", "#pattern"), ("#relation-effects", "#relations")):
            page.locator(ranking).evaluate("list => list.scrollIntoView({block: 'center'})")
            for kind in ("text", "donor", "difference"):
                expect(page.locator(f"{section} .{kind} canvas")).to_be_in_viewport(ratio=1)


def test_the_donor_has_its_own_prediction_and_its_tokens_that_differ_are_marked(page, compared, tmp_path):
    show(page, compared, tmp_path)
    model = interp.load("dat-abstract")
    logits = model(ABB)[0, -1].detach()
    margin = logits[model.to_single_token("ka")] - logits[model.to_single_token("mi")]
    assert numbers_in(page, "#of-donor .margin td") == pytest.approx([float(margin)], abs=1e-3)
    top_tokens = [model.answer_label(token) for token in logits.topk(5).indices.tolist()]
    expect(page.locator("#of-donor .top .token")).to_have_text(top_tokens)
    expect(page.locator("#text .differs")).to_have_text(["la", "bo", "li", "bu"])
    expect(page.locator("#text .differs").first).to_have_css("text-decoration-line", "underline")
    expect(page.locator("#relations .difference .rows .differs")).to_have_text(["la/li", "bo/bu"])


def test_a_small_difference_between_two_maps_is_pale(page, dat, tmp_path):
    _, cache = dat.run_with_cache(ABA)
    _, donor_cache = dat.run_with_cache(ABB)
    assert 0.01 < (cache["pattern", 0] - donor_cache["pattern", 0])[0, 4].abs().max() < 0.2
    show(page, interp.explore(dat, ABA, donor=ABB, effects="none"), tmp_path, "#head=0.4")
    assert 150 < painted(page, "pattern .difference").min() < 240


def test_a_first_token_that_takes_most_attention_is_left_out_of_the_colours(page, dat, tmp_path):
    assert not overview(interp.explore(dat, TEXT, effects="none"))["first_token_is_sink"]

    def add_sink(pattern, hook):
        pattern = 0.2 * pattern
        pattern[..., 0] += 0.8
        return pattern

    with dat.hooks(fwd_hooks=[(f"blocks.{layer}.attn.hook_pattern", add_sink) for layer in range(3)]):
        show(page, interp.explore(dat, TEXT, effects="none"), tmp_path, "#head=0.4")
        pattern = dat.run_with_cache(TEXT)[1]["pattern", 0][0, 4]
    expect(page.locator("#first")).not_to_be_checked()
    assert painted(page, "pattern")[:, 0].unique().tolist() == [205]
    assert painted(page, "pattern")[:, 1:].min() < 10
    assert backgrounds(page, "#text .token")[1:].min() < 50
    assert [value_at(page, "pattern", 7, key) for key in (0, 3)] == [near(pattern[7, 0]), near(pattern[7, 3])]
    page.check("#first")
    assert painted(page, "pattern")[:, 1:].min() > 200


def test_arrow_keys_add_no_steps_to_the_history(page, dat, tmp_path):
    show(page, interp.explore(dat, TEXT), tmp_path)
    page.click("[data-head='0.0']")
    steps = page.evaluate("history.length")
    for _ in range(3):
        page.keyboard.press("ArrowRight")
    page.press("#transform", "ArrowDown")
    expect(page).to_have_url(re.compile("head=0.3.*transform=sign"))
    assert page.evaluate("history.length") == steps
    page.click("[data-head='2.0']")
    assert page.evaluate("history.length") == steps + 1
    page.go_back()
    expect(page.locator("#pattern h2")).to_have_text("Attention of sensory head 0.3")


def test_no_number_is_clipped_on_a_phone(phone, compared, tmp_path):
    show(phone, compared, tmp_path)
    expect(phone.locator("#intact")).to_contain_text(re.compile(r"\d\.\de−\d\d"))
    phone.locator("#relations .difference canvas").tap()
    assert phone.evaluate(CLIPPED_NUMBERS) == []
    assert phone.evaluate("document.documentElement.scrollWidth") == chromium.PHONE["width"]
    phone.add_style_tag(content=".outcome { table-layout: fixed; width: 4rem; }")
    assert phone.evaluate(CLIPPED_NUMBERS) != []


def test_a_tap_gives_the_value(phone, dat, tmp_path):
    explorer = interp.explore(dat, TEXT, donor=DONOR)
    show(phone, explorer, tmp_path, "#head=0.4&relation=0.2")
    _, cache = dat.run_with_cache(TEXT)
    _, donor_cache = dat.run_with_cache(DONOR)
    phone.tap("#donor-token-3")
    assert value_read_out(phone, 9) == near(donor_cache["pattern", 0][0, 4, 9, 3])
    for section, query, expected in (
        ("#pattern .text", 7, cache["pattern", 0][0, 4, 7, 2]),
        ("#relations .donor", 4, donor_cache["relations", 0][0, 4, 2, 2]),
    ):
        canvas = phone.locator(f"{section} canvas")
        canvas.tap(position=cell_of(canvas, query, 2))
        assert value_read_out(phone, query) == near(expected)
        expect(phone.locator("#readout")).to_be_in_viewport(ratio=1)
    phone.tap("#token-2")  # the value that tinted it, from the token that the last tap chose
    expect(phone.locator("#readout")).to_contain_text("in the attention")
    assert value_read_out(phone, 4) == near(cache["pattern", 0][0, 4, 4, 2])
    phone.tap("[data-head='1.1']")
    expect(phone.locator("#readout")).to_contain_text("sensory head 1.1: ")
    effect = overview(explorer)["donor"]["outcomes"]["heads"]["1.1"]["effect"]
    assert number(phone.inner_text("#readout").split(": ")[1]) == near(effect)


def test_a_swipe_scrolls_and_leaves_the_rows_labels_in_view(phone, dat, tmp_path):
    show(phone, interp.explore(dat, TEXT * 5, effects="none"), tmp_path)
    frame = phone.locator("#map-attention")
    frame.evaluate("map => map.scrollIntoView({block: 'end'})")
    on_the_map = {"x": 300, "y": 600}
    top = phone.evaluate("scrollY")
    chromium.swipe(phone, on_the_map, down=-100)
    phone.wait_for_function(f"scrollY > {top + 50}")

    label = phone.locator("#pattern .rows .token").nth(40)
    left = label.bounding_box()["x"]
    chromium.swipe(phone, on_the_map, across=-200)
    phone.wait_for_function("document.getElementById('map-attention').scrollLeft > 100")
    assert label.bounding_box()["x"] == pytest.approx(left, abs=1)
    expect(label).to_be_in_viewport(ratio=1)
    assert phone.evaluate("visualViewport.scale") == 1
    assert "#" not in phone.url  # neither swipe chose anything

    canvas = frame.locator("canvas")
    canvas.tap(position=cell_of(canvas, 40, 35))
    expect(phone.locator("#readout")).to_contain_text("key 35")
    assert frame.evaluate("map => map.scrollLeft") > 100


def test_a_wide_grid_keeps_its_layers_labels_on_a_phone(phone, compared, tmp_path):
    show(phone, compared, tmp_path, "#head=2.23")
    assert phone.locator("#grid-frame").evaluate("frame => frame.scrollLeft") > 100
    for part in (phone.locator("[data-head='2.23']"), phone.locator("#grid tr").last.locator("th")):
        expect(part).to_be_in_viewport(ratio=0.9)


@pytest.mark.parametrize("template", ["la {} li", "la {subject} li", "la %s li", "la [PLACE] li"])
def test_a_template_is_refused_before_the_model_is_loaded(template):
    with pytest.raises(InterpError, match=r"The text is a template, with the slot .* give verbatim"):
        interp.explore("no-such-folder/", template)
    with pytest.raises(InterpError, match="The donor is a template"):
        interp.explore("no-such-folder/", "la li", donor=template)


def test_code_and_a_verbatim_template_are_run_as_they_stand(gpt2):
    for text, verbatim in (("counts = {}", False), ("[X] done", False), ("The capital of {} is", True)):
        explorer = interp.explore(gpt2, text, verbatim=verbatim, effects="none", layers=0)
        assert "".join(overview(explorer)["tokens"]) == text.replace(" ", "␣")
