"""The steps that build one host's part of a batch: reading and packing, transforms, and placement.

Each is a node of the Grain graph (`loader/graph.py`), and runs in a prefetch thread. The exception is a
transform on the devices, which is a `DeviceProgram` that the consumer's thread launches.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import grain
import jax
import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.random import fold_members
from jax_pretrain_data._src.core.spec import ALWAYS_PRESENT, FILLER, ROW_KEYS, Batch, Spec, standard
from jax_pretrain_data._src.loader.placement import Placement, default_jax_settings
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.loader.vocabulary import IdChecks
from jax_pretrain_data._src.order.stream import Drawn, Stream
from jax_pretrain_data._src.packing.packed import in_groups
from jax_pretrain_data._src.packing.rows import Picks, Rows
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.retry import current_step
from jax_pretrain_data._src.transforms.base import Bound


class Element(NamedTuple):
    step: int
    value: Any  # a `HostPicks` before packing, and a batch from then on


@dataclasses.dataclass(slots=True)
class HostPicks:
    """What each reader must build. Not a tuple, which Grain would walk at every step to count its bytes."""

    drawn: Drawn
    by_reader: list[tuple[int, Picks]]


class Node(grain.transforms.Map):
    name: str

    @abc.abstractmethod
    def apply(self, step: int, value: Any) -> Any: ...

    def map(self, element: Element) -> Element:
        reset = current_step.set(element.step)
        try:
            return Element(element.step, self.apply(*element))
        except StopIteration as error:
            raise RuntimeError(
                "A source or transform raised StopIteration, which would end the run."
            ) from error
        finally:
            current_step.reset(reset)

    def __str__(self) -> str:
        return self.name


class PackingNode(Node):
    """Has the sources read and pack their rows into the arrays of one batch."""

    name = "reading and packing"

    def __init__(
        self, run: Run, sources: Sequence[Rows], stream: Stream, share: float, *, with_keys: bool
    ) -> None:
        """`share` is how much of each batch this host builds. Transforms need the rows' random keys."""
        self._sources, self._groups, self._files = sources, in_groups(sources), run.context.files
        self._share = share
        self.id_checks = IdChecks(run, sources, stream)
        self._picker = stream.picker([group.sources for group in self._groups])
        self.spec = _merged_spec(sources).with_fields(standard(*ALWAYS_PRESENT))
        if with_keys:
            self.spec = self.spec.with_fields(standard(ROW_KEYS))
        self._arrays = [
            (name, self.spec.shape(name), field.dtype) for name, field in self.spec.fields.items()
        ]
        own = {*ALWAYS_PRESENT, ROW_KEYS}
        self._lacking = [
            self.spec.fields.keys() - group.reader.spec.fields.keys() - own for group in self._groups
        ]
        keys = np.array([rows.context.key("rows") for rows in sources])
        self._keys = [keys[group.sources] for group in self._groups]
        for group in self._groups:  # A hint of no rows lets a reader size its caches.
            group.reader.will_read(Picks.of(np.zeros(0, np.int64)), share)

    def picks(self, drawn: Drawn) -> HostPicks:
        """What `apply` takes to build these draws."""
        return HostPicks(drawn, self._picker.picks(drawn))

    def apply(self, step: int, value: HostPicks) -> Batch:
        drawn = value.drawn
        batch = {
            name: buffers.empty((len(drawn.sources), *shape), dtype) for name, shape, dtype in self._arrays
        }
        batch["row_mask"][:] = True
        largest = self._files.map(lambda own: self._read(*own, drawn, batch), value.by_reader)
        if sum(len(picks.slots) for _, picks in value.by_reader) < len(drawn.sources):
            for name, field in self.spec.fields.items():
                batch[name][drawn.sources == FILLER] = field.fill
        batch["source_ids"][:] = drawn.sources
        self.id_checks.check_rows(batch, drawn, largest)
        return batch

    def _read(self, number: int, picks: Picks, drawn: Drawn, batch: Batch) -> int | None:
        reader = self._groups[number].reader
        for name in self._lacking[number]:
            batch[name][picks.slots] = self.spec.fields[name].fill
        largest = reader.read(picks, batch)
        if (upcoming := self._picker.orders[number].upcoming(drawn.draws[picks.slots])) is not None:
            reader.will_read(upcoming, self._share)
        if ROW_KEYS in batch:
            ids = reader.stable_ids(picks.rows)
            batch[ROW_KEYS][picks.slots] = fold_members(self._keys[number], picks.members, picks.epochs, ids)
        return largest

    def most_segments(self) -> int:
        """A bound on the segments in a row of any source, for every epoch."""
        return max(self._files.map(lambda rows: rows.most_segments(), self._sources))

    def synthetic(self, rows: int) -> Batch:
        """Rows that are as costly to compute on as any real ones."""
        batch = self.spec._filled(rows)
        batch["row_mask"][:], batch["source_ids"][:] = True, 0
        self._sources[0].warmup(batch)
        return batch


def _merged_spec(sources: Sequence[Rows]) -> Spec:
    """The fields of all the sources together. Where they differ in what is optional, the first decides."""
    specs = [rows.spec for rows in sources]
    limits = [spec.max_segments or 0 for spec in specs]
    length = next((spec.length for spec in specs if spec.length), None)
    max_segments = max(limits) if all(limits) else None
    own = {
        id(rows): dataclasses.replace(spec, max_segments=max_segments) if spec.takes_more_segments else spec
        for rows, spec in zip(sources, specs, strict=True)
    }
    resized = {source: spec.resized(length, max_segments) for source, spec in own.items()}
    fields = {}
    owners = {name: rows for rows in reversed(sources) for name in rows.spec.fields}
    for name, owner in owners.items():
        expected = _shown(own[id(owner)], name)
        for rows in sources:
            may_lack = name not in rows.spec and owner.spec.fields[name].optional
            if not may_lack and _shown(own[id(rows)], name) != expected:
                raise ConfigError(
                    f"sources: {name!r} is {expected} in {owner.context.name!r}, but "
                    f"{_shown(own[id(rows)], name)} in {rows.context.name!r}. Sources that are mixed must "
                    "give rows of one form."
                )
        fields[name] = resized[id(owner)].fields[name]
    objective = next((spec.objective for spec in specs if spec.objective), None)
    inferred = frozenset().union(*(spec.inferred for spec in specs))
    # The sizes of any further axes are the run's, so every source has the same.
    return dataclasses.replace(
        specs[0],
        fields=fields,
        length=length,
        max_segments=max_segments,
        objective=objective,
        inferred=inferred,
    )


def _shown(spec: Spec, name: str) -> str:
    """A field's type and shape, such as `int32[512]`."""
    return f"{np.dtype(spec.fields[name].dtype)}{list(spec.shape(name))}" if name in spec else "missing"


class TransformNode(Node):
    """Applies a bound transform, and holds it to the spec that it declared and to any `check_ids`."""

    def __init__(
        self,
        name: str,
        bound: Bound,
        before: Spec,
        micro_batch_size: int,
        check_ids: Callable[[Batch], None] | None = None,
    ) -> None:
        self._check_ids = check_ids
        self.name, self.bound, self.before, self._micro_batch_size = name, bound, before, micro_batch_size
        spec = bound.spec
        for field in spec.fields:
            if None in spec.shape(field) or spec.fields[field].axes.count("token") > 1:
                raise ConfigError(
                    f"kind: {name} gives {field!r} the axes {spec.fields[field].axes}, but these rows have "
                    f"{spec.length or 'no'} tokens and {spec.max_segments or 'any number of'} segments. A "
                    "field has at most one token axis, and a segment axis needs packing.max_segments."
                )
        self._expected = {
            field: (spec.shape(field), np.dtype(spec.fields[field].dtype)) for field in spec.fields
        }
        self._promised = {field for field in spec.fields if _shown(spec, field) != _shown(before, field)}

    def apply(self, step: int, value: Batch) -> Batch:
        batch = self._updated(value, self.bound.apply(dict(value)))
        if self._check_ids:
            self._check_ids(batch)
        return batch

    def apply_to_synthetic(self, batch: Batch) -> Batch:
        return self._updated(batch, (self.bound.warmup or self.bound.apply)(dict(batch)))

    def _updated(self, batch: Batch, made: Any) -> Batch:
        self.check(made, len(batch["row_mask"]))
        return {name: np.asarray(made[name]) if name in made else batch[name] for name in self._expected}

    def check(self, made: Any, rows: int) -> None:
        """Refuses a result of the transform that departs from its spec."""
        if not isinstance(made, Mapping):
            raise self._error(f"a {type(made).__name__}, not a dict of the fields that it adds or replaces")
        if missing := self._promised - made.keys():
            raise self._error(f"no {min(missing)!r}")
        for name, array in made.items():
            if name not in self._expected:
                raise self._error(f"the undeclared field {name!r}")
            shape, dtype = self._expected[name]
            count = rows // self._micro_batch_size if self.bound.spec.fields[name].per_micro_batch else rows
            if getattr(array, "shape", None) != (count, *shape) or array.dtype != dtype:
                got = f"{array.dtype}{list(array.shape)}" if hasattr(array, "shape") else type(array).__name__
                raise self._error(f"{name!r} as {got}, not {dtype}{[count, *shape]}")

    def _error(self, what: str) -> ConfigError:
        return ConfigError(
            f"transforms: {self.name} gave {what}. Make it agree with the spec that its `bind` returns."
        )


class PlacementNode(Node):
    name = "placement"

    def __init__(self, run: Run, placement: Placement, spec: Spec) -> None:
        self._schedule, self._placement = run.schedule, placement
        self._token_axes = {name: spec.token_axis(name) for name in spec.fields}
        placement.check_tokens(spec)

    def apply(self, step: int, value: Batch) -> dict[str, Any]:
        return self._placement.place(value, self._token_axes, self._schedule.period(step).shape)


class DeviceProgram:
    """A transform's `apply`, compiled for global arrays."""

    def __init__(self, node: TransformNode, placement: Any) -> None:
        self._node, self._placement = node, placement
        self._compiled = jax.jit(self._trace, static_argnums=1)

    def run(self, batch: dict[str, Any], accumulation_steps: int | None) -> dict[str, Any]:
        with default_jax_settings(self._placement.sharding.mesh):
            # Batches may be placed in the host's pinned memory, where nothing can be computed.
            inputs = {
                name: _moved(field, field.sharding.with_memory_kind("device"))
                for name, field in batch.items()
            }
            made = self._compiled(inputs, accumulation_steps)
            made = {name: _moved(made[name], self._sharding(name, accumulation_steps)) for name in made}
        return {name: made[name] if name in made else batch[name] for name in self._node.bound.spec.fields}

    def _trace(self, batch: dict[str, Any], accumulation_steps: int | None) -> dict[str, Any]:
        def checked(rows: dict[str, Any]) -> dict[str, Any]:
            made = self._node.bound.apply(dict(rows))
            self._node.check(made, len(rows["row_mask"]))
            return dict(made)

        apply = jax.vmap(checked) if accumulation_steps else checked
        plain = {name: jax.ShapeDtypeStruct(field.shape, field.dtype) for name, field in batch.items()}
        specs = {name: self._sharding(name, accumulation_steps).spec for name in jax.eval_shape(apply, plain)}
        # With automatic axes, the transform need not name any sharding.
        return jax.sharding.auto_axes(apply, out_sharding=specs)(batch)

    def _sharding(self, name: str, accumulation_steps: int | None) -> Any:
        return self._placement.sharding_of(self._node.bound.spec.token_axis(name), accumulation_steps)


def _moved(field: jax.Array, sharding: Any) -> jax.Array:
    return field if field.sharding == sharding else jax.device_put(field, sharding)
