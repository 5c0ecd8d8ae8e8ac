"""Lists a source's artifacts, from its files to its plans."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from jax_pretrain_data._src.core.errors import keys_of_run
from jax_pretrain_data._src.corpus.listing import BYTES_A_RECORD, ForEachShard, Listing
from jax_pretrain_data._src.corpus.selecting.choice import Choice
from jax_pretrain_data._src.corpus.selecting.kept import BYTES_A_JUDGED_RECORD, Kept
from jax_pretrain_data._src.corpus.selecting.subset import choose
from jax_pretrain_data._src.corpus.selection import Selection
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.derived import Artifact, Entry, Part, Scope
from jax_pretrain_data._src.packing.best_fit import BestFit
from jax_pretrain_data._src.packing.keys import PackingKeys
from jax_pretrain_data._src.packing.packed import make_plan
from jax_pretrain_data._src.packing.piece_tables import PIECE_BYTES
from jax_pretrain_data._src.packing.unpacked import Unpacked

# The lengths of rows that a run's stages give a source, each with a scope that names its stage in errors.
StageLengths = Mapping[int, Scope]


class SourceArtifacts:
    """Lists one source's artifacts. It opens the source only once it is asked for parts that need that.

    Args:
        select: Given the stored records, gives the run of them that the source uses.
    """

    def __init__(self, listing: Listing, select: Callable[[Any], Selection], choice: Choice) -> None:
        self._listing, self._select, self._choice, self._context = listing, select, choice, listing.context
        self._estimated_records = listing.size // BYTES_A_RECORD

    def of_records(self) -> list[Artifact]:
        """The artifacts of the stored records, and of the keys that keep only some, such as `where`."""
        choice, context, rule = self._choice, self._context, self._listing.content_rule
        artifacts = self._listing.artifacts()
        if choice.names:
            artifacts.append(
                self._scan(
                    "columns",
                    lambda shard: shard._cached_columns(choice.names, context).entry,
                    lambda number: choice.columns(self._stored, number, context).entry,
                )
            )
        if context.holdout:
            artifacts.append(
                self._scan(
                    "record hashes",
                    lambda shard: shard._content_hashes(rule, context),
                    lambda number: choice.content_hashes(self._stored, number, context),
                )
            )
        # Whether `preprocess` drops any records shows only later.
        estimate = BYTES_A_JUDGED_RECORD * self._estimated_records if choice.has_keys(context) else 0
        kept_records = Artifact(
            "kept records",
            lambda number: self._kept.part_entry(number) if self._kept else None,
            lambda: self._kept.listed_parts() if self._kept else (),
            estimate,
        )
        artifacts.append(kept_records)
        if choice.has_keys(context):
            artifacts.append(Artifact("selection", lambda _: self._kept.entry if self._kept else None))
        return artifacts

    def of_plans(
        self, keys: Callable[[Any], PackingKeys], lengths: StageLengths, *, are_the_runs: bool
    ) -> list[Artifact]:
        """The plan and its table of pieces, at each length of rows.

        Args:
            keys: Given the stored documents, gives the packing keys with which the source starts.
            are_the_runs: Whether those keys were written for the run, which errors then name.
        """
        first = self._of_plan("", lambda: keys(self._stored))
        artifacts = [artifact.within(functools.partial(keys_of_run, are_the_runs)) for artifact in first]
        for length, naming in lengths.items():
            later = self._of_plan(f" of rows of {length}", functools.partial(self._at_length, keys, length))
            artifacts += [artifact.within(naming).within(keys_of_run) for artifact in later]
        return artifacts

    def _at_length(self, keys: Callable[[Any], PackingKeys], length: int) -> PackingKeys:
        return dataclasses.replace(keys(self._stored), length=length)

    def _of_plan(self, suffix: str, keys: Callable[[], PackingKeys]) -> list[Artifact]:
        @functools.cache
        def plan() -> BestFit | Unpacked:
            made = make_plan(*self._chosen, keys(), self._context)
            assert isinstance(made, BestFit | Unpacked), "concat has no plan to store"
            return made

        pieces = Artifact(
            f"pieces{suffix}",
            lambda number: parts.entry(number) if (parts := plan().parts) else None,
            lambda: parts.listed() if (parts := plan().parts) else (),
            PIECE_BYTES * self._estimated_records,
        )
        return [pieces, Artifact(f"plan{suffix}", lambda _: plan().entry)]

    def _scan(
        self, name: str, of_shard: Callable[[Shard], Entry], of_stored: Callable[[int], Entry]
    ) -> Artifact:
        """An artifact with a part for each shard that holds selected records."""

        def selected() -> dict[int, range]:
            return dict(self._stored.origins.overlapping(self._selection.records))

        def scanned(number: int) -> Entry:
            self._listing.before_scan(number)
            return of_shard(self._listing.shards[number])

        if self._listing.shards:
            return ForEachShard(name, self._listing.shards, scanned, self._context, selected)
        return Artifact(
            name,
            of_stored,
            lambda: [Part(shard, BYTES_A_RECORD * len(records)) for shard, records in selected().items()],
            self._listing.size,
        )

    @functools.cached_property
    def _stored(self) -> Any:
        return self._listing.open()

    @functools.cached_property
    def _selection(self) -> Selection:
        return self._select(self._stored)

    @functools.cached_property
    def _kept(self) -> Kept | None:
        if not self._choice.applies_to(self._stored, self._context):
            return None
        return Kept(self._stored, self._selection.records, self._choice, self._context)

    @functools.cached_property
    def _chosen(self) -> tuple[Any, Selection]:
        """`exclude` moves no row, so plans do without it."""
        return choose(self._stored, self._selection, self._choice, None, self._context)
