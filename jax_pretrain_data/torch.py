"""The PyTorch adapter. It needs the `torch` extra."""

from jax_pretrain_data._src.integrations.torch import TorchLoader

__all__ = ["TorchLoader"]
