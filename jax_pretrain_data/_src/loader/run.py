"""A run: its sources opened and its steps scheduled. It is the same on every host and mesh.

A source that has no weight in the last stage is *retired*, and may fail to open. It then gets a stand-in, and
its error is raised only by a step that needs it.
"""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from jax_pretrain_data._src.core.checks import Checks
from jax_pretrain_data._src.core.errors import ConfigError, DataError, keys_of, logger, prefixed
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.core.random import make_key
from jax_pretrain_data._src.core.spec import Batch
from jax_pretrain_data._src.corpus.bad_records import BadRecords
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.derived import Artifact, NotBuilt, only_reading, open_cache
from jax_pretrain_data._src.loader.budgets import check_max_epochs, check_restarts, warn_if_max_length_is_idle
from jax_pretrain_data._src.loader.fingerprint import Fingerprint
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.order.schedule import BatchShape, Period, Schedule
from jax_pretrain_data._src.order.shuffle import Geometry, geometry_of
from jax_pretrain_data._src.order.stream import Balance, Stream
from jax_pretrain_data._src.order.weights import groups_in_use
from jax_pretrain_data._src.packing.rows import IdleRows, Picks, Rows, Span
from jax_pretrain_data._src.sources.raw_columns import segment_columns
from jax_pretrain_data._src.sources.source import list_artifacts, open_rows, with_any_rows
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.locations import place_of
from jax_pretrain_data._src.storage.overlap import map_overlapping
from jax_pretrain_data._src.storage.settings import default_cache_dir
from jax_pretrain_data._src.transforms.base import BatchTransform, MapTransform, RandomMapTransform

Opened = TypeVar("Opened")


class NothingToValidate(ConfigError):
    """No source of a validation set has a row."""


def run_context(settings: Settings, asked: set[str] | None = None) -> Context:
    """What all the sources of a run share. `asked` is as in `Cache`."""
    cache_dir = str(settings.cache_dir or default_cache_dir())
    files = FileSystem(settings.storage, cache_dir)
    cache = open_cache(files, cache_dir, settings.cache, asked).with_checks(Checks(settings.allow))
    declared = [item for item in settings.transforms if isinstance(item, BatchTransform)]
    return Context(
        seed=settings.seed,
        shuffle=settings.shuffle,
        vocab_size=settings.vocab_size,
        holdout=settings.holdout,
        shrink_to=settings.shrink_to,
        is_validation=settings.is_validation,
        reading=settings.reading,
        cache=cache,
        bad_records=BadRecords(mask=settings.bad_records == "mask"),
        in_loader=True,
        objective=next((item.objective for item in declared if item.objective), None),
        raw_columns=frozenset(name for item in declared for name in item.raw_columns),
        segment_columns=segment_columns(declared, settings.reading),
        shows_all_columns=not all(
            isinstance(item, MapTransform | RandomMapTransform) for item in settings.transforms
        ),
        all_columns_raw=bool(settings.transforms) and not isinstance(settings.transforms[0], BatchTransform),
    ).with_tokenizer(settings.tokenizer)


def open_source(settings: Settings, shared: Context, name: str) -> list[Rows]:
    """A source's rows at each length that it is drawn at. They share its documents."""
    context = dataclasses.replace(shared, name=name)
    with progress(f"Opening source {name!r}"), keys_of(f"sources.{name}"):
        versions = [open_rows(settings.sources[name], context, settings.first_packing(name))]
    warn_if_max_length_is_idle(versions[0])
    for length in settings.lengths[name] if settings.changes_length else ():
        if length and length != versions[0].spec.length:
            with settings.naming_length(length):
                versions.append(with_any_rows(versions[0].at_length(length)))
    return versions


def source_artifacts(settings: Settings, shared: Context, name: str) -> list[Artifact]:
    """The derived data that `open_source` needs, in the order in which to build it. No data is read yet."""
    context, packing = dataclasses.replace(shared, name=name), settings.first_packing(name)
    lengths = {
        length: functools.partial(settings.naming_length, length)
        for length in (settings.lengths[name] if settings.changes_length else ())
        if length and not (packing and length == packing.length)
    }
    naming_source = functools.partial(keys_of, f"sources.{name}")
    with progress(f"Listing source {name!r}"), naming_source():
        artifacts = list_artifacts(settings.sources[name], context, packing, lengths)
    return [artifact.within(naming_source) for artifact in artifacts]


def _open_each(open_one: Callable[[str], Opened], names: Sequence[str]) -> list[Opened]:
    """Sources in buckets open at once. A build takes every core, so only this thread does one."""
    caller = threading.current_thread()

    def open_if_built(name: str) -> Opened | None:
        if threading.current_thread() is caller:
            return open_one(name)
        with contextlib.suppress(NotBuilt), only_reading():
            return open_one(name)
        return None

    opened = map_overlapping(open_if_built, names)
    return [open_one(name) if result is None else result for name, result in zip(names, opened, strict=True)]


class Run:
    """Making one opens the sources, and builds whatever the cache lacks.

    Attributes:
        sources: Each source's rows, at the length at which it joins the run.
        sources_at: Each source's rows, for every length of row.
        streams: For every length, what fills the batches.
    """

    def __init__(
        self, settings: Settings, context: Context | None = None, *, is_partial: bool = False
    ) -> None:
        """`is_partial` says that the config has further sources, which an `exclude` list may name."""
        self.settings = settings
        self.context = context or run_context(settings)
        self.names = list(settings.sources)
        opened, errors = self._open()
        self.sources = [versions[0] for versions in opened]
        if not any(map(len, self.sources)):  # Only a validation set's sources may be empty.
            raise NothingToValidate(
                "holdout: no record is held out, so there is nothing to validate on. Raise it."
            )
        if not is_partial:
            gone = [
                settings.sources[name] for name in errors if getattr(settings.sources[name], "exclude", ())
            ]
            self.context.exclude_lists.check(
                [path for source in gone for path in place_of(source).get("path", ())]
            )
        self._length = self._packing_length()
        self.sources_at = self._by_length(opened)
        self.schedule = self._schedule(settings)
        self.unopened = Unopened(errors, self.schedule, self.names)
        check_max_epochs(settings, self.schedule, self._schedule)
        if settings.changes_length:
            check_restarts(self.schedule, self.sources, self.context.checks)
        epochs = [settings.epochs and settings.epochs * int(repeat) for repeat in settings.repeats.values()]
        balance = self._balance()
        self.streams = {
            length: Stream(sources, self.schedule, epochs, balance)
            for length, sources in self.sources_at.items()
        }
        by_name = {rows.context.name: rows for rows in self.sources if rows.context.name not in errors}
        self.fingerprint = Fingerprint(settings, self.context, by_name)

    def _open(self) -> tuple[list[list[Rows]], dict[str, Exception]]:
        """Each source's rows at its lengths, and the errors of those that have stand-ins."""
        settings, context = self.settings, self.context

        def attempt(name: str) -> list[Rows] | Exception:
            try:
                return self._open_source(name)
            except (ConfigError, DataError, OSError) as error:
                if name not in settings.retired:
                    raise
                return error.with_traceback(None)

        def stand_ins(name: str, error: Exception) -> list[Rows]:
            error.add_note(f"So source {name!r} did not open, and this needs it.")
            result = "validation leaves it out" if context.is_validation else "a step that needs it will fail"
            logger.warning("Source %r did not open, so %s: %s", name, result, error)
            like = next(result[0] for result in results.values() if isinstance(result, list))
            own = dataclasses.replace(context, name=name)
            if context.is_validation:
                return [IdleRows(like, like.spec.length, own)]
            lengths = [
                length or like.spec.length for length in settings.lengths[name] if settings.changes_length
            ]
            return [_UnopenedRows(like, length, own, error) for length in lengths or [like.spec.length]]

        results = dict(zip(self.names, _open_each(attempt, self.names), strict=True))
        opened = [
            result if isinstance(result, list) else stand_ins(name, result)
            for name, result in results.items()
        ]
        return opened, {name: result for name, result in results.items() if isinstance(result, Exception)}

    def _open_source(self, name: str) -> list[Rows]:
        return open_source(self.settings, self.context, name)

    def _geometry(self, rows: Rows) -> Geometry:
        return geometry_of(rows)

    def _packing_length(self) -> int:
        """The tokens of a row before any stage changes them, or 0 if rows are not of tokens."""
        settings = self.settings
        if settings.packing and settings.changes_length:
            return settings.packing.length or 0
        length = next((rows.spec.length for rows in self.sources if rows.spec.length), 0)
        counted = [f"stages.{number}." for number, stage in enumerate(settings.stages) if stage.tokens]
        if not length and (settings.tokens or counted):
            raise ConfigError(
                f"{'' if settings.tokens else counted[0]}tokens: these rows have no length in tokens. "
                "Count steps instead, or set `packing`."
            )
        return length

    def _by_length(self, opened: list[list[Rows]]) -> dict[int, list[Rows]]:
        if not self.settings.changes_length:
            return {self._length: self.sources}
        lengths = {length or self._length for used in self.settings.lengths.values() for length in used}
        return {
            length: [
                next((rows for rows in versions if rows.spec.length == length), IdleRows(versions[0], length))
                for versions in opened
            ]
            for length in sorted(lengths)
        }

    def _schedule(self, settings: Settings) -> Schedule:
        geometries = {
            length: {rows.context.name: self._geometry(rows) for rows in sources if len(rows)}
            for length, sources in self.sources_at.items()
        }
        epochs = self._epochs()
        with prefixed(f"shrink_to: at a share of {settings.shrink_to}, " if settings.shrink_to else ""):
            return Schedule(
                settings.repeats,
                geometries,
                settings.resolved_stages,
                length=self._length,
                shuffle=settings.shuffle,
                epochs=epochs,
                steps=settings.shrunk(settings.steps),
                tokens=settings.shrunk(settings.tokens),
                remainder=settings.remainder,
            )

    def _epochs(self) -> int | None:
        """A source whose order another system has fixed is read once, unless `epochs` says otherwise."""
        fixed = [(rows.context.name, rows.own_order) for rows in self.sources if rows.own_order]
        if self.settings.epochs or not fixed:
            return self.settings.epochs
        if len(self.sources) > 1:
            name, order = fixed[0]
            raise ConfigError(
                f"sources: {name!r} has {order.name} and length, so it cannot be mixed. "
                f"Make it the only source, or {order.alternative}."
            )
        return 1

    def _balance(self) -> Balance | None:
        micro_batch = self.settings.micro_batch
        if micro_batch is None or micro_batch.balance == "none":
            return None
        for rows in self.sources:
            rows.measure()
        return Balance(micro_batch.size, micro_batch.balance, make_key(self.settings.seed, "regroup"))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy opens the sources again, from what this one has built, and checks that they are the same."""
        cache = "auto" if self.settings.cache == "rebuild" else self.settings.cache
        return Run, (dataclasses.replace(self.settings, cache=cache),), self.fingerprint.sources()

    def __setstate__(self, sources: dict[str, Any]) -> None:
        self.fingerprint.check_copy(
            {name: source for name, source in sources.items() if name not in self.unopened.errors}
        )

    def shape(self, step: int) -> BatchShape:
        """`IndexError` if there is no such step."""
        self.schedule.check(step)
        return self.schedule.period(step).shape

    def trace(self, step: int) -> list[list[Span]]:
        rows: list[list[Span]] = [[] for _ in range(self.shape(step).rows)]
        self.unopened.check_step(step)
        length = self.schedule.period(step).length
        for source, picks in self.streams[length].picks(self.streams[length].draw(step)):
            for slot, spans in zip(picks.slots, self.sources_at[length][source].trace(picks), strict=True):
                rows[slot] = spans
        return rows

    def source_metrics(self, step: int) -> dict[str, Any]:
        cursors = self.schedule.cursors_after(step)
        sources = self.sources_at[self.schedule.period(max(0, step - 1)).length]
        return {
            rows.context.name: {"rows": given, "epochs": epochs, "fill": rows.fill}
            for rows, given, epochs in zip(
                sources, cursors.given.tolist(), cursors.epochs.tolist(), strict=True
            )
        }


class _UnopenedRows(IdleRows):
    """Stands in for a source that failed to open, with the fields of one that opened."""

    def __init__(self, like: Rows, length: int | None, context: Context, error: Exception) -> None:
        super().__init__(like, length, context)
        self._error = error

    def __len__(self) -> int:
        return 2**40  # With so many rows, no source passes its `max_epochs` on account of this guess.

    @property
    def token_blocks(self) -> tuple[int, int]:
        return 1, len(self)  # Nor is this one refused for restarting its epoch.

    def read(self, picks: Picks, out: Batch) -> None:
        raise self._error.with_traceback(None)


class Unopened:
    """Which steps need the sources that failed to open, and so raise their `errors`.

    Every step of a period in which such a source has weight does, so that all hosts stop at the same step. If
    its size decides shares, all later steps do too, since nobody knows how far the other sources have got.
    """

    def __init__(self, errors: Mapping[str, Exception], schedule: Schedule, names: list[str]) -> None:
        self.errors, self._schedule = errors, schedule
        self.unknown_from: float = math.inf  # the first step whose shares an unknown size decides
        self._needed: dict[int, str] = {}  # a source, by the first step of a period
        sizing = None
        for period in schedule.periods if errors else ():
            groups = groups_in_use(period.stage.weights, names)
            shared = (name for group in groups if len(group) > 1 for name in group)
            drawn = errors.keys() & period.mixture.rule.shares  # A validation set draws from none.
            if sizing := sizing or next((name for name in shared if name in drawn), None):
                self.unknown_from = min(self.unknown_from, period.step)
            if name := sizing or self.drawn_in(period):
                self._needed[period.step] = name

    def drawn_in(self, period: Period) -> str | None:
        """One of these sources that has weight in a period."""
        return next((name for name in self.errors if name in period.mixture.rule.shares), None)

    def check_source(self, name: str) -> None:
        if name in self.errors:
            raise self.errors[name].with_traceback(None)

    def check_step(self, step: int) -> None:
        if self._needed and (name := self._needed.get(self._schedule.period(step).step)):
            self.check_source(name)

    def check_all(self) -> None:
        """For commands that describe the whole run, and so need every source."""
        for name in self.errors:
            self.check_source(name)
