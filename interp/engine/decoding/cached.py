"""The fast way to decode: keep every position's keys and values, with the edits in them, and run one token a row."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from interp.engine.clean import left_padded
from interp.engine.core import Engine
from interp.engine.decoding.latest import Followed, LatestEdits, followed_by
from interp.engine.decoding.plan import Batch, heads_per_key
from interp.engine.decoding.rerun import last_residual
from interp.engine.decoding.runs import Job, Run
from interp.engine.keeping import UNEDITED
from interp.engine.steps import Source, Steps
from interp.models.nn.attention import PerPosition
from interp.models.nn.kept import Kept
from interp.models.nn.sites import Recorder, Tap
from interp.models.nn.stack import last_positions
from interp.models.text import Ids


class _Texts:
    """The texts of a batch so far: their tokens, and what attention keeps of them."""

    def __init__(self, engine: Engine, job: Job, batch: Batch) -> None:
        self._engine = engine
        self._job = job
        self._model = model = engine.model
        self.runs = list(batch.runs)
        places = {prompt: place for place, prompt in enumerate(dict.fromkeys(run.prompt for run in self.runs))}
        self._prompts = [job.prompts[index] for index in places]
        self._prompt_of_row = [places[run.prompt] for run in self.runs]
        self._edited_prompts, self._edits_of_row = _distinct_in_prompt(job, self.runs)

        tokens = left_padded([prompt.ids for prompt in self._prompts])
        self._tokens = torch.from_numpy(tokens[self._prompt_of_row]).to(model.device, torch.long)  # [row, pos]
        self._is_padded = bool((tokens < 0).any())
        length = tokens.shape[1]
        gains_by_sharing = model.native and len(self.runs) > len(self._prompts)
        n_shared = max(0, length - batch.n_unshared) if gains_by_sharing else 0
        per_key = heads_per_key(model, list(job.all_steps(self.runs)))
        self._kept = Kept(self._prompt_of_row, length, n_shared, job.n_steps - 1, per_key, model.device)
        self._last_cells: tuple[object, Tensor, Tensor] | None = None

    def start(self) -> Tensor:
        """Run the prompts as a sweep does: each once, and again only where and from where a variant edits it."""
        outputs = self._engine.sweep(self._prompts, last_residual, variants=self._edited_prompts, keeper=self._keep)
        columns = [1 + number for number in self._edits_of_row]  # the unedited run comes first
        return outputs[self._prompt_of_row, columns].to(self._model.device)

    def _keep(self, prompts: Sequence[int], variants: Sequence[int], layer: int, state: PerPosition) -> None:
        """Store a layer's state [prompt × variant, position, head, width] in the rows that it belongs to."""
        if self._last_cells is None or self._last_cells[0] != (prompts, variants):
            self._last_cells = (prompts, variants), torch.tensor(prompts), self._cells(prompts, variants)
        _, prompt_indices, cells = self._last_cells
        by_variant = {name: values.unflatten(0, (len(prompts), -1)) for name, values in state.items()}
        self._kept.write(layer, by_variant, prompt_indices, cells)

    def _cells(self, prompts: Sequence[int], variants: Sequence[int]) -> Tensor:
        """Find the `cells` of `Kept.write`. Every row starts from the unedited run, and its edits are written over."""
        prompt_places = {prompt: place for place, prompt in enumerate(prompts)}
        variant_places = {variant: place for place, variant in enumerate(variants)}
        cells = []
        for row, (prompt, variant) in enumerate(zip(self._prompt_of_row, self._edits_of_row, strict=True)):
            variant_place = variant_places.get(variant, variant_places.get(UNEDITED))
            if prompt in prompt_places and variant_place is not None:
                cells.append((row, prompt_places[prompt], variant_place))
        return torch.tensor(cells, dtype=torch.long).view(-1, 3).T

    def append(self, continuations: Mapping[Run, Ids]) -> None:
        """Drop the runs that have ended, which reorders the others, and add the latest token of each that is left."""
        staying = [run in continuations for run in self.runs]
        if not all(staying):
            order = self._kept.keep_rows(staying)
            self.runs = [self.runs[row] for row in order]
            self._tokens = self._tokens[order]
        latest = self._tokens.new_tensor([continuations[run][-1] for run in self.runs])
        self._tokens = torch.cat([self._tokens, latest[:, None]], dim=1)

    @property
    def latest_positions(self) -> Tensor:
        return last_positions(self._tokens, self._padding)

    @property
    def _padding(self) -> Tensor | None:
        return self._tokens < 0 if self._is_padded else None

    def run_latest(self, tap: Tap) -> Tensor:
        # Inference mode makes each small operation cheaper. But other people's code may keep a tensor that it makes.
        runs_only_ours = self._model.native and not self._model.dictionaries
        with torch.inference_mode(runs_only_ours), torch.no_grad():
            return self._model.step(self._tokens.clamp(min=0), self._padding, self._kept, tap)


def _distinct_in_prompt(job: Job, runs: Sequence[Run]) -> tuple[list[Steps], list[int]]:
    """List the distinct ways in which the runs edit their prompts, and give each run's index there, or `UNEDITED`."""
    distinct: list[Steps] = []
    numbers: dict[object, int] = {(): UNEDITED}
    number_of_variant = {}
    for variant in dict.fromkeys(run.variant for run in runs):
        steps = job.steps_in_prompt(variant)
        key = tuple((step.target, step.edit, step.draw) for step in steps)
        if key not in numbers:
            numbers[key] = len(distinct)
            distinct.append(steps)
        number_of_variant[variant] = numbers[key]
    return distinct, [number_of_variant[run.variant] for run in runs]


class _Follower:
    """A follower gives the generated tokens to unedited runs, such as the donors', for patches to read."""

    def __init__(self, engine: Engine, job: Job, runs: Sequence[Run], sources: Sequence[Source]) -> None:
        source = sources[0]
        if source.other:
            engine = engine.for_other(source.other)
        unedited = Job(list(map(source.prompt_of, job.prompts)), job.n_steps, variants=[()] * len(job.variants))
        self._texts = _Texts(engine, unedited, Batch(runs))
        self._model = engine.model
        self._sites = [source.target.site(self._model) for source in sources]

    def start(self) -> None:
        self._texts.start()

    def advance(self, continuations: Mapping[Run, Ids]) -> None:
        if continuations.keys().isdisjoint(self._texts.runs):
            return
        self._texts.append(continuations)
        self._row_of = {run: row for row, run in enumerate(self._texts.runs)}
        self._recorder = Recorder(self._sites, torch.tensor([0], device=self._model.device))
        self._recorder.positions = self._texts.latest_positions
        self._texts.run_latest(self._recorder)

    def read(self, source: Source, runs: Sequence[Run]) -> Tensor:
        return self._recorder.seen[source.target.site(self._model)][[self._row_of[run] for run in runs]]


class Cached:
    """A `Decoder` for a causal model whose only state is its keys and values."""

    def __init__(self, engine: Engine, job: Job, batch: Batch) -> None:
        self._model = engine.model
        self._texts = _Texts(engine, job, batch)
        self._edits = LatestEdits(engine.model, job, batch.runs)
        self._followers: dict[Followed, _Follower] = {}
        followed_in = {variant: followed_by(job.steps(variant)) for variant in {run.variant for run in batch.runs}}
        for followed, sources in followed_by(job.all_steps(batch.runs)).items():
            runs = [run for run in batch.runs if followed in followed_in[run.variant]]
            self._followers[followed] = _Follower(engine, job, runs, sources)
        self.runs = self._texts.runs

    def start(self) -> Tensor:
        for follower in self._followers.values():
            follower.start()
        return self._texts.start()

    def advance(self, continuations: Mapping[Run, Ids]) -> Tensor:
        for follower in self._followers.values():
            follower.advance(continuations)
        self._texts.append(continuations)
        self.runs = self._texts.runs
        return self._texts.run_latest(
            self._edits.tap(self.runs, continuations, self._read, self._texts.latest_positions)
        )

    def _read(self, source: Source, runs: Sequence[Run]) -> Tensor:
        activations = self._followers[Followed.of(source)].read(source, runs)
        return activations.to(self._model.device, self._model.activation_dtype)
