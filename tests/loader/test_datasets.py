"""The loader among Grain's datasets."""

import dataclasses
import json
import pickle
import typing

import grain
import orbax.checkpoint as ocp
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.loader.config import Keys
from jax_pretrain_data._src.loader.settings import Settings
from tests.support import assert_same_batch, causal_loader, numbered_documents, numbered_rows


def first_id(batch):
    return batch["id"][0].item()


def with_noise(number, rng):
    return number, rng.integers(1000)


@pytest.fixture
def loader():
    return jpd.Loader(sources={"data": numbered_rows(12)}, batch_size=2, epochs=1)


def test_a_map_dataset_gives_each_step(loader):
    steps = pickle.loads(pickle.dumps(loader.as_map_dataset()))
    assert isinstance(steps, grain.MapDataset) and len(steps) == 6
    assert_same_batch(steps[4], loader.batch(4))
    assert list(steps[1::2].map(first_id)) == list(map(first_id, loader))[1::2]
    assert (
        grain.experimental.get_element_spec(steps)
        == grain.experimental.get_element_spec(loader)
        == loader.spec()
    )


def test_a_mapped_loader_keeps_its_length_metrics_and_state_and_gives_grains_random_numbers(loader):
    mapped = loader.map(first_id).random_map(with_noise, seed=3)
    grains = grain.IterDataset.random_map(grain.IterDataset.map(loader, first_id), with_noise, seed=3)
    assert len(mapped) == 6 and list(pickle.loads(pickle.dumps(mapped))) == list(grains)
    batches = iter(mapped)
    next(batches)
    assert batches.metrics()["step"] == 1
    plain = iter(loader)
    plain.set_state(batches.get_state())
    assert_same_batch(next(plain), loader.batch(1))


@pytest.mark.parametrize("saved_by", ["this release", "release 1"])
def test_a_mapped_iterators_checkpoint_loads_on_another_process_count(loader, tmp_path, saved_by):
    mapped = loader.map(first_id).random_map(with_noise, seed=3)
    # Release 1 left mapping, and so saving, to Grain.
    grains = grain.IterDataset.random_map(grain.IterDataset.map(loader, first_id), with_noise, seed=3)
    batches = iter(grains if saved_by == "release 1" else mapped)
    next(batches)
    ocp.v1.save_checkpointables(tmp_path / "saved", {"data": batches})
    for path in (tmp_path / "saved").rglob("process_0-of-1.json"):
        assert "index_for_rng" in json.loads(path.read_text())
        path.rename(path.with_name("process_0-of-4.json"))
    restored = iter(mapped)
    ocp.v1.load_checkpointables(tmp_path / "saved", {"data": restored})
    assert list(restored) == list(batches)


def test_an_exhausted_iterator_can_go_back(loader):
    batches = iter(loader.map(first_id))
    state, first = batches.get_state(), list(batches)
    batches.set_state(state)
    assert list(batches) == first


def test_metrics_and_grains_statistics_show_each_stage(monkeypatch):
    transforms = [{"kind": "next_token"}, {"kind": "sequence_layout", "layout": "zigzag", "shards": 2}]
    # Grain reads its flags only once they are parsed, which would outlast this test.
    monkeypatch.setattr(type(grain.config), "get_or_default", lambda _, name: name == "py_debug_mode")
    loader = causal_loader(numbered_documents([50]), 8, transforms=transforms, threads=0)
    batches = iter(loader)
    for _ in range(3):
        next(batches)
    # Grain offers the table only in its log, a minute later.
    (statistics := loader._graph._on_host._stats).report()
    nodes = statistics._get_execution_summary().nodes.values()
    for stage in ("HostSharding", "reading and packing", "SequenceLayout"):
        (node,) = (node for node in nodes if stage in node.name)
        assert node.total_processing_time_ns > 0
    for stage in ("scheduling", "reading and packing", "SequenceLayout", "placement"):
        assert batches.metrics()["seconds"][stage] > 0


def test_editors_see_exactly_the_loaders_keys():
    assert set(typing.get_type_hints(Keys)) == {field.name for field in dataclasses.fields(Settings)}
