"""Tells from a sample whether bytes are token ids of the type that the user's `dtype` states.

Each sign is one that real ids all but never show, however small their vocabulary is.
"""

import re

import numpy as np

from jax_pretrain_data._src.formats import ext

SAMPLE_BYTES = 16384

_BEYOND_ANY_VOCABULARY = 2**22
_HEADERS = {
    rb"[A-Z]{6}": "a header",
    rb'.{4}\0{4}\{"': "a header of JSON, as safetensors do",
}


def check_dtype(sample: bytes, stated: np.dtype, path: str) -> None:
    """Reports `suspect_ids` if another type explains the sample, which starts where an id does."""
    ids = np.frombuffer(sample, stated, len(sample) // stated.itemsize)
    if suspicion := _suspicion(sample, ids):
        ext.report(
            "suspect_ids",
            f"dtype: as {stated.name}, {path} holds ids such as {ext.quoted(ids[:6].tolist())}, {suspicion}.",
        )


def _suspicion(sample: bytes, ids: np.ndarray) -> str | None:
    def unsigned(width: int) -> np.ndarray:
        return np.frombuffer(sample, f"<u{width}", len(sample) // width)

    width = ids.itemsize
    for half in (4, 2, 1):
        if half >= width and _are_halves(unsigned(half)):
            return f"which look like parts of wider ones. Try uint{16 * half}"
    if width > 1 and _are_pairs(unsigned(width)):
        return f"which look like several narrower ones each. Try uint{4 * width}"
    if width <= 2 and ids.min(initial=0) < 0:
        return f"and some are negative. Try uint{8 * width}"
    return None


def _are_halves(values: np.ndarray) -> bool:
    """Whether every second value is the upper half of an id, and so is smaller than many of the others.

    >>> _are_halves(np.array([3, 0, 1, 0] * 4, "u2")), _are_halves(np.array([3, 1, 4, 0] * 4, "u2"))
    (True, False)
    """
    lower, highest = values[::2], int(values[1::2].max(initial=0))
    above = lower[lower > highest]
    if not highest:
        return len(above) >= (8 if above.max(initial=0) < 100 else 3)  # Few ids give zeros by chance.
    return highest << 8 * values.itemsize < _BEYOND_ANY_VOCABULARY and len(np.unique(above)) >= 20


def _are_pairs(values: np.ndarray) -> bool:
    """Whether many values are too large for ids, or both their halves come from one small vocabulary.

    >>> _are_pairs(np.array([1, 2, 2, 1, 1, 1, 2, 2, 1, 3, 3, 2, 3, 3], "<u2").view("<u4"))
    True
    """
    if 10 * np.count_nonzero(values >= _BEYOND_ANY_VOCABULARY) > np.count_nonzero(values):
        return True
    lower, upper = np.unique(values).view(f"<u{values.itemsize // 2}").reshape(-1, 2).T
    vocabulary = np.union1d(lower, upper)
    if len(lower) <= max(len(vocabulary), 3) or len(vocabulary) > 200:
        return False
    return bool(min(np.isin(lower, upper).mean(), np.isin(upper, lower).mean()) > 0.9)


def check_content(file: ext.File, head: bytes, sample: bytes, stated: np.dtype) -> None:
    """Reports `suspect_ids` if a file without a header that we know holds something else than ids."""
    found = [kind for pattern, kind in _HEADERS.items() if re.match(pattern, head, re.DOTALL)]
    count, first = (int.from_bytes(head[at : at + 4], "little") for at in (0, 4))
    ids = np.frombuffer(sample, stated)
    if found and stated.itemsize > 1:
        problem = f"it starts with {found[0]} ({ext.quoted(head[:12])}), which would be read as ids"
    elif first == 4 * count + 8 <= file.size and file.read(first - 4, 4) == _as_uint32(file.size):
        problem = "it starts with a header of offsets, as LitData's chunks do, which would be read as ids"
    elif np.unique(ids).tolist() == [0, 1] and 8 * np.count_nonzero(np.diff(ids)) < np.count_nonzero(ids):
        problem = "it holds only runs of 0 and 1, as a mask does"
    else:
        return
    ext.report("suspect_ids", f"path: {file.path}: {problem}. Leave it out, or save its ids with NumPy.")


def _as_uint32(size: int) -> bytes:
    return (size % 2**32).to_bytes(4, "little")
