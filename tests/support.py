"""What many tests share."""

import importlib
import shutil
import struct
from pathlib import Path

import numpy as np

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.arguments import parse
from jax_pretrain_data._src.loader.dataset import run_of
from jax_pretrain_data._src.loader.graph import Graph
from jax_pretrain_data._src.loader.placement import Placement

ROOT = Path(__file__).parent.parent
STORAGE_CODE = tuple(str(Path(jpd.__file__).parent / "_src" / folder) for folder in ("storage", "derived"))
DATA = ROOT / "tests" / "data"
RECIPES = sorted(path.stem for path in (ROOT / "configs").glob("*.yaml"))
SAMPLES = sorted(path.stem for path in (ROOT / "scripts" / "samples").glob("[!_]*.py"))


def make_checkout(folder):
    """Copies the recipes into `folder`, and writes their sample data there."""
    shutil.copytree(ROOT / "configs", folder / "configs")
    for name in SAMPLES:
        (folder / "data" / "sample" / name).mkdir(parents=True)
        importlib.import_module(f"samples.{name}").write(folder / "data" / "sample" / name)
    return folder


def numbered_documents(lengths, first=1):
    """Documents of these lengths in which no token occurs twice."""
    bounds = first + np.cumsum([0, *lengths])
    return [list(range(bounds[i], bounds[i + 1])) for i in range(len(lengths))]


def numbered_rows(count, first=0):
    """A foreign source whose rows carry their own number."""
    return [{"id": number} for number in range(first, first + count)]


class CountingSource:
    """A foreign source that notes which records are read."""

    def __init__(self, records):
        self.records, self.reads = records, []

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        self.reads.append(index)
        return self.records[index]


def write_corpus(prefix, documents, dtype="<u2"):
    """Writes Megatron's format without the code under test."""
    lengths = np.array([len(document) for document in documents], "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    code = {"<u2": 8, "<i2": 3, "<i4": 4, "<i8": 5}[dtype]
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(lengths), len(lengths) + 1)
    bounds = np.arange(len(lengths) + 1, dtype="<i8")
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + pointers.tobytes() + bounds.tobytes())
    Path(f"{prefix}.bin").write_bytes(b"".join(np.array(document, dtype).tobytes() for document in documents))
    return str(prefix)


def causal_loader(source, length, method="concat", *, packing=None, **keys):
    """A next-token loader of one source, or of a dict of them."""
    keys = {"batch_size": 4, "transforms": [jpd.transforms.NextToken()], **keys}
    sources = source if isinstance(source, dict) else {"data": source}
    return jpd.Loader(
        sources=sources, packing={"method": method, "length": length, **(packing or {})}, **keys
    )


def joined(batches):
    """Batches as one, in NumPy."""
    batches = list(batches)
    return {name: np.concatenate([np.asarray(batch[name]) for batch in batches]) for name in batches[0]}


def segments(batch, field="input_ids"):
    """Each segment's values, row by row."""
    return [
        values[ids == number].tolist()
        for values, ids in zip(np.asarray(batch[field]), np.asarray(batch["segment_ids"]), strict=True)
        for number in range(1, ids.max() + 1)
    ]


def assert_same_batch(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(np.asarray(actual[name]), np.asarray(expected[name]), name, strict=True)


def state_after(loader, steps):
    batches = iter(loader)
    for _ in range(steps):
        next(batches)
    return batches.get_state()


def rows_of(loader, source=0):
    return run_of(loader).sources[source]


def command_result(loader, command, *flags):
    """What a command gives for a loader's settings."""
    module = importlib.import_module(f"jax_pretrain_data._src.cli.{command}")
    return module.run(run_of(loader).settings, parse([command, "unread.yaml", *flags]))


def host_rows(loader, step, rows):
    """What a host that holds only these rows of a batch builds."""
    placement = Placement()
    placement.rows = lambda shape: rows
    return Graph(run_of(loader), placement).batch(step)
