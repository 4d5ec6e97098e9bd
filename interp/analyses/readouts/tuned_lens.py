"""A tuned lens (Belrose et al., arXiv 2303.08112), and the file that it is saved in."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from interp.arguments import checked
from interp.errors import InterpError, first_line
from interp.io.files import PathLike, as_path
from interp.io.ownership import OutputFolder
from interp.io.schemas import Schema, require_format
from interp.models.features.provenance import require_its_model
from interp.models.model import HookedModel
from interp.models.saving import raw_bytes
from interp.results.result import Result

FILE = "lens.safetensors"
FORMAT_VERSION = 1
_METADATA = "interp.tuned_lens"


@dataclass(frozen=True, eq=False)
class Translators:
    """An affine map for each layer but the last, from its residual stream to an estimate of the last layer's."""

    weights: Tensor  # [layer, d_model, d_model]
    biases: Tensor  # [layer, d_model]

    def translate(self, layer: int, residual: Tensor) -> Tensor:
        """Add to a residual stream [..., d_model] what the later layers are expected to write."""
        if layer == len(self.weights):
            return residual
        return residual + residual @ self.weights[layer].to(residual) + self.biases[layer].to(residual)


class _Weights(Schema):
    dtype: str
    checksum: str
    sample: list[float]


class _Source(Schema):
    """The model that a lens was trained on, as `describe_model` gives it."""

    model_name: str
    model_weights: _Weights
    model_fingerprint: str | None = None


class TunedLens:
    """A learned map from each layer's residual stream to the last one's. Get one from `interp.train_lens`.

    Attributes:
        result: The table and the figure of its KL on held-out text, beside the logit lens's.
    """

    def __init__(self, translators: Translators, source: dict[str, Any], result: Result | None = None) -> None:
        self.translators = translators
        self.result = result
        self._source = source

    @checked
    def save(self, folder: PathLike, *, overwrite: bool = False) -> Path:
        """Write the lens to a folder, which `interp.lens` takes as `tuned`.

        Args:
            folder: Where to write. It is made if need be, and must not hold a saved run.
            overwrite: Replace a lens that is already there.

        Returns:
            The folder.
        """
        path = as_path(folder)
        OutputFolder(path).save_model(self.files(), overwrite)
        return path

    def __repr__(self) -> str:
        return f"<TunedLens of {self._source['model_name']}>"

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(repr(self) if self.result is None else self.result)

    # The rest of this class serves the analyses, and is not public.

    def files(self) -> dict[str, bytes]:
        tensors = {"weights": self.translators.weights, "biases": self.translators.biases}
        metadata = {"format_version": FORMAT_VERSION, "model": self._source}
        return {FILE: safetensors.torch.save(tensors, {_METADATA: json.dumps(metadata)})}

    @classmethod
    def of(cls, tuned: "TunedLens | PathLike", result: Result | None = None) -> "TunedLens":
        """Open a lens from its folder or its file, unless it is open already."""
        if isinstance(tuned, TunedLens):
            return tuned
        if not isinstance(tuned, str | os.PathLike):
            raise InterpError(f"tuned must be what interp.train_lens gave, or its folder, not {tuned!r:.60}.")
        path = as_path(tuned)
        file = path / FILE if os.path.isdir(path) else path
        try:
            with safe_open(file, "pt") as stored:
                metadata = json.loads((stored.metadata() or {})[_METADATA])
                require_format(metadata["format_version"], FORMAT_VERSION, file)
                source = _Source.parse(metadata["model"], file).model_dump()
                translators = Translators(stored.get_tensor("weights").clone(), stored.get_tensor("biases").clone())
        except (OSError, SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise InterpError(f"{file} is not a lens that interp.train_lens saved ({first_line(error)}).") from None
        return cls(translators, source, result)

    def checksum(self) -> str:
        digest = xxhash.xxh3_64()
        for tensor in (self.translators.weights, self.translators.biases):
            digest.update(raw_bytes(tensor))
        return digest.hexdigest()

    def require_model(self, model: HookedModel) -> None:
        """Refuse any weights but those that the lens was trained on. The same weights in another dtype will do."""
        try:
            require_its_model(model, self._source)
        except InterpError:
            raise InterpError(
                f"This lens was trained on {self._source['model_name']}, and this model, {model.origin.name}, has "
                "other weights. Train a lens for it with interp.train_lens."
            ) from None
        width = model.cfg.d_model
        expected = torch.Size([model.cfg.n_layers - 1, width, width])
        if self.translators.weights.shape != expected or self.translators.biases.shape != expected[:2]:
            raise InterpError(f"This lens is damaged: its weights do not have the shape of {model.origin.name}.")
