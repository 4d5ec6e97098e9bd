"""The rows that matter on a GPU. With `--small` they run anywhere, at sizes that only show that they work."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import interp
from benchmarks import peers
from benchmarks.measure import count_flops, timed
from benchmarks.rows import Loop, Row, draw_batch, patcher
from interp import HookedModel
from interp.models.heads import all_heads
from tests.oracles import published_config

LLAMA_3B = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "num_attention_heads": 24}


def gpu_rows(small: bool, model: HookedModel, pairs: int) -> Iterator[Row]:
    from transformer_lens import TransformerBridge

    batch, singly = draw_batch(model, 2 if small else 256), [[head] for head in all_heads(model.cfg)]
    bridge = TransformerBridge.boot_transformers(model.origin.name, device=model.device)
    work, loop = (
        patcher(model, batch, [-1]),
        Loop.time("TransformerLens loop", partial(peers.hook_loop, bridge, batch, [-1]), singly),
    )
    yield loop.row(f"Exact patching, final position, {len(batch.donor)} pairs", timed(work), count_flops(work))
    yield from _llama_rows(small, model, 2 if small else pairs)
    yield _training_row(small, model.device)


def _llama_rows(small: bool, gpt2: HookedModel, pairs: int) -> Iterator[Row]:
    """The loop's effects are rounded away in bfloat16, so they are not compared."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = LLAMA_3B | ({"hidden_size": 96, "intermediate_size": 96, "num_hidden_layers": 2} if small else {})
    with gpt2.device:
        config = LlamaConfig(**sizes, num_key_value_heads=8, vocab_size=gpt2.cfg.d_vocab)
        module = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model, batch = interp.load(module, device=gpt2.device, tokenizer=gpt2.tokenizer), draw_batch(gpt2, pairs)
    readers, singly = (
        [layer.self_attn.o_proj for layer in module.model.layers],
        [[head] for head in all_heads(model.cfg)],
    )
    for name, positions in (("final position", [-1]), ("third items", list(range(4, 60, 6)))):
        loop = Loop.time("bfloat16 hook loop", partial(peers.module_loop, module, readers, batch, positions), singly)
        ours = timed(patcher(model, batch, positions), 2)
        yield Row(f"3B Llama in bfloat16: {name}", loop.name, ours.seconds, loop.seconds, None, None)


def _training_row(small: bool, device: torch.device) -> Row:
    from dual_attention.language_models import DualAttnTransformerLM, TransformerLM

    config = published_config() | ({"n_layers": 1} if small else {})
    shared = {key: value for key, value in config.items() if key in TransformerLM.__init__.__code__.co_varnames}
    tokens, seconds = torch.randint(50257, (1, 16) if small else (4, 1024), device=device), []
    for module in (DualAttnTransformerLM(**config), TransformerLM(**shared, n_heads=16)):
        model = interp.load(module.eval(), device=device).requires_grad_()
        optimiser = torch.optim.AdamW(model.parameters(), fused=True)

        @torch.enable_grad()
        def step(model: HookedModel = model, optimiser: torch.optim.Optimizer = optimiser) -> None:
            model(tokens, return_type="loss").backward()
            optimiser.step()
            optimiser.zero_grad()

        seconds.append(timed(step, 1 if small else 4).seconds)
    return Row(
        "343M DAT: a training step", "our Transformer", *seconds, None, None, f"{seconds[0] / seconds[1]:.2f}× its time"
    )


class _Counter(TorchDispatchMode):
    launched = waits = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        self.launched += not operator.is_view
        self.waits += name in ("_local_scalar_dense", "nonzero", "equal", "unique_consecutive", "_unique2")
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
