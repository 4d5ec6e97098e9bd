"""Knockouts, Patchscopes, patches from another model and learned vectors, beside batched loops over plain hooks."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

import interp
from benchmarks.measure import count_flops, timed, timed_in_turns
from benchmarks.rows import Loop, Row, largest_difference
from interp import HookedModel
from interp.edits import Add, At, Block, Learn, Patch, each

PEER = "Batched hook loop"
_FIT_STEPS = 20
_FIT_BATCH = 16  # as in `interp.fit`


@dataclass(frozen=True)
class Texts:
    """Random words in texts of mixed lengths, with a subject of one to four tokens, and an answer to score."""

    ids: list[list[int]]
    subjects: list[list[int]]
    answers: Tensor

    @classmethod
    def draw(cls, model: HookedModel, count: int, lengths: range, seed: int) -> "Texts":
        rng = np.random.default_rng(seed)
        vocabulary = model.tokenizer.get_vocab().items()
        words = sorted(token for word, token in vocabulary if re.fullmatch("Ġ[a-z]+", word))
        ids = [rng.choice(words, rng.choice(lengths)).tolist() for _ in range(count)]
        subjects = [list(range(1, 1 + rng.integers(1, 5))) for _ in ids]
        return cls(ids, subjects, torch.tensor(rng.choice(words, count), device=model.device))

    def table(self, model: HookedModel) -> dict[str, Any]:
        prompts = [model.describe(ids) for ids in self.ids]
        answers = [model.describe([answer]) for answer in self.answers.tolist()]
        return {"prompt": prompts, "span_subject": self.subjects, "correct": answers}

    @property
    def finals(self) -> tuple[list[int], list[int]]:
        """The index of each text's last token, in a batch that is padded on the right."""
        return list(range(len(self.ids))), [len(ids) - 1 for ids in self.ids]

    def run(self, module: Any, hooks: Sequence[Callable[[], Any]] = ()) -> Tensor:
        """Run the texts as one batch with some hooks attached, and give each answer's log-probability."""
        padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, self.ids)), batch_first=True)
        with ExitStack() as attached:
            for attach in hooks:
                attached.enter_context(attach())
            residual = module.transformer(padded.to(module.device), use_cache=False).last_hidden_state
        logprobs = module.lm_head(residual[self.finals]).log_softmax(-1)  # only the last tokens are unembedded
        return logprobs.gather(1, self.answers[:, None])[:, 0]

    def outputs(self, module: Any, index: Any) -> list[Tensor]:
        """Give each block's output at an index of the batch."""
        seen: list[Tensor] = []
        self.run(
            module, [_on_output(block, lambda output: seen.append(output[index])) for block in module.transformer.h]
        )
        return seen


def _on_output(block: Any, change: Callable[[Tensor], Any]) -> Callable[[], Any]:
    return partial(block.register_forward_hook, lambda _, __, output: change(output))


def _writing(block: Any, index: Any, value: Tensor) -> Callable[[], Any]:
    return _on_output(block, lambda output: output.__setitem__(index, value))


def _sweeper(model: HookedModel, variants: Any, columns: dict[str, Any]) -> Callable[[], Tensor]:
    """Give the work to time: a whole sweep, with its tables, which returns the values [prompt, variant]."""
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def values() -> Tensor:
        by_prompt = interp.sweep(model, variants, data=rows, metric="logprob", progress=False).tables["sweep_prompts"]
        return torch.tensor(by_prompt.value.to_numpy()).view(-1, len(rows))[1:].T.float()

    return values


def edit_rows(model: HookedModel, pairs: int) -> Iterator[Row]:
    module = AutoModelForCausalLM.from_pretrained(model.origin.name).to(model.device).requires_grad_(False)
    texts = Texts.draw(model, 2 * pairs, range(8, 17), seed=0)
    yield _knockout_row(model, module, texts)
    yield _patchscopes_row(model, module, texts)
    yield _other_model_row(model, module, texts)
    yield _fit_row(model, module)


def _knockout_row(model: HookedModel, module: Any, texts: Texts) -> Row:
    n_layers = model.cfg.n_layers
    windows = [range(max(layer - 2, 0), min(layer + 3, n_layers)) for layer in range(n_layers)]
    longest = max(map(len, texts.ids))
    mask = torch.full((len(texts.ids), 1, longest, longest), -torch.inf, device=model.device).triu(1)
    for row, (ids, subject) in enumerate(zip(texts.ids, texts.subjects, strict=True)):
        mask[row, 0, len(ids) - 1, subject] = -torch.inf

    def with_mask(_: Any, arguments: tuple, options: dict) -> tuple:
        return arguments, options | {"attention_mask": mask}

    def prepare() -> Callable[[range], Tensor]:
        texts.run(module)  # the baseline
        attentions = [block.attn for block in module.transformer.h]
        hooks = [partial(attention.register_forward_pre_hook, with_mask, with_kwargs=True) for attention in attentions]
        return lambda window: texts.run(module, [hooks[layer] for layer in window])

    blocks = {window.start + window.stop: Block(At("pattern", window, None, "final", "subject")) for window in windows}
    work = _sweeper(model, blocks, texts.table(model))
    return Loop.time(PEER, prepare, windows).row("Attention knockout, 12 windows", timed(work), count_flops(work))


def _patchscopes_row(model: HookedModel, module: Any, sources: Texts) -> Row:
    """Each subject's last token goes into the last token of one target prompt."""
    target_ids = model.tokenizer.encode("cat -> cat; 1135 -> 1135; hello -> hello; ?")
    targets = Texts([target_ids] * len(sources.ids), [], sources.answers)
    subject_ends = [subject[-1] for subject in sources.subjects]
    blocks = module.transformer.h

    def prepare() -> Callable[[tuple[int, int]], Tensor]:
        targets.run(module)
        seen = sources.outputs(module, (list(range(len(subject_ends))), subject_ends))
        return lambda layers: targets.run(module, [_writing(blocks[layers[1]], targets.finals, seen[layers[0]])])

    columns = {
        "prompt": [model.describe(target_ids)] * len(subject_ends),
        "donor": sources.table(model)["prompt"],
        "donor_at_subject": [[end] for end in subject_ends],
        "correct": sources.table(model)["correct"],
    }
    patch = Patch(At("resid_post", positions="final"), source=At("resid_post", positions="subject"))
    work = _sweeper(model, each(patch, "source_layer", "layer"), columns)
    layers = list(np.ndindex(len(blocks), len(blocks)))
    return Loop.time(PEER, prepare, layers).row("Patchscopes, 12 × 12 layers", timed(work, 2), count_flops(work))


def _other_model_row(model: HookedModel, module: Any, texts: Texts) -> Row:
    tuned_module = copy.deepcopy(module)
    generator = torch.Generator().manual_seed(0)
    for parameter in tuned_module.parameters():  # this stands in for fine-tuning
        parameter += 1e-3 * torch.randn(parameter.shape, generator=generator).to(parameter)
    tuned = interp.load(tuned_module, device=model.device, tokenizer=model.tokenizer)
    blocks = module.transformer.h

    def prepare() -> Callable[[int], Tensor]:
        texts.run(module)
        seen = texts.outputs(tuned_module, texts.finals)
        return lambda layer: texts.run(module, [_writing(blocks[layer], texts.finals, seen[layer])])

    work = _sweeper(model, each(Patch(At("resid_post", positions="final"), model=tuned), "layer"), texts.table(model))
    loop = Loop.time(PEER, prepare, range(len(blocks)))
    return loop.row("A patch from another model, 12 layers", timed(work), count_flops(work))


def _fit_row(model: HookedModel, module: Any) -> Row:
    """Both take the same steps on the same 16 prompts, and then score 16 others. Neither runs a control."""
    texts = Texts.draw(model, 2 * _FIT_BATCH, range(12, 13), seed=1)
    columns = texts.table(model)
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    layer = model.cfg.n_layers // 2
    options = {"metric": "logprob", "steps": _FIT_STEPS, "controls": 0, "untrained": False, "progress": False}
    ours = partial(interp.fit, model, {"vector": Add(At("resid_post", layer), Learn())}, data=rows, **options)
    held_out = ours(steps=0).tables["sweep_data"].trial.tolist()

    def part(numbers: list[int]) -> Texts:
        return Texts([texts.ids[number] for number in numbers], [], texts.answers[numbers])

    fitting = part([number for number in range(len(rows)) if number not in held_out])
    test = part(held_out)
    typical_size = float(fitting.outputs(module, slice(None))[layer].square().mean(-1).sqrt().median())

    @torch.enable_grad()
    def plain_loop() -> Tensor:
        vector = torch.zeros(model.cfg.d_model, device=model.device, requires_grad=True)
        steer = [_on_output(module.transformer.h[layer], lambda output: output + vector)]
        optimiser = torch.optim.Adam([vector], 0.025 * typical_size)
        for _ in range(_FIT_STEPS):
            optimiser.zero_grad()
            (-fitting.run(module, steer).sum()).backward()
            optimiser.step()
        with torch.no_grad():
            return test.run(module, steer) - test.run(module)

    fitted, looped = timed_in_turns([ours, plain_loop], 2)
    effects = fitted.result.tables["sweep_prompts"].query("variant == 'vector'").effect.to_numpy()
    difference = largest_difference(torch.tensor(effects).float(), looped.result.cpu())
    remark = f"{fitted.seconds / looped.seconds:.2f}× its time"
    work = f"`fit`: a vector after layer {layer}, {_FIT_STEPS} steps"
    # Adam divides by the gradient's size, so rounding grows over the steps.
    return Row(work, "Plain PyTorch loop", fitted.seconds, looped.seconds, None, difference, remark, tolerance=0.05)
