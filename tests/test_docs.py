"""The docs' examples run, and their references match the code."""

import dataclasses
import re
import sys
import types

import pytest
import yaml

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.arguments import parser
from jax_pretrain_data._src.core.named_classes import classes
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.loader.config import make_settings
from jax_pretrain_data._src.loader.settings import Settings
from tests.support import RECIPES, ROOT, SAMPLES

PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


TUTORIAL = "docs/tutorial.md"  # It has a test of its own.


def read(page):
    return (ROOT / page).read_text()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read(page), re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", read(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def table_rows(text):
    return [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")
    ]


def first_column(text):
    return {name for row in table_rows(text) for name in re.findall(r"`([\w.]+)`", row[0])}


def section(page, heading):
    return read(page).partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def keys(cls):
    return {field.name for field in dataclasses.fields(cls)}


@pytest.mark.filterwarnings(
    "ignore:os.fork", "ignore:This DataLoader will create", "ignore:flex_attention called"
)
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != TUTORIAL])
def test_examples_run(checkout, page, monkeypatch):
    monkeypatch.setitem(sys.modules, "example", example := types.ModuleType("example"))
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), vars(example))


@pytest.mark.parametrize("page", PAGES)
def test_configs_are_valid_and_links_and_paths_exist(page):
    for block in blocks(page, "yaml"):
        config = yaml.safe_load(block)
        if isinstance(config, dict) and {"sources", "batch_size"} <= config.keys() and "my_lab" not in block:
            make_settings(config)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        linked = (ROOT / page).parent / target if target else ROOT / page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), (target, anchor)
    for path, test in re.findall(
        r"(?<![\w/])((?:tests|scripts|configs)/[\w/]+\.\w+)(?:::(\w+))?", read(page)
    ):
        assert test in read(path), (path, test)


def test_the_config_reference_lists_exactly_the_keys():
    page = "docs/config.md"
    assert first_column(section(page, "Top-level keys")) == keys(Settings)
    assert first_column(section(page, "Stages")) == keys(jpd.Stage)
    assert first_column(section(page, "Sources")) == {"format", *classes(jpd.sources), *keys(Format)}
    assert first_column(section(page, "Transforms")) == {"kind", *classes(jpd.transforms)}


def test_every_nested_key_is_in_a_table_of_the_page_that_the_reference_links():
    nested = {
        "packing": jpd.Packing,
        "tokenizer": jpd.Tokenizer,
        "image_tokens": jpd.ImageTokens,
        "micro_batch": jpd.MicroBatch,
        "storage": jpd.Storage,
    }
    unchecked = nested | classes(jpd.sources) | classes(jpd.transforms)
    for row in table_rows(read("docs/config.md")):
        pages = re.findall(r"\]\(([\w-]+\.md)[#)]", row[-1])
        # A row without a link is about a plain key, which may be named as a format is.
        for name in (
            set(re.findall(r"`(\w+)`", row[0])) & unchecked.keys() if pages or row[-1] == "none" else ()
        ):
            tables = "\n".join(
                " ".join(cells) for page in pages for cells in table_rows(read(f"docs/{page}"))
            )
            own = keys(unchecked.pop(name)) - (keys(Format) if name not in nested else set())
            assert own <= set(re.findall(r"`(?:\w+\.)?(\w+)`", tables)), name
    assert not unchecked


def test_the_field_reference_lists_exactly_the_fields_of_the_recipes(checkout):
    found = set()
    for recipe in RECIPES:
        config = jpd.read_config(ROOT / f"configs/{recipe}.yaml")
        kept = [
            one
            for one in config.get("transforms", ())
            if one["kind"] not in ("convention", "normalize_image")
        ]
        spec = jpd.Loader(**config | {"transforms": kept, "accumulation_steps": None}).spec()
        own = {name for source in config["sources"].values() for name in source.get("keep_columns", ())}
        found |= {(f"`{name}`", spec[name].dtype.name, len(spec[name].shape)) for name in spec.keys() - own}
    listed = {
        (name, dtype, shape.count(",") + 1)
        for name, dtype, shape, _ in table_rows(section("docs/fields.md", "Fields"))[2:]
    }
    assert listed <= found
    assert {field[:2] for field in listed} == {field[:2] for field in found}


def test_every_flag_recipe_sample_and_page_is_listed():
    for command in parser().commands.values():
        assert all(flag in read("docs/cli.md") for flag in command.flags)
    recipes = section("docs/training.md", "Recipes")
    assert all(f"{recipe}.yaml" in recipes for recipe in RECIPES)
    assert all(f"`{sample}`" in recipes for sample in SAMPLES)
    assert [page for page in PAGES if page not in read("README.md")] == ["README.md"]


def test_the_pages_that_code_and_recipes_name_exist():
    files = [*ROOT.glob("jax_pretrain_data/**/*.py"), *ROOT.glob("scripts/**/*.py"), *ROOT.glob("configs/*")]
    assert {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", read(file))} <= set(PAGES)
