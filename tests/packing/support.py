"""Loaders of records that are written to a file first."""

import json

import pyarrow
import pyarrow.parquet

from tests.support import causal_loader
from tests.text.support import PLAIN

BYTES = {"path": "bytes", "chat_template": PLAIN}


def stored(folder, records, name="data.jsonl", **keys):
    """The keys of a source with these records."""
    path = folder / name
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        return {"format": "arrow", "path": str(path), **keys}
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return {"format": "json", "path": str(path), **keys}


def loader_of(source, length, method="best_fit", *, others=None, **keys):
    keys = {"tokenizer": BYTES, "epochs": 1, "shuffle": False, **keys}
    return causal_loader({"data": source, **(others or {})}, length, method, **keys)


def marked(batch, row, segment):
    """The text of a segment of bytes, with «trained» runs marked."""
    inside = batch["segment_ids"][row] == segment
    trained = [False, *(batch["loss_weights"][row][inside][:-1] > 0).tolist()]
    names = {256: "$", 257: "^", 258: "#"}
    letters = (names.get(token) or chr(token) for token in batch["input_ids"][row][inside].tolist())
    return "".join(f"«{one}»" if is_on else one for one, is_on in zip(letters, trained, strict=True)).replace(
        "»«", ""
    )
