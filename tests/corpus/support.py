"""Makes small sources take the paths of large ones."""

import contextlib
import json

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.core.limits import LIMITS
from tests.support import assert_same_batch, write_corpus


@contextlib.contextmanager
def as_if_large(page=4, pieces_a_part=16):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LIMITS, "lengths_in_memory", 0)
        patch.setattr(LIMITS, "length_page_sizes", (page,))
        patch.setattr(LIMITS, "pieces_per_part", pieces_a_part)
        patch.setattr(LIMITS, "shards_per_index_part", 2)
        patch.setattr(LIMITS, "records_per_subset_part", pieces_a_part)
        patch.setattr(LIMITS, "entry_bytes_in_memory", -1)
        yield


def write_source(folder, form, files):
    """`files` has each one's documents. Returns the source's keys."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, documents in enumerate(files):
        if form == "json":
            lines = (json.dumps({"input_ids": list(map(int, one))}) + "\n" for one in documents)
            (folder / f"{number}.jsonl").write_text("".join(lines))
        else:
            write_corpus(folder / str(number), documents, form)
    return {"format": "json" if form == "json" else "megatron", "path": str(folder)}


def random_files(rng, count, records=30, longest=40):
    """Some files and many records are empty, but never the first."""
    sizes = [rng.integers(0, records) * (rng.random() < 0.8) for _ in range(count)]
    files = [
        [rng.integers(1, 999, rng.integers(longest) * (rng.random() < 0.8)) for _ in range(n)] for n in sizes
    ]
    files[0].insert(0, np.array([7, 8]))
    return files


def loader(sources, method="concat", packing=None, **keys):
    packing = {
        "method": method,
        "length": 16,
        **({"overlong": "split"} if method != "concat" else {}),
        **(packing or {}),
    }
    keys = {"batch_size": 8, "transforms": [{"kind": "next_token"}], **keys}
    return jpd.Loader(sources=sources, packing=packing, **keys)


def assert_same_run(actual, expected, steps=range(6)):
    for step in steps:
        assert_same_batch(actual.batch(step), expected.batch(step))
        assert actual.trace(step) == expected.trace(step)
