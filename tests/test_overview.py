"""What a result and a long job show of themselves."""

import itertools
from types import SimpleNamespace

import pytest

import interp
from interp.edits import At, Zero, each
from interp.engine import progress

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


def test_a_result_shows_the_question_the_largest_effects_and_its_tables(dat):
    result = interp.sweep(dat, each(Zero(At("z")), "layer", "unit"), prompts=30, metric="logprob")
    top = result.table.query("rule == 'all'").sort_values("effect", key=abs).iloc[-1]
    question, _, _, first, *rest = repr(result).splitlines()
    assert question.startswith("interp.sweep(model='dat-tiny', ")
    assert question.endswith("metric='logprob', prompts=30)")
    assert first.strip().startswith(top.variant)
    assert f"{top.effect:.3f} [{top.effect_low:.3f}, {top.effect_high:.3f}]".replace("-", "−") in first
    assert "sweep_prompts" in rest[-2]
    assert "..." not in repr(result)
    assert top.variant in result._repr_html_()


def test_a_users_text_stays_text_in_jupyter(dat):
    assert "<b>" not in interp.sweep(dat, {"<b>": Zero("0.4")}, prompts=2)._repr_html_()


def test_a_log_gets_an_occasional_plain_line(monkeypatch, capsys):
    monkeypatch.delitem(progress.sys.modules, "ipykernel", raising=False)
    clock = SimpleNamespace(monotonic=itertools.count().__next__)
    monkeypatch.setattr(progress, "time", clock)
    assert list(progress.Progress(True).track(range(100), 100, "work")) == list(range(100))
    lines = capsys.readouterr().err.split("\n")
    assert len(lines) == 4
    assert lines[0] == "00:30  work: 29 of 100, about 01:11 left"
