"""With a `convention`, the ranks' tensors are those that the replaced loaders gave."""

import json

import numpy as np
import pytest
import torch

from jax_pretrain_data.torch import TorchLoader
from tests.originals import bert, blend
from tests.support import DATA, causal_loader

PACKER = json.loads((DATA / "sft/original.json").read_text())


def gathered(loader):
    """The real rows of two ranks, in the order of the stream."""
    steps = zip(*(TorchLoader(loader, rank, world_size=2) for rank in range(2)), strict=True)
    shares = [share for step in steps for share in step]
    real = torch.cat([share["row_mask"] for share in shares])
    dense = [name for name, field in shares[0].items() if len(field) == len(shares[0]["row_mask"])]
    return {name: torch.cat([share[name] for share in shares])[real] for name in dense}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, torch.from_numpy(expected), rtol=0, atol=0)


@pytest.mark.parametrize("case", ["blend_two", "empty_sequences_both_flags"])
def test_megatron(case):
    rows = gathered(blend(case, "megatron"))
    for name, expected in np.load(DATA / f"megatron/{case}.npz").items():
        assert_equal(rows[name], expected if expected.dtype.kind == "f" else expected.astype(np.int64))


@pytest.mark.parametrize(("name", "file"), [("colossalai", "dense.h5"), ("mlperf", "varlen.hdf5")])
def test_bert(name, file):
    rows = gathered(bert(name, file, micro_batch={"size": 4}))
    for key, expected in np.load(DATA / f"bert/{name}.npz").items():
        assert_equal(rows[key], expected.astype(np.int64))


@pytest.mark.parametrize("rank", range(3))
def test_paddle(rank):
    (share,) = TorchLoader(bert("paddle", batch_size=24), rank, world_size=3)
    theirs = {
        key[3:]: value for key, value in np.load(DATA / "bert/paddle.npz").items() if key[1] == str(rank)
    }
    for name in ("input_ids", "segment_ids", "input_mask", "next_sentence_labels"):
        assert_equal(share[name], theirs[name])
    for name in ("masked_lm_positions", "masked_lm_labels"):
        assert share[name][0, : len(theirs[name])].tolist() == theirs[name].tolist()
    assert_equal(share["masked_lm_scale"][0], theirs["mask_token_num"])


@pytest.mark.parametrize("case", PACKER["sp_split"], ids=lambda case: f"{case['mode']}-{case['ranks']}")
def test_the_mllm_trainer_packer(case):
    examples, ranks = PACKER["examples"], case["ranks"]
    records = [
        {"input_ids": ids, "labels": labels}
        for ids, labels in zip(examples["input_ids"], examples["labels"], strict=True)
    ]
    layout = [{"kind": "sequence_layout", "layout": "zigzag", "shards": ranks}] * (case["mode"] != "ulysses")
    transforms = [{"kind": "next_token"}, *layout, {"kind": "convention", "name": "transformers"}]
    loader = causal_loader(records, 16, "none", transforms=transforms, shuffle=False, epochs=1)
    for rank in range(ranks):
        (share,) = TorchLoader(loader, rank, ranks, sequence_shards=ranks)
        theirs = {name: torch.tensor(rows[rank::ranks]) for name, rows in case["output"].items()}
        assert share["input_ids"].equal(theirs["input_ids"])
        assert share["shift_labels"].equal(theirs["labels"])
        is_real = theirs["input_ids"] != PACKER["pad_token_id"]  # Its padding has the last position.
        assert share["position_ids"].equal(theirs["position_ids"] * is_real)
