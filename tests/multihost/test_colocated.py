"""Colocated loaders give the plain loader's batches, in every shard of one process and of two."""

import pickle

import numpy as np
import pytest

from tests.multihost import colocated
from tests.multihost.launcher import launch

pytestmark = pytest.mark.xdist_group("colocated")


@pytest.fixture(scope="module", params=[1, 2])
def launched(request, tmp_path_factory):
    folder, processes = tmp_path_factory.mktemp("colocated"), request.param
    colocated.write_data(folder)
    expected = {case: list(colocated.loader(folder, case)) for case in colocated.CASES}
    launch(colocated.__file__, [folder], folder, processes=processes, devices=4 // processes)
    return expected, [pickle.loads((folder / f"{i}.pickle").read_bytes()) for i in range(processes)]


@pytest.mark.parametrize("case", colocated.CASES)
def test_every_shard_is_the_plain_loaders(launched, case):
    expected, processes = launched[0][case], launched[1]
    shapes = [batch["input_ids"].shape for batch in expected]
    assert len(set(shapes)) == 3 if case == "stages" else not expected[-1]["row_mask"].all()
    for recorded in (process[case] for process in processes):
        for run, wanted in (("straight", expected), ("resumed", expected), ("alone", expected[:1])):
            for batch, whole in zip(recorded[run], wanted, strict=True):
                assert batch.keys() == whole.keys()
                for name, (shape, shards) in batch.items():
                    assert shape == whole[name].shape and len(shards) == 4 // len(processes)
                    for index, shard in shards:
                        np.testing.assert_array_equal(shard, whole[name][index], name, strict=True)
