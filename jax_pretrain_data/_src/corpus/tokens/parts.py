"""Tokenises a large file in parts, and joins them into the entry that one pass would give."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.corpus.shards import Chunk, Shard
from jax_pretrain_data._src.derived import Entry, EntryWriter
from jax_pretrain_data._src.text.columns import Columns
from jax_pretrain_data._src.text.encoded import Encoded
from jax_pretrain_data._src.text.reading import Reading


def write_part(part: Shard, chunks: Iterator[tuple[Chunk, Encoded]], writer: EntryWriter) -> dict[str, Any]:
    """Its lines count from its own start, since those before it are not known yet."""
    tokens = 0
    writer.append("sizes", np.zeros(0, np.int64))
    for chunk, encoded in chunks:
        stored = _to_bytes(encoded._asdict() | {"lines": np.array(chunk.lines or (), np.int64)})
        writer.write(stored)
        writer.append("sizes", np.array([len(stored)]))
        tokens += len(encoded.ids)
    return {"lines": part._line_count, "tokens": tokens}


class JoinedParts(Shard):
    """A file's records, as its parts have encoded them."""

    def __init__(self, shard: Shard, parts: Sequence[Entry]) -> None:
        super().__init__(shard.file)
        self._parts = parts

    def scan(self) -> Iterator[Any]:
        raise TypeError("Only the tokens of these records are kept.")

    def _chunks_to_tokenise(self, columns: Columns, reading: Reading) -> Iterator[Chunk]:
        lines_before = 0
        for number, entry in enumerate(self._parts):
            bounds = running_total(entry.array("sizes"))
            for chunk in range(len(bounds) - 1):
                start, stop = bounds[chunk : chunk + 1], bounds[chunk + 1 : chunk + 2]
                fields = _from_bytes(entry.read_ranges(start, stop - start).tobytes())
                lines = (fields.pop("lines") + lines_before).tolist()
                fields["bad"] = {int(place): BadContent(problem) for place, problem in fields["bad"].items()}
                yield Chunk(Encoded(**fields), self.file.size * number // len(self._parts), lines)
            lines_before += entry.notes["lines"]


_ARRAY = "\0array"  # the key of an object that stands for the next array


def _to_bytes(fields: Mapping[str, Any]) -> bytes:
    """A line of JSON, and then its arrays in NumPy's format."""
    arrays = io.BytesIO()

    def replace(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            np.save(arrays, value, allow_pickle=False)
            return {_ARRAY: True}
        return str(value) if isinstance(value, BadContent) else dict(value)

    return json.dumps(fields, default=replace).encode() + b"\n" + arrays.getvalue()


def _from_bytes(stored: bytes) -> dict[str, Any]:
    stream = io.BytesIO(stored)
    return json.loads(
        stream.readline(), object_hook=lambda value: np.load(stream) if _ARRAY in value else value
    )
