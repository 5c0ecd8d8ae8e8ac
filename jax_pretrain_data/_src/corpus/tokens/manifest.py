"""The manifest of a source of tokens: the facts of each shard, and the top level of the length index."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import groups, running_total
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.corpus.bad_records import LOGGED
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.length_index import LengthIndex
from jax_pretrain_data._src.corpus.listing import BYTES_A_RECORD, FileHashes, ForEachShard, Listing
from jax_pretrain_data._src.corpus.manifest import hash_files, open_manifest, read_whole, refuse_copies
from jax_pretrain_data._src.corpus.page_tables import PageWriter, load_index, page_size
from jax_pretrain_data._src.corpus.records import Location
from jax_pretrain_data._src.corpus.shards import distinct_settings
from jax_pretrain_data._src.corpus.tokens.cached import CachedTokens, TokensArtifact
from jax_pretrain_data._src.corpus.tokens.ranges import IndexedTokens
from jax_pretrain_data._src.corpus.tokens.shards import Facts, Form, TokenShard
from jax_pretrain_data._src.derived import Artifact, BuildId, Entry, EntryWriter, Part
from jax_pretrain_data._src.storage.file import digest

_SHARDS_A_SUMMARY = 256  # Summaries depend on nothing but their own shards, so any machine can build one.
_RECORDS_READ_AT_ONCE = 1 << 22
_INDEX_BYTES_A_RECORD = 12  # of Megatron's index


class Described(NamedTuple):
    lengths: LengthIndex
    identity: str
    cache_key: str
    content_hash: str | None = None


def open_token_shards(shards: Sequence[TokenShard], context: Context) -> Described:
    """Gives each shard its `facts`, and reports the bad records."""
    files = [file for shard in shards for file in shard.files]
    build = functools.partial(_build, shards, context)
    whole = read_whole(shards, context)
    manifest = open_manifest("tokens", distinct_settings(shards), files, build, context, whole)
    notes, table = manifest.notes, manifest.array("facts")
    forms = [Form(*map(_hashable, form)) for form in notes["forms"]]
    versions = manifest.array("versions").astype(str).tolist()
    for shard, (form, *counts, content, size), version in zip(shards, table.tolist(), versions, strict=True):
        build_id = BuildId(content, size, version) if content else None
        shard.facts = Facts(forms[form], *counts)._replace(build=build_id)
    record_counts, lengths_at, bad_counts = table.T[1:4]  # Its columns are those of `Facts`.
    first_bad = [
        (Location(shards[shard].file.path, record, line), problem)
        for shard, record, line, problem in notes["bad"]
    ]
    every_bad = (bad for shard in shards if shard.facts.bad_count for bad in shard.bad_records())
    count = int(bad_counts.sum())
    context.bad_records.report_list(
        notes["cache_key"], count, first_bad, every_bad, are_all_bad=count == record_counts.sum()
    )
    index = load_index(manifest, record_counts, lengths_at, shards, context.files)
    return Described(index, notes["identity"], notes["cache_key"], notes["content"])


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
            return shards[number].ranges_entry() if isinstance(shards[number], IndexedTokens) else None

        artifacts.append(ForEachShard("token ranges", shards, ranges, context))

    def summary(first_and_page: tuple[int, int]) -> Entry:
        first, page = first_and_page
        describe_each(shards[first : first + _SHARDS_A_SUMMARY], context)
        return _summary(shards, first, page, context)

    def summary_parts() -> list[Part]:
        describe_each(shards, context)
        return _summary_parts(shards)

    records = sum(shard.file.size for shard in shards) // BYTES_A_RECORD
    return [*artifacts, Artifact("length index", summary, summary_parts, _INDEX_BYTES_A_RECORD * records)]


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def describe_each(shards: Sequence[TokenShard], context: Context) -> None:
    """Gives each shard its `facts` without a manifest. This is where files are tokenised."""
    hash_files(read_whole(shards, context), context)
    context.files.map(lambda shard: shard.look_ahead(), shards)
    if context.encoder and (unbuilt := [shard for shard in shards if shard.is_unbuilt]):
        context.encoder.expect(sum(shard.file.size for shard in unbuilt))
    for shard in shards:
        shard.facts = shard.describe()
        if shard.facts.bad_count and not context.bad_records.mask:
            context.bad_records.refuse_unless_masked(
                *next(iter(shard.bad_records())),
                are_all_bad=shard.facts.bad_count == shard.facts.record_count,
            )


def _build(shards: Sequence[TokenShard], context: Context, writer: EntryWriter) -> dict[str, Any]:
    describe_each(shards, context)
    forms = {form: number for number, form in enumerate(dict.fromkeys(shard.facts.form for shard in shards))}
    refuse_copies((shard.file.path, shard.content_key) for shard in shards if shard.facts.record_count)
    builds = [shard.facts.build or BuildId(0) for shard in shards]
    rows = [
        (forms[one.facts.form], *one.facts[1:-1], *build[:2])
        for one, build in zip(shards, builds, strict=True)
    ]
    writer.add("facts", np.array(rows, np.int64))
    writer.add("versions", np.array([build.version for build in builds], "S"))
    parts = _summary_parts(shards)
    pages = PageWriter(writer, page_size(sum(shard.facts.record_count for shard in shards)))
    with progress(f"Indexing source {context.name!r}", len(parts)) as report:
        for number, part in enumerate(parts, 1):
            first, page = part.argument
            pages.add_written(_summary(shards, first, page, context))
            report(number)
    return pages.notes | {
        "forms": list(forms),
        "identity": digest([shard.identity for shard in shards]),
        "cache_key": digest(_keys(shards)),
        "bad": list(itertools.islice(_bad_records(shards), LOGGED)),
    }


def _bad_records(shards: Sequence[TokenShard]) -> Iterator[list[Any]]:
    for number, shard in enumerate(shards):
        for location, problem in shard.bad_records():
            yield [number, location.record, location.line, problem]


def _keys(shards: Sequence[TokenShard]) -> list[Any]:
    """What data derived from these shards is stored under."""
    return [[shard.cache_key, shard.facts.build and shard.facts.build.content_hash] for shard in shards]


def _summary_parts(shards: Sequence[TokenShard]) -> list[Part]:
    """Each names its first shard and the size of a page, which a worker would need every shard to find."""
    counts = [shard.facts.record_count for shard in shards]
    page = page_size(sum(counts))
    return [
        Part((first, page), _INDEX_BYTES_A_RECORD * sum(counts[first : first + _SHARDS_A_SUMMARY]))
        for first in range(0, len(shards), _SHARDS_A_SUMMARY)
    ]


def _summary(shards: Sequence[TokenShard], first: int, page: int, context: Context) -> Entry:
    some = shards[first : first + _SHARDS_A_SUMMARY]
    build = functools.partial(_summarise, some, page, context)
    return context.cache.entry("index", [_keys(some), page], build, of=f"source {context.name!r}")


def _summarise(
    shards: Sequence[TokenShard], page: int, context: Context, writer: EntryWriter
) -> dict[str, Any]:
    def fetch(shard: TokenShard) -> Iterable[np.ndarray]:
        # Small indexes are read at once, so that their requests overlap. A large one streams.
        return list(shard.lengths()) if shard.facts.record_count <= _RECORDS_READ_AT_ONCE else shard.lengths()

    pages = PageWriter(writer, page)
    rounds = running_total([shard.facts.record_count for shard in shards])[:-1] // _RECORDS_READ_AT_ONCE
    for _, numbers in groups(rounds):
        some = [shards[number] for number in numbers]
        for shard, chunks in zip(some, context.files.map(fetch, some), strict=True):
            pages.add_file(shard.file.path, shard.facts.record_count, chunks)
    return pages.notes
