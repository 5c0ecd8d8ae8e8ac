"""Runs whose data files and cache entries are cut, overwritten, replaced or deleted at random moments.

Each is a fork of one fresh process. Set JPD_DISTURBED_RUNS for more of them.
"""

import collections
import contextlib
import functools
import gc
import hashlib
import io
import itertools
import json
import logging
import os
import random
import shutil
import signal
import sys
import tarfile
import tempfile
import threading
import traceback
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import yaml
from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from jax_pretrain_data._src.core.limits import LIMITS
from tests.corpus.support import as_if_large
from tests.formats.test_tf_example import example, field
from tests.storage.support import in_new_process
from tests.support import STORAGE_CODE, write_corpus

RUNS = int(os.environ.get("JPD_DISTURBED_RUNS", "100"))
STEPS, FILES, RECORDS, WIDTH = 6, 3, 60, 32


def write_json(stem, rows):
    stem.with_suffix(".jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))


def write_parquet(stem, rows):
    pyarrow.parquet.write_table(pa.table({"input_ids": rows}), stem.with_suffix(".parquet"), 16)


def write_arrow(stem, rows):
    table = pa.table({"input_ids": rows})
    with pa.ipc.new_stream(stem.with_suffix(".arrow"), table.schema) as writer:
        writer.write_table(table, 16)


def write_bert(stem, rows):
    ids = np.array(rows)
    with h5py.File(stem.with_suffix(".h5"), "w") as file:
        file["input_ids"], file["input_mask"], file["segment_ids"] = ids, np.ones_like(ids), ids % 2
        file["masked_lm_positions"], file["masked_lm_ids"] = np.ones_like(ids[:, :1]), ids[:, 2:3]
        file["next_sentence_labels"] = ids[:, 0] % 2


def write_tar(stem, rows):
    with tarfile.open(stem.with_suffix(".tar"), "w") as archive:
        for number, row in enumerate(rows):
            member, text = tarfile.TarInfo(f"{number}.txt"), "".join(chr(97 + id_ % 26) for id_ in row)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))


def write_array_record(stem, rows):
    writer = ArrayRecordWriter(str(stem.with_suffix(".array_record")), "group_size:1,uncompressed")
    for row in rows:
        writer.write(example(b"input_ids", field(0x1A, field(0x0A, bytes(row)))))
    writer.close()


def write_mds(stem, rows):
    entry = {"format": "mds", "version": 2, "compression": None, "hashes": [], "size_limit": None}
    entry |= {"column_names": ["tokens"], "column_encodings": [f"ndarray:uint16:{WIDTH}"]}
    entry |= {"column_sizes": [2 * WIDTH]}
    header = json.dumps(entry, sort_keys=True).encode()
    offsets = 4 * (len(rows) + 2) + len(header) + 2 * WIDTH * np.arange(len(rows) + 1)
    shard = np.array([len(rows), *offsets], "<u4").tobytes() + header + np.array(rows, "<u2").tobytes()
    (path := stem.with_name(f"shard.0000{stem.name}.mds")).write_bytes(shard)
    stored = {"basename": path.name, "bytes": len(shard), "hashes": {}}
    index = stem.with_name("index.json")
    shards = json.loads(index.read_text())["shards"] if index.exists() else []
    shards.append(entry | {"samples": len(rows), "raw_data": stored, "zip_data": None})
    index.write_text(json.dumps({"version": 2, "shards": shards}))


def write_tokens(stem, rows):
    np.save(stem, np.array(rows, np.uint16).reshape(-1))


def write_lmdb(stem, rows):
    jpd.sources.Lmdb.write(stem.with_suffix(".lmdb"), [{"input_ids": row} for row in rows])


def write_images(stem, rows):
    (folder := stem.with_name(f"class_{stem.name}")).mkdir()
    for number, row in enumerate(rows[:4]):
        Image.fromarray(np.array(row, np.uint8).reshape(4, -1)).save(folder / f"{number}.bmp")


def packed(method, **keys):
    overlong = {} if method == "concat" else {"overlong": "split"}
    return {"packing": {"method": method, "length": 48, **overlong}, **keys}


# A format, its writer, and the keys of the run. Without packing, records are read where they lie.
CASES = {
    "tokens": ("tokens", write_tokens, packed("concat")),
    "megatron": ("megatron", write_corpus, packed("best_fit")),
    "json": ("json", write_json, packed("best_fit")),
    "json records": ("json", write_json, {}),
    "parquet": ("arrow", write_parquet, packed("concat")),
    "parquet records": ("arrow", write_parquet, {}),
    "arrow records": ("arrow", write_arrow, {}),
    "bert": (
        "bert_hdf5",
        write_bert,
        {"packing": {"method": "best_fit", "length": 2 * WIDTH, "max_segments": 2}},
    ),
    "tar": ("webdataset", write_tar, packed("concat", tokenizer={"path": "bytes"})),
    "tar records": (
        "webdataset",
        write_tar,
        {"tokenizer": {"path": "bytes"}, "transforms": [{"kind": "tokenize_text", "length": 40}]},
    ),
    "lmdb records": ("lmdb", write_lmdb, {}),
    "array records": ("tf_example", write_array_record, {}),
    "mds": ("mds", write_mds, packed("concat")),
    "images": ("image_folder", write_images, {"transforms": [{"kind": "decode_image", "size": 4}]}),
    "export": ("json", write_json, packed("best_fit")),
}


def write_case(name, folder, seed):
    """Another seed gives files of the same names and sizes, with other ids."""
    format_name, write, keys = CASES[name]
    (data := folder / "data").mkdir(parents=True)
    for number, rows in enumerate(np.random.default_rng(seed).integers(10, 99, (FILES, RECORDS, WIDTH))):
        write(data / str(number), rows.tolist())
    config = {"sources": {"a": {"format": format_name, "path": "data"}}, "batch_size": 8, **keys}
    (folder / "run.yaml").write_text(yaml.safe_dump(config | {"steps": STEPS, "cache_dir": "cache"}))
    if name == "export":
        with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
            assert not main(["prepare", "--config=run.yaml", "--export=export", "--workers=1"])
        shutil.rmtree(data)
        (folder / "export").rename(data)
        (config_path,) = data.glob("*.yaml")
        (folder / "run.yaml").unlink()
        (folder / "run.yaml").symlink_to(config_path.relative_to(folder))


def run(cache="cache", threads=0, started=lambda: None):
    """The digests of the batches of the run in the working directory, and then any refusal."""
    digests = []
    try:
        loader = jpd.Loader.from_config(
            os.path.realpath("run.yaml"), [f"cache_dir={cache}", f"threads={threads}"]
        )
        started()
        for batch in loader:
            digests.append(
                hashlib.sha256(b"".join(batch[name].tobytes() for name in sorted(batch))).hexdigest()
            )
    except (jpd.DataError, jpd.ConfigError) as error:
        return digests, error
    return digests, None


def disturb(path, other, rng):
    """Puts `other` in place of a file's content, or damages it. Half of the time, its times are set back."""
    how = rng.choice(["cut", "copy over", "overwrite", "overwrite a part", "replace", "delete"])
    before = path.stat()
    if how == "delete":
        path.unlink()
        return
    if how == "cut":
        os.truncate(path, rng.randrange(before.st_size + 1))
    elif how == "copy over":
        path.write_bytes(other)
    elif how == "replace":
        (new := path.with_name(".new")).write_bytes(other)
        os.utime(new, ns=(before.st_atime_ns, before.st_mtime_ns))
        new.replace(path)
    else:
        start = rng.randrange(len(other) + 1) if how == "overwrite a part" else 0
        with path.open("r+b") as stream:
            stream.seek(start)
            stream.write(other[start:])
    if rng.random() < 0.5:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("[!.]*") if path.is_file() and path.suffix != ".yaml")


@contextlib.contextmanager
def at_moments(moments, action):
    """Moments count the calls that this thread makes in the storage layer."""
    counter = itertools.count()

    def tick(frame, event, argument):
        if frame.f_code.co_filename.startswith(STORAGE_CODE) and next(counter) in moments:
            action()

    sys.setprofile(tick)
    try:
        yield counter
    finally:
        sys.setprofile(None)


def disturbed_run(seed, ours, theirs, expected, moments):
    """How it ended. `moments` is how many a run has without a cache, and with one."""
    rng = random.Random(seed)
    shutil.copytree(ours, ".", symlinks=True, ignore=shutil.ignore_patterns("cache"), dirs_exist_ok=True)
    if is_warm := rng.random() < 0.6:
        run()
    of_data, has_started, is_early = rng.random() < 0.5, [], []

    def disturb_one():
        with contextlib.suppress(FileNotFoundError, IndexError):  # The run may delete or lack the file.
            path = rng.choice(files_in("data" if of_data else "cache"))
            twin = theirs / path
            others = [twin] if twin.exists() else files_in(twin.parent)
            other = (
                rng.choice(others).read_bytes() if rng.random() < 0.8 else rng.randbytes(path.stat().st_size)
            )
            is_early.append(of_data and not has_started)
            disturb(path, other, rng)

    def start():
        has_started.append(True)

    if rng.random() < 0.7:
        with at_moments(rng.sample(range(moments[is_warm]), 1 if of_data else 5), disturb_one):
            digests, error = run(started=start)
    else:  # Only another thread can get between two compiled reads.
        racer = threading.Timer(rng.random() * 0.003, disturb_one)
        digests, error = run(threads=2, started=lambda: (start(), racer.start()))
        racer.join()

    # Data that changes while a loader opens may be taken as it is afterwards, but then all of it.
    rights = [expected, run(cache="other")[0]] if any(is_early) else [expected]
    assert any(digests == (right[: len(digests)] if error else right) for right in rights), "a wrong batch"
    assert isinstance(error, jpd.DataError | None) or any(is_early), repr(error)
    shutil.copytree(ours / "data", "data", dirs_exist_ok=True)
    assert run() == (expected, None), "the cache is spoilt"
    return f"{'data' if of_data else 'cache'}: {'refused' if error else 'right'}"


def in_fork(function):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        signal.alarm(300)
        try:
            outcome = function()
        except BaseException:
            outcome = traceback.format_exc()[-3000:]
        os.write(writer, outcome.encode())
        os._exit(0)
    os.close(writer)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with open(reader) as stream:
        return f"exit status {code}" if code else stream.read()


def disturbed_runs():
    logging.disable()
    LIMITS.window_bytes = 100  # so that no block stays in memory
    outcomes, references = collections.defaultdict(list), {}
    with tempfile.TemporaryDirectory() as top, as_if_large(page=16, pieces_a_part=64):
        for name in CASES:
            ours, theirs = Path(top, name, "ours"), Path(top, name, "theirs")
            moments = []
            for seed, folder in enumerate((theirs, ours)):
                write_case(name, folder, seed)
            with contextlib.chdir(theirs):
                other, _ = run()
            for _ in ("cold", "warm"):
                with contextlib.chdir(ours), at_moments((), None) as counter:
                    expected, error = run()
                moments.append(next(counter))
            assert len(expected) == STEPS and expected != other, (name, error)
            references[name] = ours, theirs, expected, moments
        gc.freeze()  # A collection in a child would copy the whole heap.
        for seed, name in zip(range(RUNS), itertools.cycle(CASES)):
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                outcomes[in_fork(functools.partial(disturbed_run, seed, *references[name]))].append(
                    f"{name} {seed}"
                )
    return outcomes


def test_a_run_ends_in_right_batches_or_a_data_error():
    outcomes = in_new_process(disturbed_runs)
    faults = outcomes.keys() - {"data: right", "data: refused", "cache: right"}
    assert not faults, "\n".join(f"{outcomes[fault]}\n{fault}" for fault in faults)
    assert len(outcomes["data: refused"]) > RUNS / 10
