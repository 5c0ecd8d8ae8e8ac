"""Checks that the processes of a mesh would all give the same batches."""

import collections
import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_pretrain_data._src.errors import ConfigError
from jax_pretrain_data._src.formats.python import Python
from jax_pretrain_data._src.loader.devices import our_own_programs
from jax_pretrain_data._src.loader.fingerprint import Fingerprint
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.options import Options
from jax_pretrain_data._src.packing.source import Source
from jax_pretrain_data._src.storage.file import digest

# These say where data is, or how fast to read it. The tokenizer and the sources count by their contents.
_FREE_KEYS = ("storage", "threads", "prefetch", "cache_dir", "cache", "allow", "vocab_size")
_SAMPLED_RECORDS = 8
_MOST_NAMED = 8  # keys, groups of processes, and processes in a group

Summary = dict[str, str]  # a hash for each key


def summarise(settings: Settings, fingerprint: Fingerprint, sharding: NamedSharding | None) -> Summary:
    """All that decides a batch."""
    values = {key: value for key, value in settings._keys().items() if key not in _FREE_KEYS}
    values |= fingerprint.settings
    values["sources"] = list(settings.sources)
    values["the `repeat` of sources"] = settings.repeats
    values["transforms"] = len(settings.transforms)
    values |= {f"transforms.{number}": one for number, one in enumerate(settings.transforms)}
    values["sharding"] = sharding and [str(sharding.spec), sharding.mesh.axis_names, sharding.mesh.device_ids]
    for name, source in settings.sources.items():
        described = fingerprint.source(name)
        own = source.source if isinstance(source, Python) else source
        sample = None if isinstance(own, Source) else _sample(own)
        values[f"sources.{name} (its options)"] = described["options"]
        values[f"sources.{name} (its data)"] = [
            described["data"],
            described["counts"],
            described.get("content"),
            sample,
        ]
    return {key: digest(_plain(value))[:16] for key, value in values.items()}


def _sample(source: Any) -> list[Any]:
    """A state knows a Python source only by its name and length."""
    return [source[int(index)] for index in np.linspace(0, len(source) - 1, _SAMPLED_RECORDS)]


def _plain(value: Any) -> Any:
    """`value` as JSON values that are the same in every process, so without addresses or paths."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, np.ndarray | np.generic):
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
            name: one for name, one in attributes if name[0] != "_" and isinstance(one, str | int | float)
        }
    return [type(value).__qualname__, _plain(keys)]


def check_hosts(summary: Summary, mesh: Mesh) -> None:
    """A collective. Every process raises the same `ConfigError` if their summaries differ."""
    if len(set(_exchange(digest(summary).encode(), mesh).values())) == 1:
        return
    text = json.dumps(summary).encode()
    longest = max(map(int, _exchange(b"%12d" % len(text), mesh).values()))
    summaries = {process: json.loads(one) for process, one in _exchange(text.ljust(longest), mesh).items()}
    keys = dict.fromkeys(key for one in summaries.values() for key in one)
    differences = []
    for key in keys:
        alike = collections.defaultdict(list)
        for process, one in summaries.items():
            alike[one.get(key)].append(process)
        if len(alike) > 1:
            groups = [_name_processes(group) for group in sorted(alike.values(), key=len)]
            differences.append(f"{key} differs between {_first_few(groups, ' and ')}")
    raise ConfigError(
        f"{_first_few(differences, '; ')}. They would train on different batches. Give every process the "
        "same config, files and version of this library."
    )


def _exchange(message: bytes, mesh: Mesh) -> dict[int, bytes]:
    """Every process's message, by its index. All must have one length."""
    devices = mesh.devices.reshape(-1)
    line = Mesh(devices, ("devices",))
    own = np.frombuffer(message, np.uint8)[None]
    with our_own_programs(line):
        spread = NamedSharding(line, PartitionSpec("devices"))
        parts = jax.make_array_from_callback((len(devices), len(message)), spread, lambda index: own)
        whole = jax.jit(lambda same: same, out_shardings=NamedSharding(line, PartitionSpec()))(parts)
        messages = np.asarray(whole.addressable_data(0))
    by_process = {device.process_index: one.tobytes() for device, one in zip(devices, messages, strict=True)}
    return dict(sorted(by_process.items()))


def _name_processes(indices: list[int]) -> str:
    noun = "process" if len(indices) == 1 else "processes"
    return f"{noun} {_first_few(map(str, indices), ', ')}"


def _first_few(items: Iterable[str], separator: str) -> str:
    listed = list(items)
    more = f" (and {len(listed) - _MOST_NAMED} more)" if len(listed) > _MOST_NAMED else ""
    return separator.join(listed[:_MOST_NAMED]) + more
