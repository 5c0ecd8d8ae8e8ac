"""The plugin that fails CI on a skip."""

import os
import re
import subprocess
import sys

from tests.no_skips import UNAVOIDABLE
from tests.support import ROOT

TESTS = f"""
import pytest

def test_passes(): pass

def test_lacks_a_package(): pytest.importorskip("absent")

@pytest.mark.skipif(True, reason="any")
def test_is_marked(): pass

@pytest.fixture
def server(): pytest.skip("any")

def test_lacks_a_server(server): pass

def test_cannot_run(): pytest.skip({UNAVOIDABLE[0]!r})
"""


def test_every_kind_of_skip_fails_unless_it_is_unavoidable(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_whole_module.py").write_text("import pytest\npytest.importorskip('absent')")
    command = [sys.executable, "-m", "pytest", "-p", "tests.no_skips", "--continue-on-collection-errors"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_ADDOPTS": ""}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60)
    assert set(re.findall(r"^(?:FAILED|ERROR) \S*?(\w+)(?:\.py)?(?: |$)", done.stdout, re.MULTILINE)) == {
        "test_lacks_a_package",
        "test_is_marked",
        "test_lacks_a_server",
        "test_whole_module",
    }
    assert done.returncode == 1 and "1 passed, 1 skipped" in done.stdout
