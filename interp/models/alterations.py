"""What a user has done to a loaded model besides changing its weights: hooks, replaced modules, changed settings.

Each either holds wherever the model is run, or is refused here by name. No fingerprint covers any of them.
"""

from collections.abc import Iterator, Mapping

from torch import nn
from torch.nn.modules import module as torch_module

from interp.errors import InterpError
from interp.models.nn.sites import Site, has_hooks, is_foreign

Settings = dict[str, object]
HOOKS = "attached hooks"
_INSTEAD = "Use model.hooks or, in a sweep, interp.edits.Apply(at, function)"


def settings_of(model: nn.Module) -> Settings:
    """Collect the numbers and switches that a model's parts keep outside their weights, such as attention's scale."""
    settings: Settings = {}
    for name, module in model.named_modules():
        if not name or isinstance(module, Site):
            continue
        for key, value in vars(module).items():
            if isinstance(value, int | float | str) and key != "training":
                settings[f"{name}.{key}"] = value
        for key, buffer in module.named_buffers(recurse=False):
            if not buffer.is_meta:
                settings[f"{name}.{key}"] = buffer.tolist()
    return settings


def alterations(model: nn.Module, sites: Mapping[str, nn.Module], settings: Settings) -> Iterator[str]:
    """Name each kind of alteration that a model has. `sites` and `settings` are those that it was built with."""
    modules = list(model.modules())
    if any(map(has_hooks, modules)):
        yield HOOKS
    if any(map(is_foreign, modules)) or not all(is_in_place(model, name, site) for name, site in sites.items()):
        yield "a replaced module"
    elif any(settings.get(name, value) != value for name, value in settings_of(model).items()):
        yield "a changed attribute of a module"


def is_in_place(model: nn.Module, name: str, site: nn.Module) -> bool:
    """Say whether a site is still where its name says."""
    module = model
    for part in name.split("."):
        child = module._modules.get(part)
        if child is None:
            return False
        module = child
    return module is site


def refuse_displaced(name: str) -> InterpError:
    return InterpError(
        f"{name} is no longer there: a module around it was replaced or moved, so nothing can be read or edited at it. "
        f"{_INSTEAD}, in place of replacing the module. After moving blocks, call model.setup()."
    )


def require_called(model: nn.Module) -> None:
    """Refuse a hook or a module that no forward pass would call."""
    for name, module in model.named_modules():
        if "hook_" in name and name.rpartition(".")[2].startswith("hook_"):
            if not isinstance(module, Site):
                raise InterpError(f"A module that is assigned to {name} would never be called. {_INSTEAD}.")
        elif type(module).forward is nn.Module.forward and (has_hooks(module) or "forward" in vars(module)):
            raise _refuse_uncalled(name, module)


def _refuse_uncalled(name: str, module: nn.Module) -> InterpError:
    site_names = [part_name for part_name, part in module.named_modules(prefix=name) if isinstance(part, Site)]
    advice = f"Hook a site, such as {site_names[-1]}" if site_names else "Hook a site; model.hook_dict lists them"
    return InterpError(f"{name} is never called as a whole, so a torch hook on it would do nothing. {advice}.")


def require_analysable(model: nn.Module, reads_images: bool) -> None:
    """Refuse any alteration that an analysis would not honour.

    Some hold only in `model(...)`, since an analysis runs the blocks itself, and reads the logits' weights.
    """
    require_called(model)
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise InterpError("A hook is attached to all of torch's modules, and an analysis calls only some. Remove it.")
    if has_hooks(model) or is_foreign(model):
        raise refuse_at_output("the model itself")
    for name in ("ln_final", "unembed"):
        if name not in model._modules:  # a bridged model has neither
            continue
        module = model.get_submodule(name)
        has_backward_hooks = module._backward_hooks or module._backward_pre_hooks
        # Where prompts are sequences, `read_at` lets a forward hook be, as long as it only reads.
        if is_foreign(module) or has_backward_hooks or (reads_images and has_hooks(module)):
            raise refuse_at_output(name)


def refuse_at_output(name: str) -> InterpError:
    return InterpError(
        f"A hook on {name}, or a replacement for it, holds only when you call the model yourself. For an analysis, "
        "edit the last block's hook_resid_post, or give the metric as a function of the logits."
    )
