"""The field's standard questions, as docs/recipes.md asks them, against plain hooks on the original modules."""

import contextlib
import functools
import re
from pathlib import Path

import hook_loop
import numpy as np
import oracles
import pytest
import torch
import transformers
from conftest import GPT2

import interp
from interp.edits import At

MANUAL = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text(encoding="utf-8")


def recipe(heading, model):
    """Run the example under a heading of the manual, and return the names that it leaves behind."""
    section = MANUAL.split(f"## {heading}\n")[1].split("\n#")[0]
    data, code = re.findall("^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE)
    assert len(code.splitlines()) <= 6
    names = {"interp": interp, "gpt2": model, "model": model} | vars(interp.edits)
    exec(data + code, names)
    oracles.assert_legible(names["result"].figure(), "single")
    return names


def by_prompt(result, **cell):
    rows = result.tables["sweep_prompts"]
    is_in_cell = (rows[list(cell)] == list(cell.values())).fillna(False).all(axis=1)
    return rows[is_in_cell].value.tolist()


@pytest.fixture(scope="module")
def original(gpt2):
    return transformers.GPT2LMHeadModel.from_pretrained(GPT2).eval().requires_grad_(False)


def run(original, ids, outputs=(), inputs=()):
    """Return log-probabilities [position, vocabulary], while functions change modules' outputs or inputs in place."""

    def change_output(change, module, arguments, output):
        change(output[0])

    def change_input(change, module, arguments):
        change(arguments[0][0])

    with contextlib.ExitStack() as hooks:
        for module, change in outputs:
            hooks.enter_context(module.register_forward_hook(functools.partial(change_output, change)))
        for module, change in inputs:
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(change_input, change)))
        return original(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()


def adding(value, where=slice(None)):
    def add(x):
        x[where] += value

    return add


def setting(value, where):
    def write(x):
        x[where] = value

    return write


def seen(original, ids, module, side="outputs"):
    kept = []
    run(original, ids, **{side: [(module, lambda x: kept.append(x.clone()))]})
    return kept[0]


def test_causal_tracing(gpt2, original):
    names = recipe("Causal tracing", gpt2)
    blocks = original.transformer.h
    encode = gpt2.tokenizer.encode
    result = names["result"]
    facts = names["facts"]
    noise = hook_loop.noise_of(gpt2, names["noise"], facts)
    assert len({len(draw) for draw in noise.values()}) > 1, "the subjects must differ in length"
    assert torch.cat(list(noise.values())).std() == pytest.approx(names["noise"].std, rel=0.05)
    for row, fact in enumerate(facts):
        ids = encode(fact["prompt"])
        (answer,) = encode(fact["correct"])
        subject = list(range(len(encode(fact["span_subject"]))))
        corrupt = (original.transformer.wte, adding(noise[row][:, 0], subject))
        expected = run(original, ids, [corrupt])[-1, answer]
        assert by_prompt(result, variant="baseline")[row] == pytest.approx(expected, abs=1e-3)
        for layer in (2, 9):
            clean = seen(original, ids, blocks[layer])
            for name, where in {"subject": subject, "subject_end": subject[-1], "final": -1}.items():
                restore = (blocks[layer], setting(clean[where], where))
                expected = run(original, ids, [corrupt, restore])[-1, answer]
                assert by_prompt(result, layer=layer, position=name)[row] == pytest.approx(expected, abs=1e-3)
    (panel,) = result.figure().panels
    assert (panel.y_label, panel.x_label) == ("position", "layer")
    assert panel.values.shape == (3, 12)


def test_a_function_vector(gpt2, original):
    names = recipe("A function vector", gpt2)
    blocks = original.transformer.h
    encode = gpt2.tokenizer.encode
    vector = 0
    for layer, head in names["heads"]:
        output = blocks[layer].attn.c_proj
        of_head = slice(64 * head, 64 * head + 64)
        mixed = [seen(original, encode(row["prompt"]), output, "inputs")[-1, of_head] for row in names["shown"]]
        vector = vector + hook_loop.mean_of(mixed) @ output.weight[of_head]
    for layer in (3, 8):
        expected = []
        for row in names["bare"]:
            final = run(original, encode(row["prompt"]), [(blocks[layer], adding(vector, -1))])[-1]
            expected.append(final[encode(row["correct"])[0]])
        assert by_prompt(names["result"], layer=layer) == pytest.approx(expected, abs=1e-3)
    assert list(names["result"].figure().panels[0].series[0].x) == list(range(12))


def test_steering_and_its_cost(gpt2, original):
    names = recipe("Steering, and its cost", gpt2)
    blocks = original.transformer.h
    encode = gpt2.tokenizer.encode
    result = names["result"]
    (good,) = encode(" great")
    (bad,) = encode(" terrible")
    assert names["texts"]
    for layer, size in ((2, 1), (8, 4)):
        love, hate = (seen(original, encode(text), blocks[layer])[-1] for text in ("I love", "I hate"))
        steer = [(blocks[layer], adding(size * (love - hate)))]
        cell = {"layer": layer, "size": size}
        steered = [run(original, encode(row["prompt"]), steer)[-1] for row in names["reviews"]]
        expected = [final[good] - final[bad] for final in steered]
        assert by_prompt(result, **cell, metric="margin") == pytest.approx(expected, abs=1e-3)
        for row, ids in enumerate(map(encode, names["texts"])):
            before = run(original, ids)
            after = run(original, ids, steer)
            loss = -after[range(len(ids) - 1), ids[1:]].mean()
            kl = (np.exp(before) * (before - after)).sum(-1).mean()
            assert by_prompt(result, **cell, metric="loss")[row] == pytest.approx(loss, abs=1e-3)
            assert by_prompt(result, **cell, metric="kl_text")[row] == pytest.approx(kl, abs=1e-3)
    assert [panel.values.shape for panel in result.figure().panels] == [(12, 3)] * 3


def test_a_screen_of_every_neuron(gpt2, original):
    names = recipe("A screen of neurons", gpt2)
    blocks = original.transformer.h
    encode = gpt2.tokenizer.encode
    table = names["result"].table.query("variant != 'baseline'")
    assert len(table) == 36_864
    largest = table.loc[table.effect.abs().nlargest(10).index]
    estimated = table[table.method == "gradient"]
    assert set(largest.method) == {"exact"}
    assert len(estimated) > 36_000

    def margin(layer, unit):
        values = []
        for pair in names["pairs"]:
            output = blocks[layer].mlp.c_proj
            donated = seen(original, encode(pair["donor"]), output, "inputs")[-1, unit]
            final = run(original, encode(pair["prompt"]), inputs=[(output, setting(donated, (-1, unit)))])[-1]
            values.append(final[encode(pair["correct"])[0]] - final[encode(pair["wrong"])[0]])
        return np.mean(values)

    for row in largest[:3].itertuples():
        assert row.value == pytest.approx(margin(row.layer, row.unit), abs=1e-3)
    row = estimated.loc[estimated.effect.abs().idxmax()]
    assert row.baseline + row.effect == pytest.approx(margin(row.layer, row.unit), abs=0.2 * abs(row.effect))


def test_causal_tracing_through_the_relations_of_a_dat(dat):
    names = recipe("Tracing through a DAT's relations", dat)
    result = names["result"]
    rows = names["rows"]
    corrupt = names["noise"]
    noise = hook_loop.noise_of(dat, corrupt, rows)
    checked = 0
    for cell in result.table.query("variant != 'baseline'").itertuples():
        restore = interp.edits.Restore(At("relations", cell.layer, positions=cell.position))
        for number, row in enumerate(rows[:4]):
            ids = dat.to_tokens(row["prompt"])[0].tolist()
            right, _, wrong = dat.to_tokens(row["correct"] + "^" + row["wrong"])[0].tolist()
            named = {"example": list(range(5))}
            logits = hook_loop.edited_logits(
                dat, [ids], [corrupt, restore], number, len(ids), named, None, None, lambda _: noise
            )[-1]
            margin = by_prompt(result, layer=cell.layer, position=cell.position)[number]
            assert margin == pytest.approx(float(logits[right] - logits[wrong]), abs=1e-3)
            checked += 1
    assert checked == 3 * len(ids) * 4
    assert result.table.effect.abs().max() > 1
