"""`interp explore`: every head of a model on one text or image, as a page."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.arguments import checked
from interp.data.answers import read_answers
from interp.data.columns import require_no_file_name
from interp.data.prompts import Prompt, single
from interp.data.spacing import usual_spacing
from interp.edits import At, Patch, Zero
from interp.engine.variants import Target
from interp.errors import InterpError
from interp.io.files import PathLike
from interp.models.heads import all_heads
from interp.models.loading.load import ModelSource, load
from interp.models.model import Cache, HookedModel
from interp.models.tokens import refuse_image
from interp.plots.explorer import BYTES_PER_VALUE, Explorer, destination, image_address, render_explorer
from interp.plots.maps import picture, visible
from interp.results.result import Result
from interp.results.saved import open_run
from interp.views.outcomes import BYTES_PER_OUTCOME, Effects, editable, measure_outcomes

BUDGET = 29_000_000  # bytes of data, which with the rest of the page stays under the 30 MB that can be mailed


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
        text: For a language model. It is taken as it is: for a newline, bash has $'one\\ntwo'.
        donor: Another text of as many tokens, from which each head and relation is patched at every position.
        image: For a vision model: a PNG or JPEG file, or pixels.
        out: Also write the page to this HTML file.
        run: A result or a saved run of this model, whose mediation effects and routing can then colour the heads too.
        layers: Such as `0,5,10-12`, to keep a long text's page within its budget. By default all.
        correct: The answer: a next token, or a class. Effects and contributions are measured on its margin over
            `wrong`. By default the answer is the model's first choice, compared with the donor's, or else
            with its own second.
        wrong: What `correct` is compared with.
        verbatim: Take both answers as they stand. Otherwise one that starts a new word gains its space.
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
    if isinstance(text, str) == (image is not None) or not isinstance(text, str | None):
        raise InterpError("The explorer takes one text, or one image.")
    if (correct is None) != (wrong is None):
        raise InterpError("Give both correct and wrong, or neither.")
    if (verbatim and correct is None) or (overwrite and out is None):
        raise InterpError("verbatim needs correct and wrong, and overwrite needs out. Give those, or leave it out.")
    if donor is not None and image is not None:
        raise InterpError("A donor is another text, so it cannot go with an image. For images, use interp.patch_heads.")
    for each in (text, donor):
        require_no_file_name(each)
    if out is not None:
        destination(out, overwrite)
    hooked = load(model, device=device)
    cfg, given = hooked.cfg, _input(hooked, text, image, bos)
    if cfg.headless:
        raise InterpError(f"The explorer shows heads in every layer, and {hooked.origin.name} has layers without any.")
    Target.of(At("pattern", all_heads(cfg)[0].layer), hooked)
    (tokens,) = hooked.split([given])
    labels = hooked.position_labels(tokens)
    chosen = _parse_layers(layers, cfg.n_layers)
    other = None if donor is None else _donor(hooked, donor, given, bos)
    _require_budget(hooked, len(labels), chosen, effects, prompts=1 + (other is not None))
    answers = None if correct is None or wrong is None else _answers(hooked, text or "", correct, wrong, verbatim)
    colourings = [] if run is None else _run_colourings(run if isinstance(run, Result) else open_run(run), hooked)

    hooked.require_analysable()
    if hooked.is_hooked:
        hooked.final([given])  # refuses a hook on the output, which the direct contributions would leave out
    direct = {site.name for site in hooked.direct_sites()}

    def wanted(name: str) -> bool:
        if name.endswith(("hook_pattern", "hook_filter", "hook_relations", "hook_symbols")):
            return int(name.split(".")[1]) in chosen
        return name in direct

    logits, cache = hooked.run_with_cache(given, names_filter=wanted)
    if not logits.isfinite().all():
        raise InterpError(f"{hooked.origin.name} gave non-finite logits. Check its weights and any attached hooks.")
    rivals = logits[0].topk(2).indices.expand(len(labels), 2).clone()
    output = slice(-1, None) if hooked.reads_text else slice(None)
    of_donor = None if other is None else hooked.run_with_cache(other, names_filter=wanted)
    if answers:
        rivals[output] = rivals.new_tensor(answers)
    elif of_donor and (its_own := of_donor[0][0, -1].argmax()) != rivals[-1, 0]:
        rivals[-1, 1] = its_own
    answer, rival = rivals[-1].tolist()
    prompt = Prompt(tokens, correct=single(answer), wrong=single(rival))
    prompt = prompt if other is None else replace(prompt, donor=Prompt(hooked.split([other])[0]))
    places = editable(hooked, effects, chosen)
    contributions = _contributions(hooked, cache, rivals)
    names = [[visible(hooked.answer_label(index)) for index in pair] for pair in rivals.tolist()]
    caption = f"direct contribution to “{names[-1][0]}” over “{names[-1][1]}” in the output (logits)"
    totals = contributions["total"][:, :, output].sum(-1)
    colourings.insert(0, {"key": "contribution", "label": caption, "values": totals.flatten().tolist()})

    overview = {
        "model": hooked.origin.name,
        "tokens": list(map(visible, labels)),
        "masked": cfg.masked,
        "image": cfg.image
        and {
            "address": image_address(picture(given[0].float().numpy(force=True))),
            "columns": given.shape[-1] // cfg.image.patch_width,
        },
        "rivals": names,
        "answer_given": answers is not None,
        "outcomes": measure_outcomes(hooked, prompt, Zero, places, progress),
        "donor": prompt.donor
        and {
            "tokens": list(map(visible, hooked.position_labels(prompt.donor.tokens))),
            "outcomes": measure_outcomes(hooked, prompt, Patch, places, progress),
        },
        "layers": cfg.n_layers,
        "heads": cfg.n_heads,
        "sensory": cfg.sensory.n_heads,
        "relations": cfg.n_relations,
        "relative": cfg.relative_symbols,
        "colourings": colourings,
    }
    arrays = {
        layer: _layer_arrays(cache, layer) | {name: each[layer] for name, each in contributions.items()}
        for layer in chosen
    }
    for layer in chosen if of_donor else ():
        donated = _layer_arrays(of_donor[1], layer)  # type: ignore[index]
        arrays[layer] |= {f"donor_{name}": donated[name] for name in donated.keys() - {"symbols"}}
    page = render_explorer(
        overview,
        {layer: {name: each.float().cpu().numpy() for name, each in parts.items()} for layer, parts in arrays.items()},
    )
    if out is not None:
        page.save(out, overwrite=overwrite)
    return page


def _input(model: HookedModel, text: str | None, image: Any, bos: bool | None) -> Tensor:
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


def _donor(model: HookedModel, text: str, prompt: Tensor, bos: bool | None) -> Tensor:
    donor = model.to_tokens(text, prepend_bos=bos)
    if donor.shape != prompt.shape:
        raise InterpError(
            f"The donor has {donor.shape[1]} tokens and the text {prompt.shape[1]}, and a patch needs as many in both. "
            f"The donor's are {model.to_str_tokens(donor[0])}."
        )
    if donor.equal(prompt):
        raise InterpError("The donor is the same as the text, so no patch would change anything. Give another.")
    return donor


def _answers(model: HookedModel, text: str, correct: str | int, wrong: str | int, verbatim: bool) -> tuple[int, int]:
    both = [str(correct), str(wrong)]
    usual = partial(usual_spacing, [(text, each) for each in both])
    first, second = (
        read_answers(model, text, name, (each,), verbatim, True, lambda: usual(model.tokenizer))[0][0]
        for name, each in zip(("correct", "wrong"), both, strict=True)
    )
    ids = first, second
    if ids[0] == ids[1]:
        raise InterpError(
            f"correct and wrong are both {model.answer_label(ids[0])!r}, so every effect would be zero. "
            "Give two different answers."
        )
    return ids


def _parse_layers(layers: str | int | Iterable[int] | None, n_layers: int) -> list[int]:
    if layers is None:
        return list(range(n_layers))
    parts = (
        layers.split(",") if isinstance(layers, str) else map(str, layers if isinstance(layers, Iterable) else [layers])
    )
    chosen: set[int] = set()
    for part in list(parts) or [""]:
        match = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < n_layers:
            raise InterpError(f"{part!r} is not among the layers 0 to {n_layers - 1}. Write layers like 0,2 or 0-2.")
        chosen.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(chosen)


def _require_budget(model: HookedModel, length: int, layers: list[int], effects: Effects, prompts: int) -> None:
    cfg = model.cfg
    maps = cfg.n_heads + cfg.n_relations + bool(cfg.relational.n_heads)
    per_layer = BYTES_PER_VALUE * (maps * length**2 + 3 * cfg.n_heads * length)

    def size(count: int) -> float:
        return prompts * (per_layer * count + BYTES_PER_OUTCOME * len(editable(model, effects, layers[:count])))

    if size(len(layers)) > BUDGET:
        room = sum(size(count) <= BUDGET for count in range(1, len(layers)))
        advice = (
            f"Choose up to {room} of them, such as --layers 0-{room - 1}, or shorten"
            if room
            else "Not even one layer fits: shorten"
        )
        raise InterpError(
            f"{len(layers)} layers at {length} tokens would make a page of {size(len(layers)) / 1e6:.0f} MB, "
            f"and the budget is 30 MB. {advice} the text."
        )


def _contributions(model: HookedModel, cache: Cache, rivals: Tensor) -> dict[str, Tensor]:
    """Each head's direct contribution at each position, [layer, head, position], whole and by term."""
    seen = {site: cache[site.name][0].float() for site in model.direct_sites()}
    share = torch.ones(len(rivals), device=rivals.device)
    if model.cfg.image:  # there is one output, from the class token or from the mean of all positions
        share = share / len(share) if model.read_positions is None else F.pad(share[:1], (0, len(share) - 1))
        last = model.blocks[-1].hook_resid_post
        seen[last] = (share @ seen[last]).expand_as(seen[last])
    attribution = model.attribute(seen, *rivals.T)
    terms = {"total": attribution.heads}
    if model.cfg.splits_relations:
        terms |= {"relation_term": attribution.relation_terms, "symbol_term": attribution.symbol_terms}
    return {name: share * values.permute(1, 2, 0) for name, values in terms.items()}


def _layer_arrays(cache: Cache, layer: int) -> dict[str, Tensor]:
    arrays = {"patterns": cache[cache.owner.hook_name(layer, cache.owner.mixing)][0]}
    if (relations := cache.cache_dict.get(f"blocks.{layer}.attn.hook_relations")) is not None:
        arrays["relations"] = relations[0].permute(2, 0, 1)
    if (symbols := cache.cache_dict.get(f"blocks.{layer}.hook_symbols")) is not None:
        unit = F.normalize(symbols.float(), dim=-1)
        arrays["symbols"] = unit @ unit[0, 0] if cache.owner.cfg.relative_symbols else unit[0] @ unit[0].T
    return arrays


def _run_colourings(result: Result, model: HookedModel) -> list[dict[str, Any]]:
    fingerprints, described = (model.quick_fingerprint(), model.fingerprint()), result.manifest.get("models")
    if not described:
        raise InterpError("The run has neither mediation nor routing. Give one from mediate, route or study.")
    name = next((name for name, each in described.items() if each["fingerprint"] in fingerprints), None)
    if name is None:
        raise InterpError(
            f"The run has no results for the weights of {model.origin.name}. It holds {', '.join(described)}."
        )

    def colouring(key: str, label: str, rows: Any, column: str, marks: str, meaning: str) -> dict[str, Any]:
        ordered = rows.set_index(["layer", "head"]).loc[all_heads(model.cfg)]
        return {
            "key": key,
            "label": label,
            "values": ordered[column].tolist(),
            "marks": ordered[marks].tolist(),
            "marked": meaning,
        }

    colourings = []
    if (table := result.tables.get("mediation")) is not None:
        for stage, rows in table[table.model == name].groupby("stage", sort=False):
            estimated = "" if (rows.method == "exact").all() else "; with gradient estimates"
            label = f"{stage}: mediation effect (logits; {rows.n.iloc[0]} pairs{estimated})"
            colourings.append(colouring(stage, label, rows, "effect", "significant", "significant"))
    if (table := result.tables.get("routing")) is not None:
        rows = table[(table.model == name) & (table.rule == "all")]
        label = f"routing: attention to the correct source minus the wrong one ({rows.n.iloc[0]} prompts)"
        colourings.append(colouring("routing", label, rows, "routing", "positive_routing", "positive-routing"))
    if not colourings:
        raise InterpError(
            f"The run has neither mediation nor routing for {name}. Give one from mediate, route or study."
        )
    return colourings
