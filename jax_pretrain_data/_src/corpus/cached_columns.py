"""The cache entry with a shard's cells. It is apart from the tokens, so that a new `where` is cheap."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.corpus.cells import Cells, Scan
from jax_pretrain_data._src.derived import Cache, Entry, EntryWriter

_NUMBER_TYPES = ("?", "<i8", "<u8", "<f2", "<f4", "<f8")  # Entries hold places in this, or else _JSON.
_JSON = -1


class CachedColumns:
    """Some columns of one shard, as an entry holds them: chunk after chunk, each with every column."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry

    @classmethod
    def of(
        cls,
        scan: Callable[[Sequence[str]], Scan],
        names: Sequence[str],
        key: Any,
        path: str,
        cache: Cache,
    ) -> "CachedColumns":
        """Nothing is read yet. `key` covers all that decides the records."""
        listed = sorted(names)
        cache = getattr(cache, "cache", cache)  # OLD

        def build(writer: EntryWriter) -> dict[str, Any]:
            layout = []
            for columns in scan(listed):
                for codes, values in columns:
                    start, kind = writer.stream_size, _JSON
                    writer.write(codes.astype("<i4"))
                    if isinstance(values, list):
                        writer.write(json.dumps(values).encode())
                    else:
                        kind = list(map(np.dtype, _NUMBER_TYPES)).index(values.dtype)
                        writer.write(values)
                    layout.append((len(codes), start, writer.stream_size - start, kind))
            writer.add("layout", np.array(layout, np.int64).reshape(-1, len(listed), 4))
            return {"names": listed, "records": sum(row[0] for row in layout) // len(listed)}

        return cls(cache.entry("columns", [key, listed], build, of=path))

    def __len__(self) -> int:
        """It builds the entry unless that is stored."""
        return self.entry.notes["records"]

    def read(self, name: str, records: range) -> Iterator[Cells]:
        layout = self.entry.array("layout")[:, self.entry.notes["names"].index(name)]
        firsts = running_total(layout[:, 0]).tolist()
        for first, (count, offset, size, kind) in zip(firsts, layout.tolist(), strict=False):
            if first < records.stop and records.start < first + count:
                stored = self.entry.read_ranges(np.array([offset]), np.array([size]))
                codes = stored[: 4 * count].view("<i4")
                values = stored[4 * count :].tobytes()
                yield Cells(
                    codes[max(0, records.start - first) : records.stop - first],
                    json.loads(values) if kind == _JSON else np.frombuffer(values, _NUMBER_TYPES[kind]),
                )
