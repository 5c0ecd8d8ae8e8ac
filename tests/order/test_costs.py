"""Stored row costs spare reads, and never change a batch."""

import dataclasses
import logging

import numpy as np
import pytest

from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.loader.dataset import run_of
from jax_pretrain_data._src.loader.run import run_context
from jax_pretrain_data._src.order.balance import balance
from jax_pretrain_data._src.packing.packed import PackedRows
from jax_pretrain_data._src.prepare.run import list_pending, prepare
from jax_pretrain_data._src.prepare.runners import Processes
from tests.corpus.support import as_if_large
from tests.support import assert_same_batch, causal_loader, numbered_documents, write_corpus

STAGES = [{"step": 3, "length": 32, "skip": 1}, {"step": 6, "weights": {"a": 1, "b": 0}}]


@pytest.fixture
def make(tmp_path):
    lengths = np.random.default_rng(0).integers(0, 17, (2, 200)).tolist()
    paths = [write_corpus(tmp_path / str(number), numbered_documents(lengths[number])) for number in range(2)]

    def make(method="concat", source=None, balance="attention", **keys):
        own = {"format": "megatron"} | (source or {})
        keys = {"steps": 10, "batch_size": 16, "threads": 0, "allow": ["restart_epoch"]} | keys
        sources = {name: own | {"path": path} for name, path in zip("ab", paths, strict=True)}
        micro_batch, cache_dir = {"size": 4, "balance": balance}, str(tmp_path / "cache")
        return causal_loader(sources, 16, method, micro_batch=micro_batch, cache_dir=cache_dir, **keys)

    return make


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(LIMITS, "cost_chunk_draws", 8)
    monkeypatch.setattr(LIMITS, "cost_part_draws", (16, 32))
    with as_if_large(4, 99):
        yield


def assert_balanced(loader, plain, power=2):
    for batch, unbalanced in zip(loader, plain, strict=True):
        costs = [sum(np.bincount(ids)[1:] ** power) for ids in unbalanced["segment_ids"]]
        order = balance(np.array(costs), 4)
        assert_same_batch(batch, {name: field[order] for name, field in unbalanced.items()})


@pytest.mark.parametrize(
    ("method", "source"),
    [
        ("concat", {}),
        ("none", {}),
        ("concat", {"shuffle_window": 50}),
        ("best_fit", {"shuffle_window": 50}),
        ("concat", {"packing": {"shuffle_documents": True}}),
    ],
)
def test_a_prepared_run_weighs_no_row_and_has_the_same_batches(make, large, monkeypatch, method, source):
    plain = make(method, source, "none", stages=STAGES)
    assert_balanced(unprepared := make(method, source, stages=STAGES), plain)
    prepare(run_of(unprepared).settings, runner=None)
    monkeypatch.delattr(PackedRows, "work")
    assert_balanced(make(method, source, stages=STAGES, cache="require"), plain)


def test_best_fit_needs_no_table(make, large, caplog):
    assert_balanced(make("best_fit"), make("best_fit", balance="none"))
    list(make("best_fit", host=(0, 4)))
    assert not caplog.records


@pytest.mark.parametrize("other", [{"seed": 1}, {"shuffle": False}, {"source": {"records": [1, 200]}}])
def test_a_table_serves_no_other_order_or_measure(make, large, other):
    prepare(run_of(make()).settings, runner=None)
    assert_balanced(make(**other), make(balance="none", **other))
    assert_balanced(make(balance="tokens"), make(balance="none"), power=1)


def test_past_its_table_a_host_reads_the_lengths_and_says_so_once(make, large, caplog):
    prepare(run_of(make(steps=None)).settings, runner=None)  # which covers an epoch: 12 steps
    host = make(steps=None, cache="require", host=(0, 4))
    with caplog.at_level(logging.WARNING):
        host.batch(11)
        assert not caplog.records
        host.batch(30), host.batch(31)
    assert ["run `prepare`" in record.message for record in caplog.records] == [True]
    assert_balanced(make(steps=32, cache="require"), make(steps=32, balance="none"))


def test_workers_build_the_parts_that_a_dry_run_lists(make):
    settings = run_of(make(source={"shuffle_window": 50}, method="best_fit")).settings

    def pending():
        listed = list_pending(settings, run_context(settings), workers=2)
        return [work.source for work in listed if work.artifact == "row costs"]

    prepare(dataclasses.replace(settings, micro_batch=None), runner=None)
    assert pending() == ["a", "b"]
    runner = Processes(1)
    runner.least_worth_sharing = 0
    try:
        prepare(settings, runner)
    finally:
        runner.close()
    assert not pending()
