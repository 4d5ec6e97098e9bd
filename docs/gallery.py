"""Redraw the pictures in docs/images: `python docs/gallery.py [PART ...]`, from the project's folder.

It reuses the runs in runs/.
"""

import argparse
import contextlib
import re
import shutil
import tempfile
from pathlib import Path

from front_figure import save_front_figure
from PIL import Image
from playwright.sync_api import sync_playwright

import interp

IMAGES = Path("docs/images").resolve()
TEXT = "la^li^la\nbo^bu^bo\nka^mi^"
DONOR = "la^li^li\nbo^bu^bu\nka^mi^"


def saved(name, analysis, *arguments, **options):
    """Open the run of this name in runs/, after running the analysis if the run is not there."""
    folder = Path("runs", name)
    if not (folder / "run.json").exists():
        analysis(*arguments, **options, out=folder)
    return interp.open_run(folder)


def figures_of_model(result, model):
    tables = {name: table[table.model == model] for name, table in result.tables.items()}
    return interp.Result(tables, {}).figures


def save(figures, **options):
    for name, figure in figures.items():
        path = IMAGES / f"{name}.png"
        path.unlink(missing_ok=True)  # in a fresh clone, interp would not know it as its own
        figure.save(path, **options)


def front():
    models = {"GPT-2 small": "openai-community/gpt2", "A small DAT": "dat-tiny"}
    located = saved("front", interp.locate, models, method="screen", roles=False)
    save_front_figure(located, IMAGES / "mediation.png")
    save({"one-column": located.figure()}, width="single", captions=False)


def analyses():
    mechanisms = saved("mechanisms", interp.study, "analyses/mechanisms.toml")
    of_all_models = ("accuracy", "outcomes", "routing", "dose-response", "ablation", "rescue")
    save({name: mechanisms.figures[name] for name in of_all_models})
    trained = figures_of_model(mechanisms, "dat-tiny")
    save({name: trained[name] for name in ("patching", "probes", "signatures", "cumulative", "relations", "symbols")})
    pair = ["dat-tiny", "transformer-tiny"]
    save({"stages": interp.locate(pair).figure(), "smoothing": interp.smoothing(pair).figure()})


def maps():
    _, cache = interp.load("dat-tiny").run_with_cache(TEXT)
    _, english_cache = interp.load("dat-text").run_with_cache("He was followed, and she followed him.")
    pixels = interp.game_pairs("same")[1]  # [image, channel, height, width]
    image = Image.fromarray((255 * pixels[0]).astype("uint8").transpose(1, 2, 0))
    image.resize((216, 216), Image.Resampling.NEAREST).save(IMAGES / "same.png")
    _, image_cache = interp.load("dat-vision-tiny").run_with_cache(pixels)
    save(
        {
            "relation-map": interp.relation_map(cache, 0),
            "relation-text": interp.relation_text(cache, 0, 0, token=10),
            "streams": interp.stream_map(english_cache, 2, relational=6, relation=7),
            "image-map": interp.image_map(image_cache, 0, (1, 2)),
        }
    )


def lens():
    save({"lens": interp.lens("openai-community/gpt2", "The Eiffel Tower is in the city of").figure()})


def examples():
    """Run the first examples of two pages, each up to the one that makes the figure that the page shows."""
    for page, variable, picture in (("figures", "figure", "options"), ("relations", "compared", "relations-compared")):
        blocks = re.findall(
            "^```python\n(.*?)^```", Path(f"docs/{page}.md").read_text("utf-8"), re.DOTALL | re.MULTILINE
        )
        namespace = {}
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            while variable not in namespace:
                exec(blocks.pop(0), namespace)
        save({picture: namespace[variable]}, width="single", captions=False)


def sorting():
    if not Path("runs/dat-sort/run.json").exists():
        interp.train("dat-sort", out="runs/dat-sort")
    _, cache = interp.load("runs/dat-sort").run_with_cache([[1, 5, 9, 13, 17, 21, 25, 29]], [[8]])
    save({"sorting": interp.relation_map(cache, 0)})


def comparisons():
    save({"thesis": interp.open_run("results/thesis").figures["similar-items"]}, captions=False)
    save({"width": interp.open_run("results/width").figures["measures"]})
    save({"games": interp.open_run("results/games").figures["measures"]})
    save(interp.open_run("results/binding").figures)


def explorer():
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        file = interp.explore("dat-tiny", TEXT, donor=DONOR).save(Path(folder) / "page.html")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1366, "height": 1345})
        page.goto(file.as_uri())
        page.screenshot(path=IMAGES / "explorer.png")


def graph():
    """Run the first example of the page on attribution graphs, and choose the leading feature of the last layer."""
    blocks = re.findall("^```python\n(.*?)^```", Path("docs/graphs.md").read_text("utf-8"), re.DOTALL | re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), sync_playwright() as playwright:
        exec(blocks[0], {})
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1366, "height": 840})
        page.goto(Path(folder, "graph.html").as_uri())
        page.locator("#grid .feature").first.click()
        page.screenshot(path=IMAGES / "attribution-graph.png")


def recipes():
    """Run the code of the pages that have recipes. Each recipe is a section, and leaves a `result` to draw."""
    namespace = {}
    text = "\n## ".join(Path("docs", page).read_text(encoding="utf-8") for page in ("recipes.md", "generation.md"))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # some recipes write files
        for section in text.split("\n## "):
            blocks = re.findall("^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE)
            exec("".join(blocks), namespace)
            for picture in re.findall(r"images/(recipe-[\w-]+)\.png", section):
                save({picture: namespace["result"].figure()}, width="single", captions=False)


PARTS = {
    part.__name__: part
    for part in (front, analyses, maps, lens, examples, sorting, comparisons, explorer, graph, recipes)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    chosen = parser.parse_args().parts or PARTS
    unknown = [name for name in chosen if name not in PARTS]
    if unknown:
        parser.error(f"{unknown[0]} is not one of {', '.join(PARTS)}")
    for name in chosen:
        PARTS[name]()
