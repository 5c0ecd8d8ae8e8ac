"""Other systems' files, read in place. Flat tokens are the 100M uint16 ids of a Megatron corpus without its
index, bounded by their end token. The MDS shards hold 50M ids in records of 2048 int32, as LLM Foundry writes
them. Both are shuffled into batches of 256 x 2048. Ours gives all five token fields as `jax.Array`s; Mosaic's
`StreamingDataset` stops at a torch tensor of ids. The WebDataset shards hold the photos of the `image`
section, each with a caption and JSON, and get the same random crop. Ours tokenises the caption too. The
`webdataset` library streams shards through a shuffle buffer. No index is timed.
"""

import io
import json
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import image
from benchmarks.corpora import END, VOCABULARY, random_corpus, written
from benchmarks.harness import call
from benchmarks.loaders import BATCH, LENGTH, MILLIONS, causal_config
from benchmarks.tasks import WORKER_COUNTS, Figure, Rate, Size, Task
from benchmarks.timing import CORES

FLAT_TOKENS, MDS_TOKENS, SHARDS, RECORDS = 100_000_000, 50_000_000, 8, 256

_UNIT, _VENV = "M tokens/s", "torchvision"


def tasks(data: Path, size: Size) -> list[Task]:
    return [_flat_tokens(data, size), _mds(data, size), _webdataset(data, size)]


def figures(data: Path, size: Size) -> Iterator[Figure]:
    return iter(())


def _token_rate(name: str = "jax_pretrain_data", target: float | None = None, **source: Any) -> Rate:
    arguments = {
        "config": causal_config([], sources={"corpus": source}),
        "per_batch": MILLIONS,
        "on_device": True,
    }
    return Rate("loaders.steady_rate", arguments, name, target=target)


def _flat_tokens(data: Path, size: Size) -> Task:
    prefix = random_corpus(data / "corpus", size.of(FLAT_TOKENS))
    folder = written(data / "flat", lambda folder: os.link(f"{prefix}.bin", folder / "train.bin"))
    return Task(
        "GPT rows from flat tokens",
        _UNIT,
        _token_rate(format="tokens", path=folder, dtype="uint16", ends_with=END),
        references=[_token_rate("Ours from Megatron's format", 0.9, format="megatron", path=prefix)],
    )


def _mds(data: Path, size: Size) -> Task:
    shape = {"rows": size.of(MDS_TOKENS) // LENGTH, "length": LENGTH, "vocabulary": VOCABULARY}
    folder = written(
        data / "mds", lambda folder: call("mosaic_peer.write_mds", venv=_VENV, folder=folder, **shape)
    )
    arguments = {"folder": folder, "batch_size": BATCH, "length": LENGTH}
    return Task(
        "GPT rows from MDS shards",
        _UNIT,
        _token_rate(format="mds", path=folder),
        peers=[
            Rate("mosaic_peer.token_rate", arguments, "Mosaic's StreamingDataset", _VENV, WORKER_COUNTS, 5)
        ],
    )


def _webdataset(data: Path, size: Size) -> Task:
    photos = sorted(written(data / "photos", image.write_photos).glob("*.jpg"))
    folder = written(data / "shards", lambda folder: write_shards(folder, photos, max(16, size.of(RECORDS))))
    config = {
        "sources": {"pairs": {"format": "webdataset", "path": folder}},
        "tokenizer": {"path": "bytes"},
        "transforms": [{"kind": "decode_image", "size": image.SIDE}, {"kind": "tokenize_text", "length": 77}],
        "batch_size": image.BATCH,
        "threads": CORES,
    }

    def peer(decoder: str, name: str, target: float | None = None) -> Rate:
        arguments = {"folder": folder, "batch_size": image.BATCH, "side": image.SIDE, "decoder": decoder}
        return Rate("webdataset_peer.image_rate", arguments, name, _VENV, image.WORKER_COUNTS, target)

    return Task(
        "Random crops from WebDataset shards",
        "images/s",
        Rate("loaders.steady_rate", {"config": config, "per_batch": image.BATCH}),
        peers=[
            peer("pillow", "webdataset with Pillow and torchvision", target=2),
            peer("torchvision", "webdataset with torchvision's own decoder"),
        ],
    )


def write_shards(folder: Path, photos: list[Path], records: int) -> None:
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard:05}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for number in range(records):
                members = {
                    "jpg": photos[number % len(photos)].read_bytes(),
                    "json": json.dumps({"url": f"photos/{number}.jpg", "similarity": 0.3}).encode(),
                    "txt": f"photo number {number}".encode(),
                }
                for extension, content in members.items():
                    header = tarfile.TarInfo(f"{shard:05}{number:04}.{extension}")
                    header.size = len(content)
                    archive.addfile(header, io.BytesIO(content))
