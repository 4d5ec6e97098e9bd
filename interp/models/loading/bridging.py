"""Opening a decoder with `transformers`, and putting TransformerLens's bridge around it."""

import atexit
import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from interp import limits
from interp.errors import InterpError, first_line
from interp.models.adapter_layers import adapter_layers
from interp.models.bridged import probing
from interp.models.bridged.model import BridgedModel
from interp.models.bridged.runner import Runner, input_device
from interp.models.bridged.wiring import Wire
from interp.models.config import ModelConfig
from interp.models.devices import move_checked
from interp.models.loading.live import is_quantised, is_spread, turn_training_off
from interp.models.loading.reference import Reference, output_of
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


def compute_in_float32(module: Any) -> None:
    """Have 4-bit layers multiply in float32. A checkpoint stores their type apart from that of the other weights."""
    for part in module.modules():
        if hasattr(part, "compute_dtype"):
            part.compute_dtype = torch.float32


class _Logits(nn.Module):
    """Gives a module's logits alone, as the self-check of a device expects."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, tokens: Tensor) -> Tensor:
        return output_of(self.module, tokens)


def settle(
    module: Any, device: str | torch.device, dtype: torch.dtype | None, reference: Reference, is_ours: bool
) -> None:
    """Put a module that we opened on its device. A user's weights are shared, so they stay where and as they are."""
    is_placed = is_spread(module) or is_quantised(module) or hasattr(module, "hf_device_map")
    if is_ours and not is_placed:
        move_checked(_Logits(module), reference.batches[0], device)
        return
    here = input_device(module)
    is_elsewhere = device != "auto" and torch.device(device).type != here.type
    if is_elsewhere or dtype not in (None, module.dtype):
        raise InterpError(
            f"{reference.name} runs through the bridge as it is: on {here}, in {module.dtype}. "
            "Move or cast the module itself."
        )


@torch.no_grad()
def bridge(module: Any, architecture: str, reference: Reference) -> BridgedModel:
    """Put the bridge around a module. That takes the module apart, so give it a copy of a user's."""
    name = reference.name
    n_parameters = sum(parameter.numel() for parameter in module.parameters())  # the bridge copies some, to split them
    has_user_hooks = _has_user_hooks(module)
    runner = _checked_runner(module, architecture, reference)
    if not probing.is_causal(runner):
        raise InterpError(f"{name} attends to later tokens, so it is no decoder.")
    with _quietly():
        sites = probing.probe_sites(runner)
        shortcuts = probing.probe_shortcuts(runner)
    cfg = _config(runner, sites, reference.outputs[0].shape[-1], name)
    model = BridgedModel(cfg, runner, sites, shortcuts, n_parameters)
    if has_user_hooks:
        model.inherited.append("attached hooks")
    return model.eval()


def _has_user_hooks(module: nn.Module) -> bool:
    for part in filter(has_hooks, module.modules()):
        hooks = (*part._forward_hooks.values(), *part._forward_pre_hooks.values())
        if not all(getattr(hook, "__module__", "").startswith("transformers") for hook in hooks):
            return True
    return False


def _checked_runner(module: Any, architecture: str, reference: Reference) -> Runner:
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    name = reference.name
    advice = "Remove any hooks, overridden forward or attention function of your own, and hook the loaded model."
    if adapter_layers(module):
        advice = (
            "The bridge cannot keep every adapter beside its weights. Load it in float32, unquantised and on one "
            f"device, so that the adapter can be merged. {advice}"
        )
    turn_training_off(module)
    try:
        with _quietly():
            module.set_attn_implementation("eager")  # the others show no pattern
            quantised = is_quantised(module)
            built = build_bridge_from_module(module, architecture, hf_config=module.config, model_name=name)
            runner = Runner(built, quantised)
            problem = f"Through TransformerLens's bridge, {name} does not compute what it does alone"
            reference.require_same(partial(_logits, runner), problem, advice)
            runner.rounds = quantised and probing.rounds_activations(runner)
    except InterpError:
        raise
    except Exception as error:  # each family's code fails in its own way
        raise InterpError(f"TransformerLens's bridge cannot run {name} ({first_line(error)}). {advice}") from error
    return runner


def _logits(runner: Runner, tokens: Tensor) -> Tensor:
    residual = runner.residual(tokens.to(runner.device), {})
    return runner.logits(residual.flatten(0, 1)).unflatten(0, tokens.shape)


def _config(runner: Runner, sites: Mapping[Wire, probing.Found], d_vocab: int, name: str) -> ModelConfig:
    layers = range(runner.n_layers)
    present = {(wire.hook, wire.layer) for wire in sites}
    if not all((hook, layer) in present for hook in ("hook_resid_pre", "hook_resid_post") for layer in layers):
        raise InterpError(f"{name} has no single residual stream between its blocks, which every analysis follows.")
    d_model = runner.bridge.cfg.d_model
    heads = next((site for wire, site in sites.items() if wire.hook == "attn.hook_z"), probing.Found(1, 1, False))
    d_mlp = next((site.units for wire, site in sites.items() if wire.hook == "mlp.hook_post"), 4 * d_model)
    return ModelConfig(
        d_vocab=d_vocab,
        d_model=d_model,
        d_mlp=d_mlp,
        n_layers=runner.n_layers,
        n_ctx=context_length(runner.module),
        head_width=heads.width,
        sensory={"n_heads": heads.units},
        headless=tuple(layer for layer in layers if ("attn.hook_z", layer) not in present),
    )


def context_length(module: Any) -> int:
    stated = getattr(module.config.get_text_config(), "max_position_embeddings", None)
    return min(stated or limits.CONTEXT, limits.CONTEXT)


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
