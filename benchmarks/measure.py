"""Timing, counting arithmetic, and measuring memory."""

import ctypes
import gc
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode

from interp.models.nn.kernels import linear


@dataclass(frozen=True)
class Timed:
    seconds: float
    result: Any


def timed(work: Callable[[], Any], repeats: int = 3) -> Timed:
    """Time the fastest of a few runs. Peers and interp get the same treatment."""
    best = float("inf")
    for _ in range(repeats):
        _wait_for_device()
        start = time.perf_counter()
        result = work()
        _wait_for_device()
        best = min(best, time.perf_counter() - start)
    return Timed(best, result)


def timed_in_turns(works: Sequence[Callable[[], Any]], repeats: int) -> list[Timed]:
    """Time several works in turns, so that a drift in the machine's speed reaches them all."""
    turns = [[timed(work, 1) for work in works] for _ in range(repeats)]
    return [min(runs, key=lambda run: run.seconds) for runs in zip(*turns, strict=True)]


def matmul_rate(device: torch.device) -> float:
    """Measure the FLOP/s of the faster kernel on the product that dominates GPT-2, in batches of the best size."""
    weight = torch.randn(768, 3072, device=device)
    batch_sizes = (512, 2048) if device.type == "cpu" else (65536,)
    rates = []
    for rows in batch_sizes:
        inputs = torch.randn(rows, 3072, device=device)
        seconds = timed(partial(linear, inputs, weight), 30).seconds
        rates.append(2 * rows * weight.numel() / seconds)
    return max(rates)


def count_flops(work: Callable[[], Any]) -> int:
    """Count the arithmetic in matrix products, with attention counted in full whether or not it is masked."""

    def product(inputs: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
        return 2 * inputs.numel() * weight[0]

    def attention(q: torch.Size, k: torch.Size, *_: Any, **__: Any) -> int:
        return 4 * q.numel() * k[-2]

    unknown_to_torch = {
        torch.ops.mkldnn._linear_pointwise: product,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention,
    }
    counter = FlopCounterMode(display=False, custom_mapping=unknown_to_torch)
    counter.mod_tracker = _NoModules()
    with counter:
        work()
    return counter.get_total_flops()


class _NoModules:
    """This stands in for torch's tracker of modules, whose hooks `autograd.grad` refuses. Only the total is wanted."""

    parents = frozenset({"Global"})

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None: ...


def peak_memory(work: Callable[[], Any], device: torch.device) -> int:
    """Measure the most bytes in use during `work`, above what was in use before."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    if psutil.LINUX:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or memory freed earlier would be reused unseen
    process = psutil.Process()
    done = threading.Event()
    samples = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    return max(samples) - samples[0]


def _wait_for_device() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
