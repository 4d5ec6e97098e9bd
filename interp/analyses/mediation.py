"""Which heads carry the rule, and which the answer?"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from interp import stats
from interp.analyses.pairs import find_pairs, full_swings
from interp.analyses.prompts import by_rule, head_columns
from interp.analyses.result import Result, Tables, join_tables
from interp.analyses.session import Models, Subject, as_list, run_analysis
from interp.engine.patching import METHODS, head_effects
from interp.errors import InterpError, require_choice, require_count
from interp.models.heads import all_heads
from interp.runs import PathLike
from interp.tasks.files import read_pairs
from interp.tasks.identity import STAGES
from interp.tasks.prompts import POOLED, Pair, Positions, parse_positions, resolve_positions
from interp.text import Ids, decode


def mediate(
    model: Models,
    *,
    stage: str | Sequence[str] | None = None,
    shots: int = 4,
    pairs: int = 32,
    pairs_file: PathLike | None = None,
    positions: Positions | None = None,
    method: str = "exact",
    unfiltered: bool = False,
    **options: Any,
) -> Result:
    """The causal effect of every head, with a family-wise test, by head, rule and stream.

    Args:
        model: What `interp.load` takes, or a list of such.
        stage: `abstraction`, `induction`, `retrieval`, or a list. By default all three.
        pairs: How many for each stage, both directions together.
        pairs_file: A table with the columns donor, recipient, target and answer. All its pairs are used.
        positions: Where to patch, in place of the stage's own: indices, `final`, `third_items` or `newlines`.
            For a file, the default is the final position.
        method: `exact`, `gradient` or `screen`, as for `interp.patch_heads`.
        unfiltered: Also keep the pairs that the model gets wrong.
        **options: As for `interp.evaluate`.
    """
    require_choice("method", method, METHODS)
    arguments: dict[str, Any] = {"positions": positions, "method": method}
    if pairs_file is not None:
        if stage not in (None, "custom"):
            raise InterpError("Give a stage or a pairs file, but not both.")
        where = parse_positions("final" if positions is None else positions)

        def analyse(subject: Subject) -> Tables:
            hooked = subject.model
            given = read_pairs(Path(pairs_file), hooked.tokenizer, subject.options.bos, hooked.cfg.max_length)
            return _labelled(_mediation(subject, given, where, method), "custom", None)

        return run_analysis("mediate", model, arguments | {"pairs_file": pairs_file}, options, analyse)

    stages = list(dict.fromkeys(as_list(stage or STAGES)))
    for name in stages:
        require_choice("stage", name, STAGES)
    require_count("shots", shots)
    require_count("pairs", pairs, least=2)

    def analyse_stages(subject: Subject) -> Tables:
        tables = []
        for name in stages:
            with subject.progress.part(stage_cost(name, shots) / sum(stage_cost(each, shots) for each in stages), name):
                tables.append(mediate_stage(subject, name, shots, pairs, method, unfiltered, positions))
        return join_tables(tables)

    arguments |= {"stage": stages, "shots": shots, "pairs": pairs, "unfiltered": unfiltered}
    return run_analysis("mediate", model, arguments, options, analyse_stages)


def stage_cost(stage: str, shots: int) -> float:
    """Roughly, the positions computed for each pair and head."""
    return 6.0 * shots if stage == "abstraction" else 1.0 + shots / 2


def mediate_stage(
    subject: Subject,
    stage: str,
    shots: int,
    pairs: int,
    method: str,
    unfiltered: bool,
    positions: Positions | None = None,
) -> Tables:
    where = parse_positions(STAGES[stage] if positions is None else positions, subject.task(shots).positions)
    resolve_positions(where, 6 * shots + 4 + subject.options.bos)
    found = find_pairs([subject], stage, shots, pairs, filtered=not unfiltered)
    return _labelled(_mediation(subject, found.pairs, where, method) | {"mediation_search": found.search}, stage, shots)


def _labelled(tables: Tables, stage: str, shots: int | None) -> Tables:
    return {name: table.assign(stage=stage, shots=shots)[["stage", "shots", *table]] for name, table in tables.items()}


def _mediation(subject: Subject, pairs: list[Pair], positions: Ids, method: str) -> Tables:
    model, seed = subject.model, subject.options.seed
    swings = subject.rows(full_swings, pairs, 0.02).double().numpy()
    measured, exact = head_effects(
        model, positions, method, lambda work, share: subject.rows(work, pairs, 0.98 * share)
    )
    effects = measured.flatten(1).double().numpy()
    described = _describe(subject, pairs, positions).assign(swing=swings)
    sets = described["set"].to_numpy()
    if not _can_normalise(swings, sets):
        subject.note("the full swing is not clearly above zero, so effects are not normalised.")

    heads = head_columns(model.cfg).assign(
        method=["exact" if head in exact else "gradient" for head in all_heads(model.cfg)]
    )
    rules, streams = [], []
    for rule, mask in by_rule(described.rule):
        table = pd.concat([heads, _estimates(effects[mask], swings[mask], sets[mask])], axis=1)
        for suffix, studentised in (("", False), ("_t", True)):
            table[f"p_fwer{suffix}"] = stats.familywise_p(effects[mask], sets[mask], seed, studentised)
            table[f"significant{suffix}"] = table[f"p_fwer{suffix}"] <= stats.ALPHA
        rules.append(table.assign(rule=rule)[["rule", *table]])
        streams.append(_by_stream(table, effects[mask], swings[mask], sets[mask]).assign(rule=rule))

    by_rules, by_streams = pd.concat(rules, ignore_index=True), pd.concat(streams, ignore_index=True)
    return {
        "mediation": by_rules[by_rules.rule == POOLED].drop(columns="rule").reset_index(drop=True),
        "mediation_rules": by_rules,
        "mediation_streams": by_streams[["rule", *by_streams.columns[:-1]]],
        "mediation_pairs": described,
        "mediation_prompts": described[["pair", "set", "rule"]]
        .merge(heads, how="cross")
        .assign(effect=effects.ravel()),
    }


def _describe(subject: Subject, pairs: list[Pair], positions: Ids) -> pd.DataFrame:
    tokenizer = subject.model.tokenizer
    return pd.DataFrame(
        {
            "pair": number,
            "set": pair.token_set,
            "rule": pair.rule,
            "donor": decode(tokenizer, pair.donor),
            "recipient": decode(tokenizer, pair.recipient),
            "target": decode(tokenizer, [pair.target]),
            "answer": decode(tokenizer, [pair.answer]),
            "positions": ",".join(map(str, resolve_positions(positions, len(pair.recipient)))),
        }
        for number, pair in enumerate(pairs)
    )


def _can_normalise(swings: stats.Array, sets: stats.Array) -> bool:
    """A ratio to a swing that may be zero is noise, however precise it looks."""
    swing = stats.mean(swings, sets)
    return bool((swing.interval()[0] if swing.n_sets > 1 else swing.value) > 0)


def normalised(effects: stats.Array, swings: stats.Array, sets: stats.Array) -> list[stats.Estimate]:
    """For each column of `effects`, its mean as a share of the mean full swing."""
    denominator = swings if _can_normalise(swings, sets) else np.zeros_like(swings)
    return [stats.ratio(column, denominator, sets) for column in effects.T]


def _estimates(effects: stats.Array, swings: stats.Array, sets: stats.Array) -> pd.DataFrame:
    return pd.DataFrame(
        {"n": len(sets), **stats.mean(column, sets).columns("effect"), **share.columns("effect_normalised")}
        for column, share in zip(effects.T, normalised(effects, swings, sets), strict=True)
    )


def _by_stream(heads: pd.DataFrame, effects: stats.Array, swings: stats.Array, sets: stats.Array) -> pd.DataFrame:
    """The sum of a stream's single-head effects, which is not the effect of patching them together."""
    groups = heads.groupby("stream", sort=False)
    counts = groups.agg(
        heads=("head", "size"),
        significant=("significant", "sum"),
        significant_t=("significant_t", "sum"),
        method=("method", lambda methods: "exact" if (methods == "exact").all() else "gradient"),
    ).reset_index()
    summed = np.stack([effects[:, groups.indices[stream]].sum(1) for stream in counts.stream], axis=1)
    return pd.concat([counts, _estimates(summed, swings, sets)], axis=1)
