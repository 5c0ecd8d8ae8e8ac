"""What outside classes may do, and what they are told when they break the rules."""

import dataclasses
import json

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
from jax_pretrain_data import ext
from jax_pretrain_data._src.core.options import OPAQUE
from tests.support import DATA, assert_same_batch, causal_loader, joined, numbered_documents, segments

DOCUMENTS = numbered_documents([3, 9, 5, 20])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adds(ext.BatchTransform):
    field: ext.Field = dataclasses.field(metadata=OPAQUE)
    function: object
    on_devices: bool = False

    def bind(self, spec, context):
        return ext.Bound(
            spec.with_fields({"x": self.field}), lambda batch: self.function(batch, context), self.on_devices
        )


def loader(*transforms, **keys):
    return causal_loader(DOCUMENTS, 8, transforms=[{"kind": "next_token"}, *transforms], **keys)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no_such_module.Class", "cannot import no_such_module"),
        ("json.JSONDecodr", "json has no JSONDecodr. Did you mean"),
        ("os.mkdir", "must be a subclass"),
        ("logging.FileHandler", "must be a subclass"),
        ("jax_pretrain_data.ext.Shard", "must be a subclass"),
        ("venv.__main__.X", "not an import path"),
        ("a..b", "not an import path"),
    ],
)
@pytest.mark.parametrize("place", ["format", "kind", "preprocess"])
def test_a_path_to_anything_else_is_refused_and_not_called(tmp_path, place, name, message):
    fields = {"path" if name == "os.mkdir" else "filename": str(tmp_path / "made")}
    source = {"format": "text", "path": "a.txt", "preprocess": [{"kind": name} | fields]}
    keys = {
        "format": {"sources": {"a": {"format": name} | fields}},
        "kind": {"sources": {"a": [1]}, "transforms": [{"kind": name} | fields]},
        "preprocess": {"sources": {"a": source}},
    }
    with pytest.raises(jpd.ConfigError, match=f"^(sources.a|transforms.0).*(format|kind): .*{message}"):
        jpd.Loader(batch_size=1, **keys[place])
    assert not (tmp_path / "made").exists()


def test_a_grain_class_is_named_with_its_arguments(tmp_path, monkeypatch):
    code = "import grain\nclass Add(grain.transforms.Map):\n    def __init__(self, n): self.n = n\n"
    (tmp_path / "adding.py").write_text(code + "    def map(self, row): return row | {'n': self.n}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert loader({"kind": "adding.Add", "n": 3}).batch(0)["n"].tolist() == [3] * 4
    with pytest.raises(jpd.ConfigError, match="transforms.1.kind: the keys do not fit adding.Add"):
        loader({"kind": "adding.Add", "m": 3})


@pytest.mark.parametrize("on_devices", [False, True])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch, _: {}, "no 'x'"),
        (lambda batch, _: None, "a NoneType, not a dict"),
        (lambda batch, _: {"x": batch["loss_weights"]}, r"'x' as float32\[4, 8\], not int32\[4, 8\]"),
        (lambda batch, _: {"x": batch["input_ids"][:, 1:]}, r"'x' as int32\[4, 7\]"),
        (lambda batch, _: {"x": batch["input_ids"], "y": batch["input_ids"]}, "the undeclared field 'y'"),
    ],
)
def test_output_that_breaks_the_declared_spec_is_named(function, message, on_devices):
    transform = Adds(field=ext.Field(np.int32, ("token",)), function=function, on_devices=on_devices)
    sharding = NamedSharding(Mesh(jax.devices()[:1], ("data",)), PartitionSpec("data"))
    with pytest.raises(jpd.ConfigError, match=f"transforms: Adds gave {message}"):
        loader(transform, sharding=sharding).batch(0)


def test_only_declared_token_axes_are_reordered_and_split():
    def pair(batch, context):
        return {"x": np.stack([batch["input_ids"]] * 8, axis=1)}

    sharding = NamedSharding(Mesh(jax.devices()[:2], ("seq",)), PartitionSpec(None, "seq"))
    layout = {"kind": "sequence_layout", "layout": "document_zigzag", "shards": 2}
    batch = loader(
        Adds(field=ext.Field(np.int32, (8, "token")), function=pair), layout, sharding=sharding
    ).batch(0)
    assert batch["x"].addressable_shards[0].data.shape == (4, 8, 4)
    assert (np.asarray(batch["x"]) == np.asarray(batch["input_ids"])[:, None]).all()


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("accumulation_steps", [None, 2])
def test_a_transform_on_the_devices_gives_the_same_on_any_mesh(explicit, accumulation_steps):
    def noisy_total(batch, context):
        return {
            "x": jnp.cumsum(batch["input_ids"], axis=1) + (100 * context.uniform(batch, 8)).astype(np.int32)
        }

    transform = Adds(field=ext.Field(np.int32, ("token",)), function=noisy_total, on_devices=True)
    names = ("data", "seq")
    mesh = jax.make_mesh((2, 2), names) if explicit else Mesh(np.reshape(jax.devices()[:4], (2, 2)), names)
    placed = loader(
        transform, sharding=NamedSharding(mesh, PartitionSpec(*names)), accumulation_steps=accumulation_steps
    )
    batch = next(iter(placed))
    assert_same_batch(batch, loader(transform, accumulation_steps=accumulation_steps).batch(0))
    assert batch["x"].sharding == placed.spec()["x"].sharding == batch["input_ids"].sharding
    with pytest.raises(jpd.ConfigError, match="transform 2 would not see its result"):
        loader(transform, Adds(field=transform.field, function=noisy_total))


class Even(grain.transforms.Filter):
    def filter(self, record):
        return len(record["input_ids"]) % 2 == 0


class Reversed(grain.transforms.Map):
    def map(self, record):
        return {"input_ids": record["input_ids"][::-1]}


def test_stored_tokens_are_preprocessed_by_grain_transforms():
    stored = [one["input_ids"].tolist() for one in jpd.sources.Megatron(path=DATA / "megatron/a")]
    source = jpd.sources.Megatron(path=DATA / "megatron/a", preprocess=[Even(), Reversed()])
    batch = joined(causal_loader(source, 512, "none", epochs=1, shuffle=False))
    assert segments(batch) == [one[::-1] for one in stored if len(one) % 2 == 0]


class First(grain.transforms.Map):
    def __init__(self, count, helper=len):
        self._count, self._helper = count, helper

    def map(self, record):
        return {"input_ids": record["input_ids"][: self._count]}


def test_an_argument_that_is_kept_in_private_decides_the_cache(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"input_ids": [1, 2, 3]}))
    for count in (1, 2):
        source = jpd.sources.Json(path=tmp_path, preprocess=[First(count)])
        assert segments(joined(causal_loader(source, 4, "none", epochs=1))) == [[1, 2, 3][:count]]


def test_a_new_version_builds_again_even_if_shards_have_their_own_settings(tmp_path):
    class Shard(ext.Shard):
        settings = ("mine",)

        def scan(self):
            yield {"input_ids": [Versioned.version]}

    class Versioned(ext.Format):
        def shard(self, file):
            return Shard(file)

    (tmp_path / "a").write_text("a")
    for version in (1, 2):
        Versioned.version = version
        loader = causal_loader(Versioned(path=tmp_path / "a"), 4, "none", epochs=1)
        assert segments(joined(loader)) == [[version]]


def test_preprocess_needs_packing_and_transforms_of_records(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"input_ids": [1]}))
    with pytest.raises(jpd.ConfigError, match="sources.a.preprocess: .*needs `packing`"):
        jpd.Loader(sources={"a": jpd.sources.Json(path=tmp_path, preprocess=[Even()])}, batch_size=1)
    with pytest.raises(jpd.ConfigError, match="preprocess.0: .*goes in the run's `transforms`"):
        jpd.sources.Json(path=tmp_path, preprocess=[{"kind": "next_token"}])


def test_bytes_and_arrays_of_an_outside_format_reach_rows_without_packing(tmp_path):
    class Shard(ext.Shard):
        def scan(self):
            for byte in self.file.read(0, self.file.size):
                yield {"x": np.full((2, 2), byte, np.uint8), "y": np.float16(byte), "raw": bytes([byte, 255])}

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Bytes(ext.Format):
        names: list[str]

        def shard(self, file):
            return Shard(file)

    (tmp_path / "a").write_bytes(b"\1\2")
    source = Bytes(path=tmp_path / "a", names=["a list"])
    batch = jpd.Loader(sources={"a": source}, batch_size=2, shuffle=False).batch(0)
    assert (batch["x"].dtype, batch["x"][:, 1, 1].tolist(), batch["y"].dtype) == (
        np.uint8,
        [1, 2],
        np.float16,
    )
    assert source[1]["raw"] == b"\2\xff"
