"""The data that several sections use: corpora in Megatron's format, and real files."""

import os
import shutil
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import jax_pretrain_data as jpd

VOCABULARY = 50_257
END = 0
MEAN_LENGTH = 700
_LONGEST = 100_000


def real_data(relative: str) -> Path:
    if "JPD_REAL_DATA" not in os.environ:
        raise SystemExit(f"This section needs {relative}. Set JPD_REAL_DATA to the folder that holds it.")
    return Path(os.environ["JPD_REAL_DATA"]).resolve() / relative


def written(folder: Path, write: Callable[[Path], object]) -> Path:
    """A folder that `write` has filled, now or in an earlier run."""
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        write(partial)
        partial.rename(folder)
    return folder


def document_lengths(count: int, seed: int = 0) -> np.ndarray:
    """Log-normal lengths of about `MEAN_LENGTH` on average."""
    lengths = np.random.default_rng(seed).lognormal(np.log(MEAN_LENGTH) - 0.5, 1, count)
    return lengths.astype(np.int32).clip(2, _LONGEST)


def random_corpus(prefix: Path, tokens: int, seed: int = 0, vocabulary: int = VOCABULARY) -> str:
    """About `tokens` tokens, as uint16 if they fit. `END` ends each document, and stands nowhere else."""

    def documents() -> Iterator[np.ndarray]:
        # Documents are cut from one pool: the values do not affect any timing, and drawing them is slow.
        starts = min(tokens, 1 << 22)
        dtype = np.min_scalar_type(vocabulary - 1)
        pool = np.random.default_rng(seed).integers(1, vocabulary, starts + _LONGEST, dtype=dtype)
        position = 0
        for length in document_lengths(max(1, tokens // MEAN_LENGTH), seed).tolist():
            document = pool[position % starts :][:length].copy()
            document[-1] = END
            position += length
            yield document

    if not prefix.with_suffix(".idx").exists():
        prefix.parent.mkdir(parents=True, exist_ok=True)
        jpd.sources.Megatron.write(prefix, documents())
    return str(prefix)


def hollow_corpus(prefix: Path, lengths: np.ndarray) -> str:
    """A uint16 corpus whose tokens are a hole in a sparse file, for figures that need only lengths."""
    if not prefix.with_suffix(".bin").exists():
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with prefix.with_suffix(".idx").open("wb") as index:
            index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(lengths), len(lengths) + 1))
            lengths.astype("<i4").tofile(index)
            (2 * (lengths.cumsum(dtype="<i8") - lengths)).tofile(index)
            np.arange(len(lengths) + 1, dtype="<i8").tofile(index)
        with prefix.with_suffix(".bin").open("wb") as tokens:
            tokens.truncate(2 * int(lengths.sum()))
    return str(prefix)
