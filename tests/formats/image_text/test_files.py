"""Pairing, line indexes, and TSVs as people save them."""

import csv
import gzip
import io
import json
import random

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.formats.image_text import tsv
from jax_pretrain_data.sources import ImageTextTsv
from tests.image_support import image_lines, mutated, text_lines, write_lines, write_pairs

CAPTIONS = ["a cat", 'the "big" \u2028 café', '"quoted" at both "ends"', "it's 5\" tall", "last"]
EXPECTED = [(f"image {i}".encode(), caption) for i, caption in enumerate(CAPTIONS)]


def contents(path, **options):
    source = ImageTextTsv(path=path, **{"text_format": "plain", **options})
    return [(source[i]["image"], source[i]["text"][0]) for i in range(len(source))]


def write_shard(folder, image_name, text_name):
    write_lines(folder / image_name, image_lines([image_name.encode()]))
    write_lines(folder / text_name, text_lines([text_name]))
    return image_name.encode(), text_name


def starts(path):
    return np.cumsum([0, *map(len, path.read_bytes().splitlines(keepends=True))])[:-1]


@pytest.fixture
def large_files(limits):
    """Makes every file count as one whose own index is worth using."""
    limits(tsv_always_scanned=0)


@pytest.mark.parametrize(
    "names",
    [
        ("images.tsv", "text.tsv"),
        ("train_image0.tsv", "train_text0.tsv"),
        ("context-Images-0.TSV", "context-Texts-0.TSV"),
        ("image_text_image_0.tsv", "image_text_text_0.tsv"),
        ("images/0.tsv", "texts/0.tsv"),
        ("coco-caption/train.img.tsv", "coco-caption/train.caption.tsv"),
    ],
)
def test_files_pair_by_whole_words(tmp_path, names):
    expected = write_shard(tmp_path, *names)
    assert contents(tmp_path) == [expected]


def test_folders_globs_lists_and_explicit_partners(tmp_path):
    two, ten = (write_shard(tmp_path, f"image-{i}.tsv", f"text-{i}.tsv") for i in (2, 10))
    write_lines(tmp_path / "image-2.lineidx", [0])
    assert contents(tmp_path) == contents(tmp_path / "*") == [two, ten]
    listing = write_lines(
        tmp_path / "a.list", ["text-2.tsv", "image-10.tsv", "", "image-2.tsv", "text-10.tsv"]
    )
    assert contents(listing) == [ten, two]
    assert contents(tmp_path / "image-2.tsv", text_path=tmp_path / "text-10.tsv") == [(two[0], ten[1])]
    with pytest.raises(jpd.ConfigError, match="^text_path: it names 2 files, but `path` names 1"):
        contents(tmp_path / "image-2.tsv", text_path=tmp_path / "text-*")
    with pytest.raises(jpd.ConfigError, match="^text_path: .* matches no file"):
        contents(tmp_path / "image-2.tsv", text_path=tmp_path / "none")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("image-1.tsv", "image-1.tsv has no partner"),
        ("context-0.tsv", "context-0.tsv has no partner"),
        ("images-0.tsv", "are not one image and one text file"),
    ],
)
def test_no_file_is_dropped(tmp_path, extra, message):
    write_shard(tmp_path, "image-0.tsv", "text-0.tsv")
    write_lines(tmp_path / extra, ["k0\tx"])
    with pytest.raises(jpd.ConfigError, match=message):
        contents(tmp_path)


def test_partners_must_be_equally_long(tmp_path):
    write_pairs(tmp_path, ["a", "b"], [b"one"])
    with pytest.raises(jpd.DataError, match="image.tsv has 1 rows, but .*text.tsv has 2"):
        contents(tmp_path)


def by_csv_writer(text, quoting):
    rows = [line.split("\t") for line in text.split("\n")[:-1]]
    csv.writer(out := io.StringIO(), delimiter="\t", quoting=quoting).writerows(rows)
    return out.getvalue().encode()


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last line end": lambda text: text[:-1].encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "joined files": lambda text: ("\ufeff" + text.replace("\n", "\n\ufeff")).encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\r\n")).encode(),
    "spaces and empty columns": lambda text: text.replace("\t", " \t ").replace("\n", " \t\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "csv quoting": lambda text: by_csv_writer(text, csv.QUOTE_MINIMAL),
    "all quoted": lambda text: by_csv_writer(text, csv.QUOTE_ALL),
}


@pytest.mark.parametrize("text_format", ["plain", "json"])
@pytest.mark.parametrize("saved", SAVED)
def test_files_as_people_save_them(tmp_path, limits, large_files, saved, text_format):
    limits(tsv_chunk=7)
    cells = [json.dumps({"captions": caption}, ensure_ascii=False) for caption in CAPTIONS]
    write_pairs(tmp_path, cells if text_format == "json" else CAPTIONS)
    for path in list(tmp_path.iterdir()):
        path.write_bytes(SAVED[saved](path.read_bytes().decode()))
    assert contents(tmp_path, text_format=text_format) == EXPECTED
    for path in list(tmp_path.iterdir()):  # and with the index that the original loader would write
        write_lines(path.with_suffix(".lineidx"), starts(path))
    assert contents(tmp_path, text_format=text_format) == EXPECTED


def test_errors_count_blank_lines(tmp_path):
    write_pairs(tmp_path, ["a", "b"])
    write_lines(tmp_path / "text.tsv", ["", "k0\ta\r", "\r", "other\tb"])
    with pytest.raises(jpd.DataError, match="image.tsv line 2: .*text.tsv line 4, the key is 'other'"):
        contents(tmp_path)


@pytest.mark.parametrize("suffix", [".lineidx", ".lineidx.8b"])
def test_a_good_index_spares_the_scan(tmp_path, large_files, monkeypatch, suffix):
    for path in list(write_pairs(tmp_path, CAPTIONS).iterdir()):
        if suffix == ".lineidx":
            write_lines(path.with_suffix(suffix), starts(path))
        else:
            path.with_suffix(suffix).write_bytes(starts(path).astype("<i8").tobytes())
    monkeypatch.delattr(tsv.Tsv, "_index_lines")
    assert contents(tmp_path) == EXPECTED


@pytest.mark.parametrize(
    "spoil",
    [
        lambda good: good[:-1],
        lambda good: good[1:],
        lambda good: np.delete(good, 2),
        lambda good: good + (good > 0),
        lambda good: good[::-1],
        lambda good: [*good, 10**15],
        lambda good: ["offset", *good],
        lambda good: [],
    ],
)
def test_a_stale_index_is_built_again_in_the_cache(tmp_path, large_files, caplog, spoil):
    write_pairs(tmp_path, CAPTIONS)
    write_lines(tmp_path / "text.lineidx", spoil(starts(tmp_path / "text.tsv")))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert contents(tmp_path) == EXPECTED
    assert "text.lineidx does not match" in caplog.text
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_stale_offset_between_the_spot_checks_is_never_read_or_masked(tmp_path, large_files, limits):
    limits(tsv_checked_lines=2)
    write_pairs(tmp_path, CAPTIONS)
    write_lines(tmp_path / "text.lineidx", starts(tmp_path / "text.tsv") - [0, 0, 3, 0, 0])
    source = ImageTextTsv(path=tmp_path, text_format="plain")
    with pytest.raises(jpd.DataError, match="text.tsv line 2: text.lineidx .* stale"):
        jpd.Loader(sources={"pairs": source}, batch_size=5, shuffle=False, bad_records="mask").batch(0)


def test_line_lists_choose_rows(tmp_path):
    write_pairs(tmp_path, CAPTIONS)
    write_lines(tmp_path / "image.linelist", [])
    assert contents(tmp_path) == EXPECTED
    for side in ("image", "text"):
        write_lines(tmp_path / f"{side}.linelist", ["\ufeff4\r", "", 1, 1])
    assert contents(tmp_path) == [EXPECTED[1], EXPECTED[1], EXPECTED[4]]
    for line, message in [(5, "lists row 5, but its TSV has 5 rows"), (-1, "linelist line 1: got '-1'")]:
        write_lines(tmp_path / "text.linelist", [line])
        with pytest.raises(jpd.DataError, match=message):
            contents(tmp_path)


@pytest.mark.parametrize(
    "victim", ["text.lineidx", "text.lineidx.8b", "text.linelist", "text.tsv", "image.tsv"]
)
@pytest.mark.usefixtures("memory_cap")
def test_damaged_files_give_whole_rows_or_a_data_error(tmp_path, large_files, victim):
    write_pairs(tmp_path, [{"captions": caption} for caption in CAPTIONS])
    offsets = starts(tmp_path / "text.tsv")
    write_lines(tmp_path / "text.lineidx", offsets)
    write_lines(tmp_path / "text.linelist", range(5))
    if victim.endswith("8b"):
        (tmp_path / victim).write_bytes(offsets.astype("<i8").tobytes())
    good, rng, refused = (tmp_path / victim).read_bytes(), random.Random(0), 0
    for _ in range(80):
        (tmp_path / victim).write_bytes(mutated(good, rng))
        try:
            found = contents(tmp_path, text_format="json")
        except jpd.DataError:
            refused += 1
        else:
            assert len(found) == 5 if victim.endswith(".tsv") else found == EXPECTED
    assert refused == 0 if "lineidx" in victim else refused > 20


def test_a_linelist_that_one_shard_lacks_is_refused(tmp_path):
    for shard in "ab":
        write_pairs(tmp_path / shard, ["kept", "withdrawn"])
    for side in ("image", "text"):
        write_lines(tmp_path / f"a/{side}.linelist", [0])
    with pytest.raises(jpd.ConfigError, match=r"(?s)b/image.tsv has no .linelist.*\[missing_side_files"):
        contents(tmp_path)
    assert len(contents(tmp_path, allow=["missing_side_files"])) == 3
    write_lines(tmp_path / "b/image.linelist", [])
    assert len(contents(tmp_path)) == 3


def test_sources_agree_on_their_class_sets(tmp_path):
    def run(*class_sets, **keys):
        path = write_pairs(tmp_path, [{"captions": "a cat"}])
        sources = {f"s{n}": ImageTextTsv(path=path, class_sets=one) for n, one in enumerate(class_sets)}
        return jpd.Loader(sources=sources, batch_size=1, **keys)

    run(None, {"pets": 2}, {"pets": 2, "birds": 3})
    run({"pets": 2}, {"birds": 3}, allow=["colliding_labels"])
    with pytest.raises(jpd.ConfigError, match=r"(?s)Give both {'pets': 2, 'birds': 3}.*\[colliding_labels"):
        run({"pets": 2}, {"birds": 3})


def test_holdout_goes_by_the_image_alone(tmp_path):
    def trained(folder, numbers, text):
        write_pairs(folder, [text] * len(numbers), [b"image %d" % number for number in numbers])
        return {image for image, _ in contents(folder, holdout=0.5)}

    kept = trained(tmp_path / "a", range(100), "one caption")
    assert 30 < len(kept) < 70 and kept == trained(tmp_path / "b", range(99, -1, -1), "another")
