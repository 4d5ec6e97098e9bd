"""A training recipe: the TOML file that `interp train` reads. Each class here is one of its tables."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)

from interp import limits
from interp.arguments import Seed, Similarity
from interp.data.corpus import Corpus
from interp.data.patterns import is_ruleless
from interp.errors import InterpError, suggest
from interp.io.files import UserPath, as_path, read_toml
from interp.io.schemas import Schema, require_format

FORMAT_VERSION = 1
_TOKENIZER_FILES = re.compile(r"(tokenizer|special_tokens_map|added_tokens|vocab|merges|chat_template)\w*\.\w+")
BUNDLED = {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.toml"))}
Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(gt=0, le=limits.ROWS)]


class Batch(Schema):
    """The size of one batch of identity rules."""

    shots: int = Field(gt=0, le=limits.SHOTS)
    prompts: Count


class Start(Schema):
    """The first steps of training, on a few fixed items. These let the circuit form sooner than redrawn items do."""

    steps: NonNegativeInt
    fade: NonNegativeInt = 0  # further steps, over which each fixed item turns into a redrawn one
    items: Count | None = None  # by default, all
    batches: tuple[Batch, ...] | None = Field(None, min_length=1)  # by default, the usual ones


class Rules(Schema):
    """The `[data]` of a recipe that trains on identity rules."""

    items: Count = 64
    new_items: int = Field(0, ge=0, le=1000)  # in the vocabulary, and never in a rule while training
    batches: tuple[Batch, ...] = Field(min_length=1)  # taken in turn
    bos_share: Share = 0.0
    patterns: tuple[str, ...] = ("ABA", "ABB")  # taken in turn; one without a repeat, such as ABC, has no rule
    redraw: bool = False  # every item's embedding, at each step
    item_norm: PositiveFloat = 2.0  # the length of a redrawn embedding
    start: Start | None = None

    @field_validator("patterns")
    @classmethod
    def _are_patterns(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        for pattern in patterns:
            if not re.fullmatch("[A-Z]+", pattern) or len(set(pattern)) < 2:
                raise ValueError(f"{pattern!r} is not a pattern. Use two or more different capitals, such as ABBA")
        if all(map(is_ruleless, patterns)):
            raise ValueError("Give at least one pattern with a repeat, such as ABA")
        return patterns

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if self.start and not self.redraw:
            raise ValueError("A start with fixed items needs redraw = true. Without it, items are fixed throughout")
        if self.start and (self.start.items or 0) > self.items:
            raise ValueError(f"start.items cannot be more than items, which is {self.items}")
        for batch in self.all_batches:
            # The second of two patterns was always allowed to go unseen, and released recipes must still run.
            if len(self.patterns) > 2 and batch.prompts < len(self.patterns):
                raise ValueError(f"A batch of {batch.prompts} prompts cannot hold all {len(self.patterns)} patterns")
        return self

    @property
    def all_batches(self) -> tuple[Batch, ...]:
        """The usual batches, and then those of the start."""
        if self.start and self.start.batches:
            return self.batches + self.start.batches
        return self.batches


class Text(Rules):
    """The `[data]` of a recipe that trains on text, into which identity rules may be mixed."""

    text: tuple[UserPath, ...] = Field(min_length=1)
    tokenizer: str | None = None  # a hub id or a folder; by default one is trained on the text
    vocabulary: int = Field(4096, ge=300, le=limits.VOCABULARY)  # of a trained tokenizer
    length: Count = 128
    sequences: Count = 16
    held_out: float = Field(0.05, gt=0, lt=1)  # the end of each file or table
    rule_share: Share = 0.0  # of the tokens
    batches: tuple[Batch, ...] = Field((Batch(shots=4, prompts=32),), min_length=1)

    @field_validator("text", mode="before")
    @classmethod
    def _one_or_more(cls, text: object) -> object:
        return [text] if isinstance(text, str | Path) else text

    @model_validator(mode="after")
    def _words_are_kept(self) -> Self:
        if self.redraw:
            raise ValueError("redraw cannot go with text, where the items are words whose embeddings must be learned")
        return self


class Game(Schema):
    """The `[data]` of a recipe that trains on a relational game."""

    game: Literal["same", "occurs", "xoccurs", "between", "match-pattern"]
    examples: int = Field(1000, ge=2, le=100_000)
    images: Count = 64  # in a batch


class Sorting(Schema):
    """The `[data]` of a recipe that trains an encoder-decoder to sort."""

    sort: int = Field(ge=2)  # how many items
    items: Count = 32
    sequences: Count = 64

    @model_validator(mode="after")
    def _enough_items(self) -> Self:
        if self.items <= self.sort:
            raise ValueError(f"Sorting {self.sort} distinct items needs more than {self.items} to choose from")
        return self


def _kind(data: object) -> str:
    """Tell which kind of `[data]` this is, by the key that only that kind has."""
    keys = dict(data) if isinstance(data, dict | Schema) else {}
    for key in ("text", "game", "sort"):
        if key in keys:
            return f"<{key}>"
    return "<rules>"


Source = Annotated[
    Annotated[Text, Tag("<text>")]
    | Annotated[Rules, Tag("<rules>")]
    | Annotated[Game, Tag("<game>")]
    | Annotated[Sorting, Tag("<sort>")],
    Discriminator(_kind),
]


class Optimiser(Schema):
    kind: Literal["adamw", "muon"] = "adamw"
    learning_rate: PositiveFloat = 2e-3
    betas: tuple[Beta, Beta] = (0.9, 0.98)
    weight_decay: NonNegativeFloat = 0.01
    clip: PositiveFloat = 1.0
    warmup_steps: NonNegativeInt = 0
    decay_share: Share = 0.0  # the last share of the steps, over which the rate falls linearly to zero
    accumulate: PositiveInt = 1  # batches in a step
    precision: Literal["float32", "bfloat16"] = "float32"  # of the products; weights stay in float32


class Validation(Schema):
    every: PositiveInt = 100
    shots: tuple[PositiveInt, ...] = Field((4, 10), min_length=1)
    prompts: Count = 256  # for each rule; or images, sequences, or windows of text
    early: tuple[Share, Share] | None = None  # also keep the checkpoint whose accuracies lie deepest in this range
    stop_at: Share | None = None  # end once every accuracy reaches this
    similarity: tuple[Similarity, ...] | None = None  # the final test also makes the items this alike
    draws: int | None = Field(None, gt=0, le=100)  # of similar items, which share the test's prompts; by default 10

    @model_validator(mode="after")
    def _has_something_to_draw(self) -> Self:
        if self.draws and not self.similarity:
            raise ValueError("draws has no effect without similarity")
        return self


class Schedule(Schema):
    """The settings of training that apply whatever the model and the data are."""

    seed: Seed = 0
    steps: int = Field(gt=0, le=limits.STEPS)
    init_std: PositiveFloat = 0.1
    checkpoints: tuple[NonNegativeInt, ...] = ()  # steps at which the model is saved too; 0 for the initial weights
    optimiser: Optimiser = Optimiser()
    validation: Validation = Validation()


class Recipe(Schedule):
    """A whole recipe: a schedule, with its model and its data."""

    format_version: int = FORMAT_VERSION
    model: dict[str, Any]  # a ModelConfig, less what the data decides
    data: Source

    @model_validator(mode="after")
    def _has_items(self) -> Self:
        if self.validation.similarity and not isinstance(self.data, Rules):
            raise ValueError("validation.similarity needs the identity rules, whose items it makes alike")
        return self

    @property
    def mentions_rules(self) -> bool:
        """Whether the recipe trains on identity rules, or sets a key that concerns only them."""
        data = self.data
        if not isinstance(data, Text):
            return isinstance(data, Rules)
        rule_keys = data.model_fields_set & Rules.model_fields.keys()
        validation_keys = self.validation.model_fields_set & {"shots", "early", "stop_at", "similarity"}
        return bool(data.rule_share or rule_keys or validation_keys)

    @property
    def files(self) -> tuple[Path, ...]:
        """The files that training reads: the text, and the tokenizer's if that is a folder."""
        data = self.data
        if not isinstance(data, Text):
            return ()
        in_folder = sorted(Path(data.tokenizer).glob("*")) if data.tokenizer else []
        tokenizer_files = [path for path in in_folder if _TOKENIZER_FILES.fullmatch(path.name)]
        return (*Corpus.of(data.text).files, *tokenizer_files)

    @classmethod
    def read(cls, path: Path, **overrides: int | None) -> Self:
        """Read a recipe, whose paths are relative to its file. `overrides` replace its values, unless they are None."""
        values = read_toml(path)
        require_format(values.get("format_version", 1), FORMAT_VERSION, path)
        values |= {key: value for key, value in overrides.items() if value is not None}
        recipe = cls.parse(values, path)
        if not isinstance(recipe.data, Text):
            return recipe
        return recipe.model_copy(update={"data": _with_absolute_paths(recipe.data, path.parent)})


def _with_absolute_paths(data: Text, folder: Path) -> Text:
    paths: dict[str, Any] = {"text": tuple((folder / file).resolve() for file in data.text)}
    if data.tokenizer:
        tokenizer_folder = as_path(data.tokenizer, folder)
        if tokenizer_folder.is_dir():  # otherwise it is a hub id
            paths["tokenizer"] = str(tokenizer_folder.resolve())
    return data.model_copy(update=paths)


def find_recipe(name: object) -> Path:
    """Return the file of a recipe that is given by its path, or by a bundled recipe's name."""
    path = as_path(name)
    if path.is_file() or path.suffix:
        return path
    if str(name) not in BUNDLED:
        raise InterpError(
            f"There is no recipe {str(name)!r}.{suggest(str(name), BUNDLED)} "
            f"Give a TOML file, or one of {', '.join(BUNDLED)}."
        )
    return BUNDLED[str(name)]
