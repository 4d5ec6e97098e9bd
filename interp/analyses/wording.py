"""Words for an experiment's sites, positions, donors and metric, from which each analysis builds its `setup_table`."""

from collections.abc import Sequence
from typing import cast

from interp.analyses.generation_scores import TextMetric
from interp.data.dataset import Dataset
from interp.data.positions import SAVED_POSITIONS
from interp.data.prompts import Positions, Prompt, format_positions
from interp.edits import At
from interp.engine.targets import positions_in
from interp.metrics import Activation, Metric
from interp.models.model import HookedModel
from interp.results.statements import listed, setup_table
from interp.results.tables import Tables

NO_DONOR = "no donor is used"

_MOST_NUMBERS = 3  # of layers or units
_MOST_POSITIONS = 6
_POSITIONS_OF_A_TEXT = {"prompt": "all of the prompt's tokens", "continuation": "the tokens that follow the prompt"}
_POSITIONS_OF_A_TASK = {
    "examples": "all of the examples' tokens",
    "query": "all of the query's tokens",
    "third_items": "the examples' answers",
    "newlines": "the ends of the examples",
}
_SCORES_OF_ANSWERS = {
    "margin": "log P({answer}) − log P({rival})",
    "probability": "P({answer}) − P({rival})",
    "logprob": "log P({answer})",
    "accuracy": "how often greedy decoding gives the {answer}",
}
_OTHER_SCORES = {
    "kl": "the KL divergence from the baseline's next-token prediction, so any change counts as positive",
    "kl_text": "the KL divergence from the baseline's predictions at every token, so any change counts as positive",
    "loss": "the next-token loss over the whole prompt, so harm counts as positive",
}


def patching_setup(
    described: str, model: HookedModel, pairs: Dataset, patched: str, positions: Positions, metric: Metric
) -> Tables:
    """Make the setup of a preset that scores the donor's target. `patched` is a clause that says what is patched."""
    return setup_table(
        described,
        stage=pairs.stage,
        edit=f"{patched}, at {describe_positions(model, pairs, positions)}",
        donor=describe_donors(pairs),
        score=describe_scores([metric], toward_donor=True),
    )


def describe_site(site: str) -> str:
    """Name a site. Only `z` needs other words than its own name."""
    return "the heads' outputs" if site == "z" else site


def describe_part(at: At) -> str:
    """Name the site, layers and units of an `At`."""
    units = cast(tuple[int, ...], at.units or ())
    if at.site == "z" and isinstance(at.layer, int) and at.layer >= 0 and len(units) == 1:
        return f"the output of head {at.layer}.{units[0]}"
    part = describe_site(at.site)
    if units:
        part = f"{_numbered('unit', units)} of {part}"
    if at.layer is not None:
        layers = [at.layer] if isinstance(at.layer, int) else at.layer
        part = f"{part} in {_numbered('layer', layers)}"
    return part


def _numbered(noun: str, numbers: Sequence[int]) -> str:
    """Write `layer 2`, or `layers 0 and 2`, or for a long list, `12 layers`."""
    if len(numbers) == 1:
        return f"{noun} {numbers[0]}"
    if len(numbers) > _MOST_NUMBERS:
        return f"{len(numbers):,} {noun}s"
    return f"{noun}s {listed([str(number) for number in numbers])}"


def describe_positions(model: HookedModel, prompts: Dataset, positions: Positions) -> str:
    """Name positions in words that can follow "at"."""
    if "all" in positions_in(model, positions):
        return "all positions"
    names = [_describe_position(model, prompts, position) for position in positions[:_MOST_POSITIONS]]
    if len(positions) > _MOST_POSITIONS:
        names.append(f"{len(positions) - _MOST_POSITIONS:,} more")
    return listed(names)


def _describe_position(model: HookedModel, prompts: Dataset, position: int | str) -> str:
    if isinstance(position, int):
        return f"position {position}"
    name = position.casefold()
    if name == "all":
        return "all positions"
    if name == "final":
        return "the final position" if model.reads_text else "the position where the output is read"
    if name in _POSITIONS_OF_A_TEXT:
        return _POSITIONS_OF_A_TEXT[name]
    if name == SAVED_POSITIONS:
        return "the positions that each row of the data lists"
    if prompts.drawn and name in _POSITIONS_OF_A_TASK:
        return _POSITIONS_OF_A_TASK[name]
    return f"the positions named {position}"


def describe_donors(pairs: Dataset) -> str:
    """Say what the donors are. That is read from the pairs, since one stage has other donors in other analyses."""
    first = pairs[0]
    if not pairs.drawn:
        return "each prompt's donor is the one that its row of the data gives"
    if pairs.control_donors:
        return (
            "each prompt has two donors, whose items are all new: the effect is that of a donor under the other rule, "
            "minus that of a donor under the same rule"
        )
    if first.counterfactual is None:
        return "the donor is a slightly changed input, which has another answer"
    if first.donor.rule == first.rule:
        return "the donor follows the same rule but asks another query, so it has another answer"
    if first.donor == first.counterfactual:
        return "the donor asks the same query under the other rule, so it has another answer"
    if all(map(_donor_has_the_same_answer, pairs)):
        return "the donor follows the other rule but has the same answer, so it carries only the rule"
    return "the donor follows the other rule, and asks another query"


def _donor_has_the_same_answer(pair: Prompt) -> bool:
    assert pair.donor is not None
    assert pair.counterfactual is not None
    # The pair's answers may have been exchanged for scoring. Its own is the one that its counterfactual lacks.
    own_answer = pair.wrong if pair.correct == pair.counterfactual.correct else pair.correct
    return pair.donor.correct == own_answer


def describe_mean(prompts: Dataset) -> str:
    """Say what a `Mean` that names no reference averages over."""
    if not any(prompt.donor for prompt in prompts):
        return f"the mean is over the prompts themselves, and {NO_DONOR}"
    return f"the mean is over the donors, and {describe_donors(prompts)}"


def describe_scores(metrics: Sequence[Metric], toward_donor: bool = False) -> str:
    """Say what the metrics score, and what the sign of an effect means."""
    if toward_donor:
        answers = {"answer": "target", "rival": "prompt's own answer"}
        sign = "so a move toward the target (the wrong answer, which the donor implies) counts as positive"
    else:
        answers = {"answer": "prompt's own answer", "rival": "wrong answer"}
        sign = "so harm to the prompt's own answer counts as negative"

    names = [metric.name for metric in metrics if metric.name in _SCORES_OF_ANSWERS]
    formulas = [_SCORES_OF_ANSWERS[name].format(**answers) for name in names]
    scores = [f"{listed(formulas)}, {sign}"] if formulas else []
    for metric in metrics:
        if isinstance(metric, TextMetric):
            scores.append(metric.describe(toward_donor))
        elif metric.function:
            scores.append(f"your {metric.name} of the logits, so a rise in it counts as positive")
        elif metric.activation:
            scores.append(f"{_describe_activation(metric.activation)}, so a rise in it counts as positive")
        elif not metric.reads:
            scores.append(_OTHER_SCORES[metric.name])
    subject = "the score is" if len(metrics) == 1 else "the scores are"
    return f"{subject} {'; and '.join(scores)}"


def _describe_activation(activation: Activation) -> str:
    at = cast(At, activation.at)
    words = f"the mean of {describe_part(at)} at the positions {format_positions(cast(Positions, at.positions))}"
    if at.keys is not None:
        words += f" and the keys {format_positions(cast(Positions, at.keys))}"
    return words if activation.direction is None else f"{words}, times a given direction"
