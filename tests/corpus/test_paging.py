"""Paged indexes, plans in parts, and sources read together give the batches that small ones do."""

import grain
import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.corpus.length_index import HISTOGRAM_TOPS
from jax_pretrain_data._src.loader.dataset import run_of
from jax_pretrain_data._src.packing import packed
from jax_pretrain_data._src.storage import native_reads
from tests.corpus.support import as_if_large, assert_same_run, loader, random_files, write_source
from tests.support import rows_of

FORMS = ["<u2", "<i4", "<i8", "json"]


class Noise(grain.transforms.RandomMap):
    def random_map(self, row, rng):
        return row | {"noise": np.int32(rng.integers(1000))}


def random_keys(rng):
    method = rng.choice(["concat", "best_fit", "none"])
    packing = {} if method == "concat" else {"overlong": rng.choice(["split", "drop", "truncate"])}
    transforms = [[], [{"kind": "next_token"}], [{"kind": "next_token"}, Noise()]][rng.integers(3)]
    return {"method": method, "packing": packing, "transforms": transforms, "shuffle": rng.random() < 0.8}


@pytest.mark.parametrize("seed", range(40))
def test_a_large_source_gives_the_rows_of_a_small_one(tmp_path, seed):
    rng = np.random.default_rng(seed)
    source = write_source(tmp_path / "data", rng.choice(FORMS), random_files(rng, rng.integers(1, 6)))
    source |= [{}, {"shuffle_window": 20}, {"shuffle_window": 70, "shuffle_lanes": 2}, {"records": [0, 21]}][
        seed % 4
    ]
    keys = random_keys(rng)
    small = loader({"a": source}, **keys)
    with as_if_large(page=int(rng.choice([1, 4, 64])), pieces_a_part=int(rng.choice([3, 16, 99]))):
        keys |= {"cache_dir": tmp_path / "paged"}
        for cache in ("auto", "require"):
            large = loader({"a": source}, **keys, cache=cache)
            assert not rows_of(large).documents.lengths.is_held
            assert_same_run(large, small, [0, 1, 2, 3, 17])
        assert rows_of(large).summary() == rows_of(small).summary()


@pytest.mark.parametrize("seed", range(20))
def test_sources_that_are_read_together_give_the_rows_that_each_does_alone(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    forms = [*rng.choice(FORMS, 3), *["<u2", "json"] * 2]
    sources = {
        f"s{n}": write_source(tmp_path / str(n), form, random_files(rng, 3)) for n, form in enumerate(forms)
    }
    sources["s0"]["shuffle_window"] = 9
    sources["s3"]["records"] = [0, 5]
    keys = random_keys(rng) | {"method": ["concat", "best_fit"][seed % 2], "packing": {}, "batch_size": 32}
    with as_if_large():  # Some of the joined indexes are then paged, and the others held.
        loader({name: sources[name] for name in ("s4", "s5")}, **keys)
    together = loader(sources, **keys)
    assert len(packed.in_groups(run_of(together).sources)) <= 5
    monkeypatch.setattr(packed, "_join_key", lambda rows: None)
    alone = loader(sources, **keys)
    assert_same_run(together, alone)
    fills = [[one["fill"] for one in iter(run).metrics()["sources"].values()] for run in (together, alone)]
    assert fills[0] == fills[1]


@pytest.mark.parametrize("page", [1, 7, 64, 256])
def test_the_index_agrees_with_a_running_total(tmp_path, page):
    rng = np.random.default_rng(page)
    files = random_files(rng, 5, records=600)
    lengths = np.array([len(one) for documents in files for one in documents])
    before, records = np.append(0, lengths.cumsum()), rng.integers(len(lengths), size=5000)
    with as_if_large(page):
        index = rows_of(loader({"a": write_source(tmp_path, "<u2", files)})).documents.lengths
    np.testing.assert_array_equal(index.find(records), (before[records], lengths[records]))
    np.testing.assert_array_equal(index.tokens_before(np.arange(len(before))), before)
    for start, stop in [*np.sort(rng.choice(len(before), (9, 2), replace=False)).tolist(), (0, len(lengths))]:
        np.testing.assert_array_equal(
            np.concatenate(list(index.scan(range(start, stop)))), lengths[start:stop]
        )
        bins = np.bincount(HISTOGRAM_TOPS.searchsorted(lengths[start:stop]), minlength=len(HISTOGRAM_TOPS))
        np.testing.assert_array_equal(index.histogram(range(start, stop)), bins)


def test_a_python_source_is_paged_too(tmp_path):
    (records,) = random_files(np.random.default_rng(1), 1, records=99)
    for method in ("concat", "best_fit"):
        small = loader({"a": records}, method)
        with as_if_large():
            assert_same_run(loader({"a": records}, method, cache_dir=tmp_path), small)


def test_compiled_reads_give_what_python_reads_and_see_a_change(tmp_path, monkeypatch):
    files = [[np.full(9000, 10 * file + n) for n in range(5)] for file in range(4)]
    source = {"a": write_source(tmp_path, "<u2", files)}
    compiled = loader(source, batch_size=64)
    compiled.batch(0)
    monkeypatch.setattr(native_reads, "IS_AVAILABLE", False)
    expected = [loader(source, batch_size=64).batch(step)["input_ids"] for step in range(4)]
    with monkeypatch.context() as patch:
        patch.delattr("os.preadv")
        np.testing.assert_array_equal([compiled.batch(step)["input_ids"] for step in range(4)], expected)
    (tmp_path / "2.bin").touch()
    with pytest.raises(jpd.DataError, match="2.bin: the file changed"):
        compiled.batch(1)
