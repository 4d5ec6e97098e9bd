"""An attribution graph of GPT-2 small, beside `circuit-tracer`'s, and the memory that a long prompt takes.

python -m benchmarks.graphs --peer PYTHON

`--peer` is the Python of an environment with `circuit-tracer==0.5.0`. Without it, interp is measured alone. The
transcoders are not trained, since the time depends only on their size and on how many features are active.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import sae_lens
import torch
from sae_lens.saes.sae import SAEMetadata

import interp
from benchmarks.measure import peak_memory
from interp import AttributionGraph, HookedModel
from tests import oracles, transcoders

GPT2 = "openai-community/gpt2"
PROMPT = "When John and Mary went to the store today, John gave a drink to"  # 16 tokens with BOS
SIZE = 6144  # features in each layer, as `train_features` would make
ACTIVE = 32  # of them at each token
LONG_PROMPT = 256  # tokens
BUDGET = 512 * 2**20  # bytes, for the long prompt
TOLERANCE = 1e-3
FIXTURE = Path(__file__).parents[1] / "tests" / "fixtures" / "circuit-tracer.json"


@dataclass(frozen=True)
class Settings:
    peer: str | None = None
    features: int = 1000  # that are traced
    batch_sizes: Sequence[int] = (4, 8, 16)  # of the peer, whose fastest counts. Larger ones are slower on a CPU
    clock: str = "perf_counter"


def untrained_transcoder(width: int, layer: int) -> Any:
    hooks = {"hook_name": f"blocks.{layer}.hook_mlp_normed", "hook_name_out": f"blocks.{layer}.hook_mlp_out"}
    sizes = {"d_in": width, "d_out": width, "d_sae": SIZE, "k": ACTIVE}
    metadata = SAEMetadata(**hooks, prepend_bos=True)
    torch.manual_seed(layer)
    config = sae_lens.TopKTranscoderConfig(**sizes, apply_b_dec_to_input=False, metadata=metadata)
    transcoder = sae_lens.TopKTranscoder(config)
    transcoder.W_dec.data *= 15  # so that it writes about as much as an MLP does, and most shown nodes are features
    return transcoder


def run_peer(settings: Settings, model: str, dictionaries: Sequence[Any], ids: Sequence[int]) -> dict[str, Any]:
    """Draw the graph in the peer's environment. `model` is a GPT-2's name or folder, and `ids` start with BOS."""
    task = {"model": model, "ids": list(ids), "k": getattr(dictionaries[0].cfg, "k", None), **vars(settings)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "task.json").write_text(json.dumps(task | {"threads": torch.get_num_threads()}))
        torch.save([dictionary.state_dict() for dictionary in dictionaries], folder / "transcoders.pt")
        subprocess.run([str(settings.peer), Path(__file__).with_name("circuit_tracer_edges.py"), folder], check=True)
        return torch.load(folder / "graph.pt")


def compare_edges(graph: AttributionGraph, theirs: dict[str, Any]) -> tuple[int, float]:
    """Count the edges that both graphs have, and give the largest difference between their weights."""
    indices = pd.Series(range(len(theirs["nodes"])), index=theirs["nodes"])
    edges = graph.tables["graph_edges"]
    shared = edges[edges.sender.isin(indices.index) & edges.receiver.isin(indices.index)]
    weights = theirs["weights"].numpy()[indices[shared.receiver], indices[shared.sender]]
    return len(shared), float((shared.weight - weights).abs().max())


def _timed(work: Callable[[], AttributionGraph], clock: str) -> tuple[float, AttributionGraph]:
    read_clock = getattr(time, clock)
    start = read_clock()
    graph = work()
    return read_clock() - start, graph


@torch.no_grad()
def graph_report(plain: HookedModel, settings: Settings) -> str:
    """Measure everything, and say it in a few lines. A disagreement with the peer, or too much memory, is a failure."""
    dictionaries = [untrained_transcoder(plain.cfg.d_model, layer) for layer in range(plain.cfg.n_layers)]
    model = plain.with_features([dictionary.to(plain.device) for dictionary in dictionaries])
    ids = model.to_tokens(PROMPT)[0].tolist()
    draw = partial(interp.attribution_graph, model, features=settings.features, progress=False)

    draw(ids[:3], effects=False, features=12)  # the first call chooses a kernel
    seconds, graph = _timed(partial(draw, ids, effects=False, scores=0), settings.clock)
    with_effects, _ = _timed(partial(draw, ids, scores=0), settings.clock)
    with_scores, _ = _timed(partial(draw, ids, effects=False), settings.clock)
    (summary,) = graph.tables["graph_summary"].itertuples()
    lines = [
        f"An attribution graph of {len(ids)} tokens, with untrained transcoders of {SIZE:,} features, {ACTIVE} active "
        f"at a token, and {summary.traced_features:,} traced: {seconds:.1f} s. The exact effects of its "
        f"{len(graph.table):,} nodes take {with_effects - seconds:.1f} s more, and splitting four attention scores "
        f"takes {with_scores - seconds:.1f} s more."
    ]
    if settings.peer:
        theirs = run_peer(settings, plain.origin.name, [dictionary.cpu() for dictionary in dictionaries], ids)
        batch_size, their_seconds = min(theirs["seconds"].items(), key=lambda item: item[1])
        n_shared, difference = compare_edges(graph, theirs)
        lines.append(
            f"`circuit-tracer` takes {their_seconds:.1f} s, in batches of {batch_size}, so interp takes "
            f"{seconds / their_seconds:.2f} of its time. The {n_shared:,} edges that both have differ by at most "
            f"{difference:.0e}."
        )
        if not difference <= TOLERANCE:
            sys.exit("\n".join([*lines, "That is too much."]))

    long_prompt = ids[:1] + (ids[1:] * LONG_PROMPT)[: LONG_PROMPT - 1]
    work = partial(draw, long_prompt, effects=False, features=settings.features // 4, scores=1, memory=BUDGET)
    peak = peak_memory(work, model.device)
    lines.append(
        f"A graph of {LONG_PROMPT} tokens and {settings.features // 4} features, with one score split and no exact "
        f"effects, peaks at {peak / 2**20:.0f} MB under a budget of {BUDGET / 2**20:.0f} MB."
    )
    if peak > BUDGET:
        sys.exit("\n".join([*lines, "That is too much."]))
    return "\n".join(lines)


def write_fixture(peer: str) -> None:
    """Record the peer's whole graph of a small seeded model, which the tests compare with."""
    module = oracles.build("gpt2")
    dictionaries = [transcoders.of_sae_lens(module.config.n_embd, layer) for layer in range(module.config.n_layer)]
    bos = oracles.VOCAB - 1
    ids = [bos, *oracles.random_tokens(4, vocab=bos).tolist()]
    with tempfile.TemporaryDirectory() as folder:
        module.save_pretrained(folder)
        theirs = run_peer(Settings(peer, batch_sizes=[8]), folder, dictionaries, ids)
    names = theirs["nodes"]
    edges: dict[str, dict[str, float]] = {}
    for receiver, sender in theirs["weights"].nonzero().tolist():
        edges.setdefault(names[receiver], {})[names[sender]] = round(float(theirs["weights"][receiver, sender]), 6)
    influence = {name: round(value, 6) for name, value in zip(names, theirs["influence"].tolist(), strict=True)}
    recorded = {"ids": ids, "replacement_score": theirs["replacement_score"], "influence": influence, "edges": edges}
    FIXTURE.write_text(json.dumps(recorded) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.graphs", description=__doc__)
    parser.add_argument("--peer", help="the Python of an environment with circuit-tracer")
    parser.add_argument("--features", type=int, default=Settings.features, help="how many are traced")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, on a machine that is not idle")
    parser.add_argument("--fixture", action="store_true", help="only record the peer's edges for the tests")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.fixture and not arguments.peer:
        parser.error("--fixture needs --peer")
    if arguments.fixture:
        write_fixture(arguments.peer)
        return
    clock = "process_time" if arguments.cpu_time else "perf_counter"
    settings = Settings(arguments.peer, arguments.features, clock=clock)
    print(graph_report(interp.load(GPT2, device="cpu"), settings))


if __name__ == "__main__":
    main()
