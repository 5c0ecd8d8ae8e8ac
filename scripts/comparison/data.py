"""Small random data in every format. It is ordinary, but for the folder `untidy`, which checks refuse."""

import base64
import gzip
import io
import itertools
import json
import pickle
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import jax_pretrain_data as jpd
from comparison import writers
from releases import ROOT
from samples import bert, retro
from tests.formats import toy_tfds

BERT_WIDTH = 32
FILES = 3  # in each folder
END = 256  # the byte tokenizer's
Record = dict[str, Any]


def write(folder: Path) -> None:
    random = np.random.default_rng(0)
    for number in range(FILES):
        _write_text(folder, number, random)
        _write_bert(folder, number, random)
        _write_pairs(folder / "pairs", number, random)
        _write_tokens(folder / "tokens", number, random)
        _write_image_folders(folder, number, random)
        for name, (make, extensions) in CONTENTS.items():
            records = [make(random) | {"score": place % 5} for place in range(random.integers(20, 60))]
            _write_records(folder / name, number, records, extensions)
        # The narrow corpora are large enough to have their lengths cached.
        for name, count in (("narrow", 9000), ("wide", 300), ("small", 20)):
            documents = [random.integers(1, END, _length(random)) for _ in range(count)]
            documents[0] = np.array([1, 70_000 if name == "wide" else 2])
            jpd.sources.Megatron.write(folder / "megatron" / name / str(number), documents)
    _write_untidy(folder / "untidy", random)
    writers.write_jsonl(folder / "takedowns.jsonl", [{"file": "1.jsonl", "record": n} for n in (0, 7)])
    shutil.copytree(ROOT / "tests/data/formats", folder / "others")  # as other people's libraries wrote them
    (folder / "retro").mkdir()
    retro.write(folder / "retro")
    toy_tfds.prepare(folder / "tfds")


def _length(random: np.random.Generator) -> int:
    """Mostly short, sometimes empty, and sometimes longer than any row."""
    return int(random.choice([0, random.integers(1, 24), random.integers(24, 150)], p=[0.03, 0.85, 0.12]))


def _words(random: np.random.Generator, count: int) -> str:
    return " ".join(random.choice(["a", "sea", "été", "of", "tokens", "海", "so."], count))


def _ids(random: np.random.Generator) -> Record:
    return {"input_ids": random.integers(1, END, 2 + _length(random)).tolist()}


def _labelled_ids(random: np.random.Generator) -> Record:
    ids = _ids(random)["input_ids"]
    prompt = int(random.integers(len(ids)))
    return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def _conversation(random: np.random.Generator) -> Record:
    roles = ["user", "assistant"] * int(random.integers(1, 4))
    return {"messages": [{"role": role, "content": _words(random, random.integers(1, 4))} for role in roles]}


def _picture(random: np.random.Generator) -> bytes:
    pixels = random.integers(256, size=(random.integers(9, 40), random.integers(9, 40), 3), dtype=np.uint8)
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, str(random.choice(["JPEG", "PNG"])))
    return stream.getvalue()


def _valued_ids(random: np.random.Generator) -> Record:
    ids = _ids(random)["input_ids"]
    return {"input_ids": ids, "advantages": random.random(len(ids)).tolist(), "reward": random.random()}


def _preference(random: np.random.Generator) -> Record:
    return {
        "prompt": f"{_words(random, 2)}?",
        "chosen": _words(random, 2),
        "rejected": f"no {_words(random, 1)}",
    }


def _chat_preference(random: np.random.Generator) -> Record:
    return {
        name: [{"role": "user" if name == "prompt" else "assistant", "content": text}]
        for name, text in _preference(random).items()
    }


def _illustrated(random: np.random.Generator) -> Record:
    paths = [
        f"classes/{random.choice(_CLASSES)}/0-{random.integers(4)}.jpg" for _ in range(random.integers(3))
    ]
    messages = _conversation(random)["messages"][:2]
    messages[0]["content"] = "<image>" * len(paths) + messages[0]["content"]
    return {"messages": messages, "images": paths}


_CLASSES = ["cat", "dog", "owl"]
_NESTED = ["jsonl", "parquet", "feather", "lmdb", "mds"]
# For each kind of record, what makes one, and the extensions of the files that can hold it.
CONTENTS = {
    "text": (lambda random: {"text": _words(random, 1 + _length(random) // 4)}, [*writers.BY_EXTENSION]),
    "ids": (_ids, [*_NESTED, "tfrecord"]),
    "labelled": (_labelled_ids, [*_NESTED, "tfrecord"]),
    "valued": (_valued_ids, _NESTED),
    "chat": (_conversation, _NESTED),
    "completion": (
        lambda random: {"prompt": f"{_words(random, 2)}?", "completion": _words(random, 3)},
        [*_NESTED, "csv", "tfrecord"],
    ),
    "preferences": (_preference, [*_NESTED, "csv"]),
    "chat_preferences": (_chat_preference, _NESTED),
    "illustrated": (_illustrated, ["jsonl", "parquet"]),
    "numbers": (lambda random: {"x": random.random(3).tolist(), "y": int(random.integers(9))}, _NESTED),
    "images": (
        lambda random: {"image": _picture(random), "text": _words(random, 3)},
        ["parquet", "feather", "lmdb", "mds", "tar", "tfrecord"],
    ),
}


def _write_records(folder: Path, number: int, records: list[Record], extensions: list[str]) -> None:
    for extension in extensions:
        (folder / extension).mkdir(parents=True, exist_ok=True)
        _, write_file = writers.BY_EXTENSION[extension]
        write_file(folder / extension / f"{number}.{extension}", records)
    (folder / "python.pickle").write_bytes(pickle.dumps(records))


def _write_tokens(folder: Path, number: int, random: np.random.Generator) -> None:
    documents = [np.array([*_ids(random)["input_ids"], END], "<u2") for _ in range(60)]
    for name in ("bin", "npy", "mds"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    np.concatenate(documents).tofile(folder / f"bin/{number}.bin")
    np.save(folder / f"npy/{number}.npy", np.concatenate(documents).astype(np.int32))
    writers.write_mds(folder / f"mds/{number}.mds", [{"tokens": ids.tobytes()} for ids in documents])


def _write_image_folders(folder: Path, number: int, random: np.random.Generator) -> None:
    for root, classes in {
        "classes": _CLASSES,
        "captioned": _CLASSES,
        "untidy/numbered": ["1", "2", "10"],
    }.items():
        for name, place in itertools.product(classes, range(4)):
            path = folder / root / name / f"{number}-{place}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_picture(random))
            if root == "captioned":
                path.with_suffix(".txt").write_text(_words(random, 3), encoding="utf-8")


def _write_untidy(folder: Path, random: np.random.Generator) -> None:
    first, second = ([{"text": _words(random, 4)} for _ in range(30)] for _ in range(2))
    shifted = [{"input_ids": [*range(1, n)], "labels": [*range(2, n + 1)]} for n in range(5, 50)]
    files = {
        "splits/train.jsonl": first,
        "splits/validation.jsonl": second,
        "copies/0.jsonl": first,
        "copies/1.jsonl": first,
        "unread/0.jsonl": first + second,
        "unread/1.jsonl.bak2": second,
        "templated/0.jsonl": [{"text": record["text"] + "<eos>"} for record in first + second],
        "echoed/0.jsonl": [
            {"prompt": one["text"], "completion": f"{one['text']} too"} for one in first + second
        ],
        "shifted/0.jsonl": shifted,
    }
    for name, records in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        writers.write_jsonl(folder / name, records)


def _write_text(folder: Path, number: int, random: np.random.Generator) -> None:
    lines = [_words(random, _length(random) // 4).encode() for _ in range(80)]
    (folder / "lines").mkdir(parents=True, exist_ok=True)
    (folder / "lines" / f"{number}.txt.gz").write_bytes(gzip.compress(b"\n".join(lines)))
    lines[5 + number] = b"not \xff UTF-8"
    (folder / "bad_lines").mkdir(exist_ok=True)
    (folder / "bad_lines" / f"{number}.txt").write_bytes(b"\n".join(lines))


def _write_bert(folder: Path, number: int, random: np.random.Generator) -> None:
    examples = bert.make_examples(random.integers(8, BERT_WIDTH + 1, 70), BERT_WIDTH, seed=number)
    for layout in ("padded", "dense", "varlen", "packed"):
        path = folder / "bert" / layout / f"{number}.hdf5"
        path.parent.mkdir(parents=True, exist_ok=True)
        storage = {"compression": "gzip"} if number % 2 else {}
        getattr(bert, f"write_{layout}")(path, examples, **storage)


def _write_pairs(folder: Path, number: int, random: np.random.Generator) -> None:
    folder.mkdir(exist_ok=True)
    images, texts = [], []
    for key in range(15):
        captions = {"captions": [_words(random, 3) for _ in range(random.integers(1, 4))]}
        label = {"task": "classification", "source": "set", "class_id": key % 4, "class_name": "owl"}
        images.append(f"{key}\t{base64.b64encode(_picture(random)).decode()}\n")
        texts.append(f"{key}\t{json.dumps(captions if key % 3 else label)}\n")
    (folder / f"image-{number}.tsv").write_text("".join(images))
    (folder / f"text-{number}.tsv").write_text("".join(texts))
