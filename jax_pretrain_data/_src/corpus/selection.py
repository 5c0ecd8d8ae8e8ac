"""`Selection`: the range of a source's records that is used, and how far apart a shuffle may move them.

Where random reads are slow, a shuffle mixes only a window of blocks at once. The window may be divided into
*lanes*, each of which feeds its own slice of the batch.
"""

from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import divide_up
from jax_pretrain_data._src.corpus.records import Collection

# Both decide the shuffled order, so they can never change.
_BLOCKS_PER_WINDOW = 16
_MOST_BLOCKS = 1 << 20  # Each epoch holds its order of the blocks in memory.


class Locality(NamedTuple):
    """How to shuffle rows that are slow to read at random (`order/shuffle.py`)."""

    blocks: np.ndarray  # row numbers from 0 to the row count that bound the runs to keep together
    window: int  # how many rows each lane mixes at once
    lanes: int


class Selection(NamedTuple):
    """The range of records that rows are made of, with the source's `shuffle_window` and lanes."""

    records: range
    window: int | None = None  # records in flight over all lanes; None shuffles the whole source at once
    lanes: int = 1

    def narrowed_to(self, kept: int) -> "Selection":
        """The selection of a subset with `kept` of these records. A window spans as many stored records."""
        window = self.window and divide_up(self.window * kept, len(self.records))
        return Selection(range(kept), window, self.lanes)

    @property
    def lane_window(self) -> int:
        return max(1, (self.window or len(self.records)) // self.lanes)

    @property
    def block_records(self) -> int:
        """The size of a block, where the format has none of its own."""
        return max(self.lane_window // _BLOCKS_PER_WINDOW, divide_up(len(self.records), _MOST_BLOCKS))

    def blocks(self, collection: Collection) -> np.ndarray:
        """Bounds of the runs of records to read together, from the first selected record to the last."""
        start, stop = self.records.start, self.records.stop
        inner = collection.blocks
        if inner is None:
            inner = np.arange(start, stop, self.block_records)
        return np.unique(np.concatenate([[start, stop], np.clip(inner, start, stop)]))

    def locality(self, row_blocks: np.ndarray) -> Locality:
        """The window in rows, given the bounds of `blocks` as row numbers."""
        rows_per_record = int(row_blocks[-1]) / len(self.records)
        return Locality(np.unique(row_blocks), max(1, round(self.lane_window * rows_per_record)), self.lanes)
