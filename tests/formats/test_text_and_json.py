import contextlib
import gzip
import json

import pyarrow
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.formats import json as json_format
from jax_pretrain_data._src.formats import lines as lines_format
from jax_pretrain_data._src.formats import text as text_format
from tests.formats.columns import damaged_copies, documents

TEXTS = ["one", "zwölf 猫", "a\u2028b\x0cc"]
RECORDS = [{"text": text} for text in TEXTS]
CONTENTS = {
    "txt": "\n".join(TEXTS) + "\n",
    "jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
    "json": json.dumps(RECORDS, ensure_ascii=False, indent=1) + "\n",
}
SAVED_AS = {
    "plain": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "gzip members": lambda text: b"".join(
        gzip.compress(part.encode(), mtime=0) for part in (text[:5], text[5:])
    ),
    "zstd frames": lambda text: b"".join(zstd(part.encode()) for part in (text[:5], text[5:])),
}


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def source(path, content=None, **keys):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return (jpd.sources.Text if path.suffix == ".txt" else jpd.sources.Json)(path=path, **keys)


@pytest.mark.parametrize("kind", CONTENTS)
@pytest.mark.parametrize("how", SAVED_AS)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, kind, how):
    assert list(source(tmp_path / f"data.{kind}", SAVED_AS[how](CONTENTS[kind]))) == RECORDS


def test_a_folder_gives_its_data_files_in_natural_order(tmp_path):
    files = {"10.txt": b"c", "2.TXT": b"b", "1.txt.gz": gzip.compress(b"a"), "3.txt": b""}
    for name, content in {**files, "README.txt": b"no", ".DS_Store": b"\0\0", "notes.md": b"no"}.items():
        (tmp_path / name).write_bytes(content)
    assert documents(jpd.sources.Text(path=tmp_path)) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("document", "expected"),
    [("line", ["a", " b", "c"]), ("block", ["a\n b", "c"]), ("file", ["a\n b\n\n\nc"])],
)
def test_what_makes_a_document(tmp_path, document, expected):
    assert documents(source(tmp_path / "a.txt", "\na\n b\n\n\nc\n\n", document=document)) == expected


@pytest.mark.parametrize(
    ("name", "content", "match"),
    [
        ("a.txt", "fine\ncafé".encode("latin-1"), "a.txt line 2: .*not valid UTF-8"),
        ("a.jsonl", '{"text": "a", "by": "é"}'.encode("latin-1"), "a.jsonl line 1: .*not valid UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("a.txt", gzip.compress(b"text" * 99)[:-9], "cut off or damaged"),
        ("a.txt", zstd(b"text" * 99)[:-3], "cut off or damaged"),
        ("a.txt", b"PK\3\4\0\0", "a zip archive"),
        ("a.txt", "\n \n", "is empty"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n', "a.jsonl line 3: it is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n"b"\n', "line 2: it is 'b', but a record is an object"),
        ("a.jsonl", '{"text": null}', "line 1: 'text' is null"),
        ("a.jsonl", '{"text": "a", "x": ' + "[" * 101 + "]" * 101 + "}", "deeper than the limit of 100"),
        ("a.json", "[" * 100_000, "deeper than the limit of 100"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: the file ends inside the array"),
        ("a.json", '[{"text": "a"},\n{"text": b}]', "line 2: it is not valid JSON"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: more text follows the array"),
        ("a.json", '{\n "text": "a",\n "n": ?\n}', "line 3: it is not valid JSON"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, name, content, match):
    with pytest.raises(jpd.DataError, match=match):
        documents(source(tmp_path / name, content))


@pytest.mark.parametrize("kind", CONTENTS)
def test_a_record_over_the_size_limit_is_refused(tmp_path, monkeypatch, limits, kind):
    for module in (text_format, json_format, lines_format):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 100)
    limits(json_read=16)
    with pytest.raises(jpd.DataError, match="larger than the limit"):
        documents(source(tmp_path / f"a.{kind}", CONTENTS[kind].replace("one", "x" * 1000)))


@pytest.mark.parametrize("size", [1, 2, 7])
def test_an_array_is_the_same_wherever_reading_pauses(tmp_path, limits, size):
    limits(json_read=size)
    records = [{"text": 'é"\\]🐈' * n, "x": [1.5e-3, True, None, -float("inf")]} for n in range(9)]
    assert list(source(tmp_path / "a.json", json.dumps(records, indent=size % 2 or None))) == records


@pytest.mark.parametrize("kind", ["json", "jsonl"])
@pytest.mark.parametrize("how", ["plain", "utf-16", "gzip members", "zstd frames"])
@pytest.mark.usefixtures("memory_cap")
def test_damaged_files_raise_only_data_errors(tmp_path, kind, how):
    refused = 0
    for content in damaged_copies(SAVED_AS[how](CONTENTS[kind]), 25):
        refused += 1
        with contextlib.suppress(jpd.DataError):
            list(source(tmp_path / f"a.{kind}", content))
            refused -= 1
    assert refused > 10


@pytest.mark.parametrize("indent", [0, 2, "\t"])
@pytest.mark.parametrize("count", [1, 3])
def test_indented_objects_are_records(tmp_path, indent, count):
    records = [record | {"more": [{"text": "inner"}]} for record in RECORDS[:count]]
    content = "\r\n".join(json.dumps(record, indent=indent) for record in records)
    assert list(source(tmp_path / "a.json", content)) == records


def test_an_object_that_is_wrapped_by_hand_is_a_record(tmp_path):
    assert list(source(tmp_path / "a.json", '{"text": "a",\n "n": 1}')) == [{"text": "a", "n": 1}]


@pytest.mark.parametrize("broken", ["{", '{"text": "a",', '{"text":', '{"text": "a\nb"}'])
def test_a_broken_first_line_is_still_one_of_json_lines(tmp_path, broken):
    assert (
        documents(source(tmp_path / "a.jsonl", f"{broken}\n{CONTENTS['jsonl']}"), bad_records="mask") == TEXTS
    )


@pytest.mark.parametrize("document", ["block", "file"])
def test_the_line_of_wrong_text_in_a_document(tmp_path, document):
    with pytest.raises(jpd.DataError, match="line 4: .*not valid UTF-8"):
        documents(source(tmp_path / "a.txt", b"\na\n\xc3\xa9\ncaf\xe9\nb", document=document))
