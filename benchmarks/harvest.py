"""Harvests of documents of mixed lengths, beside a padded, batched `transformers` loop that saves the same.

`python -m benchmarks.harvest` measures them alone.
"""

import argparse
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import Tensor

import interp
from benchmarks.measure import peak_memory, timed_in_turns
from benchmarks.rows import Row, largest_difference
from interp import HookedModel
from interp.analyses.check import PASSAGE
from interp.edits import At

PEER_BATCH = 16  # documents
_FEWEST_WORDS = 15
_MOST_WORDS = 225


def mixed_documents(count: int) -> pd.DataFrame:
    """Draw documents whose lengths are spread evenly between about 16 and 256 tokens, in no order."""
    generator = np.random.default_rng(0)
    lengths = generator.permutation(np.linspace(_FEWEST_WORDS, _MOST_WORDS, count).round().astype(int))
    return pd.DataFrame({"text": [" ".join(generator.choice(PASSAGE.split(), length)) for length in lengths]})


def _our_harvest(model: HookedModel, documents: pd.DataFrame, layers: Sequence[int], folder: Path) -> interp.Harvest:
    return interp.harvest(model, At("resid_post", layers), text=documents, out=folder, overwrite=True, progress=False)


def _their_harvest(module: Any, tokenizer: Any, texts: list[str], layers: Sequence[int], folder: Path) -> list[Path]:
    """Run a GPT-2 without its unembedding, and save each batch's residual streams without their padding."""
    streams: dict[int, Tensor] = {}

    def keep(layer: int, _: Any, __: Any, output: Any) -> None:
        streams[layer] = output[0] if isinstance(output, tuple) else output

    hooks = [module.h[layer].register_forward_hook(partial(keep, layer)) for layer in layers]
    files = []
    for start in range(0, len(texts), PEER_BATCH):
        batch = tokenizer(texts[start : start + PEER_BATCH], padding=True, return_tensors="pt").to(module.device)
        module(**batch, use_cache=False)
        is_token = batch.attention_mask.bool()
        files.append(folder / f"batch-{start}.safetensors")
        safetensors.torch.save_file({str(layer): streams[layer][is_token].cpu() for layer in layers}, files[-1])
    for hook in hooks:
        hook.remove()
    return files


def harvest_rows(model: HookedModel, pairs: int) -> Iterator[Row]:
    """Time all layers, and the middle one alone, on two documents for each of the benchmark's pairs."""
    from transformers import AutoModel, AutoTokenizer

    module = AutoModel.from_pretrained(model.origin.name).to(model.device)
    tokenizer = AutoTokenizer.from_pretrained(model.origin.name)
    tokenizer.pad_token = tokenizer.eos_token
    documents = mixed_documents(2 * pairs)
    n_layers = model.cfg.n_layers
    for title, layers in (("all layers", list(range(n_layers))), (f"layer {n_layers // 2} alone", [n_layers // 2])):
        with tempfile.TemporaryDirectory() as ours_folder, tempfile.TemporaryDirectory() as their_folder:
            our_work = partial(_our_harvest, model, documents, layers, Path(ours_folder))
            their_work = partial(_their_harvest, module, tokenizer, list(documents.text), layers, Path(their_folder))
            ours, theirs = timed_in_turns([our_work, their_work], 2)
            expected = torch.cat([safetensors.torch.load_file(file)[str(layers[-1])] for file in theirs.result])
            stored = ours.result[At("resid_post", layers[-1])]
            difference = largest_difference(stored, expected) / float(expected.std())
            remark = f"{len(documents)} documents, {len(stored):,} tokens; the difference is in standard deviations"
        yield Row(
            f"Harvest, {title}", "padded `transformers` loop", ours.seconds, theirs.seconds, None, difference, remark
        )


def harvest_memory(model: HookedModel, pairs: int) -> str:
    """Measure the peak memory of harvesting all layers, on a corpus and on one of ten times its size."""
    layers = list(range(model.cfg.n_layers))
    peaks = []
    for count in (2 * pairs, 20 * pairs):
        with tempfile.TemporaryDirectory() as folder:
            work = partial(_our_harvest, model, mixed_documents(count), layers, Path(folder))
            megabytes = peak_memory(work, model.device) / 1e6
            stored_megabytes = sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6
        peaks.append(f"{megabytes:,.0f} MB for {count} documents, which take {stored_megabytes:,.0f} MB on disk")
    return f"Harvesting all layers peaks, above the model, at {', and at '.join(peaks)}."


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.harvest", description=__doc__)
    parser.add_argument("--pairs", type=int, default=16, help="half the number of documents")
    parser.add_argument("--gpt2", default="openai-community/gpt2", help="a folder, where there is no hub")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")

    model = interp.load(arguments.gpt2)
    for row in harvest_rows(model, arguments.pairs):
        print(
            f"{row.work}: {row.ours:.2f} s, and {row.theirs:.2f} s by a {row.peer}: {row.theirs / row.ours:.2f}×. "
            f"The largest difference is {row.difference:.0e} ({row.remark})."
        )
    print(harvest_memory(model, arguments.pairs))


if __name__ == "__main__":
    main()
