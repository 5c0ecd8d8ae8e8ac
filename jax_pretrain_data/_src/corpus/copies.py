"""The check `duplicate_files`."""

from collections.abc import Iterable
from typing import Any

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.storage.file import digest
from jax_pretrain_data._src.storage.paths.locations import absolute


def refuse_copies(contents: Iterable[tuple[str, Any]]) -> None:
    """`contents` has each shard's path, and JSON values for its content, or None if that does not count."""
    first_paths: dict[str, str] = {}
    for path, content in contents:
        first = path if content is None else first_paths.setdefault(digest(content), path)
        if first != path and absolute(first) != absolute(path):  # A blend may name one corpus twice.
            checks.report(
                "duplicate_files",
                f"{first} and {path} hold the same data, so an epoch would repeat it. Remove one of them, "
                "or leave it out of `path`.",
            )
            return
