"""Runs of 10^10 rows, in batches of 256 x 2048 on one CPU device, from documents of about 700 tokens. Each is
first prepared by the `prepare` command, whose time includes its imports, and whose memory is that of all its
processes. A start then runs from making the `Loader` to holding the first batch and the state, under
`cache: require`, and is the better of two fresh processes. Its memory is the process's peak resident size.

The large corpora are Megatron files of a million documents, all hard links to one pair whose tokens are a
hole in a sparse file. So the page cache holds them, as it would not hold real ones. The server is a minimal
S3 on the same machine and cores, which adds 30 ms to every request and also holds the cache; `prepare` uses
it without the delay. The mount is FUSE, adds 30 ms to every read and bypasses the page cache.

Requests are counted by the server, for 10,000 files in 100 folders: Megatron corpora of 2,000 documents, or
text files of 100 lines under the `bytes` tokenizer. Those of a start or resume are all that come before its
first batch, less one for each 1,000 keys listed. Those of a row are all the rest, over the first 16 steps, or
64 with a `shuffle_window` of 10,000. The rates of mixtures are under [gpt](#gpt).

A fresh install is a copy of the package with no compiled kernels. Its cost is the CPU time of a whole process
up to its first batch of 8 rows, from 400 JSON records under the `bytes` tokenizer, with an empty cache. A
later process uses the kernels that it left, and also has an empty cache.
"""

import compileall
import contextlib
import dataclasses
import itertools
import json
import math
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax_pretrain_data as jpd
from benchmarks.corpora import document_lengths, hollow_corpus, written
from benchmarks.harness import Worker, call
from benchmarks.loaders import BATCH, LENGTH, causal_config
from benchmarks.slow_mount import CannotMount, slow_mount
from benchmarks.slow_store import PAGE, slow_store
from benchmarks.starts import Config, state_at
from benchmarks.tasks import Figure, Size, Task
from benchmarks.timing import lowest

STEPS, RESUMED_STEP, DELAY = 10**10 // BATCH, 10**7, 0.030
DOCUMENTS_IN_A_FILE, FILES, SOURCES, WINDOW = 10**6, 10_000, 2000, 10_000
FILE_COUNTS = {"concat": (10, 1000), "best_fit": (10, 100)}
_PACKINGS = {"concat": {}, "best_fit": {"overlong": "split"}}
_ALLOW = ["duplicate_files"]  # The files of every corpus are links to one.
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


def tasks(data: Path, size: Size) -> list[Task]:
    return []


def figures(data: Path, size: Size) -> Iterator[Figure]:
    for method in FILE_COUNTS:
        yield from _starts(data, size, method)
    for format_name in ("megatron", "text"):
        yield from _requests(data, size, format_name)
    yield from _many_files(data, size)
    yield from _mount(data, size)
    yield from _fresh_install(data, size, "text", "concat")
    yield from _fresh_install(data, size, "chat", "best_fit")


@dataclasses.dataclass(frozen=True)
class _Corpus:
    """A folder in the bucket `corpora`."""

    data: Path
    name: str

    @property
    def folder(self) -> Path:
        return self.data / "corpora" / self.name

    @contextlib.contextmanager
    def on_disk(self, **keys: Any) -> Iterator[Config]:
        with tempfile.TemporaryDirectory(dir=self.data) as cache:
            yield _config([self.folder], cache_dir=cache, **keys)

    @contextlib.contextmanager
    def in_bucket(self, **keys: Any) -> Iterator[Config]:
        """It still needs a server's `storage`."""
        with tempfile.TemporaryDirectory(dir=self.data, prefix="cache") as cache:
            yield _config([f"s3://corpora/{self.name}"], cache_dir=f"s3://{Path(cache).name}", **keys)

    def prepare_in_bucket(self, config: Config) -> dict[str, float]:
        with slow_store(self.data, 0) as store:
            return prepare_cost(config | {"storage": store.storage})


def _config(paths: list[Any], **keys: Any) -> Config:
    return causal_config(list(map(str, paths)), steps=STEPS, cache="require", allow=_ALLOW, **keys)


def _linked(data: Path, name: str, count: int, write_one: Callable[[Path], object]) -> _Corpus:
    """`count` links to the files that `write_one` makes of a prefix, a hundred to a folder."""

    def write(folder: Path) -> None:
        write_one(folder / "original")
        for original in list(folder.iterdir()):
            for number in range(count):
                link = folder / f"{number // 1000}/{number // 100 % 10}/{number}{original.suffix}"
                link.parent.mkdir(parents=True, exist_ok=True)
                os.link(original, link)
            original.unlink()

    written(data / "corpora" / f"{name}-{count}", write)
    return _Corpus(data, f"{name}-{count}")


def linked_megatron(data: Path, count: int, documents: int) -> _Corpus:
    return _linked(
        data, f"megatron-{documents}", count, lambda to: hollow_corpus(to, document_lengths(documents))
    )


def _text(data: Path, count: int) -> _Corpus:
    lines = "".join(("some words " * length)[:length] + "\n" for length in document_lengths(100).tolist())
    return _linked(data, "text", count, lambda to: to.with_suffix(".txt").write_text(lines))


def prepare_cost(config: Config) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.yaml")).write_text(json.dumps(config))
        return call(
            "timing.measure_python", arguments=["-m", "jax_pretrain_data", "prepare", f"--config={path}"]
        )


def start_cost(size: Size, config: Config, state: dict[str, Any] | None = None) -> dict[str, float]:
    return lowest(
        [call("starts.first_batch", config=config, state=state) for _ in range(min(2, size.rounds))]
    )


def _starts(data: Path, size: Size, method: str) -> Iterator[Figure]:
    packing, documents = (
        {"method": method, "length": LENGTH, **_PACKINGS[method]},
        size.of(DOCUMENTS_IN_A_FILE),
    )
    memory: dict[str, list[float]] = {}
    for count in FILE_COUNTS[method]:
        corpus, name = linked_megatron(data, count, documents), f"{count * documents:,} documents, {method}"
        prepared, started, is_largest = {}, {}, count == max(FILE_COUNTS[method])
        with corpus.on_disk(packing=packing) as config:
            prepared["on disk"] = prepare_cost(config)
            started["from disk"] = start_cost(size, config)
        with corpus.in_bucket(packing=packing) as config:
            prepared["on the server"] = corpus.prepare_in_bucket(config)
            with slow_store(data, DELAY) as store:
                started["from the server"] = start_cost(size, config | {"storage": store.storage})
        for place, cost in prepared.items():
            yield Figure(f"Prepare {name}, {place}", cost["seconds"], "s")
            yield Figure("Its peak memory", cost["peak"], "MB", at_most=2000)
        for way, cost in started.items():
            yield Figure(f"Start on {name}, {way}", cost["seconds"], "s", at_most=2, headline=is_largest)
            memory.setdefault(way, []).append(cost["peak"])
            yield Figure("Its peak memory", memory[way][-1], "MB")
    for way, (small, large) in memory.items():
        yield Figure(
            f"Difference in memory between the sizes, {method}, {way}", abs(large - small), "MB", at_most=50
        )


def _requests(data: Path, size: Size, format_name: str) -> Iterator[Figure]:
    count, is_text = size.of(FILES), format_name == "text"
    corpus = _text(data, count) if is_text else linked_megatron(data, count, 2000)
    name, pages = f"{count:,} {format_name} files", math.ceil(count * (1 if is_text else 2) / PAGE)
    with corpus.in_bucket(tokenizer={"path": "bytes"} if is_text else None) as config:
        source = config["sources"]["corpus0"] = config["sources"]["corpus0"] | {"format": format_name}
        windowed = config | {"sources": {"corpus0": source | {"shuffle_window": WINDOW}}}
        corpus.prepare_in_bucket(config)
        with slow_store(data, DELAY) as store:
            # Nothing is built ahead, so each request belongs to a batch that was taken.
            here = {"storage": store.storage, "threads": 0}

            def requests(keys: Config, steps: int, state: dict[str, Any] | None = None) -> tuple[int, float]:
                """Those before the first batch, and those of each row."""
                before = store.counts.requests
                with contextlib.closing(iter(jpd.Loader(**keys | here))) as batches:
                    batches.set_state(state or batches.get_state())
                    opened = store.counts.requests
                    rows = sum(len(batch["input_ids"]) for batch in itertools.islice(batches, steps))
                return opened - before - pages, (store.counts.requests - opened) / rows

            at_start, for_a_row = requests(config, 16)
            at_resume, _ = requests(config, 1, state_at(config | here, RESUMED_STEP))
            yield Figure(f"Requests of a start on {name}, besides {pages} pages", at_start, "", at_most=10)
            yield Figure("Requests of a resume, likewise", at_resume, "", at_most=10)
            yield Figure("Requests for a row", for_a_row, "", at_most=2.1)
            yield Figure("Requests for a row, with a window", requests(windowed, 64)[1], "", at_most=0.1)
            yield Figure(
                "Time of that start", start_cost(size, config | {"storage": store.storage})["seconds"], "s"
            )


def _many_files(data: Path, size: Size) -> Iterator[Figure]:
    corpus = linked_megatron(data, size.of(FILES), 100)
    with corpus.on_disk() as config:
        name = f"{size.of(FILES):,} files on disk"
        first = call("starts.first_batch", config=config | {"cache": "auto"})
        yield Figure(f"Start on {name}, with an empty cache", first["seconds"], "s", headline=True)
        prepare_cost(config)
        yield Figure(f"Start on {name}", start_cost(size, config)["seconds"], "s")
        resumed = start_cost(size, config, state_at(config, RESUMED_STEP))
        yield Figure(
            f"Resume on {name} at step {RESUMED_STEP:,}", resumed["seconds"], "s", at_most=2, headline=True
        )
        indexes = sorted(corpus.folder.rglob("*.idx"))[: size.of(SOURCES)]
        sources = _config(indexes, cache_dir=config["cache_dir"])
        prepare_cost(sources)
        yield Figure(
            f"Start on {len(indexes):,} sources of one file",
            start_cost(size, sources)["seconds"],
            "s",
            at_most=5,
        )


def _mount(data: Path, size: Size) -> Iterator[Figure]:
    corpus = linked_megatron(data, 100, size.of(10_000))
    with contextlib.ExitStack() as stack:
        try:
            mount = stack.enter_context(slow_mount(corpus.folder, DELAY))
        except CannotMount as reason:
            print(f"The mount is left out: {reason}")
            return
        store = stack.enter_context(slow_store(data, DELAY))
        configs = {
            "the mount": causal_config([mount], allow=_ALLOW),
            "the server": causal_config([f"s3://corpora/{corpus.name}"], storage=store.storage, allow=_ALLOW),
        }
        workers, rounds = (
            {name: stack.enter_context(Worker()) for name in configs},
            {name: [] for name in configs},
        )
        for _, name in itertools.product(range(size.rounds), configs):
            arguments = {"seconds": size.seconds, "config": configs[name], "per_batch": BATCH}
            rounds[name].append(workers[name].call("loaders.steady_rate", **arguments))
    rates = {name: statistics.median(values) for name, values in rounds.items()}
    for name, rate in rates.items():
        yield Figure(f"Shuffled rows of 100 files from {name}", rate, "rows/s")
    yield Figure(
        "The mount's rate over the server's", rates["the mount"] / rates["the server"], "x", at_least=0.5
    )


def _fresh_install(data: Path, size: Size, kind: str, method: str) -> Iterator[Figure]:
    def record(text: str) -> dict[str, Any]:
        messages = [{"role": role, "content": text} for role in ("user", "assistant")]
        return {"text": text} if kind == "text" else {"messages": messages}

    def fresh_and_later() -> dict[str, float]:
        with tempfile.TemporaryDirectory(dir=data) as folder:
            package, path = Path(jpd.__file__).parent, Path(folder, "records.jsonl")
            shutil.copytree(package, Path(folder, package.name), ignore=shutil.ignore_patterns("__pycache__"))
            compileall.compile_dir(folder, quiet=1)  # as pip does
            path.write_text("".join(json.dumps(record("word " * (n % 90 + 1))) + "\n" for n in range(400)))
            config = causal_config(
                [],
                sources={kind: {"format": "json", "path": path}},
                tokenizer={"path": "bytes", "chat_template": _TEMPLATE},
                packing={"method": method, "length": LENGTH},
                batch_size=8,
            )
            costs = {}
            for when in ("fresh", "later"):
                with Worker(package=Path(folder), XDG_CACHE_HOME=folder, NUMBA_CACHE_DIR=folder) as worker:
                    costs[when] = worker.call("starts.cpu_seconds_to_first_batch", config=config)
            return costs

    cost = lowest([fresh_and_later() for _ in range(min(2, size.rounds))])
    yield Figure(f"CPU time to a first batch of {kind}, {method}, on a fresh install", cost["fresh"], "s")
    yield Figure("That of a later process", cost["later"], "s")
    yield Figure("The first over the later", cost["fresh"] / cost["later"], "x", at_most=2.5)
