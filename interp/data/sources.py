"""Where a model's prompts come from: the task that the options name, or a user's table or texts."""

import os
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pandas as pd

from interp.data.analogies import Letters, Words
from interp.data.counterfactuals import Counterfactuals
from interp.data.games import GAMES
from interp.data.options import Options, PromptOptions
from interp.data.patterns import Patterns
from interp.data.prompts import Prompt
from interp.data.sampler import Sampler
from interp.data.tables import read_prompts
from interp.data.task import Task
from interp.data.workload import Workload
from interp.errors import InterpError, NotApplicableError, warn
from interp.io.records import Table, read_records
from interp.io.rows import Columns
from interp.models.model import HookedModel


@dataclass(frozen=True)
class PromptSource:
    """Makes the prompts that suit one model, whatever its form."""

    model: HookedModel
    options: Options
    # Shared by sources with the same options, so that models with one tokenizer draw their prompts once.
    samplers: dict[Hashable, Sampler] = field(default_factory=dict, repr=False, compare=False, kw_only=True)

    def sampler(self, shots: int, words: int | None = None) -> Sampler:
        """The task's sampler, for the analyses that need text. It draws on at most `words` items."""
        options = self.options
        self.model.require_text("This analysis")
        key = (self._tokenizer_key, shots, words)
        if key not in self.samplers:
            task, tokenizer = choose_task(options.task, options.separator, options.items), self.model.tokenizer
            self.samplers[key] = Sampler(task, tokenizer, shots, options.seed, options.bos, options.tokens, words)
        self.model.require_fit(self.samplers[key].longest)
        return self.samplers[key]

    @cached_property
    def _tokenizer_key(self) -> Hashable:
        tokenizer = self.model.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        return (backend.to_str(), tokenizer.bos_token_id, *tokenizer.all_special_ids) if backend else id(tokenizer)

    def source(self, shots: int | None) -> Sampler | Counterfactuals:
        """What draws prompts and pairs, for the analyses that take every form of model."""
        return self.sampler(shots or 0) if self.model.reads_text else _counterfactuals(self.model, self.options)

    def workload(self, shots: int, prompts: int, file: Table | None, positions: bool = False) -> Workload:
        """Its answers are single tokens. With `positions`, a file's columns at_NAME are read."""
        if file is not None:
            given = read_prompts(file, self.model, self.options.bos, single_tokens=True, positions=positions)
            return Workload.of_table(given, self.options.seed)
        source = self.source(shots)
        test = source.prompts(prompts)
        return Workload(test, test, source.prompts(prompts, "discovery"), source.shots)

    def from_texts(self, texts: Sequence[str]) -> list[Prompt]:
        """Prompts without answers, each a piece of evidence of its own."""
        if not texts or not all(isinstance(text, str) and text for text in texts):
            raise InterpError("Give one or more texts, none of them empty.")
        for text in texts:
            warn_if_a_file(text)
        parsed = (self.model.parse_prompt(text, Path(), self.options.bos) for text in texts)
        return [Prompt(tokens, cluster=number) for number, tokens in enumerate(parsed)]

    def unanswered(
        self, text: str | Sequence[str] | None, shots: int, prompts: int, file: Table | None
    ) -> list[Prompt]:
        """For the analyses that read no answers: from texts, a file, or else the task."""
        if text is not None and file is not None:
            raise InterpError("Give texts or a prompts file, but not both.")
        if text is not None:
            return self.from_texts([text] if isinstance(text, str) else list(dict.fromkeys(text)))
        if file is not None:
            return read_prompts(file, self.model, self.options.bos, needs=(), positions=False)
        return self.source(shots).prompts(prompts)


def warn_if_a_file(text: str) -> None:
    if re.fullmatch(r"\S+\.(txt|md|csv|tsv|jsonl?|xlsx)", text, re.IGNORECASE) or os.path.isfile(text):
        warn(
            f"{text!r} looks like a file's name, and is analysed as the text that it is. "
            "Give the file's contents, or a table with the column prompt as the prompts file."
        )


def _counterfactuals(model: HookedModel, options: PromptOptions) -> Counterfactuals:
    """For a model that reads no text: the game that `task` names, or else the task that it was trained on."""
    record, default = model.origin.training, PromptOptions(seed=options.seed)
    for name in ("bos", "separator", "items", "tokens", *(["task"] if options.task not in GAMES else [])):
        if str(getattr(options, name)) != str(getattr(default, name)):
            model.require_text(f"This value of {name}")
    task = options.task if options.task in GAMES else record.get("task")
    if task in GAMES and model.whole_cfg.image:
        return Counterfactuals.of_game(str(task), model.prompt, options.seed)
    if task == "sort":
        return Counterfactuals.of_sorting(record["length"], record["items"], model.prompt, options.seed)
    games = f", or a task among {', '.join(GAMES)}" if model.whole_cfg.image else ""
    raise NotApplicableError(f"{model.origin.name} is {model.form}. Give it a prompts or pairs file{games}.")


def choose_task(task: str | Task, separator: str, items: Path | pd.DataFrame | tuple[str, ...] | None) -> Task:
    is_pattern = isinstance(task, str) and task not in ("letters", "words")
    if not is_pattern and (separator != "^" or (items is not None and task != "words")):
        raise InterpError(f"The task {task} has no use for a separator or items. Leave them out.")
    if isinstance(task, Task):
        return task
    if task == "letters":
        return Letters()
    if task == "words":
        if items is None or isinstance(items, tuple):
            raise InterpError(
                "The task words needs --items: a table with the columns first, second and, optionally, relation."
            )
        return Words(_read_relations(items))
    if task in GAMES:
        raise InterpError(f"The task {task} is a game of images, so it needs a vision model, such as dat-vision-tiny.")
    if not task.isupper():
        raise InterpError(f"Unknown task {task!r}. Use patterns such as ABA,ABB, or letters, or words.")
    if items is not None and not isinstance(items, tuple):
        items = tuple(record.text("item") for record in read_records(items, Columns(("item",))))
    return Patterns([rule.strip() for rule in task.split(",")], separator, items and list(dict.fromkeys(items)))


def _read_relations(table: Table) -> dict[str, dict[str, str]]:
    relations: dict[str, dict[str, str]] = {}
    for record in read_records(table, Columns(("first", "second"), labels=("relation",))):
        first, second = record.label("first"), record.label("second")
        pairs = relations.setdefault(record.label("relation") or "related", {})
        if pairs.setdefault(first, second) != second:
            raise InterpError(f"{record.place}: {first!r} is already paired with {pairs[first]!r}. Keep one answer.")
    return relations
