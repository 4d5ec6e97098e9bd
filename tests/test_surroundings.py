"""Nothing around a call changes its numbers unseen: each thing holds, or is refused or reported by name."""

import contextlib
import copy

import numpy as np
import oracles
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from torch import nn
from torch.testing import assert_close

import interp
from interp import InterpError
from interp.edits import At, Zero
from interp.models.nn.sites import Site
from interp.precision import standard_arithmetic

TEXT = "la^li^la\nbo^bu^"
PROMPTS = pd.DataFrame({"prompt": [TEXT, "li^la^la\nbo^bu^"], "correct": ["bo", "bu"], "wrong": ["bu", "bo"]})


@pytest.fixture
def model():
    return interp.load("dat-tiny", device="cpu")


@torch.no_grad()
def margins(model):
    """Return one prompt's margin from a call of the model, from a run with a cache, and from an analysis."""
    ids = [model.to_single_token(answer) for answer in ("bo", "bu")]

    def margin(logits):
        return -float(logits[0, -1, ids].diff())

    called = margin(model(TEXT))
    cached = margin(model.run_with_cache(TEXT)[0])
    return called, cached, interp.evaluate(model, data=PROMPTS[:1]).table.margin[0]


def test_a_torch_hook_on_any_module_holds_everywhere_or_is_refused(model):
    plain = margins(model)[0]
    refused = []
    calls = []

    def distort(module, inputs, output):
        calls.append(1)
        return output.tanh() - 0.5

    for name, module in model.named_modules():
        if isinstance(module, Site) or name.startswith(("blocks.1", "blocks.2")):
            continue
        with module.register_forward_hook(distort):
            calls.clear()
            try:
                called, *others = margins(model)
            except InterpError as error:
                if (name or "the model itself") in str(error):
                    refused.append(name)
                assert refused[-1] == name
                continue
        assert calls, name
        assert called != plain, name
        assert others == pytest.approx([called] * 2, abs=1e-3), name
    never_called = [
        "blocks",
        "blocks.0.attn",
        "blocks.0.attn.sensory",
        "blocks.0.attn.relational",
        "blocks.0.attn.relations",
    ]
    assert refused == ["", *never_called, "ln_final", "unembed"]


def test_a_hook_on_the_output_may_read_but_not_edit(model):
    plain = margins(model)
    seen = []
    with model.unembed.register_forward_hook(lambda _, inputs, output: seen.append(output.shape)):
        assert margins(model) == pytest.approx(plain, abs=1e-4)
    assert set(seen) >= {(1, 10, 67)}
    with model.unembed.register_forward_hook(lambda _, inputs, output: output.neg_()):
        for call in (interp.generate, interp.explore):
            with pytest.raises(InterpError, match="A hook on unembed"):
                call(model, TEXT)
    vision = interp.load("dat-vision-tiny")
    negated = vision.unembed.register_forward_hook(lambda _, inputs, output: -output)
    with negated, pytest.raises(InterpError, match="on unembed"):
        interp.evaluate(vision, prompts=2)
    with nn.modules.module.register_module_forward_hook(lambda *_: None), pytest.raises(InterpError, match="all of"):
        interp.evaluate(model, prompts=2)


def test_a_module_in_the_place_of_a_site_is_refused_with_a_pointer_to_apply(model):
    model.blocks[1].hook_resid_post = nn.Tanh()
    for call in (lambda: model(TEXT), lambda: interp.evaluate(model, prompts=2)):
        with pytest.raises(InterpError, match=r"blocks\.1\.hook_resid_post would never be called.*Apply"):
            call()


@pytest.mark.parametrize("change", ["mlp", "norm", "forward", "block", "attribute", "buffer"])
def test_a_changed_model_holds_in_an_analysis_and_makes_a_different_run(model, tmp_path, change):
    plain = margins(model)[0]
    block = model.blocks[1]
    interp.evaluate(model, data=PROMPTS, out=tmp_path)
    changes = {
        "mlp": lambda: setattr(block, "mlp", nn.Sequential(block.mlp, nn.Tanh())),
        "norm": lambda: setattr(block, "ln2", nn.Identity()),
        "forward": lambda: setattr(block.mlp.down, "forward", lambda x: x.cumsum(1)[..., :64]),
        "block": lambda: model.blocks.__setitem__(1, copy.deepcopy(model.blocks[2])),
        "attribute": lambda: setattr(block.attn, "scale", 0.01),
        "buffer": lambda: block.attn.rotary.bits.zero_(),
    }
    changes[change]()
    called, *others = margins(model)
    assert called != pytest.approx(plain, abs=1e-3)
    assert others == pytest.approx([called] * 2, abs=1e-3)
    with pytest.raises(InterpError, match="which cannot be compared"):
        interp.evaluate(model, data=PROMPTS, out=tmp_path)
    if change in ("mlp", "block"):
        for edit in (
            lambda: interp.sweep(model, [Zero(At("post", 1))]),
            lambda: model.add_hook("blocks.1.mlp.hook_post", id),
        ):
            with pytest.raises(InterpError, match=r"blocks\.1\.mlp\.hook_post is no longer there"):
                edit()


def test_a_changed_model_is_not_copied_without_its_changes(tmp_path):
    model = interp.load("transformer-tiny", device="cpu")
    with model.hooks([("hook_embed", lambda x, hook: x)]), pytest.raises(InterpError, match="attached hooks"):
        interp.add_graph_filter(model)
    model.blocks[0].attn.scale = 2.0
    for duplicate in (lambda: model.save(tmp_path), lambda: interp.add_graph_filter(model)):
        with pytest.raises(InterpError, match="a changed attribute"):
            duplicate()


@pytest.mark.parametrize("name", oracles.ALL_MODELS[::4])
def test_a_model_as_it_was_loaded_has_no_alteration(name):
    assert interp.load(oracles.build(name), device="cpu").double().train().alterations == []


@contextlib.contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


def torchs_settings():
    precisions = torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision
    rounded = any(precision not in ("none", "ieee") for precision in precisions)
    return torch.is_autocast_enabled("cpu"), torch.get_default_dtype(), torch.get_default_device().type, rounded


SURROUNDINGS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "float64": lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "another device": lambda: torch.device("meta"),
    "rounded products": lambda: setting(torch.set_float32_matmul_precision, "medium", "highest"),
    "the same, by the newer switch": lambda: setting(
        lambda value: setattr(torch.backends.mkldnn.matmul, "fp32_precision", value), "bf16", "ieee"
    ),
}


@pytest.mark.parametrize("surrounding", SURROUNDINGS)
def test_torchs_global_settings_change_no_number_and_are_left_as_they_were(surrounding):
    seen = set()

    def metric(logits, rows):
        seen.add(torchs_settings())
        return logits[:, 0]

    def work():
        model = interp.load("dat-tiny", device="cpu")
        effects = interp.patch_heads(model, *PROMPTS.prompt, target=[3], answer=[4], method="gradient")
        return effects, interp.mediate(model, shots=2, pairs=12, metric=metric).tables["mediation_prompts"]

    with SURROUNDINGS[surrounding]():
        before = torchs_settings()
        effects, table = work()
        assert torchs_settings() == before
    assert seen == {torchs_settings()} != {before}
    usual_effects, usual_table = work()
    assert_close(effects, usual_effects, atol=0, rtol=0)
    assert_frame_equal(table, usual_table, check_exact=True)


SWITCHES = [
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.mkldnn.set_flags(_fp32_precision='bf16')",
    "backends.cuda.matmul.allow_tf32 = True",
    "set_float32_matmul_precision('medium')",
]


@pytest.mark.parametrize("switch", SWITCHES)
def test_after_a_call_torchs_switches_act_as_if_there_had_been_none(switch):
    backends = torch.backends

    def switched_off(call):
        """The products' precisions after the call, and as each switch above them is then turned off."""
        exec(f"torch.{switch}", {"torch": torch, "backends": backends})
        call()
        seen = []
        for off in ("pass", "backends.fp32_precision = 'ieee'", "backends.cudnn.fp32_precision = 'ieee'"):
            exec(off, {"backends": backends})
            seen.append((backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision))
        torch.set_float32_matmul_precision("highest")
        backends.mkldnn.set_flags(_fp32_precision="none")
        for level in (backends, backends.cudnn, backends.cuda.matmul, backends.mkldnn.matmul):
            level.fp32_precision = "none"
        return seen

    inside = []

    @standard_arithmetic()
    def note_the_settings():
        inside.append(torchs_settings())

    switched_off(lambda: None)  # from wherever earlier tests left them
    assert switched_off(note_the_settings) == switched_off(lambda: None)
    assert inside == [torchs_settings()]


def test_a_saved_table_of_pairs_is_patched_where_it_says(dat, tmp_path):
    first = interp.mediate(dat, stage="abstraction", shots=2, pairs=12, out=tmp_path)
    for pairs in (first.tables["mediation_pairs"], tmp_path / "mediation_pairs.csv"):
        assert interp.mediate(dat, data=pairs).table.effect.tolist() == pytest.approx(first.table.effect, abs=1e-3)


def test_a_tensor_of_positions_is_one_for_each_pair_or_is_refused(dat):
    texts = list(PROMPTS.prompt)
    donors = dat.to_tokens(texts * 2)[:3]
    recipients = dat.to_tokens(texts[::-1] * 2)[:3]

    def effects(positions, rows=slice(None)):
        ids = {"target": recipients[rows, -2], "answer": recipients[rows, -4]}
        return interp.patch_heads(dat, donors[rows], recipients[rows], positions, **ids)

    by_pair = torch.tensor([4, -1, 2])
    singly = torch.cat([effects(int(position), slice(row, row + 1)) for row, position in enumerate(by_pair)])
    assert_close(effects(by_pair[:, None]), singly, atol=1e-4, rtol=0)
    with pytest.raises(InterpError, match=r"two ways.*positions\[:, None\]"):
        effects(by_pair)
    assert_close(effects(torch.arange(1, 9, 2)), effects([1, 3, 5, 7]))
    with pytest.raises(InterpError, match="two ways"):
        effects(torch.arange(2, 8, 2))


def test_a_switch_that_is_given_as_text_is_not_taken_as_true(dat):
    assert interp.mediate(dat, shots=2, pairs=12, unfiltered="no").manifest["arguments"]["unfiltered"] is False
    with pytest.raises(InterpError, match="unfiltered must be True or False"):
        interp.mediate(dat, unfiltered="maybe")


def test_a_rule_that_starts_with_an_underscore_is_in_the_legend(dat):
    result = interp.evaluate(dat, data=PROMPTS.assign(rule=["_x", "y"]))
    (legend,) = result.figures["outcomes"].matplotlib().legends
    assert {"_x", "y"} <= {text.get_text() for text in legend.get_texts()}


def test_a_small_p_is_never_printed_as_zero():
    table = pd.DataFrame({"effect": 0.004, "p_fwer": [0.0046, 0.0002, 0.5, np.nan], "pairs": 0.5})
    latex = interp.Result({"t": table}, {}).to_latex()
    cells = [row.split(" & ")[:2] for row in latex.splitlines() if "0.50" in row]
    assert cells == [["0.00", p] for p in ("0.005", "$<$ 0.001", "0.500", "--")]
