"""Times at a usual size and at ten times that: `python -m benchmarks.growth`."""

import contextlib
import itertools
import warnings
from collections.abc import Callable
from functools import partial

import pandas as pd

import interp
from benchmarks.measure import peak_memory, timed
from interp.edits import At, Scale, Zero, each


def table(rows: int) -> pd.DataFrame:
    syllables = ["".join(letters) for letters in itertools.product("bdfkl", "aiou")]
    return pd.DataFrame(
        {"prompt": f"{a}^{b}^{a}\n{c}^{d}^", "donor": f"{a}^{b}^{b}\n{c}^{d}^", "correct": c, "wrong": d}
        for a, b, c, d in itertools.islice(itertools.permutations(syllables, 4), rows)
    )


def report_times(model: interp.HookedModel) -> None:
    sweep = partial(interp.sweep, model, progress=False)

    def resample(rows: int) -> object:
        data = table(rows).drop(columns="donor")
        return interp.intervene(model, heads="1.1", mode="resample", controls=0, data=data, progress=False)

    def too_many(count: int) -> None:
        with contextlib.suppress(interp.InterpError):
            sweep([Zero("0.4")] * count, data=table(20_000))

    def sweep_heads(rows: int) -> object:
        return sweep(each(Zero(At("z")), "layer", "unit"), data=table(rows))

    def mediate(pairs: int) -> object:
        return interp.mediate(model, data=table(pairs), progress=False)

    def sweep_scales(count: int) -> object:
        return sweep([Scale("1.1", factor) for factor in range(count)], data=table(20))

    works: dict[str, tuple[int, Callable[[int], object]]] = {
        "`intervene` with resampling, by rows": (1000, resample),
        "A sweep of 24 heads, by rows": (1000, sweep_heads),
        "`mediate`, by pairs": (1000, mediate),
        "A sweep on 20 rows, by variants": (1000, sweep_scales),
        "Refusing too many variants on 20,000 rows": (100_000, too_many),
    }
    print("| Work | Usual size | Seconds | At ten times the size |\n|---|--:|--:|--:|")
    for name, (size, work) in works.items():
        usual = timed(partial(work, size), 2).seconds
        tenfold = timed(partial(work, 10 * size), 1).seconds
        print(f"| {name} | {size:,} | {usual:.1f} | {tenfold:.1f} |", flush=True)


def report_memory(gpt2: interp.HookedModel) -> None:
    prompts = [f"Room {number} is on the" for number in range(32)]
    data = pd.DataFrame({"prompt": prompts, "correct": " first", "wrong": " last"})
    for metric in ("margin", "kl", "kl_text"):
        options = {"data": data, "metric": metric, "memory": "32MB", "progress": False}
        work = partial(interp.sweep, gpt2, each(Zero(At("z", 11)), "unit"), **options)
        work()  # so that the weights have been read in
        megabytes = peak_memory(work, gpt2.device) / 2**20
        print(f"With memory=32MB, {metric} peaks at {megabytes:.0f} MB.")


def main() -> None:
    warnings.simplefilter("ignore")
    report_times(interp.load("dat-tiny", device="cpu"))
    report_memory(interp.load("openai-community/gpt2", device="cpu"))


if __name__ == "__main__":
    main()
