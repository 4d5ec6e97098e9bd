"""`interp explore`: every head of a model on one text or image, as a page."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from interp.arguments import checked
from interp.data.answers import read_answers
from interp.data.columns import require_no_file_name
from interp.data.prompts import Prompt, single
from interp.data.spacing import Spacing, usual_spacing
from interp.data.templates import unfilled_slot
from interp.edits import At, Patch, Zero
from interp.engine.targets import Target
from interp.errors import InterpError
from interp.io.files import PathLike
from interp.models.heads import all_heads
from interp.models.loading.load import ModelSource, load
from interp.models.model import HookedModel
from interp.models.tokens import refuse_image
from interp.plots.explorer import BYTES_PER_VALUE, Explorer, destination, image_address, render_explorer
from interp.plots.maps import picture, visible
from interp.results.result import Result
from interp.results.saved import open_run
from interp.views.colourings import contribution_colouring, run_colourings
from interp.views.explored_run import run_for_explorer
from interp.views.outcomes import BYTES_PER_OUTCOME, Effects, editable, measure_outcomes

BUDGET = 29_000_000  # bytes of data, which with the rest of the page stays under the 30 MB that can be mailed
_SINK_SHARE = 0.5  # of all attention. A first token that takes more starts out of the maps' colours


@checked
@torch.no_grad()
def explore(
    model: ModelSource,
    text: str | None = None,
    *,
    donor: str | None = None,
    image: Any = None,
    out: PathLike | None = None,
    run: Result | PathLike | None = None,
    layers: str | int | Iterable[int] | None = None,
    correct: str | int | None = None,
    wrong: str | int | None = None,
    verbatim: bool = False,
    effects: Effects = "all",
    bos: bool | None = None,
    device: str | torch.device = "auto",
    overwrite: bool = False,
    progress: bool = True,
) -> Explorer:
    """Make an offline page for exploring every head on one text or image. It shows inline in Jupyter.

    It shows what each head does for the answer, and where it looks. With a donor, heads are coloured by patching
    them from it, and the two prompts stand side by side. Without one, they are coloured by their direct contribution.
    The menu also has the effect of setting each to zero.

    Args:
        model: A bundled model's name, a hub id, a folder or a .pt file. In Python, also a loaded model.
        text: For a language model. No escape is read in it: for a newline, bash has $'one\\ntwo'.
        donor: Another text of as many tokens, from which each head and relation is patched at every position.
        image: For a vision model: a PNG or JPEG file, or pixels.
        out: Also write the page to this HTML file.
        run: A result or a saved run of this model, whose mediation effects and routing can then colour the heads too.
        layers: Such as `0,5,10-12`, to keep a long text's page within its budget. By default all.
        correct: The answer: a next token, or a class. Effects and contributions are measured on its margin over
            `wrong`. By default the answer is the model's first choice, compared with the donor's, or else
            with its own second.
        wrong: What `correct` is compared with.
        verbatim: Take the texts and the answers as they stand. Otherwise an answer that starts a new word gains its
            space, and a text with a template's slot, such as `The capital of {} is`, is refused.
        effects: What to patch and to zero, one at a time: `all` heads and relations, the `heads`, or `none`. Each
            costs up to one forward pass, so ask for fewer if a large model is slow.
        bos: Whether the text starts with the beginning-of-sequence token. By default, if the tokenizer adds one.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        overwrite: Let `out` replace a run's report. An earlier explorer is replaced without this.
        progress: Show a progress bar, with the time left.

    Returns:
        The page, with its text in `html`, and a method `save`.

    Example:
        >>> import interp
        >>> interp.explore("dat-tiny", "la^li^la\\nbo^bu^").save("explorer.html").name
        'explorer.html'
    """
    _require_compatible(text, donor, image, correct, wrong, out, overwrite)
    if not verbatim:
        _require_no_slot("text", text)
        _require_no_slot("donor", donor)
    elif text is None and correct is None:
        raise InterpError("verbatim needs a text, or correct and wrong. Give those, or leave it out.")
    if out is not None:
        destination(out, overwrite)
    hooked = load(model, device=device)
    inputs = _input(hooked, text, image, bos)
    _require_patterns(hooked)
    (tokens,) = hooked.split([inputs])
    labels = hooked.position_labels(tokens)
    chosen_layers = _parse_layers(layers, hooked.cfg.n_layers)
    donor_ids = None if donor is None else _donor_ids(hooked, donor, inputs, bos)
    _require_budget(hooked, len(labels), chosen_layers, effects, prompts=1 if donor is None else 2)
    answers = None
    if correct is not None and wrong is not None:
        answers = _answer_ids(hooked, text or "", str(correct), str(wrong), verbatim)
    colourings = []
    if run is not None:
        result = run if isinstance(run, Result) else open_run(run)
        colourings = run_colourings(result, hooked)

    explored = run_for_explorer(hooked, inputs, donor_ids, answers, chosen_layers, len(labels))
    answer, rival = explored.rivals[-1].tolist()
    prompt = Prompt(tokens, correct=single(answer), wrong=single(rival))
    if donor_ids is not None:
        (donor_tokens,) = hooked.split([donor_ids])
        prompt = replace(prompt, donor=Prompt(donor_tokens))
    places = editable(hooked, effects, chosen_layers)
    rival_names = [_answer_names(hooked, pair) for pair in explored.rivals.tolist()]
    by_contribution = contribution_colouring(explored.output_contributions(hooked), rival_names[-1])

    overview = {
        **_describe_model(hooked),
        "tokens": list(map(visible, labels)),
        "image": _describe_image(hooked, inputs),
        "rivals": rival_names,
        "first_token_is_sink": explored.share_of_first_token(chosen_layers) > _SINK_SHARE,
        "answer_given": answers is not None,
        "outcomes": measure_outcomes(hooked, prompt, Zero, places, progress),
        "donor": _describe_donor(hooked, prompt, places, progress),
        "colourings": [by_contribution, *colourings],
    }
    page = render_explorer(overview, {layer: explored.arrays(layer) for layer in chosen_layers})
    if out is not None:
        page.save(out, overwrite=overwrite)
    return page


def _require_compatible(
    text: str | None,
    donor: str | None,
    image: Any,
    correct: str | int | None,
    wrong: str | int | None,
    out: PathLike | None,
    overwrite: bool,
) -> None:
    """Refuse arguments that cannot go together, before the model is loaded."""
    is_one_text = isinstance(text, str) and image is None
    is_one_image = text is None and image is not None
    if not (is_one_text or is_one_image):
        raise InterpError("The explorer takes one text, or one image.")
    if (correct is None) != (wrong is None):
        raise InterpError("Give both correct and wrong, or neither.")
    if overwrite and out is None:
        raise InterpError("overwrite needs out. Give that, or leave it out.")
    if donor is not None and image is not None:
        raise InterpError("A donor is another text, so it cannot go with an image. For images, use interp.patch_heads.")
    require_no_file_name(text)
    require_no_file_name(donor)


def _require_no_slot(name: str, text: str | None) -> None:
    slot = unfilled_slot(text or "")
    if slot:
        raise InterpError(
            f"The {name} is a template, with the slot {slot}, which the explorer has nothing to fill in with. "
            f"Write the {name} out or, to run it as it stands, give verbatim."
        )


def _require_patterns(model: HookedModel) -> None:
    if model.cfg.headless:
        raise InterpError(f"The explorer shows heads in every layer, and {model.origin.name} has layers without any.")
    first_layer = all_heads(model.cfg)[0].layer
    Target.of(At("pattern", first_layer), model)  # refuses a model whose attention patterns cannot be read


def _input(model: HookedModel, text: str | None, image: Any, bos: bool | None) -> Tensor:
    """Give the text as [1, position], or the image as [1, channel, height, width]."""
    if model.stack:
        raise InterpError(f"The explorer shows one stack, and {model.origin.name} has two. Use interp.relation_map.")
    if text is not None:
        return model.to_tokens(text, prepend_bos=bos)
    if model.reads_text:
        raise refuse_image(model.origin.name)
    (pixels,) = model.prepare(image)
    if len(pixels) != 1:
        raise InterpError(f"The explorer takes one image, not {len(pixels)}.")
    return pixels


def _donor_ids(model: HookedModel, donor: str, text_ids: Tensor, bos: bool | None) -> Tensor:
    """Give the donor's tokens. They are [1, position], as `text_ids` are."""
    donor_ids = model.to_tokens(donor, prepend_bos=bos)
    if donor_ids.shape != text_ids.shape:
        raise InterpError(
            f"The donor has {donor_ids.shape[1]} tokens and the text {text_ids.shape[1]}, "
            f"and a patch needs as many in both. The donor's are {model.to_str_tokens(donor_ids[0])}."
        )
    if donor_ids.equal(text_ids):
        raise InterpError("The donor is the same as the text, so no patch would change anything. Give another.")
    return donor_ids


def _answer_ids(model: HookedModel, text: str, correct: str, wrong: str, verbatim: bool) -> tuple[int, int]:
    def spacing() -> Spacing:
        return usual_spacing([(text, correct), (text, wrong)], model.tokenizer)

    def first_id(name: str, answer: str) -> int:
        answers = read_answers(model, text, name, (answer,), verbatim, single=True, usual=spacing)
        return answers[0][0]

    correct_id = first_id("correct", correct)
    wrong_id = first_id("wrong", wrong)
    if correct_id == wrong_id:
        raise InterpError(
            f"correct and wrong are both {model.answer_label(correct_id)!r}, so every effect would be zero. "
            "Give two different answers."
        )
    return correct_id, wrong_id


def _parse_layers(layers: str | int | Iterable[int] | None, n_layers: int) -> list[int]:
    if layers is None:
        return list(range(n_layers))
    if isinstance(layers, str):
        parts = layers.split(",")
    elif isinstance(layers, Iterable):
        parts = [str(layer) for layer in layers] or [""]  # so that an empty list is refused, as an empty text is
    else:
        parts = [str(layers)]
    chosen: set[int] = set()
    for part in parts:
        chosen.update(_parse_range(part, n_layers))
    return sorted(chosen)


def _parse_range(part: str, n_layers: int) -> range:
    """Read one layer, such as `5`, or a range of them, such as `10-12`."""
    match = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", part)
    if match:
        first = int(match[1])
        last = int(match[2] or match[1])
        if first <= last < n_layers:
            return range(first, last + 1)
    raise InterpError(f"{part!r} is not among the layers 0 to {n_layers - 1}. Write layers like 0,2 or 0-2.")


def _require_budget(model: HookedModel, length: int, layers: list[int], effects: Effects, prompts: int) -> None:
    cfg = model.cfg
    symbol_maps = 1 if cfg.relational.n_heads else 0
    maps = cfg.n_heads + cfg.n_relations + symbol_maps
    contributions = 3 * cfg.n_heads * length  # the total, and its two terms
    bytes_per_layer = BYTES_PER_VALUE * (maps * length**2 + contributions)

    def page_size(n_layers: int) -> float:
        outcomes = len(editable(model, effects, layers[:n_layers]))
        return prompts * (bytes_per_layer * n_layers + BYTES_PER_OUTCOME * outcomes)

    size = page_size(len(layers))
    if size <= BUDGET:
        return
    layers_that_fit = sum(page_size(n_layers) <= BUDGET for n_layers in range(1, len(layers)))
    if layers_that_fit:
        advice = f"Choose up to {layers_that_fit} of them, such as --layers 0-{layers_that_fit - 1}, or shorten"
    else:
        advice = "Not even one layer fits: shorten"
    raise InterpError(
        f"{len(layers)} layers at {length} tokens would make a page of {size / 1e6:.0f} MB, "
        f"and the budget is 30 MB. {advice} the text."
    )


def _answer_names(model: HookedModel, answer_ids: Iterable[int]) -> list[str]:
    return [visible(model.answer_label(answer_id)) for answer_id in answer_ids]


def _describe_model(model: HookedModel) -> dict[str, Any]:
    cfg = model.cfg
    return {
        "model": model.origin.name,
        "masked": cfg.masked,
        "layers": cfg.n_layers,
        "heads": cfg.n_heads,
        "sensory": cfg.sensory.n_heads,
        "relations": cfg.n_relations,
        "relative": cfg.relative_symbols,
    }


def _describe_image(model: HookedModel, pixels: Tensor) -> dict[str, Any] | None:
    """Give a vision model's picture, and its width in patches. `pixels` are [1, channel, height, width]."""
    if model.cfg.image is None:
        return None
    image = picture(pixels[0].float().numpy(force=True))
    return {"address": image_address(image), "columns": pixels.shape[-1] // model.cfg.image.patch_width}


def _describe_donor(model: HookedModel, prompt: Prompt, places: list[At], progress: bool) -> dict[str, Any] | None:
    """Give the donor's tokens and its own prediction, and the outcome of patching each place from it."""
    if prompt.donor is None:
        return None
    labels = model.position_labels(prompt.donor.tokens)
    donor_with_answers = replace(prompt.donor, correct=prompt.correct, wrong=prompt.wrong)
    return {
        "tokens": list(map(visible, labels)),
        "differs": [text_id != donor_id for text_id, donor_id in zip(prompt.ids, prompt.donor.ids, strict=True)],
        "intact": measure_outcomes(model, donor_with_answers, Zero, [], progress=False)["intact"],
        "outcomes": measure_outcomes(model, prompt, Patch, places, progress),
    }
