"""A hooked image classifier."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from interp.errors import InterpError
from interp.models.alterations import require_called
from interp.models.config import ImageConfig
from interp.models.images import is_image, read_image
from interp.models.inputs import AnyPrompt, Input
from interp.models.model import HookedModel
from interp.models.nn.sites import NO_EDITS, Tap
from interp.models.text import Ids


class VisionModel(HookedModel):
    """A vision model's position 0 is the class token, and the patches follow row by row."""

    form = "a vision model"
    reads_text = False

    @property
    def image(self) -> ImageConfig:
        assert self._cfg.image is not None
        return self._cfg.image

    @property
    def read_positions(self) -> Ids | None:
        return (0,) if self.image.pool == "cls" else None

    def forward(self, images: Any, **options: Any) -> Tensor:  # type: ignore[override]
        """Compute logits [batch, class], for pixels [batch, channel, height, width], image files or Pillow images."""
        self.refuse_run_options(options)
        require_called(self)
        residual = self.final(self.prepare(images))
        return self.to_logits(residual)

    def to_pixels(self, images: Any) -> Tensor:
        """Turn images into checked pixels [batch, channel, height, width].

        A file's pixels run from 0 to 1, and a tensor is taken as it is.
        """
        if not isinstance(images, list | tuple):
            images = [images]
        if any(isinstance(image, str) and not is_image(image) for image in images):
            raise self._refuse_text()
        try:
            pixels = torch.cat([self._as_batch(image) for image in images])
        except InterpError:
            raise
        except (TypeError, ValueError, RuntimeError):
            raise self._refuse_text() from None
        self._require_shape(pixels)
        return pixels.to(self.device, self.activation_dtype)

    def _as_batch(self, image: Any) -> Tensor:
        if is_image(image):
            image = read_image(image, self.image)
        pixels = torch.as_tensor(image)
        return pixels[None] if pixels.ndim == 3 else pixels

    def to_tokens(self, text: Any, prepend_bos: bool | None = None) -> Tensor:
        raise self._refuse_text()

    def prepare(self, *inputs: Any) -> tuple[Tensor, ...]:
        images = inputs[0] if len(inputs) == 1 else list(inputs)
        return (self.to_pixels(images),)

    def final(self, inputs: Sequence[Tensor], tap: Tap = NO_EDITS) -> Tensor:
        residual = self.residual(inputs[0], tap)
        return residual[:, 0].clone() if self.image.pool == "cls" else residual.mean(1)

    def prompt(self, *arrays: np.ndarray, text: str = "") -> AnyPrompt:
        return Input.of(arrays, self.image.n_patches + 1, text)

    def parse_prompt(self, text: str, folder: Path, bos: bool | None) -> AnyPrompt:
        """Read a prompt from a table's cell that holds the path of an image, relative to `folder`."""
        path = folder / text.strip()
        if not is_image(str(path)):
            raise self._refuse_text()
        return self.prompt(read_image(path, self.image), text=text)

    def position_labels(self, prompt: AnyPrompt) -> list[str]:
        assert isinstance(prompt, Input)
        n_columns = prompt.arrays[0].shape[-1] // self.image.patch_width
        labels = ["class"]
        for patch in range(self.image.n_patches):
            row, column = divmod(patch, n_columns)
            labels.append(f"{row},{column}")
        return labels

    def _require_shape(self, pixels: Tensor) -> None:
        image = self.image
        sizes = {(image.height, image.width)}
        if image.patch_height == image.patch_width:  # `dual-attention` does not say which way round it was trained
            sizes.add((image.width, image.height))
        is_batch = pixels.ndim == 4 and len(pixels) > 0
        fits = is_batch and pixels.shape[1] == image.channels and pixels.shape[2:] in sizes
        if not fits or not pixels.is_floating_point():
            raise InterpError(
                f"{self.origin.name} is a vision model. It takes image files, or float pixels "
                f"[batch, {image.channels}, {image.height}, {image.width}], not {pixels.dtype} {list(pixels.shape)}."
            )

    def _refuse_text(self) -> InterpError:
        return InterpError(
            f"{self.origin.name} is a vision model, so it takes images, not text. "
            "Give an image file (with --image in the explorer), or pixels [batch, channel, height, width]."
        )
