"""The `stages` key."""

import dataclasses
from typing import Annotated, NamedTuple

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.options import WRITTEN_COUNT, Count, Options, Size
from jax_pretrain_data._src.order.weights import Weights


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage(Options):
    """A change from `step` on. What it leaves out stays as it was.

    Attributes:
        step: The first step that it affects.
        tokens: In place of `step`: how many the batches before it hold at least, such as `"300B"`.
        batch_size: The new number of rows a step.
        length: The new number of tokens a row.
        accumulation_steps: The new leading axis of every field.
        weights: The new shares, which must cover every source that had one. Each carries on where it was.
        skip: How many batches, of the new size, to jump over once.
    """

    step: Count | None = None
    tokens: Annotated[Count, WRITTEN_COUNT] | None = None
    batch_size: Size | None = None
    length: Size | None = None
    accumulation_steps: Size | None = None
    weights: Weights | None = None
    skip: Count = 0

    def _validate(self) -> None:
        if self.step is None and self.tokens is None:
            raise ConfigError("step: this key is required, or `tokens` in its place. Add one.")
        if self.step is not None and self.tokens is not None:
            raise ConfigError("tokens: it says when the stage starts, as `step` does. Keep one of the two.")

    @property
    def _is_at_start(self) -> bool:
        return not (self.step or self.tokens)


class BatchShape(NamedTuple):
    rows: int
    accumulation_steps: int | None

    def after(self, stage: Stage) -> "BatchShape":
        return BatchShape(stage.batch_size or self.rows, stage.accumulation_steps or self.accumulation_steps)
