import csv
import gzip
import io

import hypothesis
import hypothesis.strategies as st
import pyarrow.csv
import pytest

import jax_pretrain_data as jpd
from tests.formats.columns import documents
from tests.formats.foreign import outcomes_of_damage, records

CLEAN = 'id,text,score,kept\n007,"Hi, ""you""\nthere",1.5,true\n12,é,,false\n3,42,-2,true\n'
RECORDS = [
    {"id": "007", "text": 'Hi, "you"\nthere', "score": 1.5, "kept": True},
    {"id": "12", "text": "é", "score": None, "kept": False},
    {"id": "3", "text": "42", "score": -2.0, "kept": True},
]


def saved(folder, content, name="a.csv", **keys):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return jpd.sources.Csv(path=folder / name, **keys)


def delimited(by):
    return CLEAN.replace(",", by).replace(f"Hi{by}", "Hi,")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.removesuffix("\n"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        delimited("\t").encode("utf-16"),
        delimited(";").replace("1.5", "1,5").replace("true", "TRUE"),
        CLEAN.replace(",,", ",NA,"),
        "sep=;\n" + delimited(";"),
        delimited(", "),
        "\n,,,\n" + CLEAN + ",,,\n\n",
        CLEAN.replace("\n12", "\n\ufeffid,text,score,kept\n12"),
        ',id,text,score,kept,\n0,007,"Hi, ""you""\nthere",1.5,true,\n1,12,é,,false,\n2,3,42,-2,true,\n',
        gzip.compress(CLEAN.encode()),
    ],
    ids=range(13),
)
def test_a_table_as_people_save_it(tmp_path, content):
    assert records(saved(tmp_path, content)) == RECORDS


def test_content_stays_text_under_any_name_and_other_numbers_become_fields(tmp_path):
    source = saved(tmp_path, "answer,label\n1.50,3\n2,4\n", columns={"text": "answer"})
    assert documents(source) == ["1.50", "2"]
    batch = jpd.Loader(sources={"a": source}, batch_size=2, shuffle=False).batch(0)
    assert batch["label"].tolist() == [3, 4]


def test_where_compares_numbers_and_text(tmp_path):
    assert documents(saved(tmp_path, CLEAN, where={"score": {"max": 0}})) == ["42"]
    assert len(saved(tmp_path, CLEAN, where={"id": "007"})) == 1


def two_files(folder, first, second, **keys):
    saved(folder, first)
    saved(folder, second, "b.csv")
    return jpd.sources.Csv(path=folder, **keys)


def fields(source):
    return jpd.Loader(sources={"a": source}, batch_size=4, shuffle=False).batch(0)


def test_answers_that_look_like_numbers_are_text(tmp_path):
    source = saved(tmp_path, "prompt,good,rejected\n1+1=,2.0,NA\n", pairs=True, columns={"chosen": "good"})
    assert documents(source) == ["1+1=2.0", "1+1=NA"]


@pytest.mark.parametrize("content", ["prompt,completion\na,\n", "prompt,completion\n,a\n", "id,text\n1,\n"])
def test_an_empty_required_cell_is_a_null(tmp_path, content):
    with pytest.raises(jpd.DataError, match="line 2: .* is null"):
        documents(saved(tmp_path, content))


@pytest.mark.parametrize("keys", [{"where": {"n": {"min": 1}}}, {"keep_columns": ["n"]}, {}], ids=str)
@pytest.mark.parametrize("is_first", [True, False])
def test_the_cell_that_spoils_a_column_is_named(tmp_path, keys, is_first):
    tables = ["text,n\na,1\nb,2\n", 'text,n\nc,3\nd,"1,250.75"\n']
    source = two_files(tmp_path, *(tables[::-1] if is_first else tables), **keys)
    name = "a" if is_first else "b"
    with pytest.raises((jpd.ConfigError, jpd.DataError), match=f"{name}.csv line 3.*'1,250.75'"):
        documents(source) if keys else fields(source)
    if "where" in keys:
        with pytest.raises(jpd.ConfigError, match=f"{name}.csv line 3.*'1,250.75'"):
            len(source)


def test_a_column_has_one_type_in_all_files(tmp_path):
    tables = "text,n,zip\na,1,123\nb,2,456\n", "text,n,zip\nc,2.5,007\nd,4,123\n"
    source = two_files(tmp_path, *tables)
    assert [record["zip"] for record in source] == ["123", "456", "007", "123"]
    assert fields(source)["n"].tolist() == [1, 2, 2.5, 4]
    assert documents(two_files(tmp_path, *tables, where={"zip": "123"})) == ["a", "d"]


def test_a_change_of_where_tokenises_nothing_again(tmp_path):
    path = saved(tmp_path, CLEAN).path
    for where in ({"score": {"min": 0}}, {"id": "12"}):
        documents(jpd.sources.Csv(path=path, where=where), cache_dir=tmp_path / ".cache")
    assert len(list(tmp_path.glob(".cache/*/tokens/*"))) == 1


def test_a_quote_that_would_join_the_rows_of_a_tsv(tmp_path):
    table = 'id\ttext\n1\t"Cast off, she said.\n2\tThe rope fell.\n3\tHold on."\n'
    with pytest.raises(jpd.ConfigError, match=r"a quote on line 2 joins the lines up to 4(?s:.*)joined_rows"):
        documents(saved(tmp_path, table, "a.tsv"))
    assert len(documents(saved(tmp_path, table, "a.tsv", allow="joined_rows"))) == 1
    # No writer that quotes would leave the last line so.
    assert documents(saved(tmp_path, table + '4\t"No," he said.\n', "a.tsv")) == [
        '"Cast off, she said.',
        "The rope fell.",
        'Hold on."',
        '"No," he said.',
    ]


def test_a_column_that_would_change_training_is_seen(tmp_path):
    with pytest.raises(jpd.DataError, match="line 2: it has the preference columns 'label'"):
        documents(saved(tmp_path, "prompt,completion,label\na,b,False\n"))


def test_one_column_of_a_tsv_may_hold_commas(tmp_path):
    assert documents(saved(tmp_path, "text\na, b\ntext\n", "a.tsv")) == ["a, b", "text"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('id,text\n1,a\n2,"cut o', "line 3: a cell starts with a quote"),
        ('id,text\n1,"stray\n2,b\n3,say "x" ok\n', "line 2: a cell starts with a quote"),
        ('id,text\n1,"a\nb"\n2,c,d\n', "line 4: it has 3 cells"),
        ("Report\nid,text\n1,a\n", "line 2: it has 2 cells.*Put the header on the first line"),
        ("Report,\nid,text\n1,a\n", "line 2: it has a value in a column that the header"),
        ("text,text\na,b\n", "two columns named 'text'"),
        ("text\né\n".encode("cp1252"), "line 2: it is not valid UTF-8"),
        (gzip.compress(CLEAN.encode())[:-9], "cut off or damaged"),
        ("", "is empty"),
    ],
)
def test_bad_input(tmp_path, content, message):
    with pytest.raises(jpd.DataError, match=f"a.csv.*{message}"):
        documents(saved(tmp_path, content))


@pytest.mark.usefixtures("memory_cap")
@pytest.mark.parametrize("piece", [b"a" * 1023 + b"\n", b"ab,"])
def test_an_endless_row_is_refused(tmp_path, piece):
    start = b'text\n"' if b"\n" in piece else b"text\n"
    content = gzip.compress(start) + gzip.compress(piece * ((1 << 20) // len(piece))) * 2000
    with pytest.raises(jpd.DataError, match="line 2: the row has more than the limit"):
        documents(saved(tmp_path, content))


CELLS = st.text(st.sampled_from('ab é,;\t"\n'), max_size=8).map("x{}".format)


@hypothesis.given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_we_read_what_arrow_does(tmp_path_factory, rows, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("text", "note"), *rows])
    options = pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True)
    expected = pyarrow.csv.read_csv(io.BytesIO(text.getvalue().encode()), parse_options=options).to_pylist()
    assert records(saved(tmp_path_factory.mktemp("csv"), text.getvalue(), allow="joined_rows")) == expected


@pytest.mark.usefixtures("memory_cap")
def test_fuzz(tmp_path):
    saved(tmp_path, CLEAN)
    outcomes = outcomes_of_damage(tmp_path / "a.csv", lambda: records(jpd.sources.Csv(path=tmp_path)))
    assert all(len(outcome) <= len(RECORDS) for outcome in outcomes)
