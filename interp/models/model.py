"""A hooked model: embed, blocks, unembed. This class reads text; the other forms change only what is read.

This file builds the model and runs it. Its base classes read its prompts (`prompts.py`), find its sites
(`site_names.py`), show its weights (`matrices.py`) and read its output (`readout.py`).
"""

import hashlib
import itertools
import numbers
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self, cast

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn

from interp.arguments import checked
from interp.errors import InterpError, NotApplicableError, require_choice
from interp.io.files import PathLike, as_path
from interp.io.ownership import OutputFolder
from interp.models import alterations, saving
from interp.models.cache import Cache
from interp.models.config import ModelConfig
from interp.models.features import attach
from interp.models.features.splice import Spliced
from interp.models.hooked import StrictRootModule
from interp.models.matrices import Matrices
from interp.models.nn.attention import Attention
from interp.models.nn.layers import Linear, Norm
from interp.models.nn.sites import NO_EDITS, Site, Tap
from interp.models.nn.sixteen_bits import at_least_float32
from interp.models.nn.stack import Stack, padded_positions
from interp.models.origin import Origin
from interp.models.prompts import Prompts, Tokens
from interp.models.readout import Readout
from interp.models.site_names import SiteNames
from interp.models.text import Tokenizer
from interp.models.tokens import as_padding


class HookedModel(StrictRootModule, Stack, Prompts, SiteNames, Matrices, Readout):
    """A model whose activations can all be read and written. Get one from `interp.load`."""

    form = "a language model"
    native = True  # whether it runs on our own block, and not through TransformerLens's bridge
    reads_text = True
    stack = ""

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self._cfg = cfg
        self.origin = Origin("model")
        self.find_tokenizer: Callable[[], Tokenizer | None] | None = None
        self._fingerprints: dict[str, str] = {}  # by quick fingerprint
        self.dictionaries: dict[Site, Spliced] = {}  # by their sites
        self._build(cfg)
        self.setup()
        self._built_with = alterations.settings_of(self)

    def _build(self, cfg: ModelConfig) -> None:
        self.build(cfg)
        self.ln_final = Norm(cfg, present=cfg.final_norm, hooked=not cfg.image)  # an image's has no positions left
        self.unembed = Linear(cfg.d_model, cfg.d_out or cfg.d_vocab, cfg.unembed_bias)
        if cfg.tie_embeddings:
            self.unembed.weight = cast(Any, self.embed.weight)

    @property
    def cfg(self) -> ModelConfig:
        """The model's shape and options, such as `n_layers`, `n_heads` and `d_model`."""
        return self._cfg.model_copy(update={"device": str(self.device)})

    @property
    def whole_cfg(self) -> ModelConfig:
        """The configuration that builds the model again. An encoder-decoder's `cfg` is that of one stack."""
        return self._cfg

    @property
    def device(self) -> torch.device:
        """The device that holds the model's weights."""
        return self.unembed.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """The type that the model's matrices are stored in."""
        return self.unembed.weight.dtype

    @property
    def activation_dtype(self) -> torch.dtype:
        """The type that the model computes in."""
        return torch.promote_types(self.dtype, torch.float32)

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(function, recurse).with_precise_vectors()

    def with_precise_vectors(self) -> Self:
        """Put all weights back in float32 but the projections and embeddings, which alone are worth 16 bits."""
        for module in self.modules():
            for name, parameter in module.named_parameters(recurse=False):
                is_matrix = name == "weight" and isinstance(module, nn.Linear | nn.Embedding)
                if not is_matrix:
                    precise_dtype = torch.promote_types(parameter.dtype, torch.float32)
                    parameter.data = parameter.data.to(precise_dtype)
        return self

    @property
    def n_outputs(self) -> int:
        """The number of logits: one for each id of the vocabulary, or for each class."""
        return self.unembed.out_features

    @property
    def n_parameters(self) -> int:
        """The number of weights, with tied ones counted once."""
        return sum(parameter.numel() for parameter in self.parameters())

    def forward(
        self,
        tokens: Tokens,
        return_type: Literal["logits", "loss", "both"] | None = "logits",
        loss_per_token: bool = False,
        prepend_bos: bool | None = None,
        *,
        start_at_layer: int | None = None,
        stop_at_layer: int | None = None,
        attention_mask: Any = None,
    ) -> Any:
        """Run the model. `run_with_cache` and `run_with_hooks` take the same arguments.

        Args:
            tokens: A text, a list of texts of one length in tokens, or ids [batch, pos].
            return_type: What to return. None skips the unembedding, for a run that is wanted only for its hooks.
            loss_per_token: Give the loss of each prediction, [batch, pos − 1], and not their mean.
            prepend_bos: As for `to_tokens`.
            start_at_layer: Run from this block on. In place of `tokens`, give the residual stream before it,
                [batch, pos, d_model]. There is then no loss.
            stop_at_layer: Run only the blocks before this one, and return the residual stream, [batch, pos, d_model].
                A negative number counts from the end.
            attention_mask: [batch, pos], 1 at a token and 0 at padding, which may be on either side. Each prompt's
                tokens then get what they would get alone. Values at the padding mean nothing.

        Returns:
            Logits [batch, pos, vocab]; the next-token loss in nats; or both, as a pair.
        """
        if return_type is not None:
            require_choice("return_type", return_type, ("logits", "loss", "both"))
        self._require_layer("start_at_layer", start_at_layer)
        self._require_layer("stop_at_layer", stop_at_layer)
        alterations.require_called(self)
        if start_at_layer is None:
            ids = self.to_tokens(tokens, prepend_bos)
            inputs = ids
        elif prepend_bos or return_type in ("loss", "both"):
            raise InterpError("prepend_bos and a loss need tokens, and start_at_layer takes none. Leave one out.")
        else:
            self._require_in_order(start_at_layer, stop_at_layer)
            inputs, ids = self._resumed(tokens)

        padding = as_padding(attention_mask, ids)
        # A dictionary must know where each prompt starts, since it may skip the first token.
        tap = NO_EDITS if padding is None else Tap(positions=padded_positions(padding))
        residual = self.residual(
            inputs, tap, padding=padding, stop_at_layer=stop_at_layer, start_at_layer=start_at_layer
        )
        if stop_at_layer is not None:
            return residual
        if return_type is None:
            self.run_final_hooks(residual)
            return None
        logits = self.to_logits(residual)
        if return_type == "logits":
            return logits
        loss = _next_token_loss(logits, ids, padding, loss_per_token)
        return loss if return_type == "loss" else (logits, loss)

    def _require_layer(self, name: str, layer: int | None) -> None:
        if layer is None:
            return
        depth = len(self.blocks)
        if not isinstance(layer, numbers.Integral) or abs(layer) > depth:
            raise InterpError(f"{name} must be a whole number from {-depth} to {depth}, not {layer!r}.")

    def _require_in_order(self, start_at_layer: int, stop_at_layer: int | None) -> None:
        layers = range(len(self.blocks))[start_at_layer:stop_at_layer]
        if layers.start > layers.stop:
            raise InterpError(f"stop_at_layer={stop_at_layer} comes before start_at_layer={start_at_layer}.")

    def run_with_cache(self, tokens: Any, *more: Any, **options: Any) -> tuple[Any, Cache]:  # type: ignore[override]
        """Run the model, and keep its activations.

        Args:
            tokens: What `forward` takes first.
            *more: An encoder-decoder's target.
            **options: Those of `forward`, and TransformerLens's own. `names_filter` is a hook's name, a list of them
                or a function of one, and by default every hook. `pos_slice` keeps only some positions,
                `remove_batch_dim` drops the batch axis of one prompt, and `device` is where activations are kept.
                `incl_bwd`, with `return_type="loss"`, keeps each gradient too, under the hook's name plus `_grad`.

        Returns:
            What `forward` returns, and the cache.
        """
        resumes = self.reads_text and not more and options.get("start_at_layer") is not None
        inputs: tuple[Tensor, ...]
        if resumes:
            unknown_ids = self._resumed(tokens)[1]
            inputs = (unknown_ids,)
        else:
            bos = options.pop("prepend_bos", None)
            if bos or self.reads_text:
                tokens = self.to_tokens(tokens, bos)
            inputs = self.prepare(tokens, *more)
        arguments = (tokens,) if resumes else inputs

        batched = not options.get("remove_batch_dim")
        if not batched and len(inputs[0]) != 1:
            raise InterpError(f"remove_batch_dim needs one prompt, not {len(inputs[0])}.")
        run = self._run_with_gradients if options.get("incl_bwd") else super().run_with_cache
        output, activations = run(*arguments, **options)
        sliced = options.get("pos_slice") is not None
        padded = as_padding(options.get("attention_mask"), inputs[0]) is not None
        return output, Cache(activations, self, inputs, batched, sliced, padded)

    def _run_with_gradients(self, *inputs: Tensor, **options: Any) -> tuple[Any, dict[str, Tensor]]:
        gives_number = options.get("return_type") == "loss" and not options.get("loss_per_token")
        if not gives_number or options.get("stop_at_layer") is not None:
            raise InterpError(
                "incl_bwd needs one number to differentiate: pass return_type='loss'. For any other, call "
                "cache = model.add_caching_hooks(incl_bwd=True), run the model, and call backward() on your number."
            )
        with torch.inference_mode(False), torch.enable_grad():
            copies = [tensor.clone() for tensor in inputs]  # one from inference mode cannot be kept for a backward pass
            return super().run_with_cache(*copies, **options)

    def _resumed(self, residual: Any) -> tuple[Tensor, Tensor]:
        """Check the input of `start_at_layer`, and return it with an id of −1 for each of its unknown tokens."""
        width = self._cfg.d_model
        is_float_tensor = isinstance(residual, Tensor) and residual.is_floating_point()
        if not is_float_tensor or residual.shape[2:] != (width,):
            raise InterpError(
                f"start_at_layer takes a residual stream, [batch, pos, {width}], such as hook_resid_pre's."
            )
        self.require_fit(residual.shape[1])
        unknown_ids = torch.full(residual.shape[:2], -1, device=self.device)
        return residual.to(self.device, self.activation_dtype), unknown_ids

    def with_features(
        self, dictionary: Any, at: Any = None, *, reads: Any = None, name: str = "features", any_model: bool = False
    ) -> Self:
        """Make a copy with two more sites: `features`, whose units are a dictionary's features, and `features_error`.

        It shares this model's weights. The error is kept, so on the same ids its logits are the same until something
        is edited. Its texts start with BOS if the dictionary's did, and results say so where that is a change.

        Args:
            dictionary: A sparse autoencoder or transcoder of `sae-lens`, a folder that it saved, or a published one as
                `release:id`. Its metadata gives the site, the centring and BOS. Or any object with `encode` and
                `decode`, which take [token, width] and [token, feature]. For several layers: a list of those, a
                mapping from layers to them, a folder of folders, or an address with `{layer}` in it.
            at: The activation that it reconstructs, as an `interp.edits.At`, unless its metadata says. It names one
                layer for each dictionary.
            reads: For a transcoder of your own, what it reads, such as `At("mlp_normed", 3)`.
            name: For a second dictionary in one layer.
            any_model: Accept a dictionary whose metadata names another model.

        Returns:
            The copy.
        """
        if not (isinstance(name, str) and isinstance(any_model, bool)):
            raise InterpError("name must be a word, and any_model True or False.")
        return attach.with_features(self, dictionary, at, reads, name, any_model)

    @checked
    def save(self, folder: PathLike, *, overwrite: bool = False) -> Path:
        """Write the model as it is now, with its tokenizer, to a folder that `interp.load` opens.

        Args:
            folder: Where to write. It is made if need be, and must not hold a saved run.
            overwrite: Replace a model that is already there.

        Returns:
            The folder.
        """
        unsaveable = list(self.alterations)
        if self.dictionaries:
            unsaveable.append("a dictionary")
        if unsaveable:
            raise InterpError(
                f"Only weights can be saved, and {self.origin.name} also has {' and '.join(unsaveable)}, so the saved "
                "model would be another one. Undo that first: model.reset_hooks() removes hooks."
            )
        path = as_path(folder)
        OutputFolder(path).save_model(self.files(self.origin.training), overwrite)
        return path

    def files(self, training: dict[str, Any]) -> dict[str, bytes]:
        """Return the files that `save` writes, by name, with this record of how the model was trained."""
        tokenizer = self.tokenizer if self.has_tokenizer else None
        return saving.contents(self, self.whole_cfg, training, self.origin.end_tokens, tokenizer)

    def fingerprint(self, of_dictionaries: bool = True) -> str:
        """Compute a checksum of the configuration and weights: 16 hexadecimal digits, the same on every device.

        Args:
            of_dictionaries: Whether it covers those of `with_features` too.
        """
        quick = self.quick_fingerprint(of_dictionaries)
        if quick not in self._fingerprints:
            self._fingerprints[quick] = self._digest(hashlib.sha256(), of_dictionaries)
        return self._fingerprints[quick]

    def quick_fingerprint(self, of_dictionaries: bool = True) -> str:
        """Tell weights apart as `fingerprint` does, but at the speed of memory, where SHA-256 can take seconds."""
        return f"xxh3:{self._digest(xxhash.xxh3_64(), of_dictionaries)}"

    def _digest(self, digest: Any, of_dictionaries: bool) -> str:
        digest.update(self._cfg.model_dump_json(exclude_defaults=True).encode())
        signatures = []
        if of_dictionaries:
            for spliced in dict.fromkeys(self.dictionaries.values()):  # each is listed under both of its sites
                signatures += spliced.signature
        for tensor in itertools.chain(self.stored_tensors(), signatures):
            digest.update(saving.raw_bytes(tensor))
        return str(digest.hexdigest()[:16])

    def stored_tensors(self) -> Iterator[Tensor]:
        return self.parameters()

    # The rest of this class serves the engine and the analyses, and is not public.

    def within(self, stack: str | None) -> "HookedModel":
        """Return the same model, with its heads, layers and positions counted in one stack."""
        if stack:
            raise InterpError(f"{self.origin.name} is {self.form}, with one stack. Leave stack out.")
        return self

    @property
    def embeddings(self) -> tuple[nn.Module, nn.Embedding | None]:
        """The module that embeds the inputs, and the table of positions if there is one."""
        return self.embed, self.pos_embed

    @property
    def attentions(self) -> list[Attention]:
        self.require_native("This")
        return [block.attn for block in self.blocks]

    def output_norms(self, layer: int, z: Tensor) -> Tensor:
        """Measure the length of what each of a layer's heads writes, [..., head], for z [..., head, d_head]."""
        return self.attentions[layer].output_norms(z)

    def final(self, inputs: Sequence[Tensor], tap: Tap = NO_EDITS) -> Tensor:
        """Compute the residual stream that gives the prediction, [prompt, d_model]."""
        return self.read_at(self.residual(inputs[0], tap), tap)

    def require_analysable(self) -> None:
        alterations.require_analysable(self, reads_images=bool(self.whole_cfg.image))

    def require_native(self, what: str) -> None:
        if not self.native:
            raise NotApplicableError(
                f"{what} needs interp's own block, and {self.origin.name} runs through TransformerLens's bridge. "
                "interp.sweep and the analyses of heads work on it."
            )


def _next_token_loss(logits: Tensor, tokens: Tensor, padding: Tensor | None, per_token: bool) -> Tensor:
    """Compute the cross-entropy in nats, from logits [batch, pos, vocab], and tokens and padding [batch, pos].

    A prediction that is made at padding, or made of padding, does not count.
    """
    targets = tokens[:, 1:]
    counted = torch.ones_like(targets) if padding is None else ~(padding[:, :-1] | padding[:, 1:])
    if not counted.any():
        raise InterpError("A loss needs a prompt of at least two tokens.")
    predictions = at_least_float32(logits[:, :-1]).transpose(1, 2)
    losses = F.cross_entropy(predictions, targets, reduction="none") * counted
    return losses if per_token else losses.sum() / counted.sum()
