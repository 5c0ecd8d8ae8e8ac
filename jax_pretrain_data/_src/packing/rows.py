"""`Rows`: what the loader needs of a source, which is rows that can be built in any order.

The loader asks for them a batch at a time, as `Picks`. A `Reader` builds the rows of one source, or of
several that are alike, which are then its *members*.
"""

import abc
import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.spec import FOLLOWING, Batch, Spec
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.selection import Locality


@dataclasses.dataclass(frozen=True)
class Span:
    """Tokens `start` to `stop` of one record, which counts from 0 within `file`."""

    source: str
    file: str
    record: int
    start: int
    stop: int


def span_holding(spans: list[Span], column: int) -> Span:
    """Which of a row's spans holds a column. The last one also stands for the padding."""
    ends = np.cumsum([span.stop - span.start for span in spans[:-1]])
    return spans[ends.searchsorted(column, side="right")]


class Picks(NamedTuple):
    """Rows to build, as int64 arrays of one length."""

    slots: np.ndarray  # where each goes in the arrays of this host's batch
    epochs: np.ndarray
    rows: np.ndarray  # their numbers within the source
    members: np.ndarray  # which of a reader's sources each is from

    @classmethod
    def of(cls, rows: np.ndarray, epochs: np.ndarray | None = None) -> Self:
        """Rows of one source, by default of its first epoch, for the first slots."""
        zeros = np.zeros_like(rows)
        return cls(np.arange(len(rows)), zeros if epochs is None else epochs, rows, zeros)


# From some epochs to the epoch and number of each row that holds one record in them. A row may come twice.
Holders = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def in_every_epoch(rows: np.ndarray) -> Holders:
    return lambda epochs: (epochs.repeat(len(rows)), np.tile(rows, len(epochs)))


class OwnOrder(NamedTuple):
    """Says that another system fixes the order and number of a source's rows. Its words go into refusals."""

    name: str
    alternative: str  # how to read the same data in the loader's order


class Reader(abc.ABC):
    """Builds the rows of one source, or of several at once. Any thread may call it."""

    @property
    @abc.abstractmethod
    def spec(self) -> Spec: ...

    @abc.abstractmethod
    def read(self, picks: Picks, out: Batch) -> int | None:
        """Writes the picked slots of every field of `spec`. `out` arrives uninitialised.

        `out["row_mask"]` arrives true; a row whose record is masked gets false, and its fields' `fill`.

        Returns:
            A number that no stored id in the rows exceeds, if that is known without another pass over them.
        """

    def will_read(self, picks: Picks, share: float) -> None:  # noqa: B027
        """A hint that the blocks with these rows come next. The first comes before any read, with no rows.

        Args:
            share: How much of each batch this host builds.
        """

    def stable_ids(self, rows: np.ndarray) -> np.ndarray:
        """What keys each row's randomness: its record's number where it has just one."""
        return rows


class Rows(Reader):
    """One source's rows. Each is a pure function of its epoch and number."""

    own_order: OwnOrder | None = None

    def __init__(self, context: Context) -> None:
        self.context = context

    @abc.abstractmethod
    def __len__(self) -> int:
        """Rows per epoch."""

    @property
    @abc.abstractmethod
    def identity(self) -> str:
        """A hash of the data that does not depend on where it is stored."""

    @property
    def content_hash(self) -> str | None:
        """A stronger hash than `identity`, where that costs no further pass over the data."""
        return None

    @property
    def counts(self) -> dict[str, int]:
        """How many rows there are, and records and tokens where those are known without reading any."""
        return {"rows": len(self)}

    def measure(self) -> None:
        """Indexes the lengths now, if that would otherwise wait until they are first needed."""

    @abc.abstractmethod
    def trace(self, picks: Picks) -> list[list[Span]]: ...

    def span_at(self, pick: Picks, field: str, place: int) -> Span:
        """The span that gave one value of one row. `place` counts through the row's part of the field."""
        (spans,) = self.trace(pick)
        return spans[-1] if field == FOLLOWING else span_holding(spans, place)

    def with_next_token(self) -> "Rows | None":
        """The same rows after `next_token`, if they can be made in one pass."""
        return None

    def at_length(self, length: int) -> "Rows":
        """The same records in rows of another length, without opening them again."""
        raise ConfigError(f"source {self.context.name!r} has no `packing` to cut them. Keep one length.")

    @property
    def token_blocks(self) -> tuple[int, int] | None:
        """Under `max_length`, the rows in a block of that many tokens, and the number of whole blocks."""
        return None

    @property
    def locality(self) -> Locality | None:
        return None

    def work(self, picks: Picks, power: int) -> np.ndarray:
        """For each row, the sum of its segments' lengths to this power, without reading tokens."""
        return np.ones(len(picks.rows), np.int64)

    @property
    def work_key(self) -> Any:
        """Where `work` reads for each row: JSON values for all that it depends on, but the seed and name."""
        return None

    def most_segments(self) -> int:
        """A bound on the segments in a row, for every epoch."""
        return self.spec.max_segments or self.spec.length or 1

    @property
    def fill(self) -> float | None:
        """The share of real tokens in the rows built so far, where rows have padding."""
        return None

    def summary(self) -> dict[str, Any]:
        """Counts for `inspect`, as JSON values."""
        return {}

    def warmup(self, out: Batch) -> None:
        """Makes every row of `out`, which holds each field's `fill`, a valid worst case."""
        out["input_ids"][:] = out["segment_ids"][:] = 1
        out["positions"][:] = np.arange(out["positions"].shape[1])
        if "loss_weights" in out:
            out["targets"][:] = out["loss_weights"][:] = 1

    def row(self, index: int) -> dict[str, Any]:
        """One row of the first epoch, for a user's own Grain pipeline."""
        number = range(len(self))[index]
        out = self.spec._filled(1)
        self.read(Picks.of(np.array([number])), out | {"row_mask": np.ones(1, bool)})
        return {name: column[0] for name, column in out.items()}


class IdleRows(Rows):
    """A source at a length at which no stage draws from it: it has its fields, but no rows and no plan."""

    def __init__(self, rows: Rows, length: int | None, context: Context | None = None) -> None:
        super().__init__(context or rows.context)
        self._rows, self._length = rows, length

    def __len__(self) -> int:
        return 0

    @property
    def spec(self) -> Spec:
        return dataclasses.replace(self._rows.spec, length=self._length)

    @property
    def identity(self) -> str:
        return self._rows.identity

    @property
    def fill(self) -> float | None:
        return self._rows.fill

    def most_segments(self) -> int:
        return 1

    def with_next_token(self) -> Rows | None:
        if (fused := self._rows.with_next_token()) is None:
            return None
        same = copy.copy(self)
        same._rows = fused
        return same

    def warmup(self, out: Batch) -> None:
        if self._length == self._rows.spec.length:
            self._rows.warmup(out)
        else:
            super().warmup(out)

    def read(self, picks: Picks, out: Batch) -> None:
        raise IndexError(f"Source {self.context.name!r} has no rows of {self._length} tokens.")

    def trace(self, picks: Picks) -> list[list[Span]]:
        return []
