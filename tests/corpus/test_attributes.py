"""Attribute files: columns that lie beside the data."""

import gzip
import json
import shutil

import numpy as np
import pyarrow
import pytest
import yaml

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from tests.corpus.selecting.support import kept, one_epoch, write
from tests.prepare.support import entries_in
from tests.support import assert_same_batch, joined, state_after

SIZES = (7, 0, 12)


def in_files(record):
    bounds = np.cumsum([0, *SIZES]).tolist()
    return [[record(n) for n in range(bounds[i], bounds[i + 1])] for i in range(len(SIZES)) if SIZES[i]]


def data(folder, form="json"):
    """All tokens of record n are n + 1."""
    records = in_files(lambda n: {"id": f"r{n}", "input_ids": [n + 1] * (2 + n % 3), "year": 2000 + n % 2})
    return write(folder / "data", form, records)


def dolma(n):
    spans = {
        "quality": [[0, 9, n / 8]],
        "duplicate": [[0, 9, 1]] if n % 3 == 0 else [],
        "lines": [[0, 1, 1]] * 2,
    }
    return {"id": f"r{n}", "attributes": spans}


def attributes(folder, record=dolma, form="json", name="attributes"):
    return write(folder / name, form, in_files(record))["path"]


def numbers(source, **keys):
    batch = joined(one_epoch(source, **keys))
    return (batch["input_ids"][batch["row_mask"], 0] - 1).tolist()


@pytest.mark.parametrize("data_form", ["json", "arrow", "megatron"])
@pytest.mark.parametrize("form", ["json", "arrow"])
def test_where_and_keep_columns_see_dolmas_attributes(tmp_path, data_form, form):
    source = data(tmp_path, data_form) | {"attributes": attributes(tmp_path, form=form)}
    source |= {"where": {"quality": {"min": 0.5}, "duplicate": {"absent": True}}, "keep_columns": ["quality"]}
    expected = [n for n in range(4, 19) if n % 3]
    assert numbers(source) == expected
    batch = joined(one_epoch(source))
    assert batch["quality"].dtype == np.float32
    assert batch["quality"][batch["row_mask"], 0].tolist() == [n / 8 for n in expected]


@pytest.mark.parametrize("seed", range(6))
def test_they_equal_the_same_columns_in_the_data(tmp_path, seed):
    random = np.random.default_rng(seed)
    scores, clusters = random.random(19).tolist(), random.integers(2**30, size=19).tolist()
    extra = lambda n: {"score": scores[n], "cluster": clusters[n], "is_long": n % 3 == 2}  # noqa: E731
    own = lambda n: {"input_ids": [n + 1] * (2 + n % 3), "year": 2000 + n % 2}  # noqa: E731
    forms = random.choice(["json", "arrow"], 2)
    keys = {"where": {"score": {"min": 0.2}, "year": 2001}, "keep_columns": ["cluster", "year", "is_long"]}
    apart = write(tmp_path / "a", forms[0], in_files(own)) | {
        "attributes": attributes(tmp_path, extra, forms[1])
    }
    together = write(tmp_path / "b", forms[0], in_files(lambda n: own(n) | extra(n)))
    packing = {"method": "best_fit", "length": 8, "max_segments": 3}
    run = {
        "packing": packing,
        "shuffle": True,
        "seed": seed,
        "epochs": 3,
        "transforms": [{"kind": "next_token"}],
    }
    assert_same_batch(*(joined(one_epoch(source | keys, **run)) for source in (apart, together)))


def test_several_sets_compressed_files_and_no_packing(tmp_path):
    first = attributes(tmp_path, lambda n: {"id": f"r{n}", "is_duplicate": n % 2 == 0}, name="dedup")
    for path in (tmp_path / "dedup").iterdir():
        path.with_suffix(".jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    source = write(tmp_path / "data", "json", in_files(lambda n: {"id": f"r{n}", "x": n}))
    source |= {"attributes": [first, attributes(tmp_path)]}
    source |= {"where": {"is_duplicate": False, "attributes.quality": {"max": 1}}}
    assert kept(source, method=None) == [1, 3, 5, 0]


def test_a_float32_score_meets_its_bound_in_its_own_type(tmp_path):
    tables = [pyarrow.table({"score": np.float32([0.7] + [0] * (size - 1))}) for size in SIZES if size]
    paths = write(tmp_path / "scores", "arrow", tables)["path"]
    assert numbers(data(tmp_path) | {"attributes": paths, "where": {"score": {"min": 0.7}}}) == [0, 7]


def test_a_new_file_tokenises_nothing_and_refuses_the_old_state(tmp_path, cache_dir):
    source = data(tmp_path) | {"where": {"score": {"min": 1}}, "keep_columns": ["score"]}
    source |= {"attributes": attributes(tmp_path, lambda n: {"score": n % 2 * 5})}
    state = state_after(one_epoch(source), 1)
    tokens = {name for name in entries_in(cache_dir) if "/tokens/" in name}
    moved = shutil.copytree(source["attributes"], tmp_path / "moved")
    iter(one_epoch(source | {"attributes": moved})).set_state(state)

    attributes(tmp_path, lambda n: {"score": n % 2 * 6})  # The same sizes, and the same records pass.
    changed = one_epoch(source)
    assert joined(changed)["score"].max() == 6
    assert tokens == {name for name in entries_in(cache_dir) if "/tokens/" in name} != set()
    with pytest.raises(jpd.ConfigError, match="attributes"):
        iter(changed).set_state(state)


@pytest.mark.parametrize("form", ["json", "megatron"])
def test_prepare_and_export_give_the_same_run(tmp_path, form):
    source = data(tmp_path, form) | {"attributes": attributes(tmp_path), "keep_columns": ["quality"]}
    source |= {
        "where": {"duplicate": {"absent": True}},
        "exclude": [{"file": "1.jsonl", "record": 1}][: form == "json"],
    }
    keys = {
        "sources": {"a": source},
        "batch_size": 4,
        "epochs": 1,
        "packing": {"method": "none", "length": 8},
    }
    (config := tmp_path / "run.yaml").write_text(yaml.safe_dump(keys))
    assert not main(["prepare", f"--config={config}"])
    original = jpd.Loader.from_config(config, ["cache=require"])
    expected, state = joined(original), state_after(original, 1)
    assert not main(["prepare", f"--config={config}", f"--export={tmp_path / 'export'}"])
    for folder in ("data", "attributes"):
        shutil.rmtree(tmp_path / folder)
    exported = jpd.Loader.from_config(tmp_path / "export/config.yaml")
    assert_same_batch(joined(exported), expected)
    iter(exported).set_state(state)
    assert not any(b'"r8"' in content for content in entries_in(tmp_path / "export").values())


def edit(path, change):
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(change(lines)))


@pytest.mark.parametrize("key", [{"where": {"quality": {"min": 0}}}, {"keep_columns": ["quality"]}])
@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("json", lambda lines: lines[:-2], "disagree at record 10: the first ends there"),
        ("megatron", lambda lines: lines[:-2], "disagree at record 10: the first ends there"),
        ("arrow", lambda lines: lines + lines[:1], "disagree at record 12: the second ends there"),
        ("json", lambda lines: lines[:3] + lines[4:], "disagree at record 3: their ids are 'r11' and 'r10'"),
    ],
)
def test_files_that_are_out_of_step_are_both_named(tmp_path, key, form, change, message):
    source = data(tmp_path, form) | {"attributes": attributes(tmp_path)} | key
    edit(tmp_path / "attributes/1.jsonl", change)
    with pytest.raises(jpd.DataError, match=rf"attributes/1.jsonl and \S*data/1\.\w+ {message}"):
        one_epoch(source)


def test_too_few_files_or_another_order_is_refused(tmp_path):
    source = data(tmp_path) | {"where": {"quality": {"min": 0}}}
    first, second = (f"{attributes(tmp_path)}/{number}.jsonl" for number in range(2))
    with pytest.raises(jpd.ConfigError, match=r"its 1 files .* source's 2 .*data/1.jsonl meets nothing"):
        one_epoch(source | {"attributes": first})
    with pytest.raises(jpd.ConfigError, match=r"data/0.jsonl meets \S*attributes/1.jsonl"):
        one_epoch(source | {"attributes": [second, first]})


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"where": {"qualty": 1}}, jpd.ConfigError, "Did you mean 'quality'"),
        ({"where": {"lines": 1}}, jpd.ConfigError, "holds a value of type list"),
        ({"where": {"quality": {"absent": 1}}}, jpd.ConfigError, "`absent` stands alone"),
        (
            {"keep_columns": ["duplicate"]},
            jpd.DataError,
            "0.jsonl record 1: its 'duplicate' is no single number",
        ),
        ({"attributes": "nowhere", "where": {"quality": 1}}, jpd.ConfigError, "attributes: .*nowhere"),
    ],
)
def test_a_column_that_cannot_serve_is_named(tmp_path, keys, error, message):
    with pytest.raises(error, match=message):
        one_epoch(data(tmp_path) | {"attributes": attributes(tmp_path)} | keys)


def test_a_column_that_both_files_have_must_agree(tmp_path):
    paths = attributes(tmp_path, lambda n: {"attributes": {"year": 1999 + n % 2}})
    source = data(tmp_path) | {"attributes": paths}
    with pytest.raises(jpd.ConfigError, match="both have 'year', as 1999 and 2000. .* attributes.year"):
        one_epoch(source | {"where": {"year": 2000}})
    assert numbers(source | {"where": {"attributes.year": 2000}}) == list(range(1, 19, 2))


def test_a_bad_record_is_masked_but_a_bad_attribute_never(tmp_path):
    source = data(tmp_path) | {"attributes": attributes(tmp_path), "keep_columns": ["quality"]}
    edit(tmp_path / "data/0.jsonl", lambda lines: [lines[0], "{\n", *lines[2:]])
    assert numbers(source, bad_records="mask") == [0, *range(2, 19)]
    edit(tmp_path / "attributes/1.jsonl", lambda lines: [lines[0], json.dumps(7) + "\n", *lines[2:]])
    with pytest.raises(jpd.DataError, match="attributes/1.jsonl record 1: it cannot be read"):
        one_epoch(source, bad_records="mask")
