"""Seeded random configurations of the last release's keys, as JSON values. Paths start at the data's folder.

A case is a loader's keys, a mesh, and whether the release exports it. `format: python` and `format: packed`
stand for objects, which `observe.py` makes.
"""

from collections.abc import Callable
from random import Random
from typing import Any

from comparison.data import BERT_WIDTH, CONTENTS, END
from comparison.writers import BY_EXTENSION

Keys = dict[str, Any]
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
_TOKENIZER = {"path": "bytes", "chat_template": TEMPLATE}
_MASKING = {"mask_id": 103, "vocab_size": 70_001, "special_ids": [0, 101, 102]}
_FILL_IN_MIDDLE = {"kind": "fill_in_middle", "rate": 0.6, "prefix": 300, "suffix": 301, "middle": 302}
_KEYS_OF_CONTENT = {
    "text": {"preprocess": [[_FILL_IN_MIDDLE], [{"kind": "comparison.transforms.Shorten"}, _FILL_IN_MIDDLE]]},
    "ids": {"preprocess": [[_FILL_IN_MIDDLE]]},
    "chat": {"train_on": ["last"]},
}
_NAMES = ["web/a", "web/b", "c", "d"]
_OBJECTS = {"python", "packed"}
_TOKEN_FILES = [
    {"format": "tokens", "path": "tokens/bin", "dtype": "uint16", "ends_with": END},
    {"format": "tokens", "path": "tokens/npy", "starts_with": END},
    {"format": "mds", "path": "tokens/mds", "dtype": "uint16"},
]
_OTHER_WRITERS_FILES = [
    {"format": "tokens", "path": "others/olmo", "dtype": "uint32"},
    {"format": "tokens", "path": "others/datatrove/wide"},
    {"format": "mds", "path": "others/mds/merged"},
    {"format": "mds", "path": "others/mds/zstd"},
    {"format": "tf_example", "path": "others/tf_example/ids.tfrecord"},
]
_RETRO_BLEND = {
    "data_path": [0.3, "retro/data/short", 0.7, "retro/data/long"],
    "split": "90,10,0",
    "samples": 1600,
    "length": 256,
    "eod": 256,
}


def make_case(seed: int) -> Keys:
    random = Random(seed)
    family = _FAMILIES[seed % len(_FAMILIES)]
    keys = family(random)
    keys |= _run(random, list(keys["sources"]), has_own_order=family is _megatron_order)
    formats = {source["format"] for source in keys["sources"].values()}
    if family in (_packed, _objectives) and "packed" not in formats:
        _count_in_tokens(random, keys)
    if family is not _megatron_order and not formats & _OBJECTS:
        _count_epochs(random, keys)
    is_exported = family in (_packed, _objectives) and not formats & _OBJECTS and random.random() < 0.6
    layouts = [one for one in keys["transforms"] if one["kind"] == "sequence_layout"]
    meshes = [None, [2, 2]] if layouts else [None, None, [2, 1], [1, 2], [2, 2]]
    return {"seed": seed, "keys": keys, "mesh": random.choice(meshes), "export": is_exported}


def _some(random: Random, chance: float, **choices: list[Any]) -> Keys:
    """Each key with this chance, and one of its values."""
    return {key: random.choice(values) for key, values in choices.items() if random.random() < chance}


def _run(random: Random, names: list[str], *, has_own_order: bool) -> Keys:
    def weights() -> Keys:
        if len(names) > 1 and names[:2] == _NAMES[:2] and random.random() < 0.5:
            named = ["web/*", *names[2:]]
        else:
            named = random.sample(names, k=len(names))
        first, *others = (random.choice([1, 2, 0.3, 7]) for _ in named)
        shares = dict(zip(named, [first, *(one * (random.random() < 0.8) for one in others)], strict=True))
        return shares if random.random() < 0.7 else {name: one for name, one in shares.items() if one}

    keys = {"batch_size": random.choice([8, 16, 24]), "seed": random.randrange(2**40)}
    keys |= _some(random, 0.25, shuffle=[False], remainder=["drop"], accumulation_steps=[2], threads=[0, 1])
    keys |= _some(random, 0.2, steps=[3, 50]) | _some(random, 0.03, storage=[{"mmap": False}])
    if not has_own_order:
        keys |= random.choice([{}, {"epochs": random.choice([1, 2, 3])}, {"weights": weights()}])
    stages = []
    for step in sorted(random.sample(range(9), k=random.choice([0, 0, 1, 3]))):
        stage = {"step": step} | _some(random, 0.5, batch_size=[8, 32], skip=[1, 2])
        if not has_own_order and "epochs" not in keys and random.random() < 0.5:
            stage["weights"] = weights()
        stages.append(stage)
    return keys | {"stages": stages}


def _count_in_tokens(random: Random, keys: Keys) -> None:
    """Adds a budget of tokens, and stages that start at a count of them or change the length."""
    keys |= _some(random, 0.2, tokens=[3000, "60K"])
    if random.random() < 0.25:
        keys["stages"].append({"tokens": "20K", "batch_size": 16})
    if "epochs" not in keys and keys["stages"] and random.random() < 0.4:
        random.choice(keys["stages"])["length"] = random.choice([32, 64, 128])
        keys["packing"] |= _some(random, 0.7, max_length=[128])


def _count_epochs(random: Random, keys: Keys) -> None:
    sources = list(keys["sources"].values())
    if "epochs" in keys or (len(sources) > 1 and ("weights" not in keys or "web/*" in keys["weights"])):
        sources[0] |= _some(random, 0.4, repeat=[2, 3] if "epochs" in keys else [0.5, 2.5])
    if keys.keys() & {"steps", "tokens", "epochs"}:
        sources[-1] |= _some(random, 0.3, max_epochs=[20, 1000])


def _selection(random: Random) -> Keys:
    split = random.choice([{}, {}, {"records": [2, 40]}, {"fraction": [0.1, 0.85]}])
    split |= _some(random, 0.15, sample=[[0, 0.7], [0, 0.9], [0, 0.9], [0.3, 1]])
    return split | _some(random, 0.3, shuffle_window=[5, 32, 500]) | _some(random, 0.15, shuffle_lanes=[2, 4])


def _records(random: Random, content: str, *, can_be_python: bool = True) -> Keys:
    """A source of records with columns, in any format that can hold them."""
    extension = random.choice([*CONTENTS[content][1], *["python"] * can_be_python])
    score = "json.score" if extension == "tar" else "score"
    keys = _some(random, 0.25, where=[{score: one} for one in ({"min": 1}, [0, 3, 4], {"not": 2})])
    if extension == "python":
        return (
            keys
            | {"format": "python", "path": f"{content}/python.pickle"}
            | _some(random, 0.2, sample=[[0, 0.8]])
        )
    path = f"{content}/{extension}"
    entries = [{"file": f"{path}/0.{extension}", "record": record} for record in (3, 11)]
    keys |= _some(random, 0.2, exclude=["takedowns.jsonl" if extension == "jsonl" else entries])
    return keys | {"format": BY_EXTENSION[extension][0], "path": path} | _selection(random)


def _tfds(random: Random, column: str) -> Keys:
    folder = f"tfds/{random.choice(['parquet', 'array_record', 'tfrecord'])}"
    split = random.choice(["train", "train[10%:90%]", "train+test"])
    return {"format": "tfds", "path": "toy", "data_dir": folder, "split": split, "columns": {column: column}}


def _documents(random: Random) -> Keys:
    odds = {
        "records": 24,
        "megatron": 6,
        "tokens": 5,
        "lines": 2,
        "bad_lines": 2,
        "tfds": 2,
        "others": 1,
        "untidy": 2,
    }
    (kind,) = random.choices(list(odds), list(odds.values()))
    if kind == "records":
        content = random.choice(["text", "text", "text", "ids", "labelled", "chat", "completion"])
        source = _records(random, content)
        if source["format"] == "python":
            return source
        source |= _some(random, 0.4, **_KEYS_OF_CONTENT.get(content, {}))
    elif kind == "tfds":
        # Its conversations have an image beside them, which is refused.
        return _tfds(random, random.choice(["text", "input_ids"]))
    elif kind == "untidy":
        name = random.choice(["splits", "copies", "unread", "templated", "echoed", "shifted"])
        return {"format": "json", "path": f"untidy/{name}"}
    elif kind == "megatron":
        corpus = random.choice(["narrow", "narrow", "small", "small", "wide"])
        path = f"megatron/{corpus}{random.choice(['', '/1'])}"
        source = {"format": "megatron", "path": path} | _selection(random)
    elif kind in ("tokens", "others"):
        source = random.choice(_TOKEN_FILES if kind == "tokens" else _OTHER_WRITERS_FILES) | _selection(
            random
        )
    else:
        source = {"format": "text", "path": kind, "document": random.choice(["line", "block"])} | _selection(
            random
        )
    return source | _some(random, 0.15, lengths=[{"min": 8}, {"min": 3, "max": 60}])


def _packing(random: Random, methods: list[str]) -> Keys:
    method = random.choice(methods)
    if method == "concat":
        return {"method": method}
    packing = {"method": method, "overlong": random.choice(["drop", "truncate", "split"])}
    return packing | (_some(random, 0.6, max_segments=[2, 5]) if method == "best_fit" else {})


def _micro_batch(random: Random, *, can_be_varlen: bool) -> Keys:
    if random.random() < 0.6:
        return {}
    keys = {"size": 2, "balance": random.choice(["none", "tokens", "attention"])}
    if can_be_varlen and random.random() < 0.5:
        keys |= {"varlen": True, "max_segments": 64}
    return {"micro_batch": keys}


def _users(random: Random) -> list[Keys]:
    return [
        {"kind": f"comparison.transforms.{name}"}
        for name in random.choice([[], [], ["Noise"], ["Count", "Noise", "Noise"]])
    ]


def _masking(random: Random) -> Keys:
    return (
        {"kind": "mask_tokens"}
        | _MASKING
        | _some(random, 0.5, unit=["span"], rate=[0.4], max_predictions=[3])
    )


def _packed(random: Random) -> Keys:
    sources = {name: _documents(random) for name in _NAMES[: random.choice([1, 1, 2, 4])]}
    packing = _packing(random, ["concat", "concat", "best_fit", "best_fit", "none"])
    packing |= {"length": random.choice([16, 32, 64])} | _some(random, 0.3, pad_id=[0, 7])
    for name, source in sources.items():
        if source["format"] != "python" and random.random() < 0.2:
            source["packing"] = _packing(random, ["concat", "best_fit", "none"])
        elif random.random() < 0.05 and not source["path"].startswith(("untidy", "others")):
            sources[name] = {"format": "packed", "source": source, "packing": packing}
    objective = random.choice([*[{"kind": "next_token"}] * 4, _masking(random), None])
    transforms = [objective, *_users(random)] if objective else []
    has_layout = random.random() < 0.25
    if has_layout:
        layout = random.choice(["zigzag", "striped", "document_zigzag"])
        transforms.append({"kind": "sequence_layout", "layout": layout, "shards": 2})
    if objective == {"kind": "next_token"} and random.random() < 0.3:
        names = ["transformers"] if has_layout else ["transformers", "maxtext", "megatron"]
        transforms.append({"kind": "convention", "name": random.choice(names)})
    return {
        "sources": sources,
        "packing": packing,
        "tokenizer": _TOKENIZER | _some(random, 0.3, bos_id=[257]),
        "transforms": transforms,
        "bad_records": "mask",
    } | _micro_batch(random, can_be_varlen=not has_layout)


def _objectives(random: Random) -> Keys:
    """Kept columns, or preference pairs."""
    if random.random() < 0.5:
        contents, keys = ["valued"], {"keep_columns": random.choice([["advantages"], ["reward", "score"]])}
    else:
        contents, keys = ["preferences", "chat_preferences"], {"pairs": True}
    sources = {
        name: _records(random, random.choice(contents), can_be_python=False) | keys
        for name in _NAMES[: random.choice([1, 2])]
    }
    packing = random.choice([{"method": "none"}, {"method": "best_fit", "max_segments": 4}])
    return {
        "sources": sources,
        "packing": packing
        | {"length": random.choice([64, 128]), "overlong": random.choice(["drop", "truncate"])},
        "tokenizer": dict(_TOKENIZER),
        "transforms": [{"kind": "next_token"}],
    } | _micro_batch(random, can_be_varlen=True)


def _image_conversations(random: Random) -> Keys:
    sources = {"a": _records(random, "illustrated", can_be_python=False) | {"image_root": "."}}
    sources |= {"b": _records(random, "text")} if random.random() < 0.4 else {}
    packing = _packing(random, ["best_fit", "none"]) | {"length": 64, "max_images": random.choice([2, 3])}
    decode = {"kind": "decode_image", "size": 8} | _some(random, 0.7, crop=["stretch", "center"])
    return {
        "sources": sources,
        "packing": packing,
        "tokenizer": dict(_TOKENIZER),
        "image_tokens": {"token": "<mask>", "count": 3} | _some(random, 0.5, before=["("], after=[")"]),
        "transforms": [{"kind": "next_token"}, decode],
    }


def _bert(random: Random) -> Keys:
    layout = random.choice(["padded", "dense", "varlen", "packed"])
    keys: Keys = {"sources": {"bert": {"format": "bert_hdf5", "path": f"bert/{layout}"} | _selection(random)}}
    keys["transforms"] = random.choice([[], [_masking(random)]]) + _users(random)
    keys |= _micro_batch(random, can_be_varlen=True)
    if random.random() < 0.3:
        overlong = random.choice(["drop", "truncate", "split"])
        return keys | {
            "packing": {"method": "best_fit", "length": 24, "max_segments": 3, "overlong": overlong}
        }
    if layout in ("varlen", "packed") or random.random() < 0.3:
        keys["packing"] = {"method": "none", "length": BERT_WIDTH}
    if random.random() < 0.7:
        name = random.choice(["transformers", "mlperf", "paddle", "colossalai"])
        keys["transforms"].append({"kind": "convention", "name": name})
        keys.setdefault("micro_batch", {"size": 2})
    return keys


def _megatron_order(random: Random) -> Keys:
    kind = random.choice(["megatron_blend", "megatron_blend", "retro_chunks", "retro_samples"])
    if kind == "megatron_blend":
        source = {"data_path": [1, "megatron/wide/0", 3, "megatron/narrow/2"], "samples": 300, "length": 32}
        source |= {"eod": 7} | _some(random, 0.4, version=["0.10", "2023-02"], split=["8,1,1"], seed=[5])
        source |= _some(random, 0.4, eod_mask_loss=[True], reset_position_ids=[True], consumed_samples=[17])
    else:
        source = {"samples": _RETRO_BLEND, "chunk_length": 32, "workdir": "retro"}
    keys = {"sources": {"blend": {"format": kind} | source}, "transforms": []}
    if kind == "retro_chunks":
        return keys
    conventions = [{"kind": "convention", "name": name} for name in ("megatron", "maxtext", "transformers")]
    keys["transforms"] = _users(random) + random.choice([[], [random.choice(conventions)]])
    return keys | _micro_batch(random, can_be_varlen=False)


def _images(random: Random) -> Keys:
    pairs = {"format": "image_text_tsv", "path": "pairs", "class_sets": {"set": 4}} | _selection(random)
    folders = [
        {"format": "image_folder", "path": path} | _selection(random)
        for path in (random.choice(["classes", "classes", "untidy/numbered"]), "captioned")
    ]
    mixable = random.choice([[pairs], folders, *[[_records(random, "images") for _ in range(2)]] * 2])
    sources = mixable[: random.choice([1, 2])]
    decode = {"kind": "decode_image", "size": random.choice([8, [6, 16]])}
    decode |= _some(random, 0.5, crop=["center", "stretch"], interpolation=["random", "nearest"])
    optional = [
        {"kind": "augment_image", "policy": random.choice(["rand-m9-mstd0.5-inc1", "trivial_augment_wide"])},
        {"kind": "augment_image", "color_jitter": 0.3},
        {"kind": "tokenize_text", "length": 16, "captions": random.choice([1, 2])},
        {"kind": "comparison.transforms.Noise"},
        {
            "kind": "normalize_image",
            "erase_probability": 0.5,
            "erase_mode": random.choice(["const", "pixel"]),
        },
    ]
    transforms = [decode, *(one for one in optional if random.random() < 0.55)]
    return {
        "sources": dict(zip("ab", sources, strict=False)),
        "transforms": transforms,
        "tokenizer": {"path": "bytes"},
    }


def _numbers(random: Random) -> Keys:
    sources = {name: _records(random, "numbers") for name in "ab"[: random.choice([1, 2])]}
    return {"sources": sources, "transforms": _users(random)}


_FAMILIES: list[Callable[[Random], Keys]] = [
    *[_packed] * 8,
    *[_objectives, _images] * 2,
    *[_bert, _megatron_order, _image_conversations, _numbers],
]
