"""An outside format can divide its files and scan some columns alone, as ours do."""

import json

import pyarrow
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data import ext
from jax_pretrain_data._src.prepare.run import prepare
from tests.prepare.support import comparable, entries_in
from tests.prepare.test_tasks import Here, settings_of
from tests.support import causal_loader, joined, segments

WIDTH = 8


class FixedWidth(ext.Shard):
    """Lines of `WIDTH` bytes."""

    def __init__(self, file, start=0, size=None):
        super().__init__(file)
        self.start, self.size = start, size or file.size

    def scan(self):
        lines = self.file.read(self.start, min(self.size, self.file.size - self.start)).decode().splitlines()
        self.line_count = len(lines)
        for number, line in enumerate(lines, 1):
            if "?" in line:
                ext.report("unparsed_text", f"format: {self.file.path} has a question.")
            record = ext.BadContent("it shouts.") if "!" in line else {"text": line}
            yield ext.Scanned(record, WIDTH, line=number)

    def divide(self, size):
        size -= size % WIDTH
        return [FixedWidth(self.file, start, size) for start in range(0, self.file.size, size)]


class Lines(ext.Format):
    def shard(self, file):
        return FixedWidth(file)


def lines_in(folder, odd):
    lines = [f"{number:07}\n" for number in range(100)]
    lines[76] = f"{odd * 7}\n"
    (folder / "a").write_text("".join(lines))
    return Lines(path=folder / "a")


def test_a_divided_file_gives_the_entries_and_the_lines_of_one_pass(tmp_path, limits):
    limits(smallest_token_part=80)
    source = lines_in(tmp_path, "!")
    prepare(settings_of(source, tmp_path / "alone", bad_records="mask"), None)
    prepare(settings_of(source, tmp_path / "shared", bad_records="mask"), runner := Here())
    assert sum(len(task.parts) for task in runner.tasks if task.artifact == "tokens") == 10 + 1
    assert comparable(entries_in(tmp_path / "shared")) == comparable(entries_in(tmp_path / "alone"))
    with pytest.raises(jpd.DataError, match="/a line 77: it shouts"):
        prepare(settings_of(source, tmp_path / "strict"), Here())


def test_what_a_part_reports_is_stored_with_the_files_tokens(tmp_path, limits):
    limits(smallest_token_part=80)
    source = lines_in(tmp_path, "?")
    prepare(settings_of(source, tmp_path / "cache", allow=["unparsed_text"]), Here())
    with pytest.raises(jpd.ConfigError, match="has a question"):
        prepare(settings_of(source, tmp_path / "cache"), None)


def test_ids_and_compared_columns_are_read_alone_and_in_bulk(tmp_path):
    selected = []

    class ColumnShard(ext.Shard):
        def scan(self):
            columns = json.loads(self.file.read(0, self.file.size))
            return pyarrow.table(columns).to_pylist()

        def scan_batches(self, select):
            columns = json.loads(self.file.read(0, self.file.size))
            selected.append(names := select(list(columns)))
            yield pyarrow.record_batch({name: columns[name] for name in names}), self.file.size

        def records_in(self, batch):
            pytest.fail("the ids became Python lists")

    class Columns(ext.Format):
        def shard(self, file):
            return ColumnShard(file)

    columns = {"input_ids": [[1, 2], [3], [4, 5, 6]], "score": [0.9, 0.1, 0.8], "url": ["a", "b", "c"]}
    (tmp_path / "a").write_text(json.dumps(columns))
    source = Columns(path=tmp_path / "a", where={"score": {"min": 0.5}})
    assert sorted(segments(joined(causal_loader(source, 4, "none", epochs=1)))) == [[1, 2], [4, 5, 6]]
    assert selected == [["input_ids"], ["score"]]
