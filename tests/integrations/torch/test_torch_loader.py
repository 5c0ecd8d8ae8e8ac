import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
from jax_pretrain_data.torch import TorchLoader
from tests.support import RECIPES, causal_loader, numbered_documents, state_after, write_corpus

pytestmark = pytest.mark.filterwarnings("ignore:os.fork", "ignore:This DataLoader will create")


@pytest.fixture
def loader(tmp_path):
    corpus = jpd.sources.Megatron(path=write_corpus(tmp_path / "corpus", numbered_documents([7, 20, 3] * 7)))
    return causal_loader(corpus, 8, epochs=1)


def assert_same_steps(tensors, arrays):
    for actual, expected in zip(tensors, arrays, strict=True):
        assert {name: field.tolist() for name, field in actual.items()} == {
            name: field.tolist() for name, field in expected.items()
        }


def test_two_gloo_ranks_together_equal_the_jax_batch_of_every_recipe(checkout, tmp_path):
    command = [sys.executable, Path(__file__).with_name("rank.py"), tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([*command, str(rank), *RECIPES], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = torch.load(tmp_path / "gathered.pt")
    mesh = Mesh(np.array(jax.devices()[:2]), ("devices",))
    for recipe in RECIPES:
        spec = PartitionSpec(None, "devices") if "sequence_parallel" in recipe else PartitionSpec("devices")
        batches = iter(jpd.Loader.from_config(f"configs/{recipe}.yaml", sharding=NamedSharding(mesh, spec)))
        for *shares, expected in zip(first[recipe][0], second[recipe][0], batches, strict=False):
            assert shares[0].keys() == shares[1].keys() == expected.keys()
            for name, field in expected.items():
                for share, shard in zip(shares, field.addressable_shards, strict=True):
                    # Pixels are normalised by NumPy on one side and by XLA on the other.
                    tolerance = 1e-4 if name == "images" else 0
                    np.testing.assert_allclose(
                        share[name], shard.data, rtol=0, atol=tolerance, err_msg=recipe
                    )
        assert first[recipe][1] == second[recipe][1] == batches.get_state()


def test_integers_are_int64_but_pixels_stay_bytes():
    rows = [
        {
            "images": np.ones((2, 2, 3), np.uint8),
            "class_ids": np.uint8(1),
            "x": np.ones(1, jax.numpy.bfloat16),
        }
    ]
    (batch,) = TorchLoader(jpd.Loader(sources={"data": rows}, batch_size=1, epochs=1))
    assert {name: field.dtype for name, field in batch.items()} == {
        "images": torch.uint8,
        "class_ids": torch.int64,
        "x": torch.bfloat16,
        "row_mask": torch.bool,
        "source_ids": torch.int64,
    }


def test_consecutive_ranks_share_rows_and_split_tokens():
    loader = causal_loader(numbered_documents([16]), 4, shuffle=False, accumulation_steps=2)
    shares = [next(iter(TorchLoader(loader, rank, 4, sequence_shards=2))) for rank in range(4)]
    assert [share["input_ids"].tolist() for share in shares] == [
        [[[1, 2]], [[9, 10]]],
        [[[3, 4]], [[11, 12]]],
        [[[5, 6]], [[13, 14]]],
        [[[7, 8]], [[15, 16]]],
    ]


@pytest.mark.parametrize(("workers", "start"), [(0, None), (2, "fork"), (2, "spawn")])
def test_a_jax_state_resumes_under_a_data_loader(loader, workers, start):
    """After https://github.com/pytorch/pytorch/issues/11887: the files are open before the workers start."""
    dataset = TorchLoader(loader)
    dataset.load_state_dict(state_after(loader, 2))
    batches = torch.utils.data.DataLoader(dataset, None, num_workers=workers, multiprocessing_context=start)
    assert len(batches) == len(loader) - 2
    assert_same_steps(batches, list(loader)[2:])
    assert dataset.state_dict(step=4) == state_after(loader, 4)
    if workers:
        with pytest.raises(jpd.ConfigError, match=r"state_dict\(step="):
            dataset.state_dict()


def test_a_torch_state_resumes_in_jax(loader):
    dataset = TorchLoader(loader, rank=1, world_size=2)
    steps = iter(dataset)
    next(steps), next(steps), next(steps)
    batches = iter(loader)
    batches.set_state(dataset.state_dict())
    assert_same_steps(batches, list(loader)[3:])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 3), "batch_size: 4"),
        ((2, 2), "rank: 2"),
        ((0, 4, 3), "sequence_shards: 3"),
        ((None, 2), "give both"),
    ],
)
def test_ranks_that_do_not_fit_are_refused(loader, arguments, message):
    with pytest.raises(jpd.ConfigError, match=message):
        TorchLoader(loader, *arguments)


def test_a_loader_that_is_already_one_host_is_not_given_whole():
    with pytest.raises(jpd.ConfigError, match="^host: rank and world_size decide"):
        TorchLoader(causal_loader(numbered_documents([9] * 30), 8, host=(1, 2)))


def test_a_step_may_be_any_integer_from_zero(loader):
    assert TorchLoader(loader).state_dict(torch.tensor(2)) == state_after(loader, 2)
    with pytest.raises(jpd.ConfigError, match="step: got -1"):
        TorchLoader(loader).state_dict(-1)


def test_rows_without_tokens_are_not_given_whole_to_every_sequence_shard():
    loader = jpd.Loader(sources={"data": [{"x": [1, 2]}]}, batch_size=1)
    with pytest.raises(jpd.ConfigError, match="no field .* runs over tokens"):
        next(iter(TorchLoader(loader, 0, 2, sequence_shards=2)))


def test_ranks_follow_a_change_of_length():
    stages = [{"step": 1, "length": 16, "batch_size": 2}]
    loader = causal_loader(
        numbered_documents([9] * 30), 8, packing={"max_length": 16}, stages=stages, steps=3
    )
    halves = [TorchLoader(loader, rank, 2, sequence_shards=2) for rank in range(2)]
    for left, right, whole in zip(*halves, loader, strict=True):
        assert torch.cat([left["targets"], right["targets"]], 1).tolist() == whole["targets"].tolist()
    assert whole["targets"].shape == (2, 16)
