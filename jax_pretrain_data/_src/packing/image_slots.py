"""The fields of packed rows that hold images. The images stay as they are stored until `decode_image`."""

import functools

import numpy as np

from jax_pretrain_data._src.data.documents import Tokens
from jax_pretrain_data._src.errors import DataError
from jax_pretrain_data._src.kernels.image_marks import PIECE, write_image_indices
from jax_pretrain_data._src.packing.plan import Cutter, Segments
from jax_pretrain_data._src.spec import IMAGE_MARKS, IMAGE_OWNERS, RAW, Batch, standard

FIELDS = standard("image_mask", "image_indices", IMAGE_OWNERS) | {"image": RAW}  # which holds a list

_CHANGED = (
    "has other images than when it was measured. If the data has changed, run once with `cache: rebuild`."
)


def clear_images(slots: np.ndarray, out: Batch) -> None:
    for name, field in FIELDS.items():
        out[name][slots] = field.fill


def write_images(
    plan: Cutter, segments: Segments, tokens: Tokens, lengths: np.ndarray, slots: np.ndarray, out: Batch
) -> None:
    keys, documents = plan.context.reading.image_tokens, plan.documents
    assert keys and plan.max_images
    found = np.full((len(slots), plan.max_images, 3), -1)
    marks = tokens.per_token[IMAGE_MARKS]
    layout = tokens.bounds, lengths, segments.bounds, slots
    if not write_image_indices(marks, *layout, keys.count, out["image_indices"], found):
        raise DataError(f"Source {plan.context.name!r} {_CHANGED}")
    used = found[:, :, PIECE] >= 0
    if tokens.excluded is not None:  # Their slots stay empty, so that no other image moves.
        used &= ~np.isin(found[:, :, PIECE], tokens.excluded)
    out["image_mask"][slots] = used
    for slot in slots.tolist():
        out["image"][slot], out[IMAGE_OWNERS][slot] = [None] * plan.max_images, [None] * plan.max_images
    pieces, segment_ids, numbers = found[used].T
    records = segments.pieces.records[pieces]
    distinct = np.unique(records)
    stored = dict(zip(distinct.tolist(), documents.attached("images", distinct), strict=True))
    rows, places = used.nonzero()
    images = np.stack([slots[rows], places, records, numbers, segment_ids], axis=1)
    for slot, place, record, number, segment_id in images.tolist():
        if number >= len(stored[record]):
            raise DataError(f"{documents.locate(record)}: it {_CHANGED}")
        out["image"][slot][place] = stored[record][number]
        out[IMAGE_OWNERS][slot][place] = segment_id, functools.partial(documents.locate, record)
