"""The names in `jax_pretrain_data.ext` that serve transforms.

Our transforms import them from here, since the public module imports this package.
"""

from jax_pretrain_data._src.core.errors import BadContent, ConfigError, quoted
from jax_pretrain_data._src.core.spec import Field, Spec
from jax_pretrain_data._src.corpus.preprocess import RecordTransform
from jax_pretrain_data._src.text.tokenizing import Spliced, Vocabulary
from jax_pretrain_data._src.transforms.base import BatchTransform, Bound, TransformContext

__all__ = [
    "BadContent",
    "BatchTransform",
    "Bound",
    "ConfigError",
    "Field",
    "RecordTransform",
    "Spec",
    "Spliced",
    "TransformContext",
    "Vocabulary",
    "quoted",
]
