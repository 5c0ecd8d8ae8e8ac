import base64
import html.parser
import io
import json
import re
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest
import rich.console
import yaml

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli import output
from jax_pretrain_data._src.cli.main import main
from tests.support import RECIPES, assert_same_batch, numbered_documents, write_corpus

HOSTILE = "<script>alert(1)</script>[bold]\x1b[2J\u202e"


@pytest.fixture
def config(tmp_path):
    """Two sources, of documents with 4, 8 and 20 tokens and of one prompt and answer."""
    for number, text in enumerate(["abc", "defghij", "k" * 19]):
        (tmp_path / f"{number}.txt").write_text(text)
    (tmp_path / "chat.jsonl").write_text(
        json.dumps({"input_ids": [*b"Q:A!"], "labels": [-100, -100, *b"A!"]})
    )
    keys = {
        "sources": {
            "web": {"format": "text", "path": f"{tmp_path}/*.txt"},
            "chat": {"format": "json", "path": f"{tmp_path}/chat.jsonl"},
        },
        "tokenizer": {"path": "bytes"},
        "packing": {"method": "best_fit", "length": 16, "overlong": "truncate"},
        "transforms": [{"kind": "next_token"}],
        "shuffle": False,
        "batch_size": 4,
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))
    return f"--config={tmp_path}/run.yaml"


@pytest.fixture
def run(capsys):
    def command(*arguments, status=0):
        assert main(list(arguments)) == status, capsys.readouterr()
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out or err

    return command


def test_inspect_counts_what_a_run_reads(run, config):
    stage = "--set=stages=[{step: 3, batch_size: 8, weights: {web: 1, chat: 3}}]"
    result = run("inspect", config, stage, "--set=steps=5", "--hosts=2", "--json")
    web = result["sources"]["web"]
    assert [web[key] for key in ("records", "tokens", "rows", "tokens_truncated", "fill")] == [
        3,
        32,
        2,
        4,
        28 / 32,
    ]
    assert [(one["max"], one["records"]) for one in web["lengths"]] == [(4, 1), (8, 1), (16, 0), (32, 1)]
    first, second = result["stages"]
    assert (result["steps"], first["steps"], second["steps"]) == (5, 3, 2)
    assert first["sources"]["web"]["epochs"] == first["sources"]["chat"]["epochs"] == 4
    assert second["sources"]["chat"]["row_share"] == 0.75
    assert second["sources"]["chat"]["token_share"] == pytest.approx(3 * 4 / (3 * 4 + 14))
    assert second["bytes_per_host_per_step"] == 4 * (5 * 16 * 4 + 5)
    assert result["spec"]["targets"] == {"shape": [4, 16], "dtype": "int32"}
    assert "12.50%" in run("inspect", config)


def test_inspect_totals_are_those_of_the_batches(run, tmp_path):
    sources = {}
    for number in range(40):
        path = write_corpus(tmp_path / str(number), numbered_documents([8] * (12 + 4 * number)))
        sources[f"web/{number}"] = {"format": "megatron", "path": path, "fraction": [0, 0.5]}
    (tmp_path / "chat.jsonl").write_text(
        json.dumps({"input_ids": [1, 2, 3, 4], "labels": [-100, -100, -100, 4]})
    )
    sources[HOSTILE] = {"format": "json", "path": f"{tmp_path}/chat.jsonl", "packing": {"method": "none"}}
    keys = {
        "sources": sources,
        "weights": {"web/*": 3, HOSTILE: 1},
        "packing": {"method": "concat", "length": 8, "max_length": 16},
        "transforms": [{"kind": "next_token"}, {"kind": "convention", "name": "maxtext"}],
        "stages": [{"tokens": "2K", "length": 16, "skip": 1}],
        "allow": ["restart_epoch"],
        "batch_size": 50,
        "tokens": "6K",
    }
    (path := tmp_path / "run.yaml").write_text(json.dumps(keys))
    result = run("inspect", f"--config={path}", "--json")
    drawn = np.zeros(41, int)
    for batch in jpd.Loader(**keys | {"transforms": []}):
        np.add.at(drawn, batch["source_ids"], (batch["segment_ids"] > 0).sum(axis=1))
    assert [one["drawn"] for one in result["sources"].values()] == drawn.tolist()
    web, chat = result["groups"]["web/*"], result["sources"][HOSTILE]
    assert (web["available"], web["kept"], web["drawn"]) == (28_800, 14_400, drawn[:40].sum())
    assert web["epochs"] == pytest.approx(drawn[:40].sum() / 14_400)
    assert (web["trained"], chat["trained"], chat["epochs"]) == pytest.approx((7 / 8, 1 / 4, drawn[40] / 4))
    assert (result["tokens"], result["total"]["share"]) == (6000, pytest.approx(1))

    text = run("inspect", f"--config={path}")
    assert len(text.splitlines()) < 100 and "the new row length skips up to" in text
    assert "starts the next epoch of web/" in run(
        "inspect", f"--config={path}", "--set=packing.max_length=null"
    )
    run("inspect", f"--config={path}", f"--html={tmp_path}/page.html")
    page = Page(tmp_path / "page.html")
    assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    assert [tag for tag, _ in page.tags].count("figure") == 41
    for shown in (text, page.text):
        assert r"<script>alert(1)</script>[bold]\x1b[2J\u202e" in shown and "\x1b" not in shown


@pytest.mark.parametrize(("record", "tokens"), [("1.txt", 8), ("2.txt", 16)])
def test_inspect_counts_excluded_records_apart(run, config, record, tokens):
    """The second is truncated to a row."""
    flags = [config, "--set=epochs=1"]
    before = run("inspect", *flags, "--json")["sources"]["web"]
    flags.append(f"--set=sources.web.exclude=[{{file: {record}, record: 0}}]")
    after = run("inspect", *flags, "--json")["sources"]["web"]
    assert (after["records_excluded"], after["tokens_excluded"], after["records"]) == (1, tokens, 2)
    assert [before[key] - after[key] for key in ("available", "kept", "drawn")] == [0, tokens, tokens]
    assert "web: 1 record excluded" in run("inspect", *flags)


def test_inspect_tells_what_is_stored_from_what_is_selected(run, checkout):
    train, held_out = (
        run("inspect", "--config=configs/long_run.yaml", *flags, "--json")["sources"]
        for flags in ([], ["--validation"])
    )
    wiki = train["web/wiki"]
    assert (
        wiki["kept"] + held_out["web/wiki"]["kept"] == wiki["available"] == held_out["web/wiki"]["available"]
    )
    assert wiki["epochs"] == pytest.approx(2 * train["web/edu"]["epochs"], rel=0.05)
    assert train["web/edu"]["unused_columns"] == []  # `where` uses its score.


@pytest.mark.parametrize("recipe", ["image_text_eval", "bert_eval", "megatron_blend", "retro_chunks"])
def test_inspect_takes_rows_of_every_kind(run, checkout, tmp_path, recipe):
    assert "share of the run" in run("inspect", f"--config=configs/{recipe}.yaml")
    run("inspect", f"--config=configs/{recipe}.yaml", f"--html={tmp_path}/page.html")
    assert " 100.0%" in Page(tmp_path / "page.html").text


def test_show_marks_trained_tokens_segments_and_origins(run, config, tmp_path):
    layout = "--set=transforms.1={kind: sequence_layout, layout: zigzag, shards: 2}"
    text = run("show", config, layout, "--set=epochs=1")
    assert f"web: {tmp_path}/1.txt record 0, tokens 0 to 8\n│ d⟦efghij<eos>⟧\n" in text
    assert "│ Q:⟦A!⟧\n" in text
    assert "Row 3: filler" in text


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_data_stays_text_in_the_terminal_and_on_the_page(run, config, tmp_path):
    (tmp_path / "<img src=x>\x1b.txt").write_text(HOSTILE)
    arguments = ("show", config, "--set=packing.length=64")
    run(*arguments, f"--html={tmp_path}/page.html")
    page = Page(tmp_path / "page.html")
    assert not {"script", "img"} & {tag for tag, _ in page.tags}
    for text in (run(*arguments), page.text):
        assert r"script>alert(1)</script>[bold]\x1b[2J\u202e" in text
        assert r"<img src=x>\x1b.txt" in text
        assert not set("\x1b\u202e") & set(text)


def test_the_page_holds_the_batchs_images(run, checkout, tmp_path):
    run("show", "--config=configs/image_text.yaml", "--step=2", "--rows=3", f"--html={tmp_path}/page.html")
    sources = [attributes["src"] for tag, attributes in Page(tmp_path / "page.html").tags if tag == "img"]
    shown = [PIL.Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))) for source in sources]
    keys = jpd.read_config("configs/image_text.yaml")
    keys["transforms"] = [one for one in keys["transforms"] if one["kind"] != "normalize_image"]
    assert np.array_equal(shown, jpd.Loader(**keys).batch(2)["images"][:3])


def test_show_takes_one_row_or_the_next_rows_of_a_source(run, config):
    everything = run("show", config, "--step=1", "--json")["rows"]
    assert run("show", config, "--step=1", "--row=2", "--json")["rows"] == everything[2:3]
    assert run("show", config, "--step=1", "--source=chat", "--json")["rows"] == [
        row for row in everything if row["spans"][0]["source"] == "chat"
    ]
    late = "--set=weights={web: 1, chat: 0}", "--set=stages=[{step: 1000000000, weights: {web: 0, chat: 1}}]"
    text = run("show", config, *late, "--source=chat", "--rows=1")
    assert text.startswith("Step 1,000,000,000. 1 of 4 rows, from source chat.")
    assert "'web' has no row at step 2,000,000,000 or later" in run(
        "show", config, *late, "--source=web", "--step=2000000000", status=1
    )


def test_show_marks_tokens_and_their_ids(run, config, tmp_path):
    (tmp_path / "chat.jsonl").write_text(json.dumps({"text": "é<\x1b"}))
    flags = "show", config, "--source=chat", "--rows=1"
    assert r"│ \xc3¦⟦\xa9¦<¦\x1b¦<eos>⟧" in run(*flags, "--tokens")
    assert r"│ \xc3«195»⟦\xa9«169»<«60»\x1b«27»<eos>«256»⟧" in run(*flags, "--ids")
    (row,) = run(*flags, "--ids", "--json")["rows"]
    assert [own["ids"] for own in row["segments"][0]["runs"]] == [[195], [169, 60, 27, 256]]
    run(*flags, "--ids", f"--html={tmp_path}/page.html")
    assert r"\xc3195\xa9169<60\x1b27<eos>256" in Page(tmp_path / "page.html").text


@pytest.mark.parametrize("recipe", ["vision_language", "native_vision"])
def test_each_image_stands_at_its_place_in_its_conversation(run, checkout, tmp_path, recipe):
    flags = "show", f"configs/{recipe}.yaml", "--row=1"
    (row,) = run(*flags, f"--html={tmp_path}/page.html", "--json")["rows"]
    placed = re.findall(
        r'u:\[<span class="image"><img [^>]*base64,([^"]*)', (tmp_path / "page.html").read_text()
    )
    assert placed == row["pngs_base64"] and len(set(placed)) == row["labels"]["images"] > 1
    indices = jpd.Loader.from_config(flags[1]).batch(0)["image_indices"][1]
    sizes = np.bincount(indices[indices >= 0] // jpd.read_config(flags[1])["image_tokens"]["count"])
    assert re.findall(r"u:\[⟨image (\d): (\d) tokens?⟩\]", run(*flags)) == [
        (str(slot), str(size)) for slot, size in enumerate(sizes)
    ]


@pytest.mark.parametrize("command", ["show", "inspect"])
def test_a_page_names_its_overrides_without_their_values(run, config, tmp_path, command):
    run(command, config, "--set=seed=918273", f"--html={tmp_path}/page.html")
    text = Page(tmp_path / "page.html").text
    assert "run.yaml" in text and "--set: seed" in text and "918273" not in text


def test_inspect_keeps_every_number_whole_in_a_narrow_terminal(run, config, monkeypatch):
    wide = run("inspect", config, "--set=steps=123456")
    monkeypatch.setattr(output, "make_console", lambda: rich.console.Console(width=70, color_system=None))
    narrow = run("inspect", config, "--set=steps=123456")
    assert "Sources, continued" in narrow and set(wide.split()) - set(narrow.split()) <= {
        word for word in wide.split() if word.startswith("─")
    }


def test_prepare_ends_with_tokens_bytes_and_time(run, config, tmp_path):
    size = 3 + 7 + 19 + (tmp_path / "chat.jsonl").stat().st_size
    lines = run("prepare", config).splitlines()
    assert lines[0] == "web: 32 tokens in 3 records, 2 rows per epoch."
    assert re.fullmatch(rf"Prepared 36 tokens from {size} B of files in [0-9.]+ s\.", lines[-1])


def test_labels_and_other_small_fields_are_shown(run, tmp_path):
    record = {"label": 7, "score": 0.1, "<b>\x1b": [True, False], "embedding": [0.5] * 17}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    config = tmp_path / "labels.yaml"
    config.write_text(f"batch_size: 1\nsources: {{a: {{format: json, path: {tmp_path}/a.jsonl}}}}")
    (row,) = run("show", f"--config={config}", "--json")["rows"]
    assert row["labels"] == {"label": 7, "score": 0.1, "<b>\x1b": [True, False]}
    run("show", f"--config={config}", f"--html={tmp_path}/page.html")
    for text in (run("show", f"--config={config}"), Page(tmp_path / "page.html").text):
        assert all(part in text for part in ("label 7", "score 0.1", r"<b>\x1b [True, False]"))


def test_verify_lists_every_bad_record_and_damaged_file(run, config, tmp_path):
    assert run("verify", config, "--json")["ok"]
    (tmp_path / "chat.jsonl").write_text('{"text": "a"}\n{oops\n\n{"text": "b"}\n{"text": 5}\n')
    (tmp_path / "2.txt").write_bytes(b"\x1f\x8b\x08")
    sources = run("verify", config, "--json", status=1)["sources"]
    assert [(bad["record"], bad["line"]) for bad in sources["chat"]["bad_records"]] == [(1, 2), (3, 5)]
    assert "2.txt: the file is cut off" in sources["web"]["errors"][0]
    assert "chat.jsonl line 5: " in run("verify", config, status=1)


def test_shards_of_prepare_split_the_files_and_together_satisfy_require(run, config, cache_dir):
    assert "prepare" in run("inspect", config, "--set=cache=require", status=1)
    for shard, files in (("0/2", 2), ("1/2", 4)):
        run("prepare", config, f"--shard={shard}")
        assert len(list(cache_dir.glob("*/tokens*/*"))) == files
    assert run("prepare", config, "--set=cache=require", "--json")["rows"] == {"web": 2, "chat": 1}
    run("verify", config, "--set=cache=require")


def test_exported_corpora_give_the_same_tokens(run, config, tmp_path):
    output = f"--output={tmp_path}/out", "--set=allow=[dropped_labels]"
    exported = run("prepare", config, *output, "--json")["exported"]
    path = config.partition("=")[2]
    copy = jpd.Loader.from_config(path, [f"sources.web={{format: megatron, path: {exported['web']}}}"])
    assert_same_batch(copy.batch(0), jpd.Loader.from_config(path).batch(0))
    assert "exists" in run("prepare", config, *output, status=1)


def test_bench_times_each_stage(run, config):
    layout = "--set=transforms.1={kind: sequence_layout, layout: zigzag, shards: 1}"
    result = run("bench", config, layout, "--set=epochs=1", "--seconds=0.1", "--json")
    assert list(result["stage_seconds"]) == [
        "network",
        "disk",
        "scheduling",
        "reading and packing",
        "SequenceLayout",
        "finishing",
        "placement",
    ]
    assert result["tokens_per_second"] == pytest.approx(64 * result["steps_per_second"])
    assert result["limited_by"] in result["stage_seconds"]


def test_bench_counts_rows_without_their_mask(run, config):
    strict = "--set=transforms.1={kind: convention, name: maxtext, strict: true}"
    result = run("bench", config, strict, "--seconds=0.01", "--json")
    assert result["tokens_per_second"] == pytest.approx(64 * result["steps_per_second"])


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_command_runs_on_every_recipe(run, checkout, recipe):
    config = f"--config=configs/{recipe}.yaml"
    assert "All that this config needs" in run("prepare", config)
    assert "The first batch" in run("inspect", config, "--set=cache=require")
    assert "│ " in run("show", config, "--rows=2")
    assert "0 bad records, 0 errors" in run("verify", config)
    assert "slowest stage" in run("bench", config, "--seconds=0.01")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["inspect", "--set=sede=1"], 1, "run.yaml: sede: unknown key"),
        (["inspect", "--hosts=3"], 1, "not divisible by --hosts (3)"),
        (["show", "--step=9", "--set=steps=2"], 1, "There is no step 9"),
        (["show", "--row=4"], 1, "step 0 has rows 0 to 3"),
        (["show", "--row=0", "--source=web"], 1, "Leave out --source"),
        (["show", "--source=wbe"], 1, "--source: there is no source 'wbe'"),
        (["prepare", "--shard=2/2"], 1, "i from 0 to n - 1"),
    ],
)
def test_bad_input_gets_one_message(run, config, arguments, status, message):
    assert message in run(*arguments, config, status=status)


def test_the_module_runs_as_a_program():
    done = subprocess.run(
        [sys.executable, "-m", "jax_pretrain_data", "inspect", "--config", "nowhere.yaml"],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (1, "ConfigError: nowhere.yaml: there is no such config file.\n")


def test_inspect_lists_the_columns_that_are_left_unused(run, config, tmp_path):
    (tmp_path / "chat.jsonl").write_text('{"input_ids": [1, 2], "score": 3}\n{"text": "a", "url": "b"}')
    assert "Columns of chat that are not used: score, url." in run("inspect", config)


@pytest.mark.parametrize("recipe", ["dpo", "vision_language"])
def test_pairs_and_images_are_not_written_as_megatrons_documents(run, checkout, tmp_path, recipe):
    arguments = f"--config=configs/{recipe}.yaml", f"--output={tmp_path}/out", "--workers=1"
    assert "has pairs or images" in run("prepare", *arguments, status=1)
