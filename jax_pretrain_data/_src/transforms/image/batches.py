"""Fetches, decodes and resizes the images of a batch, on all cores. A transform only says what to cut.

Python is several times slower between two decodings, which empty the processor's cache, and it holds the GIL.
So all that concerns a batch's ordinary JPEGs is worked out beforehand, in kernels, from their headers. Any
other image is opened as a `Picture` in the thread that decodes it, and so is a JPEG that the decoder refuses.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel
from jax_pretrain_data._src.core.cores import in_shares
from jax_pretrain_data._src.core.errors import BadContent, ConfigError
from jax_pretrain_data._src.core.options import Positive
from jax_pretrain_data._src.core.spec import FOLLOWING, IGNORE, IMAGE_OWNERS, LABELS, LOCATIONS, Batch, Spec
from jax_pretrain_data._src.corpus.image_paths import MissingImage, stored_image
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.transforms.base import RandomMapTransform, TransformContext, location_of
from jax_pretrain_data._src.transforms.image import boxes, jpeg, resample
from jax_pretrain_data._src.transforms.image.decoding import open_picture
from jax_pretrain_data._src.transforms.image.pictures import Picture, ValueRange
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
        exif_orientation: Whether to turn images upright, as their EXIF data says.
        max_pixels: A larger image is a bad record, and is never decoded.
        value_range: The stored values that become 0 and 255, or `auto` for each image's own extremes.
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


class _JpegJob(NamedTuple):
    request: list[int]  # the fields of a `jpeg.Request`
    box: list[float]  # in the pixels that the request gives
    filter: int
    out: np.ndarray
    is_transposed: bool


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
        jobs = self._plan_jpegs(stored, plan)
        problems: dict[int, BadContent | None] = {}  # None for a dark image

        def decode_share(slots: Sequence[int]) -> None:
            sizes = [(*jobs[slot].request[:2], len(stored[slot])) for slot in slots if slot in jobs]
            pixels = buffers.empty(
                (max([4 * rows * columns for rows, columns, _ in sizes] or [0]),), np.uint8
            )
            spare = buffers.empty((max([size for _, _, size in sizes] or [0]),), np.uint8)
            for slot in slots:
                try:
                    if slot in jobs and _run(jobs[slot], stored[slot], pixels, spare):
                        out, is_dark = jobs[slot].out, None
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

    def _plan_jpegs(self, stored: dict[int, Any], plan: Plan) -> dict[int, _JpegJob]:
        """A job for the slot of each ordinary JPEG."""
        options = self._options
        files = [slot for slot, value in stored.items() if type(value) is bytes and not options.value_range]
        headers = np.array([jpeg.header_fields(stored[slot]) for slot in files], np.int64)
        heights, widths, orientations, channels, _, bits = headers.reshape(-1, len(jpeg.Header._fields)).T
        is_ordinary = (bits == 8) & (channels != 4) & (heights * widths <= options.max_pixels)
        if not is_ordinary.any():
            return {}
        if not options.exif_orientation:
            orientations[:] = 1
        slots, headers = np.array(files)[is_ordinary], headers[is_ordinary]
        sizes, are_transposed = _upright_sizes(headers)
        cuts = plan(slots, sizes)
        shapes = np.array([out.shape for out in cuts.outs])
        requests, edges = _jpeg_requests(headers, cuts.boxes, cuts.filters, shapes)
        fields = requests.tolist(), edges.tolist(), cuts.filters.tolist(), cuts.outs, are_transposed.tolist()
        return dict(zip(slots.tolist(), map(_JpegJob, *fields), strict=True))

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
        (upright,), (interpolation,), (out,) = plan(
            np.array([slot]), np.array([size[:: 1 - 2 * is_transposed]])
        )
        box, shrink, rows = _source(upright, interpolation, out.shape[0], out.shape[1], orientation, *size)
        pixels, reduction = picture.pixels(shrink, rows)
        target = out.swapaxes(0, 1) if is_transposed else out
        resample.resize(
            np.ascontiguousarray(pixels), [edge / reduction for edge in box], interpolation, target
        )
        return out

    def _report(self, batch: Batch, row: int, slot: int, problem: BadContent | None) -> None:
        """Reports a row's bad image, or without a `problem` its dark one."""
        context = self._context
        if problem is None:
            if self._is_mostly_dark(int(batch["source_ids"][row]) if context.in_loader else 0):
                where = batch[IMAGE_OWNERS][row][slot][1]() if self.is_packed else location_of(batch, row)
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


def _run(job: _JpegJob, data: bytes, memory: np.ndarray, spare: np.ndarray) -> bool:
    """Does the job, with `memory` for the decoded pixels. False if the decoder refuses the file."""
    request, box, interpolation, out, is_transposed = job
    pixels = np.ndarray((request[0], request[1], 4), np.uint8, memory)
    if is_decoded := jpeg.decode_into(pixels, data, request, spare):
        resample.resize(pixels, box, interpolation, out.swapaxes(0, 1) if is_transposed else out)
    return is_decoded


@brief_kernel
def _upright_sizes(headers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From JPEGs' headers: each image's height and width, and whether it is stored transposed."""
    sizes, are_transposed = np.empty((len(headers), 2), np.int64), np.empty(len(headers), np.bool_)
    for i in range(len(headers)):
        height, width, orientation = headers[i, :3]
        are_transposed[i] = boxes.transposes(orientation)
        sizes[i, 0], sizes[i, 1] = (width, height) if are_transposed[i] else (height, width)
    return sizes, are_transposed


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
    """What makes `rows` by `columns` of an upright box, in an image that is stored `height` by `width`.

    That is the stored box, how many times smaller the decoder may make it, and how many stored rows it needs.
    """
    box = boxes.as_stored(upright, orientation, height, width)
    if boxes.transposes(orientation):
        rows, columns = columns, rows
    shrink = min(abs(box.bottom - box.top) / rows, abs(box.right - box.left) / columns)
    shrink = 1.0 if interpolation == resample.NEAREST else shrink  # It must not average, even in decoding.
    return box, shrink, math.ceil(max(box.top, box.bottom))


@brief_kernel
def _jpeg_requests(
    headers: np.ndarray, upright: np.ndarray, filters: np.ndarray, shapes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each JPEG, the fields of its `jpeg.Request`, and its box in the pixels that this gives."""
    requests, edges = np.empty((len(headers), 6), np.int64), np.empty((len(headers), 4))
    for i in range(len(headers)):
        height, width, orientation = headers[i, :3]
        box, shrink, rows = _source(
            upright[i], filters[i], shapes[i, 0], shapes[i, 1], orientation, height, width
        )
        request = jpeg.request_fields(headers[i], shrink, rows)
        for field in range(len(request)):
            requests[i, field] = request[field]
        for side in range(len(box)):
            edges[i, side] = box[side] / jpeg.Request(*request).reduction
    return requests, edges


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
