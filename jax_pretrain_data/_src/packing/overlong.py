"""Turns documents into the pieces that `best_fit` and `none` place in rows.

A document that fits a row is one piece. The `overlong` key says what becomes of the others: they are refused,
dropped, truncated or split. A *survey* counts those, for messages and for `inspect`.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import ConfigError, logger
from jax_pretrain_data._src.core.spec import CHOSEN_LENGTH, IGNORE, PROMPT_LENGTH, REJECTED_LENGTH
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.corpus.length_index import Pieces
from jax_pretrain_data._src.packing.piece_kernels import Rule, place_pieces
from jax_pretrain_data._src.packing.plan import Segments

_TOKENS_AT_ONCE = 1 << 20

Placer = Callable[[np.ndarray, np.ndarray], None]


class Survey(NamedTuple):
    """Counts of the overlong records. Plans keep it, so that a start need not look for them."""

    records: int = 0
    first: int = 0
    first_length: int = 0
    tokens_lost: int = 0
    cuts: int = 0
    untrained: int = 0  # records that truncating leaves no trained token
    first_untrained: int = 0

    def with_untrained(self, records: Sequence[int] | np.ndarray) -> "Survey":
        first = int(records[0]) if len(records) and not self.untrained else self.first_untrained
        return self._replace(untrained=self.untrained + len(records), first_untrained=first)


class Overlong:
    """Turns records into pieces: whole if they fit a row, and else as the policy says."""

    segments_per_piece = 1
    kinds = 1  # of pieces of one length. A piece's kind is the number of slots that it takes.
    further_limits: tuple[int, ...] = ()  # for cache keys

    def __init__(
        self, documents: Documents, records: range, length: int, policy: str | None, source: str
    ) -> None:
        self._documents, self._records, self._length, self._source = documents, records, length, source
        self.policy = policy or "error"
        self.end_tokens = documents.spec.end_tokens if self.policy in ("split", "truncate") else None
        self.continues = self.policy == "split" and not self.end_tokens
        # Pieces overlap by the two tokens that the end tokens replace.
        self.stride = length - 2 if self.end_tokens else length
        if self.stride < 1:
            raise ConfigError(f"packing.length: {length} leaves no room between the start and end tokens.")

    @property
    def may_occur(self) -> bool:
        return self._documents.lengths.overview.longest > self._length

    @property
    def needs_table(self) -> bool:
        """Whether row n of an unpacked plan may be other than the first tokens of record n."""
        return self.policy in ("drop", "split")

    @property
    def _too_much(self) -> str:
        return f"longer than {self._length} tokens"

    def placer(self, lengths: np.ndarray, record: int, token: int, rule: Rule) -> Placer:
        """`place_pieces` for consecutive records from this one on."""
        return functools.partial(place_pieces, lengths, record, token, rule)

    def rule(self, *, drops_empty: bool) -> Rule:
        stride = self.stride if self.policy == "split" else 0
        most = self._length + 1 if self.continues or self.end_tokens else self._length
        return Rule(self._length, stride, most, self.policy == "drop", drops_empty)

    def survey(self) -> Survey:
        survey, start = Survey(), self._records.start
        for lengths in self._documents.lengths.scan(self._records) if self.may_occur else ():
            (places,) = np.nonzero(lengths > self._length)
            records, sizes = start + places, lengths[places]
            start += len(lengths)
            if len(records) and not survey.records:
                survey = Survey(first=int(records[0]), first_length=int(sizes[0]))
            lost = {"drop": sizes, "truncate": sizes - self._length}.get(self.policy, sizes[:0])
            survey = survey.with_untrained(self.untrained(records))._replace(
                records=survey.records + len(records),
                tokens_lost=survey.tokens_lost + int(lost.sum()),
                cuts=survey.cuts + int(np.maximum(0, self._piece_counts(sizes) - 1).sum()),
            )
        return survey

    def piece_counts(self, lengths: np.ndarray, record: int) -> np.ndarray:
        """How many pieces each gives, of consecutive records from this one on."""
        return self._piece_counts(lengths)

    def _piece_counts(self, lengths: np.ndarray) -> np.ndarray:
        excess = np.maximum(0, lengths - self._length)
        if self.policy == "split":
            return 1 + (excess + self.stride - 1) // self.stride
        return np.where(excess > 0, 0, 1) if self.policy == "drop" else np.ones_like(lengths)

    def in_segments(self, placed: Segments) -> Segments:
        """What rows hold, given the pieces that a plan has put in them."""
        return placed

    def _which(self, survey: Survey) -> str:
        return f"{survey.records:,} of {len(self._records):,} records in source {self._source!r} are"

    def checked_survey(self) -> Survey:
        """Refuses what the policy forbids. Call it while a plan is built, whose entry keeps the findings."""
        survey = self.survey()
        if survey.records and self.policy == "error":
            raise self.refusal(self._which(survey), survey.first, survey.first_length)
        if survey.untrained:
            which = f"{survey.untrained:,} records"
            checks.report("untrained_records", self.untrained_problem(which, survey.first_untrained))
        return survey

    def report(self, survey: Survey) -> None:
        """Logs what the policy makes of overlong records."""
        if survey.records:
            logger.log(
                logging.INFO if self.policy == "split" else logging.WARNING,
                "%s %s. With overlong: %s, %s tokens are left out.",
                self._which(survey),
                self._too_much,
                self.policy,
                f"{survey.tokens_lost:,}",
            )

    def untrained_problem(self, which: str, first: int) -> str:
        return (
            f"packing.overlong: truncating leaves {which} of source {self._source!r} no trained token "
            f"(first: {self._documents.locate(first)}). Set it to drop, or raise packing.length."
        )

    def refusal(self, which: str, record: int, length: int, note: str = "") -> ConfigError:
        return ConfigError(
            f"packing.overlong: {which} {self._too_much} (first: "
            f"{self._documents.locate(record)}, {length:,} tokens). Set it to drop, truncate or split, "
            f"or raise packing.length.{note}"
        )

    def untrained(self, records: np.ndarray) -> np.ndarray:
        """Which of these overlong records keep no trained token, if they are truncated."""
        if self.policy != "truncate" or not self._documents.spec.has_labels:
            return records[:0]
        is_untrained, at_once = np.zeros(len(records), bool), max(1, _TOKENS_AT_ONCE // self._length)
        for first in range(0, len(records), at_once):
            whole = self._documents.whole(records[first : first + at_once])
            tokens = self._documents.read(whole._replace(counts=np.minimum(whole.counts, self._length)))
            if tokens.labels is not None:
                trained = running_total(tokens.labels != IGNORE)
                # Nothing predicts a record's first token.
                seconds = np.minimum(tokens.bounds[:-1] + 1, tokens.bounds[1:])
                is_untrained[first : first + at_once] = trained[tokens.bounds[1:]] == trained[seconds]
        return records[is_untrained]

    def amend(self, summary: dict[str, Any]) -> dict[str, Any]:
        """A plan's summary, with what the policy changes."""
        survey = self.survey()
        end_tokens_added = (self._length - self.stride) * survey.cuts
        return summary | {
            "tokens_in_rows": summary["tokens"] + end_tokens_added - survey.tokens_lost,
            "overlong_records": survey.records,
            "records_left_untrained": survey.untrained,
            "tokens_dropped": survey.tokens_lost if self.policy == "drop" else 0,
            "tokens_truncated": survey.tokens_lost if self.policy == "truncate" else 0,
        }


class Pairs(Overlong):
    """A plan places a pair as one piece, which becomes two segments. A truncated pair fills a row."""

    segments_per_piece = 2

    def in_segments(self, placed: Segments) -> Segments:
        records, documents = placed.pieces.records, self._documents
        prompts, chosen, rejected = (
            documents.record_values(name, records).astype(np.int64)
            for name in (PROMPT_LENGTH, CHOSEN_LENGTH, REJECTED_LENGTH)
        )
        skipped, counts = shortened(prompts, np.stack([chosen, rejected], axis=1), self._length)
        starts = np.stack([skipped, chosen + skipped], axis=1).reshape(-1)
        pieces = Pieces(
            records.repeat(2), starts, counts.reshape(-1), placed.pieces.firsts.repeat(2) + starts
        )
        return Segments(2 * placed.bounds, pieces, pieces.counts)

    def untrained(self, records: np.ndarray) -> np.ndarray:
        return records[:0]


def shortened(prompts: np.ndarray, sides: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """How many tokens each pair's prompt loses at its start, and how many each side then has.

    Answers lose their ends, the longer first. Only a prompt that leaves them no room is cut, and then they
    get up to half of the row.

    >>> skipped, counts = shortened(np.array([2, 2, 9]), np.array([[4, 3], [20, 4], [20, 10]]), 12)
    >>> skipped.tolist(), counts.tolist()
    ([0, 0, 5], [[4, 3], [8, 4], [7, 5]])
    """
    answers = sides - prompts[:, None]
    for_answers = np.minimum(answers, length // 4).sum(axis=1)
    kept = np.where(2 * prompts + 2 > length, (length - for_answers) // 2, prompts)
    room = length - 2 * kept
    chosen = np.minimum(answers[:, 0], np.maximum((room + 1) // 2, room - answers[:, 1]))
    rejected = np.minimum(answers[:, 1], room - chosen)
    return prompts - kept, kept[:, None] + np.stack([chosen, rejected], axis=1)
