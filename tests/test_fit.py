"""Learned edits, against a plain PyTorch loop, and where the answer is known to be no."""

import hook_loop
import numpy as np
import oracles
import pandas as pd
import pytest
import torch
from hook_loop import text_of
from test_far_edits import hooked
from torch.testing import assert_close

import interp
from interp import InterpError
from interp.edits import Add, Apply, At, Learn, Patch, Project, Set, Zero, each
from interp.engine.core import Engine
from interp.metrics import Activation

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
QUICK = {"controls": 0, "untrained": False}


def random_rows(seed, count, lengths=(5, 6, 8)):
    rng = np.random.default_rng(seed)
    prompts = [rng.integers(40, size=lengths[row % len(lengths)]).tolist() for row in range(count)]
    donors = [rng.integers(40, size=len(prompt)).tolist() for prompt in prompts]
    columns = {"prompt": map(text_of, prompts), "donor": map(text_of, donors), "correct_idx": 5, "incorrect_idx": 6}
    return prompts, donors, pd.DataFrame(columns)


def learned_rows(result):
    return result.table.query("rule == 'all' and fit == 'learned' and variant != 'baseline'")


def run_with(module, ids, change):
    """Give the log-probabilities of a `transformers` GPT-2, while a function changes the output of its block 1."""
    with module.transformer.h[1].register_forward_hook(lambda _, __, output: change(output)):
        return module(torch.tensor([ids])).logits[0, -1].log_softmax(-1)


@pytest.mark.parametrize("kind", ["gpt2", "bridged gpt2"])
def test_a_vector_is_what_a_plain_loop_learns_and_is_scored_on_the_other_prompts(kind):
    module = oracles.build("gpt2").eval()
    prompts, _, data = random_rows(0, 12, lengths=[6])
    edit = Add(At("resid_post", 1), Learn())
    fitted = interp.fit(hooked(kind), {"vector": edit}, data=data, metric="logprob", steps=8, **QUICK)
    held_out = fitted.tables["sweep_data"].trial.tolist()
    fitting = [ids for row, ids in enumerate(prompts) if row not in held_out]
    assert len(held_out) == len(fitting) == 6

    seen = []
    for ids in fitting:
        run_with(module, ids, lambda output: seen.append(output.detach()[0]))
    typical_size = float(torch.cat(seen).square().mean(1).sqrt().median())
    vector = torch.zeros(module.config.n_embd, requires_grad=True)
    optimiser = torch.optim.Adam([vector], 0.1 * 0.25 * typical_size)
    for _ in range(8):
        loss = -sum(run_with(module, ids, lambda output: output + vector)[5] for ids in fitting)
        (vector.grad,) = torch.autograd.grad(loss, vector)
        optimiser.step()

    (learned,) = fitted.edits["vector"]
    assert_close(learned.value.float(), vector.detach(), atol=1e-3 * typical_size, rtol=0)
    expected = [run_with(module, prompts[row], lambda output: output + vector)[5].item() for row in held_out]
    scored = fitted.tables["sweep_prompts"].query("variant == 'vector'")
    assert scored.trial.tolist() == held_out
    assert scored.value.tolist() == pytest.approx(expected, abs=1e-3)


def test_a_fit_of_labels_that_mean_nothing_gains_nothing_on_held_out_prompts():
    _, _, data = random_rows(1, 80)
    is_swapped = np.random.default_rng(0).random(len(data)) < 0.5
    data = data.assign(correct_idx=5 + is_swapped, incorrect_idx=6 - is_swapped)
    model = hooked("gpt2")
    fitted = interp.fit(model, {"basis": Project(At("resid_post", 1), Learn(4))}, data=data, steps=60, **QUICK)
    seen = data.drop(fitted.tables["sweep_data"].trial)
    assert interp.sweep(model, fitted.edits, data=seen).table.significant[1], "it must have learned its own prompts"
    assert not learned_rows(fitted).significant.any()


def test_a_subspace_at_each_layer_beats_its_controls_and_is_saved(dat, tmp_path):
    patches = each(Patch(At("resid_post", [0, 1], positions="query"), basis=Learn(rank=1)), "layer")
    options = {"stage": "induction", "pairs": 24, "steps": 10, "controls": 2, "out": tmp_path / "run"}
    fitted = interp.fit(dat, patches, **options)
    effects = fitted.table.query("rule == 'all' and layer == 1").groupby("fit").effect
    assert effects.size().to_dict() == {"learned": 1, "random": 2, "untrained": 1}
    assert effects.min()["learned"] < -10
    assert effects.min()[["random", "untrained"]].min() > -2
    oracles.assert_legible(fitted.figure(), "single")

    edits = interp.open_run(tmp_path / "run").edits
    (saved,) = edits["layer 1"]
    assert_close(saved.basis, fitted.edits["layer 1"][0].basis, atol=1e-6, rtol=0)  # a file has seven digits
    assert list(edits) == ["layer 0", "layer 1"]
    again = interp.sweep(dat, edits, stage="induction", pairs=24).tables["sweep_prompts"]
    scored = fitted.tables["sweep_prompts"].query("fit == 'learned'").merge(again, on=["variant", "trial"])
    assert len(scored) == 3 * 12
    assert scored.value_x.tolist() == pytest.approx(scored.value_y.tolist(), abs=1e-3)


LAST = At("resid_post", 1, positions="final")


@pytest.mark.parametrize(
    ("edit", "options", "sign"),
    [
        (Add(LAST, Learn()), {}, 1),
        (Add(LAST, Learn()), {"goal": "lower"}, -1),
        (Set(At("post", [0, 1], [3, 4, 5]), Learn()), {"metric": "logprob"}, 1),
        (Add(At("resid_post", 0), Learn()), {"metric": "loss"}, -1),
        (Add(LAST, Learn()), {"metric": Activation(At("post", 2, 3, "final"))}, 1),
        (Patch(LAST, Learn(2)), {}, -1),
        (Patch(LAST, Learn(2)), {"toward_donor": True}, 1),
    ],
    ids=str,
)
def test_the_goal_follows_from_the_edit_and_the_metric(edit, options, sign):
    _, _, data = random_rows(2, 16, lengths=[5])
    model = hooked("gpt2")
    fitted = interp.fit(model, edit, data=data, steps=15, **options, **QUICK)
    scoring = {name: value for name, value in options.items() if name != "goal"}
    on_its_own_prompts = interp.sweep(model, fitted.edits, data=data.drop(fitted.tables["sweep_data"].trial), **scoring)
    assert sign * on_its_own_prompts.table.effect[1] > 0.01


def test_a_vector_can_be_learned_to_undo_another_edit():
    _, _, data = random_rows(3, 16)
    model = hooked("gpt2")
    harm = Add(At("resid_post", 1), hook_loop.generator("harm").normal(size=model.cfg.d_model))
    fitted = interp.fit(
        model, {"both": [harm, Add(At("resid_post", 1), Learn())]}, data=data, metric="kl", steps=30, **QUICK
    )
    assert fitted.edits["both"][0] == harm
    table = interp.sweep(model, {"harm": harm} | fitted.edits, data=data, metric="kl").table.set_index("variant")
    assert table.value["both"] < 0.5 * table.value["harm"]


def test_a_users_function_and_values_know_each_prompt_by_its_row_in_all_the_data():
    _, _, data = random_rows(4, 8)
    model = hooked("gpt2")
    base = Add(LAST, torch.zeros(8, model.cfg.d_model))
    fitted = interp.fit(
        model, Add(LAST, Learn()), base=base, data=data, metric=lambda logits, rows: 0 * logits[:, 0] + rows, steps=1
    )
    scored = fitted.tables["sweep_prompts"]
    assert scored.value.tolist() == scored.trial.tolist()
    assert scored.trial.max() > 3


def test_a_bridged_model_has_an_untrained_control():
    _, _, data = random_rows(5, 8, lengths=[5])
    table = interp.fit(hooked("bridged llama"), Add(LAST, Learn()), data=data, steps=3, controls=1).table
    baselines = table.groupby("fit").baseline.first()
    assert baselines["random"] == pytest.approx(baselines["learned"])
    assert baselines["untrained"] != pytest.approx(baselines["learned"], abs=1e-3)


def test_a_subspace_is_the_same_through_the_bridge():
    _, _, data = random_rows(6, 8, lengths=[5])
    native, bridged = (
        interp.subspace(hooked(kind), LAST, data=data, steps=3, controls=1).table.set_index("condition").effect
        for kind in ("gpt2", "bridged gpt2")
    )
    assert bridged["learned"] == pytest.approx(native["learned"], abs=1e-3)
    assert abs(native["learned"]) > 0.01


def test_a_fit_can_be_written_in_toml_and_run_over_a_grid(tmp_path):
    file = tmp_path / "fit.toml"
    file.write_text(
        'format_version = 2\nmodel = "dat-tiny"\nprompts = 4\nsteps = 2\nuntrained = false\n[vary]\nseed = [0, 1]\n'
        '[variants]\nvector = { edit = "add", at = "resid_post:1@final", value = { learn = 1 } }\n'
    )
    edits = interp.fit(file=file).edits
    alone = interp.fit("dat-tiny", {"vector": Add(LAST, Learn())}, prompts=4, steps=2, seed=1, **QUICK).edits
    assert list(edits) == ["seed 0, vector", "seed 1, vector"]
    assert edits["seed 1, vector"] == alone["vector"] != edits["seed 0, vector"]


@pytest.mark.parametrize(
    ("variant", "options", "message"),
    [
        (Zero(LAST), {}, "nothing to learn"),
        (Project(LAST, Learn(1000)), {}, "at least the rank 1000"),
        (Add(LAST, Learn()), {"base": Add(LAST, Learn())}, "only a variant of interp.fit"),
        ([Add(LAST, Learn()), Apply(LAST, lambda x, rows: x)], {}, "cannot be saved"),
        (Patch(LAST, Learn(), to="logits"), {}, "along its paths"),
        (Add(LAST, Learn()), {"data": ["la^li^"], "metric": "kl"}, "at least two independent"),
    ],
    ids=str,
)
def test_mistakes_are_refused_before_any_work(dat, variant, options, message, monkeypatch):
    monkeypatch.setattr(Engine, "run_batches", None)
    with pytest.raises(InterpError, match=message):
        interp.fit(dat, {"mistake": variant}, **options)
