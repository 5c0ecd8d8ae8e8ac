"""The images of packed conversations, as an attachment.

In the tokens, an image is a run of *placeholders*. A row has a fixed number of *slots* for images. The model
turns each slot into a run of feature vectors, and `image_indices` says which vector replaces each
placeholder.

The token cache holds no image. So a row reads its records again, and carries their images as they are stored
until they are decoded. The cache does hold each record's number of images, and a *mark* for each token.
A mark is `2 * n + glued`, where n numbers the record's placeholders from 1 and is 0 in text, and `glued` is 1
if a cut before the token would split an image or its framing. Each image has `count` numbers, even if at
native resolution it uses fewer.
"""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.core.spec import (
    IMAGE_COUNT,
    IMAGE_MARKS,
    IMAGE_OWNERS,
    IMAGE_SIZES,
    IMAGES,
    RAW,
    Batch,
    ImageOwner,
    Spec,
    standard,
)
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.image.patches import PATCHES_A_TOKEN
from jax_pretrain_data._src.packing.attachments import RowContents, SizedAttachment

# What `_write_indices` finds of each image in a row. Its number counts within its record.
_PIECE, _SEGMENT_ID, _NUMBER, _FIRST_TOKEN = range(4)

_CHANGED = (
    "has other images than when it was measured. If the data has changed, run once with `cache: rebuild`."
)


@dataclasses.dataclass(frozen=True)
class Images(SizedAttachment):
    """Gives each row `slots` places for images, and points each placeholder at its image's features.

    Attributes:
        slots: `packing.max_images`.
        placeholders: `image_tokens.count`, or 0 without that key.
        is_native: Whether an image may have fewer, as its size decides.
    """

    slots: int
    placeholders: int
    is_native: bool = False

    name = IMAGES
    # A row's "image" is a list, with an entry for each slot.
    fields = standard("image_mask", "image_indices", IMAGE_OWNERS) | {"image": RAW}

    def add_to(self, spec: Spec) -> Spec:
        max_patches = self.placeholders * PATCHES_A_TOKEN if self.is_native else None
        return dataclasses.replace(super().add_to(spec), max_images=self.slots, max_patches=max_patches)

    def most_in_row(self, length: int) -> int:
        return min(self.slots, length // (1 if self.is_native else self.placeholders))

    def counts(self, documents: Documents, records: np.ndarray) -> np.ndarray:
        return documents.record_values(IMAGE_COUNT, records)

    def locate(self, per_token: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The index of each image's first placeholder, and whether a cut may precede each token."""
        marks = per_token[IMAGE_MARKS]
        (places,) = np.nonzero(marks > 1)
        is_first = ((marks[places] >> 1) - 1) % self.placeholders == 0
        return places[is_first], marks & 1 == 0

    def write(self, rows: RowContents, out: Batch) -> None:
        documents, tokens, batch_rows = rows.documents, rows.tokens, rows.slots
        found = np.full((len(batch_rows), self.slots, 4), -1)
        marks, layout = tokens.per_token[IMAGE_MARKS], (tokens.bounds, rows.lengths, rows.segments.bounds)
        if not _write_indices(marks, *layout, batch_rows, self.placeholders, out["image_indices"], found):
            raise DataError(f"Source {rows.source!r} {_CHANGED}")
        used = found[:, :, _PIECE] >= 0
        if tokens.excluded is not None:  # Their slots stay empty, so that no other image moves.
            used &= ~np.isin(found[:, :, _PIECE], tokens.excluded)
        out["image_mask"][batch_rows] = used
        for row in batch_rows.tolist():
            out["image"][row], out[IMAGE_OWNERS][row] = [None] * self.slots, [None] * self.slots
        pieces, segment_ids, numbers, firsts = found[used].T
        sizes = tokens.per_token[IMAGE_SIZES][firsts] if self.is_native else np.zeros_like(firsts)
        records = rows.segments.pieces.records[pieces]
        distinct = np.unique(records)
        stored = dict(zip(distinct.tolist(), documents.attached(self.name, distinct), strict=True))
        owners, slots = used.nonzero()
        images = np.stack([batch_rows[owners], slots, records, numbers, segment_ids, sizes], axis=1)
        for row, slot, record, number, segment_id, size in images.tolist():
            if number >= len(stored[record]):
                raise DataError(f"{documents.locate(record)}: it {_CHANGED}")
            out["image"][row][slot] = stored[record][number]
            out[IMAGE_OWNERS][row][slot] = ImageOwner(
                segment_id, functools.partial(documents.locate, record), size
            )

    def warmup(self, out: Batch) -> None:
        if self.placeholders:
            images = min(self.slots, out["image_indices"].shape[1] // self.placeholders)
            out["image_mask"][:, :images] = True
            out["image_indices"][:, : images * self.placeholders] = np.arange(images * self.placeholders)


@kernel
def _write_indices(
    marks: np.ndarray,
    firsts: np.ndarray,
    lengths: np.ndarray,
    bounds: np.ndarray,
    batch_rows: np.ndarray,
    count: int,
    out: np.ndarray,
    found: np.ndarray,
) -> bool:
    """Writes `image_indices`, and lists each row's images in `found`. False if a row has too many."""
    for row in range(len(batch_rows)):
        target, at, segment_id, image = out[batch_rows[row]], 0, 0, -1
        target[:] = -1
        for segment in range(bounds[row], bounds[row + 1]):
            segment_id += lengths[segment] > 0
            for i in range(lengths[segment]):
                if marks[firsts[segment] + i] > 1:
                    number, within = divmod((marks[firsts[segment] + i] >> 1) - 1, count)
                    if within == 0:
                        image += 1
                        if image == found.shape[1]:
                            return False
                        own = found[row, image]
                        own[_PIECE], own[_SEGMENT_ID], own[_NUMBER] = segment, segment_id, number
                        own[_FIRST_TOKEN] = firsts[segment] + i
                    target[at + i] = image * count + within
            at += lengths[segment]
    return True
