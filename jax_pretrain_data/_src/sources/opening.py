"""`Opening`: a source whose files are listed and not yet read, and the artifacts of its steps.

A loader asks an opening for its rows, which builds whatever the cache lacks on the way. `prepare` first asks
for its artifacts, so that it can estimate them and share them out. Both go through the same lazy steps
(`RecordSource._open` in `sources/source.py`), so they cannot disagree.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

from jax_pretrain_data._src.corpus.listing import BYTES_A_RECORD, ForEachShard, Listing
from jax_pretrain_data._src.corpus.selecting.filters import Filters
from jax_pretrain_data._src.corpus.selecting.table import BYTES_A_JUDGED_RECORD, SubsetParts
from jax_pretrain_data._src.corpus.selection import Selection
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.derived import Artifact, Entry, Part, Scope
from jax_pretrain_data._src.packing.keys import PackingKeys
from jax_pretrain_data._src.packing.piece_kernels import PIECE_BYTES
from jax_pretrain_data._src.packing.pieces import PiecePlan
from jax_pretrain_data._src.packing.plan import Plan
from jax_pretrain_data._src.packing.rows import Rows
from jax_pretrain_data._src.packing.shuffled import ShuffledConcat
from jax_pretrain_data._src.packing.shuffled_table import DOCUMENT_BYTES

# The row lengths that a run's stages give a source, each with a scope that names its stage in errors.
StageLengths = Mapping[int, Scope]
# The packing keys of a run or a source, or None where records are not packed.
MaybePacking = PackingKeys | None


class Opening(NamedTuple):
    """A source's rows, and the artifacts that they need, in the order in which to build those."""

    rows: Callable[[], Rows]
    artifacts: Callable[[StageLengths], list[Artifact]]

    def within(self, scope: Scope) -> "Opening":
        """Has all the work run in a context manager, such as one that names the source in errors."""

        def rows() -> Rows:
            with scope():
                return self.rows()

        def artifacts(lengths: StageLengths) -> list[Artifact]:
            with scope():
                return [artifact.within(scope) for artifact in self.artifacts(lengths)]

        return Opening(rows, artifacts)


def subset_artifacts(
    listing: Listing, stored: Callable[[], Any], selection: Callable[[], Selection], filters: Filters
) -> list[Artifact]:
    """The artifacts of the keys that keep only some records, such as `where`."""
    context = listing.context

    def selected() -> dict[int, range]:
        return dict(stored().shard_list.overlapping(selection().records))

    def scan(name: str, of_shard: Callable[[Shard], Entry], of_stored: Callable[..., Entry]) -> Artifact:
        """An artifact with a part for each shard that holds selected records."""

        def scanned(number: int) -> Entry:
            listing.before_scan(number)
            return of_shard(listing.shards[number])

        if listing.shards:
            return ForEachShard(name, listing.shards, scanned, context, selected)
        return Artifact(
            name,
            lambda number: of_stored(stored(), number, context),
            lambda: [Part(shard, BYTES_A_RECORD * len(records)) for shard, records in selected().items()],
            listing.size,
        )

    @functools.cache
    def kept() -> SubsetParts | None:
        applies = filters.applies_to(stored(), context)
        return SubsetParts(stored(), selection().records, filters, context) if applies else None

    def columns(shard: Shard) -> Entry:
        return shard.cached_columns(filters.names, context.cache).entry

    def hashes(shard: Shard) -> Entry:
        return shard.content_hashes(listing.content_rule, context.cache)

    artifacts = []
    if filters.names:
        artifacts.append(scan("columns", columns, lambda *given: filters.columns(*given).entry))
    if context.holdout:
        artifacts.append(scan("record hashes", hashes, filters.content_hashes))
    has_keys = filters.has_keys(context)  # Whether `preprocess` drops any records shows only later.
    parts = Artifact(
        "kept records",
        lambda number: table.part_entry(number) if (table := kept()) else None,
        lambda: table.listed_parts() if (table := kept()) else (),
        BYTES_A_JUDGED_RECORD * (listing.size // BYTES_A_RECORD) if has_keys else 0,
    )
    summary = Artifact("selection", lambda _: table.entry if (table := kept()) else None)
    return [*artifacts, parts, summary] if has_keys else [*artifacts, parts]


def plan_artifacts(listing: Listing, plan: Callable[[], Plan], suffix: str = "") -> list[Artifact]:
    """The artifacts of a `best_fit` or `none` plan: its table of pieces, and then the plan itself."""
    made = cast(Callable[[], PiecePlan], functools.cache(plan))
    pieces = Artifact(
        f"pieces{suffix}",
        lambda number: made().part_entry(number),
        lambda: made().listed_parts(),
        PIECE_BYTES * (listing.size // BYTES_A_RECORD),
    )
    return [pieces, Artifact(f"plan{suffix}", lambda _: made().entry)]


def shuffle_artifacts(listing: Listing, plan: Callable[[], Plan]) -> list[Artifact]:
    """The artifacts of `shuffle_documents`: the two passes that build its table, and then their summary."""
    table = functools.cache(lambda: cast(ShuffledConcat, plan()).stored)
    parts = (lambda: table().listed_parts()), DOCUMENT_BYTES * (listing.size // BYTES_A_RECORD)
    return [
        Artifact("dealt documents", lambda number: table().deal_entry(number), *parts),
        Artifact("shuffled documents", lambda number: table().part_entry(number), *parts),
        Artifact("document order", lambda _: table().entry),
    ]
