"""The kinds of edit. Each says what an activation becomes."""

import copy
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, Field, dataclass, fields, replace
from typing import Any, Literal, Self, TypeAlias, cast

from numpy.typing import ArrayLike
from torch import Tensor, nn

from interp.arguments import require_two_arguments
from interp.data.columns import Data, as_table
from interp.edits.places import At, AtLike
from interp.edits.settings import Learn, as_array, as_basis, as_number, keep, summary
from interp.errors import InterpError

LOGITS = "logits"  # as the end of a path


@dataclass(frozen=True, eq=False, repr=False)
class Edit:
    """The base class of all edits. Two edits are equal if they do the same thing at the same place."""

    at: AtLike
    share = 1.0  # how far it goes; see `partly`

    def __post_init__(self) -> None:
        keep(self, at=At.of(self.at))

    def partly(self, share: float) -> Self:
        """Return the same edit, with the change that it makes multiplied by a number.

        Args:
            share: 0.5 goes halfway, and 2 twice as far.

        Returns:
            The new edit.
        """
        edit = self.narrowed()
        keep(edit, share=self.share * as_number(share, "A share"))
        return edit

    @functools.cached_property
    def action(self) -> tuple[object, ...]:
        """What the edit does, wherever that is. Arrays and tables stand here as checksums of their contents."""
        return type(self).__name__, *map(self._summary_of, self._settings)

    @property
    def _settings(self) -> list[Field[Any]]:
        return [field for field in fields(self) if field.name != "at"]

    def _summary_of(self, setting: Field[Any]) -> object:
        return summary(getattr(self, setting.name))

    @property
    def learned_part(self) -> str | None:
        """The name of the setting that is a `Learn`, if any is."""
        return next((name for name in ("value", "basis") if isinstance(getattr(self, name, None), Learn)), None)

    def narrowed(self, **where: Any) -> Self:
        """Return the same edit at other layers, units or positions. It shares its values, which are not rechecked."""
        edit = copy.copy(self)
        keep(edit, at=cast(At, self.at).narrowed(**where), action=self.action)
        return edit

    def with_settings(self, **settings: Any) -> Self:
        """Return the same edit with some other settings, which are checked."""
        edit = replace(self, **settings)
        keep(edit, share=self.share)
        return edit

    def with_unchecked(self, **arrays: Tensor) -> Self:
        """Return the same edit with another value or basis, through which gradients can flow."""
        edit = self.narrowed()
        keep(edit, **arrays)
        return edit

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Edit) and (self.at, self.action, self.share) == (other.at, other.action, other.share)

    def __hash__(self) -> int:
        return hash((self.at, self.action))

    def __repr__(self) -> str:
        name, *summaries = self.action
        arguments = [repr(self.at)]
        for setting, shown in zip(self._settings, summaries, strict=True):
            if shown is not None:
                arguments.append(f"{setting.name}={shown}" if setting.kw_only else str(shown))
        call = f"{name}({', '.join(arguments)})"
        return call if self.share == 1 else f"{call}.partly({self.share})"


@dataclass(frozen=True, eq=False, repr=False)
class Zero(Edit):
    """Set an activation to zero.

    Args:
        at: An `At`, or a head such as `"9.6"`.

    Example:
        >>> from interp.edits import Zero
        >>> Zero("9.6")
        Zero(At('z', 9, 6))
    """


@dataclass(frozen=True, eq=False, repr=False)
class Scale(Edit):
    """Multiply an activation by a number.

    Args:
        at: An `At`, or a head such as `"9.6"`.
        factor: Above 1 amplifies, and below 1 weakens.

    Example:
        >>> from interp.edits import Scale
        >>> Scale("9.6", 2)
        Scale(At('z', 9, 6), 2.0)
    """

    factor: float

    def __post_init__(self) -> None:
        super().__post_init__()
        keep(self, factor=as_number(self.factor, "A factor"))


@dataclass(frozen=True, eq=False, repr=False)
class Mean(Edit):
    """Replace an activation with its mean over other prompts, taken at each position apart.

    At `all` positions, and at sites that have a value for each key, only prompts of the same length are averaged.

    Args:
        at: An `At`, or a head such as `"9.6"`.
        reference: The prompts to average over: a list of texts, a DataFrame or a file. By default the data's donors,
            or its prompts if it has no donors.

    Example:
        >>> from interp.edits import At, Mean
        >>> edit = Mean(At("z", 1, 1, positions="final"), reference=["la^li^", "bo^bu^"])
    """

    reference: Data | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reference is not None:
            keep(self, reference=copy.copy(as_table(self.reference)))


@dataclass(frozen=True, eq=False, repr=False)
class Patch(Edit):
    """Replace an activation with one from another run: by default, the one that the prompt's donor has at that place.

    With `source` or `model`, a row that has no donor is read in its own prompt.

    Args:
        at: An `At`, or a head such as `"9.6"`.
        basis: Directions, as for `Project`. Only the part of the activation that lies in their span is replaced.
        source: Where the activation is read, if not at `at`. It needs as many positions. If it names no layer, no
            units or no keys, those are the ones of `at`.
        model: The model in which it is read: what `interp.load` takes. It must have the same width and tokenizer.
        to: Patch only the direct paths to these receivers: `At`s of `q`, `k`, `v` or `mlp_in`, or `"logits"`. A direct
            path runs through the residual stream and the MLPs, and through no other head.

    Example:
        >>> from interp.edits import At, Patch
        >>> Patch(At("resid_pre", 1, positions="S2"))
        Patch(At('resid_pre', 1, positions='S2'))
        >>> Patch("0.4", to=At("q", 2, 1))
        Patch(At('z', 0, 4), to=[At('q', 2, 1)])
    """

    basis: ArrayLike | Learn | None = None
    _: KW_ONLY
    source: AtLike | None = None
    model: str | os.PathLike[str] | nn.Module | None = None
    to: AtLike | Sequence[AtLike] | Literal["logits"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.basis is not None:
            keep(self, basis=as_basis(self.basis))
        if self.source is not None:
            keep(self, source=At.of(self.source))
        if self.to is not None:
            keep(self, to=_parse_receivers(self.to))
        if not isinstance(self.model, str | os.PathLike | nn.Module | None):
            raise InterpError(f"model must be a model, or its name or folder, not {self.model!r:.80}.")

    @property
    def needs_donor(self) -> bool:
        """Whether the patch reads its own place in the same model, so that only a donor can differ there."""
        return self.source is None and self.model is None

    def _summary_of(self, setting: Field[Any]) -> object:
        if setting.name == "to" and isinstance(self.to, tuple):
            return str(list(self.to))
        return super()._summary_of(setting)


@dataclass(frozen=True, eq=False, repr=False)
class Block(Edit):
    """Knock attention out: some keys get none, and the attention to the others is normalised again.

    Args:
        at: An `At` of `pattern`, with the `keys` to block. Its `positions` are the tokens that may not see them.

    Example:
        >>> from interp.edits import At, Block
        >>> Block(At("pattern", [3, 4, 5], positions="final", keys="subject"))
        Block(At('pattern', [3, 4, 5], positions='final', keys='subject'))
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        at = cast(At, self.at)
        if not at.site.endswith("pattern"):
            raise InterpError(f"Block acts on attention, so its site must be pattern, not {at.site}. Try Zero there.")

    def partly(self, share: float) -> Self:
        """Refuse, since a key is either blocked or not.

        Args:
            share: Not used.
        """
        raise InterpError("A key cannot be partly blocked. To weaken attention to it, use Scale at the same place.")


@dataclass(frozen=True, eq=False, repr=False)
class Project(Edit):
    """Remove a subspace from an activation.

    Args:
        at: An `At`, or a head such as `"9.6"`.
        basis: Directions [rank, width] that span the subspace. They need not be orthogonal, or of unit length.
            Directions [rank, position, unit, width] run across several units, and across the positions unless that
            axis has size 1.

    Example:
        >>> import torch
        >>> from interp.edits import At, Project
        >>> edit = Project(At("resid_post", 1), torch.eye(64)[:2])
    """

    basis: ArrayLike | Learn

    def __post_init__(self) -> None:
        super().__post_init__()
        keep(self, basis=as_basis(self.basis))


@dataclass(frozen=True, eq=False, repr=False)
class _WithValue(Edit):
    value: ArrayLike | Learn

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.value, Learn):
            if self.value.rank != 1:
                raise InterpError(f"{type(self).__name__} learns one vector, so leave the rank out of Learn.")
            return
        shapes = "a number, [width], [prompt, width] or [prompt, position, unit, width]"
        keep(self, value=as_array(self.value, "A value", shapes, (0, 1, 2, 4)))


@dataclass(frozen=True, eq=False, repr=False)
class Set(_WithValue):
    """Replace an activation with a value.

    Args:
        at: An `At`, or a head such as `"9.6"`.
        value: A number; a vector [width]; one for each prompt, [prompt, width]; or [prompt, position, unit, width], as
            `interp.activations` gives, where any axis but the last may have size 1. A neuron's width is 1.

    Example:
        >>> from interp.edits import At, Set
        >>> Set(At("post", 0, 17), 5.0)
        Set(At('post', 0, 17), 5.0)
    """


@dataclass(frozen=True, eq=False, repr=False)
class Add(_WithValue):
    """Add a value to an activation, which steers the model.

    Args:
        at: An `At`, or a head such as `"9.6"`.
        value: As for `Set`.

    Example:
        >>> import torch
        >>> from interp.edits import Add, At
        >>> edit = Add(At("resid_post", 1, positions="final"), torch.ones(64))
    """


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Edit):
    """Pass an activation through your own function, such as a sparse autoencoder.

    Args:
        at: An `At`, or a head such as `"9.6"`.
        function: Called as `function(x, rows)`, and returns a tensor shaped like `x`, which is
            [n, position, unit, width]. `rows` [n] gives each line's row in the data. Lines come in batches, in no
            fixed order, and a row comes several times if several variants use the function. Random numbers from
            torch, NumPy or `random` follow `seed`, and are the same for a prompt in every variant.

    Example:
        >>> from interp.edits import Apply, At
        >>> edit = Apply(At("mlp_out", 1), lambda x, rows: x.clamp(-1, 1))
    """

    function: Callable[[Tensor, Tensor], Tensor]

    def __post_init__(self) -> None:
        super().__post_init__()
        require_two_arguments(self.function, "Apply takes a function of (x, rows)")


@dataclass(frozen=True, eq=False, repr=False)
class Noise(Edit):
    """Add Gaussian noise to an activation.

    The noise follows `seed`. A prompt gets the same noise in every variant. If the data repeats a prompt, the repeat
    gets other noise.

    Args:
        at: An `At`, or a head such as `"9.6"`.
        std: The noise's standard deviation.

    Example:
        >>> from interp.edits import At, Noise
        >>> Noise(At("embed", positions="subject"), std=0.3)
        Noise(At('embed', positions='subject'), 0.3)
    """

    std: float

    def __post_init__(self) -> None:
        super().__post_init__()
        keep(self, std=as_number(self.std, "std"))
        if self.std < 0:
            raise InterpError(f"std must be at least 0, not {self.std}.")


@dataclass(frozen=True, eq=False, repr=False)
class Restore(Edit):
    """Give an activation the value that it has in the same prompt with no edit at all, to undo a sweep's `base` there.

    Args:
        at: An `At`, or a head such as `"9.6"`.

    Example:
        >>> from interp.edits import At, Restore
        >>> edit = Restore(At("resid_post", 1, positions="final"))
    """


Variant: TypeAlias = Edit | Sequence[Edit]


def _parse_receivers(to: Any) -> tuple[At, ...] | str:
    """Read the `to` of a patch, which is the logits or some places."""
    receivers = list(to) if type(to) in (list, tuple) else [to]  # a `Head` is a tuple too, and is one receiver
    if not receivers:
        raise InterpError('to names no receiver. Give an At such as At("q", 9, 6), a list of those, or "logits".')
    if LOGITS not in receivers:
        return tuple(map(At.of, receivers))
    if len(receivers) > 1:
        raise InterpError("Paths end either at the logits or at other receivers. Make a variant for each.")
    return LOGITS
