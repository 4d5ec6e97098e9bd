"""The most memory that a whole process takes for a long `intervene`, with its tables saved.

`python -m benchmarks.memory` measures it alone.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import warnings

LIMIT = 2 * 10**9  # bytes
CONTROLS = 199
HEADS = "0.1,0.5,1.1,1.5,2.4"  # enough heads for that many matched control sets to exist


def table_memory(prompts: int = 10_000) -> str:
    """Run `main` in a process of its own, since a peak is that of a process's whole life. It fails above the limit."""
    command = [sys.executable, "-m", "benchmarks.memory", "--prompts", str(prompts)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def _peak() -> int:
    bytes_a_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_a_unit


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--prompts", type=int, default=10_000, help="for each of the two rules")
    prompts = parser.parse_args().prompts
    warnings.simplefilter("ignore")

    from interp import intervene, load

    model = load("dat-tiny", device="cpu")
    before = _peak()
    with tempfile.TemporaryDirectory() as folder:
        result = intervene(model, heads=HEADS, prompts=prompts, controls=CONTROLS, out=folder, progress=False)
    peak = _peak()
    rows = result.tables["interventions_prompts"]
    print(
        f"`intervene` on dat-tiny, {prompts:,} prompts a rule and {rows.control.max() + 1} controls: a peak of "
        f"{peak / 1e6:,.0f} MB, of which {before / 1e6:,.0f} were taken before it began. "
        f"Its {len(rows):,} rows by prompt take {rows.memory_usage().sum() / 1e6:,.0f} MB."
    )
    if peak > LIMIT:
        sys.exit(f"That is above the limit of {LIMIT / 1e9:g} GB.")


if __name__ == "__main__":
    main()
