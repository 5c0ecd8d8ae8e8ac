"""What is known of a source once its files are listed, and before any is read."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax_pretrain_data._src.corpus.content_hash import ContentRule
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.manifest import hash_files, needs_pass, read_whole
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.derived import Artifact, Entry, Part, other_data
from jax_pretrain_data._src.storage.file_kinds import refuse_pointer

BYTES_A_RECORD = 1024  # a guess, for estimates
_HASHING_SPEED_UP = 16  # over tokenising as many bytes


@dataclasses.dataclass(frozen=True)
class Listing:
    """A source's stored records or documents, not opened yet. A loader opens it, and `prepare` lists it.

    Attributes:
        opener: Opens the records, and builds whatever the cache lacks of them.
        size: Of the source's files, in bytes.
        inputs: Lists the artifacts that the source's manifest is built from. None if it has no manifest.
        shards: Those whose columns can be scanned without opening the whole source.
        before_scan: Readies one of `shards` for that, given its number.
        content_rule: By which `holdout` hashes the records of `shards`.
    """

    context: Context
    opener: Callable[[Context], Any]
    size: int
    inputs: Callable[[], list[Artifact]] | None = list
    shards: Sequence[Shard] = ()
    before_scan: Callable[[int], None] = lambda number: None
    content_rule: ContentRule = dataclasses.field(default_factory=ContentRule)

    def open(self) -> Any:
        return self.opener(self.context)

    def artifacts(self) -> list[Artifact]:
        """The last is the manifest, which never counts as built: each `prepare` writes it again."""

        def renew(_: None) -> None:
            self.opener(dataclasses.replace(self.context, cache=self.context.cache.rebuilding("manifest")))

        return [*self.inputs(), Artifact("manifest", renew)] if self.inputs else []


class ForEachShard(Artifact):
    """An artifact whose part n needs only shard n, so that `prepare --shard` can build any share of it.

    Args:
        wanted: The numbers of the shards that the run reads, if that may not be all.
    """

    def __init__(
        self,
        name: str,
        shards: Sequence[Shard],
        entry: Callable[[int], Entry | None],
        context: Context,
        wanted: Callable[[], Iterable[int]] | None = None,
    ) -> None:
        def hashed_entry(number: int) -> Entry | None:
            if number >= len(shards):
                raise other_data(f"source {context.name!r}")
            hash_files(read_whole([shards[number]], context), context)  # Keys hold the hashes.
            return entry(number)

        self._shards, self._context = shards, context
        self.every_part = [Part(number, self._size(shard)) for number, shard in enumerate(shards)]
        super().__init__(
            name,
            hashed_entry,
            lambda: [self.every_part[number] for number in wanted()] if wanted else self.every_part,
            estimate=sum(part.size for part in self.every_part),
        )

    def _size(self, shard: Shard) -> int:
        return shard.bytes_to_read

    def _build(self, parts: Sequence[Part]) -> int:
        # These builds mostly wait for reads.
        return sum(self._context.files.map(super()._build, [[part] for part in parts]))


class FileHashes(ForEachShard):
    """The first artifact of a source of shards. It also refuses files that only point to the data."""

    def __init__(self, shards: Sequence[Shard], context: Context) -> None:
        def refuse_pointers(number: int) -> None:
            context.files.map(refuse_pointer, shards[number].files)

        super().__init__("file hashes", shards, refuse_pointers, context)

    def _size(self, shard: Shard) -> int:
        hashed = filter(needs_pass, read_whole([shard], self._context))
        return sum(file.size for file in hashed) // _HASHING_SPEED_UP
