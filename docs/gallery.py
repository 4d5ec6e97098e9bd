"""Redraw the pictures in docs/images: `python docs/gallery.py [PART ...]`, from the project's folder.

It reuses the runs in runs/.
"""

import argparse
import re
import shutil
import tempfile
from pathlib import Path

from front_figure import save_front_figure
from PIL import Image
from playwright.sync_api import sync_playwright

import interp

IMAGES = Path("docs/images")
TEXT = "la^li^la\nbo^bu^bo\nka^mi^"
DONOR = "la^li^li\nbo^bu^bu\nka^mi^"


def saved(folder, analysis, *arguments, **options):
    if not Path("runs", folder, "run.json").exists():
        analysis(*arguments, **options, out=Path("runs", folder))
    return interp.open_run(Path("runs", folder))


def only(result, *models):
    return interp.Result({name: table[table.model.isin(models)] for name, table in result.tables.items()}, {}).figures


def save(figures, **options):
    for name, figure in figures.items():
        (IMAGES / f"{name}.png").unlink(missing_ok=True)  # in a fresh clone, interp would not know it as its own
        figure.save(IMAGES / f"{name}.png", **options)


def front():
    models = {"GPT-2 small": "openai-community/gpt2", "A small DAT": "dat-tiny"}
    located = saved("front", interp.locate, models, method="screen", roles=False)
    save_front_figure(located, IMAGES / "mediation.png")
    save({"one-column": located.figure()}, width="single", captions=False)


def analyses():
    mechanisms = saved("mechanisms", interp.study, "analyses/mechanisms.toml")
    save(
        {
            name: mechanisms.figures[name]
            for name in ("accuracy", "outcomes", "routing", "dose-response", "ablation", "rescue")
        }
    )
    trained = only(mechanisms, "dat-tiny")
    save({name: trained[name] for name in ("patching", "probes", "signatures", "cumulative", "relations", "symbols")})
    pair = ["dat-tiny", "transformer-tiny"]
    save({"stages": interp.locate(pair).figure(), "smoothing": interp.smoothing(pair).figure()})


def maps():
    cache = interp.load("dat-tiny").run_with_cache(TEXT)[1]
    pixels = interp.game_pairs("same")[1]
    Image.fromarray((255 * pixels[0]).astype("uint8").transpose(1, 2, 0)).resize((216, 216), 0).save(
        IMAGES / "same.png"
    )
    seeing = interp.load("dat-vision-tiny").run_with_cache(pixels)[1]
    save(
        {
            "relation-map": interp.relation_map(cache, 0),
            "relation-text": interp.relation_text(cache, 0, 0, token=10),
            "streams": interp.stream_map(cache, 0),
            "image-map": interp.image_map(seeing, 0, (1, 2)),
        }
    )


def sorting():
    if not Path("runs/dat-sort/run.json").exists():
        interp.train("dat-sort", out="runs/dat-sort")
    cache = interp.load("runs/dat-sort").run_with_cache([[1, 5, 9, 13, 17, 21, 25, 29]], [[8]])[1]
    save({"sorting": interp.relation_map(cache, 0)})


def comparisons():
    save({"thesis": interp.open_run("results/thesis").figures["similar-items"]}, captions=False)
    save({"games": interp.open_run("results/games").figures["measures"], **interp.open_run("results/binding").figures})


def explorer():
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        file = interp.explore("dat-tiny", TEXT, donor=DONOR).save(Path(folder) / "page.html")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 1200, "height": 830}
        )
        page.goto(file.as_uri())
        page.screenshot(path=IMAGES / "explorer.png")


def recipes():
    """Each section of the page leaves a `result`."""
    names = {}
    for section in Path("docs/recipes.md").read_text(encoding="utf-8").split("\n## "):
        exec("".join(re.findall("^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE)), names)
        for picture in re.findall(r"images/(recipe-[\w-]+)\.png", section):
            save({picture: names["result"].figure()}, width="single", captions=False)


PARTS = {part.__name__: part for part in (front, analyses, maps, sorting, comparisons, explorer, recipes)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    chosen = parser.parse_args().parts or PARTS
    for unknown in set(chosen) - set(PARTS):
        parser.error(f"{unknown} is not one of {', '.join(PARTS)}")
    for name in chosen:
        PARTS[name]()
