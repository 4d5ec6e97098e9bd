"""Our models compute what their authors' code computes."""

import oracles
import pytest
import torch
from conftest import GPT2
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import interp
from interp.errors import UnavailableError
from interp.models.loading.checkpoint import Checkpoint
from interp.models.loading.families import dual_attention
from interp.models.nn import kernels
from interp.models.nn.attention import Attention


@pytest.mark.parametrize("name", oracles.ALL_MODELS)
def test_logits_match_from_every_source(name, tmp_path):
    module = oracles.build(name)
    tokens = oracles.random_tokens(3, 11)
    expected = oracles.logits(module, tokens)
    module.save_pretrained(tmp_path)
    sources = [module, tmp_path]
    if name in oracles.PACKAGE_MODELS:
        compiled = {f"_orig_mod.{key}": value for key, value in module.state_dict().items()}
        torch.save({"model": compiled, "config": oracles.arguments(name), "step": 5}, tmp_path / "last.pt")
        sources.append(tmp_path / "last.pt")
    for source in sources:
        model = interp.load(source, device="cpu")
        assert model.n_parameters == sum(parameter.numel() for parameter in module.parameters())
        assert_close(model(tokens), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", oracles.ALL_MODELS)
def test_blocked_and_hooked_attention_both_match_on_long_prompts(name):
    module = oracles.build(name)
    tokens = oracles.random_tokens(2, 270)
    model = interp.load(module, device="cpu")
    expected = oracles.logits(module, tokens)
    with torch.no_grad():
        assert_close(model(tokens), expected, atol=1e-4, rtol=0)
        assert_close(model.run_with_cache(tokens)[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["plain", "tanh relations", "relative symbols"])
def test_gradients_match_through_blocked_attention(name):
    module = oracles.build(name)
    tokens = oracles.random_tokens(1, 270)
    model = interp.load(module, device="cpu")
    module(tokens)[0].square().mean().backward()
    model(tokens).square().mean().backward()
    assert_close(model.embed.weight.grad, module.layers.final_out.weight.grad, atol=1e-5, rtol=1e-3)
    theirs = module.layers.blocks[0].dual_attn.relational_attention
    assert_close(model.blocks[0].attn.relations.k.weight.grad, theirs.wk_rel.weight.grad, atol=1e-6, rtol=1e-3)


def test_relations_patterns_and_symbols_are_the_packages():
    module = oracles.build("many relations")
    tokens = oracles.random_tokens(2, 9)
    _, cache = interp.load(module, device="cpu").run_with_cache(tokens)
    seen = {}
    module.layers.blocks[1].dual_attn.relational_attention.register_forward_hook(
        lambda _, inputs, outputs: seen.update(symbols=inputs[1], pattern=outputs[1], relations=outputs[2])
    )
    oracles.logits(module, tokens)
    assert not torch.allclose(seen["relations"], seen["relations"].transpose(1, 2)), "query and key could be swapped"
    assert_close(cache["blocks.1.attn.hook_relations"], seen["relations"])
    assert_close(cache["blocks.1.attn.hook_pattern"][:, 2:], seen["pattern"])
    assert_close(cache["blocks.1.hook_symbols"], seen["symbols"])


def test_real_gpt2_matches_transformers(gpt2):
    tokens = gpt2.to_tokens("When Mary and John went to the store, John gave a drink to")
    expected = oracles.logits(AutoModelForCausalLM.from_pretrained(GPT2), tokens)
    assert_close(gpt2(tokens), expected, atol=1e-3, rtol=0)
    with torch.no_grad():
        assert_close(gpt2(tokens), expected, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-160m"])
@torch.no_grad()
def test_real_rotary_models_match_transformers_and_run_the_analyses(name):
    try:
        model = interp.load(name, device="cpu")
    except UnavailableError as error:
        pytest.skip(str(error))
    tokens = model.to_tokens("When Mary and John went to the store, John gave a drink to")
    module = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_close(model(tokens).log_softmax(-1), oracles.logits(module, tokens).log_softmax(-1), atol=1e-2, rtol=0)
    # In float64, so that a small mistake cannot hide in the rounding of Pythia's logits, which are near 800.
    exact = interp.load(module, device="cpu", dtype=torch.float64)
    assert_close(exact(tokens), oracles.logits(module.double(), tokens), atol=1e-3, rtol=0)
    assert interp.check(model).plausible
    trials = interp.route(model, shots=2, prompts=3).tables["routing_trials"]
    assert trials.filter(like="from_").sum(axis=1).to_numpy() == pytest.approx(trials.margin.to_numpy(), abs=2e-3)


@pytest.mark.parametrize(("relations", "parameters"), [(None, 344_386_560), (32, 344_681_472), (64, 345_074_688)])
def test_the_published_configurations_have_the_published_sizes(relations, parameters):
    config = oracles.published_config(relations)
    blueprint = dual_attention.read(Checkpoint(config, {}), "343M")
    with torch.device("meta"):
        assert interp.HookedModel(blueprint.cfg).n_parameters == parameters


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("activation", ["identity", "gelu", "relu"])
@pytest.mark.parametrize(("n_positions", "n_outputs"), [(5, 300), (50, 300), (400, 40)])
def test_the_kernels_agree_forward_and_backward(activation, n_positions, n_outputs, monkeypatch):
    torch.manual_seed(0)
    x = torch.randn(3, 2, n_positions, 256)[:, 0].requires_grad_()
    weight = (torch.randn(n_outputs, 256) / 16).requires_grad_()
    bias = torch.randn(n_outputs, requires_grad=True)
    results = []
    for kernel in ("blas", "onednn"):
        monkeypatch.setenv("INTERP_KERNEL", kernel)
        output = kernels.linear(x, weight, bias, activation)
        gradients = torch.autograd.grad(output.square().sum() / n_positions, (x, weight, bias))
        with torch.no_grad():
            without_gradients = kernels.linear(x, weight, bias, activation)
        results.append((output, *gradients, without_gradients))
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.fixture
def onednn_weights(monkeypatch):
    """Choose oneDNN, and list the second matrix of each product that it is given."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setenv("INTERP_KERNEL", "onednn")
    operator = torch.ops.mkldnn._linear_pointwise
    weights = []

    def recorded(x, weight, *arguments):
        weights.append(weight)
        return operator(x, weight, *arguments)

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", recorded)
    return weights


def test_a_gradient_of_activations_alone_computes_none_of_the_weight(onednn_weights):
    x = torch.randn(50, 256, requires_grad=True)
    weight = torch.randn(300, 256, requires_grad=True)
    torch.autograd.grad(kernels.linear(x, weight).sum(), x)
    assert len(onednn_weights) == 2
    onednn_weights.clear()
    kernels.linear(x, weight).sum().backward()
    assert len(onednn_weights) == 3


def test_onednn_gets_no_slice_of_a_larger_matrix(onednn_weights):
    x = torch.randn(50, 512)[:, :256]
    weight = torch.randn(256, 256, requires_grad=True)
    gradient = torch.randn(50, 256)
    kernels.linear(x, weight).backward(gradient)
    assert_close(weight.grad, gradient.T @ x, atol=1e-4, rtol=1e-4)
    assert [matrix.is_contiguous() or matrix.T.is_contiguous() for matrix in onednn_weights] == [True, True]


def test_second_derivatives_through_onednn_are_torchs(onednn_weights):
    torch.manual_seed(0)
    x = torch.randn(50, 256, requires_grad=True)
    weight = (torch.randn(300, 256) / 16).requires_grad_()

    def second_derivatives(linear):
        of_x, of_weight = torch.autograd.grad(linear(x, weight).tanh().sum(), (x, weight), create_graph=True)
        return torch.autograd.grad(of_x.square().mean() + of_weight.square().mean(), (x, weight))

    assert_close(second_derivatives(kernels.linear), second_derivatives(torch.nn.functional.linear))
    assert onednn_weights


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("kernel", ["blas", "onednn"])
@pytest.mark.parametrize("gradients", [False, True])
def test_a_dat_wide_enough_for_either_kernel_matches(kernel, gradients, monkeypatch):
    monkeypatch.setenv("INTERP_KERNEL", kernel)
    symbols = {"d_model": 512, "n_heads": 2, "n_symbols": 256}
    module = oracles.build("plain", d_model=512, n_layers=2, symbol_retrieval_kwargs=symbols)
    tokens = oracles.random_tokens(2, 290)
    with torch.set_grad_enabled(gradients):
        assert_close(interp.load(module, device="cpu")(tokens), oracles.logits(module, tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", oracles.DAT_OPTIONS)
def test_fused_relational_heads_equal_blocked_ones(name, monkeypatch):
    model = interp.load(oracles.build(name, n_layers=1), device="cpu")
    tokens = oracles.random_tokens(2, 140)
    mask = torch.arange(140) >= torch.tensor([[0], [30]])
    terms = [site for site in model.hook_dict if "hook_z" in site]
    results = []
    blocked_calls = []
    attend_block = Attention._attend_block

    def counted(*arguments):
        blocked_calls.append(1)
        return attend_block(*arguments)

    monkeypatch.setattr(Attention, "_attend_block", counted)
    for path in ("blocked", "fused"):
        monkeypatch.setattr("interp.models.nn.attention.fuses_relational_heads", lambda _, path=path: path == "fused")
        blocked_calls.clear()
        logits, cache = model.run_with_cache(tokens, names_filter=terms, attention_mask=mask)
        gradient = torch.autograd.grad(model(tokens, "loss"), model.embed.weight)
        results.append((logits, cache.cache_dict, gradient))
    assert_close(*results, atol=1e-5, rtol=1e-4)
    not_linear = name.endswith("relations") and name != "many relations"
    needs_pattern = not_linear or any(word in name for word in ("relative", "disrca", "tanh"))
    assert bool(blocked_calls) == needs_pattern


@torch.no_grad()
def test_a_dat_with_enough_heads_to_share_its_relations_matches():
    module = oracles.build("grouped", n_layers=1)
    tokens = oracles.random_tokens(2, 300)
    assert_close(interp.load(module, device="cpu")(tokens), oracles.logits(module, tokens), atol=1e-4, rtol=0)


def test_gelu_in_place_equals_torchs(monkeypatch):
    monkeypatch.setenv("INTERP_KERNEL", "blas")
    x = torch.cat([torch.linspace(-30, 30, 200_000), torch.tensor([-1e20, 1e20])])[:, None]
    assert_close(kernels.linear(x, torch.ones(1, 1), None, "gelu"), torch.nn.functional.gelu(x, approximate="tanh"))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("name", ["many relations", "tanh relations", "relative symbols"])
def test_memory_grows_linearly_with_length_in_inference_and_training(name):
    model = interp.load(oracles.build(name, max_block_size=2048, n_layers=1), device="cpu")

    def sizes(length):
        kept = []

        def count(tensor):
            kept.append(tensor.numel())
            return tensor

        with LargestTensor() as largest, torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            model(oracles.random_tokens(1, length))
        return torch.tensor([largest.size, sum(kept)])

    assert (sizes(2048) <= 4.1 * sizes(512)).all()
