"""A transform's `raw_columns` under packing: the stored value of each segment."""

import dataclasses

import numpy as np
import pyarrow.parquet
import pytest
import yaml

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from tests.packing.support import loader_of, stored
from tests.support import CountingSource, joined, state_after, write_corpus

NONE = -1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tags(jpd.ext.BatchTransform):
    """Gives each token the number in its segment's tag."""

    raw_columns = ("tag",)

    def bind(self, spec, context):
        def apply(batch):
            numbers = np.zeros_like(batch["segment_ids"])
            for row, tags in enumerate(batch["tag"]):
                ids = batch["segment_ids"][row]
                assert not ids.any() or len(tags) == ids.max()
                numbers[row] = np.array([0, *(NONE if tag is None else int(tag["n"]) for tag in tags or ())])[
                    ids
                ]
            return {"numbers": numbers}

        return jpd.ext.Bound(spec.with_fields({"numbers": jpd.ext.Field(np.int32, ("token",))}), apply)


def records(seed=0, count=30):
    """All tokens of record n are n + 1, as is its tag."""
    lengths = np.random.default_rng(seed).integers(0, 12, count).tolist()
    return [{"input_ids": [n + 1] * length, "tag": {"n": str(n + 1)}} for n, length in enumerate(lengths)]


def tagged(source, method="best_fit", **keys):
    packing = {} if method == "concat" else {"overlong": "split"}
    keys = {"transforms": [{"kind": "next_token"}, Tags()], "shuffle": True, "packing": packing} | keys
    return loader_of(source, 8, method, **keys)


@pytest.mark.parametrize("method", ["concat", "best_fit", "none"])
@pytest.mark.parametrize("form", ["data.jsonl", "data.parquet", "python"])
def test_each_segment_gets_its_own_records_value(tmp_path, form, method):
    given = records(seed=len(form + method))
    gone = next(n for n in range(5, 30) if given[n]["input_ids"])
    keys = {
        "where": {"tag.n": {"not": "2"}},
        "exclude": [{"file": form.replace("python", "data"), "record": gone}],
    }
    source = (
        jpd.sources.Python(source=given, **keys)
        if form == "python"
        else stored(tmp_path, given, form, **keys)
    )
    layout = {"kind": "sequence_layout", "layout": "document_zigzag", "shards": 2}
    loader = tagged(source, method, transforms=[{"kind": "next_token"}, layout, Tags()], epochs=2)
    batch = joined(loader)
    is_blank = (batch["segment_ids"] > 0) & (batch["input_ids"] == 0)
    assert is_blank.sum() == 2 * len(given[gone]["input_ids"]) and "tag" not in batch
    np.testing.assert_array_equal(batch["numbers"], np.where(is_blank, NONE, batch["input_ids"]))
    assert loader.warmup_batch().keys() == batch.keys()


def test_sources_that_are_mixed_each_give_their_own(tmp_path):
    others = [{"input_ids": [n] * 3, "label": {"n": n}} for n in range(100, 120)]
    second = stored(tmp_path, others, "second.parquet", columns={"tag": "label"})
    third = stored(tmp_path, records(seed=1), "third.jsonl")
    batch = joined(tagged(stored(tmp_path, records()), others={"second": second, "third": third}))
    assert set(batch["source_ids"]) >= {0, 1, 2} and (batch["numbers"] == batch["input_ids"]).all()


def test_a_masked_record_has_none(tmp_path):
    given = [{"input_ids": [1], "tag": {"n": 1}}, {"input_ids": "x", "tag": {"n": 2}}]
    batch = tagged(stored(tmp_path, given), "none", bad_records="mask", shuffle=False).batch(0)
    assert batch["numbers"][:, 0].tolist() == [1, 0, 0, 0]


def test_a_host_reads_only_its_own_rows_records():
    source = CountingSource([{"input_ids": [n] * 4, "tag": {"n": n}} for n in range(1, 65)])
    loader = tagged(source, host=(1, 4))
    loader.batch(0)
    source.reads.clear()
    own = loader.batch(1)["input_ids"]
    assert set(source.reads) == set(own.reshape(-1) - 1) and len(set(source.reads)) == 2


def test_only_those_columns_of_parquet_are_read(tmp_path):
    random = np.random.default_rng(0)
    given = [
        record | {"audio": random.bytes(20_000), "more": random.random(2000).tolist()} for record in records()
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(given), path := tmp_path / "wide.parquet")
    tagged({"format": "arrow", "path": path})
    batches = iter(tagged({"format": "arrow", "path": path}))
    assert all((batch["numbers"] == batch["input_ids"]).all() for batch in batches)
    assert batches.metrics()["bytes_read"] < path.stat().st_size / 4


def test_prepare_builds_what_they_need_and_an_export_leaves_the_source_behind(tmp_path):
    keys = {"sources": {"a": stored(tmp_path, records())}, "batch_size": 2, "epochs": 1}
    keys |= {"packing": {"method": "concat", "length": 8}}
    (config := tmp_path / "run.yaml").write_text(yaml.safe_dump(keys))
    tags = f"transforms=[{{kind: {__name__}.Tags}}]"
    assert not main(["prepare", f"--config={config}", f"--set={tags}"])
    batch = joined(jpd.Loader.from_config(config, [tags, "cache=require"]))
    assert (batch["numbers"] == batch["input_ids"]).all()
    assert main(["prepare", f"--config={config}", f"--set={tags}", f"--export={tmp_path / 'none'}"])
    assert not main(["prepare", f"--config={config}", f"--export={tmp_path / 'export'}"])
    with pytest.raises(jpd.ConfigError, match="raw_columns: .* 'tag', but source 'a' has only its tokens"):
        jpd.Loader.from_config(tmp_path / "export/config.yaml", [tags])


def test_bare_ids_are_refused_at_the_start(tmp_path):
    with pytest.raises(jpd.ConfigError, match="source 'data' has only its tokens"):
        tagged({"format": "megatron", "path": write_corpus(tmp_path / "ids", [[1, 2]])})


def test_a_record_without_the_column_is_named(tmp_path):
    source = stored(tmp_path, [{"input_ids": [1], "tag": {"n": 1}}, {"input_ids": [2], "tags": 1}])
    with pytest.raises(
        jpd.DataError, match="data.jsonl line 2: it has no 'tag', which .* Did you mean 'tags'"
    ):
        tagged(source, bad_records="mask").batch(0)


@pytest.mark.parametrize("is_slow", [False, True])
def test_such_a_transform_may_come_or_go_on_resume_unless_it_decides_the_order(tmp_path, limits, is_slow):
    limits(window_bytes=100 if is_slow else 1 << 20)
    source = stored(tmp_path, records(count=90), "data.parquet")
    loaders = tagged(source, "concat"), tagged(source, "concat", transforms=[{"kind": "next_token"}])
    for saved, now in (loaders, loaders[::-1]):
        batches, state = iter(now), state_after(saved, 1)
        if is_slow:
            with pytest.raises(jpd.ConfigError, match="sources.data.raw_columns: it was"):
                batches.set_state(state)
        else:
            batches.set_state(state)
            assert next(batches)["input_ids"].tolist() == saved.batch(1)["input_ids"].tolist()
