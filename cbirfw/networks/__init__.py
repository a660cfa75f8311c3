"""Download and inference of pretrained models. Heavy libraries are imported lazily."""

from cbirfw.networks.hub import get_model_download_size
from cbirfw.networks.model import ImageTokens, PretrainedModel, load_model

__all__ = ["ImageTokens", "PretrainedModel", "get_model_download_size", "load_model"]
