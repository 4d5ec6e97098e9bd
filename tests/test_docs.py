"""The docs' examples run, their links lead somewhere, and their reference is complete."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import interp
from interp import edits

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("models/*.md")])
RUNS_TOML = {"methods.md": "study", "sweeps.md": "sweep", "training.md": "train", "comparisons.md": "compare"}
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
}


def examples(page):
    """Each block that can run here, in order."""
    found = re.findall("^```(python|bash|toml)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [(kind, code) for kind, code in found if not re.search("SLURMCluster|^(make|pip) ", code, re.MULTILINE)]


def commands(code):
    """The arguments of each `interp` command, as bash reads them."""
    lines = "\n".join(line for line in code.splitlines() if line.startswith("interp "))
    printed = subprocess.check_output(["bash", "-c", f"interp() {{ printf '%s\\0' \"$@\" END; }}\n{lines}"], text=True)
    return [each.split("\0") for each in printed.split("\0END\0")[:-1]]


def shortened(arguments):
    """With the flags of `SHORTENED` in place of its own. Only a language model has shots."""
    arguments, of_text = list(arguments), not {"dat-vision-tiny", "sorter"} & set(arguments)
    for flag, *value in map(str.split, re.findall(r"--\S+(?: \d+)?", SHORTENED.get(arguments[0], ""))):
        if flag in arguments:
            del arguments[arguments.index(flag) : arguments.index(flag) + 1 + len(value)]
        arguments += [flag, *value] * (of_text or flag != "--shots")
    return arguments


def shrunk(text):
    for pattern, smaller in SHRINK.items():
        text = re.sub(pattern, smaller, text, flags=re.MULTILINE)
    return text


@pytest.mark.slow
@pytest.mark.usefixtures("brief_final_test")
@pytest.mark.filterwarnings("ignore::interp.InterpWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, request, command):
    blocks = examples(page)
    if "gpt2" in str(blocks):
        request.getfixturevalue("gpt2")
    monkeypatch.setenv("INTERP_CACHE", str(tmp_path))
    for folder in ("results", "analyses", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("models", "studies"))
    for file in [
        *(tmp_path / "analyses").glob("matched*.toml"),
        *(tmp_path / f"analyses/{name}.toml" for name in ("abstract", "thesis")),
    ]:
        file.write_text(shrunk(file.read_text()))
    for name in ("corpus.txt", "analyses/corpus.txt", "jargon.txt"):
        shutil.copy(ROOT / "docs" / "methods.md", tmp_path / name)
    names = {}
    for number, (kind, code) in enumerate(blocks):
        if kind == "python":
            exec(compile(shrunk(code) if "learned" in code else code, str(page), "exec"), names)
        elif kind == "toml":
            (tmp_path / "example.toml").write_text(shrunk(code))
            kind, code = "bash", f"interp {RUNS_TOML[page.name]} example.toml --out runs/example-{number}"
        for arguments in commands(shrunk(code)) if kind == "bash" else ():
            assert command(*shortened(arguments))[0] == 0, arguments


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], target


def test_the_reference_has_every_public_name():
    pages = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/api/*.md"))
    public = {f"interp.{name}" for name in interp.__all__} | {f"interp.edits.{name}" for name in edits.__all__}
    assert set(re.findall(r"^::: (\S+)", pages, re.MULTILINE)) == public
