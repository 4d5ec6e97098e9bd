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
from interp.models.loading.checkpoint import kind_in_words, weights_mismatch
from interp.models.loading.live import is_quantised, is_spread, turn_training_off
from interp.models.loading.reference import Reference, output_of
from interp.models.nn.sites import has_hooks
from interp.packages import require_package


def architecture_of(config: Mapping[str, Any], name: str, trusted: bool) -> str:
    """Return the name of the class by which the bridge knows a model, or refuse it before its weights are fetched."""
    from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES

    standard_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.get("model_type", ""))
    custom_classes = _custom_classes(config)
    # Many repositories still carry code that has since become that of `transformers`, under the same name.
    if custom_classes and standard_class not in custom_classes and not trusted:
        raise InterpError(
            f"{name} runs code of its own (auto_map in its configuration). If you have read and trust that code, "
            "pass trust_remote_code=True to interp.load."
        )
    if _is_decoder_only(config):
        for class_name in (*custom_classes, standard_class):
            if class_name is not None and class_name in SUPPORTED_ARCHITECTURES:
                return class_name
    raise InterpError(
        f"{name} is {kind_in_words(config)}, which is no decoder that interp or TransformerLens's bridge knows. "
        "Besides those, interp opens the models of dual-attention, and the folders that it saved."
    )


def _custom_classes(config: Mapping[str, Any]) -> set[str]:
    """Return the names of the model classes that a repository defines in code of its own."""
    auto_map = config.get("auto_map") or {}
    dotted_names = [str(dotted_name) for key, dotted_name in auto_map.items() if "AutoModel" in key]
    return {dotted_name.rpartition(".")[2] for dotted_name in dotted_names}


def _is_decoder_only(config: Mapping[str, Any]) -> bool:
    is_encoder = config.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("is_decoder")
    return not (is_encoder or config.get("is_encoder_decoder") or config.get("add_cross_attention"))


def open_module(place: str, name: str, **options: Any) -> nn.Module:
    """Open the folder or hub id `place` with `transformers`, and refuse weights that do not fit the model."""
    try:
        with _quietly():
            opened: Any = transformers.AutoModelForCausalLM.from_pretrained(
                place, output_loading_info=True, attn_implementation="eager", **options
            )
    except Exception as error:  # noqa: BLE001 - each family, format and quantiser fails in its own way
        raise InterpError(f"transformers cannot open {name} ({first_line(error)}).") from None
    module, report = opened
    _require_matching_weights(module, report, name)
    return module


def _require_matching_weights(module: nn.Module, report: Mapping[str, Any], name: str) -> None:
    """Refuse what the report of a load lists. `transformers` fills a missing tensor at random, and only logs that."""
    # Older checkpoints also hold masks and frequencies, which the module now makes for itself.
    buffers = {buffer_name for buffer_name, _ in module.named_buffers()}
    unexpected = [
        key for key in report["unexpected_keys"] if key not in buffers and not key.endswith(("masked_bias", "inv_freq"))
    ]
    problems = {"missing": report["missing_keys"], "unexpected": unexpected, "mismatched": report["mismatched_keys"]}
    for kind, keys in problems.items():
        if keys:
            first_keys = sorted(map(str, keys))[:4]
            raise weights_mismatch(name, f"{kind} tensors: {', '.join(first_keys)}")


def placement(device_map: Any, name: str) -> dict[str, Any]:
    """Return the options of `transformers` for a device map, with a folder for weights that it converts to offload."""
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
    """A wrapper that gives a module's logits alone, as the self-check of a device expects."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, tokens: Tensor) -> Tensor:  # [prompt, position] to [prompt, position, vocabulary]
        return output_of(self.module, tokens)


def settle(
    module: Any, device: str | torch.device, dtype: torch.dtype | None, reference: Reference, is_ours: bool
) -> None:
    """Put a module that we opened on its device. A user's weights are shared, so they stay where and as they are."""
    is_placed = is_spread(module) or is_quantised(module) or hasattr(module, "hf_device_map")
    if is_ours and not is_placed:
        move_checked(_Logits(module), reference.batches[0], device)
        return
    current_device = input_device(module)
    is_elsewhere = device != "auto" and torch.device(device).type != current_device.type
    if is_elsewhere or dtype not in (None, module.dtype):
        raise InterpError(
            f"{reference.name} runs through the bridge as it is: on {current_device}, in {module.dtype}. "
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
    d_vocab = reference.outputs[0].shape[-1]
    cfg = _config(runner, sites, d_vocab, name)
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
    """Build the bridge around a module, and refuse it unless it gives the reference's logits."""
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
            built_bridge = build_bridge_from_module(module, architecture, hf_config=module.config, model_name=name)
            runner = Runner(built_bridge, quantised)
            problem = f"Through TransformerLens's bridge, {name} does not compute what it does alone"
            reference.require_same(partial(_logits, runner), problem, advice)
            runner.rounds = quantised and probing.rounds_activations(runner)
    except InterpError:
        raise
    except Exception as error:  # each family's code fails in its own way
        raise InterpError(f"TransformerLens's bridge cannot run {name} ({first_line(error)}). {advice}") from error
    return runner


def _logits(runner: Runner, tokens: Tensor) -> Tensor:
    """Run `tokens`, which are [prompt, position], and return the logits as [prompt, position, vocabulary]."""
    residual = runner.residual(tokens.to(runner.device), {})
    return runner.logits(residual.flatten(0, 1)).unflatten(0, tokens.shape)


def _config(runner: Runner, sites: Mapping[Wire, probing.Found], d_vocab: int, name: str) -> ModelConfig:
    """Describe a bridged model by the sites that probing it has found."""
    layers = range(runner.n_layers)
    present = {(wire.hook, wire.layer) for wire in sites}
    for layer in layers:
        if ("hook_resid_pre", layer) not in present or ("hook_resid_post", layer) not in present:
            raise InterpError(f"{name} has no single residual stream between its blocks, which every analysis follows.")
    d_model = runner.bridge.cfg.d_model
    head_sites = [site for wire, site in sites.items() if wire.hook == "attn.hook_z"]
    neuron_sites = [site for wire, site in sites.items() if wire.hook == "mlp.hook_post"]
    return ModelConfig(
        d_vocab=d_vocab,
        d_model=d_model,
        d_mlp=neuron_sites[0].units if neuron_sites else 4 * d_model,
        n_layers=runner.n_layers,
        n_ctx=context_length(runner.module),
        head_width=head_sites[0].width if head_sites else 1,
        sensory={"n_heads": head_sites[0].units if head_sites else 1},
        headless=tuple(layer for layer in layers if ("attn.hook_z", layer) not in present),
    )


def context_length(module: Any) -> int:
    """Return the most tokens that a module of `transformers` reads, or our own limit if that is lower."""
    stated = getattr(module.config.get_text_config(), "max_position_embeddings", None)
    return min(stated or limits.CONTEXT, limits.CONTEXT)


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the libraries' warnings and logs, since the probes do on purpose what those warn of."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled_level)
