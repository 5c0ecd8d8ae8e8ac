"""The schema accepts what the loader does, and the generated files are complete and current."""

import dataclasses
import json
import re

import jsonschema
import pytest
import yaml

import jax_pretrain_data as jpd
import reference
from jax_pretrain_data._src.cli.main import main
from jax_pretrain_data._src.cli.schema import descriptions, schema
from jax_pretrain_data._src.core.named_classes import classes
from jax_pretrain_data._src.corpus.selecting.filters import Lengths
from jax_pretrain_data._src.loader.config import make_settings, read_keys
from jax_pretrain_data._src.loader.settings import Settings
from tests.support import RECIPES, ROOT

CLASSES = [
    Settings,
    Lengths,
    *reference.NESTED.values(),
    *classes(jpd.sources).values(),
    *classes(jpd.transforms).values(),
]
SMALL = {"batch_size": 2, "sources": {"a": {"format": "json", "path": "a.jsonl"}}}


@pytest.fixture(scope="module")
def validator():
    return jsonschema.Draft7Validator(json.loads(json.dumps(schema())))


def recipe_text(name):
    return (ROOT / "configs" / f"{name}.yaml").read_text()


def test_the_generated_files_are_current():
    for path, text in reference.files().items():
        assert (ROOT / path).read_text() == text, "Run: python scripts/reference.py"


def test_the_command_prints_a_valid_schema(capsys):
    assert main(["schema"]) == 0
    printed = capsys.readouterr().out
    assert printed == (ROOT / "configs/schema.json").read_text()
    jsonschema.Draft7Validator.check_schema(json.loads(printed))


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_every_key_has_a_description(cls):
    assert descriptions(cls).keys() == {field.name for field in dataclasses.fields(cls)}
    assert all(text.endswith(".") for text in descriptions(cls).values())


def test_the_api_page_has_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs/reference/api.md").read_text()))
    methods = {name for cls in (jpd.Loader, jpd.Batches, jpd.LoaderIterator) for name in vars(cls)}
    for_orbax = {"save", "load"}
    assert {name for name in methods - for_orbax if not name.startswith("_")} <= words
    assert {*jpd.__all__, *jpd.attention.__all__, *jpd.ext.__all__} <= words


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_is_valid_until_any_key_is_misspelt(validator, recipe):
    assert recipe_text(recipe).startswith("# yaml-language-server: $schema=schema.json\n")
    config = yaml.safe_load(recipe_text(recipe))
    validator.validate(config)
    for mapping in mappings_of_keys(config):
        mapping["sede"] = 1
        assert not validator.is_valid(config), mapping
        del mapping["sede"]


def mappings_of_keys(node, are_names=False):
    """Each mapping whose keys are ours, and not names that the user chose."""
    if isinstance(node, list):
        for item in node:
            yield from mappings_of_keys(item)
    elif isinstance(node, dict):
        if not are_names:
            yield node
        for key, value in list(node.items()):
            yield from mappings_of_keys(
                value, key in ("sources", "weights", "columns", "where", "class_sets")
            )


@pytest.mark.parametrize(
    ("override", "is_valid"),
    [
        ("tokens=11T", True),
        ("tokens=1.5B", True),
        ("tokens=11X", False),
        ("stages=[{tokens: 300B, batch_size: 4}]", True),
        ("stages=null", True),
        ("batch_size=0", False),
        ("shuffle=1", False),
        ("remainder=keep", False),
        ("sources={}", False),
        ("allow=held_out_files", True),
        ("allow=[held_out_file]", False),
        ("tokenizer=bytes", True),
        ("tokenizer={eos_id: 1}", False),
        ("transforms=[next_token]", True),
        ("transforms=[next_tokens]", False),
        ("transforms=[decode_image]", False),  # It needs a size.
        ("transforms=[{kind: decode_image, size: [8, 8]}]", True),
        ("transforms=[{kind: decode_image, size: [8, 8, 8]}]", False),
        ("transforms=[{kind: tokenize_text, length: 8, tokenizer: bytes}]", True),
        ("transforms=[{kind: fill_in_middle, rate: 0.5}]", False),
        ("transforms=[{kind: jax_pretrain_data.transforms.MaskTokens, rate: 0.5}]", True),
        ("transforms=[jax_pretrain_data.transforms.NextToken]", True),
        ("transforms=[{rate: 0.5}]", False),
        ("sources.a.preprocess=[{kind: fill_in_middle, rate: 0.5}]", True),
        ("sources.a.preprocess=[{kind: next_token}]", False),
        ("sources.a.format=parquet", False),
        ("sources.a={format: jax_pretrain_data.sources.Text, path: a, document: file}", True),
        ("sources.a={format: jax_pretrain_data.sources.Text, path: 1}", False),
        ("sources.a={format: json}", False),
        ("sources.a={path: a}", False),
        ("sources.a=[[1, 2], [3]]", True),
        ("sources.a.document=file", False),  # It is a key of `text`.
        ("sources.a.path=[a, b]", True),
        ("sources.a.where={score: {not: {min: 3}}, lang: [en], duplicate: {absent: true}}", True),
        ("sources.a.where={score: {not: {least: 3}}}", False),
        ("sources.a.lengths={min: 3}", True),
        ("sources.a.exclude=[{file: a, record: 1, reason: spike}]", True),
        ("sources.a.exclude=[{file: a}]", False),
    ],
)
def test_the_schema_and_the_loader_agree(validator, override, is_valid):
    config = read_keys(SMALL, [override])
    assert validator.is_valid(config) == is_valid
    if is_valid:
        make_settings(config)
    else:
        with pytest.raises(jpd.ConfigError):
            make_settings(config)
