"""The results in docs/circuits.md. Run it from the project's folder: python -m analyses.circuits"""

from pathlib import Path

import pandas as pd

import interp
from analyses.pairs import greater_than, indirect_objects
from interp.analyses.edge_choice import best_edges
from interp.edits import At
from interp.engine.edges import Graph

GPT2 = "openai-community/gpt2"
EXACT_PAIRS = 2
RUNS, IMAGES = Path("runs/circuits"), Path("docs/images")


def show(title: str, result: interp.Result, *tables: str, where: str = "rule == 'all'") -> interp.Result:
    for name in tables:
        rows = result.tables[name]
        print(f"\n{title}: {name}\n{(rows.query(where) if 'rule' in rows else rows).round(3).to_string()}", flush=True)
    return result


def main() -> None:
    model = interp.load(GPT2)
    objects, years = indirect_objects(128), greater_than(model, 64)

    def circuit(name: str, data: pd.DataFrame, **options: object) -> interp.Result:
        result = interp.circuit(model, data=data, out=RUNS / name, **options)
        return show(name, result, "circuit_faithfulness", "circuit_growth", "circuit_summary")

    circuit("objects-integrated", objects, method="integrated", greedy=True).save(picture("circuit-objects"))
    circuit("objects-gradient", objects, method="gradient", greedy=True)
    circuit("years-integrated", years, method="integrated", greedy=True, metric="probability", size=200)

    rules = interp.circuit(
        [model, "dat-tiny", "transformer-tiny"], method="integrated", greedy=True, shots=2, out=RUNS / "rules"
    )
    show("identity rules", rules, "circuit_faithfulness").save(picture("circuit-rules"))
    at = At("resid_post", 1, positions="query")
    show(
        "the rule as one direction",
        interp.subspace(["dat-tiny", "transformer-tiny"], at, out=RUNS / "subspace"),
        "subspace",
    )

    # These donors have three other names, so that a patch takes away what a head has moved.
    data = pd.read_csv("analyses/indirect-object.csv")[:24].rename(columns={"answer": "correct", "target": "wrong"})
    pairs = interp.interactions(model, data=data, out=RUNS / "interactions")
    show("backups", pairs, "interactions", where="rank <= 40").save(picture("interactions"), width=4.5)

    screen(model, objects)
    exact_growth(model, objects)


def picture(name: str) -> Path:
    """Its place, made free: in a fresh clone, interp would not know the old picture as its own."""
    (path := IMAGES / f"{name}.png").unlink(missing_ok=True)
    return path


def screen(model: interp.HookedModel, objects: pd.DataFrame) -> None:
    found = interp.circuit(model, data=objects[:8], greedy=True, curve=False, out=RUNS / "objects-screen-8")
    edges = show("screen", found, "circuit_summary").table.query("in_circuit")
    show("screen, from 8 pairs", interp.faithfulness(model, edges=edges, data=objects[8:]), "faithfulness")


def exact_growth(model: interp.HookedModel, objects: pd.DataFrame) -> None:
    """Every edge exactly is affordable on few pairs only, so their circuits are scored on the other pairs."""
    graph, effects = Graph(model), []
    for count in range(1, EXACT_PAIRS + 1):
        pair = objects[count - 1 : count]
        table = interp.circuit(model, data=pair, method="exact", curve=False, out=RUNS / f"exact-{count}").table
        effects.append(table.set_index(["sender", "receiver"]).effect)
        mean = pd.concat(effects, axis=1).mean(axis=1)
        chosen = mean.index[best_edges(graph, graph.find(list(mean.index)), mean.to_numpy(), 1000, greedy=True)]
        scored = interp.faithfulness(model, edges=list(chosen), data=objects[EXACT_PAIRS:])
        show(f"exact, from {count} pairs", scored, "faithfulness")


if __name__ == "__main__":
    main()
