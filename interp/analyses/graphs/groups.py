"""Turning nodes of a graph into ordinary edits."""

from collections.abc import Callable, Iterable
from typing import Any

from interp.data.prompts import PositionsLike, parse_positions
from interp.edits import At, Edit
from interp.engine.frozen import FEATURE, LOGIT, TOKEN
from interp.errors import InterpError


def edits_of(nodes: Iterable[Any], edit: Callable[[At], Edit], positions: PositionsLike | None = None) -> list[Edit]:
    """Make the edits of some rows of `graph_nodes`, at their own positions or at others. No place is edited twice."""
    other_positions = None if positions is None else parse_positions(positions)
    units_by_place: dict[tuple[Any, ...], dict[int, None]] = {}
    for node in nodes:
        if node.kind == LOGIT:
            raise InterpError(f"{node.node} is an output, so it cannot be edited. Leave the logits out.")
        if other_positions and node.site == "mlp_out":
            raise InterpError(
                f"{node.node} is the whole MLP's output at a token that has no features, so it has no counterpart at "
                "other positions. Leave it out, or leave positions out."
            )
        layer = None if node.kind == TOKEN else int(node.layer)
        units = units_by_place.setdefault((node.site, layer, other_positions or int(node.position)), {})
        if node.kind == FEATURE:
            units[int(node.unit)] = None
    return [edit(At(site, layer, list(units) or None, where)) for (site, layer, where), units in units_by_place.items()]
