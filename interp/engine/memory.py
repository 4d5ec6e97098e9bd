"""How much memory the engine may use, and how many tokens that is."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from interp.errors import InterpError
from interp.models.model import HookedModel

MIB = 2**20
GIB = 2**30
# Beyond these, larger batches are no faster. Being fixed, they also keep the rounding the same from run to run.
_USEFUL_ROWS = {"cpu": 2304}
_USEFUL_ROWS_ON_ACCELERATORS = 2**16
_OWN_GROUPS = Path("/proc/self/cgroup")  # lists the control groups that this process is in
_GROUPS = Path("/sys/fs/cgroup")
_MOST_KEPT_TOKENS = 2**16  # binds only for a tiny model, whose clean runs are cheap to make again


def parse_memory(memory: int | float | str) -> int:
    """Return a size in bytes, from a number of bytes or from text such as `512MB` or `2GB`."""
    if isinstance(memory, int | float) and memory >= MIB:
        return int(memory)
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([MG])i?B?\s*", str(memory), re.IGNORECASE)
    size = 0
    if match:
        unit = MIB if match[2] in "mM" else GIB
        size = int(float(match[1]) * unit)
    if size < MIB:
        raise InterpError(f"memory must be at least 1MB, written like 512MB or 2GB, not {memory!r}.")
    return size


def default_budget(device: torch.device) -> int:
    """Return half of the free memory, rounded down to a power of two so that it seldom changes between runs."""
    half = max(free_memory(device) // 2, MIB)
    return 2 ** (half.bit_length() - 1)


def free_memory(device: torch.device) -> int:
    """Return how many more bytes this process can take on a device."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    process = psutil.Process()
    used = process.memory_info()
    room = [psutil.virtual_memory().available]
    room += [limit - used.rss for limit in _limits()]
    if hasattr(psutil, "RLIMIT_AS"):  # as `ulimit -v` sets it, and some batch queues
        address_space = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space != psutil.RLIM_INFINITY:
            room.append(address_space - used.vms)
    return max(0, min(room))


def require_memory(needed: int, device: torch.device, what: str, advice: str) -> None:
    """Refuse work that needs more bytes than are free, before it takes any."""
    free = free_memory(device)
    if device.type == "cuda":  # torch keeps what it has freed, and uses it again
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if needed > free:
        raise InterpError(
            f"{what} needs at least {needed / GIB:,.1f} GB of memory, and {free / GIB:,.1f} GB is free on {device}. "
            f"{advice}."
        )


@contextmanager
def memory_errors(what: str, advice: str) -> Iterator[None]:
    """Explain an allocation that fails all the same, since `require_memory` is given only a lower bound."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InterpError(f"{what} ran out of memory. {advice}.") from None


def _limits() -> Iterator[int]:
    """Yield the memory limits of a container or a Slurm job, in bytes. The machine's own figure ignores them."""
    megabytes = os.environ.get("SLURM_MEM_PER_NODE", "")
    if megabytes.isdigit() and int(megabytes):
        yield int(megabytes) * MIB
    if not _OWN_GROUPS.exists():
        return
    for line in _OWN_GROUPS.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"  # in version 1 of cgroups, and in 2
        own_group = Path(name.lstrip("/"))
        for group in (own_group, *own_group.parents):  # a group is bound by those above it
            file = _GROUPS / controllers / group / file_name
            with suppress(OSError, ValueError):  # there is no such file, or it says "max"
                yield int(file.read_text())


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(re.search("out of memory|can't allocate memory", str(error)))


@dataclass(frozen=True)
class Footprint:
    """Upper estimates of a model's bytes for each token."""

    stored: int  # a clean run's residual, keys, values and z, in every layer
    working: int  # one block's intermediate results, and a row of logits
    backward: int  # what every block keeps for the backward pass
    per_key: int  # one block's attention to one key
    n_layers: int
    useful_rows: int  # the number of tokens beyond which a larger batch is no faster

    @classmethod
    def of(cls, model: HookedModel) -> "Footprint":
        cfg = model.cfg
        heads_width = cfg.n_heads * cfg.d_head
        relation_width = cfg.relational.n_heads * cfg.d_head
        most_features = max((dictionary.n_features for dictionary in model.dictionaries.values()), default=0)

        # These count numbers for one token, in one layer.
        stored_per_head = 4 if cfg.graph_filter else 3
        stored = cfg.d_model + stored_per_head * heads_width + relation_width
        block = 16 * cfg.d_model + 3 * cfg.d_mlp + 2 * cfg.relational.n_heads * relation_width + 4 * most_features
        per_key = 4 * cfg.n_heads + 2 * cfg.n_relations
        if not model.native:  # a bridged model copies the keys and values for each variant
            per_key += 4 * heads_width

        useful_rows = _USEFUL_ROWS.get(model.device.type, _USEFUL_ROWS_ON_ACCELERATORS)
        narrowness = max(1, 256 // cfg.d_model)  # a narrow model needs more rows to keep as much data in flight
        number_size = max(4, model.activation_dtype.itemsize)
        return cls(
            stored=number_size * cfg.n_layers * stored,
            working=number_size * (block + cfg.n_layers * cfg.d_model),
            backward=number_size * cfg.n_layers * block,
            per_key=number_size * per_key,
            n_layers=cfg.n_layers,
            useful_rows=useful_rows * narrowness,
        )

    def rows(self, budget: int, length: int, every_layer: bool = False, runs_each: int = 1) -> int:
        """Return how many tokens to run at once, if each token takes the memory of `runs_each` runs.

        With `every_layer`, all blocks' intermediate results are kept.
        """
        bytes_per_token = self.stored + self.working + length * self.per_key
        if every_layer:
            bytes_per_token += self.backward + length * self.per_key * self.n_layers
        affordable = budget // (bytes_per_token * runs_each)
        useful = self.useful_rows // (4 if every_layer else runs_each)
        return max(1, min(useful, affordable))

    def kept_tokens(self, budget: int) -> int:
        """Return how many tokens' clean runs may be kept for reuse."""
        return min(_MOST_KEPT_TOKENS, budget // self.stored)
