"""`sample`, `where` and `lengths`."""

import concurrent.futures
import datetime
import json
import pickle
import re
import shutil

import grain
import numpy as np
import pyarrow
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.corpus.selecting.subset import DocumentSubset, Subset
from jax_pretrain_data._src.corpus.tokens.documents import ShardDocuments
from jax_pretrain_data._src.formats.json import JsonShard
from jax_pretrain_data._src.loader.config import make_settings
from jax_pretrain_data._src.loader.dataset import run_of
from jax_pretrain_data._src.packing import packed
from jax_pretrain_data._src.prepare.run import prepare
from jax_pretrain_data._src.prepare.tasks import Runner, run_task
from tests.corpus.selecting.support import causal, kept, one_epoch, scored, write
from tests.corpus.support import as_if_large, assert_same_run
from tests.formats.bert_hdf5 import support as bert
from tests.support import CountingSource, assert_same_batch, causal_loader, joined, rows_of, state_after

VALUES = [
    {"n": 1, "x": 0.5, "t": "a", "b": True, "m": {"k": {"v": 1}}, "a.b": 1},
    {"n": 2, "x": float("nan"), "t": "b", "b": False, "m": {"k": None}, "a.b": 2},
    {"n": None, "x": 2.0, "t": None, "b": None, "m": None, "a.b": 3},
    {"n": 2**60 + 1, "x": None, "t": "é", "b": True, "m": {"k": {"v": 2}}, "a.b": 4},
]


def source_of(tmp_path, form, records, **keys):
    if form == "python":
        return {"format": "python", "source": records, **keys}
    return write(tmp_path / "data", form, [records]) | keys


@pytest.mark.parametrize("form", ["json", "arrow", "python"])
def test_conditions(tmp_path, form):
    source = source_of(tmp_path, form, [one | {"input_ids": [1]} for one in VALUES])
    for where, expected in [
        ({"n": 2}, [1]),
        ({"n": [1, 2.0, 2.5, 2**70]}, [0, 1]),
        ({"n": {"not": 2}}, [0, 3]),
        ({"n": {"min": 1.5, "max": 2**60}}, [1]),
        ({"n": {"not": [2**60]}}, [0, 1, 3]),
        ({"x": {"not": {"max": 1}}}, [2]),
        ({"x": 2}, [2]),
        ({"t": ["a", "é"]}, [0, 3]),
        ({"t": {"min": "b"}}, [1, 3]),
        ({"b": {"not": True}}, [1]),
        ({"m.k.v": {"min": 0}}, [0, 3]),
        ({"a.b": {"max": 3}, "b": True}, [0]),
    ]:
        assert kept(source | {"where": where}) == expected, where


def test_bounds_are_rounded_to_the_columns_type_and_tables_may_be_encoded(tmp_path):
    scores = np.array([0.6, 0.7, 0.8], np.float32)
    table = pyarrow.table(
        {
            "input_ids": [[1]] * 3,
            "x": scores,
            "lang": pyarrow.array(["en", None, "fr"]).dictionary_encode(),
            "tags": pyarrow.array(
                [[("k", 1)], [], [("k", 2)]], pyarrow.map_(pyarrow.string(), pyarrow.int8())
            ),
        }
    )
    source = write(tmp_path, "arrow", [table], row_group_size=2)
    own = {"format": "python", "source": [{"input_ids": [1], "x": score} for score in scores]}
    for one in (source, own):
        assert kept(one | {"where": {"x": {"min": 0.7}}}) == [1, 2]
        assert kept(one | {"where": {"x": [0.7, 1e99]}}) == [1]
    assert kept(source | {"where": {"lang": {"not": "en"}}}) == kept(source | {"where": {"tags.k": 2}}) == [2]


@pytest.mark.parametrize("form", ["json", "arrow"])
def test_a_record_may_lack_the_column_and_columns_may_rename_it(tmp_path, form):
    source = write(tmp_path, form, [[{"body": "y", "n": 1}, {"body": "z", "n": 1}, {"body": "x"}]])
    keys = {"columns": {"text": "body"}, "where": {"n": 1, "text": {"not": "y"}}}
    assert kept(source | keys, tokenizer={"path": "bytes"}) == [1]


@pytest.mark.parametrize("method", ["concat", "best_fit", "none"])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_selection_gives_the_batches_of_a_corpus_of_just_those_records(tmp_path, method, is_large):
    files = [scored(40), [], scored(3, 40), scored(50, 43)]
    keys = {"where": {"score": {"min": 2}, "meta.lang": {"not": "no"}}, "lengths": {"min": 3, "max": 7}}
    rewritten = [
        one
        for one in sum(files, [])[2:90]  # noqa: RUF017
        if one["score"] >= 2 and one["meta"]["lang"] != "no" and 3 <= len(one["input_ids"]) <= 7
    ]
    expected = causal(write(tmp_path / "b", "json", [rewritten]), 8, method)
    source = write(tmp_path / "a", "json", files) | keys | {"records": [2, 90]}
    with as_if_large() if is_large else pytest.MonkeyPatch.context():
        for cache in ("auto", "require"):
            loader = causal(source, 8, method, cache=cache)
            assert rows_of(loader).documents.lengths.is_held != is_large
            for step in (0, 1, 5, 30):
                assert_same_batch(loader.batch(step), expected.batch(step))
    assert rows_of(loader).counts == rows_of(expected).counts
    summary = rows_of(loader).summary()
    assert (summary["records"], summary["records_stored"], summary["unused_columns"]) == (
        len(rewritten),
        93,
        [],
    )


def test_a_subset_passes_on_all_that_documents_can_be_asked():
    own = {name for name in vars(ShardDocuments) if hasattr(Documents, name) and not name.startswith("_")}
    assert own <= {*vars(Subset), *vars(DocumentSubset)}


def test_selected_and_excluding_sources_are_read_together(tmp_path, monkeypatch):
    sources = {
        f"s{n}": write(tmp_path / str(n), "megatron", [scored(20, 50 * n), scored(9, 50 * n + 20)])
        | {"sample": [0, 0.5], "exclude": [{"file": f"{n}/0.bin", "record": r} for r in range(n, 20, 2)]}
        for n in range(3)
    }
    with as_if_large():
        together = causal_loader(sources, 8, batch_size=32)
        assert len(packed.in_groups(run_of(together).sources)) == 1
        monkeypatch.setattr(packed, "_join_key", lambda rows: None)
        assert_same_run(together, causal_loader(sources, 8, batch_size=32))


@pytest.mark.parametrize("form", ["json", "arrow", "python"])
def test_records_are_chosen_without_packing_and_on_their_own(tmp_path, form):
    source = source_of(
        tmp_path, form, [{"id": n, "even": n % 2 == 0} for n in range(60)], where={"even": True}
    )
    windows = {} if form == "python" else {"shuffle_window": 20}
    with as_if_large():
        rows = joined(one_epoch(source | windows, None, shuffle=True))
    assert sorted(rows["id"][rows["row_mask"]]) == list(range(0, 60, 2))
    alone = run_of(one_epoch(source, None)).settings.sources["a"]
    assert (len(alone), pickle.loads(pickle.dumps(alone))[-1]["id"]) == (30, 58)


def test_where_hides_no_bad_record(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1], "n": 1}\n{"n": \n{"input_ids": [3], "n": 3}\n')
    source = {"format": "json", "path": str(tmp_path), "where": {"n": 3}}
    for method, masked in (("none", [2]), (None, [1, 2])):
        with pytest.raises(jpd.DataError, match="a.jsonl line 2: it is not valid JSON"):
            one_epoch(source, method).batch(0)
        assert kept(source, method=method, bad_records="mask") == masked
    with pytest.raises(jpd.ConfigError, match="where.m: none of the 3 records"):
        one_epoch(source | {"where": {"m": 3}}, None)


def test_samples_split_a_source_exactly_wherever_its_files_are(tmp_path):
    files = [scored(300), scored(300, 300)]
    source = write(tmp_path / "a", "json", files)

    def sampled(source, sample, **keys):
        rows = joined(one_epoch(source | {"sample": sample}, allow=["split_by_place"], **keys))
        return sorted(rows["input_ids"][rows["row_mask"], 0].tolist())

    train, held_out = sampled(source, [0, 0.9]), sampled(source, [0.9, 1], seed=5, shuffle=True)
    assert sorted(train + held_out) == list(range(1, 601))
    assert 15 < sum(n <= 300 for n in held_out) < 45 and 15 < sum(n > 300 for n in held_out) < 45
    moved = write(tmp_path / "b", "json", [scored(50, 600), files[1], files[0]])
    assert [n for n in sampled(moved, [0.9, 1]) if n <= 600] == held_out
    numbers = write(tmp_path / "c", "json", [[{"input_ids": [n]} for n in range(99)]]) | {
        "sample": [0.2, 0.4],
        "allow": ["split_by_place"],
    }
    assert kept(numbers) == kept(numbers, method=None)
    # Saved runs rely on these very records.
    assert kept({"format": "python", "source": scored(23), "sample": [0, 0.25]}) == [7, 8, 11, 14, 15, 22]


def test_bert_shards_are_sampled_and_measured(tmp_path):
    whole = bert.write_shards(tmp_path, [30, 20])
    halves = [
        bert.numbers(joined(bert.loader(tmp_path, {"sample": one, "allow": ["split_by_place"]})))
        for one in ([0, 0.5], [0.5, 1])
    ]
    assert sorted(halves[0] + halves[1]) == list(range(50)) and all(halves)
    long = np.flatnonzero(whole["input_mask"].sum(axis=1) >= 12)
    loader = bert.loader(tmp_path, {"lengths": {"min": 12}}, batch_size=len(long))
    every = bert.read_all(tmp_path, 50)
    assert_same_batch(loader.batch(0), {name: field[long] for name, field in every.items()})
    with pytest.raises(jpd.ConfigError, match="where: these files hold only token ids"):
        bert.loader(tmp_path, {"where": {"x": 1}})


class KeepsHighScores(grain.transforms.Filter):
    def filter(self, record):
        return record["score"] >= 3


@pytest.mark.parametrize("method", ["concat", "best_fit", "none"])
def test_a_record_that_preprocess_drops_is_left_out_as_by_where(tmp_path, method):
    source = write(tmp_path, "json", [scored(30), scored(30, 30)]) | {"shuffle_window": 20}
    dropped = causal(source | {"preprocess": [KeepsHighScores()]}, 8, method)
    chosen = causal(source | {"where": {"score": {"min": 3}}}, 8, method)
    assert_same_run(dropped, chosen)
    assert rows_of(dropped).counts == rows_of(chosen).counts


def test_a_new_bound_reads_no_data_and_prepare_builds_everything(tmp_path, cache_dir, monkeypatch):
    source = write(tmp_path / "a", "json", [scored(20), scored(20, 20)])
    config = tmp_path / "run.yaml"
    keys = {"batch_size": 2, "packing": {"method": "best_fit", "length": 8}}
    config.write_text(json.dumps(keys | {"sources": {"a": source | {"where": {"score": 1}}}}))
    for share in range(2):
        assert main(["prepare", f"--config={config}", f"--shard={share}/2"]) == 0
    monkeypatch.setattr(JsonShard, "scan", None)
    assert kept(source | {"where": {"score": 4}}) == [4, 9, 14, 19] * 2
    with pytest.raises(jpd.ConfigError, match="lacks a sound copy of the selection of source 'a'"):
        jpd.Loader.from_config(config, ["cache=require"])
    assert main(["prepare", f"--config={config}"]) == 0
    expected = jpd.Loader.from_config(config, ["cache=require"]).batch(3)
    shutil.rmtree(next(cache_dir.glob("*/kept-records")))
    assert_same_batch(jpd.Loader.from_config(config).batch(3), expected)


def test_workers_build_the_columns_and_the_parts(tmp_path):
    source = write(tmp_path, "arrow", [scored(20), scored(20, 20)]) | {"where": {"score": 1}}
    keys = {"sources": {"a": source}, "batch_size": 2, "packing": {"method": "best_fit", "length": 8}}
    jobs = []

    class InThisProcess(Runner):
        workers, least_worth_sharing, close = 2, 0, lambda self: None

        def submit(self, task):
            jobs.append(task.artifact)
            (future := concurrent.futures.Future()).set_result(run_task(task))
            return future

    prepare(make_settings(keys), InThisProcess())
    assert {"columns", "kept records"} <= set(jobs)
    assert kept(source, method="best_fit", cache="require", shuffle=True).count(1) == 2


def test_a_changed_python_source_never_gives_a_record_that_fails():
    records, where = scored(500), {"score": 4}
    wrapped = {"format": "python", "source": CountingSource(records), "where": where}
    assert kept(wrapped)[:2] == kept(wrapped | {"source": records})[:2] == [4, 9]
    records[4]["score"] = 0
    assert kept(wrapped | {"source": records})[:2] == [9, 14]
    with pytest.raises(jpd.DataError, match="a record 4: it fails where.score.*cache: rebuild"):
        one_epoch(wrapped).batch(0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"where": {"scroe": 3}},
            "where.scroe: none of the 20 records of source 'a' .* Did you mean 'score'",
        ),
        ({"where": {"meta.lnag": "en"}}, "where.meta.lnag: .* Did you mean 'meta.lang'"),
        (
            {"where": {"meta.lang": 3}},
            r"where.meta.lang: it gives a number, but \S+ .* holds text there, 'en'",
        ),
        ({"where": {"score": {"min": "3"}}}, "where.score: it gives text, but .* holds a number there"),
        ({"where": {"meta.lang": False}}, "where.meta.lang: it gives a boolean, .* put quotes around text"),
        ({"where": {"meta.lang": ["en", False]}}, "where.meta.lang: .* mixes a boolean with text. .* quotes"),
        ({"where": {"meta": "en"}}, "where.meta: .* a value of type dict"),
        ({"where": {"meta": {"lang": "en"}}}, "where.meta: 'lang' is not a condition.* with dots"),
        ({"where": {"score": {"mni": 3}}}, "where.score: .* Did you mean 'min'"),
        ({"where": {"score": {"min": 3, "max": 2}}}, "where.score: min is above max"),
        ({"where": {"score": {"min": 3, "not": 4}}}, "where.score: `not` cannot stand beside"),
        ({"where": {"score": None}}, "where.score: got None, .* For a null, write"),
        ({"where": {"score": datetime.date(2020, 1, 1)}}, "where.score: .* put quotes around it"),
        ({"where": {"score": []}}, "where.score: it is empty"),
        ({"where": "score > 3"}, "where: got 'score > 3', but it must map"),
        ({"where": {"score": 9}}, "where.score: it keeps none of the 20 records of source 'a'"),
        (
            {"where": {"score": 0}, "lengths": {"min": 8}},
            r"lengths: .* \(where.score keeps 4, lengths keeps 2\)",
        ),
        ({"lengths": {"min": 9}}, "lengths: it keeps none"),
        ({"lengths": {"min": 3, "max": 2}}, "lengths.min: 3 is above max"),
        ({"lengths": {"least": 3}}, "lengths.least: unknown key"),
        ({"sample": [0.5, 0.5]}, r"sample: \[0.5, 0.5\] selects nothing"),
        ({"sample": [0, 1e-9]}, "sample: it keeps none"),
    ],
)
def test_bad_keys_are_named(tmp_path, keys, message):
    for form in ("json", "arrow", "python"):
        with pytest.raises(jpd.ConfigError) as caught:
            one_epoch(source_of(tmp_path / form, form, scored(20), **keys))
        assert re.match(rf"sources\.a\.{message}", str(caught.value)), form


def test_keys_that_a_source_cannot_serve_are_refused(tmp_path):
    with pytest.raises(jpd.ConfigError, match="sources.a.where: these files hold only token ids"):
        one_epoch(write(tmp_path / "a", "megatron", [scored(3)]) | {"where": {"score": 1}})
    with pytest.raises(jpd.ConfigError, match="sources.a.lengths: it counts tokens, which needs `packing`"):
        one_epoch(write(tmp_path / "b", "json", [scored(3)]) | {"lengths": {"min": 1}}, None)


@pytest.mark.parametrize(
    "change", [{"where": {"score": {"min": 2}}}, {"sample": [0, 0.9]}, {"lengths": {"min": 3}}]
)
def test_a_changed_selection_is_refused_on_resume(tmp_path, change):
    source = write(tmp_path, "json", [scored(40)]) | {"where": {"score": {"min": 1}}}
    state = state_after(causal(source, 8), 2)
    iter(causal(source, 8)).set_state(state)
    with pytest.raises(jpd.ConfigError, match=rf"sources.a.{min(change)}.* a new source in a stage"):
        iter(causal(source | change, 8)).set_state(state)


@pytest.mark.parametrize("form", ["json", "arrow"])
def test_a_column_that_a_whole_file_lacks_is_refused_but_nulls_are_not(tmp_path, form):
    where = {"where": {"score": {"min": 3}}}
    lacking = write(tmp_path / "lacking", form, [scored(5), [{"input_ids": [9], "int_score": 5}]]) | where
    with pytest.raises(
        jpd.ConfigError, match=r"(?s)lacking/1\.\w+ has no column 'score'.*\[missing_columns\]"
    ):
        kept(lacking)
    assert kept(lacking, allow=["missing_columns"]) == [3, 4]
    with pytest.raises(jpd.ConfigError, match="missing_columns"):
        kept(lacking, cache="require")
    assert kept(write(tmp_path / "null", form, [scored(5), [{"input_ids": [9], "score": None}]]) | where) == [
        3,
        4,
    ]


def test_a_condition_that_nests_too_deep_is_refused():
    condition = 1
    for _ in range(5000):
        condition = {"not": condition}
    with pytest.raises(jpd.ConfigError, match="where: it nests more than 100 levels deep"):
        jpd.sources.Json(path="a", where={"v": condition})
