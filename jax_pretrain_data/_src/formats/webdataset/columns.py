"""From the members of one record to its columns."""

import collections
import functools
import gzip
import io
import re
import zlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

from jax_pretrain_data._src.formats import ext, npy

_KEY_AND_COLUMN = re.compile(r"(?!__[^/]*__(?:/|\Z))((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_IMAGES = (
    *("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff"),
    *("ppm", "pgm", "pbm", "jp2", "avif", "img"),
)
_OUR_NAMES = {**dict.fromkeys(_IMAGES, "image"), "txt": "text", "cls": "label"}
_PICKLES = ("pkl", "pickle", "pyd", "pth")
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("txt", "text", "transcript"), lambda data: data.decode().removeprefix("\ufeff")),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), int),
    **dict.fromkeys(("json", "jsn"), ext.load_json),
    "npy": npy.load,
}


def key_and_column(name: str) -> tuple[str, str] | None:
    """A member's name, split at the first dot of its last part, or None if it belongs to no record.

    >>> key_and_column("d.v1/a.left.PNG"), key_and_column("README"), key_and_column("d/._a.jpg")
    (('d.v1/a', 'left.png'), None, None)
    """
    found = _KEY_AND_COLUMN.fullmatch(name)
    return found and (found[1], found[2].lower())


def record_of(
    members: Iterable[tuple[str, bytes]], set_aside: Collection[str]
) -> dict[str, Any] | ext.BadContent:
    """The columns that are `set_aside`, and those of unknown kinds, stay bytes."""
    key, stored, room = "", {}, ext.MAX_RECORD_BYTES
    for name, data in members:
        if not (parts := key_and_column(name)):
            continue
        key, column = parts[0], parts[1].removesuffix(".gz")
        if column in stored:
            return ext.BadContent(f"it has two members named {ext.quoted(name)}. Remove one.")
        if parts[1] in set_aside or column in set_aside or _OUR_NAMES.get(column) in set_aside:
            stored[column] = data
            continue
        try:
            plain = data if column == parts[1] else _gunzipped(data, room)
            stored[column], room = _decoded(column, plain), room - len(plain)
        except ext.BadContent as problem:
            return ext.BadContent(f"its member {ext.quoted(name)}: {problem}")
    return {"key": key} | dict(zip(_names(tuple(stored)), stored.values(), strict=True))


def _gunzipped(data: bytes, limit: int) -> bytes:
    """Of the codecs, WebDataset writes only gzip for a member."""
    try:
        plain = gzip.GzipFile(fileobj=io.BytesIO(data)).read(max(limit, 0) + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ext.BadContent(f"it is not whole gzip data ({error}). Write it again.") from None
    if len(plain) > limit:
        raise ext.BadContent(f"unpacked, the record is over {ext.MAX_RECORD_BYTES >> 20} MiB. Split it.")
    return plain


def _decoded(column: str, data: bytes) -> Any:
    kind = column.rpartition(".")[2]
    if kind in _PICKLES:
        raise ext.BadContent(
            "it is a pickle, and loading that could run code. Store it as .json or .npy, or set it aside "
            f"with `columns: {{unused: {column}}}`."
        )
    try:
        return _DECODERS[kind](data) if kind in _DECODERS else data
    except ValueError as error:
        raise ext.BadContent(
            f"it is not a valid .{kind} file ({str(error)[:200]}). Write it again."
        ) from None


@functools.lru_cache(maxsize=256)
def _names(columns: tuple[str, ...]) -> list[str]:
    """Columns that would share a name, as a photo's and its mask's would, keep their own.

    >>> _names(("jpg", "txt")), _names(("jpg", "png", "cls"))
    (['image', 'text'], ['jpg', 'png', 'label'])
    """
    ours = [_OUR_NAMES.get(column, column) for column in columns]
    counts = collections.Counter(ours)
    return [name if counts[name] == 1 else column for name, column in zip(ours, columns, strict=True)]
