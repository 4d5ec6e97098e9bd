"""Image files, as a model's pixels."""

import os
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from interp import limits
from interp.errors import InterpError, first_line
from interp.models.config import ImageConfig


def is_image(value: object) -> bool:
    """Say whether a value is a Pillow image, or is meant as the path of one."""
    if isinstance(value, str):
        extension = os.path.splitext(value)[1].lower()
        return os.path.isfile(value) or extension in Image.registered_extensions()
    return isinstance(value, Image.Image | os.PathLike)


def names_image(text: str | Path) -> bool:
    """Say whether a text is the path of a picture that exists, and so is not meant as a prompt."""
    return str(text).lower().endswith((".png", ".jpg", ".jpeg")) and os.path.isfile(text)


def read_image(source: Image.Image | os.PathLike[str] | str, cfg: ImageConfig) -> NDArray[np.float32]:
    """Read an image as pixels [channel, height, width], from 0 to 1.

    It is turned upright, put on white where it is transparent, and stretched to fit.
    """
    if cfg.channels not in (1, 3, 4):
        raise InterpError(f"An image file cannot fill {cfg.channels} channels. Give a tensor.")
    image = ImageOps.exif_transpose(source) if isinstance(source, Image.Image) else _open(Path(source))
    image = _eight_bits(image)
    image = image.convert("RGBA")
    if cfg.channels != 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        image = image.convert("RGB" if cfg.channels == 3 else "L")
    # Averaging over areas, when shrinking, gives an enlarged pixel drawing back as it was.
    shrinks = image.width >= cfg.width and image.height >= cfg.height
    resampling = Image.Resampling.BOX if shrinks else Image.Resampling.BICUBIC
    image = image.resize((cfg.width, cfg.height), resampling)
    pixels = np.atleast_3d(np.asarray(image, dtype=np.float32))  # [height, width, channel]
    return pixels.transpose(2, 0, 1) / np.float32(255)


def _open(path: Path) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path.expanduser())
        with image:
            if image.width * image.height > limits.PIXELS:
                raise Image.DecompressionBombError
            return ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise InterpError(f"{path} has more than the limit of {limits.PIXELS:,} pixels. Shrink it.") from None
    except Image.UnidentifiedImageError:
        raise InterpError(f"{path} is not an image that can be read. Save it as PNG or JPEG.") from None
    except (OSError, ValueError, SyntaxError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InterpError(f"Cannot read {path}: {reason}.") from None


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey to 8 bits. Pillow's own conversion clips it at 255, which turns nearly all of it white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image, dtype=np.float64)
    if image.mode.startswith("I;16") or values.max() > 255:
        white = 65535
    elif values.max() > 1:
        white = 255
    else:
        white = 1
    values = values.clip(0, white) * 255 / white
    return Image.fromarray(values.round().astype(np.uint8))
