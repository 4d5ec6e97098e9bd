"""Choose the learning rate of `dat-text` and `transformer-text` on short runs: python models/english_rates.py

The runs are judged on the validation text. The perplexities on the models' cards are of other text.
"""

import tempfile
from pathlib import Path

import pandas as pd

import interp

FOLDER = Path(__file__).parent
RATES = (2.5e-3, 5e-3, 1e-2, 2e-2)
STEPS = 120


def validation_perplexity(name: str, rate: float) -> float:
    """Train a model's recipe briefly, at another learning rate."""
    lines = (FOLDER / f"{name}.toml").read_text().splitlines()
    lines = [f"learning_rate = {rate}" if line.startswith("learning_rate") else line for line in lines]
    with tempfile.NamedTemporaryFile("w", suffix=".toml", dir=FOLDER) as recipe, tempfile.TemporaryDirectory() as out:
        print(*lines, sep="\n", file=recipe, flush=True)
        interp.train(recipe.name, steps=STEPS, out=out, progress=False)
        return interp.open_run(out).tables["training"].perplexity.iloc[-1]


def main() -> None:
    rows = []
    for rate in RATES:
        for name in ("dat-text", "transformer-text"):
            perplexity = validation_perplexity(name, rate)
            rows.append({"model": name, "steps": STEPS, "learning_rate": rate, "perplexity": round(perplexity, 1)})
            print(rows[-1], flush=True)
    pd.DataFrame(rows).to_csv(FOLDER / "english-runs" / "learning-rates.csv", index=False)


if __name__ == "__main__":
    main()
