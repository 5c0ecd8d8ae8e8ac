"""One host's Grain graph: host sharding, and then the nodes for the length that each step has."""

import sys
from collections.abc import Mapping
from typing import Any

import grain
import jax

from jax_pretrain_data._src.loader.hosts import Hosts
from jax_pretrain_data._src.loader.nodes import Element, Node
from jax_pretrain_data._src.loader.pipeline import Pipeline
from jax_pretrain_data._src.loader.placement import Placement
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.order.schedule import Schedule


class Graph:
    """Making one binds the transforms for every length, so that what does not fit shows at the start."""

    def __init__(self, run: Run, placement: Placement) -> None:
        self.run, self.placement = run, placement
        self._pipelines: dict[int, Pipeline] = {}
        for period in run.schedule.periods:
            if not run.unopened.drawn_in(period):  # Binding may read a row.
                self.at(period.step)
        self.hosts = Hosts(run, placement.sharding)
        self.source = HostSharding(run, placement, self._pipelines)
        self.nodes: list[Node] = []
        for alike in zip(*(pipeline.nodes for pipeline in self._pipelines.values()), strict=True):
            by_length = dict(zip(self._pipelines, alike, strict=True))
            self.nodes.append(_ByLength(run.schedule, by_length) if len(alike) > 1 else alike[0])
        self._dataset = self.dataset()

    def at(self, step: int) -> Pipeline:
        period = self.run.schedule.period(step)
        if period.length not in self._pipelines:
            with self.run.settings.naming_length(period.length):
                self._pipelines[period.length] = Pipeline(self.run, self.placement, period)
        return self._pipelines[period.length]

    def dataset(self, *more: grain.transforms.Map) -> grain.MapDataset[Any]:
        """Its element s is step s's `Element`, which `finish_on_devices` has yet to see."""
        dataset: grain.MapDataset[Any] = grain.MapDataset.source(self.source)
        for node in (*self.nodes, *more):
            dataset = dataset.map(node)
        return dataset

    def element(self, step: int) -> Element:
        self.run.schedule.check(step)  # Grain would wrap it round.
        return self._dataset[step]

    def batch(self, step: int) -> dict[str, Any]:
        return self.finish_on_devices(self.element(step))

    def batch_spec(self, step: int) -> dict[str, jax.ShapeDtypeStruct]:
        return self.at(step).batch_spec(step)

    def warmup_batch(self, step: int) -> dict[str, Any]:
        return self.at(step).warmup_batch(step)

    def finish_on_devices(self, element: Element) -> dict[str, Any]:
        return self.at(element.step).finish_on_devices(element)


class HostSharding:
    """The graph's source: for each step, the rows that this host has to build."""

    def __init__(self, run: Run, placement: Placement, pipelines: Mapping[int, Pipeline]) -> None:
        self._schedule, self._placement, self._pipelines = run.schedule, placement, pipelines
        self._unopened = run.unopened

    def __len__(self) -> int:
        return self._schedule.steps or sys.maxsize

    def __getitem__(self, step: int) -> Element:
        self._schedule.check(step)
        self._unopened.check_step(step)
        period = self._schedule.period(step)
        rows = self._placement.rows(period.shape)
        return Element(step, self._pipelines[period.length].packing.picks(step, rows))


class _ByLength(Node):
    def __init__(self, schedule: Schedule, nodes: Mapping[int, Node]) -> None:
        self.name = next(iter(nodes.values())).name
        self._schedule = schedule
        self._nodes = nodes

    def apply(self, step: int, value: Any) -> Any:
        return self._nodes[self._schedule.period(step).length].apply(step, value)
