import contextlib
import json
import random

import pytest
import yaml

import jax_pretrain_data as jpd
from jax_pretrain_data._src.loader.config import make_settings, read_keys
from tests.support import DATA, assert_same_batch, causal_loader, state_after

CORPUS = DATA / "megatron" / "a"
YAML = f"""\
# café
batch_size: 4
sources:
  web: {{format: megatron, path: "{CORPUS}"}}
packing: {{method: concat, length: 16}}
transforms:
  - {{kind: next_token}}
"""


@pytest.fixture
def load(tmp_path):
    def from_text(text=YAML, overrides=(), encoding="utf-8"):
        (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
        return jpd.Loader.from_config(tmp_path / "run.yaml", overrides)

    return from_text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (YAML, "utf-8-sig"),
        (YAML, "utf-16"),
        (YAML.replace("\n", "\r\n"), "utf-8"),
        (f"---\n\n{YAML}".strip(), "utf-8"),
    ],
)
def test_yaml_as_people_save_it_equals_objects(load, text, encoding):
    expected = causal_loader({"web": jpd.sources.Megatron(path=CORPUS)}, 16).batch(1)
    assert_same_batch(load(text, encoding=encoding).batch(1), expected)


def test_overrides_reach_into_mappings_lists_and_objects_without_changing_the_original():
    config = {"packing": jpd.Packing(method="concat", length=8), "stages": [{"step": 1}], "seed": 1}
    overrides = ["packing.length=4", "stages.0.skip=2", "stages.1={step: 1e3}", "tokenizer.path=a=b", "seed="]
    assert read_keys(config, overrides) == {
        "packing": jpd.Packing(method="concat", length=4),
        "stages": [{"step": 1, "skip": 2}, {"step": 1000}],
        "tokenizer": {"path": "a=b"},
        "seed": None,
    }
    assert config["stages"] == [{"step": 1}]


def test_short_forms_give_the_batches_and_the_state_of_the_long_ones():
    keys = {"sources": {"a": ["abc", "defgh"]}, "packing": {"method": "concat", "length": 4}, "batch_size": 2}
    short = jpd.Loader(**keys, tokenizer="bytes", transforms=["next_token"])
    long = jpd.Loader(**keys, tokenizer={"path": "bytes"}, transforms=[{"kind": "next_token"}])
    assert_same_batch(short.batch(1), long.batch(1))
    assert state_after(short, 1) == state_after(long, 1)


def test_short_forms_take_overrides_and_the_configs_folder(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "tokenizer: ${config}/gpt2\n"
        "sources: {a: {format: my_lab.Mine, tokenizer: own, preprocess: [my_lab.Scrub]}}\n"
        "transforms: [mask_tokens, {kind: tokenize_text, tokenizer: bytes}, {kind: my.Own, tokenizer: own}]"
    )
    overrides = ["tokenizer.eos_id=2", "transforms.0.rate=0.2", "transforms.3=convention", "transforms.3.a=1"]
    assert jpd.read_config(tmp_path / "run.yaml", overrides) == {
        "tokenizer": {"path": f"{tmp_path}/gpt2", "eos_id": 2},
        "sources": {
            "a": {"format": "my_lab.Mine", "tokenizer": "own", "preprocess": [{"kind": "my_lab.Scrub"}]}
        },
        "transforms": [
            {"kind": "mask_tokens", "rate": 0.2},
            {"kind": "tokenize_text", "tokenizer": {"path": "bytes"}},
            {"kind": "my.Own", "tokenizer": "own"},
            {"kind": "convention", "a": 1},
        ],
    }


def test_keys_stay_strings_and_anchors_merge(load):
    text = YAML.replace("  web: {", "  2024: &corpus {").replace("packing:", "  no: {<<: *corpus}\npacking:")
    assert {row[0].source for row in load(text + "weights: {no: 1e-1, 2024: 0.1}").trace(0)} == {"no", "2024"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("batchsize=3", "batchsize: unknown key. Did you mean 'batch_size'"),
        ("sharding=data", "sharding: unknown key"),
        ("packing.lenght=3", "packing.lenght: unknown key. Did you mean 'length'"),
        ("sources.web.paht=x", "sources.web.paht: unknown key. Did you mean 'path'"),
        ("sources.web.format=megatrn", "sources.web.format: 'megatrn' is unknown. Did you mean 'megatron'"),
        ("sources.web={path: x}", "sources.web.format: this key is required"),
        ("sources.web=data.txt", "sources.web: got 'data.txt', but a source is a mapping"),
        ("sources.web.path=nowhere/*", r"sources.web.path: 'nowhere/\*' matches no file"),
        ("sources.web.records=[5, 2]", "sources.web.records: .* selects nothing"),
        ("sources={}", "sources: got {}"),
        (
            "transforms.0.kind=nexttoken",
            "transforms.0.kind: 'nexttoken' is unknown. Did you mean 'next_token'",
        ),
        ("transforms={kind: next_token}", "transforms: .* must be a list"),
        ("transforms=[nexttoken]", "transforms.0.kind: 'nexttoken' is unknown. Did you mean 'next_token'"),
        ("batch_size=four", "batch_size: got 'four', but it must be of type integer"),
        ("batch_size=true", "batch_size: got True"),
        ("batch_size=2.5", "batch_size: got 2.5"),
        ("batch_size=0", "batch_size: got 0, but it must be greater than 0"),
        ("shuffle='false'", "shuffle: got 'false'"),
        ("remainder=keep", "remainder: got 'keep', but it must be 'pad' or 'drop'"),
        ("packing={method: concat}", "packing.length: this key is required"),
        ("packing=", "packing: source 'web' .* required"),
        ("packing.overlong=drop", "packing.overlong: method concat"),
        ("weights={wbe: 1}", "weights: there is no source 'wbe'. Did you mean 'web'"),
        ("weights={web: 0}", "weights: all are 0"),
        ("weights={web: -1}", "weights.web: got -1"),
        ("weights={web: .nan}", "weights.web: got nan"),
        ("stages=[{step: 5}, {step: 5}]", "stages.1.step: 5 does not come after 5"),
        ("stages=[{skip: 1}]", "stages.0.step: this key is required"),
        ("transforms.5.kind=x", "index from 0 to 1"),
        ("batch_size", "dotted.key=value"),
    ],
)
def test_a_bad_setting_names_the_file_and_the_key(load, override, message):
    with pytest.raises(jpd.ConfigError, match=f"run.yaml: .*{message}"):
        load(overrides=[override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (YAML + "batch_size: 8", "line 8: duplicate key 'batch_size', first on line 2"),
        (YAML.replace("length: 16", "length: 16, length: 8"), "line 5: duplicate key 'length'"),
        (YAML.replace("  web", "\tweb"), "line 4: .*not tabs"),
        (YAML.replace("batch_size: ", "batch_size:\xa0"), "no-break spaces"),
        (YAML + "epochs: 1\nweights: {web: 1}", "weights: `epochs`"),
        (YAML + "seed: !!python/object/apply:os.getpid []", "line 8: this is not valid YAML"),
        (YAML + "seed: !!int", "line 8: this value is not a valid int. Correct it"),
        (YAML + "cache_dir: 2024-13-45", "line 8: .* not a valid timestamp. .* in quotes"),
        (YAML + "steps: 01000", "line 8: .* leading zero"),
        (YAML + 'cache_dir: "\\Uffffffff"', "not valid YAML"),
        ("seed: " + "[" * 5000, "not valid YAML"),
        ("", "a config is a mapping"),
    ],
    ids=range(12),
)
def test_a_bad_file_names_the_cause(load, text, message):
    with pytest.raises(jpd.ConfigError, match=message):
        load(text)


@pytest.mark.parametrize("tag", [*sorted(filter(None, yaml.SafeLoader.yaml_constructors)), "!exponent"])
def test_any_tag_on_any_value_gives_a_setting_or_a_config_error(tag):
    values = ["", "_", "-", "0x", "word", "2024-13-45", "1:" * 200 + "1.0", "[]", "[[a]]", "{}", "{=: 1}"]
    for value in values:
        with pytest.raises(jpd.ConfigError, match="^(seed: line 1: |sources: this key is required)"):
            make_settings(read_keys({}, [f"seed=!<{tag}> {value}"]))


def test_a_missing_or_misencoded_file_names_the_cause(load):
    with pytest.raises(jpd.ConfigError, match="nowhere.yaml: there is no such config file"):
        jpd.Loader.from_config("nowhere.yaml")
    with pytest.raises(jpd.ConfigError, match="Save it as UTF-8"):
        load(encoding="cp1252")


def test_objects_check_themselves():
    with pytest.raises(jpd.ConfigError, match="length: got '8'"):
        jpd.Packing(method="concat", length="8")


@pytest.mark.usefixtures("memory_cap")
def test_fuzzed_configs_give_settings_or_a_config_error(tmp_path):
    rng, accepted = random.Random(0), 0
    seed = YAML.replace(str(CORPUS), "corpus")  # The checkout's path would decide where the edits fall.
    seed += "stages: [{step: 1, weights: {web: 1}}]\nmicro_batch: {size: 2}\ntokenizer: {path: bytes}\n"
    pieces = [
        *"{}[]:,-&*!?|>'\"#\n\t\0 ",
        "&a ",
        "*a",
        "<<: ",
        "!!int ",
        "!!set ",
        "1e999",
        "2024-13-45",
        "~",
        "9" * 30,
    ]
    for _ in range(600):
        text = seed
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(pieces) + text[at + rng.choice([0, 1, 8]) :]
        (tmp_path / "fuzzed.yaml").write_text(text)
        with contextlib.suppress(jpd.ConfigError):
            accepted += bool(make_settings(read_keys(tmp_path / "fuzzed.yaml")))
    assert 0 < accepted < 300


@pytest.mark.parametrize("path", ["data", "data/a[1].txt", "data/*.txt"])
def test_paths_may_start_at_the_configs_own_folder(tmp_path, monkeypatch, path):
    (folder := tmp_path / "run [1]" / "data").mkdir(parents=True)
    (folder / "a[1].txt").write_text("abc")
    (folder.parent / "run.yaml").write_text(
        f"sources: {{a: {{format: text, path: ['${{config}}/{path}']}}}}\n"
        "tokenizer: {path: bytes}\npacking: {method: concat, length: 4}\nbatch_size: 1\n"
    )
    monkeypatch.chdir(tmp_path)
    loader = jpd.Loader.from_config("run [1]/run.yaml", ["cache_dir=${config}/cache[2]"])
    assert loader.trace(0)[0][0].file == str(folder / "a[1].txt")
    assert any((folder.parent / "cache[2]").iterdir())


def test_the_configs_folder_is_put_into_paths_and_nothing_else(tmp_path):
    def keys(path, text):
        own = {"kind": "my_lab.Scrub", "word_list": path}
        source = {"format": "json", "path": [path], "exclude": [{"file": path, "record": 0}]}
        source |= {"where": {"path": text}, "columns": {"text": text}, "preprocess": [own]}
        return {
            "sources": {"path": source, "b": {"format": "my_lab.Mine", "index": path, "where": {"a": text}}},
            "tokenizer": {"path": path, "chat_template": path, "chat_template_kwargs": {"path": text}},
            "image_tokens": {"before": text},
            "storage": {"sas_token_files": [path]},
        }

    (tmp_path / "run.yaml").write_text(json.dumps(keys("${config}/x", "${config}/x")))
    assert read_keys(tmp_path / "run.yaml") == keys(f"{tmp_path}/x", "${config}/x")
