"""Runs whose batches, states and export release 2 wrote to tests/data/release_2.

With that release first on the path, `python -P tests/release_2.py` writes the three again.
"""

import dataclasses
import hashlib
import io
import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import yaml

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main

STORED = Path(__file__).resolve().parent / "data" / "release_2"
SAVED_STEP, STEPS = 5, 40  # enough steps for a second epoch
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def _words(number):
    return " ".join(f"w{number * word % 97}" for word in range(1, 2 + number * 7 % 11))


def _turns(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def _grey(level):
    """A PGM file, whose bytes and pixels depend on no library."""
    return b"P5 4 4 255\n" + bytes([level]) * 16


def write_data(folder):
    def write(name, content):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def write_records(name, records):
        write(name, "".join(json.dumps(record) + "\n" for record in records))

    numbers = range(1, 25)
    for part in (0, 1):
        records = ({"text": _words(n), "score": n % 5, "meta": {"half": n / 2}} for n in numbers[part::2])
        write_records(f"web/{part}.jsonl", records)
    write_records("ids.jsonl", ({"input_ids": [*range(n, 2 * n)], "x": [n / 4] * n, "n": n} for n in numbers))
    write_records("chat.jsonl", ({"messages": _turns("q", "a" * n, str(n), "b")} for n in numbers))
    write_records("pairs.jsonl", ({"prompt": f"{n}?", "chosen": "y" * n, "rejected": "no"} for n in numbers))
    write_records("gone.jsonl", [{"file": "1.jsonl", "record": 2}])
    pictures = [[f"classes/{n % 3}/{n}.pgm"] * (n % 3) for n in numbers]
    talks = ({"messages": _turns("<image>" * len(one) + "q", "a"), "images": one} for one in pictures)
    write_records("pictures.jsonl", talks)
    write("table.csv", "text,score\n" + "".join(f"{_words(n)},{n % 5}\n" for n in numbers))
    with tarfile.open(folder / "clips.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for n in numbers:
            write(f"classes/{n % 3}/{n}.pgm", _grey(n))
            for suffix, content in (("pgm", _grey(n)), ("txt", _words(n).encode())):
                member = tarfile.TarInfo(f"{n}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    shutil.copytree(STORED.parent / "formats", folder / "formats")


def run(*sources, method="concat", length=16, packing=None, **keys):
    packing = {"method": method, "length": length} | (packing or {})
    return {
        "sources": {f"data/{number}": source for number, source in enumerate(sources)},
        "tokenizer": {"path": "bytes", "chat_template": TEMPLATE},
        "packing": packing | ({} if method == "concat" else {"overlong": packing.get("overlong", "split")}),
        "transforms": [{"kind": "next_token"}],
    } | keys


def _images(source, *transforms):
    return run(source, transforms=[DECODE, *transforms]) | {"packing": None}


def whole(source, **packing):
    return run(source, method="best_fit", length=64, packing={"overlong": "drop"} | packing)


WEB, IDS = {"format": "json", "path": "web"}, {"format": "json", "path": "ids.jsonl"}
_FIM = {"preprocess": [{"kind": "fill_in_middle", "rate": 0.7, "prefix": 300, "suffix": 301, "middle": 302}]}
DECODE = {"kind": "decode_image", "size": 4, "crop": "stretch"}
_LONGER = [{"step": 3, "length": 32}, {"tokens": 1000, "length": 64, "batch_size": 2}]

# Between them they hold every key and format of release 2 that decides an order or a state.
RUNS = {
    "where": run(WEB | {"where": {"score": {"not": 2}, "meta.half": {"min": 2, "max": 10}}}),
    "where without packing": {"sources": {"data": WEB | {"where": {"score": [1, 3]}}}},
    "lengths": run(WEB | {"lengths": {"min": 10, "max": 35}}, method="best_fit"),
    "sample": run(WEB | {"sample": [0.2, 0.8]}),
    "sample in windows": run(WEB | {"sample": [0, 0.8], "shuffle_window": 6}),
    "python": run({"format": "python", "source": [_words(n) for n in range(20)], "sample": [0, 0.6]}),
    "exclude": run(WEB | {"exclude": "gone.jsonl"}),
    "repeat": run(WEB, IDS | {"repeat": 2.5}),
    "repeat in epochs": run(WEB, IDS | {"repeat": 2}, epochs=2),
    "patterns": run(WEB, IDS | {"repeat": 3}, IDS, weights={"data/*": 0.7, "data/2": 0.3}),
    "max_length": run(WEB, packing={"max_length": 64}, stages=_LONGER),
    "length stages": run(WEB, IDS | {"packing": {"method": "best_fit", "overlong": "split"}}, stages=_LONGER),
    "fill_in_middle": run(WEB | _FIM, IDS | _FIM),
    "keep_columns": whole(IDS | {"keep_columns": ["x", "n"]}, max_segments=4),
    "train_on": whole({"format": "json", "path": "chat.jsonl", "train_on": "last"}),
    "pairs": whole({"format": "json", "path": "pairs.jsonl", "pairs": True}, max_segments=4),
    "image conversations": whole({"format": "json", "path": "pictures.jsonl"}, max_images=3)
    | {"image_tokens": {"token": "<mask>", "count": 2, "before": "("}}
    | {"transforms": [{"kind": "next_token"}, DECODE]},
    "olmo": run({"format": "tokens", "path": "formats/olmo", "dtype": "uint32"}),
    "datatrove": run({"format": "tokens", "path": "formats/datatrove/wide"}),
    "numpy": run({"format": "tokens", "path": "formats/numpy/flat.npy", "ends_with": 1}),
    "tf_example": run({"format": "tf_example", "path": "formats/tf_example/ids.tfrecord"}),
    "mds": run({"format": "mds", "path": "formats/mds/arrays"}),
    "compressed mds": run({"format": "mds", "path": "formats/mds/zstd"}),
    "csv": run({"format": "csv", "path": "table.csv", "where": {"score": {"min": 1}}}),
    "webdataset": _images(
        {"format": "webdataset", "path": "clips.tar"}, {"kind": "tokenize_text", "length": 8}
    ),
    "image_folder": _images({"format": "image_folder", "path": "classes"}),
    "export": run(
        WEB | _FIM | {"where": {"score": {"min": 1}}, "sample": [0, 0.9], "exclude": "gone.jsonl"},
        {"format": "json", "path": "chat.jsonl", "packing": {"method": "best_fit", "overlong": "split"}},
        {"format": "tokens", "path": "formats/numpy/flat.npy", "ends_with": 1},
        packing={"max_length": 32},
        stages=[{"step": 8, "length": 32}],
    ),
}
# The changelog's upgrade steps, for the runs that need any.
UPGRADES = {
    "sample": {"allow": ["split_by_place"]},
    "length stages": {"allow": ["restart_epoch"]},
    "export": {"allow": ["restart_epoch"], "vocab_size": 2**18},
} | {
    name: {"vocab_size": 2**18}
    for name in ("olmo", "datatrove", "numpy", "tf_example", "mds", "compressed mds")
}


def config(name):
    return {"batch_size": 4, "seed": 5} | RUNS[name]


def summary(loader):
    """For each field, and for the traces, a hash over all steps."""
    hashes = {}
    for step in range(min(STEPS, len(loader.as_map_dataset()))):
        spans = [[dataclasses.astuple(span) for span in row] for row in loader.trace(step)]
        parts = {name: f"{one.dtype}{one.shape}{one.tolist()}" for name, one in loader.batch(step).items()}
        # Some formats give absolute paths.
        for name, part in (parts | {"trace": json.dumps(spans).replace(os.getcwd(), "")}).items():
            hashes.setdefault(name, hashlib.sha256()).update(part.encode())
    return {name: hashed.hexdigest()[:12] for name, hashed in hashes.items()}


def store(stored, write_data, configs):
    """Writes what each run gives, and exports those whose names start with "export"."""
    shutil.rmtree(stored, ignore_errors=True)
    expected = {}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["JPD_CACHE_DIR"] = os.path.join(folder, "cache")
        write_data(Path(folder))
        for name, keys in configs.items():
            loader = jpd.Loader(**keys)
            batches = iter(loader)
            for _ in range(SAVED_STEP):
                next(batches)
            expected[name] = {"batches": summary(loader), "state": batches.get_state()}
            if "holdout" in keys:
                expected[name]["validation"] = summary(loader.validation())
            if name.startswith("export"):
                Path("run.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(keys))))
                assert main(["prepare", "--config=run.yaml", f"--export={name}", "--workers=1"]) == 0
                shutil.copytree(name, stored / name)
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in expected.items()]
    (stored / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    store(STORED, write_data, {name: config(name) for name in RUNS})
