"""What dictionaries are trained on and what they are measured on: a harvest's rows, and text that is held out."""

import itertools
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from interp.analyses.features.quality import ScoredText
from interp.analyses.harvests.harvest import Harvesting
from interp.analyses.harvests.store import Harvest
from interp.analyses.harvests.tokenizing import CutDocument, cut_documents
from interp.data.corpus import Corpus, Window, WindowCutter
from interp.data.prompts import Positions, Prompt
from interp.edits import At, Scale
from interp.engine.batches import even_parts, grouped
from interp.engine.experiment import Experiment
from interp.engine.variants import bind
from interp.errors import InterpError

_WINDOW = 128  # tokens
_HELD_OUT_SHARE = 20  # one window in so many
_MOST_HELD_OUT = 2**13  # tokens
_HELD_OUT_PROMPTS = 128  # of each rule of a task
_TOKENS_SCORED_AT_ONCE = 1024


@dataclass(frozen=True)
class Material:
    store: Harvest
    rows: Tensor  # of the store, to train on
    held_out: list[ScoredText]

    @classmethod
    def of_harvest(cls, experiment: Experiment, store: Harvest, positions: Positions) -> "Material":
        """Hold out whole windows, evenly spread through the harvest, and train on the others."""
        firsts = (store.offsets == 0).nonzero().flatten()
        ends = torch.cat([firsts[1:], torch.tensor([len(store)])])
        if positions == ("all",):
            is_trained_on = store.offsets > 0
        else:
            by_row = ((first, window.prompt) for first, window in store.windows())
            is_trained_on = _marked_rows(len(store), by_row, positions)

        held_out = []
        tokens = store.tokens
        for number in _held_out_windows(ends - firsts):
            rows = slice(int(firsts[number]), int(ends[number]))
            is_trained_on[rows] = False
            held_out.append(Prompt(tuple(tokens[rows].tolist())))
        to_tokens = experiment.model.to_tokens
        texts = [ScoredText(to_tokens([prompt.ids for prompt in batch])) for batch in _batches(held_out)]
        return cls(store, is_trained_on.nonzero().flatten(), texts)


@contextmanager
def material_of_corpus(
    experiment: Experiment, places: Sequence[At], corpus: Corpus, n_tokens: int
) -> Iterator[Material]:
    """Harvest the start of a corpus: about `n_tokens` to train on, if it has them, and some more to hold out."""
    cutter = WindowCutter(experiment.model, _WINDOW, experiment.options.bos, skip_first=True)
    n_windows = math.ceil(n_tokens / _WINDOW) + _MOST_HELD_OUT // _WINDOW
    with _temporary_harvest(experiment, places, cut_documents(corpus, cutter), _WINDOW, n_windows * _WINDOW) as store:
        yield Material.of_harvest(experiment, store, cast(Positions, places[0].positions))


@contextmanager
def material_of_task(experiment: Experiment, places: Sequence[At], shots: int, n_prompts: int) -> Iterator[Material]:
    """Harvest the task's prompts, and draw others to hold out."""
    prompts = list(experiment.dataset(shots, n_prompts))
    bind(experiment.model, [Scale(places[0], 1)], prompts)  # this refuses positions that a prompt lacks
    trained_on = {prompt.ids for prompt in prompts}
    others = experiment.varied(seed=experiment.options.seed + 1).dataset(shots, _HELD_OUT_PROMPTS)
    held_out = [prompt for prompt in others if prompt.ids not in trained_on]
    texts = [ScoredText.of_answers(experiment.model, batch) for batch in _batches(held_out)]

    documents = (CutDocument("", {}, [Window(row, "", 0, prompt)]) for row, prompt in enumerate(prompts))
    lengths = [len(prompt.ids) for prompt in prompts]
    experiment.model.require_fit(max(lengths))
    with _temporary_harvest(experiment, places, documents, max(lengths)) as store:
        by_row = zip(itertools.accumulate(lengths, initial=0), prompts, strict=False)
        is_trained_on = _marked_rows(len(store), by_row, cast(Positions, places[0].positions))
        yield Material(store, is_trained_on.nonzero().flatten(), texts)


@contextmanager
def _temporary_harvest(
    experiment: Experiment,
    places: Sequence[At],
    documents: Iterator[CutDocument],
    length: int,
    max_tokens: int | None = None,
) -> Iterator[Harvest]:
    job = Harvesting.of(experiment, places, length, "float32")
    with tempfile.TemporaryDirectory(prefix="interp-harvest-", ignore_cleanup_errors=True) as folder:
        try:
            store = job.write(documents, Path(folder), max_tokens)
        except InterpError as error:
            if folder not in str(error):
                raise
            raise InterpError(
                f"{error} That is a temporary folder, which TMPDIR can move. Or call interp.harvest first, and give "
                "its result as text."
            ) from None
        yield store


def _marked_rows(n_rows: int, prompts_by_row: Iterator[tuple[int, Prompt]], positions: Positions) -> Tensor:
    """Mark the rows at these positions of the prompts, but for their first. Each prompt comes with its first row."""
    is_marked = torch.zeros(n_rows, dtype=torch.bool)
    for first, prompt in prompts_by_row:
        length = len(prompt.ids)
        present = tuple(place for place in positions if isinstance(place, str) or -length <= place < length)
        is_marked[[first + index for index in prompt.resolve(present) if index > 0]] = True
    return is_marked


def _held_out_windows(lengths: Tensor) -> list[int]:
    """Choose the windows to hold out, from their lengths [window]. A lone window is trained on."""
    # The first token has no features, and the last is only predicted.
    usable = (lengths > 2).nonzero().flatten()
    if len(usable) < 2:
        return []
    n_affordable = int(_MOST_HELD_OUT / lengths[usable].double().mean())
    n_held_out = max(1, min(len(usable) // _HELD_OUT_SHARE, n_affordable))
    middles = (2 * torch.arange(n_held_out) + 1) * len(usable) // (2 * n_held_out)
    return usable[middles].tolist()


def _batches(prompts: Sequence[Prompt]) -> Iterator[list[Prompt]]:
    """Yield the prompts in small batches of one length."""
    for indices in grouped(range(len(prompts)), lambda index: len(prompts[index].ids)):
        length = len(prompts[indices[0]].ids)
        for part in even_parts(indices, max(1, _TOKENS_SCORED_AT_ONCE // length)):
            yield [prompts[index] for index in part]
