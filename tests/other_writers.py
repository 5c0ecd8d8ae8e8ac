"""Writes tests/data/formats/ with other people's libraries, and saves what their own readers make of it.

Run `python tests/other_writers.py NAME ...` where the libraries that CONTRIBUTING.md lists for those names
are installed. It does not use this package.
"""

import contextlib
import decimal
import gzip
import io
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).resolve().parent / "data" / "formats"
END = 1


def documents():
    """The same random documents go into every format. `END` ends each, and stands nowhere else."""
    random = np.random.default_rng(0)
    return [
        [*random.integers(2, 50_000, size).tolist(), END] for size in [0, 300, *random.integers(1, 40, 22)]
    ]


def as_json(value):
    if isinstance(value, dict):
        return {name: as_json(one) for name, one in value.items()}
    if isinstance(value, list):
        return [as_json(one) for one in value]
    if isinstance(value, bytes):
        return {"hex": value.hex()}
    if isinstance(value, decimal.Decimal):
        return float(value)
    return as_json(np.asarray(value).tolist()) if hasattr(value, "__array_interface__") else value


def _picture(random, mode="RGB"):
    from PIL import Image

    return Image.frombytes(mode, (4, 3), random.bytes(48))


def _encoded(random, kind):
    _picture(random).save(stored := io.BytesIO(), kind)
    return stored.getvalue()


def numpy(folder):
    ids = np.concatenate(documents())
    np.save(folder / "flat.npy", ids.astype(np.uint16))
    np.save(folder / "rows.npy", ids[:160].reshape(10, 16))
    with open(folder / "version_2.npy", "wb") as file:
        np.lib.format.write_array(file, ids.astype(np.int32), version=(2, 0))
    return {path.name: np.atleast_2d(np.load(path)) for path in sorted(folder.iterdir())}


def olmo(folder):
    from olmo_core.data import utils

    read = []
    for number, part in enumerate([documents()[:10], documents()[10:]]):
        path = folder / f"part-0-{number:05}.npy"
        utils.write_array_to_disk(np.concatenate(part).astype(np.uint32), path)
        utils.write_document_indices(path, dtype=np.uint32, eos_token_id=END)
        for start, end in utils.iter_document_indices(path, dtype=np.uint32):
            read.append(np.asarray(utils.load_array_slice(path, start, end, np.uint32)))
    return {"documents": read}


def datatrove(folder):
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer
    from datatrove.utils.dataset import DatatroveFileDataset
    from tokenizers import Tokenizer, models, pre_tokenizers

    read = {}
    for name, size, options in [
        ("narrow", 50_000, {"shuffle_documents": False}),
        ("wide", 70_000, {"save_loss_metadata": True, "seed": 0}),
    ]:
        tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(size)}, "0"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.save("tokenizer.json")
        texts = [" ".join(map(str, ids)) for ids in documents()]
        # The first two tokens, where there are more.
        starts = [re.match(r"\S+ \S+ ", text) for text in texts]
        untrained = [{"no_loss_ranges": [start.span()] if start else []} for start in starts]
        DocumentTokenizer(str(folder / name), "tokenizer.json", **options).run(
            [Document(text, "id", metadata=metadata) for text, metadata in zip(texts, untrained, strict=True)]
        )
        (path,) = (folder / name).glob("*.ds")
        width = 2 if name == "narrow" else 4
        row = DatatroveFileDataset(str(path), path.stat().st_size // width - 1, width, True)[0]
        read[name] = np.split(row["input_ids"].numpy(), np.flatnonzero(row["positions"].numpy() == 0)[1:])
    return read


def mds(folder):
    from streaming import MDSWriter, StreamingDataset
    from streaming.base.util import merge_index

    random, read = np.random.default_rng(0), {}

    def write(name, columns, records, **options):
        with MDSWriter(out=str(folder / name), columns=columns, size_limit=1500, **options) as writer:
            for record in records:
                writer.write(record)

    def ids(dtype, some=slice(None)):
        return [{"tokens": np.array(one, dtype)} for one in documents()[some]]

    for codec in ("zstd:7", "gz", "bz2", "br", "snappy"):
        write(codec[:4], {"tokens": "ndarray:uint16"}, ids(np.uint16), compression=codec, hashes=["sha1"])
    write("arrays", {"tokens": "ndarray:int32"}, ids(np.int32))
    write("untyped", {"tokens": "ndarray"}, ids(np.uint16))
    write("bytes", {"tokens": "bytes"}, [{"tokens": one["tokens"].tobytes()} for one in ids(np.int64)])
    write(
        "fixed",
        {"tokens": "ndarray:uint16:8"},
        [{"tokens": row} for row in random.integers(9, size=(5, 8), dtype="u2")],
    )
    write("merged/0", {"tokens": "ndarray:uint16"}, ids(np.uint16, slice(10)))
    write("merged/1", {"tokens": "ndarray:uint16"}, ids(np.uint16, slice(10, None)))
    merge_index([str(folder / f"merged/{part}/index.json") for part in "01"], str(folder / "merged"))
    write("pickled", {"text": "str", "extra": "pkl"}, [{"text": "a", "extra": {1}}])

    def of_every_encoding(mode):
        return {
            "bytes": random.bytes(5),
            "str": "naïve",
            "int": -int(random.integers(2**30)),
            "json": {"a": [1, None]},
            "uint8": np.uint8(200),
            "int16": np.int16(-3),
            "float32": np.float32(0.25),
            "str_int": 12,
            "str_float": 0.5,
            "str_decimal": decimal.Decimal("1.5"),
            "ndarray": random.random((2, 3)).astype(np.float16),
            "ndarray:int8": random.integers(-9, 9, (3, 1, 2), np.int8),
            "ndarray:float64:2,2": random.random((2, 2)),
            "pil": _picture(random, mode),
            "png": _picture(random),
            "jpeg": _picture(random),
            "list[pil]": [_picture(random), _picture(random, "L")],
            "list[png]": [_picture(random)],
            "jpeg_array": [_encoded(random, "JPEG")],
        }

    records = [of_every_encoding(mode) for mode in ("RGB", "L", "RGBA", "I;16", "CMYK")]
    with MDSWriter(out=str(folder / "encodings"), columns={name: name for name in records[0]}) as writer:
        for record in records:
            writer.write(record)
    for path in sorted(set(folder.iterdir()) - {folder / "pickled"}):
        copy = shutil.copytree(path, path.name)  # The reader unpacks shards where they lie.
        read[path.name] = list(StreamingDataset(local=copy, batch_size=1))
    read["encodings"][-1]["pil"] = read["encodings"][-1]["pil"].convert("RGB")
    return read


def webdataset(folder):
    import webdataset as wds

    random = np.random.default_rng(0)

    def record(key):
        meta, extra = {"width": int(random.integers(99))}, random.random((2, 2), np.float32)
        return {
            "__key__": key,
            "jpg": _encoded(random, "JPEG"),
            "txt": f"é {key}",
            "cls": 3,
            "json": meta,
            "x.npy": extra,
        }

    keys = ["000", "d.v1/001", "ü" * 70, "long/" * 25 + "003"]
    kinds = {"a.tar": "USTAR_FORMAT", "b.tar": "PAX_FORMAT", "c.tar.gz": "GNU_FORMAT"}
    for name, kind in kinds.items():
        with wds.TarWriter(str(folder / name), format=kind, mtime=1.5) as writer:
            for key in keys:
                if kind != "USTAR_FORMAT" or key.isascii():
                    writer.write(record(key))
    read = wds.WebDataset([str(folder / name) for name in kinds], shardshuffle=False).decode()
    return {
        "records": [{n: v for n, v in one.items() if n not in ("__url__", "__local_path__")} for one in read]
    }


def tf_example(folder):
    import tfrecord
    from array_record.python.array_record_data_source import ArrayRecordDataSource
    from array_record.python.array_record_module import ArrayRecordWriter

    random, serialise = np.random.default_rng(0), tfrecord.TFRecordWriter.serialize_tf_example
    contents = {
        "ids": [{"text": (ids, "int")} for ids in documents()],
        "mixed": [
            {
                "text": (f"é {number}".encode(), "byte"),
                "tags": ([b"a", random.bytes(3)], "byte"),
                "label": (number - 100, "int"),
                "scores": (random.random(3).tolist(), "float"),
            }
            for number in range(6)
        ],
    }
    read = {}
    for name, records in contents.items():
        writer = tfrecord.TFRecordWriter(str(path := folder / f"{name}.tfrecord"))
        for record in records:
            writer.write(record)
        writer.close()
        read[path.name] = list(tfrecord.tfrecord_loader(str(path), None))
        # An ArrayRecord file takes 128 KiB, nearly all zeros.
        writer = ArrayRecordWriter("records", "group_size:1" if name == "mixed" else "group_size:7")
        for record in records:
            writer.write(serialise(record))
        writer.close()
        assert list(ArrayRecordDataSource("records")) == [serialise(record) for record in records]
        (folder / f"{name}.array_record.gz").write_bytes(gzip.compress(Path("records").read_bytes(), mtime=0))
    return read


if __name__ == "__main__":
    for write in (globals()[name] for name in sys.argv[1:]):
        shutil.rmtree(FOLDER / write.__name__, ignore_errors=True)
        (FOLDER / write.__name__).mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            read = as_json(write(FOLDER / write.__name__))
        (FOLDER / f"{write.__name__}.json").write_text(json.dumps(read, separators=(",", ":")) + "\n")
