"""A source at a length at which no stage draws from it."""

import copy
import dataclasses

from jax_pretrain_data._src.data.context import Context
from jax_pretrain_data._src.packing.rows import Picks, Rows, Span
from jax_pretrain_data._src.spec import Batch, Spec


class IdleRows(Rows):
    """It has no rows, so it needs no plan and its records need not fit. Batches still have its fields."""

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
