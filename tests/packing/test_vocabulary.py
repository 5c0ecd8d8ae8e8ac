"""No id of a batch reaches `vocab_size`."""

import json

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from tests.formats.bert_hdf5 import support as bert
from tests.support import DATA, causal_loader, joined, write_corpus

ONE_PASS = {"shuffle": False, "epochs": 1}
BYTES = {"tokenizer": {"path": "bytes"}}  # It has 259 ids.
DOCUMENTS = [[1, 2, 3], [4, 5, 6], [7, 259, 8], [9, 10, 11]]


def json_lines(folder, records):
    (folder / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return {"format": "json", "path": str(folder / "a.jsonl")}


@pytest.fixture(params=["<u2", "<i8", "npy", "json", "python"])
def source(request, tmp_path):
    if request.param == "python":
        return {"format": "python", "source": DOCUMENTS}
    if request.param == "json":
        return json_lines(tmp_path, [{"input_ids": one} for one in DOCUMENTS])
    if request.param == "npy":
        np.save(tmp_path / "a.npy", DOCUMENTS)
        return {"format": "tokens", "path": tmp_path / "a.npy"}
    return {"format": "megatron", "path": write_corpus(tmp_path / "a", DOCUMENTS, request.param)}


def everything(source, method="concat", **keys):
    return joined(causal_loader({"data": source}, 4, method, batch_size=1, **ONE_PASS, **keys))


@pytest.mark.parametrize("method", ["concat", "best_fit", "none"])
@pytest.mark.parametrize("keys", [{}, {"transforms": []}])
def test_an_id_beyond_the_tokenizers_is_refused_with_its_record(source, method, keys):
    with pytest.raises(
        jpd.DataError, match="(record 2|line 3): it holds the id 259, but `vocab_size` is 259"
    ):
        everything(source, method, **BYTES, **keys)
    assert 259 in everything(source, method, **BYTES, **keys, vocab_size=260)["input_ids"]
    assert 259 in everything(source, method, **keys)["input_ids"]


def test_a_record_that_no_batch_holds_is_not_refused(source, tmp_path):
    file = causal_loader({"data": source}, 4, "none", **ONE_PASS).trace(0)[2][0].file
    (tmp_path / "gone.jsonl").write_text(json.dumps({"source": "data", "file": file, "record": 2}))
    for choice in ({"exclude": tmp_path / "gone.jsonl"}, {"records": [0, 2]}):
        if "source" not in source or "records" not in choice:
            assert everything(source | choice, **BYTES)["input_ids"].max() < 12


@hypothesis.given(st.data(), st.sampled_from(["mixture", "blend"]))
@hypothesis.settings(max_examples=25)
def test_no_batch_holds_one_even_as_its_last_target(tmp_path_factory, data, kind):
    documents = [[1] * length for length in data.draw(st.lists(st.integers(1, 9), min_size=5, max_size=8))]
    record = data.draw(st.integers(0, len(documents) - 1))
    documents[record][data.draw(st.integers(0, len(documents[record]) - 1))] = 50
    folder = tmp_path_factory.mktemp("corpora")
    paths = write_corpus(folder / "a", [[2] * 20]), write_corpus(folder / "b", documents)

    def loader(**keys):
        if kind == "blend":
            blend = jpd.sources.MegatronBlend(data_path=paths, length=4)
            return jpd.Loader(sources={"data": blend}, batch_size=2, **keys)
        sources = {path[-1]: jpd.sources.Megatron(path=path) for path in paths}
        return causal_loader(sources, 4, batch_size=2, epochs=1, **keys)

    free, limited = loader(), loader(vocab_size=50)
    for step in range(len(free)):
        if 50 in free.batch(step)["input_ids"] or 50 in free.batch(step)["targets"]:
            with pytest.raises(jpd.DataError, match=f"b.bin record {record}: it holds the id 50"):
                limited.batch(step)
        else:
            limited.batch(step)


def test_prepare_refuses_what_it_has_tokenised(tmp_path, capsys):
    source = json_lines(tmp_path, [{"input_ids": [1, 2], "labels": [-100, label]} for label in (2, 300)])
    keys = {"sources": {"data": source}, "batch_size": 1, "packing": {"method": "none", "length": 4}}
    (tmp_path / "run.yaml").write_text(json.dumps(keys | BYTES))
    assert main(["prepare", f"--config={tmp_path / 'run.yaml'}"])
    assert "a.jsonl line 2: it holds the id 300" in " ".join(capsys.readouterr().err.split())


def test_records_that_are_not_packed_may_have_any_classes():
    records = [{"input_ids": [1, token], "labels": 999} for token in (2, 300)]
    loader = jpd.Loader(sources={"data": records}, batch_size=1, **BYTES, **ONE_PASS)
    assert loader.batch(0)["labels"].tolist() == [999]
    with pytest.raises(jpd.DataError, match="data record 1: it holds the id 300"):
        loader.batch(1)


def test_berts_shards(tmp_path):
    bert.write_shards(tmp_path, [4])
    (shard,) = tmp_path.glob("*.h*5")
    bert.edit(shard, "masked_lm_ids", 2, bert.setting(0, 99_999))
    with pytest.raises(jpd.DataError, match="record 2: it holds the id 99999"):
        bert.loader(shard, vocab_size=99_999, batch_size=4).batch(0)


def test_retros_neighbours(monkeypatch):
    monkeypatch.chdir(DATA / "retro")
    case = json.loads((DATA / "retro/case.json").read_text())
    keys = {"sources": {"data": {"format": "retro_samples", **case}}, "batch_size": 1}
    step, batch = next(
        (step, batch)
        for step, batch in enumerate(jpd.Loader(**keys))
        if batch["neighbor_tokens"].max() > max(batch["input_ids"].max(), batch["targets"].max())
    )
    token = int(batch["neighbor_tokens"].max())
    with pytest.raises(jpd.DataError, match=f"it holds the id {token}") as refusal:
        jpd.Loader(**keys, vocab_size=token).batch(step)
    file, _, record = str(refusal.value).partition(":")[0].split()
    assert token in jpd.sources.Megatron(path=file)[int(record)]["input_ids"]


FILL = {"kind": "fill_in_middle", "rate": 1, "prefix": 298, "suffix": 299, "middle": 300}
MASK = {"kind": "mask_tokens", "rate": 1.0}


@pytest.mark.parametrize(
    ("key", "own", "keys"),
    [
        ("tokenizer.eos_id", {}, {"tokenizer": {"path": "bytes", "eos_id": 300}}),
        ("tokenizer.bos_id", {}, {"tokenizer": {"path": "bytes", "bos_id": 300}}),
        ("packing.pad_id", {}, {"packing": {"pad_id": 300}}),
        ("sources.data.packing.pad_id", {"packing": {"pad_id": 300}}, {}),
        ("sources.data.preprocess.0.middle", {"preprocess": [FILL]}, {}),
        ("transforms.0.mask_id", {}, {"transforms": [MASK | {"mask_id": 300}]}),
    ],
)
def test_the_default_has_room_for_the_ids_that_the_config_names(tmp_path, key, own, keys):
    source = json_lines(tmp_path, [{"text": "some text"}]) | own
    assert causal_loader({"data": source}, 16, "none", **BYTES | keys).batch(0)["input_ids"].max() == 300
    with pytest.raises(jpd.ConfigError, match=f"vocab_size: it is 300, but {key} can put the id 300"):
        causal_loader({"data": source}, 16, "none", **BYTES | keys, vocab_size=300)


def test_a_transform_that_makes_such_an_id_is_named():
    class Sentinels(jpd.ext.BatchTransform):
        def bind(self, spec, context):
            return jpd.ext.Bound(spec, lambda batch: {"input_ids": batch["input_ids"] + 300})

    with pytest.raises(jpd.DataError, match="transforms.0: Sentinels gave the id 302"):
        causal_loader([[1, 2]], 2, transforms=[Sentinels()], **BYTES).batch(0)
