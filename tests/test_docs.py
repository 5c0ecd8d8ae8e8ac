"""The docs' examples run, and their references match the code."""

import re
import sys
import types

import pytest
import yaml

import jax_pretrain_data as jpd
import sample_data
from jax_pretrain_data._src.loader.config import make_settings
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
        (name, shape.rpartition("`")[2].strip() or "int32", shape.count(",") + 1)
        for names, shape, _ in table_rows(read("docs/reference/fields.md").partition("## Conventions")[0])
        for name in re.findall(r"`\w+`", names)
    }
    assert listed <= found
    assert {field[:2] for field in listed} == {field[:2] for field in found}


def test_every_recipe_sample_and_page_is_listed():
    guide = read("docs/guides/trainers.md")
    assert [name for name in [*RECIPES, *SAMPLES] if f"`{name}`" not in guide] == []
    assert set(SAMPLES) == set(sample_data.SAMPLES)
    assert [page for page in PAGES if page not in read("README.md")] == ["README.md"]


def test_the_messages_that_troubleshooting_quotes_are_in_the_code():
    code = "".join(map(read, ROOT.glob("jax_pretrain_data/**/*.py")))
    code = re.sub(r'"\n +f?"', "", code)  # A message may span lines.
    table = read("docs/running/troubleshooting.md").partition("## Checks")[0]
    messages = [row[0].strip("`") for row in table_rows(table)[2:]]
    assert messages and [message for message in messages if message not in code] == []


def test_the_pages_that_code_and_recipes_name_exist():
    files = [*ROOT.glob("jax_pretrain_data/**/*.py"), *ROOT.glob("scripts/**/*.py"), *ROOT.glob("configs/*")]
    assert {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", read(file))} <= set(PAGES)
