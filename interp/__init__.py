"""Mechanistic interpretability for Dual Attention Transformers, GPT-2 and their relatives.

The names in `__all__` are the public interface, with those of `interp.edits` and `interp.metrics`. Other submodules are
private.
"""

from importlib.metadata import version

import lazy_loader

# The names are listed in __init__.pyi, and imported on first use: torch and TransformerLens take seconds, which
# `interp --help` should not pay.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = version("interp")
