"""Mechanistic interpretability for Dual Attention Transformers, GPT-2 and their relatives.

The names in `__all__` are the public interface. Submodules are private and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from interp.analyses.behaviour import evaluate
    from interp.analyses.check import check
    from interp.analyses.interventions import intervene
    from interp.analyses.mediation import mediate
    from interp.analyses.result import Result
    from interp.analyses.routing import route
    from interp.engine.patching import patch_heads
    from interp.errors import InterpError, InterpWarning
    from interp.models.heads import Head
    from interp.models.loading import load
    from interp.models.model import HookedModel
    from interp.training.loop import train
    from interp.workflows.study import study

__all__ = [
    "Head",
    "HookedModel",
    "InterpError",
    "InterpWarning",
    "Result",
    "check",
    "evaluate",
    "intervene",
    "load",
    "mediate",
    "patch_heads",
    "route",
    "study",
    "train",
]

# Imported on first use: torch and TransformerLens take seconds, which `interp --help` should not pay.
_MODULES = {
    "Head": "models.heads",
    "HookedModel": "models.model",
    "InterpError": "errors",
    "InterpWarning": "errors",
    "Result": "analyses.result",
    "check": "analyses.check",
    "evaluate": "analyses.behaviour",
    "intervene": "analyses.interventions",
    "load": "models.loading",
    "mediate": "analyses.mediation",
    "patch_heads": "engine.patching",
    "route": "analyses.routing",
    "study": "workflows.study",
    "train": "training.loop",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'interp' has no attribute {name!r}")
    return getattr(import_module(f"interp.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
