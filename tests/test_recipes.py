"""The field's standard questions, as docs/recipes.md asks them, against plain hooks on the original modules."""

import contextlib
import functools
import re
from pathlib import Path

import hook_loop
import numpy as np
import oracles
import pandas as pd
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
    names = {"interp": interp, "pd": pd, "gpt2": model, "model": model} | vars(interp.edits)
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


def test_attention_knockout(gpt2, original):
    names = recipe("Attention knockout", gpt2)
    encode = gpt2.tokenizer.encode
    result = names["result"]
    for row, question in enumerate(names["questions"]):
        ids = encode(question["prompt"])
        subject = list(range(3, 3 + len(encode(" " + question["span_subject"]))))
        mask = torch.full((1, 1, len(ids), len(ids)), -torch.inf).triu(1)
        mask[0, 0, -1, subject] = -torch.inf

        def with_mask(_, arguments, options, mask=mask):
            return arguments, options | {"attention_mask": mask}

        for layer, window in {0: [0, 1, 2], 9: [7, 8, 9, 10, 11]}.items():
            with contextlib.ExitStack() as hooks:
                for blocked in window:
                    attention = original.transformer.h[blocked].attn
                    hooks.enter_context(attention.register_forward_pre_hook(with_mask, with_kwargs=True))
                expected = run(original, ids)[-1, encode(question["correct"])[0]]
            assert by_prompt(result, layer=layer)[row] == pytest.approx(expected, abs=1e-3)
    assert result.table.effect.min() < -1
    assert list(result.figure().panels[0].series[0].x) == list(range(12))


def test_patchscopes(gpt2, original):
    names = recipe("Patchscopes", gpt2)
    blocks = original.transformer.h
    encode = gpt2.tokenizer.encode
    result = names["result"]
    for source_layer, layer in ((1, 4), (8, 2)):
        expected = []
        for row in names["scopes"]:
            state = seen(original, encode(row["donor"]), blocks[source_layer])[-1]
            final = run(original, encode(row["prompt"]), [(blocks[layer], setting(state, -2))])[-1]
            expected.append(final[encode(row["correct"])[0]])
        assert by_prompt(result, source_layer=source_layer, layer=layer) == pytest.approx(expected, abs=1e-3)
    (panel,) = result.figure().panels
    assert (panel.y_label, panel.x_label, panel.values.shape) == ("source layer", "target layer", (12, 12))


@pytest.mark.usefixtures("gpt2")  # which skips the test where there is no hub
def test_what_fine_tuning_changed():
    names = recipe("What fine-tuning changed", None)
    base, tuned = (
        transformers.AutoModelForCausalLM.from_pretrained(names[name].origin.name, dtype=torch.float32).requires_grad_(
            False
        )
        for name in ("base", "tuned")
    )
    prompts = [names["base"].tokenizer.encode(text) for text in names["requests"]]
    assert len(set(map(len, prompts))) > 1
    expected = []
    for ids in prompts:
        output = seen(tuned, ids, tuned.model.layers[10].mlp)[-1]
        before = run(base, ids)[-1]
        after = run(base, ids, [(base.model.layers[10].mlp, setting(output, -1))])[-1]
        expected.append((np.exp(before) * (before - after)).sum())
    assert by_prompt(names["result"], layer=10) == pytest.approx(expected, abs=1e-4, rel=0.01)
    assert max(expected) > 1e-3


def test_a_learned_subspace(gpt2, original):
    names = recipe("A learned subspace", gpt2)
    block = original.transformer.h[3]
    encode = gpt2.tokenizer.encode
    result = names["result"]
    (edit,) = result.edits["layer 3"]
    (direction,) = edit.basis.float()
    held_out = [names["people"][row] for row in result.tables["sweep_data"].trial]
    assert any(len(encode(row["prompt"])) != len(encode(row["donor"])) for row in held_out)
    expected = []
    for row in held_out:
        ids = encode(row["prompt"])
        difference = seen(original, encode(row["donor"]), block)[-3] - seen(original, ids, block)[-3]
        final = run(original, ids, [(block, adding((difference @ direction) * direction, -3))])[-1]
        expected.append(final[encode(row["correct"])[0]] - final[encode(row["wrong"])[0]])
    assert by_prompt(result, variant="layer 3") == pytest.approx(expected, abs=1e-3)
    effects = result.table.query("layer == 3").groupby("fit").effect.min()
    assert effects["learned"] < -2
    assert min(effects["random"], effects["untrained"]) > -1


@pytest.mark.slow
@torch.no_grad()
def test_which_relations_carry_the_rule():
    names = recipe("Which relations carry the rule", None)
    result = names["result"]
    assert [panel.title for panel in result.figure().panels] == ["dat-abstract\nABA", "dat-abstract\nABB"]
    assert result.table.effect.min() < -1

    # The bundled model has no `dual-attention` module, so the same code is held to one with random weights.
    module = oracles.build("plain", vocab_size=names["abstract"].cfg.d_vocab)
    model = interp.load(module, device="cpu", tokenizer=names["abstract"].tokenizer)
    result = interp.sweep(model, names["pairs_of_tokens"], stage="abstraction", shots=2, pairs=2, unfiltered=True)
    attention = module.layers.blocks[0].dual_attn.relational_attention

    def margin(pair, text, activate):
        attention.rel_activation_ = activate
        logits = module(model.to_tokens(text))[0][0, -1]
        return float(logits[model.to_tokens(pair.correct)[0, 0]] - logits[model.to_tokens(pair.wrong)[0, 0]])

    del attention.rel_activation_  # which may be a module, and a function cannot replace one
    for pair in result.tables["sweep_data"].itertuples():
        donated = []
        margin(pair, pair.donor, lambda relations, donated=donated: donated.append(relations) or relations)
        for query, key in ((4, 0), (10, 8), (15, 12)):

            def patch(relations, cell=(0, slice(None), query, key), donated=donated):
                relations[cell] = donated[0][cell]
                return relations

            expected = margin(pair, pair.prompt, patch)
            assert by_prompt(result, position=query, key=key)[pair.trial] == pytest.approx(expected, abs=1e-5)
    assert result.table.query("position == 4 and key == 0").effect.abs().max() > 1e-4
