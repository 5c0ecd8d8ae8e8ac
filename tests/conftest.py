import os
import resource
from pathlib import Path

import hypothesis
import numpy as np
import pyarrow
import pytest

from jax_pretrain_data._src.core.limits import LIMITS
from tests.formats import toy_tfds
from tests.support import make_checkout

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
os.environ["JPD_PROGRESS"] = "0"  # Otherwise what a test finds on stderr would depend on the machine's speed.


@pytest.fixture(scope="session")
def real_data():
    """Other people's files, which the project may not hold."""
    if not (folder := os.environ.get("JPD_REAL_DATA")):
        pytest.skip("JPD_REAL_DATA does not name the folder of real files")
    return Path(folder).resolve()


@pytest.fixture(scope="session")  # TFDS lets a process define a builder only once.
def prepared(tmp_path_factory):
    return toy_tfds.prepare(tmp_path_factory.mktemp("tfds"))


@pytest.fixture
def memory_cap():
    """Leaves 1 GiB to allocate, so that trusting a damaged size is a `MemoryError`."""
    pyarrow.allocate_buffer(1)  # Its first allocation reserves 1 GiB, which would leave nothing.
    before = resource.getrlimit(resource.RLIMIT_DATA)
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + (1 << 30), before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)


@pytest.fixture(scope="session")
def _checkout(tmp_path_factory):
    return make_checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture
def checkout(_checkout, monkeypatch):
    """Works in a folder with the recipes and their sample data, and a cache that such tests share."""
    monkeypatch.chdir(_checkout)
    monkeypatch.setenv("JPD_CACHE_DIR", str(_checkout / "cache"))
    return _checkout


def pytest_make_parametrize_id(val, argname):
    """Bytes can hold a timestamp, as gzip's do, and all workers must collect the same ids."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture
def limits(monkeypatch):
    """Sets limits for one test, as in `limits(chunk_records=3)`."""

    def set_limits(**values):
        for name, value in values.items():
            monkeypatch.setattr(LIMITS, name, value)

    return set_limits


@pytest.fixture(scope="session")
def wikipedia_counts(real_data):
    """How many of Wikipedia's BERT sequences have each length from 0 to 512."""
    lengths, counts = np.loadtxt(
        real_data / "lengths/wikipedia_histogram.csv", np.int64, delimiter=",", skiprows=1, unpack=True
    )
    return np.bincount(lengths, counts).astype(np.int64)
