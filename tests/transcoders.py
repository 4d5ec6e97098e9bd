"""Small random transcoders, which need no training: a graph must add up whatever they are."""

import torch
from torch import nn

from interp.edits import At


class Transcoder(nn.Module):
    """A transcoder of a user's own, with no metadata, whose features are each active at about one token in six."""

    def __init__(self, width, seed, size=24):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.W_enc = nn.Parameter(torch.randn(width, size, generator=generator) / width**0.5)
        self.b_enc = nn.Parameter(0.2 * torch.randn(size, generator=generator) - 1)
        self.W_dec = nn.Parameter(0.3 * torch.randn(size, width, generator=generator))
        self.b_dec = nn.Parameter(0.1 * torch.randn(width, generator=generator))

    def encode(self, x):
        return (x @ self.W_enc + self.b_enc).relu()

    def decode(self, features):
        return features @ self.W_dec + self.b_dec


def with_own_transcoders(model, reads="mlp_normed", size=24):
    transcoders = [Transcoder(model.cfg.d_model, layer, size) for layer in range(model.cfg.n_layers)]
    return model.with_features(transcoders, At("mlp_out"), reads=At(reads))


def of_sae_lens(width, layer, kind="Transcoder", reads="hook_mlp_normed", settings=(), **metadata):
    """Make a transcoder of `sae-lens` with the weights of `Transcoder`."""
    import sae_lens
    from sae_lens.saes.sae import SAEMetadata

    weights = Transcoder(width, layer).state_dict()
    metadata = {"hook_name": f"blocks.{layer}.{reads}", "hook_name_out": f"blocks.{layer}.hook_mlp_out"} | metadata
    sizes = {"d_in": width, "d_out": width, "d_sae": len(weights["b_enc"]), "apply_b_dec_to_input": False}
    cfg = getattr(sae_lens, f"{kind}Config")(**sizes, **dict(settings), metadata=SAEMetadata(**metadata))
    transcoder = getattr(sae_lens, kind)(cfg)
    generator = torch.Generator().manual_seed(layer)
    for name, parameter in transcoder.named_parameters():  # a skip connection and thresholds have no counterpart
        parameter.data = weights[name] if name in weights else 0.2 * torch.rand(parameter.shape, generator=generator)
    return transcoder
