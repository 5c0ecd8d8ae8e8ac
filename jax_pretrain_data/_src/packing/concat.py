"""`concat`: the records joined in stored order and cut into rows by arithmetic, with no index of rows."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from jax_pretrain_data._src.core.counting import divide_up
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.corpus.selection import Selection
from jax_pretrain_data._src.packing.pack import concat_runs
from jax_pretrain_data._src.packing.plan import FindSegments, Plan, Segments
from jax_pretrain_data._src.packing.rows import Picks


class Concat(Plan):
    max_segments = None
    is_joinable = True

    def __init__(self, documents: Documents, selection: Selection, length: int, context: Context) -> None:
        super().__init__(documents, selection, length, context)
        self._segments = self.join([self], documents, np.zeros((1, 2), np.int64))

    def __len__(self) -> int:
        return divide_up(len(self.tokens), self.length)

    def segments(self, picks: Picks) -> Segments:
        return self._segments(picks)

    @classmethod
    def join(cls, plans: Sequence[Self], documents: Documents, bases: np.ndarray) -> FindSegments:
        sources = _sources(plans)
        sources[:, :2] += bases[:, 1:]
        # When shuffling, each epoch starts at another token and goes round, so the cuts move.
        index, length, rotates = documents.lengths, plans[0].length, plans[0].context.shuffle

        def segments(picks: Picks) -> Segments:
            runs = concat_runs(sources, length, rotates, picks.members, picks.epochs, picks.rows)
            return Segments(*index.cut(runs))

        return segments

    def first_tokens(self, epochs: np.ndarray) -> np.ndarray:
        """Where these epochs start, among all the tokens of the source."""
        zeros = np.zeros_like(epochs)
        return concat_runs(_sources([self]), self.length, self.context.shuffle, zeros, epochs, zeros)[:, 0]

    def first_rows_of_blocks(self) -> np.ndarray:
        def first_rows() -> np.ndarray:
            before = self.documents.lengths.tokens_before(self.selection.blocks(self.documents))
            return (before - self.tokens.start + self.length - 1) // self.length

        if self.documents.lengths.is_held:
            return first_rows()
        entry = self.context.cache.entry(
            "block-rows",
            self.cache_key(),
            lambda writer: writer.add("rows", first_rows()),
            of=f"source {self.context.name!r}",
            is_dispensable=True,
        )
        return entry.array("rows")


def _sources(plans: Sequence[Concat]) -> np.ndarray:
    """As `concat_runs` takes them."""
    rows = [(plan.tokens.start, plan.tokens.stop, plan.context.key("rotation")) for plan in plans]
    return np.array(rows, np.uint64).view(np.int64)
