import grain
import numpy as np
import pytest
import torch

import jax_pretrain_data as jpd
from tests.support import assert_same_batch, causal_loader, joined, numbered_documents, segments, write_corpus

DOCUMENTS = numbered_documents([3, 20, 1, 7, 8, 2])
FORMS = {
    "lists": lambda: DOCUMENTS,
    "arrays": lambda: [{"input_ids": np.array(ids), "labels": np.array(ids), "id": "x"} for ids in DOCUMENTS],
    "padded": lambda: [{"input_ids": [*ids, 0], "attention_mask": [1] * len(ids) + [0]} for ids in DOCUMENTS],
    "tensors": lambda: [torch.tensor(ids) for ids in DOCUMENTS],
    "grain": lambda: grain.MapDataset.source(DOCUMENTS).map(lambda ids: {"input_ids": ids}),
}
PACKINGS = [("concat", {}), ("best_fit", {"overlong": "split"}), ("none", {"overlong": "truncate"})]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("method", "packing"), PACKINGS)
def test_a_foreign_source_gives_the_batches_of_the_same_records_in_a_file(tmp_path, form, method, packing):
    stored = jpd.sources.Megatron(path=write_corpus(tmp_path / "corpus", DOCUMENTS))
    ours, theirs = (
        joined(causal_loader(one, 8, method, packing=packing, epochs=2)) for one in (stored, FORMS[form]())
    )
    assert_same_batch(theirs, ours)


def test_texts_and_mixed_records_are_tokenised_as_they_are_read():
    source = ["a", {"prompt": "b", "completion": "c"}, [7, 8]]
    keys = {"tokenizer": {"path": "bytes"}, "allow": ["missing_columns"]}
    batch = causal_loader(source, 8, shuffle=False, epochs=1, **keys).batch(0)
    assert batch["input_ids"][0].tolist() == [97, 256, 98, 99, 256, 7, 8, 0]
    assert batch["targets"][0].tolist() == [256, 0, 99, 256, 0, 8, 0, 0]


@pytest.mark.parametrize("bad", [None, [-1, 2], {"input_ids": [1, 2], "labels": [1]}])
@pytest.mark.parametrize("method", ["concat", "best_fit", "none"])
def test_a_bad_record_is_named_or_masked(bad, method):
    source = [[1, 2], bad, [3, 4]]
    with pytest.raises(jpd.DataError, match="data record 1: "):
        list(causal_loader(source, 8, method, epochs=1))
    batch = joined(causal_loader(source, 8, method, epochs=1, shuffle=False, bad_records="mask"))
    assert sorted(filter(None, segments(batch))) == [[1, 2], [3, 4]]
    assert batch["loss_weights"].sum() == 2


def test_a_record_that_changes_length_is_an_error():
    source = [[1, 2], [3]]
    loader = causal_loader(source, 8, "best_fit", epochs=1)
    loader.batch(0)
    source[1] = [3, 4]
    with pytest.raises(jpd.DataError, match="data record 1: it has 2 tokens, but had 1"):
        loader.batch(0)


def test_a_masked_record_is_counted_in_every_run_and_its_repair_is_noticed():
    records = [[number] for number in range(1000)]
    records[3] = {"nope": 1}
    for _ in range(2):
        assert iter(causal_loader(records, 8, bad_records="mask")).metrics()["bad_records"] == 1
    records[3] = [3]
    with pytest.raises(jpd.DataError, match="data record 3: it has 1 tokens, but had 0"):
        causal_loader(records, 8, bad_records="mask")
