import json
import shutil
import tracemalloc

import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.formats.text import TextShard
from tests.formats.columns import documents, epoch, spare_descriptors, token_lists
from tests.support import assert_same_batch, causal_loader, segments

# In chunks of one record, each needs a wider layout than the last.
WIDENING = [
    {"input_ids": [1, 2]},
    {"input_ids": [3, 2**31 - 1]},
    {"input_ids": [0, 0, 5], "labels": [-100, -100, 5]},
    {"input_ids": [6, 7], "labels": [6, 9]},
]
MIXED = ["missing_columns", "shifted_labels"]


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return jpd.sources.Json(path=path)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("chunk", [1, 100])
def test_every_layout_survives_the_loss_of_the_cache_in_mid_run(tmp_path, limits, cache_dir, count, chunk):
    limits(chunk_records=chunk)
    source = jsonl(tmp_path / "a.jsonl", WIDENING[:count])
    loader = causal_loader(source, 4, "none", epochs=1, shuffle=False, allow=MIXED)
    batch = loader.batch(0)
    assert segments(batch) == [record["input_ids"] for record in WIDENING[:count]]
    assert segments(batch, "targets") == [[2, 0], [2**31 - 1, 0], [0, 5, 0], [9, 0]][:count]
    assert segments(batch, "loss_weights") == [[1, 0], [1, 0], [0, 1, 0], [1, 0]][:count]
    shutil.rmtree(cache_dir)
    assert_same_batch(loader.batch(0), batch)


def test_files_of_different_layouts_make_one_source(tmp_path):
    (tmp_path / "parts").mkdir()
    for number, record in enumerate(WIDENING):
        jsonl(tmp_path / f"parts/{number}.jsonl", [record])
    whole = jsonl(tmp_path / "all", WIDENING)
    assert_same_batch(
        epoch(jpd.sources.Json(path=tmp_path / "parts"), allow=MIXED), epoch(whole, allow=MIXED)
    )


def test_an_interrupted_run_carries_on_and_an_edit_is_seen(tmp_path, monkeypatch):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(name)
    scanned, scan = [], TextShard.chunks_to_tokenise

    def scan_until_b(reader, *how):
        scanned.append(reader.file.name[0])
        yield from scan(reader, *how)
        if scanned == ["a", "b"]:
            raise KeyboardInterrupt

    monkeypatch.setattr(TextShard, "chunks_to_tokenise", scan_until_b)
    source = jpd.sources.Text(path=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        documents(source)
    assert documents(source) == documents(source) == ["a", "b", "c"]
    (tmp_path / "a.txt").write_text("z")
    assert documents(source) == ["z", "b", "c"]
    assert "".join(scanned) == "abbca"


def test_other_settings_never_meet_a_stale_cache(tmp_path):
    source = jsonl(tmp_path / "a.jsonl", [{"text": "a", "body": "b"}])
    assert token_lists(source) == [[97, 256]]
    assert token_lists(source, tokenizer={"path": "bytes", "eos_id": 0}) == [[97, 0]]
    assert token_lists(jpd.sources.Json(path=source.path, columns={"text": "body"})) == [[98, 256]]


def test_a_masked_record_moves_no_other_and_is_still_an_error_from_the_cache(tmp_path):
    source = jsonl(tmp_path / "a.jsonl", [{"text": "a"}, {"text": None}, {"text": "c"}])
    batch = epoch(source, bad_records="mask")
    assert (batch["row_mask"][:3].tolist(), batch["input_ids"][:3, 0].tolist()) == (
        [True, False, True],
        [97, 0, 99],
    )
    with pytest.raises(jpd.DataError, match="a.jsonl line 2: 'text' is null"):
        epoch(source)


def test_tokenising_takes_far_less_memory_than_its_tokens(tmp_path, limits):
    limits(chunk_bytes=1 << 16)
    (tmp_path / "small.txt").write_text("x")
    (tmp_path / "large.txt").write_text(("x" * 9999 + "\n") * 2000)
    documents(jpd.sources.Text(path=tmp_path / "small.txt"))
    tracemalloc.start()
    try:
        loader = causal_loader(
            jpd.sources.Text(path=tmp_path / "large.txt"), 1000, tokenizer={"path": "bytes"}, epochs=1
        )
        assert len(loader) == 5000
        # The cache's writer reads its spooled arrays back through one buffer of 16 MiB.
        assert tracemalloc.get_traced_memory()[1] < 24 << 20
    finally:
        tracemalloc.stop()


def test_many_files_need_few_descriptors(tmp_path):
    for number in range(200):
        (tmp_path / f"{number}.txt").write_text(str(number))
    with spare_descriptors(40):
        assert documents(jpd.sources.Text(path=tmp_path)) == [str(number) for number in range(200)]
