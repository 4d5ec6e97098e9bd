"""MkDocs hooks that let the same Markdown read well in the repository and on the site."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
MODEL_CARDS = [f"models/{card.name}" for card in ROOT.glob("models/*.md")]
# The pages that live outside docs/: for each one's path on the site, its path in the repository.
OUTSIDE = {"index.md": "README.md", "changelog.md": "CHANGELOG.md"} | {card: card for card in MODEL_CARDS}
CODE = r"```.*?```|`[^`]*`"
LINK = r"\[(?P<text>(?:`[^`]*`|[^][`])*)\]\((?!\w+:)(?P<path>[^)#]+)(?P<anchor>#[^)]*)?\)"
# Code is matched too, so that `cache[name](x)` is not taken for a link.
CODE_OR_LINK = re.compile(f"{CODE}|{LINK}", re.DOTALL)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for on_site, source in OUTSIDE.items():
        files.append(File.generated(config, on_site, abs_src_path=str(ROOT / source)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Point each link at its place on the site. A file that is not on the site is named by its path instead."""
    here = page.file.src_uri
    folder = posixpath.dirname(OUTSIDE.get(here, f"docs/{here}"))
    moved = {source: on_site for on_site, source in OUTSIDE.items()}

    def relink(match: re.Match[str]) -> str:
        if not match["path"]:  # it is code
            return match[0]
        text = match["text"]
        target = posixpath.normpath(posixpath.join(folder, match["path"]))
        if target in moved or target.startswith("docs/"):
            on_site = moved.get(target, target.removeprefix("docs/"))
            from_here = posixpath.relpath(on_site, posixpath.dirname(here) or ".")
            anchor = match["anchor"] or ""
            return f"[{text}]({from_here}{anchor})"
        path = f"{target}/" if (ROOT / target).is_dir() else target
        return f"`{path}`" if text.strip("`/") == target else f"{text} (`{path}`)"

    return CODE_OR_LINK.sub(relink, markdown)
