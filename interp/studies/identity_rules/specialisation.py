"""How concentrated a stage is in a few heads, and how strong it is. Each choice is made on other prompts.

No measure here moves when heads are put in another order, or split into copies that share their output.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from torch import Tensor

from interp import stats
from interp.analyses.pairs import find_pairs, patch_of
from interp.data.dataset import Dataset
from interp.data.prompts import Prompt
from interp.data.sampler import TWINNED, roles_of
from interp.edits import At, Edit, Patch
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.sweep import full_effects, sweep
from interp.models.heads import all_heads, format_heads
from interp.studies.identity_rules.error_kinds import rule_discriminant
from interp.studies.identity_rules.plan import Plan
from interp.studies.identity_rules.stages import PAIR_KINDS, STAGE_POSITIONS, stage_pairs

STRONGEST = 0.1  # the share of a model's heads that specialisation counts
_ONE_ROLE = 2 / 3  # of what a layer carries at all tokens: so much at one role places the stage there


@dataclass(frozen=True)
class StageMeasures:
    """`patched` has a row for each held-out pair. `separated` has one for each held-out prompt, if rules differ."""

    patched: pd.DataFrame
    separated: pd.DataFrame | None

    def share(self, column: str) -> stats.Estimate:
        """Give a patch's share of the full effect: `effect` (the strongest heads), `of_layer` or `of_direction`."""
        full = self.patched.swing
        is_usable = stats.mean(full, self.patched["set"]).is_above_zero
        share = stats.ratio(self.patched[column], full, self.patched["set"])
        return share if is_usable and not share.is_unbounded else replace(share, value=np.nan)

    @property
    def d_prime(self) -> stats.Estimate | None:
        rows = self.separated
        return None if rows is None else stats.separation(rows.score, rows.rule == rows.rule.iloc[0], rows["set"])


def held_out_pairs(experiment: Experiment, stage: str, plan: Plan, others: Sequence[Experiment] = ()) -> Dataset:
    kind = PAIR_KINDS[stage]
    return find_pairs(experiment, kind, plan.shots, plan.judged_pairs, plan.unfiltered, split="held_out", others=others)


def measure_stage(experiment: Experiment, stage: str, plan: Plan, held_out: Dataset) -> StageMeasures:
    """Raises NotApplicableError."""
    chooser = experiment.for_choosing()
    found = find_pairs(chooser, PAIR_KINDS[stage], plan.shots, plan.pairs, plan.unfiltered)
    choosing, where = stage_pairs(experiment, stage, found), STAGE_POSITIONS[stage]
    layers = {layer: Patch(At("z", layer, positions=where)) for layer in experiment.model.cfg.attention_layers}
    layer = list(layers)[sweep(chooser, choosing, list(layers.values())).effects.mean(0).argmax()]
    heads, strongest = _strongest(chooser, choosing, where)
    variants: dict[str, Sequence[Edit]] = {"effect": strongest, "of_layer": [layers[layer]]}
    separated = None
    if PAIR_KINDS[stage] == TWINNED:
        role = _role(chooser, choosing, layer, where)
        direction, separated = _separate(experiment, plan, layer, role)
        variants["of_direction"] = [Patch(At("resid_post", layer, positions=role), direction)] * bool(direction.any())
        separated = separated.assign(model=experiment.name, stage=stage, layer=layer, place=role)
    swept = sweep(experiment, stage_pairs(experiment, stage, held_out, "held_out"), list(variants.values()))
    labels = {"model": experiment.name, "stage": stage, "heads": heads, "layer": layer, "place": where}
    effects = dict(zip(variants, swept.effects.T, strict=True), swing=full_effects(experiment, swept))
    return StageMeasures(held_out.trials[["set", "rule"]].assign(**labels, **effects), separated)


def _strongest(experiment: Experiment, pairs: Dataset, where: str) -> tuple[str, Sequence[Edit]]:
    """The patch of the strongest tenth of the heads, the last of them in part.

    They are ranked by integrated gradients, which give a third of a head a third of its score. Exact effects do not.
    """
    heads = all_heads(experiment.model.cfg)
    patches = patch_of(heads, (where,))
    scores = sweep(experiment, pairs, patches, method="integrated").effects.mean(0)
    shares = np.clip(STRONGEST * len(heads) - np.arange(len(heads)), 0, 1)
    ranked = zip(np.argsort(-scores, kind="stable"), shares, strict=True)
    chosen = {index: share for index, share in ranked if share > 0 and scores[index] > 0}
    return format_heads(heads[index] for index in chosen), [patches[index].partly(s) for index, s in chosen.items()]


def _role(experiment: Experiment, pairs: Dataset, layer: int, where: str) -> str:
    """The name of the positions at which the layer carries the rule."""
    roles = list(roles_of(pairs[0], where).values())
    patches = [Patch(At("z", layer, positions=name)) for name in (*roles, where)]
    *by_role, whole = sweep(experiment, pairs, patches).effects.mean(0)
    return roles[int(np.argmax(by_role))] if max(by_role) >= _ONE_ROLE * whole else where


def _separate(experiment: Experiment, plan: Plan, layer: int, role: str) -> tuple[np.ndarray, pd.DataFrame]:
    """The difference of the rules' mean residuals, and held-out prompts' places along a linear discriminant."""
    count = 2 * (plan.held_out_pairs or plan.prompts)
    fitting, scoring = (
        find_pairs(experiment, TWINNED, plan.shots, count, True, split=split) for split in ("discovery", "held_out")
    )
    read = partial(_mean_residuals, layer=layer, role=role)
    known = experiment.for_choosing().rows(read, fitting.prompts, "residuals").double().numpy()
    new = experiment.rows(read, scoring.prompts, "residuals").double().numpy()
    follows = (fitting.trials.rule == fitting[0].rule).to_numpy()
    discriminant = rule_discriminant(known, follows)
    scores = scoring.trials[["set", "rule"]].assign(score=discriminant.decision_function(new))
    return known[follows].mean(0) - known[~follows].mean(0), scores


def _mean_residuals(engine: Engine, prompts: Sequence[Prompt], layer: int, role: str) -> Tensor:
    site = engine.model.sites("hook_resid_post")[layer]
    return engine.read(prompts, [site], (role,), lambda seen, _: seen[site].mean((1, 2)))
