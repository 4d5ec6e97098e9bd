"""Training a tuned lens, and measuring it on held-out text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp import stats
from interp.analyses.readouts.lens_fitting import (
    fit_translators,
    lengths_of,
    read_residuals,
    take_tokens,
    tokens_needed,
)
from interp.analyses.readouts.lenses import TOKENS_AT_ONCE, divergence
from interp.analyses.readouts.tuned_lens import FILE, Translators, TunedLens
from interp.arguments import Count, CountOrZero, Shots
from interp.data.corpus import Corpus, CorpusLike, text_windows
from interp.data.dataset import Dataset
from interp.data.holdout import ClusterOrder
from interp.data.options import Shared
from interp.data.prompts import Prompt
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.memory import memory_errors, require_memory
from interp.engine.shards import split
from interp.errors import InterpError
from interp.io.outputs import require_disk_space
from interp.models.features.provenance import describe_model
from interp.models.loading.load import ModelSource
from interp.models.model import HookedModel
from interp.plots.figure import Figure
from interp.plots.panels import BLUE, ORANGE, Plot
from interp.plots.series import counts, curve, layer_ticks
from interp.results.catalogue import chart
from interp.results.declaration import analysis, open_session
from interp.results.session import Session, as_sources, of_experiment

_WINDOW = 128  # tokens
_HELD_OUT_TOKENS = 2048  # at most
_HELD_OUT_ONE_IN = 5  # clusters
_FEWEST_CLUSTERS = 10
_CHOICE = 16  # the windows to train on are drawn from this many times as many, at the start of the corpus
_ADVICE = "Free some memory, or use another device"
_FLOAT = 4  # bytes


@analysis(tables={"tuned_lens": "layer"})
def train_lens(
    model: ModelSource,
    *,
    text: CorpusLike | None = None,
    shots: Shots = 4,
    prompts: Count = 200,
    steps: CountOrZero = 32,
    **options: Unpack[Shared],
) -> TunedLens:
    """Train a tuned lens: for each layer, an affine map after which its residual stream predicts the model's output.

    Each map starts as a ridge regression onto the last layer's stream. Adam then lowers the KL from the model's output.

    Args:
        model: What `interp.load` takes.
        text: A corpus, as for `interp.harvest`. By default the task's prompts.
        steps: Of Adam, each on 256 tokens. With 0, the regression alone is the lens.
        out: A folder to save the lens in, which `interp.lens` takes as `tuned`.
        overwrite: Train again, and replace what that folder holds. Otherwise the same lens is only opened.

    Returns:
        The lens, for `interp.lens`. Its `result` has the table `tuned_lens`, with each layer's KL in nats a token on
        held-out text: `tuned_kl`, the logit lens's `logit_kl`, and the `gain` between them.

    Example:
        >>> import interp
        >>> tuned = interp.train_lens("dat-tiny", prompts=40, steps=2)
        >>> (tuned.result.table.gain > 0).tolist()
        [True, True, False]
    """
    if len(as_sources(model)) > 1:
        raise InterpError("train_lens takes one model at a time.")
    corpus = None if text is None else Corpus.of(text)
    session = open_session([FILE])
    (hooked,) = session.models.values()
    hooked.require_text("Training a lens")
    if corpus is not None:
        session.run.manifest["inputs"]["the corpus"] = corpus.checksum()
    stored = session.run.stored()
    if stored is not None and session.run.folder:
        return TunedLens.of(session.run.folder.path, stored)
    _require_room(session, hooked)

    with session.experiments(keep_shards=False) as (experiment,), memory_errors("Training a lens", _ADVICE):
        n_tokens = tokens_needed(steps) + _HELD_OUT_TOKENS
        windows = experiment.dataset(shots, prompts) if corpus is None else _windows(experiment, corpus, n_tokens)
        training, held_out = _hold_out(windows, experiment.options.seed)
        lens = TunedLens(fit_translators(experiment, training, steps), describe_model(hooked))
        tables = of_experiment(experiment, {"tuned_lens": _measure(experiment, held_out, lens.translators)})
        try:
            lens.result = session.finish(tables, files=lens.files())
        except InterpError as error:
            raise UnsavedLensError(error, lens) from error
    return lens


class UnsavedLensError(InterpError):
    """A lens was trained and could not be saved. It is kept here, so that the training is not lost."""

    def __init__(self, cause: InterpError | str, lens: TunedLens | None = None) -> None:
        super().__init__(f"{cause} The trained lens is this error's attribute `lens`.")
        self.lens = lens


def _require_room(session: Session, model: HookedModel) -> None:
    cfg = model.cfg
    if cfg.n_layers < 2:
        raise InterpError(f"{model.origin.name} has one layer, whose lens is the model's own output.")
    what = f"A lens of {model.origin.name}"
    weight_bytes = (cfg.n_layers - 1) * cfg.d_model**2 * _FLOAT
    # The regression, what Adam adds to it, that part's gradient, and its two moments.
    require_memory(5 * weight_bytes, model.device, what, _ADVICE)
    if session.run.folder:
        require_disk_space(session.run.folder.path, weight_bytes, what)


def _windows(experiment: Experiment, corpus: Corpus, n_tokens: int) -> Dataset:
    """Cut the start of a corpus into windows. Their clusters are the documents or, if those are few, the windows."""
    windows = []
    n_read = 0
    for window in text_windows(experiment.model, corpus, _WINDOW, experiment.options.bos):
        windows.append(window)
        n_read += len(window.prompt.ids)
        if n_read >= _CHOICE * n_tokens:
            break
    has_many_documents = len({window.document for window in windows}) >= _FEWEST_CLUSTERS
    distinct: dict[object, Prompt] = {}  # a repeated window must not be both trained on and held out
    for number, window in enumerate(windows):
        cluster = window.document if has_many_documents else number
        distinct.setdefault(window.prompt.tokens, replace(window.prompt, cluster=cluster))
    return Dataset(list(distinct.values()))


def _hold_out(windows: Dataset, seed: int) -> tuple[list[Prompt], Dataset]:
    """Give the windows to train on, in a random order, and some windows of other clusters."""
    n_clusters = len(set(windows.clusters.tolist()))
    if n_clusters < _FEWEST_CLUSTERS:
        raise InterpError(
            f"A lens needs at least {_FEWEST_CLUSTERS} different prompts, documents or windows of {_WINDOW} tokens, so "
            f"that some can be held out, and there are {n_clusters}. Give more text."
        )
    is_held_out = ClusterOrder.shuffled(windows, seed).fold(0, of=_HELD_OUT_ONE_IN)
    shuffled = np.random.default_rng(seed).permutation(len(windows))
    training = [windows[row] for row in shuffled if not is_held_out[row]]
    candidates = [windows[row] for row in shuffled if is_held_out[row]]
    return training, Dataset(take_tokens(iter(candidates), _HELD_OUT_TOKENS))


def _measure(experiment: Experiment, held_out: Dataset, translators: Translators) -> pd.DataFrame:
    """Give each layer's KL on the held-out windows, for both lenses, and note any layer at which tuning is no gain."""
    work = partial(_divergences, translators=translators)
    by_token = torch.cat(list(experiment.map(work, split(held_out.prompts), "measuring the lens")))
    logit_kl, tuned_kl = by_token.double().numpy().transpose(1, 0, 2)
    clusters = np.repeat(held_out.clusters, lengths_of(held_out))
    gain = stats.mean(logit_kl - tuned_kl, clusters)
    columns = {
        "layer": range(by_token.shape[-1]),
        "n": len(by_token),
        "clusters": gain.clusters.count,
        **stats.mean(tuned_kl, clusters, (0, np.inf)).columns("tuned_kl"),
        **stats.mean(logit_kl, clusters, (0, np.inf)).columns("logit_kl"),
        **gain.columns("gain"),
    }
    no_better = np.flatnonzero(gain.value[:-1] <= 0).tolist()
    if no_better:
        experiment.note(
            f"on held-out text, the tuned lens is no better than the logit lens in the layers {no_better}. "
            "Give it more text, or more steps."
        )
    return pd.DataFrame(columns)


@torch.no_grad()
def _divergences(engine: Engine, windows: Sequence[Prompt], translators: Translators) -> Tensor:
    """Give the KL from the model's output, [token, lens, layer], to the logit lens and then to the tuned one."""
    model = engine.model
    parts = []
    for residuals in read_residuals(engine, windows).split(TOKENS_AT_ONCE):
        residuals = residuals.to(model.device, model.activation_dtype)
        output = model.read_logits(residuals[:, -1]).log_softmax(-1)
        divergences = torch.zeros(len(residuals), 2, residuals.shape[1])
        for layer, stream in enumerate(residuals.unbind(1)[:-1]):
            for lens, read in enumerate((stream, translators.translate(layer, stream))):
                divergences[:, lens, layer] = divergence(output, model.read_logits(read).log_softmax(-1)).cpu()
        parts.append(divergences)
    joined = torch.cat(parts)
    engine.require_finite(joined)
    return joined


@chart("tuned-lens", "tuned_lens")
def draw_tuned_lens(table: pd.DataFrame) -> Figure:
    panels = []
    for model, rows in table.groupby("model", sort=False):
        series = [
            curve("logit lens", rows, "layer", "logit_kl", ORANGE, "square"),
            curve("tuned lens", rows, "layer", "tuned_kl", BLUE),
        ]
        y_label = "KL from the model's output (nats)"
        ticks = layer_ticks(rows)
        panels.append(Plot(title=str(model), x_label="layer", y_label=y_label, series=series, x_ticks=ticks))
    caption = f"The mean over {counts(table.n)} held-out tokens. Bars are 95% intervals."
    return Figure("How near each lens is to the model's output", caption, panels, min(3, len(panels)))
