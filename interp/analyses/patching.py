"""Through which sites does an effect travel?"""

from dataclasses import asdict
from typing import Literal, Unpack

import numpy as np
import pandas as pd

from interp.arguments import Pairs, Shots
from interp.data.options import Shared
from interp.data.prompts import PositionsLike
from interp.data.sampler import Stage
from interp.edits import At, Patch
from interp.engine.experiment import Experiment
from interp.engine.metrics import Measure, Metric
from interp.engine.pairs import PairChoice, Patching, prepare_patching
from interp.engine.sweep import effects_of, run_variants
from interp.engine.variants import Target
from interp.errors import InterpError, NotApplicableError
from interp.io.records import Table
from interp.results.declaration import Printed, analysis
from interp.results.effects import Alternative, effect_keys, effect_tables
from interp.results.result import Result
from interp.results.session import Models, run_analysis, unless_usual
from interp.results.summaries import head_columns
from interp.results.tables import Tables

# These have no heads, so they are patched one position at a time.
_BY_POSITION = {"resid": "resid_pre", "attn": "attn_out", "mlp": "mlp_out", "symbols": "symbols"}
PatchSite = Literal[
    "resid", "attn", "mlp", "symbols", "q", "k", "v", "pattern", "z", "z_relation", "z_symbol", "relations", "filter",
    "role_match", "role_target", "role_output", "filler",
]  # fmt: skip


@analysis(
    keys=effect_keys("patching", "site", "layer head relation position"),
    printed=Printed("model site layer head relation position n effect effect_normalised p_fwer", largest="effect"),
)
def patch(
    model: Models,
    *,
    site: PatchSite = "resid",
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
    """Patch one site in every layer, and test the exact effect of each head, relation or position there.

    Args:
        model: A bundled model's name, a hub id, a folder or a .pt file; or several. In Python, also a loaded model,
            or a dictionary of them by label.
        site: One position at a time: `resid` (a layer's input), `attn`, `mlp`, `symbols`. One head at a time: `q`, `k`,
            `v`, `pattern`, `z`, `z_relation`, `z_symbol`, `filter`, `role_match`, `role_target`, `role_output`,
            `filler`. One relation at a time: `relations`.
        stage: Whose pairs to use: `abstraction`, `induction` (the default) or `retrieval`. See `interp.mediate`.
        shots: How many solved examples come before the query.
        pairs: How many pairs of prompts to patch, both directions together.
        pairs_file: Your own pairs, in place of the task's: a table with the columns donor, recipient, target and
            answer, or as circuit papers have them, clean, corrupted and the answers. All its rows are used.
        positions: Where to patch: indices such as `4,10`, `final`, `all`, or a name from the task or the file. The
            default is `all` for `k`, `v` and the sites that go by position, and otherwise the stage's own.
        metric: `margin`, `probability`, `logprob`, `accuracy`, `kl` or a function, as for `interp.sweep`, with the
            target as the correct answer. So a patch that moves the model toward the target has a positive effect.
        alternative: The test: for an effect above zero (`greater`), or of either sign (`two-sided`).
        unfiltered: Also keep the pairs that the model gets wrong.
        **options: The options of every analysis.

    Returns:
        `patching`: for each layer and unit, `effect`, `effect_normalised` and `p_fwer`. `patching_rules`: the same for
        each rule. `patching_prompts`: each pair's effects. `patching_pairs`: the pairs. `patching_search`: how many
        were tried to find them.

    Example:
        >>> import interp
        >>> table = interp.patch("dat-tiny", site="relations", stage="abstraction", pairs=12).table
        >>> table.nlargest(1, "effect").layer.tolist()
        [0]
    """
    measure, choice = Measure.of(metric), PairChoice.of(stage, shots, pairs, unfiltered, pairs_file)
    where = "all" if positions is None and site in (*_BY_POSITION, "k", "v") else positions
    name = _BY_POSITION.get(site, site)

    def analyse(experiment: Experiment) -> Tables:
        if not any(
            each.endswith(f"hook_{name}")
            for each in experiment.model.hook_dict
            if experiment.model.hook_name(0, "") in each
        ):
            raise NotApplicableError(f"{experiment.name} has no {site} to patch. Choose another site.")
        hook = Target.of(At(name, 0), experiment.model).hook
        patching = prepare_patching(experiment, choice.suited_to(experiment, stage is not None), where, measure)
        units, places = (_by_position if site in _BY_POSITION else _by_unit)(experiment, patching, name, hook)
        values = run_variants(experiment, patching.pairs, list(map(Patch, places)), [measure])
        return effect_tables(experiment, patching, "patching", units, effects_of(values), alternative, site=site)

    arguments = {"site": site, "positions": where, **asdict(choice), **unless_usual(measure, alternative)}
    return run_analysis("patch", model, arguments, options, analyse, functions=callable(metric))


def _by_unit(experiment: Experiment, patching: Patching, site: str, hook: str) -> tuple[pd.DataFrame, list[At]]:
    cfg, count = experiment.model.cfg, experiment.model.n_units(hook)
    if site == "relations":
        units = pd.DataFrame(np.ndindex(cfg.n_layers, count), columns=["layer", "relation"])
    else:  # the terms of z exist only for the relational heads, which come last
        units = head_columns(cfg).query(f"head >= {cfg.n_heads - count}").reset_index(drop=True)
    return units, [At(site, layer, unit, patching.positions) for layer, unit in units.iloc[:, :2].to_numpy().tolist()]


def _by_position(experiment: Experiment, patching: Patching, site: str, hook: str) -> tuple[pd.DataFrame, list[At]]:
    """Where positions differ among the pairs, a cell is one name or index, and is shown as in the first pair."""
    first, lengths = patching.pairs[0], sorted({len(pair.tokens) for pair in patching.pairs})
    resolved = {tuple(pair.resolve(patching.positions)) for pair in patching.pairs}
    cells: dict[int, int | str] = {}
    if len(resolved) == len(lengths) == 1:
        cells = {index: index for index in resolved.pop()}
    elif all(len(pair.resolve((place,))) == 1 for pair in patching.pairs for place in patching.positions):
        cells = {place if isinstance(place, int) else first.resolve((place,))[0]: place for place in patching.positions}
    if not cells or len(cells) < len(patching.positions) * (len(lengths) > 1):
        raise InterpError(
            f"The pairs differ in length ({lengths[0]} to {lengths[-1]} tokens), so their positions do not correspond. "
            "Name distinct positions with columns at_NAME, or count from the end, such as --positions=-2,-1."
        )
    labels = experiment.model.position_labels(first.tokens)
    grid = [(layer, position) for layer in range(experiment.model.cfg.n_layers) for position in sorted(cells)]
    units = pd.DataFrame(
        {"layer": layer, "position": position, "token": labels[position], "at": str(cells[position])}
        for layer, position in grid
    )
    return units, [At(site, layer, positions=cells[position]) for layer, position in grid]
