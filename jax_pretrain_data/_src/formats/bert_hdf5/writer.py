"""A short cut for `method: none`, which writes whole records from their blocks straight into the batch."""

import numpy as np

from jax_pretrain_data._src.core.random import fold_each
from jax_pretrain_data._src.core.spec import FOLLOWING, IGNORE, SEGMENT_KEYS, Batch
from jax_pretrain_data._src.formats.bert_hdf5 import bert_blocks
from jax_pretrain_data._src.formats.bert_hdf5.documents import BertDocuments
from jax_pretrain_data._src.packing.plan import Plan
from jax_pretrain_data._src.packing.rows import Picks
from jax_pretrain_data._src.packing.writer import Writer


class RecordRowWriter(Writer):
    """Without `packing` a record is a row, so an excluded one becomes a false row."""

    def _blank(
        self, excluded: np.ndarray, lengths: np.ndarray, bounds: np.ndarray, slots: np.ndarray, out: Batch
    ) -> None:
        super()._blank(excluded, lengths, bounds, slots, out)
        out["row_mask"][slots[excluded]] = False


class WholeRecordWriter(Writer):
    def __init__(self, plan: Plan, pad_id: int, documents: BertDocuments) -> None:
        super().__init__(plan, pad_id)
        self._plan, self._documents = plan, documents

    def write(self, picks: Picks, out: Batch) -> None:
        records = self._plan.records_in_blocks(picks)  # which, with one a row, are all of them
        table, fields = (
            self._documents.block_table(records),
            tuple(out[name] for name in bert_blocks.ROW_FIELDS),
        )
        tokens = bert_blocks.write_rows(table, records, picks.slots, self.pad_id, fields)
        if tokens < 0:  # A record is bad or overlong.
            super().write(picks, out)
            return
        out[FOLLOWING][picks.slots] = IGNORE
        if SEGMENT_KEYS in self.spec:
            out[SEGMENT_KEYS][picks.slots, :2] = 0  # Filling whole rows would cost a fifth of the rate.
            out[SEGMENT_KEYS][picks.slots, 0] = fold_each(
                self.plan.context.key("records"), picks.epochs, records
            )
        self.built[0] += len(records), tokens
