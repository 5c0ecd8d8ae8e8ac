"""A corpus that is larger than memory is always cold. Here one Megatron file of 500M int32 tokens (2 GB), in
documents of about 700, is evicted from the page cache with `posix_fadvise`. A new loader then gives shuffled
batches of 512 Ki tokens until it has read a quarter of that size from the disk, and all is repeated. So
hardly a page is found in memory. Making the loader is not timed, and its index and plan are not evicted. Disk
bytes are those of `/proc/self/io`, over a run of two batches. Linux reads whole pages of 4 kB.

Release 2 mapped its files, as nanoGPT's loop does. The threads read each row with `pread`. Both of these
peers give ids and targets as NumPy arrays, and ours gives all five token fields as `jax.Array`s on one CPU
device.

The warm tasks are those of [gpt](#gpt) in which reading, where release 2 mapped, costs the least and the
most.
"""

import contextlib
import dataclasses
import gc
import os
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import releases
from benchmarks import gpt, numpy_peers, venvs
from benchmarks.corpora import random_corpus
from benchmarks.harness import Worker
from benchmarks.loaders import BATCH, FIVE_FIELDS, LENGTH, MILLIONS, causal_config, new_loader, one_device
from benchmarks.tasks import Figure, Rate, Size, Task

TOKENS, VOCABULARY = 500_000_000, 128_256
_ROWS = {
    "GPT rows of 8,192": {"method": "concat", "length": 8192},
    "GPT rows of 1,024": {"method": "concat", "length": 1024},
    "Whole documents (best_fit) in rows of 8,192": {
        "method": "best_fit",
        "length": 8192,
        "overlong": "split",
    },
}
_UNIT, _WIDTH, _STEPS = "M tokens/s", 4, 2


def tasks(data: Path, size: Size) -> list[Task]:
    prefix, made = _corpus(data, size), []
    _check_evictable(f"{prefix}.bin")
    for name, packing in _ROWS.items():
        ours = Rate("disk.cold_rate", {"config": _config(prefix, packing)}, gives=FIVE_FIELDS)
        peers = [] if made else _cold_peers(prefix, packing["length"])
        references = [_on_release_2(ours, target=5)]
        made.append(Task(f"{name} from a cold disk", _UNIT, ours, peers, references, headline=bool(peers)))
    one_file = gpt.one_file(data, size)
    concat, best_fit = gpt.ours(one_file), gpt.ours(gpt.mixture(data, size), packing=gpt.BEST_FIT)
    return [
        *made,
        Task(
            "GPT rows from one warm file",
            _UNIT,
            concat,
            references=[_on_release_2(concat, target=0.9), gpt.nanogpt(one_file[0][0], target=1.5)],
        ),
        Task(
            f"Whole documents (best_fit) from {gpt.SOURCES * gpt.FILES:,} warm files",
            _UNIT,
            best_fit,
            references=[_on_release_2(best_fit, target=0.9)],
        ),
    ]


def figures(data: Path, size: Size) -> Iterator[Figure]:
    with Worker() as tree, Worker(package=_release_2()) as release:
        for name, packing in _ROWS.items():
            config = _config(_corpus(data, size), packing)
            ours, theirs = (worker.call("disk.waste", config=config) for worker in (tree, release))
            is_headline = packing["length"] == 8192
            yield Figure(f"{name}, disk bytes for each one used", ours, "x", at_most=3, headline=is_headline)
            yield Figure("The same for release 2", theirs, "x")


def cold_rate(seconds: float, config: dict[str, Any]) -> float:
    def start() -> Iterator[Any]:
        return iter(new_loader(**config, seed=random.getrandbits(31), sharding=one_device()))

    return _cold_rate(seconds, start, _tokens_file(config))


def cold_peer_rate(seconds: float, loop: str, path: str, **keys: Any) -> float:
    return _cold_rate(seconds, lambda: numpy_peers.LOOPS[loop](path, "<i4", **keys), path)


def waste(config: dict[str, Any]) -> float:
    """The bytes that come from the disk for each byte of tokens in the batches."""
    list(new_loader(**config, steps=1))  # Imports and kernels come from the disk too.
    loader = new_loader(**config, steps=_STEPS, seed=1)
    _evict(_tokens_file(config))
    before = _disk_bytes()
    tokens = sum(int((batch["segment_ids"] > 0).sum()) for batch in loader)
    return (_disk_bytes() - before) / (_WIDTH * tokens)


def _cold_rate(seconds: float, start: Callable[[], Any], path: str) -> float:
    count, spent, most = 0, 0.0, os.path.getsize(path) // 4
    while spent < seconds:
        with contextlib.closing(start()) as batches:
            _evict(path)
            before, started = _disk_bytes(), time.perf_counter()
            for _ in batches:
                count += 1
                if _disk_bytes() - before > most or spent + time.perf_counter() - started > seconds:
                    break
            spent += time.perf_counter() - started
        del batches
    gc.collect()  # Pages that this process maps could not be evicted by the next.
    return count * MILLIONS / spent


def _evict(path: str) -> None:
    gc.collect()  # The pages of an earlier loader's map would stay.
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _disk_bytes() -> int:
    return int(Path("/proc/self/io").read_text().partition("\nread_bytes:")[2].split()[0])


def _check_evictable(path: str) -> None:
    with open(path, "rb") as file:
        os.fsync(file)
        _evict(path)
        before = _disk_bytes()
        file.read(1)
    if _disk_bytes() == before:
        raise SystemExit(f"{path} cannot be made cold. Name a folder on a local disk with --data.")


def _corpus(data: Path, size: Size) -> str:
    return random_corpus(data / "wide", size.of(TOKENS), vocabulary=VOCABULARY)


def _config(prefix: str, packing: dict[str, Any]) -> dict[str, Any]:
    return causal_config([prefix], packing=packing, batch_size=BATCH * LENGTH // packing["length"])


def _tokens_file(config: dict[str, Any]) -> str:
    return f"{config['sources']['corpus0']['path']}.bin"


def _cold_peers(prefix: str, length: int) -> list[Rate]:
    keys = {"path": f"{prefix}.bin", "batch_size": BATCH * LENGTH // length, "length": length}
    function, threads = "disk.cold_peer_rate", [{"threads": count} for count in (8, 64)]
    return [
        Rate(
            function, keys | {"loop": "preads"}, "Threads that read rows", None, threads, gives=gpt.TWO_FIELDS
        ),
        Rate(function, keys | {"loop": "nanogpt"}, "nanoGPT's loop", gives=gpt.TWO_FIELDS),
    ]


def _release_2() -> Path:
    return releases.unpack(releases.LAST_RELEASE, venvs.folder() / "commits")


def _on_release_2(rate: Rate, target: float) -> Rate:
    return dataclasses.replace(rate, name="Release 2", package=_release_2(), target=target)
