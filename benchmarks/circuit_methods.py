"""How faithful each method's circuit is, and how long it takes, on indirect objects in GPT-2.

    python -m benchmarks.circuit_methods [METHOD ...] [--peer PYTHON]

`--peer` is the Python of an environment with `auto-circuit==1.0.1 transformer-lens<3 transformers<5`.
"""

import argparse
import json
import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path

import interp
from analyses.pairs import indirect_objects
from benchmarks.measure import timed

SIZES = (32, 64, 162, 324, 649)  # from 0.1% to 2% of the edges
SIZE = 162  # the one that each method aims at
PAIRS = 72
HELD_OUT = 48
EPOCHS = 15


def report(model, name, seconds, ranked):
    data = indirect_objects(HELD_OUT, seed=1000)
    cells = []
    for size in SIZES:
        row = interp.faithfulness(model, edges=ranked[:size], data=data, bos=True, progress=False).table.iloc[0]
        interval = f"[{row.faithfulness_low:z.2f}, {row.faithfulness_high:z.2f}]"
        cells.append(f"{row.faithfulness:z.2f} {interval} ({row.kl:.2f})")
    print(f"| {name} | {seconds:.0f} | {' | '.join(cells)} |", flush=True)


def token_ids(model, pair):
    """List the ids of a pair's prompt, donor, correct answer and wrong answer."""
    ids = []
    for column, text in pair.items():
        tokens = model.to_tokens(text, prepend_bos=column in ("prompt", "donor"))
        ids.append(tokens[0].tolist())
    return ids


def peer_rankings(model, data, python):
    ids = [token_ids(model, pair) for _, pair in data.iterrows()]
    with tempfile.TemporaryDirectory() as folder:
        task = Path(folder, "pairs.json")
        ranks = Path(folder, "ranks.json")
        task.write_text(json.dumps({"pairs": ids, "size": SIZE, "epochs": EPOCHS}))
        subprocess.run([python, Path(__file__).with_name("auto_circuit_ranks.py"), task, ranks], check=True)
        return json.loads(ranks.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=["gradient", "integrated", "screen", "learned"])
    parser.add_argument("--peer")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    model = interp.load("openai-community/gpt2")
    data = indirect_objects(PAIRS)
    print(f"| Faithfulness (KL), by edges | Seconds | {' | '.join(map(str, SIZES))} |")
    if arguments.peer:
        for name, ranking in peer_rankings(model, data, arguments.peer).items():
            report(model, f"`auto-circuit`'s {name}", ranking["seconds"], ranking["edges"])
    for method in arguments.methods:
        options = {"data": data, "method": method, "size": SIZE, "curve": False, "bos": True, "progress": False}
        run = timed(partial(interp.circuit, model, **options), 1)
        ranked = run.result.table[["sender", "receiver"]].to_numpy().tolist()
        report(model, f"`{method}`", run.seconds, ranked)


if __name__ == "__main__":
    main()
