"""The input pipeline for JAX pre-training: the same batches on any number of hosts, with instant resume."""

from jax_pretrain_data import attention, ext, sources, transforms
from jax_pretrain_data._src.core.errors import ConfigError, DataError
from jax_pretrain_data._src.integrations.attention import attention_mask
from jax_pretrain_data._src.loader.config import read_config
from jax_pretrain_data._src.loader.dataset import Batches, Loader
from jax_pretrain_data._src.loader.iterator import LoaderIterator
from jax_pretrain_data._src.loader.settings import MicroBatch
from jax_pretrain_data._src.order.schedule import Stage
from jax_pretrain_data._src.packing.rows import Span
from jax_pretrain_data._src.sources.keys import Packing
from jax_pretrain_data._src.storage.settings import Storage
from jax_pretrain_data._src.text.options import ImageTokens, Tokenizer

__all__ = [
    "Batches",
    "ConfigError",
    "DataError",
    "ImageTokens",
    "Loader",
    "LoaderIterator",
    "MicroBatch",
    "Packing",
    "Span",
    "Stage",
    "Storage",
    "Tokenizer",
    "attention",
    "attention_mask",
    "ext",
    "read_config",
    "sources",
    "transforms",
]
