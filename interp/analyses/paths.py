"""Along which direct paths does a head's effect travel?"""

from dataclasses import asdict
from typing import Literal, Unpack

from interp.arguments import Pairs, Shots
from interp.data.options import Shared
from interp.data.prompts import PositionsLike
from interp.data.sampler import Stage
from interp.engine.experiment import Experiment
from interp.engine.metrics import Measure, Metric
from interp.engine.pairs import PairChoice, prepare_patching
from interp.engine.patching import patch_of
from interp.engine.paths import Receivers
from interp.engine.sweep import effects_of, run_variants
from interp.errors import InterpError, NotApplicableError
from interp.io.records import Table
from interp.models.heads import HeadNames, format_heads, parse_heads
from interp.results.declaration import Printed, analysis
from interp.results.effects import Alternative, effect_keys, effect_tables
from interp.results.result import Result
from interp.results.session import Models, run_analysis, unless_usual
from interp.results.summaries import head_columns, heads_of
from interp.results.tables import Tables


@analysis(
    keys=effect_keys("paths", "to", "layer head"),
    printed=Printed("model to layer head stream n effect effect_normalised p_fwer", largest="effect"),
)
def paths(
    model: Models,
    *,
    receivers: HeadNames | None = None,
    site: Literal["q", "k", "v"] | None = None,
    stage: Stage | Literal["custom"] | None = None,
    shots: Shots = 4,
    pairs: Pairs = 32,
    pairs_file: Table | None = None,
    positions: PositionsLike | None = None,
    metric: Metric = "margin",
    alternative: Alternative = "greater",
    unfiltered: bool = False,
    **options: Unpack[Shared],
) -> Result:
    """Patch the direct paths from every head to some later heads, or to the logits.

    A direct path runs through the residual stream and MLPs, and through no other head.

    Args:
        model: A bundled model's name, a hub id, a folder or a .pt file; or several. In Python, also a loaded model,
            or a dictionary of them by label.
        receivers: The later heads, such as `9.6,9.9,10.0`. By default, the logits.
        site: Which of the receivers' inputs: `q` (the default), `k` or `v`.
        stage: Whose pairs to use: `abstraction`, `induction` (the default) or `retrieval`. See `interp.mediate`.
        shots: How many solved examples come before the query.
        pairs: How many pairs of prompts to patch, both directions together.
        pairs_file: Your own pairs, in place of the task's: a table with the columns donor, recipient, target and
            answer, or as circuit papers have them, clean, corrupted and the answers. All its rows are used.
        positions: Where the sending head is patched: indices, `final`, `all`, or a name from the task or the file.
            The default is `all` for `k` and `v`, and otherwise the stage's own.
        metric: `margin`, `probability`, `logprob`, `accuracy`, `kl` or a function, as for `interp.sweep`, with the
            target as the correct answer. So a patch that moves the model toward the target has a positive effect.
        alternative: The test: for an effect above zero (`greater`), or of either sign (`two-sided`).
        unfiltered: Also keep the pairs that the model gets wrong.
        **options: The options of every analysis.

    Returns:
        `paths`: for each sending head, `effect`, `effect_normalised` and `p_fwer`. `paths_rules`: the same for each
        rule. `paths_prompts`: each pair's effects. `paths_pairs`: the pairs. `paths_search`: how many were tried to
        find them.

    Example:
        >>> import interp
        >>> interp.paths("dat-tiny", receivers="2.0,2.1", site="q", pairs=12).table.layer.unique().tolist()
        [0, 1]
    """
    if receivers is None and site is not None:
        raise InterpError("A site is an input of the receivers. Name them, such as 9.6,9.9.")
    measure, choice = Measure.of(metric), PairChoice.of(stage, shots, pairs, unfiltered, pairs_file)
    where = "all" if positions is None and site in ("k", "v") else positions

    def analyse(experiment: Experiment) -> Tables:
        cfg = experiment.model.cfg
        if experiment.model.stack:
            raise NotApplicableError(f"Direct paths are defined within one stack, and {experiment.name} has two.")
        ends = Receivers() if receivers is None else Receivers(parse_heads(receivers, cfg), f"attn.hook_{site or 'q'}")
        senders = head_columns(cfg).query(f"layer < {max((head.layer for head in ends.heads), default=cfg.n_layers)}")
        if senders.empty:
            raise InterpError("No head comes before layer 0. Choose later receivers.")
        patching = prepare_patching(experiment, choice.suited_to(experiment, stage is not None), where, measure)
        variants = [patch_of([head], patching.positions) for head in heads_of(senders)]
        values = run_variants(experiment, patching.pairs, variants, [measure], receivers=ends)
        to = f"{site or 'q'} of {format_heads(ends.heads)}" if ends.heads else "logits"
        return effect_tables(experiment, patching, "paths", senders, effects_of(values), alternative, to=to)

    arguments = {"receivers": receivers, "site": site, "positions": where, **asdict(choice)}
    arguments |= unless_usual(measure, alternative)
    return run_analysis("paths", model, arguments, options, analyse, functions=callable(metric))
