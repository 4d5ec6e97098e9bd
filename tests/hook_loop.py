"""Edits done the slow and obvious way: one prompt at a time, with an ordinary hook for each edit."""

import collections
import functools

import numpy as np
import torch

import interp
from interp.edits import Add, Apply, At, Block, Mean, Noise, Patch, Project, Restore, Scale, Set, Zero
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
    within_block = (f"hook_{at.site}", f"attn.hook_{at.site}", f"mlp.hook_{at.site}", at.site)
    candidates = (model.hook_name(at.layer, name) for name in within_block)
    return next(name for name in candidates if name in model.hook_dict)


def arranged(activation, hook):
    """Give a view [position, unit, width] of the activation of a batch of one prompt."""
    view = activation[0]
    axes = list(hook.axes[1:])
    if not set(axes) & set(_UNITS):
        view = view[..., None]
        axes.append("head")
    if len(axes) == 2:
        view = view[..., None]
        axes.append("width")
    position_axis = axes.index("pos" if "pos" in axes else "query")
    unit_axis = next(axes.index(name) for name in _UNITS if name in axes)
    return view.movedim((position_axis, unit_axis), (0, 1))


def _first_unit(model, site):
    """Give the number of a site's first unit. The relational heads are numbered after the sensory ones."""
    return model.cfg.sensory.n_heads if site in ("z_relation", "z_symbol") else 0


def _indices(model, places, n_tokens, length, named):
    lookup = {"all": list(range(n_tokens)), "final": model.read_positions or range(length), **named}
    indices = []
    for place in places:
        indices += lookup.get(place, [place])
    return torch.tensor([index if index >= 0 else length + index for index in indices])


def cells(model, at, view, length, named):
    """Give the index of a place in an `arranged` view."""
    positions = _indices(model, at.positions, len(view), length, named)
    first = _first_unit(model, at.site)
    units = torch.tensor([unit - first for unit in at.units] if at.units else range(view.shape[1]))
    if at.keys is None:
        return positions[:, None], units
    return positions[:, None, None], units[:, None], _indices(model, at.keys, len(view), length, named)


@torch.no_grad()
def read(model, inputs, at, length, named, hooks=()):
    name = hook_name(model, at)
    with model.hooks(fwd_hooks=list(hooks)):
        _, cache = model.run_with_cache(*inputs, names_filter=name)
    view = arranged(cache[name], model.hook_dict[name])
    return view[cells(model, at, view, length, named)]


@torch.no_grad()
def edited_logits(model, inputs, variant, row, length, named, donated, averaged, noise=None):
    """Give one prompt's logits under a variant. The arguments are those of `hooks_of`."""
    hooks = hooks_of(model, inputs, variant, row, length, named, donated, averaged, noise)
    return model.run_with_hooks(*inputs, fwd_hooks=hooks)[0]


@torch.no_grad()
def hooks_of(model, inputs, variant, row, length, named, donated, averaged, noise=None):
    """Give the hooks that make a variant in one prompt.

    `donated` and `averaged` give the donor's and the mean activation at a place, and `noise` an edit's draw. For a
    patch from another model, `donated` is given that model too.
    """

    def source_of(edit):
        if type(edit) is Patch:
            place = edit.source or edit.at
            return donated(place) if edit.model is None else donated(place, edit.model)
        if type(edit) is Mean:
            return averaged(edit.at)
        if type(edit) is Restore:
            return read(model, inputs, edit.at, length, named)
        return noise(edit)[row] if type(edit) is Noise else None

    def hook_for(edit):
        write = functools.partial(_write, model, edit, row, length, named, source_of(edit))
        return hook_name(model, edit.at), write

    paths = collections.defaultdict(list)
    for edit in variant:
        paths[getattr(edit, "to", None)].append(edit)
    hooks = []
    for edit in variant:
        receivers = getattr(edit, "to", None)
        if receivers is None:
            hooks.append(hook_for(edit))
        elif receivers in paths:
            patches = paths.pop(receivers)
            hooks += _receiving(model, inputs, patches, list(map(hook_for, patches)), length, named)
    return hooks


def _write(model, edit, row, length, named, source, activation, hook):
    view = arranged(activation, hook)
    index = cells(model, edit.at, view, length, named)
    old = view[index]
    new = torch.zeros_like(old) if type(edit) is Block else _new_value(edit, old, row, source)
    if edit.at.keys is not None and model.cfg.causal:
        queries, _, keys = index
        new = torch.where(keys <= queries, new, old)
    view[index] = new
    if type(edit) is Block:
        rows = index[0][:, 0], index[1][:, 0]
        view[rows] = view[rows] / view[rows].sum(-1, keepdim=True)


def _receiving(model, inputs, patches, patching_hooks, length, named):
    """Run the patches with every head frozen, and give hooks that write what their receivers then get."""
    _, clean = model.run_with_cache(*inputs)
    frozen = (lambda name: name.endswith("hook_z"), lambda z, hook: clean[hook.name].clone())
    receivers = [At("resid_post", model.cfg.n_layers - 1)] if patches[0].to == "logits" else patches[0].to
    n_tokens = clean[hook_name(model, At("resid_pre", 0))].shape[1]
    first = min(int(_indices(model, patch.at.positions, n_tokens, length, named).min()) for patch in patches)
    named = named | {"onward": list(range(first if model.cfg.causal else 0, n_tokens))}

    def hook_for(at):
        if "all" in at.positions:
            at = At(at.site, at.layer, at.units, "onward")
        arrived = read(model, inputs, at, length, named, [frozen, *patching_hooks])

        def write(activation, hook):
            view = arranged(activation, hook)
            view[cells(model, at, view, length, named)] = arrived

        return hook_name(model, at), write

    return list(map(hook_for, receivers))


def _new_value(edit, old, row, source):
    """Give what an edit writes over `old` [position, unit, width]. `source` is what the edit reads, if anything."""
    if isinstance(edit, Set | Add):
        value = edit.value[row] if edit.value.ndim > 1 else edit.value
        return old + value.float() if isinstance(edit, Add) else value.float().expand_as(old)
    formulas = {
        Zero: lambda: 0 * old,
        Scale: lambda: old * edit.factor,
        Noise: lambda: old + source,
        Restore: lambda: source,
        Mean: lambda: source,
        Patch: lambda: source if edit.basis is None else old + (source - old) @ _projection(edit.basis),
        Project: lambda: old - old @ _projection(edit.basis),
        Apply: lambda: edit.function(old[None], torch.tensor([row]))[0],
    }
    return formulas[type(edit)]()


def _projection(basis):
    """Give the matrix that projects onto the span of `basis` [direction, width]."""
    return (torch.linalg.pinv(basis) @ basis).float()


def one_noise_a_site(edits):
    """Drop every `Noise` but the first at each site.

    A second one would draw other numbers than it does alone, which is how `noise_of` catches them.
    """
    kept = []
    noisy_sites = set()
    for edit in edits:
        if type(edit) is Noise:
            site = (edit.at.site, edit.at.layer)
            if site in noisy_sites:
                continue
            noisy_sites.add(site)
        kept.append(edit)
    return kept


def noise_of(model, edit, data, **options):
    """Give, for each row, the numbers that a `Noise` adds, caught where it is added to zeros."""
    caught = {}

    def catch(activation, rows):
        caught.update(zip(rows.tolist(), activation.clone(), strict=True))
        return activation

    interp.sweep(model, [[Zero(edit.at), edit, Apply(edit.at, catch)]], data=data, metric="kl", **options)
    return caught


def mix_by_row(x, rows):
    """Mix `x` [row, position, unit, width] in a way that depends on the row, so that any mistaken argument shows."""
    return x.flip(1, 2).tanh() + 0.1 * rows[:, None, None, None]


def random_variant(rng, model, sites, positions, n_prompts, one_length, with_base=False):
    """Draw a list of one to four edits.

    `sites` maps each site to the number of its units and its width, which is None where it has one for each key.
    """
    variant = []
    for _ in range(rng.integers(1, 5)):
        site = str(rng.choice(list(sites)))
        layer = int(rng.integers(model.cfg.n_layers))
        if variant and rng.random() < 0.3:  # so that the list's order matters
            site = variant[-1].at.site
            layer = variant[-1].at.layer or 0
        n_units, width = sites[site]
        units = _random_units(rng, n_units, _first_unit(model, site))
        where = _one_of(rng, positions)
        at = At(site, None if site == "embed" else layer, units, where)

        choices = [Zero(at), Scale(at, rng.uniform(0, 2)), Patch(at), Apply(at, mix_by_row)]
        if one_length or (width and where != "all"):
            choices.append(Mean(at))
        if width:
            values = rng.normal(size=(n_prompts, width))
            basis = rng.normal(size=(min(2, width), width))
            choices += [Set(at, values[0]), Add(at, values), Project(at, basis), Patch(at, basis)]
        if with_base:
            choices += [Restore(at)] * 3
            if width:
                choices += [Noise(at, 0.5)] * 2
        if site.endswith("scale"):  # a divisor, which must stay away from zero
            choices = [Patch(at), Scale(at, 2)]
        variant.append(_one_of(rng, choices))
    return variant


def _one_of(rng, choices):
    return choices[rng.integers(len(choices))]


def _random_units(rng, n_units, first):
    """Draw one unit, or two, or None for all of them."""
    single = [first + int(rng.integers(n_units))]
    pair = (first + rng.permutation(n_units)[:2]).tolist()
    return _one_of(rng, [None, single, pair])


def sites_of(model, inputs):
    """Give every site of a block that can be edited, in the form that `random_variant` takes."""
    _, cache = model.run_with_cache(*inputs)
    first_block = model.hook_name(0, "")
    sites = {}
    for name, hook in model.hook_dict.items():
        if not name.startswith(first_block) or hook.axes[0] != "batch":
            continue
        within_block = name.removeprefix(first_block)
        if not _is_in_stack(within_block, model.stack):
            continue
        site = within_block if within_block.startswith("ln") else within_block.split("hook_")[-1]
        _, n_units, width = arranged(cache[name], hook).shape
        sites[site] = (n_units, None if "key" in hook.axes else width)
    return sites


def _is_in_stack(name, stack):
    if stack == "cross":
        return name.startswith("cross.") and not name.endswith(("_k", "_v"))
    return "cross" not in name


def mean_of(values):
    return torch.stack(list(values)).mean(0)


def generator(name):
    return np.random.default_rng(list(name.encode()))
