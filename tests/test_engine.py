"""The engine gives what a plain hook loop gives, with less work."""

import gc
import weakref

import oracles
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import interp
from interp import InterpError
from interp.data.prompts import Prompt
from interp.edits import Add, At
from interp.engine import scoring
from interp.engine.core import Engine
from interp.engine.memory import MIB
from interp.models.devices import accelerators
from interp.models.nn.block import Block

DONOR = oracles.random_tokens(3, 9)
RECIPIENT = oracles.random_tokens(3, 9, seed=1)
TARGET = torch.tensor([1, 2, 3])
ANSWER = torch.tensor([4, 5, 6])


def hooked(name, **changes):
    return interp.load(oracles.build(name, **changes), device="cpu")


def patch(model, positions, **options):
    return interp.patch_heads(model, DONOR, RECIPIENT, positions, target=TARGET, answer=ANSWER, **options)


def loop(model, positions, **options):
    return oracles.patch_by_loop(model, DONOR, RECIPIENT, positions, TARGET, ANSWER, **options)


@pytest.fixture
def projected(monkeypatch):
    """Record the number of tokens in each batch that reaches a first block."""
    counts = []
    project = Block.project

    def counting(self, residual, *args, **kwargs):
        if self.name == "blocks.0":
            counts.append(residual.shape[0] * residual.shape[1])
        return project(self, residual, *args, **kwargs)

    monkeypatch.setattr(Block, "project", counting)
    return counts


@pytest.mark.parametrize("name", oracles.ALL_MODELS)
def test_patching_equals_a_hook_loop(name):
    model = hooked(name)
    for positions in ([-1], [2, 5], [0, 8], [6, 7, 8]):
        assert_close(patch(model, positions), loop(model, positions), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["plain", "relative symbols", "tanh relations"])
def test_patching_equals_a_hook_loop_across_query_blocks(name):
    model = hooked(name)
    donor = oracles.random_tokens(1, 290)
    recipient = oracles.random_tokens(1, 290, seed=1)
    for positions in ([150, 289], [20]):
        effects = interp.patch_heads(model, donor, recipient, positions, target=[1], answer=[2])
        expected = oracles.patch_by_loop(model, donor, recipient, positions, [1], [2])
        assert_close(effects, expected, atol=1e-5, rtol=1e-3)


def test_patching_real_gpt2_equals_hooks_on_transformers(gpt2):
    from transformers import AutoModelForCausalLM

    module = AutoModelForCausalLM.from_pretrained(gpt2.origin.name)
    donor = gpt2.to_tokens("is^of^of\nat^by^by\nit^on^")
    recipient = gpt2.to_tokens("of^is^of\nby^at^by\non^it^")
    target = recipient[:, -2]
    answer = recipient[:, -4]
    for positions in ([-1], [4, 10]):
        effects = interp.patch_heads(gpt2, donor, recipient, positions, target=target, answer=answer)
        for layer, head in ((0, 1), (5, 5), (7, 11), (11, 10)):
            seen = []
            columns = slice(64 * head, 64 * head + 64)

            def record_then_patch(_, inputs, seen=seen, columns=columns, positions=positions):
                seen.append(inputs[0].clone())
                inputs[0][:, positions, columns] = seen[0][:, positions, columns]

            with module.transformer.h[layer].attn.c_proj.register_forward_pre_hook(record_then_patch):
                oracles.logits(module, donor)
                patched = oracles.margins(oracles.logits(module, recipient), target, answer)
            expected = patched - oracles.margins(oracles.logits(module, recipient), target, answer)
            assert_close(effects[:, layer, head], expected, atol=1e-3, rtol=0)


MODELS = {name: hooked(name) for name in ("gpt2", "plain", "post-norm", "softmax relations")}
# Few distinct tokens, so that prompts often share prefixes, repeat, and are prefixes of each other.
PROMPTS = st.lists(st.lists(st.integers(0, 2), min_size=3, max_size=6).map(tuple), min_size=1, max_size=6)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    name=st.sampled_from(list(MODELS)),
    calls=st.lists(PROMPTS, min_size=1, max_size=3),
    memory=st.sampled_from([30_000, 200_000, 64 * MIB]),
)
def test_remembered_runs_equal_each_prompt_run_alone(name, calls, memory):
    model = MODELS[name]
    engine = Engine(model, memory, reuse=memory)
    for prompts in calls:
        logits = engine.measure(list(map(Prompt, prompts)), lambda residual, *_: model.read_logits(residual))
        assert_close(logits, torch.cat([model([prompt])[:, -1] for prompt in prompts]), atol=1e-4, rtol=0)


def top_tokens(engine, prompts):
    return engine.measure(list(map(Prompt, prompts)), scoring.top_token(engine))[:, 0]


@pytest.mark.parametrize("name", ["gpt2", "plain", "softmax relations"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_gradient_estimate_is_the_slope(name, mode):
    module = oracles.build(name)
    precise = interp.load(module, device="cpu", dtype=torch.float64)
    slope = loop(precise, [2, 8], step=1e-6).float()
    with mode():
        model = interp.load(module, device="cpu").requires_grad_(mode is not torch.no_grad)
        assert_close(patch(model, [2, 8], method="gradient"), slope, atol=1e-4, rtol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_screening_makes_the_largest_heads_exact():
    model = hooked("gpt2", n_layer=4, n_head=8)
    exact, gradient, integrated, screened = (
        patch(model, [-1], method=method).flatten(1) for method in ("exact", "gradient", "integrated", "screen")
    )
    largest = exact.mean(0).abs().topk(10).indices
    assert (exact - gradient)[:, largest].abs().max() > 1e-2

    def screen_agrees_with(effects):
        return (screened - effects).abs().amax(0) < 1e-5

    is_exact = screen_agrees_with(exact)
    is_gradient = screen_agrees_with(gradient)
    is_integrated = screen_agrees_with(integrated)
    assert is_exact[largest].all()
    assert not is_exact.all()
    assert (is_exact | is_gradient).all() or (is_exact | is_integrated).all()


def test_attached_hooks_apply_and_see_whole_sequences():
    model = hooked("plain")
    shapes = set()

    def halve_one_position(output, hook):
        shapes.add(tuple(output.shape))
        output[:, 3] *= 0.5

    unhooked = patch(model, [-1])
    with model.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", halve_one_position)]):
        effects = patch(model, [-1])
        assert_close(effects, loop(model, [-1]), atol=1e-4, rtol=0)
    assert shapes == {(3, 9, 32)}
    assert (effects - unhooked).abs().max() > 1e-3


def test_nothing_is_remembered_across_a_change_of_weights():
    model = hooked("plain")
    patch(model, [-1])
    model.blocks[0].mlp.up.weight.data.mul_(3)
    assert_close(patch(model, [-1]), loop(model, [-1]), atol=1e-4, rtol=0)


def test_a_shared_prefix_is_computed_once_and_clean_runs_are_reused(projected):
    model = MODELS["plain"]
    engine = Engine(model, reuse=64 * MIB)
    stem = tuple(range(10))
    top_tokens(engine, [(*stem, 1, 2), (*stem, 2, 1), (*stem, 1, 2)])
    top_tokens(engine, [(*stem, 2, 1), stem])
    top_tokens(engine, [(*stem, 2, 1, 7)])
    assert projected == [10 + 2 + 2, 1]


def test_donors_and_recipients_share_their_prefixes_and_directions(projected):
    first = [*range(10), 1, 2]
    second = [*range(10), 2, 1]
    interp.patch_heads(MODELS["plain"], [first, second], [second, first], target=[1, 2], answer=[2, 1])
    assert projected == [10 + 2 + 2]


def test_the_latest_batch_is_reused_even_when_nothing_more_can_be_kept(projected):
    engine = Engine(MODELS["plain"], MIB)
    for seed in range(12):
        rows = oracles.random_tokens(3, 9, seed=seed).tolist()
        prompts = [(seed * 3 + number, *tokens) for number, tokens in enumerate(rows)]
        first = top_tokens(engine, prompts)
        again = top_tokens(engine, prompts)
        assert first.tolist() == again.tolist() == engine.model(prompts)[:, -1].argmax(-1).tolist()
    assert projected == [30, 30] * 12, "once by the engine, and once by the check"


def test_batches_follow_the_budget_and_not_the_number_of_prompts(projected):
    largest = {}
    for memory, pairs in (("1MB", 100), ("1MB", 1000), ("4MB", 1000)):
        tokens = oracles.random_tokens(2, pairs, 9)
        projected.clear()
        interp.patch_heads(MODELS["gpt2"], *tokens, target=tokens[0, :, 0], answer=tokens[1, :, 0], memory=memory)
        largest[memory, pairs] = max(projected)
    assert largest["1MB", 1000] <= 1.2 * largest["1MB", 100] < largest["4MB", 1000] / 2


def test_running_out_of_memory_halves_the_batch_and_goes_on(monkeypatch):
    model = MODELS["plain"]
    finish = Block.finish
    room = 20  # tokens
    expected = patch(model, [2, 5])

    def cramped(self, residual, *args):
        if residual[..., 0].numel() > room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return finish(self, residual, *args)

    monkeypatch.setattr(Block, "finish", cramped)
    assert_close(patch(model, [2, 5]), expected, atol=1e-5, rtol=0)
    room = 0
    with pytest.raises(InterpError, match="Out of memory with one prompt"):
        patch(model, [2, 5])


def test_clean_runs_are_freed_with_their_engine():
    engine = Engine(MODELS["plain"], reuse=MIB)
    top_tokens(engine, [(1, 2, 3)])
    clean = weakref.ref(engine._clean)
    gc.disable()
    try:
        del engine
        assert clean() is None
    finally:
        gc.enable()


def test_the_layer_loop_never_waits_for_the_device():
    class Waits(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            crossing = any(name in str(function) for name in ("_local_scalar_dense", "nonzero", "lift_fresh", "equal"))
            if crossing and args[0].dtype != torch.uint8:  # bytes are the CPU's own tables being reserved
                self.count += 1
            return function(*args, **(kwargs or {}))

    counts = []
    for model in (hooked("plain", n_layers=3), hooked("plain", n_layers=6)):
        with Waits() as waits:
            patch(model, [2, 5])
        counts.append(waits.count)
    assert 0 < counts[0] == counts[1]


def test_a_non_finite_metric_raises():
    model = hooked("plain")
    model.blocks[1].mlp.down.bias.data[0] = torch.inf
    with pytest.raises(InterpError, match="non-finite"):
        patch(model, [-1])
    with pytest.raises(InterpError, match="non-finite"):
        top_tokens(Engine(model), [(1, 2)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"positions": [9]}, "Position 9 is out of range.*0 to 8"),
        ({"positions": [-10]}, "Position -10 is out of range"),
        ({"positions": []}, "names no positions"),
        ({"positions": [1.5]}, "names no positions"),
        ({"donor": DONOR[:, :5]}, r"donor has shape \[3, 5\]"),
        ({"target": [1]}, "target has 1 ids for 3 pairs"),
        ({"answer": [1, 2, -3]}, "answer -3 is out of range"),
        ({"method": "fast"}, "exact, gradient, integrated, screen"),
        ({"memory": "lots"}, "like 512MB"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    arguments = {"donor": DONOR, "recipient": RECIPIENT, "target": TARGET, "answer": ANSWER} | changes
    with pytest.raises(InterpError, match=message):
        interp.patch_heads(MODELS["plain"], **arguments)


@pytest.mark.skipif(not accelerators(), reason="no GPU")
@pytest.mark.parametrize("name", ["gpt2", "plain", "relative symbols", "softmax relations"])
@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_a_gpu_patches_as_the_cpu_does(name, method):
    on_gpu = interp.load(oracles.build(name), device=accelerators()[0])
    assert_close(patch(on_gpu, [2, 8], method=method), patch(hooked(name), [2, 8], method=method), atol=1e-3, rtol=0)


@pytest.mark.skipif(not accelerators(), reason="no GPU")
def test_a_gpu_runs_the_study_as_the_cpu_does():
    on_gpu = interp.study(model="dat-tiny", prompts=20, pairs=12, device=accelerators()[0])
    on_cpu = interp.study(model="dat-tiny", prompts=20, pairs=12, device="cpu")
    for table, column in (("mediation", "effect"), ("routing", "contribution"), ("interventions", "margin")):
        expected = on_cpu.tables[table][column].to_numpy()
        assert on_gpu.tables[table][column].to_numpy() == pytest.approx(expected, abs=1e-3)


def test_accuracy_needs_every_logit_only_where_no_rival_is_seen_to_win(gpt2, monkeypatch):
    texts = ["The capital of France is", "One, two, three,", "She opened the"]
    answers = [" the", " four", " door"]
    data = [{"prompt": text, "correct": answer} for text, answer in zip(texts, answers, strict=True)]
    torch.manual_seed(0)
    vectors = torch.randn(24, 768) * torch.linspace(0, 12, 24)[:, None]

    expected = []
    for text, answer in zip(texts, answers, strict=True):
        with torch.no_grad():
            residual = gpt2(text, stop_at_layer=12)[0, -1]
            top_tokens = gpt2.to_logits(residual + vectors).argmax(-1)
        expected.append(top_tokens == gpt2.to_tokens(answer, False)[0, 0])
    expected = torch.stack(expected).double()
    assert 0.2 < expected.mean() < 0.8

    unembedded = []
    read_logits = gpt2.read_logits
    monkeypatch.setattr(type(gpt2), "read_logits", lambda _, runs: unembedded.append(len(runs)) or read_logits(runs))
    variants = [Add(At("resid_post", 11, positions="final"), vector) for vector in vectors]
    table = interp.sweep(gpt2, variants, data=data, metric="accuracy", progress=False).table
    assert table.value[1:].tolist() == pytest.approx(expected.mean(0).tolist())
    assert sum(unembedded) < expected.numel()
