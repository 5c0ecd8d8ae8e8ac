"""Opens an image file with Pillow, which then has read its header."""

import contextlib
import functools
import io
import re
from collections.abc import Iterator
from typing import Any

from jax_pretrain_data._src.core.errors import BadContent, import_extra, quoted
from jax_pretrain_data._src.storage.contents.signatures import pointer_problem
from jax_pretrain_data._src.transforms.image import jpeg, png

# Pillow knows more formats, but for some of them it would start another program on the data.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0")
_BIG_ENDIAN_BIGTIFF = b"MM\0+"
# The entry that declares an AVIF's EXIF data. The orientation is stored apart from that.
_AVIF_EXIF_ENTRY = re.compile(rb"(infe\x02\0\0..{2}\0\0)Exif", re.DOTALL)


def is_tiff(data: bytes | memoryview) -> bool:
    return bytes(data[:4]) in _TIFF_STARTS


@functools.cache
def _pillow() -> tuple[Any, list[str]]:
    module = import_extra("PIL.Image", "image")
    module.init()
    return module, [name for name in _FORMATS if name in module.OPEN]


def identify(data: bytes | memoryview) -> Any:
    """A Pillow image that is not yet decoded. Metadata, however large or damaged, does not stop it."""
    module, formats = _pillow()
    head = bytes(data[:16])
    info: dict[str, str | bytes] = {}
    with as_bad_content():
        if is_tiff(data):
            from jax_pretrain_data._src.transforms.image.tiff import Tiff

            return Tiff(io.BytesIO(data))
        if head.startswith(_BIG_ENDIAN_BIGTIFF):
            raise BadContent("the image is a big-endian BigTIFF, which Pillow does not read. Convert it.")
        if head.startswith(png.START):
            data, info = png.split(data)
        elif head.startswith(jpeg.START):
            data = jpeg.without_metadata(data)
        elif head.startswith(b"ftypavi", 4):
            data = _AVIF_EXIF_ENTRY.sub(rb"\1skip", data, count=1)
        try:
            image = module.open(io.BytesIO(data), formats=formats)
        except module.UnidentifiedImageError:
            raise BadContent(
                pointer_problem(bytes(data[:1024]))
                or f"the image starts with {quoted(head)} and is damaged, or of no known format."
            ) from None
    image.info.update(info)
    return image


@contextlib.contextmanager
def as_bad_content() -> Iterator[None]:
    """Decoders raise errors of many types for a damaged file."""
    try:
        yield
    except (BadContent, MemoryError, ModuleNotFoundError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # a failed read, which says nothing of the image
            raise
        if "out of memory" in str(error).lower():
            raise MemoryError(str(error)) from error
        raise BadContent(f"the image cannot be decoded ({error}). Write it again.") from None
