import dataclasses
import re

import jax_pretrain_data as jpd
from tests.support import ROOT


def test_the_test_behind_each_promise_exists():
    named = re.findall(r"`([\w/]+\.py)::(\w+)`", (ROOT / "docs/reliability.md").read_text())
    assert len(named) > 20
    assert [name for path, name in named if f"def {name}(" not in (ROOT / "tests" / path).read_text()] == []


def test_each_storage_key_is_documented():
    page = (ROOT / "docs/storage.md").read_text()
    assert [field.name for field in dataclasses.fields(jpd.Storage) if f"`{field.name}`" not in page] == []
