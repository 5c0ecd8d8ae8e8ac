"""Outside formats that are read in place, and the rule that ours use no more than theirs can."""

import ast
import re
from pathlib import Path

import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data import ext
from jax_pretrain_data._src.text import stored_ids as id_columns
from jax_pretrain_data._src.transforms import fill_in_middle
from tests.support import ROOT, causal_loader, joined, segments


class Pairs(ext.RangeShard):
    extra = 0

    def ranges(self):
        return ((offset, 2) for offset in range(0, self.file.size + self.extra, 2))

    def parse(self, data):
        return {"input_ids": list(data)}


class NumberedPairs(ext.NumberedShard):
    def count(self):
        return self.file.size // 2

    def read(self, numbers):
        return [{"input_ids": list(self.file.read(2 * number, 2))} for number in numbers.tolist()]


def source(shard, path):
    class Bytes(ext.Format):
        def shards(self, files):
            return [shard(file) for file in ext.find_files(files, self.path, lambda file: True)]

    return Bytes(path=path)


@pytest.mark.parametrize("shard", [Pairs, NumberedPairs])
def test_records_come_by_number_and_in_order(tmp_path, shard):
    for name, content in {"a": range(1, 201), "b": [], "c": range(201, 241)}.items():
        (tmp_path / name).write_bytes(bytes(content))
    expected = [[first, first + 1] for first in range(1, 241, 2)]
    plain = jpd.Loader(sources={"a": source(shard, tmp_path)}, batch_size=8, epochs=1)
    assert sorted(joined(plain)["input_ids"].tolist()) == expected
    assert sorted(segments(joined(causal_loader(source(shard, tmp_path), 2, "none", epochs=1)))) == expected


def test_a_range_outside_the_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Pairs, "extra", 2)
    (tmp_path / "a").write_bytes(b"1234")
    with pytest.raises(jpd.DataError, match="/a record 2: it lies outside the file's 4 bytes"):
        len(source(Pairs, tmp_path / "a"))


FORMATS = "jax_pretrain_data._src.formats"
ON_EXT_ALONE = ["csv", "mds", "npy", "tf_example", "tokens", "webdataset"]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_our_newer_formats_import_nothing_of_ours_but_ext_and_each_other():
    folder = ROOT / FORMATS.replace(".", "/")
    for name in ON_EXT_ALONE:
        for path in [*folder.glob(f"{name}.py"), *folder.glob(f"{name}/*.py")]:
            ours = [one for one in imported_names(path) if one.startswith("jax_pretrain_data")]
            others = [one for one in ours if one != f"{FORMATS}.ext"]
            assert all(one.removeprefix(f"{FORMATS}.").split(".")[0] in ON_EXT_ALONE for one in others), path
            assert set(re.findall(r"\bext\.(\w+)", path.read_text())) <= set(ext.__all__), path


def test_so_does_fill_in_middle():
    names = imported_names(Path(fill_in_middle.__file__))
    assert [one for one in names if one.startswith("jax_")] == ["jax_pretrain_data._src.transforms.ext"]
    assert ("input_ids", *fill_in_middle._PER_TOKEN) == id_columns.PER_TOKEN
