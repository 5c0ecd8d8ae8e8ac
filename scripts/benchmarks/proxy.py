"""How soon a proxy run starts, and how well `inspect` estimates, from 10 GB of text that is not prepared.

The text is copies of 30 MB, half English and half code, in documents of log-normal length with a mean of
2,700 characters. The true counts of GPT-2's tokens come from tokenising one copy. In plain JSON Lines the
topics lie apart: as three sources of linked files, and as one file with all its English before all its code.
In the compressed and Parquet files they are shuffled, and 60 files that start at different documents are
linked.

A start is timed from making a `Loader` with `shrink_to: 0.001` and an empty cache to its first batch, in a
fresh process with compiled kernels. Its epochs are compared with those that the true counts give the whole
run. `inspect` is timed as a command on the whole run, imports included. The files were just written, so some
may be in the page cache. This section needs 11 GB of disk.
"""

import gzip
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import numpy as np
import pyarrow
import pyarrow.parquet
import tokenizers

from benchmarks import texts
from benchmarks.harness import call
from benchmarks.tasks import Figure, Size, Task

CHARACTERS, TEXT_BYTES, MEAN_CHARACTERS, SHARE, TOKENS = 30_000_000, 10**10, 2700, 0.001, 10**10
TOKENIZER = "openai-community/gpt2"
_STARTS = 60


class _Text(NamedTuple):
    documents: list[str]
    tokens: int

    def lines(self) -> bytes:
        return "".join(json.dumps({"text": text}) + "\n" for text in self.documents).encode()


class _Source(NamedTuple):
    format: str
    path: Path
    tokens: int
    weight: float = 1


def tasks(data: Path, size: Size) -> list[Task]:
    return []


def figures(data: Path, size: Size) -> Iterator[Figure]:
    tokenizer = huggingface_hub.hf_hub_download(TOKENIZER, "tokenizer.json")
    english, code = _topics(size.of(CHARACTERS), tokenizers.Tokenizer.from_file(tokenizer).compile())
    copies = size.of(TEXT_BYTES // CHARACTERS)
    both = english.documents + code.documents
    mixed = [both[number] for number in np.random.default_rng(0).permutation(len(both))]
    pieces = [_Text(mixed[number::_STARTS], 0) for number in range(_STARTS)]
    tokens = copies * (english.tokens + code.tokens)

    def mixture(folder: Path) -> dict[str, _Source]:
        shares = {"web": (english, 1.4, 0.5), "code": (code, 0.5, 0.3), "small": (english, 0.1, 0.2)}
        sources = {}
        for name, (text, part, weight) in shares.items():
            count = max(1, round(part * copies))
            path = _linked(folder / name, count, ".jsonl", [text.lines()], _join)
            sources[name] = _Source("json", path, count * text.tokens, weight)
        return sources

    def one_file(folder: Path, name: str, parts: Sequence[bytes]) -> dict[str, _Source]:
        _join(folder / name, parts)
        return {"text": _Source("json", folder / name, tokens)}

    def links(folder: Path, suffix: str, parts: Sequence[Any], write: Any = _join) -> dict[str, _Source]:
        path = _linked(folder / "text", copies, suffix, parts, write)
        return {"text": _Source("arrow" if suffix == ".parquet" else "json", path, tokens)}

    gzipped = [gzip.compress(piece.lines(), 6) for piece in pieces]
    zstandard = [pyarrow.compress(piece.lines(), "zstd", asbytes=True) for piece in pieces]
    tables = [pyarrow.table({"text": piece.documents}) for piece in pieces]
    layouts: dict[str, Callable[[Path], dict[str, _Source]]] = {
        "Three sources of JSON Lines": mixture,
        "One file of JSON Lines": lambda folder: one_file(
            folder, "a.jsonl", [english.lines()] * copies + [code.lines()] * copies
        ),
        "Gzip files": lambda folder: links(folder, ".jsonl.gz", gzipped),
        "One gzip file": lambda folder: one_file(folder, "a.jsonl.gz", gzipped * copies),
        "Zstandard files": lambda folder: links(folder, ".jsonl.zst", zstandard),
        "Parquet files": lambda folder: links(folder, ".parquet", tables, _write_parquet),
    }
    for number, (name, write) in enumerate(layouts.items()):
        with tempfile.TemporaryDirectory(dir=data) as scratch:
            sources = write(Path(scratch))
            # At a smaller size the share is larger, so that it still holds records.
            share = min(0.5, SHARE / size.share**2)
            if not number:  # The first run compiles the kernels.
                list(
                    _measure(
                        name,
                        {"small": _Source(*sources["small"][:-1])},
                        tokenizer,
                        share,
                        Path(scratch, "first"),
                    )
                )
            yield from _measure(name, sources, tokenizer, share, Path(scratch, "cache"))


def _measure(
    name: str, sources: dict[str, _Source], tokenizer: str, share: float, cache: Path
) -> Iterator[Figure]:
    config = {
        "sources": {key: {"format": own.format, "path": str(own.path)} for key, own in sources.items()},
        "weights": {key: own.weight for key, own in sources.items()},
        "tokenizer": {"path": tokenizer, "eos_id": 50_256},
        "packing": {"method": "concat", "length": 2048},
        "transforms": [{"kind": "next_token"}],
        "batch_size": 8,
        "tokens": TOKENS,
        "allow": ["duplicate_files"],  # They are links.
    }
    proxy = config | {"shrink_to": share, "cache_dir": str(cache / "proxy")}
    yield Figure(f"{name}: first batch", call("starts.first_batch", config=proxy)["seconds"], "s", at_most=10)
    found = _inspect(proxy, cache)["sources"]
    errors = [found[key]["epochs"] / (TOKENS * own.weight / own.tokens) - 1 for key, own in sources.items()]
    yield Figure(f"{name}: largest error of a source's epochs", 100 * max(map(abs, errors)), "%", at_most=5)
    started = time.perf_counter()
    found = _inspect(config | {"cache_dir": str(cache / "whole")}, cache)["sources"]
    yield Figure(f"{name}: `inspect`", time.perf_counter() - started, "s", at_most=10)
    errors = [found[key]["available"] / own.tokens - 1 for key, own in sources.items()]
    yield Figure(f"{name}: largest error of a source's tokens", 100 * max(map(abs, errors)), "%", at_most=5)


def _inspect(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    (path := folder / "run.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-m", "jax_pretrain_data", "inspect", f"--config={path}", "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def _topics(characters: int, tokenizer: Any) -> Iterator[_Text]:
    """English, and code. A document's tokens include its end token."""
    rng = np.random.default_rng(0)
    for text in texts.topics(characters):
        lengths = rng.lognormal(np.log(MEAN_CHARACTERS) - 0.5, 1, 2 * len(text) // MEAN_CHARACTERS)
        bounds = [0, *(1 + lengths.astype(int)).cumsum().tolist()]
        documents = [text[start:stop] for start, stop in itertools.pairwise(bounds) if start < len(text)]
        documents = [
            document.replace("<|endoftext|>", "") for document in rng.permutation(np.array(documents, object))
        ]
        yield _Text(
            documents,
            sum(len(one.ids) + 1 for one in tokenizer.encode_batch(documents, add_special_tokens=False)),
        )


def _linked(folder: Path, count: int, suffix: str, parts: Sequence[Any], write: Any) -> Path:
    """So many files, each with all the parts. As many as there are parts start at different ones."""
    folder.mkdir()
    paths = [folder / f"{number:04}{suffix}" for number in range(count)]
    for number, path in enumerate(paths):
        if number < len(parts):
            write(path, [*parts[number:], *parts[:number]])
        else:
            os.link(paths[number % len(parts)], path)
    return folder


def _join(path: Path, parts: Sequence[bytes]) -> None:
    with path.open("wb") as stream:
        stream.writelines(parts)


def _write_parquet(path: Path, tables: Sequence[pyarrow.Table]) -> None:
    pyarrow.parquet.write_table(pyarrow.concat_tables(tables), path, row_group_size=1000)
