"""Paragraphs as bytes, with the top 8 logits of a teacher that has counted which byte follows which."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from samples.text import paragraphs

_TOP = 8


def write(folder: Path) -> None:
    documents = [np.frombuffer(text.encode(), np.uint8) for text in paragraphs()]
    ids, counts = np.concatenate(documents), np.full((256, 256), 0.01)
    np.add.at(counts, (ids[:-1], ids[1:]), 1)
    top = np.argsort(-counts, kind="stable")[:, :_TOP]
    logits = np.log(np.take_along_axis(counts, top, 1)).astype(np.float16)
    bounds = np.cumsum([0, *map(len, documents)])

    def lists(values: np.ndarray) -> pa.Array:
        flat = pa.array(values.reshape(-1))
        return pa.ListArray.from_arrays(
            bounds, pa.FixedSizeListArray.from_arrays(flat, _TOP) if values.ndim > 1 else flat
        )

    columns = {"input_ids": ids, "teacher_ids": top[ids], "teacher_logits": logits[ids]}
    table = pa.table({name: lists(values) for name, values in columns.items()})
    pyarrow.parquet.write_table(table, folder / "taught.parquet")
