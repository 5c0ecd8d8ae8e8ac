"""Every place that a run's settings name, found before any of them is opened."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from typing import Any

from jax_pretrain_data._src.core.options import Options
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.paths.find import expand_list


def locations(settings: Iterable[object]) -> Iterator[str]:
    """The paths in these objects and those nested in them, and the lines of their local `.list` files."""
    for options in settings:
        if not isinstance(options, Options):
            continue
        for field in dataclasses.fields(options):
            value = getattr(options, field.name)
            if field.metadata.get("location"):
                yield from _paths(value if isinstance(value, tuple) else [value])
            else:
                yield from locations([value])


def _paths(values: Iterable[object]) -> Iterator[str]:
    for path in (value.strip() for value in values if isinstance(value, str)):
        yield from [path] if "://" in path else expand_list(FileSystem(), os.path.expanduser(path))


def absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def place_of(source: Options) -> dict[str, Any]:
    """Where a source's keys say that its data is, whatever the working directory."""
    return {
        field.name: [
            absolute(one) for one in (value if isinstance(value, tuple) else [value]) if isinstance(one, str)
        ]
        for field in dataclasses.fields(source)
        if field.metadata.get("location")
        and field.name not in ("cache_dir", "storage", "exclude")
        and (value := getattr(source, field.name))
    }
