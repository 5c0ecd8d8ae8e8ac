import concurrent.futures
import gc
import itertools
import linecache
import multiprocessing
import subprocess
import sys
import threading

import grain
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
from tests.support import ROOT, assert_same_batch, causal_loader, numbered_rows, write_corpus


def two_devices():
    return NamedSharding(Mesh(np.array(jax.devices()[:2]), ("data",)), PartitionSpec("data"))


class FailsOnce(list):
    def __init__(self, rows, at, error):
        super().__init__(rows)
        self.at, self.error = at, error

    def __getitem__(self, index):
        if index == self.at and self.error:
            error, self.error = self.error, None
            raise error
        return super().__getitem__(index)


@pytest.mark.parametrize("threads", [0, 3])
@pytest.mark.parametrize(
    ("error", "seen"), [(OSError, OSError), (StopIteration, RuntimeError), (SystemExit,) * 2]
)
def test_after_an_error_the_same_step_is_tried_again(threads, error, seen):
    source = FailsOnce(numbered_rows(6), 2, error)
    batches = iter(
        jpd.Loader(sources={"data": source}, batch_size=1, shuffle=False, epochs=1, threads=threads)
    )
    before = [int(next(batches)["id"][0]) for _ in range(2)]
    with pytest.raises(seen):
        next(batches)
    assert batches.get_state()["step"] == 2
    assert before + [int(batch["id"][0]) for batch in batches] == list(range(6))


@pytest.mark.parametrize("ending", ["close", "drop", "exhaust"])
def test_an_iterator_frees_its_threads(ending):
    before = set(threading.enumerate())
    batches = iter(jpd.Loader(sources={"data": numbered_rows(40)}, batch_size=2, epochs=1, threads=3))
    next(batches)
    started = set(threading.enumerate()) - before
    assert started
    if ending == "close":
        batches.close()
        with pytest.raises(ValueError, match="closed"):
            next(batches)
    elif ending == "drop":
        del batches
        gc.collect()
    else:
        assert len(list(batches)) == 19
    for thread in started:
        thread.join(30)
        assert not thread.is_alive()


@pytest.mark.parametrize("placed", [False, True])
def test_batches_that_are_kept_are_never_overwritten(tmp_path, placed):
    """Buffers are pooled, and JAX aliases them. After https://github.com/NVIDIA/Megatron-LM/issues/1269."""
    corpus = write_corpus(tmp_path / "corpus", np.random.default_rng(0).integers(1, 60_000, (300, 700)))
    source = jpd.sources.Megatron(path=corpus)
    sharding = two_devices()
    loader = causal_loader(source, 1024, batch_size=32, threads=4, sharding=sharding if placed else None)
    kept = {}
    for step, batch in enumerate(itertools.islice(loader, 60)):
        if step % 3 == 0:
            kept[step] = batch if placed else {name: field[::-1][::-1] for name, field in batch.items()}
        elif not placed:
            for field in batch.values():
                field[:] = 7
    for step, batch in kept.items():
        assert_same_batch(batch, causal_loader(source, 1024, batch_size=32, threads=0).batch(step))


@pytest.mark.parametrize(
    ("keys", "megabytes", "depth"),
    [
        ({}, 1000, 100),
        ({}, 1, 10),
        ({"stages": [{"step": 5000, "batch_size": 4}]}, 1, 5),
        ({}, 0.01, 2),
        ({"threads": 3}, 0.01, 5),
        ({"prefetch": 15}, 1, 15),
    ],
)
def test_batches_wait_on_the_host_within_a_bound_and_two_on_the_devices(limits, keys, megabytes, depth):
    limits(prefetch_bytes=int(megabytes * 1e6))
    rows = [{"id": np.int32(number), "wide": np.zeros(49_000, np.uint8)} for number in range(8)]
    loader = jpd.Loader(sources={"data": rows}, batch_size=2, sharding=two_devices(), **keys)
    graph, built, placed = loader._graph, [], []
    build, place = graph.build, graph.place
    graph.build = lambda step: built.append(step) or build(step)
    graph.place = lambda element: placed.append(element.step) or place(element)
    batches = iter(loader)
    for _ in range(50):
        next(batches)
        prefetcher = batches._prefetcher
        concurrent.futures.wait([*prefetcher._built.values(), *prefetcher._placed.values()])
    assert batches.metrics()["queue_depth"] == depth
    assert sorted(built) == list(range(50 + depth)) and sorted(placed) == list(range(50 + 2))


@pytest.mark.parametrize("failing", [None, "build", "place"])
def test_a_batch_that_is_waited_for_is_placed_by_its_builder_or_gives_its_error(failing):
    loader = jpd.Loader(sources={"data": numbered_rows(8)}, batch_size=2, sharding=two_devices(), threads=1)
    graph, may_build, threads = loader._graph, threading.Event(), {}

    def noting(name, function):
        def call(argument):
            assert may_build.wait(10)
            threads.setdefault(name, threading.current_thread())
            if name == failing:
                raise SystemExit(name)
            return function(argument)

        return call

    graph.build, graph.place = noting("build", graph.build), noting("place", graph.place)
    batches = iter(loader)
    batches.start_prefetch()
    may_build.set()
    if failing:
        with pytest.raises(SystemExit, match=failing):
            next(batches)
    else:
        assert isinstance(next(batches)["id"], jax.Array) and threads["place"] is threads["build"]


@pytest.mark.parametrize("is_started", [False, True])
def test_closing_at_any_line_of_next_ends_the_iterator_and_its_threads(is_started):
    """Another thread may call `close`, and so may the handler of a signal, even within the pool's lock."""
    keys = {"batch_size": 2, "shuffle": False, "threads": 1, "prefetch": 1, "sharding": two_devices()}
    loader, others = jpd.Loader(sources={"data": numbered_rows(8)}, **keys), set(threading.enumerate())

    def close_at(line, batches):
        lines = itertools.count()

        def trace(frame, event, argument):
            if event == "line" and next(lines) == line:
                batches.close()
            return trace

        traced = ("loader/iterator.py", "loader/prefetch.py", "futures/thread.py")
        return lambda frame, *_: trace if frame.f_code.co_filename.endswith(traced) else None

    for line in itertools.count():
        batches = iter(loader)
        if is_started:
            next(batches)
        sys.settrace(close_at(line, batches))
        try:
            assert np.asarray(next(batches)["id"])[0] == 2 * is_started
        except ValueError as error:
            assert "is closed" in str(error)
        finally:
            sys.settrace(None)
        if not batches._is_closed:
            break
        for thread in set(threading.enumerate()) - others:
            if thread.name.startswith(("jpd-build", "jpd-place")):
                thread.join(10)
                assert not thread.is_alive()
    assert line > 30


def test_it_is_a_grain_dataset():
    loader = jpd.Loader(sources={"data": numbered_rows(8)}, batch_size=4, shuffle=False, epochs=1)
    assert isinstance(loader, grain.IterDataset)
    assert isinstance(iter(loader), grain.DatasetIterator)
    assert list(loader.map(lambda batch: int(batch["id"].sum()))) == [6, 22]


SCRIPT = """
import sys
import jax
from absl import flags

flags_before = set(flags.FLAGS)
import grain
flags_before |= set(flags.FLAGS)
import jax_pretrain_data as jpd

assert set(flags.FLAGS) == flags_before
loader = jpd.Loader(sources={"data": [[1, 2, 3]] * 9}, packing=jpd.Packing(method="concat", length=2),
                    batch_size=2, threads=2)
abandoned = iter(loader)
assert next(abandoned)["input_ids"].shape == (2, 2) and abandoned.get_state() and abandoned.metrics()
sys.outlives_our_modules = iter(loader)
jax.config.update("jax_num_cpu_devices", 3)  # An error if a backend has started.
assert jax.device_count() == 3
heavy = {"torch", "tensorflow", "tensorflow_datasets", "cv2", "PIL", "simplejpeg", "h5py", "pyarrow"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
"""


WORKERS = """
import sys
import grain
import jax_pretrain_data as jpd

def targets(row):
    jax = sys.modules["jax"]
    jax.config.update("jax_num_cpu_devices", jax.config.jax_num_cpu_devices + 1)  # An error with a backend.
    return row["targets"].tolist()

if __name__ == "__main__":
    rows = jpd.Packing(method="concat", length=2).rows(jpd.sources.Megatron(path=sys.argv[1]))
    dataset = grain.MapDataset.source(rows).map(jpd.transforms.NextToken()).map(targets).to_iter_dataset()
    print(list(dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers=2))))
"""


def test_our_parts_run_in_grains_workers_without_a_backend_or_parsed_flags(tmp_path):
    """After https://github.com/google/grain/issues/1199 and https://github.com/google/grain/pull/1361."""
    (tmp_path / "script.py").write_text(WORKERS)
    command = [sys.executable, tmp_path / "script.py", write_corpus(tmp_path / "c", [[1, 2, 3], [4, 5, 6]])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout == "[[2, 3], [0, 5], [6, 0]]\n", done.stderr


def test_a_plain_script_starts_no_backend_defines_no_flags_and_exits_with_an_open_iterator():
    """After https://github.com/google/grain/issues/820 and https://github.com/google/grain/pull/1361."""
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120, cwd=ROOT
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(("threads", "sharding"), [(0, None), (2, None), (2, two_devices)])
def test_an_interrupt_at_any_line_of_next_loses_no_step(threads, sharding):
    """Python delivers Ctrl-C between lines, so this raises it at each line of ours in turn."""
    keys = {"batch_size": 2, "shuffle": False, "threads": threads, "sharding": sharding and sharding()}
    batches, seen = iter(jpd.Loader(sources={"data": numbered_rows(5000)}, **keys)), []

    def step_of(batch):
        assert isinstance(batch["id"], jax.Array if sharding else np.ndarray)
        return int(np.asarray(batch["id"])[0]) // 2

    def interrupt_at(line):
        lines = itertools.count()

        def trace(frame, event, argument):
            source = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
            # Python looks for signals neither at a bare `return`, nor before it lets go of a lock.
            can_happen = event == "line" and source != "return batch" and not source.startswith("with ")
            if can_happen and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        ours = ("loader/iterator.py", "loader/prefetch.py")
        return lambda frame, *_: trace if frame.f_code.co_filename.endswith(ours) else None

    interrupts = 0
    for line in range(120):
        gc.disable()  # Or the interrupt could land in the `__del__` of an earlier test's iterator.
        sys.settrace(interrupt_at(line))
        try:
            seen.append(step_of(next(batches)))
        except KeyboardInterrupt:
            interrupts += 1
        finally:
            sys.settrace(None)
            gc.enable()
        assert batches.get_state()["step"] == len(seen)
        seen.append(step_of(next(batches)))
    assert interrupts > 10
    assert seen == list(range(len(seen)))


def test_an_interrupt_in_compiled_code_arrives_as_one():
    wrapped = SystemError("returned a result with an exception set")
    wrapped.__cause__ = KeyboardInterrupt()
    batches = iter(
        jpd.Loader(sources={"data": FailsOnce(numbered_rows(4), 1, wrapped)}, batch_size=4, threads=0)
    )
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert sorted(next(batches)["id"]) == [0, 1, 2, 3]


@pytest.mark.parametrize("threads", [0, 2])
def test_threads_that_share_an_iterator_get_each_step_once(threads):
    batches = iter(jpd.Loader(sources={"data": numbered_rows(600)}, batch_size=1, epochs=1, threads=threads))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        shares = list(pool.map(lambda _: [batch["id"].item() for batch in batches], range(4)))
    assert sorted(number for share in shares for number in share) == list(range(600))


@pytest.mark.filterwarnings("ignore:os.fork", "ignore:This process .* is multi-threaded")
def test_a_started_iterator_refuses_to_run_in_a_forked_child():
    batches = iter(jpd.Loader(sources={"data": numbered_rows(9)}, batch_size=1, threads=1))
    next(batches)

    def in_child():
        with pytest.raises(RuntimeError, match="before the process forked"):
            next(batches)

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
