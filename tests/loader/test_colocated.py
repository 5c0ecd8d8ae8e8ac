"""`colocated=True` in one process. tests/multihost/test_colocated.py has meshes of several devices."""

import concurrent.futures
import gc
import json
import os
import subprocess
import sys
import threading
import time

import cloudpickle
import grain
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
from jax_pretrain_data._src.loader import colocated
from jax_pretrain_data._src.loader.graph import Graph
from jax_pretrain_data._src.loader.nodes import Element
from jax_pretrain_data._src.loader.prefetch import ThreadPrefetcher
from tests.support import ROOT, assert_same_batch, causal_loader, numbered_documents, numbered_rows

DOCUMENTS = numbered_documents(range(2, 40))


@pytest.fixture
def keys():
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:1]), ("data",)), PartitionSpec("data"))
    return {"sharding": sharding, "colocated": True}


def test_every_method_gives_what_it_does_without(keys):
    plain = causal_loader(DOCUMENTS, 8, holdout=0.3, sharding=keys["sharding"])
    loader = causal_loader(DOCUMENTS, 8, holdout=0.3, **keys)
    assert loader.spec() == plain.spec() and loader.trace(3) == plain.trace(3)
    assert_same_batch(loader.batch(10**11), plain.batch(10**11))
    assert_same_batch(loader.warmup_batch(), plain.warmup_batch())
    assert_same_batch(loader.as_map_dataset()[5], plain.batch(5))
    for ours, theirs in zip(loader.validation(), plain.validation(), strict=True):
        assert_same_batch(ours, theirs)
    ahead, behind, expected = iter(loader.map(dict)), iter(loader), iter(plain)
    next(ahead)
    for step in range(4):  # Two iterators take turns with the hosts.
        assert_same_batch(next(ahead), plain.batch(step + 1))
        assert_same_batch(next(behind), next(expected))
        if step == 1:
            jax.clear_caches()
    assert behind.get_state() == expected.get_state()
    assert behind.metrics().keys() == expected.metrics().keys()
    loader.check_hosts()


def test_the_controller_builds_no_row_and_asks_ahead_but_not_past_the_end(keys, monkeypatch):
    asked, take = [], ThreadPrefetcher.take
    monkeypatch.setattr(ThreadPrefetcher, "take", lambda self, step: asked.append(step) or take(self, step))
    loader = causal_loader(DOCUMENTS, 8, steps=4, **keys)
    batches = iter(loader)
    next(batches)
    assert asked == [0, 1, 2]
    assert len(list(batches)) == 3 and asked == [0, 1, 2, 3]
    assert loader._graph.run.sources[0].fill is None
    list(plain := iter(causal_loader(DOCUMENTS, 8, steps=4)))
    assert batches.metrics()["sources"] == plain.metrics()["sources"]


def test_iterators_in_two_threads_take_turns_with_a_host(keys, monkeypatch):
    loader, start = causal_loader(DOCUMENTS, 8, **keys), ThreadPrefetcher.start
    # The pause lets the other thread in between the start of a step and its taking.
    monkeypatch.setattr(ThreadPrefetcher, "start", lambda self, step: start(self, step) or time.sleep(0.01))

    def run(count):
        for _ in range(12 // count):
            for step, batch in zip(range(count), loader, strict=False):
                assert_same_batch(batch, loader.batch(step))

    run(12)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(run, [12, 3]))


def test_answers_for_steps_that_are_skipped_are_dropped(keys):
    batches = iter(causal_loader(DOCUMENTS, 8, **keys))
    for _ in range(5):
        next(batches)
        batches.set_state(batches._graph.checkpoints.state(batches.get_state()["step"] + 1))
    assert list(batches._prefetcher._asked) == [9, 10]


def test_an_iterator_that_is_collected_with_its_loader_closes_quietly(keys, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", (errors := []).append)
    trainer = {"batches": iter(causal_loader(DOCUMENTS, 8, steps=3, **keys))}
    trainer["self"] = trainer
    next(trainer["batches"])
    del trainer
    gc.collect()
    assert not errors


def test_metrics_cover_every_host(keys, monkeypatch):
    batches = iter(loader := causal_loader({"a": DOCUMENTS, "b": DOCUMENTS}, 8, **keys))
    replies = [
        [{"queue_depth": 5, "bytes_read": 10, "bad_records": 1}, [0.5, None]],
        [{"queue_depth": 3, "bytes_read": 20, "bad_records": 2}, [1.0, 0.25]],
    ]
    monkeypatch.setattr(loader._graph, "results", lambda answer: replies)  # One process is one host.
    metrics = batches.metrics()
    assert [metrics[key] for key in ("queue_depth", "bytes_read", "bad_records")] == [3, 30, 3]
    assert [source["fill"] for source in metrics["sources"].values()] == [0.75, 0.25]


def test_images_move_as_bytes_and_are_normalised_on_the_devices(keys):
    rows = [{"images": np.full((4, 4, 3), 9 * n, np.uint8)} for n in range(8)]
    usual = {"sources": {"a": rows}, "batch_size": 4, "transforms": [{"kind": "normalize_image"}]}
    loader = jpd.Loader(**usual, **keys)
    assert loader._graph.element(1).value["images"].dtype == np.uint8
    assert_same_batch(loader.batch(1), jpd.Loader(**usual, sharding=keys["sharding"]).batch(1))
    assert loader.batch(1)["images"].dtype == np.float32


def test_a_bad_record_is_named_and_its_step_is_tried_again(keys, tmp_path):
    path, lines = tmp_path / "rows.jsonl", [json.dumps(row) for row in numbered_rows(8)]
    path.write_text("\n".join(lines))
    mended = tmp_path / "mended"

    class Fails(jpd.ext.BatchTransform):
        def bind(self, spec, context):
            def apply(batch):
                for row in np.flatnonzero(batch["id"] == 5) if not mended.exists() else ():
                    context.reject(batch, row, jpd.ext.BadContent("it is five"))
                return {}

            return jpd.ext.Bound(spec, apply)

    source = {"format": "json", "path": path}
    usual = {"batch_size": 2, "shuffle": False, "transforms": [Fails()], "cache_dir": tmp_path / "cache"}
    batches = iter(jpd.Loader(sources={"a": source}, **usual, **keys))
    next(batches), next(batches)
    for _ in range(2):
        with pytest.raises(jpd.DataError, match=r"colocated host .*rows.jsonl line 6: it is five"):
            next(batches)
    mended.touch()
    assert [next(batches)["id"].tolist() for _ in range(2)] == [[4, 5], [6, 7]]


def test_any_other_error_comes_with_its_traceback_however_long(keys):
    class Fails(grain.transforms.Map):
        def map(self, row):
            if row["id"] == 5:
                raise LookupError("é" * 10_000)
            return row

    loader = jpd.Loader(
        sources={"a": numbered_rows(8)}, batch_size=2, shuffle=False, transforms=[Fails()], **keys
    )
    with pytest.raises(RuntimeError, match="LookupError: ééé"):
        loader.batch(2)


class Numbers:
    def __init__(self, copy=None):
        self.first, self.copy = 0, copy

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"id": self.first + index}

    def __setstate__(self, state):
        if state["copy"] == "fails":
            raise ModuleNotFoundError("No module named 'my_lab'")
        self.first = 100


@pytest.mark.parametrize(
    ("copy", "message"),
    [
        (threading.Lock(), "sources.mine: .* cannot be pickled"),
        ("fails", "sources.mine: it cannot be unpickled .*my_lab"),
        (
            "differs",
            r"(?s)device 0: sources.mine \(its data\) differs between the controller.*unchecked_hosts",
        ),
    ],
    ids=["lock", "fails", "differs"],
)
def test_a_source_that_hosts_cannot_copy_is_named_at_the_start(keys, copy, message):
    with pytest.raises(jpd.ConfigError, match=message):
        jpd.Loader(sources={"fine": numbered_rows(8), "mine": Numbers(copy)}, batch_size=2, **keys)


def test_allowed_differences_are_still_reported_when_asked_for(keys):
    loader = jpd.Loader(sources={"mine": Numbers("differs")}, batch_size=2, allow=["unchecked_hosts"], **keys)
    with pytest.raises(jpd.ConfigError, match="differs between the controller"):
        loader.check_hosts()


def test_a_source_that_hosts_cannot_reach_is_named_at_the_start(keys, tmp_path, monkeypatch):
    (path := tmp_path / "web.txt").write_text("some text\n" * 9)
    send = colocated.Parcel.of
    monkeypatch.setattr(colocated.Parcel, "of", lambda *given: [send(*given), path.unlink()][0])
    with pytest.raises(jpd.ConfigError, match=r"(?s)sources.web.*web.txt.*in a bucket or on a shared disk"):
        causal_loader({"web": {"format": "text", "path": path}}, 8, tokenizer={"path": "bytes"}, **keys)


def test_results_of_another_shape_than_was_declared_are_refused(keys, monkeypatch):
    loader, element = causal_loader(DOCUMENTS, 8, **keys), Graph.element

    def shorter(graph, step):
        fields = element(graph, step).value
        return Element(step, fields | {"targets": fields["targets"][:, :4]})

    monkeypatch.setattr(Graph, "element", shorter)
    with pytest.raises(jpd.ConfigError, match=r"the hosts gave \['targets'\] as int32\[4, 4\]"):
        loader.batch(0)


def test_it_needs_a_sharding():
    with pytest.raises(jpd.ConfigError, match="colocated: it needs `sharding`"):
        causal_loader(DOCUMENTS, 8, colocated=True)


FRESH_HOST = """
import pickle, sys
import jax, numpy as np
from jax_pretrain_data._src.loader import colocated

mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("data",))
batches = []
for host_class, parcel in pickle.load(sys.stdin.buffer):
    host, request = host_class(parcel), colocated._request(mesh, 1, 4096)
    batches.append(jax.device_get((host.open(request)[1], host.next(request)[0])))
pickle.dump(batches, sys.stdout.buffer)
"""


def test_what_hosts_are_sent_runs_in_a_fresh_interpreter_in_another_folder(keys, checkout, tmp_path):
    class Local(grain.transforms.Map):
        def map(self, row):
            return row | {"twice": 2 * row["id"]}

    recipes = ("gpt", "megatron_blend", "sft")  # Their paths are relative.
    loaders = [jpd.Loader.from_config(f"configs/{name}.yaml", ["cache_dir=near"], **keys) for name in recipes]
    loaders.append(jpd.Loader(sources={"a": numbered_rows(8)}, batch_size=2, transforms=[Local()], **keys))
    done = subprocess.run(
        [sys.executable, "-c", FRESH_HOST],
        input=cloudpickle.dumps([(colocated.Host, loader._graph._parcel) for loader in loaders]),
        env=os.environ | {"PYTHONPATH": str(ROOT), "JPD_CACHE_DIR": str(tmp_path / "empty")},
        cwd=tmp_path,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    for loader, (reply, batch) in zip(loaders, cloudpickle.loads(done.stdout), strict=True):
        assert json.loads(reply.tobytes())["result"] is None
        assert_same_batch(batch, loader.batch(1))
