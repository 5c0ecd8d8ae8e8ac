"""Runs whose batches, states and exports release 3 wrote to tests/data/release_3.

With that release first on the path, `python -m tests.release_3` writes them again.
"""

import json

from tests import release_2
from tests.release_2 import DECODE, IDS, WEB, run, whole

STORED = release_2.STORED.with_name("release_3")


def write_data(folder):
    def write_records(name, records):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))

    release_2.write_data(folder)
    for part in (0, 1):
        spans = ({"attributes": {"copy": [[0, 1, 1]] * (n % 4 == part)}, "rank": n} for n in range(12))
        write_records(f"judged/{part}.jsonl", spans)
    taught = ({"input_ids": [*range(n)], "top": [[n, at / 2] for at in range(n)]} for n in range(2, 20))
    write_records("taught.jsonl", taught)


_JUDGED = WEB | {"attributes": "judged", "where": {"copy": {"absent": True}}}
_TAUGHT = {"format": "json", "path": "taught.jsonl", "keep_columns": ["top"]}
_SHUFFLED = {"shuffle_documents": True}
_EVEN = {"size": 1, "balance": "attention", "regroup": 4}

# Between them they hold every key of release 3 that decides an order or a state.
RUNS = {
    "holdout": run(WEB, IDS | {"holdout": 0.5}, holdout=0.25),
    "holdout of conversations": whole({"format": "json", "path": "chat.jsonl"}) | {"holdout": 0.25},
    "holdout of images": {
        "sources": {"data": {"format": "image_folder", "path": "classes", "classes": ["2", "0", "1"]}},
        "transforms": [DECODE],
        "holdout": 0.25,
    },
    "shuffle_documents": run(WEB, packing=_SHUFFLED),
    "shrink_to": run(WEB, IDS, shrink_to=0.5, steps=60),
    "regroup": run(WEB, IDS, micro_batch=_EVEN, stages=[{"step": 8, "regroup": 3}]),
    "attributes": run(_JUDGED | {"keep_columns": ["rank"]}),
    "kept arrays": run(_TAUGHT),
    "count_bytes": run(WEB, transforms=["next_token", "count_bytes"])
    | {"tokenizer": {"path": "bytes", "bos_id": 257, "append_eos": False}},
    "export": run(
        _JUDGED | {"exclude": "gone.jsonl", "keep_columns": ["score"], "packing": _SHUFFLED},
        {"format": "json", "path": "ids.jsonl", "keep_columns": ["score"], "columns": {"score": "n"}},
        holdout=0.25,
        micro_batch=_EVEN,
        steps=40,
    ),
    "export_arrays": whole(_TAUGHT),
}


def config(name):
    return {"batch_size": 4, "seed": 5} | RUNS[name]


if __name__ == "__main__":
    release_2.store(STORED, write_data, {name: config(name) for name in RUNS})
