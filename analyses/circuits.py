"""The results in docs/circuits.md. Run it from the project's folder: python -m analyses.circuits [PART ...]"""

import sys
from pathlib import Path

import interp
from analyses.pairs import greater_than, indirect_objects
from interp.edits import At

RUNS = Path("runs/circuits")
IMAGES = Path("docs/images")
CURVE = "model edges n faithfulness faithfulness_low faithfulness_high kl random".split()


def show(title: str, result: interp.Result, picture: str | None = None) -> None:
    print(f"\n{title}\n{result}")
    if "circuit_faithfulness" in result.tables:
        curve = result.tables["circuit_faithfulness"].query("rule == 'all'")
        print(curve[CURVE].round(3).to_string())
        print(result.tables["circuit_summary"].round(3).to_string(), flush=True)
    if picture:
        path = IMAGES / f"{picture}.png"
        path.unlink(missing_ok=True)  # in a fresh clone, interp would not know it as its own
        result.save(path)


def objects(model: interp.HookedModel) -> None:
    """Learn the circuit for indirect objects. Each seed has its own pairs, split of them, and order of learning."""
    for seed in range(3):
        options = {"data": indirect_objects(144, seed), "seed": seed, "bos": True, "out": RUNS / f"objects-{seed}"}
        is_drawn = seed == 0
        circuit = interp.circuit(model, method="learned", size=162, curve=is_drawn, **options)
        show(f"indirect objects, seed {seed}", circuit, "circuit-objects" if is_drawn else None)
        new_pairs = indirect_objects(96, 1000 + seed)
        show("on new pairs", interp.faithfulness(model, edges=circuit, data=new_pairs, bos=True))


def years(model: interp.HookedModel) -> None:
    options = {"method": "integrated", "greedy": True, "metric": "probability", "size": 200}
    show("greater-than", interp.circuit(model, data=greater_than(model, 32), out=RUNS / "years", **options))


def rules(model: interp.HookedModel) -> None:
    options = {"method": "learned", "shots": 2, "pairs": 144}
    large = interp.circuit(model, size=400, out=RUNS / "rules-gpt2", **options)
    small = interp.circuit(["dat-tiny", "transformer-tiny"], size=40, out=RUNS / "rules-tiny", **options)
    for result in (large, small):
        show("identity rules", result)
    show("together", interp.combine([large, small]), "circuit-rules")
    at = At("resid_post", 1, positions="query")
    show("the rule as one direction", interp.subspace(["dat-tiny", "transformer-tiny"], at, out=RUNS / "subspace"))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (objects, years, rules)}
    for name in sys.argv[1:] or parts:
        parts[name](interp.load("openai-community/gpt2"))
