"""`colocated=True`: under a single controller, each accelerator host builds its own rows.

The controller opens the run, as any loader does, and owns the step and the state. JAX's colocated Python
makes a `Host` on every host, which opens the same run from the controller's cache. Asked for a step, the
hosts put their rows on their CPU devices. The controller moves that batch to the accelerators, and runs any
transform on the devices.

Only `jax.Array`s can pass between the two. So a request is the bytes of two integers, and each host's reply
is JSON in its row of a byte array. Errors come back in replies too, since a runtime may not keep their types.
"""

import contextlib
import dataclasses
import glob
import json
import operator
import os
import pickle
import re
import statistics
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import cloudpickle
import grain
import jax
import numpy as np
from jax.experimental import colocated_python
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_pretrain_data._src.core.errors import ConfigError, DataError
from jax_pretrain_data._src.core.options import Options
from jax_pretrain_data._src.loader.graph import Graph
from jax_pretrain_data._src.loader.hosts import Summary
from jax_pretrain_data._src.loader.nodes import Element
from jax_pretrain_data._src.loader.placement import MeshPlacement, Placement, default_jax_settings
from jax_pretrain_data._src.loader.prefetch import ThreadPrefetcher
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.storage.locations import absolute
from jax_pretrain_data._src.storage.settings import default_cache_dir
from jax_pretrain_data._src.text.options import Tokenizer

Fields = dict[str, jax.Array]
Specs = dict[str, jax.ShapeDtypeStruct]
Answer = tuple[Fields, jax.Array]  # any fields of a batch, and the hosts' replies

_STEPS_AHEAD = 2  # Each host prefetches further by itself.
_REPLY_BYTES, _METRICS_BYTES_PER_SOURCE = 4096, 32
_ERRORS = {kind.__name__: kind for kind in (DataError, ConfigError, OSError)}  # Any other is a RuntimeError.
_REACH = (
    "A colocated host reads what the controller does, so the data and `cache_dir` must be in a bucket or on "
    "a shared disk."
)


class Parcel(NamedTuple):
    """All that a host is sent. Each source and transform is pickled apart, so that a failure can name it."""

    settings_type: type[Settings]
    keys: dict[str, Any]  # the settings, without those
    sources: dict[str, bytes]
    transforms: list[bytes]
    spec: PartitionSpec
    summary: Summary  # what the controller found

    @classmethod
    def of(cls, graph: Graph, spec: PartitionSpec) -> "Parcel":
        settings = _with_absolute_paths(graph.run.settings)
        keys = settings._keys() | {
            "cache": "require",  # Hundreds of hosts must not each tokenise the data.
            "cache_dir": absolute(str(settings.cache_dir or default_cache_dir())),
        }
        sources = {name: _pickled(source, f"sources.{name}") for name, source in keys.pop("sources").items()}
        transforms = [_pickled(item, f"transforms.{i}") for i, item in enumerate(keys.pop("transforms"))]
        # A host's mesh has other devices, and its transforms are the controller's own.
        summary = graph.hosts.summary(0)
        compared = {key: summary[key] for key in summary if not key.startswith(("sharding", "transforms"))}
        return cls(type(settings), keys, sources, transforms, spec, compared)

    def settings(self) -> Settings:
        return self.settings_type(
            sources={name: _unpickled(data, f"sources.{name}") for name, data in self.sources.items()},
            transforms=tuple(_unpickled(data, f"transforms.{i}") for i, data in enumerate(self.transforms)),
            **self.keys,
        )


def _with_absolute_paths(options: Any) -> Any:
    """Settings that mean the same in a host's working directory. They are copied only where they change."""
    if not isinstance(options, Options):
        return options

    def resolved(path: Any) -> Any:
        if not isinstance(path, str) or "://" in path:
            return path
        # A tokenizer may be a name on the Hub. Another path may be a glob, or the prefix of files.
        start = glob.escape(re.split(r"[*?\[{]", path)[0])
        is_here = os.path.exists(path) if isinstance(options, Tokenizer) else glob.glob(f"{start}*")
        return os.path.join(os.getcwd(), path) if is_here else path

    changed: dict[str, Any] = {}
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        change = resolved if field.metadata.get("location") else _with_absolute_paths
        if field.name == "sources" and isinstance(value, dict):
            changed[field.name] = {name: change(source) for name, source in value.items()}
        elif type(value) is tuple:
            if any(map(operator.is_not, items := tuple(map(change, value)), value)):
                changed[field.name] = items
        elif (new := change(value)) is not value:
            changed[field.name] = new
    return dataclasses.replace(options, **changed) if changed else options


def _pickled(value: Any, key: str) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise ConfigError(
            f"{key}: colocated hosts need a copy of it, but it cannot be pickled ({error}). Have it open its "
            "files, locks and connections on first use."
        ) from error


def _unpickled(data: bytes, key: str) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise ConfigError(
            f"{key}: it cannot be unpickled ({type(error).__name__}: {error}). Install its module on every "
            "host."
        ) from error


class Host:
    """Runs on an accelerator host. It holds nothing that it cannot make again from the parcel and a step."""

    def __init__(self, parcel: Parcel) -> None:
        self._parcel = parcel
        self._parts: tuple[Graph, ThreadPrefetcher] | None = None
        self._turn = threading.Lock()  # All iterators of a loader share the prefetcher, in any threads.

    def open(self, request: jax.Array) -> Answer:
        """Opens the run. The reply says how this host differs from the controller, if that is allowed."""
        return {}, _reply(request, lambda: self._difference(self._opened(request)[0]))

    def next(self, request: jax.Array) -> Answer:
        """A step's fields. The host goes on to build the following steps."""
        with self._turn:
            return self._fields(request, self._opened(request)[1].take)

    def batch(self, request: jax.Array) -> Answer:
        """A step's fields, without disturbing those that are built ahead."""
        return self._fields(request, self._opened(request)[0].element)

    def metrics(self, request: jax.Array) -> Answer:
        (graph, prefetcher), step = self._opened(request), _read_request(request)[0]
        metrics = prefetcher.metrics(step) | {"bad_records": graph.run.context.bad_records.count}
        fills = [source["fill"] for source in graph.run.source_metrics(step).values()]
        return {}, _reply(request, lambda: [metrics, fills])

    def close(self, request: jax.Array) -> Answer:
        """Stops building ahead, unless another iterator is taking a step."""
        if self._parts and not self._turn.locked():
            with self._turn:
                self._parts[1].close()
        return {}, _reply(request, lambda: None)

    def _opened(self, request: Any) -> tuple[Graph, ThreadPrefetcher]:
        if self._parts is None:
            settings = self._parcel.settings()
            try:
                run = Run(settings)
            except (ConfigError, DataError, OSError) as error:
                raise ConfigError(*str(error).splitlines(), _REACH) from error
            # After a slice is lost, only the request's mesh says which hosts are left.
            sharding = NamedSharding(request.sharding.mesh, self._parcel.spec)
            graph = Graph(run, MeshPlacement(sharding))
            if difference := self._difference(graph):
                run.context.checks.report("unchecked_hosts", difference)
            self._parts = graph, ThreadPrefetcher(graph)
        return self._parts

    def _difference(self, graph: Graph) -> str | None:
        own = graph.hosts.summary(0)  # It lacks a retired source that did not open, whose steps will fail.
        key = next((key for key, value in self._parcel.summary.items() if own.get(key, value) != value), None)
        return key and (
            f"{key} differs between the controller and a host. Give every host the same files and version of "
            "this library."
        )

    def _fields(self, request: jax.Array, build: Callable[[int], Element]) -> Answer:
        graph, step = self._opened(request)[0], _read_request(request)[0]
        fields: Fields = {}
        reply = _reply(request, lambda: fields.update(build(step).value))
        if not fields:  # A call must give the arrays that it declared, even when it fails.
            for name, spec in graph.at(step).placed_spec(step).items():
                zeros = np.zeros(spec.sharding.shard_shape(spec.shape), spec.dtype)
                fields[name] = _from_local(zeros, spec.shape, spec.sharding)
        return fields, reply


def _from_local(shard: np.ndarray, shape: tuple[int, ...], sharding: NamedSharding) -> jax.Array:
    """An array whose shards in this process all hold `shard`."""
    with jax.transfer_guard("allow"):
        return jax.make_array_from_callback(shape, sharding, lambda index: shard)


def _request(mesh: Mesh, step: int, reply_bytes: int) -> jax.Array:
    numbers = np.array([step, reply_bytes], "<i8").view(np.uint8)  # JAX has no int64 by default.
    return _from_local(numbers, numbers.shape, NamedSharding(mesh, PartitionSpec()))


def _read_request(request: jax.Array) -> list[int]:
    return jax.device_get(request.addressable_data(0)).view("<i8").tolist()


def _reply_spec(mesh: Mesh, size: int) -> jax.ShapeDtypeStruct:
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return jax.ShapeDtypeStruct((mesh.size, size), np.uint8, sharding=sharding)


def _reply(request: Any, work: Callable[[], Any]) -> jax.Array:
    """A row for each device, with the result of `work` on that device's host, or its error."""
    spec = _reply_spec(request.sharding.mesh, size := _read_request(request)[1])
    reply = {"host": min(device.id for device in request.sharding.addressable_devices)}
    try:
        text = json.dumps(reply | {"result": work()})
    except Exception as error:
        kind = next((name for name, known in _ERRORS.items() if isinstance(error, known)), None)
        message = str(error) if kind else traceback.format_exc(-3)
        while len(text := json.dumps(reply | {"error": kind, "message": message})) > size:
            message = message[: len(message) * 3 // 4]  # The file and record come first.
    return _from_local(np.frombuffer(text.encode().ljust(size), np.uint8)[None], spec.shape, spec.sharding)


class ColocatedGraph(Graph):
    """The controller's graph, whose elements the hosts build. Making one opens the run on them."""

    placement: MeshPlacement

    def __init__(self, run: Run, placement: Placement) -> None:
        super().__init__(run, placement)
        self._mesh = colocated_python.colocated_cpu_devices(cast(Mesh, self.placement.sharding.mesh))
        self._parcel = Parcel.of(self, self.placement.sharding.spec)
        self._connect()
        # At first every device's row is read, and from then on one for each host.
        self._heard = list(range(len(self._mesh.local_devices)))
        replies = self._decode(self.ask("open")[1])
        self._heard = list({reply["host"]: shard for shard, reply in enumerate(replies)}.values())
        self._differences = list(filter(None, map(_result, replies)))

    def _connect(self) -> None:
        stand_in: Any = colocated_python.colocated_python_class(Host)
        self._hosts = stand_in(self._parcel)
        self._calls: dict[tuple[Any, ...], Callable[[jax.Array], Answer]] = {}

    def ask(self, method: str, step: int = 0, reply_bytes: int = _REPLY_BYTES) -> Answer:
        """Calls a method of every `Host`, without waiting for its answer."""
        specs = self.at(step).placed_spec(step) if method in ("next", "batch") else {}
        fields = {
            name: spec.update(sharding=NamedSharding(self._mesh, spec.sharding.spec))
            for name, spec in specs.items()
        }
        declared = fields, _reply_spec(self._mesh, reply_bytes)
        request = _request(self._mesh, step, reply_bytes)
        try:
            answer = self._specialized(method, declared)(request)
        except KeyError:  # After `jax.clear_caches()`, JAX no longer knows its colocated objects.
            self._connect()
            answer = self._specialized(method, declared)(request)
        jax.tree.map_with_path(_check_declared, answer, declared)
        return answer

    def _specialized(self, method: str, declared: tuple[Specs, jax.ShapeDtypeStruct]) -> Callable[..., Any]:
        """A call's results have fixed shapes, so a stage that changes them needs a call of its own."""
        key = (method, *jax.tree.leaves(declared))
        if key not in self._calls:
            self._calls[key] = getattr(self._hosts, method).specialize(out_specs_fn=lambda request: declared)
        return self._calls[key]

    def results(self, answer: Answer) -> list[Any]:
        """Waits for each host's result. If one of them failed, this raises its error."""
        return [_result(reply) for reply in self._decode(answer[1])]

    def _decode(self, replies: jax.Array) -> list[dict[str, Any]]:
        with jax.transfer_guard("allow"):
            rows = jax.device_get([replies.addressable_data(shard) for shard in self._heard])
        return [json.loads(row.tobytes()) for row in rows]

    def received(self, step: int, answer: Answer) -> Element:
        self.results(answer)
        return Element(step, answer[0])

    def element(self, step: int) -> Element:
        self.run.schedule.check(step)
        self.run.unopened.check_step(step)
        return self.received(step, self.ask("batch", step))

    def dataset(self) -> grain.MapDataset[Any]:
        return grain.MapDataset.range(len(self.source)).map(self.element)

    def finish_on_devices(self, element: Element) -> dict[str, Any]:
        specs = self.at(element.step).placed_spec(element.step)
        with default_jax_settings(None):
            moved = jax.device_put(element.value, {name: spec.sharding for name, spec in specs.items()})
        return super().finish_on_devices(Element(element.step, {name: moved[name] for name in specs}))

    def check_hosts(self) -> None:
        if self._differences:  # `allow` does not silence this call.
            raise ConfigError(self._differences[0])
        super().check_hosts()


def _check_declared(path: Any, array: jax.Array, spec: jax.ShapeDtypeStruct) -> None:
    """Not every runtime holds a call to the results that it declared."""
    is_alike = (array.shape, array.dtype) == (spec.shape, spec.dtype)
    if not is_alike or not array.sharding.is_equivalent_to(spec.sharding, spec.ndim):
        raise ConfigError(
            f"colocated: the hosts gave {path[-1]} as {array.dtype}{list(array.shape)} on {array.sharding}, "
            f"not {spec}. Give them the controller's versions and JAX settings."
        )


def _result(reply: Mapping[str, Any]) -> Any:
    if "result" in reply:
        return reply["result"]
    lines = f"On the colocated host of CPU device {reply['host']}: {reply['message']}".splitlines()
    kind = _ERRORS.get(reply["error"], RuntimeError)
    raise kind(*lines) if issubclass(kind, ValueError) else kind("\n".join(lines))


class ColocatedPrefetcher:
    """An iterator's requests to the hosts, which run a few steps ahead of it and never past the end."""

    def __init__(self, graph: ColocatedGraph) -> None:
        self._graph = graph
        self._asked: dict[int, Answer] = {}
        self._is_started = False
        # If the collector frees the graph with the iterator, JAX has lost the hosts before `close` is called.
        self._live_graph = weakref.ref(graph)

    def start(self, step: int) -> None:
        graph, self._is_started = self._graph, True
        if next(iter(self._asked), None) != step:
            self._asked = {}
        ahead = 0 if graph.run.settings.prefetch == 0 else _STEPS_AHEAD
        for later in range(step, min(step + ahead + 1, len(graph.source))):
            if later not in self._asked:
                self._asked[later] = graph.ask("next", later)

    def take(self, step: int) -> Element:
        self._graph.run.unopened.check_step(step)
        self.start(step)
        return self._graph.received(step, self._asked.pop(step))

    def close(self) -> None:
        if not self._is_started or not self._live_graph():
            return
        self._asked, self._is_started = {}, False
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Its hosts may be gone.
            self._graph.ask("close")

    def metrics(self, step: int) -> dict[str, Any]:
        graph, asked = self._graph, len(self._asked)
        reply_bytes = _REPLY_BYTES + _METRICS_BYTES_PER_SOURCE * len(graph.run.names)
        hosts, fills = zip(*graph.results(graph.ask("metrics", step + asked, reply_bytes)), strict=True)
        sources = graph.run.source_metrics(step)
        for source, shares in zip(sources.values(), zip(*fills, strict=True), strict=True):
            known = [share for share in shares if share is not None]
            source["fill"] = statistics.fmean(known) if known else None
        depth = asked + min(host["queue_depth"] for host in hosts)  # A batch needs every host's part.
        return _summed(hosts) | {"queue_depth": depth, "sources": sources}


def _summed(counters: Sequence[Any]) -> Any:
    """The sum of numbers, or of dicts of them by key.

    >>> _summed([{"bytes": 1, "seconds": {"disk": 2}}, {"bytes": 3, "seconds": {"disk": 4, "network": 5}}])
    {'bytes': 4, 'seconds': {'disk': 6, 'network': 5}}
    """
    if not isinstance(counters[0], dict):
        return sum(counters)
    keys = dict.fromkeys(key for own in counters for key in own)
    return {key: _summed([own[key] for own in counters if key in own]) for key in keys}
