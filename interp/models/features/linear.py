"""A transcoder's active features as directions: what each reads, and what it writes."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.errors import InterpError, first_line
from interp.models.features.dictionary import Dictionary

_FEATURES_AT_ONCE = 256  # whose directions are found by running the dictionary


@dataclass(frozen=True)
class LinearFeatures:
    """While a feature is active, its value is `encoder · input + bias`, and it writes `value * decoder`.

    The tables may be the dictionary's own weights, so that a long prompt's directions are never all copied at once.
    """

    encoder_table: Tensor  # [row, width]
    decoder_table: Tensor  # [row, width]
    bias_table: Tensor  # [row]
    rows: Tensor  # [active feature]: where each is in the tables
    offset: Tensor  # [width]: what the transcoder writes whatever is active
    skip: Tensor | None  # [output width, input width]

    @classmethod
    def of(cls, dictionary: Dictionary, inputs: Tensor, positions: Tensor, units: Tensor) -> "LinearFeatures":
        """Describe the features `units` that are active at `positions` of the inputs [position, width]."""
        module = dictionary.module
        no_features = inputs.new_zeros(1, dictionary.encode(inputs[:1]).shape[1])
        offset = dictionary.reconstruct(torch.zeros_like(inputs[:1]), no_features)[0]
        skip = getattr(module, "W_skip", None)
        skip = None if skip is None else skip.detach().to(inputs)
        if dictionary.shows_its_directions:
            weights = module.W_enc.T, module.W_dec, module.b_enc
            encoders, decoders, biases = (weight.detach() for weight in weights)
            return cls(encoders, decoders, biases, units.to(encoders.device), offset, skip)

        distinct_units, rows = units.unique(return_inverse=True)
        first_positions = torch.zeros_like(distinct_units)
        first_positions.scatter_reduce_(0, rows, positions, "amin", include_self=False)
        pieces = zip(first_positions.split(_FEATURES_AT_ONCE), distinct_units.split(_FEATURES_AT_ONCE), strict=True)
        measured = [_measure(dictionary, inputs[some_positions], some_units) for some_positions, some_units in pieces]
        encoders, decoders, biases = map(torch.cat, zip(*measured, strict=True))
        return cls(encoders, decoders, biases, rows, offset, skip)

    def encoders(self, active: Tensor | slice) -> Tensor:
        """Return what some of the active features read, [feature, width]."""
        return self._look_up(self.encoder_table, active)

    def decoders(self, active: Tensor | slice) -> Tensor:
        """Return what some of the active features write at a value of 1, [feature, width]."""
        return self._look_up(self.decoder_table, active)

    def biases(self, active: Tensor | slice) -> Tensor:
        return self._look_up(self.bias_table, active)

    @property
    def rounding(self) -> float:
        """The relative spacing of the numbers that the transcoder computes with."""
        return torch.finfo(self.encoder_table.dtype).eps

    def _look_up(self, table: Tensor, active: Tensor | slice) -> Tensor:
        return table[self.rows[active]].to(self.offset)


def _measure(dictionary: Dictionary, inputs: Tensor, units: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Find each unit's encoder, decoder and bias, from an input [unit, width] on which it is active."""
    if not len(units):
        return inputs, inputs, inputs[:, 0]
    with torch.enable_grad():
        varied = inputs.clone().requires_grad_()
        try:
            features = dictionary.encode(varied)
            values = features.gather(1, units[:, None])[:, 0]
            (encoders,) = torch.autograd.grad(values.sum(), varied)
        except RuntimeError as error:
            raise InterpError(
                f"A graph needs the gradient of a transcoder's encode, which gives none ({first_line(error)})."
            ) from None
    biases = values.detach() - (encoders * inputs).sum(-1)
    alone = F.one_hot(units, features.shape[1]).to(inputs)
    decoders = dictionary.change(inputs, torch.zeros_like(alone), alone)
    return encoders, decoders, biases
