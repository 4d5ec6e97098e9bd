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
    """What was measured of one stage in one model."""

    patched: pd.DataFrame  # a row for each held-out pair
    separated: pd.DataFrame | None  # a row for each held-out prompt, for the stages that carry the rule

    def share(self, column: str) -> stats.Estimate:
        """Give a patch's share of the full effect: `effect` (the strongest heads), `of_layer` or `of_direction`."""
        full_effect = self.patched.swing
        clusters = self.patched["set"]
        share = stats.ratio(self.patched[column], full_effect, clusters)
        if stats.mean(full_effect, clusters).is_above_zero and not share.is_unbounded:
            return share
        return replace(share, value=np.nan)

    @property
    def d_prime(self) -> stats.Estimate | None:
        """How far apart the two rules lie in the residual stream, in standard deviations."""
        rows = self.separated
        if rows is None:
            return None
        return stats.separation(rows.score, rows.rule == rows.rule.iloc[0], rows["set"])


def held_out_pairs(experiment: Experiment, stage: str, plan: Plan, others: Sequence[Experiment] = ()) -> Dataset:
    """Find the pairs on which a stage is judged. Unless the plan is unfiltered, `others` must get them right too."""
    kind = PAIR_KINDS[stage]
    return find_pairs(experiment, kind, plan.shots, plan.judged_pairs, plan.unfiltered, split="held_out", others=others)


def measure_stage(experiment: Experiment, stage: str, plan: Plan, held_out: Dataset) -> StageMeasures:
    """Choose a stage's heads, layer and direction on other pairs, and then patch them in the `held_out` pairs.

    Raises:
        NotApplicableError: If there are too few pairs to choose on.
    """
    positions = STAGE_POSITIONS[stage]
    chooser = experiment.for_choosing()
    choosing_pairs = find_pairs(chooser, PAIR_KINDS[stage], plan.shots, plan.pairs, plan.unfiltered)
    choosing_pairs = stage_pairs(experiment, stage, choosing_pairs)
    layer = _strongest_layer(chooser, choosing_pairs, positions)
    heads, head_patches = _strongest_heads(chooser, choosing_pairs, positions)
    variants: dict[str, Sequence[Edit]] = {"effect": head_patches, "of_layer": [_layer_patch(layer, positions)]}

    separated = None
    if PAIR_KINDS[stage] == TWINNED:
        role = _role(chooser, choosing_pairs, layer, positions)
        direction, separated = _separate(experiment, plan, layer, role)
        separated = separated.assign(model=experiment.name, stage=stage, layer=layer, place=role)
        if direction.any():
            variants["of_direction"] = [Patch(At("resid_post", layer, positions=role), direction)]
        else:
            variants["of_direction"] = []

    judged_pairs = stage_pairs(experiment, stage, held_out, "held_out")
    swept = sweep(experiment, judged_pairs, list(variants.values()))
    labels = {"model": experiment.name, "stage": stage, "heads": heads, "layer": layer, "place": positions}
    effects = dict(zip(variants, swept.effects.T, strict=True))
    patched = held_out.trials[["set", "rule"]].assign(**labels, **effects, swing=full_effects(experiment, swept))
    return StageMeasures(patched, separated)


def _layer_patch(layer: int, positions: str) -> Patch:
    return Patch(At("z", layer, positions=positions))


def _strongest_layer(experiment: Experiment, pairs: Dataset, positions: str) -> int:
    """Find the layer whose heads, patched together, have the largest effect."""
    layers = list(experiment.model.cfg.attention_layers)
    patches = [_layer_patch(layer, positions) for layer in layers]
    effects = sweep(experiment, pairs, patches).effects.mean(0)
    return layers[effects.argmax()]


def _strongest_heads(experiment: Experiment, pairs: Dataset, positions: str) -> tuple[str, Sequence[Edit]]:
    """Give the names and the patches of the strongest tenth of the heads. The last of them is patched in part.

    They are ranked by integrated gradients, which give a third of a head a third of its score. Exact effects do not.
    """
    heads = all_heads(experiment.model.cfg)
    patches = patch_of(heads, (positions,))
    scores = sweep(experiment, pairs, patches, method="integrated").effects.mean(0)
    ranking = np.argsort(-scores, kind="stable")
    shares_by_rank = np.clip(STRONGEST * len(heads) - np.arange(len(heads)), 0, 1)  # 1, 1, 0.4, 0, … of 24 heads
    chosen_heads = []
    chosen_patches = []
    for index, share in zip(ranking, shares_by_rank, strict=True):
        if share > 0 and scores[index] > 0:
            chosen_heads.append(heads[index])
            chosen_patches.append(patches[index].partly(share))
    return format_heads(chosen_heads), chosen_patches


def _role(experiment: Experiment, pairs: Dataset, layer: int, positions: str) -> str:
    """Name the positions at which the layer carries the rule: those of one role, or else all of `positions`."""
    roles = list(roles_of(pairs[0], positions).values())
    patches = [_layer_patch(layer, name) for name in (*roles, positions)]
    *effects_by_role, whole_effect = sweep(experiment, pairs, patches).effects.mean(0)
    if max(effects_by_role) >= _ONE_ROLE * whole_effect:
        return roles[int(np.argmax(effects_by_role))]
    return positions


def _separate(experiment: Experiment, plan: Plan, layer: int, role: str) -> tuple[np.ndarray, pd.DataFrame]:
    """Give the difference of the rules' mean residuals, and the held-out prompts' scores on a linear discriminant."""
    count = 2 * (plan.held_out_pairs or plan.prompts)
    fitting = find_pairs(experiment, TWINNED, plan.shots, count, unfiltered=True, split="discovery")
    held_out = find_pairs(experiment, TWINNED, plan.shots, count, unfiltered=True, split="held_out")
    read = partial(_mean_residuals, layer=layer, role=role)
    fitting_residuals = experiment.for_choosing().rows(read, fitting.prompts, "residuals").double().numpy()
    held_out_residuals = experiment.rows(read, held_out.prompts, "residuals").double().numpy()

    has_first_rule = (fitting.trials.rule == fitting[0].rule).to_numpy()
    direction = fitting_residuals[has_first_rule].mean(0) - fitting_residuals[~has_first_rule].mean(0)
    discriminant = rule_discriminant(fitting_residuals, has_first_rule)
    scores = discriminant.decision_function(held_out_residuals)
    return direction, held_out.trials[["set", "rule"]].assign(score=scores)


def _mean_residuals(engine: Engine, prompts: Sequence[Prompt], layer: int, role: str) -> Tensor:
    """Read the residual stream after a layer, averaged over the positions of a role, as [prompt, width]."""
    site = engine.model.sites("hook_resid_post")[layer]
    return engine.read(prompts, [site], (role,), lambda seen, _: seen[site].mean((1, 2)))
