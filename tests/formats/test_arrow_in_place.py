"""Ids in uncompressed Arrow are not copied to the cache, and give what the copy of a Parquet file gives."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from tests.support import assert_same_batch

TYPES = {"input_ids": pa.int32(), "labels": pa.int64(), "attention_mask": pa.int8(), "loss_mask": pa.uint8()}


def records(count=60, seed=0, names=("input_ids", "labels"), longest=30):
    random, made = np.random.default_rng(seed), []
    for length in random.integers(longest, size=count):  # Some are empty.
        ids = random.integers(1, 100_000, length)
        columns = {"input_ids": ids, "labels": np.where(random.random(length) < 0.3, -100, ids)}
        columns |= {"attention_mask": np.ones_like(ids), "loss_mask": random.integers(2, size=length)}
        made.append({name: columns[name].tolist() for name in names})
    return made


def write(path, rows, **options):
    table = pa.Table.from_pylist(rows, pa.schema({name: pa.list_(TYPES[name]) for name in rows[0]}))
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path)
    else:
        new = pa.ipc.new_file if path.suffix == ".feather" else pa.ipc.new_stream
        with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, 25)
    return path


BEST_FIT, CONCAT = {"method": "best_fit", "overlong": "split"}, {"method": "concat"}


def loader(*paths, packing=BEST_FIT, lengths=None, **keys):
    sources = {
        f"s{number}": jpd.sources.Arrow(path=path, lengths=lengths) for number, path in enumerate(paths)
    }
    keys = {"transforms": [{"kind": "next_token"}], "batch_size": 64, **keys}
    return jpd.Loader(sources=sources, packing=packing | {"length": 16}, **keys)


def assert_same_rows(ours, expected):
    for step in range(3):
        assert_same_batch(ours.batch(step), expected.batch(step))


def cached_bytes(cache_dir):
    return sum(path.stat().st_size for path in cache_dir.glob("*/tokens/*"))


@pytest.mark.parametrize("suffix", ["arrow", "feather"])
def test_the_cache_holds_no_tokens(tmp_path, cache_dir, suffix):
    path = write(tmp_path / f"a.{suffix}", records(names=TYPES, longest=2000))
    loader(path).batch(0)
    assert 0 < cached_bytes(cache_dir) < path.stat().st_size / 100


@pytest.mark.parametrize(
    "keys",
    [{}, {"packing": CONCAT}, {"packing": CONCAT | {"shuffle_documents": True}, "lengths": {"min": 5}}],
)
@pytest.mark.parametrize("names", [["input_ids"], ["input_ids", "labels"], ["input_ids", "loss_mask"], TYPES])
def test_rows_are_those_of_the_copy(tmp_path, limits, names, keys):
    limits(chunk_records=10)  # Chunks are slices of a batch.
    for suffix in ("arrow", "parquet"):
        for number in range(4):
            write(tmp_path / f"{suffix}{number % 2}/{number}.{suffix}", records(seed=number, names=names))
    ours, copied = (
        loader(tmp_path / f"{suffix}0", tmp_path / f"{suffix}1", weights={"s0": 1, "s1": 2}, **keys)
        for suffix in ("arrow", "parquet")
    )
    assert_same_rows(ours, copied)


def test_files_that_must_be_copied_mix_with_the_others(tmp_path):
    padded, bad = (records(seed=seed, names=TYPES) for seed in (2, 3))
    padded[40] = dict(zip(TYPES, ([5, 6, 0], [5, 6, -100], [1, 1, 0], [1, 1, 0]), strict=True))
    bad[40] = dict.fromkeys(TYPES)
    files = [records(), records(seed=1), padded, bad, records(seed=4, names=TYPES)]
    for number, rows in enumerate(files):
        write(tmp_path / f"arrow/{number}.arrow", rows, compression="lz4" if number == 1 else None)
        write(tmp_path / f"parquet/{number}.parquet", rows)
    assert_same_rows(*(loader(tmp_path / kind, bad_records="mask") for kind in ("arrow", "parquet")))


@pytest.mark.parametrize(
    ("record", "keys", "match"),
    [
        ({"input_ids": [1, -2], "labels": [1, 2]}, {}, "holds -2"),
        ({"input_ids": [1, 2], "labels": [2, 3]}, {}, "shifted_labels"),
        ({"input_ids": [1, 100_000], "labels": [1, -100]}, {"vocab_size": 100_000}, "the id 100000"),
    ],
)
def test_every_token_is_checked_before_the_first_batch(tmp_path, record, keys, match):
    path = write(tmp_path / "a.arrow", [*records(), record])
    with pytest.raises((jpd.DataError, jpd.ConfigError), match=f"(?s)a.arrow record 60.*{match}"):
        loader(path, **keys)


def test_duplicates_are_told_by_their_tokens(tmp_path):
    for number in range(2):  # The same lengths lie at the same offsets.
        write(tmp_path / f"data/{number}.arrow", [{"input_ids": [number, 7]}] * 9)
    loader(tmp_path / "data")
    write(tmp_path / "data/2.parquet", [{"input_ids": [1, 7]}] * 9)
    with pytest.raises(jpd.ConfigError, match="1.arrow and .*2.parquet hold the same data"):
        loader(tmp_path / "data")


def test_a_cut_file_is_an_error_and_a_lost_cache_is_not(tmp_path, cache_dir, limits):
    limits(entry_bytes_in_memory=0)
    run = loader(path := write(tmp_path / "a.arrow", records()))
    expected = run.batch(0)
    next(cache_dir.glob("*/tokens/*")).unlink()
    assert_same_batch(run.batch(0), expected)
    os.truncate(path, 100)
    with pytest.raises(jpd.DataError, match="a.arrow: the file changed"):
        run.batch(0)


def test_an_export_has_the_tokens_and_takes_the_state(tmp_path):
    path, config = write(tmp_path / "a.arrow", records()), tmp_path / "run.yaml"
    config.write_text(
        f"batch_size: 8\nsources: {{a: {{format: arrow, path: {path}}}}}\n"
        "packing: {method: concat, length: 16}\ntransforms: [{kind: next_token}]"
    )
    batches = iter(jpd.Loader.from_config(config))
    next(batches)
    state, expected = batches.get_state(), next(batches)
    batches.close()
    assert main(["prepare", f"--config={config}", f"--export={tmp_path}/out", "--workers=1"]) == 0
    path.unlink()
    exported = iter(jpd.Loader.from_config(tmp_path / "out/config.yaml"))
    exported.set_state(state)
    assert_same_batch(next(exported), expected)
