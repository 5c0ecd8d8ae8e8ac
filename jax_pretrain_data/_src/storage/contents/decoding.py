"""Text files as people save them: compressed or not, in any Unicode encoding, with any line ends."""

import codecs
import contextlib
import io
from collections.abc import Callable, Iterator
from typing import NamedTuple, TextIO

from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.storage.contents.compression import (
    CannotDecompress,
    cut_off_or_damaged,
    decompressed,
)
from jax_pretrain_data._src.storage.contents.signatures import (
    TEXT_FORMATS,
    format_by_name,
    pointer_problem,
    refuse_other_kind,
)
from jax_pretrain_data._src.storage.file import File

_BYTE_ORDER_MARKS = (  # UTF-32's begins with UTF-16's, so it goes first.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CODECS_WITHOUT_SIGNATURE = (".br", ".deflate", ".snappy", ".lzo", ".lz4")  # the last four as Hadoop has them


class Text(NamedTuple):
    stream: TextIO  # Bytes that are not UTF-8 come through as lone surrogates, for `is_valid` to find.
    stored_bytes_read: Callable[[], int]


def is_valid(text: str) -> bool:
    """Whether `text` is Unicode throughout."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


@contextlib.contextmanager
def open_text(file: File) -> Iterator[Text]:
    """Decodes `file`, going by its first bytes rather than its name."""
    with file.open() as stored:
        try:
            plain = decompressed(stored)
            head = plain.peek(4096)[:4096]
            encoding = next((name for mark, name in _BYTE_ORDER_MARKS if head.startswith(mark)), None)
            if encoding:
                yield Text(io.TextIOWrapper(plain, encoding), stored.tell)
            else:
                _refuse_unless_text(file, head)
                yield Text(io.TextIOWrapper(plain, "utf-8-sig", "surrogateescape"), stored.tell)
        except (CannotDecompress, UnicodeDecodeError) as error:
            raise cut_off_or_damaged(file, error) from None


def _refuse_unless_text(file: File, head: bytes) -> None:
    if problem := pointer_problem(head):
        raise DataError(f"{file.path}: {problem}")
    whole_characters, _ = codecs.utf_8_decode(head, "surrogateescape")
    if b"\0" not in head and is_valid(whole_characters):
        return
    # Without a NUL it may be text in another encoding, whatever its name.
    by_name = [] if b"\0" in head else [format_by_name(file.name) or ""]
    refuse_other_kind(file, *TEXT_FORMATS, *by_name, head=head)
    if file.name.lower().endswith(_CODECS_WITHOUT_SIGNATURE) and head.startswith(file.read(0, 1)):
        raise DataError(
            f"{file.path}: this kind of compression is not read. "
            "Unpack it, or use gzip, Zstandard, xz, bzip2 or the `lz4` command."
        )
    if head.count(0) > len(head) // 8:
        raise DataError(
            f"{file.path}: this is binary data, or UTF-16 without a byte-order mark. Save it as UTF-8."
        )
