import dataclasses
import itertools

import grain
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
from jax_pretrain_data._src.loader.dataset import run_of
from jax_pretrain_data._src.packing.concat import most_segments_in_ring
from jax_pretrain_data._src.prepare.run import prepare
from tests.corpus.support import as_if_large
from tests.support import (
    CountingSource,
    assert_same_batch,
    causal_loader,
    command_result,
    host_rows,
    joined,
    numbered_documents,
    segments,
    write_corpus,
)


def random_documents(count, longest, seed=0):
    return numbered_documents(np.random.default_rng(seed).integers(1, longest + 1, count).tolist())


def varlen_loader(documents, length=4, method="best_fit", *, packing=None, batch_size=2, **micro_batch):
    packing = {"max_segments": 2} if packing is None else packing
    micro_batch = {"size": 2, "varlen": True, **micro_batch}
    keys = {"packing": packing, "batch_size": batch_size, "micro_batch": micro_batch}
    return causal_loader(documents, length, method, epochs=1, shuffle=False, **keys)


def plain_varlen(rows, max_segments):
    """The varlen fields of one micro-batch, without NumPy's help."""
    flat = {name: rows[name].reshape(-1).tolist() for name in ("segment_ids", "loss_weights", "targets")}
    capacity, lengths = len(flat["targets"]), [len(segment) for segment in segments(rows)]
    tokens = [i for i, segment in enumerate(flat["segment_ids"]) if segment]
    targets = [i for i, weight in enumerate(flat["loss_weights"]) if weight]
    unused = len(rows["targets"]) * max_segments - len(lengths)
    return {
        "cu_seqlens": [0, *itertools.accumulate(lengths + [0] * unused)],
        "max_seqlen": max(lengths, default=0),
        "token_indices": tokens + [0] * (capacity - len(tokens)),
        "num_tokens": len(tokens),
        "target_indices": targets + [0] * (capacity - len(targets)),
        "target_ids": [flat["targets"][i] for i in targets] + [0] * (capacity - len(targets)),
        "num_targets": len(targets),
    }


def test_the_varlen_fields_of_two_rows():
    batch = varlen_loader([[1, 2, 3], [4, 5], [6]]).batch(0)
    assert batch["input_ids"].tolist() == [[1, 2, 3, 6], [4, 5, 0, 0]]
    assert batch["cu_seqlens"].tolist() == [[0, 3, 4, 6, 6]]
    assert batch["token_indices"].tolist() == [[0, 1, 2, 3, 4, 5, 0, 0]]
    assert batch["target_indices"].tolist() == [[0, 1, 4, 0, 0, 0, 0, 0]]
    assert batch["target_ids"].tolist() == [[2, 3, 5, 0, 0, 0, 0, 0]]
    assert [batch[name].tolist() for name in ("max_seqlen", "num_tokens", "num_targets")] == [[3], [6], [3]]


@given(
    count=st.integers(1, 30),
    size=st.integers(1, 4),
    method=st.sampled_from(["concat", "best_fit", "none"]),
    balance=st.sampled_from(["none", "tokens"]),
)
def test_varlen_equals_a_plain_reference(count, size, method, balance):
    limit = {"concat": 8, "best_fit": 3, "none": 1}[method]
    keys = {"max_segments": limit, "packing": {}} if method == "concat" else {"packing": {"max_segments": 3}}
    documents = random_documents(count, 8, seed=count)
    batch = joined(varlen_loader(documents, 8, method, batch_size=12, size=size, balance=balance, **keys))
    for number in range(len(batch["targets"]) // size):
        rows = {name: field[number * size : (number + 1) * size] for name, field in batch.items()}
        for name, expected in plain_varlen(rows, limit).items():
            assert batch[name].dtype == np.int32
            assert batch[name][number].tolist() == expected, name


@pytest.mark.parametrize(
    ("key", "needed", "found"),
    [("max_tokens", 6, "6 tokens"), ("max_targets", 3, "3 targets"), ("max_segments", 2, "3 segments")],
)
def test_overflow_raises_and_an_exact_fit_does_not(key, needed, found):
    documents = [[1, 2, 3], [4, 5], [6]]
    assert varlen_loader(documents, **{key: needed}).batch(0)["target_ids"][0, :3].tolist() == [2, 3, 5]
    with pytest.raises(jpd.ConfigError, match=f"micro_batch.{key}: it is {needed - 1}, but .* has {found}"):
        varlen_loader(documents, **{key: needed - 1}).batch(0)


@pytest.mark.parametrize(
    "lowered", [{}, {"max_tokens": 13}, {"max_targets": 5}, {"max_tokens": 9, "max_targets": 9}]
)
def test_warmup_fills_every_capacity(lowered):
    loader = varlen_loader([[1, 2]], 8, packing={"max_segments": 3}, batch_size=4, **lowered)
    batch, real = loader.warmup_batch(), loader.batch(0)
    assert {name: (one.shape, one.dtype) for name, one in batch.items()} == {
        name: (one.shape, one.dtype) for name, one in real.items()
    }
    assert batch["num_tokens"].tolist() == 2 * [batch["token_indices"].shape[1]]
    assert batch["num_targets"].tolist() == 2 * [batch["target_indices"].shape[1]]
    assert (np.diff(batch["cu_seqlens"]) > 0).all()
    assert all(positions == list(range(len(positions))) for positions in segments(batch, "positions"))
    assert not batch["loss_weights"][batch["segment_ids"] == 0].any()


@given(st.lists(st.integers(0, 5), max_size=20).filter(any), st.integers(1, 12), st.integers(1, 6))
def test_the_bound_under_concat_is_that_of_the_worst_cut(lengths, length, chunks):
    length, ring = min(length, sum(lengths)), [place for size in lengths for place in range(size)] * 2
    worst = max(1 + ring[first + 1 : first + length].count(0) for first in range(sum(lengths)))
    assert most_segments_in_ring(np.array_split(np.array(lengths), chunks), length) == worst


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_varlen_has_room_for_the_fullest_row_of_any_source_and_epoch(method):
    sources = {"long": random_documents(5, 16), "short": numbered_documents([1, 1, 9, 7, 12, 1, 2])}
    loader = causal_loader(sources, 16, method, steps=100, micro_batch={"size": 2, "varlen": True})
    batch = joined(loader)
    assert batch["cu_seqlens"].shape[1] == 2 * batch["segment_ids"].max() + 1
    (stage,) = command_result(loader, "inspect")["stages"]
    assert stage["most_segments"] == batch["segment_ids"].max()


def test_a_large_corpus_is_scanned_for_its_bound_by_prepare_and_not_by_a_start(tmp_path):
    source = {"format": "megatron", "path": write_corpus(tmp_path / "a", random_documents(300, 9))}
    keys = {"holdout": 0.2, "cache_dir": str(tmp_path / "cache")}
    varlen = jpd.MicroBatch(size=1, varlen=True)
    expected = causal_loader({"a": source}, 16, holdout=0.2, micro_batch=varlen).batch(0)
    with as_if_large(4, 99):
        settings = run_of(causal_loader({"a": source}, 16, **keys)).settings
        prepare(settings, runner=None)
        with pytest.raises(jpd.ConfigError, match="lacks a sound copy of the most-segments"):
            causal_loader({"a": source}, 16, **keys, micro_batch=varlen, cache="require")
        prepare(dataclasses.replace(settings, micro_batch=varlen), runner=None)
        loader = causal_loader({"a": source}, 16, **keys, micro_batch=varlen, cache="require")
        assert_same_batch(loader.batch(0), expected)
        assert loader.validation().batch(0)["cu_seqlens"].shape[1] > 2


def test_warmup_has_no_more_segments_than_packing_allows():
    assert varlen_loader([[1]], max_segments=4).warmup_batch()["segment_ids"].max() == 2


def test_varlen_fields_are_sharded_by_micro_batch_and_never_by_token():
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "seq"))
    # With a row a micro-batch, the flat fields are as long as a row.
    keys = {"batch_size": 8, "accumulation_steps": 2, "micro_batch": {"size": 1, "varlen": True}}
    sharded = causal_loader(
        random_documents(20, 8), 8, "none", sharding=NamedSharding(mesh, PartitionSpec("data", "seq")), **keys
    )
    batch = sharded.batch(1)
    assert_same_batch(batch, causal_loader(random_documents(20, 8), 8, "none", **keys).batch(1))
    assert batch["token_indices"].addressable_shards[0].data.shape == (2, 2, 8)
    assert batch["input_ids"].addressable_shards[0].data.shape == (2, 2, 4)
    assert sharded.spec()["token_indices"].sharding == batch["token_indices"].sharding


class DropsSegments(grain.transforms.Map):
    def map(self, row):
        return {"input_ids": row["input_ids"]}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"micro_batch": {"size": 2, "max_tokens": 4}}, "micro_batch.max_tokens: it sizes the varlen fields"),
        ({"micro_batch": {"size": 3}}, r"not divisible by micro_batch.size \(3\)"),
        (
            {"transforms": [DropsSegments()]},
            "needs 'segment_ids' with one value a token, but that is missing",
        ),
    ],
)
def test_bad_settings_are_refused(keys, message):
    with pytest.raises(jpd.ConfigError, match=message):
        causal_loader(
            [[1, 2]], 4, **{"method": "none", "micro_batch": {"size": 2, "varlen": True}, **keys}
        ).batch(0)


def test_equal_tokens_are_not_equal_attention_work():
    # https://github.com/NVIDIA/Megatron-LM/pull/2054
    def work(balance):
        documents, micro_batch = numbered_documents([8, 8] + [2] * 8), {"size": 2, "balance": balance}
        batch = causal_loader(documents, 8, "best_fit", shuffle=False, micro_batch=micro_batch).batch(0)
        return (2 * batch["positions"] + 1).reshape(2, -1).sum(axis=1).tolist()

    assert (work("none"), work("attention")) == ([128, 32], [80, 80])


@pytest.mark.parametrize("balance", ["tokens", "attention"])
def test_balance_only_permutes_a_batch_and_any_host_builds_its_share(balance):
    sources = {"a": random_documents(70, 64), "b": random_documents(45, 20, seed=1)}
    plain = causal_loader(sources, 64, "none", batch_size=32, epochs=1)
    loader = causal_loader(
        sources, 64, "none", batch_size=32, epochs=1, micro_batch={"size": 8, "balance": balance}
    )
    for step in range(len(plain)):
        batch = loader.batch(step)
        assert sorted(segments(batch)) == sorted(segments(plain.batch(step)))
        assert [[span.stop for span in row] for row in loader.trace(step) if row] == [
            [len(one)] for one in segments(batch)
        ]
        work = (
            ((batch["segment_ids"] > 0).sum(axis=1) ** (1 if balance == "tokens" else 2))
            .reshape(4, 8)
            .sum(axis=1)
        )
        assert work.max() < 1.05 * work.mean()
        for hosts in (2, 4):
            shares = [host_rows(loader, step, rows) for rows in np.arange(32).reshape(hosts, -1)]
            assert_same_batch(joined(shares), batch)


def test_a_python_source_is_measured_once_and_at_the_start():
    source = CountingSource([[1] * (1 + number % 7) for number in range(3000)])
    loader = causal_loader(source, 8, "none", micro_batch={"size": 2, "balance": "tokens"}, threads=4)
    assert set(source.reads) == set(range(3000))
    source.reads.clear()
    next(iter(loader))
    assert len(source.reads) < 100
