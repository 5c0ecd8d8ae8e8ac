"""The bases for formats and transforms of your own. `docs/reference/api.md` lists what is public."""

from jax_pretrain_data._src.formats.ext import *  # noqa: F403
from jax_pretrain_data._src.formats.ext import __all__ as _for_formats
from jax_pretrain_data._src.transforms.ext import *  # noqa: F403
from jax_pretrain_data._src.transforms.ext import __all__ as _for_transforms

__all__ = sorted({*_for_formats, *_for_transforms})
