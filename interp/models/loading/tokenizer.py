"""Finding a model's tokenizer, and building new ones."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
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
_FAMILIES_WITH_GPT2_TOKENIZER = ("GPT-2", "GPT2LMHeadModel", "dual-attention")


def find_tokenizer(homes: Sequence[Home], d_vocab: int, family: str) -> Tokenizer | None:
    """Return the tokenizer in the first of `homes` that has one, or else GPT-2's if the model is known to use it."""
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
    if family in _FAMILIES_WITH_GPT2_TOKENIZER and d_vocab in _GPT2_VOCABULARY_SIZES:
        return named_tokenizer(GPT2)
    return None


def tokenizer_at_hand(homes: Sequence[Home]) -> Tokenizer | None:
    """Return the first tokenizer of `homes` that is on this machine, without asking the hub."""
    with suppress(InterpError):  # token ids need no tokenizer, and the first text will report what is wrong with it
        for home in homes:
            folder = _local_folder(home)
            if folder is not None and _has_vocabulary(folder):
                return _open(folder, ignore_config=_model_type(folder) not in CONFIG_MAPPING)
    return None


def named_tokenizer(name: str) -> Tokenizer:
    """Open the tokenizer of a folder, a hub id, or `id@revision`."""
    path = Path(name)
    home = path if path.is_absolute() or path.is_dir() else name
    # The files are looked for first, because `transformers` builds an empty tokenizer where it finds none.
    folder = _tokenizer_folder(home)
    if folder is None:
        raise InterpError(f"{name} has no tokenizer: expected {' or '.join(hub.VOCABULARY_FILES)}.")
    return _open(folder, ignore_config=_model_type(folder) in (None, "interp"))


def word_tokenizer(words: Sequence[str]) -> Tokenizer:
    """Build a tokenizer with one token for each word: a run of letters, or any other single character."""
    vocabulary = {word: index for index, word in enumerate([*words, END_OF_TEXT])}
    backend = Backend(models.WordLevel(vocabulary))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[A-Za-z]+|[^A-Za-z]"), behavior="isolated")
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=END_OF_TEXT, eos_token=END_OF_TEXT)


def trained_tokenizer(texts: Iterable[str], size: int) -> Tokenizer:
    """Train a tokenizer of at most `size` tokens by byte-level byte-pair encoding, as GPT-2's was trained."""
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=alphabet, special_tokens=[END_OF_TEXT], show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=END_OF_TEXT, eos_token=END_OF_TEXT)


def _require_not_resized(home: Home, d_vocab: int) -> None:
    """Refuse the tokenizer in `home` if the model's vocabulary has been resized since the two were saved.

    A tokenizer's length cannot tell new tokens from padding. The configuration that was saved with it can.
    """
    if not isinstance(home, Path) or _model_type(home) not in CONFIG_MAPPING:
        return
    config = AutoConfig.from_pretrained(home, trust_remote_code=False)
    saved_size = config.get_text_config().vocab_size
    if saved_size != d_vocab:
        raise InterpError(
            f"This model's vocabulary was resized from {saved_size:,} ids to {d_vocab:,}, so the tokenizer of {home} "
            "is not its own. Pass the one that it was resized for: interp.load(model, tokenizer=...)."
        )


def _model_type(folder: Path) -> object:
    config_file = folder / "config.json"
    return read_json(config_file).get("model_type") if config_file.is_file() else None


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in hub.VOCABULARY_FILES)


def _local_folder(home: Home) -> Path | None:
    """Return the folder on this machine that stands for a home, without asking the hub."""
    if isinstance(home, str):
        return hub.cached_tokenizer(Address.parse(home))
    if isinstance(home, hub.Snapshot):
        return home.folder
    return home


def _tokenizer_folder(home: Home) -> Path | None:
    """Return the folder that holds a home's tokenizer, which is downloaded if need be, or None if it has none."""
    if isinstance(home, Path):
        return home if _has_vocabulary(home) else None
    if isinstance(home, hub.Snapshot):
        return home.fetch_tokenizer()
    snapshot = hub.Snapshot.find(Address.parse(home), ("config.json", *hub.VOCABULARY_FILES))
    return snapshot.fetch_tokenizer() if snapshot else None


def _open(folder: Path, ignore_config: bool) -> Tokenizer:
    config = PreTrainedConfig() if ignore_config else None
    try:
        return AutoTokenizer.from_pretrained(folder, config=config, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # noqa: BLE001 - each tokenizer format fails in its own way
        raise InterpError(f"Cannot read the tokenizer in {folder} ({first_line(error)}). Copy it again.") from None
