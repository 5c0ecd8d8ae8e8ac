"""30 MB of text become GPT-2's tokens on disk. Half is English and half is code, and no paragraph or line of
it comes twice. The English is Wikipedia articles and the docstrings of the installed Python packages, and the
code is the rest of their source.

Ours is timed as making a `Loader` with an empty cache, which runs `prepare`'s tasks itself: it checks every
record, and writes tokens with checksums, lengths, line numbers and a manifest. The plain loop uses the same
`tokenizers`: it takes 1,000 records from `json` or pyarrow, calls `encode_batch` and appends the ids to a
file. It checks nothing and keeps no lengths, and each run checks that it gives our ids. datatrove runs its
reader and `DocumentTokenizer` without shuffling. It fails with `tokenizers` 1.0, so against it we run on its
own 0.x. These three load the tokenizer afresh each time. They encode on all cores, so rates are for each
second of processor time.

The `prepare` command is timed whole, imports included, on 50 links to the file of long documents, with one
core and with two. The limit is what the machine gives the plain loop from a process on each core, with no
imports counted. The command's memory is the peak of all its processes together, for one file of 5 and of 50
copies of that text.
"""

import concurrent.futures
import dataclasses
import functools
import itertools
import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
import numpy as np
import pyarrow.parquet
import tokenizers

import jax_pretrain_data as jpd
from benchmarks import texts, venvs
from benchmarks.corpora import written
from benchmarks.harness import call
from benchmarks.tasks import Figure, Rate, Size, Task
from benchmarks.timing import CORES, cpu_seconds, measure_python, repeated

CHARACTERS, DOCUMENT_LENGTHS, COPIES = 30_000_000, (2700, 200), 50
TOKENIZER, END = "openai-community/gpt2", 50_256
_FORMATS = {"jsonl": "JSON Lines", "parquet": "Parquet"}
_UNIT = "MB/CPU-second"


def tasks(data: Path, size: Size) -> list[Task]:
    folder, tokenizer = _inputs(data, size)
    found = []
    for (suffix, format_name), length in itertools.product(_FORMATS.items(), DOCUMENT_LENGTHS):
        path = str(folder / f"{length}.{suffix}")
        arguments = {
            "path": path,
            "tokenizer": tokenizer,
            "amount": _text_megabytes(folder / f"{length}.jsonl"),
        }
        name = f"Tokenising documents of {length:,} characters from {format_name}"
        ours = Rate("prepare.our_rate", arguments, gives="checked ids and lengths, on disk")
        plain = Rate(
            "prepare.plain_rate", arguments, "A plain loop with no checks", target=0.8, gives="ids, on disk"
        )
        check = functools.partial(_check_ids, path, tokenizer)
        found.append(
            Task(name, _UNIT, ours, [plain], check=check, headline=suffix == "jsonl", tokenises=True)
        )
        if (suffix, length) == ("jsonl", DOCUMENT_LENGTHS[0]):
            ours = dataclasses.replace(ours, package=venvs.with_tokenizers_of("datatrove", data))
            peer = Rate(
                "datatrove_peer.rate", arguments, "datatrove", "datatrove", gives="ids and lengths, on disk"
            )
            found.append(Task(f"{name}, on `tokenizers` 0.x", _UNIT, ours, [peer], tokenises=True))
    return found


def figures(data: Path, size: Size) -> Iterator[Figure]:
    folder, tokenizer = _inputs(data, size)
    original = folder / f"{DOCUMENT_LENGTHS[0]}.jsonl"
    with tempfile.TemporaryDirectory(dir=data) as scratch:
        for number in range(COPIES):
            os.link(original, Path(scratch, f"{number}.jsonl"))
        one, two = (
            call("prepare.command", path=scratch, tokenizer=tokenizer, cores=n) for n in (1, min(2, CORES))
        )
        yield Figure("The command on one core", COPIES * _text_megabytes(original) / one["seconds"], "MB/s")
        yield Figure("Two cores against one", one["seconds"] / two["seconds"], "x", at_least=1.7)
        yield Figure("Limit: the same for the plain loop", _plain_speed_up(original, tokenizer), "x")
        peaks = []
        for copies in (COPIES // 10, COPIES):
            with (path := Path(scratch, "joined")).open("wb") as joined:
                joined.writelines(itertools.repeat(original.read_bytes(), copies))
            peaks.append(call("prepare.command", path=path, tokenizer=tokenizer, cores=CORES)["peak"])
            yield Figure(f"Peak memory for one file of {path.stat().st_size / 1e6:,.0f} MB", peaks[-1], "MB")
    yield Figure("Growth of memory at ten times the data", peaks[1] / peaks[0], "x", at_most=1.1)


def command(path: str, tokenizer: str, cores: int) -> dict[str, float]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    with tempfile.TemporaryDirectory() as folder:
        keys = _config(path, tokenizer, folder) | {"allow": ["duplicate_files"]}
        (config := Path(folder, "run.yaml")).write_text(json.dumps(keys))
        return measure_python(["-m", "jax_pretrain_data", "prepare", f"--config={config}"])


def _plain_speed_up(path: Path, tokenizer: str) -> float:
    def seconds(core: int) -> float:
        return call("prepare.plain_seconds", path=path, tokenizer=tokenizer, core=core)

    cores = sorted(os.sched_getaffinity(0))[:2]
    alone = seconds(cores[0])
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return len(cores) * alone / max(pool.map(seconds, cores))


def plain_seconds(path: str, tokenizer: str, core: int) -> float:
    os.sched_setaffinity(0, [core])
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(COPIES // 5):
            _plain_loop(path, tokenizer, Path(folder, "tokens"))
    return time.perf_counter() - started


def our_rate(seconds: float, path: str, tokenizer: str, amount: float) -> float:
    def tokenise() -> float:
        jpd.Loader(**_config(path, tokenizer, tempfile.mkdtemp(dir=caches)))
        return amount

    with tempfile.TemporaryDirectory() as caches:
        return repeated(tokenise, seconds, cpu_seconds)


def plain_rate(seconds: float, path: str, tokenizer: str, amount: float) -> float:
    def tokenise() -> float:
        _plain_loop(path, tokenizer, Path(tempfile.mkdtemp(dir=outputs), "tokens"))
        return amount

    with tempfile.TemporaryDirectory() as outputs:
        return repeated(tokenise, seconds, cpu_seconds)


def _config(path: str, tokenizer: str, cache_dir: str) -> dict[str, object]:
    return {
        "sources": {"text": {"format": "arrow" if path.endswith(".parquet") else "json", "path": path}},
        "tokenizer": {"path": tokenizer, "eos_id": END},
        "packing": {"method": "concat", "length": 2048},
        "batch_size": 256,
        "shuffle": False,
        "epochs": 1,
        "cache_dir": cache_dir,
    }


def _batches_of_texts(path: str) -> Iterator[list[str]]:
    if path.endswith(".parquet"):
        yield from (
            batch["text"].to_pylist() for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1000)
        )
        return
    with open(path, encoding="utf-8") as lines:
        while batch := [json.loads(line)["text"] for line in itertools.islice(lines, 1000)]:
            yield batch


def _plain_loop(path: str, tokenizer: str, output: Path) -> None:
    encoder, end = tokenizers.Tokenizer.from_file(tokenizer).compile(), np.array([END], np.uint32)
    with output.open("wb") as tokens:
        for batch in _batches_of_texts(path):
            pieces = []
            for encoding in encoder.encode_batch(batch, add_special_tokens=False):
                pieces += [np.from_dlpack(encoding.ids_dlpack), end]
            np.concatenate(pieces).astype(np.uint16).tofile(tokens)


def _check_ids(path: str, tokenizer: str) -> None:
    if tokenizers.__version__.startswith("0."):
        raise SystemExit(f"The plain loop needs tokenizers 1.0 or later, not {tokenizers.__version__}.")
    with tempfile.TemporaryDirectory() as folder:
        _plain_loop(path, tokenizer, Path(folder, "tokens"))
        ours = [
            batch["input_ids"][batch["segment_ids"] > 0]
            for batch in jpd.Loader(**_config(path, tokenizer, folder))
        ]
        if not np.array_equal(np.concatenate(ours), np.fromfile(Path(folder, "tokens"), np.uint16)):
            raise RuntimeError(f"The plain loop does not give our ids for {path}.")


def _text_megabytes(path: Path) -> float:
    with open(path, encoding="utf-8") as lines:
        return sum(len(json.loads(line)["text"].encode()) for line in lines) / 1e6


def _inputs(data: Path, size: Size) -> tuple[Path, str]:
    """The folder of texts, and the tokenizer's file."""
    download = functools.partial(huggingface_hub.hf_hub_download, TOKENIZER, "tokenizer.json")
    tokenizer = written(data / "tokenizer", lambda folder: download(local_dir=folder)) / "tokenizer.json"
    return written(data / "text", lambda folder: _write_texts(folder, size)), str(tokenizer)


def _write_texts(folder: Path, size: Size) -> None:
    for length, documents in zip(
        DOCUMENT_LENGTHS, texts.documents(size.of(CHARACTERS), DOCUMENT_LENGTHS), strict=True
    ):
        lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents)
        (folder / f"{length}.jsonl").write_text("".join(lines), encoding="utf-8")
        pyarrow.parquet.write_table(pyarrow.table({"text": documents}), folder / f"{length}.parquet")
