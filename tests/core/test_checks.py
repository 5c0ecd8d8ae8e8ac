"""The `allow` key, and what checks find while cache entries are built."""

import dataclasses
import re

import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.core.checks import NAMES
from tests.corpus.selecting.support import scored, write
from tests.support import ROOT, assert_same_batch, causal_loader, state_after


@pytest.fixture
def copies(tmp_path):
    return write(tmp_path / "data", "json", [scored(9), scored(9)])


def test_a_refusal_ends_in_the_line_to_add(copies):
    with pytest.raises(jpd.ConfigError) as refusal:
        causal_loader({"web": copies | {"allow": ["split_by_place"]}}, 8)
    assert type(refusal.value) is jpd.ConfigError
    assert str(refusal.value).endswith("add this to source 'web':\nallow: [split_by_place, duplicate_files]")


def test_it_holds_for_the_run_or_for_one_source(copies):
    allowed = copies | {"allow": "duplicate_files"}
    causal_loader({"a": copies, "b": copies}, 8, allow=["duplicate_files"])
    causal_loader({"a": allowed}, 8)
    with pytest.raises(jpd.ConfigError, match="source 'b'"):
        causal_loader({"a": allowed, "b": copies}, 8)


def test_it_is_in_no_state_and_no_cache_key(copies):
    first = causal_loader({"a": copies}, 8, allow=["duplicate_files"])
    second = causal_loader({"a": copies | {"allow": list(NAMES)}}, 8, cache="require")
    assert state_after(first, 2) == state_after(second, 2)
    assert_same_batch(first.batch(2), second.batch(2))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Suspicious(jpd.ext.Format):
    def shard(self, file):
        return _SuspiciousShard(file)


class _SuspiciousShard(jpd.ext.Shard):
    def scan(self):
        jpd.ext.report("unparsed_text", f"{self.file.name} looks odd.")
        yield {"input_ids": [1, 2, 3]}


@pytest.mark.parametrize("cache", ["auto", "require"])
@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_start_from_a_prepared_cache_is_refused_as_the_first_was(tmp_path, cache_dir, cache, has_manifest):
    (tmp_path / "a").write_text("odd")
    source = Suspicious(path=tmp_path / "a")
    with pytest.raises(jpd.ConfigError, match="a looks odd") as first:
        causal_loader(source, 8)
    causal_loader(source, 8, allow=["unparsed_text"])
    for path in () if has_manifest else cache_dir.glob("*/manifest/*"):
        path.unlink()
    with pytest.raises(jpd.ConfigError) as later:
        causal_loader(source, 8, cache=cache)
    assert str(later.value) == str(first.value)


def test_a_misspelt_name_is_refused():
    with pytest.raises(
        jpd.ConfigError, match="allow: there is no check 'heldout_files'. Did you mean 'held_out"
    ):
        causal_loader([[1, 2]], 8, allow=["heldout_files"])
    with pytest.raises(jpd.ConfigError, match="allow: got True, but it must be a list"):
        jpd.sources.Json(path="a", allow=True)


def test_every_name_is_used_and_in_the_manual():
    page = (ROOT / "docs/running/troubleshooting.md").read_text()
    listed = re.findall(r"^\| `(\w+)` \|", page.partition("## Checks")[2].partition("\n## ")[0], re.M)
    assert sorted(listed) == sorted(NAMES)
    code = "".join(path.read_text() for path in ROOT.glob("jax_pretrain_data/**/*.py"))
    assert [name for name in NAMES if code.count(f'"{name}"') < 2] == []
