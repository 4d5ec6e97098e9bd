"""Graph-filter attention on a model that is already trained."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from interp import stats
from interp.arguments import Count, checked
from interp.data.corpus import Corpus
from interp.engine.progress import Progress
from interp.errors import InterpError, NotApplicableError
from interp.io.files import PathLike
from interp.io.ownership import MODEL_FILES
from interp.models.config import GraphFilterConfig, ModelConfig
from interp.models.loading.load import ModelSource, load
from interp.models.loading.weights import build
from interp.models.model import HookedModel
from interp.results.identity import tokenizer_checksum
from interp.results.inputs import model_settings_checksum
from interp.results.result import Result
from interp.results.run import Run
from interp.results.session import as_list
from interp.training.loop import fit
from interp.training.recipe import Schedule, Text
from interp.training.sizes import require_memory_for_logits
from interp.training.text import TextData

_WRITES = ("retrofit.csv", "retrofit_coefficients.csv")


@checked
@torch.inference_mode(False)
def add_graph_filter(
    model: ModelSource, *, layers: str = "all", order: Count = 3, device: str | torch.device = "auto"
) -> HookedModel:
    """Copy a model and give it graph-filter attention. Its logits stay the same until `attn.filter.wK` changes.

    Only those coefficients, one a head, require gradients.

    Args:
        model: A language model with ordinary attention, as `interp.load` takes it.
        layers: `all`, or `even` for layers 0, 2, 4 and so on.
        order: K, the highest power of the attention matrix that the filter stands in for.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.

    Returns:
        The new model. The one that was given is left as it was.

    Example:
        >>> import interp
        >>> interp.add_graph_filter("transformer-tiny").blocks[0].attn.filter.wK.shape
        torch.Size([8])
    """
    source = load(model, device=device)
    source.require_text("A graph filter")
    if changes := list(source.alterations):
        raise InterpError(f"{source.origin.name} has {changes[0]}, which cannot be copied. Add the filter first.")
    if source.cfg.relational.n_heads or source.cfg.graph_filter or source.cfg.role_filler:
        raise NotApplicableError(
            f"A graph filter needs ordinary attention, as in GPT-2, and {source.origin.name} has another."
        )
    graph_filter = GraphFilterConfig.parse({"layers": layers, "order": order, "learned": "wK"}, "The graph filter")
    with torch.random.fork_rng(devices=[]):
        source.require_native("A graph filter")
        settings = source.whole_cfg.model_dump() | {"graph_filter": graph_filter}
        filtered = build(ModelConfig(**settings))
    filtered.to(source.device, source.dtype)
    filtered.load_state_dict(source.state_dict(), strict=False)
    for name, parameter in filtered.named_parameters():
        parameter.requires_grad_(name.endswith("filter.wK"))
    filtered.origin = replace(source.origin, name=f"{source.origin.name} with a graph filter", source=None)
    filtered.find_tokenizer = source.find_tokenizer
    if "tokenizer" in vars(source):
        filtered.tokenizer = source.tokenizer
    return filtered.eval()


@checked
@torch.inference_mode(False)
def retrofit(
    model: ModelSource,
    text: PathLike | Sequence[PathLike],
    *,
    layers: str = "all",
    order: int = 3,
    steps: int = 50,
    learning_rate: float = 0.01,
    length: int = 128,
    sequences: int = 4,
    windows: Count = 128,
    out: PathLike | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    overwrite: bool = False,
    progress: bool = True,
) -> Result:
    """Add graph-filter attention to a trained model, and fit its coefficients alone to a text.

    Args:
        model: A language model with ordinary attention, as `interp.load` takes it.
        text: A text file, a table, a folder of those, or several. The last twentieth of each file is held out.
        layers: Which get a filter: `all`, or `even` for layers 0, 2, 4 and so on.
        order: K, the highest power of the attention matrix that the filter stands in for.
        steps: Of training.
        learning_rate: Of AdamW.
        length: Tokens in a window.
        sequences: Windows in a step.
        windows: At most so many held-out windows are scored.
        out: A folder for the tables and the model, which `interp.load` opens.
        seed: Decides the order of the windows.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        overwrite: Do the work again, and replace the run in that folder. Otherwise a finished run is only opened.
        progress: Show a progress bar, with the time left.

    Returns:
        The tables `retrofit` (held-out perplexity before and after, and their ratio) and `retrofit_coefficients`.

    Example:
        >>> import interp, pathlib
        >>> _ = pathlib.Path("rules.txt").write_text("la^li^la\\n" * 200)
        >>> result = interp.retrofit("transformer-tiny", "rules.txt", steps=2, length=12)
    """
    corpus = Text.parse({"text": as_list(text), "length": length, "sequences": sequences}, "retrofit")
    schedule = _schedule(seed, steps, learning_rate)
    original = load(model, device=device)
    filtered = add_graph_filter(original, layers=layers, order=order)
    original_source = original.origin.source
    del original  # its weights are copied, and a large model should not be held twice

    arguments = {
        "model": filtered.origin.name,
        "text": corpus.text,
        "layers": layers,
        "order": order,
        "seed": seed,
        "steps": steps,
        "learning_rate": learning_rate,
        "length": length,
        "sequences": sequences,
        "windows": windows,
    }
    run = Run("retrofit", arguments, out, overwrite, Corpus.of(corpus.text).files, _WRITES)
    _record_model(run, filtered, original_source)
    run.check_folder(filtered.files({}) if out else ())
    stored = run.stored()
    if stored is not None:
        return stored
    require_memory_for_logits(filtered, corpus)
    data = TextData(corpus, schedule.validation, seed, filtered.tokenizer)
    data.require_fit(filtered)

    with run, torch.no_grad():
        before = data.window_losses(filtered, windows)
        tokens = fit(filtered, data, schedule, Progress(progress), run if out else None).log[-1]["tokens"]
        after = data.window_losses(filtered, windows)
        summary = {"layers": layers, "steps": steps, "tokens": tokens} | _change(before, after)
        tables = {"retrofit": pd.DataFrame([summary]), "retrofit_coefficients": _coefficients(filtered)}
        model_files = filtered.files(filtered.origin.training) if out else None
        return run.finish(tables, files=model_files)


def _schedule(seed: int, steps: int, learning_rate: float) -> Schedule:
    settings = {
        "seed": seed,
        "steps": steps,
        "optimiser": {"learning_rate": learning_rate, "weight_decay": 0, "decay_share": 0.5},
        "validation": {"every": steps, "prompts": 1},
    }
    return Schedule.parse(settings, "retrofit")


def _record_model(run: Run, model: HookedModel, original_source: str | None) -> None:
    """Make the model one of the run's inputs, along with the original's files if they are in a local folder."""
    inputs = run.manifest["inputs"]
    inputs["model"] = model.fingerprint()
    inputs["tokenizer"] = tokenizer_checksum(model.tokenizer)
    inputs["the model's settings"] = model_settings_checksum(model)
    if run.folder and original_source and Path(original_source).is_absolute():
        run.folder.inputs += [Path(original_source, name) for name in MODEL_FILES]


def _change(before: stats.Array, after: stats.Array) -> dict[str, Any]:
    """Turn each window's mean loss into the two perplexities and their ratio, whose interval is paired by window."""
    log_ratio = stats.mean(after - before, np.arange(len(before)))
    logarithms = {"perplexity_before": before.mean(), "perplexity_after": after.mean(), **log_ratio.columns("ratio")}
    row: dict[str, Any] = {"windows": len(before)}
    for name, value in logarithms.items():
        is_reason = isinstance(value, str)  # for having no interval
        row[name] = value if is_reason else float(np.exp(value))
    return row


def _coefficients(model: HookedModel) -> pd.DataFrame:
    rows = []
    for layer, attention in enumerate(model.attentions):
        if attention.filter:
            coefficients = attention.filter.wK.tolist()
            rows += [{"layer": layer, "head": head, "wK": value} for head, value in enumerate(coefficients)]
    return pd.DataFrame(rows)
