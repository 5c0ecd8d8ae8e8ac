"""The manifest of a source of tokens: the facts of each shard, and the top level of the length index."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.counting import groups, running_total
from jax_pretrain_data._src.data.bad_records import LOGGED
from jax_pretrain_data._src.data.context import Context
from jax_pretrain_data._src.data.copies import refuse_copies
from jax_pretrain_data._src.data.file_hashes import hash_files, read_whole
from jax_pretrain_data._src.data.length_index import LengthIndex
from jax_pretrain_data._src.data.manifest import open_manifest
from jax_pretrain_data._src.data.page_tables import PageWriter, load_index, page_size
from jax_pretrain_data._src.data.records import Location
from jax_pretrain_data._src.data.shards import distinct_settings
from jax_pretrain_data._src.data.tokens.job import TokenJob
from jax_pretrain_data._src.data.tokens.ranges import IndexedTokens
from jax_pretrain_data._src.data.tokens.shards import Facts, Form, TokenShard
from jax_pretrain_data._src.data.work import Call, EntryJob
from jax_pretrain_data._src.progress import progress
from jax_pretrain_data._src.storage.cache import BuildId, Entry, EntryWriter
from jax_pretrain_data._src.storage.file import digest

_SHARDS_A_SUMMARY = 256  # Summaries depend on nothing but their own shards, so any machine can build one.
_RECORDS_READ_AT_ONCE = 1 << 22
_BYTES_A_RECORD = 12  # of Megatron's index


class Described(NamedTuple):
    lengths: LengthIndex
    identity: str
    cache_key: str
    content_hash: str | None = None


def open_token_shards(shards: Sequence[TokenShard], context: Context) -> Described:
    """Gives each shard its `facts`, and reports the bad records."""
    files = [file for shard in shards for file in shard.files]
    summary_job = EntryJob(
        context.work, context.name, "index", functools.partial(_summary_afresh, shards, context)
    )
    range_job = EntryJob(context.work, context.name, "ranges", lambda n: _ranges_entry(shards[n], context))
    build = functools.partial(_build, shards, context, range_job, TokenJob(shards, context), summary_job)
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


def _ranges_entry(shard: TokenShard, context: Context) -> Entry:
    hash_files(read_whole([shard], context), context)
    return shard.ranges_entry()


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def describe_each(shards: Sequence[TokenShard], context: Context, job: TokenJob | None = None) -> None:
    """Gives each shard its `facts` without a manifest. This is where files are tokenised."""
    hash_files(read_whole(shards, context), context)
    context.files.map(lambda shard: shard.look_ahead(), shards)
    if job:
        job.share()
    for shard in shards:
        shard.facts = shard.describe()
        if shard.facts.bad_count and not context.bad_records.mask:
            context.bad_records.refuse_unless_masked(
                *next(iter(shard.bad_records())),
                are_all_bad=shard.facts.bad_count == shard.facts.record_count,
            )


def _build(
    shards: Sequence[TokenShard],
    context: Context,
    range_job: EntryJob,
    token_job: TokenJob,
    summary_job: EntryJob,
    writer: EntryWriter,
) -> dict[str, Any]:
    indexed = [(number, shard) for number, shard in enumerate(shards) if isinstance(shard, IndexedTokens)]
    range_job.share([(Call(number, shard.file.size), shard.ranges_entry()) for number, shard in indexed])
    describe_each(shards, context, token_job)
    forms = {form: number for number, form in enumerate(dict.fromkeys(shard.facts.form for shard in shards))}
    refuse_copies((shard.file.path, shard.content_key) for shard in shards if shard.facts.record_count)
    builds = [shard.facts.build or BuildId(0) for shard in shards]
    rows = [
        (forms[one.facts.form], *one.facts[1:-1], *build[:2])
        for one, build in zip(shards, builds, strict=True)
    ]
    writer.add("facts", np.array(rows, np.int64))
    writer.add("versions", np.array([build.version for build in builds], "S"))
    records = sum(shard.facts.record_count for shard in shards)

    page, summaries = page_size(records), []
    for first in range(0, len(shards), _SHARDS_A_SUMMARY):
        some = shards[first : first + _SHARDS_A_SUMMARY]
        call = Call((first, page), _BYTES_A_RECORD * sum(shard.facts.record_count for shard in some))
        summaries.append((call, _summary(some, page, context)))
    summary_job.share(summaries)
    pages = PageWriter(writer, page)
    with progress(f"Indexing source {context.name!r}", len(summaries)) as report:
        for number, (_, entry) in enumerate(summaries, 1):
            pages.add_written(entry)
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


def _summary(shards: Sequence[TokenShard], page: int, context: Context) -> Entry:
    key = [_keys(shards), page]
    build = functools.partial(_summarise, shards, page, context)
    return context.cache.entry("index", key, build, of=f"source {context.name!r}")


def _summary_afresh(shards: Sequence[TokenShard], context: Context, first_and_page: tuple[int, int]) -> Entry:
    """For a worker, which knows nothing of the shards yet."""
    first, page = first_and_page
    some = shards[first : first + _SHARDS_A_SUMMARY]
    describe_each(some, context)
    return _summary(some, page, context)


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
