"""Redraw the pictures in docs/images. Run it from the project's folder; it reuses the studies in runs/."""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import interp

IMAGES = Path("docs/images")
TEXT = "la^li^la\nbo^bu^bo\nka^mi^"


def run(name, folder):
    if not (Path(folder) / "run.json").exists():
        interp.study(f"analyses/{name}.toml", out=folder)
    return interp.open_run(folder)


def only(result, *models):
    return interp.Result({name: table[table.model.isin(models)] for name, table in result.tables.items()}, {}).figures


def main():
    study, mechanisms = run("default", "runs/default"), run("mechanisms", "runs/mechanisms")
    pair = only(study, "openai-community/gpt2", "dat-tiny-early")
    figures = {name: pair[name] for name in ("accuracy", "outcomes", "routing", "dose-response", "ablation")}
    figures["mediation"] = only(study, "openai-community/gpt2", "dat-tiny")["mediation"]
    figures |= {
        name: only(mechanisms, "dat-tiny")[name]
        for name in ("patching", "probes", "signatures", "cumulative", "relations", "symbols")
    }
    figures["rescue"] = mechanisms.figures["rescue"]
    cache = interp.load("dat-tiny").run_with_cache(TEXT)[1]
    figures["relation-map"] = interp.relation_map(cache, 0)
    figures["relation-text"] = interp.relation_text(cache, 0, 0, token=10)
    figures["streams"] = interp.stream_map(cache, 0)
    for name, figure in figures.items():
        figure.save(IMAGES / f"{name}.png")

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        file = interp.explore("dat-tiny", TEXT, run=study).save(Path(folder) / "page.html")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 1400, "height": 640}
        )
        page.goto(file.as_uri())
        page.hover("#text [data-position='10']")
        page.screenshot(path=IMAGES / "explorer.png")


if __name__ == "__main__":
    main()
