"""The places that a run's settings name, in the keys marked `LOCATION`, found before any is opened."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from typing import Any

from jax_pretrain_data._src.core.options import Options
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.paths import expand_list


def absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def locations(settings: Iterable[object]) -> Iterator[str]:
    """The paths in these settings and those nested in them, and the lines of their local `.list` files."""
    for options in (options for options in settings if isinstance(options, Options)):
        for path in (path.strip() for paths in _paths_by_key(options).values() for path in paths):
            yield from [path] if "://" in path else expand_list(FileSystem(), os.path.expanduser(path))
        fields = [field for field in dataclasses.fields(options) if not field.metadata.get("location")]
        yield from locations(getattr(options, field.name) for field in fields)


def place_of(source: Options) -> dict[str, Any]:
    """Where a source's keys say that its data is, whatever the working directory."""
    ignored = ("cache_dir", "storage", "exclude")
    return {
        key: [*map(absolute, paths)] for key, paths in _paths_by_key(source).items() if key not in ignored
    }


def _paths_by_key(options: Options) -> dict[str, list[str]]:
    return {
        field.name: [
            path for path in (value if isinstance(value, tuple) else [value]) if isinstance(path, str)
        ]
        for field in dataclasses.fields(options)
        if field.metadata.get("location") and (value := getattr(options, field.name))
    }
