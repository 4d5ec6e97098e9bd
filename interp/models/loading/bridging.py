"""Opening a decoder with `transformers`, and putting TransformerLens's bridge around it."""

import atexit
import copy
import itertools
import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from interp import limits
from interp.errors import InterpError, first_line
from interp.models.bridged import probing
from interp.models.bridged.model import BridgedModel
from interp.models.bridged.runner import Runner, input_device, precise, raises_precision
from interp.models.config import ModelConfig
from interp.models.devices import accelerators
from interp.models.loading.live import require_alike
from interp.models.nn.sites import has_hooks
from interp.packages import require_package


def architecture_of(config: Mapping[str, Any], name: str, trusted: bool) -> str:
    """The class by which the bridge knows this model. It refuses before any weights are fetched."""
    from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES

    standard = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.get("model_type", ""))
    own = {str(each).rpartition(".")[2] for key, each in (config.get("auto_map") or {}).items() if "AutoModel" in key}
    # Many repositories still carry code that has since become that of `transformers`, under the same name.
    if own and standard not in own and not trusted:
        raise InterpError(
            f"{name} runs code of its own (auto_map in its configuration). If you have read and trust that code, "
            "pass trust_remote_code=True to interp.load."
        )
    found = next((each for each in (*own, standard) if each in SUPPORTED_ARCHITECTURES), None)
    is_encoder = config.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("is_decoder")
    if found is None or is_encoder or config.get("is_encoder_decoder") or config.get("add_cross_attention"):
        kind = f"a {config['model_type']!r} model" if "model_type" in config else "of an unknown architecture"
        raise InterpError(
            f"{name} is {kind}, which is no decoder that interp or TransformerLens's bridge knows. Besides those, "
            "interp opens the models of dual-attention, and the folders that it saved."
        )
    return found


def open_module(place: str, name: str, **options: Any) -> nn.Module:
    """`transformers` fills a missing tensor with random numbers, and says so only in its log."""
    try:
        with _quietly():
            opened: Any = transformers.AutoModelForCausalLM.from_pretrained(
                place, output_loading_info=True, attn_implementation="eager", **options
            )
    except Exception as error:  # each family, format and quantiser fails in its own way
        raise InterpError(f"transformers cannot open {name} ({first_line(error)}).") from None
    module, report = opened
    # Older checkpoints also hold masks and frequencies, which the module now makes for itself.
    made = {name for name, _ in module.named_buffers()}
    report["unexpected_keys"] = [
        key for key in report["unexpected_keys"] if key not in made and not key.endswith(("masked_bias", "inv_freq"))
    ]
    for kind in (kind for kind in ("missing", "unexpected", "mismatched") if report[f"{kind}_keys"]):
        raise InterpError(
            f"The weights of {name} do not match its configuration ({kind} tensors: "
            f"{', '.join(sorted(map(str, report[f'{kind}_keys']))[:4])}). Check that both come from one model."
        )
    return module


def placement(device_map: Any, name: str) -> dict[str, Any]:
    """The options of `transformers` for a device map. Weights that it converts before offloading need room."""
    require_package("accelerate", f"A device_map for {name}")
    scratch = tempfile.TemporaryDirectory(prefix="interp-offload-")
    atexit.register(scratch.cleanup)
    return {"device_map": device_map, "offload_folder": scratch.name}


def settle(module: Any, device: str | torch.device, dtype: torch.dtype | None, name: str, is_ours: bool) -> None:
    """Put a module that we opened on its device. A user's weights are shared, so they stay where and as they are."""
    here, is_placed = input_device(module), is_spread(module) or is_quantised(module)
    wanted = torch.device(next(iter(accelerators()), "cpu") if device == "auto" else device)
    if is_ours and not is_placed and not hasattr(module, "hf_device_map"):
        module.to(wanted)
    elif (device != "auto" and wanted.type != here.type) or dtype not in (None, module.dtype):
        raise InterpError(
            f"{name} runs through the bridge as it is: on {here}, in {module.dtype}. Move or cast the module itself."
        )


def is_quantised(module: nn.Module) -> bool:
    parameters = (each for each in module.parameters() if each.ndim > 1)
    return (
        getattr(getattr(module, "config", None), "quantization_config", None) is not None
        or any(type(each) is not nn.Parameter or each.dtype.itemsize == 1 for each in parameters)
        or any(type(each).__module__.startswith("torch.ao.") for each in module.modules())
    )


def is_spread(module: nn.Module) -> bool:
    """Over several devices, or offloaded."""
    devices = {each.device for each in module.parameters()}
    return any(hasattr(each, "_hf_hook") for each in module.modules()) and (
        len(devices) > 1 or torch.device("meta") in devices
    )


def sharing_weights(module: nn.Module) -> Any:
    """A copy for the bridge, which replaces a module's parts. It takes no memory, since its tensors are the same."""
    hooks = (getattr(each, "_hf_hook", None) for each in module.modules())
    offloaded = (getattr(hook, "weights_map", None) for hook in hooks)
    return copy.deepcopy(
        module, {id(each): each for each in itertools.chain(module.parameters(), module.buffers(), offloaded)}
    )


@torch.no_grad()
def bridge(module: Any, architecture: str, name: str) -> BridgedModel:
    """It takes the module apart, so give it a copy of a user's."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    module.eval()
    n_parameters = sum(each.numel() for each in module.parameters())  # the bridge copies some, to split them
    hooked = any(
        not getattr(hook, "__module__", "").startswith("transformers")
        for part in filter(has_hooks, module.modules())
        for hook in (*part._forward_hooks.values(), *part._forward_pre_hooks.values())
    )
    try:
        with _quietly():
            module.set_attn_implementation("eager")  # the others show no pattern
            quantised, text = is_quantised(module), module.config.get_text_config()
            tokens = probing.sample_tokens(text.vocab_size, input_device(module), 2, 16)
            with precise(raises_precision(module, quantised)):
                expected = module(input_ids=tokens, use_cache=False).logits.float().cpu()
            built = build_bridge_from_module(module, architecture, hf_config=module.config, model_name=name)
            runner = Runner(built, quantised)
            found = runner.logits(runner.residual(tokens, {}).flatten(0, 1)).view(expected.shape).float().cpu()
    except Exception as error:  # each family's code fails in its own way
        raise InterpError(f"TransformerLens's bridge cannot run {name} ({first_line(error)}).") from error
    require_alike(found, expected, f"Through TransformerLens's bridge, {name} does not compute what it does alone")
    if not probing.is_causal(runner):
        raise InterpError(f"{name} attends to later tokens, so it is no decoder.")
    with _quietly():
        sites, shortcuts = probing.probe_sites(runner), probing.probe_shortcuts(runner)
    of_layer = {(wire.hook, wire.layer): each for wire, each in sites.items()}
    if not all((f"hook_resid_{end}", layer) in of_layer for end in ("pre", "post") for layer in range(runner.n_layers)):
        raise InterpError(f"{name} has no single residual stream between its blocks, which every analysis follows.")
    heads = next((each for (hook, _), each in of_layer.items() if hook == "attn.hook_z"), probing.Found(1, 1, False))
    cfg = ModelConfig(
        d_vocab=expected.shape[-1],
        d_model=built.cfg.d_model,
        d_mlp=next(
            (each.units for (hook, _), each in of_layer.items() if hook == "mlp.hook_post"), 4 * built.cfg.d_model
        ),
        n_layers=runner.n_layers,
        n_ctx=min(getattr(text, "max_position_embeddings", None) or limits.CONTEXT, limits.CONTEXT),
        head_width=heads.width,
        sensory={"n_heads": heads.units},
        headless=tuple(layer for layer in range(runner.n_layers) if ("attn.hook_z", layer) not in of_layer),
    )
    model = BridgedModel(cfg, runner, sites, shortcuts, n_parameters)
    model.inherited += ["attached hooks"] * hooked
    return model.eval()


@contextmanager
def _quietly() -> Iterator[None]:
    """The probes do on purpose what these libraries warn of."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
