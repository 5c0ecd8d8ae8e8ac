import grain
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_pretrain_data as jpd
from jax_pretrain_data._src.storage import native_reads
from tests.support import assert_same_batch, causal_loader, joined, numbered_documents, segments, write_corpus

document_lengths = st.lists(st.integers(0, 30), min_size=1, max_size=25).filter(any)


def test_a_worked_example():
    """After https://github.com/meta-pytorch/torchtune/issues/1177."""
    batch = causal_loader([[1, 2, 3], [4, 5, 6, 7]], 5, batch_size=3, epochs=1, shuffle=False).batch(0)
    assert {name: field.tolist() for name, field in batch.items()} == {
        "input_ids": [[1, 2, 3, 4, 5], [6, 7, 0, 0, 0], [0] * 5],
        "targets": [[2, 3, 0, 5, 6], [7, 0, 0, 0, 0], [0] * 5],
        "loss_weights": [[1, 1, 0, 1, 1], [1, 0, 0, 0, 0], [0] * 5],
        "segment_ids": [[1, 1, 1, 2, 2], [1, 1, 0, 0, 0], [0] * 5],
        "positions": [[0, 1, 2, 0, 1], [0, 1, 0, 0, 0], [0] * 5],
        "row_mask": [True, True, False],
        "source_ids": [0, 0, -1],
    }


@given(document_lengths, st.integers(1, 40), st.integers(0, 99), st.integers(1, 3))
def test_every_token_appears_once_an_epoch_with_its_true_next_token(
    tmp_path_factory, lengths, length, seed, files
):
    documents, folder = numbered_documents(lengths), tmp_path_factory.mktemp("corpus")
    for number in range(files):
        write_corpus(folder / str(number), documents[number::files], ["<u2", "<i4", "<i8"][number])
    rows = -(-sum(lengths) // length)
    loader = causal_loader(jpd.sources.Megatron(path=folder), length, seed=seed, epochs=2, batch_size=rows)
    last_tokens = [document[-1] for document in documents if document]
    assert len(loader) == 2
    for step, epoch in enumerate(loader):
        ids, real = epoch["input_ids"], epoch["segment_ids"] > 0
        assert sorted(ids[real]) == list(range(1, sum(lengths) + 1))
        assert (~real.all(axis=1)).sum() <= 1
        trained = real & ~np.isin(ids, last_tokens)
        assert np.array_equal(epoch["loss_weights"], trained)
        assert np.array_equal(epoch["targets"], (ids + 1) * trained)
        assert all(positions == list(range(len(positions))) for positions in segments(epoch, "positions"))
        traced = [span for row in loader.trace(step) for span in row]
        stored = [documents[int(span.file[-5]) :: files][span.record] for span in traced]
        assert [one[span.start : span.stop] for one, span in zip(stored, traced, strict=True)] == segments(
            epoch
        )


def test_the_cuts_move_from_epoch_to_epoch():
    loader = causal_loader(numbered_documents([1000]), 100, batch_size=10)
    assert len({int(loader.batch(epoch)["input_ids"][:, 0].min()) for epoch in range(10)}) > 5


def test_boundaries_and_padding_come_from_lengths_not_from_values():
    batch = causal_loader([[5, 0], [7, 0, 0]], 6, shuffle=False, batch_size=1, packing={"pad_id": 7}).batch(0)
    assert batch["input_ids"].tolist() == [[5, 0, 7, 0, 0, 7]]
    assert batch["loss_weights"].tolist() == [[1, 0, 1, 1, 0, 0]]


class Unchanged(grain.transforms.Map):
    def map(self, row):
        return dict(row)


@given(
    document_lengths, st.sampled_from(["concat", "split", "truncate"]), st.sampled_from(["best_fit", "none"])
)
def test_next_token_is_the_same_fused_or_apart(lengths, cut, method):
    records = [
        {"input_ids": ids, "labels": [-100 if t % 3 else t + 500 for t in ids]}
        for ids in numbered_documents(lengths)
    ]
    keys = {"method": "concat"} if cut == "concat" else {"method": method, "packing": {"overlong": cut}}
    keys["allow"] = "shifted_labels"
    fused, apart = (
        causal_loader(
            {f"s{lengths}": records}, 19, epochs=1, transforms=[*first, jpd.transforms.NextToken()], **keys
        )
        for first in ([], [Unchanged()])
    )
    assert_same_batch(joined(fused), joined(apart))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"records": [2, 4]}, [3, 4]),
        ({"records": [98, 999]}, [99, 100]),
        ({"fraction": [0.27, 0.29]}, [28, 29]),
    ],
)
def test_splits(tmp_path, keys, expected):
    source = jpd.sources.Megatron(
        path=write_corpus(tmp_path / "corpus", numbered_documents([1] * 100)), **keys
    )
    loader = causal_loader(source, 1, epochs=1, batch_size=2, shuffle=False)
    assert joined(loader)["input_ids"].ravel().tolist() == expected
    assert [row[0].record + 1 for row in loader.trace(0)] == expected
    assert [record["input_ids"][0] for record in source] == expected


def test_an_empty_split_or_source_is_an_error(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", [[1], [2]])
    with pytest.raises(
        jpd.ConfigError, match=r"sources.data.records: \[5, 9\] selects none of the 2 records"
    ):
        causal_loader(jpd.sources.Megatron(path=corpus, records=[5, 9]), 4)
    for empty in ([], [[], []], jpd.sources.Megatron(path=write_corpus(tmp_path / "empty", []))):
        with pytest.raises(jpd.DataError, match="'data' (is empty|gives no rows)"):
            causal_loader(empty, 4)


def test_a_sources_own_packing_overrides_all_but_the_length(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", [[1, 2, 3], [4, 5, 6]])
    sources = {
        "a": jpd.sources.Megatron(path=corpus),
        "b": jpd.sources.Megatron(path=corpus, packing={"method": "none"}),
    }
    batch = causal_loader(sources, 4, shuffle=False, packing={"pad_id": 9}).batch(0)
    assert batch["input_ids"].tolist() == [[1, 2, 3, 4], [5, 6, 9, 9], [1, 2, 3, 9], [4, 5, 6, 9]]
    with pytest.raises(jpd.ConfigError, match="sources.data.packing.length"):
        causal_loader(jpd.sources.Megatron(path=corpus, packing={"length": 8}), 4)


@pytest.mark.parametrize("dtype", ["<u2", "<i4"])
@pytest.mark.parametrize(
    "packing", [{}, {"method": "best_fit", "overlong": "split"}, {"method": "none", "overlong": "truncate"}]
)
def test_compiled_reads_give_the_rows_of_pythons(tmp_path, monkeypatch, dtype, packing):
    documents = numbered_documents(np.random.default_rng(0).integers(0, 200, 500))
    source = jpd.sources.Megatron(path=write_corpus(tmp_path / "c", documents, dtype), records=[3, 490])
    compiled, plain = (
        iter(causal_loader(source, 64, packing=packing, batch_size=128, epochs=2)) for _ in range(2)
    )
    expected = joined(compiled)
    monkeypatch.setattr(native_reads, "IS_AVAILABLE", False)
    assert_same_batch(joined(plain), expected)
    assert compiled.metrics()["sources"] == plain.metrics()["sources"]
    assert compiled.metrics()["bytes_read"] >= 2 * 400 * 32


@pytest.mark.parametrize("place", [0, 15, 16, 29])
def test_a_corpus_that_is_read_in_place_is_still_checked(tmp_path, place):
    documents = numbered_documents([30] * 1000)
    documents[0][place] = -7
    source = jpd.sources.Megatron(path=write_corpus(tmp_path / "c", documents, "<i4"))
    loader = causal_loader(source, 16, shuffle=False, batch_size=2)
    with pytest.raises(jpd.DataError, match="c.bin record 0: it holds -7"):
        loader.batch(0)
    loader.batch(5)
    (tmp_path / "c.bin").write_bytes(b"")
    with pytest.raises(jpd.DataError, match="c.bin: the file changed"):
        loader.batch(5)
