"""`packing.shuffle_documents`. The oracle of `tests/corpus/selecting` tries it with the other keys."""

import itertools
import shutil

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.core.random import fold, make_key, permute
from jax_pretrain_data._src.prepare.run import prepare
from tests.corpus.support import as_if_large, assert_same_run, write_source
from tests.prepare.support import comparable, entries_in
from tests.prepare.test_tasks import Here, settings_of
from tests.support import assert_same_batch, causal_loader, numbered_documents, rows_of, state_after

SHUFFLED = {"shuffle_documents": True}


def plain_loader(source, length, **keys):
    return causal_loader({"data": source} if "format" in source else source, length, **keys)


def shuffled_loader(source, length, **keys):
    return plain_loader(source, length, packing=SHUFFLED | keys.pop("packing", {}), **keys)


def stored(folder, lengths, files=1):
    """A source in which no token occurs twice."""
    documents, each = numbered_documents(lengths), -(-len(lengths) // files)
    return write_source(folder, "<i4", [documents[n * each : (n + 1) * each] for n in range(files)])


def neighbours(loader, step):
    """Each record with the next one in its row, as its file and number."""
    places = ([(span.file, span.record) for span in row] for row in loader.trace(step))
    return [pair for row in places for pair in itertools.pairwise(row)]


def naive_epoch(documents, group_size, seed, epoch):
    """The tokens of one epoch of the source `data`, by the definition of the order."""

    def folded(key, *values):
        return folded(np.uint64(fold(key, values[0])), *values[1:]) if values else key

    count, tokens = len(documents), []
    ranked = [documents[permute(rank, count, make_key("shuffle_documents"))] for rank in range(count)]
    for group, first in enumerate(range(0, count, group_size)):
        members = ranked[first : first + group_size]
        for i in range(len(members)):
            bits = int(folded(make_key(seed, "data", "partners"), epoch, group, i)) >> 32
            other = i + (bits * (len(members) - i) >> 32)
            members[i], members[other] = members[other], members[i]
        tokens += itertools.chain(*members)
    start = int(folded(make_key(seed, "data", "rotation"), epoch)) % len(tokens)
    return tokens[start:] + tokens[:start]


@pytest.mark.parametrize("seed", range(24))
def test_every_epoch_is_the_defined_order_however_the_table_is_divided(tmp_path, limits, seed):
    rng = np.random.default_rng(seed)
    count, length, group = rng.choice([1, 7, 90, 600]), rng.choice([1, 8, 64, 999]), [1, 3, 16, 128][seed % 4]
    lengths = rng.choice([1, 2, 9, 150], count, p=[0.4, 0.3, 0.28, 0.02]) * (rng.random(count) < rng.random())
    lengths[0] += 1
    rows, documents = -(-int(lengths.sum()) // length), numbered_documents(lengths)
    limits(documents_per_group=group)
    with as_if_large(pieces_a_part=int(rng.choice([count // 9 + 1, 10**6]))):
        loader = shuffled_loader(stored(tmp_path, lengths), int(length), batch_size=int(rows), seed=seed)
        for epoch in (0, 1, 10**9):
            batch, tokens = loader.batch(epoch), naive_epoch(documents, group, seed, epoch)
            real = batch["segment_ids"] > 0
            built = sorted(ids[own].tolist() for ids, own in zip(batch["input_ids"], real, strict=True))
            assert built == sorted(tokens[at : at + length] for at in range(0, len(tokens), length))
            goes_on = real & ~np.isin(batch["input_ids"], lengths.cumsum())
            assert np.array_equal(batch["targets"], (batch["input_ids"] + 1) * goes_on)
        traces = [loader.trace(epoch) for epoch in range(2)]
        for record in rng.integers(count, size=3).tolist():
            holding = [
                (step, row)
                for step, trace in enumerate(traces)
                for row, spans in enumerate(trace)
                if any(span.record == record for span in spans)
            ]
            assert loader.find("data", "0.bin", record, stop=2) == holding


@pytest.mark.parametrize("seed", range(12))
def test_no_row_of_any_epoch_has_more_segments_than_the_bound(tmp_path, limits, seed):
    rng = np.random.default_rng(seed)
    lengths, length = rng.choice([0, 1, 2, 5, 30], rng.choice([6, 40])), int(rng.choice([4, 12, 70]))
    lengths[0] += 1
    limits(documents_per_group=int(rng.choice([2, 5, 128])))
    with as_if_large():
        loader = shuffled_loader(stored(tmp_path, lengths), length, batch_size=20_000)
        most = loader.batch(0)["segment_ids"].max()
        assert most <= rows_of(loader).most_segments() <= min(length, 3 * most)


def test_neighbours_share_a_topic_by_chance_and_change_with_the_epoch_and_the_seed(tmp_path):
    source = stored(tmp_path, [4] * 20_000, files=10)
    keys = {"length": 64, "batch_size": 1250}  # A batch is an epoch.
    loader, plain = shuffled_loader(source, **keys), plain_loader(source, **keys)

    def sharing_a_file(pairs):
        return np.mean([one[0] == other[0] for one, other in pairs])

    first = neighbours(loader, 0)
    assert sharing_a_file(neighbours(plain, 0)) > 0.99
    assert sharing_a_file(first) == pytest.approx(0.1, abs=0.007)  # three standard deviations
    for others in (neighbours(loader, 1), neighbours(shuffled_loader(source, **keys, seed=1), 0)):
        assert len(set(first) & set(others)) < 0.01 * len(first)  # 1 in 128


def test_a_change_of_length_carries_on_in_the_same_order(tmp_path):
    source, keys = stored(tmp_path, [3, 9, 20] * 400), {"packing": {"max_length": 32}, "batch_size": 8}
    grows = shuffled_loader(source, 8, **keys, stages=[{"step": 100, "length": 32}], steps=125)
    long = shuffled_loader(source, 32, **keys, steps=50)
    assert sorted(np.concatenate([batch["input_ids"].ravel() for batch in grows])) == list(range(1, 12_801))
    assert_same_batch(grows.batch(110), long.batch(35))


def test_one_prepared_table_serves_every_epoch_seed_and_length(tmp_path):
    source = stored(tmp_path / "data", np.arange(900) % 30, files=3) | {"sample": [0, 0.9]}
    packing = {"method": "concat", "length": 16} | SHUFFLED
    with as_if_large(pieces_a_part=256):
        prepare(settings_of(source, tmp_path / "alone", packing=packing, vocab_size=10**5), None)
        prepare(settings_of(source, tmp_path / "shared", packing=packing, vocab_size=10**5), runner := Here())
        assert [task.artifact for task in runner.tasks].count("shuffled documents") > 1
        assert comparable(entries_in(tmp_path / "shared")) == comparable(entries_in(tmp_path / "alone"))
        shutil.rmtree(next(tmp_path.glob("shared/*/dealt-documents")))  # Only building needs them.
        prepared = shuffled_loader(source, 24, seed=5, cache_dir=tmp_path / "shared", cache="require")
        assert_same_run(prepared, shuffled_loader(source, 24, seed=5), [0, 10**12])


def test_a_part_that_is_lost_in_mid_run_is_built_again(tmp_path):
    with as_if_large(pieces_a_part=256):
        loader = shuffled_loader(stored(tmp_path, [5] * 900), 8, cache_dir=tmp_path / "cache", batch_size=64)
        expected = loader.batch(0)
        for folder in tmp_path.glob("cache/*/*-documents"):
            shutil.rmtree(folder)
        assert_same_batch(loader.batch(0), expected)


def test_a_source_may_keep_its_order_or_have_another_method(tmp_path):
    source = stored(tmp_path, [3] * 200)
    for own in ({"shuffle_documents": False}, {"method": "best_fit"}):
        keys = source | {"packing": own, "shuffle_window": 50}
        assert_same_run(shuffled_loader({"a": keys}, 8), plain_loader({"a": keys}, 8))
    assert_same_run(plain_loader({"a": source | {"packing": SHUFFLED}}, 8), shuffled_loader({"a": source}, 8))


def test_validation_is_in_stored_order(tmp_path):
    source = stored(tmp_path, [3] * 200)

    def validation(packing):
        own = jpd.sources.Megatron(path=tmp_path, packing=packing)
        sources = {
            "inherits": source,
            "own": own,
            "wrapped": jpd.Packing(method="concat", length=8, **packing).rows(own),
            "none held out": source | {"holdout": 0},
        }
        return plain_loader(sources, 8, packing=packing, holdout=0.2).validation()

    assert_same_run(validation(SHUFFLED), validation({}), range(len(validation({}))))


@pytest.mark.parametrize(
    ("keys", "own", "message"),
    [
        ({"method": "best_fit"}, {}, "packing.shuffle_documents: it is for method concat"),
        ({}, {"packing": {"method": "none"} | SHUFFLED}, "sources.a.packing.shuffle_documents: it is for"),
        ({"shuffle": False}, {}, "^packing.shuffle_documents: it needs a Loader with `shuffle: true`"),
        ({}, {"shuffle_window": 9}, "^packing.shuffle_documents: .* source 'a' has a shuffle_window"),
        ({}, {"shuffle_lanes": 2}, "^packing.shuffle_documents: .* or shuffle_lanes"),
    ],
)
def test_keys_that_contradict_it_are_refused_before_any_file_is_read(keys, own, message):
    with pytest.raises(jpd.ConfigError, match=message):
        shuffled_loader({"a": {"format": "megatron", "path": "missing"} | own}, 8, **keys)


def test_a_state_resumes_only_with_the_same_choice(tmp_path):
    source = stored(tmp_path, [3] * 50)
    state = state_after(plain_loader(source, 8), 2)
    iter(plain_loader(source, 8, packing={"shuffle_documents": False})).set_state(state)
    with pytest.raises(jpd.ConfigError, match="packing.shuffle_documents: it was False, and is now True"):
        iter(shuffled_loader(source, 8)).set_state(state)
