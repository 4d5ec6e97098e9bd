"""Decoding with kept keys and values, against `transformers`, `dual-attention`, and running whole texts again."""

import contextlib
import functools

import families
import hook_loop
import numpy as np
import oracles
import pandas as pd
import pytest
import test_attention_kinds
import torch
from conftest import slow_except
from hook_loop import TOKENIZER, text_of

import interp
from interp.data.tables import read_table
from interp.edits import Add, Apply, At, Block, Mean, Noise, Patch, Restore, Scale, Set, Zero
from interp.engine.core import Engine
from interp.engine.decoding import cached, loop, plan
from interp.engine.decoding.choice import Dictation
from interp.engine.decoding.runs import Job, Run
from interp.engine.experiment import Experiment
from interp.engine.sweep import prepare
from interp.metrics import Generated
from interp.models.nn.kept import Kept
from interp.models.nn.kernels import linear

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")

N_NEW = 10  # twice the longest of the models' windows
PROMPTS = [oracles.random_tokens(length, seed=length, vocab=35).tolist() for length in (9, 3, 14, 9)]
PROMPTS[3] = PROMPTS[3][::-1]
VECTOR = torch.linspace(-3, 3, 32)


def length(texts, rows):
    return [len(text) for text in texts]


def texts_of(model, variants, data, **options):
    """Give each variant's texts, in the order of the rows."""
    result = interp.sweep(model, variants, data=data, metric=Generated(length, N_NEW), progress=False, **options)
    return result.tables["sweep_texts"].groupby("variant", sort=False).text.agg(list).to_dict()


@contextlib.contextmanager
def steering(block, vector, first, last=None):
    """Add to a block's output at the positions from `first` to before `last`, while `transformers` generates."""
    n_seen = 0

    def add(_module, _inputs, output):
        nonlocal n_seen
        residual = output if isinstance(output, torch.Tensor) else output[0]
        positions = torch.arange(n_seen, n_seen + residual.shape[1])
        n_seen += residual.shape[1]
        residual[:, (positions >= first) & (positions < (last or 1000))] += vector

    with block.register_forward_hook(add):
        yield


def assert_texts_are_those_of_transformers(module, model, blocks):
    tokenizer = model.tokenizer
    ends = sorted({*model.end_tokens, tokenizer.eos_token_id})
    spans = {
        "all": lambda n: (0, None),
        "prompt": lambda n: (0, n),
        "continuation": lambda n: (n, None),
        "final,continuation": lambda n: (n - 1, None),
        "1": lambda n: (1, 2),
    }
    places = zip((1, 0, 0, 1, 0), spans, strict=True)
    variants = {f"{layer} {name}": Add(At("resid_post", layer, positions=name), VECTOR) for layer, name in places}
    words = [tokenizer.convert_ids_to_tokens(ids) for ids in PROMPTS[:2]]
    data = ["".join(prompt) if len(prompt[0]) == 1 else "^".join(prompt) for prompt in words]

    def theirs(name):
        texts = []
        for prompt in data:
            ids = tokenizer(prompt, return_tensors="pt").input_ids
            layer, _, positions = name.partition(" ")
            with contextlib.ExitStack() as hooks:
                if positions:
                    hooks.enter_context(steering(blocks[int(layer)], VECTOR, *spans[positions](ids.shape[1])))
                options = {"max_new_tokens": N_NEW, "do_sample": False, "eos_token_id": ends, "pad_token_id": ends[0]}
                new = module.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :]
            texts.append(tokenizer.decode([token for token in new.tolist() if token not in ends]))
        return texts

    ours = texts_of(model, variants, data)
    assert ours == {name: theirs(name) for name in ["baseline", *variants]}
    assert len(set(map(tuple, ours.values()))) > 3, "the edits must change the texts"


@pytest.mark.parametrize("name", slow_except(("gpt2", "mistral", "gemma2", "gemma3", "qwen3"), "gemma3"))
def test_greedy_texts_are_those_of_transformers_with_hooks(name):
    module = oracles.build(name)
    model = interp.load(module, tokenizer=TOKENIZER, device="cpu")
    blocks = module.base_model.h if name == "gpt2" else module.base_model.layers
    assert_texts_are_those_of_transformers(module, model, blocks)


@pytest.mark.parametrize("kind", slow_except(("phi3", "gptj", "bloom", "mixtral", "jamba"), "phi3"))
def test_so_are_those_of_a_bridged_model(kind):
    module = families.build(kind)
    model = interp.load(module, tokenizer=families.tokenizer(), device="cpu")
    assert not model.native
    assert model.shortcuts.decodes == (kind != "jamba")
    assert_texts_are_those_of_transformers(module, model, module.get_submodule(families.FAMILIES[kind][1]))


@pytest.mark.parametrize(
    "name", slow_except(oracles.DAT_OPTIONS, "plain", "grouped", "relative symbols", "positional symbols", "disrca")
)
def test_a_dat_writes_what_dual_attention_writes(name):
    module = oracles.build(name)
    model = interp.load(module, device="cpu")
    ids = oracles.random_tokens(3, 6)
    plain = module.generate(ids, N_NEW, top_k=1)[:, 6:]
    assert torch.equal(interp.generate(model, ids, max_new_tokens=N_NEW), plain)
    with module.layers.blocks[0].register_forward_hook(lambda _module, _inputs, output: output + VECTOR):
        steered = module.generate(ids, N_NEW, top_k=1)[:, 6:]
    assert not torch.equal(steered, plain)
    edit = Add(At("resid_post", 0), VECTOR)
    assert torch.equal(interp.generate(model, ids, max_new_tokens=N_NEW, edits=edit), steered)


@functools.cache
def hooked(kind):
    if kind in families.FAMILIES:
        module = families.build(kind, vocab_size=oracles.VOCAB)
    else:
        module = test_attention_kinds.build(kind) if kind in test_attention_kinds.KINDS else oracles.build(kind)
    model = interp.load(module, device="cpu")
    model.tokenizer = TOKENIZER
    return model


def random_pairs(rng, lengths):
    texts = [[text_of(rng.integers(40, size=size)) for size in lengths] for _ in range(2)]
    at_s2 = [int(rng.integers(1, size)) for size in lengths]
    return pd.DataFrame({"prompt": texts[0], "donor": texts[1], "at_S2": at_s2, "donor_at_S2": at_s2})


def assert_kept_keys_change_nothing(model, data, variants, base=(), memory=None):
    """Compare the loss of every token of random texts, which end at different steps, with that of whole reruns."""
    prompts, base_steps, steps = prepare(Experiment.alone(model), read_table(data, model), variants, base=base)
    job = Job(prompts, 5, [(), *steps], base_steps)
    rng = np.random.default_rng(0)
    runs = [Run(*run) for run in np.ndindex(len(prompts), len(job.variants), 2)]
    dictation = Dictation({run: tuple(rng.integers(40, size=rng.integers(2, 6)).tolist()) for run in runs})
    engine = Engine(model, memory)
    assert all(batch.is_cached for batch in plan.plan_batches(model, job, runs, engine.budget))
    losses = loop.decode(engine, job, runs, dictation)
    with torch.no_grad():
        expected = loop._decode_batch(Engine(model), job, plan.Batch(runs, is_cached=False), dictation)
    for run in runs:
        assert losses[run] == pytest.approx(expected[run], abs=2e-4), [step.edit for step in job.steps(run.variant)]


def by_row(x, rows):
    """Keep zeros, or in a whole text's pattern the prompt would attend to the tokens that follow it."""
    return x.flip(2).tanh() * (1 + 0.3 * rows[:, None, None, None])


KINDS = ("grouped", "relu relations", "shared attention", "key widths", "gemma2", "olmo2")
KINDS += ("role-filler", "tied", "starcoder2")


@pytest.mark.parametrize("kind", slow_except(KINDS, "grouped"))
def test_random_edits_hold_as_they_do_in_whole_texts(kind):
    model = hooked(kind)
    rng = hook_loop.generator(kind)
    sites = hook_loop.sites_of(model, [PROMPTS[:1]])
    positions = ["all", "prompt", "continuation", ["final", "continuation"], ["S2", "continuation"], "S2", -2]

    def draw(with_base):
        edits = hook_loop.random_variant(rng, model, sites, positions, 4, one_length=True, with_base=with_base)
        # The function that was drawn mixes positions, and a step of decoding has only one.
        return [Apply(edit.at, by_row) if type(edit) is Apply else edit for edit in edits]

    data = random_pairs(rng, [6, 9, 6, 9])
    assert_kept_keys_change_nothing(model, data, [draw(False) for _ in range(6)])
    assert_kept_keys_change_nothing(model, data, [draw(True) for _ in range(3)], base=draw(False))


def test_keys_sources_and_other_models_hold_as_they_do_in_whole_texts():
    model = hooked("grouped")
    other = interp.load(oracles.build("grouped", activation="relu"), tokenizer=TOKENIZER, device="cpu")
    later = ["final", "continuation"]
    variants = [
        Block(At("pattern", 1, positions=later, keys="S2")),
        Block(At("pattern", 0, 5, positions="continuation", keys="prompt")),
        Zero(At("relations", 1, keys="S2")),
        Scale(At("relations", 0, positions=later, keys="continuation"), 3),
        Mean(At("relations", 1, positions=later, keys="S2")),
        Patch(At("relations", 0, positions=later, keys="S2")),
        Patch(At("mlp_out", 1), model=other),
        Patch(At("resid_post", 0, positions=later), source=At("resid_post", 1, positions=later)),
        Patch(At("resid_post", 0, positions="S2"), source=At("resid_post", 1, positions="final")),
    ]
    assert_kept_keys_change_nothing(model, random_pairs(np.random.default_rng(0), [6, 9, 6, 9]), variants)


def test_attention_stays_within_a_generated_document():
    plain = hooked("plain")
    model = interp.HookedModel(plain.whole_cfg.model_copy(update={"document_start": 7}))
    model.load_state_dict(plain.state_dict())
    model.tokenizer = TOKENIZER
    data = pd.DataFrame({"prompt": [text_of([1, 7, 2, 3]), text_of([4, 5])]})
    assert_kept_keys_change_nothing(model, data, [Scale(At("z", 0), size) for size in range(8)])


def test_a_feature_is_edited_at_generated_tokens():
    class Dictionary:
        weights = torch.randn(32, 8, generator=torch.Generator().manual_seed(0))

        def encode(self, x):
            return (x @ self.weights).relu()

        def decode(self, features):
            return features @ self.weights.T / 8

    model = hooked("plain").with_features(Dictionary(), At("resid_post", 0))
    variants = [Set(At("features", 0, 3), 9.0), Patch(At("features", 0, positions="continuation"))]
    assert_kept_keys_change_nothing(model, random_pairs(np.random.default_rng(0), [4, 7]), variants)


def test_a_patch_along_paths_and_a_graph_filter_run_whole_texts():
    prompt, donor = oracles.random_tokens(2, 1, 6)
    model = hooked("plain")
    # Nothing comes after the last layer's MLP, so its direct path to the logits is all that it does.
    patches = [Patch(At("mlp_out", 2), to="logits"), Patch(At("mlp_out", 2))]
    by_path, patched = (interp.generate(model, prompt, donor=donor, edits=patch) for patch in patches)
    assert torch.equal(by_path, patched)
    assert not torch.equal(patched, interp.generate(model, prompt))

    filtered = hooked("gfsa")
    expected = prompt
    for _ in range(4):
        expected = torch.cat([expected, filtered(expected)[:, -1:].argmax(-1)], dim=1)
    assert torch.equal(interp.generate(filtered, prompt, max_new_tokens=4), expected[:, 6:])


def test_random_edits_draw_anew_at_each_token():
    drawn = []

    def draw(x, rows):
        if len(x) == 1:  # a function that draws is then called again for each run, with that run's own numbers
            drawn.append(float(torch.rand(())))
        else:
            torch.rand(())
        return x

    ids = oracles.random_tokens(2, 4)
    interp.generate(hooked("plain"), ids, max_new_tokens=4, edits=Apply(At("z", 0, positions="continuation"), draw))
    assert len(set(drawn)) == len(drawn) == 2 * 3


def tokens_run(model, monkeypatch, work):
    """List how many tokens each pass puts through the first layer's MLP."""
    counts = []
    finish = type(model.blocks[0]).finish

    def counting(block, x, *others):
        if block is model.blocks[0]:
            counts.append(x.shape[:-1].numel())
        return finish(block, x, *others)

    with monkeypatch.context() as patched:
        patched.setattr(type(model.blocks[0]), "finish", counting)
        return counts, work()


def test_a_prompt_is_run_once_and_a_row_that_has_ended_leaves_the_batch(monkeypatch):
    model = interp.load(oracles.build("llama", eos_token_id=list(range(8))), tokenizer=TOKENIZER, device="cpu")
    variants = {size: Add(At("resid_pre", 0, positions="continuation"), size * VECTOR.roll(size)) for size in range(20)}
    data = [text_of(ids) for ids in PROMPTS]
    counts, texts = tokens_run(model, monkeypatch, lambda: texts_of(model, variants, data))
    lengths = np.array([len(text) for of_variant in texts.values() for text in of_variant])
    assert lengths.min() < N_NEW - 1, "some texts must end early"
    assert counts[0] <= sum(map(len, PROMPTS))
    assert counts[1:] == [(lengths >= step).sum() for step in range(1, N_NEW)]


def test_kept_keys_stay_within_the_budget_and_the_texts_do_not_depend_on_it(monkeypatch):
    model = hooked("llama")
    variants = {size: Add(At("resid_post", size % 2), size * VECTOR / 30) for size in range(60)}
    data = [text_of(ids) for ids in PROMPTS]
    sizes = []
    advance = Kept.advance

    def measuring(kept):
        sizes.append(sum(tensor.nbytes for tensor in [*kept._later.values(), *kept._shared.values()]))
        advance(kept)

    monkeypatch.setattr(Kept, "advance", measuring)
    at_once = texts_of(model, variants, data)
    assert max(sizes) > 2**21
    sizes.clear()
    assert texts_of(model, variants, data, memory="2MB") == at_once
    assert max(sizes) <= 2**20


def test_a_batch_that_runs_out_of_memory_is_split(monkeypatch):
    model = hooked("plain")
    variants = [Noise(At("resid_post", 0), 1.0), [Zero(At("z", 0)), Restore(At("resid_post", 1, positions="all"))]]
    data = [text_of(ids) for ids in PROMPTS]
    expected = texts_of(model, variants, data)
    advance = cached.Cached.advance

    def fail_above(most):
        def failing(decoder, continuations):
            if len(continuations) > most:
                raise MemoryError
            return advance(decoder, continuations)

        monkeypatch.setattr(cached.Cached, "advance", failing)

    fail_above(5)
    assert texts_of(model, variants, data) == expected
    fail_above(0)
    with pytest.raises(interp.InterpError, match="Out of memory with one text"):
        texts_of(model, variants, data)


@pytest.mark.parametrize("kernel", ["blas", "onednn"] if torch.backends.mkldnn.is_available() else ["blas"])
@torch.no_grad()
def test_a_few_rows_are_multiplied_as_many_are(kernel, monkeypatch):
    monkeypatch.setenv("INTERP_KERNEL", kernel)
    torch.manual_seed(0)
    x = torch.randn(4, 3, 256)[:, :1]
    weight = torch.randn(300, 256) / 16
    bias = torch.randn(300)
    for matrix in (weight, weight.T.contiguous().T, weight.bfloat16()):
        expected = torch.nn.functional.linear(x, matrix.float(), bias).relu()
        torch.testing.assert_close(linear(x, matrix, bias, "relu"), expected, atol=1e-4, rtol=0)
