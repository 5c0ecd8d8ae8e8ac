"""The base of every source, and how any source, ours or a Python object, becomes rows."""

import abc
import contextlib
import dataclasses
import functools
import os
from typing import Annotated, Any

import pydantic

from jax_pretrain_data._src.core.checks import Check, parse_allow
from jax_pretrain_data._src.core.errors import DataError, keys_of_run
from jax_pretrain_data._src.core.named_classes import stored_name
from jax_pretrain_data._src.core.options import LOCATION, NOT_IN_STATE, OPAQUE, Options
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.exclude_lists import Given
from jax_pretrain_data._src.corpus.listing import BYTES_A_RECORD, Listing
from jax_pretrain_data._src.corpus.python import PythonDocuments, PythonRecords
from jax_pretrain_data._src.corpus.selecting.choice import Choice
from jax_pretrain_data._src.corpus.selecting.holdout import NoneHeldOut, content_rule
from jax_pretrain_data._src.corpus.selecting.subset import choose
from jax_pretrain_data._src.corpus.selection import Selection
from jax_pretrain_data._src.derived import Artifact, open_cache
from jax_pretrain_data._src.packing.artifacts import SourceArtifacts, StageLengths
from jax_pretrain_data._src.packing.keys import PackingKeys
from jax_pretrain_data._src.packing.packed import pack
from jax_pretrain_data._src.packing.plain import PlainRows
from jax_pretrain_data._src.packing.rows import IdleRows, Rows
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.paths.locations import locations, place_of
from jax_pretrain_data._src.storage.remote.endpoints import check_endpoint
from jax_pretrain_data._src.storage.settings import Storage

_Times = Annotated[float, pydantic.Field(gt=0, le=10**6)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source(Options, abc.ABC):
    """Settings that name data. On its own it is also a Grain source, which opens on first use.

    Attributes:
        storage: How its files are read when it is used on its own. In a run, it replaces the run's.
        cache_dir: Likewise, where derived data is kept.
        repeat: Multiplies its size wherever a run's shares follow from sizes.
        max_epochs: A run that would read it more often is refused at the start.
        allow: Names of checks that are not to refuse it, besides those that the run allows.
    """

    storage: Storage | None = dataclasses.field(default=None, repr=False, metadata=LOCATION)
    cache_dir: str | os.PathLike[str] | None = dataclasses.field(default=None, metadata=LOCATION)
    repeat: _Times | None = dataclasses.field(default=None, metadata=NOT_IN_STATE)
    max_epochs: _Times | None = dataclasses.field(default=None, metadata=NOT_IN_STATE)
    allow: tuple[Check, ...] = dataclasses.field(default=(), metadata=NOT_IN_STATE | OPAQUE)

    def _validate(self) -> None:
        object.__setattr__(self, "allow", parse_allow(self.allow))

    def _place(self) -> list[Any]:
        """JSON values for the keys that say which files it reads. Its manifest is stored under them."""
        return [type(self).__name__, place_of(self)]

    def _own_context(self, context: Context) -> Context:
        allowed = (*context.checks.of_source, *self.allow)
        checks = dataclasses.replace(context.checks, of_source=allowed, source=context.name)
        context = dataclasses.replace(context, place=self._place(), cache=context.cache.with_checks(checks))
        if self.storage is None and self.cache_dir is None:
            return context
        folder = str(self.cache_dir or context.cache.folder)
        if self.storage and isinstance(self.storage.endpoint, str):
            check_endpoint(self.storage, [*locations([self]), folder])
        files = FileSystem(self.storage or context.files.options, folder, context.files.traffic)
        cache = open_cache(files, folder, context.cache.mode).with_checks(checks)
        cache.seed = context.cache if context.is_exporting else None
        return dataclasses.replace(context, cache=cache)

    @abc.abstractmethod
    def _open(self, context: Context, packing: PackingKeys | None) -> Rows:
        """`packing` is the run's."""

    @abc.abstractmethod
    def _artifacts(
        self, context: Context, packing: PackingKeys | None, lengths: StageLengths
    ) -> list[Artifact]:
        """The derived data that `_open` needs, in the order in which to build it. No data is read yet."""

    def _options_in_state(self, rows: Rows) -> dict[str, Any]:
        return {"format": stored_name(self)} | self._fingerprint()

    @functools.cached_property
    def _rows(self) -> Rows:
        context = Context()
        rows = open_rows(self, context, None)
        context.exclude_lists.check()
        return rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._rows.row(index)

    def __bool__(self) -> bool:
        return True  # Python would otherwise open the data to ask for its length.


def open_rows(source: Any, context: Context, packing: PackingKeys | None) -> Rows:
    if not context.is_validation:
        return with_any_rows(_open(source, context, packing))
    with contextlib.suppress(NoneHeldOut):
        if len(rows := _open(source, context, packing)):
            return rows
    # It keeps its place, so that `source_ids` and the fields are those of training.
    rows = _open(source, dataclasses.replace(context, is_validation=False), packing)
    return IdleRows(rows, rows.spec.length)


def _open(source: Any, context: Context, packing: PackingKeys | None) -> Rows:
    if not isinstance(source, Source):
        with keys_of_run(), context.checks.active():
            return open_object(source, Choice(), None, context, packing)
    context = source._own_context(context)
    with context.checks.active():
        return source._open(context, packing)


def list_artifacts(
    source: Any, context: Context, packing: PackingKeys | None, lengths: StageLengths
) -> list[Artifact]:
    """The derived data that `open_rows` needs, in the order in which to build it."""
    if isinstance(source, Source):
        context = source._own_context(context)
        with context.checks.active():
            artifacts = source._artifacts(context, packing, lengths)
    else:
        artifacts = [
            one.within(keys_of_run) for one in object_artifacts(source, Choice(), context, packing, lengths)
        ]
    if context.is_validation and not context.holdout:  # It has no record to give.
        return []
    return [artifact.within(context.checks.active) for artifact in artifacts]


def with_any_rows(rows: Rows) -> Rows:
    if not len(rows):
        raise DataError(
            f"Source {rows.context.name!r} gives no rows: its records are all empty, masked or dropped. "
            "Check the data and packing.overlong, or remove the source."
        )
    return rows


def is_indexable(source: Any) -> bool:
    return (
        not isinstance(source, str | bytes) and hasattr(source, "__len__") and hasattr(source, "__getitem__")
    )


def open_object(
    source: Any, choice: Choice, exclude: Given | None, context: Context, packing: PackingKeys | None
) -> Rows:
    """The rows of any object with `__len__` and `__getitem__`."""
    records, stored = _stored_in(source, context, packing)
    check = records.origins.check_of(choice.where, content_rule(stored, None, context), context)
    chosen, selection = choose(stored, Selection(range(len(records))), choice, exclude, context, check)
    if packing is None:
        return PlainRows(chosen, selection, context)
    with keys_of_run():
        return pack(chosen, selection, packing, context)


def object_artifacts(
    source: Any, choice: Choice, context: Context, packing: PackingKeys | None, lengths: StageLengths
) -> list[Artifact]:
    """The derived data that `open_object` needs."""
    size = BYTES_A_RECORD * len(source)
    listing = Listing(context, lambda own: _stored_in(source, own, packing)[1], size, inputs=None)
    artifacts = SourceArtifacts(listing, lambda stored: Selection(range(len(stored))), choice)
    if packing is None or packing.method == "concat":
        return artifacts.of_records()
    return artifacts.of_records() + artifacts.of_plans(lambda _: packing, lengths, are_the_runs=True)


def _stored_in(
    source: Any, context: Context, packing: PackingKeys | None
) -> tuple[PythonRecords, PythonRecords | PythonDocuments]:
    records = PythonRecords(source, context.name, context.reading)
    if not len(records):
        raise DataError(f"Source {context.name!r} is empty. Give it records, or remove it.")
    return records, records if packing is None else PythonDocuments(records, context)
