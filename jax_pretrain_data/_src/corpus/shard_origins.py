"""Origins whose records have columns."""

import abc
import bisect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax_pretrain_data._src.core.counting import Parts
from jax_pretrain_data._src.corpus.cached_columns import CachedColumns
from jax_pretrain_data._src.corpus.content_hash import ContentRule
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.origins import FileOrigins, Origins
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.derived import Entry


class ColumnOrigins(Origins):
    @abc.abstractmethod
    def columns(self, shard: int, names: Sequence[str], context: Context) -> CachedColumns: ...

    @abc.abstractmethod
    def content_hashes(self, shard: int, rule: ContentRule, context: Context) -> Entry:
        """The entry whose table "hashes" has the hash of each record of a shard."""

    @abc.abstractmethod
    def records(self, shard: int) -> Iterable[Any]:
        """As they are stored. It serves to suggest a column's name."""

    def content_key(self, names: Sequence[str]) -> Any:
        """What these columns depend on, beyond the source's `cache_key`."""
        return None

    def hashes_key(self, rule: ContentRule) -> Any:
        """What the records' hashes depend on, beyond the source's `cache_key`."""
        return None


class ShardOrigins(ColumnOrigins):
    def __init__(self, shards: Sequence[Shard], parts: Parts) -> None:
        super().__init__([shard.file.path for shard in shards], parts, [shard.first for shard in shards])
        self._shards = shards

    @property
    def as_traced(self) -> Origins:
        if not any(one._has_a_file_a_record for one in self._shards):
            return self
        bounds = self.parts.bounds.tolist()

        def path_of(record: int) -> str:
            shard = bisect.bisect(bounds, record) - 1
            return self._shards[shard].locate(record - bounds[shard]).file

        return FileOrigins(self.parts.total, path_of)

    def identity(self, shard: int) -> Any:
        return self._shards[shard].identity

    def columns(self, shard: int, names: Sequence[str], context: Context) -> CachedColumns:
        return self._shards[shard]._cached_columns(names, context)

    def content_key(self, names: Sequence[str]) -> Any:
        partitions = [dict(shard._partition) for shard in self._shards]
        return partitions if any(partitions) else None

    def version(self, shard: int) -> Any:
        return self._shards[shard].cache_key

    def content_hashes(self, shard: int, rule: ContentRule, context: Context) -> Entry:
        return self._shards[shard]._content_hashes(rule, context)

    def records(self, shard: int) -> Iterable[Any]:
        own = self._shards[shard]
        return ({**own._partition, **one} if isinstance(one, Mapping) else one for one in own._records())
