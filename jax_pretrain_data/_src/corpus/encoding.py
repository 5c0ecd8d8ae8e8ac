"""Tokenises a source's records. Under `image_tokens.native`, that first takes their images' headers."""

import itertools
from collections.abc import Sequence
from typing import Any

from jax_pretrain_data._src.core.errors import BadContent, DataError
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.image_paths import ImagePaths, MissingImage, stored_image
from jax_pretrain_data._src.image import jpeg
from jax_pretrain_data._src.image.decoding import upright_size
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.columns import Columns, Record, renamed
from jax_pretrain_data._src.text.encoded import Encoded
from jax_pretrain_data._src.text.images import images_of
from jax_pretrain_data._src.text.records import encode_records

_HEAD_BYTES = 1 << 15  # Most JPEGs' headers end within them.


def encode(
    records: Sequence[Record | BadContent],
    context: Context,
    columns: Columns = None,
    file: File | None = None,
) -> Encoded:
    """The records' tokens. `file` holds the records, unless they come from a Python source."""
    options = context.reading
    if not options.needs_image_sizes:
        return encode_records(records, context.encoder, columns, options)
    paths = ImagePaths(context.image_root, context.files)

    def measure(image: Any) -> Any:
        try:
            return _size_of(paths.rooted_image(image, file) if file else image, context.files)
        except BadContent as problem:
            return problem.with_traceback(None)
        except MissingImage as error:
            # Never masked: a host that lacks the file would plan other rows than one that has it.
            raise DataError(f"{file.path if file else context.name}: {error}") from None

    images = [images_of(renamed(record, columns), columns, options) for record in records]
    measured = iter(context.files.map(measure, list(itertools.chain(*images))))
    sizes = [list(itertools.islice(measured, len(own))) for own in images]
    checked = [
        next((size for size in own if isinstance(size, BadContent)), record)
        for record, own in zip(records, sizes, strict=True)
    ]
    return encode_records(checked, context.encoder, columns, options, sizes)


def _size_of(image: Any, files: FileSystem) -> tuple[int, int]:
    head = stored_image(image, files, _HEAD_BYTES)
    # Other formats may store their orientation anywhere.
    is_too_short = isinstance(head, bytes) and len(head) == _HEAD_BYTES and not jpeg.read_header(head)
    return upright_size(stored_image(image, files) if is_too_short else head)
