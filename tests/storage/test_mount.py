"""A real FUSE mount."""

import contextlib
import itertools
import os
import threading

import pytest

from benchmarks.slow_mount import CannotMount, slow_mount
from tests.storage.support import cached_loader, filesystem, gpt_loader, write_shards
from tests.support import assert_same_batch


@pytest.fixture
def mount(tmp_path):
    """`tmp_path` through FUSE. Fill that before looking here, since the kernel remembers what it saw."""
    with contextlib.ExitStack() as stack:
        try:
            point = stack.enter_context(slow_mount(tmp_path, delay=0.002))
        except CannotMount as reason:
            pytest.skip(f"this machine does not let a test mount FUSE: {reason}")
        yield point


@pytest.mark.parametrize("loader", [gpt_loader, cached_loader])
def test_a_mount_gives_the_batches_of_a_disk(mount, tmp_path, loader):
    data = write_shards(tmp_path / "data", shards=3)
    for actual, expected in zip(loader(mount / "data", steps=3), loader(data, steps=3), strict=True):
        assert_same_batch(actual, expected)


def test_a_listing_overlaps_its_stats(mount, tmp_path, monkeypatch):
    for name in "abcde":
        (tmp_path / name).touch()
    calls, together, stat = itertools.count(), threading.Barrier(4, timeout=25), os.stat

    def meet(path, **keys):
        if str(path).startswith(f"{mount}/") and next(calls):  # The first shows that it is a mount.
            together.wait()
        return stat(path, **keys)

    with monkeypatch.context() as patched:
        patched.setattr(os, "stat", meet)
        assert sorted(file.name for file in filesystem({}).under(str(mount))) == list("abcde")
