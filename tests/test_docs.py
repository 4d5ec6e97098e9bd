"""The docs' examples run, their links lead somewhere, and their reference is complete."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import interp
from interp import edits, metrics

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("models/*.md")])
RUNS_TOML = {
    "grids.md": "sweep",
    "methods.md": "study",
    "sweeps.md": "sweep",
    "generation.md": "sweep",
    "training.md": "train",
    "comparisons.md": "compare",
}
SHORTENED = {
    "train": "--steps 2",
    "compare": "--seeds 1 --steps 2",
    "binding": "--seeds 1 --steps 2",
    "retrofit": "--steps 1 --length 8 --windows 2",
    "study": "--prompts 10 --pairs 12 --controls 1 --shots 1 --unfiltered",
    "mediate": "--pairs 2 --shots 1 --unfiltered",
}
SHRINK = {
    r"^(learning_rate|init_std|game|examples|rule_share|bos) = \[([^,]*).*?\]": r"\1 = [\2]",
    r"^n_layers = \d+": "n_layers = 1",
    r"^d_model = 768": "d_model = 48",
    r"^(sequences|accumulate|prompts|pairs|controls) = \d+": r"\1 = 2",
    r"^length = \d+": "length = 128",
    r"^held_out = .*": "held_out = 0.1",
    r"^tokenizer = .*": "vocabulary = 1000",  # GPT-2's would make the test on rules slow
    r"^items = 2000": "items = 24",
    " --workers 2": "",
    r'(method="learned".*steps=)\d+': r"\g<1>2",
    "data=people, steps=10": "data=people[:4], steps=0, controls=1, untrained=False",  # test_recipes.py runs it whole
}


def examples(page):
    """List the language and the code of each block that can run here, in order."""
    text = page.read_text(encoding="utf-8")
    blocks = re.findall("^```(python|bash|toml)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [(kind, code) for kind, code in blocks if not re.search("SLURMCluster|^(make|pip) ", code, re.MULTILINE)]


def commands(code):
    """List the arguments of each `interp` command, as bash reads them."""
    lines = [line for line in code.splitlines() if line.startswith("interp ")]
    print_arguments = "interp() { printf '%s\\0' \"$@\" END; }"
    printed = subprocess.check_output(["bash", "-c", "\n".join([print_arguments, *lines])], text=True)
    return [call.split("\0") for call in printed.split("\0END\0")[:-1]]


def shortened(arguments):
    """Give a command's arguments with the flags of `SHORTENED` in place of its own. Only a language model has shots."""
    arguments = list(arguments)
    has_shots = "dat-vision-tiny" not in arguments and "sorter" not in arguments
    for option in re.findall(r"--\S+(?: \d+)?", SHORTENED.get(arguments[0], "")):
        words = option.split()
        flag = words[0]
        if flag in arguments:
            start = arguments.index(flag)
            del arguments[start : start + len(words)]
        if has_shots or flag != "--shots":
            arguments += words
    return arguments


def shrunk(text):
    for pattern, smaller in SHRINK.items():
        text = re.sub(pattern, smaller, text, flags=re.MULTILINE)
    return text


def copy_what_the_examples_read(destination):
    for folder in ("results", "analyses", "docs"):
        shutil.copytree(ROOT / folder, destination / folder, ignore=shutil.ignore_patterns("models", "studies"))
    analyses = destination / "analyses"
    comparisons = [analyses / f"{name}.toml" for name in ("abstract", "thesis", "width")]
    for file in [*analyses.glob("matched*.toml"), *comparisons]:
        file.write_text(shrunk(file.read_text()))
    for name in ("corpus.txt", "analyses/corpus.txt", "jargon.txt"):
        shutil.copy(ROOT / "docs" / "methods.md", destination / name)


def links(page):
    """List the path and the anchor of each link within the repository. Either may be empty."""
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_examples_commands_and_links_are_found():
    """The tests below would pass if their patterns matched nothing."""
    blocks = [block for page in PAGES for block in examples(page)]
    assert {kind for kind, _ in blocks} == {"python", "bash", "toml"}
    assert commands("cd runs\ninterp route dat-tiny --out 'a b'") == [["route", "dat-tiny", "--out", "a b"]]
    assert links(ROOT / "README.md")
    assert any(anchor for page in PAGES for _, anchor in links(page))


@pytest.mark.slow
@pytest.mark.usefixtures("brief_final_test")
@pytest.mark.filterwarnings("ignore::interp.InterpWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, request, command):
    blocks = examples(page)
    if "gpt2" in str(blocks):
        request.getfixturevalue("gpt2")
    monkeypatch.setenv("INTERP_CACHE", str(tmp_path))
    copy_what_the_examples_read(tmp_path)

    def run_commands(code):
        for arguments in commands(shrunk(code)):
            exit_code, _ = command(*shortened(arguments))
            assert exit_code == 0, arguments

    namespace = {}
    for number, (kind, code) in enumerate(blocks):
        if kind == "python":
            source = shrunk(code) if "learned" in code else code
            exec(compile(source, str(page), "exec"), namespace)
        elif kind == "toml":
            (tmp_path / "example.toml").write_text(shrunk(code))
            run_commands(f"interp {RUNS_TOML[page.name]} example.toml --out runs/example-{number}")
        else:
            run_commands(code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in anchors(path), target


def test_the_reference_has_every_public_name():
    pages = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/api/*.md"))
    public = {f"interp.{name}" for name in interp.__all__} | {f"interp.edits.{name}" for name in edits.__all__}
    public |= {f"interp.metrics.{name}" for name in metrics.__all__}
    assert set(re.findall(r"^::: (\S+)", pages, re.MULTILINE)) == public
