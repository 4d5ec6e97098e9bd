"""Time interp beside its peers, check that they give the same numbers, and print a Markdown table."""

import argparse
import platform
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.utils.logging import disable_progress_bar

import interp
from benchmarks import peers
from benchmarks.circuits import circuit_rows
from benchmarks.edits import edit_rows
from benchmarks.generation import generation_rows
from benchmarks.gpu import gpu_rows, operator_counts
from benchmarks.graphs import Settings, graph_report
from benchmarks.harvest import harvest_memory, harvest_rows
from benchmarks.measure import count_flops, matmul_rate, peak_memory, timed, timed_in_turns
from benchmarks.memory import table_memory
from benchmarks.probes import probe_rows
from benchmarks.real_work import bridge_rows, feature_rows, length_rows, sixteen_bit_rows
from benchmarks.rows import SAMPLED_STEPS, THIRD_ITEMS, Loop, Row, draw_batch, largest_difference, patcher, single_heads
from benchmarks.sweeps import overhead, sweep_rows
from benchmarks.training import training_rows
from benchmarks.waits import INPUTS, cache_rows, wait_lines
from interp import HookedModel
from interp.models.nn.kernels import cpu_kernel
from tests.oracles import published_config

GPT2 = "openai-community/gpt2"
LLAMA = "HuggingFaceTB/SmolLM2-135M"
TOLERANCE = 1e-3
PARTS = """gpt2 sweep edits circuits bridge lengths bfloat16 features harvest probes llama dat training generation
cache operators scaling graphs memory waits""".split()


def gpt2_rows(model: HookedModel, pairs: int) -> Iterator[Row]:
    from transformer_lens import TransformerBridge
    from transformers import AutoModelForCausalLM

    bridge = TransformerBridge.boot_transformers(model.origin.name, device=model.device)
    batch = draw_batch(model, pairs)

    work = patcher(model, batch, [-1])
    ours = timed(work, 5)
    flops = count_flops(work)
    module = AutoModelForCausalLM.from_pretrained(model.origin.name).to(model.device)
    for name, prepare, count in (
        ("TransformerLens loop", partial(peers.hook_loop, bridge, batch, [-1]), SAMPLED_STEPS),
        ("the same, with a key-value cache", partial(peers.cached_hook_loop, bridge, batch), 24),
        ("nnsight loop", partial(peers.nnsight_loop, module, batch), SAMPLED_STEPS),
    ):
        loop = Loop.time(name, prepare, single_heads(model), count)
        yield loop.row("Exact patching, final position", ours, flops)

    yield _forward_row(model, module, batch)
    yield from _third_item_rows(model, bridge, batch)


def _forward_row(model: HookedModel, module: Any, batch: peers.Batch) -> Row:
    forward = partial(model, batch.recipient)
    ours = timed(forward)
    theirs = timed(lambda: module(batch.recipient).logits)
    difference = largest_difference(ours.result.log_softmax(-1), theirs.result.log_softmax(-1))
    flops = count_flops(forward)
    return Row("Forward pass, no hook in use", "`transformers`", ours.seconds, theirs.seconds, flops, difference)


def _third_item_rows(model: HookedModel, bridge: Any, batch: peers.Batch) -> Iterator[Row]:
    """Patch each head at the examples' third items: exactly, by `gradient`, and by `screen`."""
    prepare = partial(peers.hook_loop, bridge, batch, THIRD_ITEMS)
    loop = Loop.time("TransformerLens loop", prepare, single_heads(model))
    exact = timed(patcher(model, batch, THIRD_ITEMS), 1)
    flops_a_pair = count_flops(patcher(model, draw_batch(model, 1), THIRD_ITEMS))
    yield loop.row("Exact patching, third items", exact, flops_a_pair * len(batch.donor))
    exact_effects = exact.result.flatten(1)  # [pair, head]

    work = patcher(model, batch, THIRD_ITEMS, "gradient")
    gradient = timed(work, 5)
    estimates = gradient.result.flatten(1)
    correlation = np.corrcoef(estimates.mean(0), exact_effects.mean(0))[0, 1]
    slopes = peers.attribution_patching(bridge, batch, THIRD_ITEMS).cpu()
    difference = largest_difference(gradient.result, slopes)
    remark = f"r = {correlation:.3f} with the exact means"
    flops = count_flops(work)
    yield Row("`gradient`, third items", loop.name, gradient.seconds, loop.seconds, flops, difference, remark)

    work = patcher(model, batch, THIRD_ITEMS, "screen")
    screen = timed(work, 2)
    screened_effects = screen.result.flatten(1)
    errors = (screened_effects - exact_effects).abs().amax(0)
    largest_heads = exact_effects.mean(0).abs().topk(10).indices
    n_exact = int((errors[largest_heads] < TOLERANCE).sum())
    remark = f"{n_exact} of the 10 largest heads exact"
    was_measured = (estimates != screened_effects).any(0)
    difference = float(errors[was_measured].max())
    flops = count_flops(work)
    yield Row("`screen`, third items", loop.name, screen.seconds, loop.seconds, flops, difference, remark)


def llama_rows(name: str, gpt2: HookedModel, pairs: int) -> Iterator[Row]:
    from transformer_lens import TransformerBridge

    model = interp.load(name, device=gpt2.device)
    bridge = TransformerBridge.boot_transformers(name, device=model.device, dtype=torch.float32)
    batch = draw_batch(model, pairs)
    loop = Loop.time("TransformerLens loop", partial(peers.hook_loop, bridge, batch, [-1]), single_heads(model))
    work = patcher(model, batch, [-1])
    yield loop.row("SmolLM2-135M: exact patching, final position", timed(work), count_flops(work))


def dat_rows(model: HookedModel, pairs: int) -> Iterator[Row]:
    from dual_attention.language_models import DualAttnTransformerLM

    torch.manual_seed(0)
    module = DualAttnTransformerLM(**published_config()).eval().to(model.device)
    dat = interp.load(module, device=model.device)
    batch = draw_batch(model, pairs // 2)
    work = patcher(dat, batch, [-1])
    loop = Loop.time("`dual-attention` loop", partial(peers.dual_attention_loop, module, batch), single_heads(dat))
    yield loop.row("343M DAT: exact patching, final position", timed(work, 1), None)

    tokens = torch.randint(50257, (1, 1024), device=model.device)

    def our_forward() -> torch.Tensor:
        return dat(tokens)

    def their_forward() -> torch.Tensor:
        return module(tokens)[0]

    ours, theirs = timed_in_turns([our_forward, their_forward], 2)
    our_megabytes = peak_memory(our_forward, model.device) / 2**20
    their_megabytes = peak_memory(their_forward, model.device) / 2**20
    difference = largest_difference(ours.result, theirs.result)
    remark = f"{our_megabytes:.0f} MB above the weights, {our_megabytes / their_megabytes:.0%} of the peer's"
    title = "343M DAT: forward pass, 1,024 tokens"
    yield Row(title, "`dual-attention`", ours.seconds, theirs.seconds, count_flops(our_forward), difference, remark)


def scaling(model: HookedModel, pairs: int) -> str:
    few = patcher(model, draw_batch(model, pairs), [-1])
    many = patcher(model, draw_batch(model, 10 * pairs), [-1])
    seconds_for_few = timed(few, 2).seconds
    seconds_for_many = timed(many, 2).seconds
    megabytes_for_few = peak_memory(few, model.device) / 2**20
    megabytes_for_many = peak_memory(many, model.device) / 2**20
    return (
        f"From {pairs} to {10 * pairs} pairs: {seconds_for_many / seconds_for_few:.1f}× the time, "
        f"and a peak of {megabytes_for_few:.0f} then {megabytes_for_many:.0f} MB."
    )


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--pairs", type=int, default=16, help="pairs of 10-shot prompts; sweeps get twice, the DAT half as many"
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", choices=[*PARTS, "gpu"], action="append", help="gpu is added where there is one")
    parser.add_argument("--small", action="store_true", help="shrink the part gpu, to try it on a CPU")
    parser.add_argument("--gpt2", default=GPT2, help="a folder with a model of that shape, where there is no hub")
    parser.add_argument("--llama", default=LLAMA, help="likewise")
    parser.add_argument("--circuit-tracer", metavar="PYTHON", help="of an environment that has it, for the part graphs")
    parser.add_argument("--input", choices=INPUTS, action="append", help="of the part waits; by default all")
    parser.add_argument("--analysis", action="append", help="likewise")
    return parser.parse_args()


def _chosen_rows(model: HookedModel, arguments: argparse.Namespace, chosen: list[str]) -> Iterator[Row]:
    parts = {
        "gpt2": gpt2_rows,
        "sweep": sweep_rows,
        "edits": edit_rows,
        "circuits": circuit_rows,
        "bridge": bridge_rows,
        "lengths": length_rows,
        "bfloat16": partial(sixteen_bit_rows, arguments.llama),
        "features": feature_rows,
        "harvest": harvest_rows,
        "probes": probe_rows,
        "gpu": partial(gpu_rows, arguments.small),
        "llama": partial(llama_rows, arguments.llama),
        "dat": dat_rows,
        "training": training_rows,
        "generation": generation_rows,
        "cache": cache_rows,
    }
    for name, rows in parts.items():
        if name in chosen:
            yield from rows(model, arguments.pairs)


def _chosen_paragraphs(model: HookedModel, arguments: argparse.Namespace, chosen: list[str]) -> Iterator[str]:
    parts = {
        "sweep": partial(overhead, model),
        "operators": partial(operator_counts, model),
        "scaling": partial(scaling, model, 2 * arguments.pairs),
        "harvest": partial(harvest_memory, model, arguments.pairs),
        "graphs": partial(graph_report, model, Settings(arguments.circuit_tracer)),
        "memory": table_memory,
    }
    for name, paragraph in parts.items():
        if name in chosen:
            yield paragraph()


def _as_markdown(row: Row, rate: float) -> str:
    share = "" if row.flops is None else f"{row.flops / row.ours / rate:.0%}"
    difference = "" if row.difference is None else f"{row.difference:.0e}"
    return (
        f"| {row.work} | {row.peer} | {row.theirs:.4g} | {row.ours:.3g} | {row.theirs / row.ours:.1f}× "
        f"| {share} | {difference} | {row.remark} |"
    )


@torch.no_grad()
def main() -> None:
    arguments = _parse_arguments()
    warnings.simplefilter("ignore")
    disable_progress_bar()

    model = interp.load(arguments.gpt2, device=arguments.device)
    default_parts = [*PARTS, "gpu"] if model.device.type == "cuda" else PARTS
    chosen = arguments.only or default_parts
    rate = matmul_rate(model.device)
    print(
        f"{platform.machine()} {model.device}, {torch.get_num_threads()} threads, torch {torch.__version__}, "
        f"CPU kernel {cpu_kernel()}, matrix products at {rate / 1e9:.0f} GFLOP/s, {arguments.pairs} pairs\n"
    )
    print("| Work | Peer | Peer, s | interp, s | Speed-up | Share of the rate | Largest difference | |")
    print("|---|---|--:|--:|--:|--:|--:|---|")
    disagree = []
    for row in _chosen_rows(model, arguments, chosen):
        print(_as_markdown(row, rate), flush=True)
        agrees = row.difference is None or row.difference <= row.tolerance
        if not agrees:
            disagree.append(row.work)
    for paragraph in _chosen_paragraphs(model, arguments, chosen):
        print(f"\n{paragraph}", flush=True)
    if "waits" in chosen:
        print()
        for line in wait_lines(model.device, arguments.input or list(INPUTS), arguments.analysis or ()):
            print(line, flush=True)
    if disagree:
        sys.exit(f"interp and its peer differ by too much: {'; '.join(disagree)}")


if __name__ == "__main__":
    main()
