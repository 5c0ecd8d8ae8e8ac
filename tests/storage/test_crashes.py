"""Kills, races, and disks that refuse, in real processes.

They are forks of one fresh process, which spares each of them seconds of imports.
"""

import gc
import hashlib
import itertools
import json
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.storage import native_reads, writing
from jax_pretrain_data._src.storage.local import LocalFile
from tests.corpus.support import as_if_large, loader, random_files, write_source
from tests.storage.support import in_new_process
from tests.support import STORAGE_CODE, assert_same_batch, causal_loader

pytestmark = pytest.mark.xdist_group("crashes")

STEPS, KILLS, RACERS = 9, 50, 6


def make_loader(folder, cache_name, **keys):
    """It needs three token caches, a length index and a pack plan."""
    source = jpd.sources.Text(path=folder / "data")
    keys |= {"tokenizer": {"path": "bytes"}, "cache_dir": folder / cache_name, "steps": STEPS, "threads": 0}
    return causal_loader(source, 256, "best_fit", **keys)


def digest(batch):
    return hashlib.sha256(b"".join(batch[name].tobytes() for name in sorted(batch))).hexdigest()


def train(folder, name, **keys):
    """Carries on from the run's checkpoint, and adds each step's digest to the run's log."""
    checkpoint, iterator = (
        folder / f"{name}.state",
        iter(make_loader(folder, keys.pop("cache_name", name), **keys)),
    )
    if checkpoint.exists():
        iterator.set_state(json.loads(checkpoint.read_text()))
    with open(folder / f"{name}.log", "a", buffering=1) as log:
        for batch in iterator:
            step = iterator.metrics()["step"]
            log.write(f"{step} {digest(batch)}\n")
            if step % 3 == 0:
                checkpoint.with_suffix(".new").write_text(json.dumps(iterator.get_state()))
                checkpoint.with_suffix(".new").replace(checkpoint)


def logged(folder, name):
    path = folder / f"{name}.log"
    return set(path.read_text().splitlines()) if path.exists() else set()


def fork(function, *arguments, **keys):
    if pid := os.fork():
        return pid
    try:
        function(*arguments, **keys)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def train_until(moment, folder, name):
    """Dies at a moment, which counts the calls made in the storage layer. Returns how many there were."""
    moments = itertools.count()

    def tick(frame, event, argument):
        if frame.f_code.co_filename.startswith(STORAGE_CODE) and next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(tick)
    train(folder, name)
    sys.setprofile(None)
    return next(moments)


def kills(folder):
    results, moments = [], train_until(None, folder, "counted")
    for moment in random.Random(0).sample(range(moments * 95 // 100), KILLS):
        name = f"killed_at_{moment}"
        code = exit_code(fork(train_until, moment, folder, name))
        steps_done, partials = len(logged(folder, name)), len(list(folder.glob(f"{name}/**/.*.partial")))
        train(folder, name)
        left = [path.stat() for path in folder.glob(f"{name}/**/.*.partial")]
        wasted = sum(status.st_nlink == 1 for status in left)
        results.append([code, steps_done, partials, wasted, sorted(logged(folder, name))])
    return results


def race(folder, mode):
    gate, opener = os.pipe()

    def racer(name):
        os.dup2(os.open(folder / f"{name}.stderr", os.O_WRONLY | os.O_CREAT), 2)
        os.read(gate, 1)
        train(folder, name, cache_name=mode, cache=mode)

    names = [f"{mode}_{number}" for number in range(RACERS)]
    racers = [fork(racer, name) for name in names]
    os.write(opener, bytes(RACERS))
    return [
        [exit_code(pid), (folder / f"{name}.stderr").read_text(), sorted(logged(folder, name))]
        for pid, name in zip(racers, names, strict=True)
    ]


def restricted(folder, cache_name, restrict):
    """The digests of a process that has called `restrict`, or its error."""
    reader, writer = os.pipe()

    def child():
        restrict()
        try:
            batches = enumerate(make_loader(folder, cache_name), 1)
            outcome = sorted(f"{step} {digest(batch)}" for step, batch in batches)
        except jpd.ConfigError as error:
            outcome = str(error)
        os.write(writer, json.dumps(outcome).encode())

    assert exit_code(fork(child)) == 0
    return json.loads(os.read(reader, 1 << 16))


def full_disks(folder):
    results = []
    for limit in (0, 1000, 18_000, 30_000):  # The kernel fails every write beyond this size.
        name = f"full_{limit}"
        error = restricted(
            folder, name, lambda size=limit: resource.setrlimit(resource.RLIMIT_FSIZE, (size,) * 2)
        )
        partials = len(list(folder.glob(f"{name}/**/.*.partial")))
        train(folder, name)
        results.append([error, partials, sorted(logged(folder, name))])
    return results


def read_only(folder):
    def lose_privileges():
        if os.geteuid() == 0:  # Permissions do not bind root.
            os.seteuid(65534)

    (folder / "empty").mkdir()
    for path in [folder / "empty", *folder.glob("reference/**/")]:
        path.chmod(0o555)
    return [restricted(folder, name, lose_privileges) for name in ("reference", "empty")]


def damaged(folder):
    results, rng = [], random.Random(0)
    for number, path in enumerate(path for path in sorted(folder.glob("counted/**/*")) if path.is_file()):
        content = bytearray(path.read_bytes())
        for at in range(rng.randrange(10), content.rindex(b'{"key"'), 30):  # The footer stays sound.
            content[at] ^= 1
        path.write_bytes(content)
        if path.parent.name == "index":  # It is only read to build the manifest.
            next(folder.glob("counted/*/manifest/*")).unlink()
        train(folder, f"damaged_{number}", cache_name="counted")
        results.append([path.read_bytes() != content, sorted(logged(folder, f"damaged_{number}"))])
    return results


def terminated(folder):
    """Ends a build before it has written a byte, while another is as far."""
    path = str(folder / "terminated" / "entry")

    def partials():
        return len(list(folder.glob("terminated/.*.partial")))

    def write(then):
        with writing.write_atomically(path) as stream:
            then()
            stream.write(b"whole")

    def outlive_another():
        code = exit_code(fork(write, lambda: os.kill(os.getpid(), signal.SIGTERM)))
        before = partials()
        writing.sweep(os.path.dirname(path))
        results.extend([code, before, partials()])

    results = []
    write(outlive_another)
    return [*results, partials(), Path(path).read_text()]


def run_scenarios():
    os.umask(0o022)
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), random.Random(0)
        folder.chmod(0o755)
        (folder / "data").mkdir()
        for number, lines in enumerate([60, 90, 150]):
            text = "\n".join(rng.randbytes(rng.randrange(1, 120)).hex() for _ in range(lines))
            (folder / f"data/{number}.txt").write_text(text)
        train(folder, "reference")
        gc.freeze()  # A collection in a child would copy the whole heap.
        return {
            "expected": sorted(logged(folder, "reference")),
            "kills": kills(folder),
            "terminated": terminated(folder),
            "races": race(folder, "auto") + race(folder, "rebuild"),
            "full": full_disks(folder),
            "read_only": read_only(folder),
            "damaged": damaged(folder),
        }


@pytest.fixture(scope="module")
def results():
    results = in_new_process(run_scenarios)
    assert len(results["expected"]) == STEPS
    return results


def test_kills_never_change_a_batch(results):
    codes, steps_done, partials, wasted, logs = zip(*results["kills"], strict=True)
    assert codes == (-signal.SIGKILL,) * KILLS
    assert sum(map(bool, partials)) >= 5 and sum(map(bool, steps_done)) >= 5  # in builds, and in training
    assert logs == (results["expected"],) * KILLS
    assert not any(wasted)


def test_an_empty_partial_file_is_swept_unless_its_writer_lives(results):
    assert results["terminated"] == [-signal.SIGTERM, 2, 1, 0, "whole"]


def test_a_sweep_between_opening_and_locking_loses_nothing(tmp_path, monkeypatch):
    flock, sweeps = writing.fcntl.flock, [str(tmp_path)]

    def sweep_first(stream, operation):
        if sweeps:
            writing.sweep(sweeps.pop())
        flock(stream, operation)

    monkeypatch.setattr(writing.fcntl, "flock", sweep_first)
    with writing.write_atomically(str(tmp_path / "entry")) as stream:
        stream.write(b"whole")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"whole"]


def test_processes_race_to_build_one_cache(results):
    assert len(results["races"]) == 2 * RACERS
    for code, stderr, log in results["races"]:
        assert (code, log) == (0, results["expected"]), stderr


@pytest.mark.parametrize("mode", ["auto", "rebuild"])
@pytest.mark.parametrize("largest_kept", [-1, 1 << 20])
@pytest.mark.parametrize("method", ["concat", "best_fit", "none"])
def test_a_rival_may_replace_entries_before_any_read(method, largest_kept, mode, tmp_path, monkeypatch):
    rng, times, read = np.random.default_rng(0), itertools.count(), LocalFile._read
    source = write_source(tmp_path / "data", "json", random_files(rng, 3))
    sources = {"all": source, "some": source | {"lengths": {"min": 5}}}

    def replace(path):
        shutil.copyfile(path, copy := tmp_path / "copy")
        os.utime(copy, (0, next(times)))
        copy.replace(path)

    def read_after_rival(file, *arguments):
        if file.path.startswith(str(tmp_path / "cache")) and rng.random() < 0.5:
            replace(file.path)
        read(file, *arguments)

    with as_if_large(), monkeypatch.context() as patch:
        patch.setattr(LIMITS, "entry_bytes_in_memory", largest_kept)
        undisturbed = loader(sources, method, cache_dir=tmp_path / "cache")
        expected = [undisturbed.batch(step) for step in range(4)]
        patch.setattr(LocalFile, "_read", read_after_rival)
        patch.setattr(native_reads, "IS_AVAILABLE", False)  # The rival can only get ahead of Python's reads.
        racer = loader(sources, method, cache_dir=tmp_path / "cache", cache=mode)
        for step, batch in enumerate(expected):
            assert_same_batch(racer.batch(step), batch)
    assert next(times) > 20


def test_a_full_disk_is_explained_and_leaves_nothing_behind(results):
    for error, partials, afterwards in results["full"]:
        assert error.startswith("cache_dir: cannot write the tokens of") and "Make room" in error
        assert (partials, afterwards) == (0, results["expected"])


def test_a_read_only_cache_serves_what_it_has(results):
    complete, empty = results["read_only"]
    assert complete == results["expected"]
    assert empty.startswith("cache_dir: cannot write") and "Permission denied" in empty


def test_damaged_cache_files_are_built_again(results):
    assert results["damaged"] == [[True, results["expected"]]] * 7
