"""Edits that name keys, read elsewhere or follow paths, and activations as outcomes, against a plain hook loop."""

import copy
import functools

import hook_loop
import numpy as np
import oracles
import pandas as pd
import pytest
import torch
from conftest import slow_except
from hook_loop import TOKENIZER, text_of
from test_sweep import KINDS, values
from test_sweep import hooked as native
from torch.testing import assert_close

import interp
from interp import InterpError
from interp.edits import Add, Apply, At, Block, Learn, Mean, Patch, Project, Restore, Scale, Set, Zero, each
from interp.engine.clean import CleanRuns
from interp.engine.core import Engine
from interp.metrics import Activation

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
BRIDGED = ["bridged gpt2", "bridged llama"]


@functools.cache
def hooked(kind):
    if kind not in BRIDGED:
        return native(kind)
    return interp.load(oracles.build(kind.split()[1]), device="cpu", native=False, tokenizer=TOKENIZER)


@functools.cache
def tuned(kind):
    """Give a model of the same shape, with slightly other weights."""
    other = copy.deepcopy(oracles.build(kind.split()[1]) if kind in BRIDGED else hooked(kind))
    generator = torch.Generator().manual_seed(1)
    for parameter in other.parameters():
        parameter.data += 0.03 * torch.randn(parameter.shape, generator=generator)
    return interp.load(other, device="cpu", native=False, tokenizer=TOKENIZER) if kind in BRIDGED else other


class Rows:
    """Random prompts and donors, all of their own lengths, with a span and a position in each."""

    def __init__(self, rng, lengths=(7, 9, 7, 10), span_sizes=(2, 2, 1, 3)):
        self.prompts = [rng.integers(5, size=length).tolist() for length in lengths]
        self.donors = [rng.integers(5, size=rng.integers(7, 11)).tolist() for _ in lengths]
        self.named = [self._names(rng, size) for size in span_sizes]
        self.donor_named = [self._names(rng, size) for size in span_sizes]
        columns = {"prompt": map(text_of, self.prompts), "donor": map(text_of, self.donors)}
        for prefix, named in (("", self.named), ("donor_", self.donor_named)):
            columns[f"{prefix}span_subject"] = [places["subject"] for places in named]
            columns[f"{prefix}at_verb"] = [places["verb"] for places in named]
        self.data = pd.DataFrame(columns).assign(correct_idx=5, incorrect_idx=6)

    @staticmethod
    def _names(rng, span_size):
        start = int(rng.integers(1, 3))
        return {"subject": list(range(start, start + span_size)), "verb": [5]}

    def hooks(self, model, row, variant):
        def donated(at, other=model, row=row):
            return hook_loop.read(other, [self.donors[row]], at, len(self.donors[row]), self.donor_named[row])

        def averaged(at):
            return hook_loop.mean_of(donated(at, row=row) for row in range(len(self.donors)))

        prompt = self.prompts[row]
        return hook_loop.hooks_of(model, [prompt], variant, row, len(prompt), self.named[row], donated, averaged)

    @torch.no_grad()
    def margin(self, model, row, variant):
        logits = model.run_with_hooks(self.prompts[row], fwd_hooks=self.hooks(model, row, variant))[0, -1]
        return logits[5] - logits[6]

    def read(self, model, row, variant, at):
        prompt = self.prompts[row]
        return hook_loop.read(model, [prompt], at, len(prompt), self.named[row], self.hooks(model, row, variant))


def one_of(rng, choices):
    return choices[rng.integers(len(choices))]


def with_keys(rng, model):
    site = one_of(rng, ["pattern", "relations" if model.cfg.n_relations else "attn_scores"])
    layer = int(rng.integers(model.cfg.n_layers))
    units = one_of(rng, [None, 1, [1, 0]])
    at = At(site, layer, units, one_of(rng, ["final", "verb", [-1, "verb"]]), one_of(rng, ["subject", 1, [3, 0]]))
    edits = [Zero(at), Scale(at, 2), Patch(at), Add(at, 0.3), Apply(at, hook_loop.mix_by_row)]
    edits.append(Set(At(site, layer, units, "all", "verb"), 0.5))  # the early queries come before this key
    if at.keys != ("subject",):
        edits.append(Mean(at))
    if model.cfg.relational.score_activation == "softmax":
        edits += [Block(At("pattern", layer, units, at.positions, at.keys))] * 3
    return one_of(rng, edits)


def from_elsewhere(rng, model, other):
    site = one_of(rng, ["resid_post", "mlp_out", "z", "resid_pre"])
    layer, source_layer = rng.integers(model.cfg.n_layers, size=2).tolist()
    units, source_units = one_of(rng, [(None, None), (0, 1), ([1, 0], [0, 1])]) if site == "z" else (None, None)
    positions, source_positions = one_of(rng, [("final", "verb"), ("subject", "subject"), ([0, -2], ["verb", 1])])
    at = At(site, layer, units, positions)
    source = At(site, source_layer, source_units, source_positions)
    return one_of(rng, [Patch(at, source=source), Patch(at, model=other), Patch(at, source=source, model=other)])


def along_paths(rng, model):
    last = model.cfg.n_layers - 1
    positions = one_of(rng, ["final", "subject", "verb"])
    senders = [At("z", 0, 1, positions), At("mlp_out", 0, None, positions), At("embed", None, None, positions)]
    receivers = ["logits", At("q", last, 0), [At("mlp_in", 1), At("q", last, [1, 0], ["final", "verb"])]]
    if "attn.hook_k" in model.block_hooks:
        receivers += [At("k", 1), At("v", last, 1)]
    to = one_of(rng, receivers)
    return [Patch(senders[number], to=to) for number in rng.permutation(3)[: rng.integers(1, 3)]]


def random_variants(rng, kind, count):
    model = hooked(kind)
    variants = []
    for _ in range(count):
        parts = [[with_keys(rng, model)], [from_elsewhere(rng, model, tuned(kind))], along_paths(rng, model)]
        variants.append([edit for number in rng.permutation(3)[: rng.integers(1, 3)] for edit in parts[number]])
    return variants


def sweep_values(model, variants, rows, **options):
    return values(interp.sweep(model, dict(enumerate(variants)), data=rows.data, **options))


EVERY_KIND = slow_except([*KINDS, *BRIDGED], "plain", "gpt2", "bridged llama")


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_random_variants_equal_a_plain_hook_loop(kind):
    model = hooked(kind)
    rng = hook_loop.generator(kind)
    for base, memory in (([], None), ([Scale(At("mlp_out", 0, positions=[1, -2]), 2)], "1MB")):
        rows = Rows(rng)
        variants = random_variants(rng, kind, 9)
        swept = sweep_values(model, variants, rows, base=base or None, memory=memory)
        for number, variant in enumerate(variants, 1):
            expected = torch.stack([rows.margin(model, row, base + variant) for row in range(4)])
            assert_close(swept[number], expected, atol=2e-4, rtol=1e-4, msg=str(variant))
        assert ((swept[1:] - swept[0]).abs().amax(1) > 1e-3).float().mean() > 0.5


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_activations_under_random_variants_equal_a_plain_hook_loop(kind):
    model = hooked(kind)
    rng = hook_loop.generator(kind)
    rows = Rows(rng)
    variants = random_variants(rng, kind, 4)
    last = model.cfg.n_layers - 1
    direction = torch.tensor(rng.normal(size=model.cfg.d_model)).float()
    outcomes = [
        Activation(At("resid_post", last - 1, positions=["subject", -1]), direction),
        Activation(At("post", last, [3, 5], "final")),
        Activation(At("pattern", last, 1, [-1, -2], keys="subject")),
    ]
    swept = interp.sweep(model, dict(enumerate(variants)), data=rows.data, metric=outcomes).tables["sweep_prompts"]
    expected = []
    for outcome in outcomes:
        for variant in [[], *variants]:
            for row in range(4):
                read = rows.read(model, row, variant, outcome.at)
                expected.append(float((read if outcome.direction is None else read @ direction).mean()))
    assert swept.value.tolist() == pytest.approx(expected, abs=2e-4, rel=1e-4)
    assert swept.effect.abs().max() > 1e-3

    for edits in ([], variants[0]):
        by_layer = interp.activations(model, At("mlp_out"), edits=edits or None, pool="mean", data=rows.data)
        assert list(by_layer) == list(range(last + 1))
        for layer, pooled in by_layer.items():
            plain = [rows.read(model, row, edits, At("mlp_out", layer)).mean(0, keepdim=True) for row in range(4)]
            assert_close(pooled, torch.stack(plain), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["plain", "bridged gpt2"])
@pytest.mark.parametrize("metric", ["margin", Activation(At("post", -1, 2, "final"))], ids=str)
def test_an_estimate_is_the_slope_of_a_small_share_of_the_edit(kind, metric):
    model = hooked(kind)
    rows = Rows(hook_loop.generator(kind))
    keyed = At("pattern", 1, None, "final", "subject")
    edits = [
        Zero(keyed),
        Patch(At("z", 1, 0, "final"), source=At("z", 0, 1, "verb")),
        Patch(At("mlp_out", 0, positions="subject"), model=tuned(kind)),
    ]
    estimated = interp.sweep(model, edits, data=rows.data, metric=metric, method="gradient").table.effect[1:]
    ahead, behind = (
        interp.sweep(model, [edit.partly(share) for edit in edits], data=rows.data, metric=metric).table.effect[1:]
        for share in (0.01, -0.01)
    )
    assert estimated.tolist() == pytest.approx(((ahead - behind) / 0.02).tolist(), rel=0.03, abs=1e-3)
    assert estimated.abs().min() > 0


def test_an_estimate_of_a_block_or_a_path_is_near_its_effect():
    """Adding −1e9 to the scores gave an estimate of millions of nats."""
    data = Rows(hook_loop.generator("near")).data
    edits = [Block(At("pattern", 2, 0, "final", keys="subject")), Patch(At("z", 1, 0, "final"), to="logits")]
    exact, estimated, integrated = (
        interp.sweep(hooked("gpt2"), edits, data=data, method=method).table.effect[1:]
        for method in ("exact", "gradient", "integrated")
    )
    assert exact.abs().min() > 1e-4
    assert estimated.tolist() == pytest.approx(exact.tolist(), rel=0.5)
    assert integrated.tolist() == pytest.approx(exact.tolist(), rel=0.5)


def test_blocking_the_only_key_that_a_sharp_head_sees_moves_its_attention_to_the_next():
    model = hooked("gpt2")
    data = [text_of([1, 2, 3, 4])]
    scores = Set(At("attn_scores", 0, 0, "final"), [0.0, 500.0, 1000.0, 0.0])
    blocked = [scores, Block(At("pattern", 0, 0, "final", keys=2))]
    assert interp.activations(model, At("pattern", 0, 0, "final"), edits=blocked, data=data).tolist() == [
        [[[0, 1, 0, 0]]]
    ]


@pytest.mark.parametrize("n_positions", [1, 2])
def test_a_basis_can_run_across_units_and_positions(n_positions):
    model = hooked("gpt2")
    data = [text_of([1, 2, 3, 4]), text_of([4, 3, 3, 1, 2])]
    at = At("z", 1, [2, 0], [1, -1])
    before = interp.activations(model, at, data=data)
    direction = torch.randn(1, n_positions, *before.shape[2:], generator=torch.Generator().manual_seed(0))
    direction /= direction.norm()
    across = (2, 3) if n_positions == 1 else (1, 2, 3)
    expected = before - (before * direction).sum(across, keepdim=True) * direction
    assert_close(interp.activations(model, at, edits=Project(at, direction), data=data), expected)


def test_without_donors_a_source_is_read_in_the_prompt():
    model = hooked("gpt2")
    data = [text_of([1, 2, 3, 4]), text_of([4, 3, 3, 1, 2])]
    at = At("resid_post", 0, positions="final")
    source = At("resid_post", 1, positions=1)
    patched = interp.activations(model, at, edits=Patch(at, source=source, model=tuned("gpt2")), data=data)
    assert_close(patched, interp.activations(tuned("gpt2"), source, data=data))


def test_only_some_rows_need_a_donor_for_a_source_and_a_slip_in_the_columns_name_is_refused():
    model = hooked("gpt2")
    first, second, donor = map(text_of, [[1, 2, 3], [4, 3, 3, 1], [9, 8]])
    at = At("resid_post", 0, positions="final")
    patch = Patch(at, source=At("resid_post", 1, positions=1))
    patched = interp.activations(model, at, edits=patch, data=[{"prompt": first, "donor": donor}, {"prompt": second}])
    assert_close(patched, interp.activations(model, patch.source, data=[donor, second]))
    with pytest.raises(InterpError, match="'doner' may be meant"):
        interp.sweep(model, [patch], data=[{"prompt": first, "doner": donor}], metric="kl")


def test_a_patch_from_another_model_runs_that_model_once_for_each_prompt(monkeypatch):
    model = hooked("gpt2")
    other = tuned("gpt2")
    data = [text_of([first, 2, 3, 4, 5][: 3 + first % 3]) for first in range(12)]
    tokens_run = []
    compute = CleanRuns._compute

    def count(runs, new, n_known):
        if runs._model is other:
            tokens_run.append(len(new.positions))
        compute(runs, new, n_known)

    monkeypatch.setattr(CleanRuns, "_compute", count)
    monkeypatch.setattr("interp.engine.sweep._VARIANTS_PER_SHARD", 2)
    interp.sweep(model, each(Patch(At("z"), model=other), "layer", "unit"), data=data, metric="kl")
    assert sum(tokens_run) == sum(map(len, data))


def test_a_run_is_not_reused_after_the_other_model_has_changed(tmp_path):
    model = hooked("plain")
    other = copy.deepcopy(tuned("plain"))
    other.save(tmp_path / "other")
    patch = Patch(At("mlp_out", 0), model=tmp_path / "other")
    run = functools.partial(interp.sweep, model, [patch], data=[text_of([1, 2, 3])], metric="kl", out=tmp_path / "run")
    assert run().table.effect[1] > 1e-6
    model.save(tmp_path / "other", overwrite=True)
    with pytest.raises(InterpError, match="differs in"):
        run()
    assert run(overwrite=True).table.effect[1] == pytest.approx(0, abs=1e-6)


def test_a_grid_leaves_out_the_cells_that_cannot_exist():
    model = hooked("gpt2")
    data = [text_of([1, 2, 3])]

    def cells(grid):
        table = interp.sweep(model, grid, data=data, metric="kl").table[1:]
        return list(table[list(grid.axes)].itertuples(index=False, name=None))

    pairs = [(0, 0), (1, 0), (1, 1), (2, 0), (2, 1), (2, 2)]
    assert cells(each(Zero(At("pattern", 0)), "position", "key")) == pairs
    assert cells(each(Block(At("pattern", 0)), "position", "key")) == pairs[1:]
    path = Patch(At("z"), model=tuned("gpt2"), to=At("mlp_in", 1))
    assert cells(each(path, "layer")) == [(0,), (1,)]
    moved = Patch(At("resid_post", [0, 1], positions=-1), source=At("resid_post", [1, 2], positions=0))
    assert cells(each(moved, "layer", "source_layer")) == [(0, 1), (0, 2), (1, 1), (1, 2)]


def test_the_new_edits_can_be_written_in_toml(dat):
    pairs = {
        '{edit = "block", site = "pattern", layer = 1, positions = "final", keys = "third_items"}': Block(
            At("pattern", 1, None, "final", "third_items")
        ),
        '{edit = "patch", at = "z:1@final", source = "z:0@0", model = "dat-tiny-early", to = ["q:2:1"]}': Patch(
            At("z", 1, None, "final"), source=At("z", 0, None, 0), model="dat-tiny-early", to=At("q", 2, 1)
        ),
    }
    from_text = interp.sweep(dat, list(pairs), prompts=3, metric={"metric": "activation", "at": "post:2:7@final"})
    from_python = interp.sweep(dat, list(pairs.values()), prompts=3, metric=Activation("post:2:7@final"))
    pd.testing.assert_frame_equal(from_text.table, from_python.table)


FINAL = At("resid_post", 0, positions="final")
MISTAKES = {
    "widths differ": lambda: Patch(FINAL, model=hooked("plain")),
    "comes after its query": lambda: Zero(At("relations", 0, positions=0, keys=[1, 2])),
    "every key blocked": lambda: Block(At("pattern", 0, keys=0)),
    "position 1 with every key": lambda: [Block(At("pattern", 0, 1, 1, keys=0)), Block(At("pattern", 0, None, 1, 1))],
    "interp.fit": lambda: Add(FINAL, Learn()),
    "only a variant of interp.fit": lambda: Project(FINAL, Learn(2)),
    "no value for each key": lambda: Zero(At("z", 0, keys=1)),
    "must be pattern": lambda: Block(At("relations", 0, keys=1)),
    "partly blocked": lambda: Block(At("pattern", 0, None, -1, keys=1)).partly(0.5),
    "reads 2 positions and replaces 1": lambda: Patch(FINAL, source=At("resid_post", 1, positions=[0, 1])),
    "several layers": lambda: Patch(FINAL, source=At("resid_post", [1, 2], positions=0)),
    "numbers for each unit": lambda: Patch(FINAL, source=At("z", 0, 1, positions=0)),
    "none of its receivers comes after": lambda: Patch("1.0", to=At("q", 1)),
    "cannot receive": lambda: Patch("0.0", to="1.1"),
    "inside a head": lambda: Patch(At("q", 0), to="logits"),
    "share only some": lambda: [Patch("0.0", to=At("q", 2, [0, 1])), Patch("0.1", to=At("q", 2, 1))],
    "needs a patch with a source": lambda: each(Restore(FINAL), "source_layer"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_refused_before_any_work(message, dat, monkeypatch):
    monkeypatch.setattr(Engine, "run_batches", None)
    with pytest.raises(InterpError, match=message):
        interp.sweep(dat, {"mistake": MISTAKES[message]()}, stage="induction", pairs=2, unfiltered=True)


def test_a_model_with_another_tokenizer_is_refused(dat):
    other = copy.deepcopy(dat)
    other.tokenizer = TOKENIZER
    with pytest.raises(InterpError, match="tokenizers differ"):
        interp.sweep(dat, [Patch(FINAL, model=other)], prompts=2)


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        (Activation(FINAL), "Give a direction"),
        (Activation(FINAL, np.ones(3)), "must have the activation's width"),
        (Activation(At("pattern", 0, 1)), "takes keys"),
        (Activation(At("post", units=1)), "several layers"),
    ],
)
def test_an_activation_must_be_one_number(dat, outcome, message):
    with pytest.raises(InterpError, match=message):
        interp.sweep(dat, [Zero("0.0")], prompts=2, metric=outcome)
