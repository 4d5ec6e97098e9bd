"""A model's prompts: from text to token ids and back, and between a batch of tensors and single prompts."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from interp.errors import InterpError, NotApplicableError
from interp.models.config import ModelConfig
from interp.models.images import names_image
from interp.models.inputs import AnyPrompt, Input
from interp.models.origin import Origin
from interp.models.text import Ids, Tokenizer, decode, encode, label, single_token
from interp.models.tokens import as_ids, refuse_image, require_ids

Tokens = Tensor | np.ndarray | str | Sequence[Any]


class Prompts:
    """The part of `HookedModel` that reads prompts. Vision models and encoder-decoders replace some of it."""

    if TYPE_CHECKING:  # what the model supplies
        origin: Origin
        form: str
        reads_text: bool
        find_tokenizer: Callable[[], Tokenizer | None] | None

        @property
        def cfg(self) -> ModelConfig: ...
        @property
        def device(self) -> torch.device: ...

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
        if "tokenizer" in vars(self):  # it was fetched already, or given
            return True
        if not self.reads_text or not self.find_tokenizer:
            return False
        return self.find_tokenizer() is not None

    @property
    def end_tokens(self) -> frozenset[int]:
        """The ids that end a text: those that the checkpoint names, as `transformers` reads it, or the tokenizer's."""
        if self.origin.end_tokens or not self.has_tokenizer:
            return self.origin.end_tokens
        return frozenset({self.tokenizer.eos_token_id} - {None})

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
        if _are_texts(rows):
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
        texts = []
        for row in ids.tolist():
            if len(row) == 1:
                texts.append(label(self.tokenizer, row[0]))
            else:
                texts.append(decode(self.tokenizer, row))
        is_batch = torch.as_tensor(tokens).ndim == 2
        return texts if is_batch else texts[0]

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

    # The rest of this class serves the engine and the analyses, and is not public.

    def prepare(self, *inputs: Any) -> tuple[Tensor, ...]:
        """Turn the inputs that a user gives into checked tensors."""
        if len(inputs) > 1:
            raise InterpError(f"{self.origin.name} is {self.form}, so it takes one input, not {len(inputs)}.")
        return (self.to_tokens(inputs[0]),)

    def prompt(self, *arrays: np.ndarray, text: str = "") -> AnyPrompt:
        """Make one prompt from its row of each input."""
        return tuple(arrays[0].tolist())

    def split(self, inputs: Sequence[Tensor]) -> list[AnyPrompt]:
        """Divide a batch, as `prepare` gives it, into its prompts."""
        arrays = [_to_numpy(tensor) for tensor in inputs]
        return [self.prompt(*rows) for rows in zip(*arrays, strict=True)]

    def join(self, prompts: Sequence[AnyPrompt]) -> tuple[Tensor, ...]:
        """Gather prompts of one shape into a batch. This is the inverse of `split`."""
        by_prompt = [prompt.arrays if isinstance(prompt, Input) else (prompt,) for prompt in prompts]
        inputs = [torch.from_numpy(np.array(rows)) for rows in zip(*by_prompt, strict=True)]
        return self.prepare(*inputs)

    def parse_prompt(self, text: str, folder: Path, bos: bool | None) -> AnyPrompt:
        """Read a prompt from a cell of a user's table, which lies in `folder`."""
        if names_image(folder / text.strip()):
            raise refuse_image(self.origin.name)
        return encode(self.tokenizer, text, bos)

    def describe(self, prompt: AnyPrompt) -> str:
        return prompt.text if isinstance(prompt, Input) else decode(self.tokenizer, prompt)

    def answer_label(self, index: int) -> str:
        """Name one of the outputs: by its token, by its class, or else by its number."""
        if self.reads_text:
            return label(self.tokenizer, index)
        classes = self.origin.training.get("classes")
        return classes[index] if classes else str(index)

    def position_labels(self, prompt: AnyPrompt) -> list[str]:
        assert not isinstance(prompt, Input)
        try:
            return self.to_str_tokens(prompt)
        except InterpError:  # no tokenizer
            return [f"#{index}" for index in prompt]

    @property
    def read_positions(self) -> Ids | None:
        """The positions at which the output is read, which `final` names. None means all of them."""
        return (-1,)

    def require_fit(self, length: int, lowest: int = 0, highest: int = 0) -> None:
        require_ids(self.cfg, self.origin.name, length, lowest, highest)

    def require_text(self, what: str) -> None:
        if not self.reads_text:
            raise NotApplicableError(f"{what} needs a language model, and {self.origin.name} is {self.form}.")

    def refuse_run_options(self, options: Mapping[str, Any]) -> None:
        """Refuse a language model's options of `forward` in a model that reads no text, unless they are defaults."""
        for name, value in options.items():
            is_unset = value is None or value is False
            asks_for_logits = name == "return_type" and str(value) == "logits"
            if not is_unset and not asks_for_logits:
                self.require_text(name)


def _are_texts(rows: Any) -> bool:
    return isinstance(rows, Sequence) and len(rows) > 0 and all(isinstance(row, str) for row in rows)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:  # which NumPy lacks
        tensor = tensor.float()
    return tensor.numpy(force=True)
