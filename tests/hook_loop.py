"""Edits done the slow and obvious way: one prompt at a time, with an ordinary hook for each edit."""

import numpy as np
import torch

import interp
from interp.edits import Add, Apply, At, Mean, Noise, Patch, Project, Restore, Scale, Set, Zero
from interp.models.loading.tokenizer import word_tokenizer

# Each of these is one token of `TOKENIZER`, whose id is its index here.
LETTERS = [chr(ord("一") + index) for index in range(40)]
TOKENIZER = word_tokenizer(LETTERS)
_UNITS = ("head", "relation", "neuron")


def text_of(ids):
    return "".join(LETTERS[index] for index in ids)


def hook_name(model, at):
    if at.site == "embed":
        return "hook_embed"
    names = (f"{part}hook_{at.site}" for part in ("", "attn.", "mlp."))
    return next(full for name in (*names, at.site) if (full := model.hook_name(at.layer, name)) in model.hook_dict)


def arranged(x, hook):
    """A view [position, unit, width] of one prompt's activation."""
    x, axes = x[0], list(hook.axes[1:])
    if not set(axes) & set(_UNITS):
        x, axes = x[..., None], [*axes, "head"]
    if len(axes) == 2:
        x, axes = x[..., None], [*axes, "width"]
    position = axes.index("pos" if "pos" in axes else "query")
    return x.movedim((position, next(axes.index(name) for name in _UNITS if name in axes)), (0, 1))


def cells(model, at, view, length, named):
    """The index of a place in an `arranged` view."""
    lookup = {"all": list(range(len(view))), "final": model.read_positions or range(length), **named}
    positions = [each for place in at.positions for each in lookup.get(place, [place])]
    positions = [each if each >= 0 else length + each for each in positions]
    first = model.cfg.sensory.n_heads if at.site in ("z_relation", "z_symbol") else 0
    units = [unit - first for unit in at.units] if at.units else list(range(view.shape[1]))
    return torch.tensor(positions)[:, None], torch.tensor(units)


@torch.no_grad()
def read(model, inputs, at, length, named):
    name = hook_name(model, at)
    view = arranged(model.run_with_cache(*inputs, names_filter=name)[1][name], model.hook_dict[name])
    return view[cells(model, at, view, length, named)]


@torch.no_grad()
def edited_logits(model, inputs, variant, row, length, named, donated, averaged, noise=None):
    """`donated` and `averaged` give the donor's and the mean activation at a place, and `noise` an edit's draw."""

    sources = {
        edit: (donated if type(edit) is Patch else averaged)(edit.at) for edit in variant if type(edit) in (Patch, Mean)
    }

    sources |= {edit: read(model, inputs, edit.at, length, named) for edit in variant if type(edit) is Restore}

    sources |= {edit: noise(edit)[row] for edit in variant if type(edit) is Noise}

    def span(basis):
        return (torch.linalg.pinv(basis) @ basis).float()

    def new_value(edit, x):
        if isinstance(edit, Set | Add):
            value = (edit.value[row] if edit.value.ndim > 1 else edit.value).float()
            return x + value if isinstance(edit, Add) else value.expand_as(x)
        return {
            Zero: lambda: 0 * x,
            Scale: lambda: x * edit.factor,
            Noise: lambda: x + sources[edit],
            Restore: lambda: sources[edit],
            Mean: lambda: sources[edit],
            Patch: lambda: sources[edit] if edit.basis is None else x + (sources[edit] - x) @ span(edit.basis),
            Project: lambda: x - x @ span(edit.basis),
            Apply: lambda: edit.function(x[None], torch.tensor([row]))[0],
        }[type(edit)]()

    def hook_for(edit):
        def write(x, hook):
            view = arranged(x, hook)
            index = cells(model, edit.at, view, length, named)
            view[index] = new_value(edit, view[index])

        return hook_name(model, edit.at), write

    return model.run_with_hooks(*inputs, fwd_hooks=list(map(hook_for, variant)))[0]


def one_noise_a_site(edits):
    """A second `Noise` there would draw other numbers than it does alone, which is how `noise_of` catches them."""
    first = {
        (edit.at.site, edit.at.layer): index for index, edit in reversed([*enumerate(edits)]) if type(edit) is Noise
    }
    return [edit for index, edit in enumerate(edits) if type(edit) is not Noise or index in first.values()]


def noise_of(model, edit, data, **options):
    """For each row, the numbers that a `Noise` adds, caught where it is added to zeros."""
    caught = {}

    def catch(x, rows):
        caught.update(zip(rows.tolist(), x.clone(), strict=True))
        return x

    interp.sweep(model, [[Zero(edit.at), edit, Apply(edit.at, catch)]], data=data, metric="kl", **options)
    return caught


def mix_by_row(x, rows):
    """Depends on the row, and mixes positions and units, so that any mistake in its arguments shows."""
    return x.flip(1, 2).tanh() + 0.1 * rows[:, None, None, None]


def random_variant(rng, model, sites, positions, n_prompts, one_length, with_base=False):
    """`sites` maps each site to the number of its units and its width, which is None where it has one for each key."""
    variant = []
    for _ in range(rng.integers(1, 5)):
        site, layer = str(rng.choice(list(sites))), int(rng.integers(model.cfg.n_layers))
        if variant and rng.random() < 0.3:  # so that the list's order matters
            site, layer = variant[-1].at.site, variant[-1].at.layer or 0
        count, width = sites[site]
        first = model.cfg.sensory.n_heads if site in ("z_relation", "z_symbol") else 0
        units = [None, [int(rng.integers(count))], rng.permutation(count)[:2].tolist()][rng.integers(3)]
        where = positions[rng.integers(len(positions))]
        at = At(site, None if site == "embed" else layer, units and [first + unit for unit in units], where)
        kinds = [Zero(at), Scale(at, rng.uniform(0, 2)), Patch(at), Apply(at, mix_by_row)]
        if one_length or (width and where != "all"):
            kinds.append(Mean(at))
        if width:
            values, basis = rng.normal(size=(n_prompts, width)), rng.normal(size=(min(2, width), width))
            kinds += [Set(at, values[0]), Add(at, values), Project(at, basis), Patch(at, basis)]
        if with_base:
            kinds += [Restore(at)] * 3 + [Noise(at, 0.5)] * 2 * bool(width)
        if site.endswith("scale"):  # a divisor, which must stay away from zero
            kinds = [Patch(at), Scale(at, 2)]
        variant.append(kinds[rng.integers(len(kinds))])
    return variant


def sites_of(model, inputs):
    """Every site of a block that can be edited, in the form that `random_variant` takes."""
    cache, sites = model.run_with_cache(*inputs)[1], {}
    for name, hook in model.hook_dict.items():
        if name.startswith(model.hook_name(0, "")) and hook.axes[0] == "batch":
            site = name.removeprefix(model.hook_name(0, ""))
            if model.stack == "cross":
                if not site.startswith("cross.") or site.endswith(("_k", "_v")):
                    continue
            elif "cross" in site:
                continue
            _, units, width = arranged(cache[name], hook).shape
            sites[site if site.startswith("ln") else site.split("hook_")[-1]] = (
                units,
                None if "key" in hook.axes else width,
            )
    return sites


def mean_of(values):
    return torch.stack(list(values)).mean(0)


def generator(name):
    return np.random.default_rng(list(name.encode()))
