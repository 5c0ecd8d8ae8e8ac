"""`Artifact`: derived data as something to list, share out and build.

A loader builds each cache entry when it first needs it. `prepare` instead asks each source for its list of
artifacts, which reads no data, and builds them in that order. A worker makes the same list from the same
config, so only an artifact's name and a `Part` travel to it.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from jax_pretrain_data._src.core.errors import run_error
from jax_pretrain_data._src.derived.cache import Entry, NotBuilt, only_reading
from jax_pretrain_data._src.storage.overlap import map_overlapping

Scope = Callable[[], contextlib.AbstractContextManager[Any]]


class Part(NamedTuple):
    """A share of an artifact that any machine can build on its own."""

    argument: Any  # says which part, such as a shard's number
    size: int  # about how many bytes building it goes through
    key: str | None = None  # its entry's key, by which a worker checks that it sees the same data


class Artifact:
    """One kind of a source's derived data, such as its tokens. Making one reads and builds nothing.

    Args:
        name: Unique within the source.
        entry: Gives a part's cache entry from its `argument`. A function that builds all that the part needs
            by itself, as a format's `by_number` does, gives None.
        parts: Lists the parts, once the artifacts before this one are built. Without it the artifact is one
            small part, with the argument None, that is not worth sending to a worker.
        estimate: The size of all the parts, as far as the files' sizes tell.
    """

    def __init__(
        self,
        name: str,
        entry: Callable[[Any], Entry | None],
        parts: Callable[[], Iterable[Part]] | None = None,
        estimate: int = 0,
    ) -> None:
        self.name, self.estimate, self.is_for_workers = name, estimate, parts is not None
        self._entry, self._parts = entry, parts or (lambda: [Part(None, 0)])
        self._scopes: list[Scope] = []

    def within(self, scope: Scope) -> Self:
        """Has all its work run in a context manager, such as one that names the source in errors."""
        self._scopes.insert(0, scope)
        return self

    def missing(self, among: Iterable[Part] | None = None) -> list[Part]:
        """The parts that are not built. Under `only_reading`, `NotBuilt` if they are not known yet."""
        with self._in_scopes():
            parts = self._parts() if among is None else among
            return list(filter(None, map_overlapping(self._if_missing, parts)))

    def rounds(self, parts: Sequence[Part], workers: int) -> list[Sequence[Part]]:
        """How so many workers build these parts: all of one round at once, and then the next."""
        return [parts]

    def build(self, parts: Sequence[Part]) -> int:
        """Builds the parts that are missing. Returns how many tokens it made, for the progress bar."""
        with self._in_scopes():
            return self._build(parts)

    def _build(self, parts: Sequence[Part]) -> int:
        for part in parts:
            if entry := self._checked_entry(part):
                entry.ensure()
        return 0

    def _if_missing(self, part: Part) -> Part | None:
        try:
            with only_reading():
                entry = self._entry(part.argument)
        except NotBuilt:
            return part
        return part._replace(key=entry.key) if entry and not entry.find() else None

    def _checked_entry(self, part: Part) -> Entry | None:
        entry = self._entry(part.argument)
        if entry and part.key not in (None, entry.key):
            raise other_data(entry.subject)
        return entry

    @contextlib.contextmanager
    def _in_scopes(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for scope in self._scopes:
                stack.enter_context(scope())
            yield


def other_data(subject: str) -> Exception:
    return run_error(
        f"sources: a worker finds {subject} to be other than this process does. Every machine needs the "
        "same files at the same paths, with the same times, and the same tokenizer."
    )
