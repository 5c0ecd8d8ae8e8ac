"""Writes records in each format that has columns. A writer takes the file's path and the records."""

import csv
import io
import json
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
from tensorflow_datasets.proto import tf_example_pb2

import jax_pretrain_data as jpd
from tests.formats.toy_tfds import frame

Records = list[dict[str, Any]]


def write_jsonl(path: Path, records: Records) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_parquet(path: Path, records: Records) -> None:
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, row_group_size=7)


def write_feather(path: Path, records: Records) -> None:
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(records), path, chunksize=11)


def write_csv(path: Path, records: Records) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)


def write_tar(path: Path, records: Records) -> None:
    with tarfile.open(path, "w") as archive:
        for number, record in enumerate(records):
            members = {"txt": record["text"].encode(), "json": b'{"score": %d}' % record["score"]}
            members |= {"jpg": record["image"]} if "image" in record else {}
            for extension, content in members.items():
                header = tarfile.TarInfo(f"{number:04}.{extension}")
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))


def write_tfrecord(path: Path, records: Records) -> None:
    with path.open("wb") as file:
        for record in records:
            example = tf_example_pb2.Example()
            for name, value in record.items():
                feature = example.features.feature[name]
                if isinstance(value, str | bytes):
                    feature.bytes_list.value.append(value.encode() if isinstance(value, str) else value)
                else:
                    feature.int64_list.value.extend(np.atleast_1d(value).tolist())
            file.write(frame(example.SerializeToString(deterministic=True)))


def write_mds(path: Path, records: Records) -> None:
    """Also adds the shard to the folder's `index.json`."""
    names = sorted(records[0])
    encodings = ["bytes" if isinstance(records[0][name], bytes) else "json" for name in names]
    entry = {"format": "mds", "version": 2, "compression": None, "hashes": [], "size_limit": None}
    entry |= {"column_names": names, "column_encodings": encodings, "column_sizes": [None] * len(names)}
    parts = [json.dumps(entry, sort_keys=True).encode()]
    for record in records:
        values = [record[name] for name in names]
        cells = [value if isinstance(value, bytes) else json.dumps(value).encode() for value in values]
        parts.append(np.array([*map(len, cells)], "<u4").tobytes() + b"".join(cells))
    offsets = 4 * (len(records) + 2) + np.cumsum([*map(len, parts)])
    size = path.write_bytes(np.array([len(records), *offsets], "<u4").tobytes() + b"".join(parts))
    stored = {"basename": path.name, "bytes": size, "hashes": {}}
    index = path.with_name("index.json")
    shards = json.loads(index.read_text())["shards"] if index.exists() else []
    shards.append(entry | {"samples": len(records), "raw_data": stored, "zip_data": None})
    index.write_text(json.dumps({"version": 2, "shards": shards}))


# For each extension, its `format` and its writer.
BY_EXTENSION = {
    "jsonl": ("json", write_jsonl),
    "parquet": ("arrow", write_parquet),
    "feather": ("arrow", write_feather),
    "lmdb": ("lmdb", jpd.sources.Lmdb.write),
    "mds": ("mds", write_mds),
    "csv": ("csv", write_csv),
    "tar": ("webdataset", write_tar),
    "tfrecord": ("tf_example", write_tfrecord),
}
