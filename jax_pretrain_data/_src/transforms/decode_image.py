"""`kind: decode_image`: fetches, decodes, crops and resizes a batch's images.

The crop is chosen from the header alone, so that the decoder can skip the rows and the detail that it does
not need. Flips and the EXIF orientation are folded into the crop's box, and cost nothing.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from jax_pretrain_data._src.core.errors import BadContent, ConfigError
from jax_pretrain_data._src.core.options import Fraction, Positive
from jax_pretrain_data._src.core.spec import (
    FOLLOWING,
    IGNORE,
    IMAGE_OWNERS,
    LABELS,
    LOCATIONS,
    Axis,
    Batch,
    Spec,
    standard,
)
from jax_pretrain_data._src.corpus.image_paths import MissingImage, stored_image
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.transforms.base import Bound, RandomMapTransform, TransformContext, location_of
from jax_pretrain_data._src.transforms.image import boxes, resample, slots
from jax_pretrain_data._src.transforms.image.boxes import Box
from jax_pretrain_data._src.transforms.image.decoding import open_picture
from jax_pretrain_data._src.transforms.image.pictures import Picture, ValueRange

Side = Annotated[int, pydantic.Field(gt=0, le=2**14)]
Share = Annotated[float, pydantic.Field(ge=1e-6, le=1)]
Ratio = Annotated[float, pydantic.Field(ge=1e-3, le=1e3)]
Crop = Literal["random", "center", "stretch", "pad"]

_DRAWS = 3 + boxes.RANDOM_BOX_DRAWS  # for each image
_ROWS_JUDGED = 32
_DARK_IMAGES = (
    "its image has more than 8 bits but uses under a quarter of their range, as most such images of its "
    "source do, so it would come out almost blank. Set decode_image's value_range, such as [0, 4095] or auto."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeImage(RandomMapTransform):
    """Turns the column `image` into `images`, uint8 `[height, width, 3]`: decoded, cropped and resized.

    Packed conversations get `[max_images, height, width, 3]`.

    Attributes:
        size: The side of the result, or its `[height, width]`.
        crop: `random` for training; `center`; or, to keep all of the image, `stretch` or `pad`. By default
            `random`, but `stretch` for conversations, whose text may speak of any part or side.
        crop_fraction: How much of the shorter side `center` keeps.
        scale: The range of a `random` crop's share of the area.
        ratio: The range of a `random` crop's width over its height.
        horizontal_flip: The chance of mirroring left and right: by default 0.5 for `random`, else 0.
        vertical_flip: The chance of mirroring top and bottom.
        interpolation: `random` picks bilinear or bicubic for each image. All but `nearest` are antialiased.
        exif_orientation: Whether to turn images upright, as their EXIF data says.
        max_pixels: A larger image is a bad record, and is never decoded.
        value_range: The stored values that become 0 and 255, or `auto` for each image's own extremes.
    """

    size: Side | tuple[Side, Side]
    crop: Crop | None = None
    crop_fraction: Share = 0.875
    scale: tuple[Share, Share] = (0.08, 1.0)
    ratio: tuple[Ratio, Ratio] = (3 / 4, 4 / 3)
    horizontal_flip: Fraction | None = None
    vertical_flip: Fraction = 0.0
    interpolation: Literal["bicubic", "bilinear", "nearest", "random"] = "bicubic"
    exif_orientation: bool = True
    max_pixels: Positive = 80_000_000
    value_range: ValueRange | None = None

    raw_columns = ("image",)

    def _validate(self) -> None:
        for key, (low, high) in (("scale", self.scale), ("ratio", self.ratio)):
            if low > high:
                raise ConfigError(f"{key}: {[low, high]} is an empty range. Give the lower bound first.")
        if isinstance(self.value_range, tuple) and not 0 < self.value_range[1] - self.value_range[0] < 1e300:
            raise ConfigError(
                f"value_range: got {list(self.value_range)}, but it must be [low, high] with low first, "
                "such as [0, 4095], or auto."
            )

    @property
    def _shape(self) -> tuple[int, int]:
        return self.size if isinstance(self.size, tuple) else (self.size, self.size)

    def bind(self, spec: Spec, context: TransformContext) -> Bound:
        if "segment_ids" in spec and LOCATIONS not in spec and context.in_loader:
            fix = (
                "Remove `packing`, which keeps only tokens, and turn captions into tokens with "
                "tokenize_text. For conversations, set image_tokens."
            )
        else:
            fix = "Name the source's column with `columns: {image: its_name}`."
        spec.require("image", fix=fix)
        is_packed = IMAGE_OWNERS in spec
        crop = self.crop or ("stretch" if is_packed else "random")
        axes: tuple[Axis, ...] = ("image", *self._shape, 3) if is_packed else (*self._shape, 3)
        after = spec.without("image", IMAGE_OWNERS).with_fields(standard(images=axes))
        shape, slot_count = after.shape("images"), (spec.max_images or 1) if is_packed else 1

        def fetch(value: Any) -> Any:
            try:
                return stored_image(value, context.files)
            except BadContent as problem:
                return problem
            except MissingImage as error:
                if is_packed:
                    return BadContent(str(error))
                raise

        def stored_in(batch: Batch) -> tuple[list[list[int]], list[Any]]:
            """The rows and slots that have an image, and those images as they are stored."""
            places = np.argwhere(slots.in_use(batch) if is_packed else batch["row_mask"][:, None]).tolist()
            stored = [batch["image"][row][slot] if is_packed else batch["image"][row] for row, slot in places]
            return places, context.files.map(fetch, stored)

        @functools.cache
        def is_mostly_dark(source: int) -> bool:
            """Judged by a fixed sample, so that no run ends because it met one picture of the night."""
            if context.first_rows is None:
                return True
            verdicts = list(map(self._is_dark, stored_in(context.first_rows(source, _ROWS_JUDGED))[1]))
            return verdicts.count(True) > verdicts.count(False)

        def decode(batch: Batch) -> Batch:
            size = len(batch["row_mask"]), slot_count
            images = buffers.empty((*size, *self._shape, 3), np.uint8)
            numbers = context.uniform(batch, slot_count * _DRAWS).reshape(*size, _DRAWS).tolist()
            sources = batch["source_ids"].tolist() if context.in_loader else [0] * len(images)
            for (row, slot), value in zip(*stored_in(batch), strict=True):
                try:
                    if isinstance(value, BadContent):
                        raise value
                    picture = open_picture(value, self.value_range)
                    self._decode(picture, crop, numbers[row][slot], images[row, slot])
                except BadContent as problem:
                    if is_packed:
                        _reject_conversation(spec, batch, row, slot, problem, context)
                    else:
                        context.reject(batch, row, problem)
                    continue
                if picture.is_dark and is_mostly_dark(sources[row]):
                    where = batch[IMAGE_OWNERS][row][slot][1]() if is_packed else location_of(batch, row)
                    context.checks.report("dark_images", f"{where}: {_DARK_IMAGES}")
            images[~(slots.in_use(batch) if is_packed else batch["row_mask"])] = 0
            return {"images": images.reshape(len(images), *shape)}

        def grey(batch: Batch) -> Batch:
            return {"images": np.full((len(batch["image"]), *shape), 128, np.uint8)}

        return Bound(after, decode, warmup=grey)

    def _is_dark(self, stored: Any) -> bool | None:
        """Whether an image uses little of its range. None unless it is deep and can be decoded."""
        with contextlib.suppress(BadContent):
            if not isinstance(stored, BadContent):
                picture = open_picture(stored)
                self._decode(picture, "stretch", [0.0] * _DRAWS, np.empty((1, 1, 3), np.uint8))
                return picture.is_dark
        return None

    def _decode(self, picture: Picture, crop: Crop, numbers: Sequence[float], out: np.ndarray) -> None:
        if not 0 < picture.height * picture.width <= self.max_pixels:
            raise BadContent(
                f"the image has {picture.width:,} x {picture.height:,} pixels, but must have from 1 to "
                f"{self.max_pixels:,}. Shrink it, or raise decode_image's max_pixels."
            )
        orientation = picture.orientation()
        orientation = orientation if self.exif_orientation else 1
        stored, transposed = (picture.height, picture.width), boxes.transposes(orientation)
        height, width = stored[::-1] if transposed else stored
        box = boxes.as_stored(self._box(crop, height, width, numbers), orientation, *stored)
        if crop == "pad":
            out[:] = 0
            out = out[boxes.fitted(height, width, self._shape)]
        as_stored = out.swapaxes(0, 1) if transposed else out
        target = as_stored if as_stored.flags.c_contiguous else np.empty(as_stored.shape, np.uint8)
        interpolation = resample.chosen_filter(self.interpolation, numbers[2])
        shrink = min(abs(box.bottom - box.top) / len(target), abs(box.right - box.left) / target.shape[1])
        shrink = 1 if interpolation == resample.NEAREST else shrink  # It must not average, even in decoding.
        pixels, reduction = picture.pixels(shrink, math.ceil(max(box.top, box.bottom)))
        resample.resize(pixels, Box(*(edge / reduction for edge in box)), interpolation, target)
        if target is not as_stored:
            as_stored[:] = target

    def _box(self, crop: Crop, height: int, width: int, numbers: Sequence[float]) -> Box:
        """The part of the upright image to keep."""
        if crop == "random":
            box = boxes.random_box(height, width, self.scale, self.ratio, numbers[3:])
        elif crop == "center":
            box = boxes.center_box(height, width, self._shape, self.crop_fraction)
        else:
            box = Box(0, 0, height, width)
        usual_flip = 0.5 if crop == "random" else 0.0
        flip = usual_flip if self.horizontal_flip is None else self.horizontal_flip
        return box.mirrored(horizontally=numbers[0] < flip, vertically=numbers[1] < self.vertical_flip)


def _reject_conversation(
    spec: Spec, batch: Batch, row: int, slot: int, problem: BadContent, context: TransformContext
) -> None:
    """Reports a bad image, and leaves its conversation untrained. Its tokens stay, and nothing moves."""
    owners = batch[IMAGE_OWNERS][row]
    segment_id, locate = owners[slot]
    context.bad_records.report(locate(), problem)
    batch["image_mask"][row] &= [owner is None or owner[0] != segment_id for owner in owners]
    inside = batch["segment_ids"][row] == segment_id
    for name, field in spec.fields.items():
        if field.cleared and name not in ("segment_ids", "positions"):
            if field.axes[:1] == ("token",):
                batch[name][row, inside] = field.fill
            elif field.axes[:1] == ("segment",):
                batch[name][row, segment_id - 1] = field.fill
    if FOLLOWING in spec:  # `next_token` has yet to run.
        batch[LABELS][row, inside] = IGNORE
        if segment_id == np.max(batch["segment_ids"][row]):
            batch[FOLLOWING][row] = IGNORE
