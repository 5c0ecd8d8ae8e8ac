import importlib
import re
import sys

import numpy as np
import pytest

from tests.support import ROOT


def blocks(language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / "docs/guides/extending.md").read_text(), re.M | re.S
    )


@pytest.fixture
def code_blocks():
    return blocks("python")


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """Works in a folder with the module, the config and the data of docs/guides/extending.md."""
    (tmp_path / "my_lab.py").write_text("\n\n".join(blocks("python")))
    (tmp_path / "run.yaml").write_text(blocks("yaml")[0])
    (tmp_path / "data/proteins").mkdir(parents=True)
    random = np.random.default_rng(0)
    for name in ("a.fasta", "b.fa"):
        sequences = ["".join(random.choice(list("ACDE"), random.integers(5, 150))) for _ in range(40)]
        sequences[3] += "X"
        text = "".join(f">p{i}\n{one[:60]}\n{one[60:]}\n" for i, one in enumerate(sequences))
        (tmp_path / "data/proteins" / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("my_lab")
    del sys.modules["my_lab"]
