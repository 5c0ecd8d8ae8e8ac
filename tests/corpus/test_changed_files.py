"""A batch never comes from what a cache knew of an earlier version of a file, or of an entry."""

import dataclasses
import io
import json
import os
import shutil
import tarfile

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.loader.dataset import run_of
from tests.support import assert_same_batch, segments, state_after

EDITED = 3000  # It lies between the samples of the file's identity.


def write(path, word="fine", score=1):
    """The file has the same size and modification time every time."""
    records = [{"text": f"fine {number:05d}", "score": 1} for number in range(20_000)]
    records[EDITED] = {"text": f"{word} {EDITED:05d}", "score": score}
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    os.utime(path, (1e9, 1e9))
    return {"format": "json", "path": path}


def loader_of(source, **keys):
    usual = {"tokenizer": {"path": "bytes"}, "packing": {"method": "none", "length": 16}}
    return jpd.Loader(sources={"a": source}, batch_size=1, shuffle=False, threads=0, **usual | keys)


def text_at(loader, step=EDITED):
    return bytes(segments(loader.batch(step))[0][:-1]).decode()


def built(cache_dir, kind):
    return {path: path.stat().st_mtime_ns for path in cache_dir.glob(f"*/{kind}/*")}


def test_an_edit_that_keeps_size_and_time_is_seen(tmp_path):
    before = loader_of(write(tmp_path / "a.jsonl", "BAD!"))
    state = state_after(before, 1)
    after = loader_of(write(tmp_path / "a.jsonl", "good"))
    assert text_at(after) == "good 03000"
    with pytest.raises(jpd.ConfigError, match="its data is not what the saved run read"):
        iter(after).set_state(state)
    del state["fingerprint"]["sources"]["a"]["content"]  # as release 2 saved it
    iter(after).set_state(state)


@pytest.mark.parametrize("keys", [{}, {"where": {"score": {"max": 5}}}])
def test_so_is_one_without_packing(tmp_path, keys):
    loader_of(write(tmp_path / "a.jsonl", score=7) | keys, packing=None)
    loader = loader_of(write(tmp_path / "a.jsonl", score=2) | keys, packing=None)
    assert loader.batch(EDITED)["score"].tolist() == [2]


def test_a_file_that_was_only_touched_is_hashed_again_but_not_tokenised(tmp_path, cache_dir):
    state = state_after(loader_of(source := write(tmp_path / "a.jsonl")), 1)
    tokens = built(cache_dir, "tokens")
    os.utime(source["path"], (2e9, 2e9))
    iter(loader_of(source)).set_state(state)
    assert built(cache_dir, "tokens") == tokens and len(built(cache_dir, "file-hash")) == 2


def test_under_require_a_start_refuses_a_touched_file_without_reading_it(tmp_path, monkeypatch):
    loader_of(source := write(tmp_path / "a.jsonl"))
    shutil.copy2(source["path"], tmp_path / "copy")
    os.replace(tmp_path / "copy", source["path"])
    opened, real_open = [], os.open
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", lambda path, *rest: opened.append(str(path)) or real_open(path, *rest))
        with pytest.raises(jpd.ConfigError, match=r"Changed or copied: .*a\.jsonl.*prepare"):
            loader_of(source, cache="require")
    assert opened and str(source["path"]) not in opened
    loader_of(source)
    assert run_of(loader_of(source, cache="require")).context.files.traffic.bytes_read < 200_000


SUFFIX = {"text": ""}  # It stands for a helper function that the user edits.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Clean(jpd.ext.RecordTransform):
    def apply(self, record, rng):
        return {"text": (record["text"] + SUFFIX["text"])[-3:]}


@pytest.mark.parametrize("cache", ["auto", "require"])
def test_a_manifest_never_cuts_the_tokens_of_another_build(tmp_path, monkeypatch, cache):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.jsonl").write_text('{"text": "abc"}\n{"text": "def"}\n')
    folder, file = (
        {"format": "json", "path": tmp_path / path, "preprocess": [Clean()]}
        for path in ("data", "data/a.jsonl")
    )
    loader_of(folder)
    running = loader_of(folder, cache=cache)
    monkeypatch.setitem(SUFFIX, "text", "!")  # The lengths stay as they were.
    assert text_at(loader_of(file, cache="rebuild"), 1) == "ef!"
    for loader in (running, loader_of(folder, cache=cache)):
        with pytest.raises(jpd.DataError, match="came out differently when built again.*prepare"):
            loader.batch(0)
    assert text_at(loader_of(file, cache="require"), 1) == "ef!"


def test_an_entry_that_is_built_again_alike_still_serves(tmp_path):
    want = loader_of(source := write(tmp_path / "a.jsonl")).batch(5)
    running = loader_of(source, cache="require")
    loader_of(source, cache="rebuild")
    assert_same_batch(running.batch(5), want)


@pytest.mark.parametrize("packing", [{"method": "none", "length": 2}, None])
def test_a_python_source_in_another_order_does_not_resume(packing):
    records = [{"input_ids": [number, number]} for number in range(200)]
    state = state_after(loader_of(records, packing=packing), 1)
    iter(loader_of([{**record} for record in records], packing=packing)).set_state(state)
    records[1], records[2] = records[2], records[1]
    with pytest.raises(jpd.ConfigError, match="its data is not what the saved run read"):
        iter(loader_of(records, packing=packing)).set_state(state)


def test_an_edit_that_moves_the_end_of_a_document_of_flat_tokens_is_seen(tmp_path):
    def start(edited):
        ids = [7, 7, 7, 0] * EDITED + edited + [7, 7, 7, 0] * 17_000
        np.array(ids, "<u2").tofile(path := tmp_path / "a.bin")
        os.utime(path, (1e9, 1e9))
        return loader_of({"format": "tokens", "path": path, "dtype": "uint16", "ends_with": 0})

    state = state_after(start([1, 2, 3, 0, 4, 0]), 1)
    after = start([1, 0, 2, 3, 4, 0])
    assert segments(after.batch(EDITED)) == [[1, 0]]
    with pytest.raises(jpd.ConfigError, match="its data is not what the saved run read"):
        iter(after).set_state(state)


def test_so_is_one_that_lengthens_a_member_of_a_tar(tmp_path):
    def start(edited):
        with tarfile.open(path := tmp_path / "a.tar", "w") as archive:
            for number in range(400):
                info = tarfile.TarInfo(f"{number}.cls")
                info.size = len(label := edited if number == 50 else b"1")
                archive.addfile(info, io.BytesIO(label))
        os.utime(path, (1e9, 1e9))
        return loader_of({"format": "webdataset", "path": path}, packing=None)

    start(b"2")
    assert start(b"234").batch(50)["label"].tolist() == [234]


def test_a_state_notices_other_labels_in_a_python_source():
    def start(labels):
        return loader_of([{"text": "same", "label": label} for label in labels], packing=None)

    with pytest.raises(jpd.ConfigError, match="its data is not what the saved run read"):
        iter(start([1, 0, 2])).set_state(state_after(start([0, 1, 2]), 1))
