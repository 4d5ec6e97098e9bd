"""Where is each stage of the circuit: which heads carry the rule, at which tokens, and which fetch the answer?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Unpack

import pandas as pd
from torch import Tensor

from interp.arguments import Pairs, Shots
from interp.data.options import Shared
from interp.data.prompts import Prompt
from interp.data.sampler import TWINNED, roles_of
from interp.engine.experiment import Experiment
from interp.engine.pairs import PairChoice, Patching, find_pairs, patching_of
from interp.engine.patching import Method, head_effects, patch_of, screened
from interp.engine.sweep import effects_of, run_variants
from interp.engine.variants import Variant
from interp.models.heads import all_heads
from interp.results.declaration import Printed, analysis
from interp.results.effects import effect_keys, effect_tables, label_patching, shares_of_swing
from interp.results.result import Result
from interp.results.session import Models, run_analysis, those_that_apply
from interp.results.summaries import head_columns, heads_of, summarise
from interp.results.tables import Tables, join_tables

PLACES = {"abstraction": "examples", "induction": "query", "retrieval": "final"}
PAIR_KINDS = {"abstraction": TWINNED, "induction": TWINNED, "retrieval": "retrieval"}  # as `find_pairs` names them


@analysis(
    keys={"stages_roles": "stage shots place rule role layer stream"} | effect_keys("stages", "", "layer head"),
    printed=Printed(
        "model stage place layer head stream n effect effect_normalised p_fwer significant",
        largest="effect",
        within="model stage",
    ),
)
def locate(
    model: Models,
    *,
    shots: Shots = 4,
    pairs: Pairs = 32,
    method: Method = "exact",
    roles: bool = True,
    unfiltered: bool = False,
    **options: Unpack[Shared],
) -> Result:
    """Find the heads of each stage of the circuit, at whichever tokens the model has put that stage.

    Abstraction heads carry the rule within the examples, and induction heads bring it to the query. Each head is
    patched from two donors whose items are all new: one follows the other rule, and one the same rule. The effect is
    the difference, so a head that copies tokens scores zero, and so does mere damage. Retrieval heads fetch the answer
    at the final position, and are found as by `interp.mediate`.

    Args:
        model: A bundled model's name, a hub id, a folder or a .pt file; or several. In Python, also a loaded model,
            or a dictionary of them by label.
        shots: How many solved examples come before the query.
        pairs: How many prompts to patch for each stage, both rules together.
        method: For single heads: `exact`; `gradient`, a first-order estimate; or `screen`, which makes the largest
            estimates exact. Unlike that of `interp.mediate`, this screen can miss a head on which the model is
            saturated. `integrated` gives the gradient here.
        roles: Also patch each layer's sensory and relational heads at each role in a line, such as its first item.
        unfiltered: Also keep the prompts that the model gets wrong.
        **options: The options of every analysis.

    Returns:
        `stages`: for each stage and head, the `place` of the patch, `effect`, `effect_normalised` (its share of the
        change when the whole prompt is replaced) and the family-wise `p_fwer`. `stages_roles`: the effect of each
        layer and stream at each role, and at `all` together. `stages_rules`: the heads' effects for each rule.
        `stages_prompts`: each prompt's. `stages_pairs`: the prompts, each with its `donor` and its `same_rule_donor`.
        `stages_search`: how many were tried to find ones that the model gets right.

    Example:
        >>> import interp
        >>> table = interp.locate("dat-tiny", pairs=12, roles=False).table
        >>> table.query("stage == 'induction'").nlargest(1, "effect")[["place", "layer", "head"]].values.tolist()
        [['query', 1, 1]]
    """
    arguments = {"shots": shots, "pairs": pairs, "method": method, "roles": roles, "unfiltered": unfiltered}
    return run_analysis(
        "locate",
        model,
        arguments,
        options,
        lambda experiment: stage_tables(experiment, shots, pairs, unfiltered, method, roles),
    )


@dataclass(frozen=True)
class StagePatching:
    """One stage's prompts, ready to be patched."""

    experiment: Experiment
    patching: Patching
    same_rule: list[Prompt]  # the same prompts with the donors whose effect is subtracted; none for retrieval

    @classmethod
    def of(
        cls,
        experiment: Experiment,
        choice: PairChoice,
        pairs: list[Prompt],
        split: str,
        search: pd.DataFrame | None = None,
    ) -> "StagePatching":
        """From pairs of the stage's kind, which `find_pairs` drew from `split`."""
        patching = patching_of(experiment, choice, pairs, (PLACES[choice.stage],), search=search)
        if PAIR_KINDS[choice.stage] != TWINNED:
            return cls(experiment, patching, [])
        sampler = experiment.sampler(choice.shots or 0)
        donors = [sampler.fresh_donors(pair, split) for pair in pairs]
        other_rule, same_rule = (
            [replace(pair, donor=both[side]) for pair, both in zip(patching.pairs, donors, strict=True)]
            for side in (0, 1)
        )
        return cls(experiment, replace(patching, pairs=other_rule), same_rule)

    def effects(self, variants: Sequence[Variant]) -> Tensor:
        """[pair, variant]."""
        return self._contrast(effects_of(run_variants(self.experiment, self._both, variants)))

    def of_each_head(self, method: str) -> tuple[Tensor, list[str]]:
        """The effects [pair, head], and how each head's were found."""
        heads, positions = all_heads(self.experiment.model.cfg), self.patching.positions
        first = "exact" if method == "exact" else "gradient"
        effects = self._contrast(head_effects(self.experiment, self._both, positions, first)[0].flatten(1))
        # Screening goes by the difference between the donors, or it would spend its exact runs on damage.
        largest, _ = screened(effects)
        if method == "screen":
            effects[:, largest] = self.effects([patch_of([heads[number]], positions) for number in largest])
        return effects, ["exact" if method == "screen" and each in largest else first for each in range(len(heads))]

    @property
    def _both(self) -> list[Prompt]:
        return [*self.patching.pairs, *self.same_rule]

    def _contrast(self, effects: Tensor) -> Tensor:
        count = len(self.same_rule)
        return effects[:count] - effects[count:] if count else effects


def stage_tables(
    experiment: Experiment, shots: int, pairs: int, unfiltered: bool, method: str, roles: bool = True
) -> Tables:
    experiment.model.require_text("Locating stages")
    found = cache(lambda kind: find_pairs([experiment], kind, shots, pairs, filtered=not unfiltered))

    def of_stage(stage: str) -> Tables:
        if PAIR_KINDS[stage] == TWINNED:
            experiment.sampler(shots).require_rivals(f"The stage {stage}")
        accepted, search = found(PAIR_KINDS[stage])
        prepared = StagePatching.of(experiment, PairChoice(stage, shots, pairs, unfiltered), accepted, "test", search)
        effects, methods = prepared.of_each_head(method)
        heads = head_columns(experiment.model.cfg).assign(method=methods)
        tables = effect_tables(experiment, prepared.patching, "stages", heads, effects)
        donors = [experiment.model.describe(each.donor.tokens) for each in prepared.same_rule if each.donor]
        tables["stages_pairs"]["same_rule_donor"] = donors or ""
        return tables | (_by_role(prepared, heads, tables["stages_pairs"]) if roles else {})

    steps = [(experiment, f"locating {stage}", partial(of_stage, stage)) for stage in PLACES]
    return join_tables(tables for _, tables in those_that_apply(steps))


def _by_role(prepared: StagePatching, heads: pd.DataFrame, pairs: pd.DataFrame) -> Tables:
    """All of a layer's heads of one stream are patched together, at one role."""
    patching = prepared.patching
    # The whole place too, since a model can spread the rule so that no one role carries it.
    roles = roles_of(patching.pairs[0], patching.place) | {"all" if prepared.same_rule else "final": patching.place}
    groups = list(heads.groupby(["layer", "stream"], sort=False))
    units = pd.DataFrame([(role, *key) for role in roles for key, _ in groups], columns=["role", "layer", "stream"])
    variants = [patch_of(heads_of(rows), (name,)) for name in roles.values() for _, rows in groups]
    effects, swings = prepared.effects(variants).numpy(), patching.swings.numpy()
    table = summarise(
        pairs, units, {"effect": effects}, lambda mask, sets: shares_of_swing(effects[mask], swings[mask], sets)
    )
    return label_patching({"stages_roles": table}, patching)
