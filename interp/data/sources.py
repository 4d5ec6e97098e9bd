"""Where a model's prompts come from: the task that the options name, or a user's table or texts."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from interp.data.analogies import Letters, Words
from interp.data.columns import Renaming
from interp.data.counterfactuals import Counterfactuals
from interp.data.dataset import Dataset, Split
from interp.data.games import GAMES
from interp.data.holdout import halves
from interp.data.options import Options, PromptOptions
from interp.data.patterns import Patterns
from interp.data.sampler import Sampler
from interp.data.tables import AnyTable, first_row, read_table
from interp.data.task import Task
from interp.errors import InterpError, NotApplicableError
from interp.io.files import noting_code_pages
from interp.io.records import Table, read_records, require_clear_groups
from interp.io.rows import Columns
from interp.models.model import HookedModel
from interp.models.text import bos_prefix


@dataclass(frozen=True)
class PromptSource:
    """A source makes the prompts that suit one model, whatever its form."""

    model: HookedModel
    options: Options
    # Shared by sources with the same options, so that models with one tokenizer draw their prompts once.
    samplers: dict[Hashable, Sampler] = field(default_factory=dict, repr=False, compare=False, kw_only=True)
    table: AnyTable | None = field(default=None, kw_only=True)  # the user's, in place of the task
    columns: Renaming | None = field(default=None, kw_only=True)
    readings: dict[str, None] = field(default_factory=dict, kw_only=True)  # how each table's first row was read

    def sampler(self, shots: int, words: int | None = None) -> Sampler:
        """Give the task's sampler, for the analyses that need text. It draws on at most `words` items."""
        options = self.options
        self.model.require_text("This analysis")
        key = (self._tokenizer_key, shots, words)
        if key not in self.samplers:
            with self.noting_code_pages():
                task = choose_task(options.task, options.separator, options.items)
            tokenizer = self.model.tokenizer
            self.samplers[key] = Sampler(task, tokenizer, shots, options.seed, options.bos, options.tokens, words)
        self.model.require_fit(self.samplers[key].longest)
        return self.samplers[key]

    @cached_property
    def _tokenizer_key(self) -> Hashable:
        tokenizer = self.model.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        start = bos_prefix(tokenizer, self.options.bos)
        if not backend:
            return id(tokenizer)
        return backend.to_str(), start, *tokenizer.all_special_ids

    def source(self, shots: int | None) -> Sampler | Counterfactuals:
        """Give what draws prompts and pairs, for the analyses that take every form of model."""
        if self.model.reads_text:
            return self.sampler(shots or 0)
        return _counterfactuals(self.model, self.options)

    def dataset(
        self, shots: int, prompts: int, needs: Sequence[str] = (), uses: Sequence[str] = (), single_tokens: bool = False
    ) -> Dataset:
        """Read the user's table if there is one, or else draw the task's prompts. `read_table` explains the rest."""
        if self.table is None:
            source = self.source(shots)
            return Dataset(source.prompts(prompts), source.shots)
        with self.noting_code_pages():
            dataset = read_table(self.table, self.model, self.options.bos, self.columns, needs, uses, single_tokens)
            self.readings[first_row(self.model, dataset)] = None
        return dataset

    @contextmanager
    def noting_code_pages(self) -> Iterator[None]:
        """Add a line to `readings` for each file that is read in a guessed code page meanwhile."""
        notes: list[str] = []
        with noting_code_pages(notes):
            yield
        self.readings.update(dict.fromkeys(notes))

    def split(self, dataset: Dataset) -> Split:
        """Give prompts on which to choose, and others to judge the choice. A task draws more, and a table is halved."""
        if dataset.drawn:
            n_clusters = dataset[-1].cluster + 1
            discovery = self.source(dataset.shots).prompts(n_clusters, "discovery")
            return Split(dataset.with_prompts(discovery), test=dataset, is_test=np.ones(len(dataset), dtype=bool))
        split = halves(dataset, self.options.seed)
        if not split.discovery:
            raise InterpError("Choosing heads needs at least two distinct prompts. Add prompts, or name the heads.")
        return split


def _counterfactuals(model: HookedModel, options: PromptOptions) -> Counterfactuals:
    """A model that reads no text gets the game that `task` names, or else the task that it was trained on."""
    names_a_game = options.task in GAMES
    text_options = ["bos", "separator", "items", "tokens"]
    if not names_a_game:
        text_options.append("task")
    defaults = PromptOptions(seed=options.seed)
    for name in text_options:
        if str(getattr(options, name) or None) != str(getattr(defaults, name)):
            model.require_text(f"This value of {name}")

    record = model.origin.training
    task = options.task if names_a_game else record.get("task")
    if task in GAMES and model.whole_cfg.image:
        return Counterfactuals.of_game(str(task), model.prompt, options.seed)
    if task == "sort":
        return Counterfactuals.of_sorting(record["length"], record["items"], model.prompt, options.seed)
    games = f", or a task among {', '.join(GAMES)}" if model.whole_cfg.image else ""
    raise NotApplicableError(f"{model.origin.name} is {model.form}. Give it data{games}.")


def choose_task(task: str | Task, separator: str, items: Path | pd.DataFrame | tuple[str, ...] | None) -> Task:
    """Make the task that the options name. A task that the user made is returned as it is."""
    is_pattern = isinstance(task, str) and task not in ("letters", "words")
    has_unused_items = items is not None and task != "words"
    if not is_pattern and (separator != "^" or has_unused_items):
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
    rules = [rule.strip() for rule in task.split(",")]
    distinct_items = list(dict.fromkeys(items)) if items else items
    return Patterns(rules, separator, distinct_items)


def _read_relations(table: Table) -> dict[str, dict[str, str]]:
    """Read, for each relation, the second word that each first word has."""
    relations: dict[str, dict[str, str]] = {}
    records = read_records(table, Columns(("first", "second"), labels=("relation",)))
    require_clear_groups(records, "relation")
    for record in records:
        first = record.label("first")
        second = record.label("second")
        pairs = relations.setdefault(record.label("relation") or "related", {})
        if pairs.setdefault(first, second) != second:
            raise InterpError(f"{record.place}: {first!r} is already paired with {pairs[first]!r}. Keep one answer.")
    return relations
