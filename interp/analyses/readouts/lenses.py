"""What would the model predict at each position, if it stopped after each layer?"""

import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp.analyses.readouts.tuned_lens import Translators, TunedLens
from interp.data.answers import read_answers
from interp.data.columns import require_no_file_name
from interp.data.options import Shared
from interp.data.prompts import Positions, PositionsLike, Prompt, parse_positions
from interp.data.wording import Wording
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.targets import positions_in
from interp.errors import InterpError
from interp.io.files import PathLike
from interp.io.rows import is_chat
from interp.models.model import HookedModel
from interp.models.nn.sites import Site
from interp.models.prompts import Tokens
from interp.plots.figure import Figure
from interp.plots.maps import visible
from interp.plots.panels import ColourScale, Heatmap, Plot
from interp.plots.series import curve, layer_ticks, styles_of, value_range
from interp.plots.wording import words
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models
from interp.results.tables import Tables

TOKENS_AT_ONCE = 128  # whose logits are in memory together
_MEASURES = ("token_id", "probability", "entropy", "kl", "answer_probability", "answer_rank")
_POSITIONS_PER_PANEL = 12
_MOST_POSITIONS_DRAWN = 36


@analysis(
    tables={"lens": "layer position"},
    printed=Printed("model lens position layer token probability answer answer_probability answer_rank", "is_last"),
    excludes={"prompt": "task separator items tokens"},
)
def lens(
    model: Models,
    prompt: Tokens,
    *,
    answer: str | None = None,
    positions: PositionsLike = "all",
    tuned: TunedLens | PathLike | None = None,
    **options: Unpack[Shared],
) -> Result:
    """Read each layer's residual stream as a prediction, through the model's own final norm and unembedding.

    Args:
        prompt: One text, list of chat messages or row of token ids. For a vision model, an image.
        answer: A word to follow through the layers. If it has several tokens after the prompt, its first is followed.
        positions: Which to read: `all`, `final`, or indices.
        tuned: A lens from `interp.train_lens`, or its folder. By default this is the logit lens.

    Returns:
        `lens`: a row for each `layer` and `position`, with the `input` token there, the top `token` and its
        `probability`, the `entropy`, and the `kl` from the last layer's prediction, both in nats. With an answer, also
        its `answer_probability` and its `answer_rank`, which is 1 for the top token.

    Example:
        >>> import interp
        >>> table = interp.lens("dat-tiny", "la^li^la\\nbo^bu^").table
        >>> table.query("layer == 2 and is_last").token.tolist()
        ['bo']
    """
    where = parse_positions(positions)
    tuned_lens = None if tuned is None else TunedLens.of(tuned)

    def analyse(experiment: Experiment) -> Tables:
        hooked = experiment.model
        if hooked.stack in ("encoder", "cross"):
            raise InterpError("Only the decoder's residual stream leads to the logits. Pass stack='decoder'.")
        if tuned_lens:
            tuned_lens.require_model(hooked)
        row = _read_prompt(hooked, prompt, answer, experiment.options.bos)
        indices = tuple(sorted(set(row.resolve(positions_in(hooked, where)))))
        work = partial(_measure, positions=indices, translators=tuned_lens.translators if tuned_lens else None)
        (measures,) = experiment.rows(work, [row], "lens")
        return {"lens": _table(hooked, row, indices, measures).assign(lens="tuned" if tuned_lens else "logit")}

    return run_analysis(analyse, {"the tuned lens": tuned_lens.checksum()} if tuned_lens else None)


def _read_prompt(model: HookedModel, prompt: Any, answer: str | None, bos: bool | None) -> Prompt:
    """Read the prompt, with the first token of any answer as its `correct` one."""
    if is_chat(prompt):
        text = Wording(list(prompt), model.tokenizer).text
        tokens = model.parse_prompt(text, Path(), bool(bos))  # a chat template adds its own BOS
    elif isinstance(prompt, str | os.PathLike):
        text = os.fsdecode(prompt)
        require_no_file_name(text)
        tokens = model.parse_prompt(text, Path(), bos)
    else:
        if bos is not None:
            raise InterpError("bos applies to text. Token ids are used as they are.")
        tokens, *others = model.split(model.prepare(prompt))
        if others:
            raise InterpError(f"lens takes one prompt, not {1 + len(others)}.")
        text = "" if answer is None else model.describe(tokens)
    if not len(tokens):
        raise InterpError("The prompt is empty. Give it at least one token.")
    if answer is None:
        return Prompt(tokens)
    answers = read_answers(model, text, "answer", answer)
    if len(answers) > 1:
        raise InterpError(f"lens follows one answer, and {answer!r} lists {len(answers)}.")
    return Prompt(tokens, correct=(answers[0][:1],))


def _measure(
    engine: Engine, prompts: Sequence[Prompt], positions: Positions, translators: Translators | None
) -> Tensor:
    """Give the `_MEASURES` of one prompt, [1, layer, position, measure]."""
    model = engine.model
    sites = model.sites("hook_resid_post")
    (prompt,) = prompts
    answer = prompt.correct_id if prompt.correct else 0

    def reader(activations: Mapping[Site, Tensor], _: Tensor) -> Tensor:
        residuals = torch.stack([activations[site][0, :, 0] for site in sites])
        parts = [_read_out(model, part, translators, answer) for part in residuals.split(TOKENS_AT_ONCE, dim=1)]
        return torch.cat(parts, dim=1)[None]

    return engine.read(prompts, sites, positions, reader)


def _read_out(model: HookedModel, residuals: Tensor, translators: Translators | None, answer: int) -> Tensor:
    """Turn residual streams [layer, position, d_model] into the `_MEASURES`, [layer, position, measure]."""
    output = model.read_logits(residuals[-1]).log_softmax(-1)
    by_layer = []
    for layer, residual in enumerate(residuals):
        translated = translators.translate(layer, residual) if translators else residual
        logprobs = model.read_logits(translated).log_softmax(-1)
        top_logprob, top_token = logprobs.max(-1)
        entropy = torch.special.entr(logprobs.exp()).sum(-1)
        of_answer = logprobs[:, answer]
        rank = 1 + (logprobs > of_answer[:, None]).sum(-1)
        measures = top_token, top_logprob.exp(), entropy, divergence(output, logprobs), of_answer.exp(), rank
        by_layer.append(torch.stack([measure.to(logprobs.dtype) for measure in measures], dim=-1))
    return torch.stack(by_layer)


def divergence(output: Tensor, lensed: Tensor) -> Tensor:
    """Give the KL from the model's `output` to a lens's prediction. Both are log-probabilities [..., vocab]."""
    return (output - lensed).mul_(output.exp()).sum(-1).clamp(min=0)


def _table(model: HookedModel, prompt: Prompt, positions: Sequence[int], measures: Tensor) -> pd.DataFrame:
    """Make a row for each layer and position of the `measures` [layer, position, measure]."""
    cells = pd.MultiIndex.from_product([range(len(measures)), positions], names=["layer", "position"])
    table = pd.DataFrame(measures.flatten(0, 1).double().numpy(), cells, _MEASURES).reset_index()
    table = table.astype({"token_id": int, "answer_rank": int})
    inputs = model.position_labels(prompt.tokens)
    names = {token: _name_of_output(model, token) for token in table.token_id.unique().tolist()}
    table.insert(2, "input", [inputs[position] for position in table.position])
    table.insert(3, "token", table.token_id.map(names))
    table["is_last"] = table.position == positions[-1]
    if not prompt.correct:
        return table.drop(columns=["answer_probability", "answer_rank"])
    return table.assign(answer=_name_of_output(model, prompt.correct_id))


def _name_of_output(model: HookedModel, index: int) -> str:
    return f"#{index}" if model.reads_text and not model.has_tokenizer else model.answer_label(index)


@chart("lens", "lens")
def draw_lens(table: pd.DataFrame, column: str = "probability") -> Figure:
    scale = _scale(table, column)
    panels = []
    is_cut = False
    for model, rows in table.groupby("model", sort=False):
        positions = rows.position.unique()
        is_cut |= len(positions) > _MOST_POSITIONS_DRAWN
        drawn = positions[-_MOST_POSITIONS_DRAWN:]
        n_panels = math.ceil(len(drawn) / _POSITIONS_PER_PANEL)
        for of_panel in np.array_split(drawn, n_panels):
            panels.append(_lens_map(str(model), rows[rows.position.isin(of_panel)], column, scale))
    name = " and the ".join(f"{kind} lens" for kind in table.lens.unique())
    caption = "Each cell shows which token that layer predicts to follow the input token of its column."
    note = f"the last {_MOST_POSITIONS_DRAWN} positions" if is_cut else ""
    return Figure(f"The {name}", caption, panels, 1, note)


def _scale(table: pd.DataFrame, column: str) -> ColourScale:
    if column.endswith("probability"):
        return ColourScale(words(column), 0, 1)
    return ColourScale.fitted(words(column), [table[column].to_numpy(dtype=float)], signed=False)


def _lens_map(title: str, rows: pd.DataFrame, column: str, scale: ColourScale) -> Heatmap:
    """Draw the rows with the last layer at the top, so that the map reads upward from its input tokens."""
    cells = rows.assign(value=rows[column].astype(float), text=rows.token.astype(str).map(visible))
    values = cells.pivot(index="layer", columns="position", values="value")[::-1]
    texts = cells.pivot(index="layer", columns="position", values="text")[::-1]
    inputs = rows.groupby("position").input.first()
    return Heatmap(
        title=title,
        x_label="input token",
        y_label="layer",
        values=values.to_numpy(),
        texts=texts.to_numpy(dtype=object),
        x_ticks=[visible(token) for token in inputs],
        y_ticks=[str(layer) for layer in values.index],
        scale=scale,
        tokens="x",
    )


@chart("lens-answer", "lens", when=lambda table: "answer" in table)
def draw_answer(table: pd.DataFrame, column: str = "answer_probability") -> Figure:
    rows = table[table.is_last & table.answer.notna()]
    styles = styles_of(rows.model)
    by_model = rows.groupby("model", sort=False)
    series = [curve(model, of_model, "layer", column, *styles[model]) for model, of_model in by_model]
    y_range = value_range(rows, column)
    panel = Plot(x_label="layer", y_label=words(column), series=series, x_ticks=layer_ticks(rows), y_range=y_range)
    answers = " or ".join(visible(answer) for answer in rows.answer.unique())
    return Figure("The answer, layer by layer", "", [panel], 1, note=f"the answer {answers}, at the last position")
