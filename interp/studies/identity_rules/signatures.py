"""What kind of head is each? The signatures of Yang et al. (arXiv 2502.20332), and two rival accounts."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Unpack

import numpy as np
import pandas as pd
import torch
from annotated_types import Interval
from torch import Tensor

from interp import limits, stats
from interp.analyses.pairs import pairs_to_patch
from interp.analyses.patching.mediation import mediate, mediation_tables
from interp.arguments import CountOrZero, Shots
from interp.data.dataset import Dataset
from interp.data.options import Shared
from interp.data.prompts import Prompt
from interp.data.sampler import STAGES, Sampler
from interp.data.vocabulary import letter_tokens
from interp.edits import At, Mean
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.sweep import Method, sweep
from interp.errors import InterpError, NotApplicableError
from interp.metrics import LOGPROB
from interp.models.heads import all_heads
from interp.models.nn.sites import Site
from interp.models.text import bos_prefix
from interp.plots.figure import Figure
from interp.plots.heads import by_stream, head_labels, layer_map, one_column
from interp.plots.panels import ColourScale, Plot
from interp.plots.series import counts, points
from interp.plots.wording import estimate, words
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models
from interp.results.summaries import head_columns, per_prompt
from interp.results.tables import Tables, join_tables
from interp.studies.identity_rules.cumulative import RANDOM_DRAWS, cumulative_ablation
from interp.studies.identity_rules.similarity import TOKEN_SETS, similarity_table

_ATTENTION = tuple(f"attention_{stage}" for stage in STAGES)
_RIVALS = ("attention_induction", "rsa_variable", "prefix_matching", "function_vector")
_DRAWN = (*_ATTENTION, "prefix_matching")
_REPEATED = 25  # tokens in each half of a prefix-matching sequence


@analysis(
    tables={
        "signatures": "layer head",
        "signatures_similarity": "site layer head relation",
        "signatures_prompts": "trial layer head",
        "signatures_rivals": "score",
        "cumulative": "stage rule order draw size",
        "cumulative_prompts": "stage trial order draw size",
    }
    | mediate.tables,  # type: ignore[attr-defined]
    printed=Printed(
        "model layer head stream rsa_variable rsa_token prefix_matching function_vector", largest="rsa_variable"
    ),
)
def signatures(
    model: Models,
    *,
    shots: Shots = 4,
    prompts: Annotated[int, Interval(ge=3, le=limits.ROWS)] = 40,
    pairs: CountOrZero = 32,
    at: Literal["final", "third_item"] = "final",
    method: Method = "exact",
    draws: Annotated[int, Interval(ge=1, le=limits.CONTROLS)] = RANDOM_DRAWS,
    **options: Unpack[Shared],
) -> Result:
    """Score what each head attends to and represents, and ablate heads in the order of their causal effects.

    Args:
        prompts: How many for each rule. Similarity uses as many draws of items, up to 40.
        pairs: How many for the mediation. 0 leaves it out, and with it the correlations and the ablation.
        at: Where similarity is measured: `final`, or `third_item` for the last example's answer.
        method: Of the mediation, as for `interp.mediate`. `screen` is quicker on a large model.
        draws: How many random orders the ablation is compared with. They take about half of the time.

    Returns:
        `signatures`: each head's three attention scores, its similarity to "same variable" and "same token" (`rsa_`),
        and its `prefix_matching` and `function_vector` scores. `signatures_similarity`: the similarities of q, k, v and
        the relations too. `signatures_prompts`: each prompt. `signatures_rivals`: each score's correlation with the
        induction effect. `cumulative` and `cumulative_prompts`: the ablation. Also the tables of `interp.mediate`.

    Example:
        >>> import interp
        >>> len(interp.signatures("dat-tiny", prompts=4, pairs=0).table)
        24
    """
    if pairs == 1:
        raise InterpError("pairs must be 0, or at least 2.")
    if not pairs and (method, draws) != ("exact", RANDOM_DRAWS):
        raise InterpError("method and draws have no effect when pairs is 0. Leave them out.")

    def analyse(experiment: Experiment) -> Tables:
        sampler = experiment.sampler(shots)
        sampler.require_rivals("Measuring signatures")
        parts = [_scores(experiment, sampler, prompts, at)]
        for stage in STAGES if pairs else ():
            parts += _causal(experiment, sampler, prompts, stage, pairs, method, draws, parts[0]["signatures"])
        tables = join_tables(parts)
        if "signatures_rivals" in tables:
            induction = tables["mediation"][tables["mediation"].stage == "induction"]
            tables["signatures"]["induction_effect"] = induction.effect.to_numpy()
        return tables

    return run_analysis(analyse)


def _scores(experiment: Experiment, sampler: Sampler, prompts: int, at: str) -> Tables:
    test, heads = Dataset(sampler.prompts(prompts)), head_columns(experiment.model.cfg)
    sampler.require_aligned(test)
    attention = experiment.rows(_attention_signatures, test, "attention").double().numpy()
    scores = dict(zip(_ATTENTION, attention.transpose(1, 0, 2), strict=True))
    repeated = _repeated_sequences(experiment, len(test))
    scores["prefix_matching"] = experiment.rows(_prefix_matching, repeated, "prefix matching").double().numpy()
    scores["function_vector"] = _function_vectors(experiment, sampler, test, sampler.prompts(prompts, "discovery"))
    similarity = similarity_table(experiment, sampler, min(prompts, TOKEN_SETS), at)

    trials, estimates = test.trials, dict[str, stats.Array]()
    for name, values in scores.items():  # each repeated sequence is drawn on its own
        clusters = trials.trial if name == "prefix_matching" else trials["set"]
        bounds = stats.UNBOUNDED if name == "function_vector" else (0, 1)
        estimates |= stats.mean(values, clusters, bounds).columns(name)
    of_outputs = similarity[similarity.site == "z"].filter(like="rsa_").reset_index(drop=True)
    return {
        "signatures": heads.assign(shots=sampler.shots, n=len(test), **of_outputs, **estimates),
        "signatures_similarity": similarity,
        "signatures_prompts": per_prompt(trials, heads, scores),
    }


def _causal(
    experiment: Experiment,
    sampler: Sampler,
    prompts: int,
    stage: str,
    pairs: int,
    method: str,
    draws: int,
    scores: pd.DataFrame,
) -> list[Tables]:
    try:
        mediation = mediation_tables(experiment, *pairs_to_patch(experiment, stage, sampler.shots, pairs), method)
    except NotApplicableError as error:
        experiment.note(f"{stage} is left out. {error}")
        return []
    effects = mediation["mediation"]
    tables = [mediation, cumulative_ablation(experiment, sampler, prompts, stage, effects, draws)]
    if stage == "induction":
        rows = [{"score": name} | stats.correlation(scores[name], effects.effect) for name in _RIVALS]
        tables.append({"signatures_rivals": pd.DataFrame(rows)})
    return tables


def _attention_signatures(engine: Engine, prompts: Sequence[Prompt]) -> Tensor:
    """From an example's answer to its match in that example; from the final position to the examples' answers; and
    from there to the correct token in the query. [prompt, signature, head]."""
    answers, patterns = prompts[0].third_items, engine.model.sites(engine.model.mixing)

    def weights(prompt: Prompt) -> Tensor:
        tokens, wanted = torch.tensor(prompt.tokens), torch.zeros(3, len(answers) + 1, len(prompt.tokens))
        for row, (previous, answer) in enumerate(zip((-1, *answers), answers, strict=False)):
            wanted[0, row, previous + 1 : answer] = (tokens[previous + 1 : answer] == tokens[answer]) / len(answers)
        wanted[1, -1, list(answers)] = 1
        wanted[2, -1, answers[-1] + 1 :] = (tokens[answers[-1] + 1 :] == prompt.correct_id).float()
        return wanted

    def reader(seen: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        wanted = torch.stack([weights(prompts[row]) for row in rows.tolist()]).to(seen[patterns[0]])
        return torch.cat([torch.einsum("bqhk,bsqk->bsh", seen[site], wanted) for site in patterns], dim=-1)

    return engine.read(prompts, patterns, (*answers, -1), reader)


def _repeated_sequences(experiment: Experiment, count: int) -> list[Prompt]:
    tokenizer, rng = experiment.model.tokenizer, np.random.default_rng(experiment.options.seed)
    ids = tokenizer.convert_tokens_to_ids(letter_tokens(tokenizer))
    start = bos_prefix(tokenizer, experiment.options.bos)
    half = min(_REPEATED, len(ids), (experiment.model.cfg.max_length - len(start)) // 2)
    return [Prompt((*start, *rng.choice(ids, half, replace=False).tolist() * 2)) for _ in range(count)]


def _prefix_matching(engine: Engine, sequences: Sequence[Prompt]) -> Tensor:
    """In the second half, attention to the token after the current one's earlier copy. [sequence, head]."""
    length, patterns = len(sequences[0].tokens), engine.model.sites(engine.model.mixing)
    half = length // 2

    def reader(seen: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        return torch.cat([seen[site].diagonal(length - 2 * half + 1, 1, 3).mean(-1) for site in patterns], dim=-1)

    return engine.read(sequences, patterns, tuple(range(length - half, length)), reader)


def _function_vectors(experiment: Experiment, sampler: Sampler, test: Dataset, discovery: list[Prompt]) -> stats.Array:
    """The gain in the answer's probability when a head's mean output under the rule enters a prompt with no rule."""
    variants = [Mean(At("z", *head, "final")) for head in all_heads(experiment.model.cfg)]
    gains = np.empty((len(test), len(variants)))
    for rule in sampler.rules:
        rows = [row for row, prompt in enumerate(test) if prompt.rule == rule]
        ruleless, of_rule = [sampler.without_rule(test[row]) for row in rows], [p for p in discovery if p.rule == rule]
        chances = np.exp(sweep(experiment, Dataset(ruleless), variants, [LOGPROB], reference=of_rule).of(LOGPROB))
        gains[rows] = chances[:, 1:] - chances[:, :1]
    return gains


@chart("signatures", "signatures", of_column=one_column, shows=_DRAWN)
def draw_signatures(table: pd.DataFrame) -> Figure:
    scale = ColourScale("attention", 0, 1)
    panels = [
        layer_map(rows, column, f"{model}\n{words(column)}", scale)
        for model, rows in table.groupby("model", sort=False)
        for column in _DRAWN
    ]
    caption = (
        "The first three are the marks of abstraction, induction and retrieval heads. Prefix matching is attention, "
        "in a repeated random sequence, to the token after the current one's earlier copy. Means over "
        f"{counts(table.n)} prompts."
    )
    return Figure("Attention signatures", caption, panels, 4)


@chart("rivals", "signatures_rivals")
def draw_rivals(tables: Mapping[str, pd.DataFrame]) -> Figure:
    panels = []
    for _, row in tables["signatures_rivals"].iterrows():
        heads = tables["signatures"][tables["signatures"].model == row.model]
        series = [
            points(name, part, row.score, "induction_effect", colour, marker, labels=head_labels(part))
            for name, part, colour, marker in by_stream(heads, tables["signatures"])
        ]
        title = f"{row.model}\nr = {estimate(row.r, row.r_low, row.r_high)}".replace(" [", "\n[")
        panels.append(Plot(title=title, x_label=words(row.score), y_label="effect (logits)", series=series))
    caption = (
        "Each point is a head. The interval on Pearson's r treats heads as independent, so take it as a rough guide."
    )
    return Figure("What goes with the induction effect?", caption, panels, 2)
