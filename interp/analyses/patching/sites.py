"""Through which sites does an effect travel?"""

from typing import Literal, Unpack

import pandas as pd

from interp.analyses.pairs import pairs_to_patch
from interp.analyses.patching.effects import draw_patching, effect_keys, effect_tables, summarise_effects
from interp.arguments import Pairs, Shots
from interp.data.columns import Data, Renaming
from interp.data.dataset import Dataset
from interp.data.options import Shared
from interp.data.prompts import Positions, PositionsLike
from interp.data.sampler import Stage
from interp.edits import At, Edit, Patch, each
from interp.engine.experiment import Experiment
from interp.engine.sweep import sweep
from interp.engine.variants import Target, expand, positions_in
from interp.errors import InterpError
from interp.metrics import Metric, MetricLike
from interp.plots.figure import Figure
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.effects import effect_measure
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models
from interp.results.summaries import head_columns
from interp.results.tables import Tables

# These have no heads, so they are patched one position at a time.
_BY_POSITION = {"resid": "resid_pre", "attn": "attn_out", "mlp": "mlp_out", "symbols": "symbols"}
_SITES = {"resid": "layer input", "attn": "attention output", "mlp": "MLP output"}
PatchSite = Literal[
    "resid", "attn", "mlp", "symbols", "q", "k", "v", "pattern", "z", "z_relation", "z_symbol", "relations", "filter",
    "role_match", "role_target", "role_output", "filler",
]  # fmt: skip


@analysis(
    tables=effect_keys("patching", "site", "layer head relation position"),
    printed=Printed(
        "model site layer head relation position metric n clusters baseline effect effect_normalised p_fwer "
        "layer_effect",
        largest="effect",
    ),
)
def patch(
    model: Models,
    *,
    site: PatchSite = "resid",
    stage: Stage | None = None,
    shots: Shots = 4,
    pairs: Pairs = 32,
    data: Data | None = None,
    columns: Renaming | None = None,
    positions: PositionsLike | None = None,
    metric: MetricLike = "margin",
    unfiltered: bool = False,
    **options: Unpack[Shared],
) -> Result:
    """Patch one site in every layer, and test the exact effect of each head, relation or position there.

    Args:
        site: One position at a time: `resid` (a layer's input), `attn`, `mlp`, `symbols`. One head at a time: `q`, `k`,
            `v`, `pattern`, `z`, `z_relation`, `z_symbol`, `filter`, `role_match`, `role_target`, `role_output`,
            `filler`. One relation at a time: `relations`.
        positions: Where to patch: indices such as `4,10`, `final`, `all`, or a name from the task or the file. The
            default is `all` for `k`, `v` and the sites that go by position, and otherwise the stage's own.
        metric: `margin`, `probability`, `logprob`, `accuracy`, `kl` or a function, as for `interp.sweep`, with the
            target as the correct answer. So a patch that moves the model toward the target has a positive effect.

    Returns:
        `patching`: for each layer and unit, `effect`, `effect_normalised` and `p_fwer`, and for heads and relations
        `layer_effect`, that of all the layer's together. `patching_rules`: the units' effects for each rule.
        `patching_prompts`: each pair's effects. `patching_pairs`: the pairs. `patching_search`: how many
        were tried to find them.

    Example:
        >>> import interp
        >>> table = interp.patch("dat-tiny", site="relations", stage="abstraction", pairs=12).table
        >>> table.nlargest(1, "effect").layer.tolist()
        [0]
    """
    measured, name = Metric.of(metric), _BY_POSITION.get(site, site)
    asked = "all" if positions is None and site in (*_BY_POSITION, "k", "v") else positions

    def analyse(experiment: Experiment) -> Tables:
        Target.of(At(name, 0), experiment.model)  # before the search for pairs, which is slow
        found, where = pairs_to_patch(experiment, stage, shots, pairs, unfiltered, asked, measured)
        units, variants = (_by_position if site in _BY_POSITION else _by_unit)(experiment, found, name, where)
        swept = sweep(experiment, found, variants, [measured])
        tables = effect_tables(experiment, "patching", swept, where, units, site=site)
        if site in _BY_POSITION:
            return tables
        layers = units[["layer"]].drop_duplicates()
        together = sweep(experiment, found, [Patch(At(name, layer, None, where)) for layer in layers.layer], [measured])
        whole = summarise_effects(tables["patching_pairs"], layers, effect_measure(together, measured))
        whole = whole.query("rule == 'all'").set_index("layer").filter(like="effect").add_prefix("layer_")
        return tables | {"patching": tables["patching"].join(whole, on="layer")}

    return run_analysis(analyse)


def _by_unit(
    experiment: Experiment, pairs: Dataset, site: str, positions: Positions
) -> tuple[pd.DataFrame, list[Edit]]:
    cells = list(expand(experiment.model, each(Patch(At(site, positions=positions)), "layer", "unit"), pairs))
    units = pd.DataFrame(cell for cell, _ in cells).rename(
        columns={"unit": "relation" if site == "relations" else "head"}
    )
    return units if site == "relations" else units.merge(head_columns(experiment.model.cfg)), [
        edit for _, edit in cells
    ]


def _by_position(
    experiment: Experiment, pairs: Dataset, site: str, asked: Positions
) -> tuple[pd.DataFrame, list[Edit]]:
    """Where positions differ among the pairs, a cell is one name or index, and is shown as in the first pair."""
    positions = positions_in(experiment.model, asked)
    first, lengths = pairs[0], sorted({len(pair.tokens) for pair in pairs})
    resolved = {tuple(pair.resolve(positions)) for pair in pairs}
    cells: dict[int, int | str] = {}
    if len(resolved) == len(lengths) == 1:
        cells = {index: index for index in resolved.pop()}
    elif all(len(pair.resolve((place,))) == 1 for pair in pairs for place in positions):
        cells = {place if isinstance(place, int) else first.resolve((place,))[0]: place for place in positions}
    if not cells or len(cells) < len(positions) * (len(lengths) > 1):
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
    return units, [Patch(At(site, layer, positions=cells[position])) for layer, position in grid]


@chart("patching", "patching")
def draw_sites(table: pd.DataFrame, column: str | None = None) -> Figure:
    what = "one cell's activations"
    return draw_patching(table, column, "Patching", what, table.site.map(lambda site: _SITES.get(site, site)))
