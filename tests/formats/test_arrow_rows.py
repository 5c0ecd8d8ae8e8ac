"""Single rows of an Arrow stream are read without the rest of their batch."""

import decimal

import numpy as np
import pyarrow as pa
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.storage import buffers

ROWS = 60


@pytest.fixture(autouse=True)
def as_if_large(limits):
    limits(window_bytes=100)


def columns(rng):
    def values(make):
        return [None if rng.random() < 0.2 else make() for _ in range(ROWS)]

    def word():
        return "x" * int(rng.integers(20)) + str(rng.integers(9))

    def some(make):
        return [None if rng.random() < 0.1 else make() for _ in range(rng.integers(4))]

    sides = pa.array(rng.integers(2, size=ROWS), pa.int8())
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(rng.random((ROWS, 2, 2)))
    return {
        "text": pa.array(values(word)),
        "large": pa.array(values(word), pa.large_string()),
        "either": pa.UnionArray.from_sparse(sides, [pa.array(values(word)), pa.array(range(ROWS))]),
        "category": pa.array(values(word)).dictionary_encode(),
        "flag": pa.array(values(lambda: bool(rng.integers(2)))),
        "number": pa.array(values(lambda: int(rng.integers(99))), pa.int16()),
        "price": pa.array(values(lambda: decimal.Decimal(int(rng.integers(99)))), pa.decimal128(5)),
        "hash": pa.array(values(lambda: rng.bytes(3)), pa.binary(3)),
        "nothing": pa.nulls(ROWS),
        "image": pa.array(values(lambda: {"bytes": rng.bytes(int(rng.integers(50))), "path": word()})),
        "turns": pa.array(values(lambda: some(lambda: {"words": some(word), "good": bool(rng.integers(2))}))),
        "ids": pa.array(values(lambda: some(lambda: int(rng.integers(99)))), pa.large_list(pa.int32())),
        "box": pa.array(values(lambda: rng.random(4).tolist()), pa.list_(pa.float64(), 4)),
        "tags": pa.array(values(lambda: [(word(), 1)]), pa.map_(pa.string(), pa.int8())),
        "empty": pa.array([[]] * ROWS, pa.list_(pa.string())),
        "tensor": tensors,
    }


def write(path, batches, new=pa.ipc.new_stream, **options):
    with new(path, batches[0].schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return jpd.sources.Arrow(path=path)


@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}, {"use_legacy_format": True}], ids=str)
@pytest.mark.parametrize("with_category", [True, False])
def test_rows_of_any_type_are_those_of_a_whole_batch(tmp_path, monkeypatch, options, with_category):
    rng = np.random.default_rng(0)
    table = pa.table(columns(rng)).drop_columns([] if with_category else ["category"])
    whole = write(tmp_path / "a.feather", table.to_batches(23), pa.ipc.new_file)
    expected = [repr(whole[row]) for row in range(ROWS)]

    def noise(shape, dtype):
        return np.frombuffer(bytearray(rng.bytes(np.prod(shape) * np.dtype(dtype).itemsize)), dtype).reshape(
            shape
        )

    monkeypatch.setattr(buffers, "empty", noise)  # Whatever is not read is garbage.
    stream = write(tmp_path / "a.arrow", table.to_batches(23), **options)
    assert [repr(stream[row]) for row in range(ROWS)] == expected


@pytest.mark.parametrize("deltas", [True, False])
def test_dictionaries_that_grow_or_are_replaced(tmp_path, deltas):
    def column(words, count):
        return pa.DictionaryArray.from_arrays([count - 1, 0], list(words[:count]))

    batches = [pa.record_batch({"a": column("abc", n), "b": column("xyz", min(n, 2))}) for n in (1, 2, 3)]
    source = write(tmp_path / "a.arrow", batches, emit_dictionary_deltas=deltas)
    assert ["".join(source[row].values()) for row in range(6)] == ["ax", "ax", "by", "ax", "cy", "ax"]


@pytest.mark.parametrize("window", [None, 200])
def test_an_epoch_reads_the_file_about_once(tmp_path, limits, window):
    limits(window_bytes=3_000_000)
    pixels = np.arange(1000, dtype=np.int32)[:, None].repeat(2500, axis=1)
    table = pa.table({"pixels": pa.FixedSizeListArray.from_arrays(pixels.reshape(-1), 2500)})
    write(tmp_path / "a.arrow", table.to_batches(100))
    keys = {"sources": {"a": jpd.sources.Arrow(path=tmp_path, shuffle_window=window)}, "threads": 0}
    jpd.Loader(**keys, batch_size=10)  # It indexes the file.
    batches = iter(jpd.Loader(**keys, batch_size=10, epochs=1))
    first = next(batches)["pixels"]
    if window is None:
        assert batches.metrics()["bytes_read"] < 3 * first.nbytes
    read = np.concatenate([first, *(batch["pixels"] for batch in batches)])
    np.testing.assert_array_equal(read[read[:, 0].argsort()], pixels)
    assert batches.metrics()["bytes_read"] < 1.3 * pixels.nbytes
