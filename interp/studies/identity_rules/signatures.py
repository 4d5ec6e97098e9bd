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
from interp.plots.evidence import ESTIMATE, is_estimated
from interp.plots.figure import Figure
from interp.plots.heads import by_stream, head_labels, layer_map, one_column
from interp.plots.panels import GREY, ColourScale, Plot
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
        scores = _scores(experiment, sampler, prompts, at)
        if not pairs:
            return join_tables([scores])
        parts = [scores]
        for stage in STAGES:
            parts += _causal(experiment, sampler, prompts, stage, pairs, method, draws, scores["signatures"])
        tables = join_tables(parts)
        if "signatures_rivals" in tables:
            induction = tables["mediation"][tables["mediation"].stage == "induction"]
            tables["signatures"]["induction_effect"] = induction.effect.to_numpy()
            tables["signatures"]["induction_method"] = induction.method.to_numpy()
        return tables

    return run_analysis(analyse)


def _scores(experiment: Experiment, sampler: Sampler, prompts: int, at: str) -> Tables:
    """Score each head's attention, prefix matching, function vector and representational similarity."""
    test = Dataset(sampler.prompts(prompts))
    heads = head_columns(experiment.model.cfg)
    sampler.require_aligned(test)
    attention = experiment.rows(_attention_signatures, test, "attention").double().numpy()
    scores = dict(zip(_ATTENTION, attention.transpose(1, 0, 2), strict=True))
    repeated = _repeated_sequences(experiment, len(test))
    scores["prefix_matching"] = experiment.rows(_prefix_matching, repeated, "prefix matching").double().numpy()
    scores["function_vector"] = _function_vectors(experiment, sampler, test, sampler.prompts(prompts, "discovery"))
    similarity = similarity_table(experiment, sampler, min(prompts, TOKEN_SETS), at)

    trials = test.trials
    estimates: dict[str, stats.Array] = {}
    for name, values in scores.items():
        # Each repeated sequence is drawn on its own, so it is a cluster by itself.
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
    """Patch and ablate one stage's heads. For induction, also correlate their effects with the rival `scores`."""
    try:
        dataset, positions = pairs_to_patch(experiment, stage, sampler.shots, pairs)
        mediation = mediation_tables(experiment, dataset, positions, method)
    except NotApplicableError as error:
        experiment.note(f"{stage} is left out. {error}")
        return []
    effects = mediation["mediation"]
    tables = [mediation, cumulative_ablation(experiment, sampler, prompts, stage, effects, draws)]
    if stage == "induction":
        rows = [{"score": name} | stats.correlation(scores[name], effects.effect) for name in _RIVALS]
        rivals = pd.DataFrame(rows)
        if is_estimated(effects).any():  # an interval would not cover the estimates' error
            rivals = rivals.assign(r_low=np.nan, r_high=np.nan)
        tables.append({"signatures_rivals": rivals})
    return tables


def _attention_signatures(engine: Engine, prompts: Sequence[Prompt]) -> Tensor:
    """Score every head's attention against each stage's signature, as [prompt, stage, head]."""
    answers = prompts[0].third_items
    sites = engine.model.sites(engine.model.mixing)

    def reader(patterns: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        weights = torch.stack([_signature_weights(prompts[row], answers) for row in rows.tolist()])
        weights = weights.to(patterns[sites[0]])
        # The axes are batch, query, head, key and stage.
        by_layer = [torch.einsum("bqhk,bsqk->bsh", patterns[site], weights) for site in sites]
        return torch.cat(by_layer, dim=-1)

    return engine.read(prompts, sites, (*answers, -1), reader)


def _signature_weights(prompt: Prompt, answers: Sequence[int]) -> Tensor:
    """Mark the attention that counts for each stage, as [stage, query, key].

    The queries are the positions of the examples' `answers`, and then the final position.
    """
    tokens = torch.tensor(prompt.tokens)
    weights = torch.zeros(len(STAGES), len(answers) + 1, len(tokens))
    abstraction, induction, retrieval = weights

    # Abstraction heads attend from an example's answer to its match in that example.
    line_start = 0
    for query, answer in enumerate(answers):
        is_match = tokens[line_start:answer] == tokens[answer]
        abstraction[query, line_start:answer] = is_match / len(answers)
        line_start = answer + 1
    # Induction heads attend from the final position to the examples' answers.
    induction[-1, list(answers)] = 1
    # Retrieval heads attend from there to the correct token in the last line.
    retrieval[-1, line_start:] = (tokens[line_start:] == prompt.correct_id).float()
    return weights


def _repeated_sequences(experiment: Experiment, count: int) -> list[Prompt]:
    """Draw sequences of distinct random tokens, in which the second half repeats the first."""
    tokenizer = experiment.model.tokenizer
    rng = np.random.default_rng(experiment.options.seed)
    ids = tokenizer.convert_tokens_to_ids(letter_tokens(tokenizer))
    start = bos_prefix(tokenizer, experiment.options.bos)
    room = experiment.model.cfg.max_length - len(start)
    half_length = min(_REPEATED, len(ids), room // 2)
    halves = [rng.choice(ids, half_length, replace=False).tolist() for _ in range(count)]
    return [Prompt((*start, *half, *half)) for half in halves]


def _prefix_matching(engine: Engine, sequences: Sequence[Prompt]) -> Tensor:
    """Average the second half's attention to the token after the current one's earlier copy, as [sequence, head]."""
    sites = engine.model.sites(engine.model.mixing)
    length = len(sequences[0].tokens)
    half = length // 2
    first_key = length - 2 * half + 1  # the first half's second token

    def reader(patterns: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        # A pattern is [sequence, query, head, key].
        by_layer = [patterns[site].diagonal(first_key, dim1=1, dim2=3).mean(-1) for site in sites]
        return torch.cat(by_layer, dim=-1)

    return engine.read(sequences, sites, tuple(range(length - half, length)), reader)


def _function_vectors(experiment: Experiment, sampler: Sampler, test: Dataset, discovery: list[Prompt]) -> stats.Array:
    """Put each head's mean output under a rule into prompts with no rule, and give the answer's gain in probability.

    The gains are [prompt, head].
    """
    variants = [Mean(At("z", *head, "final")) for head in all_heads(experiment.model.cfg)]
    gains = np.empty((len(test), len(variants)))
    for rule in sampler.rules:
        rows = [row for row, prompt in enumerate(test) if prompt.rule == rule]
        ruleless = Dataset([sampler.without_rule(test[row]) for row in rows])
        with_rule = [prompt for prompt in discovery if prompt.rule == rule]
        swept = sweep(experiment, ruleless, variants, [LOGPROB], reference=with_rule)
        probabilities = np.exp(swept.of(LOGPROB))
        gains[rows] = probabilities[:, 1:] - probabilities[:, :1]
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
        estimated = is_estimated(heads.rename(columns={"induction_method": "method"}))
        kinds = list(by_stream(heads[~estimated], tables["signatures"]))
        if estimated.any():
            kinds.append((ESTIMATE, heads[estimated], GREY, "cross"))
        series = [
            points(name, part, row.score, "induction_effect", colour, marker, labels=head_labels(part))
            for name, part, colour, marker in kinds
        ]
        title = f"{row.model}\nr = {estimate(row.r, row.r_low, row.r_high)}"
        title = title.replace(" [", "\n[")  # the interval gets a line of its own
        panels.append(Plot(title=title, x_label=words(row.score), y_label="effect (logits)", series=series))
    caption = (
        "Each point is a head. The interval on Pearson's r treats heads as independent, so take it as a rough guide."
    )
    return Figure("What goes with the induction effect?", caption, panels, 2)
