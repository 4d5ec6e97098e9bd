"""The one loop over tokens."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from interp.engine import readouts
from interp.engine.core import Engine
from interp.engine.decoding.cached import Cached
from interp.engine.decoding.choice import Choice
from interp.engine.decoding.plan import Batch, plan_batches
from interp.engine.decoding.rerun import Rerun
from interp.engine.decoding.runs import Decoder, Job, Run
from interp.engine.memory import is_out_of_memory
from interp.errors import InterpError
from interp.models.text import Ids


@torch.inference_mode(False)
@torch.no_grad()
def decode(engine: Engine, job: Job, runs: Sequence[Run], choice: Choice) -> dict[Run, list[float]]:
    """Return the numbers that `choice` read at each step of each run. A batch that runs out of memory is split."""
    numbers: dict[Run, list[float]] = {}
    # The rest of the budget is for the passes over the prompts.
    with engine.reserving_half() as budget:
        waiting = deque(plan_batches(engine.model, job, runs, budget))
        while waiting:
            batch = waiting.popleft()
            try:
                numbers |= _decode_batch(engine, job, batch, choice)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                waiting.extendleft(_halves(batch))
    return numbers


def _halves(batch: Batch) -> list[Batch]:
    middle = len(batch.runs) // 2
    if not middle:
        raise InterpError(
            "Out of memory with one text. Free some memory, or use shorter prompts or a smaller max_new_tokens."
        ) from None
    return [replace(batch, runs=batch.runs[:middle]), replace(batch, runs=batch.runs[middle:])]


def _decode_batch(engine: Engine, job: Job, batch: Batch, choice: Choice) -> dict[Run, list[float]]:
    decoder: Decoder = Cached(engine, job, batch) if batch.is_cached else Rerun(engine, job, batch.runs)
    numbers: dict[Run, list[float]] = {run: [] for run in batch.runs}
    continuations: dict[Run, Ids] = dict.fromkeys(batch.runs, ())
    for step in range(job.n_steps):
        residual = decoder.advance(continuations) if step else decoder.start()
        for run, number in zip(decoder.runs, _read(engine, choice, residual, decoder.runs, step), strict=True):
            numbers[run].append(number)
            token = choice.next_token(run, step, number)
            if token is None:
                del continuations[run]
            else:
                continuations[run] += (token,)
        if not continuations:
            break
    return numbers


def _read(engine: Engine, choice: Choice, residual: Tensor, runs: Sequence[Run], step: int) -> list[float]:
    """Unembed the residuals [run, d_model], a few at a time, and give the number that `choice` reads for each."""

    def read_logits(logits: Tensor, rows: Tensor, _: None) -> Tensor:
        return choice.read(logits, [runs[row] for row in rows.tolist()], step)[:, None]

    numbers = readouts.OfLogits(engine, read_logits)(residual[:, None], residual, torch.arange(len(runs))).cpu()
    engine.require_finite(numbers)
    return numbers.flatten().tolist()
