"""A teacher's top 128 logits for each token, as float16 with their int32 ids, from the token cache. The 600
documents have about 700 tokens each, and a batch has 8 rows of 2,048 with all five token fields.

The reference copies as many bytes as the two arrays of a batch have, from random places in a corpus that is
held in memory, with NumPy on one thread.
"""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from benchmarks.corpora import VOCABULARY, document_lengths, written
from benchmarks.tasks import Figure, Rate, Size, Task
from benchmarks.timing import repeated

DOCUMENTS, TOP, ROWS, LENGTH = 600, 128, 8, 2048
_ROW_BYTES = LENGTH * TOP * 6


def tasks(data: Path, size: Size) -> list[Task]:
    lengths = document_lengths(max(40, size.of(DOCUMENTS)))
    path = written(data / f"taught-{len(lengths)}", lambda folder: _write(folder / "0.parquet", lengths))
    source = {"format": "arrow", "path": path, "keep_columns": ["teacher_ids", "teacher_logits"]}
    config = {"sources": {"taught": source}, "transforms": [{"kind": "next_token"}], "batch_size": ROWS}
    copying = Rate(
        "carrying.copy_rate", {"size": int(lengths.sum()) * TOP * 6}, "Copying their bytes", target=0.5
    )

    def task(packing: dict[str, str]) -> Task:
        own = config | {"packing": {"length": LENGTH, **packing}}
        ours = Rate(
            "loaders.steady_rate", {"config": own, "per_batch": ROWS * _ROW_BYTES / 1e9, "on_device": True}
        )
        return Task(f"Top-{TOP} logits, {packing['method']}", "GB/s", ours, references=[copying])

    return [task({"method": "concat"}), task({"method": "best_fit", "overlong": "split"})]


def figures(data: Path, size: Size) -> Iterator[Figure]:
    yield from ()


def _write(path: Path, lengths: np.ndarray) -> None:
    random, tokens, bounds = np.random.default_rng(0), int(lengths.sum()), np.cumsum([0, *lengths])
    columns = {"input_ids": pa.array(random.integers(VOCABULARY, size=tokens, dtype=np.int32))}
    for name, values in {
        "teacher_ids": random.integers(VOCABULARY, size=tokens * TOP, dtype=np.int32),
        "teacher_logits": random.standard_normal(tokens * TOP, np.float32).astype(np.float16),
    }.items():
        columns[name] = pa.FixedSizeListArray.from_arrays(pa.array(values), TOP)
    table = pa.table({name: pa.ListArray.from_arrays(bounds, values) for name, values in columns.items()})
    pyarrow.parquet.write_table(table, path, row_group_size=50, use_dictionary=False)


@functools.cache
def _corpus(size: int) -> np.ndarray:
    return np.ones(size, np.uint8)


def copy_rate(seconds: float, size: int) -> float:
    corpus, batch, random = _corpus(size), np.ones((ROWS, _ROW_BYTES), np.uint8), np.random.default_rng(0)

    def copy_batch() -> float:
        for row, start in zip(batch, random.integers(size - _ROW_BYTES, size=ROWS), strict=True):
            row[:] = corpus[start : start + _ROW_BYTES]
        return batch.nbytes / 1e9

    return repeated(copy_batch, seconds)
