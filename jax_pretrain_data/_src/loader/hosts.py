"""Checks that the processes of a mesh would all give the same batches.

Each process hashes every setting and source into a summary. They exchange one hash of that through the
devices, and only if those differ the whole summaries, so that the error can name the keys and the processes.
"""

import collections
import dataclasses
import hashlib
import json
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.options import Options
from jax_pretrain_data._src.loader.placement import Placement, default_jax_settings
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.storage.file import digest

# These say where data is, or how fast to read it. The tokenizer and the sources count by their contents.
_FREE_KEYS = ("storage", "threads", "prefetch", "cache_dir", "cache", "allow", "vocab_size")
_MOST_NAMED = 8  # keys, groups of processes, and processes in a group

Summary = dict[str, str]  # a hash for each key


class Hosts:
    """The comparison of one loader with those of the other processes."""

    def __init__(self, run: Run, placement: Placement) -> None:
        self._run, self._placement, sharding = run, placement, placement.sharding
        is_allowed = run.context.checks.allows("unchecked_hosts")
        self._is_due = sharding is not None and _spans_processes(sharding.mesh) and not is_allowed
        # Once a transform has seen this host's rows, a count that it keeps would differ from the others'.
        self._transforms_as_made = _summarise_transforms(run.settings) if self._is_due else {}
        self._lock = threading.RLock()
        self._differences: str | None = None

    def check(self, step: int = 0) -> None:
        """A collective. All processes raise the same `ConfigError` if batches from `step` on differ."""
        sharding = self._placement.sharding
        mesh = sharding.mesh if sharding else Mesh(np.array(jax.devices()), ("devices",))
        if _spans_processes(mesh):
            with self._lock:
                self._differences = _differences(self.summary(step), mesh)
                self._is_due = self._is_due and bool(self._differences)
            self._refuse_differences()

    def check_once(self, step: int) -> None:
        """A refusal is repeated without asking the others, which may have stopped."""
        if self._is_due:
            with self._lock:
                self._refuse_differences()
                if self._is_due:
                    self.check(step)

    def _refuse_differences(self) -> None:
        if self._differences:
            problem = (
                f"{self._differences}. They would train on different batches. Give every process the same "
                "config, files, saved state and version of this library."
            )
            self._run.context.checks.report("unchecked_hosts", problem)
            raise ConfigError(problem)  # `allow` does not silence a call of `check_hosts`.

    def summary(self, step: int) -> Summary:
        """All that decides the batches from `step` on."""
        run, settings, sharding = self._run, self._run.settings, self._placement.sharding
        values = {key: value for key, value in settings._keys().items() if key not in _FREE_KEYS}
        values |= run.fingerprint.settings
        values["sources"] = run.names
        values["the `repeat` of sources"] = settings.repeats
        values["transforms"] = len(settings.transforms)
        if sharding:
            values["sharding"] = [str(sharding.spec), sharding.mesh.axis_names, sharding.mesh.device_ids]
        else:
            values["host (its count)"] = self._placement.row_shards
        in_use = run.schedule.sources_from(step) - run.unopened.errors.keys()
        excluded = run.context.exclude_lists.summary()
        for name, rows in zip(run.names, run.sources, strict=True):
            if name in in_use and "unchecked_hosts" not in rows.context.checks.of_source:
                source = run.fingerprint.source(name)
                values[f"sources.{name} (its options)"] = source["options"]
                values[f"sources.{name} (its data)"] = [
                    source.get(key) for key in ("data", "counts", "content")
                ]
                if (key := f"sources.{name}.exclude") in excluded:
                    values[key] = excluded[key]
        transforms = self._transforms_as_made or _summarise_transforms(settings)
        return _hashed(values) | transforms | {"the iterator's step": str(step)}


def _spans_processes(mesh: Any) -> bool:
    return len({device.process_index for device in mesh.devices.flat}) > 1


def _summarise_transforms(settings: Settings) -> Summary:
    return _hashed({f"transforms.{number}": item for number, item in enumerate(settings.transforms)})


def _hashed(values: Mapping[str, Any]) -> Summary:
    return {key: digest(_plain(value))[:16] for key, value in values.items()}


def _plain(value: Any) -> Any:
    """`value` as JSON values that are the same in every process, so without addresses or paths."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biuf":
            return [value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Options):
        keys = value._fingerprint()
    elif dataclasses.is_dataclass(value):
        keys = {
            field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.compare
        }
    else:  # Of other objects, only public numbers and texts are sure to be settings.
        attributes = getattr(value, "__dict__", {}).items()
        keys = {
            name: item for name, item in attributes if name[0] != "_" and isinstance(item, str | int | float)
        }
    return [type(value).__qualname__, _plain(keys)]


def _differences(summary: Summary, mesh: Any) -> str | None:
    """A collective, which tells every process in the same words where their summaries differ."""
    if len(set(_exchange(digest(summary).encode(), mesh).values())) == 1:
        return None
    text = json.dumps(summary).encode()
    longest = max(map(int, _exchange(b"%12d" % len(text), mesh).values()))
    summaries = {process: json.loads(own) for process, own in _exchange(text.ljust(longest), mesh).items()}
    keys = dict.fromkeys(key for own in summaries.values() for key in own)
    differences = []
    for key in keys:
        alike = collections.defaultdict(list)
        for process, own in summaries.items():
            alike[own.get(key)].append(process)
        if len(alike) > 1:
            groups = [_name_processes(group) for group in sorted(alike.values(), key=len)]
            differences.append(f"{key} differs between {_first_few(groups, ' and ')}")
    return _first_few(differences, "; ")


def _exchange(message: bytes, mesh: Mesh) -> dict[int, bytes]:
    """Every process's message, by its index. All must have one length."""
    devices = mesh.devices.reshape(-1)
    line = Mesh(devices, ("devices",))
    own = np.frombuffer(message, np.uint8)[None]
    with default_jax_settings(line), jax.disable_jit(False):
        spread = NamedSharding(line, PartitionSpec("devices"))
        parts = jax.make_array_from_callback((len(devices), len(message)), spread, lambda index: own)
        whole = jax.jit(lambda same: same, out_shardings=NamedSharding(line, PartitionSpec()))(parts)
        messages = np.asarray(whole.addressable_data(0))
    by_process = {device.process_index: row.tobytes() for device, row in zip(devices, messages, strict=True)}
    return dict(sorted(by_process.items()))


def _name_processes(indices: list[int]) -> str:
    noun = "process" if len(indices) == 1 else "processes"
    return f"{noun} {_first_few(map(str, indices), ', ')}"


def _first_few(items: Iterable[str], separator: str) -> str:
    listed = list(items)
    more = f" (and {len(listed) - _MOST_NAMED} more)" if len(listed) > _MOST_NAMED else ""
    return separator.join(listed[:_MOST_NAMED]) + more
