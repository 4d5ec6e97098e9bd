"""A user's dictionary behind one interface, with what its metadata says of how it was trained."""

import os
import re
import warnings
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from interp.errors import InterpError, first_line
from interp.io.files import as_path
from interp.packages import require_package

# The files of a saved dictionary, as `sae-lens` names them.
WEIGHTS = "sae_weights.safetensors"
SETTINGS = "cfg.json"
_FOLDED_IN_TRAINING = ("expected_average_only_in", "covariance_whitening")
_NAMES_CROSS_LAYER = re.compile(r"(?<![a-z])clts?(?![a-z])", re.IGNORECASE)  # as their publishers abbreviate them


class Dictionary:
    """A dictionary turns vectors [row, width] into features [row, feature] and back. Copies of a model share it."""

    def __init__(self, source: Any, device: torch.device) -> None:
        """`source` is an object, which stays where it is, or the address of one, which is opened on `device`."""
        self.module = _opened(source, device) if isinstance(source, str | os.PathLike) else source
        if not all(callable(getattr(self.module, name, None)) for name in ("encode", "decode")):
            raise InterpError(
                f"A dictionary needs the methods encode and decode, which {type(source).__name__} lacks. Give an "
                "object of sae-lens, a folder that it saved, or an object of your own."
            )
        is_sae_lens = any(kind.__module__.startswith("sae_lens.") for kind in type(self.module).__mro__)
        self._cfg = self.module.cfg if is_sae_lens else None
        if self._cfg:
            _require_usable(self._cfg)
        self.metadata: dict[str, Any] = self._cfg.metadata.to_dict() if self._cfg else {}
        # What TransformerLens was told when it loaded the model for the dictionary's training.
        self.loading_options: dict[str, Any] = self.metadata.get("model_from_pretrained_kwargs") or {}
        self.width: int | None = self._cfg.d_in if self._cfg else None
        self.is_transcoder = hasattr(self._cfg, "d_out")
        self.head_width = 0  # where it takes heads apart, and not side by side
        weights = self.module.parameters() if isinstance(self.module, nn.Module) else ()
        self._decoder: Tensor | None = None  # [feature, width], once `probe` has seen that decoding is just that
        self._first_weight: Tensor | None = next(iter(weights), None)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def encode(self, x: Tensor) -> Tensor:
        takes_heads_apart = getattr(self.module, "hook_z_reshaping_mode", False) and not self.is_transcoder
        shaped = x.unflatten(-1, (-1, self.head_width)) if takes_heads_apart else x
        return self.module.encode(self._to_module(shaped)).to_dense().to(x)

    def reconstruct(self, x: Tensor, features: Tensor) -> Tensor:
        """Return the reconstruction of `x` [row, width] that has these features."""
        if not self._is_affine:  # it may keep a scale from `encode` for `decode`
            self.encode(x)
        decoded = self._decode(features)
        skip = getattr(self.module, "W_skip", None)
        if skip is None:
            return decoded
        return decoded + x @ skip.T.to(x)

    def change(self, x: Tensor, features: Tensor, edited: Tensor) -> Tensor:
        """Compute how far the reconstruction of `x` [row, width] moves when its features become `edited`."""
        if self._decoder is not None and not edited.requires_grad:  # only the features that moved need decoding
            largest_changes = (edited - features).abs_().amax(0)
            moved = largest_changes.nonzero().flatten()
            directions = self._decoder[moved.to(self._decoder.device)].to(edited)
            return (edited[:, moved] - features[:, moved]) @ directions
        if self._is_affine:
            return self._decode(edited - features) - self._decoder_bias(features)
        return self.reconstruct(x, edited) - self.reconstruct(x, features)

    @torch.no_grad()
    def probe(self, like: Tensor, out_width: int) -> tuple[Tensor, Tensor]:
        """Return the features and reconstruction of fixed inputs as wide as `like`, or refuse if it does not fit."""
        width = like.shape[-1]
        if self.width not in (None, width):
            raise InterpError(f"This dictionary reads vectors of width {self.width}, and that site's have {width}.")
        directions = torch.randn(8, width, generator=torch.Generator().manual_seed(0))
        lengths = torch.arange(1, 9)[:, None]
        x = (directions * lengths).to(like)
        try:
            features = self.encode(x)
            features_in_parts = torch.cat([self.encode(part) for part in x.split(2)])
            rebuilt = self.reconstruct(x, features)
        except Exception as error:  # a user's object can fail in any way
            raise InterpError(
                f"The dictionary fails on tokens {list(x.shape)} ({first_line(error)}). Its encode must take "
                "[token, width], and its decode [token, feature]."
            ) from error
        if features.shape[:-1] != (len(x),) or rebuilt.shape != (len(x), out_width):
            raise InterpError(
                f"For {list(x.shape)}, the dictionary gives features {list(features.shape)} and then "
                f"{list(rebuilt.shape)}, where that site needs {[len(x), out_width]}."
            )
        if (features_in_parts - features).norm() > 0.05 * features.norm():
            raise InterpError(
                "A token's features depend on the other tokens of its batch, or on chance, so they are not defined. "
                "Use the dictionary's form for inference."
            )
        self._decoder = self._plain_decoder(features, out_width)
        return features, rebuilt

    def _plain_decoder(self, features: Tensor, out_width: int) -> Tensor | None:
        """Return `W_dec`, if these features show that decoding is a product with it, plus a constant."""
        rows = getattr(self.module, "W_dec", None)
        if not self._is_affine or rows is None:
            return None
        if rows.shape != (features.shape[1], out_width) or not features.any():
            return None
        linear = self._decode(features) - self._decoder_bias(features)
        error = (features @ rows.to(features) - linear).norm()
        return rows.detach() if error <= 1e-4 * linear.norm() else None

    def _decoder_bias(self, like: Tensor) -> Tensor:
        """Decode a row with no active feature, to give [1, width]. `like` is any features [row, feature]."""
        return self._decode(torch.zeros_like(like[:1]))

    @property
    def shows_its_directions(self) -> bool:
        """Whether a transcoder's active features read along `W_enc` and write along `W_dec`, with no other factor."""
        rescales = getattr(self._cfg, "rescale_acts_by_decoder_norm", False)
        is_of_sae_lens = type(self.module).__module__.startswith("sae_lens.")  # a subclass may compute anything
        return self.is_transcoder and is_of_sae_lens and self._is_affine and not rescales

    @property
    def normalisation(self) -> str | None:
        """The name of what the dictionary does to each input before it encodes it, if it says that it does anything."""
        return None if self._cfg is None or self._is_affine else self._cfg.normalize_activations

    @property
    def _is_affine(self) -> bool:
        return self._cfg is not None and self._cfg.normalize_activations == "none"

    def _decode(self, features: Tensor) -> Tensor:
        return self.module.decode(self._to_module(features)).flatten(1).to(features)

    def _to_module(self, x: Tensor) -> Tensor:
        """Convert a tensor to the device and the dtype of the dictionary's weights."""
        return x if self._first_weight is None else x.to(self._first_weight)


def _require_usable(cfg: Any) -> None:
    if cfg.architecture() == "temporal":
        raise InterpError(
            "A TemporalSAE predicts each token's features from the earlier tokens, and interp encodes every token "
            "alone. Use another kind of dictionary, or pass whole prompts through this one with interp.edits.Apply."
        )
    published_as = cfg.metadata.neuronpedia_id or ""
    if _NAMES_CROSS_LAYER.search(published_as):
        raise refuse_cross_layer(published_as)
    writes_elsewhere = cfg.metadata.hook_name_out not in (None, cfg.metadata.hook_name)
    if writes_elsewhere and not hasattr(cfg, "d_out"):
        raise InterpError(
            f"This dictionary predicts {cfg.metadata.hook_name_out} from {cfg.metadata.hook_name}, but has the "
            f"architecture of an autoencoder ({cfg.architecture()}). Load it as one of sae-lens's transcoders."
        )
    if cfg.normalize_activations in _FOLDED_IN_TRAINING:
        raise InterpError(
            f"This dictionary expects its input scaled ({cfg.normalize_activations}), and does not hold the factor. "
            "Fold that into its weights first, as sae-lens does when training ends."
        )


def refuse_cross_layer(name: object) -> InterpError:
    return InterpError(
        f"{name} is a cross-layer transcoder, or one layer of one. Its features write to all later layers, and would "
        "be misread as writing to their own. Use per-layer transcoders."
    )


def _opened(address: str | os.PathLike[str], device: torch.device) -> Any:
    """Open a folder or `release:id`. It computes in float32, since 16 bits would round small effects away."""
    require_package("sae_lens", "A saved dictionary")
    from sae_lens import SAE

    release, _, name = str(address).rpartition(":")
    folder: Path = as_path(address)
    is_published = bool(release) and not folder.exists()
    if (is_published and _NAMES_CROSS_LAYER.search(str(address))) or (folder / "W_dec_0.safetensors").is_file():
        raise refuse_cross_layer(address)
    if not (folder / SETTINGS).is_file() and not is_published:
        raise InterpError(
            f"{address} is no folder with a {SETTINGS}. For a published dictionary, write its release or repository "
            "and its id, as in gpt2-small-res-jb:blocks.8.hook_resid_pre."
        )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*model_from_pretrained_kwargs")  # which are followed
            if folder.exists():
                return SAE.load_from_disk(folder, dtype="float32").to(device)
            return SAE.from_pretrained(release, name, dtype="float32").to(device)
    except Exception as error:  # noqa: BLE001 - each of its loaders fails in its own way
        raise InterpError(f"sae-lens cannot open {address} ({first_line(error)}).") from None
