"""Attachments: what a segment carries besides its tokens and their fields.

A run's attachments add the same fields to the rows of every source. The writer lays out the tokens, and then
has each attachment fill in its own fields. A `SizedAttachment` also takes room in a row, which the plan
respects as a second limit beside the row's length.
"""

import abc
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.spec import IGNORE, Batch, Field, Spec
from jax_pretrain_data._src.corpus.documents import Documents, Tokens
from jax_pretrain_data._src.packing.overlong import Overlong, Placer, Survey
from jax_pretrain_data._src.packing.piece_kernels import Rule, place_listed_pieces
from jax_pretrain_data._src.packing.plan import Segments

_COUNTED_AT_ONCE, _READ_AT_ONCE = 1 << 16, 64  # records


class RowContents(NamedTuple):
    """What the writer has just put in some rows of one source."""

    source: str
    documents: Documents
    segments: Segments
    tokens: Tokens  # a piece for each segment
    lengths: np.ndarray  # how many tokens of each segment are in its row
    slots: np.ndarray  # each row's index in the batch


class Attachment(abc.ABC):
    """One kind of attachment, with its settings. Sources are read together only if theirs are equal."""

    name: str  # a plural, for messages and for `Documents.attached`
    fields: Mapping[str, Field]

    def add_to(self, spec: Spec) -> Spec:
        """The spec of rows that have this attachment."""
        return spec.with_fields(self.fields)

    def is_in(self, documents: Documents) -> bool:
        """Whether these documents carry it. The rows of others get each field's `fill`."""
        return self.name in documents.spec.attachments

    @abc.abstractmethod
    def write(self, rows: RowContents, out: Batch) -> None:
        """Writes `fields` for these rows, and leaves out what excluded pieces carry."""

    def warmup(self, out: Batch) -> None:  # noqa: B027
        """Makes `fields`, which hold their `fill`, a valid worst case in every row of `out`."""


class SizedAttachment(Attachment):
    """An attachment whose items each take one of a row's `slots`, and some tokens that cannot be cut."""

    slots: int

    @abc.abstractmethod
    def most_in_row(self, length: int) -> int:
        """The most items that a row of this length can hold, given its slots and their tokens."""

    @abc.abstractmethod
    def counts(self, documents: Documents, records: np.ndarray) -> np.ndarray:
        """How many items each of these records has, without reading its tokens."""

    @abc.abstractmethod
    def locate(self, per_token: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """From one record's token fields: where each item is, and whether a cut may precede each token."""


class _Cut(NamedTuple):
    """What the policy leaves of an overlong record."""

    pieces: list[tuple[int, int, int]]  # each one's start, stop and number of items
    is_trained: bool


class SlotLimit(Overlong):
    """A record is overlong if it has too many tokens, or more items of an attachment than a row has slots.

    Planning reads the tokens of overlong records only, to cut them between items.
    """

    def __init__(self, attachment: SizedAttachment, *args: Any) -> None:
        super().__init__(*args)
        self._attachment, self._slots = attachment, attachment.slots
        self.kinds = attachment.most_in_row(self._length) + 1
        self.further_limits = (attachment.slots,)

    @property
    def may_occur(self) -> bool:
        return True

    @property
    def needs_table(self) -> bool:
        return self.policy != "error"

    @property
    def _too_much(self) -> str:
        return f"{super()._too_much} or have more than {self._slots} {self._attachment.name}"

    def _items_and_overlong(self, lengths: np.ndarray, record: int) -> tuple[np.ndarray, np.ndarray]:
        """Of consecutive records from this one on: how many items each has, and which are overlong."""
        items = np.empty(len(lengths), np.int64)
        for first in range(0, len(lengths), _COUNTED_AT_ONCE):
            some = np.arange(first, min(first + _COUNTED_AT_ONCE, len(lengths)))
            items[some] = self._attachment.counts(self._documents, record + some)
        return items, np.flatnonzero((lengths > self._length) | (items > self._slots))

    def _cuts(self, records: np.ndarray) -> Iterator[_Cut]:
        if self.policy in ("drop", "error"):
            yield from [_Cut([], is_trained=False)] * len(records)
            return
        for first in range(0, len(records), _READ_AT_ONCE):
            some = records[first : first + _READ_AT_ONCE]
            tokens = self._documents.read(self._documents.whole(some))
            labels = tokens.ids if tokens.labels is None else tokens.labels
            for record, start, stop in zip(some.tolist(), tokens.bounds[:-1], tokens.bounds[1:], strict=True):
                per_token = {name: values[start:stop] for name, values in tokens.per_token.items()}
                pieces = self._pieces(record, *self._attachment.locate(per_token))
                kept = pieces[-1][1] if pieces else 0
                yield _Cut(pieces, bool((labels[start + 1 : start + kept] != IGNORE).any()))

    def _pieces(self, record: int, items: np.ndarray, may_cut: np.ndarray) -> list[tuple[int, int, int]]:
        allowed = np.append(np.flatnonzero(may_cut), len(may_cut))
        pieces: list[tuple[int, int, int]] = []
        start = earlier = 0
        while start < len(may_cut) and (self.policy == "split" or not pieces):
            limit = min([start + self._length, *items[earlier + self._slots :][:1]])
            stop = int(allowed[allowed.searchsorted(limit, side="right") - 1])
            if stop == start:
                raise ConfigError(
                    f"packing.length: one of the {self._attachment.name} of {self._documents.locate(record)} "
                    f"does not fit a row of {self._length} tokens, and cannot be cut. Raise it."
                )
            so_far = int(items.searchsorted(stop))
            pieces.append((start, stop, so_far - earlier))
            start, earlier = stop, so_far
        return pieces

    def placer(self, lengths: np.ndarray, record: int, token: int, rule: Rule) -> Placer:
        items, overlong = self._items_and_overlong(lengths, record)
        firsts = token + running_total(lengths)[:-1]
        whole = np.stack(
            [record + np.arange(len(lengths)), firsts, np.zeros_like(lengths), lengths, items], axis=1
        )
        is_whole = lengths > 0 if rule.drops_empty else np.ones(len(lengths), bool)
        is_whole[overlong], parts = False, []
        for place, cut in zip(overlong.tolist(), self._cuts(record + overlong), strict=True):
            for start, stop, count in cut.pieces:
                # A shorter piece ends before an item, so what follows it is no target.
                has_target = self.continues and stop - start == self._length and stop < lengths[place]
                parts.append((record + place, firsts[place] + start, start, stop - start + has_target, count))
        listed = np.concatenate([whole[is_whole], np.array(parts, np.int64).reshape(-1, 5)])
        in_order = listed[listed[:, 0].argsort(kind="stable")]
        return functools.partial(place_listed_pieces, in_order, self._length, self.kinds)

    def piece_counts(self, lengths: np.ndarray, record: int) -> np.ndarray:
        counts = np.ones_like(lengths)
        _, overlong = self._items_and_overlong(lengths, record)
        counts[overlong] = [len(cut.pieces) for cut in self._cuts(record + overlong)]
        return counts

    def survey(self) -> Survey:
        survey, start = Survey(), self._records.start
        for lengths in self._documents.lengths.scan(self._records):
            _, overlong = self._items_and_overlong(lengths, start)
            for place, cut in zip(overlong.tolist(), self._cuts(start + overlong), strict=True):
                length = int(lengths[place])
                if not survey.records:
                    survey = Survey(first=start + place, first_length=length)
                survey = survey._replace(
                    records=survey.records + 1,
                    tokens_lost=survey.tokens_lost + length - (cut.pieces[-1][1] if cut.pieces else 0),
                )
                if self.policy == "truncate" and not cut.is_trained:
                    survey = survey.with_untrained([start + place])
            start += len(lengths)
        return survey
