"""A hooked model: embed, blocks, unembed. This class reads text; the other forms change only what is read."""

import functools
import hashlib
import itertools
import numbers
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, cast

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn

from interp.arguments import checked
from interp.errors import InterpError, NotApplicableError, require_choice, suggest
from interp.io.files import PathLike, as_path
from interp.io.ownership import OutputFolder
from interp.models import alterations, saving
from interp.models.cache import Cache
from interp.models.config import ModelConfig
from interp.models.features import attach
from interp.models.features.splice import Spliced
from interp.models.hooked import StrictRootModule
from interp.models.images import names_image
from interp.models.inputs import AnyPrompt, Input
from interp.models.matrices import Matrices
from interp.models.nn.attention import Attention
from interp.models.nn.layers import Linear, Norm, soft_cap
from interp.models.nn.sites import AXES, EMBED, NO_EDITS, NO_HOOKS, Site, Tap, has_hooks, short_name
from interp.models.nn.sixteen_bits import at_least_float32
from interp.models.nn.stack import Stack
from interp.models.origin import Origin
from interp.models.readout import Readout
from interp.models.text import Ids, Tokenizer, decode, encode, label, single_token
from interp.models.tokens import as_ids, as_padding, refuse_image, require_ids

Tokens = Tensor | np.ndarray | str | Sequence[Any]


class HookedModel(StrictRootModule, Stack, Matrices, Readout):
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
        """What builds the model again. An encoder-decoder's `cfg` is that of one stack."""
        return self._cfg

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self.unembed.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """The type that its matrices are stored in."""
        return self.unembed.weight.dtype

    @property
    def activation_dtype(self) -> torch.dtype:
        """The type that it computes in."""
        return torch.promote_types(self.dtype, torch.float32)

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(function, recurse).with_precise_vectors()

    def with_precise_vectors(self) -> Self:
        """Only the projections and the embeddings are worth storing in 16 bits. All else goes back to float32."""
        for module in self.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if name != "weight" or not isinstance(module, nn.Linear | nn.Embedding):
                    parameter.data = parameter.data.to(torch.promote_types(parameter.dtype, torch.float32))
        return self

    @property
    def n_outputs(self) -> int:
        """How many logits it gives: the ids of its vocabulary, or its classes."""
        return self.unembed.out_features

    @property
    def n_parameters(self) -> int:
        """How many weights there are, counting tied ones once."""
        return sum(parameter.numel() for parameter in self.parameters())

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """A `transformers` tokenizer, fetched on first use, since raw ids need none."""
        self.require_text("A tokenizer")
        tokenizer = self.find_tokenizer() if self.find_tokenizer else None
        if tokenizer is None:
            raise InterpError(
                f"{self.origin.name} has no tokenizer. Give it token ids, "
                "save a tokenizer in its folder, or pass one: interp.load(model, tokenizer=...)."
            )
        return tokenizer

    @property
    def has_tokenizer(self) -> bool:
        if "tokenizer" not in vars(self) and self.reads_text and self.find_tokenizer:
            return self.find_tokenizer() is not None
        return "tokenizer" in vars(self)

    @property
    def end_tokens(self) -> frozenset[int]:
        """The ids that end a text: those that the checkpoint names, as `transformers` reads it, or the tokenizer's."""
        if self.origin.end_tokens or not self.has_tokenizer:
            return self.origin.end_tokens
        return frozenset({self.tokenizer.eos_token_id} - {None})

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
        depth = len(self.blocks)
        for name, layer in (("start_at_layer", start_at_layer), ("stop_at_layer", stop_at_layer)):
            if layer is not None and not (isinstance(layer, numbers.Integral) and abs(layer) <= depth):
                raise InterpError(f"{name} must be a whole number from {-depth} to {depth}, not {layer!r}.")
        alterations.require_called(self)
        if start_at_layer is None:
            given = ids = self.to_tokens(tokens, prepend_bos)
        elif prepend_bos or return_type in ("loss", "both"):
            raise InterpError("prepend_bos and a loss need tokens, and start_at_layer takes none. Leave one out.")
        elif (run := range(depth)[start_at_layer:stop_at_layer]).start > run.stop:
            raise InterpError(f"stop_at_layer={stop_at_layer} comes before start_at_layer={start_at_layer}.")
        else:
            given, ids = self._resumed(tokens)
        padding = as_padding(attention_mask, ids)
        # A dictionary must know where each prompt starts, since it may skip the first token.
        tap = NO_EDITS if padding is None else Tap(positions=((~padding).cumsum(-1) - 1).clamp(min=0))
        residual = self.residual(
            given, tap, padding=padding, stop_at_layer=stop_at_layer, start_at_layer=start_at_layer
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
        if not self.reads_text or more or options.get("start_at_layer") is None:
            bos = options.pop("prepend_bos", None)
            if bos or self.reads_text:
                tokens = self.to_tokens(tokens, bos)
            arguments = inputs = self.prepare(tokens, *more)
        else:
            arguments = (tokens,)
            inputs = self._resumed(tokens)[1:]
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
        """The checked input of `start_at_layer`, and an id of −1 for each of its tokens, which are not known."""
        width = self._cfg.d_model
        if not (isinstance(residual, Tensor) and residual.is_floating_point() and residual.shape[2:] == (width,)):
            raise InterpError(
                f"start_at_layer takes a residual stream, [batch, pos, {width}], such as hook_resid_pre's."
            )
        self.require_fit(residual.shape[1])
        return residual.to(self.device, self.activation_dtype), torch.full(residual.shape[:2], -1, device=self.device)

    def to_tokens(self, text: Tokens, prepend_bos: bool | None = None) -> Tensor:
        """Turn text into ids, or check ids.

        Args:
            text: A text, a list of texts of one length in tokens, or ids.
            prepend_bos: Whether each text begins with the tokenizer's start token, which is usually its
                beginning-of-sequence token. By default, it does if the tokenizer adds one.

        Returns:
            Ids [batch, pos], on the model's device.
        """
        rows: Any = [text] if isinstance(text, str) else text
        if isinstance(rows, Sequence) and rows and all(isinstance(row, str) for row in rows):
            if any(map(names_image, rows)):
                raise refuse_image(self.origin.name)
            rows = [encode(self.tokenizer, row, prepend_bos) for row in rows]
        elif prepend_bos:
            raise InterpError("prepend_bos applies to text. Token ids are used as they are.")
        tokens = as_ids(rows, self.origin.name)
        self.require_fit(tokens.shape[1], int(tokens.min()), int(tokens.max()))
        return tokens.to(self.device, torch.long)

    def to_str_tokens(self, text: Tokens, prepend_bos: bool | None = None) -> list[str]:
        """Label each token of one prompt.

        Args:
            text: A text, or its ids.
            prepend_bos: As for `to_tokens`.

        Returns:
            Each token's text, with its leading space. A token that is part of a character shows its bytes.
        """
        tokens = self.to_tokens(text, prepend_bos)
        if len(tokens) != 1:
            raise InterpError(f"to_str_tokens takes one prompt, not {len(tokens)}.")
        return [label(self.tokenizer, index) for index in tokens[0].tolist()]

    def to_string(self, tokens: Any) -> str | list[str]:
        """Turn ids back into text.

        Args:
            tokens: One id, ids [pos], or ids [batch, pos].

        Returns:
            The text or, for a batch, a list of texts.
        """
        ids = as_ids(tokens, self.origin.name)
        self.require_fit(1, int(ids.min()), int(ids.max()))
        texts = [decode(self.tokenizer, row) if row[1:] else label(self.tokenizer, row[0]) for row in ids.tolist()]
        return texts if torch.as_tensor(tokens).ndim == 2 else texts[0]

    def to_single_token(self, string: str) -> int:
        """Look one token up.

        Args:
            string: Its text as `to_str_tokens` shows it, so with any leading space. More than one token is an error.

        Returns:
            Its id.
        """
        if not isinstance(string, str):
            raise InterpError(f"to_single_token takes a text, not {type(string).__name__}.")
        return single_token(self.tokenizer, string)

    def with_features(
        self, dictionary: Any, at: Any = None, *, reads: Any = None, name: str = "features", any_model: bool = False
    ) -> Self:
        """A copy with two more sites: `features`, whose units are a dictionary's features, and `features_error`.

        It shares this model's weights. The error is kept, so on the same ids its logits are the same until something
        is edited. Its texts start with BOS if the dictionary's did, and results say so where that is a change.

        Args:
            dictionary: A sparse autoencoder or transcoder of `sae-lens`, a folder that it saved, or a published one as
                `release:id`. Its metadata gives the site, the centring and BOS. Or any object with `encode` and
                `decode`, which take [token, width] and [token, feature].
            at: The activation that it reconstructs, as an `interp.edits.At` with one layer, unless its metadata says.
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
        if altered := [*self.alterations, *["a dictionary"] * bool(self.dictionaries)]:
            raise InterpError(
                f"Only weights can be saved, and {self.origin.name} also has {' and '.join(altered)}, so the saved "
                "model would be another one. Undo that first: model.reset_hooks() removes hooks."
            )
        OutputFolder(path := as_path(folder)).save_model(self.files(self.origin.training), overwrite)
        return path

    def files(self, training: dict[str, Any]) -> dict[str, bytes]:
        """What `save` writes, by name, with this record of how the model was trained."""
        tokenizer = self.tokenizer if self.has_tokenizer else None
        return saving.contents(self, self.whole_cfg, training, self.origin.end_tokens, tokenizer)

    def fingerprint(self, of_dictionaries: bool = True) -> str:
        """A checksum of the configuration and weights, as 16 hexadecimal digits, the same on every device.

        Args:
            of_dictionaries: Whether it covers those of `with_features` too.
        """
        quick = self.quick_fingerprint(of_dictionaries)
        if quick not in self._fingerprints:
            self._fingerprints[quick] = self._digest(hashlib.sha256(), of_dictionaries)
        return self._fingerprints[quick]

    def quick_fingerprint(self, of_dictionaries: bool = True) -> str:
        """Tells weights apart as `fingerprint` does, but at the speed of memory, where SHA-256 can take seconds."""
        return f"xxh3:{self._digest(xxhash.xxh3_64(), of_dictionaries)}"

    def _digest(self, digest: Any, of_dictionaries: bool) -> str:
        digest.update(self._cfg.model_dump_json(exclude_defaults=True).encode())
        spliced = dict.fromkeys(self.dictionaries.values()) if of_dictionaries else ()
        for tensor in itertools.chain(self.stored_tensors(), *(each.signature for each in spliced)):
            digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        return str(digest.hexdigest()[:16])

    def stored_tensors(self) -> Iterator[Tensor]:
        return self.parameters()

    # Sites. The rest of this class serves the engine and the analyses, and is not public.

    def within(self, stack: str | None) -> "HookedModel":
        """The same model, with heads, layers and positions counted in one stack."""
        if stack:
            raise InterpError(f"{self.origin.name} is {self.form}, with one stack. Leave stack out.")
        return self

    @property
    def embeddings(self) -> tuple[nn.Module, nn.Embedding | None]:
        """What embeds the inputs, and the table of positions if there is one."""
        return self.embed, self.pos_embed

    @property
    def attentions(self) -> list[Attention]:
        self.require_native("This")
        return [block.attn for block in self.blocks]

    def output_norms(self, layer: int, z: Tensor) -> Tensor:
        """The length of what each of a layer's heads writes, [..., head], for z [..., head, d_head]."""
        return self.attentions[layer].output_norms(z)

    @property
    def mixing(self) -> str:
        """The site of the weights that multiply the values."""
        return "attn.hook_filter" if self.cfg.graph_filter else "attn.hook_pattern"

    @property
    def read_positions(self) -> Ids | None:
        """What `final` means: where the output is read. None is everywhere."""
        return (-1,)

    def hook_name(self, layer: int, name: str) -> str:
        return name if name == EMBED else f"blocks.{layer}.{name}"

    @property
    def block_hooks(self) -> list[str]:
        """The names, within a block, of the sites that an edit can name."""
        blocks = tuple(self.hook_name(layer, "") for layer in range(len(self.blocks)))
        inside = [
            hook
            for name in self.hook_dict
            if name.startswith(blocks) and (hook := re.sub(r"^.*?blocks\.\d+\.", "", name))
        ]
        return list(dict.fromkeys([*[EMBED] * (self.hook_name(0, EMBED) in self.hook_dict), *inside]))

    def sites(self, name: str) -> list[Site]:
        """Each layer's site of one name, such as `attn.hook_z`. A bridged model may have it in only some layers."""
        every = [self.hook_name(layer, name) for layer in range(len(self.blocks))]
        names = self.match([each for each in every if each in self.hook_dict] or every)
        return [cast(Site, self.hook_dict[each]) for each in names]

    def find_site(self, site: str) -> tuple[str, range]:
        """For a site as an `At` names it: the hook's name within a block, and the numbers of its units."""
        spellings = f"hook_{site}", f"attn.hook_{site}", f"mlp.hook_{site}", f"attn.{site}", f"mlp.{site}", site
        hooks = self.block_hooks
        hook = next((each for each in spellings if each in hooks), None)
        if hook is None:
            known = dict.fromkeys(map(short_name, hooks))
            advice = " model.with_features adds one." if site.startswith("features") else suggest(site, known)
            # Another model may have a site that this one lacks.
            refusal = NotApplicableError if f"hook_{site}" in AXES else InterpError
            raise refusal(f"{self.origin.name} has no site {site!r}.{advice} Its sites are {', '.join(known)}.")
        count = self.n_units(hook)
        # Only the relational heads, which come last in a layer, have a relation term and a symbol term.
        first = self.cfg.n_heads - count if hook.endswith(("z_relation", "z_symbol")) else 0
        return hook, range(first, first + count)

    def n_units(self, name: str) -> int:
        """How many heads, relations or neurons that site has, or 1."""
        site, cfg = self.sites(name)[0], self.cfg
        if site.sizes:
            return site.sizes[0]
        if name.endswith(("z_relation", "z_symbol")):
            return cfg.relational.n_heads
        counts = {"head": cfg.n_heads, "relation": cfg.n_relations, "neuron": cfg.d_mlp}
        return next((counts[axis] for axis in site.axes if axis in counts), 1)

    # Prompts.

    def prepare(self, *inputs: Any) -> tuple[Tensor, ...]:
        """A user's arguments as checked tensors."""
        if len(inputs) > 1:
            raise InterpError(f"{self.origin.name} is {self.form}, so it takes one input, not {len(inputs)}.")
        return (self.to_tokens(inputs[0]),)

    def final(self, inputs: Sequence[Tensor], tap: Tap = NO_EDITS) -> Tensor:
        """The residual that gives the prediction, [prompt, d_model]."""
        return self.read_at(self.residual(inputs[0], tap), tap)

    def read_at(self, residual: Tensor, tap: Tap, positions: int | slice = -1) -> Tensor:
        """Keep these positions of the last residual stream, after showing all of it to hooks on the final norm.

        The analyses apply that norm later, to these positions alone, where a hook's edit would land on the wrong axes.
        """
        norm = self.ln_final
        hooked = tap.wants(norm.hook_scale) or tap.wants(norm.hook_normalized)
        if (
            hooked
            and (norm.normalized(residual, tap) - norm.normalized(residual, NO_HOOKS))[:, positions].nan_to_num().any()
        ):
            raise InterpError(
                "An edit of ln_final holds only when you call the model yourself. "
                "For an analysis, edit the last block's hook_resid_post."
            )
        if names := [name for name in ("ln_final", "unembed") if has_hooks(getattr(self, name))]:
            plain = self.unembed.forward(norm.forward(residual))  # `forward` passes torch's hooks by
            if not torch.equal(self.unembed(norm(residual.clone()))[:, positions], plain[:, positions]):
                raise alterations.refuse_at_output(" or ".join(names))
        return residual[:, positions].clone()

    def run_final_hooks(self, residual: Tensor) -> None:
        self.ln_final(residual)

    def to_logits(self, residual: Tensor) -> Tensor:
        return soft_cap(self.unembed(self.ln_final(residual)), self._cfg.logit_cap)

    def prompt(self, *arrays: np.ndarray, text: str = "") -> AnyPrompt:
        return tuple(arrays[0].tolist())

    def split(self, inputs: Sequence[Tensor]) -> list[AnyPrompt]:
        arrays = [(each.float() if each.dtype == torch.bfloat16 else each).numpy(force=True) for each in inputs]
        return [self.prompt(*rows) for rows in zip(*arrays, strict=True)]

    def join(self, prompts: Sequence[AnyPrompt]) -> tuple[Tensor, ...]:
        """The inverse of `split`."""
        rows = [prompt.arrays if isinstance(prompt, Input) else (prompt,) for prompt in prompts]
        return self.prepare(*(torch.from_numpy(np.array(part)) for part in zip(*rows, strict=True)))

    def parse_prompt(self, text: str, folder: Path, bos: bool | None) -> AnyPrompt:
        """From a cell of a user's table, which lies in `folder`."""
        if names_image(folder / text.strip()):
            raise refuse_image(self.origin.name)
        return encode(self.tokenizer, text, bos)

    def describe(self, prompt: AnyPrompt) -> str:
        return prompt.text if isinstance(prompt, Input) else decode(self.tokenizer, prompt)

    def answer_label(self, index: int) -> str:
        labels = self.origin.training.get("classes") or ()
        return label(self.tokenizer, index) if self.reads_text else labels[index] if labels else str(index)

    def position_labels(self, prompt: AnyPrompt) -> list[str]:
        assert not isinstance(prompt, Input)
        try:
            return self.to_str_tokens(prompt)
        except InterpError:  # no tokenizer
            return [f"#{index}" for index in prompt]

    def require_fit(self, length: int, lowest: int = 0, highest: int = 0) -> None:
        require_ids(self.cfg, self.origin.name, length, lowest, highest)

    def require_analysable(self) -> None:
        alterations.require_analysable(self, reads_images=bool(self.whole_cfg.image))

    def require_native(self, what: str) -> None:
        if not self.native:
            raise NotApplicableError(
                f"{what} needs interp's own block, and {self.origin.name} runs through TransformerLens's bridge. "
                "interp.sweep and the analyses of heads work on it."
            )

    def require_text(self, what: str) -> None:
        if not self.reads_text:
            raise NotApplicableError(f"{what} needs a language model, and {self.origin.name} is {self.form}.")

    def refuse_run_options(self, options: Mapping[str, Any]) -> None:
        """For the forms that read no text, and so take none of a language model's options but at their defaults."""
        for name, value in options.items():
            if value is not None and value is not False and (name, str(value)) != ("return_type", "logits"):
                self.require_text(name)


def _next_token_loss(logits: Tensor, tokens: Tensor, padding: Tensor | None, per_token: bool) -> Tensor:
    """Cross-entropy in nats. A prediction that is made at padding, or made of padding, does not count."""
    counted = torch.ones_like(tokens[:, 1:]) if padding is None else ~(padding[:, :-1] | padding[:, 1:])
    if not counted.any():
        raise InterpError("A loss needs a prompt of at least two tokens.")
    losses = F.cross_entropy(at_least_float32(logits[:, :-1]).transpose(1, 2), tokens[:, 1:], reduction="none")
    return losses * counted if per_token else (losses * counted).sum() / counted.sum()
