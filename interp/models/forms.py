"""The three forms of model."""

from interp.models.config import ModelConfig
from interp.models.encoder_decoder import EncoderDecoder
from interp.models.model import HookedModel
from interp.models.vision import VisionModel


def build(cfg: ModelConfig) -> HookedModel:
    return (VisionModel if cfg.image else EncoderDecoder if cfg.encoder else HookedModel)(cfg)
