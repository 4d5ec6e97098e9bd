"""A text in a list of prompts is never looked for on disk."""

from pathlib import Path

import interp
from interp.edits import Zero


def test_a_listed_text_is_not_an_input_file_even_if_a_file_has_its_name(dat, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("la^li^la").write_text("unrelated")
    result = interp.sweep(dat, [Zero("0.0")], data=["la^li^la", "bo^bu^bo"], metric="kl")
    assert "la^li^la" not in result.manifest["inputs"]
