"""Random recipes against an oracle that keeps every document in a list, and looks at one token at a time."""

import collections
import contextlib
import fnmatch
import itertools
import math
import os
import random
from fractions import Fraction

import numpy as np
import pytest

import jax_pretrain_data as jpd
from tests.corpus.selecting.support import write
from tests.corpus.support import as_if_large
from tests.support import assert_same_batch

PAD, LENGTHS = 7, (4, 8, 16)
SEEDS = int(os.environ.get("JPD_ORACLE_SEEDS", 40))
CONDITIONS = [
    ({"score": {"min": 2}}, lambda record: (record["score"] or 0) >= 2),
    ({"score": {"not": [1, 3]}}, lambda record: record["score"] in (0, 2, 4)),
    (
        {"meta.lang": "en", "score": {"max": 3}},
        lambda one: one["meta"]["lang"] == "en" and one["score"] in range(4),
    ),
]
FILL_IN_MIDDLE = {"kind": "fill_in_middle", "rate": 0.5, "prefix": 1, "suffix": 2, "middle": 3}


def random_files(rng, tokens, count):
    def record():
        ids = list(itertools.islice(tokens, rng.choice([1, 2, 3, 3, 5, 8, 9, 21])))
        return {
            "input_ids": ids,
            "score": rng.choice([None, *range(5)]),
            "meta": {"lang": rng.choice(["en", "fr"])},
        }

    return [[record() for _ in range(rng.randint(1, 15) + 50 * (not file))] for file in range(count)]


def read_alone(name, source, **keys):
    """Each record's tokens by its file and number, with one a row and nothing shuffled."""
    packing = {"method": "none", "length": 32}
    loader = jpd.Loader(
        sources={name: source}, packing=packing, shuffle=False, epochs=1, batch_size=128, **keys
    )
    batch = loader.batch(0)
    return {
        (span.file, span.record): batch["input_ids"][row, : span.stop].tolist()
        for row, spans in enumerate(loader.trace(0))
        for span in spans
    }


class Source:
    """Its `keys`, its `stored` documents, and those that are `kept`."""

    def __init__(self, rng, name, folder, tokens, changes_length):
        form = rng.choice(["json", "arrow", "megatron", "python"])
        files = random_files(rng, tokens, 1 if form == "python" else rng.randint(1, 3))
        records = list(itertools.chain(*files))
        keys = {"format": "python", "source": records} if form == "python" else write(folder, form, files)
        if form != "python" and rng.random() < 0.2:
            keys["preprocess"] = [FILL_IN_MIDDLE]
        self.keys, self.stored, self.overlong = keys, read_alone(name, keys), "split"
        for tokens, record in zip(self.stored.values(), records, strict=True):
            assert sorted(set(tokens) - {1, 2, 3}) == record["input_ids"]
        kept = dict(zip(self.stored, records, strict=True))
        if rng.random() < 0.4:
            keys["sample"] = rng.choice([[0, 0.7], [0.3, 1]])
            keys["allow"] = ["split_by_place"]
            sampled = read_alone(name, keys)
        if form != "python":
            kept = self._with_keys_of_files(rng, kept, changes_length)
        if "sample" in keys:
            kept = {place: one for place, one in kept.items() if place in sampled}
        if form != "megatron" and rng.random() < 0.6:
            keys["where"], holds = rng.choice(CONDITIONS)
            kept = {place: one for place, one in kept.items() if holds(one)}
        if rng.random() < 0.4:
            least, most = rng.choice([(0, 8), (3, 99), (2, 9)])
            keys["lengths"] = {"min": least, "max": most}
            kept = [place for place in kept if least <= len(self.stored[place]) <= most]
        self.kept = list(kept)

    def _with_keys_of_files(self, rng, kept, changes_length):
        if rng.random() < 0.4:
            self.keys |= {"shuffle_window": rng.choice([9, 40]), "shuffle_lanes": rng.choice([1, 1, 2, 3])}
        if rng.random() < 0.5:
            self.overlong = "split" if changes_length else rng.choice(["split", "drop", "truncate"])
            self.keys["packing"] = {"method": rng.choice(["best_fit", "none"]), "overlong": self.overlong}
        if rng.random() < 0.2:
            self.keys["records"] = [3, 60]
            return dict(list(kept.items())[3:60])
        if rng.random() < 0.2:
            self.keys["fraction"] = [0.1, 1]
            return dict(list(kept.items())[int(Fraction(1, 10) * len(kept)) :])
        return kept

    def tokens_of_an_epoch(self, length):
        for place in self.kept:
            count = len(self.stored[place])
            used = (
                count if count <= length else {"split": count, "truncate": length, "drop": 0}[self.overlong]
            )
            yield from ((*place, token) for token in range(used))


def random_weights(rng, names):
    return rng.choice(
        [
            {"web/*": 3, names[-1]: 1} if len(names) > 1 else {names[0]: 1},
            {one: rng.randint(1, 4) for one in names},
        ]
    )


def random_recipe(rng, folder):
    names, changes_length = ["web/a", "web/b", "code"][-rng.randint(1, 3) :], rng.random() < 0.4
    tokens = itertools.count(10)
    sources = {name: Source(rng, name, folder / name, tokens, changes_length) for name in names}
    length = rng.choice(LENGTHS)
    packing = rng.choice([{"method": "concat"}] * 3 + [{"method": "best_fit", "overlong": "split"}])
    packing |= {"length": length, "pad_id": PAD} | rng.choice([{}, {"max_length": 16}])
    keys = {
        "batch_size": rng.choice([6, 12]),
        "seed": rng.randrange(9),
        "shuffle": rng.random() < 0.8,
        "threads": 0,
        "allow": ["restart_epoch"],
    }
    ends = [{"steps": 30}, {"tokens": 250 * length}] + [{"epochs": 2}] * (not changes_length)
    keys |= rng.choice(ends) | {"packing": packing, "transforms": [{"kind": "next_token"}]}
    if "epochs" not in keys and rng.random() < 0.6:
        keys["weights"] = random_weights(rng, names)
    elif len(names) > 1:
        sources[names[0]].keys["repeat"] = 2
    if rng.random() < 0.2:
        keys["micro_batch"] = {"size": 2, "balance": rng.choice(["tokens", "attention"])}
    keys["stages"] = [rng.choice([{"step": 3}, {"tokens": 20 * length}]), {"step": 11}][
        : rng.randint(changes_length, 2)
    ]
    for stage in keys["stages"]:
        stage |= rng.choice([{}, {"batch_size": rng.choice([4, 18])}]) | rng.choice([{}, {}, {}, {"skip": 1}])
        if changes_length:
            stage["length"] = rng.choice(LENGTHS)
        if "epochs" not in keys and rng.random() < 0.5:
            stage["weights"] = random_weights(rng, names)
    for owner in (keys, *keys["stages"]):
        if "weights" in owner:
            owner["weights"] = with_zeros(owner["weights"], names)
    return sources, keys


def add_shuffled_documents(sources, keys):
    keys["shuffle"] = True
    keys["packing"] |= {"method": "concat", "overlong": None, "shuffle_documents": True}
    for source in sources.values():
        if "shuffle_window" in source.keys:
            source.keys.setdefault("packing", {"shuffle_documents": False})


def add_attributes(rng, sources, folder):
    """Each source of files is also filtered by a column of attribute files."""
    for name, source in sources.items():
        if source.keys["format"] != "python":
            by_file = itertools.groupby(source.stored, lambda place: place[0])
            tags = {place: rng.randrange(5) for place in source.stored}
            files = [[{"tag": tags[place]} for place in places] for _, places in by_file]
            source.keys["attributes"] = write(folder / "tags" / name, rng.choice(["json", "arrow"]), files)[
                "path"
            ]
            source.keys["where"] = source.keys.get("where", {}) | {"tag": {"min": 1}}
            source.kept = [place for place in source.kept if tags[place]]


def shrink(sources, keys, share):
    """The keys of a whole run, of which `keys` are the share. Other keys choose within that share."""
    for name, source in sources.items():
        deciding = ("format", "path", "source", "preprocess", "records", "fraction")
        held = read_alone(
            name, {key: source.keys[key] for key in deciding if key in source.keys}, shrink_to=share
        )
        assert held.items() < source.stored.items()
        source.kept = [place for place in source.kept if place in held]

    def whole(owner):
        return owner | {
            key: round(owner[key] / share) for key in ("step", "steps", "tokens", "skip") if key in owner
        }

    return whole(keys) | {"stages": list(map(whole, keys["stages"])), "shrink_to": share}


def add_regroup(rng, keys):
    keys["micro_batch"] = {"size": 2, "balance": rng.choice(["tokens", "attention"])}
    for owner in (keys["micro_batch"], *keys["stages"]):
        owner |= rng.choice([{}, {"regroup": 1}, {"regroup": 2}, {"regroup": 4}, {"regroup": 7}])


def windows_of(keys, batches):
    """The steps that `regroup` deals together, going by the batches of the run."""
    windows, stages, tokens = [], list(keys["stages"]), 0
    size = keys.get("micro_batch", {}).get("regroup", 1)
    for step, batch in enumerate(batches):
        starts = stages and step >= stages[0].get("step", 0) and tokens >= stages[0].get("tokens", 0)
        if starts:
            size = stages.pop(0).get("regroup", size)
        if starts or not windows or len(windows[-1]) == size or not batch["row_mask"].all():
            windows.append([])
        windows[-1].append(step)
        tokens += batch["input_ids"].size
    return windows


def check_windows(sources, keys, traces, windows):
    """A window has the rows that it has without `regroup`, and its steps' costs do not overlap."""
    stages = [{key: value for key, value in stage.items() if key != "regroup"} for stage in keys["stages"]]
    plain = jpd.Loader(sources=sources, **keys | {"stages": stages, "micro_batch": None})
    power = 1 if keys["micro_batch"]["balance"] == "tokens" else 2
    for window in windows:
        rows = collections.Counter(tuple(row) for step in window for row in traces[step])
        assert rows == collections.Counter(tuple(row) for step in window for row in plain.trace(step))
        costs = sorted(
            sorted(sum((span.stop - span.start) ** power for span in row) for row in traces[step])
            for step in window
        )
        assert all(light[-1] <= heavy[0] for light, heavy in itertools.pairwise(costs))


def with_zeros(weights, names):
    """A source that is left out has to be named."""
    return {name: 0 for name in names if not any(fnmatch.fnmatch(name, key) for key in weights)} | weights


def naive_batch(sources, trace, length, excluded):
    fields = {name: [] for name in ("input_ids", "targets", "loss_weights", "segment_ids", "positions")}
    for spans in trace:
        row = []
        for segment, span in enumerate(spans, 1):
            source = sources[span.source]
            document = source.stored[span.file, span.record][
                : length if source.overlong == "truncate" else None
            ]
            for position, at in enumerate(range(span.start, span.stop)):
                target = document[at + 1 : at + 2]
                values = document[at], sum(target), len(target)
                row.append(
                    (*((PAD, 0, 0) if (span.file, span.record) in excluded else values), segment, position)
                )
        row += [(PAD, 0, 0, 0, 0)] * (length - len(row))
        for column, values in zip(fields.values(), zip(*row, strict=True), strict=True):
            column.append(values)
    batch = {
        name: np.array(rows, np.float32 if name == "loss_weights" else np.int32)
        for name, rows in fields.items()
    }
    numbers = [list(sources).index(spans[0].source) if spans else -1 for spans in trace]
    return batch | {"source_ids": np.array(numbers, np.int32), "row_mask": np.array(numbers) >= 0}


def check_epochs(sources, keys, traces, epochs, last_steps):
    """Nothing comes again before all has come, unless a skip or a change of length passes over some."""
    length, stages = keys["packing"]["length"], keys["stages"]
    passes_over = any(stage.keys() & {"skip", "length"} for stage in stages)
    for name, source in sources.items():
        counts = dict.fromkeys(source.tokens_of_an_epoch(length), 0)
        for step, trace in enumerate(traces):
            for span in (span for spans in trace for span in spans if span.source == name):
                for token in range(span.start, span.stop):
                    counts[span.file, span.record, token] += 1
            if step in last_steps:  # of their windows
                assert max(counts.values()) <= math.ceil(epochs[step][name])
                assert passes_over or min(counts.values()) == math.floor(epochs[step][name])
        if "epochs" in keys and not passes_over:
            assert set(counts.values()) == {2 * source.keys.get("repeat", 1)}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_recipe(tmp_path, limits, seed):
    rng = random.Random(seed)
    with as_if_large(rng.choice([1, 4]), rng.choice([16, 99])) if seed % 2 else contextlib.nullcontext():
        sources, keys = random_recipe(rng, tmp_path)
        if seed % 10 in (1, 2, 6):
            limits(documents_per_group=[2, 5, 16, 128][seed // 10 % 4])
            add_shuffled_documents(sources, keys)
        if seed % 3 == 0:
            add_regroup(random.Random(-seed), keys)
        if seed % 5 == 1 or seed % 8 == 0:
            add_attributes(random.Random(-seed), sources, tmp_path)
        written = shrink(sources, keys, 0.5) if seed % 4 == 0 or seed % 10 == 1 else keys
        loader = jpd.Loader(sources={name: one.keys for name, one in sources.items()}, **written)
        batches, traces = iter(loader), [loader.trace(step) for step in range(len(loader))]
        states, epochs, places = [], [], collections.defaultdict(set)
        for step, trace in enumerate(traces):
            states.append(batches.get_state())
            batch = next(batches)
            assert_same_batch(batch, naive_batch(sources, trace, batch["input_ids"].shape[1], ()))
            epochs.append({name: one["epochs"] for name, one in batches.metrics()["sources"].items()})
            for row, span in ((row, span) for row, spans in enumerate(trace) for span in spans):
                places[span.file, span.record].add((step, row))
        windows = windows_of(keys, map(loader.batch, range(len(loader))))
        check_epochs(sources, keys, traces, epochs, {window[-1] for window in windows})
        if "micro_batch" in keys:
            check_windows({name: one.keys for name, one in sources.items()}, written, traces, windows)

        excluded, stop = set(), rng.randrange(len(traces))
        for name, source in sources.items():
            chosen = rng.sample(source.kept, min(5, len(source.kept))) + rng.sample(list(source.stored), 3)
            for place in chosen:
                assert loader.find(name, *place) == sorted(places[place])
            assert loader.find(name, *chosen[0], stop) == sorted(
                one for one in places[chosen[0]] if one[0] < stop
            )
            excluded.update(chosen)
        entries = [{"file": file, "record": record} for file, record in sorted(excluded)]
        with_list = {name: one.keys | {"exclude": entries} for name, one in sources.items()}
        resumed = iter(jpd.Loader(sources=with_list, **written, cache="require"))
        resumed.set_state(states[stop])
        for batch, trace in zip(resumed, traces[stop:], strict=True):
            assert_same_batch(batch, naive_batch(sources, trace, batch["input_ids"].shape[1], excluded))
