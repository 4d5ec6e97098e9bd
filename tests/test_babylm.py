"""Relational BabyLM folders, against a plain reference that is written from that model's equations."""

import itertools
import json

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from torch.testing import assert_close
from transformers import PreTrainedTokenizerFast

import interp
from interp import InterpError
from interp.data.analogies import Words
from interp.data.patterns import Patterns
from interp.data.sampler import Sampler
from interp.data.tables import read_table

WIDTH = 32
HEAD = 8
END = 2
# The keys and, but for the sizes, the values of the authors' two submitted models.
CONFIG = {
    "model_type": "dat",
    "architectures": ["DatModel", "DatForCausalLM"],
    "dtype": "float32",
    "auto_map": {"AutoConfig": "configuration_dat.DatConfig", "AutoModelForCausalLM": "modeling_dat.DatForCausalLM"},
    "vocab_size": 40,
    "hidden_dim": WIDTH,
    "n_heads_sa": 2,
    "n_heads_ra": 2,
    "n_layers": 2,
    "dff_factor": 4,
    "max_seq_len": 20,
    "max_position_embeddings": 20,
    "max_rel_pos": 6,
    "pe_type": "rope",
    "rope_theta": 10000.0,
    "bos_token_id": 1,
    "eos_token_id": END,
    "pad_token_id": 3,
    "sequence_boundary_policy": "document_boundary",
    "ffn_activation": "swiglu",
    "ffn_hidden_dim_mode": "dff_factor",
    "norm_first": True,
    "norm_type": "layernorm",
    "ra_type": "ra",
    "ra_n_relations": 4,
    "ra_rel_activation": "identity",
    "ra_symmetric_rels": False,
    "symbol_retrieval": "relative",
    "relative_symbols_rope": True,
    "symbol_dim": None,
    "n_symbols": None,
    "use_bias_ffn": True,
    "use_bias_out": False,
    "use_bias_qkv": False,
    "tie_lm_head": False,
    "dropout": 0.1,
    "init_range": 0.15,
    "init_scheme": "normal_0_02_scaled_projection",
    "tie_word_embeddings": False,
    "relsymbolic_dropout": 0.0,
    "symbolic_use_bias": False,
    "positional_symbols_sinusoidal": False,
}
KINDS = {"ra": {}, "rca": {"ra_type": "rca", "ra_n_relations": None}}


def block_shapes(kind):
    """Return the shape of each weight in one block, by name."""
    shapes = {}
    for norm in ("norm1", "norm2"):
        shapes[f"{norm}.weight"] = (WIDTH,)
        shapes[f"{norm}.bias"] = (WIDTH,)
    for stream in ("sensory", "relational"):
        for part in "qkv":
            shapes[f"{stream}_attention.{part}_proj.weight"] = (16, WIDTH)
        shapes[f"{stream}_attention.o_proj.weight"] = (16, 16)
    for name, shape in (("gate", (128, WIDTH)), ("up", (128, WIDTH)), ("down", (WIDTH, 128))):
        shapes[f"feed_forward.w_{name}.weight"] = shape
        shapes[f"feed_forward.w_{name}.bias"] = shape[:1]
    if kind == "ra":
        shapes["relational_attention.wq_rel.weight"] = (16, WIDTH)
        shapes["relational_attention.wk_rel.weight"] = (16, WIDTH)
        shapes["relational_attention.wr_proj"] = (2, HEAD, 4)
    return shapes


def saved(folder, **changes):
    config = CONFIG | changes
    generator = torch.Generator().manual_seed(0)
    shapes = dict.fromkeys(["token_embeddings.weight", "lm_head.weight"], (config["vocab_size"], WIDTH))
    shapes |= {f"final_norm.{kind}": (WIDTH,) for kind in ("weight", "bias")}
    for layer in range(2):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in block_shapes(config["ra_type"]).items()}
    weights = {name: 0.3 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    save_file({f"model.{name}": weight for name, weight in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "modeling_dat.py").write_text("raise SystemExit('The code in the folder was run.')")
    return weights


def angles(steps, width):
    return steps * 10000 ** (-torch.arange(0, width, 2) / width)


def turned(vectors):
    """Apply rotary positions to `vectors`, [position, 2 * HEAD], and return [position, head, HEAD]."""
    positions = torch.arange(len(vectors))[:, None, None]
    turns = torch.polar(torch.ones(()), angles(positions, HEAD))
    as_complex = torch.view_as_complex(vectors.view(len(vectors), 2, -1, 2))
    return torch.view_as_real(as_complex * turns).flatten(2)


def layer_norm(weights, name, inputs):
    return F.layer_norm(inputs, (WIDTH,), weights[f"{name}.weight"], weights[f"{name}.bias"])


def linear(weights, name, inputs):
    return F.linear(inputs, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def attend(weights, name, kind, tokens, normed):
    """Return one stream's z, [position, head, HEAD], a query at a time. `kind` is "sensory", "ra" or "rca"."""
    q = turned(linear(weights, f"{name}.q_proj", normed))
    k = turned(linear(weights, f"{name}.k_proj", normed))
    z = []
    for query in range(len(normed)):
        boundaries = [position for position in range(query + 1) if tokens[position] == END]
        keys = torch.arange(max(boundaries, default=0), query + 1)
        scores = (q[query] * k[keys]).sum(-1, keepdim=True) / HEAD**0.5
        pattern = scores if kind == "rca" else scores.softmax(0)
        if kind == "sensory":
            source = normed[keys]
        else:
            phases = angles((keys - query).clamp(min=-6)[:, None], WIDTH)
            source = torch.stack([phases.cos(), phases.sin()], -1).flatten(1)
        sent = linear(weights, f"{name}.v_proj", source).view(-1, 2, HEAD)
        if kind == "ra":
            relation_query = linear(weights, f"{name}.wq_rel", normed[query])
            relation_keys = linear(weights, f"{name}.wk_rel", normed[keys])
            relations = (relation_query * relation_keys).view(-1, 4, 4).sum(-1) / 2
            sent = sent + torch.einsum("kr,hdr->khd", relations, weights[f"{name}.wr_proj"])
        z.append((pattern * sent).sum(0))
    return torch.stack(z)


def reference(weights, kind, tokens, edit=lambda layer, z: z):
    """Return the logits of one prompt. `edit` takes the relational heads' outputs."""
    residual = weights["token_embeddings.weight"][tokens]
    for layer in range(2):
        block = f"layers.{layer}"
        normed = layer_norm(weights, f"{block}.norm1", residual)
        sensory_z = attend(weights, f"{block}.sensory_attention", "sensory", tokens, normed)
        relational_z = attend(weights, f"{block}.relational_attention", kind, tokens, normed)
        relational_z = edit(layer, relational_z)
        sensory_out = linear(weights, f"{block}.sensory_attention.o_proj", sensory_z.flatten(1))
        relational_out = linear(weights, f"{block}.relational_attention.o_proj", relational_z.flatten(1))
        residual = residual + torch.cat([sensory_out, relational_out], dim=1)

        normed = layer_norm(weights, f"{block}.norm2", residual)
        gate = F.silu(linear(weights, f"{block}.feed_forward.w_gate", normed))
        up = linear(weights, f"{block}.feed_forward.w_up", normed)
        residual = residual + linear(weights, f"{block}.feed_forward.w_down", gate * up)
    return linear(weights, "lm_head", layer_norm(weights, "final_norm", residual))


def patched_reference(weights, kind, tokens, donor, positions):
    """Return the logits of one prompt, with the donor's output of layer 0's second relational head at `positions`."""
    donor_z = {}

    def record(layer, z):
        donor_z[layer] = z
        return z

    def patch(layer, z):
        if layer == 0:
            z[positions, 1] = donor_z[0][positions, 1]
        return z

    reference(weights, kind, donor, record)
    return reference(weights, kind, tokens, patch)


@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_patches_follow_the_equations_within_and_across_documents(kind, tmp_path):
    weights = saved(tmp_path, **KINDS[kind])
    model = interp.load(tmp_path)
    tokens = torch.randint(4, 40, (3, 14), generator=torch.Generator().manual_seed(1))
    tokens[1, 5] = tokens[2, 0] = tokens[2, 11] = END
    tokens[1, :4] = tokens[0, :4]
    assert model.native
    expected = torch.stack([reference(weights, kind, row) for row in tokens])
    assert_close(model(tokens), expected, atol=1e-4, rtol=0)
    reloaded = interp.load(model.save(tmp_path / "again"))
    assert_close(reloaded(tokens), model(tokens))

    donors = tokens.roll(1, 0)
    effects = interp.patch_heads(model, donors, tokens, [8, 12], target=[5] * 3, answer=[6] * 3)[:, 0, 3]
    for effect, donor, row in zip(effects, donors, tokens, strict=True):
        patched = patched_reference(weights, kind, row, donor, [8, 12])
        change = (patched - reference(weights, kind, row))[-1]
        assert_close(effect, change[5] - change[6], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"symbol_retrieval": "relsymbolic"}, "relative symbols"),
        ({"rope_theta": 500}, "rope_theta"),
        ({"loops": 2}, "loops"),
    ],
)
def test_a_setting_that_we_do_not_follow_is_refused(changes, message, tmp_path):
    saved(tmp_path, **changes)
    with pytest.raises(InterpError, match=message):
        interp.load(tmp_path)


SYLLABLES = ["".join(letters) for letters in itertools.product("bdfghklmnprstvwz", "aiou")]


def described_tokenizer():
    """Return a byte-level BPE that puts a space before a text and after each newline, which its decoder strips."""
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.Prepend(" "), normalizers.Replace(Regex("\n"), "\n ")])
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    stripping = [decoders.Strip(" ", 1, 0), decoders.Replace("\n ", "\n")]
    backend.decoder = decoders.Sequence([decoders.ByteLevel(), *stripping])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    trainer = trainers.BpeTrainer(
        special_tokens=["<unk>", "<s>", "</s>", "<pad>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([f"{word}^{word}" for word in [*SYLLABLES, "the", "in", "é"]], trainer)
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **names)


@pytest.fixture(scope="module")
def baby(tmp_path_factory):
    folder = tmp_path_factory.mktemp("babylm")
    tokenizer = described_tokenizer()
    tokenizer.save_pretrained(folder)
    saved(folder, vocab_size=len(tokenizer), max_seq_len=128)
    return interp.load(folder, device="cpu")


@pytest.mark.parametrize("text", [" the", "the", " in", "in", "\n", " ", "^", "é", " é"])
def test_a_token_has_a_label_of_its_own_and_is_found_by_it(baby, text):
    piece = text.replace(" ", "Ġ").replace("\n", "Ċ").replace("é", "Ã©")
    token = baby.tokenizer.get_vocab()[piece]
    assert baby.to_single_token(text) == token
    assert baby.to_str_tokens([token]) == [text]


@pytest.mark.parametrize("bos", [None, False])
@pytest.mark.parametrize("items", [None, ["la", "li", " bo", "bu", "the", "in"]])
def test_every_item_is_the_token_with_a_space(baby, bos, items):
    tokenizer = baby.tokenizer
    sampler = Sampler(Patterns(["ABA", "ABB"], items=items), tokenizer, shots=2, seed=0, bos=bos)
    prompts = sampler.prompts(5)
    assert prompts
    for prompt in prompts:
        pieces = tokenizer.convert_ids_to_tokens([*prompt.ids, prompt.correct_id])
        if bos is None:
            assert pieces.pop(0) == "<s>"
        assert pieces[1::2] == ["^", "^", "Ċ", "^", "^", "Ċ", "^", "^"]
        assert all(piece.startswith("Ġ") for piece in pieces[::2])
        assert pieces[4::6] == (pieces[0::6] if prompt.rule == "ABA" else pieces[2::6])
        assert prompt.correct_id in sampler.item_ids
        typed = tokenizer.decode(prompt.ids, skip_special_tokens=True)
        assert tokenizer(typed, add_special_tokens=bos is None).input_ids == list(prompt.ids)


def test_a_word_that_starts_a_line_has_one_space(baby):
    task = Words({"next": dict(itertools.pairwise(SYLLABLES))})
    prompts = Sampler(task, baby.tokenizer, shots=2, seed=0).prompts(3)
    assert prompts
    for prompt in prompts:
        assert "Ġ" not in baby.tokenizer.convert_ids_to_tokens(prompt.ids)


@pytest.mark.filterwarnings("ignore::interp.InterpWarning")
def test_a_results_prompts_can_be_given_back(baby):
    drawn = interp.evaluate(baby, shots=2, prompts=3).tables["behaviour_prompts"]
    again = interp.evaluate(baby, data=drawn).tables["behaviour_prompts"]
    assert again.margin.tolist() == pytest.approx(drawn.margin.tolist(), abs=1e-4)


def test_an_answer_gains_no_space_from_the_tokenizer(baby):
    (row,) = read_table(pd.DataFrame({"prompt": ["la^ li^"], "correct": [" la\n"]}), baby)
    assert baby.tokenizer.convert_ids_to_tokens(row.correct[0]) == ["Ġla", "Ċ"]
    with pytest.raises(InterpError, match="merges with the end"):
        read_table(pd.DataFrame({"prompt": ["la l"], "correct": ["i"], "verbatim": ["yes"]}), baby)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::interp.InterpWarning")
def test_the_whole_study_runs(baby, tmp_path):
    result = interp.study(model=baby, shots=2, prompts=10, pairs=12, controls=2, unfiltered=True, out=tmp_path)
    assert result.table.claim.tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert set(result.tables["mediation"].stage) == {"abstraction", "induction", "retrieval"}
    assert (tmp_path / "report.html").is_file()
    row = result.tables["behaviour_prompts"].iloc[0]
    ids = baby.tokenizer(row.prompt.removeprefix("<s>")).input_ids
    logits = baby(torch.tensor([ids]))[0, -1].detach()
    vocabulary = baby.tokenizer.get_vocab()
    correct = vocabulary[row.correct.replace(" ", "Ġ")]
    wrong = vocabulary[row.wrong.replace(" ", "Ġ")]
    assert row.margin == pytest.approx(float(logits[correct] - logits[wrong]), abs=1e-4)
