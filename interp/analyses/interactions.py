"""Does a head matter more once another is gone?"""

from typing import Literal, Unpack

import numpy as np
import pandas as pd

from interp.arguments import Pairs, Shots
from interp.data.options import Shared
from interp.data.prompts import PositionsLike, parse_positions
from interp.data.sampler import Stage
from interp.edits import At, Edit, Mean, Patch, Zero
from interp.engine.circuits import choose_pairs, with_other_answer
from interp.engine.experiment import Experiment
from interp.engine.metrics import Measure, Metric
from interp.engine.sweep import effects_of, run_variants
from interp.engine.variants import Variant
from interp.errors import InterpError
from interp.io.records import Table
from interp.models.heads import HeadNames, all_heads, parse_heads
from interp.results.declaration import Printed, analysis
from interp.results.result import Result
from interp.results.session import Models, run_analysis
from interp.results.summaries import identify, ranks_by_size, summarise, two_sided_test
from interp.results.tables import Tables


@analysis(
    keys={"interactions": "rule first second", "interactions_heads": "rule head"},
    printed=Printed(
        "model first second n interaction interaction_low interaction_high p_fwer", "rule == 'all' and rank <= 20"
    ),
)
def interactions(
    model: Models,
    *,
    heads: HeadNames | None = None,
    mode: Literal["patch", "mean", "zero"] | None = None,
    positions: PositionsLike = "final",
    metric: Metric = "margin",
    data: Table | None = None,
    stage: Stage | None = None,
    shots: Shots = 4,
    pairs: Pairs = 32,
    unfiltered: bool = False,
    **options: Unpack[Shared],
) -> Result:
    """Remove every pair of heads, and test whether that differs from the sum of removing each alone.

    A backup head shows as an effect that appears only once another head is gone.

    Args:
        model: A bundled model's name, a hub id, a folder or a .pt file; or several. In Python, also a loaded model,
            or a dictionary of them by label.
        heads: Only the pairs among these, such as `9.6,9.9,10.10`. By default, among all heads.
        mode: How a head is removed: its output becomes the donor's (`patch`), its `mean`, or `zero`. By default `patch`
            if the data has donors, and otherwise `mean`.
        positions: Where: indices, `final`, `all`, or a name from the task or from a column `at_NAME`.
        metric: `margin`, `probability`, `logprob`, `accuracy`, `kl` or a function, as for `interp.sweep`.
        data: Your own prompts: a DataFrame or a file, as for `interp.sweep`.
        stage: Without data, which of the task's pairs. For `induction` (the default) and `abstraction`, the donor has
            the same query under the other rule. For `retrieval`, it has another query.
        shots: How many solved examples come before the query.
        pairs: How many of the task's pairs.
        unfiltered: Also keep the pairs that the model gets wrong.
        **options: The options of every analysis.

    Returns:
        `interactions`: for each pair of heads, `first` and `second`, the `effect` of removing both, the `interaction`
        (that less their separate effects), its `rank` by size, and its two-sided, family-wise `p_fwer`.
        `interactions_heads`: each head's `effect` alone.

    Example:
        >>> import interp
        >>> table = interp.interactions("dat-tiny", heads="2.0,2.1,2.4", pairs=8).table.query("rule == 'all'")
        >>> sorted(table["first"] + "+" + table.second)
        ['2.0+2.1', '2.0+2.4', '2.1+2.4']
    """
    measure, where = Measure.of(metric), parse_positions(positions)

    def analyse(experiment: Experiment) -> Tables:
        chosen = sorted(all_heads(experiment.model.cfg) if heads is None else parse_heads(heads, experiment.model.cfg))
        if len(chosen) < 2:
            raise InterpError("An interaction needs at least two heads.")
        places = [At("z", *head, where) for head in chosen]
        choice = choose_pairs(data, stage, shots, pairs, unfiltered, experiment)
        prompts = with_other_answer(choice.prompts_for(experiment, [Zero(places[0])], measure.reads, donors=True))
        removal = mode or ("patch" if any(prompt.donor for prompt in prompts) else "mean")
        edits: list[Edit] = [{"patch": Patch, "mean": Mean, "zero": Zero}[removal](at) for at in places]
        first, second = np.triu_indices(len(chosen), 1)
        variants: list[Variant] = [
            *edits,
            *([edits[one], edits[other]] for one, other in zip(first, second, strict=True)),
        ]
        values = run_variants(experiment, prompts, variants, [measure])

        alone, together = np.split(effects_of(values).numpy(), [len(chosen)], axis=1)
        interaction, noise = together - alone[:, first] - alone[:, second], 3 * measure.noise(values[:, 0])
        test, ranks = two_sided_test(interaction, experiment.options.seed, noise), ranks_by_size(interaction)

        names, trials = np.array(list(map(str, chosen))), identify(prompts)
        units = pd.DataFrame({"first": names[first], "second": names[second]})
        measures = {"interaction": interaction, "effect": together}
        table = summarise(trials, units, measures, lambda *rule: {**test(*rule), "rank": ranks})
        tables = {
            "interactions": table.sort_values("rank", kind="stable", ignore_index=True),
            "interactions_heads": summarise(trials, pd.DataFrame({"head": names}), {"effect": alone}),
        }
        return {name: table.assign(mode=removal, metric=measure.name) for name, table in tables.items()}

    arguments = {"heads": heads, "mode": mode, "positions": where, "metric": measure.name}
    arguments |= choose_pairs(data, stage, shots, pairs, unfiltered).arguments()
    return run_analysis("interactions", model, arguments, options, analyse, functions=callable(metric))
