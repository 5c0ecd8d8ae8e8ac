"""Fetches, decodes and resizes the images of a batch, on all cores. A transform only says what to cut.

Python would hold the GIL for a tenth of an image's time. So a batch's ordinary JPEGs are planned together
from their headers, and each thread cuts its share of them in one kernel. Any other image is opened as a
`Picture`, and so is a JPEG on which that kernel fails.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.addresses import array_at, holding
from jax_pretrain_data._src.core.compiling import brief_kernel, kernel
from jax_pretrain_data._src.core.cores import in_shares
from jax_pretrain_data._src.core.errors import BadContent, ConfigError
from jax_pretrain_data._src.core.options import Positive
from jax_pretrain_data._src.core.spec import FOLLOWING, IGNORE, IMAGE_OWNERS, LABELS, LOCATIONS, Batch, Spec
from jax_pretrain_data._src.corpus.image_paths import MissingImage, stored_image
from jax_pretrain_data._src.image import boxes, jpeg, libjpeg, resample
from jax_pretrain_data._src.image.decoding import open_picture
from jax_pretrain_data._src.image.pictures import Picture, ValueRange
from jax_pretrain_data._src.transforms.base import RandomMapTransform, TransformContext, location_of
from jax_pretrain_data._src.transforms.image.slots import in_use

_ROWS_JUDGED = 32
_DARK_IMAGES = (
    "its image has more than 8 bits but uses under a quarter of their range, as most such images of its "
    "source do, so it would come out almost blank. Set decode_image's value_range, such as [0, 4095] or auto."
)


class Cuts(NamedTuple):
    """What to make of some images, as they are when upright."""

    boxes: np.ndarray  # float64 [n, 4]: the `Box` to keep of each
    filters: np.ndarray  # int64 [n], such as `resample.BICUBIC`
    outs: Sequence[np.ndarray]  # the uint8 [h, w, 3] arrays to fill


# From some images' slots, int64 [n], and their upright heights and widths, int64 [n, 2]. Any thread calls it.
Plan = Callable[[np.ndarray, np.ndarray], Cuts]
Finish = Callable[[int, np.ndarray], None]  # of a slot and its filled array. It may raise `BadContent`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodingTransform(RandomMapTransform):
    """The keys of a transform that decodes the column `image`.

    Attributes:
        exif_orientation: Whether to turn images upright. TIFF files always are.
        max_pixels: A larger image is a bad record.
        value_range: The stored `[low, high]` that become 0 and 255, or `auto` for each image's extremes.
    """

    exif_orientation: bool = True
    max_pixels: Positive = 80_000_000
    value_range: ValueRange | None = None

    raw_columns = ("image",)

    def _validate(self) -> None:
        if isinstance(self.value_range, tuple) and not 0 < self.value_range[1] - self.value_range[0] < 1e300:
            raise ConfigError(
                f"value_range: got {list(self.value_range)}, but it must be [low, high] with low first, "
                "such as [0, 4095], or auto."
            )


class _Target(NamedTuple):
    """An array to fill, and the contiguous `array` that takes its pixels as they are stored."""

    out: np.ndarray
    is_transposed: bool
    array: np.ndarray

    @classmethod
    def of(cls, out: np.ndarray, is_transposed: bool) -> "_Target":
        if is_transposed or not out.flags.c_contiguous:
            return cls(out, is_transposed, np.empty(out.swapaxes(0, int(is_transposed)).shape, np.uint8))
        return cls(out, False, out)

    def finished(self) -> np.ndarray:
        if self.array is not self.out:
            self.out[:] = self.array.swapaxes(0, int(self.is_transposed))
        return self.out


class _Jpegs(NamedTuple):
    """Some ordinary JPEGs with their cuts, as kernels take them."""

    files: np.ndarray  # int64 [n, 2]: each one's address and size
    headers: np.ndarray  # int64 [n, the fields of a `jpeg.Header`]
    boxes: np.ndarray
    filters: np.ndarray
    targets: np.ndarray  # int64 [n, 3]: the address, height and width of a contiguous array, as it is stored


class BatchDecoder:
    """Decodes the column `image`. Slots are numbered through a batch, with `slot_count` in each row."""

    def __init__(self, options: DecodingTransform, spec: Spec, context: TransformContext) -> None:
        if "segment_ids" in spec and LOCATIONS not in spec and context.in_loader:
            fix = (
                "Remove `packing`, which keeps only tokens, and turn captions into tokens with "
                "tokenize_text. For conversations, set image_tokens."
            )
        else:
            fix = "Name the source's column with `columns: {image: its_name}`."
        spec.require("image", fix=fix)
        self._options, self._spec, self._context = options, spec, context
        self.is_packed = IMAGE_OWNERS in spec
        self.slot_count = (spec.max_images or 1) if self.is_packed else 1
        self._is_source_dark: dict[int, bool] = {}

    def decode(self, batch: Batch, plan: Plan, finish: Finish | None = None) -> np.ndarray:
        """Fills the arrays that `plan` gives, and reports bad images. Returns which slots hold an image."""
        stored = self._fetch(batch)
        jpegs, targets = self._plan_jpegs(stored, plan)
        numbers = {slot: number for number, slot in enumerate(targets)}
        problems: dict[int, BadContent | None] = {}  # None for a dark image

        def decode_share(slots: Sequence[int]) -> None:
            planned = [numbers[slot] for slot in slots if slot in numbers]
            are_cut = iter(_cut_jpegs(*jpegs, np.array(planned)).tolist() if jpegs and planned else ())
            for slot in slots:
                try:
                    if slot in numbers and next(are_cut):
                        out, is_dark = targets[slot].finished(), None
                    else:
                        picture = _open(stored[slot], self._options.value_range)
                        out, is_dark = self._cut(picture, slot, plan), picture.is_dark
                    if finish:
                        finish(slot, out)
                    if is_dark:
                        problems[slot] = None
                except BadContent as problem:
                    problems[slot] = problem

        in_shares(decode_share, list(stored), self._context.threads)
        for slot in sorted(problems):  # So the first error is the same with any number of threads.
            self._report(batch, *divmod(slot, self.slot_count), problems[slot])
        return self._in_use(batch)

    def _in_use(self, batch: Batch) -> np.ndarray:
        return in_use(batch) if self.is_packed else batch["row_mask"][:, None]

    def _fetch(self, batch: Batch) -> dict[int, Any]:
        """Each image by its slot, as it is stored, or else the `BadContent` that says why it is not."""

        def fetch(value: Any) -> Any:
            try:
                return stored_image(value, self._context.files)
            except BadContent as problem:
                return problem
            except MissingImage as error:
                if self.is_packed:
                    return BadContent(str(error))
                raise

        column, count = batch["image"], self.slot_count
        stored = {
            slot: column[slot // count][slot % count] if self.is_packed else column[slot]
            for slot in np.flatnonzero(self._in_use(batch)).tolist()
        }
        others = [slot for slot, value in stored.items() if type(value) is not bytes]
        stored.update(zip(others, self._context.files.map(fetch, map(stored.get, others)), strict=True))
        return stored

    def _plan_jpegs(self, stored: dict[int, Any], plan: Plan) -> tuple[_Jpegs | None, dict[int, _Target]]:
        """The ordinary JPEGs, and in the same order their slots and targets."""
        options = self._options
        slots = [slot for slot, value in stored.items() if type(value) is bytes]
        if not slots or options.value_range or not libjpeg.is_available():
            return None, {}
        headers = np.array([jpeg.header_fields(stored[slot]) for slot in slots])
        header: Any = jpeg.Header(*headers.T)  # Each field is a view of a column.
        if not options.exif_orientation:
            header.orientation[:] = 1
        chosen = np.flatnonzero(header.is_ordinary * (header.height * header.width <= options.max_pixels))
        if not len(chosen):
            return None, {}
        ordinary, headers = np.array(slots)[chosen], headers[chosen]
        are_transposed, sizes = boxes.transposes(header.orientation[chosen]), headers[:, :2]
        cuts = plan(ordinary, np.where(are_transposed[:, None], sizes[:, ::-1], sizes))
        contents = [stored[slot] for slot in ordinary.tolist()]
        targets = list(map(_Target.of, cuts.outs, are_transposed.tolist()))
        files = holding(np.array(list(map(_address_and_size, contents))), contents)
        arrays = holding(np.array([_address_and_shape(target.array) for target in targets]), targets)
        jpegs = _Jpegs(files, headers, cuts.boxes, cuts.filters, arrays)
        return jpegs, dict(zip(ordinary.tolist(), targets, strict=True))

    def _cut(self, picture: Picture, slot: int, plan: Plan) -> np.ndarray:
        """Fills the array that `plan` gives for any picture, and returns it."""
        if not 0 < picture.height * picture.width <= self._options.max_pixels:
            raise BadContent(
                f"the image has {picture.width:,} x {picture.height:,} pixels, but must have from 1 to "
                f"{self._options.max_pixels:,}. Shrink it, or raise decode_image's max_pixels."
            )
        orientation = picture.orientation()
        orientation = orientation if self._options.exif_orientation else 1
        size, is_transposed = (picture.height, picture.width), boxes.transposes(orientation)
        cuts = plan(np.array([slot]), np.array([size[::-1] if is_transposed else size]))
        (upright,), (interpolation,), (out,) = cuts
        target = _Target.of(out, is_transposed)
        height, width, _ = target.array.shape
        box, shrink, rows = _source(upright, interpolation, height, width, orientation, *size)
        pixels, reduction = picture.pixels(shrink, rows)
        resample.resize(pixels, [edge / reduction for edge in box], interpolation, target.array)
        return target.finished()

    def _report(self, batch: Batch, row: int, slot: int, problem: BadContent | None) -> None:
        """Reports a row's bad image, or without a `problem` its dark one."""
        context = self._context
        if problem is None:
            if self._is_mostly_dark(int(batch["source_ids"][row]) if context.in_loader else 0):
                where = batch[IMAGE_OWNERS][row][slot].locate() if self.is_packed else location_of(batch, row)
                context.checks.report("dark_images", f"{where}: {_DARK_IMAGES}")
        elif self.is_packed:
            _reject_conversation(self._spec, batch, row, slot, problem, context)
        else:
            context.reject(batch, row, problem)

    def _is_mostly_dark(self, source: int) -> bool:
        """Judged by a fixed sample, so that no run ends because it met one picture of the night."""
        if self._context.first_rows is None:
            return True
        if source not in self._is_source_dark:
            sample = self._fetch(self._context.first_rows(source, _ROWS_JUDGED))
            verdicts = list(map(self._is_dark, sample.values()))
            self._is_source_dark[source] = verdicts.count(True) > verdicts.count(False)
        return self._is_source_dark[source]

    def _is_dark(self, stored: Any) -> bool | None:
        """Whether an image uses little of its range. None unless it is deep and can be decoded."""

        def one_pixel(slots: np.ndarray, sizes: np.ndarray) -> Cuts:
            whole = np.array([[0, 0, *sizes[0]]], np.float64)
            return Cuts(whole, np.array([resample.BILINEAR]), [np.empty((1, 1, 3), np.uint8)])

        with contextlib.suppress(BadContent):
            self._cut(picture := _open(stored, None), 0, one_pixel)
            return picture.is_dark
        return None


def _open(stored: Any, value_range: ValueRange | None) -> Picture:
    if isinstance(stored, BadContent):
        raise stored
    return open_picture(stored, value_range)


@brief_kernel
def _address_and_size(data: bytes) -> tuple[int, int]:
    return int(np.int64(np.frombuffer(data, np.uint8).ctypes.data)), len(data)


@brief_kernel
def _address_and_shape(target: np.ndarray) -> tuple[int, int, int]:
    return int(np.int64(target.ctypes.data)), target.shape[0], target.shape[1]


@brief_kernel
def _source(
    upright: np.ndarray,
    interpolation: int,
    rows: int,
    columns: int,
    orientation: int,
    height: int,
    width: int,
) -> tuple[boxes.Box, float, int]:
    """Where an upright box is in an image that is stored `height` by `width`, to become `rows` by `columns`.

    That is the stored box, how many times smaller the decoder may make it, and how many stored rows it needs.
    """
    box = boxes.as_stored(upright, orientation, height, width)
    shrink = min(abs(box.bottom - box.top) / rows, abs(box.right - box.left) / columns)
    shrink = 1.0 if interpolation == resample.NEAREST else shrink  # It must not average, even in decoding.
    return box, shrink, math.ceil(max(box.top, box.bottom))


@kernel
def _cut_jpegs(
    files: np.ndarray,
    headers: np.ndarray,
    upright: np.ndarray,
    filters: np.ndarray,
    targets: np.ndarray,
    chosen: np.ndarray,
) -> np.ndarray:
    """Cuts the `chosen` ones of the fields of `_Jpegs`, and says of each whether that succeeded."""
    are_cut, memory = np.zeros(len(chosen), np.bool_), np.empty(0, np.uint8)
    for place, i in enumerate(chosen):
        height, width, orientation, _, height_at = headers[i, :5]
        address, rows, columns = targets[i]
        box, shrink, needed = _source(upright[i], filters[i], rows, columns, orientation, height, width)
        needed, reduction, is_rough = jpeg.detail(height, width, height_at, shrink, needed)
        top, left, bottom, right = [edge / reduction for edge in box]
        shape = -(-needed // reduction), -(-width // reduction), 4
        size = shape[0] * shape[1] * 4
        if len(memory) < size:
            memory = np.empty(size, np.uint8)
        pixels, data = memory[:size].reshape(shape), array_at(files[i, 0], files[i, 1], np.uint8)
        part = int(min(top, bottom)), int(min(left, right)), math.ceil(max(left, right))
        if not libjpeg.decode(data, (height, width), reduction, is_rough, part, height_at > 0, pixels):
            continue
        out = array_at(address, rows * columns * 3, np.uint8).reshape(rows, columns, 3)
        resample.resample(pixels, top, left, bottom, right, filters[i], 1.0, out)
        are_cut[place] = True
    return are_cut


def _reject_conversation(
    spec: Spec, batch: Batch, row: int, slot: int, problem: BadContent, context: TransformContext
) -> None:
    """Reports a bad image, and leaves its conversation untrained. Its tokens stay, and nothing moves."""
    owners = batch[IMAGE_OWNERS][row]
    segment_id, locate, _ = owners[slot]
    context.bad_records.report(locate(), problem)
    batch["image_mask"][row] &= [owner is None or owner.segment_id != segment_id for owner in owners]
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
