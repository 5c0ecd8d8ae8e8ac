"""One module for each transform. `kind: some_name` is the class `SomeName` here."""

from jax_pretrain_data._src.transforms.augment_image import AugmentImage
from jax_pretrain_data._src.transforms.convention import Convention
from jax_pretrain_data._src.transforms.count_bytes import CountBytes
from jax_pretrain_data._src.transforms.decode_image import DecodeImage
from jax_pretrain_data._src.transforms.fill_in_middle import FillInMiddle
from jax_pretrain_data._src.transforms.mask_tokens import MaskTokens
from jax_pretrain_data._src.transforms.next_token import NextToken
from jax_pretrain_data._src.transforms.normalize_image import NormalizeImage
from jax_pretrain_data._src.transforms.patch_image import PatchImage
from jax_pretrain_data._src.transforms.sequence_layout import SequenceLayout
from jax_pretrain_data._src.transforms.tokenize_text import TokenizeText

__all__ = [
    "AugmentImage",
    "Convention",
    "CountBytes",
    "DecodeImage",
    "FillInMiddle",
    "MaskTokens",
    "NextToken",
    "NormalizeImage",
    "PatchImage",
    "SequenceLayout",
    "TokenizeText",
]

for _name in __all__:  # Subclasses inherit the name, and so make the same random choices.
    globals()[_name].stored_name = _name
