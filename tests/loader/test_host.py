"""`Loader(host=(index, count))`."""

import pickle

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
from tests.support import (
    CountingSource,
    assert_same_batch,
    causal_loader,
    joined,
    numbered_documents,
    numbered_rows,
    state_after,
)

DOCUMENTS = numbered_documents([5, 17, 2, 9] * 12)


def test_a_host_reads_and_gives_only_its_contiguous_share():
    source = CountingSource(numbered_rows(100))
    config = {"sources": {"data": source}, "batch_size": 8, "shuffle": False}
    loader = jpd.Loader.from_config(config, host=(2, 4))
    source.reads.clear()
    ids = loader.batch(3)["id"]
    assert isinstance(ids, np.ndarray) and ids.tolist() == source.reads == [28, 29]
    assert [spans[0].record for spans in loader.trace(3)] == list(range(24, 32))


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize(
    "keys",
    [
        {"epochs": 1},  # It ends in filler.
        {"steps": 3, "accumulation_steps": 2},
        {"epochs": 1, "micro_batch": {"size": 2, "balance": "attention", "varlen": True, "max_segments": 8}},
        {"steps": 3, "packing": {"max_length": 40}, "stages": [{"step": 1, "batch_size": 8, "length": 40}]},
    ],
    ids=["padded", "accumulated", "balanced", "staged"],
)
def test_the_shares_join_to_the_whole_batch_and_have_their_spec(keys, count):
    whole = causal_loader(DOCUMENTS, 20, batch_size=16, **keys)
    hosts = [causal_loader(DOCUMENTS, 20, batch_size=16, host=(i, count), **keys) for i in range(count)]
    axis = int("accumulation_steps" in keys)
    for step, (batch, *shares) in enumerate(zip(whole, *hosts, strict=True)):
        assert_same_batch({name: np.concatenate([s[name] for s in shares], axis) for name in batch}, batch)
        spec = {name: (field.shape, field.dtype) for name, field in hosts[-1].spec(step).items()}
        for given in (shares[-1], hosts[-1].warmup_batch(step)):
            assert {name: (field.shape, field.dtype) for name, field in given.items()} == spec


def test_a_state_resumes_on_any_number_of_hosts():
    whole = causal_loader(DOCUMENTS, 8)
    state = state_after(causal_loader(DOCUMENTS, 8, host=(3, 4)), 2)
    assert state == state_after(whole, 2)
    batches = iter(causal_loader(DOCUMENTS, 8, host=(1, 2)))
    batches.set_state(state)
    assert_same_batch(next(batches), {name: field[2:] for name, field in whole.batch(2).items()})


def test_validation_and_copies_keep_the_host():
    hosts = [causal_loader(DOCUMENTS, 8, holdout=0.3, host=(index, 2)) for index in range(2)]
    whole = causal_loader(DOCUMENTS, 8, holdout=0.3)
    assert_same_batch(joined(host.validation().batch(0) for host in hosts), whole.validation().batch(0))
    assert_same_batch(joined(pickle.loads(pickle.dumps(host)).batch(1) for host in hosts), whole.batch(1))


@pytest.mark.parametrize("host", [(2, 2), (-1, 2), (0, 0), (0.0, 2), (0, 1, 2), 1, "01"], ids=str)
def test_a_host_is_an_index_and_a_count(host):
    with pytest.raises(jpd.ConfigError, match=r"^host: got .* must be \(index, count\)"):
        causal_loader(DOCUMENTS, 8, host=host)


def test_a_count_that_does_not_divide_the_batch_or_a_sharding_too_is_refused():
    with pytest.raises(jpd.ConfigError, match=r"batch_size: 4 is not divisible by the number of hosts \(3\)"):
        causal_loader(DOCUMENTS, 8, host=(0, 3))
    sharding = NamedSharding(Mesh(jax.devices()[:1], ("data",)), PartitionSpec("data"))
    with pytest.raises(jpd.ConfigError, match="^host: .* Keep one of the two"):
        causal_loader(DOCUMENTS, 8, host=(0, 1), sharding=sharding)
