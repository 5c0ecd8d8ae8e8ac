"""The input pipeline for JAX pre-training: the same batches on any number of hosts, with instant resume.

Each name is imported when it is first used, so that the command line can give help without importing JAX.
"""

import importlib
import typing

_HOMES = {
    "Batches": "loader.dataset",
    "ConfigError": "core.errors",
    "DataError": "core.errors",
    "ImageTokens": "text.options",
    "Loader": "loader.dataset",
    "LoaderIterator": "loader.iterator",
    "MicroBatch": "loader.settings",
    "Packing": "sources.keys",
    "Span": "packing.rows",
    "Stage": "order.schedule",
    "Storage": "storage.settings",
    "Tokenizer": "text.options",
    "attention_mask": "integrations.attention",
    "read_config": "loader.config",
}

if typing.TYPE_CHECKING:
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
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name not in _HOMES:
            return importlib.import_module(f"{__name__}.{name}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}._src.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]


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
