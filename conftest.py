"""Keeps tests and doctests on the CPU, off the network's metadata services and out of the user's cache."""

import os

import pytest

os.environ["JAX_PLATFORMS"] = os.environ.get("JPD_PLATFORM", "cpu")  # for tests/test_accelerator.py
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> os.PathLike[str]:
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("JPD_CACHE_DIR", str(folder))
    return folder
