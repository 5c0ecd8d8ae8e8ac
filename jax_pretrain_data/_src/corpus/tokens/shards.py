"""Shards of token ids that are read by range: a format's own files, or our token caches."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.spec import fill_of
from jax_pretrain_data._src.corpus.cells import Scan, no_columns
from jax_pretrain_data._src.corpus.records import Location
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.derived import BuildId, Entry
from jax_pretrain_data._src.storage.file import File

_LENGTHS_AT_ONCE = 1 << 20


class Form(NamedTuple):
    """How tokens are stored, and what comes with them. The shards of a source have only a few."""

    dtype: str
    # Only the token cache has more than ids.
    columns: tuple[str, ...] = ("input_ids",)  # the values that it stores for each token, one after another
    has_labels: bool = False  # Unless they are a column, the sign of an id says that it is not trained.
    has_own_targets: bool = False
    record_fields: tuple[str, ...] = ()
    holds_documents: bool = False  # whether all are text between the tokenizer's `document_ends`
    has_dropped_records: bool = False
    # The further fields that are not int32.
    float_fields: tuple[str, ...] = ()
    bool_fields: tuple[str, ...] = ()
    # Only a format's own files have these.
    has_gaps: bool = False  # whether its records lie apart, where `ranges_entry` says
    has_mask: bool = False  # whether `mask_file` says which tokens are trained

    @property
    def token_fields(self) -> tuple[str, ...]:
        return tuple(name for name in self.columns[1:] if name != "labels")

    def type_of(self, field: str) -> np.dtype:
        if field in self.float_fields:
            return np.dtype(np.float32)
        return np.dtype(bool if field in self.bool_fields else np.int32)

    @property
    def width(self) -> int:
        """Bytes a token."""
        return len(self.columns) * np.dtype(self.dtype).itemsize


class Facts(NamedTuple):
    """What the manifest keeps of a shard."""

    form: Form
    record_count: int
    lengths_at: int  # the offset in `lengths_file`
    bad_count: int = 0
    tokens_at: int = 0  # the offset in `tokens_file`
    mask_at: int = 0  # the offset in `mask_file`
    largest_id: int = 0  # among its ids and labels, where they have all been seen
    build: BuildId | None = None  # of the cache entry that these offsets point into


class TokenShard(Shard):
    """One file has its records' tokens, end to end unless it has gaps, and one has their int32 lengths."""

    facts: Facts  # once its source is open

    @property
    def entry(self) -> Entry | None:
        """If there is one, the tokens are its stream instead."""
        return None

    @property
    def is_unbuilt(self) -> bool:
        """After `look_ahead`, whether `describe` would have to tokenise the file."""
        return False

    @property
    def content_key(self) -> Any:
        """JSON values that a copy of its data shares, or None if `duplicate_files` does not count it."""
        return (
            [self.first, [file._content_hash or file.identity for file in self.files]] if self.files else None
        )

    def look_ahead(self) -> None:
        """Makes the small reads that `describe` needs. It runs for many shards at once."""

    @abc.abstractmethod
    def describe(self) -> Facts: ...

    @abc.abstractmethod
    def lengths(self) -> Iterable[np.ndarray]:
        """The records' lengths in chunks. A `DataError` unless they add up to what is stored."""

    @abc.abstractmethod
    def lengths_file(self) -> File: ...

    def repair_lengths(self) -> None:
        """Builds them again if they are derived data, and have been lost or damaged."""

    def tokens_file(self) -> File:
        return self.file

    def ranges_entry(self) -> Entry:
        """For derived lengths: it is the `lengths_file`, and with gaps its stream has the int64 offsets."""
        raise TypeError(f"The lengths of {self.file.path} are stored, not derived.")

    def mask_file(self) -> File:
        """Only for a form with `has_mask`."""
        raise TypeError(f"{self.file.path} has no file of masks.")

    def scan(self) -> Iterable[dict[str, np.ndarray]]:
        dtype = np.dtype(self.describe().form.dtype)
        with self.file.open() as stream:
            for lengths in self.lengths():
                for length in lengths.tolist():
                    yield {"input_ids": np.frombuffer(stream.read(length * dtype.itemsize), dtype)}

    def _scan_cells(self, names: Sequence[str]) -> Scan:
        raise no_columns()

    def unused_columns(self) -> list[str]:
        return []

    def record_field(self, name: str, records: np.ndarray) -> np.ndarray:
        return np.full(len(records), fill_of(name), np.int32)

    def is_bad(self, records: np.ndarray) -> np.ndarray:
        return np.zeros(len(records), bool)

    def bad_records(self) -> Iterable[tuple[Location, str]]:
        """Each with its problem, in order."""
        return ()


def lengths_in(entry: Entry) -> Iterator[np.ndarray]:
    """`TokenShard.lengths`, where they are derived data."""
    lengths = entry.array("lengths")
    return (lengths[at : at + _LENGTHS_AT_ONCE] for at in range(0, len(lengths), _LENGTHS_AT_ONCE))
