"""Time interp beside its peers, check that they give the same numbers, and print a Markdown table."""

import argparse
import platform
import sys
import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from transformers.utils.logging import disable_progress_bar

import interp
from benchmarks import peers
from benchmarks.circuits import circuit_rows
from benchmarks.gpu import gpu_rows, operator_counts
from benchmarks.measure import count_flops, matmul_rate, peak_memory, timed, timed_in_turns
from benchmarks.memory import table_memory
from benchmarks.real_work import bridge_rows, feature_rows, length_rows, sixteen_bit_rows
from benchmarks.rows import SAMPLED_STEPS, Loop, Row, draw_batch, patcher
from benchmarks.sweeps import overhead, sweep_rows
from interp import HookedModel
from interp.models.heads import all_heads
from interp.models.nn.kernels import cpu_kernel
from tests.oracles import published_config

GPT2 = "openai-community/gpt2"
LLAMA = "HuggingFaceTB/SmolLM2-135M"
TOLERANCE = 1e-3
PARTS = "gpt2 sweep circuits bridge lengths bfloat16 features llama dat operators scaling memory".split()


def gpt2_rows(model: HookedModel, pairs: int) -> Iterator[Row]:
    from transformer_lens import TransformerBridge
    from transformers import AutoModelForCausalLM

    bridge = TransformerBridge.boot_transformers(model.origin.name, device=model.device)
    batch, singly = draw_batch(model, pairs), [[head] for head in all_heads(model.cfg)]
    thirds = list(range(4, 60, 6))

    work = patcher(model, batch, [-1])
    ours, flops = timed(work, 5), count_flops(work)
    module = AutoModelForCausalLM.from_pretrained(model.origin.name).to(model.device)
    for name, prepare, count in (
        ("TransformerLens loop", partial(peers.hook_loop, bridge, batch, [-1]), SAMPLED_STEPS),
        ("the same, with a key-value cache", partial(peers.cached_hook_loop, bridge, batch), 24),
        ("nnsight loop", partial(peers.nnsight_loop, module, batch), SAMPLED_STEPS),
    ):
        yield Loop.time(name, prepare, singly, count).row("Exact patching, final position", ours, flops)

    forwards = partial(model, batch.recipient), lambda: module(batch.recipient).logits
    plain, theirs = (timed(forward) for forward in forwards)
    difference = float((plain.result.log_softmax(-1) - theirs.result.log_softmax(-1)).abs().max())
    yield Row(
        "Forward pass, no hook in use",
        "`transformers`",
        plain.seconds,
        theirs.seconds,
        count_flops(forwards[0]),
        difference,
    )
    del plain, theirs

    loop = Loop.time("TransformerLens loop", partial(peers.hook_loop, bridge, batch, thirds), singly)
    work = patcher(model, batch, thirds)
    exact, flops = timed(work, 1), count_flops(patcher(model, draw_batch(model, 1), thirds)) * pairs
    yield loop.row("Exact patching, third items", exact, flops)

    truth = exact.result.flatten(1)
    largest = truth.mean(0).abs().topk(10).indices
    work = patcher(model, batch, thirds, "gradient")
    estimate = timed(work, 5)
    correlation = np.corrcoef(estimate.result.flatten(1).mean(0), truth.mean(0))[0, 1]
    slopes = peers.attribution_patching(bridge, batch, thirds).cpu()
    difference, remark = float((estimate.result - slopes).abs().max()), f"r = {correlation:.3f} with the exact means"
    yield Row(
        "`gradient`, third items", loop.name, estimate.seconds, loop.seconds, count_flops(work), difference, remark
    )

    work = patcher(model, batch, thirds, "screen")
    screened = timed(work, 2)
    errors = (screened.result.flatten(1) - truth).abs().amax(0)
    remark = f"{int((errors[largest] < TOLERANCE).sum())} of the 10 largest heads exact"
    made_exact = estimate.result.flatten(1).ne(screened.result.flatten(1)).any(0)
    yield Row(
        "`screen`, third items",
        loop.name,
        screened.seconds,
        loop.seconds,
        count_flops(work),
        float(errors[made_exact].max()),
        remark,
    )


def llama_rows(name: str, gpt2: HookedModel, pairs: int) -> Iterator[Row]:
    from transformer_lens import TransformerBridge

    model = interp.load(name, device=gpt2.device)
    bridge = TransformerBridge.boot_transformers(name, device=model.device, dtype=torch.float32)
    batch, singly = draw_batch(model, pairs), [[head] for head in all_heads(model.cfg)]
    loop = Loop.time("TransformerLens loop", partial(peers.hook_loop, bridge, batch, [-1]), singly)
    work = patcher(model, batch, [-1])
    yield loop.row("SmolLM2-135M: exact patching, final position", timed(work), count_flops(work))


def dat_rows(model: HookedModel, pairs: int) -> Iterator[Row]:
    from dual_attention.language_models import DualAttnTransformerLM

    torch.manual_seed(0)
    module = DualAttnTransformerLM(**published_config()).eval().to(model.device)
    dat, batch = interp.load(module, device=model.device), draw_batch(model, pairs // 2)
    work = patcher(dat, batch, [-1])
    loop = Loop.time(
        "`dual-attention` loop",
        partial(peers.dual_attention_loop, module, batch),
        [[head] for head in all_heads(dat.cfg)],
    )
    yield loop.row("343M DAT: exact patching, final position", timed(work, 1), None)

    tokens = torch.randint(50257, (1, 1024), device=model.device)
    forwards = (lambda: dat(tokens), lambda: module(tokens)[0])
    ours, theirs = timed_in_turns(forwards, 2)
    used, peer_used = (peak_memory(forward, model.device) / 2**20 for forward in forwards)
    difference = float((ours.result - theirs.result).abs().max())
    remark = f"{used:.0f} MB above the weights, {used / peer_used:.0%} of the peer's"
    yield Row(
        "343M DAT: forward pass, 1,024 tokens",
        "`dual-attention`",
        ours.seconds,
        theirs.seconds,
        count_flops(forwards[0]),
        difference,
        remark,
    )


def scaling(model: HookedModel, pairs: int) -> str:
    works = [patcher(model, draw_batch(model, count), [-1]) for count in (pairs, 10 * pairs)]
    (few, many), (low, high) = (
        (timed(work, 2).seconds for work in works),
        (peak_memory(work, model.device) / 2**20 for work in works),
    )
    return (
        f"From {pairs} to {10 * pairs} pairs: {many / few:.1f}× the time, and a peak of {low:.0f} then {high:.0f} MB."
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--pairs", type=int, default=16, help="pairs of 10-shot prompts; sweeps get twice, the DAT half as many"
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", choices=[*PARTS, "gpu"], action="append", help="gpu is added where there is one")
    parser.add_argument("--small", action="store_true", help="shrink the part gpu, to try it on a CPU")
    parser.add_argument("--gpt2", default=GPT2, help="a folder with a model of that shape, where there is no hub")
    parser.add_argument("--llama", default=LLAMA, help="likewise")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    disable_progress_bar()

    model = interp.load(arguments.gpt2, device=arguments.device)
    rate = matmul_rate(model.device)
    print(
        f"{platform.machine()} {model.device}, {torch.get_num_threads()} threads, torch {torch.__version__}, "
        f"CPU kernel {cpu_kernel()}, matrix products at {rate / 1e9:.0f} GFLOP/s, {arguments.pairs} pairs\n"
    )
    print("| Work | Peer | Peer, s | interp, s | Speed-up | Share of the rate | Largest difference | |")
    print("|---|---|--:|--:|--:|--:|--:|---|")
    disagree = []
    parts = {
        "gpt2": gpt2_rows,
        "sweep": sweep_rows,
        "circuits": circuit_rows,
        "bridge": bridge_rows,
        "lengths": length_rows,
        "bfloat16": partial(sixteen_bit_rows, arguments.llama),
        "features": feature_rows,
        "gpu": partial(gpu_rows, arguments.small),
        "llama": partial(llama_rows, arguments.llama),
        "dat": dat_rows,
    }
    chosen = arguments.only or [*PARTS, *["gpu"] * (model.device.type == "cuda")]
    for name, rows in parts.items():
        for row in rows(model, arguments.pairs) if name in chosen else ():
            share = "" if row.flops is None else f"{row.flops / row.ours / rate:.0%}"
            difference = "" if row.difference is None else f"{row.difference:.0e}"
            print(
                f"| {row.work} | {row.peer} | {row.theirs:.4g} | {row.ours:.3g} | {row.theirs / row.ours:.1f}× "
                f"| {share} | {difference} | {row.remark} |",
                flush=True,
            )
            disagree += [] if row.difference is None or row.difference <= row.tolerance else [row.work]
    if "sweep" in chosen:
        print(f"\n{overhead(model)}")
    if "operators" in chosen:
        print(f"\n{operator_counts(model)}")
    if "scaling" in chosen:
        print(f"\n{scaling(model, 2 * arguments.pairs)}")
    if "memory" in chosen:
        print(f"\n{table_memory()}")
    if disagree:
        sys.exit(f"interp and its peer differ by too much: {'; '.join(disagree)}")


if __name__ == "__main__":
    main()
