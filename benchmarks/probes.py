"""Probes of every layer, beside reading their activations. Run it with `python -m benchmarks.probes`."""

import argparse
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

import interp
from benchmarks.measure import timed_in_turns
from benchmarks.rows import Row
from interp import HookedModel
from interp.edits import At

_ROWS_PER_PAIR = 125  # so that the default of 16 pairs gives 2,000 rows
_NOUNS = "farmer pilot doctor child teacher baker sailor writer painter driver lawyer singer".split()
_ADJECTIVES = "old young tall quiet famous tired clever angry".split()
_PLACES = "river station market garden bridge harbour school castle".split()


def sentences(count: int) -> pd.DataFrame:
    """Draw sentences of 6 to 15 words, labelled by the number of their subject. Each set has both numbers."""
    rng = np.random.default_rng(0)
    rows = []
    for number in range(count // 2):
        subject = f"The {rng.choice(_ADJECTIVES)} {rng.choice(_NOUNS)}"
        phrases = [f" near the {rng.choice(_PLACES)}" for _ in range(rng.integers(1, 5))]
        for ending, label in (("", "singular"), ("s", "plural")):
            rows.append({"prompt": subject + ending + "".join(phrases), "label": label, "set": number})
    return pd.DataFrame(rows)


def probe_rows(model: HookedModel, pairs: int) -> Iterator[Row]:
    data = sentences(_ROWS_PER_PAIR * pairs)
    place = At("resid_post", positions="final")
    read = partial(interp.activations, model, place, data=data, progress=False)
    probe = partial(interp.probe, model, place, data=data, progress=False)
    reading, probing = timed_in_turns([read, probe], 1)
    work = f"`probe`: {model.cfg.n_layers} layers, {len(data):,} rows"
    remark = f"{probing.seconds / reading.seconds:.2f}× its time"
    yield Row(work, "`activations` alone", probing.seconds, reading.seconds, None, None, remark)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.probes", description=__doc__)
    parser.add_argument("--pairs", type=int, default=16, help=f"there are {_ROWS_PER_PAIR} rows for each")
    parser.add_argument("--gpt2", default="openai-community/gpt2", help="or a folder with a model of that shape")
    arguments = parser.parse_args()
    for row in probe_rows(interp.load(arguments.gpt2), arguments.pairs):
        print(f"{row.work}: {row.ours:.1f} s. {row.peer}: {row.theirs:.1f} s. That is {row.remark}.")


if __name__ == "__main__":
    main()
