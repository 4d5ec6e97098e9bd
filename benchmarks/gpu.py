"""The rows that matter on a GPU. With `--small` they run anywhere, at sizes that only show that they work."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import interp
from benchmarks import peers
from benchmarks.measure import count_flops, timed
from benchmarks.rows import THIRD_ITEMS, Loop, Row, draw_batch, patcher, single_heads
from interp import HookedModel
from tests.oracles import published_config

LLAMA_3B = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "num_attention_heads": 24}
SMALL_LLAMA = LLAMA_3B | {"hidden_size": 96, "intermediate_size": 96, "num_hidden_layers": 2}


def gpu_rows(small: bool, model: HookedModel, pairs: int) -> Iterator[Row]:
    from transformer_lens import TransformerBridge

    batch = draw_batch(model, 2 if small else 256)
    bridge = TransformerBridge.boot_transformers(model.origin.name, device=model.device)
    work = patcher(model, batch, [-1])
    loop = Loop.time("TransformerLens loop", partial(peers.hook_loop, bridge, batch, [-1]), single_heads(model))
    yield loop.row(f"Exact patching, final position, {len(batch.donor)} pairs", timed(work), count_flops(work))
    yield from _llama_rows(small, model, 2 if small else pairs)
    yield _training_row(small, model.device)


def _llama_rows(small: bool, gpt2: HookedModel, pairs: int) -> Iterator[Row]:
    """Time patching on a random Llama. The loop's effects are rounded away in bfloat16, so they are not compared."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = SMALL_LLAMA if small else LLAMA_3B
    with gpt2.device:
        config = LlamaConfig(**sizes, num_key_value_heads=8, vocab_size=gpt2.cfg.d_vocab)
        module = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model = interp.load(module, device=gpt2.device, tokenizer=gpt2.tokenizer)
    batch = draw_batch(gpt2, pairs)
    readers = [layer.self_attn.o_proj for layer in module.model.layers]
    for name, positions in (("final position", [-1]), ("third items", THIRD_ITEMS)):
        prepare = partial(peers.module_loop, module, readers, batch, positions)
        loop = Loop.time("bfloat16 hook loop", prepare, single_heads(model))
        ours = timed(patcher(model, batch, positions), 2)
        yield Row(f"3B Llama in bfloat16: {name}", loop.name, ours.seconds, loop.seconds, None, None)


def _training_row(small: bool, device: torch.device) -> Row:
    from dual_attention.language_models import DualAttnTransformerLM, TransformerLM

    config = published_config()
    if small:
        config["n_layers"] = 1
    transformer_arguments = TransformerLM.__init__.__code__.co_varnames
    shared = {key: value for key, value in config.items() if key in transformer_arguments}
    shape = (1, 16) if small else (4, 1024)
    tokens = torch.randint(50257, shape, device=device)
    dat = DualAttnTransformerLM(**config)
    transformer = TransformerLM(**shared, n_heads=16)

    repeats = 1 if small else 4
    dat_seconds = _seconds_a_step(dat, tokens, device, repeats)
    transformer_seconds = _seconds_a_step(transformer, tokens, device, repeats)
    remark = f"{dat_seconds / transformer_seconds:.2f}× its time"
    return Row("343M DAT: a training step", "our Transformer", dat_seconds, transformer_seconds, None, None, remark)


def _seconds_a_step(module: torch.nn.Module, tokens: torch.Tensor, device: torch.device, repeats: int) -> float:
    """Time a step of training on `tokens` [batch, pos], with the module's weights loaded into interp's own block."""
    model = interp.load(module.eval(), device=device).requires_grad_()
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)

    @torch.enable_grad()
    def step() -> None:
        model(tokens, return_type="loss").backward()
        optimiser.step()
        optimiser.zero_grad()

    return timed(step, repeats).seconds


class _Counter(TorchDispatchMode):
    """This mode counts the operators that a GPU would launch, and those for whose value the CPU would wait."""

    launched = 0
    waits = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.launched += 1
        name = operator.overloadpacket.__name__
        if name in ("_local_scalar_dense", "nonzero", "equal", "unique_consecutive", "_unique2"):
            self.waits += 1
        return operator(*args, **kwargs or {})


def operator_counts(model: HookedModel) -> str:
    """A GPU that is waited for, or given many small operators, stands idle. Both can be counted anywhere."""
    counted = []
    for pairs in (2, 8):
        work = patcher(model, draw_batch(model, pairs), [-1])
        with _Counter() as counter:
            work()
        counted.append(f"{counter.launched:,} operators and {counter.waits} reads of a value for {pairs} pairs")
    return f"Patching every head at the final position takes {', and '.join(counted)}."
