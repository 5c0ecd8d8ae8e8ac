"""`holdout` and `Loader.validation`."""

import gzip
import io
import json
import lzma
import pickle
import random
import tarfile

import jax
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from PIL import Image

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from samples import bert
from tests.corpus.selecting.support import scored, write
from tests.support import CountingSource, assert_same_batch, joined, segments, state_after, write_corpus

TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
TEXTS = [f"text {number}" for number in range(120)]


def loader_of(sources, holdout=0.25, **keys):
    usual = {
        "tokenizer": {"path": "bytes", "chat_template": TEMPLATE},
        "packing": {"method": "none", "length": 32},
        "vocab_size": 1000,
        "batch_size": 16,
        "epochs": 1,
        "threads": 0,
    }
    return jpd.Loader(sources=sources, holdout=holdout, **usual | keys)


def texts(loader):
    return [bytes(id for id in ids if id < 256).decode() for ids in segments(joined(loader))]


def first_ids(loader):
    return [ids[0] for ids in segments(joined(loader))]


def held_out(source, **keys):
    return texts(loader_of({"a": source}, **keys).validation())


def test_the_split_never_changes():
    """Runs that are under way, and exports, rely on these values."""
    numbers = [int(text.split()[1]) for text in held_out(TEXTS[:40])]
    ids = first_ids(loader_of({"a": [[n, n] for n in range(40)]}).validation())
    assert (numbers, ids) == (
        [9, 14, 17, 21, 27, 28, 30, 33, 38],
        [8, 12, 13, 23, 24, 25, 29, 30, 31, 32, 33],
    )


@pytest.mark.parametrize("method", ["none", "best_fit", "concat"])
def test_training_and_validation_have_every_record_once_between_them(tmp_path, method):
    source = write(tmp_path, "json", [scored(70), scored(90, first=70)])
    loader = loader_of({"a": source}, packing={"method": method, "length": 8})
    trained, validated = (
        np.concatenate(segments(joined(one))).tolist() for one in (loader, loader.validation())
    )
    assert not {*trained} & {*validated} and 25 < len({*validated}) < 55
    assert sorted(trained + validated) == [id for record in scored(160) for id in record["input_ids"]]
    assert method == "best_fit" or validated == sorted(validated)


def _write_jsonl(path, records, opener=open):
    with opener(path, "wt") as out:
        out.writelines(json.dumps(record) + "\n" for record in records)


def _write_tar(path, records):
    with tarfile.open(path, "w") as archive:
        for number, record in enumerate(records):
            info = tarfile.TarInfo(f"{number}.txt")
            info.size = len(record["text"])
            archive.addfile(info, io.BytesIO(record["text"].encode()))


# By format and suffix.
WRITERS = {
    ("json", ".jsonl"): _write_jsonl,
    ("json", ".jsonl.gz"): lambda path, records: _write_jsonl(path, records, gzip.open),
    ("json", ".jsonl.xz"): lambda path, records: _write_jsonl(path, records, lzma.open),
    ("arrow", ".parquet"): lambda path, records: pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(records), path
    ),
    ("text", ".txt"): lambda path, records: path.write_text("".join(one["text"] + "\n" for one in records)),
    ("csv", ".csv"): lambda path, records: path.write_text(
        "id,text\n" + "".join(f"{one['id']},{one['text']}\n" for one in records)
    ),
    ("webdataset", ".tar"): _write_tar,
}


def changed(corpus, rng, version):
    """The texts after some edits, deletions, copies and perhaps a shuffle."""
    corpus = list(corpus)
    for number in range(rng.randrange(1, 12)):
        place, action = rng.randrange(len(corpus)), rng.choice(["edit", "insert", "delete", "copy"])
        new = {"edit": [f"edit {version} {number}"], "insert": [f"new {version} {number}", corpus[place]]}
        corpus[place : place + 1] = new.get(action, [rng.choice(corpus), corpus[place]] * (action == "copy"))
    return rng.sample(corpus, len(corpus)) if rng.random() < 0.5 else corpus


def stored(corpus, folder, rng):
    """The corpus as one or two sources, in random formats and shards, with other metadata each time."""
    sources = {}
    for name in rng.sample("abcd", rng.choice([1, 2])):  # A second source is a copy of the first.
        (form, suffix), writer = rng.choice(list(WRITERS.items()))
        (folder / name).mkdir(parents=True)
        cuts = [0, *sorted(rng.sample(range(1, len(corpus)), rng.randrange(4))), len(corpus)]
        for number in range(len(cuts) - 1):
            records = [{"text": text, "id": rng.random()} for text in corpus[cuts[number] : cuts[number + 1]]]
            writer(folder / name / f"{number}{suffix}", records)
        sources[name] = {"format": form, "path": folder / name, "allow": ["duplicate_files"]}
    return sources


@pytest.mark.parametrize("seed", range(12))
def test_no_held_out_text_is_ever_trained_on_however_the_corpus_changes(tmp_path, seed):
    rng, corpus, trained, validated = random.Random(seed), TEXTS, set(), set()
    for version in range(5):
        sources = stored(corpus, tmp_path / str(version), rng)
        tokenizer = {"path": "bytes", "bos_id": rng.choice([None, 257])}
        loader = loader_of(sources, seed=rng.randrange(99), tokenizer=tokenizer)
        now_trained, now_validated = texts(loader), texts(loader.validation())
        assert sorted(now_trained + now_validated) == sorted(corpus * len(sources))
        trained.update(now_trained)
        validated.update(now_validated)
        corpus = changed(corpus, rng, version)
    assert len(validated) > 20 and not trained & validated


def test_a_smaller_share_lies_within_a_larger_and_tokenises_nothing(tmp_path, cache_dir):
    source = write(tmp_path, "json", [[{"text": text} for text in TEXTS]])
    loader_of({"a": source}, holdout=None)
    tokens = {path: path.stat().st_mtime_ns for path in cache_dir.glob("*/tokens/*")}
    small, large = (set(held_out(source, holdout=share)) for share in (0.1, 0.4))
    assert set() < small < large
    assert tokens == {path: path.stat().st_mtime_ns for path in cache_dir.glob("*/tokens/*")} != {}


def test_it_decides_after_columns_and_before_preprocess(tmp_path):
    class Shout(jpd.ext.RecordTransform):
        def apply(self, record, rng):
            return {"text": record["text"].upper()}

    source = write(tmp_path, "json", [[{"body": text, "text": "a title"} for text in TEXTS]])
    source |= {"columns": {"text": "body"}, "preprocess": [Shout()]}
    assert held_out(source) == [text.upper() for text in held_out(TEXTS)]


def test_a_conversation_counts_by_its_texts_in_any_layout(tmp_path):
    def messages(text, **more):
        return [{"role": "user", "content": text, **more}, {"role": "assistant", "content": "!"}]

    layouts = {
        "json": [{"messages": messages(text, name="someone"), "id": 1} for text in TEXTS],
        "arrow": [{"messages": messages(text)} for text in TEXTS],
        "sharegpt": [
            {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "!"}]}
            for text in TEXTS
        ],
        "completion": [{"prompt": text, "completion": "!"} for text in TEXTS],
        "spaced": [{"messages": " " + json.dumps(messages(text))} for text in TEXTS],
        "items": [{"messages": list(map(json.dumps, messages(text)))} for text in TEXTS],
    }
    found = [
        held_out(write(tmp_path / name, "arrow" if name == "arrow" else "json", [records]))
        for name, records in layouts.items()
    ]
    assert len(found[0]) > 15 and found == [found[0]] * len(layouts)
    with_system = [{"messages": [{"role": "system", "content": "#"}, *messages(text)]} for text in TEXTS]
    assert held_out(with_system) == [f"#{text}" for text in found[0]]


def test_a_pair_counts_by_its_texts_in_any_layout(tmp_path):
    def said(role, text):
        return [{"role": role, "content": text}]

    def records_held_out(name, pair):
        source = write(tmp_path / name, "json", [[pair(text) | {"id": name} for text in TEXTS]])
        validation = loader_of({"a": source | {"pairs": True}}, batch_size=64).validation(
            ["packing.length=64"]
        )
        return [row[0].record for row in validation.trace(0) if row]

    def as_json(text):
        lists = said("user", text), said("assistant", "yes"), said("assistant", "no")
        return dict(zip(("prompt", "chosen", "rejected"), map(json.dumps, lists), strict=True))

    plain = records_held_out("a", lambda text: {"prompt": text, "chosen": "yes", "rejected": "no"})
    assert len(plain) > 15 and plain == records_held_out("b", as_json)
    assert plain == records_held_out(
        "c", lambda text: {"prompt": text, "chosen_response": "yes", "rejected_response": "no"}
    )


def test_stored_ids_count_by_their_values_in_every_format(tmp_path):
    documents = [[n + 1, 7, 7, 0] for n in range(100)]
    np.array(documents, "<u4").tofile(tmp_path / "flat.bin")
    padded = [{"input_ids": [*ids, 9], "attention_mask": [1, 1, 1, 1, 0]} for ids in documents]
    sources = [
        documents,
        [np.array(ids, np.uint16) for ids in documents],
        write(tmp_path / "padded", "arrow", [padded]),
        {"format": "megatron", "path": write_corpus(tmp_path / "narrow", documents)},
        {"format": "megatron", "path": write_corpus(tmp_path / "wide", documents, "<i8")},
        {"format": "tokens", "path": tmp_path / "flat.bin", "dtype": "uint32", "ends_with": 0},
    ]
    found = [first_ids(loader_of({"a": source}).validation()) for source in sources]
    assert len(found[0]) > 15 and found == [found[0]] * len(sources)


def test_berts_shards_are_split_whatever_their_masks(tmp_path):
    examples = bert.make_examples(np.full(80, 16), 16, seed=0)
    bert.write_padded(tmp_path / "a.hdf5", examples)
    bert.write_dense(tmp_path / "b.hdf5", examples)
    records = []
    for name in ("a.hdf5", "b.hdf5"):
        source = {"format": "bert_hdf5", "path": tmp_path / name}
        loader = jpd.Loader(sources={"a": source}, holdout=0.25, batch_size=80, epochs=1)
        records += [{row[0].record for row in one.trace(0) if row} for one in (loader, loader.validation())]
    assert (
        records[:2] == records[2:]
        and len(records[1]) > 8
        and sorted([*records[0], *records[1]]) == [*range(80)]
    )


def test_an_image_file_counts_by_its_path_within_the_source(tmp_path):
    def names(root, colour, count):
        for number in range(count):
            (tmp_path / root / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (2, 2), colour).save(tmp_path / root / f"class{number % 2}/{number}.png")
        loader = jpd.Loader(
            sources={"a": {"format": "image_folder", "path": tmp_path / root, "holdout": 0.3}},
            transforms=[{"kind": "decode_image", "size": 2}],
            batch_size=64,
        )
        return {row[0].file.rpartition("/")[2] for row in loader.validation().trace(0) if row}

    before, after = names("one", "red", 40), names("other", "blue", 50)
    assert len(before) > 5 and before == {name for name in after if int(name[:-4]) < 40}


def test_validation_has_the_filters_and_source_ids_but_no_weights_budgets_or_stages(tmp_path):
    records = scored(200)
    filtered = write(tmp_path, "json", [records]) | {"where": {"score": {"min": 2}}, "max_epochs": 9}
    everything = first_ids(loader_of({"a": records}).validation())
    wanted = [id for id in everything if records[id - 1]["score"] >= 2]
    sharding = NamedSharding(Mesh(jax.devices()[:2], ("data",)), PartitionSpec("data"))
    loader = loader_of(
        {
            "whole": jpd.sources.Python(source=records, holdout=0),
            "tiny": [[1, 1]],
            "filtered": filtered | {"exclude": [{"file": "0.jsonl", "record": wanted[0] - 1}]},
        },
        weights={"whole": 1, "tiny": 1, "filtered": 2},
        stages=[{"step": 1, "batch_size": 4}],
        epochs=None,
        steps=2,
        remainder="drop",
        sharding=sharding,
    )
    validation = loader.validation(["batch_size=8"])
    assert validation.batch(0)["input_ids"].sharding == loader.batch(0)["input_ids"].sharding
    batch = joined(validation)
    assert len(validation) == -(-len(wanted) // 8) and set(batch["source_ids"][batch["row_mask"]]) == {2}
    assert first_ids(validation) == [0, *wanted[1:]]
    assert first_ids(pickle.loads(pickle.dumps(loader_of({"a": records}).validation()))) == everything


def test_states_hold_the_share_and_the_side():
    loader = loader_of({"a": TEXTS})
    state = state_after(loader, 1)
    moved = iter(loader_of({"a": jpd.sources.Python(source=TEXTS, holdout=0.25)}, holdout=None))
    moved.set_state(state)
    assert_same_batch(next(moved), loader.batch(1))
    for other in (loader_of({"a": TEXTS}, holdout=0.2), loader_of({"a": TEXTS}, holdout=None)):
        with pytest.raises(jpd.ConfigError, match="holdout: it was 0.25"):
            iter(other).set_state(state)
    stored_order = loader_of({"a": TEXTS}, shuffle=False)
    with pytest.raises(jpd.ConfigError, match="validation"):
        iter(stored_order.validation()).set_state(state_after(stored_order, 1))


def test_an_object_that_changed_between_its_samples_never_gives_a_held_out_record():
    records = [[n, n] for n in range(1000)]
    secret = first_ids(loader_of({"a": CountingSource(records)}).validation())
    place = next(n for n in range(1, 15) if n not in secret)
    records[place] = [secret[-1]] * 2
    with pytest.raises(jpd.DataError, match=f"record {place}: it fails holdout"):
        list(loader_of({"a": CountingSource(records)}))


def test_what_cannot_be_held_out_is_refused(tmp_path):
    with pytest.raises(jpd.ConfigError, match="holdout: validation needs held-out records"):
        loader_of({"a": TEXTS}, holdout=None).validation()
    with pytest.raises(jpd.ConfigError, match="holdout: no record is held out"):
        loader_of({"a": TEXTS}, holdout=1e-9).validation()
    with pytest.raises(jpd.ConfigError, match="holdout: it holds out all the 1 records"):
        loader_of({"a": TEXTS[:1]}, holdout=0.999999)
    with pytest.raises(jpd.ConfigError, match="holdout: got 1"):
        loader_of({"a": TEXTS}, holdout=1)
    corpus = write_corpus(tmp_path / "corpus", [[1, 2, 3]] * 9)
    blend = {"format": "megatron_blend", "data_path": [corpus], "samples": 4, "length": 4}
    with pytest.raises(jpd.ConfigError, match="`holdout` cannot take records"):
        jpd.Loader(sources={"a": blend}, holdout=0.1, batch_size=1)


def test_a_sample_that_splits_by_place_is_refused(tmp_path):
    source = write(tmp_path, "json", [scored(40)])
    with pytest.raises(jpd.ConfigError, match=r"(?s)must keep `sample`.*\nallow: \[split_by_place\]$"):
        loader_of({"a": source | {"sample": [0.5, 1]}}, holdout=None)
    halves = [{"sample": [0, 0.5]}, {"sample": [0.5, 1], "allow": ["split_by_place"]}]
    found = [id for half in halves for id in first_ids(loader_of({"a": source | half}, holdout=None))]
    assert sorted(found) == [*range(1, 41)]


class _Body(jpd.ext.RecordTransform):
    def apply(self, record, rng):
        return {"text": record["body"]}


def test_ids_and_metadata_move_no_record_whose_content_only_preprocess_knows(tmp_path):
    def held_out_of(name, further, **keys):
        records = [{"body": text} | further(number) for number, text in enumerate(TEXTS)]
        return held_out(write(tmp_path / name, "json", [records]) | {"preprocess": [_Body()]} | keys)

    assert held_out_of("a", lambda n: {"id": n, "url": f"a/{n}", "stars": n % 5}) == held_out(TEXTS)
    assert held_out_of("b", lambda n: {"doc_id": f"b{n}", "meta": {"row": n}}) == held_out(TEXTS)
    assert held_out_of("c", lambda n: {"note": f"c{n}"}, columns={"body": "body"}) == held_out(TEXTS)


def test_without_packing_neither_a_row_number_nor_a_renamed_label_decides(tmp_path):
    def held_out_of(first):
        records = [{"id": first + n, "x": n, "kind": n % 4} for n in range(200)]
        source = write(tmp_path / str(first), "json", [records]) | {"columns": {"label": "kind"}}
        batch = joined(loader_of({"a": source}, packing=None).validation())
        return batch["x"][batch["row_mask"]].tolist()

    found = held_out_of(0)
    assert found == held_out_of(1) and {x % 4 for x in found} == {0, 1, 2, 3} and len(found) < 80


def test_an_image_that_python_gives_as_a_path_counts_by_its_name(tmp_path):
    def count(folder):
        records = [{"image": tmp_path / folder / f"{n}.png"} for n in range(100)]
        return len(jpd.sources.Python(source=records, holdout=0.25))

    assert 60 < count("here") == count("there") < 90


def test_no_override_validates_on_what_is_trained():
    loader = loader_of({"a": TEXTS})
    assert set() < set(texts(loader.validation(["holdout=0.1"]))) < set(texts(loader.validation()))
    with pytest.raises(jpd.ConfigError, match=r"holdout: 0\.5 is above the 0\.25 .* source 'a'"):
        loader.validation(["holdout=0.5"])


def _command(tmp_path, config, *arguments):
    (path := tmp_path / "run.json").write_text(json.dumps(config))
    return main([arguments[0], f"--config={path}", *arguments[1:]])


def test_verify_reads_the_held_out_records(tmp_path, capsys):
    sources = {"a": write(tmp_path / "a", "json", [scored(90)])}
    sources["whole"] = sources["a"] | {"holdout": 0}
    config = {
        "sources": sources,
        "holdout": 0.25,
        "packing": {"method": "none", "length": 8},
        "batch_size": 4,
    }
    assert _command(tmp_path, config, "verify", "--validation", "--json") == 0
    rows = [one["rows"] for one in json.loads(capsys.readouterr().out)["sources"].values()]
    assert rows == [len(first_ids(jpd.Loader(**config).validation())), 0]


def test_a_run_is_prepared_although_its_validation_needs_an_override(tmp_path):
    long = [{"input_ids": [n] * 12} for n in range(60)]
    config = {
        "sources": {
            "a": write(tmp_path / "a", "json", [scored(60)]),
            "b": write(tmp_path / "b", "json", [long]),
        },
        "holdout": 0.25,
        "packing": {"method": "best_fit", "length": 8},
        "weights": {"a": 1, "b": 0},
        "stages": [{"step": 3, "length": 16, "weights": {"a": 0, "b": 1}}],
        "batch_size": 4,
        "cache": "require",
    }
    assert _command(tmp_path, config, "prepare", "--workers=1") == 0
    assert _command(tmp_path, config, "cache", "--prune", "--days=0", "--yes") == 0
    assert (
        _command(tmp_path, config, "prepare", "--workers=1", "--validation", "--set=packing.length=16") == 0
    )
    assert set(joined(jpd.Loader(**config).validation(["packing.length=16"]))["source_ids"]) >= {0, 1}


def test_validation_keeps_the_stored_order_in_a_run_that_balances():
    validation = loader_of({"a": TEXTS}, micro_batch={"size": 2, "balance": "tokens"}).validation()
    traced = [row[0].record for step in range(len(validation)) for row in validation.trace(step) if row]
    assert [TEXTS[record] for record in traced] == held_out(TEXTS)
