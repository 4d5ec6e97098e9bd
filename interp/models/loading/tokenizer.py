"""Finding a model's tokenizer, and building new ones."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from tokenizers import Regex, decoders, models, pre_tokenizers, trainers
from tokenizers import Tokenizer as Backend
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

from interp.errors import InterpError, first_line
from interp.io.files import read_json
from interp.models.loading import hub
from interp.models.loading.address import Address
from interp.models.text import Tokenizer

# Where a tokenizer may be: a folder, a commit on the hub, or a name that is yet to be looked up there.
Home = Path | hub.Snapshot | str

GPT2 = "openai-community/gpt2"
END_OF_TEXT = "<|endoftext|>"
_GPT2_VOCABULARY_SIZES = (50257, 50304)  # as released, and padded to a multiple of 64


def find_tokenizer(homes: Sequence[Home], d_vocab: int, family: str) -> Tokenizer | None:
    """The tokenizer in the first of `homes` that has one. Failing that, GPT-2's, if the model is known to use it."""
    # `transformers` picks a tokenizer's class by the model's configuration, and cannot read these families'.
    ignore_config = family in ("interp", "dual-attention", "Relational BabyLM")
    for home in homes:
        folder = _tokenizer_folder(home)
        tokenizer = _open(folder, ignore_config) if folder else None
        if not ignore_config and (tokenizer is None or len(tokenizer) != d_vocab):
            _require_not_resized(folder or home, d_vocab)
        if tokenizer is not None:
            return tokenizer
    # Size alone is not enough: Pythia's vocabulary is another one, padded to the same 50,304.
    uses_gpt2s = family in ("GPT-2", "GPT2LMHeadModel", "dual-attention") and d_vocab in _GPT2_VOCABULARY_SIZES
    return named_tokenizer(GPT2) if uses_gpt2s else None


def tokenizer_at_hand(homes: Sequence[Home]) -> Tokenizer | None:
    """Return the first tokenizer of `homes` that is on this machine, without asking the hub."""
    try:
        for home in homes:
            folder = hub.cached_tokenizer(Address.parse(home)) if isinstance(home, str) else home
            if isinstance(folder, hub.Snapshot):
                folder = folder.folder
            if folder is not None and _tokenizer_folder(folder):
                return _open(folder, ignore_config=_model_type(folder) not in CONFIG_MAPPING)
    except InterpError:  # token ids need no tokenizer, and the first text will report what is wrong with it
        pass
    return None


def named_tokenizer(name: str) -> Tokenizer:
    """From a folder, a hub id, or `id@revision`."""
    # Looked for first, because `transformers` builds an empty tokenizer where it finds no files.
    folder = _tokenizer_folder(Path(name) if Path(name).is_absolute() or Path(name).is_dir() else name)
    if folder is None:
        raise InterpError(f"{name} has no tokenizer: expected {' or '.join(hub.VOCABULARY_FILES)}.")
    return _open(folder, ignore_config=_model_type(folder) in (None, "interp"))


def word_tokenizer(words: Sequence[str]) -> Tokenizer:
    """One token for each word, where a word is a run of letters or any other single character."""
    backend = Backend(models.WordLevel({word: index for index, word in enumerate([*words, END_OF_TEXT])}))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[A-Za-z]+|[^A-Za-z]"), behavior="isolated")
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=END_OF_TEXT, eos_token=END_OF_TEXT)


def trained_tokenizer(texts: Iterable[str], size: int) -> Tokenizer:
    """Byte-level byte-pair encoding, as GPT-2's, with at most `size` tokens."""
    backend = Backend(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=alphabet, special_tokens=[END_OF_TEXT], show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=END_OF_TEXT, eos_token=END_OF_TEXT)


def _require_not_resized(home: Home, d_vocab: int) -> None:
    """A tokenizer's length cannot tell new tokens from padding. The configuration that was saved with it can."""
    if isinstance(home, Path) and _model_type(home) in CONFIG_MAPPING:
        saved = AutoConfig.from_pretrained(home, trust_remote_code=False).get_text_config().vocab_size
        if saved != d_vocab:
            raise InterpError(
                f"This model's vocabulary was resized from {saved:,} ids to {d_vocab:,}, so the tokenizer of {home} "
                "is not its own. Pass the one that it was resized for: interp.load(model, tokenizer=...)."
            )


def _model_type(folder: Path) -> object:
    return read_json(folder / "config.json").get("model_type") if (folder / "config.json").is_file() else None


def _tokenizer_folder(home: Home) -> Path | None:
    if isinstance(home, Path):
        return home if any((home / name).is_file() for name in hub.VOCABULARY_FILES) else None
    if isinstance(home, hub.Snapshot):
        return home.fetch_tokenizer()
    snapshot = hub.Snapshot.find(Address.parse(home), ("config.json", *hub.VOCABULARY_FILES))
    return snapshot.fetch_tokenizer() if snapshot else None


def _open(folder: Path, ignore_config: bool) -> Tokenizer:
    config = PreTrainedConfig() if ignore_config else None
    try:
        return AutoTokenizer.from_pretrained(folder, config=config, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # each tokenizer format fails in its own way
        raise InterpError(f"Cannot read the tokenizer in {folder} ({first_line(error)}). Copy it again.") from None
