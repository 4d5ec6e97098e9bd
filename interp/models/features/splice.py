"""A dictionary inside a forward pass. The stream moves only by what an edit changes, so the error is kept."""

from dataclasses import dataclass

import torch
from torch import Tensor

from interp.models.features.dictionary import Dictionary
from interp.models.nn.sites import Site, Tap

FEATURE_AXES = ("batch", "pos", "feature")
_VALUES_AT_ONCE = 2**20  # of features, nearly all of them zero. So many stay in a CPU's cache


@dataclass(frozen=True, eq=False)
class Spliced:
    dictionary: Dictionary
    source: Site  # which it reads
    host: Site  # which it writes. That is the same site, unless it is a transcoder
    units: tuple[int, ...] | None  # of the host, where it has only some
    centred: tuple[Site, ...]  # those of the source and the host whose mean it does not see
    skips_first: int  # how many of a prompt's first tokens have no features, and are all error
    sites: tuple[Site, Site]  # the features, and the error
    signature: list[Tensor]  # tells it from any other, for the model's fingerprint

    @property
    def n_features(self) -> int:
        return (self.sites[0].sizes or (0,))[0]

    def flat(self, site: Site, x: Tensor) -> Tensor:
        """An activation as the dictionary was trained on it, [batch, pos, width]."""
        x = site.to_units(x)
        if self.units is not None:
            x = x[:, :, list(self.units)]
        if site in self.centred:
            x = x - x.mean(-1, keepdim=True)
        return x.flatten(2)

    def __call__(self, site: Site, x: Tensor, tap: Tap) -> Tensor:
        if site is not self.host:
            tap.waiting[self] = self.flat(site, x)
            return x
        written = self.flat(site, x)
        read = tap.waiting.pop(self, written)
        change = torch.zeros_like(written)
        encoded: tuple[Tensor, Tensor] | None = None
        for rows, piece in tap.pieces(self.sites, len(x), _VALUES_AT_ONCE // (self.n_features * x.shape[1])):
            if rows is None:
                change = self._change(read, self._encode(read), written, piece)
                continue
            # A prompt's variants stand side by side, and unless an earlier edit tells them apart they read the same.
            inputs = read[rows]
            is_new = torch.cat([rows.new_ones(1).bool(), (inputs[1:] != inputs[:-1]).flatten(1).any(1)])
            if encoded is None or not encoded[0].equal(inputs[is_new]):
                encoded = inputs[is_new], self._encode(inputs[is_new])
            features = encoded[1] if is_new.all() else encoded[1][is_new.cumsum(0) - 1]
            change[rows] = self._change(inputs, features, written[rows], piece)
        x = site.to_units(x)
        change = change.unflatten(2, (-1, x.shape[-1]))
        return site.from_units(
            x + change if self.units is None else x.index_add(2, x.new_tensor(self.units).long(), change)
        )

    def _encode(self, read: Tensor) -> Tensor:
        return self.dictionary.encode(read.flatten(0, 1)).unflatten(0, read.shape[:2])

    def _change(self, read: Tensor, features: Tensor, written: Tensor, tap: Tap) -> Tensor:
        """Return how far the edits move the host. Tensors are [batch, pos, width], or [batch, pos, feature]."""
        feature_site, error_site = self.sites
        shape = read.shape[:2]
        positions = torch.arange(shape[1], device=read.device) if tap.positions is None else tap.positions
        covered = (positions >= self.skips_first)[..., None]
        if self.skips_first:
            features = features * covered
        tokens = read.flatten(0, 1)

        change = torch.zeros_like(written)
        edited = tap(feature_site, features)
        if edited is not features:
            change = self.dictionary.change(tokens, features.flatten(0, 1), edited.flatten(0, 1)).unflatten(0, shape)
        if tap.wants(error_site):
            rebuilt = self.dictionary.reconstruct(tokens, features.flatten(0, 1)).unflatten(0, shape)
            error = written - rebuilt * covered
            change = change + (tap(error_site, error) - error)
        return torch.where(covered, change, 0) if self.skips_first else change
