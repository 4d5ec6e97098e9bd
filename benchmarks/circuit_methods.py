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

SIZES, SIZE = (32, 64, 162, 324, 649), 162  # from 0.1% to 2% of the edges
PAIRS, HELD_OUT, EPOCHS = 72, 48, 15


def report(model, name, seconds, ranked):
    data, cells = indirect_objects(HELD_OUT, seed=1000), []
    for size in SIZES:
        row = interp.faithfulness(model, edges=ranked[:size], data=data, bos=True, progress=False).table.iloc[0]
        cells.append(
            f"{row.faithfulness:z.2f} [{row.faithfulness_low:z.2f}, {row.faithfulness_high:z.2f}] ({row.kl:.2f})"
        )
    print(f"| {name} | {seconds:.0f} | {' | '.join(cells)} |", flush=True)


def of_peer(model, data, python):
    ids = [
        [model.to_tokens(row[name], prepend_bos=name in ("prompt", "donor"))[0].tolist() for name in data]
        for _, row in data.iterrows()
    ]
    with tempfile.TemporaryDirectory() as folder:
        task, ranks = Path(folder, "pairs.json"), Path(folder, "ranks.json")
        task.write_text(json.dumps({"pairs": ids, "size": SIZE, "epochs": EPOCHS}))
        subprocess.run([python, Path(__file__).with_name("auto_circuit_ranks.py"), task, ranks], check=True)
        return json.loads(ranks.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=["gradient", "integrated", "screen", "learned"])
    parser.add_argument("--peer")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    model, data = interp.load("openai-community/gpt2"), indirect_objects(PAIRS)
    print(f"| Faithfulness (KL), by edges | Seconds | {' | '.join(map(str, SIZES))} |")
    for name, found in of_peer(model, data, arguments.peer).items() if arguments.peer else ():
        report(model, f"`auto-circuit`'s {name}", found["seconds"], found["edges"])
    for method in arguments.methods:
        options = {"data": data, "method": method, "size": SIZE, "curve": False, "bos": True, "progress": False}
        run = timed(partial(interp.circuit, model, **options), 1)
        report(model, f"`{method}`", run.seconds, run.result.table[["sender", "receiver"]].to_numpy().tolist())


if __name__ == "__main__":
    main()
