"""The `holdout` key: which records are held out, by the cached hashes of their content."""

from typing import Any

import numpy as np

from jax_pretrain_data._src.corpus.content_hash import ContentRule
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.corpus.records import Collection
from jax_pretrain_data._src.corpus.shard_list import ColumnOrigins
from jax_pretrain_data._src.derived import Entry, EntryWriter
from jax_pretrain_data._src.text.columns import Columns

_RECORDS_AT_ONCE = 1024


class NoneHeldOut(Exception):
    """A source has no record to give to `Loader.validation`."""


def content_rule(stored: Collection, columns: Columns, context: Context) -> ContentRule:
    return ContentRule(columns, not isinstance(stored, Documents) or bool(context.reading.image_tokens))


def content_hashes(stored: Collection, shard: int, rule: ContentRule, context: Context) -> Entry:
    """The entry whose table "hashes" has the hash of each record of a shard."""
    origins = stored.origins
    if isinstance(origins, ColumnOrigins):
        return origins.content_hashes(shard, rule, context)

    def build(writer: EntryWriter) -> None:
        start, stop = origins.parts.bounds[shard : shard + 2].tolist()
        writer.append_to_table("hashes", np.zeros(0, np.uint64))
        for first in range(start, stop, _RECORDS_AT_ONCE):
            records = np.arange(first, min(first + _RECORDS_AT_ONCE, stop))
            writer.append_to_table("hashes", stored.record_hashes(records))

    key: list[Any] = [stored.cache_key, shard]
    return context.cache.entry("content-hashes", key, build, of=origins.paths[shard])


def are_given(hashes: np.ndarray, context: Context) -> np.ndarray:
    """Which records are on this run's side of the split: the held-out ones only in validation."""
    is_held_out = hashes < np.uint64(int((context.holdout or 0) * 2**64))
    return is_held_out == context.is_validation
