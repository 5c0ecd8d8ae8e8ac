"""What the tests of record formats share."""

import contextlib
import os
import resource

import numpy as np

from tests.support import causal_loader, joined, segments


def epoch(source, length=64, **keys):
    """One epoch in stored order, with a row for each record."""
    keys = {"tokenizer": {"path": "bytes"}, "epochs": 1, "shuffle": False, "batch_size": 32, **keys}
    keys.setdefault("vocab_size", 2**31)  # The records may be ids of any tokenizer.
    return joined(causal_loader(source, length, "none", **keys))


def token_lists(source, **keys):
    return segments(epoch(source, **keys))


def documents(source, **keys):
    return [bytes(ids[:-1]).decode() for ids in token_lists(source, **keys)]


def damaged_copies(data, count, seed=0):
    """`data` cut short, or with a few bytes changed."""
    random = np.random.default_rng(seed)
    for number in range(count):
        copy = bytearray(data)
        if number % 4 == 0:
            del copy[random.integers(len(copy)) :]
        else:
            for place in random.choice(len(copy), number % 4, replace=False):
                copy[place] ^= int(random.integers(1, 256))
        yield bytes(copy)


@contextlib.contextmanager
def spare_descriptors(count):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + count, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
