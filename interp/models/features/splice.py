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
    """A dictionary, together with the sites of a model that it reads, writes and adds."""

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
        feature_site, _ = self.sites
        return feature_site.sizes[0] if feature_site.sizes else 0

    def flat(self, site: Site, x: Tensor) -> Tensor:
        """Return a site's activation as the dictionary was trained on it, [batch, pos, width]."""
        x = site.to_units(x)
        if self.units is not None:
            x = x[:, :, list(self.units)]
        if site in self.centred:
            x = x - x.mean(-1, keepdim=True)
        return x.flatten(2)

    def __call__(self, site: Site, x: Tensor, tap: Tap) -> Tensor:
        """Return a site's activation, moved by whatever the tap does to the features and the error."""
        if site is not self.host:  # a transcoder's input, which waits for the site that it writes
            tap.waiting[self] = self.flat(site, x)
            return x
        written = self.flat(site, x)
        read = tap.waiting.pop(self, written)
        change = self._change_in_pieces(read, written, tap)

        x = site.to_units(x)
        change = change.unflatten(2, (-1, x.shape[-1]))
        if self.units is None:
            return site.from_units(x + change)
        units = x.new_tensor(self.units).long()
        return site.from_units(x.index_add(2, units, change))

    def _change_in_pieces(self, read: Tensor, written: Tensor, tap: Tap) -> Tensor:
        """Compute `_change` a few rows at a time, since a whole batch's features would take too much memory."""
        n_rows, n_positions, _ = written.shape
        rows_at_once = _VALUES_AT_ONCE // (self.n_features * n_positions)
        change = torch.zeros_like(written)
        encoded_inputs: Tensor | None = None
        for rows, piece_tap in tap.pieces(self.sites, n_rows, rows_at_once):
            if rows is None:
                change = self._change(read, self._encode(read), written, piece_tap)
                continue
            # A prompt's variants stand side by side, and unless an earlier edit tells them apart they read the same.
            inputs = read[rows]
            is_new = _differs_from_previous(inputs)
            if encoded_inputs is None or not encoded_inputs.equal(inputs[is_new]):
                encoded_inputs = inputs[is_new]
                distinct_features = self._encode(inputs[is_new])
            features = distinct_features if is_new.all() else distinct_features[is_new.cumsum(0) - 1]
            change[rows] = self._change(inputs, features, written[rows], piece_tap)
        return change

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
            change = self.dictionary.change(tokens, features.flatten(0, 1), edited.flatten(0, 1))
            change = change.unflatten(0, shape)
        if tap.wants(error_site):
            rebuilt = self.dictionary.reconstruct(tokens, features.flatten(0, 1)).unflatten(0, shape)
            error = written - rebuilt * covered
            change = change + (tap(error_site, error) - error)
        return torch.where(covered, change, 0) if self.skips_first else change


def _differs_from_previous(inputs: Tensor) -> Tensor:
    """Mark each row of `inputs` [row, pos, width] that differs from the row before it. The first is marked too."""
    differs = (inputs[1:] != inputs[:-1]).flatten(1).any(1)
    return torch.cat([differs.new_ones(1), differs])
