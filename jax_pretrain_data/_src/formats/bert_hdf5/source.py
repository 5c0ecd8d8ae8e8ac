"""The keys of `bert_hdf5`."""

import dataclasses
import functools
from typing import Any

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.listing import Listing
from jax_pretrain_data._src.corpus.selection import Selection
from jax_pretrain_data._src.formats.bert_hdf5.documents import (
    BertDocuments,
)
from jax_pretrain_data._src.formats.bert_hdf5.files import find_shards
from jax_pretrain_data._src.sources.keys import Packing
from jax_pretrain_data._src.sources.source import FileSource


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

    def _select(self, stored: Any, context: Context) -> Selection:
        stored.size_cache_for(selection := super()._select(stored, context))
        return selection

    def _packing(self, run: Packing | None, context: Context) -> Packing:
        own = self.packing or Packing()
        keys = own._over(run) if run else dataclasses.replace(own, method=own.method or "none")
        if keys.method == "concat":
            raise ConfigError(
                f"packing.method: concat would cut the sentence pairs of source {context.name!r} anywhere. "
                "Use best_fit with max_segments, or none."
            )
        return keys

    def _row_length(self, stored: BertDocuments, context: Context) -> int:
        if not stored.width:
            raise ConfigError(
                f"packing: the shards of source {context.name!r} have rows of any length, so this key is "
                "required. For example: packing: {method: none, length: 512}"
            )
        return stored.width
