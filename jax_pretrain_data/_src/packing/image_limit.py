"""`packing.max_images`: a second limit on a row. Planning reads only the tokens of overlong records."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.counting import running_total
from jax_pretrain_data._src.data.documents import Documents
from jax_pretrain_data._src.errors import ConfigError
from jax_pretrain_data._src.kernels.image_marks import first_placeholders, places_to_cut
from jax_pretrain_data._src.kernels.piece_tables import Rule, place_listed_pieces
from jax_pretrain_data._src.packing.overlong import Overlong, Placer, Survey
from jax_pretrain_data._src.spec import IGNORE, IMAGE_COUNT, IMAGE_MARKS

_COUNTED_AT_ONCE, _READ_AT_ONCE = 1 << 16, 64  # records


class _Cut(NamedTuple):
    """What the policy leaves of an overlong record."""

    pieces: list[tuple[int, int, int]]  # each one's start, stop and number of images
    is_trained: bool


class ImageLimit(Overlong):
    """A record is overlong if it has too many tokens or images. No cut falls within an image's tokens."""

    def __init__(
        self,
        documents: Documents,
        records: range,
        length: int,
        policy: str | None,
        source: str,
        *,
        max_images: int,
        count: int,
    ) -> None:
        super().__init__(documents, records, length, policy, source)
        self._max_images, self._count = max_images, count
        self.kinds = min(max_images, length // count) + 1
        self.further_limits = (max_images,)

    @property
    def may_occur(self) -> bool:
        return True

    @property
    def needs_table(self) -> bool:
        return self.policy != "error"

    @property
    def _too_much(self) -> str:
        return f"{super()._too_much} or have more than {self._max_images} images"

    def _images_and_overlong(self, lengths: np.ndarray, record: int) -> tuple[np.ndarray, np.ndarray]:
        """Of consecutive records from this one on: how many images each has, and which are overlong."""
        images = np.empty(len(lengths), np.int64)
        for first in range(0, len(lengths), _COUNTED_AT_ONCE):
            some = np.arange(first, min(first + _COUNTED_AT_ONCE, len(lengths)))
            images[some] = self._documents.record_values(IMAGE_COUNT, record + some)
        return images, np.flatnonzero((lengths > self._length) | (images > self._max_images))

    def _cuts(self, records: np.ndarray) -> Iterator[_Cut]:
        if self.policy in ("drop", "error"):
            yield from [_Cut([], is_trained=False)] * len(records)
            return
        for first in range(0, len(records), _READ_AT_ONCE):
            some = records[first : first + _READ_AT_ONCE]
            tokens = self._documents.read(self._documents.whole(some))
            labels = tokens.ids if tokens.labels is None else tokens.labels
            for record, start, stop in zip(some.tolist(), tokens.bounds[:-1], tokens.bounds[1:], strict=True):
                pieces = self._pieces(record, tokens.per_token[IMAGE_MARKS][start:stop])
                kept = pieces[-1][1] if pieces else 0
                yield _Cut(pieces, bool((labels[start + 1 : start + kept] != IGNORE).any()))

    def _pieces(self, record: int, marks: np.ndarray) -> list[tuple[int, int, int]]:
        allowed, images = places_to_cut(marks), first_placeholders(marks, self._count)
        pieces: list[tuple[int, int, int]] = []
        start = earlier = 0
        while start < len(marks) and (self.policy == "split" or not pieces):
            limit = min([start + self._length, *images[earlier + self._max_images :][:1]])
            stop = int(allowed[allowed.searchsorted(limit, side="right") - 1])
            if stop == start:
                raise ConfigError(
                    f"packing.length: an image of {self._documents.locate(record)} does not fit a row of "
                    f"{self._length} tokens, and cannot be cut. Raise it."
                )
            so_far = int(images.searchsorted(stop))
            pieces.append((start, stop, so_far - earlier))
            start, earlier = stop, so_far
        return pieces

    def placer(self, lengths: np.ndarray, record: int, token: int, rule: Rule) -> Placer:
        images, overlong = self._images_and_overlong(lengths, record)
        firsts = token + running_total(lengths)[:-1]
        whole = np.stack(
            [record + np.arange(len(lengths)), firsts, np.zeros_like(lengths), lengths, images], axis=1
        )
        is_whole = lengths > 0 if rule.drops_empty else np.ones(len(lengths), bool)
        is_whole[overlong], parts = False, []
        for place, cut in zip(overlong.tolist(), self._cuts(record + overlong), strict=True):
            for start, stop, count in cut.pieces:
                # A shorter piece ends before an image, so what follows it is no target.
                has_target = self.continues and stop - start == self._length and stop < lengths[place]
                parts.append((record + place, firsts[place] + start, start, stop - start + has_target, count))
        listed = np.concatenate([whole[is_whole], np.array(parts, np.int64).reshape(-1, 5)])
        in_order = listed[listed[:, 0].argsort(kind="stable")]
        return functools.partial(place_listed_pieces, in_order, self._length, self.kinds)

    def piece_counts(self, lengths: np.ndarray, record: int) -> np.ndarray:
        counts = np.ones_like(lengths)
        _, overlong = self._images_and_overlong(lengths, record)
        counts[overlong] = [len(cut.pieces) for cut in self._cuts(record + overlong)]
        return counts

    def survey(self) -> Survey:
        survey, start = Survey(), self._records.start
        for lengths in self._documents.lengths.scan(self._records):
            _, overlong = self._images_and_overlong(lengths, start)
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
