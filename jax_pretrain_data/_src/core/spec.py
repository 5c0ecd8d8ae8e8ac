"""The spec says what a row holds: each field's type, axes and fill value.

A source declares a spec and each transform derives the next, so a batch's shapes are known before any data is
read. `docs/reference/fields.md` describes the standard fields.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from jax_pretrain_data._src.core.errors import ConfigError

Batch = dict[str, np.ndarray]
Axis = int | Literal["token", "segment", "image"]  # a size, or the name of one that the spec gives
Objective = Literal["causal", "masked"]

IGNORE = -100  # a label that is not trained
SAME_AS_INPUT = -1  # a label that is the token itself
FILLER = -1  # the source of a row that only fills up the last batch

# Fields with a leading underscore carry context from a source to the transforms and never reach the batch.
FOLLOWING = "_following"  # the label after the row's last token, or IGNORE
LABELS = "_labels"  # unshifted labels, IGNORE or SAME_AS_INPUT
ROW_KEYS = "_row_keys"  # a random key of (seed, source, epoch, row)
SEGMENT_KEYS = "_segment_keys"  # at k, the random key of segment k + 1's record; a 0 ends the list
LOCATIONS = "_locations"  # a function that looks up where the row's record is stored, for messages
IMAGE_OWNERS = "_image_owners"  # an `ImageOwner` for each of a packed row's images

# Documents store these for the packer, which puts none of them in a row.
PROMPT_LENGTH, CHOSEN_LENGTH, REJECTED_LENGTH = "_prompt_length", "_chosen_length", "_rejected_length"
IMAGE_COUNT = "_image_count"
IMAGE_MARKS = "_image_marks"  # one for each token: see `text/images.py`
IMAGE_SIZES = "_image_sizes"  # under `native`, an image's `size_code` at its first placeholder, and else 0

IMAGES = "images"  # the name of that attachment, which goes into the hashes of records


class ImageOwner(NamedTuple):
    segment_id: int
    locate: Callable[[], object]  # looks up where the segment's record is stored
    size_code: int  # of the size that the image's placeholders were counted from, or 0 if none was


class Field(NamedTuple):
    """One row's part of a batch's array.

    Attributes:
        dtype: The type of its values.
        axes: A size for each axis. `"token"` is as long as a row, is split by sequence parallelism and is
            reordered by layouts. `"segment"` has a place for each segment that a row can hold, and
            `"image"` for each image.
        fill: The value in a row without data.
        optional: Whether a source without this field can be mixed in. Its rows get `fill`.
        cleared: Whether it gets `fill` again, after the transforms, where `row_mask` is false.
        per_micro_batch: Whether there is one for each micro-batch, and not for each row.
    """

    dtype: npt.DTypeLike
    axes: tuple[Axis, ...] = ()
    fill: Any = 0
    optional: bool = False
    cleared: bool = False
    per_micro_batch: bool = False


RAW = Field(object, (), None)  # a column that a transform has yet to turn into numbers
PER_TOKEN = Field(np.int32, ("token",))

# A size of -1 depends on the settings.
STANDARD = {
    "row_mask": Field(bool, (), False),
    "source_ids": Field(np.int32, (), FILLER),
    "input_ids": PER_TOKEN,
    "segment_ids": Field(np.int32, ("token",), cleared=True),
    "positions": Field(np.int32, ("token",), cleared=True),
    "targets": Field(np.int32, ("token",), cleared=True),
    "loss_weights": Field(np.float32, ("token",), cleared=True),
    "target_bytes": Field(np.int32, ("token",), cleared=True),
    "token_type_ids": Field(np.int32, ("token",), optional=True),
    "next_sentence_labels": Field(np.int32, ("segment",), -1, optional=True, cleared=True),
    "pair_mask": Field(bool, (-1,), False, cleared=True),
    "images": Field(np.uint8, (-1, -1, 3), cleared=True),
    "image_mask": Field(bool, ("image",), False, cleared=True),
    "image_indices": Field(np.int32, ("token",), -1, cleared=True),
    "class_ids": Field(np.int32, optional=True, cleared=True),
    "dataset_ids": Field(np.int32, (), -1),
    "doc_ids": Field(np.int32, (-1,), -1),
    "neighbor_tokens": Field(np.int32, (-1, -1, -1)),
    "neighbor_mask": Field(bool, (-1, -1), False),
    "cu_seqlens": Field(np.int32, (-1,), per_micro_batch=True),
    "max_seqlen": Field(np.int32, per_micro_batch=True),
    "token_indices": Field(np.int32, (-1,), per_micro_batch=True),
    "num_tokens": Field(np.int32, per_micro_batch=True),
    "target_indices": Field(np.int32, (-1,), per_micro_batch=True),
    "target_ids": Field(np.int32, (-1,), per_micro_batch=True),
    "num_targets": Field(np.int32, per_micro_batch=True),
    FOLLOWING: Field(np.int32, (), IGNORE, optional=True),
    LABELS: Field(np.int32, ("token",), SAME_AS_INPUT, optional=True),
    ROW_KEYS: Field(np.uint64),
    SEGMENT_KEYS: Field(np.uint64, ("token",), optional=True),
    LOCATIONS: Field(object, (), None, optional=True),
    IMAGE_OWNERS: RAW,
}
ALWAYS_PRESENT = ("row_mask", "source_ids")


def standard(*names: str, **axes_by_name: tuple[Axis, ...]) -> dict[str, Field]:
    """Standard fields by name, and those whose sizes depend on the settings with their axes."""
    sized = {name: STANDARD[name]._replace(axes=axes) for name, axes in axes_by_name.items()}
    return {name: STANDARD[name] for name in names} | sized


def fill_of(name: str) -> Any:
    """What a record that lacks this field has. A kept column is not a standard field, and has 0."""
    return STANDARD[name].fill if name in STANDARD else 0


def is_private(name: str) -> bool:
    return name.startswith("_")


@dataclasses.dataclass(frozen=True)
class Spec:
    """The fields of a row, and what is known of its tokens.

    Attributes:
        fields: By name.
        length: The size of token axes, if there are tokens.
        max_segments: The size of segment axes; None if a row can hold any number of segments.
        objective: What `targets` are, if that is known.
        layout: The sequence layout that tokens are in, if not in the order of the text.
        inferred: The fields whose axes nobody declared.
        max_images: The size of image axes, if packed rows hold images.
        takes_more_segments: Whether `max_segments` was found from the data, so that another source's may
            replace it.
        max_patches: The most patches of an image, if packed rows hold images at native resolution.

    >>> Spec({"x": Field(np.int32, (3, "token"))}, length=8).shape("x")
    (3, 8)
    """

    fields: Mapping[str, Field]
    length: int | None = None
    max_segments: int | None = 1
    objective: Objective | None = None
    layout: str | None = None
    inferred: frozenset[str] = frozenset()
    max_images: int | None = None
    takes_more_segments: bool = False
    max_patches: int | None = None

    def __contains__(self, name: str) -> bool:
        return name in self.fields

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of one row's part of a field."""
        sizes: dict[Any, Any] = {"token": self.length, "segment": self.max_segments, "image": self.max_images}
        return tuple(sizes.get(axis, axis) for axis in self.fields[name].axes)

    def token_axis(self, name: str) -> int | None:
        """Counted in the batch's array, whose axis 0 runs over rows."""
        axes = self.fields[name].axes
        return 1 + axes.index("token") if "token" in axes else None

    def require(self, *names: str, fix: str = "Put what makes it first.") -> None:
        """A `ConfigError` unless rows have these fields."""
        for name in names:
            if name not in self.fields:
                present = ", ".join(field for field in self.fields if not is_private(field))
                raise ConfigError(f"kind: it needs the field {name!r}, but rows have {present}. {fix}")

    def with_fields(self, fields: Mapping[str, Field]) -> "Spec":
        """A spec with these fields added or replaced."""
        return dataclasses.replace(
            self, fields={**self.fields, **fields}, inferred=self.inferred - fields.keys()
        )

    def without(self, *names: str) -> "Spec":
        """A spec without these fields."""
        fields = {name: field for name, field in self.fields.items() if name not in names}
        return dataclasses.replace(self, fields=fields)

    def resized(self, length: int | None, max_segments: int | None) -> "Spec":
        """A spec for fields of other sizes. Those that it has keep their shapes."""
        sizes: dict[Axis, Any] = {}
        if length != self.length:
            sizes["token"] = self.length
        if max_segments != self.max_segments:
            sizes["segment"] = self.max_segments
        fields = {
            name: field._replace(axes=tuple(sizes.get(axis, axis) for axis in field.axes))
            for name, field in self.fields.items()
        }
        return dataclasses.replace(self, fields=fields, length=length, max_segments=max_segments)

    def _filled(self, rows: int) -> Batch:
        """A batch of rows without data."""
        return {
            name: np.full((rows, *self.shape(name)), field.fill, field.dtype)
            for name, field in self.fields.items()
        }
