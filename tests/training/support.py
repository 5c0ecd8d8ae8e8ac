"""A tiny model and tiny data, for tests of the trainer on one process and on several."""

import contextlib
import functools
import json
from unittest import mock

import jax
import numpy as np
from absl.testing import flagsaver
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
import train
from tests.image_support import picture
from tests.packing.support import stored
from tests.support import causal_loader
from tests.text.support import chat
from training import steps
from training.model import Size, make_model
from training.task import Task

CAUSAL = Task("causal", vocab_size=64)
FURTHER_TASKS = {
    "pairs": Task("preference", 260),
    "pictures": Task("causal", 260, image_tokens=3),
    "patches": Task("causal", 260, image_tokens=6, has_patches=True),
    "taught": CAUSAL,
}
LAYOUTS = (None, "zigzag", "striped", "document_zigzag")
TINY = {"width": 8, "layers": 1, "heads": 2, "warmup_steps": 0, "learning_rate": 0.03}

gradients = jax.jit(steps.gradients)
_same_optimizer = functools.cache(train.make_optimizer)  # so that runs share their compiled programs


def tiny_model(task=CAUSAL):
    """Weights from NumPy: the same in every process, and with nothing to compile."""
    rng = np.random.default_rng(0)
    abstract = nnx.eval_shape(lambda: make_model(task, Size(width=8, layers=1, heads=2), nnx.Rngs(0)))
    return jax.tree.map(lambda one: np.asarray(rng.normal(0, 0.5, one.shape), np.float32), abstract)


def sharding_of(devices):
    """Rows along the first axis of `devices`, and tokens along the second."""
    return NamedSharding(Mesh(devices, ("data", "sequence")), PartitionSpec("data", "sequence"))


def conversations():
    """Eight records, each with a prompt that is not trained. They pack into four rows of 16."""
    rng, records = np.random.default_rng(1), []
    for length in (3, 13, 5, 9, 2, 7, 16, 6):
        ids, prompt = rng.integers(1, CAUSAL.vocab_size, length).tolist(), length // 3
        records.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return records


def packed_batch(records, layout, sharding):
    transforms = [jpd.transforms.NextToken()]
    if layout:
        transforms.append(
            jpd.transforms.SequenceLayout(layout=layout, shards=sharding.mesh.shape["sequence"])
        )
    loader = causal_loader(records, 16, "best_fit", transforms=transforms, epochs=1, sharding=sharding)
    assert len(loader) == 1
    return loader.batch(0)


def unpacked_batch(records):
    return causal_loader(records, 16, "none", batch_size=8, epochs=1).batch(0)


def assert_close(actual, expected):
    """For gradients and sums, which differ in the order that floats were added."""
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-5, equal_nan=False)


def write_config(folder, name, lines, **keys):
    """A next-token config of `lines` as bytes. JSON is YAML."""
    (folder / f"{name}.txt").write_text("".join(line + "\n" for line in lines))
    config = {
        "sources": {"text": {"format": "text", "path": str(folder / f"{name}.txt")}},
        "tokenizer": {"path": "bytes"},
        "packing": {"method": "concat", "length": 16},
        "transforms": [{"kind": "next_token"}],
    }
    (folder / f"{name}.yaml").write_text(json.dumps(config | keys))
    return str(folder / f"{name}.yaml")


@contextlib.contextmanager
def trainer_flags(**flags):
    train.FLAGS.mark_as_parsed()
    with flagsaver.flagsaver(**TINY | flags), mock.patch.object(train, "make_optimizer", _same_optimizer):
        yield


@contextlib.contextmanager
def quick_compilation():
    """Unoptimised programs, since these run for less time than they take to compile."""
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", False)


def read_metrics(path, split="train"):
    entries = map(json.loads, path.read_text().splitlines())
    return {entry["step"]: entry for entry in entries if entry["split"] == split}


def write_pairs_and_pictures(folder):
    """Eight each of preference pairs, conversations with up to two images, and records with logits."""
    rng, pairs, chats = np.random.default_rng(2), [], []
    for number in range(8):
        prompt, chosen, rejected = ("".join(rng.choice(list("abcdef"), rng.integers(1, 5))) for _ in range(3))
        pairs.append({"prompt": prompt, "chosen": chosen, "rejected": rejected + "!"})
        paths = [f"{number}-{place}.png" for place in range(number % 3)]
        for path in paths:
            picture(16, 16 + 8 * number, seed=int(rng.integers(1000))).save(folder / path)
        chats.append(chat("user", "<image>" * len(paths) + prompt, "assistant", chosen, images=paths))
    stored(folder, pairs, "pairs.jsonl")
    stored(folder, chats, "pictures.jsonl")
    stored(folder, chats, "patches.jsonl")
    taught = conversations()
    for record in taught:
        top = rng.normal(size=(len(record["input_ids"]), CAUSAL.vocab_size)).argsort()[:, :5]
        record |= {"teacher_ids": top.tolist(), "teacher_logits": rng.normal(size=top.shape).tolist()}
    stored(folder, taught, "taught.jsonl")


def batch_of(name, folder, method, layout=None, sharding=None):
    """All the records of one of `FURTHER_TASKS`."""
    keys = {"batch_size": 4 if method == "best_fit" else 8, "transforms": [jpd.transforms.NextToken()]}
    if name == "pairs":
        keys["packing"] = {"max_segments": 6}
    elif name == "pictures":
        keys |= {"packing": {"max_images": 3}, "image_tokens": {"token": "<mask>", "count": 3}}
        keys["transforms"].append(jpd.transforms.DecodeImage(size=(16, 32), crop="stretch"))
    elif name == "patches":
        keys["packing"] = {"max_images": 3}
        keys["image_tokens"] = {"token": "<mask>", "count": 6, "native": "gemma4"}
        keys["transforms"].append(jpd.transforms.PatchImage())
    if layout:
        keys["transforms"].append(
            jpd.transforms.SequenceLayout(layout=layout, shards=sharding.mesh.shape["sequence"])
        )
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}a:{% endif %}"
    source = {"format": "json", "path": folder / f"{name}.jsonl", "pairs": name == "pairs"}
    source["keep_columns"] = ["teacher_ids", "teacher_logits"] if name == "taught" else []
    tokenizer = {"path": "bytes", "chat_template": template}
    loader = causal_loader(
        {name: source}, 48, method, tokenizer=tokenizer, epochs=1, sharding=sharding, **keys
    )
    assert len(loader) == 1
    return loader.batch(0)
