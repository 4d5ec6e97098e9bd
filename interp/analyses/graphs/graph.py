"""Which features lead to one answer, and does zeroing each of them do what the graph predicts?"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypedDict, Unpack, cast

import numpy as np
import torch
from annotated_types import Interval

from interp import limits
from interp.analyses.graphs import comparisons, feature_texts, tables
from interp.analyses.graphs.comparisons import Chosen
from interp.analyses.graphs.groups import edits_of
from interp.analyses.graphs.page import render_page
from interp.analyses.graphs.result import AttributionGraph
from interp.analyses.harvests.store import Harvest, as_harvest
from interp.analyses.wording import NO_DONOR
from interp.arguments import Count
from interp.data.answers import read_answers
from interp.data.columns import require_no_file_name
from interp.data.corpus import Corpus, CorpusLike
from interp.data.dataset import Dataset
from interp.data.prompts import Prompt
from interp.edits import Variant, Zero
from interp.engine.attribution_graph import Answers, Trace
from interp.engine.attribution_graph_pairs import RELATION, SCORE
from interp.engine.experiment import Experiment
from interp.engine.frozen import LOGIT, FrozenRun, follows_relations, require_freezable, transcoders_of
from interp.engine.memory import default_budget, memory_errors, parse_memory
from interp.engine.sweep import sweep
from interp.errors import InterpError
from interp.io.files import PathLike
from interp.metrics import Metric
from interp.models.model import HookedModel
from interp.models.prompts import Tokens
from interp.models.text import Ids
from interp.results.declaration import analysis, open_session
from interp.results.session import Session, as_list, as_sources, of_experiment
from interp.results.statements import setup_table
from interp.results.tables import Tables

Share = Annotated[float, Interval(gt=0, le=1)]
_PAGE = "graph.html"


class _Options(TypedDict, total=False):
    """The shared options that apply to one given prompt."""

    bos: bool | None
    device: str | torch.device
    memory: int | float | str | None
    vary: Mapping[str, Any] | str | Sequence[str] | None
    out: PathLike | None
    overwrite: bool
    progress: bool


@analysis(
    tables={
        "graph_nodes": "node",
        "graph_edges": "sender receiver",
        "graph_summary": "",
        "relation_pairs": "layer relation query key rank",
        "score_pairs": "layer head query key rank",
        "graph_promoted": "layer unit rank",
        "graph_activity": "layer unit position",
        "graph_examples": "layer unit rank position",
        "graph_nodes_setup": "",
    }
)
def attribution_graph(
    model: HookedModel,
    prompt: Tokens,
    *,
    answers: str | int | Sequence[str | int] | None = None,
    features: Count = 1000,
    node_share: Share = 0.8,
    edge_share: Share = 0.98,
    relations: Chosen | None = None,
    scores: Chosen | None = None,
    effects: bool = True,
    text: CorpusLike | Harvest | None = None,
    **options: Unpack[_Options],
) -> AttributionGraph:
    """Explain one prediction as a graph of tokens, features and errors, and check each node by really zeroing it.

    Args:
        model: A model with a transcoder in every layer, from `model.with_features`.
        prompt: A text, or its ids.
        answers: The next tokens to explain, as texts or ids. Effects are measured on the first. By default the
            likeliest ones, until they hold 95% of the probability or there are ten.
        features: The most features whose inputs are traced. The layers share them evenly.
        node_share: Show the nodes that hold this share of the influence. The tokens are always shown.
        edge_share: Likewise for the edges among those nodes. 1 shows them all.
        relations: Which of a DAT's relations to split into pairs of nodes: how many of those that matter most, by
            default 8, or a list of `(layer, relation, query, key)`, where the last two are positions.
        scores: Likewise for attention scores: by default 4, or a list of `(layer, head, query, key)`.
        effects: Measure each shown node's exact effect. That costs up to one forward pass a node.
        text: A corpus or a harvest, as for `interp.top_examples`. The page shows where in it each feature is most
            active.
        out: A folder in which to save the tables, and the page as `graph.html`.

    Returns:
        `graph_nodes`: each shown `node`, with its `influence`. `effect` is the exact change in the leading answer's
        logit, less the mean logit, when that node is zeroed. `predicted` is that change in the frozen model, and
        `misleads` marks where the two disagree. `graph_edges`: each edge's `sender`, `receiver` and `weight`.
        `graph_summary`: the `error_share`, and how well predictions and effects agree. `relation_pairs` and
        `score_pairs`: the leading pairs of nodes behind relations and attention scores. `graph_promoted`,
        `graph_activity` and `graph_examples`: what each feature promotes, and where it is active in the prompt and in
        `text`. `graph_nodes_setup`: what was edited and scored, in words.

    Example:
        >>> import interp
        >>> from interp.edits import At
        >>> model = interp.load("dat-tiny")
        >>> transcoders = interp.train_features(model, At("mlp_out"), reads=At("mlp_normed"), prompts=20, steps=5)
        >>> graph = interp.attribution_graph(model.with_features(transcoders), "la^li^la\\nbo^bu^", features=30)
        >>> graph.save("graph.html")[0].name
        'graph.html'
    """
    if len(as_sources(model)) > 1:
        raise InterpError("attribution_graph takes one model at a time.")
    session = open_session([_PAGE])
    (hooked,) = session.models.values()
    require_freezable(hooked)
    transcoders_of(hooked)
    ids = _read_prompt(hooked, prompt, session.options.bos)
    answer_ids = None if answers is None else _read_answers(hooked, ids, answers)
    chosen = comparisons.read_choices(hooked, len(ids), {RELATION: relations, SCORE: scores})
    if text is not None:
        _check_corpus(session, hooked, text)
    stored = session.run.stored()
    if stored is not None:
        return AttributionGraph(stored.tables, stored.manifest)

    memory = session.options.memory
    budget = default_budget(hooked.device) if memory is None else parse_memory(memory)
    with session.experiments(reuse=0, keep_shards=False) as (experiment,), torch.inference_mode(False), torch.no_grad():
        _note_what_is_frozen(experiment)
        session.end_checks()
        with memory_errors("The attribution graph", "Lower memory or features, or shorten the prompt"):
            run = FrozenRun(hooked, ids, budget)
            graph = _draw(experiment, run, answer_ids, chosen, features, (node_share, edge_share), effects)
        del run  # the exact effects get the whole budget
        graph = _with_effects(experiment, ids, graph, effects)
        graph |= feature_texts.examples(experiment, graph["graph_nodes"], text)
        graph = of_experiment(experiment, graph)
        result = session.finish(graph, files={_PAGE: render_page(graph).encode()} if session.run.folder else None)
    return AttributionGraph(result.tables, result.manifest)


def _read_prompt(model: HookedModel, prompt: Tokens, bos: bool | None) -> Ids:
    require_no_file_name(prompt)
    if bos is not None and not isinstance(prompt, str):
        raise InterpError("bos applies to a text. Token ids are used as they are.")
    tokens = model.to_tokens(prompt, bos)
    n_prompts, length = tokens.shape
    if n_prompts != 1:
        raise InterpError(f"A graph explains one prompt, and {n_prompts} were given. Draw one for each.")
    if length > limits.GRAPH_TOKENS:
        raise InterpError(
            f"The prompt has {length:,} tokens, and a graph's limit is {limits.GRAPH_TOKENS:,}. Shorten the prompt."
        )
    return tuple(tokens[0].tolist())


def _read_answers(model: HookedModel, ids: Ids, answers: str | int | Sequence[str | int]) -> list[int]:
    answer_ids = []
    for answer in as_list(answers):
        if isinstance(answer, str):
            ((answer_id,),) = read_answers(model, model.describe(ids), "answers", (answer,), single=True)
        elif isinstance(answer, int | np.integer) and 0 <= answer < model.n_outputs:
            answer_id = int(answer)
        else:
            raise InterpError(
                f"An answer is a token's text, or its id from 0 to {model.n_outputs - 1}, not {answer!r}."
            )
        answer_ids.append(answer_id)
    if not 1 <= len(answer_ids) <= limits.GRAPH_ANSWERS or len(set(answer_ids)) < len(answer_ids):
        raise InterpError(f"answers must name from 1 to {limits.GRAPH_ANSWERS} tokens, each once.")
    return answer_ids


def _check_corpus(session: Session, model: HookedModel, text: CorpusLike | Harvest) -> None:
    """Open the corpus before the graph is drawn, and make a saved run depend on its contents."""
    source = as_harvest(text) or Corpus.of(cast(CorpusLike, text))
    if isinstance(source, Harvest):
        source.require_model(model, session.options.bos)
    if session.options.out:
        session.run.manifest["inputs"]["the corpus"] = source.checksum()


def _note_what_is_frozen(experiment: Experiment) -> None:
    if experiment.model.cfg.n_relations and not follows_relations(experiment.model):
        experiment.note("The relations of this kind of DAT are frozen whole, so no edge passes through them.")


def _draw(
    experiment: Experiment,
    run: FrozenRun,
    answer_ids: Sequence[int] | None,
    chosen: comparisons.Choices,
    most_features: int,
    shares: tuple[float, float],
    effects: bool,
) -> Tables:
    """Make every table that needs the frozen run. The nodes have no exact effects yet."""
    answers = Answers.of(run, answer_ids)

    def measure(variants: Sequence[Variant]) -> np.ndarray:
        return _effects_of(experiment, run.ids, int(answers.ids[0]), variants)

    compared = comparisons.explain(run, answers, chosen, measure if effects else None)
    trace = Trace(run, answers, most_features, compared.nodes, experiment.progress)
    pruned = trace.prune(*shares)
    nodes = tables.node_table(run, answers, trace, pruned)
    return {
        "graph_nodes": nodes.sort_values("influence", ascending=False, kind="stable", ignore_index=True),
        "graph_edges": tables.edge_table(nodes, pruned),
        "graph_summary": tables.summary_table(run, answers, trace, pruned),
        **comparisons.pair_tables(run, compared, nodes.node),
        "graph_promoted": feature_texts.promoted(run, nodes),
        "graph_activity": feature_texts.activity(run, nodes),
    }


def _with_effects(experiment: Experiment, ids: Ids, graph: Tables, effects: bool) -> Tables:
    """Zero each shown node in turn, and add the effects to the tables, with how well the predictions agree."""
    nodes = graph["graph_nodes"].copy()
    summary = graph["graph_summary"]
    if effects:
        can_be_zeroed = nodes.kind != LOGIT
        rows = nodes[can_be_zeroed]
        variants = [edits_of([row], Zero) for row in rows.itertuples()]
        answer_id = cast(int, summary.answer_id.item())
        nodes.loc[can_be_zeroed, "effect"] = _effects_of(experiment, ids, answer_id, variants)
        nodes["misleads"] = tables.misleads(nodes.predicted, nodes.effect)
    setup = setup_table(
        "graph_nodes",
        edit="each node is set to zero in turn, at its own position" if effects else "nothing is edited",
        donor=NO_DONOR,
        score="the score is the leading answer's logit less the mean logit, so a node that supports it is negative",
    )
    return graph | {"graph_nodes": nodes, "graph_summary": summary.assign(**tables.agreement(nodes))} | setup


def _effects_of(experiment: Experiment, ids: Ids, answer_id: int, variants: Sequence[Variant]) -> np.ndarray:
    """Measure how much each variant changes the answer's logit, less the mean logit."""

    def centred_logit(logits: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        return (logits - logits.mean(-1, keepdim=True))[:, answer_id]

    return sweep(experiment, Dataset([Prompt(ids)]), variants, [Metric.of(centred_logit)]).effects[0]
