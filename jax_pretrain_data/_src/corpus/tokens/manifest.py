"""The manifest of a source of tokens: each shard's summary, and the top level of the length index.

Building it is what tokenises the files. The length index is built in parts, each of which covers a run of
shards and depends on nothing else, so that any machine can build one.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import groups, running_total
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.corpus.bad_records import LOGGED
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.length_index import LengthIndex, PageWriter, load_index, page_size
from jax_pretrain_data._src.corpus.listing import BYTES_A_RECORD, FileHashes, ForEachShard, Listing
from jax_pretrain_data._src.corpus.manifest import (
    distinct_settings,
    hash_files,
    open_manifest,
    read_whole,
    refuse_copies,
)
from jax_pretrain_data._src.corpus.shards import Location, files_key
from jax_pretrain_data._src.corpus.tokens.cached import CachedTokens, TokensArtifact, tokenising
from jax_pretrain_data._src.corpus.tokens.ranges import IndexedTokens
from jax_pretrain_data._src.corpus.tokens.shards import ShardSummary, TokenLayout, TokenShard
from jax_pretrain_data._src.derived import Artifact, BuildId, Entry, EntryWriter, Part
from jax_pretrain_data._src.storage.file import digest

_RECORDS_READ_AT_ONCE = 1 << 22
_INDEX_BYTES_A_RECORD = 12  # of Megatron's index


class SourceSummary(NamedTuple):
    """What the manifest says of a source as a whole."""

    lengths: LengthIndex
    identity: str
    cache_key: str
    content_hash: str | None = None


def open_token_shards(shards: Sequence[TokenShard], context: Context) -> SourceSummary:
    """Gives each shard its `summary`, and reports the bad records."""
    files = [file for shard in shards for file in shard.files]
    build = functools.partial(_build, shards, context)
    whole = read_whole(shards, context)
    manifest = open_manifest("token shards", distinct_settings(shards), files, build, context, whole)
    notes, table = manifest.notes, manifest.array("summaries")
    layouts = [TokenLayout(*map(_hashable, layout)) for layout in notes["layouts"]]
    versions = manifest.array("versions").astype(str).tolist()
    for shard, (layout, *counts, content, size), version in zip(
        shards, table.tolist(), versions, strict=True
    ):
        build_id = BuildId(content, size, version) if content else None
        shard.summary = ShardSummary(layouts[layout], *counts)._replace(build=build_id)
    record_counts, lengths_at, bad_counts = table.T[1:4]  # Its columns are those of `ShardSummary`.
    first_bad = [
        (Location(own_file or shards[shard].file.path, record, line), problem)
        for shard, own_file, record, line, problem in notes["bad"]
    ]
    every_bad = (bad for shard in shards if shard.summary.bad_count for bad in shard.bad_records())
    count = int(bad_counts.sum())
    context.bad_records.report_list(
        notes["cache_key"], count, first_bad, every_bad, are_all_bad=count == record_counts.sum()
    )
    index = load_index(manifest, record_counts, lengths_at, shards, context.files)
    content_hash = digest(notes["content"], shares) if (shares := notes.get("shares")) else notes["content"]
    return SourceSummary(index, notes["identity"], notes["cache_key"], content_hash)


def list_tokens(shards: Sequence[TokenShard], opener: Callable[[Context], Any], context: Context) -> Listing:
    size = sum(shard.file.size for shard in shards)
    return Listing(context, opener, size, functools.partial(token_artifacts, shards, context))


def token_artifacts(shards: Sequence[TokenShard], context: Context) -> list[Artifact]:
    """What the manifest of these shards is built from."""
    artifacts: list[Artifact] = [FileHashes(shards, context)]
    if cached := [shard for shard in shards if isinstance(shard, CachedTokens)]:  # All are, or none.
        artifacts.append(TokensArtifact(cached, context))
    if any(isinstance(shard, IndexedTokens) for shard in shards):

        def ranges(number: int) -> Entry | None:
            return shard.ranges_entry() if isinstance(shard := shards[number], IndexedTokens) else None

        artifacts.append(ForEachShard("token ranges", shards, ranges, context))

    def index_entry(first_and_page: tuple[int, int]) -> Entry:
        first, page = first_and_page
        describe_each(shards[first : first + LIMITS.shards_per_index_part], context)
        return _index_entry(shards, first, page, context)

    def index_parts() -> list[Part]:
        describe_each(shards, context)
        return _index_parts(shards)

    records = sum(shard.file.size for shard in shards) // BYTES_A_RECORD
    return [*artifacts, Artifact("length index", index_entry, index_parts, _INDEX_BYTES_A_RECORD * records)]


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def describe_each(shards: Sequence[TokenShard], context: Context) -> None:
    """Gives each shard its `summary` without a manifest. This is where files are tokenised."""
    hash_files(read_whole(shards, context), context)
    context.files.map(lambda shard: shard.look_ahead(), shards)
    unbuilt = [shard.bytes_to_read if shard.entry and not shard.entry.is_open else 0 for shard in shards]
    if context.encoder and any(unbuilt):
        context.encoder.expect(sum(unbuilt))
    with tokenising(context, sum(unbuilt)) as report:
        for shard, done in zip(shards, itertools.accumulate(unbuilt), strict=True):
            shard.summary = shard.describe()
            report(done)
            if shard.summary.bad_count and not context.bad_records.mask:
                context.bad_records.refuse_unless_masked(
                    *next(iter(shard.bad_records())),
                    are_all_bad=shard.summary.bad_count == shard.summary.record_count,
                )


def _build(shards: Sequence[TokenShard], context: Context, writer: EntryWriter) -> dict[str, Any]:
    describe_each(shards, context)
    layouts = {
        layout: number
        for number, layout in enumerate(dict.fromkeys(shard.summary.layout for shard in shards))
    }
    refuse_copies(
        (shard.file.path, files_key(shard) if shard.is_partial else shard.content_key)
        for shard in shards
        if shard.summary.record_count
    )
    builds = [shard.summary.build or BuildId(0) for shard in shards]
    rows = [
        (layouts[shard.summary.layout], *shard.summary[1:-1], *build[:2])
        for shard, build in zip(shards, builds, strict=True)
    ]
    writer.add("summaries", np.array(rows, np.int64))
    writer.add("versions", np.array([build.version for build in builds], "S"))
    parts = _index_parts(shards)
    pages = PageWriter(writer, page_size(sum(shard.summary.record_count for shard in shards)))
    with progress(f"Indexing source {context.name!r}", len(parts)) as report:
        for number, part in enumerate(parts, 1):
            first, page = part.argument
            pages.add_written(_index_entry(shards, first, page, context))
            report(number)
    return pages.notes | {
        "layouts": list(layouts),
        "identity": digest([shard.identity for shard in shards]),
        "cache_key": digest(_keys(shards)),
        # A file of which only a share is read is not hashed, so its tokens must show an edit to a state.
        "shares": [shard.entry.notes.get("of_share") for shard in shards if shard.is_partial and shard.entry],
        "bad": list(itertools.islice(_bad_records(shards), LOGGED)),
    }


def _bad_records(shards: Sequence[TokenShard]) -> Iterator[list[Any]]:
    for number, shard in enumerate(shards):
        for location, problem in shard.bad_records():
            yield [
                number,
                shard.has_a_file_a_record and location.file,
                location.record,
                location.line,
                problem,
            ]


def _keys(shards: Sequence[TokenShard]) -> list[Any]:
    """What data derived from these shards is stored under."""
    return [[shard.cache_key, shard.summary.build and shard.summary.build.content_hash] for shard in shards]


def _index_parts(shards: Sequence[TokenShard]) -> list[Part]:
    """A part names its first shard and the size of a page, which a worker would need every shard to find."""
    counts = [shard.summary.record_count for shard in shards]
    page = page_size(sum(counts))
    return [
        Part((first, page), _INDEX_BYTES_A_RECORD * sum(counts[first : first + LIMITS.shards_per_index_part]))
        for first in range(0, len(shards), LIMITS.shards_per_index_part)
    ]


def _index_entry(shards: Sequence[TokenShard], first: int, page: int, context: Context) -> Entry:
    some = shards[first : first + LIMITS.shards_per_index_part]
    build = functools.partial(_write_index, some, page, context)
    return context.cache.entry("index", [_keys(some), page], build, of=f"source {context.name!r}")


def _write_index(
    shards: Sequence[TokenShard], page: int, context: Context, writer: EntryWriter
) -> dict[str, Any]:
    def fetch(shard: TokenShard) -> Iterable[np.ndarray]:
        # Small indexes are read at once, so that their requests overlap. A large one streams.
        return (
            list(shard.lengths()) if shard.summary.record_count <= _RECORDS_READ_AT_ONCE else shard.lengths()
        )

    pages = PageWriter(writer, page)
    rounds = running_total([shard.summary.record_count for shard in shards])[:-1] // _RECORDS_READ_AT_ONCE
    for _, numbers in groups(rounds):
        some = [shards[number] for number in numbers]
        for shard, chunks in zip(some, context.files.map(fetch, some), strict=True):
            pages.add_file(shard.file.path, shard.summary.record_count, chunks)
    return pages.notes
