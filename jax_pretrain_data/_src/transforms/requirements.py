"""What several transforms ask of the rows that reach them."""

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.spec import Spec


def require_tokens(
    spec: Spec, *names: str, fix: str = "Set `packing`; method none keeps a record a row."
) -> None:
    """These fields must hold one value for each token."""
    spec.require(*names, fix=fix)
    if not spec.length or any(spec.fields[name].axes != ("token",) for name in names):
        shapes = {name: spec.shape(name) for name in names}
        raise ConfigError(
            "kind: it needs one run of tokens a row, with one value a token and of one length, but rows "
            f"have {shapes}. {fix}"
        )


def require_text_order(spec: Spec, kind: str) -> None:
    if spec.layout:
        raise ConfigError(
            f"kind: {kind} works on tokens in their natural order. Move it before sequence_layout."
        )


def require_images(spec: Spec) -> None:
    """`images` must be what `decode_image` gives."""
    spec.require("images", fix="Put decode_image before it.")
    dtype, shape = np.dtype(spec.fields["images"].dtype), spec.shape("images")
    sides = [axis for axis in spec.fields["images"].axes if axis != "image"]
    if dtype != np.uint8 or len(sides) != 3 or shape[-1] != 3 or 0 in shape:
        raise ConfigError(
            f"kind: it needs images as uint8[height, width, 3], but they are {dtype}{list(shape)}. "
            "Put decode_image before it."
        )
