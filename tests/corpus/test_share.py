"""`shrink_to`, and `records` as far as it spares files."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import yaml

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.corpus.shard_list import ALL_READ
from jax_pretrain_data._src.corpus.share import slices_of
from jax_pretrain_data._src.storage.decoding import decompressed_size
from tests.support import DATA, assert_same_batch, state_after, write_corpus
from tests.test_golden import assert_golden

CODECS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pyarrow.compress(data, "lz4", asbytes=True),
}
SHARES = DATA / "shares"
FORMS = ["jsonl", "crlf", "utf16", "array", "txt", "csv", "parquet", "feather", *CODECS]


def records_of(file, count):
    """A text says where it is stored."""
    rng = random.Random(file)
    return [
        {"id": f"{file}/{n}", "text": f"{file} {n} é" + "x" * int(60 * rng.random()), "score": n % 3}
        for n in range(count)
    ]


def write(folder, form, counts):
    folder.mkdir(exist_ok=True, parents=True)
    for file, count in enumerate(counts):
        records, path = records_of(file, count), folder / str(file)
        # Blank lines set the numbers of lines apart from those of records.
        lines = "".join(json.dumps(one) + "\n" * (1 + (n % 7 == 0)) for n, one in enumerate(records))
        if form in CODECS:
            path.with_suffix(f".jsonl.{form}").write_bytes(CODECS[form](lines.encode()))
        elif form == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), f"{path}.parquet", 64)
        elif form == "feather":
            table = pyarrow.Table.from_pylist(records)
            with pyarrow.ipc.new_file(f"{path}.arrow", table.schema) as writer:
                writer.write_table(table, 50)
        elif form == "txt":
            path.with_suffix(".txt").write_text("".join(one["text"] + "\n" for one in records))
        elif form == "csv":
            writer = csv.DictWriter(stream := io.StringIO(), ["id", "text", "score"])
            writer.writeheader()
            writer.writerows(records)
            path.with_suffix(".csv").write_text(stream.getvalue())
        else:
            text = {"crlf": "\ufeff" + lines.replace("\n", "\r\n"), "array": json.dumps(records)}.get(
                form, lines
            )
            path.with_suffix(".jsonl").write_bytes(text.encode("utf-16" if form == "utf16" else "utf-8"))
    formats = {"parquet": "arrow", "feather": "arrow", "txt": "text", "csv": "csv"}
    return {"format": formats.get(form, "json"), "path": str(folder)}


def config(source, **keys):
    packing = {"method": "none", "length": 80}
    usual = {"batch_size": 512, "epochs": 1, "shuffle": False, "threads": 0, "packing": packing}
    return {"sources": {"a": source}, "tokenizer": {"path": "bytes"}} | usual | keys


def held(loader):
    """The file and number of each record, which its text and its trace must agree on."""
    found = []
    for step, batch in enumerate(loader):
        for ids, spans in zip(np.asarray(batch["input_ids"]), loader.trace(step), strict=True):
            for span in spans:
                file, record = map(int, loader.tokenizer.decode(ids[:12].tolist()).split()[:2])
                assert (span.file.rpartition("/")[2].partition(".")[0], span.record) == (str(file), record)
                found.append((file, record))
    return found


def share(source, shrink_to, **keys):
    return held(jpd.Loader(**config(source, shrink_to=shrink_to, **keys)))


@pytest.mark.parametrize("seed", range(20))
def test_slices_have_the_share_and_lie_within_those_of_a_larger(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 3, 50, 4000]) for _ in range(rng.randint(1, 300))] + [1000]
    earlier = set()
    for fraction in (0.01, 0.1, 0.5, 0.99, 1):
        slices = slices_of(sizes, fraction)
        taken = [(file, at) for file, ranges in slices.items() for pair in ranges for at in range(*pair)]
        assert taken == sorted(set(taken)) and all(at < sizes[file] for file, at in taken)
        assert abs(len(taken) - fraction * sum(sizes)) <= 128
        assert earlier <= (earlier := set(taken))
    assert len(taken) == sum(sizes)


@pytest.mark.parametrize("form", FORMS)
def test_a_share_is_spread_over_the_files_and_lies_within_a_larger(tmp_path, form):
    source = write(tmp_path, form, [400, 0 if form == "jsonl" else 200, 400, 1000])
    small, large = share(source, 0.1), share(source, 0.5)
    assert small == sorted(set(small)) and set(small) < set(large)
    assert {file for file, _ in small} >= {0, 2, 3}
    assert len(large) == pytest.approx(900 if form == "jsonl" else 1000, rel=0.06)
    assert len(small) == pytest.approx(len(large) / 5, rel=0.15)
    if form in ("jsonl", "txt", "parquet"):
        assert {record // 250 for file, record in small if file == 3} == {0, 1, 2, 3}


def test_which_records_a_share_holds_never_changes(tmp_path):
    """The files are stored, since another version of a library would compress them to other sizes."""
    golden = {
        path.name: share(
            {"format": "arrow" if path.suffix == ".parquet" else "json", "path": str(path)}, 0.01
        )
        for path in sorted(SHARES.iterdir())
    }
    golden["files"] = share(write(tmp_path / "a", "jsonl", [30, 200, 5, 100]), 0.05)
    golden["csv"] = share(write(tmp_path / "b", "csv", [30, 200, 5, 100]), 0.05)
    golden["counted"] = share(write(tmp_path / "c", "jsonl", [30, 200]) | {"fraction": [0, 1]}, 0.05)
    golden["large"] = [slices_of([10**9 + n for n in range(count)], 1e-3)[0] for count in (1, 10, 100)]
    files = jpd.ext.FileSystem()
    golden["sizes"] = [
        decompressed_size(files.file(str(path)), 60_000) for path in sorted(SHARES.glob("0.jsonl.*"))
    ]
    assert_golden("shares", {name: str(value) for name, value in golden.items()})


@pytest.mark.parametrize("codec", ["gz", "bz2", "xz", "zst"])
def test_the_size_of_compressed_text_is_judged_from_its_start(tmp_path, codec):
    words = np.random.default_rng(0).integers(3000, size=400_000)
    text = " ".join(map(str, words)).encode()
    streams = [CODECS[codec](text[start : start + 100_000]) for start in range(0, len(text), 100_000)]
    (tmp_path / "a").write_bytes(b"".join(streams)[:-9] + b"not read.")
    assert decompressed_size(jpd.ext.FileSystem().file(str(tmp_path / "a")), 400_000) == pytest.approx(
        len(text), rel=0.02
    )


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_share_of_uneven_lines_is_true_to_the_bytes(tmp_path, compress):
    rng = random.Random(0)
    texts = [[rng.randbytes(int(rng.lognormvariate(3, 1)) + 1).hex() for _ in range(500)] for _ in range(30)]
    for file, lines in enumerate(texts):
        (tmp_path / f"{file}.txt").write_bytes(compress("".join(line + "\n" for line in lines).encode()))
    whole, earlier = sum(len(line) + 1 for lines in texts for line in lines), set()
    for given in (0.02, 0.021, 0.03):
        keys = config({"format": "text", "path": str(tmp_path)}, packing={"method": "concat", "length": 512})
        spans = list(itertools.chain(*jpd.Loader(**keys, shrink_to=given).trace(0)))
        assert sum(span.stop - span.start for span in spans) == pytest.approx(given * whole, rel=0.02)
        assert earlier < (earlier := {(span.file, span.record) for span in spans})


def test_only_the_share_is_read(tmp_path):
    source = write(tmp_path, "jsonl", [150_000])
    batches = iter(jpd.Loader(**config(source, shrink_to=0.002, holdout=0.1)))
    next(batches)
    assert batches.metrics()["bytes_read"] < (tmp_path / "0.jsonl").stat().st_size / 3


def test_a_copy_with_another_cache_and_seed_has_the_same_share(tmp_path):
    one, other = (write(tmp_path / name, "jsonl", [300, 300]) for name in "ab")
    assert share(one, 0.1) == share(other, 0.1, seed=5, cache_dir=tmp_path / "cache")


def test_many_small_files_give_the_share_between_them(tmp_path):
    assert len(share(write(tmp_path, "gz", [1] * 300), 0.1)) == pytest.approx(30, abs=12)


@pytest.mark.parametrize("form", ["jsonl", "gz", "parquet", "csv"])
def test_selections_keep_what_they_keep_of_the_whole(tmp_path, form):
    source = write(tmp_path / "lang=en", form, [300, 300])
    (tmp_path / "tags").mkdir()
    for file in range(2):
        tags = [{"id": one["id"], "attributes": {"n": n}} for n, one in enumerate(records_of(file, 300))]
        (tmp_path / "tags" / f"{file}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in tags))
    keys = {"where": {"score": {"min": 1}, "n": {"min": 9}, "lang": "en"}, "sample": [0, 0.8]}
    keys |= {"attributes": str(tmp_path / "tags"), "keep_columns": ["n"], "holdout": 0.3}
    whole, shrunk = (jpd.Loader(**config(source | keys, shrink_to=given)) for given in (1, 0.3))
    plain = set(share(source, 0.3))
    for ours, theirs in ((shrunk, whole), (shrunk.validation(), whole.validation())):
        assert (records := held(ours)) == sorted(plain.intersection(held(theirs)))
        assert ours.batch(0)["n"].reshape(512, -1)[: len(records), 0].tolist() == [n for _, n in records]


def test_attributes_that_are_out_of_step_are_refused_by_their_place_in_the_file(tmp_path):
    source = write(tmp_path / "a", "jsonl", [300])
    (_, first), *_ = (place for place in share(source, 0.1) if place[1] >= 100)
    tags = [{"id": one["id"], "n": 1} for n, one in enumerate(records_of(0, 300)) if n != 100]
    (tmp_path / "tags.jsonl").write_text("".join(json.dumps(one) + "\n" for one in tags))
    with pytest.raises(jpd.DataError, match=f"disagree at record {first}: their ids"):
        share(source | {"attributes": str(tmp_path / "tags.jsonl"), "where": {"n": 1}}, 0.1)


@pytest.mark.parametrize(("own", "keys"), [({}, {"shrink_to": 0.01}), ({"records": [0, 20]}, {})])
@pytest.mark.parametrize(("count", "ends"), [(299, "299: the first"), (301, "300: the second")])
def test_attributes_without_ids_are_counted_to_the_files_end(tmp_path, limits, own, keys, count, ends):
    limits(smallest_token_part=1)
    (tmp_path / "tags.jsonl").write_text('{"n": 1}\n' * count)
    own = own | {"attributes": str(tmp_path / "tags.jsonl"), "where": {"n": 1}}
    with pytest.raises(jpd.DataError, match=f"disagree at record {ends} ends there"):
        jpd.Loader(**config(write(tmp_path / "a", "jsonl", [300]) | own, **keys))


def test_a_flag_may_be_absent_from_all_of_a_share(tmp_path):
    source = write(tmp_path / "a", "jsonl", [300])
    plain = share(source, 0.1)
    flagged = next(n for n in range(300) if (0, n) not in plain)
    tags = [{"attributes": {"duplicate": [[0, 9, 1]] * (n == flagged)}} for n in range(300)]
    (tmp_path / "tags.jsonl").write_text("".join(json.dumps(one) + "\n" for one in tags))
    source |= {"attributes": str(tmp_path / "tags.jsonl")}
    assert share(source | {"where": {"duplicate": {"absent": True}}}, 0.1) == plain
    with pytest.raises(jpd.ConfigError, match="has a value in this column"):
        share(source | {"where": {"duplicat": {"absent": True}}}, 0.1)


def test_the_lines_of_a_refusal_to_resume_count_steps_as_the_config_does(tmp_path):
    keys = config(write(tmp_path, "jsonl", [300]), batch_size=4, epochs=None, steps=200, shrink_to=0.3)
    saved = jpd.Loader(**keys, stages=[{"step": 20, "skip": 10}])
    state, later = state_after(saved, 10), {"step": 101, "batch_size": 2}
    with pytest.raises(jpd.ConfigError) as refusal:
        iter(jpd.Loader(**keys, stages=[later])).set_state(state)
    advised = yaml.safe_load(str(refusal.value).partition("\n")[2])
    assert advised["stages"] == [{"step": 20, "skip": 10}, later]
    (batches := iter(jpd.Loader(**keys | advised))).set_state(state)
    assert_same_batch(next(batches), saved.batch(10))


def test_a_bad_record_is_named_by_its_line_in_the_file(tmp_path):
    source = write(tmp_path, "jsonl", [300])
    _, record = share(source, 0.1)[-1]
    text = (tmp_path / "0.jsonl").read_text()
    at = text.index(f'{{"id": "0/{record}"')
    (tmp_path / "0.jsonl").write_text(f"{text[:at]}?{text[at + 1 :]}")
    with pytest.raises(jpd.DataError, match=f"0.jsonl line {text.count(chr(10), 0, at) + 1}: "):
        share(source, 0.1)


def test_json_that_is_read_as_text_is_refused_in_a_share_too(tmp_path):
    source = write(tmp_path, "jsonl", [300])
    with pytest.raises(jpd.ConfigError, match="unparsed_text"):
        share({"format": "text", "path": source["path"] + "/0.jsonl"}, 0.1)


def test_exclude_and_find_take_records_that_the_share_lacks(tmp_path):
    source = write(tmp_path, "jsonl", [3, 3, 3, 500])
    records = share(source, 0.02)
    outside = [place for place in itertools.product(range(4), range(3)) if place not in records]
    assert {file for file, _ in outside} - {file for file, _ in records}
    entries = [{"file": f"{file}.jsonl", "record": record} for file, record in [*outside, records[-1]]]
    loader = jpd.Loader(**config(source | {"exclude": entries}, shrink_to=0.02))
    assert [loader.find("a", *entry.values()) for entry in entries] == [[]] * len(outside) + [
        [(0, len(records) - 1)]
    ]
    assert loader.batch(0)["input_ids"].any(axis=1).sum() == len(records) - 1
    with pytest.raises(jpd.ConfigError, match="there is no file 9.jsonl"):
        share(source | {"exclude": [{"file": "9.jsonl", "record": 0}]}, 0.02)


def test_budgets_and_stages_shrink_so_that_epochs_stay(tmp_path):
    documents = [[5] * (3 + n % 11) for n in range(5000)]
    write_corpus(tmp_path / "ids", documents)
    sources = {"text": write(tmp_path / "a", "jsonl", [2000] * 2), "list": documents}
    sources["ids"] = {"format": "megatron", "path": str(tmp_path / "ids")}
    stages = [{"step": 200, "weights": {"*": 1}, "skip": 20}, {"tokens": 256_000, "batch_size": 16}]
    keys = config(None, sources=sources, stages=stages, tokens=512_000, epochs=None, batch_size=8)
    keys |= {"weights": {"text": 1, "list": 2, "ids": 3}, "packing": {"method": "concat", "length": 64}}
    epochs = []
    for given, steps in ((None, 750), (0.1, 75)):
        batches = iter(loader := jpd.Loader(**keys, shrink_to=given))
        assert len(loader) == steps
        assert [len(loader.trace(step)) for step in (steps * 2 // 3 - 1, steps * 2 // 3)] == [8, 16]
        assert sum(1 for _ in batches) == steps
        epochs.append([source["epochs"] for source in batches.metrics()["sources"].values()])
    assert epochs[1] == pytest.approx(epochs[0], rel=0.05)


def test_records_without_packing_shrink():
    loader = jpd.Loader(
        sources={"a": [{"n": n} for n in range(40)]}, shrink_to=0.1, batch_size=4, shuffle=False
    )
    assert loader.batch(0)["n"].tolist() == [4, 12, 25, 33]


@pytest.mark.parametrize(("saved", "now"), [(0.5, None), (None, 0.5), (0.5, 0.6)])
def test_a_state_resumes_only_the_same_share(tmp_path, saved, now):
    keys = config(write(tmp_path, "jsonl", [100]), batch_size=4)
    state = state_after(jpd.Loader(**keys, shrink_to=saved), 1)
    with pytest.raises(jpd.ConfigError, match=r"^shrink_to: it was"):
        iter(jpd.Loader(**keys, shrink_to=now)).set_state(state)


@pytest.mark.parametrize(
    ("own", "keys", "message"),
    [
        ({}, {"shrink_to": 0}, "shrink_to: "),
        ({}, {"shrink_to": 1.5}, "shrink_to: "),
        ({}, {"shrink_to": 1e-9}, "shrink_to: a share of 1e-09 leaves source 'a' no record"),
        ({}, {"shrink_to": 0.002}, "shrink_to: a share of 0.002 leaves source 'a' no record"),
        (
            {"fraction": [0, 1]},
            {"shrink_to": 0.002},
            "shrink_to: a share of 0.002 leaves source 'a' no record",
        ),
        (
            {"where": {"id": "0/0"}},
            {"shrink_to": 0.2},
            "shrink_to: a share of 0.2 leaves source 'a' no record",
        ),
        (
            {},
            {"shrink_to": 0.2, "stages": [{"step": 10}, {"step": 11}]},
            "shrink_to: at a share of 0.2, stages.1",
        ),
    ],
)
def test_bad_shares_are_refused(tmp_path, own, keys, message):
    with pytest.raises(jpd.ConfigError, match=f"^{message}"):
        jpd.Loader(**config(write(tmp_path, "jsonl", [50]) | own, **keys))


def test_a_blend_is_refused(tmp_path):
    write_corpus(tmp_path / "ids", [[5] * 9] * 50)
    blend = {"format": "megatron_blend", "data_path": [str(tmp_path / "ids")], "length": 4, "samples": 9}
    with pytest.raises(jpd.ConfigError, match=r"^shrink_to: source 'a' has another system's rows"):
        jpd.Loader(sources={"a": blend}, batch_size=1, shrink_to=0.5)


@pytest.mark.parametrize("keys", [{"shrink_to": 0.2}, {}])
def test_prepare_builds_all_that_a_start_needs_beside_the_whole_source(tmp_path, keys, capsys):
    source = write(tmp_path / "a", "jsonl", [100, 100, 100]) | {"holdout": 0.1}
    own = source if keys else source | {"records": [0, 150]}
    for name, given in (("part", config(own, **keys)), ("whole", config(source))):
        (tmp_path / name).write_text(json.dumps(given))
        assert main(["prepare", f"--config={tmp_path / name}", "--workers=1"]) == 0
    assert held(jpd.Loader(**config(own, **keys, cache="require"))) == held(jpd.Loader(**config(own, **keys)))
    status = main(
        ["prepare", f"--config={tmp_path / 'part'}", f"--export={tmp_path / 'export'}", "--workers=1"]
    )
    assert (status, "shrink_to: an export" in capsys.readouterr().err) == (bool(keys), bool(keys))
    if not keys:
        exported = iter(jpd.Loader.from_config(tmp_path / "export" / "config.yaml", ["batch_size=512"]))
        exported.set_state(state_after(jpd.Loader(**config(own)), 1))


@pytest.mark.parametrize("form", ["jsonl", "gz", "parquet", "csv"])
@pytest.mark.parametrize("is_large", [False, True])
def test_records_tokenises_only_what_it_reaches(tmp_path, monkeypatch, form, is_large):
    class Seen(jpd.ext.RecordTransform):
        def apply(self, record, rng):
            seen.append(record["id"])
            return record

    monkeypatch.setattr(LIMITS, "smallest_token_part", 1 if is_large else 1 << 30)
    seen, source = (
        [],
        write(tmp_path, form, [10, 50, 50]) | {"preprocess": [Seen()], "where": {"score": [0, 1]}},
    )
    source |= {
        "exclude": [
            {"file": path.name, "record": 9 + 20 * n} for n, path in enumerate(sorted(tmp_path.glob("?.*")))
        ]
    }
    loader = jpd.Loader(**config(source | {"records": [0, 20]}))
    assert len(seen) == (20 if is_large else 60)
    assert_same_batch(loader.batch(0), jpd.Loader(**config(source | {"fraction": [0, 0.185]})).batch(0))


def test_a_state_under_records_notices_an_edit_but_not_how_far_files_were_read(tmp_path, monkeypatch):
    keys = config(write(tmp_path, "jsonl", [2000, 50]) | {"records": [0, 1500]}, batch_size=4)
    with monkeypatch.context() as patch:
        patch.setattr("jax_pretrain_data._src.formats.base.reached_by", lambda shards, *_: (shards, ALL_READ))
        of_all_files = state_after(jpd.Loader(**keys), 1)
    iter(loader := jpd.Loader(**keys)).set_state(of_all_files)
    state = state_after(loader, 1)
    (tmp_path / "0.jsonl").write_text((tmp_path / "0.jsonl").read_text().replace('"0 300 ', '"0 301 '))
    with pytest.raises(jpd.ConfigError, match="its data is not what the saved run read"):
        iter(jpd.Loader(**keys)).set_state(state)


@pytest.mark.parametrize(("own", "keys"), [({}, {"shrink_to": 0.5}), ({"records": [0, 900]}, {})])
def test_a_state_notices_an_edit_in_a_file_that_is_read_in_part(tmp_path, limits, own, keys):
    limits(smallest_token_part=1)
    keys = config(write(tmp_path / "a", "jsonl", [4000]) | own, **keys)
    loader, path = jpd.Loader(**keys), tmp_path / "a" / "0.jsonl"
    state, text = state_after(loader, 1), path.read_text()
    record = next(n for _, n in held(loader) if n > 300)
    path.write_text(text)
    limits(chunk_records=7)
    iter(jpd.Loader(**keys)).set_state(state)
    path.write_text(text.replace(f'"0 {record} ', f'"1 {record} '))
    edited = jpd.Loader(**keys)
    assert edited._graph.run.sources[0].identity == loader._graph.run.sources[0].identity, (
        "no sample shows it"
    )
    with pytest.raises(jpd.ConfigError, match="its data is not what the saved run read"):
        iter(edited).set_state(state)
