"""The nodes for rows of one length: packing, one for each transform, and placement."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError, DataError, prefixed
from jax_pretrain_data._src.core.spec import ROW_KEYS, Batch, Spec
from jax_pretrain_data._src.loader.devices import DeviceProgram
from jax_pretrain_data._src.loader.nodes import (
    Element,
    HostPicks,
    Node,
    PackingNode,
    PlacementNode,
    TransformNode,
)
from jax_pretrain_data._src.loader.placement import Placement
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.loader.running_order import Listed, in_running_order
from jax_pretrain_data._src.order.schedule import Period
from jax_pretrain_data._src.order.stream import Drawn
from jax_pretrain_data._src.transforms import Convention, NextToken
from jax_pretrain_data._src.transforms.base import Bound, TransformContext
from jax_pretrain_data._src.transforms.finish import Finish
from jax_pretrain_data._src.transforms.varlen import Varlen

_STEPS_SEARCHED = 1000


class Pipeline:
    """Making one binds the transforms. `spec` is that of the rows that it delivers."""

    def __init__(self, run: Run, placement: Placement, first: Period) -> None:
        """`first` is the first period with its length."""
        self.run, self.placement, self._first = run, placement, first
        listed = in_running_order(run.settings)
        self.packing, listed = _packing_node(run, first.length, listed)
        self.packing.set_host_share(len(placement.rows(first.shape)) / first.shape.rows)
        self._transforms: list[TransformNode] = []
        self._bind_all(listed)

        on_host, on_devices = self._transforms, list[TransformNode]()
        if placement.has_devices:
            on_host = [node for node in self._transforms if not node.bound.on_devices]
            on_devices = [node for node in self._transforms if node.bound.on_devices]
        self._on_host, self._programs = on_host, [DeviceProgram(node, placement) for node in on_devices]
        self.spec = self._spec_so_far.without(ROW_KEYS)
        self._placing = PlacementNode(run, placement, on_devices[0].before if on_devices else self.spec)
        self.nodes: list[Node] = [self.packing, *on_host, self._placing]

    @property
    def _spec_so_far(self) -> Spec:
        return self._transforms[-1].bound.spec if self._transforms else self.packing.spec

    def _bind_all(self, listed: list[Listed]) -> None:
        run, micro_batch = self.run.context, self.run.settings.micro_batch
        shared = TransformContext(
            in_loader=True,
            objective=run.objective,
            micro_batch_size=micro_batch.size if micro_batch else None,
            sequence_shards=self.placement.sequence_shards,
            encoder=run.encoder,
            files=run.files,
            bad_records=run.bad_records,
            checks=run.checks,
            # Transforms keep their context, and a circle would keep a dropped loader's memory.
            example=functools.partial(Pipeline._example, weakref.proxy(self)),
        )
        closing: Listed | None = None  # the latest transform that takes finished rows
        for place, one in enumerate(listed):
            raw_columns = frozenset(
                name for later in listed[place + 1 :] for name in later.transform.raw_columns
            )
            first_rows = functools.partial(_first_rows, self.packing, tuple(self._transforms))
            context = dataclasses.replace(
                shared, salt=one.salt, raw_columns=raw_columns, first_rows=first_rows
            )
            bound = None if closing or isinstance(one.transform, Convention) else self._bind(one, context)
            if bound and not bound.on_devices:
                self._add(one.name, bound, self.packing.id_checks.after(one))
                continue
            if closing is None:
                self._finish(shared)
            self._add(one.name, self._bind(one, context, after=closing))
            closing = one
        if closing is None:
            self._finish(shared)

    def _bind(self, one: Listed, context: TransformContext, after: Listed | None = None) -> Bound:
        """Only a transform on the devices can come `after` a convention, or after another such transform."""
        misplaced = after and ConfigError(
            f"transforms.{after.number}.kind: {after.name} comes once and last, since it renames fields or "
            f"runs on the devices, so transform {one.number} would not see its result. Move it."
        )
        try:
            with prefixed(f"transforms.{one.number}."):
                bound = one.transform.bind(self._spec_so_far, context)
        except ConfigError as error:
            raise misplaced or error from None
        if misplaced and not bound.on_devices:
            raise misplaced
        if after and isinstance(after.transform, Convention) and after.transform.strict:
            raise ConfigError(
                f"transforms.{after.number}.strict: it leaves out row_mask, which transform {one.number} "
                "needs. Remove one of the two."
            )
        return bound

    def _finish(self, context: TransformContext) -> None:
        self._add("finishing", Finish().bind(self._spec_so_far, context))
        self._until_finished, self.finished_spec = list(self._transforms), self._spec_so_far
        if (keys := self.run.settings.micro_batch) and keys.varlen:
            varlen = Varlen(
                size=keys.size,
                max_segments=keys.max_segments,
                max_tokens=keys.max_tokens,
                max_targets=keys.max_targets,
            )
            self._add("varlen", varlen.bind(self._spec_so_far, context))

    def _add(self, name: str, bound: Bound, check_ids: Callable[[Batch], None] | None = None) -> None:
        self._transforms.append(
            TransformNode(name, bound, self._spec_so_far, self.run.settings.micro_batch_size, check_ids)
        )

    def _example(self) -> Batch:
        """The run's first row that is not masked, after the transforms that are bound so far."""
        for step in range(self._first.step, self._first.step + _STEPS_SEARCHED):
            if (period := self.run.schedule.period(step)).length != self._first.length:
                break
            if step == self.run.schedule.steps and not self._first.step:
                break
            for row in range(period.shape.rows):
                batch = self.packing.map(Element(step, self.packing.picks(step, np.array([row])))).value
                if batch["row_mask"].all():
                    for node in self._transforms:
                        batch = node.map(Element(step, batch)).value | {"row_mask": np.ones(1, bool)}
                    return batch
        raise DataError("The run's first batches hold only bad records. `verify` lists them.")

    def finished_rows(self, step: int, drawn: Drawn) -> Batch:
        """Any rows, with `finished_spec`: before varlen, a convention, or anything on the devices."""
        element = Element(step, HostPicks(drawn, self.packing.picker.picks(drawn)))
        for node in (self.packing, *self._until_finished):
            element = node.map(element)
        return element.value

    def batch_spec(self, step: int) -> dict[str, jax.ShapeDtypeStruct]:
        rows, steps = self.run.shape(step)
        structs = {}
        for name, field in self.spec.fields.items():
            count = rows // self.run.settings.micro_batch_size if field.per_micro_batch else rows
            leading = (steps, count // steps) if steps else (count,)
            sharding = self.placement.sharding_of(self.spec.token_axis(name), steps)
            structs[name] = jax.ShapeDtypeStruct(
                (*leading, *self.spec.shape(name)), field.dtype, sharding=sharding
            )
        return structs

    def warmup_batch(self, step: int) -> dict[str, Any]:
        batch = self.packing.synthetic(len(self.placement.rows(self.run.shape(step))))
        for node in self._on_host:
            batch = node.apply_to_synthetic(batch)
        return self.finish_on_devices(self._placing.map(Element(step, batch)))

    def finish_on_devices(self, element: Element) -> dict[str, Any]:
        """Call it from the consumer's thread: hosts must launch programs in one order."""
        batch = element.value
        for program in self._programs:
            batch = program.run(batch, self.run.schedule.period(element.step).shape.accumulation_steps)
        batch.pop(ROW_KEYS, None)
        return batch


def _first_rows(packing: PackingNode, transforms: Sequence[TransformNode], source: int, count: int) -> Batch:
    """A source's first draws, after these transforms."""
    drawn = Drawn(np.full(count, source), np.arange(count))
    element = Element(0, HostPicks(drawn, packing.picker.picks(drawn)))
    for node in (packing, *transforms):
        element = node.map(element)
    return element.value


def _packing_node(run: Run, length: int, listed: list[Listed]) -> tuple[PackingNode, list[Listed]]:
    """The node, and the transforms that are left. A first `next_token` joins the pass over memory."""
    sources, stream = run.sources_at[length], run.streams[length]
    if listed and type(listed[0].transform) is NextToken:
        fused = [one for rows in sources if (one := rows.with_next_token()) is not None]
        if len(fused) == len(sources):
            return PackingNode(run, fused, stream, with_keys=len(listed) > 1), listed[1:]
    return PackingNode(run, sources, stream, with_keys=bool(listed)), listed
