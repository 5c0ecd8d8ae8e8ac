"""The keys of `bert_hdf5`."""

import dataclasses
import functools

from jax_pretrain_data._src.core.errors import ConfigError, keys_of_run
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.corpus.listing import Listing
from jax_pretrain_data._src.corpus.selection import Selection
from jax_pretrain_data._src.derived import Artifact
from jax_pretrain_data._src.formats.bert_hdf5.documents import BertDocuments
from jax_pretrain_data._src.formats.bert_hdf5.files import find_shards
from jax_pretrain_data._src.formats.bert_hdf5.writer import RecordRowWriter, WholeRecordWriter
from jax_pretrain_data._src.formats.file_source import FileSource
from jax_pretrain_data._src.packing.artifacts import StageLengths
from jax_pretrain_data._src.packing.keys import PackingKeys
from jax_pretrain_data._src.packing.packed import PackedRows, make_plan
from jax_pretrain_data._src.packing.rows import Rows
from jax_pretrain_data._src.packing.writer import Writer
from jax_pretrain_data._src.sources.keys import Packing


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertHdf5(FileSource):
    """BERT shards in the dense, padded, variable-length or pre-packed layout. A record is one sequence.

    Rows have the stored masks as `targets` and `loss_weights`, with `token_type_ids` and
    `next_sentence_labels`. Without `packing`, each record is a row of the stored width.
    """

    packing: Packing | None = None

    def _listing(self, context: Context) -> Listing:
        files = find_shards(context.files, self.path)
        return Listing(context, functools.partial(BertDocuments, files), sum(file.size for file in files))

    def _open(self, context: Context, packing: PackingKeys | None) -> Rows:
        stored = self._listing(context).open()
        stored.size_cache_for(selection := self._select(stored, context))
        documents, selection = self._choose(stored, selection, context)
        with keys_of_run(self.packing is None):
            keys = self._packing(stored, packing, context)
            return _BertRows(documents, selection, keys, context, is_packed=bool(self.packing or packing))

    def _artifacts(
        self, context: Context, packing: PackingKeys | None, lengths: StageLengths
    ) -> list[Artifact]:
        artifacts = self._artifacts_of(self._listing(context))
        keys = functools.partial(self._packing, packing=packing, context=context)
        return artifacts.of_records() + artifacts.of_plans(keys, lengths, are_the_runs=self.packing is None)

    def _packing(self, stored: BertDocuments, packing: PackingKeys | None, context: Context) -> PackingKeys:
        """The keys in force. `packing` is the run's."""
        own, width = self.packing or Packing(), stored.width
        if not (packing or own.length or width):
            raise ConfigError(
                f"packing: the shards of source {context.name!r} have rows of any length, so this key is "
                "required. For example: packing: {method: none, length: 512}"
            )
        packing = own._over(packing or Packing(length=own.length or width, method="none"))
        if packing.method == "concat":
            raise ConfigError(
                f"packing.method: concat would cut the sentence pairs of source {context.name!r} anywhere. "
                "Use best_fit with max_segments, or none."
            )
        return packing


class _BertRows(PackedRows):
    def __init__(
        self, documents: Documents, selection: Selection, keys: PackingKeys, context: Context, is_packed: bool
    ) -> None:
        plan, pad_id = make_plan(documents, selection, keys, context), keys.pad_id or 0
        plan.load()
        if keys.method == "none" and isinstance(documents, BertDocuments):
            writer: Writer = WholeRecordWriter(plan, pad_id, documents)
        else:
            writer = Writer(plan, pad_id) if is_packed else RecordRowWriter(plan, pad_id)
        super().__init__(plan, writer, keys)

    def at_length(self, length: int) -> Rows:
        keys = dataclasses.replace(self.keys, length=length)
        return _BertRows(self.documents, self.plan.selection, keys, self.context, is_packed=True)
