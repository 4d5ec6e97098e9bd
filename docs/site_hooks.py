"""MkDocs hooks that let the same Markdown read well in the repository and on the site."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
# The pages that live outside docs/: for each one's path on the site, its path in the repository.
OUTSIDE = {"index.md": "README.md", "changelog.md": "CHANGELOG.md"} | {
    f"models/{card.name}": f"models/{card.name}" for card in ROOT.glob("models/*.md")
}
# Code is matched too, so that `cache[name](x)` is not taken for a link.
CODE_OR_LINK = re.compile(
    r"```.*?```|`[^`]*`|\[(?P<text>(?:`[^`]*`|[^][`])*)\]\((?!\w+:)(?P<path>[^)#]+)(?P<anchor>#[^)]*)?\)", re.DOTALL
)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for on_site, source in OUTSIDE.items():
        files.append(File.generated(config, on_site, abs_src_path=str(ROOT / source)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Point each link at its place on the site. A file that is not on the site is named by its path instead."""
    here = page.file.src_uri
    folder = posixpath.dirname(OUTSIDE.get(here, f"docs/{here}"))
    moved = {source: on_site for on_site, source in OUTSIDE.items()}

    def relink(found: re.Match[str]) -> str:
        if not found["path"]:
            return found[0]
        text, target = found["text"], posixpath.normpath(posixpath.join(folder, found["path"]))
        if target in moved or target.startswith("docs/"):
            on_site = moved.get(target, target.removeprefix("docs/"))
            return f"[{text}]({posixpath.relpath(on_site, posixpath.dirname(here) or '.')}{found['anchor'] or ''})"
        path = f"{target}/" if (ROOT / target).is_dir() else target
        return f"`{path}`" if text.strip("`/") == target else f"{text} (`{path}`)"

    return CODE_OR_LINK.sub(relink, markdown)
