"""One host's Grain graph, whose element s is its part of step s's batch.

The source, `HostSharding`, says which rows the host must build, and the nodes of `loader/nodes.py` build
them. A transform is bound to the shape of its rows, so each length of row has a `Pipeline` of its own nodes.
"""

import collections
import dataclasses
import functools
import math
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import grain
import jax
import numpy as np

from jax_pretrain_data._src.core import timing
from jax_pretrain_data._src.core.errors import ConfigError, DataError, prefixed
from jax_pretrain_data._src.core.named_classes import stored_name
from jax_pretrain_data._src.core.random import make_key
from jax_pretrain_data._src.core.spec import ROW_KEYS, Batch, Spec
from jax_pretrain_data._src.loader.hosts import Hosts
from jax_pretrain_data._src.loader.nodes import (
    DeviceProgram,
    Element,
    Node,
    PackingNode,
    PlacementNode,
    TransformNode,
)
from jax_pretrain_data._src.loader.placement import Placement
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.loader.state import Checkpoints
from jax_pretrain_data._src.order.schedule import Period, Schedule
from jax_pretrain_data._src.order.stream import Drawn
from jax_pretrain_data._src.packing.packed import LEAST_SHARE_OF_A_WINDOW
from jax_pretrain_data._src.packing.rows import Rows
from jax_pretrain_data._src.transforms import Convention, NextToken
from jax_pretrain_data._src.transforms.base import BatchTransform, Bound, TransformContext
from jax_pretrain_data._src.transforms.finish import Finish
from jax_pretrain_data._src.transforms.grain_map import GrainMap
from jax_pretrain_data._src.transforms.varlen import Varlen

# Release 1's name for `GrainMap`. Like the names of the other classes, it decides random choices.
_GRAIN_MAP_SALT = "ForeignTransform"
_STEPS_SEARCHED = 1000
_SCHEDULING = "scheduling"


class Graph:
    """Making one binds the transforms for every length, so that what does not fit shows at the start.

    Attributes:
        seconds: The time that all threads have spent in each stage, and waiting for the network and the disk.
    """

    def __init__(self, run: Run, placement: Placement) -> None:
        self.run, self.placement = run, placement
        self._pipelines: dict[int, Pipeline] = {}
        for period in run.schedule.periods:
            if not run.unopened.drawn_in(period):  # Binding may read a row.
                self.at(period.step)
        self.checkpoints, self.hosts = Checkpoints(run), Hosts(run, placement)
        nodes: list[Node] = []
        for alike in zip(*(pipeline.nodes for pipeline in self._pipelines.values()), strict=True):
            by_length = dict(zip(self._pipelines, alike, strict=True))
            nodes.append(_ByLength(run.schedule, by_length) if len(alike) > 1 else alike[0])
        stages = [timing.NETWORK, timing.DISK, _SCHEDULING, *(node.name for node in nodes)]
        self.seconds = dict.fromkeys(stages, 0.0)
        self.source = HostSharding(run, placement, self._pipelines, self.seconds)
        *building, self._placing = (_Timed(node, self.seconds) for node in nodes)
        self._on_host: grain.MapDataset[Any] = grain.MapDataset.source(self.source)
        for node in building:
            self._on_host = self._on_host.map(node)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.run, self.placement)

    def at(self, step: int) -> "Pipeline":
        """The pipeline for the length that a step has."""
        period = self.run.schedule.period(step)
        if period.length not in self._pipelines:
            with self.run.settings.naming_length(period.length):
                self._pipelines[period.length] = Pipeline(self.run, self.placement, period)
        return self._pipelines[period.length]

    @functools.cached_property
    def largest_batch_bytes(self) -> int:
        """The most host memory that this host's part of a batch takes in any stage."""
        periods = [period for period in self.run.schedule.periods if period.length in self._pipelines]
        sizes = (
            len(self.placement.rows(period.shape)) * self.at(period.step).row_bytes for period in periods
        )
        return max(sizes, default=0)

    def dataset(self) -> grain.MapDataset[Any]:
        """The whole graph. Its elements still need `finish_on_devices`."""
        return self._on_host.map(self._placing)

    def build(self, step: int) -> Element:
        """This host's rows of a step, in host memory."""
        self.run.schedule.check(step)  # Grain would wrap it round.
        return self._on_host[step]

    def place(self, built: Element) -> Element:
        return self._placing.map(built)

    def element(self, step: int) -> Element:
        return self.place(self.build(step))

    def batch(self, step: int) -> dict[str, Any]:
        return self.finish_on_devices(self.element(step))

    def batch_spec(self, step: int) -> dict[str, jax.ShapeDtypeStruct]:
        return self.at(step).batch_spec(step)

    def finish_on_devices(self, element: Element) -> dict[str, Any]:
        return self.at(element.step).finish_on_devices(element)

    def check_hosts(self) -> None:
        self.hosts.check()


class HostSharding:
    """The graph's source: for each step, the rows that this host has to build."""

    def __init__(
        self, run: Run, placement: Placement, pipelines: Mapping[int, "Pipeline"], seconds: timing.Seconds
    ) -> None:
        self._run, self._placement, self._pipelines, self._seconds = run, placement, pipelines, seconds

    def __len__(self) -> int:
        return self._run.schedule.steps or sys.maxsize

    def __getitem__(self, step: int) -> Element:
        rows = self._placement.rows(self._run.shape(step))
        self._run.unopened.check_step(step)
        length = self._run.schedule.period(step).length
        stream = self._run.streams[length]
        with timing.stage(_SCHEDULING, self._seconds):
            drawn = stream.draw(step, rows)
            if stream.costs and len(rows) < self._run.shape(step).rows:
                stream.costs.warn_if_unprepared()
            return Element(step, self._pipelines[length].packing.picks(drawn))


class _Timed(Node):
    def __init__(self, node: Node, totals: timing.Seconds) -> None:
        self.name, self._node, self._totals = node.name, node, totals

    def apply(self, step: int, value: Any) -> Any:
        with timing.stage(self.name, self._totals):
            return self._node.apply(step, value)


class _ByLength(Node):
    """Hands each step to the node for its length."""

    def __init__(self, schedule: Schedule, nodes: Mapping[int, Node]) -> None:
        self.name = next(iter(nodes.values())).name
        self._schedule, self._nodes = schedule, nodes

    def apply(self, step: int, value: Any) -> Any:
        return self._nodes[self._schedule.period(step).length].apply(step, value)


class _Listed(NamedTuple):
    """A transform as the config lists it."""

    number: int  # in the config's `transforms`
    name: str
    transform: BatchTransform
    salt: np.uint64


def _in_running_order(settings: Settings) -> list[_Listed]:
    listed: list[_Listed] = []
    seen = collections.Counter[str]()
    for number, given in enumerate(settings.transforms):
        is_declared = isinstance(given, BatchTransform)
        # Salted by kind, not place, so that adding another kind of transform changes no random choice.
        kind = stored_name(given) if is_declared else _GRAIN_MAP_SALT
        transform = given if is_declared else GrainMap(transform=given)
        if transform.objective and any(earlier.transform.objective for earlier in listed):
            raise ConfigError(
                f"transforms.{number}.kind: an earlier transform makes the targets already. "
                "Keep one of the two."
            )
        place = len(listed) - 1 if listed and listed[-1].transform._waits_for(transform) else len(listed)
        listed.insert(place, _Listed(number, type(given).__name__, transform, make_key(kind, seen[kind])))
        seen[kind] += 1
    return listed


class Pipeline:
    """The nodes for rows of one length, whose first period is `first`. Making one binds the transforms.

    The config's transforms on the host come first. Then the loader finishes the rows and adds any varlen
    fields. Last come a convention, and transforms on the devices.

    Attributes:
        spec: The fields that it delivers.
        finished_spec: The fields of `finished_rows`.
        share: How much of each batch the sources should expect this host to read.
        row_bytes: The size of a row as it is placed.
    """

    def __init__(self, run: Run, placement: Placement, first: Period) -> None:
        self._run, self._placement, self._first = run, placement, first
        sources, listed = _fuse_next_token(run.sources_at[first.length], _in_running_order(run.settings))
        stream, self.share = run.streams[first.length], len(placement.rows(first.shape)) / first.shape.rows
        if stream.costs:  # `balance` gives a host rows from every lane, so it reads all windows or none.
            self.share = float(self.share >= LEAST_SHARE_OF_A_WINDOW)
        self.packing = PackingNode(run, sources, stream, self.share, with_keys=bool(listed))
        self._transforms: list[TransformNode] = []
        self._bind_all(listed)
        self.spec = self._spec_so_far.without(ROW_KEYS)

        on_devices = [node for node in self._transforms if node.bound.on_devices and placement.sharding]
        self._on_host = [node for node in self._transforms if node not in on_devices]
        self._programs = [DeviceProgram(node, placement) for node in on_devices]
        placed = self._placed = on_devices[0].before if on_devices else self.spec
        self._placing = PlacementNode(run, placement, placed)
        self.row_bytes = sum(
            math.prod(placed.shape(name))
            * np.dtype(field.dtype).itemsize
            // (run.settings.micro_batch_size if field.per_micro_batch else 1)
            for name, field in placed.fields.items()
        )
        self.nodes: list[Node] = [self.packing, *self._on_host, self._placing]

    @property
    def _spec_so_far(self) -> Spec:
        return self._transforms[-1].bound.spec if self._transforms else self.packing.spec

    def _bind_all(self, listed: list[_Listed]) -> None:
        run, micro_batch = self._run.context, self._run.settings.micro_batch
        shared = TransformContext(
            in_loader=True,
            objective=run.objective,
            micro_batch_size=micro_batch.size if micro_batch else None,
            sequence_shards=self._placement.sequence_shards,
            threads=self._run.settings.threads,
            encoder=run.encoder,
            files=run.files,
            bad_records=run.bad_records,
            checks=run.checks,
            most_segments=functools.cache(self.packing.most_segments),
            # Transforms keep their context, and a circle would keep a dropped loader's memory.
            example=functools.partial(Pipeline._example, weakref.proxy(self)),
        )
        closing: _Listed | None = None  # the latest transform that takes finished rows
        for place, item in enumerate(listed):
            context = dataclasses.replace(
                shared,
                salt=item.salt,
                raw_columns=frozenset().union(
                    *(later.transform.raw_columns for later in listed[place + 1 :])
                ),
                first_rows=functools.partial(_first_rows, self.packing, tuple(self._transforms)),
            )
            bound = None if closing or isinstance(item.transform, Convention) else self._bind(item, context)
            if bound and not bound.on_devices:
                subject = f"transforms.{item.number}: {item.name}"
                self._add(item.name, bound, self.packing.id_checks.after(item.transform, subject))
                continue
            if closing is None:
                self._finish(shared)
            self._add(item.name, self._bind(item, context, after=closing))
            closing = item
        if closing is None:
            self._finish(shared)

    def _bind(self, item: _Listed, context: TransformContext, after: _Listed | None = None) -> Bound:
        """Only a transform on the devices can come `after` a convention, or after another such transform."""
        misplaced = after and ConfigError(
            f"transforms.{after.number}.kind: {after.name} comes once and last, since it renames fields or "
            f"runs on the devices, so transform {item.number} would not see its result. Move it."
        )
        try:
            with prefixed(f"transforms.{item.number}."):
                bound = item.transform.bind(self._spec_so_far, context)
        except ConfigError as error:
            raise misplaced or error from None
        if misplaced and not bound.on_devices:
            raise misplaced
        if after and isinstance(after.transform, Convention) and after.transform.strict:
            raise ConfigError(
                f"transforms.{after.number}.strict: it leaves out row_mask, which transform {item.number} "
                "needs. Remove one of the two."
            )
        return bound

    def _finish(self, context: TransformContext) -> None:
        self._add("finishing", Finish().bind(self._spec_so_far, context))
        self._until_finished, self.finished_spec = list(self._transforms), self._spec_so_far
        if (keys := self._run.settings.micro_batch) and keys.varlen:
            varlen = Varlen(
                size=keys.size,
                max_segments=keys.max_segments,
                max_tokens=keys.max_tokens,
                max_targets=keys.max_targets,
            )
            self._add("varlen", varlen.bind(self._spec_so_far, context))

    def _add(self, name: str, bound: Bound, check_ids: Callable[[Batch], None] | None = None) -> None:
        self._transforms.append(
            TransformNode(name, bound, self._spec_so_far, self._run.settings.micro_batch_size, check_ids)
        )

    def _example(self) -> Batch:
        """The run's first row that is not masked, after the transforms that are bound so far."""
        for step in range(self._first.step, self._first.step + _STEPS_SEARCHED):
            if (period := self._run.schedule.period(step)).length != self._first.length:
                break
            if step == self._run.schedule.steps and not self._first.step:
                break
            for row in range(period.shape.rows):
                drawn = self._run.streams[period.length].draw(step, np.array([row]))
                batch = _build(self.packing, (), step, drawn)
                if batch["row_mask"].all():
                    for node in self._transforms:
                        batch = node.map(Element(step, batch)).value | {"row_mask": np.ones(1, bool)}
                    return batch
        raise DataError("The run's first batches hold only bad records. `verify` lists them.")

    def finished_rows(self, step: int, drawn: Drawn) -> Batch:
        """Any rows, with `finished_spec`: before varlen, a convention, or anything on the devices."""
        return _build(self.packing, self._until_finished, step, drawn)

    def batch_spec(self, step: int) -> dict[str, jax.ShapeDtypeStruct]:
        return self._structs(self.spec, step)

    def placed_spec(self, step: int) -> dict[str, jax.ShapeDtypeStruct]:
        """The arrays that `finish_on_devices` takes."""
        return self._structs(self._placed, step)

    def _structs(self, spec: Spec, step: int) -> dict[str, jax.ShapeDtypeStruct]:
        shape = self._run.shape(step)
        rows, steps = self._placement.rows_delivered(shape), shape.accumulation_steps
        structs = {}
        for name, field in spec.fields.items():
            count = rows // self._run.settings.micro_batch_size if field.per_micro_batch else rows
            leading = (steps, count // steps) if steps else (count,)
            sharding = self._placement.sharding_of(spec.token_axis(name), steps)
            structs[name] = jax.ShapeDtypeStruct(
                (*leading, *spec.shape(name)), field.dtype, sharding=sharding
            )
        return structs

    def warmup_batch(self, step: int) -> dict[str, Any]:
        batch = self.packing.synthetic(len(self._placement.rows(self._run.shape(step))))
        for node in self._on_host:
            batch = node.apply_to_synthetic(batch)
        return self.finish_on_devices(self._placing.map(Element(step, batch)))

    def finish_on_devices(self, element: Element) -> dict[str, Any]:
        """Call it from the consumer's thread: hosts must launch programs in one order."""
        batch = element.value
        for program in self._programs:
            batch = program.run(batch, self._run.schedule.period(element.step).shape.accumulation_steps)
        batch.pop(ROW_KEYS, None)
        return batch


def _build(packing: PackingNode, transforms: Sequence[TransformNode], step: int, drawn: Drawn) -> Batch:
    """The rows of these draws, after these transforms."""
    element = Element(step, packing.picks(drawn))
    for node in (packing, *transforms):
        element = node.map(element)
    return element.value


def _first_rows(packing: PackingNode, transforms: Sequence[TransformNode], source: int, count: int) -> Batch:
    return _build(packing, transforms, 0, Drawn(np.full(count, source), np.arange(count)))


def _fuse_next_token(sources: list[Rows], listed: list[_Listed]) -> tuple[list[Rows], list[_Listed]]:
    """Leaves a first `next_token` to the sources if all of them can do it, which saves a pass over memory."""
    if listed and type(listed[0].transform) is NextToken:
        fused = [shifted for rows in sources if (shifted := rows.with_next_token()) is not None]
        if len(fused) == len(sources):
            return fused, listed[1:]
    return sources, listed
