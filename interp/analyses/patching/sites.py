"""Through which sites does an effect travel?"""

import itertools
from typing import Literal, Unpack

import pandas as pd

from interp.analyses.pairs import pairs_to_patch
from interp.analyses.patching.effects import draw_patching, effect_keys, effect_tables, summarise_effects
from interp.analyses.wording import patching_setup
from interp.arguments import Pairs, Shots
from interp.data.columns import Data, Renaming
from interp.data.dataset import Dataset
from interp.data.options import Shared
from interp.data.prompts import POOLED, Positions, PositionsLike
from interp.data.sampler import Stage
from interp.edits import At, Edit, Patch, each
from interp.engine.experiment import Experiment
from interp.engine.grids import expand
from interp.engine.sweep import Swept, sweep
from interp.engine.targets import Target, positions_in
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
    tables=effect_keys("patching", "site", "layer head relation position") | {"patching_setup": "stage"},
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
        were tried to find them. `patching_setup`: what was patched and scored, in words.

    Example:
        >>> import interp
        >>> table = interp.patch("dat-tiny", site="relations", stage="abstraction", pairs=12).table
        >>> table.nlargest(1, "effect").layer.tolist()
        [0]
    """
    measured = Metric.of(metric)
    hook = _BY_POSITION.get(site, site)
    if positions is None and site in (*_BY_POSITION, "k", "v"):
        positions = "all"

    def analyse(experiment: Experiment) -> Tables:
        model = experiment.model
        Target.of(At(hook, 0), model)  # an unknown site is refused before the search for pairs, which is slow
        dataset, where = pairs_to_patch(experiment, stage, shots, pairs, unfiltered, positions, measured)
        lay_out = _by_position if site in _BY_POSITION else _by_unit
        units, variants = lay_out(experiment, dataset, hook, where)
        swept = sweep(experiment, dataset, variants, [measured])
        tables = effect_tables(experiment, "patching", swept, where, units, site=site)
        if site not in _BY_POSITION:
            layers = units[["layer"]].drop_duplicates()
            whole_layers = [Patch(At(hook, layer, None, where)) for layer in layers.layer]
            tables["patching"] = _with_layer_effects(
                tables, layers, sweep(experiment, dataset, whole_layers, [measured])
            )
        return tables | patching_setup("patching", model, dataset, _describe_patches(site), where, measured)

    return run_analysis(analyse)


def _describe_patches(site: str) -> str:
    if site in _BY_POSITION:
        return f"the site {_BY_POSITION[site]} is patched for one layer and one position at a time"
    unit = "relation" if site == "relations" else "head"
    return f"the site {site} is patched for one {unit} at a time"


def _with_layer_effects(tables: Tables, layers: pd.DataFrame, swept: Swept) -> pd.DataFrame:
    """Give the main table with the columns `layer_effect`, from a sweep that patched each layer's units together."""
    summary = summarise_effects(tables["patching_pairs"], layers, effect_measure(swept, swept.metrics[0]))
    pooled = summary[summary.rule == POOLED].set_index("layer")
    return tables["patching"].join(pooled.filter(like="effect").add_prefix("layer_"), on="layer")


def _by_unit(
    experiment: Experiment, pairs: Dataset, site: str, positions: Positions
) -> tuple[pd.DataFrame, list[Edit]]:
    """Give a row and a patch for each head or relation of each layer."""
    grid = each(Patch(At(site, positions=positions)), "layer", "unit")
    cells = list(expand(experiment.model, grid, pairs))
    units = pd.DataFrame(place for place, _ in cells)
    patches = [edit for _, edit in cells]
    if site == "relations":
        return units.rename(columns={"unit": "relation"}), patches
    return units.rename(columns={"unit": "head"}).merge(head_columns(experiment.model.cfg)), patches


def _by_position(
    experiment: Experiment, pairs: Dataset, site: str, positions: Positions
) -> tuple[pd.DataFrame, list[Edit]]:
    """Give a row and a patch for each position of each layer. The rows show the first pair's tokens."""
    model = experiment.model
    places = _places_by_column(pairs, positions_in(model, positions))
    labels = model.position_labels(pairs[0].tokens)
    grid = list(itertools.product(range(model.cfg.n_layers), sorted(places)))
    units = pd.DataFrame(
        {"layer": layer, "position": position, "token": labels[position], "at": str(places[position])}
        for layer, position in grid
    )
    return units, [Patch(At(site, layer, positions=places[position])) for layer, position in grid]


def _places_by_column(pairs: Dataset, positions: Positions) -> dict[int, int | str]:
    """Decide the columns of a map. For the index at which each is shown, give the index or name that it patches.

    Where positions differ among the pairs, a column is one name or index, and a name is shown as in the first pair.
    """
    lengths = sorted({len(pair.tokens) for pair in pairs})
    resolved = {tuple(pair.resolve(positions)) for pair in pairs}
    places: dict[int, int | str] = {}
    if len(resolved) == len(lengths) == 1:
        places = {index: index for index in resolved.pop()}
    elif all(len(pair.resolve((place,))) == 1 for pair in pairs for place in positions):
        for place in positions:
            index = place if isinstance(place, int) else pairs[0].resolve((place,))[0]
            places[index] = place
    some_coincide = len(places) < len(positions)
    if not places or (some_coincide and len(lengths) > 1):
        raise InterpError(
            f"The pairs differ in length ({lengths[0]} to {lengths[-1]} tokens), so their positions do not correspond. "
            "Name distinct positions with columns at_NAME, or count from the end, such as --positions=-2,-1."
        )
    return places


@chart("patching", "patching")
def draw_sites(table: pd.DataFrame, column: str | None = None) -> Figure:
    site_names = table.site.map(lambda site: _SITES.get(site, site))
    return draw_patching(table, column, "Patching", "one cell's activations", site_names)
