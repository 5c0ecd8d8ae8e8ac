"""What an open source holds: `Records` as they are stored, or documents, which are records as tokens.

Both are a `Collection`, which is all that selecting, shuffling and saved states need to know of them.
"""

import abc
from collections.abc import Sequence
from typing import Self

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.corpus.content_hash import hash_with_numbers
from jax_pretrain_data._src.corpus.shard_list import ShardList
from jax_pretrain_data._src.corpus.shards import Location
from jax_pretrain_data._src.storage.gather import Upcoming
from jax_pretrain_data._src.text.columns import Record


class Collection(abc.ABC):
    """The records of one source, numbered from 0 across its files. Reads may come from several threads."""

    # The `shuffle_window` for storage that is slow to read at random, unless the user sets one.
    default_window: int | None = None

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @property
    @abc.abstractmethod
    def shard_list(self) -> ShardList: ...

    def locate(self, record: int) -> Location:
        return self.shard_list.locate(record)

    @property
    @abc.abstractmethod
    def identity(self) -> str:
        """A hash of the data that does not depend on where it is stored."""

    @property
    def content_hash(self) -> str | None:
        """A stronger hash than `identity`, where that costs no further pass over the data."""
        return None

    @property
    @abc.abstractmethod
    def cache_key(self) -> str:
        """What data derived from the records, or from their lengths, is stored under."""

    @abc.abstractmethod
    def record_hashes(self, records: np.ndarray) -> np.ndarray:
        """A uint64 hash of what each of these records gives. It reads them."""

    @property
    def withheld(self) -> np.ndarray:
        """The ascending numbers of records whose content an export left out. They are always excluded."""
        return np.zeros(0, np.int64)

    @property
    def stored(self) -> Self:
        """All the source's records, of which these may be a subset."""
        return self

    @property
    def excluded(self) -> np.ndarray:
        """The ascending stored numbers of the records that a subset excludes, selected or not."""
        return np.zeros(0, np.int64)

    def numbers_of(self, stored: np.ndarray) -> np.ndarray:
        """The numbers here of these stored records. A subset lacks some."""
        return stored

    @property
    def blocks(self) -> np.ndarray | None:
        """Record numbers from 0 to `len(self)` that bound the runs which are cheap to read together."""
        return None

    def will_read(self, upcoming: Upcoming) -> None:  # noqa: B027
        """A hint about the reads to come, in this collection's record numbers. It must not block."""


class Records(Collection):
    """Records as mappings from column to value."""

    @abc.abstractmethod
    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]: ...

    def record_hashes(self, records: np.ndarray) -> np.ndarray:
        return np.fromiter(map(hash_with_numbers, self.read(records)), np.uint64)
