"""The keys that sources share, and how a source is opened.

Each base adds the keys that its kind of source can follow:

    Source        any rows, even those that another system has cut and ordered
    RecordSource  numbered records, of which keys such as `where` keep some
    FileSource    records in files

`RecordSource._open` is the whole way from files to rows.
"""

import abc
import contextlib
import dataclasses
import fractions
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, cast

import numpy as np
import pydantic

from jax_pretrain_data._src.core.checks import Check, parse_allow
from jax_pretrain_data._src.core.errors import (
    BadContent,
    ConfigError,
    DataError,
    keys_of_run,
    quoted,
    run_error,
)
from jax_pretrain_data._src.core.named_classes import stored_name
from jax_pretrain_data._src.core.options import (
    LOCATION,
    NOT_IN_STATE,
    OPAQUE,
    Count,
    Fraction,
    Options,
    Paths,
    Positive,
    Share,
    Size,
)
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.corpus.exclude import Given, parse_exclude
from jax_pretrain_data._src.corpus.listing import BYTES_A_RECORD, Listing
from jax_pretrain_data._src.corpus.python import PythonDocuments, PythonRecords
from jax_pretrain_data._src.corpus.records import Collection, Records
from jax_pretrain_data._src.corpus.selecting import conditions
from jax_pretrain_data._src.corpus.selecting.filters import Filters, Lengths, NoneHeldOut, content_rule
from jax_pretrain_data._src.corpus.selecting.subset import subset_of
from jax_pretrain_data._src.corpus.selection import Selection
from jax_pretrain_data._src.derived import Artifact, Cache, open_cache
from jax_pretrain_data._src.packing.keys import PackingKeys
from jax_pretrain_data._src.packing.packed import make_plan, pack
from jax_pretrain_data._src.packing.plain import PlainRows
from jax_pretrain_data._src.packing.plan import Plan
from jax_pretrain_data._src.packing.rows import IdleRows, Rows
from jax_pretrain_data._src.sources.opening import (
    MaybePacking,
    Opening,
    StageLengths,
    plan_artifacts,
    shuffle_artifacts,
    subset_artifacts,
)
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.locations import locations, place_of
from jax_pretrain_data._src.storage.settings import Storage, check_endpoint

_Times = Annotated[float, pydantic.Field(gt=0, le=10**6)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source(Options, abc.ABC):
    """Settings that name data. On its own it is also a Grain source, which opens on first use.

    Attributes:
        repeat: Upsamples a source that has no weight of its own. With `epochs`, a whole number.
        max_epochs: A run that would read the source more often is refused at the start. Skipped rows count.
        allow: Checks to let pass for this source, besides the run's.
        storage: Replaces the run's `storage`.
        cache_dir: Replaces the run's `cache_dir`.
    """

    storage: Storage | None = dataclasses.field(default=None, repr=False, metadata=LOCATION)
    cache_dir: str | os.PathLike[str] | None = dataclasses.field(default=None, metadata=LOCATION)
    repeat: _Times | None = dataclasses.field(default=None, metadata=NOT_IN_STATE)
    max_epochs: _Times | None = dataclasses.field(default=None, metadata=NOT_IN_STATE)
    allow: tuple[Check, ...] = dataclasses.field(default=(), metadata=NOT_IN_STATE | OPAQUE)

    _can_shrink: ClassVar[bool] = False  # whether it follows the run's `shrink_to`

    def _validate(self) -> None:
        object.__setattr__(self, "allow", parse_allow(self.allow))

    @abc.abstractmethod
    def _open(self, context: Context, packing: MaybePacking) -> Opening:
        """Lists the source's files, and reads no data. `packing` is the run's."""

    def _own_context(self, context: Context) -> Context:
        """The run's context, with this source's keys in force."""
        allowed = (*context.checks.of_source, *self.allow)
        checks = dataclasses.replace(context.checks, of_source=allowed, source=context.name)
        return dataclasses.replace(
            context, place=self._place(), cache=self._own_cache(context).with_checks(checks)
        )

    def _own_cache(self, context: Context) -> Cache:
        if self.storage is None and self.cache_dir is None:
            return context.cache
        folder = str(self.cache_dir or context.cache.folder)
        if self.storage and isinstance(self.storage.endpoint, str):
            check_endpoint(self.storage, [*locations([self]), folder])
        files = FileSystem(self.storage or context.files.options, folder, context.files.traffic)
        return open_cache(files, folder, context.cache.mode, context.cache.asked)

    def _place(self) -> list[Any]:
        """JSON values for the keys that say which files it reads. Its manifest is stored under them."""
        return [type(self).__name__, place_of(self)]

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecordSource(Source):
    """A source of numbered records, of which it may keep only some.

    Attributes:
        holdout: Replaces the run's `holdout`; 0 for none.
        sample: `[start, stop]`: a share of the records, by a hash of file content and record number. A start
            above 0 needs `allow: [split_by_place]`.
        where: Columns, dotted if nested, mapped to conditions: a value, a list, `{min, max}`, `{not: ...}` or
            `{absent: true}`. A null meets only the last.
        lengths: `{min, max}`: keeps records with so many tokens, inclusive. It needs `packing`.
        exclude: A list or JSON Lines file of `{file, record}` to blank. No row moves.
    """

    # A state holds the share that is in force, whether the run or the source gave it.
    holdout: Share | None = dataclasses.field(default=None, metadata=NOT_IN_STATE)
    sample: tuple[Fraction, Fraction] | None = None
    where: Mapping[str, Any] | None = dataclasses.field(default=None, metadata=OPAQUE)
    lengths: Lengths | None = None
    exclude: str | os.PathLike[str] | Sequence[Mapping[str, Any]] | None = dataclasses.field(
        default=None, repr=False, metadata=LOCATION | OPAQUE
    )

    _records_can_move: ClassVar[bool] = True  # whether an edit can give a record another number
    _can_shrink: ClassVar[bool] = True

    def _validate(self) -> None:
        super()._validate()
        _check_interval("sample", self.sample)
        if (where := self.where) is not None:
            if not isinstance(where, Mapping) or not all(name and isinstance(name, str) for name in where):
                raise ConfigError(
                    f"where: got {quoted(where)}, but it must map the names of columns to conditions. "
                    "For example: where: {score: {min: 3}}"
                )
            object.__setattr__(self, "where", conditions.plain(where) or None)
            self._filters()  # It refuses malformed conditions.
        if self.exclude is not None:
            object.__setattr__(self, "exclude", parse_exclude(self.exclude))

    def _open(self, context: Context, packing: MaybePacking) -> Opening:
        """Files -> shards -> records or documents -> subset -> plan -> rows. Each step runs when needed."""
        has_own_keys = getattr(self, "packing", None) is not None
        naming_keys = functools.partial(keys_of_run, not has_own_keys)
        with naming_keys():
            if keys := self._packing(packing, context):
                keys._check_shuffling(context, has_window=self._has_window)
        listing = self._packed_listing(context) if keys else self._listing(context)
        self._check_sample(context)
        stored = functools.cache(listing.open)
        selection = functools.cache(lambda: self._select(stored(), context))
        subset = functools.cache(lambda excludes: self._subset(stored(), selection(), context, excludes))

        def keys_at(length: int | None) -> PackingKeys:
            assert keys
            length = length or keys.length or self._row_length(stored(), context)
            return dataclasses.replace(keys, length=length)

        def plan(length: int | None = None) -> Plan:
            return make_plan(*subset(False), keys_at(length), context)  # `exclude` moves no row.

        def rows() -> Rows:
            records, used = subset(True)
            if keys:
                with naming_keys():
                    return pack(
                        records, used, keys_at(None), context, is_packed=has_own_keys or bool(packing)
                    )
            if not isinstance(records, Records):
                raise packing_required(context)
            return PlainRows(records, used, context)

        def artifacts(lengths: StageLengths) -> list[Artifact]:
            listed = listing.artifacts() + subset_artifacts(listing, stored, selection, self._filters())
            if keys and keys.shuffle_documents:  # They serve every length.
                listed += [artifact.within(naming_keys) for artifact in shuffle_artifacts(listing, plan)]
            elif keys and keys.method != "concat":  # Its plan is arithmetic.
                listed += [artifact.within(naming_keys) for artifact in plan_artifacts(listing, plan)]
                for length, naming_stage in lengths.items():
                    later = plan_artifacts(listing, functools.partial(plan, length), f" of rows of {length}")
                    listed += [artifact.within(naming_stage).within(keys_of_run) for artifact in later]
            return listed

        return Opening(rows, artifacts)

    @abc.abstractmethod
    def _listing(self, context: Context) -> Listing:
        """Lists the files. The listing opens their records as they are stored."""

    def _packed_listing(self, context: Context) -> Listing:
        """Lists the files under `packing`. The listing opens documents."""
        return self._listing(context)

    def _packing(self, run: MaybePacking, context: Context) -> MaybePacking:
        """The packing keys in force, or None if each record's columns are a row's fields."""
        return None

    def _row_length(self, stored: Any, context: Context) -> int:
        """The length of rows where `_packing` gives none, for a format that stores whole rows."""
        raise packing_required(context)

    def _select(self, stored: Collection, context: Context) -> Selection:
        return Selection(range(len(stored)))

    @property
    def _has_window(self) -> bool:
        """Whether its keys ask for a shuffle within windows."""
        return False

    def _filters(self) -> Filters:
        return Filters(self.sample, self.where, self.lengths, getattr(self, "columns", None))

    def _subset(
        self, stored: Any, selection: Selection, context: Context, excludes: bool
    ) -> tuple[Any, Selection]:
        """What the keys leave of the selection: records of records, and documents of documents."""
        exclude = cast(Given | None, self.exclude) if excludes else None
        check = self._read_check(stored, context)
        return subset_of(stored, selection, self._filters(), exclude, context, check)

    def _read_check(self, stored: Any, context: Context) -> Any:
        """A check of each record that is read, for data that may change unseen after it was selected."""

    def _own_context(self, context: Context) -> Context:
        context = super()._own_context(context)
        holdout = context.holdout if self.holdout is None else self.holdout
        return dataclasses.replace(context, holdout=holdout, scans_records=bool(holdout or self.where))

    def _check_sample(self, context: Context) -> None:
        if self.sample and self.sample[0] > 0 and self._records_can_move:
            context.checks.report(
                "split_by_place",
                f"`sample: {list(self.sample)}` splits records by their place, so any edit of a file draws "
                "the split again, and copies of a text fall on both sides. For a new run, use `holdout`. A "
                "model that was trained on the other share must keep `sample`, or it would be tested on its "
                "training data.",
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileSource(RecordSource):
    """Files of records. As a Grain source it gives each record as a dict.

    Attributes:
        path: A file, folder, glob or `.list` file, or a list of these: local, `gs://`, `s3://`, `az://` or
            `hf://`.
        records: `[start, stop]`: only these records, clipped at the end. Later files are not tokenised.
        fraction: The same, as shares of the record count, rounded down.
        shuffle_window: Records shuffled at once, where random reads are slow. By default all, unless the
            files can only be decoded in blocks.
        shuffle_lanes: Divides that window into lanes, each feeding a fixed slice of the batch.
    """

    path: Paths = dataclasses.field(metadata=LOCATION)
    records: tuple[Count, Count] | None = None
    fraction: tuple[Fraction, Fraction] | None = None
    shuffle_window: Positive | None = None
    shuffle_lanes: Size = 1

    def _validate(self) -> None:
        super()._validate()
        if self.records and self.fraction:
            raise ConfigError("records: it selects records as `fraction` does. Keep one of the two.")
        _check_interval("records", self.records)
        _check_interval("fraction", self.fraction)

    def _select(self, stored: Collection, context: Context) -> Selection:
        if not (selected := range(len(stored))):
            raise DataError(f"{self.path}: source {context.name!r} is empty. Give it records, or remove it.")
        if self.records:
            selected = selected[self.records[0] : self.records[1]]
        elif self.fraction:
            # In decimal, as written, so that 0.29 of 100 is 29.
            start, stop = (int(fractions.Fraction(str(share)) * len(selected)) for share in self.fraction)
            selected = selected[start:stop]
        if not selected:
            key = "records" if self.records else "fraction"
            raise ConfigError(
                f"{key}: {list(getattr(self, key))} selects none of the {len(stored):,} records of "
                f"source {context.name!r}. Widen it."
            )
        window = self.shuffle_window or stored.default_window
        if window is None and self.shuffle_lanes > 1:
            window = len(selected)
        return Selection(selected, window, self.shuffle_lanes)

    @property
    def _has_window(self) -> bool:
        return self.shuffle_window is not None or self.shuffle_lanes > 1

    @functools.cached_property
    def _standalone(self) -> tuple[Records | Documents, range]:
        context = self._own_context(Context())
        if self.exclude:
            raise ConfigError(
                "exclude: it blanks a record within its row, and a source on its own gives whole records. "
                "Read it with a Loader, or with Packing.rows."
            )
        with context.checks.active():
            stored = self._listing(context).open()
            self._check_sample(context)
            subset, selection = self._subset(stored, self._select(stored, context), context, excludes=False)
        return subset, selection.records

    def __len__(self) -> int:
        return len(self._standalone[1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        subset, selected = self._standalone
        number = np.array([selected[index]])
        if isinstance(subset, Records):
            (record,) = subset.read(number)
            if isinstance(record, BadContent):
                raise DataError(f"{subset.locate(selected[index])}: {record}")
            return dict(record)
        tokens = subset.read(subset.whole(number))
        columns = {"input_ids": tokens.ids.astype(np.int32)}
        columns |= {} if tokens.labels is None else {"labels": tokens.labels.copy()}
        columns |= {name: values.copy() for name, values in tokens.per_token.items()}
        return columns | {name: values[0] for name, values in tokens.per_piece.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Python(RecordSource):
    """A Python object, wrapped so that it can take keys such as `where`.

    Attributes:
        source: Any object with `__len__` and `__getitem__`.
    """

    source: Any = dataclasses.field(metadata=OPAQUE | NOT_IN_STATE, repr=False)

    def _validate(self) -> None:
        super()._validate()
        if not is_indexable(self.source):
            raise ConfigError(
                f"source: got {quoted(self.source)}, but it must be an object with __len__ and __getitem__."
            )

    def _options_in_state(self, rows: Rows) -> dict[str, Any]:
        return self._fingerprint()

    def _packing(self, run: MaybePacking, context: Context) -> MaybePacking:
        return run

    def _records(self, context: Context) -> PythonRecords:
        if not len(records := PythonRecords(self.source, context.name, context.reading)):
            raise DataError(f"Source {context.name!r} is empty. Give it records, or remove it.")
        return records

    def _listing(self, context: Context) -> Listing:
        return Listing(context, self._records, BYTES_A_RECORD * len(self.source), inputs=None)

    def _packed_listing(self, context: Context) -> Listing:
        listing = self._listing(context)
        return dataclasses.replace(listing, opener=lambda own: PythonDocuments(self._records(own), own))

    def _read_check(self, stored: Any, context: Context) -> Any:
        records = stored._records if isinstance(stored, PythonDocuments) else stored
        return records.check_of(self._filters().where, content_rule(stored, None, context), context)


def open_rows(source: Any, context: Context, packing: MaybePacking) -> Rows:
    """The rows of a `Source`, or of any object with `__len__` and `__getitem__`. `packing` is the run's."""
    if not context.is_validation:
        return with_any_rows(_opening(source, context, packing).rows())
    with contextlib.suppress(NoneHeldOut):
        if len(rows := _opening(source, context, packing).rows()):
            return rows
    # A source with nothing held out keeps its place, so that `source_ids` and the fields are as in training.
    rows = _opening(source, dataclasses.replace(context, is_validation=False), packing).rows()
    return IdleRows(rows, rows.spec.length)


def list_artifacts(
    source: Any, context: Context, packing: MaybePacking, lengths: StageLengths
) -> list[Artifact]:
    """The derived data that `open_rows` needs, in the order in which to build it."""
    holdout = getattr(source, "holdout", None) if isinstance(source, Source) else None
    if context.is_validation and not (context.holdout if holdout is None else holdout):
        return []
    return _opening(source, context, packing).artifacts(lengths)


def _opening(source: Any, context: Context, packing: MaybePacking) -> Opening:
    if not isinstance(source, Source):  # It has no keys of its own, so errors are about the run's.
        return Python(source=source)._open(context, packing).within(context.checks.active).within(keys_of_run)
    if context.shrink_to and not source._can_shrink:
        raise run_error(
            f"shrink_to: source {context.name!r} has another system's rows, of which no share can be taken. "
            "Remove it, or read the corpora with `format: megatron`."
        )
    context = source._own_context(context)
    with context.checks.active():
        return source._open(context, packing).within(context.checks.active)


def with_any_rows(rows: Rows) -> Rows:
    if not len(rows):
        raise DataError(
            f"Source {rows.context.name!r} gives no rows: its records are all empty, masked or dropped. "
            "Check the data and packing.overlong, or remove the source."
        )
    return rows


def is_indexable(source: Any) -> bool:
    is_text = isinstance(source, str | bytes)
    return not is_text and hasattr(source, "__len__") and hasattr(source, "__getitem__")


def packing_required(context: Context) -> ConfigError:
    return run_error(
        f"packing: source {context.name!r} holds sequences of any length, so this key is required. "
        "For example: packing: {method: concat, length: 2048}"
    )


def _check_interval(key: str, interval: tuple[float, float] | None) -> None:
    if interval and interval[0] >= interval[1]:
        raise ConfigError(f"{key}: {list(interval)} selects nothing. Give [start, stop], start first.")
