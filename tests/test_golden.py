"""What a release promises never to change. With JPD_UPDATE_GOLDEN=1 the files are written instead."""

import dataclasses
import hashlib
import inspect
import json
import os
import platform
import re
import subprocess
import sys

import h5py
import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data import torch as torch_adapter
from jax_pretrain_data import tunix
from jax_pretrain_data._src.cli.arguments import parser
from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.named_classes import classes
from jax_pretrain_data._src.corpus.selecting.filters import Lengths
from jax_pretrain_data._src.loader.iterator import LoaderIterator
from jax_pretrain_data._src.loader.settings import Settings
from reference import EXT_MEMBERS, NESTED
from tests.support import DATA, RECIPES, ROOT, make_checkout

GOLDEN = DATA / "golden"
# Users are given these, and never make them.
GIVEN = ("Batches", "File", "FileSystem", "LoaderIterator", "Spec", "TransformContext", "Vocabulary")


def assert_golden(name, actual):
    path, actual = GOLDEN / f"{name}.json", json.loads(json.dumps(actual))
    if os.environ.get("JPD_UPDATE_GOLDEN"):
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_text(json.dumps(actual, indent=1) + "\n")
    assert actual == json.loads(path.read_text())


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([one.replace(annotation=inspect.Parameter.empty) for one in parameters]))


def surface(item):
    if not callable(item):
        return item
    if not inspect.isclass(item) or issubclass(item, tuple):
        return signature(item)
    ours = [cls for cls in item.__mro__ if cls.__module__.startswith("jax_pretrain_data")]
    names = {name for cls in ours for name in vars(cls) if name == "__init__" or not name.startswith("_")}
    if item.__name__ in EXT_MEMBERS:
        names &= {"__init__", *(name for cls in ours for name in EXT_MEMBERS.get(cls.__name__, "").split())}
    members = {name: getattr(item, name) for name in sorted(names)}
    methods = {name: signature(member) for name, member in members.items() if inspect.isroutine(member)}
    return methods | {"__init__": "private"} if item.__name__ in GIVEN else methods


def test_public_names_and_signatures():
    public = {
        f"{module.__name__}.{name}": surface(item)
        for module in (jpd, jpd.attention, jpd.ext, jpd.sources, jpd.transforms, torch_adapter, tunix)
        for name in module.__all__
        if not inspect.ismodule(item := getattr(module, name))
    }
    tokenizer = jpd.Loader(sources={"a": [{"x": 1}]}, tokenizer="bytes", batch_size=1).tokenizer
    given = {
        "iter(loader)": surface(LoaderIterator),
        "loader.tokenizer": [name for name in dir(tokenizer) if not name.startswith("_")],
    }
    assert_golden("api", public | given | {"members of ext": EXT_MEMBERS})


def test_the_members_that_outside_classes_use_exist(tmp_path):
    (tmp_path / "a").touch()
    file = jpd.ext.FileSystem().file(str(tmp_path / "a"))
    shard = type("Empty", (jpd.ext.Shard,), {"scan": list})(file)
    instances = {"File": file, "Shard": shard, "Spec": jpd.ext.Spec({})}
    for name, members in EXT_MEMBERS.items():
        assert set(members.split()) <= set(dir(instances.get(name, getattr(jpd.ext, name))))


def test_commands_and_flags():
    defaults = {
        name: {flag[2:]: None if flag == "--config" else one.default for flag, one in command.flags.items()}
        for name, command in parser().commands.items()
    }
    assert_golden("flags", defaults)


def test_config_keys_with_their_defaults_and_choices():
    def pinned(field):
        literals = [] if field.name == "allow" else re.findall(r"Literal(\[.*?\])", str(field.type))
        default = "required" if field.default is dataclasses.MISSING else repr(field.default)
        return " of ".join([default, *literals])

    groups = {"": Settings, "lengths": Lengths, **NESTED, **classes(jpd.sources), **classes(jpd.transforms)}
    keys = {
        name: {field.name: pinned(field) for field in dataclasses.fields(cls)} for name, cls in groups.items()
    }
    assert_golden("config_keys", keys | {"allow": checks.NAMES})


def digest(field):
    return f"{field.dtype}{list(field.shape)} {hashlib.sha256(np.ascontiguousarray(field)).hexdigest()[:16]}"


def fixed_topics():
    """Python's help topics differ from version to version, so here the licence's words stand in for them."""
    words = (ROOT / "LICENSE").read_text().split()
    paragraphs = [" ".join(words[start : start + 20 + start % 67]) + "." for start in range(0, 1400, 4)]
    return {n: "\n\n".join(paragraphs[n::50]) for n in range(50)}


@pytest.fixture(scope="module")
def fixed_checkout(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("samples.text.topics", fixed_topics())
        return make_checkout(tmp_path_factory.mktemp("fixed"))


@pytest.mark.parametrize("recipe", RECIPES)
def test_first_batches_of_each_recipe(fixed_checkout, monkeypatch, recipe):
    monkeypatch.chdir(fixed_checkout)
    as_pinned = ["packing.shuffle_documents=false"] if recipe == "long_run" else []
    loader = jpd.Loader.from_config(f"configs/{recipe}.yaml", as_pinned)
    steps, boxes, plan = {}, {}, jpd.transforms.DecodeImage._cuts

    def noting_boxes(self, crop, slots, *more):
        cuts = plan(self, crop, slots, *more)
        boxes.update(zip(slots.tolist(), cuts.boxes, strict=True))
        return cuts

    monkeypatch.setattr(jpd.transforms.DecodeImage, "_cuts", noting_boxes)
    for step in range(2):
        # Pixels depend on the JPEG decoder's version, so crop boxes or patches' positions stand in for them.
        batch = loader.batch(step)
        fields = {name: digest(field) for name, field in batch.items() if name not in ("images", "patches")}
        spans = [
            [re.sub(".*/", "", one.file), one.record, one.start, one.stop]
            for row in loader.trace(step)
            for one in row
        ]
        fields["spans"] = hashlib.sha256(json.dumps(spans).encode()).hexdigest()[:16]
        in_order = np.array([boxes[slot] for slot in sorted(boxes)], np.float32)
        steps[f"step {step}"] = fields | ({"boxes": digest(in_order)} if boxes else {})
        boxes.clear()
    assert_golden(f"recipes/{recipe}", steps)


def test_the_order_of_shuffled_documents():
    documents = [[number] * (number * number % 11) for number in range(700)]
    packing = {"method": "concat", "length": 16, "max_length": 32, "shuffle_documents": True}
    loader = jpd.Loader(sources={"data": documents}, packing=packing, batch_size=200, seed=3)
    steps = {f"step {step}": digest(loader.batch(step)["input_ids"]) for step in (0, 1, 10**9)}
    assert_golden("shuffled_documents", steps)


def test_a_state_of_format_1_resumes():
    loader = jpd.Loader(
        sources={
            "a": jpd.sources.Megatron(path=DATA / "megatron" / "a", fraction=[0, 0.9]),
            "b": jpd.sources.Megatron(
                path=DATA / "megatron" / "b", packing={"method": "best_fit", "overlong": "split"}
            ),
            "c": jpd.sources.Megatron(path=DATA / "megatron" / "c", shuffle_window=32, shuffle_lanes=2),
            "text": ["A foreign source", "of text."],
        },
        weights={"a": 0.7, "b": 0.2, "text": 0.1},
        stages=[
            {"step": 2, "batch_size": 6, "skip": 1},
            {"step": 4, "weights": {"a": 0, "text": 0, "b": 1, "c": 2}},
        ],
        tokenizer=jpd.Tokenizer(path="bytes"),
        packing=jpd.Packing(method="concat", length=16),
        transforms=[jpd.transforms.NextToken()],
        vocab_size=2**31,
        batch_size=4,
        seed=7,
    )
    batches = iter(loader)
    batches.set_state(json.loads((GOLDEN / "state_1.json").read_text()))
    assert_golden("after_state_1", {name: digest(field) for name, field in next(batches).items()})


def test_the_retro_sample_is_the_same_under_another_blas_kernel(fixed_checkout, tmp_path):
    """It is the only sample that a matrix product goes into."""
    oldest = {"x86_64": "Nehalem", "aarch64": "ARMV8"}.get(platform.machine(), "")
    script = (
        "import pathlib, sys, samples.retro, samples.text, tests.test_golden\n"
        "samples.text.topics = tests.test_golden.fixed_topics()\n"
        "samples.retro.write(pathlib.Path(sys.argv[1]))"
    )
    environment = {"OPENBLAS_CORETYPE": oldest, "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'scripts'}"}
    subprocess.run([sys.executable, "-c", script, tmp_path], env=os.environ | environment, check=True)
    tables = sorted(tmp_path.glob("query/*/*.hdf5"))
    assert tables
    for table in tables:
        ours = fixed_checkout / "data/sample/retro" / table.relative_to(tmp_path)
        with h5py.File(table) as one, h5py.File(ours) as other:
            np.testing.assert_array_equal(one["neighbors"], other["neighbors"])
