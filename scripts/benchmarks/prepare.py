"""30 MB of text become GPT-2's tokens on disk. Half is English and half is code, and no paragraph or line of
it comes twice. The English is Wikipedia articles and the docstrings of the installed Python packages, and the
code is the rest of their source.

Ours is timed as making a `Loader` with an empty cache, which runs `prepare`'s tasks itself: it checks every
record, and writes tokens with checksums, lengths, line numbers and a manifest. The plain loop uses the same
`tokenizers`: it takes 1,000 records from `json` or pyarrow, calls `encode_batch` and appends the ids to a
file. It checks nothing and keeps no lengths, and each run checks that it gives our ids. datatrove runs its
reader and `DocumentTokenizer` without shuffling. These three load the tokenizer afresh each time. They encode
on all cores, so rates are for each second of processor time.

Conversations have 8 exchanges of 200 characters a message, under SmolLM2's tokenizer and a ChatML template
with `generation` marks. transformers' `apply_chat_template` gets them in batches of 1,000, and returns ids
and masks. Each side has the newest `tokenizers` that it allows. Loading the tokenizer is timed only for ours,
of whose time it takes about an eighth.

The `prepare` command is timed whole, imports included, on 50 links to the file of long documents, with one
core and with two. The limit is what the machine gives the plain loop from a process on each core, with no
imports counted. The command's memory is the peak of all its processes together, for one file of 5 and of 50
copies of that text.
"""

import concurrent.futures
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
from benchmarks import texts
from benchmarks.corpora import written
from benchmarks.harness import call
from benchmarks.tasks import Figure, Rate, Size, Task
from benchmarks.timing import CORES, cpu_seconds, measure_python, repeated

CHARACTERS, DOCUMENT_LENGTHS, CONVERSATIONS, COPIES = 30_000_000, (2700, 200), 2000, 50
TOKENIZER, END = "openai-community/gpt2", 50_256
CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}"
    "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_FORMATS = {"jsonl": "JSON Lines", "parquet": "Parquet"}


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
        peers = [Rate("prepare.plain_rate", arguments, "A plain loop with no checks", target=0.8)]
        if suffix == "jsonl":
            peers.append(Rate("datatrove_peer.rate", arguments, "datatrove", "datatrove"))
        task = Task(
            f"Tokenising documents of {length:,} characters from {format_name}",
            "MB/CPU-second",
            Rate("prepare.our_rate", arguments),
            peers,
            check=functools.partial(_check_ids, path, tokenizer),
            headline=suffix == "jsonl",
        )
        found.append(task)
    chat = {"path": str(folder / "chat.jsonl"), "tokenizer": CHAT_TOKENIZER, "template": TEMPLATE}
    chat["amount"] = size.of(CONVERSATIONS)
    peer = Rate("transformers_peer.conversation_rate", chat, "transformers", "trl", target=5)
    ours = Rate("prepare.our_rate", chat)
    return [
        *found,
        Task("Tokenising conversations, with masks", "records/CPU-second", ours, [peer], headline=True),
    ]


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


def our_rate(seconds: float, path: str, tokenizer: str, amount: float, template: str | None = None) -> float:
    def tokenise() -> float:
        jpd.Loader(**_config(path, tokenizer, tempfile.mkdtemp(dir=caches), template))
        return amount

    with tempfile.TemporaryDirectory() as caches:
        return repeated(tokenise, seconds, cpu_seconds)


def plain_rate(seconds: float, path: str, tokenizer: str, amount: float) -> float:
    def tokenise() -> float:
        _plain_loop(path, tokenizer, Path(tempfile.mkdtemp(dir=outputs), "tokens"))
        return amount

    with tempfile.TemporaryDirectory() as outputs:
        return repeated(tokenise, seconds, cpu_seconds)


def _config(path: str, tokenizer: str, cache_dir: str, template: str | None = None) -> dict[str, object]:
    return {
        "sources": {"text": {"format": "arrow" if path.endswith(".parquet") else "json", "path": path}},
        "tokenizer": {"path": tokenizer} | ({"chat_template": template} if template else {"eos_id": END}),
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
    def write_lines(name: str, records: list[dict[str, object]]) -> None:
        lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")

    for length, documents in zip(
        DOCUMENT_LENGTHS, texts.documents(size.of(CHARACTERS), DOCUMENT_LENGTHS), strict=True
    ):
        write_lines(str(length), [{"text": text} for text in documents])
        pyarrow.parquet.write_table(pyarrow.table({"text": documents}), folder / f"{length}.parquet")
    messages = [
        {"role": role, "content": text}
        for role, text in zip(itertools.cycle(["user", "assistant"]), documents)
    ]
    write_lines("chat", [{"messages": messages[16 * n : 16 * n + 16]} for n in range(size.of(CONVERSATIONS))])
