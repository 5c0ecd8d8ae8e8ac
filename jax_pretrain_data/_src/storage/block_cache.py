"""An LRU cache in memory for decoded blocks of records, which loads the next ones in the background.

Each block has a slot with its own lock, so it is loaded once however many threads ask for it.
"""

import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from jax_pretrain_data._src.core.cores import usable_cores
from jax_pretrain_data._src.core.counting import divide_up

Key = TypeVar("Key", bound=Hashable)
Block = TypeVar("Block")

_MOST_THREADS = 8


class _Slot(Generic[Block]):
    def __init__(self) -> None:
        self.block: Block | None = None
        self.loading = threading.Lock()


class BlockCache(Generic[Key, Block]):
    """Drops the least recently used blocks once the sum of their `size` exceeds `capacity`.

    The background threads live only while there are blocks to load.
    """

    def __init__(self, load: Callable[[Key], Block], size: Callable[[Key], int], capacity: int) -> None:
        self._load, self._size_of, self.capacity = load, size, capacity
        self._is_closed = False
        self._most_threads = min(_MOST_THREADS, divide_up(usable_cores(), 2))  # The others build batches.
        self._reset()
        _caches.add(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._slots: collections.OrderedDict[Key, _Slot[Block]] = collections.OrderedDict()
        self._waiting: collections.deque[Key] = collections.deque()
        self._size = self._threads = 0

    def __contains__(self, key: Key) -> bool:
        """Whether the block is there, or has been asked for."""
        return key in self._slots

    def get(self, keys: Sequence[Key]) -> list[Block]:
        """The blocks with these distinct keys. The caller loads alongside the background threads."""
        with self._lock:
            slots = [self._touch(key) for key in keys]
            missing = [(key, slot) for key, slot in zip(keys, slots, strict=True) if slot.block is None]
            self._waiting.extendleft(key for key, _ in missing[1:])
            # Not in `prefetch`, where a block that is about to be named again could be the oldest.
            while self._size > self.capacity:
                self._size -= self._size_of(self._slots.popitem(last=False)[0])
        if missing:
            self._start_threads()
            for wait in (False, True):
                for key, slot in missing:
                    self._fill(key, slot, wait=wait)
        return [slot.block for slot in slots]  # type: ignore[misc]

    def prefetch(self, keys: Iterable[Key]) -> None:
        with self._lock:
            self._waiting.extend(key for key in keys if self._touch(key).block is None)
        self._start_threads()

    def close(self) -> None:
        """Ends background loading. It takes no lock, so a finalizer may call it."""
        self._is_closed = True

    def _touch(self, key: Key) -> _Slot[Block]:
        if slot := self._slots.get(key):
            self._slots.move_to_end(key)
            return slot
        self._size += self._size_of(key)
        return self._slots.setdefault(key, _Slot())

    def _fill(self, key: Key, slot: _Slot[Block], *, wait: bool) -> None:
        if slot.loading.acquire(blocking=wait):
            try:
                if slot.block is None:
                    slot.block = self._load(key)
            finally:
                slot.loading.release()

    def _start_threads(self) -> None:
        with self._lock, contextlib.suppress(RuntimeError):  # Without threads, readers load for themselves.
            while self._threads < min(self._most_threads, len(self._waiting)):
                # Not daemons: one that is stopped inside compiled code can abort the process.
                threading.Thread(target=self._work, name="jpd-blocks", daemon=False).start()
                self._threads += 1

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting or self._is_closed or not threading.main_thread().is_alive():
                    self._threads -= 1
                    return
                key = self._waiting.popleft()
                slot = self._slots.get(key)
            if slot:
                # The reader that needs the block tries again, and so meets the error at its own step.
                with contextlib.suppress(Exception):
                    self._fill(key, slot, wait=False)


def _reset_after_fork() -> None:
    """A child has none of the parent's threads, but may have the locks that they held."""
    for cache in _caches:
        cache._reset()


_caches: "weakref.WeakSet[BlockCache[Any, Any]]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_reset_after_fork)
