"""The descriptions of the arguments that many functions share, for `help()`, `--help` and the API reference."""

import re
import textwrap
from collections.abc import Iterable

SHARED = {
    "model": "A bundled model's name, a hub id, a folder or a .pt file; or several. In Python, also a loaded model, or "
    "a dictionary of them by label.",
    "data": "Your own prompts, in place of the task's: a file or a DataFrame. Its columns: `prompt`; `correct` and "
    "`wrong`, the answers; `donor`, for patches; `at_NAME` and `span_NAME`, for the position NAME; `rule`, to "
    "summarise groups apart; and `set`, for rows that are not independent. In Python, also a list of texts.",
    "columns": 'Which of the data\'s columns is which, where its names are not ours: `{"prompt": "clean_prefix"}`, or '
    "as text, `prompt=clean_prefix`.",
    "stage": "Without data, which of the task's pairs: `abstraction`, `induction` (the default) or `retrieval`.",
    "shots": "How many solved examples come before the task's query.",
    "prompts": "How many of the task's prompts, for each rule.",
    "pairs": "How many of the task's pairs, both directions together.",
    "unfiltered": "Also keep the task's pairs that the model gets wrong.",
    "metric": "`margin`, `probability`, `logprob`, `accuracy`, `kl`, `loss`, `kl_text` or a function, as for "
    "`interp.sweep`.",
    "method": "`exact`; `gradient`, a first-order estimate; `integrated`, a slower estimate that also holds where the "
    "model is saturated; or `screen`, which makes the largest estimates exact, and checks the rest in groups.",
    "top": "At most this many positive-routing heads. By default 5, or an eighth of a smaller model's heads.",
    "seed": "Decides the prompts and every other random choice. The same seed gives the same tables.",
    "bos": "Whether prompts start with the beginning-of-sequence token. By default, if the tokenizer adds one.",
    "task": "Patterns such as `ABBA,ABBB`; `letters`; `words`; a game of images; or in Python, your own `Task`.",
    "separator": 'What stands between the items of a pattern: one token, a space, or both, as in `", "`.',
    "items": "What a task draws on: a list, or a table with the column `item` (for `words`: `first`, `second` and "
    "`relation`). By default, the tokenizer's words.",
    "tokens": "Draw items from `all` of the tokenizer's words, or from the `common` or `rare` third.",
    "stack": "In an encoder-decoder, the stack that is analysed: `encoder` (the default), `decoder` or `cross`.",
    "vary": 'Run every combination of these values of any other arguments: `{"seed": [0, 1, 2]}`, or as text, '
    "`seed=0,1,2`. Each table gains a column for each argument. With `out`, finished combinations are kept.",
    "device": "`auto`, `cpu`, `cuda`, `cuda:N` or `mps`.",
    "memory": "A budget for activations, such as `2GB`. By default, half of what is free.",
    "scheduler": "The address of a Dask scheduler to run on.",
    "workers": "Run on a local cluster of this many processes.",
    "out": "A folder in which to save the tables. After a stop, the same call goes on from where it was.",
    "overwrite": "Do the work again, and replace the run in that folder. Otherwise a finished run is only opened.",
    "progress": "Show a progress bar, with the time left.",
    "**options": "The options of every analysis.",
}

_SECTIONS = re.compile(r"(.*?)\n\n(?:Args:\n(.*?)\n\n)?(Returns:.*)", re.DOTALL)
_ENTRY = re.compile(r"^    (\w+):.*(\n        .*)*", re.MULTILINE)  # an argument's first line, and any further ones


def completed(docstring: str, arguments: Iterable[str]) -> str:
    """Give a docstring an entry for each argument, in order. An entry that it lacks is taken from `SHARED`."""
    sections = _SECTIONS.fullmatch(docstring)
    assert sections is not None, "the docstring needs a summary and a section Returns"
    summary, written_arguments, returns = sections.groups()
    written = {match[1]: match[0] for match in _ENTRY.finditer(written_arguments or "")}
    entries = [written.get(name) or _shared_entry(name) for name in arguments]
    return "\n".join([summary, "", "Args:", *entries, "", returns])


def _shared_entry(name: str) -> str:
    return textwrap.fill(f"{name}: {SHARED[name]}", 116, initial_indent=" " * 4, subsequent_indent=" " * 8)
